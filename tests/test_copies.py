"""A copy of a trainer is a model in its own right, and code that came with a checkpoint never runs unasked."""

import shutil

import pytest
import torch
from helpers import ROOT, edited_copy, run, summary

from support import checkpoints
from support.errors import InputError
from support.storage import scripts
from train_ctrlworld import WorldModel
from train_jepa import JEPA
from train_tokenizer import Tokenizer

# A layer more and a changed function, so that the stock code could neither load these weights nor match them.
TOKENIZER_EDITS = [
    (
        "else Decoder(args)\n",
        "else Decoder(args)\n        self.spare = learned(3)\n",
    ),
    ("        return self.bottleneck_proj(latents).tanh()", "        return self.bottleneck_proj(latents).sin()"),
]
WORLD_MODEL_EDITS = [
    ("        self.noise_embed = Linear(16, width)\n", "        self.noise_embed = mlp(16, width, width)\n"),
    (
        "        x = self.head(modulate(x[:, past:], shift, scale))",
        "        x = -self.head(x[:, past:] * scale + shift)",
    ),
]
TRAP = '\nopen("trapped", "w").close()\n'
FRAMES = torch.randint(256, (1, 2, 3, 32, 32), dtype=torch.uint8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small):
    """A user's folder with an edited tokenizer, an edited world model on its latents, and a run of each."""
    home = tmp_path_factory.mktemp("trained")
    run(edited_copy(ROOT / "train_tokenizer.py", home / "eyes.py", *TOKENIZER_EDITS), *small("tokenizer"), cwd=home)
    script = edited_copy(ROOT / "train_ctrlworld.py", home / "mind.py", *WORLD_MODEL_EDITS)
    run(script, *small("ctrlworld"), "--vae=out/eyes/best.pt", cwd=home)
    (home / "policy.py").write_text("def act(frames, instruction): return [1, 0]")
    return home


@pytest.fixture
def home(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "home")
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


def policy(home, *words, **options):
    return run("tools/policy.py", "policy.py:act", *words, "--frames=2", cwd=home, **options)


def rollout(world):
    world.reset(FRAMES)
    return world.step(torch.ones(1, 4, 2))


def test_the_stock_classes_and_the_tools_use_a_copys_own_code(home):
    own = scripts.import_script(home / "eyes.py").Tokenizer.load("out/eyes/best.pt")
    assert torch.equal(Tokenizer.load("out/eyes/best.pt").encode(FRAMES), own.encode(FRAMES))
    own = scripts.import_script(home / "mind.py").WorldModel.load("out/mind/best.pt")
    assert torch.equal(rollout(WorldModel.load("out/mind/best.pt")), rollout(own))
    assert checkpoints.read("out/mind/best.pt")["script_name"] == "mind.py"

    (home / "mind.py").write_text((home / "mind.py").read_text() + "# a note\n")
    done = policy(home, "out/mind")
    assert f"{home / 'mind.py'}, which has changed" in done.text
    assert f"{home / 'eyes.py'}, which is as it was" in done.text


def test_a_missing_script_is_refused_and_a_runs_own_copy_is_used_only_when_named(home):
    for name in ("eyes", "mind"):
        (home / f"{name}.py").unlink()
    policy(home, "out/mind", status=2).refused("was trained by mind.py", "--script")
    shutil.copy(home / "policy.py", home / "out/mind")
    policy(home / "out/mind", ".", status=2).refused("was trained by mind.py")
    policy(home, "out/mind", "--script=out/mind/mind.py", status=2).refused("was trained by eyes.py")
    policy(home, "out/mind", "--script=out/mind/mind.py", "--script=out/eyes/eyes.py")
    policy(home, "out/mind", "--script=policy.py", status=2).refused("is not a trainer")


@pytest.mark.parametrize("name", ["policy.py", "gift/mind.py", "mind.py"])
def test_a_checkpoint_cannot_make_other_code_run(home, monkeypatch, name):
    """Not a file that is no trainer, nor one in another folder, nor one that came beside it, nor the text inside it."""
    trapped_trainer = (home / "mind.py").read_text() + TRAP
    (home / "gift").mkdir()
    (home / "gift/mind.py").write_text(trapped_trainer)
    (home / "policy.py").write_text(TRAP)
    saved = checkpoints.read("out/mind/best.pt")
    torch.save(saved | {"script_name": name, "script": trapped_trainer}, home / "gift/best.pt")
    if name == "mind.py":
        monkeypatch.chdir(home / "gift")
    with pytest.raises(InputError, match="no such trainer is among your files"):
        WorldModel.load(home / "gift/best.pt")
    assert not list(home.rglob("trapped"))


def test_an_edited_script_of_the_first_release_has_to_be_named(home):
    saved = checkpoints.read("out/mind/best.pt") | {"kind": "DiT"}
    del saved["script_name"], saved["args"]["legacy"]
    torch.save(saved, "out/old.pt")
    with pytest.raises(InputError, match="trained by an edited script"):
        WorldModel.load("out/old.pt")
    assert rollout(WorldModel.load("out/old.pt", script="mind.py")).equal(rollout(WorldModel.load("out/mind/best.pt")))


@pytest.mark.parametrize("edit", ["the script", "a shared layer"])
def test_an_edit_that_changes_the_latents_gets_a_new_cache_and_stops_the_old_run(home, small, edit):
    words = ["latents", "world:push:6", "--vae=out/eyes/best.pt"]
    assert "caching" in run("data.py", *words, cwd=home).text
    edited_copy(home / "eyes.py", home / "eyes.py", ("# B clips, T frames", "# Notation: B clips, T frames"))
    assert "caching" not in run("data.py", *words, cwd=home).text

    prelude = ""
    if edit == "the script":
        edited_copy(home / "eyes.py", home / "eyes.py", ("(latents).sin()", "(latents).sin() / 2"))
    else:
        prelude = "import model; model.SwiGLU.forward = lambda self, x: x"
    assert "caching" in run("data.py", *words, prelude=prelude, cwd=home).text
    assert "caching" not in run("data.py", *words, prelude=prelude, cwd=home).text
    assert len(list(home.glob("cache/*-latents-*"))) == 2

    resume = [home / "mind.py", *small("ctrlworld"), "--vae=out/eyes/best.pt", "--max_steps=7"]
    run(*resume, prelude=prelude, cwd=home, status=2).refused("the tokenizer's code has changed")
    run(*resume, "--script=out/eyes/eyes.py", cwd=home)


def test_a_checkpoints_kind_does_not_depend_on_a_classs_name(small, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text((ROOT / "train_jepa.py").read_text().replace("JEPA", "Planner"))
    run(tmp_path / "mine.py", *small("jepa"), cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    assert summary(tmp_path / "out/mine")["kind"] == checkpoints.load("out/mine/best.pt").kind == "jepa"
    assert type(JEPA.load("out/mine/best.pt")).__name__ == "Planner"
    assert type(JEPA.load("out/mine/best.pt", script=ROOT / "train_jepa.py")) is JEPA


def test_a_trainers_needs_are_what_it_declares_whatever_words_it_has(tmp_path):
    script = tmp_path / "mine.py"
    script.write_text('"""Not the "video_every" or "token_budget" kind."""\nKIND = "mine"\nNEEDS: tuple = ("scenes",)')
    assert scripts.declaration_in(script) == scripts.Declaration("mine", ("scenes",))
    script.write_text('# KIND = "mine"\n# NEEDS = ("scenes",)')
    assert scripts.declaration_in(script) is None
