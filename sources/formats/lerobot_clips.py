"""Which frames of a LeRobot video are an episode's. In v3 a file holds many, and the metadata can be wrong."""

from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sources.clips import Clip, Timeline
from support.errors import require
from support.storage.files import digest


@dataclass
class Claim:
    """The seconds of a file that the metadata give to an episode, and the rows that they give it."""

    episode: int
    start: float
    end: float
    length: int


class Claims:
    """All the claims on one file."""

    def __init__(self, claims: list[Claim], fps: float) -> None:
        self.in_order = sorted(claims, key=lambda claim: claim.start)
        self.fps = fps
        self.places = {claim.episode: place for place, claim in enumerate(self.in_order)}
        self.frames_before = np.cumsum([0, *(claim.length for claim in self.in_order)]).tolist()

    @cached_property
    def digest(self) -> str:
        return digest([astuple(claim) for claim in self.in_order])

    @cached_property
    def are_counted(self) -> bool:
        """Whether the times could be counts of frames divided by the declared rate, and not read off the video."""
        return all(abs((claim.end - claim.start) * self.fps - claim.length) < 0.05 for claim in self.in_order)

    @cached_property
    def rivals(self) -> dict[int, int]:
        """For each episode that needs frames that another needs too, that other one. Nothing says which is right."""
        rivals = {}
        reach = 0.0
        holder = None
        for claim in self.in_order:
            if holder is not None and claim.start < reach - 1.5 / self.fps:
                rivals[claim.episode] = holder
                rivals[holder] = claim.episode
            needed_until = min(claim.end, claim.start + claim.length / self.fps)
            if needed_until > reach:
                reach = needed_until
                holder = claim.episode
        return rivals

    def frames_of(self, episode: int, length: int, timeline: Timeline) -> range:
        """By time on the video's own clock, unless the times are only counts and that clock runs otherwise."""
        place = self.places[episode]
        claim = self.in_order[place]
        count = len(timeline.stamps)
        if len(self.in_order) == 1 and count == length and claim.start < timeline.period / 2:
            return range(count)
        if self.are_counted and self.frames_before[-1] == count:
            return range(self.frames_before[place], self.frames_before[place + 1])
        period = timeline.period
        drift = self.in_order[-1].end * abs(1 / period - self.fps)  # frames, by the last episode
        if self.are_counted and drift > 0.3 and not len(holes(timeline, range(count))):
            first = round(claim.start * self.fps)
            return range(min(first, count), min(first + claim.length, count))

        seconds = timeline.seconds
        if self.in_order[0].start < seconds[0] - period / 2:  # the times count from the first frame, not from zero
            seconds = seconds - seconds[0]
        # Some writers give the time of the last frame itself, and not of the moment after it.
        is_inclusive = all(round((own.end - own.start) / period) == own.length - 1 for own in self.in_order)
        end = claim.end + period if is_inclusive else claim.end
        end = min([end, *(following.start for following in self.in_order[place + 1 : place + 2])])
        first, stop = seconds.searchsorted([claim.start - period / 2, end - period / 2]).tolist()
        has_start = first < count and abs(seconds[first] - claim.start) <= 0.3 * period
        require(has_start, f"its video has no frame at {claim.start:.3f} s, where the metadata say that it starts")
        return range(first, stop)


def holes(timeline: Timeline, rows: range) -> np.ndarray:
    """The places among these rows after which there is time for a frame more."""
    return np.flatnonzero(np.diff(timeline.seconds[rows.start : rows.stop]) > 1.5 * timeline.period)


class EpisodeClip(Clip):
    """An episode's frames in one camera: a whole file, or with `claims` a part of one.

    It has `length` rows, and `has_all_rows` says whether those are known to run from its first frame without a gap.
    """

    def __init__(
        self, path: Path, fps: float, length: int, has_all_rows: bool, claims: Claims | None = None, episode: int = 0
    ) -> None:
        super().__init__(path)
        self.fps = fps
        self.length = length
        self.has_all_rows = has_all_rows
        self.claims = claims
        self.episode = episode

    def place(self) -> range:
        rows = self.claims.frames_of(self.episode, self.length, self.timeline) if self.claims else super().place()
        if len(rows) != self.length:
            problem = f"{self.path} has {len(rows)} frames for its {self.length} rows"
            require(self.has_all_rows, f"{problem}, and some rows are missing")
            lost = holes(self.timeline, rows[: self.length])
            require(not len(lost), f"{problem}, and lacks some after frame {', '.join(map(str, lost[:3]))}")
        return rows

    def differs_at_end(self) -> bool:
        """So it is with a discarded take that follows the good one, and with a file that ends before the range does."""
        if self.claims is None or abs(self.timeline.period * self.fps - 1) > 0.01:
            return False
        claim = self.claims.in_order[self.claims.places[self.episode]]
        has_room = (claim.end - claim.start) * self.fps > self.length - 0.5
        return len(self) > self.length or (has_room and self.rows.stop == len(self.timeline.stamps))

    def version(self) -> Any:
        return [*super().version(), self.length, self.has_all_rows, self.episode, self.claims and self.claims.digest]
