"""What a GPU would meet, without one: every trainer on a pretend GPU, and set-up beside a fake nvidia-smi."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, losses, run, run_sh, summary

from model import SwiGLU
from support import hardware

# Each adds to its trainer's small flags. The transformer's hidden width is 85, which a GPU pads.
NETWORKS = {
    "points": ["tokenizer", "--arch=points", "--mae_p_max=0", "--d_model=8", "--depth=1"],
    "anchored": ["tokenizer", "--mlp_ratio=4", "--grad_checkpoint", "--depth=1", "--time_every=1"],
    "mlp": ["ctrlworld", "--backbone=mlp", "--train_chunks=2", "--unroll=2", "--unroll_after=0"],
    "dit": ["ctrlworld", "--outcome_steps=0"],
    "jepa": ["jepa", "--eval_episodes=1", "--horizon=2", "--budget=10", "--trm=add"],
    "jepa_points": ["jepa", "--encoder=points", "--eval_episodes=1", "--budget=10", "--cem_correlation=0.5"],
    "moe": ["moe"],
}
ADD_TO_A_STEP = """
import optim, torch
norm = optim.NanGuard.grad_norm
optim.NanGuard.grad_norm = lambda guard, model: {}
"""
SMALL_DOCTOR = """
import multiprocessing, torch
from tools.doctor import checks, plans, trials
trials.SERVER = multiprocessing.get_context("fork")
checks.STEPS = 2
plan_for = plans.plan_for
plans.plan_for = lambda stage, words, folder: plan_for(stage, words + {}, folder)
torch.nn.Module.compile = lambda *args, **options: 1 / 0
"""
ON_A_MAC = """
import pytest, torch, torch.nn.functional as F
from support.dino import Dino
from tools.env import WorldEnv
with pytest.raises(TypeError, match="no float64"):
    torch.ones(1, device="cuda").double()
with pytest.raises(RuntimeError, match="sizes that divide"):
    F.adaptive_avg_pool2d(torch.ones(1, 1, 128, 128, device="cuda"), 9)

env = WorldEnv({!r}, starts=1)
env.reset(seed=0)
env.step(env.action_space.sample())
model = env.episodes.model
assert model.state.is_cuda and model.robot.scaled_state(model.state, 1).isfinite().all()

