"""LeRobot datasets, v2.0 to v3.0. Real ones depart from their metadata, so the files have the last word."""

import math
import re
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from sources.base import (
    Episode,
    Files,
    Source,
    first_reward,
    leaving,
    natural,
    numbered_names,
    other_than_colour,
    solved_frames,
)
from sources.ends import EndColumns
from sources.formats import roles
from sources.formats.lerobot_clips import Claim, Claims, EpisodeClip
from sources.formats.parquet import ParquetImages, numbers, open_parquet, read_columns
from sources.frames import VIDEOS
from sources.splits import side_of
from sources.views import View
from support.errors import InputError, raise_if_passing, require
from support.logger import some_of
from support.storage.files import json_lines, open_input, read_json

BOOKKEEPING = {"index", "episode_index", "frame_index", "task_index", "timestamp"}
REWARDS = ("next.reward", "reward")
SUCCESSES = ("next.success", "success", "is_success")


def whole(value: Any, what: str) -> int:
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} is {value!r}, not a number") from error


def short_name(camera: str) -> str:
    """Some datasets name a camera's folder "top" for "observation.images.top"."""
    return camera.rpartition(".")[2]


def leaves(names: Any) -> list[str]:
    if isinstance(names, (list, dict)):
        return [leaf for inner in (names.values() if isinstance(names, dict) else names) for leaf in leaves(inner)]
    return [] if names is None else [str(names)]


