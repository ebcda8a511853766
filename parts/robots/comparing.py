"""Warnings about datasets that a model takes for one robot's, though their names or their units differ."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import data
from parts.robots import scaling
from sources import telling
from support.logger import say, some_of

OTHER_UNITS = 10  # times as wide a range, at which two datasets may not have the same units


def warn_of_units(what: str, widths: Any, usual_widths: Any, other: str) -> None:
    """If most columns' ranges are far wider or narrower than in the `other` data, as degrees are beside radians."""
    ours = np.asarray(widths, np.float64)
    theirs = np.asarray(usual_widths, np.float64)
    both_move = np.minimum(ours, theirs) > 1e-6 if ours.shape == theirs.shape else np.zeros(0, bool)
    if both_move.any():
        ratios = np.sort(ours[both_move] / theirs[both_move])
        ratio = max(ratios[len(ratios) // 2], ratios[(len(ratios) - 1) // 2], key=lambda one: abs(np.log(one)))
        if not 1 / OTHER_UNITS < ratio < OTHER_UNITS:
            factor = f"{ratio:.0f} times as wide" if ratio > 1 else f"{1 / ratio:.0f} times as narrow"
            remedy = "If the units differ, as degrees and radians do, convert one of them"
            say(f"WARNING: the range of {what} is {factor} as in {other}. {remedy}")


def compare_datasets(train: data.Windows, keep: Callable[[data.Window], bool] = lambda window: True) -> None:
    """Report the names and the ranges in which datasets differ, though the model takes them for one robot's."""
    by_dataset: dict[int, list[data.Window]] = {}
    for window in filter(keep, train.episodes()):
        by_dataset.setdefault(window.dataset, []).append(window)
    first, *others = by_dataset.values()
    known = first[0].cache.source
    for episodes in others:
        source = episodes[0].cache.source
        for table, keys in (("actions", "action_keys"), ("state", "state_keys")):
            what = f"the {table} of {source.name}"
            warn_of_units(what, deviations(episodes, table), deviations(first, table), known.name)
            warn_of_names(
                what, source.names_of(getattr(source, keys)), known.names_of(getattr(known, keys)), known.name
            )
        warn_of_names(f"the cameras of {source.name}", source.cameras, known.cameras, known.name)


def deviations(episodes: list[data.Window], table: str) -> np.ndarray:
    """Of each column of their "actions" or "state", as wide as the first episode has it."""
    tables = [getattr(window.cache, table)(window.episode) for window in data.thinned(episodes, 200)]
    rows = np.concatenate([own for own in tables if own.shape[1:] == tables[0].shape[1:]])
    if not rows.size:
        return np.zeros(0)
    return np.ma.masked_invalid(scaling.without_glitches(rows.reshape(-1, rows.shape[-1]))).std(0).filled(0)


def warn_of_names(what: str, names: Sequence[str], known: Sequence[str], other: str) -> None:
    pairs = [f"{name} as {theirs}" for name, theirs in zip(names, known) if name != theirs]
    if pairs and telling(names) != telling(known):
        say(f"WARNING: {what} have other names than in {other}, and are matched by their order: {some_of(pairs)}")
