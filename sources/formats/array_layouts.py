"""Where the episodes are in an HDF5, zarr or npz store: one after another, in a group each, or the store is one."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sources.base import natural
from sources.ends import DONE, TERMINATED, TRUNCATED
from sources.formats.array_files import Columns, Tree, reading
from sources.formats.roles import action_columns, first_named
from sources.formats.tables import MAX_ROWS, runs_of
from sources.splits import side_of
from support.errors import require

EPISODE_GROUP = re.compile(r"(demo|episode|ep|traj|trajectory|rollout)?[_-]?[0-9]+", re.IGNORECASE)
# DreamerV3 names a chunk TIME-ID-SUCCESSOR-LENGTH.npz, and may leave rows after that length unfilled.
DREAMER_CHUNK = re.compile(r"\d{8}T\w+-\w+-\w+-([0-9]+)\.npz")
ENDINGS = (*TERMINATED, *DONE, *TRUNCATED, "is_last", "is_terminal")


@dataclass
class Part:
    """One episode of a store."""

    name: str  # empty if it is the whole store
    number: int | None = None
    group: str = ""
    rows: range | None = None
    problem: str = ""  # why it cannot be used
    env: int | None = None  # its place on the second axis, in a store of (steps, environments, ...)


class OneEnvironment:
    """Its rows of a column (steps, environments, ...)."""

    def __init__(self, column: Any, env: int) -> None:
        self.column = column
        self.env = env
        self.shape = (column.shape[0], *column.shape[2:])
        self.dtype = column.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.column[rows, self.env]


def of_environment(columns: Columns, env: int | None) -> Columns:
    if env is None:
        return columns
    return {key: OneEnvironment(column, env) if len(column.shape) > 1 else column for key, column in columns.items()}


def flat_columns(tree: Tree) -> Columns:
    """Diffusion Policy's buffers keep theirs under data/."""
    columns = tree.columns("")
    if "meta/episode_ends" not in columns:
        return columns
    own = {key.removeprefix("data/"): column for key, column in columns.items() if key.startswith("data/")}
    return own | {"episode_ends": columns["meta/episode_ends"]}


def whole_column(tree: Tree, columns: Columns, key: str, limit: int = 100 * MAX_ROWS) -> np.ndarray:
    column = columns.get(key)
    is_usable = column is not None and column.dtype.kind in "iufb" and 0 < np.prod(column.shape or 0) <= limit
    require(is_usable, f"{tree.path} has no usable {key} column")
    return np.asarray(columns[key][:]).ravel().astype(np.int64)


def in_groups(tree: Tree) -> list[Part]:
    """robomimic, LIBERO, Minari and ManiSkill. The groups may lie under those of a split."""
    for parent in ["data/", ""] if "data" in tree.groups("") else [""]:
        names = tree.groups(parent.rstrip("/"))
        names += [f"{split}/{name}" for split in filter(side_of, names) for name in tree.groups(parent + split)]
        names = sorted((name for name in names if EPISODE_GROUP.fullmatch(name.rpartition("/")[2])), key=natural)
        if names:
            return [Part(name, int(re.findall("[0-9]+", name)[-1]), parent + name) for name in names]
    return []


def by_offsets(tree: Tree, columns: Columns) -> list[Part]:
    """stable-worldmodel."""
    lengths = whole_column(tree, columns, "ep_len", MAX_ROWS)
    offsets = np.cumsum(lengths) - lengths
    if "ep_offset" in columns:
        offsets = whole_column(tree, columns, "ep_offset", MAX_ROWS)
    require(len(lengths) == len(offsets), f"{tree.path}: ep_len and ep_offset differ in length")
    parts = numbered([range(start, start + length) for start, length in zip(offsets.tolist(), lengths.tolist())])
    order = np.argsort(offsets, kind="stable")
    for place in order[:-1][(offsets + lengths)[order[:-1]] > offsets[order[1:]]].tolist():
        parts[place].problem = f"rows {offsets[place]} to {offsets[place] + lengths[place]} run into the next episode"
    return parts


def numbered(runs: list[range], numbers: list[int] | None = None) -> list[Part]:
    parts = []
    for number, rows in zip(numbers or range(len(runs)), runs):
        problem = "" if 0 <= rows.start < rows.stop else f"its bounds give it rows {rows.start} to {rows.stop}"
        parts.append(Part(f"episode_{number:06d}", number, rows=rows, problem=problem))
    return parts


def by_flags(tree: Tree, columns: Columns) -> list[Part]:
    """dm_env and Dreamer mark each first row, and D4RL and OGBench each last. Some mark the last few."""
    if step_types := first_named(columns, ("step_type", "step_types")):
        is_first = whole_column(tree, columns, step_types[0]) == 0
    elif "is_first" in columns:
        is_first = whole_column(tree, columns, "is_first") != 0
        chunk = DREAMER_CHUNK.fullmatch(tree.path.name)
        if chunk and 0 < int(chunk[1]) < len(is_first):
            return numbered(runs_of(np.cumsum(is_first[: int(chunk[1])])))
    else:
        flags = [whole_column(tree, columns, key) != 0 for key in ENDINGS if key in columns]
        if len({len(flag) for flag in flags}) != 1:
            return []
        is_last = np.any(flags, 0)
        is_first = np.concatenate([[True], is_last[:-1] & ~is_last[1:]])
    runs = runs_of(np.cumsum(is_first))
    return numbered(runs) if len(runs) > 1 else []


def by_environments(tree: Tree, columns: Columns) -> list[Part]:
    """A vector environment's buffer, as Stable-Baselines3 keeps it: its flags and actions are (steps, environments)."""
    keys = [key for key in ("step_type", "is_first", *ENDINGS) if key in columns]
    shape = tuple(columns[keys[0]].shape[:2]) if keys else ()
    if len(shape) < 2 or shape[1] < 2 or any(len(columns[key].shape) < 2 for key in keys):
        return []
    if any(tuple(columns[key].shape[:2]) != shape for key in action_columns(columns)):
        return []
    steps, envs = shape
    problem = f"{tree.path} has an axis of environments or episodes, since {keys[0]} is {shape}"
    is_steps_first = steps > envs and not np.all(columns[keys[0]][:, envs - 1])
    require(is_steps_first, f"{problem}, and its first may not be time: save each one's steps in a file of its own")
    parts = []
    for env in range(envs):
        own = by_flags(tree, of_environment(columns, env)) or numbered([range(steps)])
        parts += [(part, env) for part in own]
    return [
        replace(part, name=f"episode_{number:06d}", number=number, env=env) for number, (part, env) in enumerate(parts)
    ]


def parts_of(tree: Tree) -> list[Part]:
    with reading(tree.path):
        if groups := in_groups(tree):
            return groups
        columns = flat_columns(tree)
        if "ep_len" in columns:
            return by_offsets(tree, columns)
        if "episode_ends" in columns:
            ends = whole_column(tree, columns, "episode_ends", MAX_ROWS).tolist()
            return numbered([range(start, end) for start, end in zip([0, *ends], ends)])
        for key in first_named(columns, ("episode_idx", "episode_index", "ep_idx", "episode_id")):
            ids = whole_column(tree, columns, key) if len(columns[key].shape) else np.zeros(1)
            runs = runs_of(ids)
            own = [int(ids[rows.start]) for rows in runs]
            if len(runs) > 1:
                return numbered(runs, own if len(set(own)) == len(own) else None)
        return by_environments(tree, columns) or by_flags(tree, columns) or [Part("")]
