"""A score in the true world is the environment's own, whatever its habits, and a finished one is never lost."""

import json
import shutil
import subprocess
import sys
from argparse import Namespace

import gymnasium
import numpy as np
import pytest
import torch
from helpers import ROOT, lerobot_v2, run

from parts.trials.rollouts import Outcome, verdict_of
from sources import open_source
from support import policies
from support.errors import InputError
from support.storage.files import to_json
from tools.collect import Recording

POLICIES = """import os, signal
def right(frames, instruction):
    return [3, 0, 0]
def low_ones_go_right(frames, instruction, state):
    return [3 * (state[1] < 9), 0, 0]
def left(frames, instruction):
    return [-3, 0, 0]
def huge(frames, instruction):
    return [300, 0, 0]
def between(frames, instruction):
    return [0.5]
def push(frames, instruction):
    return [1, 0]
def killed(frames, instruction):
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, seeded):
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    (tmp_path / "p.py").write_text(POLICIES)
    monkeypatch.chdir(tmp_path)


def collect(policy, name, *words):
    done = run("tools/collect.py", policy, f"gym:dot_envs:{name}-v0", "--json=s.json", *words)
    with open("s.json") as file:
        return json.load(file), done.text


def played(name, action):
    args = Namespace(dataset="unused", size=32, explore=0, max_steps=None, no_state=False)
    world = open_source(f"gym:dot_envs:{name}-v0:1")
    recording = Recording(world, 0, args)
    recording.play(policies.UserPolicy(lambda frames, instruction: action, "a policy"))
    return world, recording.tape()


def test_an_episode_lasts_until_the_environments_own_clock_ends_it():
    scores, text = collect("random", "OwnClock", "--episodes=2")
    assert scores["return_by_episode"] == [700, 700] and "cut" not in text
    assert open_source("gym:dot_envs:OwnClock-v0:1").time_limit == 700


def test_only_an_environment_that_never_ends_is_cut_and_that_is_said():
    scores, text = collect("random", "Endless", "--episodes=1")
    assert (scores["steps"], scores["cut"]) == (10_000, 1) and "had not ended after 10,000 steps" in text
    assert collect("random", "Endless", "--episodes=1", "--max_steps=7")[0]["steps"] == 7


def test_policy_runs_a_true_episode_to_its_end_and_no_further(train):
    data = "--data=gym:dot_envs:OwnClock-v0:3"  # which records only 500 of its 700 steps, and raises at a 701st
    train("ctrlworld/mlp", "w", data, "--frame_stride=6")
    run("tools/policy.py", "p.py:left", "w", data, "--starts_per_episode=2", "--videos=0", "--json=s.json")
    with open("s.json") as file:
        result = json.load(file)
    assert result["frames"] == 117 and result["policies"][0]["true_return_by_episode"] == [700, 700 - 6 * 20]


def test_an_episode_that_never_mentions_success_is_a_failure(train):
    scores, _ = collect("p.py:low_ones_go_right", "Terse", "--episodes=10")
    assert 0 < scores["success"] < 1 and len(scores["success_by_episode"]) == 10
    data = "--data=gym:dot_envs:Terse-v0:60"
    train("ctrlworld/mlp", "w", data)
    run("tools/policy.py", "p.py:low_ones_go_right", "p.py:left", "w", data, "--videos=0", "--json=s.json")
    with open("s.json") as file:
        result = json.load(file)
    env = gymnasium.make("dot_envs:Terse-v0")
    is_low = [env.reset(seed=int(name[-6:]))[0][1] < 9 for name in result["starts"]]
    some, none = result["policies"]
    assert 0 < some["true_success"] == np.mean(is_low) < 1 and none["true_success"] == 0


def test_it_is_a_failure_in_the_training_data_too(cached):
    collect("p.py:low_ones_go_right", "Terse", "episodes", "--episodes=12")
    cache = cached("episodes")
    labels = [cache.success(episode).max() for episode in range(12)]
    assert set(labels) == {0, 1}


def test_copies_of_an_environment_may_share_one_simulator():
    own, first, second = (open_source(f"gym:dot_envs:{name}-v0:1") for name in ("Dot", "Shared", "Shared"))
    simulators = [world.simulator(world.begin(seed)) for world, seed in ((own, 0), (first, 0), (second, 1))]
    for action in np.float32([[1, 2, 0], [3, 0, 0], [-1, 1, 0]]):
        expected, found, _ = (simulator(action).observation for simulator in simulators)
        np.testing.assert_array_equal(found, expected)


def test_an_episode_ends_with_its_own_last_state_where_the_last_step_resets():
    world, tape = played("SameStep", [3, 0, 0])
    assert (np.diff(tape["state"][:, 0]) == 3).all() and tape["success"].tolist()[-2:] == [0, 1]
    assert tape["pixels"][-1] == tape["pixels"][-2]
    moments = world.follow(world.begin(0), tape["actions"])
    assert world.picture(moments[-1]).any(2).any(0).argmax() == tape["state"][-2, 0]


def test_the_advice_for_an_environment_that_needs_arguments_works(tmp_path):
    with pytest.raises(InputError, match="NAME=VALUE") as refusal:
        open_source("gym:dot_envs:Suite-v0")
    assert "terminated" not in str(refusal.value)
    world = str(refusal.value).split()[-1].replace("NAME=VALUE", "task=reach")
    run("tools/collect.py", "random", world, "--episodes=1")


@pytest.mark.parametrize(("policy", "name", "share"), [("right", "Dot", 0), ("huge", "Dot", 1), ("between", "Keys", 1)])
def test_collect_names_actions_that_the_environment_does_not_have(policy, name, share):
    scores, text = collect(f"p.py:{policy}", name, "--episodes=1")
    assert scores["share_outside"] == share == text.count("far outside")


def test_the_extras_in_a_tuple_are_no_actions():
    action, log_probability, value = torch.tensor([[0.5], [-0.9], [-150]])
    assert policies.checked((action, log_probability, value), 1).tolist() == [[0.5]]
    assert policies.checked((torch.ones(1, 2), value), 2).tolist() == [[1, 1]]
    assert policies.checked((0.5, np.float32(2)), 2).tolist() == [[0.5, 2]]
    with pytest.raises(InputError, match="return the actions alone"):
        policies.checked((torch.zeros(2), torch.ones(2)), 2)


@pytest.mark.parametrize("python", [None, sys.executable])
def test_each_policy_imports_its_own_neighbours(python, tmp_path):
    import model

    loaded = []
    for number in (1, 2):
        folder = tmp_path / f"policy{number}"
        (folder / "tools").mkdir(parents=True)
        for name in ("model.py", "gain.py", "tools/late.py"):
            (folder / name).write_text(f"VALUE = {number}")
        lines = ["import gain, model", "def act(frames, instruction):", "    from tools import late"]
        (folder / "run.py").write_text("\n".join([*lines, "    return [gain.VALUE, model.VALUE, late.VALUE], None"]))
        loaded.append(policies.load(f"{folder}/run.py:act", [], python=python))
    question = policies.Question(0, np.zeros((1, 3, 4, 4), np.uint8), "", None)
    assert [policies.checked(policy.act([question])[0], 3).tolist() for policy in loaded] == [[[1] * 3], [[2] * 3]]
    assert sys.modules["model"] is model


def test_policy_runs_as_long_as_the_recorded_episodes(train, tmp_path):
    train("ctrlworld/mlp", "w", "--data", lerobot_v2(tmp_path / "arm", episodes=2, length=240), "--frame_stride=1")
    done = run("tools/policy.py", "recorded", "w", "--videos=0", "--json=s.json")
    assert json.loads((tmp_path / "s.json").read_text())["frames"] == 239
    assert "these held-out episodes may flatter the model, since they also chose best.pt" in done.text


def test_a_success_function_may_return_any_tensor():
    chance = torch.tensor([0.75], requires_grad=True).bfloat16()  # numpy refuses this, as it does one on a GPU
    assert verdict_of(lambda question: chance, Outcome(np.zeros(1), None), "") == 0.75


def test_json_is_strict_and_takes_numpys_numbers():
    assert to_json({"a": np.int64(3), "b": [np.float32("nan"), (np.inf,)]}) == '{"a": 3, "b": [null, [null]]}'


FULL = """import errno, {module} as module
def full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")
module.{function} = full
"""


@pytest.mark.parametrize(
    ("words", "prelude", "status"),
    [
        (["p.py:killed"], "", 143),
        (["--videos=1"], FULL.format(module="support.video", function="write_mp4"), 2),
        (["--save_dataset=saved"], FULL.format(module="parts.trials.lerobot_export", function="fill"), 2),
    ],
    ids=["SIGTERM", "a full disk", "a failed export"],
)
def test_finished_scores_are_kept(words, prelude, status, cache_dir, tmp_path):
    common = ["demo", "--episodes=1", "--frames=2", "--cache", cache_dir, "--json=s.json"]
    done = run("tools/policy.py", "p.py:push", *words, *common, prelude=prelude, status=status)
    assert "true success" in done.text and "Traceback" not in done.text
    assert "true_success" in json.loads((tmp_path / "s.json").read_text())["policies"][0]


def test_json_replaces_only_scores(tmp_path):
    words = ["random", "gym:dot_envs:Dot-v0", "d", "--episodes=1"]
    (tmp_path / "d").mkdir()
    run("tools/collect.py", *words, "--json=d/collected.json", status=2).refused("holds no scores")
    (tmp_path / "config.json").write_text('{"lr": 1}')
    run("tools/policy.py", "random", "demo", "--json=config.json", status=2).refused("holds no scores")
    for _ in range(2):
        run("tools/collect.py", *words, "--json=s.json")
    assert json.loads((tmp_path / "s.json").read_text())["dataset_steps"] == 60


def test_triton_is_loaded_before_an_environment_draws():
    """After Mesa's software renderer, importing it is a segmentation fault."""
    pytest.importorskip("triton")
    code = "import sys; from sources.worlds.gym import make; make('CartPole-v1'); sys.modules['triton']"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_policies_start_from_another_dataset_whose_cameras_and_actions_fit(world_model, cache_dir, tmp_path):
    words = ["p.py:push", world_model, "--frames=2", "--videos=0", "--cache", cache_dir, "--json=s.json"]
    done = run("tools/policy.py", *words, "--starts=world:push_demos:3")
    result = json.loads((tmp_path / "s.json").read_text())
    assert "3 initial states from world:push_demos:3" in done.text and "held-out" not in done.text
    assert len(result["policies"][0]["success_by_episode"]) == 3
    assert all("push_demos" in name for name in result["starts"])
    other = lerobot_v2(tmp_path / "other")
    run("tools/policy.py", *words, "--starts", other, status=2).refused("differs from the model in its cameras")
    run("tools/policy.py", *words[:2], "--starts=world:push_demos:3", status=2).refused("--starts needs --frames")


def test_policies_start_from_snapshots_that_are_shorter_than_a_stride(train, tmp_path):
    train("ctrlworld", tmp_path / "w", "--data", lerobot_v2(tmp_path / "arm", length=40), "--frame_stride=4")
    snapshots = lerobot_v2(tmp_path / "snapshots", episodes=2, length=3)
    done = run("tools/policy.py", "recorded", tmp_path / "w", "--starts", snapshots, "--frames=5", "--videos=0")
    assert "2 initial states" in done.text and "5 frames each" in done.text
