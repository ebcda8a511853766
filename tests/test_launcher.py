"""run.sh: its plan of stages, its variables, and every row of the manual's table of faults that is the launcher's."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, finish, free_port, lerobot_v2, numbered, run_sh, start_run_sh, summary, write_video

from support.errors import InputError
from support.launch import cluster
from support.storage import scripts
from tools import stages as planner
from tools.soak import children

# A stand-in for a trainer, where the launcher is what is tested.
SCRIPT = """
import os, signal, sys, time
def save(number, frame):
    time.sleep(float(os.environ["SAVING"]))
    print("saved")
    sys.exit(128 + number)
if "SAVING" in os.environ:
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
assert "TORCHELASTIC_RUN_ID" in os.environ  # which torch's own launcher sets
seen = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")]
sys.stdout.write(" ".join(["ready", *seen, *sys.argv]) + "\\n")
if os.environ["RANK"] == os.environ.get("FAILING"):
    print("error: cannot build the cache: disk on fire", file=sys.stderr)
    sys.exit(2)
time.sleep(float(os.environ.get("SLEEP", 0)))
"""


def wait_for(process, text):
    assert any(text in line for line in process.stdout)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def ranks_of(launcher):
    [torchrun] = children(launcher.pid)
    return children(torchrun)


def wait_until_gone(pids):
    deadline = time.monotonic() + 30
    while any(map(alive, pids)):
        assert time.monotonic() < deadline


def two_nodes(folder, **variables):
    (folder / "fake.py").write_text(SCRIPT)
    job = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NUM_GPUS": 1, "SLEEP": 300}
    return [start_run_sh("fake.py", cwd=folder, NODE_RANK=node, **job | variables) for node in range(2)]


@pytest.fixture
def stages(monkeypatch, tmp_path):
    """Plans a command, and returns each stage's flags as bash hands them over and its trainer reads them."""
    monkeypatch.chdir(tmp_path)

    def plan(target, *words, **variables):
        folder = tmp_path / f"plan-{len(list(tmp_path.glob('plan-*')))}"
        folder.mkdir()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            patch.setattr(sys, "argv", ["", str(folder), target, str(scripts.stock(target or "ctrlworld")), *words])
            planner.main()
        planned = {}
        for file in sorted(folder.glob("stage_*.sh")):
            command = ["bash", "-c", '. "$0"; printf "%s\\n" "$script" "${flags[@]}"', file]
            script, *flags = subprocess.check_output(command, text=True).splitlines()
            trainer = scripts.import_script(ROOT / script)
            args = trainer.parse_args(flags)
            planned[trainer.KIND] = {name: getattr(args, name) for name in args.given}
        return planned

    return plan


def test_variables_reach_the_named_stage_and_presets_reach_all(stages, tmp_path):
    (tmp_path / "c.json").write_text("{}")
    for_one = {"PER_DEVICE_BATCH": 3, "LR": 0.1, "MAX_STEPS": 9, "SAVE_STEPS": 4, "VIDEO_STEPS": 5}
    for_one |= {"FACT_CONFIG": "c.json", "VIDEO_SAVE_LOCAL": 0}
    for_all = {"PRESET": "small", "CACHE_DIR": "c", "WANDB_PROJECT": "p", "WANDB_RUN_NAME": "r"}
    plan = stages("", "--smoke", "--learning-rate", "0.2", OUTPUT_DIR="it's $(here)", **for_one, **for_all)
    assert list(plan) == ["tokenizer", "ctrlworld", "jepa", "moe"]
    out = tmp_path / "it's $(here)"
    everywhere = {"preset": "small", "cache": str(tmp_path / "c"), "wandb_project": "p", "smoke": True}
    assert plan["moe"] == everywhere | {"wandb_run_name": "r-moe", "out": str(out / "moe-smoke")}
    assert plan["ctrlworld"] == everywhere | {
        "batch_size": 3,
        "lr": 0.2,
        "max_steps": 9,
        "save_every": 4,
        "video_every": 5,
        "config": str(tmp_path / "c.json"),
        "video_save_local": False,
        "wandb_run_name": "r",
        "vae": str(out / "tokenizer-smoke/best.pt"),
        "out": str(out / "ctrlworld-smoke"),
    }
    assert stages("jepa", MAX_STEPS=9) == {"jepa": {"max_steps": 9, "out": str(tmp_path / "out/jepa")}}


