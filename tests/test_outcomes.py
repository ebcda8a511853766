"""State, reward and success: from a dataset's columns to a world model's predictions."""

import math

import numpy as np
import pytest
import torch
from helpers import constants, lerobot_v2, running_sums, summary, v2_files, write_info, write_parquet

from parts.trials.starts import held_out_starts, reset_to
from sources import open_source
from support.checkpoints import DEMO
from support.errors import InputError
from train_ctrlworld import WorldModel

NAN = math.nan


def write_counter(path):
    """Frames show nothing. The state is the sum of the actions so far, beside a constant; each action earns itself."""
    for group, total in running_sums(path, 100, 3):
        group["obs/image"] = np.zeros((24, 32, 32, 3), np.uint8)
        group["states"] = np.stack([total, np.full(24, 7)], 1)
        group["rewards"] = 10 * group["actions"][:, 0]
    return path


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("next.success", [0, 0, 0, 0, 1, 0, 0, 0], [0, 0, 0, 1]),
        ("success", [0, 0, 0, 0, 1, 0, 0, 0], [0, 0, 1, 0]),
        ("next.success", [0, 0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 1]),
        ("is_success", [0] * 8, [0, 0, 0, 0]),
        ("is_success", [1] * 8, [0, 0, NAN, 1]),  # it labels the episode, and does not say when
        ("other", [1] * 8, [NAN] * 4),
    ],
)
def test_a_success_goes_with_the_first_kept_frame_that_can_show_it(column, values, expected, cached, tmp_path):
    root = lerobot_v2(tmp_path / "d", episodes=1, length=8)
    write_info(root, "v2.1", action={"dtype": "float32"}, **{column: {"dtype": "bool"}})
    write_parquet(v2_files(root, 0)[0], action=[[0.0]] * 8, **{column: np.array(values, bool)})
    np.testing.assert_array_equal(cached(root, frame_stride=2).success(0), expected)


def test_a_push_succeeds_within_40_px_of_the_side_that_is_named():
    world = open_source("world:push")
    state = np.array([0, 0, 130 + 24, 256 + 32, 1.0])
    assert world.success(state, "push the block to the left") == 1
    assert world.success(state + [0, 0, 1, 0, 0], "push the block to the left") == 0
    assert world.success(state, "Push it to the top.") == 0
    assert math.isnan(world.success(state, "")) and math.isnan(world.success(state, "left, then right"))


def test_a_state_that_no_camera_sees_is_followed_from_where_it_was_given(train, tmp_path):
    words = ["--max_steps=150", "--batch_size=16", constants(outcome_width=32), "--d_model=8", "--log_every=0"]
    train("ctrlworld", tmp_path / "w", "--data", write_counter(tmp_path / "d.hdf5"), *words)
    scores = summary(tmp_path / "w")["eval"]
    assert scores["state_mse"] < scores["state_mse_copy"] / 5
    assert scores["reward_mse"] < scores["reward_mse_mean"] / 5
    assert "success_brier" not in scores

    world = WorldModel.load(tmp_path / "w/best.pt")
    frames = np.zeros((2, 1, 3, 32, 32), np.uint8)
    world.reset(frames, state=[[97, 7], [103, 7]])
    np.testing.assert_allclose(world.state, [[97, 7], [103, 7]], atol=1e-3)
    world.step(np.array([0.5, -0.5])[:, None, None].repeat(4, 1))
    np.testing.assert_allclose(world.state, [[99, 7], [101, 7]], atol=0.7)
    np.testing.assert_allclose(world.reward, [20, -20], atol=6)
    assert world.success is None
    faults = {"shape": [[1], [2]], "infinite": [[1, 2], [math.inf, 2]], "units": [[9700, 700], [10300, 700]]}
    for cause, wrong in faults.items():
        with pytest.raises(InputError, match=cause):
            world.reset(frames, state=wrong)


def test_a_model_of_data_without_outcomes_has_none(train, tmp_path):
    train("ctrlworld", tmp_path / "w", "--data", lerobot_v2(tmp_path / "arm"))
    world = WorldModel.load(tmp_path / "w/best.pt")
    frames = np.zeros((1, 1, 3, 32, 32), np.uint8)
    with pytest.raises(InputError, match="takes no state"):
        world.reset(frames, state=[[1.0]])
    world.reset(frames)
    world.step(np.zeros((1, 2, 2)))
    assert (world.state, world.reward, world.success) == (None, None, None)


def test_the_demo_model_knows_where_things_are_and_when_the_task_is_done(cache_dir):
    world = WorldModel.load(DEMO)
    starts = held_out_starts(DEMO, world.size, 12, cache=str(cache_dir))
    truth = np.stack([start.window.cache.state(start.window.episode)[:11] for start in starts])
    frames = np.stack([start.frames(0) for start in starts])
    world.reset(frames)
    assert np.abs(world.state.numpy() - truth[:, 0])[:, :4].mean() < 5

    actions = np.stack([start.actions()[:20] for start in starts])
    reset_to(world, starts, [start.instruction for start in starts], 0)
    whole = world.step(actions)
    assert world.state.shape == (12, 5) and world.reward.shape == (12,)
    assert np.abs(world.state.numpy() - truth[:, 10])[:, :4].mean() < 8
    at_once = world.state
    reset_to(world, starts, [start.instruction for start in starts], 0)
    torch.testing.assert_close(
        torch.cat([world.step(part) for part in np.split(actions, 5, 1)], 1), whole, atol=2, rtol=0
    )
    torch.testing.assert_close(world.state, at_once, atol=0.05, rtol=0)

    for disc, least in {(230, 256): 0.9, (400, 100): 0.5}.items():  # few successes have the disc so far away
        picture = starts[0].window.cache.source.render(np.array([*disc, 130, 256, 0.5]), 64, 64)
        world.reset(np.stack([picture] * 2), ["push the block to the left", "push the block to the right"])
        world.step(np.zeros((2, 2, 2)))
        assert world.success[0] > least and world.success[1] < 0.1
