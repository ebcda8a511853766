"""Errors, lost terminals, moved runs and busy networks cost no work, and the remedy that a refusal names works."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, STAGES, losses, run, summary

from support import checkpoints
from tools.soak import same_bits

FAIL_IN_STEP_4 = """
from support import metrics, ranks
calls = []
add = metrics.StepStats.add
def failing(stats, values):
    calls.extend(name for name in values if name == "loss")
    assert len(calls) < 4 or ranks.rank() < ranks.size() - 1, "out of memory"
    add(stats, values)
metrics.StepStats.add = failing
"""
FAIL_TO_EVALUATE = "from support import metrics; metrics.Averages.result = lambda averages: 1 / 0"


def saved_step(folder):
    return checkpoints.load(folder / "latest.pt").step


@pytest.mark.parametrize("stage", STAGES)
def test_an_error_in_the_last_evaluation_loses_no_step(train, tmp_path, stage):
    done = train(stage, tmp_path, "--smoke", prelude=FAIL_TO_EVALUATE, status=1)
    assert "saved step 6 on the way out" in done.text and "ZeroDivisionError" in done.text
    assert saved_step(tmp_path) == 6


def test_an_error_within_a_step_on_one_rank_loses_nothing_and_changes_no_bit(train, tmp_path):
    """The JEPA's running statistics have moved by then."""
    train("jepa", tmp_path / "whole", ranks=2)
    train("jepa", tmp_path / "broken", ranks=2, prelude=FAIL_IN_STEP_4, status=1)
    assert saved_step(tmp_path / "broken") == 3
    train("jepa", tmp_path / "broken", ranks=2)
    whole, broken = (checkpoints.load(tmp_path / name / "latest.pt") for name in ("whole", "broken"))
    assert same_bits(whole.model, broken.model) and same_bits(whole.optimizer, broken.optimizer)


def test_half_an_update_is_never_saved_and_a_long_evaluation_comes_after_a_save(train, tmp_path):
    torn = "import optim; optim.NanGuard.count_good_step = lambda guard, left=[1, 1]: left.pop() and guard.__init__('')"
    train("moe", tmp_path, "--save_every=1", prelude=torn, status=1)
    assert saved_step(tmp_path) == 2
    killed = """
import os
from support import folder, metrics
folder.STALE = 0
metrics.Averages.result = lambda averages: os._exit(9)
"""
    train("moe", tmp_path, "--save_every=0", prelude=killed, status=9)
    assert saved_step(tmp_path) == 6


@pytest.mark.parametrize("processes", ["false", "true"])
def test_a_cache_that_is_removed_in_training_is_named_and_made_again(train, tmp_path, processes):
    remove = f"""
import shutil
from sources.caches import episodes
from support import meter
from support.storage import store
episodes.mapped = lambda load, item: load(item)
episodes.EpisodeCache.fits_in_memory = property(lambda cache: False, lambda cache, value: None)
end_step = meter.Meter.end_step
def removing(*words):
    shutil.rmtree("{tmp_path}/cache", ignore_errors=True)
    end_step(*words)
meter.Meter.end_step = removing
"""
    words = ["--cache", tmp_path / "cache", "--max_steps=12", f"--worker_processes={processes}"]
    train("jepa", tmp_path / "run", *words, prelude=remove, status=2).refused("was removed", "saved step")
    assert saved_step(tmp_path / "run") == len(losses(tmp_path / "run")) > 0
    train("jepa", tmp_path / "run", *words)


@pytest.mark.parametrize("command", ["{python} {root}/train_jepa.py {words} >&- 2>/dev/full", "{run_sh} >&- 2>&-"])
def test_a_closed_or_full_terminal_does_not_end_a_run(command, small, tmp_path):
    words = shlex.join(map(str, [*small("jepa"), "--smoke", "--out=run"]))
    run_sh = f"PYTHON={shlex.quote(sys.executable)} bash {shlex.quote(str(ROOT))}/run.sh jepa {words}"
    line = command.format(python=shlex.quote(sys.executable), root=shlex.quote(str(ROOT)), words=words, run_sh=run_sh)
    subprocess.run(f"FLATWORLD_TERMINAL=1 {line}", shell=True, cwd=tmp_path, check=True)
    assert summary(tmp_path / "run")["status"] == "done"


def test_a_goal_that_no_episode_has_is_refused_before_training(train, tmp_path):
    train("jepa", tmp_path, "--eval_episodes=2", "--goal_steps=250", status=2).refused("--goal_steps 250")
    assert not (tmp_path / "metrics.jsonl").exists()


def test_frames_that_are_too_small_for_ssim_go_without_it(train, tmp_path):
    train("tokenizer", tmp_path, "--H=4", "--W=4", "--patch=2", "--max_steps=1")
    assert "psnr" in summary(tmp_path)["eval"] and "ssim" not in summary(tmp_path)["eval"]


