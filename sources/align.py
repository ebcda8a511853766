"""Keeping an episode's cameras and actions in step, and naming the episodes in which they are not."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sources import stale
from sources.base import USUAL_RATE, Episode, Frame, Source
from sources.colours import as_seen, is_blank
from sources.frames import fit
from sources.views import View, views_of
from support.errors import InputError, raise_if_passing, require
from support.logger import say, some_of

COMPARED = 8  # episodes, with which a camera that may be frozen is compared
sampling = threading.Lock()


@dataclass
class Aligned:
    """An episode whose cameras all have `length` frames that are in step with its rows."""

    source: Source
    index: int
    episode: Episode
    views: dict[str, View]
    length: int
    notes: list[str]
    start: int = 0  # the frame of the views, and the row of the source's episode, with which it begins

    def frames(self, rows: Sequence[int]) -> Iterator[tuple[Frame, ...]]:
        rows = [self.start + row for row in rows]
        columns = [map(partial(as_seen, self.source, camera), view.pick(rows)) for camera, view in self.views.items()]
        return zip(*columns, strict=True)

    def pictures(self, rows: Sequence[int]) -> np.ndarray:
        """Small ones, (T, V, 3, H, W)."""
        return np.array([thumbnails(frames) for frames in self.frames(rows)])

    @property
    def may_be_stale(self) -> bool:
        """A world's frames are drawn from its states, and frames with no actions have nothing to be in step with."""
        has_steps = bool(self.views) and self.episode.actions is not None
        return has_steps and not self.source.code

    @property
    def robot(self) -> np.ndarray:
        """Its state, or else its actions, for all frames but the last."""
        tables = [table for table in (self.episode.state, self.episode.actions) if table is not None]
        return max((table[: self.length - 1] for table in tables), key=lambda table: (table.size > 0, len(table)))

    @property
    def sampled_rows(self) -> range:
        """Those in which a frozen camera is looked for. They do not depend on the stride that a model has."""
        return range(0, len(self.robot), min(self.source.usual_stride, max(1, self.length // 32)))

    def footage(self, pictures: np.ndarray) -> list[stale.Footage]:
        """For each camera, from the pictures of the first `sampled_rows`."""
        robot = self.robot[self.sampled_rows[: len(pictures)]]
        return [stale.Footage(own, robot) for own in pictures.swapaxes(0, 1)]

    def live_frames(self, rows: Sequence[int]) -> Iterator[tuple[Frame, ...]]:
        """As `frames`, but after the last it refuses an episode in which a camera froze."""
        if not self.may_be_stale or len(self.sampled_rows) < stale.SHORTEST_FREEZE:
            yield from self.frames(rows)
            return
        wanted = set(rows)
        sampled = self.sampled_rows
        both = sorted(wanted.union(sampled))
        pictures = []
        for row, frames in zip(both, self.frames(both)):
            if row in sampled:
                pictures.append(thumbnails(frames))
            if row in wanted:
                yield frames
        for view, (camera, own) in enumerate(zip(self.views, self.footage(np.array(pictures)))):
            usual = usual_footage(self.source) if own.long_stills() else {}
            if still := stale.find_freeze(own, [usual[index][view] for index in usual if index != self.index]):
                first, *_, last = sampled[still]
                raise InputError(f"{camera} is frozen from frame {first} to {last}, while the robot moves")

    def require_live(self) -> None:
        if self.may_be_stale:
            list(self.live_frames([]))

    @property
    def whole(self) -> Episode:
        """With its first rows too. An episode is known by these, whichever episode comes before it."""
        return self.source.ordered_episode(self.index) if self.start else self.episode

    def blank_cameras(self) -> list[str]:
        return [camera for camera, view in self.views.items() if is_blank(self.source, camera, view)]

    def kept_rows(self, stride: int, by_time: bool) -> list[int]:
        if by_time and self.episode.clock:
            return evenly_spaced(*self.episode.clock())
        return list(range(0, self.length, stride))


def thumbnails(frames: Sequence[Frame]) -> list[np.ndarray]:
    return [fit(frame, stale.SIDE, stale.SIDE, "stretch") for frame in frames]


def usual_footage(source: Source) -> dict[int, list[stale.Footage]]:
    """Of a few episodes from all over the dataset, for each camera. It is read when it is first needed."""
    with sampling:
        for index in () if source.footage else range(0, len(source.names), len(source.names) // COMPARED + 1):
            try:
                aligned = paired(source, index, source.max_trim)
                require(aligned.sampled_rows, "it has no steps")
                source.footage[index] = aligned.footage(aligned.pictures(aligned.sampled_rows[:300]))
            except InputError as error:
                raise_if_passing(error)  # anything else gets it skipped by name
        return source.footage


def count_left_over(aligned: Aligned) -> int:
    """An episode's first frames that a camera still had from the episode before."""
    if not (aligned.may_be_stale and aligned.index and aligned.length > 3):
        return 0
    first = aligned.pictures(range(min(aligned.length, 12))).swapaxes(0, 1)
    if not any(map(stale.count_left_over, first)):
        return 0
    try:
        before = paired(aligned.source, aligned.index - 1, aligned.source.max_trim)
        [last] = before.pictures([before.length - 1])
    except InputError as error:
        raise_if_passing(error)  # anything else gets that episode skipped by name
        return 0
    was_reset = stale.is_reset(before.episode.state, aligned.episode.state)
    return max(stale.count_left_over(own, old, was_reset) for own, old in zip(first, last))


def from_frame(aligned: Aligned, start: int) -> Aligned:
    episode = aligned.episode
    tables = {name: getattr(episode, name) for name in ("actions", "state", "reward", "solved")}
    later = replace(episode, **{name: table[start:] for name, table in tables.items() if table is not None})
    if episode.first_pose is not None and episode.actions is not None:
        later.first_pose = episode.actions[start - 1]
    if episode.reward is not None:
        later.first_reward += float(np.nansum(episode.reward[:start]))
    note = f"the first picture is left over from the episode before, so these start at frame {start}"
    return replace(aligned, episode=later, length=aligned.length - start, notes=[*aligned.notes, note], start=start)


def slack(length: int) -> int:
    """How many frames may be trimmed from the end. With more, a video and its rows hardly belong together."""
    return max(2, length // 100)


def check_count(camera: str, view: View, expected: int, may_lack: int) -> None:
    """A recorder drops frames anywhere, but adds them only at the end."""
    missing = expected - len(view)
    problem = f"{camera} has {len(view)} frames, not {expected}"
    if missing < 0:
        require(-missing <= slack(expected) or view.differs_at_end(), problem)
    elif missing > may_lack:
        remedy = f"If you know that they were lost at the end, give --max_trim {missing}"
        is_at_end = missing <= slack(expected) and view.differs_at_end()
        require(is_at_end, f"{problem}, so those after the loss may be out of step. {remedy}")


def align(source: Source, index: int, max_trim: int = 0) -> Aligned:
    """`max_trim` frames may be missing, which the user knows to be lost at the end."""
    aligned = paired(source, index, max_trim)
    if index not in source.left_over:
        source.left_over[index] = count_left_over(aligned)
    return from_frame(aligned, source.left_over[index]) if source.left_over[index] else aligned


def paired(source: Source, index: int, max_trim: int) -> Aligned:
    """An episode's rows and frames by their counts alone, with no look at the pictures."""
    episode = source.ordered_episode(index)
    views = views_of(source, index, episode)
    counts = [len(view) for view in views.values()]
    expected = max(counts) if episode.length is None or episode.estimated else episode.length
    may_lack = max(max_trim, episode.may_lack, slack(expected) if episode.estimated else 0)
    for camera, view in views.items():
        check_count(camera, view, expected, may_lack)
    length = min(expected, *counts)
    require(length > 0, "it has no frames")
    notes = episode.notes + [note for view in views.values() for note in view.notes()]
    if length < expected - episode.may_lack:
        notes.append("rows after the last frame are trimmed")
    if max(counts) > expected:
        notes.append("frames after the last row are trimmed")
    return Aligned(source, index, episode, views, length, sorted(set(notes)))


def evenly_spaced(seconds: np.ndarray, period: float) -> list[int]:
    """About 5 of a clip's frames a second: every k-th if its rate is steady, and else those shown at even times."""
    stride = max(1, round(1 / period / USUAL_RATE + 1e-3))
    if (np.abs(np.diff(seconds) - period) <= 0.05 * period + 1e-3).all():
        return list(range(0, len(seconds), stride))
    step = max(1 / USUAL_RATE, period)
    count = int((seconds[-1] - seconds[0]) / step + 1e-3) + 1
    require(count <= 100 * len(seconds) + 1000, f"its {len(seconds)} frames are spread over {count * step:.0f} s")
    times = seconds[0] + step * np.arange(count)
    return (seconds.searchsorted(times + period / 2, side="right") - 1).tolist()


def actions_into_frames(episode: Episode, length: int, stride: int) -> np.ndarray:
    """(kept frames, stride, A): row t has the actions that led *to* kept frame t. Row 0 repeats the first there is."""
    kept = (length - 1) // stride + 1
    if episode.actions is None:
        return np.empty((kept, stride, 0), np.float32)
    require(len(episode.actions) >= max(length - 1, 1), f"it has {len(episode.actions)} actions for {length} frames")
    first = episode.actions[0] if episode.first_pose is None else episode.first_pose
    rows = np.concatenate([first[None], episode.actions[: length - 1]]).astype(np.float32)
    bad = np.flatnonzero(~np.isfinite(rows).all(1))
    if len(bad):
        raise InputError(f"its action at row {max(bad[0] - 1, 0)} is not finite")
    rows = np.concatenate([rows[:1].repeat(stride - 1, 0), rows])
    return rows[: kept * stride].reshape(kept, stride, -1)


def reward_into_frames(episode: Episode, length: int, stride: int) -> np.ndarray:
    """(kept frames,): the reward of the actions that led to each, summed. NaN where the dataset has none.

    What was earned after the last kept frame counts in that one, so an episode's rewards sum to what was recorded.
    """
    kept = (length - 1) // stride + 1
    if episode.reward is None or len(episode.reward) < (kept - 1) * stride:
        return np.full(kept, np.nan, np.float32)
    steps, later = np.split(np.asarray(episode.reward, np.float32), [(kept - 1) * stride])
    rewards = np.concatenate([np.full(1, episode.first_reward, np.float32), steps.reshape(kept - 1, stride).sum(1)])
    rewards[-1] += np.nansum(later)
    return rewards


def success_into_frames(episode: Episode, length: int, stride: int) -> np.ndarray:
    """(kept frames,): 1 if the task was done at any time since the frame before, else 0. NaN where that is unknown.

    Of a success that has no time, it is known that the last frame shows it, and taken that the first half does not.
    """
    kept = (length - 1) // stride + 1
    success = np.full(kept, np.nan if episode.success is None else 0, np.float32)
    if episode.solved is not None:
        success[:] = 0
        success[np.minimum(np.ceil(np.flatnonzero(episode.solved) / stride).astype(int), kept - 1)] = 1
    elif episode.success:
        success[kept // 2 :] = np.nan
        success[-1] = 1
    return success


def require_enough(source: Source, usable: int, skipped: list[str], min_usable: float) -> None:
    total = usable + len(skipped)
    if usable and usable >= min_usable * total:
        return
    problems = "; ".join((skipped + source.notes)[:3]) or "it has no episodes"
    message = f"only {usable} of {total} episodes of {source.path} are usable: {problems}."
    if usable:
        message += " `python data.py check` lists them all; --min_usable 0 goes on with the rest."
    raise InputError(message)


def report_skipped(source: Source, usable: int, skipped: list[str], min_usable: float) -> None:
    require_enough(source, usable, skipped, min_usable)
    for reason in skipped[:20]:
        say(f"skipped {reason}")
    if len(skipped) > 20:
        say(f"skipped {len(skipped) - 20} more, which `python data.py check` lists")


def blank_notes(cameras: Sequence[str]) -> list[str]:
    return [f"{camera} is blank throughout" for camera in cameras]


def state_notes(names: Sequence[str], widths: Sequence[int], embodiments: Sequence[str]) -> list[str]:
    usual: dict[str, int] = {}
    odd = [
        name
        for name, width, robot in zip(names, widths, embodiments)
        if width and usual.setdefault(robot, width) != width
    ]
    return [f"a state of another width than the first episode's counts as unknown: {some_of(odd)}"] if odd else []


def gathered_notes(names: Sequence[str], notes: Sequence[Sequence[str]]) -> list[str]:
    """Each distinct note once, with the episodes that have it."""
    by_note: dict[str, list[str]] = {}
    for name, own in zip(names, notes):
        for note in own:
            by_note.setdefault(note, []).append(name)
    return [f"{note}: {some_of(named, 8)}" for note, named in by_note.items()]
