"""Discrete actions: a few distinct rows, such as a game's buttons, between which nothing lies."""

from collections.abc import Iterable

import numpy as np

from sources import MOST_CHOICES, Source
from support.errors import require
from support.logger import say

MOST_DECLARED = 4096


def find_choices(episodes: Iterable[np.ndarray], declared: bool | None, what: str) -> np.ndarray | None:
    """(K, A): every action that these episodes' (..., A) hold, if the actions are discrete.

    Unless `declared` says, they are if they are whole numbers from 0 up, in 2 to 64 distinct rows that each come
    4 times on average. That covers an index, a one-hot vector and a row of buttons. Like a vocabulary, this is taken
    from the held-out episodes too.
    """
    if declared is False:
        return None
    choices: set[tuple[float, ...]] = set()
    total = 0
    for actions in episodes:
        total += actions.size // actions.shape[-1]
        rows = np.unique(actions.reshape(-1, actions.shape[-1]), axis=0)
        choices.update(map(tuple, rows.tolist()))
        looks_discrete = len(choices) <= MOST_CHOICES and (rows >= 0).all() and (rows == rows.round()).all()
        if not (declared or looks_discrete):
            return None
        require(len(choices) <= MOST_DECLARED, f"--discrete_actions: {what} has over {MOST_DECLARED} distinct actions")
    if not (declared or 2 <= len(choices) <= total / 4):
        return None
    say(f"{what}: {len(choices)} discrete actions; --discrete_actions false takes them as numbers")
    return np.array(sorted(choices), np.float32)


def declared(flag: bool | None, source: Source) -> bool | None:
    """Whether the user, or else the format, says that the actions are discrete."""
    return source.discrete_actions if flag is None else flag


def nearest(actions: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """(..., A) → (...): which choice each is, or is closest to."""
    return np.abs(actions[..., None, :] - choices).sum(-1).argmin(-1)


def are_among(episodes: Iterable[np.ndarray], choices: np.ndarray) -> bool:
    return all(np.array_equal(choices[nearest(actions, choices)].astype(np.float32), actions) for actions in episodes)
