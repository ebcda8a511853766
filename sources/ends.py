"""Telling an episode that the world ended from one that met a time limit, or whose recording was stopped."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from sources.formats.roles import first_named

TERMINATED = ("terminated", "terminations")  # Gymnasium's, which hold even if time runs out in the same step
TERMINAL = ("is_terminal", "discount", "discounts")  # Dreamer's and dm_env's. A discount of 0 is an end
DONE = ("terminals", "terminal", "done", "dones")  # many writers set these at every episode's last row
TRUNCATED = ("truncated", "truncations", "timeouts", "timeout")
FLAGS = (*TERMINATED, *TERMINAL, *DONE, *TRUNCATED, "is_first", "is_last")


@dataclass
class EndColumns:
    """The column that marks an end, and the one that marks a time limit, as far as a dataset has them."""

    end: list[str] = field(default_factory=list)
    limit: list[str] = field(default_factory=list)
    may_be_stops: bool = False  # whether `end` may only say that an episode is over, for whatever reason

    @classmethod
    def among(cls, columns: Collection[str]) -> "EndColumns":
        if end := first_named(columns, TERMINATED):
            return cls(end)
        if end := first_named(columns, ("is_terminal", *DONE, *TERMINAL)):
            limit = first_named(columns, TRUNCATED)
            return cls(end, limit, may_be_stops=not (limit or first_named(columns, TERMINAL)))
        return cls()

    def terminated(self, read: Callable[[list[str]], np.ndarray | None]) -> bool | None:
        """Of the episode whose columns `read` gives. The last two rows count, since the last may only be a frame."""
        flags = read(self.end)
        if flags is None:
            return None
        is_set = flags == 0 if first_named(self.end, ("discount", "discounts")) else flags > 0
        if self.may_be_stops and is_set[1:-2].any():  # the episode went on, as after a success in robomimic
            return None
        limits = read(self.limit)
        is_out_of_time = limits is not None and (limits[-2:] > 0).any()
        return bool(is_set[-2:].any() and not is_out_of_time)


def true_ends(
    terminated: Sequence[bool | None], steps: Sequence[int], may_be_stops: bool
) -> tuple[list[bool | None], str]:
    """What a dataset's episodes say of their ends, without the time limits, and a note if that changes anything.

    A step that several episodes reach and all of those end at is a time limit, whatever the writer calls it.
    """
    longest = max(steps)
    at_longest = [flag for flag, count in zip(terminated, steps) if count == longest]
    is_no_chance = len(at_longest) > 2 or len(at_longest) == sum(map(bool, terminated)) == 2
    has_limit = is_no_chance and all(at_longest)
    if may_be_stops and (None in terminated or (all(terminated) and not has_limit)):
        return [None] * len(steps), "its flags may only mark where each recording stops, so no end is learned"
    if has_limit:
        note = f"{len(at_longest)} episodes end at step {longest} and none lasts longer, so that is a time limit"
        return [flag and count < longest for flag, count in zip(terminated, steps)], f"{note}, and no end to learn"
    return list(terminated), ""