def test_a_config_goes_with_its_run_and_a_fork_gets_its_own_wandb_id(train, tmp_path):
    def wandb_id(name):
        return checkpoints.load(tmp_path / name / "latest.pt").progress.id

    def go_on(name, steps):
        run("train_jepa.py", f"--config={name}/config.json", f"--max_steps={steps}", cwd=tmp_path)
        assert saved_step(tmp_path / name) == steps

    train("jepa", tmp_path / "first", "--max_steps=1")
    train("jepa", tmp_path / "fork", "--max_steps=2", "--resume", tmp_path / "first/latest.pt")
    before = wandb_id("fork")
    shutil.copytree(tmp_path / "fork", tmp_path / "copy")
    go_on("copy", 3)
    (tmp_path / "fork").rename(tmp_path / "moved")
    go_on("moved", 4)
    assert not (tmp_path / "fork").exists()
    assert wandb_id("moved") == before and len({before, wandb_id("first"), wandb_id("copy")}) == 3
    run("tools/stages.py", tmp_path, "jepa", ROOT / "train_jepa.py", "--config=copy/config.json", cwd=tmp_path)
    assert f"--out={tmp_path}/copy" in (tmp_path / "stage_0.sh").read_text()


@pytest.mark.parametrize(
    "stage, words",
    [
        ("jepa", ["--d_model=16", "--seed=1"]),
        ("jepa", ["--config=other.json"]),
        ("tokenizer", ["--preset=small"]),
        ("tokenizer", ["--cameras", "top"]),
        ("moe", ["--holdout_types", "wind"]),
    ],
)
def test_the_remedy_for_flags_that_do_not_fit_works(train, tmp_path, stage, words):
    (tmp_path / "other.json").write_text('{"depth": 3, "optimizer": "adamw"}')
    train(stage, "run", "--max_steps=1", cwd=tmp_path)
    remedy = train(stage, "run", *words, cwd=tmp_path, status=2).text.partition("to continue the old one, ")[2]
    if remedy.startswith("leave out"):
        assert remedy.split() == ["leave", "out", words[0]]
        words = []
    else:
        words = [*words, *shlex.split(remedy.removeprefix("add "))]
    assert "resuming from" in train(stage, "run", *words, "--max_steps=1", cwd=tmp_path).text


def test_a_world_model_resumes_with_its_own_codec_and_a_larger_preset_gets_a_tokenizer_of_its_own(
    train, small, tokenizer, tmp_path
):
    def stages(*words):
        plan = tmp_path / f"plan{len(words)}"
        plan.mkdir()
        done = run("tools/stages.py", plan, "ctrlworld", ROOT / "train_ctrlworld.py", *words, cwd=tmp_path)
        return done.text, [file.read_text() for file in sorted(plan.glob("stage_*.sh"))]

    shutil.copytree(tokenizer.parent, tmp_path / "out/tokenizer")
    said, (first, second) = stages("--preset=small")
    assert "tokenizer is tiny" in said and "--preset=small" in first and "tokenizer-small/best.pt" in second

    words = small("ctrlworld")[:-2]  # without --vae
    run("train_ctrlworld.py", *words, "--max_steps=1", cwd=tmp_path)
    train("tokenizer", tmp_path / "out/tokenizer", "--max_steps=33")
    (tmp_path / "out/tokenizer/latest.pt").replace(tmp_path / "out/tokenizer/best.pt")
    _, (only,) = stages()
    assert "--vae" not in only
    assert "keeps the codec that it began with" in run("train_ctrlworld.py", *words, "--max_steps=2", cwd=tmp_path).text
    (tmp_path / "out/tokenizer/best.pt").rename(tmp_path / "later.pt")
    run("train_ctrlworld.py", *words, "--vae=later.pt", cwd=tmp_path, status=2).refused("leave out --vae")
    run("train_ctrlworld.py", *words, "--max_steps=3", cwd=tmp_path)


def test_wandb_obeys_its_own_offline_command_and_goes_offline_when_it_cannot_connect(train, tmp_path):
    env = {name: str(tmp_path / "home") for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR")}
    env |= {"WANDB_API_KEY": "0" * 40, "WANDB_INIT_TIMEOUT": "1"}
    refusing = """
import os, socket
del os.environ["WANDB_MODE"]
closed = socket.socket()
closed.bind(("127.0.0.1", 0))
os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
os.keep = closed
"""
    options = {"env": env, "cwd": tmp_path, "prelude": refusing}
    assert "W&B is offline" in train("jepa", "a", "--wandb_project=p", "--max_steps=1", **options).text
    (tmp_path / "wandb").mkdir(exist_ok=True)
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\n")  # as `wandb offline` does
    assert "W&B" not in re.sub("wandb:.*", "", train("jepa", "b", "--wandb_project=p", "--max_steps=1", **options).text)
    for name in "ab":
        assert json.loads((tmp_path / name / "summary.json").read_text())["status"] == "done"
        assert list(tmp_path.glob(f"{name}/wandb/offline-run-*/*.wandb"))
