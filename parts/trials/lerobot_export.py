"""Imagined episodes as a LeRobot v3 dataset, with PNG frames inside its parquet files.

It has the rate and the actions of the dataset that the model was trained on. The model makes only every k-th frame,
so a frame and its state are held for k rows.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from parts.trials.rollouts import Rollout
from sources import Source
from support import video
from support.errors import InputError, first_line
from support.storage.files import make_folder, require_new

FILES_A_CHUNK = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
QUANTILES = (1, 10, 50, 90, 99)
# lerobot reads its tasks with pandas, and expects their words as the index.
TASKS_FOR_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": "task_index",
            "field_name": "task_index",
            "pandas_type": "int64",
            "numpy_type": "int64",
            "metadata": None,
        },
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None},
    ],
}


def camera_key(camera: str) -> str:
    return camera if camera.startswith("observation.image") else f"observation.images.{camera.replace('/', '.')}"


def numeric_columns(rollout: Rollout, stride: int, fps: float) -> dict[str, np.ndarray]:
    """Each is (rows, width). A frame's reward and success go with the last action that led to it. Success lasts."""
    outcomes = rollout.outcomes
    rows = np.arange(len(rollout.actions) + 1)[:, None]
    columns = {"action": np.array([*rollout.actions, rollout.actions[-1]], np.float32)}
    if outcomes[0].state is not None:
        columns["observation.state"] = np.array([outcomes[row // stride].state for row in rows[:, 0]], np.float32)
    if not math.isnan(rollout.total_reward):
        columns["next.reward"] = np.zeros(rows.shape, np.float32)
        columns["next.reward"][stride - 1 : -1 : stride, 0] = [outcome.reward for outcome in outcomes[1:]]
    if not math.isnan(rollout.succeeded):
        is_success = np.zeros(rows.shape, bool)
        is_success[stride - 1 : -1 : stride, 0] = [outcome.success > 0.5 for outcome in outcomes[1:]]
        columns["next.success"] = np.logical_or.accumulate(is_success)
    return columns | {"timestamp": (rows / fps).astype(np.float32), "frame_index": rows}


def statistics(values: np.ndarray, shape: tuple[int, ...]) -> dict[str, Any]:
    """Of (rows, width), as lerobot's policies normalise by them."""
    values = values.astype(np.float64)
    found = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    found |= {f"q{share:02d}": np.percentile(values, share, axis=0) for share in QUANTILES}
    return {name: value.reshape(shape).tolist() for name, value in found.items()} | {"count": [len(values)]}


def all_statistics(columns: dict[str, np.ndarray], rollouts: list[Rollout], cameras: list[str]) -> dict[str, Any]:
    """Of each camera and each column, for these episodes. lerobot weighs episodes and datasets by the count."""
    stats = {name: statistics(values, values.shape[1:]) for name, values in columns.items()}
    for view, camera in enumerate(cameras):
        sampled = [outcome.frames[view, :, ::4, ::4] for rollout in rollouts for outcome in rollout.outcomes[::4]]
        pixels = np.stack(sampled, 1).reshape(3, -1).T / 255
        stats[camera] = statistics(pixels, (3, 1, 1)) | {"count": [len(columns["index"])]}
    return stats


def write_table(path: Path, columns: dict[str, Any], metadata: dict[str, str] | None = None) -> None:
    import pyarrow
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)


def as_column(values: np.ndarray) -> Any:
    """A row of one number is stored as that number."""
    import pyarrow

    flat = pyarrow.array(values.ravel())
    return flat if values.shape[1] == 1 else pyarrow.FixedSizeListArray.from_arrays(flat, values.shape[1])


def fill(root: Path, rollouts: list[Rollout], source: Source, stride: int, robot: str) -> None:
    cameras = [camera_key(camera) for camera in source.cameras]
    tasks = list(dict.fromkeys(rollout.instruction for rollout in rollouts))
    tables = []
    episodes = []
    total = 0
    for episode, rollout in enumerate(rollouts):
        columns = numeric_columns(rollout, stride, source.fps)
        rows = columns["frame_index"]
        columns["episode_index"] = np.full_like(rows, episode)
        columns["index"] = total + rows
        columns["task_index"] = np.full_like(rows, tasks.index(rollout.instruction))
        tables.append(columns)
        pictures = {}
        for view, camera in enumerate(cameras):
            files = [video.as_png(outcome.frames[view].transpose(1, 2, 0)) for outcome in rollout.outcomes]
            pictures[camera] = [{"bytes": files[row // stride], "path": f"frame-{row:06d}.png"} for row in rows[:, 0]]
        chunk, file = divmod(episode, FILES_A_CHUNK)
        stored = pictures | {name: as_column(values) for name, values in columns.items()}
        write_table(root / DATA_PATH.format(chunk_index=chunk, file_index=file), stored)
        episodes.append(
            {
                "episode_index": episode,
                "tasks": [rollout.instruction],
                "length": len(rows),
                "data/chunk_index": chunk,
                "data/file_index": file,
                "dataset_from_index": total,
                "dataset_to_index": total + len(rows),
                "meta/episodes/chunk_index": 0,
                "meta/episodes/file_index": 0,
            }
        )
        for name, stats in all_statistics(columns, [rollout], cameras).items():
            episodes[-1] |= {f"stats/{name}/{key}": value for key, value in stats.items()}
        total += len(rows)
    by_column = {name: [episode[name] for episode in episodes] for name in episodes[0]}
    write_table(root / "meta/episodes/chunk-000/file-000.parquet", by_column)
    task_columns = {"task_index": list(range(len(tasks))), "task": tasks}
    write_table(root / "meta/tasks.parquet", task_columns, {"pandas": json.dumps(TASKS_FOR_PANDAS)})

    features: dict[str, Any] = {}
    for camera in cameras:
        _, _, height, width = rollouts[0].outcomes[0].frames.shape
        features[camera] = {"dtype": "image", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
    names = {"action": source.names_of(source.action_keys), "observation.state": source.names_of(source.state_keys)}
    joined = {name: np.concatenate([columns[name] for columns in tables]) for name in tables[0]}
    for name, values in joined.items():
        width = values.shape[1]
        own_names = names[name] if len(names.get(name, [])) == width else None
        features[name] = {"dtype": values.dtype.name, "shape": [width], "names": own_names}
    info = {
        "codebase_version": "v3.0",
        "robot_type": robot or None,
        "total_episodes": len(rollouts),
        "total_frames": total,
        "total_tasks": len(tasks),
        "chunks_size": FILES_A_CHUNK,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "fps": int(source.fps) if source.fps == int(source.fps) else source.fps,
        "splits": {"train": f"0:{len(rollouts)}"},
        "data_path": DATA_PATH,
        "video_path": None,
        "features": features,
    }
    (root / "meta/stats.json").write_text(json.dumps(all_statistics(joined, rollouts, cameras), indent=4))
    (root / "meta/info.json").write_text(json.dumps(info, indent=4))


def write(folder: Path, rollouts: list[Rollout], source: Source, stride: int, robot: str) -> None:
    """The folder appears whole, or not at all."""
    make_folder(folder.parent, "--save_dataset")
    try:
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as temporary:
            fill(Path(temporary, "dataset"), rollouts, source, stride, robot)
            require_new(folder)
            Path(temporary, "dataset").rename(folder)
    except OSError as error:
        remedy = "Free some space, or give another --save_dataset."
        raise InputError(f"cannot write {folder}: {first_line(error)}. {remedy}") from error
