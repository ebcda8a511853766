"""Keeping an episode's cameras and actions in step, and naming the episodes in which they are not."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from sources.base import Episode, Frame, Source
from support.errors import InputError, require
from support.logs import say


def aligned_frames(episode: Episode, counts: dict[str, int]) -> Iterator[tuple[Frame, ...]]:
    """All cameras' frames, in step and by order alone. It fills `counts` with what each camera really has."""
    counts.update(dict.fromkeys(episode.views, 0))
    for t, frames in enumerate(zip_longest(*episode.views.values())):
        for camera, frame in zip(episode.views, frames):
            if frame is not None:
                counts[camera] += 1
        is_complete = all(frame is not None for frame in frames)
        if is_complete and (episode.estimated or t < episode.length):
            yield frames


def usable_length(episode: Episode, counts: dict[str, int]) -> int:
    """A few frames too many or too few at the end are trimmed. More than that means that they do not line up."""
    expected = max(counts.values()) if episode.estimated else episode.length
    for camera, frames in counts.items():
        require(abs(frames - expected) <= max(2, expected // 100), f"{camera} has {frames} frames, not {expected}")
    length = min(expected, *counts.values())
    require(length > 0, "it has no frames")
    return length


def is_trimmed(episode: Episode, counts: dict[str, int]) -> bool:
    return not episode.estimated and any(frames != episode.length for frames in counts.values())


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
