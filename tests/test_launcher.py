import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, finish, free_port, lerobot_v2, numbered, run_sh, start_run_sh, summary, write_video

from support import launch, nodes
from support.errors import InputError
from tools.soak import children

# A stand-in for a trainer, where the launcher is what is tested.
SCRIPT = """
import os, sys, time
seen = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")]
sys.stdout.write(" ".join(["ready", *seen, *sys.argv]) + "\\n")
if os.environ["RANK"] == os.environ.get("FAILING"):
    sys.exit(print("error: cannot build the cache: disk on fire", file=sys.stderr) or 2)
time.sleep(float(os.environ.get("SLEEP", 0)))
"""


def wait_for(process, text):
    assert any(text in line for line in process.stdout)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def two_nodes(folder, **variables):
    (folder / "fake.py").write_text(SCRIPT)
    cluster = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NUM_GPUS": 1, "SLEEP": 300}
    return [start_run_sh("fake.py", cwd=folder, NODE_RANK=node, **cluster | variables) for node in range(2)]


@pytest.fixture
def stages(monkeypatch, tmp_path):
    """Runs the launcher's logic, and returns the flags that it would give each stage."""

    def plan(*words, **variables):
        commands = {}

        def record(self, words):
            options = launch.parse_options(words[1:])
            commands[os.path.basename(words[0]).removeprefix("train_").removesuffix(".py")] = options

        monkeypatch.chdir(tmp_path)
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            for name in ("start", "finish", "run_on_first"):
                patch.setattr(nodes.Node, name, lambda *_: None)
            patch.setattr(nodes.Node, "run_on_all", record)
            patch.setattr(launch, "finished_on", lambda folder: ["other data"])
            patch.setattr(sys, "argv", ["launch", *words])
            launch.main()
        return commands

    return plan


def test_variables_reach_the_named_stage_and_presets_reach_all(stages, tmp_path):
    (tmp_path / "c.json").write_text("{}")
    variables = {
        "PER_DEVICE_BATCH": 3,
        "LR": 0.1,
        "MAX_STEPS": 9,
        "SAVE_STEPS": 4,
        "VIDEO_STEPS": 5,
        "FACT_CONFIG": "c.json",
    }
    variables |= {
        "PRESET": "small",
        "CACHE_DIR": "c",
        "WANDB_PROJECT": "p",
        "WANDB_RUN_NAME": "r",
        "VIDEO_SAVE_LOCAL": 0,
    }
    plan = stages("--smoke", "--lr", "0.2", OUTPUT_DIR="it's here", **variables)
    assert list(plan) == ["tokenizer", "ctrlworld", "jepa", "moe"]
    everywhere = {"preset": ["small"], "cache": ["c"], "wandb_project": ["p"], "smoke": []}
    assert plan["moe"] == everywhere | {"wandb_run_name": ["r-moe"], "out": [f"{tmp_path}/it's here/moe-smoke"]}
    named = {
        "batch_size": "3",
        "lr": "0.2",
        "max_steps": "9",
        "save_every": "4",
        "video_every": "5",
        "config": "c.json",
    }
    named |= {"video_save_local": "0", "wandb_run_name": "r", "vae": f"{tmp_path}/it's here/tokenizer-smoke/best.pt"}
    assert all(plan["ctrlworld"][flag] == [value] for flag, value in named.items())
    assert stages("jepa", MAX_STEPS=9, CONFIG="c.json") == {
        "jepa": {"max_steps": ["9"], "config": ["c.json"], "out": [f"{tmp_path}/out/jepa"]}
    }


def test_a_given_codec_replaces_the_tokenizer_stage(stages, tmp_path):
    assert list(stages("ctrlworld")) == ["tokenizer", "ctrlworld"]
    assert list(stages("ctrlworld", "--svd_model_path", "x")) == ["ctrlworld"]
    assert (
        stages("ctrlworld", VAE="v", TEXT_ENCODER="t")["ctrlworld"].items()
        >= {"vae": ["v"], "text_encoder": ["t"]}.items()
    )
    with pytest.raises(InputError, match="hf download Wan-AI"):
        stages("ctrlworld", WAN22_CKPT_DIR=tmp_path)
    for part in ("vae", "text_encoder"):
        (tmp_path / part).mkdir(), (tmp_path / part / "config.json").touch()
    assert stages("ctrlworld", WAN22_CKPT_DIR=tmp_path)["ctrlworld"]["text_encoder"] == [str(tmp_path)]


def test_stages_that_the_data_cannot_feed_are_skipped_and_outputs_stay_apart(stages, tmp_path, capfd):
    for name in ("a/videos", "b/videos"):
        write_video(tmp_path / name / "0.mp4", [numbered(0)] * 3)
    a, b = (stages(DATA_ROOT=name) for name in ("a/videos", "b/videos"))
    assert list(a) == ["tokenizer"] and a["tokenizer"]["out"] != b["tokenizer"]["out"]
    assert "skipping jepa: videos has no actions" in capfd.readouterr().out
    with pytest.raises(InputError, match="ctrlworld cannot train on this"):
        stages("ctrlworld", DATA_ROOT="a/videos")
    with pytest.raises(InputError, match="--n_heads"):  # before the tokenizer is trained
        stages("ctrlworld", "--n_heads=7")


