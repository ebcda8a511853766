"""Whether the tokenizer's latents say where the object and the goal are. No model ever sees these positions."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sources import fit_all
from tools.bench.ranking.clones import CAMERAS, mlp
from tools.bench.ranking.truth import Task
from train_tokenizer import Tokenizer

STEPS = 3000


def examples(tokenizer: Tokenizer, task: Task, files: list[Path], rows: slice) -> tuple[Tensor, Tensor]:
    """Both cameras' latents in these rows of each episode, and the true places (N, 6) in millimetres."""
    config = tokenizer.config
    latents = []
    for file in files:
        episode = np.load(file)
        views = np.stack([episode[camera][rows] for camera in CAMERAS], 1)
        clips = fit_all(views, config.height, config.width, config.fit).flatten(0, 1)[:, None]
        latents.append(tokenizer.encode(clips).reshape(len(views), -1))
    places = np.concatenate([task.places(file)[rows] for file in files])
    return torch.cat(latents), 1000 * torch.from_numpy(places).float()


def errors(checkpoint: Path, task: Task, added: int, split: str) -> dict[str, float]:
    """Mean distances in the first frames of new starts, where the hand gives nothing away, beside the mean place's.

    An MLP learns the places from the training episodes' latents.
    """
    tokenizer = Tokenizer.load(checkpoint)
    latents, places = examples(tokenizer, task, sorted(task.dataset(added).glob("*.npz")), slice(None, None, 2))
    new_latents, new_places = examples(tokenizer, task, task.episodes(split), slice(1))
    mean = latents.mean(0)
    std = (latents - mean).std()
    torch.manual_seed(0)
    network = mlp(latents.shape[1], 6)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS)

    def guess(latents: Tensor) -> Tensor:
        return places.mean(0) + places.std(0) * network((latents - mean) / std)

    for _ in range(STEPS):
        rows = torch.randint(len(latents), (128,))
        F.l1_loss(guess(latents[rows]), places[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    scores: dict[str, float] = {}
    for suffix, guessed in {"": guess(new_latents).detach(), "_mean": new_places.mean(0)}.items():
        distances = (guessed - new_places).view(-1, 2, 3).norm(dim=2).mean(0).tolist()
        scores |= {f"object_mm{suffix}": distances[0], f"goal_mm{suffix}": distances[1]}
    return scores
