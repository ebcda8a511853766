"""A world model up to version 0.3.0 came to rest with its robot, if its data had shown that. Others are not slowed.

The robot's `motion` is the largest change of any position among its actions, or the largest of its rates. It dies away
as the robot settles.
"""

import math
from argparse import Namespace

import numpy as np
import torch
from torch import Tensor

import data
from parts.ctrlworld.conditioning import Shape, scale_actions
from parts.robots.embodiments import Embodiment, Rest

AT_A_START = 5.0  # the motion that is assumed, since the robot may be far from its first action


def entries(embodiment: Embodiment, args: Namespace, shape: Shape) -> data.Sample:
    """What `motions` reads in a batch."""
    zero = scale_actions(np.zeros((embodiment["action_count"], len(embodiment["low"]))), embodiment, args, shape)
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
