"""What leaves in another program's format: LeRobot datasets, and videos of any length."""

import json
import os
import subprocess
import tracemalloc
from types import SimpleNamespace

import av
import numpy as np
import pyarrow.parquet
import pytest
from helpers import lerobot_v2, peer_python, run

from parts.trials import lerobot_export
from parts.trials.rollouts import Outcome, Rollout
from parts.trials.starts import open_run
from sources import open_source
from support import video
from support.errors import InputError
from tools import evaluate, label

STRIDE = 2
START = SimpleNamespace(
    window=SimpleNamespace(cache=SimpleNamespace(stride=STRIDE, args=SimpleNamespace(fit="stretch")))
)
EDIT = """
from lerobot.datasets import dataset_tools as tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset

whole = LeRobotDataset("lab/whole", root="whole")
tools.delete_episodes(whole, [0], "deleted", "lab/deleted")
parts = tools.split_dataset(whole, {"first": [0], "rest": [1, 2]}, "split")
merged = tools.merge_datasets(list(parts.values()), "lab/merged", "merged")
assert len(merged) == len(whole) and merged[len(merged) - 1]["action"].equal(whole[len(whole) - 1]["action"])
"""
RECORD = """
import sys, numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

camera = {"dtype": "video", "shape": (96, 128, 3), "names": ["height", "width", "channels"]}
features = {"observation.images.top": camera}
for key, width in {"observation.state": 3, "action": 2, "observation.effort": 2}.items():
    features[key] = {"dtype": "float32", "shape": (width,), "names": None}
dataset = LeRobotDataset.create("lab/real", 10, features, "real", robot_type="arm", vcodec=sys.argv[1])
rng = np.random.default_rng(0)
for episode in range(4):
    for row in range(14):
        frame = {key: np.float32(rng.random(own["shape"])) for key, own in features.items()}
        frame["observation.images.top"] = np.full((96, 128, 3), (200, 10 * row, 20 * episode), np.uint8)
        dataset.add_frame(frame | {"task": "reach"})
    dataset.save_episode()
dataset.finalize()
"""
MERGE = """
from lerobot.datasets.dataset_tools import merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

parts = [LeRobotDataset(f"lab/{name}", name, video_backend="pyav") for name in ("real", "imagined")]
merge_datasets(parts, "lab/merged", "merged")
merged = LeRobotDataset("lab/merged", "merged", video_backend="pyav")
rows = [part[row] for part in parts for row in range(len(part))]
assert len(merged) == len(rows)
for place, row in enumerate(rows):
    assert merged[place]["action"].equal(row["action"])
    assert (merged[place]["observation.images.top"] - row["observation.images.top"]).abs().max() < 0.01
assert merged.meta.episodes["imagined/start"][3:5] == [None, "real / episode_000000"]
"""


def export(folder, first=0):
    """Three episodes, from `first` on. They succeed in their second frame alone, in their last, and never."""
    rng = np.random.default_rng(0)
    source = open_source("world:push")
    rollouts = []
    for chances in ([0, 0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0]):
        frames = rng.integers(60 * len(chances) - 50, size=(len(chances), 2, 3, 16, 16), dtype=np.uint8)
        outcomes = [Outcome(views, rng.random(3), 0.5, chance) for views, chance in zip(frames, chances)]
        actions = list(rng.random((STRIDE * (len(chances) - 1), 2)))
        rollouts.append(Rollout(START, "push", outcomes, len(chances), actions=actions))
    lerobot_export.write(folder, rollouts[first:], [{}] * 3, source, "disc")


def test_a_success_lasts_to_the_last_row_and_each_episode_has_its_own_statistics(tmp_path):
    export(tmp_path / "d")
    tables = [pyarrow.parquet.read_table(file).to_pydict() for file in sorted(tmp_path.glob("d/data/*/*.parquet"))]
    assert [table["next.success"] for table in tables] == [[0] * 3 + [1] * 6, [0] * 5 + [1] * 2, [0] * 5]
    episodes = pyarrow.parquet.read_table(tmp_path / "d/meta/episodes/chunk-000/file-000.parquet").to_pydict()
    np.testing.assert_allclose(episodes["stats/action/mean"], [np.mean(table["action"], 0) for table in tables])
    assert episodes["stats/observation.images.top/count"] == [[9], [7], [5]]


