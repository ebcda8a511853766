"""Exact resume, nothing lost, the NaN guard and agreeing ranks: for all four trainers, with real processes."""

import json
import shutil
import signal
from functools import partial

import filelock
import pytest
import torch
from helpers import (
    IN_FLOAT32,
    ROOT,
    SMALL,
    STAGES,
    edited_copy,
    finish,
    free_port,
    losses,
    rows,
    run,
    start_run_sh,
    summary,
)

from support import checkpoints
from tools.soak import same_bits

each_trainer = pytest.mark.parametrize("stage", STAGES)
each_architecture = pytest.mark.parametrize("stage", SMALL)
NOISY = {"tokenizer": ["--dropout=0.1"], "jepa": ["--dropout=0.1"], "ctrlworld": ["--cond_dropout=0.3"]}


def signal_at(step, name, rank=0):
    return f"""
import os, signal
from support import ranks
seed = ranks.seed
def signalling(device, *key):
    if key[1:] == ({step} - 1, 0, {rank}):  # the step, the micro-batch and the rank
        os.kill(os.getpid(), signal.{name})
    seed(device, *key)
ranks.seed = signalling
"""


def nan_at(steps):
    """In the last rank's forward pass, where running statistics meet it too."""
    return f"""
import torch, model
from support import ranks
seed = ranks.seed
forward = model.Linear.forward
now = [None]
def noting(device, *key):
    now[0] = key[1] + 1 if len(key) > 1 else None
    seed(device, *key)
def poisoned(self, x):
    bad = self.training and now[0] in {steps} and ranks.rank() == ranks.size() - 1
    return forward(self, x) * (torch.nan if bad else 1)
ranks.seed = noting
model.Linear.forward = poisoned
"""


def same_state(a, b):
    a = checkpoints.read(a)
    b = checkpoints.read(b)
    return all(same_bits(a.get(part), b.get(part)) for part in ("model", "optimizer", "rms"))


def repeatable(folder):
    timing = ("per_second", "data_wait", "flops_share")
    return [{key: value for key, value in row.items() if not key.endswith(timing)} for row in rows(folder)]


@each_architecture
@pytest.mark.quick
def test_a_run_that_is_stopped_and_killed_ends_with_the_bits_of_an_unbroken_one(train, tmp_path, stage):
    words = [
        "--max_steps=9",
        "--grad_accum=2",
        "--num_workers=2",
        "--save_every=4",
        "--eval_every=3",
        *NOISY.get(stage, []),
    ]
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    train(stage, whole, *words)
    train(stage, broken, *words, prelude=signal_at(3, "SIGTERM"), status=143)
    assert (summary(broken)["status"], summary(broken)["step"]) == ("stopped", 3)
    train(stage, broken, *words, prelude=signal_at(8, "SIGKILL"), status=-signal.SIGKILL)
    train(stage, broken, *words)
    assert same_state(whole / "latest.pt", broken / "latest.pt")
    assert same_state(whole / "best.pt", broken / "best.pt")
    assert repeatable(whole) == repeatable(broken)
    assert len(losses(broken)) == 9
    assert summary(broken)["status"] == "done"
    assert len(checkpoints.numbered(broken)) == 3


def test_three_ranks_resume_exactly_after_a_signal_to_one(train, tmp_path):
    train("moe", tmp_path / "whole", ranks=3)
    train("moe", tmp_path / "broken", ranks=3, prelude=signal_at(3, "SIGHUP", rank=2), status=128 + signal.SIGHUP)
    train("moe", tmp_path / "broken", ranks=3)
    assert same_state(tmp_path / "whole/latest.pt", tmp_path / "broken/latest.pt")


@each_architecture
def test_one_rank_and_two_follow_one_curve(train, tmp_path, stage, record_property):
    words = ["--max_steps=12", "--grad_accum=2", "--save_every=6", "--eval_batches=3"]
    train = partial(train, prelude=IN_FLOAT32)
    train(stage, tmp_path / "one", *words, "--batch_size=8")
    train(stage, tmp_path / "two", *words, ranks=2)
    train(stage, tmp_path / "moved", *words, "--batch_size=8", "--resume", tmp_path / "two/step_0000006.pt")
    two = losses(tmp_path / "two")
    curves = torch.tensor([two, two[:6] + losses(tmp_path / "moved")])
    gap = (curves - torch.tensor(losses(tmp_path / "one"))).abs().max().item()
    record_property("loss_gap", gap)
    assert gap < 2e-3
    assert (tmp_path / "moved/best.pt").exists()


def test_two_nodes_give_the_losses_and_scores_of_two_ranks(train, small, tmp_path):
    """With the trainer whose samples are the most coupled. How ranks are started is the same for all four."""
    words = [*small("jepa"), "--grad_accum=2", "--eval_batches=3"]
    job = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OUTPUT_DIR": "nodes"}
    nodes = [start_run_sh("jepa", *words, cwd=tmp_path, NODE_RANK=node, **job) for node in range(2)]
    for done in map(finish, nodes):
        assert done.statuses == [0], done.text
    train("jepa", tmp_path / "two", *words, ranks=2)
    assert losses(tmp_path / "nodes/jepa") == losses(tmp_path / "two")
    assert summary(tmp_path / "nodes/jepa")["eval"] == summary(tmp_path / "two")["eval"]
    assert {file.name for file in tmp_path.glob("nodes/*.log")} == {"train_node0.log", "train_node1.log"}


