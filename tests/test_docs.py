"""The manual, followed as a newcomer would: its links, its flags, its quoted code and its recipes."""

import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, diffs_in, edited_copy, losses, run, run_sh, summary

from support import checkpoints
from train_ctrlworld import WorldModel

TRAINERS = ["train_tokenizer.py", "train_ctrlworld.py", "train_jepa.py", "train_moe.py"]
TUTORIAL_TOOLS = ["collect", "evaluate", "label", "policy"]
# The commands whose flags each page may name.
PAGES = {
    "README.md": TRAINERS,
    "docs/architecture.md": [*TRAINERS, "tools/demo.py"],
    "docs/glossary.md": [*TRAINERS, "tools/policy.py"],
    "docs/library.md": ["train_tokenizer.py"],
    "docs/troubleshooting.md": [*TRAINERS, "data.py", "tools/policy.py"],
    "docs/tutorial.md": [*TRAINERS, "data.py", *(f"tools/{name}.py" for name in TUTORIAL_TOOLS)],
    "docs/caches.md": ["data.py", "train_ctrlworld.py", "tools/bench/caches.py"],
    "docs/clusters.md": [*TRAINERS, "tools/soak.py"],
    "docs/ctrlworld.md": ["train_ctrlworld.py", "train_tokenizer.py", "tools/evaluate.py"],
    "docs/data.md": ["data.py", "train_ctrlworld.py"],
    "docs/gpus.md": ["tools/doctor/__main__.py", *TRAINERS],
    "docs/gym.md": ["train_tokenizer.py", "train_jepa.py", "train_ctrlworld.py", "tools/collect.py", "tools/agent.py"],
    "docs/sharing.md": ["tools/share.py", "tools/policy.py", "train_ctrlworld.py"],
    "docs/hacking.md": TRAINERS,
    "docs/jepa.md": ["train_jepa.py"],
    "docs/moe.md": ["train_moe.py"],
    "docs/pages.md": ["tools/play/__main__.py", "tools/report/__main__.py", *TRAINERS],
    "docs/policies.md": [
        "train_ctrlworld.py",
        "tools/policy.py",
        "tools/agent.py",
        "tools/label.py",
        "tools/evaluate.py",
    ],
    "docs/results.md": [
        "tools/bench/__main__.py",
        "tools/policy.py",
        "tools/label.py",
        "tools/evaluate.py",
        "tools/demo.py",
        *TRAINERS,
    ],
    "docs/tokenizer.md": ["train_tokenizer.py"],
}
HACKING = (ROOT / "docs/hacking.md").read_text()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-zA-Z]\w*", text))