def names_in(key: str, feature: dict[str, Any]) -> list[str]:
    """`names` may be nested, as in {"motors": [...]}. Some datasets name the axes there instead."""
    shape = feature.get("shape")
    has_shape = isinstance(shape, list) and all(type(side) is int and 0 <= side < 4096 for side in shape)
    width = math.prod(shape) if isinstance(shape, list) and has_shape else 0
    flat = leaves(feature.get("names"))
    return flat if flat and (len(flat) == width or not has_shape) else numbered_names(key, min(width, 4096))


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

        declared = [key for key, dtype in dtypes.items() if dtype in ("video", "image")]
        self.images = {key for key in declared if dtypes[key] == "image"}  # these are inside the parquet files
        paths = {name.rpartition("/")[0] for name in self.files}
        folders = {folder for path in paths for folder in path.split("/")}
        present = [key for key in declared if key in self.images or key in folders or short_name(key) in folders]
        self.notes += [f"camera {key} is declared but has no files" for key in declared if key not in present]
        self.choose_cameras(present, {key: kind for key in present if (kind := self.other_kind(key))})

        self.damaged: list[str] = []  # what is wrong with files under meta/
        self.claims = self.read_claims() if self.v3 else {}
        self.choose_columns(dtypes)
        self.choose_lead("from", "as LeRobot has it")
        splits = self.info.get("splits")
        for name, ranges in splits.items() if isinstance(splits, dict) else ():
            if side_of(name) == "val":
                self.held_out_names += leaves(ranges)

    def choose_columns(self, dtypes: dict[str, str]) -> None:
        numeric = [key for key, dtype in dtypes.items() if re.match("float|u?int|bool", dtype)]
        numeric = [key for key in numeric if key not in BOOKKEEPING]
        self.column_names = {key: names_in(key, self.info["features"][key]) for key in numeric}
        self.choose_actions(numeric, self.first_rows)
        widths = {key: len(self.column_names[key]) or 1 for key in numeric}
        parts = [key for key in numeric if key.startswith("observation.state.")]
        plain = [key for key in numeric if key == "observation.state"]
        self.state_keys = plain or parts or roles.state_columns(widths)
        self.reward_keys = [key for key in REWARDS if key in numeric][:1]
        self.success_keys = [key for key in SUCCESSES if key in numeric][:1]
        self.text_keys = roles.first_named([key for key in dtypes if dtypes[key] == "string"], roles.TEXTS)
        self.end_columns = EndColumns.among(numeric)
        self.tells_ends = bool(self.end_columns.end)
        outcomes = (*self.reward_keys, *self.success_keys, *self.end_columns.end, *self.end_columns.limit)
        self.carried = (*self.action_keys, *self.state_keys, *outcomes, *self.text_keys)
        self.unused_columns = [key for key in dtypes if key not in (*self.carried, *self.cameras, *BOOKKEEPING)]

    def first_rows(self, key: str) -> np.ndarray:
        """Of a column, in the first file that has it whole."""
        for name in [name for place, name in self.located.items() if place[0] is None][:20]:
            try:
                table = read_columns(self.file(name), self.files[name], (key,))
                require(key in table.column_names and len(table), f"{name} has no column {key}")
                return numbers(table[key].slice(0, 10_000), key)
            except InputError as error:
                raise_if_passing(error)  # anything else gets its episodes skipped by name, later
        raise InputError(f"{self.path} declares {key}, but none of its first files has that column: give --action_keys")

    def unused_files(self) -> list[str]:
        read = set(self.located.values())
        unread = [name for name in self.files if name not in read]
        return [name for name in unread if not re.match(r"meta/(info|tasks|episodes)[./]", name)] + self.other_files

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
        self.robot = str(self.info.get("robot_type") or "")

    def other_kind(self, key: str) -> str:
        """What a camera holds, if that is not colour."""
        feature = self.info["features"][key]
        details = feature.get("info") or feature.get("video_info") or {}
        flags = [details.get(flag) for flag in ("is_depth_map", "video.is_depth_map") if isinstance(details, dict)]
        return "depth" if True in flags else other_than_colour(key)  # older writers say false of every camera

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
            raise_if_passing(error)
            self.notes.append(str(error))
            self.damaged.append(str(error))
        return rows

    @cached_property
    def tasks(self) -> dict[int, str]:
        rows = self.metadata("meta/tasks.parquet") or self.metadata("meta/tasks.jsonl")
        tasks = {}
        for place, row in enumerate(rows):
            index = whole(row.get("task_index", place), "a task_index in meta/")
            tasks[index] = row.get("task") or row.get("__index_level_0__") or ""
        return tasks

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
            except InputError as error:
                raise_if_passing(error)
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

    @cached_property
    def numbers(self) -> list[int]:
        return self.indices

    def read_claims(self) -> dict[tuple[Any, ...], Claims]:
        """v3: for each video file, by its key in `located`, the episodes that the metadata put in it."""
        claims = defaultdict(list)
        cameras = [camera for camera in self.cameras if camera not in self.images]
        for number, meta in self.declared.items():
            for camera in cameras:
                try:
                    claims[camera, *self.place(meta, camera)].append(self.claim(number, camera))
                except InputError:
                    continue  # it is skipped by name, with this error
        unclaimed = [name for key, name in self.located.items() if key[0] in cameras and key not in claims]
        if claims and unclaimed:
            self.notes.append(f"meta/episodes puts no episode in {some_of(unclaimed)}")
        return {key: Claims(own, self.fps) for key, own in claims.items()}

    def claim(self, number: int, camera: str) -> Claim:
        meta = self.declared.get(number, {})
        start: Any = meta.get(f"videos/{camera}/from_timestamp")
        end: Any = meta.get(f"videos/{camera}/to_timestamp")
        require(start is not None, "; ".join([f"meta/episodes does not say where it is in {camera}", *self.damaged]))
        for time in (start, end):
            require(time is None or (isinstance(time, (int, float)) and 0 <= time < 1e9), "bad timestamps")
        if meta.get("length") is None and end is not None:
            return Claim(number, start, end, round((end - start) * self.fps))
        length = whole(meta.get("length"), "its length")
        return Claim(number, start, start + length / self.fps if end is None else end, length)

    def episode(self, index: int) -> Episode:
        number = self.indices[index]
        meta = self.declared.get(number, {})
        if self.v3:
            name = self.holders.get(number) or self.locate(None, *self.place(meta, None))
        else:
            name = self.locate(None, number)
        wanted = ("episode_index", "frame_index", "task_index", *self.carried)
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
        if task_index is not None and np.isfinite(task_index[0, 0]):
            text = self.tasks.get(int(task_index[0, 0]), text)
        text = str(text).strip(" |")  # DROID joins three instructions with bars, even empty ones
        for key in self.text_keys:
            if not text and key in table.column_names:
                text = roles.as_text(table[key][0].as_py())

        frame_index = joined(["frame_index"])
        if frame_index is None:
            has_all_rows = whole(meta.get("length") or length, "its length") <= length
        else:
            require((np.diff(frame_index[:, 0]) >= 0).all(), f"its rows in {name} are not in the order of frame_index")
            has_all_rows = bool((frame_index[:, 0] == np.arange(length)).all())
        views: dict[str, View] = {}
        for camera in self.cameras:
            if camera in self.images:
                views[camera] = ParquetImages(self.file(name), camera, range(first, first + length))
            else:
                views[camera] = self.clip(number, camera, length, has_all_rows)
        leads_to = self.actions_lead == "to"
        rewards = joined(self.reward_keys)
        reward = leaving(rewards, length, leads_to)
        success = joined(self.success_keys)
        imagined = meta.get("imagined/success")  # from `policy --save_dataset`
        return Episode(
            views,
            length,
            actions=leaving(joined(self.action_keys), length, leads_to),
            state=joined(self.state_keys),
            instruction=text,
            task=text,
            embodiment=self.robot,
            reward=None if reward is None else reward[:, 0],
            first_reward=first_reward(rewards, length, leads_to),
            success=imagined if success is None else bool((success > 0).any()),
            solved=solved_frames(success, length, self.success_keys == ["next.success"] and not leads_to),
            terminated=self.end_columns.terminated(joined),
        )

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

    def clip(self, number: int, camera: str, length: int, has_all_rows: bool) -> EpisodeClip:
        if not self.v3:
            return EpisodeClip(self.file(self.locate(camera, number)), self.fps, length, has_all_rows)
        meta = self.declared.get(number, {})
        place = self.place(meta, camera)
        name = self.locate(camera, *place)
        if len(self.indices) == 1 and meta.get(f"videos/{camera}/from_timestamp") is None:
            claims = Claims([Claim(number, 0, length / self.fps, length)], self.fps)
        else:
            self.claim(number, camera)  # which says what is wrong with it, if it is not among the claims
            claims = self.claims[camera, *place]
        if number in claims.rivals:
            raise InputError(f"its frames in {name} overlap those of episode_{claims.rivals[number]:06d}")
        return EpisodeClip(self.file(name), self.fps, length, has_all_rows, claims, number)