@pytest.mark.parametrize("stage", ["tokenizer", "ctrlworld"])
def test_accumulation_changes_nothing_where_no_term_couples_samples(train, tmp_path, stage):
    words = ["--unmasked_weight=0"] if stage == "tokenizer" else []
    train(stage, tmp_path / "a", *words)
    train(stage, tmp_path / "b", *words, "--batch_size=1", "--grad_accum=4", "--grad_checkpoint")
    assert losses(tmp_path / "a") == pytest.approx(losses(tmp_path / "b"), abs=2e-3)


@each_architecture
def test_a_nan_on_one_rank_changes_nothing_and_sustained_ones_end_the_run(train, tmp_path, stage):
    words = ["--save_every=1", "--keep=0", "--max_steps=3", "--min_lr_ratio=1"]
    done = train(stage, tmp_path, *words, ranks=2, prelude=nan_at([3]))
    assert "step 3 skipped: non-finite loss" in done.text
    assert [row.get("skipped") for row in rows(tmp_path)][:3] == [
        0,
        0,
        1,
    ]
    assert same_state(tmp_path / "step_0000002.pt", tmp_path / "step_0000003.pt")
    done = train(stage, tmp_path, *words, "--max_steps=30", "--nan_cap=2", prelude=nan_at(range(6, 99)), status=3)
    assert "diverged at step 8" in done.text
    assert "gradient of" in done.text
    assert "Traceback" not in done.text
    last = checkpoints.read(tmp_path / "latest.pt")
    assert summary(tmp_path)["status"] == "diverged"
    assert last["step"] == 5
    assert all(tensor.isfinite().all() for tensor in last["model"].values())


@each_trainer
def test_a_full_disk_a_cut_checkpoint_and_a_second_run_lose_nothing(train, tmp_path, stage):
    train(stage, tmp_path, "--max_steps=2")
    before = {file: file.read_bytes() for file in tmp_path.glob("*.pt")}
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))"
    done = train(stage, tmp_path, "--save_every=4", prelude=full, status=2)
    done.refused(
        "WARNING: step 4 was not saved", "step 6 was not saved", "File too large", "changed: --max_steps was 2"
    )
    assert {file: file.read_bytes() for file in tmp_path.glob("*.pt")} == before
    assert not list(tmp_path.glob(".*.tmp"))
    with filelock.FileLock(tmp_path / ".lock"):
        train(stage, tmp_path, status=2).refused("another run is using")
    (tmp_path / "latest.pt").write_bytes(before[tmp_path / "latest.pt"][:50_000])
    done = train(stage, tmp_path)
    assert "latest.pt is damaged" in done.text
    assert "newest whole checkpoint (step 2)" in done.text
    assert [row["step"] for row in rows(tmp_path) if "loss" in row] == [1, 2, 3, 4, 5, 6]


def test_a_flipped_bit_in_a_checkpoint_is_noticed(train, tmp_path):
    train("tokenizer", tmp_path)
    raw = bytearray((tmp_path / "latest.pt").read_bytes())
    weights = max(checkpoints.read(tmp_path / "latest.pt")["model"].values(), key=torch.numel)
    raw[raw.index(weights.numpy().tobytes()[:64])] ^= 1  # and not in the padding between tensors
    (tmp_path / "latest.pt").write_bytes(raw)
    assert "a checksum is wrong" in train("tokenizer", tmp_path).text
    copy = tmp_path / "copy"
    shutil.copytree(tmp_path, copy)
    (copy / "latest.pt").write_bytes(raw[:999])
    assert "falling back" in run("train_tokenizer.py", "--eval_only", "--out", copy).text
    assert checkpoints.read(tmp_path / "latest.pt", verify=True)["step"] == 6


def test_a_new_run_never_overwrites_an_old_one(train, tmp_path):
    train("tokenizer", tmp_path, "--save_every=3")
    before = {file: file.read_bytes() for file in tmp_path.glob("*.*") if file.suffix in (".pt", ".json", ".jsonl")}
    changes = {
        "--d_model=64": "--d_model was 32",
        "--seed=1": "--seed was 0",
        "--optimizer=adamw": "--optimizer was muon",
    }
    changes |= {"--data=world:push:7": "the dataset was", f"--resume={tmp_path}/step_0000003.pt": "would overwrite"}
    for word, message in changes.items():
        train("tokenizer", tmp_path, word, status=2).refused(message)
    train("jepa", tmp_path, "--data=world:push:6", status=2).refused("does not fit")
    assert all(file.read_bytes() == raw for file, raw in before.items())
    run("train_tokenizer.py", "--config", tmp_path / "config.json", "--max_steps=7")
    assert summary(tmp_path)["step"] == 7


