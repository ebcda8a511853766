"""Success on data that have no labels: a second `Outcomes`, which is fitted afterwards.

It is kept beside a run's checkpoints, so nothing else is trained again.
"""

import math
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

import torch

import data
from parts.ctrlworld.conditioning import Shape, action_shape
from parts.ctrlworld.outcomes import Fitter, Outcomes
from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import InputError, require
from support.legacy import upgrade
from support.logger import say
from support.storage.files import digest, load_pt

FILE = "success.pt"
FORMAT = 2
WIDTH = 64
STEPS = 300  # with more, it memorises the successes
BATCH_SIZE = 256


@dataclass
class Labels:
    network: Outcomes
    embodiments: list[str]  # that it was fitted for
    held_out: dict[str, bool] = field(default_factory=dict)  # whether each labelled one succeeded, by `key_of`


def key_of(window: data.Window) -> str:
    """A digest, since a shared model carries it, and the names of episodes may be private."""
    return digest([window.dataset, window.cache.names[window.episode]])


def fit(args: Namespace, shape: Shape, frames: data.Batch) -> Outcomes:
    """To a table of frames: their "latents", "state" and chance of "success", with their "embodiment" and "text".

    It may also have the "first_latents" of their episodes.
    """
    device = frames["latents"].device
    network = Outcomes(args, shape, WIDTH).to(device)
    unknown = torch.full((BATCH_SIZE, 2), math.nan, device=device)
    blank = {"reward": unknown, "end": unknown, "weight": unknown.new_ones(BATCH_SIZE)}
    blank["actions"] = unknown.new_zeros(BATCH_SIZE, 2, *action_shape(args, shape))
    fitter = Fitter(network, STEPS)
    for step in range(STEPS):
        rows = torch.randint(len(frames["latents"]), (BATCH_SIZE,), device=device)
        batch = blank | {name: column[rows] for name, column in frames.items()}
        twice = rows[:, None].expand(-1, 2)  # a window's first frame only leads to the others
        fitter.step(step, [batch | {name: frames[name][twice] for name in ("latents", "state", "success")}])
    return network.requires_grad_(False)


def save(folder: Path, labels: Labels, latent_identity: str) -> None:
    entries = {"kind": "success", "format": FORMAT, "model": labels.network.state_dict()}
    entries |= {"embodiments": labels.embodiments, "held_out": labels.held_out}
    checkpoints.write(folder / FILE, entries | {"sees": latent_identity})


def load(model: Checkpoint, args: Namespace, shape: Shape, latent_identity: str, device: torch.device) -> Labels | None:
    """What `save` has written beside a checkpoint, or what a shared one carries, if anything."""
    file = Path(model.path or "").parent / FILE
    if "success" not in model.extra and not file.exists():
        return None
    try:
        saved = model.extra.get("success") or load_pt(file, verify=True)
    except InputError as error:
        raise InputError(f"{error}. To make another, remove it and fit again with `bash run.sh label`.") from error
    require(isinstance(saved, dict) and saved.get("kind") == "success", f"{file} is not from `run.sh label`")
    require(saved["format"] <= FORMAT, f"{file} is from a later flatworld")
    if saved["sees"] != latent_identity:
        say(f"{file} was fitted for another model, and is not used: run `bash run.sh label --fit` again")
        return None
    network = Outcomes(args, shape, WIDTH).to(device).requires_grad_(False)
    saved = upgrade.success(saved, network.state_dict())
    checkpoints.load_weights(network, saved["model"], str(file))
    return Labels(network, saved["embodiments"], saved["held_out"])