def test_lerobots_own_tools_keep_the_statistics_as_they_delete_split_and_merge(tmp_path):
    python = peer_python("lerobot")
    export(tmp_path / "whole")
    export(tmp_path / "without_first", first=1)
    subprocess.run([python, "-c", EDIT], cwd=tmp_path, env=os.environ | {"HF_HOME": str(tmp_path)}, check=True)
    for pair in [("deleted", "without_first"), ("merged", "whole")]:
        theirs, ours = (json.loads((tmp_path / name / "meta/stats.json").read_text()) for name in pair)
        assert theirs.keys() == ours.keys()
        for key in ("min", "max", "mean", "std", "count"):
            for name in ("action", "observation.state", "next.success"):
                np.testing.assert_allclose(theirs[name][key], ours[name][key], atol=1e-6)
            camera = "observation.images.top"  # whose pixels are sampled
            np.testing.assert_allclose(theirs[camera][key], ours[camera][key], atol=0.03)


@pytest.mark.parametrize("codec", ["libsvtav1", "h264"])
def test_lerobot_merges_imagined_episodes_with_the_dataset_that_they_came_from(codec, train, tmp_path):
    python = peer_python("lerobot")
    options = {"cwd": tmp_path, "env": os.environ | {"HF_HOME": str(tmp_path)}, "check": True}
    subprocess.run([python, "-c", RECORD, codec], **options)
    train("ctrlworld", tmp_path / "w", "--data", tmp_path / "real", "--actions_lead=from")
    text = run("tools/policy.py", "recorded", "w", "--save_dataset=imagined", "--videos=0", cwd=tmp_path).text
    assert "does not predict observation.effort" in text
    subprocess.run([python, "-c", MERGE], **options)


def test_saved_episodes_have_their_datasets_features_and_say_where_they_began_and_what_is_unsure(train, tmp_path):
    lerobot_v2(tmp_path / "real")
    train("ctrlworld", tmp_path / "w", "--data", tmp_path / "real", "--frame_stride=2")
    code = "def act(frames, instruction, recorded): return [*recorded[:2], recorded[0] + 1e4, recorded[0]]\n"
    (tmp_path / "p.py").write_text(code + "def done(frames, instruction): return False")
    words = ["--save_dataset=imagined", "--success=p.py:done", "--frames=2", "--episodes=2", "--videos=0"]
    run("tools/policy.py", "p.py:act", "w", *words, cwd=tmp_path)
    real, imagined = (open_source(str(tmp_path / name)) for name in ("real", "imagined"))
    for key, feature in real.info["features"].items():
        assert feature.items() <= imagined.info["features"][key].items()
    first = imagined.declared[0]
    assert first["imagined/start"] == "real / episode_000000" and first["imagined/unsure_rows"] == [2]
    episode = imagined.episode(0)
    assert episode.success is False and episode.length == 5
    np.testing.assert_allclose(episode.actions[:2], real.episode(0).actions[:2])


def test_an_export_that_fails_leaves_nothing(tmp_path, monkeypatch):
    write_table = lerobot_export.write_table

    def until_the_disk_is_full(path, *contents):
        if path.name == "tasks.parquet":
            raise OSError(28, "No space left on device")
        write_table(path, *contents)

    monkeypatch.setattr(lerobot_export, "write_table", until_the_disk_is_full)
    with pytest.raises(InputError, match="No space left"):
        export(tmp_path / "d")
    assert not list(tmp_path.iterdir())


def test_the_videos_of_evaluate_and_label_are_never_whole_in_memory(world_model, tmp_path):
    _, model, (start, *_) = open_run(str(world_model), "cpu")
    frames = start.window.cache.frames(start.window.episode)
    tracemalloc.start()
    with video.mp4_writer(tmp_path / "replay.mp4", 5) as add_frame:
        evaluate.replay(model, start, add_frame=add_frame)
    video.write_mp4(tmp_path / "label.mp4", label.timed_pictures(np.concatenate([frames] * 2), "a", 5), 5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for name, count in {"replay.mp4": len(frames), "label.mp4": 2 * len(frames)}.items():
        with av.open(str(tmp_path / name)) as file:
            stream = file.streams.video[0]
            assert stream.frames == count and peak < count * stream.height * stream.width * 3 / 2


@pytest.mark.parametrize("count", [7, 8])
def test_a_saved_video_lasts_exactly_as_long_as_its_frames(count, tmp_path):
    frames = np.zeros((count, 16, 16, 3), np.uint8)
    video.write_mp4(tmp_path / "like.mp4", frames, 30)
    lerobot_export.write_video(tmp_path / "saved.mp4", frames, tmp_path / "like.mp4", 30)
    with av.open(str(tmp_path / "saved.mp4")) as file:
        assert file.duration / av.time_base == pytest.approx(count / 30, abs=1e-5)
