"""What array stores, RLDS and Lance share: an episode is some rows of named columns, whose roles their names give."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Episode, Source, as_matrix, first_reward, leaving, numbered_names, solved_frames
from sources.clips import AtTimes, Clip
from sources.ends import EndColumns
from sources.formats import roles
from sources.formats.array_files import Columns, reading
from sources.formats.pictures import Pictures, Reading, frame_shape, is_encoded, why_left_out
from sources.formats.roles import as_text, first_named
from sources.splits import side_of
from sources.views import View
from support.errors import InputError, raise_if_passing, require

MAX_ROWS = 10_000_000  # episodes in a file, and rows in an episode
BOOKKEEPING = re.compile(r"ep_(len|offset|idx)|episode_(ends|idx|index)|step_(idx|type)|is_(first|last|terminal)")


@dataclass
class Table:
    """The columns that an episode is in."""

    path: Path
    columns: Columns
    version: Any  # changes whenever they might
    rows: range | None = None  # by default all, of which a column may have one more or fewer than another
    attributes: dict[str, Any] = field(default_factory=dict)  # by their paths
    media: dict[str, View] = field(default_factory=dict)  # cameras in files of their own
    split: str = ""
    may_lack: int = 0  # frames that those are known to leave out at the end

    def numbers(self, keys: Sequence[str]) -> np.ndarray | None:
        """The episode's rows of those of these columns that it has, side by side."""
        rows = self.rows or range(MAX_ROWS)
        with reading(self.path):
            parts = [as_matrix(self.columns[key][rows.start : rows.stop], key) for key in keys if key in self.columns]
        shortest = min(map(len, parts), default=0)
        return np.concatenate([part[:shortest] for part in parts], 1) if parts else None

    def text(self, key: str) -> str:
        """In the episode's first row of a column, or in the whole of one that is a single text."""
        column = self.columns[key]
        row = self.rows.start if self.rows and len(column.shape) and column.shape[0] > self.rows.start else 0
        is_one_text = not len(column.shape) or (len(column.shape) == 1 and column.dtype.kind in "iu" and not self.rows)
        with reading(self.path):
            return as_text(np.asarray(column[()] if is_one_text else column[row : row + 1]))

    def times(self) -> np.ndarray | None:
        """When each row was, from the first on, if a column says."""
        rows = self.rows or range(MAX_ROWS)
        for key in first_named(self.columns, roles.TIMES):
            if self.columns[key].dtype.kind in "iuf" and len(self.columns[key].shape):
                with reading(self.path):
                    times = np.asarray(self.columns[key][rows.start : rows.stop], np.float64).ravel()
                if len(times) > 1 and (np.diff(times) >= 0).all():
                    return times - times[0]
        return None


def has_pictures(table: Table) -> bool:
    with reading(table.path):
        return any(frame_shape(column) or is_encoded(column) for column in table.columns.values())


def why_no_frames(table: Table) -> str:
    shapes = {key: tuple(column.shape) for key, column in table.columns.items()}
    for key, shape in shapes.items():
        if len(shape) == 3 and 3 in (shape[0], shape[2]) and sorted(shape)[1] >= 16:
            remedy = "stack each episode's steps in one file"
            return f"{table.path} holds a single frame, {key} {shape}, and a file must hold whole episodes: {remedy}"
    found = ", ".join(f"{key} {shape}" for key, shape in shapes.items())[:400]
    return (
        f"no column of {table.path} is frames, as (T, H, W, 3) or a JPEG or PNG in each row: it has {found}. If its "
        "frames are videos or images, give the folder that holds both, and put the episode's name or number in theirs"
    )


def begins_blank(episodes: list[np.ndarray]) -> bool:
    """Whether every episode's first action only fills its row. A robot that starts at rest stays so for longer."""
    blank = [~np.nan_to_num(actions).any(1) for actions in episodes]
    if len(blank) < 2 or not all(own[0] for own in blank):
        return False
    chance = max(np.mean([own[1] for own in blank]), np.concatenate([own[1:-1] for own in blank]).mean())
    return chance <= 0.5 and chance ** len(blank) < 0.01


