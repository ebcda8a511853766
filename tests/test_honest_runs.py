"""A score belongs to the weights and the flags beside it, and nothing leaks or is lost."""

import csv
import json
import os
import signal
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
import torch
from helpers import ROOT, constants, lerobot_v2, run, run_sh, summary
from test_promises import same_state, signal_at

from parts.trials.starts import held_out_starts
from support import checkpoints
from support.checkpoints import DEMO
from support.storage.files import write_csv
from tools.env import WorldVectorEnv
from tools.soak import same_bits
from train_jepa import JEPA


def test_a_run_that_is_done_takes_no_other_flags_and_one_that_goes_on_records_them(train, tmp_path):
    train("moe", tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.glob("*.*") if file.name != "train.log"}
    train("moe", tmp_path, "--lr=0.5", status=2).refused("is done", "--lr was", "another --out")
    assert "this run is done" in train("moe", tmp_path, "--log_every=2").text
    assert all(file.read_bytes() == raw for file, raw in before.items())
    train("moe", tmp_path, "--lr=0.001", "--max_steps=7")
    assert "after step 6, --lr was 0.006, now 0.001" in summary(tmp_path)["changes"]


def test_a_reachability_metric_is_used_only_if_it_was_fitted_to_these_weights(train, tmp_path):
    words = ["--trm=hybrid", constants(trm_steps=3), "--encoder=points"]
    train("jepa", tmp_path, *words, prelude=signal_at(3, "SIGTERM"), status=143)
    stopped = JEPA.load(tmp_path / "latest.pt")
    assert stopped.args.trm == "none" and not stopped.whitening.equal(torch.eye(len(stopped.whitening)))
    run("train_jepa.py", "--eval_only", "--out", tmp_path)
    fitted = JEPA.load(tmp_path / "eval/best.pt")
    assert fitted.args.trm == "hybrid" and not same_bits(fitted.trm.state_dict(), stopped.trm.state_dict())


def test_a_tokenizer_that_starts_from_another_gets_the_new_background(train, codec_for, tmp_path):
    words = ["--data=world:tworoom:6", "--max_steps=1"]
    train("tokenizer/points", tmp_path / "scratch", *words)
    train("tokenizer/points", tmp_path / "tuned", *words, "--init", codec_for("tokenizer/points"))
    scratch, tuned = (checkpoints.load(tmp_path / name / "best.pt").model for name in ("scratch", "tuned"))
    assert scratch["decoder.background"].equal(tuned["decoder.background"])


def test_the_jepas_ranks_share_one_batch_and_get_one_held_out_loss(cache_dir, tmp_path):
    words = ["--data=world:tworoom:6", "--height=16", "--width=16", "--eval_episodes=0", "--cache", cache_dir]
    for ranks in (1, 2):
        assert "total batch 64 " in run("train_jepa.py", *words, "--max_steps=0", f"--out={ranks}", ranks=ranks).text
    one, two = (checkpoints.load(f"{ranks}/best.pt").progress.eval["loss"] for ranks in (1, 2))
    assert one == pytest.approx(two, rel=1e-4)
    run("train_jepa.py", *words, "--max_steps=1", "--batch_size=6", "--out=own")
    assert "total batch 6 " in run("train_jepa.py", *words, "--max_steps=2", "--out=own").text


def test_the_best_checkpoint_is_chosen_among_scores_of_one_kind():
    progress = checkpoints.Progress()
    assert progress.record(1, {"action_accuracy": 0.9}, 0.9)
    assert progress.record(2, {"action_accuracy": 0.9, "success": 0.4}, 0.4)
    assert not progress.record(3, {"action_accuracy": 0.9, "success": 0.3}, 0.3)


def test_scores_that_only_some_evaluations_have_do_not_replace_the_best_checkpoint():
    progress = checkpoints.Progress()
    assert progress.record(1, {"psnr": 25.6}, 25.6)
    assert not progress.record(2, {"psnr": 24.8, "dino": 0.15}, 24.8)
    assert not progress.record(3, {"psnr": 24.7}, 24.7)
    assert (progress.best, progress.best_step) == (25.6, 1)


