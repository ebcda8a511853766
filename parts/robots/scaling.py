"""A scale on which rare large values stay distinct, a glitch flattens nothing, and angles do not jump."""

import math

import numpy as np

PERIODS = (2 * math.pi, 360.0)


def usual_range(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's 1st and 99th percentiles. They are rounded inward, so that no glitch has a share in them."""
    return np.nanpercentile(rows, 1, 0, method="higher"), np.nanpercentile(rows, 99, 0, method="lower")


def without_glitches(rows: np.ndarray) -> np.ndarray:
    """(N, A), with NaN for what is not finite, or so far outside its column's usual range that it cannot be meant.

    That is 10,000 times the range, or 20 times for one or two lone rows.
    """
    rows = np.where(np.isfinite(rows), rows, np.nan).astype(np.float64)
    low, high = usual_range(np.where(np.isnan(rows).all(0), 0, rows))
    beyond = np.maximum(low - rows, rows - high) / np.where(high - low > 1e-8, high - low, np.inf)
    are_lone = (beyond > 20).sum(0) <= 2
    return np.where(beyond > np.where(are_lone, 20, 10_000), np.nan, rows)


def period_of(columns: list[np.ndarray]) -> float:
    """Of one number in each episode: 2π or 360 if it leaps from one end of such a range to the other, and else 0."""
    values = np.concatenate(columns)
    steps = np.abs(np.concatenate([np.diff(column) for column in columns]))
    for period in PERIODS:
        is_a_turn = 0.97 * period < np.ptp(values) < 1.001 * period and values.min() > -0.501 * period
        leaps = steps > 0.75 * period
        others = (steps > 0.25 * period) & ~leaps  # numbers that change at random have more of these
        if is_a_turn and leaps.sum() > others.sum() and len(np.unique(values)) > 3:
            return period
    return 0.0


def find_angles(episodes: list[np.ndarray]) -> np.ndarray:
    """(3, A): each column's period, or 0; the middle of the arc that it moves in; and that arc's share of a turn."""
    rows = np.concatenate(episodes).astype(np.float64)
    angles = np.zeros((3, rows.shape[1]))
    for column in range(rows.shape[1]):
        if period := period_of([episode[:, column] for episode in episodes]):
            places = np.sort(rows[:, column] % period)
            gaps = np.diff(places, append=places[0] + period)
            middle = places[gaps.argmax()] + gaps.max() / 2 + period / 2
            angles[:, column] = period, middle % period, 1 - gaps.max() / period
    return angles


def unwrapped(actions: np.ndarray, periods: np.ndarray, middles: np.ndarray) -> np.ndarray:
    """(..., A), with each angle within half a period of its middle."""
    turns = np.round((actions - middles) / np.where(periods > 0, periods, np.inf))
    return (actions - turns * periods).astype(actions.dtype)


def compressed(scaled: np.ndarray) -> np.ndarray:
    """As it is within ±1, and logarithmic beyond."""
    return np.where(np.abs(scaled) > 1, np.sign(scaled) * (1 + np.log(np.maximum(np.abs(scaled), 1))), scaled)