def test_data_flags_reach_the_tokenizer_from_an_alias_or_a_config(stages, tmp_path):
    root = lerobot_v2(tmp_path / "d", cameras=("a", "b"))
    (tmp_path / "c.json").write_text(json.dumps({"dataset_root": str(root), "cameras": ["b", "a"], "d_model": 8}))
    for words in (["--dataset-root", "d", "--cameras", "b", "a"], ["--config=c.json"]):
        tokenizer = stages("ctrlworld", *words)["tokenizer"]
        assert tokenizer.keys() == {"data", "cameras", "out"}
        assert (tokenizer["data"], tokenizer["cameras"]) == ([str(root)], ["b", "a"])


def test_a_given_codec_replaces_the_tokenizer_stage(stages, tmp_path):
    assert list(stages("ctrlworld")) == ["tokenizer", "ctrlworld"]
    assert list(stages("ctrlworld", "--svd_model_path", "x")) == ["ctrlworld"]
    [given] = stages("ctrlworld", VAE="v", TEXT_ENCODER="t").values()
    assert (given["vae"], given["text_encoder"]) == ("v", "t")
    with pytest.raises(InputError, match="hf download Wan-AI"):
        stages("ctrlworld", WAN22_CKPT_DIR=tmp_path)
    for part in ("vae", "text_encoder"):
        (tmp_path / part).mkdir()
        (tmp_path / part / "config.json").touch()
    assert stages("ctrlworld", WAN22_CKPT_DIR=tmp_path)["ctrlworld"]["text_encoder"] == str(tmp_path)


def test_stages_that_the_data_cannot_feed_are_skipped_and_outputs_stay_apart(stages, tmp_path, capfd):
    for name in ("a/videos", "b/videos"):
        write_video(tmp_path / name / "0.mp4", [numbered(0)] * 3)
    a = stages("", DATA_ROOT="a/videos")
    b = stages("", DATA_ROOT="b/videos")
    assert list(a) == ["tokenizer"]
    assert a["tokenizer"]["out"] != b["tokenizer"]["out"]
    assert "skipping jepa: videos has no actions" in capfd.readouterr().out
    with pytest.raises(InputError, match="ctrlworld cannot train on this"):
        stages("ctrlworld", DATA_ROOT="a/videos")
    with pytest.raises(InputError, match="--n_heads"):  # before the tokenizer is trained
        stages("ctrlworld", "--n_heads=7")


@pytest.mark.parametrize("hosts, first", [("gpu[03-05,09],big7", "gpu03"), ("a,b[1-2]", "a"), ("r[1-2]n[7,9]", "r1n7")])
def test_slurms_variables_are_read_when_ours_are_unset(monkeypatch, hosts, first):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "4")
    with pytest.raises(InputError, match="needs MASTER_ADDR"):
        cluster.find_place("out")
    monkeypatch.setenv("SLURM_JOB_NODELIST", hosts)
    monkeypatch.setenv("SLURM_NODEID", "2")
    place = cluster.find_place("out")
    assert (place.nodes, place.node_rank, place.address) == (4, 2, first)
    monkeypatch.setenv("NODE_RANK", "1")
    assert cluster.find_place("out").node_rank == 1


def test_a_jobs_port_is_its_own_unless_one_is_given(monkeypatch):
    def port(folder, **variables):
        with monkeypatch.context() as patch:
            for name, value in ({"NNODES": "2", "MASTER_ADDR": "127.0.0.1"} | variables).items():
                patch.setenv(name, value)
            return cluster.find_place(folder).port

    assert port("/a", NODE_RANK="0") == port("/a", NODE_RANK="1")
    assert len({port("/a"), port("/b"), port("/a", SLURM_JOB_ID="1"), port("/a", SLURM_JOB_ID="2")}) == 4
    assert port("/a", MASTER_PORT="29701", SLURM_JOB_ID="1") == 29701


def test_two_jobs_on_one_first_node_leave_each_other_alone(tmp_path):
    healthy = two_nodes(tmp_path, MASTER_PORT="", OUTPUT_DIR="a")
    failing = two_nodes(tmp_path, MASTER_PORT="", OUTPUT_DIR="b", FAILING=1)
    for launcher in healthy:
        wait_for(launcher, "ready")
    assert [finish(launcher).statuses for launcher in failing] == [[2], [2]]
    for intruder in two_nodes(tmp_path, MASTER_PORT="", OUTPUT_DIR="a"):  # the same job again, by mistake
        finish(intruder).refused("another run")
    healthy[1].send_signal(signal.SIGUSR1)  # to one node, and both stop
    assert [finish(launcher).statuses for launcher in healthy] == [[138], [138]]


