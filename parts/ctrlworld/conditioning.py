"""What all of a world model's networks take: the data's shape, scaled actions, the robot and the text.

Latents are (B, T, V, C, h, w): windows, frames, views, channels, rows and columns. An action has A numbers.
"""

from argparse import Namespace
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

import data
from model import Linear, zeroed
from parts.robots.embodiments import Embodiment, scaled_actions, standardised, state_width
from support.frozen import text

EVENTS = ("success", "end")
REACH = 100  # deviations from the mean, beyond which no state is predicted


class Roles(TypedDict):
    """What an embodiment's keypoints (V, N) and the columns of its state (S,) belong to. objects.py finds that."""

    objects: list[list[bool]]
    moved: list[list[bool]]  # those objects that the robot moves, and not a goal or an obstacle
    robot: list[list[bool]]  # none, if the state tells where the robot is
    robot_columns: list[bool]  # without those of idle joints


class Shape(TypedDict):
    """What the data decide about the network. Datasets with fewer views or actions are padded to it."""

    views: int
    latent: list[int]  # (C, h, w)
    latent_scale: float  # by which the codec multiplied its latents
    action_count: int  # actions that lead to one latent
    action_dim: int
    text_width: int  # of the frozen encoder's vectors; 0 for hashed words
    embodiments: int
    state_dim: NotRequired[int]
    ends: NotRequired[bool]  # whether any episode is terminated
    roles: NotRequired[list[Roles | None]]  # by embodiment's id, if objects have a network of their own
    unet: NotRequired[dict[str, Any]]  # svd's configuration, so that a checkpoint loads without the pretrained folder


def per_window(values: Tensor) -> Tensor:
    """(B,) → a shape that broadcasts over latents."""
    return values.view(-1, 1, 1, 1, 1, 1)


def per_view(values: Tensor) -> Tensor:
    """(B, V) → a shape that broadcasts over latents."""
    return values[:, None, :, None, None, None]


def with_presence(state: Tensor, limit: float = 10) -> Tensor:
    """(..., S), with NaN for what is unknown → (..., 2S): the numbers, and which of them are known."""
    return torch.cat([state.nan_to_num().clamp(-limit, limit), state.isfinite()], -1)


def has_dynamics(args: Namespace, shape: Shape) -> bool:
    """Whether the model predicts the robot's state along with the latents."""
    return bool(shape.get("state_dim") and args.state_dynamics and "kalman" not in args.legacy)


def state_columns(embodiment: Embodiment, shape: Shape) -> np.ndarray:
    """(S,): which numbers are this robot's, and do not only pad its state."""
    return np.arange(max(1, shape.get("state_dim", 0))) < state_width(embodiment)


def action_shape(args: Namespace, shape: Shape) -> tuple[int, int]:
    """Of what leads to one frame: all its actions, or for svd the last pose."""
    return 1 if args.backbone == "svd" else args.max_skip * shape["action_count"], shape["action_dim"]


def scale_actions(actions: np.ndarray, embodiment: Embodiment, args: Namespace, shape: Shape) -> np.ndarray:
    """Raw (..., actions that led to the frame, A) → what the backbone takes: all of them, or for svd the last pose."""
    scaled = scaled_actions(actions, embodiment)
    return data.pad_to(scaled[..., -1:, :] if args.backbone == "svd" else scaled, *action_shape(args, shape))


def scale_state(state: np.ndarray, embodiment: Embodiment, shape: Shape) -> np.ndarray:
    """Raw (..., S) → standardised, and as wide as the widest embodiment's. NaN stands for what is unknown."""
    scaled = np.full((*state.shape[:-1], max(1, shape.get("state_dim", 0))), np.nan, np.float32)
    if state.shape[-1] == state_width(embodiment) > 0:
        mean, deviation = embodiment["state"]
        scaled[..., : len(mean)] = standardised(state, mean, deviation)
    return scaled


class Conditioned(nn.Module):
    """A network that knows which robot it has, and what the instruction is."""

    def __init__(self, args: Namespace, shape: Shape, cond_width: int, reads_text: bool = True) -> None:
        super().__init__()
        self.embodiment_embed = nn.Embedding(max(16, shape["embodiments"]), cond_width)
        nn.init.zeros_(self.embodiment_embed.weight)
        self.text_cond = args.text_cond and reads_text
        text_width = shape["text_width"]
        if self.text_cond and not text_width:
            self.text_embed: nn.Module = nn.EmbeddingBag(text.BUCKETS, cond_width, mode="mean", padding_idx=0)
            nn.init.zeros_(self.text_embed.weight)  # so that an unseen word means nothing
        elif self.text_cond and (args.backbone != "svd" or cond_width % text_width):
            self.text_embed = zeroed(Linear(text_width, cond_width))

    def embed_text(self, instruction: Tensor) -> Tensor:
        """Ids of hashed words (B, L), or a frozen encoder's vectors (B, text_width) → (B, D)."""
        if hasattr(self, "text_embed"):
            return self.text_embed(instruction)
        return instruction.tile(self.embodiment_embed.embedding_dim // instruction.shape[1])  # as published

    def context(self, batch: data.Batch) -> Tensor:
        """(B, 1, D): what all the frames of a window share."""
        vector = self.embodiment_embed(batch["embodiment"])
        if self.text_cond:
            vector = vector + self.embed_text(batch["text"])
        return vector[:, None]


def with_skip(actions: Tensor, batch: data.Batch) -> Tensor:
    """Actions (B, ...) as one row each, whose last number tells how many frames a step skips."""
    return torch.cat([actions.flatten(1), batch["skip"][:, None] - 1.0], 1)


def roles_of(embodiment: Embodiment, shape: Shape) -> Roles | None:
    return shape["roles"][embodiment["id"]] if "roles" in shape else None


def role_masks(shape: Shape, role: Literal["objects", "moved", "robot"]) -> Tensor:
    """(embodiments, X): which numbers of a `flat` frame and state have this role."""
    latents = torch.zeros(shape["embodiments"], shape["views"], *shape["latent"], dtype=torch.bool)
    states = torch.zeros(shape["embodiments"], max(1, shape.get("state_dim", 0)), dtype=torch.bool)
    for number, roles in enumerate(shape.get("roles", [])):
        if roles:
            latents[number] = torch.tensor(roles[role])[:, None, None]
            states[number] = torch.tensor(roles["robot_columns"]) & (role == "robot")
    return flat(latents, states)


def flat(latents: Tensor, states: Tensor) -> Tensor:
    """(..., V, C, h, w) and (..., S) → (..., X)."""
    return torch.cat([latents.flatten(-4), states], -1)


def unflat(numbers: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """(..., X) → latents in the shape of those, and states."""
    count = like.shape[-4:].numel()
    return numbers[..., :count].reshape(like.shape), numbers[..., count:]