def test_a_resumed_run_keeps_its_own_flags_when_a_default_changes(small, tmp_path):
    script = edited_copy(ROOT / "train_tokenizer.py", tmp_path / "mine.py")
    run(script, *small("tokenizer"), "--out=whole", cwd=tmp_path)
    run(script, *small("tokenizer"), prelude=signal_at(3, "SIGTERM"), status=143, cwd=tmp_path)
    edited_copy(script, script, ("(4e-3, 1e-3,", "(9e-3, 1e-3,"), ("(2, 4, 12)", "(3, 4, 12)"))
    assert "kept from the checkpoint" in run(script, *small("tokenizer"), cwd=tmp_path).text
    assert losses(tmp_path / "out/mine") == losses(tmp_path / "whole")
    run(script, *small("tokenizer"), "--preset=small", cwd=tmp_path, status=2).refused("--depth was 2, now 4")


def test_the_wall_clock_stops_a_run_with_an_evaluation_and_a_save(train, tmp_path):
    train("moe", tmp_path, "--max_steps=100000", "--max_wall_hours=1e-9")
    assert summary(tmp_path)["status"] == "stopped"
    assert "error_px" in summary(tmp_path)["eval"]
    assert checkpoints.read(tmp_path / "latest.pt")["step"] == 1


def test_wandb_continues_one_run_and_its_failure_never_stops_training(train, tmp_path):
    words = ["--wandb_project=p", "--wandb_artifacts", "--video_save_local=0"]
    env = {name: str(tmp_path / "wandb-home") for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR")}
    for steps in (2, 4):
        assert "W&B failed" not in train("ctrlworld", tmp_path, *words, f"--max_steps={steps}", env=env).text
    assert len({folder.name.split("-")[-1] for folder in tmp_path.glob("wandb/offline-run-*")}) == 1
    assert [file.name for file in tmp_path.glob("samples/*.mp4")] == ["rollout_0000004.mp4"]
    done = train("ctrlworld", tmp_path, *words, prelude="import wandb; wandb.init = lambda **_: 1 / 0")
    assert "W&B failed" in done.text
    assert summary(tmp_path)["step"] == 6


@each_trainer
def test_a_copy_under_a_new_name_trains_resumes_and_evaluates(small, tmp_path, stage):
    copy = shutil.copy(ROOT / f"train_{stage}.py", tmp_path / "my_idea.py")
    out = tmp_path / "out/my_idea"
    run(copy, *small(stage), "--max_steps=3", "--precision=bf16", cwd=tmp_path)
    copy.write_text(copy.read_text() + "# edited\n")
    assert "changed: the text of my_idea.py" in run(copy, *small(stage), cwd=tmp_path).text
    run(copy, "--eval_only", cwd=tmp_path)
    assert summary(out / "eval")["eval"] == summary(out)["eval"]
    assert len(losses(out)) == 6
    assert (out / "my_idea.py").read_text() == copy.read_text()
    assert json.loads((out / "config.json").read_text())["out"] == str(out)


@each_trainer
def test_compiling_captures_graphs_once_and_keeps_the_curve(train, tmp_path, stage):
    """Dynamo traces for real. Inductor's code generation is left out, because it takes minutes on a CPU."""
    compiled = """
import functools, torch
graphs = []
def backend(graph, inputs):
    print("captured a graph")
    return graph.forward
torch.compile = functools.partial(torch.compile, backend=backend)
from support.meter import Meter
end_step = Meter.end_step
def announcing(*words):
    end_step(*words)
    print("stepped")
Meter.end_step = announcing
"""
    done = train(stage, tmp_path / "a", "--compile", "--eval_every=2", prelude=compiled, env={"PYTHONUNBUFFERED": "1"})
    first, _, later = done.text.partition("stepped")
    assert "captured a graph" in first
    assert "captured a graph" not in later
    train(stage, tmp_path / "b")
    assert losses(tmp_path / "a") == pytest.approx(losses(tmp_path / "b"), abs=2e-3)


@each_trainer
def test_bad_input_gets_one_message_before_any_work(tmp_path, stage):
    (tmp_path / "empty").mkdir()
    (tmp_path / "c.json").write_text('{"batch_size": "many"}')
    cases = {
        "--data=absent": "absent does not exist",
        "--data=empty": "is not a dataset",
        "--data=world:x": "world:push",
    }
    cases |= {"--batch_size=0": "at least 1", "--lr=nan": "--lr", "--max_stesp=3": "did you mean --max_steps?"}
    cases |= {
        "--device=cuda": "not available",
        "--config=c.json": "c.json: argument --batch_size",
        "--min_lr=9": "above --lr",
    }
    for word, message in cases.items():
        run(f"train_{stage}.py", word, cwd=tmp_path, status=2).refused(message)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.json", "empty"]
    assert "(default: tiny" in run(f"train_{stage}.py", "--help").text
