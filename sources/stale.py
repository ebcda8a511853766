"""Frames that do not show the present: those left over from the episode before, and those of a frozen camera."""

from collections.abc import Sequence

import numpy as np

SIDE = 32  # px, of the pictures that are compared
NOISE = 4  # levels of 255, by which lossy coding may change one of their pixels
MOST_LEFT_OVER = 3  # frames
SHORTEST_FREEZE = 8  # sampled frames


def count_left_over(pictures: np.ndarray, last: np.ndarray | None = None, was_reset: bool = True) -> int:
    """How many of an episode's first pictures (T, 3, H, W) still show the `last` of the episode before.

    A recording that was only cut in two also begins as it ended. So the state must show that the robot
    `was_reset`, or else the very same picture must be followed by a leap.
    Without `last`, this tells whether it is worth decoding.
    """
    pictures = pictures.astype(np.float32)
    steps = np.square(np.diff(pictures, axis=0)).mean((1, 2, 3))
    from_last = np.square(pictures - (pictures[0] if last is None else last)).mean((1, 2, 3))
    for count in range(1, min(MOST_LEFT_OVER + 1, len(steps) - 1)):
        leap = steps[count - 1]
        gap = from_last[:count].max()
        usual = np.median(steps[count:])
        is_repeated = gap <= max(NOISE, usual / 4) and leap > 1.5 * steps[count:].max()
        if leap > max(usual, NOISE, 20 * gap) and (was_reset or is_repeated):
            return count
    return 0


def is_reset(before: np.ndarray | None, state: np.ndarray | None) -> bool:
    """Whether the state moves further between two episodes than in any step of the second."""
    if before is None or state is None or before.shape[1] != state.shape[1] or not len(before):
        return False
    path = np.nan_to_num(np.concatenate([before[-1:], state]), posinf=0, neginf=0).astype(np.float64)
    between, *steps = np.linalg.norm(np.diff(path, axis=0), axis=1)
    return bool(between > max(steps, default=np.inf))


class Footage:
    """Some rows of an episode: one camera's pictures (T, 3, H, W), and the robot's state or actions (T, S)."""

    def __init__(self, pictures: np.ndarray, robot: np.ndarray) -> None:
        self.grey = pictures.mean(1, dtype=np.float32)
        self.robot = robot
        changes = np.abs(np.diff(self.grey, axis=0, prepend=self.grey[:1])).max((1, 2))
        self.noise = max(NOISE, np.percentile(changes, 90) / 10)  # coding is least exact at sharp edges that move
        starts = [0]
        for row in range(len(pictures)):
            if not self.shows(row, self.grey[starts[-1]]):
                starts.append(row)
        self.stills = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(pictures)])]

    def shows(self, row: int, picture: np.ndarray) -> bool:
        return bool(np.abs(self.grey[row] - picture).max() <= self.noise)

    def long_stills(self) -> list[slice]:
        """The stretches without a change that are long enough for a freeze. A blank picture is none."""
        long = [still for still in self.stills if still.stop - still.start >= SHORTEST_FREEZE]
        return [still for still in long if np.ptp(self.grey[still.start]) > NOISE]


def spread(rows: np.ndarray) -> np.ndarray:
    """Each column's median distance from its median. A glitch, a switch or an angle that wraps round adds nothing."""
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    return np.percentile(np.abs(rows - np.percentile(rows, 50, 0, method="lower")), 50, 0, method="lower")


def moves(rows: np.ndarray, usual: np.ndarray) -> bool:
    """Whether most of the joints that have a `usual` spread move here too. One arm of two may be out of view."""
    joints = usual > usual.max() / 20
    return bool(2 * (spread(rows)[joints] > usual[joints] / 10).sum() > joints.sum())


def find_freeze(footage: Footage, others: Sequence[Footage]) -> slice | None:
    """Where the picture stands still while the robot moves, for far longer than in the `others`, which are episodes.

    A camera that the robot is often out of is often still, and one that it has left shows the empty scene.
    """
    others = [other for other in others if other.robot.shape[1] == footage.robot.shape[1]]
    if not others:
        return None
    usual = np.median([spread(other.robot) for other in others], 0)
    longest = [
        max((still.stop - still.start for still in other.stills if moves(other.robot[still], usual)), default=0)
        for other in others
    ]
    scene = np.median(np.concatenate([other.grey for other in others]), 0)
    for still in footage.long_stills():
        is_unusual = still.stop - still.start > 3 * np.median(longest)
        if is_unusual and moves(footage.robot[still], usual) and not footage.shows(still.start, scene):
            return still
    return None
