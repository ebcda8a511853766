"""HDF5 files of stable-worldmodel and LeWorldModel: flat columns, with the episodes one after another."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from sources.base import Episode, Files, Frame, Source, as_matrix
from sources.frames import MAX_PIXELS, check_size
from support.errors import InputError, first_line, require
from support.files import open_input

STATE_COLUMNS = ["state", "proprio"]  # the first that a file has is its state
MAX_ROWS = 10_000_000  # episodes in a file, and rows in an episode


class Hdf5(Source):
    format = "hdf5"

    @staticmethod
    def find(files: Files) -> set[str]:
        return {name for name in files if name.lower().endswith((".h5", ".hdf5"))}

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise InputError(f"{self.path} is damaged or cut short: {first_line(error)}") from error

    def open(self) -> None:
        import h5py
        import hdf5plugin  # noqa: F401 (registers Blosc)

        open_input(self.path).close()
        with self.reading():
            file = h5py.File(self.path, "r", locking=False)
            self.h5 = file  # the columns need it to stay open
            items = {key: file[key] for key in file if isinstance(file.get(key, getlink=True), h5py.HardLink)}
            self.data: dict[str, Any] = {k: v for k, v in items.items() if isinstance(v, h5py.Dataset) and v.ndim}
            for key in ("ep_len", "ep_offset"):
                column = self.data.get(key)
                good = column is not None and column.dtype.kind in "iuf" and column.size <= MAX_ROWS
                require(good, f"{self.path} has no usable {key} column, so it is not in stable-worldmodel's layout")
            self.lengths = self.data["ep_len"][:].ravel().astype(np.int64)
            self.offsets = self.data["ep_offset"][:].ravel().astype(np.int64)
        require(len(self.lengths) == len(self.offsets), f"{self.path}: ep_len and ep_offset differ in length")
        pictures = [key for key, column in self.data.items() if column.ndim == 4 and column.dtype == np.uint8]
        usual = [key for key in pictures if "pixels" in key]
        self.choose_cameras(usual if usual and not self.cameras else pictures)
        vectors = [k for k, v in self.data.items() if v.ndim < 3 and v.dtype.kind in "iufb" and not k.startswith("ep_")]
        self.choose_actions(vectors)
        self.state_keys = [key for key in STATE_COLUMNS if key in vectors][:1]
        for key in self.cameras:
            _, shorter, longer = sorted(self.data[key].shape[1:])  # channels come first or last
            check_size(shorter, longer, self.path)

    @cached_property
    def names(self) -> list[str]:
        return [f"episode_{index:06d}" for index in range(len(self.lengths))]

    def episode(self, index: int) -> Episode:
        start = int(self.offsets[index])
        end = int(self.offsets[index] + self.lengths[index])
        require(0 <= start < end <= start + MAX_ROWS, f"ep_offset and ep_len give it rows {start} to {end}")
        if index + 1 < len(self.offsets):
            require(not start <= self.offsets[index + 1] < end, f"rows {start} to {end} run into the next episode")
        for key in self.cameras + self.action_keys + self.state_keys:
            require(end <= len(self.data[key]), f"it ends at row {end}, but {key} has {len(self.data[key])}")

        def joined(keys: list[str], end: int) -> np.ndarray | None:
            return np.concatenate([as_matrix(self.data[key][start:end], key) for key in keys], 1) if keys else None

        require(end - start > 1, "it has a single frame")
        with self.reading():
            # The last action leads nowhere. Some writers leave NaN there, and others a plausible wrong value.
            actions = joined(self.action_keys, end - 1)
            state = joined(self.state_keys, end)
            texts = [self.data[key][start] for key in ("instruction", "task") if key in self.data]
        text = next((text.decode(errors="replace") for text in texts if isinstance(text, bytes)), "")
        views = {key: self.frames(key, start, end) for key in self.cameras}
        return Episode(views, end - start, actions, state, instruction=text, task=text)

    def frames(self, key: str, start: int, end: int) -> Iterator[Frame]:
        column = self.data[key]
        step = int(np.clip(MAX_PIXELS // np.prod(column.shape[1:]), 1, 128))
        for row in range(start, end, step):
            with self.reading():
                block = column[row : min(row + step, end)]
            if block.shape[-1] > 4:  # channels come first
                block = block.transpose(0, 2, 3, 1)
            if block.shape[-1] < 3:  # grey
                block = block[..., :1].repeat(3, -1)
            yield from block[..., :3]
