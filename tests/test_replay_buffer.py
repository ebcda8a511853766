"""Diffusion Policy's zarr replay buffers, as the zarr package writes them."""

import numpy as np
import pytest
import zarr
from helpers import SHARED, numbered, numbers_of, real_data

import data
from sources import open_source


def replay_buffer(path, version=2, convert=lambda frames: frames, ends=(7, 12, 30)):
    """Row n shows the number n, and its action and state are n too."""
    root = zarr.open_group(path, mode="w", zarr_format=version)
    numbers = np.arange(30, dtype=np.float32)[:, None]
    columns = {"img": convert(np.stack([numbered(n) for n in range(30)])), "action": numbers, "state": numbers}
    for name, rows in columns.items():
        root.create_array(f"data/{name}", data=rows, chunks=(4, *rows.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("convert", [np.uint8, np.float32, lambda frames: frames / 255], ids=["u8", "255", "1"])
def test_frames_actions_and_states_stay_in_step(tmp_path, cached, version, convert):
    replay_buffer(tmp_path / "data/a.zarr", version, convert)
    cache = cached(tmp_path / "data")
    assert cache.lengths.tolist() == [7, 5, 18]
    assert numbers_of(cache.frames(1)[:, 0]) == [7, 8, 9, 10, 11]
    assert cache.actions(1)[1:].ravel().tolist() == [7, 8, 9, 10]
    assert cache.state(1).ravel().tolist() == [7, 8, 9, 10, 11]


@pytest.mark.parametrize("chunk", ["img/2.0.0.0", "action/2.0"])
@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_an_episode_with_a_bad_chunk_or_a_bad_end_is_skipped_by_name(tmp_path, chunk, harm):
    path = replay_buffer(tmp_path / "a.zarr", ends=(7, 12, 30, 35))
    file = path / "data" / chunk
    if harm == "cut":
        file.write_bytes(file.read_bytes()[:10])
    else:
        file.unlink()
    found = data.check(open_source(str(path)))
    assert [reason.split(":")[0] for reason in found["skipped"]] == ["episode_000001", "episode_000003"]


@real_data
def test_the_real_push_t_is_read_as_it_is():
    source = open_source(str(SHARED / "zarr/pusht_cchi_v7_replay.zarr"))
    assert (len(source.names), source.ends[-1], source.cameras) == (206, 25_650, ["img"])
    episode = source.episode(3)
    frames = np.stack(list(episode.views["img"]))
    rows, columns = np.nonzero(frames[10, :, :, 2].astype(int) - frames[10, :, :, 0] > 100)  # the blue pusher
    assert np.array([columns.mean(), rows.mean()]) * 512 / 96 == pytest.approx(episode.state[10, :2], abs=8)