def test_the_whole_pipeline_runs_on_a_dataset_and_skips_what_is_done(tmp_path):
    lerobot_v2(tmp_path / "Zoë's data", length=30)
    variables = {"DATA_ROOT": "Zoë's data", "OUTPUT_DIR": 'my "runs"'}
    out = tmp_path / 'my "runs"'
    done = run_sh("--smoke", "--max_wall_hours=1e-9", cwd=tmp_path, **variables)
    assert summary(out / "ctrlworld-smoke")["status"] == "stopped"
    assert not (out / "jepa-smoke").exists()
    assert done.text.index("== check") < done.text.index(": training") < done.text.index("== report")

    tokenizer = {file: file.stat().st_mtime_ns for file in out.glob("tokenizer-smoke/*.pt")}
    done = run_sh("--smoke", cwd=tmp_path, **variables)
    for text in ("skipping moe", "tokenizer is done", "psnr_mean_image", "psnr_copy", "rollout_0000002.mp4"):
        assert text in done.text
    assert len(tokenizer) == 3
    assert tokenizer == {file: file.stat().st_mtime_ns for file in tokenizer}
    assert summary(out / "jepa-smoke")["status"] == "done"
    assert (out / "report.html").exists()
    assert "psnr_copy" in (out / "train_node0.log").read_text()
    run_sh("jepa", cwd=tmp_path, status=2, REQUIRE_FORCE=1, **variables).refused("no force or tactile column")


def test_no_stop_leaves_the_stage_in_the_background_running(tmp_path):
    out = tmp_path / "out"
    metrics = out / "moe/metrics.jsonl"
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        shutil.rmtree(out, ignore_errors=True)
        launcher = start_run_sh("--max_episodes=8", cwd=tmp_path, OMP_NUM_THREADS=2)
        while not (metrics.exists() and metrics.read_text()):
            assert launcher.poll() is None, launcher.stdout.read()
            time.sleep(0.1)
        stages = children(launcher.pid)
        launcher.send_signal(number)
        assert finish(launcher).statuses == [status]
        assert len(stages) == 2
        wait_until_gone(stages)
    assert summary(out / "moe")["status"] == "stopped"


def test_an_env_file_is_sourced_and_the_schedulers_devices_are_left_alone(tmp_path):
    (tmp_path / "fake.py").write_text(SCRIPT)
    (tmp_path / "my env").write_text("NUM_GPUS=2\nLR=0.5\n")
    done = run_sh("fake.py", "--note", "it's $(x)", cwd=tmp_path, FACT_ENV_FILE="my env", CUDA_VISIBLE_DEVICES="5,7")
    for text in ("ready 0 2 5,7", "ready 1 2 5,7", "--lr=0.5", "--note it's $(x)"):
        assert text in done.text
    run_sh(cwd=tmp_path, status=2, ENV_FILE="absent").refused("ENV_FILE absent does not exist")
    run_sh("trian", cwd=tmp_path, status=2).refused("is not a stage")
    run_sh("moe", cwd=tmp_path, status=2, NUM_GPUS="two").refused("NUM_GPUS=two")


def test_a_failure_on_the_first_node_ends_both_with_its_cause(tmp_path):
    for done in map(finish, two_nodes(tmp_path, FAILING=0)):
        assert done.statuses == [2]
        assert "disk on fire" in done.text


@pytest.mark.parametrize("victim, how", [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP)])
def test_a_dead_node_ends_the_other_and_leaves_no_rank(tmp_path, victim, how):
    launchers = two_nodes(tmp_path, NODE_TIMEOUT=4)
    for launcher in launchers:
        wait_for(launcher, "ready")
    survivors_ranks = ranks_of(launchers[1 - victim])
    processes = [launchers[victim].pid, *children(launchers[victim].pid), *ranks_of(launchers[victim])]
    for pid in processes:
        os.kill(pid, how)
    done = finish(launchers[1 - victim])
    subprocess.run(["kill", "-KILL", *map(str, processes)], capture_output=True)
    assert done.statuses == [1]
    assert f"error: node {victim} " in done.text
    assert not any(map(alive, survivors_ranks))