def test_outcomes_outlast_a_signal_and_a_resumption_that_fits_none(train, tmp_path):
    interrupting = """
import os, signal, optim
calls = iter(range(99))
set_lr = optim.MuonAdamW.set_lr
def signalling(self, lr):
    if next(calls) == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    set_lr(self, lr)
optim.MuonAdamW.set_lr = signalling
"""
    train("ctrlworld/mlp", tmp_path / "whole")
    train("ctrlworld/mlp", tmp_path / "broken", prelude=interrupting, status=143)
    assert checkpoints.read(tmp_path / "broken/latest.pt")["outcomes_begun"]["step"] == 3
    train("ctrlworld/mlp", tmp_path / "broken")
    assert same_state(tmp_path / "whole/latest.pt", tmp_path / "broken/latest.pt")
    train("ctrlworld/mlp", tmp_path / "broken", "--max_steps=7", "--outcome_steps=0")
    assert same_bits(*(checkpoints.read(tmp_path / name / "latest.pt")["outcomes"] for name in ("whole", "broken")))
    scores = summary(tmp_path / "whole")["eval"]
    assert scores["psnr"] < scores["psnr_copy_codec"] + 0.5  # six steps cannot beat it by a picture that is added


def test_imagined_episodes_begin_with_no_held_out_frame(train, cached, tmp_path):
    train("ctrlworld", tmp_path / "w", "--data", lerobot_v2(tmp_path / "data", episodes=8), "--frame_stride=1")
    run("tools/policy.py", "random", tmp_path / "w", "--frames=2", "--save_dataset", tmp_path / "imagined")
    held_out = [start.frames(0).astype(int) for start in held_out_starts(tmp_path / "w/best.pt", (32, 32))]
    imagined = cached(tmp_path / "imagined")
    assert len(imagined.lengths) == 8 - len(held_out)
    assert all(np.abs(imagined.frames(e)[0] - frame).mean() > 5 for e in range(7) for frame in held_out)


POLICIES = """
import os, time
def broken(frames, instruction):
    raise KeyError("wrist")
def hangs(frames, instruction):
    open("pid", "w").write(str(os.getpid()))
    time.sleep(600)
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def test_a_failing_policy_spares_the_others_and_a_hanging_one_ends_with_the_command(cache_dir, tmp_path):
    (tmp_path / "a.py").write_text(POLICIES)
    words = ["demo", "--episodes=1", "--frames=1", "--cache", str(cache_dir)]
    done = run("tools/policy.py", "a.py:broken", "random", *words, "--json=s.json", cwd=tmp_path, status=2)
    broken, random = json.loads((tmp_path / "s.json").read_text())["policies"]
    assert "wrist" in broken["error"] and "success" in random and "a.py:broken failed" in done.text

    command = [sys.executable, "-m", "tools.policy", "a.py:hangs", *words, "--policy_python", sys.executable]
    process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    while process.poll() is None and not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()):
        time.sleep(0.1)
    process.send_signal(signal.SIGKILL)
    process.wait()
    deadline = time.monotonic() + 30
    while is_running(int((tmp_path / "pid").read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_an_agent_has_its_folder_to_itself_and_outlasts_a_disk_that_fills(cache_dir, tmp_path):
    words = ["demo", "--max_steps=1", "--train_episodes=4", "--episodes=1", "--cache", cache_dir, "--out", tmp_path]
    with filelock.FileLock(tmp_path / ".lock"):
        run("tools/agent.py", *words, status=2).refused("another agent is being trained")
    filling = f"""
from support import checkpoints
write = checkpoints.write
def failing(path, value):
    if str(path) == "{tmp_path}/agent.pt":
        raise OSError(28, "No space left on device")
    write(path, value)
checkpoints.write = failing
"""
    (tmp_path / "temporary").mkdir()
    filling += f"import tempfile; tempfile.tempdir = '{tmp_path}/temporary'"
    run("tools/agent.py", *words, prelude=filling, status=2).refused("No space left", "The agent is in")
    [file] = tmp_path.glob("temporary/*/agent.pt")
    assert torch.load(file)["kind"] == "agent"


def test_a_name_is_never_a_formula(tmp_path):
    write_csv(tmp_path / "a.csv", [{"episode": "=1+1", "error": -1.5}])
    assert list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines())) == [
        {"episode": "'=1+1", "error": "-1.5"}
    ]


def test_a_failing_line_of_an_env_file_is_named(tmp_path):
    (tmp_path / "env").write_text("A=1\ntest -d /absent\n")
    run_sh("setup", cwd=tmp_path, ENV_FILE="env", status=2).refused("test -d /absent")


def test_reset_mask_leaves_the_other_environments_as_they_are(cache_dir):
    envs = WorldVectorEnv(DEMO, 3, starts=3, cache=cache_dir)
    envs.reset(seed=0)
    before = envs.step(np.ones((3, 2)))[0]
    after = envs.reset(options={"reset_mask": np.array([False, True, False])})[0]
    assert [np.array_equal(*pair) for pair in zip(before, after)] == [True, False, True]
    assert envs.episodes.ages.tolist() == [1, 0, 1]
