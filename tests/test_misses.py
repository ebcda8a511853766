"""A model of successful episodes alone: objects move only when the robot moves them, and it can be labelled."""

import copy
import csv
import json
import shutil
from argparse import Namespace

import h5py
import numpy as np
import pytest
import torch
from helpers import SMALL, run, write_hdf5

from parts.ctrlworld import CLIPS, misses, objects
from parts.trials.starts import open_run, reset_to
from support.errors import InputError
from support.storage.files import slug
from tools.agent import lambda_returns
from tools.env import WorldEnv
from tools.play.game import Game
from train_ctrlworld import object_loss

pytestmark = pytest.mark.xdist_group("misses")
LENGTH = 30
POLICIES = """
def open_hand(frames, instruction, recorded):
    recorded[:, 2] = 0
    return recorded
def other_units(frames, instruction, recorded):
    return 1000 * recorded
def at_the_right(frames, instruction):
    return frames[0, 0, :, 22:].mean() > frames[0, 0, :, :10].mean() + 15
"""


def carry(rng):
    """A hand goes to a block, closes, and carries it right: the hand's x, y and closure, and the block's x, y."""
    x, y = rng.uniform([4, 12], [15, 28])
    times = np.array([0, 1, 9, 14, 22, LENGTH]) + rng.integers(2)
    frames = np.arange(LENGTH + 1)
    xs = np.interp(frames, times, [20, 20, x, x, 27, 27])
    ys = np.interp(frames, times, [3, 3, y, y, y, y])
    hand = np.stack([xs, ys, frames > times[2] + 1], 1)
    return hand, np.where(frames[:, None] > times[3], hand[:, :2], [x, y])


def write_carrying(path, episodes=80):
    """The hand is blue, and the block red. The last action never moves."""
    rng = np.random.default_rng(0)
    hands, blocks = map(np.stack, zip(*(carry(rng) for _ in range(episodes))))
    pixels = np.zeros((episodes, LENGTH, 32, 32, 3))
    grid = np.stack(np.meshgrid(range(32), range(32)), -1)
    for channel, places in ((0, blocks), (2, hands[..., :2])):
        pixels[..., channel] = 255 * np.exp(-np.square(grid - places[:, :-1, None, None]).sum(-1) / 18)
    actions = np.pad(hands[:, 1:], ((0, 0), (0, 0), (0, 1)))
    write_hdf5(path, pixels.reshape(-1, 32, 32, 3), actions.reshape(-1, 4), [LENGTH] * episodes)
    with h5py.File(path, "a") as file:
        file["state"] = hands[:, :-1].reshape(-1, 3)


def block_in(frames):
    """(..., 1, 3, H, W) → the middle of what is red, (..., 2), in pixels of 32."""
    red = (frames[..., 0, 0, :, :] > 128).float()
    steps = torch.arange(red.shape[-1]) * 32 / red.shape[-1]
    return torch.stack([red.sum(-2) @ steps, red.sum(-1) @ steps], -1) / red.sum((-1, -2))[..., None]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("carrying")
    (root / "data").mkdir()
    write_carrying(root / "data/carry.h5")
    common = ["--data", root / "data/carry.h5", "--frame_stride=1", "--cache", root / "cache", "--eval_batches=1"]
    words = [*SMALL["tokenizer/points"].split(), "--max_steps=300", "--batch_size=8"]
    run("train_tokenizer.py", *words, *common, "--out", root / "tokenizer")
    words = ["--d_model=48", "--depth=2", "--max_steps=400", "--batch_size=16", "--train_chunks=4", "--num_workers=0"]
    assert "follow objects" in run("train_ctrlworld.py", *words, *common, "--out", root / "ctrlworld").text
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


def test_the_block_moves_only_when_the_hand_closes_on_it(world):
    model, starts, actions = world
    firsts = block_in(torch.tensor(np.stack([start.frames(0) for start in starts])))
    gaps, farthest = torch.cdist(firsts, firsts).max(1)
    assert gaps.min() > 6

    def travel(actions):
        reset_to(model, starts, [""] * len(starts), 0)
        return (block_in(model.step(actions))[:, -1] - firsts).norm(dim=1)

    assert (travel(actions) > 8).float().mean() > 0.8
    assert (travel(actions[farthest]) < 3).float().mean() > 0.8
    assert travel(actions * [1, 1, 0, 1]).max() < 3
    assert travel(actions[:, :1].repeat(60, 1)).max() < 2