dino = Dino.__new__(Dino)
dino.device = model.state.device
dino.grid = lambda pictures: (9, 12)
truth = torch.rand(2, 3, 128, 170) * 0.133
expected = F.adaptive_avg_pool2d(truth.amax(1), (9, 12)).flatten(1) > 0.1
assert dino.moving(truth.to(dino.device), 0).cpu().equal(expected) and 0 < expected.sum() < expected.numel()
"""


@pytest.fixture(scope="session")
def on_gpu(tmp_path_factory):
    """Runs commands, which are pairs of a prelude and a command line, and gives what each printed."""
    if not (torch.version.cuda and sys.platform == "linux" and shutil.which("cc")):
        pytest.skip("the pretend GPU needs Linux, a CUDA build of torch and a C compiler")
    driver = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
    subprocess.run(compiler, input=pretend_gpu.DRIVER, text=True, check=True)

    def run_all(commands, cwd):
        jobs = [
            [f"{number}.log", prelude, [str(ROOT / script), *map(str, words)]]
            for number, (prelude, (script, *words)) in enumerate(commands)
        ]
        options = {"cwd": cwd, "env": os.environ | {"LD_PRELOAD": str(driver)}, "timeout": 600, "check": True}
        subprocess.run([sys.executable, pretend_gpu.__file__], input=json.dumps(jobs), text=True, **options)
        return [(cwd / log).read_text() for log, _, _ in jobs]

    return run_all


def test_every_trainer_trains_evaluates_and_resumes_on_a_gpu_and_waits_once_a_step(on_gpu, small, train, tmp_path):
    commands = {}
    for name, (stage, *words) in NETWORKS.items():
        words = [f"train_{stage}.py", *small(stage), *words, "--preset=tiny", "--smoke", f"--out={name}"]
        commands[name, "bf16"] = "", [*words, "--max_steps=1"]
        commands[name, "fp16"] = "", [*words, "--max_steps=2", "--precision=fp16"]
    jepa = ["train_jepa.py", *small("jepa"), "--preset=tiny", "--max_steps=1", "--smoke"]
    commands["wait"] = ADD_TO_A_STEP.format("norm(guard, model) * bool(norm(guard, model))"), [*jepa, "--out=wait"]
    commands["mix"] = ADD_TO_A_STEP.format("(norm(guard, model)[None] + torch.ones(1))[0]"), [*jepa, "--out=mix"]
    texts = dict(zip(commands, on_gpu(commands.values(), tmp_path)))

    assert "a step waited in: main mean_over_ranks" in texts.pop("wait")
    assert "got tensors on cuda:0 and on the CPU" in texts.pop("mix")
    for (name, precision), text in texts.items():
        assert f"{precision} on 1 × pretend GPU" in text and text.endswith("status 0\n"), text
        assert "WARNING" not in text.replace("WARNING: on world", ""), text
        reads_counts = (name, precision) == ("moe", "fp16")  # there is no grouped kernel in fp16
        assert re.findall("a step waited in: (.*)", text) == ["_one_by_one " * reads_counts + "mean_over_ranks"], name
        assert summary(tmp_path / name)["step"] == 2

    for name in ("anchored", "moe"):  # padded products, and experts one by one
        stage, *words = NETWORKS[name]
        train(stage, tmp_path / f"cpu-{name}", *words, "--smoke")
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / f"cpu-{name}")[:2], rel=0.02)


def test_the_environment_and_the_dino_score_keep_the_rules_of_mps(on_gpu, world_model, tmp_path):
    (text,) = on_gpu([(ON_A_MAC.format(str(world_model)), ["tools/env.py"])], tmp_path)
    assert text.endswith("status 0\n"), text


def test_the_doctor_tries_each_precision_on_a_gpu_and_goes_on_after_a_failure(on_gpu, small, tmp_path):
    prelude = SMALL_DOCTOR.format([str(word) for word in small("jepa")])
    (text,) = on_gpu([(prelude, ["tools/doctor/__main__.py", "jepa", "--preset=tiny", "--json=d.json"])], tmp_path)
    assert "FAILED: jepa, bf16, compiled: ZeroDivisionError" in text and text.endswith("status 1\n"), text
    result = json.loads((tmp_path / "d.json").read_text())
    jepa = result["trainers"]["jepa"]
    assert [jepa["trials"][name]["resumed"] for name in ("bf16", "fp16", "fp32")] == [False, True, True]
    assert jepa["against_cpu"]["fp32"]["gap"] < 1e-4 and 0 < jepa["against_cpu"]["bf16"]["gap"] < 0.05
    assert jepa["largest_batch"] > 4 and len(result["failures"]) == 1


def test_the_doctor_on_a_cpu_trains_and_resumes(tmp_path):
    done = run_sh("doctor", "tokenizer", "--json=d.json", cwd=tmp_path)
    report = json.loads((tmp_path / "d.json").read_text())["trainers"]["tokenizer"]
    first, second = report["trials"].values()
    assert (first["batch_size"], first["resumed"], second["resumed"]) == (8, False, True)
    assert first["hours"] == pytest.approx(4000 * first["step_seconds"] / 3600)
    assert "nothing failed" in done.text
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["doctor.log"]


def test_a_padded_swiglu_gives_the_same_numbers_and_gradients():
    layer = SwiGLU(16, 21, bias=True)
    x = torch.randn(5, 16)
    plain, padded = (
        [y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))] for y in (layer(x), layer.padded(x))
    )
    torch.testing.assert_close(padded, plain)


@pytest.mark.parametrize("kernel, more", [("flash", ()), ("efficient", (None, False)), ("cudnn", (None, False))])
def test_grouped_queries_are_counted_without_torchs_own_formula(kernel, more, monkeypatch):
    monkeypatch.setattr("torch.utils.flop_counter.sdpa_flop_count", lambda *shapes: 1 / 0)  # torch 2.11's asserts
    q = torch.empty(2, 6, 10, 8, device="meta")
    k = torch.empty(2, 2, 10, 8, device="meta")
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    expected = hardware.forward_flops(lambda: F.scaled_dot_product_attention(q, k, k, enable_gqa=True))
    assert hardware.forward_flops(lambda: operator(q, k, k, *more)) == expected == 4 * 2 * 6 * 10 * 10 * 8


def test_a_statistic_that_fails_does_not_end_a_run(train, tmp_path):
    broken = "from support import hardware; hardware.forward_flops = lambda forward: 1 / 0"
    assert "flops_share is left out" in train("moe", tmp_path, prelude=broken).text
    assert summary(tmp_path)["status"] == "done"


def test_worker_processes_give_the_batches_of_threads_and_outlive_a_signal(train, tmp_path):
    to_the_whole_group = """