def test_the_pages_name_only_flags_that_their_commands_take():
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")} | {"README.md"} == set(PAGES)
    commands = {command for commands in PAGES.values() for command in commands}
    declared = {}
    for command in commands:
        entries = re.findall(r"^  (-.*?)(?:  |$)", run(command, "--help").text, re.MULTILINE)  # not their help texts
        declared[command] = flags_in(" ".join(entries))
    for page, commands in PAGES.items():
        text = re.sub(
            r"(hf upload|chromium|python docs/improve.py) .*|torchrun --\S+|\n\+.*",
            "",
            (ROOT / page).read_text(),
        )
        assert not flags_in(text).difference(*(declared[command] for command in commands)), page


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files_and_headings_that_exist(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_walk_through_a_step_quotes_the_real_loop():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert " ".join(block.split()) in " ".join((ROOT / "train_ctrlworld.py").read_text().split())


def section(title):
    return HACKING.split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_a_changed_network_trains_and_runs_a_policy(small, tmp_path):
    changes = diffs_in(section("Change a network, and play the result"))
    script = edited_copy(ROOT / "train_ctrlworld.py", tmp_path / "my_world.py", *changes)
    words = small("ctrlworld/mlp")
    run(script, *words, cwd=tmp_path)
    assert checkpoints.load(tmp_path / "out/my_world/best.pt").model["blocks.0.fc_out.weight"].shape == (32, 64)
    run(script, *words, "--mlp_ratio=3", cwd=tmp_path, status=2).refused("--mlp_ratio was 2")
    (tmp_path / "p.py").write_text("def act(frames, instruction): return [1, 0]")
    assert "my_world.py, which is as it was" in run("tools/policy.py", "p.py:act", "out/my_world", cwd=tmp_path).text


@pytest.mark.parametrize("stage", ["ctrlworld", "ctrlworld/mlp"])
def test_flow_matching_changes_the_loss_of_every_backbone_and_learns(stage, small, train, tmp_path):
    changes = diffs_in(section("Change the objective to flow matching"))
    script = edited_copy(ROOT / "train_ctrlworld.py", tmp_path / "flow.py", *changes)
    run(
        script,
        *small(stage),
        "--max_steps=150",
        "--batch_size=8",
        "--unroll=1",
        "--sample_steps=4",
        "--outcome_steps=0",
        "--out=flow",
        cwd=tmp_path,
    )
    train(stage, tmp_path / "edm", "--max_steps=1", "--batch_size=8", "--unroll=1", "--outcome_steps=0")
    curve = losses(tmp_path / "flow")
    assert curve[0] != pytest.approx(losses(tmp_path / "edm")[0], rel=0.01)
    assert np.median(curve[-40:]) < np.median(curve[:40])


def test_the_fifth_model_trains_on_two_ranks_and_beats_its_baseline(tmp_path):
    shutil.copy(ROOT / "docs/inverse_dynamics.py", tmp_path / "my_model.py")
    run_sh("my_model.py", "--data=world:push:40", "--max_steps=150", "--out=run", cwd=tmp_path, NUM_GPUS=2)
    scores = summary(tmp_path / "run")["eval"]
    assert scores["mse"] < 0.9 * scores["mse_mean_action"]
    run(tmp_path / "my_model.py", "--data=world:push:40", "--init=run/best.pt", "--max_steps=0", cwd=tmp_path)
    assert summary(tmp_path / "out/my_model")["eval"]["mse"] == pytest.approx(scores["mse"], rel=1e-3)
    run(tmp_path / "my_model.py", "--data=world:physics", cwd=tmp_path, status=2).refused("video is needed")


def test_a_new_data_source_feeds_a_trainer_in_a_copy_of_the_tree(tmp_path):
    run("tools/lay_out.py", "mine", cwd=tmp_path)
    recipe = section("Add a data source")
    sources = tmp_path / "mine/sources"
    (sources / "npy.py").write_text(re.search(r"```python\n(.*?)```", recipe, re.DOTALL)[1])
    edited_copy(sources / "__init__.py", sources / "__init__.py", *diffs_in(recipe))
    (tmp_path / "d").mkdir()
    for index in range(3):
        np.save(tmp_path / f"d/{index}", np.full((9, 16, 16, 3), index, np.uint8))
        np.savetxt(tmp_path / f"d/{index}.csv", np.ones((9, 2)), delimiter=",")
    done = run(tmp_path / "mine/train_tokenizer.py", "--smoke", "--data=d", cwd=tmp_path)
    assert "2 episodes to train on and 1 held out" in done.text


def test_one_edit_to_the_rollout_changes_how_history_is_kept_for_scores_steps_and_agents(small, train, tmp_path):
    changes = diffs_in(section("Change how history is kept"))
    script = edited_copy(ROOT / "train_ctrlworld.py", tmp_path / "far.py", *changes)
    run(script, *small("ctrlworld"), "--out=far", cwd=tmp_path)
    train("ctrlworld", tmp_path / "near")
    assert losses(tmp_path / "far") == losses(tmp_path / "near")
    assert summary(tmp_path / "far")["eval"]["rollout/psnr"] != summary(tmp_path / "near")["eval"]["rollout/psnr"]
    far, near = WorldModel.load(tmp_path / "far", script=script), WorldModel.load(tmp_path / "near")
    latents = []
    for world, steps in ((far, 1), (far, 6), (near, 1)):
        world.reset(np.zeros((2, 2, 3, 32, 32), np.uint8))
        latents.append([world.step(np.ones((2, 24 // steps, 2)), decode=False) for _ in range(steps)][-1][:, -1])
    assert latents[0].equal(latents[1]) and not latents[0].equal(latents[2])
    run("tools/agent.py", "far", "--max_steps=3", "--batch_size=4", "--frames=6", "--episodes=1", cwd=tmp_path)
