"""`flatworld.episodes`, against what was written and against what the trainers read."""

import numpy as np
import pytest
from helpers import lerobot_v2

import data
from parts.episodes import episodes
from support.errors import InputError

pytestmark = pytest.mark.quick


@pytest.fixture
def recordings(tmp_path):
    """Row t of each has the number t everywhere. Odd episodes succeed, in their last frame alone."""
    (tmp_path / "d").mkdir()
    for number in range(12):
        rows = np.arange(8)
        frames = np.full((8, 24, 32, 3), number, np.uint8) + 20 * rows[:, None, None, None].astype(np.uint8)
        columns = {"state": 1.0 * rows[:, None], "actions": rows[:-1, None] + [0.0, 0.5], "reward": 1.0 * rows[:-1]}
        np.savez(tmp_path / f"d/{number}.npz", pixels=frames, success=(rows == 7) & bool(number % 2), **columns)
    return tmp_path / "d"


@pytest.mark.parametrize(("size", "stride"), [(None, 1), (None, 3), (16, 3), ((8, 12), 1)])
def test_frames_actions_states_and_rewards_line_up_at_any_size_and_stride(size, stride, recordings, tmp_path):
    first, second, *_ = episodes(recordings, "all", size, stride, cache=tmp_path / "c")
    rows = np.arange(0, 8, stride)
    assert second.frames.shape == (len(rows), 1, 3, *np.broadcast_to(size or (24, 32), 2))
    assert second.frames[:, 0, 0, 0, 0].tolist() == (1 + 20 * rows).tolist()
    assert second.state[:, 0].tolist() == rows.tolist() and second.actions[:, 0].tolist() == list(range(rows[-1]))
    assert second.reward.tolist() == np.add.reduceat(range(7), rows[:-1]).tolist()
    assert (first.success, second.success) == (False, True)


@pytest.mark.parametrize("options", [{}, {"held_out": ["2", "3"]}])
def test_the_split_is_the_trainers(options, recordings, cached, tmp_path):
    cache = cached(recordings, **options)
    for split, windows in zip(("train", "val"), data.split([cache], 2)):
        names = [episode.name for episode in episodes(recordings, split, cache=tmp_path / "c", **options)]
        assert names and names == [cache.names[window.episode] for window in windows.episodes()]


def test_what_a_dataset_lacks_is_none_and_a_world_is_read_too(tmp_path):
    lerobot_v2(tmp_path / "robot")
    episode = next(episodes(tmp_path / "robot", cache=tmp_path / "c"))
    assert episode.success is None and episode.reward is None and len(episode.actions) == len(episode.frames) - 1
    assert next(episodes("world:push:2", size=16, cache=tmp_path / "c")).instruction.startswith("push")


@pytest.mark.parametrize(
    ("options", "message"), [({"split": "test"}, "'val'"), ({"size": 0}, "size must"), ({"camera": "a"}, "cameras")]
)
def test_a_bad_argument_is_refused_at_once(options, message, recordings):
    with pytest.raises(InputError, match=message):
        episodes(recordings, **options)
