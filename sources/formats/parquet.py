"""Columns of parquet files and Arrow tables: numbers as matrices, and encoded images as a view."""

import mmap
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Frame, as_matrix, stamp
from sources.frames import read_image
from sources.views import View
from support.errors import InputError, first_line, require
from support.storage.files import open_input

spooling = threading.Lock()


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_input(path) as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 22)
    except (pyarrow.ArrowException, OSError) as error:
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


@lru_cache(maxsize=8)
def spooled(path: Path, version: tuple[int, ...], column: str, group: int) -> tuple[mmap.mmap, list[int]]:
    """A row group's images, end to end in a temporary file, and where each begins.

    A group can be read only from its start, and may hold every episode of a dataset.
    """
    offsets = [0]
    with open_parquet(path) as file, tempfile.TemporaryFile() as spool:
        for batch in file.iter_batches(32, [group], [column], use_threads=False):
            for cell in batch[0].to_pylist():
                raw = cell.get("bytes") if isinstance(cell, dict) else cell
                offsets.append(offsets[-1] + spool.write(raw if isinstance(raw, bytes) else b""))
        spool.write(b"\0")  # an empty file cannot be mapped
        spool.flush()
        return mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ), offsets


class ParquetImages(View):
    def __init__(self, path: Path, column: str, rows: range) -> None:
        self.path = path
        self.column = column
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def encoded(self, rows: Sequence[int]) -> Iterator[bytes]:
        with open_parquet(self.path) as file:
            require(self.column in file.schema_arrow.names, f"{self.path} has no column {self.column}")
            starts = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))])
        loaded = -1
        for row in (self.rows[row] for row in rows):
            group = int(starts.searchsorted(row, side="right")) - 1
            if group != loaded:
                with spooling:
                    images, offsets = spooled(self.path, stamp(self.path), self.column, group)
                loaded = group
            place = row - starts[group]
            require(offsets[place] < offsets[place + 1], f"{self.path} has no image bytes in {self.column}")
            yield images[offsets[place] : offsets[place + 1]]

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        return map(read_image, self.encoded(rows))

    def stored(self) -> Iterator[Any]:
        return self.encoded(range(len(self)))

    def version(self) -> Any:
        return [self.path.name, *stamp(self.path), self.rows.start, self.rows.stop]
