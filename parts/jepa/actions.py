"""The JEPA's action space: its width, its statistics, its discrete choices, and what --init knows of it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
from parts.robots import discrete, scaling
from parts.robots.comparing import compare_datasets, deviations, warn_of_units
from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import require
from support.flags import Args
from support.logger import say
from support.run import Run


def find_action_width(caches: list[Any]) -> int:
    spaces = {(cache.action_count, width) for cache in caches for width in cache.index["action_dim"]}
    require(len(spaces) == 1, f"this model has one action space, but the data have (frameskip, width) of {spaces}")
    frameskip, width = spaces.pop()
    return frameskip * width


def fit_action_stats(model: Any, train: data.Windows) -> None:
    episodes = data.training_actions(train)
    rows = np.concatenate(episodes)
    count = train.caches[0].action_count
    if model.action_angles is not None:
        angles = scaling.find_angles(episodes)[:2]
        model.action_angles.copy_(torch.tensor(np.tile(angles, count)))
        rows = scaling.without_glitches(scaling.unwrapped(rows, *angles)).astype(np.float32)
    deviation = np.where(np.nanstd(rows, 0) > 1e-6, np.nanstd(rows, 0), 1)
    stats = np.stack([np.nanmean(rows, 0), deviation, np.nanmin(rows, 0), np.nanmax(rows, 0)])
    model.action_stats.copy_(torch.tensor(np.tile(stats, count)))


def noise_correlation(train: data.Windows) -> float:
    """Target positions change little from step to step, so independent noise at each step would give jerky plans."""
    episodes = data.training_actions(train)
    changes = np.concatenate([np.diff(actions, axis=0) for actions in episodes])
    variances = np.concatenate(episodes).var(0)
    moves = variances > 1e-12
    if not (len(changes) and moves.any()):
        return 0.0
    correlation = 1 - np.median(np.square(changes).mean(0)[moves] / variances[moves]) / 2
    return min(round(float(correlation), 3), 0.98) if correlation > 0.95 else 0.0


def action_choices(
    caches: list[Any], args: Args, saved: Checkpoint | None, known: Checkpoint | None = None
) -> Tensor | None:
    """A resumed run keeps those that it began with, and a run that starts from a `known` robot keeps its."""
    before = saved or known
    if not before:
        declared = discrete.declared(args.discrete_actions, caches[0].source)
        found = discrete.find_choices(data.episode_actions(caches), declared, caches[0].source.name)
        return None if found is None else torch.from_numpy(found)
    choices = before.model.get("action_choices")
    fits = choices is None or discrete.are_among(data.episode_actions(caches), choices.cpu().numpy())
    require(fits, "the data have a discrete action that is new to this run: start a new one, with --init")
    return choices


def init_if_same_robot(args: Args, train: data.Windows, action_width: int, kind: str) -> Checkpoint | None:
    """--init, if these actions are of the kind that it knows. Then they must go on meaning what they did."""
    start = checkpoints.load(args.init, kind, mmap=True)
    stats = start.model["action_stats"]
    choices = start.model.get("action_choices")
    rows = data.action_rows(train)
    is_same = not args.new_embodiment and stats.shape[1] == action_width
    if is_same and choices is not None:
        is_same = choices.shape[1] == rows.shape[1]
        is_same = is_same and discrete.are_among(data.episode_actions(train.caches), choices.numpy())
    elif is_same:
        _, deviation, least, greatest = stats[:, : rows.shape[1]].numpy()
        warn_of_units(
            "the actions", deviations(list(train.episodes()), "actions"), deviation * (greatest > least), "--init"
        )
        if "action_angles" in start.model:
            rows = scaling.unwrapped(rows, *start.model["action_angles"][:, : rows.shape[1]].numpy())
        is_same = data.share_outside(rows, least, greatest) <= 0.5
    if is_same:
        say("the action statistics of --init are kept; --new_embodiment takes them from the data")
    return start if is_same else None


class Actions:
    """A run that resumes keeps what it began with, and so does one whose --init knows the same robot."""

    def __init__(self, args: Args, train: data.Windows, run: Run) -> None:
        saved = run.saved
        self.train = train
        self.width = find_action_width(list(train.caches))
        compare_datasets(train)
        known = init_if_same_robot(args, train, self.width, run.kind) if args.init and not saved else None
        self.is_known = bool(known)
        self.choices = action_choices(list(train.caches), args, saved, known)

    def teach(self, model: Any) -> None:
        """Give a new model its statistics, its choices and its planner's noise, after --init has brought others."""
        if model.args.cem_correlation is None:
            model.args.cem_correlation = noise_correlation(self.train)
        if not self.is_known:
            fit_action_stats(model, self.train)
        if self.choices is not None:
            model.action_choices.copy_(self.choices)