import os, signal
from support.meter import Meter
os.setpgid(0, 0)
Meter.start_step = lambda meter: meter.steps_left == 4 and os.killpg(0, signal.SIGTERM)
"""
    words = ["--num_workers=2", "--grad_accum=2", "--worker_processes"]
    train("ctrlworld", tmp_path / "a", "--grad_accum=2")
    train("ctrlworld", tmp_path / "b", *words, prelude=to_the_whole_group, status=128 + signal.SIGTERM)
    train("ctrlworld", tmp_path / "b", *words)
    assert losses(tmp_path / "a") == losses(tmp_path / "b")


# ------------------------------------------------------------------------------------------------------------ set-up


def fake_nvidia_smi(folder, line):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\necho '{line}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    "line, build",
    [
        ("NVIDIA H100 80GB HBM3, 580.65.06, 9.0", None),
        ("NVIDIA A100-SXM4-80GB, 535.104.05, 8.0", "cu126"),
        ("Tesla V100-SXM2-32GB, 580.65.06, 7.0", "cu126"),
        ("NVIDIA B200, 570.133.20, 10.0", "cu128"),
    ],
)
def test_set_up_installs_the_torch_that_suits_the_driver_once(line, build, tmp_path):
    shutil.copytree(ROOT / "support", tmp_path / "support")
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["not-installed"]')
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/pip").touch()
    (tmp_path / ".venv/bin/python").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / ".venv/bin/python").chmod(0o755)
    env = os.environ | fake_nvidia_smi(tmp_path, line)
    for _ in range(2):
        subprocess.run([sys.executable, "-P", tmp_path / "support/launch/setup.py"], env=env, check=True)
    installs = [call.split()[-1] for call in (tmp_path / "calls").read_text().splitlines() if "pip install" in call]
    assert installs == [f"https://download.pytorch.org/whl/{build}"] * bool(build) + ["not-installed"]


@pytest.mark.skipif(os.path.exists("/dev/nvidia0"), reason="this machine has a GPU of its own")
def test_gpus_that_torch_cannot_use_are_refused_unless_the_cpu_is_asked_for(train, tmp_path):
    env = fake_nvidia_smi(tmp_path, "Tesla V100-SXM2-32GB, 535.104.05, 7.0")
    phrases = "2 × Tesla V100", "--device cpu", "--index-url https://download.pytorch.org/whl/cu126"
    train("moe", tmp_path / "a", env=env, status=2).refused(*phrases)
    run("tools/stages.py", tmp_path, "", ROOT / "train_ctrlworld.py", env=env, cwd=tmp_path, status=2).refused(*phrases)
    seen_but_too_old = """
import torch
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 2
torch.cuda.get_arch_list = lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"]
torch.cuda.get_device_capability = lambda index: (7, 0)
"""
    train("moe", tmp_path / "a", env=env, prelude=seen_but_too_old, status=2).refused(*phrases)
    train("moe", tmp_path / "a", "--device=cpu", "--max_steps=1", env=env)
