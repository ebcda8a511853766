"""What array stores, RLDS and Lance share: an episode is some rows of named columns, whose roles their names give."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sources.array_files import Columns, reading
from sources.base import Episode, Source, as_matrix, numbered_names, solved_frames
from sources.pictures import Pictures, Reading, frame_shape, is_encoded, why_left_out
from sources.views import View
from support.errors import InputError, raise_if_passing, require

MAX_ROWS = 10_000_000  # episodes in a file, and rows in an episode
# For each role, the first of these that a dataset has, at its top or under a group such as obs/.
STATES = ("state", "proprio", "qpos", "states", "agent_pos", "joint_positions", "observations", "observation", "obs")
REWARDS = ("reward", "rewards")
SUCCESSES = ("success", "is_success", "successes")
TEXTS = ("instruction", "language_instruction", "natural_language_instruction", "task", "current_task", "language")
BOOKKEEPING = re.compile(r"ep_(len|offset|idx)|episode_(ends|idx|index)|step_idx|is_(first|last|terminal)")


@dataclass
class Table:
    """The columns that an episode is in."""

    path: Path
    columns: Columns
    version: Any  # changes whenever they might
    rows: range | None = None  # by default all, of which a column may have one more or fewer than another
    attributes: dict[str, Any] = field(default_factory=dict)
    media: dict[str, View] = field(default_factory=dict)  # cameras in files of their own
    split: str = ""
    may_lack: int = 0  # frames that those are known to leave out at the end


def has_pictures(table: Table) -> bool:
    with reading(table.path):
        return any(frame_shape(column) or is_encoded(column) for column in table.columns.values())


def first_named(keys: Any, names: tuple[str, ...]) -> list[str]:
    """The key, if any, whose last part is the earliest of these names."""
    for name in names:
        matches = [key for key in keys if re.split("[/.]", key)[-1] == name and not key.startswith("next_")]
        if matches:
            return [min(matches, key=len)]
    return []


def as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.ravel()[0] if value.size else ""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value.strip() if isinstance(value, str) else ""


class Tables(Source):
    """A format gives `names` and `table`, and its `open` calls `choose_columns`."""

    upside_down = False
    actions_lead_to_their_row = False  # and not from it, as they usually do
    rewards_are_for_arriving = False  # at their row, and not for the action that leaves it

    def table(self, index: int) -> Table:
        raise NotImplementedError

    def first_table(self) -> Table:
        """That of the first episode that opens. The others are skipped by name, later."""
        problems = [InputError(f"{self.path} has no episodes")]
        for index in range(min(len(self.names), 100)):
            try:
                table = self.table(index)
                problem = f"{table.path} has no pictures among its columns: {', '.join(table.columns)[:400]}"
                require(table.media or has_pictures(table), problem)
                return table
            except InputError as error:
                raise_if_passing(error)
                problems.append(error)
        raise problems[min(1, len(problems) - 1)]

    def choose_columns(self, table: Table) -> None:
        with reading(table.path):
            arrays = {key: column for key, column in table.columns.items() if len(column.shape)}
            pictures = {key: column for key, column in arrays.items() if frame_shape(column) or is_encoded(column)}
            left_out = {key: why_left_out(key, column) for key, column in pictures.items()}
            left_out |= {key: why_left_out(key, np.empty(0)) for key in table.media}
            if any("pixels" in key and not reason for key, reason in left_out.items()):  # stable-worldmodel's word
                left_out |= {key: left_out[key] or "not called pixels" for key in left_out if "pixels" not in key}
            self.choose_cameras([*pictures, *table.media], {key: why for key, why in left_out.items() if why})
            own = [key for key in self.cameras if key in pictures]
            self.readings = {key: Reading.of(key, pictures[key], self.upside_down) for key in own}
        vectors = [
            key
            for key, column in arrays.items()
            if key not in pictures and column.dtype.kind in "iufb" and not BOOKKEEPING.fullmatch(key)
        ]
        self.choose_actions(vectors)
        self.state_keys = first_named(vectors, STATES)
        self.reward_keys = first_named(vectors, REWARDS)
        self.success_keys = first_named(vectors, SUCCESSES)
        self.column_names = {
            key: numbered_names(key, min(int(np.prod(arrays[key].shape[1:])), 4096)) for key in vectors
        }

    def extent(self, table: Table) -> range:
        """An episode's rows. One that ends with a last look at the scene has a frame more than it has actions."""
        if table.rows is not None:
            for key in [*self.readings, *self.action_keys]:
                count = table.columns[key].shape[0]
                require(table.rows.stop <= count, f"it ends at row {table.rows.stop}, but {key} has {count}")
            return table.rows
        frames = [table.columns[key].shape[0] for key in self.readings] + [len(view) for view in table.media.values()]
        counts = {table.columns[key].shape[0] for key in self.action_keys} or {max(frames)}
        require(len(counts) == 1, f"{' and '.join(self.action_keys)} differ in length")
        count = counts.pop()
        return range(count + 1 if min(frames) == count + 1 else count)

    def instruction(self, table: Table, rows: range) -> str:
        texts = [table.attributes[key] for key in first_named(table.attributes, TEXTS)]
        for name in TEXTS:
            for key in first_named(table.columns, (name,)):
                column = table.columns[key]
                row = rows.start if len(column.shape) and column.shape[0] > rows.start else 0
                texts.append(np.asarray(column[row : row + 1] if len(column.shape) else column[()]))
        return next(filter(None, map(as_text, texts)), "")

    def episode(self, index: int) -> Episode:
        table = self.table(index)
        for key in self.cameras + self.action_keys:
            require(key in table.columns or key in table.media, f"it has no {key}")
        table.media = {key: view for key, view in table.media.items() if key in self.cameras}
        rows = self.extent(table)
        require(1 < len(rows) <= MAX_ROWS, f"it has {len(rows)} rows, and an episode needs 2 to {MAX_ROWS:,}")

        def joined(keys: list[str], first: int, stop: int) -> np.ndarray | None:
            parts = [as_matrix(table.columns[key][first:stop], key) for key in keys if key in table.columns]
            return np.concatenate(parts, 1) if parts else None

        def between_rows(keys: list[str], are_for_arriving: bool) -> np.ndarray | None:
            """The last action leads nowhere. Some writers leave NaN there, and others a plausible wrong value."""
            return joined(keys, rows.start + are_for_arriving, rows.stop - 1 + are_for_arriving)

        with reading(table.path):
            actions = between_rows(self.action_keys, self.actions_lead_to_their_row)
            reward = between_rows(self.reward_keys, self.rewards_are_for_arriving)
            state = joined(self.state_keys, rows.start, rows.stop)
            successes = joined(self.success_keys, rows.start, rows.stop)
            text = self.instruction(table, rows)
        if successes is None and isinstance(table.attributes.get("success"), (bool, np.bool_)):
            successes = np.array(table.attributes["success"])
        views = dict(table.media)
        for key, settings in self.readings.items():
            column = table.columns[key]
            own = range(column.shape[0]) if table.rows is None else rows
            views[key] = Pictures(table.path, key, column, own, settings, table.version)
        return Episode(
            {key: views[key] for key in self.cameras},
            len(rows),
            actions=actions,
            state=state,
            instruction=text,
            task=text,
            split=table.split,
            reward=None if reward is None else reward[:, 0],
            success=None if successes is None else bool((successes > 0).any()),
            solved=solved_frames(successes, len(rows), follow_their_row=False),
            may_lack=table.may_lack,
        )


def runs_of(episode_ids: np.ndarray) -> list[range]:
    """The rows of each episode, from a column that numbers them."""
    starts = [0, *(np.flatnonzero(episode_ids[1:] != episode_ids[:-1]) + 1).tolist(), len(episode_ids)]
    return [range(start, stop) for start, stop in zip(starts, starts[1:])]