class Tables(Source):
    """A format gives `names` and `table`. Its `open` calls `choose_columns`, and then `choose_lead`."""

    upside_down = False
    rewards_are_for_arriving = False  # at their row, and not for the action that leaves it
    early_states: tuple[str, ...] = ()  # columns whose row is from the frame before its own

    def table(self, index: int) -> Table:
        raise NotImplementedError

    def first_tables(self) -> Iterator[Table]:
        """Those of the first episodes that open. The others are skipped by name, later."""
        problems = [InputError(f"{self.path} has no episodes")]
        indices = range(min(len(self.names), 100))
        for index in indices:
            try:
                table = self.table(index)
                require(table.media or has_pictures(table), why_no_frames(table))
            except InputError as error:
                raise_if_passing(error)
                problems.append(error)
            else:
                yield table
        if len(problems) > len(indices):
            raise problems[min(1, len(problems) - 1)]

    def choose_columns(self, table: Table, known_actions: Sequence[str] = ()) -> None:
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
        widths = {
            key: math.prod(column.shape[1:])
            for key, column in arrays.items()
            if key not in pictures and column.dtype.kind in "iufb" and not BOOKKEEPING.fullmatch(key)
        }
        self.choose_actions(list(widths), lambda key: np.asarray(table.numbers([key])), known_actions)
        self.state_keys = self.choose_state({key: widths[key] for key in widths if key not in self.action_keys})
        self.state_keys = self.state_keys or first_named(widths, roles.STATES)
        self.reward_keys = first_named(widths, roles.REWARDS)
        self.success_keys = first_named(widths, roles.SUCCESSES)
        flags = [key for key, column in arrays.items() if key not in pictures and column.dtype.kind in "iufb"]
        self.end_columns = EndColumns.among(flags)
        self.tells_ends = bool(self.end_columns.end)
        self.column_names = {key: self.names_in(table, key, width) for key, width in widths.items()}
        used = {
            *self.cameras,
            *self.action_keys,
            *self.state_keys,
            *self.reward_keys,
            *self.success_keys,
            *self.end_columns.end,
            *self.end_columns.limit,
        }
        used.update(self.text_columns(table) if self.instruction(table) else ())
        self.unused_columns = [key for key in table.columns if key not in used and not BOOKKEEPING.fullmatch(key)]

    def choose_state(self, widths: dict[str, int]) -> list[str]:
        """A column that is wider in one episode than in another, as a simulator's own state can be, is passed over."""
        keys = roles.state_columns(widths)
        for table in islice(self.first_tables(), 1, 4) if keys else ():
            for key in keys:
                if key in table.columns and math.prod(table.columns[key].shape[1:]) != widths[key]:
                    return self.choose_state({name: width for name, width in widths.items() if name != key}) or keys
        return keys

    @staticmethod
    def names_in(table: Table, key: str, width: int) -> list[str]:
        """What a column's numbers are called, by an attribute of its own, or by one such as action_names."""
        own = getattr(table.columns[key], "attrs", {})
        stem = re.split("[/.]", key)[-1].removesuffix("s")
        candidates = [own.get(name) for name in ("names", "columns", "labels")]
        candidates += [table.attributes[name] for name in first_named(table.attributes, (f"{stem}_names", "names"))]
        for names in candidates:
            texts = [as_text(name) for name in np.array(names, object).ravel()]
            if len(texts) == width and all(texts):
                return texts
        return numbered_names(key, min(width, 4096))

    def lead_by_first_rows(self, table: Table) -> None:
        """dm_env's first row has no action or reward, and those who follow it fill that row with zeros or NaN."""
        rewards = table.numbers(self.reward_keys)
        self.rewards_are_for_arriving |= rewards is not None and bool(np.isnan(rewards[:1]).any())
        episodes = []
        for other in islice(self.first_tables(), 32):
            try:
                actions = other.numbers(self.action_keys)
            except InputError as error:
                raise_if_passing(error)
                continue
            if actions is not None and len(actions) > 2:
                episodes.append(actions)
                if np.nan_to_num(actions[0]).any():
                    return self.choose_lead("from", "as most writers have it; the file does not say")
        follows_dm_env = episodes and first_named(table.columns, ("discount", "step_type"))
        if follows_dm_env or begins_blank(episodes):
            return self.choose_lead("to", "since the first is blank in every episode")
        return self.choose_lead("from", "as most writers have it; the file does not say")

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

    @staticmethod
    def text_columns(table: Table) -> list[str]:
        return [key for name in roles.TEXTS for key in first_named(table.columns, (name,))]

    def instruction(self, table: Table) -> str:
        texts = [roles.instruction_in(table.attributes), *map(table.text, self.text_columns(table))]
        return next(filter(None, texts), "")

    def stated_split(self, table: Table) -> str:
        names = [as_text(table.attributes[key]) for key in first_named(table.attributes, ("split",))]
        names += map(table.text, first_named(table.columns, ("split",)))
        return table.split or side_of(" ".join(names))

    def videos(self, table: Table) -> dict[str, View]:
        """The chosen cameras that have files of their own. One that ran at another rate than the rows goes by time."""
        views = {key: view for key, view in table.media.items() if key in self.cameras}
        times = table.times() if views else None
        for key, view in views.items():
            if times is not None and isinstance(view, Clip):
                in_seconds = [times * unit for unit in (1, 1e-3, 1e-6, 1e-9)]
                views[key] = next((AtTimes(view, own) for own in in_seconds if AtTimes.suits(view, own)), view)
        return views

    def take_rate_of_videos(self, table: Table) -> None:
        try:
            periods = [view.period for view in self.videos(table).values() if isinstance(view, (Clip, AtTimes))]
        except InputError as error:
            return raise_if_passing(error)  # anything else gets it skipped by name, later
        if periods:
            self.fps = round(1 / periods[0], 2)
            self.has_rate_from_beside = True

    def episode(self, index: int) -> Episode:
        table = self.table(index)
        for key in self.cameras + self.action_keys:
            require(key in table.columns or key in table.media, f"it has no {key}")
        table.media = self.videos(table)
        rows = self.extent(table)
        length = len(rows)
        require(1 < length <= MAX_ROWS, f"it has {length} rows, and an episode needs 2 to {MAX_ROWS:,}")

        leads_to = self.actions_lead == "to"
        actions = leaving(table.numbers(self.action_keys), length, leads_to)
        rewards = table.numbers(self.reward_keys)
        reward = leaving(rewards, length, leads_to or self.rewards_are_for_arriving)
        state = leaving(table.numbers(self.state_keys), length, tuple(self.state_keys) == self.early_states)
        successes = table.numbers(self.success_keys)
        for key in first_named(table.attributes, ("success",)):
            if successes is None and isinstance(table.attributes[key], (bool, np.bool_)):
                successes = np.array(table.attributes[key])
        text = self.instruction(table)
        views = dict(table.media)
        for key, settings in self.readings.items():
            column = table.columns[key]
            own = range(column.shape[0]) if table.rows is None else rows
            views[key] = Pictures(table.path, key, column, own, settings, table.version)
        return Episode(
            {key: views[key] for key in self.cameras},
            length,
            # The last action leads nowhere. Some writers leave NaN there, and others a plausible wrong value.
            actions=None if actions is None else actions[: length - 1],
            state=None if state is None else state[:length],
            instruction=text,
            task=text,
            split=self.stated_split(table),
            reward=None if reward is None else reward[:, 0],
            first_reward=first_reward(rewards, length, leads_to or self.rewards_are_for_arriving),
            success=None if successes is None else bool((successes > 0).any()),
            solved=solved_frames(successes, length, follow_their_row=False),
            may_lack=table.may_lack,
            terminated=self.end_columns.terminated(table.numbers),
        )


def runs_of(episode_ids: np.ndarray) -> list[range]:
    """The rows of each episode, from a column that numbers them."""
    starts = [0, *(np.flatnonzero(episode_ids[1:] != episode_ids[:-1]) + 1).tolist(), len(episode_ids)]
    return [range(start, stop) for start, stop in zip(starts, starts[1:])]
