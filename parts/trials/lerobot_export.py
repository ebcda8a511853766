"""Imagined episodes as a LeRobot v3 dataset.

It has the rate and the actions of the dataset that the model was trained on. The model makes only every k-th frame,
so a frame and its state are held for k rows.
"""

import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parts.trials.lerobot_layout import PICTURES, Layout, layout_of, numeric_columns
from parts.trials.rollouts import Rollout
from sources import LeRobot, Source, open_video
from support import video
from support.errors import InputError, first_line
from support.logger import say, some_of
from support.policies.lerobot_policy import Camera, unfitted
from support.storage.files import make_folder, require_new

FILES_A_CHUNK = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
# Headers are repeated in the stream, since a joined file keeps only those of its first part.
ENCODERS = {
    "av1": ("libsvtav1", {"crf": "24", "preset": "10"}),
    "h264": ("libx264", {"crf": "18", "x264-params": "repeat-headers=1"}),
    "hevc": ("libx265", {"crf": "20", "x265-params": "repeat-headers=1:log-level=error"}),
}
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


def statistics(values: np.ndarray, shape: tuple[int, ...]) -> dict[str, Any]:
    """Of (rows, width), as lerobot's policies normalise by them."""
    values = values.astype(np.float64)
    found = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    found |= {f"q{share:02d}": np.percentile(values, share, axis=0) for share in QUANTILES}
    return {name: value.reshape(shape).tolist() for name, value in found.items()} | {"count": [len(values)]}


def sampled_pixels(rollout: Rollout, view: int | None) -> np.ndarray:
    """(n, 3) in [0, 1]."""
    if view is None:
        return np.zeros((1, 3))
    return np.stack([outcome.frames[view, :, ::4, ::4] for outcome in rollout.outcomes[::4]], 1).reshape(3, -1).T / 255


def all_statistics(columns: dict[str, np.ndarray], rollouts: list[Rollout], layout: Layout) -> dict[str, Any]:
    """Of each camera and each column, for these episodes. lerobot weighs episodes and datasets by the count."""
    stats = {name: statistics(values, values.shape[1:]) for name, values in columns.items()}
    for key in layout.keys(*PICTURES):
        pixels = np.concatenate([sampled_pixels(rollout, layout.view(key)) for rollout in rollouts])
        stats[key] = statistics(pixels, (3, 1, 1)) | {"count": [len(columns["index"])]}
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


def pictures_of(rollout: Rollout, key: str, layout: Layout, source: Source) -> Iterator[np.ndarray]:
    """Each frame (H, W, 3), as the dataset has them. A camera that the model lacks is black."""
    size = layout.sizes[key]
    camera = Camera(key, size, rollout.start.window.cache.args.fit)
    view = layout.view(key)
    for outcome in rollout.outcomes:
        if view is None:
            yield np.zeros((*size, 3), np.uint8)
        else:
            restored = unfitted(torch.tensor(outcome.frames[view])[None].float(), camera)
            picture = restored[0].round().byte().numpy().transpose(1, 2, 0)
            yield np.ascontiguousarray(picture[..., ::-1] if source.bgr and isinstance(source, LeRobot) else picture)