@pytest.mark.parametrize("hosts, first", [("gpu[03-05,09],big7", "gpu03"), ("a,b[1-2]", "a"), ("r[1-2]n[7,9]", "r1n7")])
def test_slurms_variables_are_read_when_ours_are_unset(monkeypatch, hosts, first):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "4")
    with pytest.raises(InputError, match="needs MASTER_ADDR"):
        nodes.Node()
    monkeypatch.setenv("SLURM_JOB_NODELIST", hosts), monkeypatch.setenv("SLURM_NODEID", "2")
    node = nodes.Node()
    assert (node.count, node.rank, node.address, node.port) == (4, 2, first, 29701)
    monkeypatch.setenv("NODE_RANK", "1")
    assert nodes.Node().rank == 1


def test_the_whole_pipeline_runs_on_a_dataset_and_skips_what_is_done(tmp_path):
    lerobot_v2(tmp_path / "Zoë's data", length=30)
    variables = {"DATA_ROOT": "Zoë's data", "OUTPUT_DIR": 'my "runs"'}
    done = run_sh("--smoke", cwd=tmp_path, **variables)
    assert all(text in done.text for text in ("skipping moe", "psnr_mean_image", "psnr_copy", "rollout_0000002.mp4"))
    out = tmp_path / 'my "runs"'
    assert (out / "report.html").exists() and "psnr_copy" in (out / "train_node0.log").read_text()
    before = {file: file.stat().st_mtime_ns for file in out.glob("*/*.pt")}
    assert "tokenizer is done" in run_sh("ctrlworld", "--smoke", cwd=tmp_path, **variables).text
    assert len(before) == 9 and before == {file: file.stat().st_mtime_ns for file in before}
    run_sh("jepa", cwd=tmp_path, status=2, REQUIRE_FORCE=1, **variables).refused("no force or tactile column")


def test_an_env_file_is_sourced_and_the_schedulers_devices_are_left_alone(tmp_path):
    (tmp_path / "fake.py").write_text(SCRIPT)
    (tmp_path / "my env").write_text("NUM_GPUS=2\nLR=0.5\n")
    done = run_sh("fake.py", "--note", "it's $(x)", cwd=tmp_path, FACT_ENV_FILE="my env", CUDA_VISIBLE_DEVICES="5,7")
    assert all(text in done.text for text in ("ready 0 2 5,7", "ready 1 2 5,7", "--lr=0.5", "--note=it's $(x)"))
    run_sh(cwd=tmp_path, status=2, ENV_FILE="absent").refused("ENV_FILE absent does not exist")
    run_sh("trian", cwd=tmp_path, status=2).refused("is not a stage")
    run_sh("moe", cwd=tmp_path, status=2, NNODES=2).refused("needs MASTER_ADDR")
    run_sh("moe", cwd=tmp_path, status=2, NUM_GPUS="two").refused("NUM_GPUS=two")


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_one_node_ends_both_with_its_cause(tmp_path, failing):
    for done in map(finish, two_nodes(tmp_path, FAILING=failing)):
        assert done.statuses == [2] and "disk on fire" in done.text


@pytest.mark.parametrize("victim, how", [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP)])
def test_a_dead_node_ends_the_other_and_leaves_no_rank(tmp_path, victim, how):
    launchers = two_nodes(tmp_path, NODE_TIMEOUT=4)
    for launcher in launchers:
        wait_for(launcher, "ready")
    ranks = [children(launcher.pid)[0] for launcher in launchers]
    launchers[victim].send_signal(how)
    done = finish(launchers[1 - victim])
    launchers[victim].kill(), os.kill(ranks[victim], signal.SIGKILL)  # the stand-in does not watch its launcher
    assert done.statuses == [1] and f"error: node {victim} " in done.text and not alive(ranks[1 - victim])


def test_a_slow_cache_build_trips_no_timeout(train, tmp_path):
    slow = """
import os, time, data
write = data.SceneCache.write
data.SceneCache.write = lambda *words: (time.sleep(8), write(*words))[1]
"""
    train("moe", tmp_path, "--cache", tmp_path / "c", ranks=2, prelude=slow, env={"COLLECTIVE_TIMEOUT": "5"})
    assert summary(tmp_path)["status"] == "done"


def test_signals_to_run_sh_reach_the_trainers_and_no_rank_outlives_it(small, tmp_path):
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        launcher = start_run_sh("moe", *small("moe"), "--max_steps=100000", cwd=tmp_path, NUM_GPUS=2)
        wait_for(launcher, "minutes of training to go")
        ranks = children(launcher.pid)
        launcher.send_signal(number)
        done = finish(launcher)
        assert done.statuses == [status] and len(ranks) == 2
        assert number == signal.SIGKILL or (
            summary(tmp_path / "out" / os.listdir(tmp_path / "out")[0] / "moe")["step"] >= 10 and "saved" in done.text
        )
        deadline = time.monotonic() + 30
        while any(map(alive, ranks)):
            assert time.monotonic() < deadline


def test_the_trainers_run_under_bare_torchrun(small, tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        f"--master_port={free_port()}",
        "--",
    ]
    done = subprocess.run(
        [*command, ROOT / "train_moe.py", *small("moe")], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "× 2 ranks" in done.stdout, shlex.join(command) + done.stderr
    assert json.loads((tmp_path / "out/moe/summary.json").read_text())["step"] == 6


def test_a_signal_to_one_node_stops_both(tmp_path):
    launchers = two_nodes(tmp_path)
    for launcher in launchers:
        wait_for(launcher, "ready")
    launchers[1].send_signal(signal.SIGUSR1)
    assert [finish(launcher).statuses for launcher in launchers] == [[138], [138]]


@pytest.mark.parametrize("status, requeued", [(138, True), (0, False), (3, False)])
def test_the_sbatch_script_requeues_only_at_the_time_limit(tmp_path, status, requeued):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", ROOT / "docs/train.sbatch"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "requeue 7\n" * requeued)
