"""A model that travels alone: `run.sh share`, and all that takes its folder."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, lerobot_v2, run, serving_as_hub, summary

from parts.trials.starts import open_run
from support import checkpoints
from support.errors import InputError
from support.storage import packed
from tools.env import WorldEnv
from tools.play.game import Game
from train_ctrlworld import WorldModel
from train_jepa import JEPA
from train_tokenizer import Tokenizer

pytestmark = pytest.mark.xdist_group("sharing")


def replay(name):
    _, model, starts = open_run(str(name), "cpu")
    starts[0].reset(model, starts[0].instruction)
    return model.step(starts[0].actions()[None, : 3 * model.actions_per_latent]), model.success


@pytest.fixture(scope="module")
def home(tmp_path_factory, train):
    """A labelled model was shared from here, and then its dataset, its cache and its run were removed."""
    home = tmp_path_factory.mktemp("private")
    lerobot_v2(home / "arm")
    train("ctrlworld/mlp", home / "run", "--data", home / "arm", "--cache", home / "cache", "--wandb_entity=secret")
    run(
        "tools/label.py", home / "run", "--all_succeed", prelude="from parts.ctrlworld import success as s; s.STEPS = 9"
    )
    run("tools/share.py", home / "run", home / "shared")
    run("tools/share.py", home / "run", home / "with frames", "--kept_frames")
    evaluated = run("tools/evaluate.py", home / "shared", "--data", home / "arm")
    (home / "evaluated.txt").write_text(evaluated.text)
    torch.save(replay(home / "run"), home / "replay.pt")
    shutil.copy(home / "run/summary.json", home)
    shutil.rmtree(home / "arm")
    shutil.rmtree(home / "cache")
    unused = torch.load(home / "run/success.pt") | {"sees": "another model's latents"}
    torch.save(unused, home / "run/success.pt")
    run("tools/share.py", home / "run", home / "bare", status=2).refused("--data", "--starts 0")
    run("tools/share.py", home / "run", home / "bare", "--starts=0")
    shutil.rmtree(home / "run")
    return home


def test_it_predicts_what_its_run_did_with_no_dataset(home):
    torch.testing.assert_close(replay(home / "with frames"), torch.load(home / "replay.pt"), rtol=0, atol=0)
    env = WorldEnv(home / "shared")
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0] in env.observation_space
    game = Game(*open_run(str(home / "shared"), "cpu")[1:])
    assert not game.reset({"start": 0})["has_recording"] and not game.step({"action": None})["follows_recording"]
    assert "imagined success" in run("tools/policy.py", "random", "recorded", home / "shared", "--frames=3").text
    for tool in ("evaluate", "agent"):
        run(f"tools/{tool}.py", home / "shared", status=2).refused("only first frames", "--data")
    assert sorted(file.name for file in (home / "shared").iterdir()) == ["README.md", packed.FILE, "starts.png"]


def test_it_holds_no_path_and_no_optimizer_and_its_card_says_what_it_does_hold(home, tmp_path_factory):
    for file in (home / "shared").iterdir():
        for private in (tmp_path_factory.getbasetemp(), ROOT, home.name, "secret"):
            assert str(private).encode() not in file.read_bytes(), file
    names = safetensors.torch.load_file(home / "shared" / packed.FILE)
    assert "/model/head.weight" in names and not [name for name in names if "optimizer" in name or "ema" in name]
    card = (home / "shared/README.md").read_text()
    assert all(words in card for words in ("first frames of 1 held-out", "arm / episode_", "median", "--data=arm"))
    assert "reference frames" not in card and "reference frames" in (home / "with frames/README.md").read_text()
    run("tools/share.py", "demo", home / "shared", status=2).refused("is not empty")


def test_training_frames_travel_only_if_they_are_asked_for(home):
    jpeg = b"\xff\xd8\xff\xe0\0\x10JFIF"
    holds_one = [jpeg in (home / name / packed.FILE).read_bytes() for name in ("shared", "bare", "with frames")]
    assert holds_one == [False, False, True]


def test_the_cards_scores_are_those_of_the_model_in_the_folder(home):
    def psnr_line(file):
        return next(line.split() for line in (home / file).read_text().splitlines() if line.startswith("psnr "))

    assert psnr_line("shared/README.md") == psnr_line("evaluated.txt")
    assert psnr_line("with frames/README.md") == ["psnr", f"{summary(home)['eval']['psnr']:.4g}"]
    assert "psnr" not in (home / "bare/README.md").read_text()
    assert not checkpoints.load(home / "shared").progress.eval


def test_with_no_starts_it_has_no_frame_and_no_unused_success_and_still_steps(home):
    assert sorted(file.name for file in (home / "bare").iterdir()) == ["README.md", packed.FILE]
    tensors = safetensors.torch.load_file(home / "bare" / packed.FILE)
    assert not [name for name, tensor in tensors.items() if tensor.dtype == torch.uint8 or name.startswith("/success")]
    pictures = []
    for name in ("bare", "shared"):
        world = WorldModel.load(home / name)
        world.reset(np.full((1, 1, 3, 32, 32), 99, np.uint8))
        pictures.append(world.step(np.ones((1, 2 * world.actions_per_latent, 2))))
    assert torch.equal(*pictures) and world.success is not None
    run("tools/play/__main__.py", home / "bare", status=2).refused("no first frames", "--data")


def test_a_model_of_the_first_release_is_shared_and_predicts_as_it_did(tmp_path):
    with tarfile.open(ROOT / "tests/released/dcacb22.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run("tools/share.py", "ctrlworld", "shared", "--data", "world:push:6", "arm", "--cache=cache", cwd=tmp_path)
    _, shared, starts = open_run(str(tmp_path / "shared"), "cpu")
    for start in starts:
        pictures = []
        for model in (WorldModel.load(tmp_path / "ctrlworld"), shared):
            start.reset(model, "")
            pictures.append(model.step(start.actions()[None, : model.actions_per_latent]))
        assert torch.equal(*pictures)
    assert len(starts) == 2 and b"/tmp/home" not in (tmp_path / "shared" / packed.FILE).read_bytes()


def test_the_hubs_copy_serves_as_a_model_a_codec_and_a_start(home, small, tmp_path):
    lerobot_v2(tmp_path / "arm")
    words = ["--data", tmp_path / "arm", "--smoke", "--no_sample_video"]
    with serving_as_hub(home / "shared", "model", tmp_path) as options:
        run("tools/policy.py", "random", "hf:lab/arm", "--frames=2", **options)
        run("train_ctrlworld.py", *words, "--init=hf:lab/arm", "--out=tuned", **options)
        run("tools/policy.py", "random", "hf:lab/absent", status=2, **options).refused("cannot be downloaded")
    run("train_ctrlworld.py", *words, "--vae", home / "shared", "--out=new", cwd=tmp_path)
    codecs = {
        WorldModel.load(path).trained.codec.identity for path in (home / "shared", tmp_path / "tuned", tmp_path / "new")
    }
    assert len(codecs) == 1
    assert [file.name for file in tmp_path.glob("hf/hub/models--lab--arm/snapshots/*/*")] == [packed.FILE]


@pytest.mark.parametrize(("stage", "kind"), [("tokenizer", Tokenizer), ("jepa", JEPA), ("moe", None)])
def test_every_trainers_model_can_be_shared(stage, kind, train, tmp_path):
    train(stage, tmp_path / "run")
    run("tools/share.py", tmp_path / "run", tmp_path / "shared")
    theirs, ours = checkpoints.load(tmp_path / "run"), checkpoints.load(tmp_path / "shared")
    torch.testing.assert_close(ours.model, theirs.model, rtol=0, atol=0)
    assert repr(ours.extra) == repr(theirs.extra)
    if kind:
        assert isinstance(kind.load(tmp_path / "shared"), kind)
    assert "weights from" in train(stage, tmp_path / "tuned", "--init", tmp_path / "shared", "--max_steps=1").text


def test_a_damaged_or_foreign_folder_is_named(home, tmp_path):
    whole = (home / "shared" / packed.FILE).read_bytes()
    cases = {
        "cut short": whole[: len(whole) // 2],
        "checksum is wrong": whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:],
        "another project's": safetensors.torch.save({"weight": torch.ones(2)}),
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    with pytest.raises(InputError, match="holds no flatworld model"):
        WorldModel.load(tmp_path)
    for words, raw in cases.items():
        (tmp_path / packed.FILE).write_bytes(raw)
        with pytest.raises(InputError, match=words):
            WorldModel.load(tmp_path)
        for flag in ("--init", "--vae"):
            run("train_ctrlworld.py", flag, tmp_path, "--smoke", status=2).refused(words)
    with pytest.raises(InputError, match="holds a ctrlworld model"):
        JEPA.load(home / "shared")


def test_a_module_that_a_model_names_runs_only_if_the_user_names_it(train, tmp_path):
    marking = "\nopen('imported', 'w').close()\n"
    (tmp_path / "theirs.py").write_text((ROOT / "tests/dot_envs.py").read_text() + marking)
    data = "--data=gym:theirs:Dot-v0:6"
    train("ctrlworld/mlp", "run", data, cwd=tmp_path)
    run("tools/share.py", "run", "shared", data, cwd=tmp_path)
    (tmp_path / "imported").unlink()
    commands = [["tools/policy.py", "random", "run"], ["tools/play/__main__.py", "run"], ["tools/label.py", "run"]]
    commands += [["train_ctrlworld.py", "--out=run", "--eval_only"], ["train_ctrlworld.py", "--config=run/config.json"]]
    for command in commands:
        run(*command, cwd=tmp_path, status=2).refused("would run that module", "--data gym:theirs:Dot-v0:6")
    words = ["random", "shared", "--frames=2", "--json=scores.json"]
    run("tools/policy.py", *words, cwd=tmp_path)
    assert np.isfinite(json.loads((tmp_path / "scores.json").read_text())["policies"][0]["return"])
    assert not (tmp_path / "imported").exists()
    assert "true return" in run("tools/policy.py", *words, data, cwd=tmp_path).text


def test_the_cards_policy_example_runs_and_the_card_describes_the_robot(home, tmp_path):
    card = (home / "shared/README.md").read_text()
    assert "pip install" in card and "actions: 10 a second" in card and "labelled as done" in card
    (tmp_path / "mine.py").write_text(card[card.index("def act(") :].partition("```")[0])
    (command,) = [line for line in card.splitlines() if line.startswith("flatworld policy")]
    text = run("tools/policy.py", *command.split()[2:-1], home / "shared", cwd=tmp_path).text
    assert "mine.py:act" in text and "of mine.py:act are far outside" not in text