def write_video(path: Path, frames: Iterable[np.ndarray], like: Path, fps: float) -> None:
    """lerobot's merge joins videos without decoding them, so this has the codec, size and clock of the file `like`."""
    import av

    with open_video(like) as file:
        theirs = file.streams.video[0]
        decoder = theirs.codec_context
        codec = decoder.codec.canonical_name
        look = {"width": decoder.width, "height": decoder.height, "pix_fmt": decoder.pix_fmt}
        first = next(file.demux(theirs))
        delay = round((first.pts - first.dts) * theirs.time_base * fps)  # frames, which B-frames cause
        timing = {"g": "12", "bf": str(delay)}
        # The file's own length would be rounded to a millisecond, and shift the videos that are joined after it.
        options = dict.fromkeys(("video_track_timescale", "movie_timescale"), str(theirs.time_base.denominator))
    encoder, settings = ENCODERS.get(codec, (codec, {}))
    os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for each file
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(encoder, Fraction(fps).limit_denominator(1001), settings | timing, **look)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def write_episode(
    root: Path, episode: int, rollout: Rollout, columns: dict[str, np.ndarray], layout: Layout, source: Source
) -> dict[str, Any]:
    """Returns where its files are, as meta/episodes has that."""
    length = len(columns["index"])
    stride = rollout.start.window.cache.stride
    chunk, file = divmod(episode, FILES_A_CHUNK)
    places: dict[str, Any] = {"data/chunk_index": chunk, "data/file_index": file}
    stored = {name: as_column(values) for name, values in columns.items()}
    for key in layout.keys("string"):
        stored[key] = [rollout.instruction if key in layout.roles["text"] else ""] * length
    for key in layout.keys("image"):
        files = [video.as_png(picture) for picture in pictures_of(rollout, key, layout, source)]
        stored[key] = [{"bytes": files[row // stride], "path": f"frame-{row:06d}.png"} for row in range(length)]
    for key in layout.keys("video"):
        held = (picture for picture in pictures_of(rollout, key, layout, source) for _ in range(stride))
        path = root / VIDEO_PATH.format(video_key=key, chunk_index=chunk, file_index=file)
        write_video(path, itertools.islice(held, length), layout.videos[key], source.fps)
        own = {"chunk_index": chunk, "file_index": file, "from_timestamp": 0.0, "to_timestamp": length / source.fps}
        places |= {f"videos/{key}/{name}": value for name, value in own.items()}
    write_table(root / DATA_PATH.format(chunk_index=chunk, file_index=file), stored)
    return places


def fill(root: Path, rollouts: list[Rollout], notes: list[dict[str, Any]], source: Source, robot: str) -> None:
    layout = layout_of(source, rollouts[0])
    tasks = list(dict.fromkeys(rollout.instruction for rollout in rollouts))
    numeric_keys = [key for key in layout.features if key not in layout.keys("string", *PICTURES)]
    tables = []
    episodes = []
    total = 0
    for episode, (rollout, note) in enumerate(zip(rollouts, notes)):
        rows = np.arange(len(rollout.actions) + 1)[:, None]
        known = numeric_columns(rollout, layout, source)
        known |= {"timestamp": rows / source.fps, "frame_index": rows, "index": total + rows}
        known |= {"episode_index": 0 * rows + episode, "task_index": 0 * rows + tasks.index(rollout.instruction)}
        columns = {}
        for key in numeric_keys:
            values = known.get(key, np.zeros((len(rows), layout.width(key))))
            columns[key] = values.astype(layout.features[key]["dtype"])
        tables.append(columns)
        about = {"episode_index": episode, "tasks": [rollout.instruction], "length": len(rows)}
        about |= write_episode(root, episode, rollout, columns, layout, source)
        about |= {"dataset_from_index": total, "dataset_to_index": total + len(rows)}
        about |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        about |= {f"imagined/{name}": value for name, value in note.items()}
        for name, stats in all_statistics(columns, [rollout], layout).items():
            about |= {f"stats/{name}/{key}": value for key, value in stats.items()}
        episodes.append(about)
        total += len(rows)
    if blank := [key for key in layout.features if key not in (*known, *layout.cameras, *layout.roles["text"])]:
        say(f"the model does not predict {some_of(blank, 8)}, so the saved episodes have zeros there")
    by_column = {name: [episode[name] for episode in episodes] for name in episodes[0]}
    write_table(root / "meta/episodes/chunk-000/file-000.parquet", by_column)
    task_columns = {"task_index": list(range(len(tasks))), "task": tasks}
    write_table(root / "meta/tasks.parquet", task_columns, {"pandas": json.dumps(TASKS_FOR_PANDAS)})

    joined = {name: np.concatenate([columns[name] for columns in tables]) for name in tables[0]}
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
        "video_path": VIDEO_PATH if layout.videos else None,
        "features": layout.features,
    }
    (root / "meta/stats.json").write_text(json.dumps(all_statistics(joined, rollouts, layout), indent=4))
    (root / "meta/info.json").write_text(json.dumps(info, indent=4))


def write(folder: Path, rollouts: list[Rollout], notes: list[dict[str, Any]], source: Source, robot: str) -> None:
    """The folder appears whole, or not at all. Each episode's `notes` go into its row of meta/episodes."""
    make_folder(folder.parent, "--save_dataset")
    try:
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as temporary:
            fill(Path(temporary, "dataset"), rollouts, notes, source, robot)
            require_new(folder)
            Path(temporary, "dataset").rename(folder)
    except OSError as error:
        remedy = "Free some space, or give another --save_dataset."
        raise InputError(f"cannot write {folder}: {first_line(error)}. {remedy}") from error
