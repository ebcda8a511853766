"""Success on data that have no labels: a small network that reads it off one frame's latents, fitted afterwards.

It is kept beside a run's checkpoints, so nothing else is trained again.
"""

import math
from argparse import Namespace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from model import Linear, SwiGLUStack, zeroed
from optim import MuonAdamW, cosine
from parts.ctrlworld.conditioning import Conditioned, Shape
from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import InputError, require
from support.logger import say
from support.storage.files import load_pt

FILE = "success.pt"
FORMAT = 1
WIDTH = 64
STEPS = 1500


class Success(Conditioned):
    """It sees no actions. In demonstrations the robot stops when it is done, and stopping is no success."""

    def __init__(self, args: Namespace, shape: Shape) -> None:
        super().__init__(args, shape, WIDTH)
        self.latent_embed = Linear(shape["views"] * math.prod(shape["latent"]), WIDTH)
        self.blocks = SwiGLUStack(WIDTH, 2)
        self.head = zeroed(Linear(WIDTH, 1))

    def forward(self, latents: Tensor, batch: data.Batch) -> Tensor:
        """Standardised latents (B, n, ...) → logits (B, n)."""
        x = self.latent_embed(latents.flatten(2)) + 5 * self.context(batch)
        return self.head(self.blocks(x))[..., 0]

    def fit(self, latents: Tensor, labels: Tensor, batch: data.Batch) -> None:
        """To frames (N, ...) and their chances of success (N,). They get some noise, as imagined ones have."""
        recipe = Namespace(optimizer="muon", lr=4e-3, min_lr=0.0, warmup_steps=50, max_steps=STEPS, weight_decay=0.1)
        optimizer = MuonAdamW(self, recipe, ("embed", "head"))
        for step in range(STEPS):
            rows = torch.randint(len(latents), (256,), device=latents.device)
            frames = latents[rows, None]
            frames = frames + 0.05 * torch.randn_like(frames) * (frames != 0)
            logits = self(frames, {name: value[rows] for name, value in batch.items()})
            F.binary_cross_entropy_with_logits(logits[:, 0], labels[rows]).backward()
            optimizer.set_lr(cosine(step, recipe))
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False)


def save(folder: Path, network: Success, latent_identity: str, failures: dict[str, int]) -> None:
    """`failures` has each embodiment that was labelled, with the number of its training episodes that failed."""
    entries = {"kind": "success", "format": FORMAT, "model": network.state_dict(), "failures": failures}
    checkpoints.write(folder / FILE, entries | {"sees": latent_identity})


def load(
    model: Checkpoint, args: Namespace, shape: Shape, latent_identity: str, device: torch.device
) -> tuple[Success | None, dict[str, int]]:
    """What `save` has written beside a checkpoint, or what a shared one carries, if anything."""
    file = Path(model.path or "").parent / FILE
    if "success" not in model.extra and not file.exists():
        return None, {}
    try:
        saved = model.extra.get("success") or load_pt(file, verify=True)
    except InputError as error:
        raise InputError(f"{error}. To make another, remove it and fit again with `bash run.sh label`.") from error
    require(isinstance(saved, dict) and saved.get("kind") == "success", f"{file} is not from `run.sh label`")
    require(saved["format"] <= FORMAT, f"{file} is from a later flatworld")
    if saved["sees"] != latent_identity:
        say(f"{file} was fitted for another model, and is not used: run `bash run.sh label --fit` again")
        return None, {}
    network = Success(args, shape).to(device).requires_grad_(False)
    checkpoints.load_weights(network, saved["model"], str(file))
    return network, saved["failures"]
