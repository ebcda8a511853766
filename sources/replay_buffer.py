"""Diffusion Policy's replay buffers: a zarr folder with flat columns in data/, and meta/episode_ends."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from sources.base import Episode, Files, Frame, Source, as_matrix
from sources.frames import MAX_PIXELS, check_size
from support.errors import InputError, first_line, require

EPISODE_ENDS = re.compile(r"(?:^|/)meta/episode_ends/")


class ReplayBuffer(Source):
    format = "zarr"

    @staticmethod
    def find(files: Files) -> set[str]:
        matches = (EPISODE_ENDS.search(name) for name in files if "episode_ends" in name)
        return {match.string[: match.start()] for match in matches if match}

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, KeyError, RuntimeError, ValueError, TypeError) as error:
            raise InputError(f"{self.path} is damaged or cut short: {first_line(error)}") from error

    def open(self) -> None:
        import zarr

        with self.reading():
            self.columns_by_name: dict[str, Any] = dict(zarr.open_group(self.path / "data", mode="r").arrays())
            self.ends = np.asarray(zarr.open_array(self.path / "meta/episode_ends", mode="r")[:], np.int64).ravel()
        arrays = dict(sorted(self.columns_by_name.items()))
        self.choose_cameras([key for key, array in arrays.items() if array.ndim == 4 and array.shape[3] == 3])
        vectors = [key for key, array in arrays.items() if array.ndim in (1, 2) and array.dtype.kind in "iufb"]
        self.choose_actions(vectors)
        self.state_keys = ["state"] if "state" in vectors else []
        self.white: dict[str, int] = {}  # floats go up to 1 in some buffers, and to 255 in others
        for key in self.cameras:
            array = arrays[key]
            check_size(array.shape[1], array.shape[2], self.path)
            require(array.dtype == np.uint8 or array.dtype.kind == "f", f"{self.path}: {key} is {array.dtype}")
            self.white[key] = 255
            if array.dtype.kind == "f":
                with self.reading():
                    samples = array[:: max(1, array.shape[0] // 4)]
                self.white[key] = 1 if samples.max(initial=0) <= 1.5 else 255

    @cached_property
    def names(self) -> list[str]:
        return [f"episode_{index:06d}" for index in range(len(self.ends))]

    def episode(self, index: int) -> Episode:
        start = int(self.ends[index - 1]) if index else 0
        end = int(self.ends[index])
        require(0 <= start < end - 1, f"episode_ends gives it rows {start} to {end}")
        for key in self.cameras + self.action_keys + self.state_keys:
            rows = self.columns_by_name[key].shape[0]
            require(end <= rows, f"it ends at row {end}, but {key} has {rows}")

        def joined(keys: list[str]) -> np.ndarray | None:
            parts = [as_matrix(self.rows(key, start, end), key) for key in keys]
            return np.concatenate(parts, 1) if parts else None

        views = {key: self.frames(key, start, end) for key in self.cameras}
        return Episode(views, end - start, joined(self.action_keys), joined(self.state_keys))

    def rows(self, key: str, start: int, end: int) -> np.ndarray:
        """zarr fills in a missing chunk without a word, so for rows of nothing but the filler the files are checked."""
        array = self.columns_by_name[key]
        with self.reading():
            rows = array[start:end]
        is_filler = (rows == array.fill_value).reshape(len(rows), -1).all(1)
        for chunk in np.unique((start + np.flatnonzero(is_filler)) // array.chunks[0]).tolist():
            name = array.metadata.encode_chunk_key((chunk,) + (0,) * (array.ndim - 1))
            require(
                f"data/{key}/{name}" in self.files or array.shards, f"data/{key}/{name} is missing, or was all blank"
            )
        return rows

    def frames(self, key: str, start: int, end: int) -> Iterator[Frame]:
        array = self.columns_by_name[key]
        at_once = int(np.clip(MAX_PIXELS // np.prod(array.shape[1:]), 1, 256))
        for row in range(start, end, at_once):
            block = self.rows(key, row, min(row + at_once, end))
            if block.dtype != np.uint8:
                require(np.isfinite(block).all(), f"{key} has pixels that are not finite")
                block = np.rint(block * (255 / self.white[key])).clip(0, 255).astype(np.uint8)
            yield from block
