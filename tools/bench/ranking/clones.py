"""The policies that are ranked: small networks, cloned from demonstrations, that see two cameras and the hand's state.

Each predicts four actions and carries out two. They differ in demonstrations, training steps, cameras and family.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.storage.files import atomic

CAMERAS = ("fixed", "wrist")
SIZE = 64  # of the pictures that a policy looks at
PREDICTED = 4
CARRIED_OUT = 2
VALIDATION = 5  # the last demonstrations, which no policy trains on
WIDTH = 256
DENOISING_STEPS = 8


class Recipe(NamedTuple):
    demonstrations: int = 50
    steps: int = 2000
    cameras: tuple[str, ...] = CAMERAS
    is_diffusion: bool = False


RECIPES = {
    "demos_3": Recipe(demonstrations=3, steps=1000),
    "demos_8": Recipe(demonstrations=8, steps=1000),
    "demos_20": Recipe(demonstrations=20),
    "demos_50": Recipe(),
    "steps_150": Recipe(steps=150),
    "steps_400": Recipe(steps=400),
    "steps_1000": Recipe(steps=1000),
    "fixed_camera": Recipe(cameras=("fixed",)),
    "wrist_camera": Recipe(cameras=("wrist",)),
    "no_camera": Recipe(cameras=()),
    "diffusion_15": Recipe(demonstrations=15, is_diffusion=True),
    "diffusion_50": Recipe(is_diffusion=True),
}


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    )


def cnn() -> nn.Sequential:
    layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1), nn.Conv2d(32, 32, 4, 2, 1)]
    network = nn.Sequential()
    for layer in layers:
        network.extend([layer, nn.ReLU()])
    return network.extend([nn.Flatten(), nn.Linear(32 * (SIZE // 8) ** 2, 64), nn.LayerNorm(64), nn.Tanh()])


def shrunk(frames: Tensor) -> Tensor:
    """(N, V, 3, H, W) uint8, at the policies' size."""
    return F.interpolate(frames.flatten(0, 1).float(), SIZE, mode="area").round().byte().unflatten(0, frames.shape[:2])


class Clone(nn.Module):
    """It regresses the actions, or with diffusion (arXiv 2303.04137) denoises them."""

    state_mean: Tensor
    state_std: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.eyes = nn.ModuleDict({camera: cnn() for camera in recipe.cameras})
        noisy_width = 4 * PREDICTED + 2 if recipe.is_diffusion else 0
        self.head = mlp(64 * len(recipe.cameras) + 4 + noisy_width, 4 * PREDICTED)
        self.register_buffer("state_mean", torch.zeros(4))
        self.register_buffer("state_std", torch.ones(4))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def load(cls, file: str | Path) -> "Clone":
        clone = cls(RECIPES[Path(file).stem])
        clone.load_state_dict(torch.load(file))
        return clone

    def features(self, frames: Tensor, state: Tensor) -> Tensor:
        seen = [eye(frames[:, CAMERAS.index(camera)] / 64 - 2) for camera, eye in self.eyes.items()]
        return torch.cat([*seen, (state - self.state_mean) / self.state_std], 1)

    def denoise(self, features: Tensor, noisy: Tensor, angle: Tensor) -> Tensor:
        """`noisy` is cos(angle) × actions + sin(angle) × noise."""
        return self.head(torch.cat([features, noisy, angle.cos(), angle.sin()], 1))

    def loss(self, frames: Tensor, state: Tensor, actions: Tensor) -> Tensor:
        features = self.features(frames, state)
        if not self.recipe.is_diffusion:
            return F.mse_loss(self.head(features), actions)
        angle = torch.rand(len(actions), 1) * math.pi / 2
        noisy = angle.cos() * actions + angle.sin() * torch.randn_like(actions)
        return F.mse_loss(self.denoise(features, noisy, angle), actions)

    @torch.no_grad()
    def forward(self, frames: Tensor, state: Tensor) -> Tensor:
        features = self.features(frames, state)
        if not self.recipe.is_diffusion:
            return self.head(features).clamp(-1, 1)
        # DDIM, always from the same noise, so that the model and the simulator are given the very same policy.
        noisy = torch.randn(4 * PREDICTED, generator=torch.Generator().manual_seed(0)).repeat(len(state), 1)
        angles = torch.linspace(math.pi / 2, 0, DENOISING_STEPS + 1)
        for angle, next_angle in zip(angles, angles[1:]):
            actions = self.denoise(features, noisy, angle.expand(len(state), 1)).clamp(-1, 1)
            noise = (noisy - angle.cos() * actions) / angle.sin()
            noisy = next_angle.cos() * actions + next_angle.sin() * noise
        return noisy

    def act(self, frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
        actions = self(shrunk(torch.from_numpy(frames)[None]), torch.from_numpy(state).float()[None])
        return actions.view(PREDICTED, 4)[:CARRIED_OUT].numpy()


def examples(files: list[Path]) -> list[Tensor]:
    """Frames, states, and the actions that follow each. Past an episode's end, its last action is held."""
    episodes = []
    for file in files:
        episode = np.load(file)
        actions = torch.from_numpy(episode["actions"])
        frames = torch.from_numpy(np.stack([episode[camera][:-1] for camera in CAMERAS], 1)).movedim(-1, 2)
        rows = (torch.arange(len(actions))[:, None] + torch.arange(PREDICTED)).clamp_max(len(actions) - 1)
        episodes.append((shrunk(frames), torch.from_numpy(episode["state"][:-1]), actions[rows].flatten(1)))
    return [torch.cat(column) for column in zip(*episodes)]


def train(file: Path, demonstrations: list[Path]) -> None:
    """The policy that the file is named after."""
    recipe = RECIPES[file.stem]
    frames, states, actions = examples(demonstrations[:-VALIDATION][: recipe.demonstrations])
    torch.manual_seed(0)
    clone = Clone(recipe)
    clone.state_mean.copy_(states.mean(0))
    clone.state_std.copy_(states.std(0) + 1e-3)
    optimizer = torch.optim.AdamW(clone.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, recipe.steps, pct_start=0.1)
    for _ in range(recipe.steps):
        rows = torch.randint(len(actions), (32,))
        clone.loss(frames[rows], states[rows], actions[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with atomic(file) as temporary:
        torch.save(clone.state_dict(), temporary)


def validation_loss(file: Path, demonstrations: list[Path]) -> float:
    """The squared error of a policy's actions, which compares the two families."""
    frames, states, actions = examples(demonstrations[-VALIDATION:])
    return F.mse_loss(Clone.load(file)(frames, states), actions).item()
