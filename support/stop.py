"""Reasons to stop early: a signal, or --max_wall_hours. Ranks vote, so that all of them stop at the same step."""

import os
import signal
import time

from support.launch.cluster import stop_signals

# run.sh builds the caches in a process of their own, and their time counts too.
BEGAN = float(os.environ.get("FLATWORLD_BEGAN") or time.time())


class StopRequest:
    def __init__(self, max_wall_hours: float) -> None:
        """From here on, a signal no longer ends the process at once."""
        self.max_wall_hours = max_wall_hours
        self.received: set[int] = set()  # by this rank
        self.signal = 0  # by any rank, as of the last vote
        self.out_of_time = False
        for number in stop_signals():
            signal.signal(number, lambda number, frame: self.received.add(number))

    @property
    def requested(self) -> bool:
        return bool(self.signal) or self.out_of_time

    def votes(self) -> dict[str, float]:
        """This rank's reasons. They are averaged with the step's statistics, and so cost no collective."""
        votes = {"stop/time": float(0 < self.max_wall_hours * 3600 < time.time() - BEGAN)}
        for number in stop_signals(even_if_ignored=True):
            votes[f"stop/{number.name}"] = float(number in self.received)
        return votes

    def count_votes(self, row: dict[str, float]) -> None:
        """Take the votes of all ranks out of a step's statistics."""
        if row.pop("stop/time"):
            self.out_of_time = True
        for number in stop_signals(even_if_ignored=True):
            if row.pop(f"stop/{number.name}"):
                self.signal = number
