"""A model of successful episodes alone: it rests with its robot, flags what it has not seen, and can be labelled."""

import csv
import json
import shutil
from argparse import Namespace

import av
import numpy as np
import pytest
import torch
from helpers import SMALL, run, write_hdf5

from parts.ctrlworld import novelty
from parts.trials.scores import interval_of
from parts.trials.starts import open_run, reset_to
from support import metrics
from support.errors import InputError
from tools.agent import lambda_returns
from tools.env import WorldEnv
from tools.play.game import Game

pytestmark = pytest.mark.xdist_group("unknown")
LENGTH = 30
POLICIES = """
def open_hand(frames, instruction, recorded):
    recorded[:, 2] = 0
    return recorded
def at_the_right(frames, instruction):
    return frames[0, 0, :, 22:].mean() > frames[0, 0, :, :10].mean() + 15
"""


def write_carrying(path, episodes=60):
    """A blue hand goes down to a red block, closes, and carries it to the right. The last action never moves."""
    rng = np.random.default_rng(0)
    pixels = np.zeros((episodes, LENGTH, 32, 32, 3))
    actions = np.zeros((episodes, LENGTH, 4))
    rows, columns = np.mgrid[:32, :32]
    for episode in range(episodes):
        x, y = rng.uniform([4, 16], [9, 26])
        times = np.array([0, 3, 9, 14, 22, LENGTH]) + rng.integers(2)
        xs = np.interp(range(LENGTH + 1), times, [x, x, x, x, 27, 27])
        ys = np.interp(range(LENGTH + 1), times, [4, 4, y, y, y, y])
        actions[episode, :, :3] = np.stack([xs[1:], ys[1:], np.arange(LENGTH) >= times[2] + 2], 1)
        for t in range(LENGTH):
            pixels[episode, t, ..., 0] = 255 * np.exp(-((columns - xs[t]) ** 2 + (rows - y) ** 2) / 18)
            pixels[episode, t, ..., 2] = 255 * np.exp(-((columns - xs[t]) ** 2 + (rows - ys[t]) ** 2) / 18)
    write_hdf5(path, pixels.reshape(-1, 32, 32, 3), actions.reshape(-1, 4), [LENGTH] * episodes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("carrying")
    (root / "data").mkdir()
    write_carrying(root / "data/carry.h5")
    common = ["--data", root / "data/carry.h5", "--frame_stride=1", "--cache", root / "cache", "--eval_batches=1"]
    words = [*SMALL["tokenizer/points"].split(), "--max_steps=150", "--batch_size=8"]
    run("train_tokenizer.py", *words, *common, "--out", root / "tokenizer")
    words = ["--d_model=48", "--depth=2", "--max_steps=250", "--batch_size=12", "--train_chunks=8", "--num_workers=0"]
    assert "the world rests" in run("train_ctrlworld.py", *words, *common, "--out", root / "ctrlworld").text
    return root / "ctrlworld"


@pytest.fixture
def folder(trained, tmp_path):
    """A copy of the run, to write in."""
    (tmp_path / "p.py").write_text(POLICIES)
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def world(trained):
    _, model, starts = open_run(str(trained), "cpu")
    reset_to(model, starts, [""] * len(starts), 0)
    return model, starts, np.stack([start.actions() for start in starts])


def test_the_world_rests_when_the_robot_does(world):
    model, _, actions = world
    frames = model.step(actions[:, :1].repeat(60, 1)).float()
    assert (frames[:, 30] - frames[:, -1]).abs().max() <= 1
    assert (frames[:, 0] - frames[:, -1]).abs().mean() < 2 and (model.novelty < 1).all()


def test_an_agent_learns_in_the_dynamics_that_score_it(world):
    """A held action, with a gradient and without."""
    model, _, actions = world
    held = actions[:, :1].repeat(30, 1)
    episodes = model._episodes
    scored = model.step(held, decode=False)
    for action in model.robot.scaled(held).requires_grad_().split(1, 1):
        frames, _, episodes = model.robot.advance(episodes, action)
    assert frames.requires_grad
    torch.testing.assert_close(model.trained.denoiser.unstandardise(frames[:, -1]), scored[:, -1], atol=1e-5, rtol=0)


def test_the_worst_novelty_lasts_until_a_restart(world):
    model, starts, actions = world
    model.step(actions[:, :2] + [0, 0, 0, 5], decode=False)
    worst = model.novelty
    model.step(actions[:, 2:4], decode=False)
    assert (worst > 1).all() and (model.worst_novelty >= worst).all() and (model.novelty < worst).all()
    reset_to(model, starts[:1], [""], 0, rows=[1])
    assert (model.worst_novelty > 1).tolist() == [row != 1 for row in range(len(starts))]


@pytest.mark.parametrize(("data", "rests"), [("world:push_demos:20", True), ("gym:dot_envs:Swing-v0:20", False)])
def test_the_data_decide_whether_it_rests_and_a_held_velocity_is_no_rest(data, rests, train, tmp_path):
    train("ctrlworld/mlp", tmp_path, "--data", data, "--max_steps=2", "--outcome_steps=0")
    (embodiment,) = torch.load(tmp_path / "best.pt")["embodiments"].values()
    assert embodiment["rest"]["rates"] == [0, 1] if rests else embodiment["rest"] is None


def test_recorded_actions_are_known_and_departures_are_not(world):
    model, starts, actions = world
    embodiment = next(iter(model.trained.embodiments.values()))
    rng = np.random.default_rng(0)
    departures = {
        "random": rng.uniform(embodiment["low"], embodiment["high"], actions.shape),
        "an open hand": actions * [1, 1, 0, 1],
        "a joint that never moved": actions + [0, 0, 0, 5],
    }
    model.step(actions)
    assert model.novelty.shape == (len(starts),) and (model.novelty < 1).float().mean() >= 2 / 3
    for name, departure in departures.items():
        reset_to(model, starts, [""] * len(starts), 0)
        model.step(departure)
        assert (model.novelty > 1).float().mean() > 0.8, name


def test_a_long_step_has_the_novelty_of_its_worst_short_one_and_a_restart_forgets(world):
    model, starts, actions = world
    model.step(actions)
    whole = model.novelty
    reset_to(model, starts, [""] * len(starts), 0)
    model.step(actions[:, ::-1].copy())
    reset_to(model, starts, [""] * len(starts), 0, rows=list(range(len(starts))))
    steps = []
    for action in actions.swapaxes(0, 1):
        model.step(action[:, None])
        steps.append(model.novelty)
    torch.testing.assert_close(torch.stack(steps).amax(0), whole, atol=0.02, rtol=0.02)


def test_the_limit_covers_nine_in_ten_new_draws():
    rng = np.random.default_rng(0)
    covered = [rng.exponential() <= novelty.limit_of(rng.exponential(size=29).tolist()) for _ in range(4000)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)


def test_a_success_counts_only_on_known_ground(folder, tmp_path):
    before = (folder / "best.pt").read_bytes()
    assert "judges 6 as you do" in run("tools/label.py", folder, "--all_succeed").text
    assert (folder / "best.pt").read_bytes() == before
    words = ["p.py:open_hand", "recorded", "random", folder, "--videos=1", "--json=s.json"]
    text = run("tools/policy.py", *words, "--starts_per_episode=3", cwd=tmp_path).text
    result = json.loads((tmp_path / "s.json").read_text())
    opened, recorded, random = result["policies"]
    assert len(set(result["starts"])) == 18 and "the data hold no failures" in text
    assert recorded["success"] >= 0.6 and opened["success"] <= 0.2 and opened["unknown"] >= 0.8
    assert random["success"] == 0 and random["unknown"] == 1
    with av.open(folder / "policy/random_0.mp4") as file:
        edges = [frame.to_ndarray(format="rgb24")[200, 1].astype(int) for frame in file.decode()]
    assert np.abs(edges[-1] - (255, 160, 0)).max() < 40 < np.abs(edges[0] - (255, 160, 0)).max()

    env = WorldEnv(folder)
    env.reset(seed=0)
    env.action_space.seed(0)
    steps = [env.step(env.action_space.sample()) for _ in range(20)]
    assert steps[0][4]["novelty"] > 1 and all(info["is_guessing"] for *_, info in steps)
    assert not any(reward or terminated for _, reward, terminated, _, _ in steps)
    assert not env.reset()[1]["is_guessing"]


def test_it_says_when_random_actions_do_as_well(folder, tmp_path):
    (tmp_path / "yes.py").write_text("def done(frames, instruction): return True")
    words = ["random", folder, "--success=yes.py:done", "--frames=2", "--videos=0", "--json=s.json"]
    for limit in (1, 0):
        text = run("tools/policy.py", *words, f"--novelty_limit={limit}", cwd=tmp_path).text
        (random,) = json.loads((tmp_path / "s.json").read_text())["policies"]
        assert "random actions do as well as recorded ones" in text
        assert random["success"] < 0.5 < random["unknown"] if limit else random["success"] == 1


def test_an_agent_learns_from_a_users_function(folder, tmp_path):
    words = [folder, "--max_steps=10", "--batch_size=8", "--train_episodes=10", "--width=16"]
    run("tools/agent.py", *words, cwd=tmp_path, status=2).refused("run.sh label")
    run("tools/agent.py", *words, "--success=p.py:at_the_right", cwd=tmp_path)
    _, random, recorded = json.loads((folder / "agent-0/scores.json").read_text())["policies"]
    assert recorded["success"] > random["success"] == 0


@pytest.mark.parametrize(("event", "expected"), [("leaves", [-0.9, -1]), ("end", [0.9 * (0.8 * 8.2 - 0.2), 8.2])])
def test_no_reward_after_leaving_known_ground_or_after_an_end_reaches_an_agent(event, expected):
    args = Namespace(discount=0.9, return_lambda=0.8, objective="reward")
    model = Namespace(worst_reward=1, embodiment={"reward": [2, 1]})  # so nothing is −2, and the worst −1
    steps = {
        "reward": torch.tensor([0.0, 100, 100, 100])[:, None],
        "leaves": torch.zeros(4, 1),
        "end": torch.zeros(4, 1),
    }
    steps[event][1] = 1
    returns = lambda_returns(steps, torch.tensor([-1.0, 100, 100, 100])[:, None], model, args)
    assert returns[:2, 0].tolist() == pytest.approx(expected)


def test_labels_are_filled_in_beside_videos_and_a_bad_row_is_refused_by_its_line(folder):
    run("tools/label.py", folder, "--episodes=12")
    file = folder / "labels/success.csv"
    header, *rows = csv.reader(file.read_text().splitlines())
    assert header == ["video", "episode", "success_at"] and all((file.parent / row[0]).exists() for row in rows)
    run("tools/label.py", folder, status=2).refused("never written over")
    run("tools/label.py", folder, "--fit", status=2).refused("no training episode is labelled")

    def fit(changes, **options):
        filled = [changes.get(line, [*row[:2], "2,1"]) for line, row in enumerate(rows, 2)]
        file.write_text("\r\n".join(map(";".join, [header, *filled])), encoding="utf-8-sig")
        return run("tools/label.py", folder, "--fit", **options)

    video, episode, _ = rows[1]
    bad = {"soon": "must be seconds", "0": "write `failed`", "99": "after the end", "-1": "must be seconds"}
    for cell, problem in bad.items():
        fit({3: [video, episode, cell]}, status=2).refused("line 3", problem)
    fit({3: [video, "another", "1"]}, status=2).refused("line 3", "no episode 'another'")
    fit({4: [video, episode, "1"]}, status=2).refused("line 4", "twice")
    assert "of which 1 failed" in fit({3: [video, episode, "Failed"]}).text
    _, model, starts = open_run(str(folder), "cpu")
    starts[0].reset(model, "")
    model.step(starts[0].actions()[None])
    assert (model.outcomes["success"][0, [5, -1]] > 0.5).tolist() == [False, True] and model.robot.failures == 1


def test_play_replays_while_a_slider_overrides(world):
    model, starts, actions = world
    game = Game(model, starts)
    assert game.reset({"start": 0})["guesses_from"] is None
    answers = [game.step({"action": None, "override": [None, None, 0, None]}) for _ in actions[0]]
    np.testing.assert_allclose([answer["action"] for answer in answers], actions[0] * [1, 1, 0, 1])
    assert answers[-1]["guesses_from"] > 9 and not answers[-1]["follows_recording"]
    game.reset({"start": 0})
    for override in ([1], [None, None, "0", None]):
        with pytest.raises(InputError):
            game.step({"action": None, "override": override})


def test_starts_that_repeat_their_episode_do_not_narrow_an_interval():
    values = np.arange(10) < 4
    episodes = np.arange(10).repeat(5).tolist()
    assert interval_of(values, list(range(10)), True) == pytest.approx(metrics.wilson(0.4, 10))
    assert interval_of(values.repeat(5), episodes, True) == pytest.approx(metrics.wilson(0.4, 10))
    assert interval_of(np.arange(50) % 5 < 2, episodes, True) == pytest.approx(metrics.wilson(0.4, 50))