def keypoint_episodes(count=40, grips=True):
    """Keypoints of the hand, the block, a goal that stands still, and a second arm that begins anywhere and waits."""
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(count):
        hand, block = carry(rng)
        goal = np.broadcast_to(rng.uniform(0, 32, 2), block.shape)
        arm = rng.uniform(0, 16, 2) + np.arange(-20, 11).clip(0)[:, None]
        points = np.stack([hand[:, :2], block, goal, arm], 2) / 16 - 1
        states = np.concatenate([hand[:, :2], 16 * grips * hand[:, 2:], arm], 1) / 5
        episodes.append(
            objects.Episode(points[:, None, :, None] + rng.normal(0, 0.003, (31, 1, 2, 1, 4)), states, states)
        )
    return episodes


def test_objects_are_told_from_the_robot_and_from_an_arm_that_waits():
    roles = objects.find_roles(keypoint_episodes())
    assert roles["objects"] == [[False, True, True, False]] and roles["moved"] == [[False, True, False, False]]
    assert objects.find_roles(keypoint_episodes(10)) is None


def test_a_keypoint_that_only_stirs_is_not_taken_for_the_object_that_is_moved():
    episodes = keypoint_episodes()
    for episode in episodes:
        episode.latents[20:, 0, 0, 0, 2] += 0.25
    assert objects.find_roles(episodes)["moved"] == [[False, True, False, False]]


def test_objects_that_the_state_holds_are_left_to_its_own_network():
    episodes = keypoint_episodes()
    for episode in episodes:
        episode.states = np.concatenate([episode.states, episode.latents[:, 0, :, 0, 1]], 1)
    assert objects.find_roles(episodes) is None


def test_a_camera_that_moves_with_the_hand_shows_no_objects():
    episodes = keypoint_episodes()
    for episode in episodes:
        episode.latents -= episode.latents[..., :1].copy()
    assert objects.find_roles(episodes) is None


def test_a_robot_that_pushes_is_never_taught_to_pass_through_an_object():
    episodes = keypoint_episodes(grips=False)
    roles = objects.find_roles(episodes)
    maker = misses.Misses(roles, episodes, misses.find_carries(episodes, np.array(roles["moved"])))
    rng = np.random.default_rng(0)
    gaps = []
    for episode in episodes * 10:
        clip = copy.deepcopy(episode)
        maker.make(clip, episode.latents[0], rng)
        hand, block = objects.positions(clip.latents)[:, 0, :2].swapaxes(0, 1)
        if np.ptp(block, 0).max() == 0:
            gaps.append(np.linalg.norm(hand - block, axis=1).min())
    assert len(gaps) > 100 and min(gaps) > maker.reach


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


def test_a_miss_is_judged_as_a_failure_and_the_model_passes_its_self_test(folder, tmp_path):
    before = (folder / "best.pt").read_bytes()
    assert "8 of 8 held-out episodes are classified correctly" in run("tools/label.py", folder, "--all_succeed").text
    assert (folder / "best.pt").read_bytes() == before
    words = ["p.py:open_hand", "recorded", "random", folder, "--videos=0", "--json=s.json"]
    text = run("tools/policy.py", *words, cwd=tmp_path).text
    result = json.loads((tmp_path / "s.json").read_text())
    opened, recorded, random = (row["success"] for row in result["policies"])
    assert recorded > 0.8 and opened == 0 and random < 0.2
    assert result["self_test"]["text"] in text and not result["warnings"]
    assert result["self_test"]["successes"][0] >= 7 and result["self_test"]["swapped"][0] >= 7
    assert "raise --frames" in run("tools/policy.py", *words, "--frames=3", cwd=tmp_path).text

    run("tools/policy.py", "p.py:other_units", folder, "--videos=0", "--json=s.json", cwd=tmp_path)
    result = json.loads((tmp_path / "s.json").read_text())
    assert result["policies"][0]["success"] == 0 and "Check their units" in result["warnings"][0]
    assert "Check their units" in (folder / "policy/policies.html").read_text()

    _, info = WorldEnv(folder, novelty_limit=0.5).reset(seed=0)
    assert info["novelty"] is None and not info["is_guessing"]


def test_the_robots_last_pose_is_no_success_while_the_block_is_anywhere_else(folder):
    run("tools/label.py", folder, "--all_succeed")
    _, model, starts = open_run(str(folder), "cpu")
    robot = model.robot
    clips = [np.stack([start.frames(row) for start in starts]) for row in (0, 17, LENGTH)]
    first, halfway, last = (robot.standardised(robot.encode(clip)) for clip in clips)
    states = torch.stack([robot.recorded_states(start.window, [-1]) for start in starts])
    moved = torch.tensor(model.trained.shape["roles"][0]["moved"])[:, None, None]

    def share_of_successes(blocks):
        latents = torch.where(moved, blocks, last)
        return (robot.labels.network.events(latents, states, robot.conditions([""]))["success"] > 0).float().mean()

    assert share_of_successes(last) == 1
    assert share_of_successes(first.roll(1, 0)) == share_of_successes(halfway) == 0


