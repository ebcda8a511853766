"""Collect, train, imagine, repeat: datasets that grow, episodes that end, and agents that go on."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from helpers import ROOT, run, summary

from sources import open_source
from tools.env import WorldEnv

LEFT = "def act(frames, instruction, state):\n    assert frames.shape == (1, 3, 43, 64)\n    return [0]"


def collect(*words, **options):
    return run("tools/collect.py", *words, **options)


def test_a_dataset_grows_by_true_episodes_from_new_seeds_and_keeps_its_old_ones(tmp_path, cached):
    folder = tmp_path / "episodes"
    collect("random", "gym:CartPole-v1", folder, "--steps=50", "--size=64")
    old = {file: file.read_bytes() for file in folder.iterdir()}
    (tmp_path / "p.py").write_text(LEFT)
    words = ["p.py:act", "gym:CartPole-v1", folder, "--until=150", "--size=64", "--json=r.json"]
    collect(*words, cwd=tmp_path)
    assert all(file.read_bytes() == raw for file, raw in old.items())
    assert "0 episodes, 0 steps" in collect(*words, cwd=tmp_path).text

    tapes = [np.load(file) for file in sorted(folder.glob("*.npz"))]
    assert len({int(tape["seed"]) for tape in tapes}) == len(tapes) and not tapes[-1]["actions"].any()
    steps = [len(tape["actions"]) for tape in tapes]
    assert sum(steps[:-1]) < 150 <= sum(steps) == json.loads((tmp_path / "r.json").read_text())["dataset_steps"]
    cache = cached(folder, frame_stride=0, fit="stretch")
    env = gymnasium.make("CartPole-v1")
    for episode, tape in enumerate(tapes):
        env.reset(seed=int(tape["seed"]))
        for row in range(1, cache.lengths[episode]):
            state, reward, terminated, _, _ = env.step(int(cache.actions(episode)[row, 0, 0]))
            assert (cache.state(episode)[row] == state).all() and cache.reward(episode)[row] == reward
        assert terminated and cache.source.episode(episode).terminated

    collect("random", "gym:Pendulum-v1", folder, status=2).refused("has the world gym:CartPole-v1")
    collect("random", "gym:Pendulum-v1", tmp_path, status=2).refused("is not empty")
    (folder / "episode_000000.npz").write_bytes(old[folder / "episode_000000.npz"][:999])
    assert "episode_000000.npz is damaged" in run("data.py", "check", folder, status=None).text


def test_a_built_in_world_is_collected_with_its_cameras_and_its_instruction(tmp_path):
    collect("random", "world:push", tmp_path, "--episodes=1", "--size=32")
    world, source = open_source("world:push"), open_source(str(tmp_path))
    episode = source.episode(0)
    assert source.cameras == world.cameras and episode.instruction and not episode.terminated
    step = world.simulator(episode.state[0])
    np.testing.assert_allclose([step(action) for action in episode.actions[:5]], episode.state[1:6], atol=1e-3)


def test_exploring_replaces_its_share_of_a_policys_actions_and_holds_each_random_one(tmp_path):
    (tmp_path / "p.py").write_text("def act(frames, instruction):\n    return [0.0]")
    collect("p.py:act", "gym:Pendulum-v1", "episodes", "--episodes=5", "--explore=0.3", "--size=16", cwd=tmp_path)
    actions = np.concatenate([np.load(file)["actions"][:, 0] for file in tmp_path.glob("episodes/*.npz")])
    random = actions[actions != 0]
    assert len(random) / len(actions) == pytest.approx(0.3, abs=0.1)
    assert len(random) / len(set(random)) == pytest.approx(4, abs=1)


def test_gym_policy_is_refused_with_the_command_that_replaces_it():
    run("train_jepa.py", "--data=gym:CartPole-v1", "--gym_policy=p.py:act", status=2).refused("run.sh collect")


def test_the_model_learns_where_episodes_end_and_an_agent_keeps_away(tmp_path):
    """Every step earns 1, so the end is all that there is to learn from."""
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    world = "gym:dot_envs:Cliff-v0"
    collect("random", world, "episodes", "--steps=1500", "--no_state", "--json=random.json", cwd=tmp_path)
    assert open_source(str(tmp_path / "episodes")).episode(0).state is None
    collect("random", world, "episodes", cwd=tmp_path, status=2).refused("state_names")
    common = ["--data=episodes", "--eval_batches=1", "--log_every=0"]
    words = "--H 32 --W 32 --n_latents 2 --d_model 16 --max_steps 150"
    run("train_tokenizer.py", *common, *words.split(), cwd=tmp_path)
    words = "--d_model 48 --depth 2 --max_steps 250 --batch_size 16 --train_chunks 8 --redraw false"
    run("train_ctrlworld.py", *common, *words.split(), cwd=tmp_path)
    scores = summary(tmp_path / "out/ctrlworld")["eval"]
    assert scores["end_brier"] < scores["end_brier_mean"]

    env = WorldEnv(tmp_path / "out/ctrlworld")
    for action, ends in {0: False, 1: True}.items():  # right, and left over the edge
        env.reset(seed=0)
        assert any(env.step(action)[2] for _ in range(6)) == ends

    words = ["out/ctrlworld", "--batch_size=32", "--width=32", "--episodes=10"]
    run("tools/agent.py", *words, "--max_steps=60", "--out=first", cwd=tmp_path)
    agent, random, _ = json.loads((tmp_path / "first/scores.json").read_text())["policies"]
    assert agent["return"] == pytest.approx(30, abs=1) and random["return"] < 30
    collect("agent:first", world, "--json=true.json", cwd=tmp_path)
    assert json.loads((tmp_path / "random.json").read_text())["return"] < 24
    assert json.loads((tmp_path / "true.json").read_text())["return"] > 28

    run("tools/agent.py", *words, "--init=first", "--max_steps=0", "--out=second", cwd=tmp_path)
    first, second = (torch.load(tmp_path / name / "agent.pt") for name in ("first", "second"))
    torch.testing.assert_close([second["actor"], second["critic"]], [first["actor"], first["critic"]])


def test_a_curious_agent_goes_where_random_actions_seldom_do(tmp_path):
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    world = "gym:dot_envs:Corner-v0"
    collect("random", world, "episodes", "--steps=1500", "--no_state", cwd=tmp_path)
    common = ["--data=episodes", "--eval_batches=1", "--log_every=0", "--max_steps=150"]
    run("train_tokenizer.py", *common, "--H=32", "--W=32", "--n_latents=2", "--d_model=16", cwd=tmp_path)
    words = "--d_model 48 --depth 2 --batch_size 16 --train_chunks 8 --redraw false --miss_rate 0"
    run("train_ctrlworld.py", *common, *words.split(), cwd=tmp_path)
    words = ["--batch_size=32", "--width=32", "--episodes=1", "--max_steps=60", "--curiosity=1", "--saturation=0"]
    run("tools/agent.py", "out/ctrlworld", *words, "--velocities", "--latent_noise=0.1", "--out=agent", cwd=tmp_path)

    def mean_x(policy, folder):
        collect(policy, world, folder, "--episodes=5", cwd=tmp_path)
        return np.mean([np.load(file)["state"][:, 0].mean() for file in (tmp_path / folder).glob("*.npz")])

    assert mean_x("agent:agent", "curious") > 3 * mean_x("random", "random")


def test_the_loop_resumes_where_it_was_cut_off_and_keeps_its_best_round(tmp_path):
    """Its run.sh is replaced by one that gives the same commands far less to do, and fails once."""
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/online.sh", tmp_path / "docs")
    (tmp_path / "run.sh").write_text(f"""
        echo "$1" >> commands
        case "$*" in
        agent*round-2*) [ -e failed ] || {{ touch failed; exit 1; }} ;;
        esac
        case "$*" in
        agent*) less="--max_steps=2 --frames=3" ;;
        tokenizer* | ctrlworld*) less="--max_steps=2 --batch_size=2" ;;
        esac
        exec bash {ROOT}/run.sh "$@" $less""")
    command = ["bash", "docs/online.sh", "dot_envs:Cliff-v0", "2"]
    env = dict(os.environ, PYTHON=sys.executable, OUTPUT_DIR="my out", STEPS="50", EPISODES="7")
    assert [subprocess.run(command, cwd=tmp_path, env=env).returncode for _ in range(3)] == [1, 0, 0]
    assert (tmp_path / "commands").read_text().split().count("tokenizer") == 3  # the round that failed has it twice
    with open(tmp_path / "my out/rounds.csv") as file:
        rows = list(csv.DictReader(file))
    assert [list(row) for row in rows] == [["round", "true_steps", "true_return", "imagined_return"]] * 2
    steps = sum(len(np.load(file)["actions"]) for file in tmp_path.glob("my out/episodes/*.npz"))
    assert 100 <= int(rows[0]["true_steps"]) < 150 <= int(rows[1]["true_steps"]) == steps
    true = json.loads((tmp_path / "my out/round-2/true.json").read_text())["return_by_episode"]
    assert len(true) == 7 and float(rows[1]["true_return"]) == pytest.approx(np.mean(true))
    assert 0 < float(rows[1]["imagined_return"]) < 4

    first, second = (torch.load(tmp_path / f"my out/round-{number}/best.pt") for number in (1, 2))
    assert not second["shape"]["state_dim"] and second["codec"]["identity"] != first["codec"]["identity"]
    torch.testing.assert_close(*(each["codec"]["tokenizer"]["model"] for each in (first, second)), atol=0.01, rtol=0)

    for returns, best in {(-90.5, -100.0): "round-1", (9.5, 10.0): "round-2"}.items():
        for number, value in enumerate(returns, 1):
            (tmp_path / f"my out/round-{number}/true.json").write_text(json.dumps({"return": value}, indent=2))
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
        assert (tmp_path / "my out/best").resolve().name == best


def test_a_state_that_runs_away_in_its_own_dynamics_does_not_ruin_an_agent(train, tmp_path):
    train("ctrlworld/mlp", tmp_path)
    doubling = """
