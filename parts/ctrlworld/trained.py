"""A checkpoint's networks, ready to run, and the steps that an episode takes through them. None holds an episode."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

import data
from parts.ctrlworld import success
from parts.ctrlworld.conditioning import (
    EVENTS,
    Shape,
    action_shape,
    has_dynamics,
    scale_actions,
    scale_state,
    state_columns,
)
from parts.ctrlworld.drawing import Drawer, size_for
from parts.ctrlworld.outcomes import make_outcomes
from parts.legacy import rest
from parts.legacy.kalman import Kalman
from parts.robots.embodiments import Embodiment, state_width, turning
from sources import fit_all
from support import checkpoints, ranks
from support.checkpoints import Checkpoint
from support.errors import require
from support.frozen import codecs, text
from support.storage.files import digest

Rollout = Callable[..., tuple[Tensor, Tensor, data.Batch]]  # the trainer's `rollout`


class Trained:
    def __init__(
        self,
        saved: Checkpoint,
        make_denoiser: Callable[..., Any],
        rollout: Rollout,
        device: torch.device,
        vae: str | None = None,
        text_encoder: str | None = None,
        size: int = 0,
    ) -> None:
        self.args = Namespace(**saved.args)
        if "damping" in saved.extra:
            self.args.legacy = self.args.legacy | {"damping": saved.extra["damping"]}
        self.device = device
        self.rollout = rollout
        self.embodiments: dict[str, Embodiment] = saved.extra["embodiments"]
        self.shape: Shape = saved.extra["shape"]

        self.codec = codecs.codec_from(saved.extra["codec"], device, vae, came_in=saved.path)
        require(self.codec.decodes, "this model was trained on a dataset's own latents, so it has no pixels")
        drawing = saved.extra.get("drawing", {"size": self.codec.size, "camera": None, "kept": None})
        height, width = size_for(size, drawing["camera"], self.codec) if size else drawing["size"]
        self.drawer = Drawer(self.args, self.codec, drawing["kept"], (height, width))
        self.text = None
        if self.shape["text_width"]:
            before = saved.identity["text encoder"]
            self.text = text.TextEncoder(text_encoder or self.args.text_encoder, device, before)
            require(before == self.text.identity, f"the text encoder was {before}, now {self.text.identity}")

        self.denoiser = make_denoiser(self.args, self.shape).to(device).eval()
        checkpoints.load_weights(self.denoiser, saved.extra.get("ema") or saved.model, "the checkpoint")
        self.latent_identity = digest([self.codec.identity, self.denoiser.mean.tolist(), self.denoiser.std.tolist()])
        self.outcomes = None
        if "outcomes" in saved.extra:
            self.outcomes = make_outcomes(self.args, self.shape).to(device).eval().requires_grad_(False)
            checkpoints.load_weights(self.outcomes, saved.extra["outcomes"], "the checkpoint")
        self.kalman = self.outcomes if isinstance(self.outcomes, Kalman) else None  # only a stored model has one
        self.labels = success.load(saved, self.args, self.shape, self.latent_identity, device)  # from `run.sh label`

        scores = saved.progress.eval
        self.loses_to_copying = scores.get("psnr", 0) < scores.get("psnr_copy", 0) - 0.5
        self.chosen_on_held_out = ["best.pt"] if saved.path and saved.path.name == "best.pt" else []
        if "outcomes_chosen_on_held_out" in scores:
            self.chosen_on_held_out.append("whether outcomes are read from the frames")


class Robot:
    """A trained model as one embodiment has it. Latents and states are standardised, and actions are scaled.

    A batch of episodes is the `past` that the trainer's `rollout` describes, with:

    frame   (B, 1, V, C, h, w) the current one
    state   (B, S) the current one, with zeros for what is unknown
    """

    def __init__(self, trained: Trained, name: str | None = None) -> None:
        self.trained = trained
        self.name = name or next(iter(trained.embodiments))
        known = list(trained.embodiments)
        require(self.name in known, f"{self.name} is not one of this model's embodiments: {known}")
        self.embodiment = trained.embodiments[self.name]
        self.cameras = self.embodiment["cameras"]
        self.action_dim = len(self.embodiment["low"])
        self.actions_per_latent = self.embodiment["action_count"]
        has_state = has_dynamics(trained.args, trained.shape) or trained.kalman
        self.state_dim = state_width(self.embodiment) if has_state else 0

    @property
    def predicts(self) -> list[str]:
        names = ["state"] if self.state_dim else []
        names += [name for name in ("reward", *EVENTS) if self.trained.outcomes and name in self.embodiment]
        return [*names, "success"] if self.labels and "success" not in names else names

    @property
    def labels(self) -> success.Labels | None:
        """What `run.sh label` has fitted for it, which replaces the data's own success."""
        labels = self.trained.labels
        return labels if labels and self.name in labels.embodiments else None

    # ----------------------------------------------------------------------------------- between raw units and its own

    def conditions(self, instructions: list[str]) -> data.Batch:
        """What the networks take beside frames and actions."""
        trained = self.trained
        vectors = trained.text(instructions) if trained.text else [text.hashed_words(own) for own in instructions]
        views = np.arange(trained.shape["views"]) < len(self.cameras)
        columns = state_columns(self.embodiment, trained.shape)
        shared = {"views": views, "state_columns": columns, "skip": 1, "embodiment": self.embodiment["id"]}
        samples = [shared | {"text": row} for row in vectors]
        return data.to_device(data.collate(samples), trained.device)

    def encode(self, frames: Any) -> Tensor:
        """Frames (B, V, 3, H, W) of any size → the codec's latents (B, 1, V, C, h, w)."""
        trained = self.trained
        views = len(self.cameras)
        require(np.ndim(frames) == 5 and frames.shape[1] == views, f"reset takes frames (B, {views}, 3, H, W)")
        pixels = fit_all(frames, *trained.codec.size, trained.args.fit).to(trained.device)
        latents = trained.codec.encode(rearrange(pixels, "b v c h w -> (b v) 1 c h w"))
        return rearrange(latents, "(b v) 1 c h w -> b 1 v c h w", v=views)

    def standardised(self, latents: Tensor | np.ndarray) -> Tensor:
        """The codec's latents (B, T, V, C, h, w), with the views that pad them."""
        latents = torch.as_tensor(latents).to(self.trained.device)
        views = torch.arange(self.trained.shape["views"], device=latents.device) < latents.shape[2]
        padded = F.pad(latents, (0, 0, 0, 0, 0, 0, 0, len(views) - latents.shape[2]))
        return self.trained.denoiser.standardise(padded, views[None])

    def scaled(self, actions: np.ndarray) -> Tensor:
        """Raw (B, n × actions_per_latent, A) → (B, n, actions a frame, ...)."""
        trained = self.trained
        by_frame = np.reshape(actions, (len(actions), -1, self.actions_per_latent, self.action_dim))
        scaled = scale_actions(by_frame, self.embodiment, trained.args, trained.shape)
        return torch.from_numpy(scaled).to(trained.device)

    def widened(self, actions: Tensor) -> Tensor:
        """An actor's (B, actions_per_latent, A) → (B, 1, ...), as `scaled` has them, with their gradient."""
        if columns := turning(self.embodiment):
            phases = math.pi * actions[..., columns]
            actions = actions.index_copy(2, torch.tensor(columns, device=actions.device), phases.sin())
            actions = torch.cat([actions, phases.cos()], 2)
        rows, width = action_shape(self.trained.args, self.trained.shape)
        return F.pad(actions, (0, width - actions.shape[2], 0, rows - actions.shape[1]))[:, None]

    def scaled_state(self, state: Any, count: int) -> Tensor:
        """Raw (count, S), or None for one that is unknown."""
        raw = np.full((count, self.state_dim), np.nan)
        if state is not None:
            require(self.state_dim, "this model takes no state: it was trained without one")
            raw = torch.as_tensor(state).detach().cpu().double().numpy()
            wanted = (count, self.state_dim)
            require(raw.shape == wanted, f"state must have the shape {wanted}, not {raw.shape}")
            require(not np.isinf(raw).any(), "state has an infinite number: give NaN for one that is unknown")
        return torch.from_numpy(scale_state(raw, self.embodiment, self.trained.shape)).to(self.trained.device)

    def recorded_states(self, window: data.Window, rows: Any) -> Tensor:
        """Those of an episode's rows, standardised, with NaN for what it lacks or the model does not take."""
        raw = window.cache.state(window.episode)[rows]
        scaled = scale_state(raw if self.state_dim else raw[..., :0], self.embodiment, self.trained.shape)
        return torch.from_numpy(scaled).to(self.trained.device)

    def raw_state(self, state: Tensor) -> Tensor:
        mean, deviation = state.new_tensor(self.embodiment["state"])
        return state[..., : self.state_dim] * deviation + mean

    # ------------------------------------------------------------------------------------------------------- episodes

    def start(self, latents: Tensor, states: Tensor, instructions: list[str], pose: np.ndarray | None) -> data.Batch:
        """Episodes whose last frames have these `latents` and `states` (B, T, ...). The model estimates unknown states.

        `pose` is the raw action (B, A) that led to the last frame.
        """
        trained = self.trained
        count, length = latents.shape[:2]
        resting = rest.entries(self.embodiment, trained.args, trained.shape)
        acted = latents.new_full((count, 1, *action_shape(trained.args, trained.shape)), math.nan)
        if pose is not None:  # then the first action shows how far the robot has to go
            resting["motion"] = np.float32(1)
            acted = self.scaled(pose[:, None].repeat(self.actions_per_latent, 1))
        episodes = self.conditions(instructions) | data.to_device(data.collate([resting] * count), trained.device)
        episodes |= {"latents": latents, "frame": latents[:, -1:]}
        episodes |= {"actions": acted.expand(-1, length, -1, -1)}
        episodes["last_states"] = states[:, [max(0, length - 2), -1]]
        episodes = self.with_state(episodes)
        if trained.kalman:
            episodes["state"] = trained.kalman.begin(episodes["frame"], states[:, -1], episodes)
            episodes["last_states"] = episodes["last_states"] * (1 if length == 1 else math.nan)
        return episodes

    def with_state(self, episodes: data.Batch) -> data.Batch:
        """A rollout of no actions only estimates what is unknown of the state."""
        trained = self.trained
        *_, episodes = trained.rollout(trained.denoiser, episodes, episodes["actions"][:, :0], trained.args)
        return episodes | {"state": episodes["last_states"][:, -1].nan_to_num()}

    def observe(self, episodes: data.Batch, frame: Tensor, actions: Tensor) -> data.Batch:
        """The episodes after a true `frame` that these actions led to, with the state that the frames so far show."""
        if kalman := self.trained.kalman:
            outcomes = kalman.filter(torch.cat([episodes["frame"], frame], 1), actions, episodes["state"], episodes)
            return episodes | {"frame": frame, "state": outcomes["state"][:, 0]}
        later = {"frame": frame, "last_states": episodes["last_states"] * math.nan}
        later["latents"] = torch.cat([episodes["latents"], frame], 1)
        later["actions"] = torch.cat(
            [torch.where(episodes["actions"].isnan(), actions, episodes["actions"]), actions], 1
        )
        return self.with_state(episodes | later)

    def imagine(
        self, episodes: data.Batch, actions: Tensor, ends_chunk: bool = False
    ) -> tuple[Tensor, Tensor, data.Batch]:
        """The frames and the states that the actions lead to, and the episodes after them."""
        trained = self.trained
        is_exact = ranks.is_laptop(trained.device) or torch.is_grad_enabled()  # a gradient has no loss scale here
        with ranks.autocast(trained.device, "fp32" if is_exact else trained.args.precision):
            return trained.rollout(trained.denoiser, episodes, actions, trained.args, ends_chunk)

    def outcomes(self, episodes: data.Batch, frames: Tensor, states: Tensor, actions: Tensor) -> data.Batch:
        """Each (B, n, ...), in the frames and the states that were imagined from these episodes."""
        trained = self.trained
        outcomes = {"state": states}
        if trained.outcomes:
            first = episodes["state"] if trained.kalman else episodes["last_states"][:, -1]
            path = torch.cat([episodes["frame"], frames], 1)
            outcomes |= trained.outcomes(path, torch.cat([first[:, None], states], 1), actions, episodes)
        if labels := self.labels:
            known = torch.where(episodes["state_columns"][:, None], outcomes["state"], math.nan)
            outcomes["success"] = labels.network.events(frames, known, episodes)["success"]
        return outcomes

    def advance(self, episodes: data.Batch, actions: Tensor) -> tuple[Tensor, data.Batch, data.Batch]:
        """The current frame and those that the actions lead to, their outcomes, and the episodes after them."""
        frames, states, later = self.imagine(episodes, actions)
        outcomes = self.outcomes(episodes, frames, states, actions)
        path = torch.cat([episodes["frame"], frames], 1)
        return path, outcomes, later | {"frame": path[:, -1:], "state": outcomes["state"][:, -1].nan_to_num()}


def replaced(episodes: data.Batch, fresh: data.Batch, is_replaced: Tensor) -> data.Batch:
    """Two batches of one size, mixed row by row. A fresh past that is shorter repeats its first frame."""
    mixed = {}
    for name, ours in episodes.items():
        theirs = fresh[name]
        if theirs.shape != ours.shape:
            theirs = theirs[:, [max(0, row) for row in range(theirs.shape[1] - ours.shape[1], theirs.shape[1])]]
        mixed[name] = torch.where(is_replaced.view(-1, *[1] * (ours.ndim - 1)), theirs, ours.detach())
    return mixed
