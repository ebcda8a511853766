"""What users stored and wrote with earlier releases. released/make.py made the archives with those releases' code."""

import json
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
from helpers import IN_FLOAT32, ROOT, STAGES, edited_copy, losses, numbers_of, run, summary
from released.make import ACT, COMMANDS, COMMON, PREDICT, PROMPT

import sources
from train_ctrlworld import WorldModel

STOCK_RUNS = [(commit, name) for commit, runs in COMMANDS.items() for name in runs if not name.startswith("my_")]
each_release = pytest.mark.parametrize("commit", COMMANDS)
CLOSE = {"rel": 1e-3, "abs": 1e-4}  # another processor adds in another order


@pytest.fixture
def home(commit, tmp_path, monkeypatch):
    with tarfile.open(ROOT / f"tests/released/{commit}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(commit, name, home, script=None):
    command = COMMANDS[commit][name].replace(" --outcome_width 8", "")  # that is now a constant
    own_script, *words = command.replace(" --gym_policy right.py:act", "").split()  # as its refusal says
    script = script or (home / own_script if name.startswith("my_") else own_script)
    done = run(script, *words, *COMMON.split(), "--out", name, prelude=IN_FLOAT32)
    assert "step 3" in done.text
    whole = json.loads((home / name / "whole.json").read_text())
    assert losses(home / name) == pytest.approx(whole["losses"], **CLOSE)
    redefined = ("copy_codec", "margin", "nearest", "undamped")
    scores = {key: value for key, value in whole["scores"].items() if not any(word in key for word in redefined)}
    assert {key: summary(home / name)["eval"][key] for key in scores} == pytest.approx(scores, rel=1e-2, abs=1e-3)


def assert_same_predictions(home):
    (home / "predict.py").write_text(PREDICT)
    run(home / "predict.py", "ours.pt")
    for name, ours in torch.load("ours.pt").items():
        tolerance = 1e-4 if ours.is_floating_point() else 1
        torch.testing.assert_close(ours.float(), torch.load("predictions.pt")[name].float(), atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("commit, name", STOCK_RUNS)
def test_a_stored_run_resumes_under_its_command_with_its_losses_and_scores(commit, name, home):
    resume(commit, name, home)


@pytest.mark.parametrize("commit, name", [(commit, name) for commit, name in STOCK_RUNS if name in STAGES])
def test_a_stored_config_gives_the_stored_curve(commit, name, home):
    config = json.loads((home / name / "config.json").read_text().replace(f"/tmp/home-{commit}", str(home)))
    (home / "c.json").write_text(json.dumps(config))
    run(f"train_{name}.py", "--config=c.json", "--out=again", prelude=IN_FLOAT32)
    assert losses(home / "again") == pytest.approx(
        json.loads((home / name / "whole.json").read_text())["losses"], **CLOSE
    )


@pytest.mark.quick
@each_release
def test_stored_models_predict_the_same(commit, home):
    shutil.rmtree(home / "my_world", ignore_errors=True)
    assert_same_predictions(home)
    run("train_moe.py", *PROMPT.split(), "--cache=cache")
    ours, theirs = (
        (home / name).read_text().splitlines() for name in ("prompt/eval/samples/3.jsonl", "continued.jsonl")
    )
    assert ours == theirs


@pytest.mark.parametrize("commit", ["a66bb48", "dba4a2e"])
def test_a_stored_agent_acts_the_same_and_labelled_and_shared_models_judge_the_same(commit, home):
    code = ACT.format(imports="from parts.trials.actor import *", arguments="world.trained")
    (home / "act.py").write_text(code.replace(", world.novelty.tolist()", ""))  # which is None today
    run(home / "act.py", "ours.json")
    ours, theirs = (json.loads((home / name).read_text()) for name in ("ours.json", "acts.json"))
    spread = np.ptp(theirs["actions"], 0).max()
    assert np.abs(np.subtract(ours["actions"], theirs["actions"])).max() < spread / 20  # it minds what it sees
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name][:3], rtol=1e-3, atol=1e-4)
    run("tools/policy.py", "agent:agent", "ctrlworld", "--frames=2", "--data", "world:push:6", "arm", "--cache=cache")