def test_a_save_may_outlast_torchruns_30_seconds_and_a_repeated_signal(tmp_path):
    (tmp_path / "fake.py").write_text(SCRIPT)
    launcher = start_run_sh("fake.py", cwd=tmp_path, SLEEP=300, SAVING=32)
    wait_for(launcher, "ready")
    launcher.send_signal(signal.SIGTERM)
    time.sleep(1)
    launcher.send_signal(signal.SIGTERM)
    done = finish(launcher)
    assert done.statuses == [143]
    assert "saved" in done.text


def test_a_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    (tmp_path / "fake.py").write_text(SCRIPT)
    launcher = start_run_sh("fake.py", cwd=tmp_path, SLEEP=300, SAVING=300)
    wait_for(launcher, "ready")
    ranks = ranks_of(launcher)
    launcher.send_signal(signal.SIGINT)
    time.sleep(1)
    assert all(map(alive, ranks))
    launcher.send_signal(signal.SIGINT)
    assert finish(launcher).statuses == [130]
    wait_until_gone(ranks)


def test_a_slow_cache_build_trips_no_timeout(train, tmp_path):
    slow = """
import os, time, data
write = data.SceneCache.write
data.SceneCache.write = lambda *words: (time.sleep(8), write(*words))[1]
"""
    train("moe", tmp_path, "--cache", tmp_path / "c", ranks=2, prelude=slow, env={"COLLECTIVE_TIMEOUT": "5"})
    assert summary(tmp_path)["status"] == "done"


def test_a_signal_to_run_sh_makes_every_rank_save(small, tmp_path):
    words = [*small("moe"), "--max_steps=100000", "--out=run", "--cache=fresh"]
    launcher = start_run_sh("moe", *words, cwd=tmp_path, NUM_GPUS=2)
    for text in ("== run: caches", "caching", "== run: training", "minutes of training to go"):  # in this order
        wait_for(launcher, text)
    ranks = ranks_of(launcher)
    launcher.send_signal(signal.SIGTERM)
    done = finish(launcher)
    assert done.statuses == [143]
    assert len(ranks) == 2
    assert summary(tmp_path / "run")["step"] >= 20
    assert "saved" in done.text
    wait_until_gone(ranks)


@pytest.mark.parametrize("victim", ["run.sh", "torchrun"])
def test_no_rank_outlives_a_killed_launcher(tmp_path, victim):
    (tmp_path / "fake.py").write_text("from support import ranks\nranks.follow_launcher()\n" + SCRIPT)
    launcher = start_run_sh("fake.py", cwd=tmp_path, SLEEP=300)
    wait_for(launcher, "ready")
    ranks = ranks_of(launcher)
    os.kill(launcher.pid if victim == "run.sh" else children(launcher.pid)[0], signal.SIGKILL)
    assert finish(launcher).statuses == [-9 if victim == "run.sh" else 137]
    wait_until_gone(ranks)


def test_the_trainers_run_under_bare_torchrun_and_leave_no_thread_that_could_abort_the_exit(small, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, pathlib\n"
        "names = lambda: [file.read_text() for file in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "atexit.register(lambda: print('at exit:', names()))\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    command = [*torchrun, "--", ROOT / "train_moe.py", *small("moe")]
    env = dict(os.environ, PYTHONPATH=str(tmp_path))
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "× 2 ranks" in done.stdout, done.stderr
    assert done.stdout.count("at exit:") >= 2 and "gloo_runloop" not in done.stdout
    assert json.loads((tmp_path / "out/moe/summary.json").read_text())["step"] == 6


@pytest.mark.parametrize("status, requeued", [(138, True), (0, False), (3, False)])
def test_the_sbatch_script_requeues_only_at_the_time_limit(tmp_path, status, requeued):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", ROOT / "docs/train.sbatch"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "requeue 7\n" if requeued else "")


def test_the_sbatch_script_requeues_though_the_save_outlasts_its_time(tmp_path):
    slow = 'echo "$1"; kill -USR1 "$PPID"; exec sleep 5 >/dev/null'
    for name, body in {"srun": slow, "scancel": 'echo "$@"', "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "64"}
    command = ["bash", ROOT / "docs/train.sbatch"]
    printed = subprocess.check_output(command, env=env | {"SAVE_SECONDS": "0"}, text=True)
    assert printed.splitlines() == ["--cpus-per-task=64", "--signal=USR1 7", "requeue 7"]
