"""Whether the world rests when the robot does. If the data show that, a rollout obeys it.

A model of successful episodes drifts toward the task's end even under an action that is held. The robot's `motion` is
the largest change of any position among its actions, or the largest of its rates. It dies away as the robot settles.
"""

import math
from argparse import Namespace

import numpy as np
import torch
from torch import Tensor

import data
from parts.ctrlworld.conditioning import Shape, scale_actions
from parts.robots.embodiments import Embodiment, Rest

SETTLING = 0.25  # seconds, in which a motion dies away to 1 / e
AT_A_START = 5.0  # the motion that is assumed, since the robot may be far from its first action


def scaled_zero(embodiment: Embodiment, args: Namespace, shape: Shape) -> np.ndarray:
    return scale_actions(np.zeros((embodiment["action_count"], len(embodiment["low"]))), embodiment, args, shape)


def entries(embodiment: Embodiment, args: Namespace, shape: Shape) -> data.Sample:
    """What `motions` reads in a batch."""
    zero = scaled_zero(embodiment, args, shape)
    rest = embodiment.get("rest") or Rest(rates=[], threshold=0.0, decay=0.0)
    zero[:, ~np.isin(np.arange(zero.shape[1]), rest["rates"])] = math.nan
    numbers = {"rest_threshold": rest["threshold"], "rest_decay": rest["decay"], "motion": AT_A_START}
    return {"rest_zero": zero} | {name: np.float32(value) for name, value in numbers.items()}


def motions(actions: Tensor, batch: data.Batch) -> Tensor:
    """(B, n), for the current frame's scaled actions and n more. Below 1 the world slows down, and at 0 it rests."""
    zero = batch["rest_zero"][:, None]
    change = actions[:, 1:] - torch.where(zero.isnan(), actions[:, :-1], zero)
    sizes = (change.abs().amax((2, 3)) / batch["rest_threshold"][:, None]).nan_to_num(1, 1)
    path = [batch["motion"]]
    for size in sizes.unbind(1):
        path.append(torch.maximum(size, batch["rest_decay"] * path[-1]))
    return torch.stack(path, 1)[:, 1:]


def find_rest(episodes: list[data.Window], embodiment: Embodiment, args: Namespace, shape: Shape) -> Rest | None:
    """From these training episodes. A pendulum has none, and nor has a robot whose data hold no pauses."""
    actions = []
    latents = []
    for window in data.thinned(episodes, 100):
        rows = slice(window.first, min(window.end, window.first + 200))
        actions.append(scale_actions(window.cache.actions(window.episode)[rows], embodiment, args, shape))
        frames = window.cache.frames(window.episode)[rows]
        latents.append(data.thinned(frames.reshape(len(frames), -1).T, 1000).T.astype(np.float32))
    if len({own.shape[1] for own in latents}) > 1:  # its datasets have different cameras
        return None
    changes = np.concatenate([np.linalg.norm(np.diff(own, axis=0), axis=1) for own in latents])

    # An action is a rate if it is near zero whenever the picture is still.
    zero = scaled_zero(embodiment, args, shape)
    sizes = np.abs(np.concatenate([own[1:] for own in actions]) - zero).mean(1)
    is_rate = sizes[changes <= np.quantile(changes, 0.1)].mean(0) < 0.5 * sizes.mean(0)
    cache = episodes[0].cache
    decay = math.exp(-cache.action_count / cache.source.fps / SETTLING)
    rest = Rest(rates=np.flatnonzero(is_rate).tolist(), threshold=1.0, decay=decay)

    batch = data.collate([entries(embodiment | {"rest": rest}, args, shape) | {"motion": np.float32(0)}])
    motion = np.concatenate([motions(torch.from_numpy(own)[None], batch)[0] for own in actions])
    slow = float(max(np.quantile(motion, 0.1), 0.02 * np.quantile(motion, 0.9)))
    is_paused = motion <= slow
    places = np.concatenate([own[1:] for own in latents])
    is_still = (np.quantile(changes[is_paused], [0.5, 0.9]) < np.array([0.4, 1.0]) * changes.mean()).all()
    is_anywhere = places[is_paused].var(0).sum() > 0.25 * places.var(0).sum()  # and not only at an equilibrium
    rest["threshold"] = slow / 2
    return rest if is_still and is_anywhere and is_paused.sum() >= 30 and slow else None