@pytest.mark.parametrize("commit", ["dba4a2e"])
def test_a_stored_shared_model_needs_no_dataset_and_a_collected_folder_is_read_and_grows(commit, home, cached):
    shutil.rmtree(home / "arm")
    text = run("tools/policy.py", "recorded", "shared", "--frames=2").text
    assert "1 initial states from held-out episodes" in text and "the model has not been tested" in text
    cache = cached(home / "collected")
    assert cache.lengths.tolist() == [31] * 3 and (cache.actions(2)[1:] == [3, 0, 0]).all()
    assert (
        "has 4 episodes" in run("tools/collect.py", "random", "gym:dot_envs:Dot-v0", "collected", "--episodes=1").text
    )


@pytest.mark.parametrize("name", ["tokenizer", "jepa", "moe"])
@pytest.mark.parametrize("commit", ["dba4a2e"])
def test_whole_copies_of_these_trainers_still_run(commit, name, home):
    resume(commit, name, home, shutil.copy(home / name / f"train_{name}.py", home / "copied.py"))


@pytest.mark.parametrize("commit", ["dba4a2e"])
def test_a_tokenizers_own_draw_is_used(commit, home):
    script = edited_copy(home / "tokenizer/train_tokenizer.py", home / "dark.py", ("return blend", "return 0 * blend"))
    for choice, is_dark in {script: True, None: False}.items():
        world = WorldModel.load("ctrlworld", script=choice)
        world.reset(np.full((1, 2, 3, 16, 16), 200, np.uint8))
        assert (world.step(np.ones((1, 2, 2))).max() == 0) == is_dark


@pytest.mark.parametrize("commit", ["a66bb48", "dba4a2e"])
def test_the_changelogs_step_upgrades_the_copies_of_the_old_manual(commit, home):
    copies = {"my_world": "ctrlworld"} | ({"my_idea": "tokenizer"} if commit == "a66bb48" else {})
    run(home / "my_world.py", status=2).refused("Upgrade a copy of a trainer")
    run("tools/policy.py", "random", "my_world", status=2).refused("Upgrade a copy of a trainer")
    step = (ROOT / "CHANGELOG.md").read_text().split("```bash\n")[1].split("```")[0]
    for copy, stock in copies.items():
        shutil.copy(ROOT / f"train_{stock}.py", home)
        commands = (
            step.replace("my_world", copy).replace("out/ctrlworld", stock).replace("train_ctrlworld", f"train_{stock}")
        )
        subprocess.run(["bash", "-c", commands], check=True)
        (home / f"train_{stock}.py").unlink()
    assert_same_predictions(home)
    for copy in copies:
        resume(commit, copy, home)


@each_release
def test_a_stored_cache_is_converted_once_where_it_is_right_and_read_again_where_it_is_not(
    commit, home, cached, monkeypatch
):
    """Version 0.1.0 showed a mirrored clip upside down."""
    if commit == "dcacb22":  # its key holds the files' change times, which no archive can restore
        monkeypatch.setattr(sources.Source, "fingerprint", (home / "fingerprint.txt").read_text())
    converted = []
    convert = sources.EpisodeCache.convert
    monkeypatch.setattr(sources.EpisodeCache, "convert", lambda *words: converted.append(words[1]) or convert(*words))
    for _ in range(2):
        cache = cached(home / "clips", fit="stretch" if commit == "dba4a2e" else "crop")
        assert [numbers_of(cache.frames(episode)[:, 0]) for episode in range(2)] == [[1, 2, 3, 4]] * 2
    assert sorted(converted) == ([0] if commit == "dcacb22" else [0, 1])


def test_the_template_of_the_old_manual_trains_and_resumes(tmp_path):
    for steps in (2, 4):
        run("tests/released/inverse_dynamics.py", "--data=world:push:6", f"--max_steps={steps}", "--out", tmp_path)
    assert (summary(tmp_path)["status"], summary(tmp_path)["step"]) == ("done", 4)


@pytest.mark.parametrize("commit", ["dba4a2e"])
def test_fine_tuning_a_stored_model_starts_from_its_predictions(commit, home):
    words = ["--data", "world:push:6", "arm", "--cache=cache", "--eval_batches=1", "--max_steps=0", "--out=tuned"]
    run("train_ctrlworld.py", "--init=ctrlworld/latest.pt", *words)
    results = []
    for name in ("ctrlworld", "tuned"):
        world = WorldModel.load(f"{name}/latest.pt")
        world.reset(np.full((1, 2, 3, 16, 16), 200, np.uint8))
        results.append([world.step(np.ones((1, 6, 2)), decode=False), world.state])
    torch.testing.assert_close(*results)
