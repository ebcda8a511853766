"""Gymnasium, both ways: its environments as data, and a trained model as an environment."""

import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import ROOT, run, summary

from sources import open_source
from sources.worlds.gym_spaces import Layout
from support import flags
from support.errors import InputError
from tools.env import WorldEnv, WorldVectorEnv
from train_jepa import JEPA


@pytest.fixture
def home(tmp_path):
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["dot_envs:Dot-v0", "dot_envs:Keys-v0", "CartPole-v1", "FrozenLake-v1"])
def test_an_episode_is_what_gymnasium_gives_for_its_seed_and_actions(name, cached):
    cache = cached(f"gym:{name}:3", frame_stride=2, fit="stretch")
    layout = Layout(cache.source.env.action_space, "action")
    env = gymnasium.make(name, render_mode="rgb_array")
    for episode in (2, 0):
        observation, _ = env.reset(seed=episode)
        for row in range(cache.lengths[episode]):
            reward = 0
            for action in cache.actions(episode)[row] if row else []:
                observation, earned, *_ = env.step(layout.from_vector(action))
                reward += earned
            np.testing.assert_array_equal(cache.state(episode)[row], np.ravel(observation))
            if row < cache.lengths[episode] - 1:  # the last also has what was earned after it
                assert cache.reward(episode)[row] == pytest.approx(reward)
            if name.startswith("dot_envs"):
                np.testing.assert_array_equal(cache.frames(episode)[row, 0], env.render().transpose(2, 0, 1))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-2, 2, (2, 3)),
        spaces.Box(0, 9, (), np.int32),
        spaces.MultiDiscrete([3, 4], start=[-1, 2]),
        spaces.MultiBinary([2, 2]),
        spaces.Dict(grip=spaces.Discrete(2), arm=spaces.Tuple([spaces.Box(-1, 1, (3,)), spaces.Discrete(5, start=2)])),
    ],
)
def test_any_action_survives_being_a_vector_and_any_vector_gives_an_action(space):
    layout = Layout(space, "action")
    space.seed(0)
    for _ in range(20):
        action = space.sample()
        again = layout.from_vector(layout.to_vector(action))
        np.testing.assert_array_equal(spaces.flatten(space, again), spaces.flatten(space, action))
        assert space.contains(layout.from_vector(np.random.default_rng(0).normal(0, 9, len(layout.names))))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dot_envs:OldStep-v0", "old API.*terminated, truncated"),
        ("dot_envs:OldReset-v0", "old API.*seed=None"),
        ("dot_envs:Blind-v0", "rgb_array is uint8"),
        ("Nothing-v0", "doesn't exist.*gym:MODULE:Nothing-v0"),
        ("no_such_module:Dot-v0", "No module named"),
        ("CartPole-v1:0", "is not gym:ID"),
    ],
)
def test_an_environment_that_cannot_be_recorded_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        open_source(f"gym:{name}")


def test_tensors_a_batch_axis_and_a_seed_method_give_the_same_episodes(cached):
    plain = cached("gym:dot_envs:Dot-v0:3")
    for name in ("Batched", "SeedMethod"):
        cache = cached(f"gym:dot_envs:{name}-v0:3")
        for table in ("frames", "state", "reward", "success"):
            np.testing.assert_array_equal(getattr(cache, table)(2), getattr(plain, table)(2))


def test_an_environment_that_never_repeats_is_recorded_once_for_every_cache(cached, train, home):
    first = cached("gym:dot_envs:Unseeded-v0:3")
    second = cached("gym:dot_envs:Unseeded-v0:3", frame_stride=2)
    np.testing.assert_array_equal(first.frames(1)[::2], second.frames(1))
    for frame, (x, y) in zip(first.frames(1), first.state(1).astype(int)):
        assert frame[0, :, y : y + 6, x : x + 6].min() == 255
    data = "--data=gym:dot_envs:Unseeded-v0:6"
    train("ctrlworld", "w", data, cwd=home)
    assert "true return" not in run("tools/policy.py", "recorded", "w", "--frames=2", data, cwd=home).text


def test_a_goal_is_not_reached_by_the_discrete_part_of_an_observation_alone():
    world = open_source("gym:dot_envs:WithMode-v0:8")
    start = world.begin(0)
    far = world.follow(start, np.full((4, 3), 3, np.float32))[-1]
    assert world.reached(start, start) and not world.reached(start, far)


def test_a_world_model_learns_an_environments_outcomes_and_is_compared_with_it(home, train):
    data = "--data=gym:dot_envs:Dot-v0:6"
    train("ctrlworld/mlp", "w", data, cwd=home)
    assert {"state_mse", "reward_mse", "success_brier"} <= summary(home / "w")["eval"].keys()
    assert "true return" in run("tools/policy.py", "recorded", "w", "--frames=8", "--videos=0", data, cwd=home).text