def test_the_self_test_says_when_a_labelled_failure_succeeds(folder, tmp_path):
    run("tools/label.py", folder, "--episodes=1")
    name = open_run(str(folder), "cpu")[2][0].name
    (folder / "labels/success.csv").write_text(f"episode,success_at\n{name},failed\n")
    assert f"judged a success, against its label: {name}" in run("tools/label.py", folder, "--all_succeed").text
    text = run("tools/policy.py", "random", folder, "--videos=0").text
    assert "0 of 1 failures fail" in text and "label more episodes in which the task fails" in text


def test_the_self_test_says_when_any_actions_succeed(folder, tmp_path):
    (tmp_path / "yes.py").write_text("def done(frames, instruction): return True")
    text = run(
        "tools/policy.py", "random", folder, "--success=yes.py:done", "--frames=2", "--videos=0", cwd=tmp_path
    ).text
    assert "0 of 8 fail, as they should, with another episode's actions" in text
    assert "Record episodes in which the robot misses" in text


def test_an_agent_learns_from_a_users_function(folder, tmp_path):
    words = [folder, "--max_steps=10", "--batch_size=8", "--train_episodes=10", "--width=16"]
    run("tools/agent.py", *words, cwd=tmp_path, status=2).refused("run.sh label")
    run("tools/agent.py", *words, "--success=p.py:at_the_right", cwd=tmp_path)
    _, random, recorded = json.loads((folder / "agent-0/scores.json").read_text())["policies"]
    assert recorded["success"] > random["success"] == 0


@pytest.mark.parametrize(("objective", "at_the_end"), [("reward", 0.1 * 10), ("success", 10)])
def test_no_reward_after_an_end_reaches_an_agent_and_a_success_stays_one(objective, at_the_end):
    args = Namespace(discount=0.9, return_lambda=0.8, objective=objective)
    rewards, ends, values = torch.tensor([[0.0, 10, 100, 100], [0, 1, 0, 0], [-1, 100, 100, 100]])[..., None]
    returns = lambda_returns(rewards, ends, values, args)
    assert returns[:2, 0].tolist() == pytest.approx([0.9 * (0.8 * at_the_end - 0.2), at_the_end])


def test_labels_are_filled_in_beside_videos_and_a_bad_row_is_refused_by_its_line(folder):
    run("tools/label.py", folder, "--episodes=12")
    file = folder / "labels/success.csv"
    header, *rows = csv.reader(file.read_text().splitlines())
    assert header == ["video", "episode", "success_at"] and all((file.parent / row[0]).exists() for row in rows)
    assert all(video == f"{slug(episode.removeprefix('carry / '))}.mp4" for video, episode, _ in rows)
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
    assert (model.outcomes["success"][0, [5, -1]] > 0.5).tolist() == [False, True]


def test_play_replays_while_a_slider_overrides(world):
    model, starts, actions = world
    game = Game(model, starts)
    game.reset({"start": 0})
    answers = [game.step({"action": None, "override": [None, None, 0, None]}) for _ in actions[0]]
    np.testing.assert_allclose([answer["action"] for answer in answers], actions[0] * [1, 1, 0, 1])
    assert not answers[-1]["follows_recording"]
    game.reset({"start": 0})
    for override in ([1], [None, None, "0", None]):
        with pytest.raises(InputError):
            game.step({"action": None, "override": override})


def test_objects_that_mostly_rest_can_move_again_after_their_gate_has_closed(world):
    model, starts, _ = world
    denoiser = model.trained.denoiser
    denoiser.objects.gate_head.weight.data.zero_()
    denoiser.objects.gate_head.bias.data.fill_(-200)
    latents = model.encode(np.stack([starts[0].frames(row) for row in range(12, 20)]))
    batch = model.robot.conditions([""]) | {"clip_inside": torch.ones(1, CLIPS, 6)}
    batch["clip_latents"] = latents.expand(1, CLIPS, *latents.shape)
    batch["clip_states"] = model.robot.recorded_states(starts[0].window, range(12, 20)).expand(1, CLIPS, -1, -1)
    object_loss(denoiser, batch).sum().backward()
    assert denoiser.objects.gate_head.bias.grad.min() < -1e-4