import train_ctrlworld
from parts.trials.rollouts import Trial
make = train_ctrlworld.Dynamics.__init__
def runaway(self, *arguments):
    make(self, *arguments)
    self.head.register_forward_hook(lambda layer, inputs, change: 1000 * (change + 1))
train_ctrlworld.Dynamics.__init__ = runaway
Trial.has_true_world = False
"""
    words = [tmp_path, "--max_steps=12", "--batch_size=4", "--frames=200", "--episodes=1"]
    run("tools/agent.py", *words, prelude=doubling)
    assert all(weight.isfinite().all() for weight in torch.load(tmp_path / "agent-0/agent.pt")["actor"].values())


def test_an_agent_does_not_drive_another_robot_of_its_model(train, tmp_path):
    train("ctrlworld/mlp", tmp_path, "--data", "world:push:6", "world:push:7")
    run("tools/agent.py", tmp_path, "--max_steps=0", "--episodes=1", "--frames=1", "--train_episodes=1")
    words = [f"agent:{tmp_path}/agent-0", tmp_path, "--embodiment=dataset 1, 2 actions"]
    run("tools/policy.py", *words, status=2).refused("another robot")
    run("tools/agent.py", *words[1:], "--init", tmp_path / "agent-0", "--seed=1", status=2).refused("another robot")


STAGE_THAT_SAVES = """
import pathlib, signal, sys, time
def save(number, frame):
    with open("signals", "a") as file:
        print(number, file=file)
    time.sleep(0.3)
    pathlib.Path("saved").touch()
    sys.exit(int(sys.argv[1]))
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, save)
print("training", flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number, status", [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 0)])
def test_the_loop_keeps_a_second_copy_out_and_waits_for_a_signalled_stage_to_save(number, status, send, tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/online.sh", tmp_path / "docs")
    (tmp_path / "stage.py").write_text(STAGE_THAT_SAVES)
    (tmp_path / "run.sh").write_text(f'echo "$1" >> commands; exec "$PYTHON" stage.py {status}')
    agent = tmp_path / "out/round-1/agent/agent.pt"
    agent.parent.mkdir(parents=True)
    agent.touch()
    command = ["bash", "docs/online.sh", "CartPole-v1", "2"]
    options = {"cwd": tmp_path, "env": dict(os.environ, PYTHON=sys.executable, OUTPUT_DIR="out"), "text": True}
    heed = partial(signal.signal, number, signal.SIG_DFL)  # the tests themselves may run under nohup
    loop = subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0, preexec_fn=heed, **options)
    assert loop.stdout.readline().startswith("== round 1 of 2:")
    assert loop.stdout.readline() == "training\n"
    second = subprocess.run(command, capture_output=True, **options)
    send(loop.pid, number)
    assert loop.wait(30) == 128 + number and (tmp_path / "saved").exists()
    assert second.returncode == 2 and "another online.sh is using out" in second.stderr
    assert (tmp_path / "signals").read_text() == f"{number}\n"
    assert (tmp_path / "commands").read_text() == "collect\n" and agent.exists()


def test_an_agent_whose_scoring_was_cut_off_is_scored_by_the_same_command_and_never_replaced(world_model, tmp_path):
    words = [world_model, "--max_steps=1", "--episodes=1", "--frames=1", "--train_episodes=1", "--out", tmp_path]
    run("tools/agent.py", *words, prelude="from parts.trials.rollouts import Trial; Trial.run = None", status=1)
    trained = (tmp_path / "agent.pt").read_bytes()
    run("tools/agent.py", *words, "--lr=0.1", status=2).refused("holds an agent already")
    run("tools/agent.py", *words)
    assert json.loads((tmp_path / "scores.json").read_text())["train_seconds"] > 0
    run("tools/agent.py", *words, status=2).refused("holds an agent already")
    assert (tmp_path / "agent.pt").read_bytes() == trained
