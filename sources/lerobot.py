"""LeRobot datasets, v2.0 to v3.0. Real ones depart from their metadata, so the files have the last word."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Episode, Files, Frame, Source, as_matrix, natural
from sources.frames import VIDEOS, read_image, video_frames
from support.errors import InputError, first_line, require
from support.files import json_lines, open_input, read_json

BOOKKEEPING = {"index", "episode_index", "frame_index", "task_index", "timestamp"}


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_input(path) as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the storage failed, not the file
            raise
        raise InputError(f"{path} is damaged or cut short: {first_line(error)}") from error


@lru_cache(maxsize=8)
def read_columns(path: Path, version: tuple[int, ...], wanted: tuple[str, ...]) -> Any:
    with open_parquet(path) as file:
        present = [name for name in file.schema_arrow.names if name in wanted]
        return file.read(present or file.schema_arrow.names[:1], use_threads=False)


def numbers(column: Any, name: str) -> np.ndarray:
    """A column of scalars or of (nested) lists → (rows, width)."""
    values = column.combine_chunks()
    while hasattr(values.type, "value_type"):
        widths = np.unique(values.value_lengths().to_numpy(zero_copy_only=False))
        require(len(widths) == 1 and not values.null_count, f"the rows of {name} differ in length, or are missing")
        values = values.flatten()
    return as_matrix(values.to_numpy(zero_copy_only=False).reshape(len(column), -1), name)


def whole(value: Any, what: str) -> int:
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} is {value!r}, not a number") from error


def short_name(camera: str) -> str:
    """Some datasets name a camera's folder "top" for "observation.images.top"."""
    return camera.rpartition(".")[2]


