"""The library's types. A type checker cannot follow the imports that flatworld.py redirects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

__version__: str

@dataclass
class Episode:
    name: str
    cameras: list[str]
    fps: float
    frames: np.ndarray
    actions: np.ndarray | None
    state: np.ndarray | None
    reward: np.ndarray | None
    success: bool | None
    instruction: str

def episodes(
    path: str | PathLike[str],
    split: Literal["train", "val", "all"] = "train",
    size: int | tuple[int, int] | None = None,
    stride: int = 1,
    **options: Any,
) -> Iterator[Episode]: ...

class WorldModel:
    size: tuple[int, int]
    cameras: list[str]
    action_dim: int
    actions_per_latent: int
    action_choices: list[list[float]] | None
    state: Tensor | None
    reward: Tensor | None
    success: Tensor | None
    end: Tensor | None
    outcomes: dict[str, Tensor]
    novelty: None
    worst_novelty: None
    trained: Any
    robot: Any
    @property
    def latents(self) -> Tensor: ...
    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | torch.device = "cpu",
        vae: str | None = None,
        text_encoder: str | None = None,
        script: str | Path | Sequence[str | Path] | None = None,
        size: int = 0,
    ) -> Self: ...
    def encode(self, frames: Any) -> Tensor: ...
    def reset(
        self,
        frames: Any,
        instruction: str | list[str] = "",
        embodiment: str | None = None,
        pose: Any = None,
        seed: int = 0,
        state: Any = None,
    ) -> None: ...
    def restart(self, rows: list[int], *starts: Any, **options: Any) -> None: ...
    def step(self, actions: Any, decode: bool = True) -> Tensor: ...

class Tokenizer(nn.Module):
    latent_shape: tuple[int, int, int]
    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu", script: Any = None) -> Tokenizer: ...
    def encode(self, clips: Tensor) -> Tensor: ...
    def decode(self, latents: Tensor) -> Tensor: ...

class JEPA(nn.Module):
    @property
    def frameskip(self) -> int: ...
    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu", script: Any = None) -> JEPA: ...
    def encode(self, pixels: Tensor) -> Tensor: ...
    def get_cost(self, info: dict[str, Any], candidates: Tensor) -> Tensor: ...
    def plan(self, frame: Any, goal: Any, seed: int = 0) -> np.ndarray: ...
