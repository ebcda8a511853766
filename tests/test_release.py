"""What users stored and wrote with earlier releases. released/make.py made the archives with those releases' code."""

import json
import shutil
import subprocess
import tarfile

import pytest
import torch
from helpers import IN_FLOAT32, ROOT, losses, numbers_of, run, summary
from released.make import COMMANDS, COMMON, POLICY, PREDICT, PROMPT

import sources
from sources.caches.tidy import remove

STOCK_RUNS = [(commit, name) for commit, runs in COMMANDS.items() for name in runs if not name.startswith("my_")]
each_release = pytest.mark.parametrize("commit", COMMANDS)
CLOSE = {"rel": 1e-3, "abs": 1e-4}  # another processor adds in another order


@pytest.fixture
def home(commit, tmp_path, monkeypatch):
    with tarfile.open(ROOT / f"tests/released/{commit}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def resume(commit, name, home):
    script, *words = COMMANDS[commit][name].replace(" --outcome_width 8", "").split()  # that is now a constant
    done = run(
        home / script if name.startswith("my_") else script, *words, *COMMON.split(), "--out", name, prelude=IN_FLOAT32
    )
    assert "step 3" in done.text
    whole = json.loads((home / name / "whole.json").read_text())
    assert losses(home / name) == pytest.approx(whole["losses"], **CLOSE)
    scores = {key: value for key, value in whole["scores"].items() if "copy_codec" not in key and "margin" not in key}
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


@pytest.mark.parametrize("commit, name", STOCK_RUNS)
def test_a_stored_config_gives_the_stored_curve(commit, name, home):
    config = json.loads((home / name / "config.json").read_text().replace(f"/tmp/home-{commit}", str(home)))
    (home / "c.json").write_text(json.dumps(config))
    words = [] if name == "moe" else ["--reader=3"]  # CHANGELOG.md's step
    run(f"train_{name}.py", "--config=c.json", "--out=again", *words, prelude=IN_FLOAT32)
    assert losses(home / "again") == pytest.approx(
        json.loads((home / name / "whole.json").read_text())["losses"], **CLOSE
    )


@each_release
def test_stored_models_predict_the_same(commit, home):
    shutil.rmtree(home / "my_world", ignore_errors=True)
    assert_same_predictions(home)
    run("train_moe.py", *PROMPT.split(), "--cache=cache")
    ours, theirs = (
        (home / name).read_text().splitlines() for name in ("prompt/eval/samples/3.jsonl", "continued.jsonl")
    )
    assert ours == theirs


@pytest.mark.parametrize("commit", ["a66bb48"])
def test_a_stored_agent_acts_the_same(commit, home):
    run("tools/policy.py", *POLICY.split(), "ours.json", "--data", "world:push:6", "arm", "--cache=cache")
    ours, theirs = (json.loads((home / name).read_text())["policies"][0] for name in ("ours.json", "agent/scores.json"))
    assert ours["true_success_by_episode"] == theirs["true_success_by_episode"]


@pytest.mark.parametrize("commit", ["a66bb48"])
def test_the_changelogs_step_upgrades_both_copies_of_the_old_manual(commit, home):
    run(home / "my_world.py", status=2).refused("Upgrade a copy of a trainer")
    run("tools/policy.py", "random", "my_world", status=2).refused("Upgrade a copy of a trainer")
    step = (ROOT / "CHANGELOG.md").read_text().split("```bash\n")[1].split("```")[0]
    for copy, stock in {"my_world": "ctrlworld", "my_idea": "tokenizer"}.items():
        shutil.copy(ROOT / f"train_{stock}.py", home)
        commands = (
            step.replace("my_world", copy).replace("out/ctrlworld", stock).replace("train_ctrlworld", f"train_{stock}")
        )
        subprocess.run(["bash", "-c", commands], check=True)
        (home / f"train_{stock}.py").unlink()
    assert_same_predictions(home)
    resume(commit, "my_world", home)
    resume(commit, "my_idea", home)


@each_release
def test_a_stored_cache_is_kept_where_it_is_right_and_read_again_where_it_is_not(
    commit, home, cached, monkeypatch, capsys
):
    """Version 0.1.0 showed a mirrored clip upside down."""
    if commit == "dcacb22":  # its key holds the files' change times, which no archive can restore
        monkeypatch.setattr(sources.Source, "fingerprint", (home / "fingerprint.txt").read_text())
    cache = cached(home / "clips")
    assert [numbers_of(cache.frames(episode)[:, 0]) for episode in range(2)] == [[1, 2, 3, 4]] * 2
    if commit == "dcacb22":
        assert [bool(file) for file in cache.index["borrowed"]] == [True, False]
        assert not remove(cache.released.folder)  # it is in use
    else:
        assert "earlier" in capsys.readouterr().out


def test_the_template_of_the_old_manual_trains_and_resumes(tmp_path):
    for steps in (2, 4):
        run("tests/released/inverse_dynamics.py", "--data=world:push:6", f"--max_steps={steps}", "--out", tmp_path)
    assert (summary(tmp_path)["status"], summary(tmp_path)["step"]) == ("done", 4)