class LeRobot(Source):
    suffixes = (".json", ".jsonl", ".parquet", *VIDEOS)

    @staticmethod
    def find(files: Files) -> set[str]:
        marker = "meta/info.json"
        return {name[: -len(marker)].rstrip("/") for name in files if name == marker or name.endswith(f"/{marker}")}

    def open(self) -> None:
        self.read_info()
        dtypes = {}
        for key, feature in self.info["features"].items():
            if isinstance(feature, dict):
                dtypes[key] = str(feature.get("dtype")).strip().lower()
                if not re.fullmatch(r"video|image|string|bool|(float|u?int)\d*", dtypes[key]):
                    self.notes.append(f"{key} is left out: its dtype is {dtypes[key]!r}")

        declared = [key for key, dtype in dtypes.items() if dtype in ("video", "image") and not self.is_depth(key)]
        self.images = {key for key in declared if dtypes[key] == "image"}  # these are inside the parquet files
        paths = {name.rpartition("/")[0] for name in self.files}
        folders = {folder for path in paths for folder in path.split("/")}
        present = [key for key in declared if key in self.images or key in folders or short_name(key) in folders]
        self.notes += [f"camera {key} is declared but has no files" for key in declared if key not in present]
        self.choose_cameras(present)

        numeric = [key for key, dtype in dtypes.items() if re.match("float|u?int|bool", dtype)]
        self.choose_actions([key for key in numeric if key not in BOOKKEEPING])
        self.state_keys = [key for key in numeric if key == "observation.state"]

    def read_info(self) -> None:
        file = self.path / "meta/info.json"
        self.info = read_json(file)
        version = str(self.info.get("codebase_version")).lstrip("v")
        require(version[:1] in ("2", "3"), f"{file}: codebase_version is {version}, and we read v2.0 to v3.0")
        features = self.info.get("features")
        require(isinstance(features, dict) and features, f"{file} has no features")
        fps = self.info.get("fps")
        require(re.fullmatch(r"\d+\.?\d*", str(fps)) and float(str(fps)) > 0, f"{file}: fps is {fps!r}")
        self.format = f"lerobot v{version}"
        self.v3 = version[0] == "3"
        self.fps = float(str(fps))

    def is_depth(self, key: str) -> bool:
        feature = self.info["features"][key]
        details = feature.get("info") or feature.get("video_info") or {}
        return "depth" in key.lower() or (isinstance(details, dict) and details.get("video.is_depth_map") is True)

    @cached_property
    def located(self) -> dict[tuple[Any, ...], str]:
        """Files by what they hold, wherever the path templates say that they are.

        The key is a camera, or None for rows, and then the episode (v2) or the chunk and the file (v3).
        """
        found = {}
        for name in self.files:
            *folders, file = name.split("/")
            digits = re.findall(r"\d+", file.rpartition(".")[0])
            if len(digits) != 1 or file.count(".") > 1 or "meta" in folders:
                continue
            chunk = re.search(r"chunk[-_](\d+)", name)
            place = (int(chunk[1]) if chunk else 0, int(digits[0])) if self.v3 else (int(digits[0]),)
            if name.lower().endswith(".parquet"):
                found[None, *place] = name
            elif name.lower().endswith(VIDEOS):
                exact = [key for key in self.cameras if key in folders]
                for key in exact or [key for key in self.cameras if short_name(key) in folders]:
                    found[key, *place] = name
        return found

    def locate(self, camera: str | None, *place: int) -> str:
        what = f"the video of {camera}" if camera else "its parquet file"
        where = "chunk-{:03d}/file-{:03d}" if self.v3 else "episode_{:06d}"
        require((camera, *place) in self.located, f"{what} ({where.format(*place)}) is missing")
        return self.located[camera, *place]

    def metadata(self, name: str) -> list[dict[str, Any]]:
        """The rows of a file under meta/. The episodes are often usable without it, so damage is only noted."""
        rows: list[dict[str, Any]] = []
        try:
            if name.endswith(".jsonl") and name in self.files:
                with open_input(self.file(name)) as file:
                    for _, row in json_lines(file, name):
                        rows.append(row)
            elif name in self.files:
                with open_parquet(self.file(name)) as table:
                    rows = table.read([key for key in table.schema_arrow.names if "stats" not in key]).to_pylist()
        except InputError as error:
            self.notes.append(str(error))
        return rows

    @cached_property
    def tasks(self) -> dict[str, str]:
        rows = self.metadata("meta/tasks.parquet") or self.metadata("meta/tasks.jsonl")
        return {str(row.get("task_index")): row.get("task") or row.get("__index_level_0__") or "" for row in rows}

    @cached_property
    def declared(self) -> dict[int, dict[str, Any]]:
        names = sorted((name for name in self.files if name.startswith("meta/episodes/")), key=natural)
        rows = [row for name in (names if self.v3 else ["meta/episodes.jsonl"]) for row in self.metadata(name)]
        return {whole(row.get("episode_index", i), "an episode_index in meta/"): row for i, row in enumerate(rows)}

    @cached_property
    def holders(self) -> dict[int, str]:
        """v3: the parquet file that really holds each episode."""
        found: dict[int, str] = {}
        for name in [name for key, name in self.located.items() if key[0] is None]:
            try:
                with open_parquet(self.file(name)) as file:
                    if "episode_index" in file.schema_arrow.names:
                        indices = numbers(file.read(["episode_index"])[0], "episode_index")
                        found |= {int(index): name for index in np.unique(indices)}
            except InputError:
                continue  # each of its episodes is skipped by name, with this error
        return found

    def place(self, row: dict[str, Any], camera: str | None) -> tuple[int, ...]:
        prefix = f"videos/{camera}" if camera else "data"
        return tuple(whole(row.get(f"{prefix}/{key}", 0), key) for key in ("chunk_index", "file_index"))

    @cached_property
    def indices(self) -> list[int]:
        """An episode with none of its files was not downloaded, which is no fault."""
        if not self.v3:
            present = {key[1] for key in self.located}
        else:
            present = set(self.holders) | {
                index
                for index, row in self.declared.items()
                if any((camera, *self.place(row, camera)) in self.located for camera in (None, *self.cameras))
            }
        if absent := len(self.declared.keys() - present):
            self.notes.append(f"{absent} of the {len(self.declared)} declared episodes have no files")
        return sorted(present)

    @cached_property
    def names(self) -> list[str]:
        return [f"episode_{index:06d}" for index in self.indices]

    def episode(self, index: int) -> Episode:
        number = self.indices[index]
        meta = self.declared.get(number, {})
        if self.v3:
            name = self.holders.get(number) or self.locate(None, *self.place(meta, None))
        else:
            name = self.locate(None, number)
        wanted = ("episode_index", "task_index", *self.action_keys, *self.state_keys)
        table = read_columns(self.file(name), self.files[name], wanted)
        first = 0
        length = len(table)
        if self.v3 and length:
            first, length = self.rows_of(number, table)
        require(length, f"{name} has no rows for it")
        table = table.slice(first, length)
        for key in self.action_keys:
            require(key in table.column_names, f"{name} has no column {key}")

        def joined(keys: list[str]) -> np.ndarray | None:
            parts = [numbers(table[key], key) for key in keys if key in table.column_names]
            return np.concatenate(parts, 1) if parts else None

        tasks = meta.get("tasks") or [""]
        task_index = joined(["task_index"])
        text = tasks if isinstance(tasks, str) else tasks[0]
        if task_index is not None:
            text = self.tasks.get(f"{task_index[0, 0]:.0f}", text)
        text = str(text).strip(" |")  # DROID joins three instructions with bars, even empty ones
        views = {
            key: self.image_frames(name, key, first, length) if key in self.images else self.video(number, key, length)
            for key in self.cameras
        }
        robot = str(self.info.get("robot_type") or "")
        return Episode(views, length, joined(self.action_keys), joined(self.state_keys), text, text, robot)

    def rows_of(self, number: int, table: Any) -> tuple[int, int]:
        """v3: an episode's first row in its file, and its length."""
        if "episode_index" in table.column_names:
            rows = np.flatnonzero(numbers(table["episode_index"], "episode_index") == number)
            if not len(rows):
                return 0, 0
            require(rows[-1] - rows[0] + 1 == len(rows), "its rows are not in one piece")
            return int(rows[0]), len(rows)
        meta = self.declared[number]  # these count from the start of the dataset, not of the file
        start, end = (whole(meta.get(key), key) for key in ("dataset_from_index", "dataset_to_index"))
        together = [row for row in self.declared.values() if self.place(row, None) == self.place(meta, None)]
        file_start = min(whole(row.get("dataset_from_index"), "dataset_from_index") for row in together)
        return start - file_start, end - start

    def video(self, number: int, camera: str, length: int) -> Iterator[Frame]:
        if not self.v3:
            return video_frames(self.file(self.locate(camera, number)))
        meta = self.declared.get(number, {})
        start = meta.get(f"videos/{camera}/from_timestamp")
        end = meta.get(f"videos/{camera}/to_timestamp")
        require(start is not None or len(self.indices) == 1, f"meta/episodes does not say where it is in {camera}")
        for time in (start, end):
            require(time is None or (isinstance(time, (int, float)) and 0 <= time < 1e9), "bad timestamps")
        first = round((start or 0) * self.fps)
        count = length if end is None else max(0, round(end * self.fps) - first)
        return video_frames(self.file(self.locate(camera, *self.place(meta, camera))), first, count)

    def image_frames(self, name: str, camera: str, first: int, length: int) -> Iterator[Frame]:
        with open_parquet(self.file(name)) as file:
            require(camera in file.schema_arrow.names, f"{name} has no column {camera}")
            ends = np.cumsum([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
            group = int(np.searchsorted(ends, first, side="right"))
            skip = first - (int(ends[group - 1]) if group else 0)
            batches = file.iter_batches(32, range(group, len(ends)), [camera], use_threads=False)
            for cell in islice((cell for batch in batches for cell in batch[0]), skip, skip + length):
                raw: Any = cell.as_py()
                raw = raw.get("bytes") if isinstance(raw, dict) else raw
                require(isinstance(raw, bytes), f"{name} has no image bytes in {camera}")
                yield read_image(raw)
