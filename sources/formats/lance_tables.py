"""Lance tables, as stable-worldmodel writes them: flat rows with episode_idx, and a JPEG in each row of a camera."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from sources.base import Files
from sources.formats.array_files import reading
from sources.formats.array_layouts import numbered
from sources.formats.parquet import numbers
from sources.formats.roles import first_named
from sources.formats.tables import Table, Tables, runs_of
from support.errors import import_extra, require

MANIFEST = re.compile(r"(?:^|/)_versions/[0-9]+\.manifest$")


class LanceColumn:
    def __init__(self, dataset: Any, name: str, length: int) -> None:
        self.dataset = dataset
        self.name = name
        kind = dataset.schema.field(name).type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        is_number = re.match("bool|u?int|float|double|halffloat", str(kind))
        self.dtype = np.dtype(np.float32 if is_number else object)
        self.shape = (length, *self[0:1].shape[1:])

    def __getitem__(self, rows: slice) -> np.ndarray:
        column = self.dataset.to_table([self.name], offset=rows.start, limit=rows.stop - rows.start)[0]
        if self.dtype != object:
            return numbers(column, self.name)
        return np.fromiter(column.to_pylist(), object)


class Lance(Tables):
    format = "lance"
    rewards_are_for_arriving = True
    survives_fork = False  # its threads do not, and a read would hang

    @staticmethod
    def find(files: Files) -> set[str]:
        matches = (MANIFEST.search(name) for name in files if name.endswith(".manifest"))
        return {match.string[: match.start()] for match in matches if match}

    def open(self) -> None:
        lance = import_extra("lance")
        with reading(self.path):
            dataset = lance.dataset(self.path)
            keys = first_named(dataset.schema.names, ("episode_idx", "episode_index", "episode_id"))
            require(keys, f"{self.path} has no episode_idx column, but {', '.join(dataset.schema.names)}")
            ids = dataset.to_table(keys)[0].to_numpy()
            require(len(ids), f"{self.path} has no rows")
            self.by_name = {name: LanceColumn(dataset, name, len(ids)) for name in dataset.schema.names}
            runs = runs_of(ids)
            self.parts = numbered(runs, [int(ids[rows.start]) for rows in runs])
        require(len(set(self.numbers)) == len(runs), f"{self.path}: the rows of an episode are not in one piece")
        table = next(self.first_tables())
        self.choose_columns(table)
        self.lead_by_first_rows(table)

    @cached_property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @cached_property
    def numbers(self) -> list[int]:
        return [part.number or 0 for part in self.parts]

    def table(self, index: int) -> Table:
        rows: Any = self.parts[index].rows
        if "step_idx" in self.by_name:
            with reading(self.path):
                steps = self.by_name["step_idx"][rows.start : rows.stop][:, 0]
            require((np.diff(steps) == 1).all(), "its step_idx does not count up by one, so rows are missing")
        return Table(self.path, self.by_name, self.all_stamps, rows)
