"""Frames and actions stay in step, or the episode is skipped by name. Each test recreates a kind of public report."""

import json
from fractions import Fraction

import numpy as np
import pytest
from helpers import (
    assert_aligned,
    check,
    lerobot_v2,
    lerobot_v3,
    numbered,
    numbers_of,
    v2_files,
    write_info,
    write_parquet,
    write_video,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from sources import open_source
from sources.clips import Clip
from sources.frames import fit
from support.errors import InputError

pytestmark = pytest.mark.quick

VIDEO = "videos/cam/chunk-000/file-000.mp4"


def v3(root, lengths, ranges, numbers, **video):
    """Rows numbered straight through, these ranges of seconds in the metadata, and a video of these numbers."""
    lerobot_v3(root, lengths)
    starts, ends = zip(*ranges)
    write_parquet(
        root / "meta/episodes/chunk-000/file-000.parquet",
        episode_index=list(range(len(lengths))),
        length=lengths,
        videos__cam__from_timestamp=[float(time) for time in starts],
        videos__cam__to_timestamp=[float(time) for time in ends],
    )
    write_video(root / VIDEO, [numbered(n) for n in numbers], **video)
    return root


def skipped(root, **options):
    return {reason.split(":")[0][-1]: reason for reason in check(root, **options)["skipped"]}


@pytest.mark.parametrize("offset", [0, 700])
def test_holes_between_episodes_and_a_late_first_stamp_do_not_shift_them(tmp_path, cached, offset):
    times = [offset + 2300 * episode + 100 * t for episode in range(4) for t in range(20)]
    ranges = [(2.3 * episode, 2.3 * episode + 2.1) for episode in range(4)]
    assert_aligned(cached(v3(tmp_path / "d", [20] * 4, ranges, range(80), times=times)), [20] * 4)


@pytest.mark.parametrize("clock", ["true", "nominal"])
@pytest.mark.parametrize("deleted", [0, 40])
def test_a_video_that_runs_at_another_rate_than_declared(tmp_path, cached, clock, deleted):
    period = 0.104 if clock == "true" else 0.1
    ranges = [(40 * period * episode, 40 * period * (episode + 1)) for episode in range(5)]
    root = v3(tmp_path / "d", [40] * 5, ranges, range(200 + deleted), times=[104 * n for n in range(200 + deleted)])
    assert_aligned(cached(root), [40] * 5)


def test_a_discarded_take_after_the_good_one_is_trimmed(tmp_path, cached):
    root = v3(tmp_path / "d", [20] * 3, [(0, 2), (2, 5.5), (5.5, 7.5)], [*range(40), *[255] * 15, *range(40, 60)])
    assert_aligned(cached(root), [20] * 3)
    assert check(root)["notes"] == ["frames after the last row are trimmed: episode_000001"]


def test_frames_that_the_encoder_dropped_skip_their_episode_alone(tmp_path, cached):
    kept = [n for n in range(60) if n != 25]
    closed_up = v3(tmp_path / "a", [20] * 3, [(0, 2), (2, 3.9), (3.9, 5.9)], kept)
    with_hole = v3(tmp_path / "b", [20] * 3, [(0, 2), (2, 4), (4, 6)], kept, times=[100 * n for n in kept])
    for root in (closed_up, with_hole):
        assert list(skipped(root)) == ["1"]
        assert numbers_of(cached(root).frames(1)[:, 0]) == list(range(40, 60))
    assert "lacks some after frame 4" in skipped(with_hole, max_trim=5)["1"]


def test_a_short_v2_video_is_trimmed_only_if_the_user_says_where_it_is_short(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", 3)
    write_video(v2_files(root, 2)[1], [numbered(n) for n in range(40, 59)])
    assert "--max_trim 1" in skipped(root)["2"]
    assert_aligned(cached(root, max_trim=1), [20, 20, 19])


def test_episodes_that_claim_the_same_frames_are_all_skipped(tmp_path):
    root = v3(tmp_path / "d", [20] * 4, [(0, 2), (2, 4), (1, 3), (4, 6)], range(60))
    assert sorted(skipped(root)) == ["0", "1", "2"]
    assert "overlap those of episode_000002" in skipped(root)["0"]


def test_a_range_that_is_only_too_long_takes_nothing_from_the_next(tmp_path, cached):
    assert_aligned(cached(v3(tmp_path / "d", [20] * 3, [(0, 6), (2, 6), (4, 6)], range(60))), [20] * 3)


@pytest.mark.parametrize("frame_index", [[*range(5), *range(6, 21)], range(1, 21), [1, 0, *range(2, 20)]])
def test_rows_that_are_missing_or_shuffled_are_not_paired_with_a_longer_video(tmp_path, frame_index):
    root = lerobot_v2(tmp_path / "d", 3)
    write_parquet(v2_files(root, 1)[0], action=[[0.0, 0]] * 20, frame_index=list(frame_index))
    write_video(v2_files(root, 1)[1], [numbered(n) for n in range(21)])
    assert list(skipped(root)) == ["1"]


def test_damaged_metadata_is_named(tmp_path, cached):
    file = lerobot_v3(tmp_path / "d", [20] * 3) / "meta/episodes/chunk-000/file-000.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match="file-000.parquet is damaged"):
        cached(tmp_path / "d")


def test_depth_is_told_by_its_flag_or_its_name_and_can_be_asked_for(tmp_path):
    cameras = ("top", "range", "wrist_depth", "depthcam_rgb")
    root = lerobot_v2(tmp_path / "d", 1, cameras=cameras)
    info = json.loads((root / "meta/info.json").read_text())
    for camera in cameras:
        info["features"][camera]["info"] = {"is_depth_map": camera == "range"}
    (root / "meta/info.json").write_text(json.dumps(info))
    found = check(root)
    assert found["cameras"] == ["top", "depthcam_rgb"]
    assert [note.split()[0] for note in found["notes"]] == ["range", "wrist_depth"]
    assert check(root, cameras=["range"])["episodes"] == 1


def test_reward_success_names_and_a_task_index_in_floats_are_carried_along(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", 1, length=7)
    features = {"action": {"dtype": "float32", "shape": [2], "names": {"motors": ["pan", "lift"]}}}
    write_info(root, "v2.1", **features, **{"next.reward": {"dtype": "float32"}, "next.success": {"dtype": "bool"}})
    columns = {"next.reward": np.arange(7.0), "next.success": np.arange(7) == 5}
    write_parquet(v2_files(root, 0)[0], action=[[0.0, 0]] * 7, task_index=[0.0] * 7, **columns)
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0.0, "task": "lift\\u001b[2J it"}')
    cache = cached(root, frame_stride=2)
    assert cache.reward(0).tolist() == [0, 0 + 1, 2 + 3, 4 + 5 + 6]
    assert (cache.index["success"], cache.index["instruction"]) == ([True], ["lift\x1b[2J it"])
    assert check(root)["action_names"] == ["pan", "lift"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    frames = [numbered(n) for n in range(90)]
    write_video(folder / "b_frames.mp4", frames, options={"g": "2", "bf": "1"})
    write_video(folder / "open_gop.mkv", frames, options={"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0"})
    write_video(folder / "ntsc.mov", frames, rate=Fraction(30000, 1001))
    write_video(folder / "vp9.webm", frames, "libvpx-vp9")
    write_video(folder / "no_stamps.avi", frames)
    return sorted(folder.iterdir())


@settings(max_examples=15)
@given(st.lists(st.integers(0, 89), min_size=1, max_size=6).map(sorted))
def test_any_frames_of_any_container_are_the_ones_asked_for(clips, rows):
    for path in clips:
        assert [numbers_of(fit(frame, 32, 32)) for frame in Clip(path).pick(rows)] == rows, path.name


def test_images_in_one_row_group_are_read_once(tmp_path, cached, monkeypatch):
    import pyarrow.parquet
    from helpers import jpeg

    root = tmp_path / "d"
    write_info(root, "v3.0", (), cam={"dtype": "image"}, action={"dtype": "float32"})
    columns = {"cam": [{"bytes": jpeg(numbered(n))} for n in range(200)], "action": np.arange(200.0)}
    write_parquet(root / "data/chunk-000/file-000.parquet", episode_index=np.arange(200) // 10, **columns)
    passes = []
    iter_batches = pyarrow.parquet.ParquetFile.iter_batches

    def counting(*words, **options):
        passes.append(words)
        return iter_batches(*words, **options)

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", counting)
    assert_aligned(cached(root), [10] * 20)
    assert len(passes) == 1
    assert open_source(str(root)).numbers == list(range(20))
