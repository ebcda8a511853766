"""Which episodes are held out. It depends on the episode, and not on its neighbours, so that a dataset can change."""

from collections.abc import Sequence

import numpy as np

from sources.base import HOLD_OUT_EVERY, name_checksum


def is_tenth(numbers: Sequence[int]) -> np.ndarray:
    return np.array([number % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2 - 1 for number in numbers], bool)


def by_number(numbers: Sequence[int], names: Sequence[str]) -> np.ndarray:
    """Episodes 4, 14, 24 and so on. If many episodes have no such number or little else, their names decide."""
    held_out = is_tenth(numbers)
    if len(names) >= 2 * HOLD_OUT_EVERY and not 0 < held_out.mean() < 0.5:
        return is_tenth([name_checksum(name) for name in names])
    return held_out


def first_choice(*splits: np.ndarray) -> np.ndarray:
    """The first of these that holds any episode out, or else the last episode."""
    last_alone = np.arange(len(splits[0])) == len(splits[0]) - 1
    return next((held_out for held_out in splits if held_out.any()), last_alone)


def with_kept(held_out: np.ndarray, kept: dict[int, bool]) -> np.ndarray:
    """The episodes that a resumed run knows stay on the side that they were on."""
    held_out[list(kept)] = list(kept.values())
    return held_out