@pytest.mark.parametrize(("name", "width"), [("Dot", 3), ("Keys", 1)])
def test_the_jepa_plans_in_a_users_environment(name, width, home):
    words = f"--data gym:dot_envs:{name}-v0:60 --max_steps 200 --batch_size 32 --eval_episodes 20 --eval_batches 1"
    run("train_jepa.py", *words.split(), "--cem_samples=40", "--cem_iterations=4", cwd=home)
    scores = summary(home / "out/jepa")["eval"]
    assert scores["episodes"] == 20 and scores["success"] >= scores["success_random"] + 0.3

    model = JEPA.load(home / "out/jepa/best.pt")
    env = gymnasium.make(f"dot_envs:{name}-v0", render_mode="rgb_array").unwrapped
    env.reset(seed=0)
    start = env.place.copy()
    env.place += 6
    goal = env.render().copy()
    env.place = start.copy()
    actions = model.plan(env.render(), goal)
    assert actions.shape == (5, width)
    assert model.plan(torch.rand(2, 3, 50, 40), torch.rand(2, 3, 20, 20)).shape == (2, 5, width)
    for action in actions:
        env.step(action if width > 1 else int(action[0]))
    assert np.abs(env.place - start - 6).sum() < 12

    (home / "rule.py").write_text("def reached(state, goal):\n    return state[0] == 13 == goal[0] + 100")
    run(
        "train_jepa.py", *words.split()[:2], "--eval_only", "--goal_rule=rule.py:reached", "--eval_episodes=3", cwd=home
    )
    assert summary(home / "out/jepa/eval")["eval"]["success"] == 0


def test_a_plans_length_is_known_where_the_data_chose_the_stride(train, tmp_path):
    train("jepa", tmp_path, "--frame_stride=0")
    assert JEPA.load(tmp_path / "best.pt").plan(*np.zeros((2, 16, 16, 3), np.uint8)).shape == (5 * 2, 2)


def test_a_trained_model_passes_gymnasiums_checker(world_model, train, home):
    check_env(gymnasium.make("tools.env:flatworld/World-v0", run=world_model).unwrapped)
    train("ctrlworld", home / "keys", "--data=gym:dot_envs:Keys-v0:6", cwd=home)
    env = WorldEnv(home / "keys", data=["gym:dot_envs:Keys-v0:6"], max_frames=2)
    assert env.action_space == spaces.Discrete(4)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    assert [env.step(3)[3] for _ in range(2)] == [False, True]
    with pytest.raises(InputError, match="below 4"):
        env.step(4)


@pytest.mark.parametrize("model", ["demo", "dit"])
def test_the_vector_env_steps_as_gymnasiums_own_would(model, world_model, cache_dir):
    """The first episode is made to end early. The second must go on as if it were alone."""
    options = {"run": "demo" if model == "demo" else world_model, "starts": 1, "cache": str(cache_dir), "max_frames": 6}
    ours = gymnasium.make_vec("tools.env:flatworld/World-v0", 2, **options)
    theirs = gymnasium.vector.SyncVectorEnv([lambda: WorldEnv(**options)] * 2)
    assert isinstance(ours, WorldVectorEnv)
    assert (ours.action_space, ours.observation_space) == (theirs.action_space, theirs.observation_space)
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    ours.episodes.ages[0] = theirs.envs[0].episodes.ages[0] = 3
    ours.action_space.seed(0)
    for _ in range(9):
        actions = ours.action_space.sample()
        observation, reward, terminated, truncated, info = ours.step(actions)
        expected = theirs.step(actions)
        assert observation in ours.observation_space and info.keys() == expected[4].keys()
        assert (terminated.tolist(), truncated.tolist()) == (expected[2].tolist(), expected[3].tolist())
        if model == "demo":  # which is nearly deterministic, so the two sides' different noise hardly shows
            assert np.abs(observation.astype(int) - expected[0]).mean() < 0.5
            np.testing.assert_allclose(reward, expected[1], atol=0.05)
            np.testing.assert_allclose(info["state"], expected[4]["state"], atol=2)


def test_keywords_reach_the_environment_and_tell_its_caches_apart(cached):
    usual, still = (cached(f"gym:Pendulum-v1:2{words}") for words in ("", ",g=0.0,max_episode_steps=9"))
    assert still.source.env.unwrapped.g == 0 and still.lengths.tolist() == [10, 10] and usual.folder != still.folder
    maze = open_source("gym:FrozenLake-v1,desc=['SF','FG'],is_slippery=false").env.unwrapped
    assert maze.desc.shape == (2, 2) and len(maze.P[0][0]) == 1
    flags.require_asked_for(["gym:Pendulum-v1:2,g=0.0"])
    with pytest.raises(InputError, match="would run that module"):
        flags.require_asked_for(["gym:Wrapped-v0:2,env_id=module:Inner-v0"])


@pytest.mark.parametrize("mode", [None, "sync"])
def test_it_runs_under_torch_wrappers_with_make_vecs_usual_arguments(mode, cache_dir):
    options = {"run": "demo", "starts": 2, "cache": cache_dir, "max_episode_steps": 2, "disable_env_checker": True}
    envs = gymnasium.wrappers.vector.NumpyToTorch(gymnasium.make_vec("flatworld/World-v0", 2, mode, **options))
    envs.reset(seed=0)
    for is_last in (False, True):
        observations, _, _, truncated, infos = envs.step(torch.zeros(2, 2))
        assert truncated.tolist() == [is_last] * 2
    assert torch.is_tensor(observations) and torch.is_tensor(infos["state"])
    _, info = gymnasium.wrappers.NumpyToTorch(gymnasium.make("flatworld/World-v0", **options)).reset(seed=0)
    assert infos["instruction"][0].startswith("push") and info["instruction"].startswith("push")
