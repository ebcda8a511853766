"""The body of `WorldModel`: a trained model as a batch of simulators, in pixels and raw action units."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import data
from parts.ctrlworld.drawing import decode_views
from parts.ctrlworld.trained import Robot, Rollout, Trained, replaced
from parts.robots import discrete
from sources import fit_all
from support import checkpoints, ranks
from support.errors import require
from support.frozen import codecs
from support.storage import scripts

OTHER_UNITS = 10  # deviations from the mean


class Simulator:
    """A subclass gives it a trainer's network and rollout."""

    _kind = "ctrlworld"
    _make_denoiser: Callable[..., Any]
    _rollout: Rollout
    novelty = None  # no measure of it has predicted the model's error well
    worst_novelty = None

    def __init__(self, trained: Trained, embodiment: str | None = None) -> None:
        self.trained = trained
        self.size = trained.drawer.size
        self._choose(embodiment)

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | torch.device = "cpu",
        vae: str | None = None,
        text_encoder: str | None = None,
        script: scripts.Choice = None,
        size: int = 0,
    ) -> Self:
        """A copy's checkpoint gets the copy's code. `vae`, `text_encoder` and `script` say where those have moved.

        `size` is the height of its pictures, up to the camera's own.
        """
        saved = checkpoints.load(path, cls._kind)
        with scripts.preferring(script):
            own = scripts.find_class(saved, "WorldModel") if cls is Simulator else scripts.class_for(cls, saved)
            device = ranks.pick_device(str(device))
            return own(Trained(saved, own._make_denoiser, own._rollout, device, vae, text_encoder, size))

    def __reduce__(self) -> tuple[Any, ...]:
        return scripts.pickled(self)

    def _choose(self, embodiment: str | None) -> None:
        self.robot = Robot(self.trained, embodiment)
        self.cameras = self.robot.cameras
        self.action_dim = self.robot.action_dim
        self.action_choices = self.robot.embodiment.get("choices")  # None, unless the actions are discrete
        self.actions_per_latent = self.robot.actions_per_latent
        self.outcomes: dict[str, Tensor] = {}  # for each latent of the last step, (B, n, ...)
        self.state: Tensor | None = None
        self.reward: Tensor | None = None  # of the last step: its rewards' sum, or with none in the data its success
        self.success: Tensor | None = None  # the highest probability, among the last step's frames, of a done task
        self.end: Tensor | None = None  # and of the world's having ended the episode
        self._episodes: data.Batch = {}

    def _keep(self, episodes: data.Batch) -> None:
        self._episodes = episodes
        self.state = self.robot.raw_state(episodes["state"]) if self.robot.state_dim else None

    @property
    def latents(self) -> Tensor:
        """Of the current frames, (B, V, C, h, w), as `encode` gives them."""
        require(self._episodes, "call reset first")
        return self.trained.denoiser.unstandardise(self._episodes["frame"])[:, 0, : len(self.cameras)]

    @torch.no_grad()
    def encode(self, frames: Any) -> Tensor:
        """Frames (B, V, 3, H, W) of any size → the codec's latents (B, V, C, h, w)."""
        return self.robot.encode(frames)[:, 0].float()

    @torch.no_grad()
    def reset(
        self,
        frames: Any,
        instruction: str | list[str] = "",
        embodiment: str | None = None,
        pose: Any = None,
        seed: int = 0,
        state: Any = None,
    ) -> None:
        """Start from frames of any size, channels first or last. svd wants the robot's `pose` (B, A) in them too.

        `state` is (B, S), in raw units. Without it, or where it is NaN, the model estimates it from the frames.
        """
        self._choose(embodiment)
        robot = self.robot
        latents = robot.encode(frames)
        count = len(latents)
        texts = [instruction] * count if isinstance(instruction, str) else instruction
        require(len(texts) == count, f"there are {len(texts)} instructions for {count} episodes")
        if pose is not None:
            pose = np.asarray(pose)
            require(pose.shape == (count, self.action_dim), f"pose must be ({count}, {self.action_dim})")

        states = robot.scaled_state(state, count)
        require(
            (states.abs() > OTHER_UNITS).sum() <= states.isfinite().sum() / 2,
            f"most of this state's numbers are over {OTHER_UNITS} standard deviations from those that the model was "
            "trained on. Give it in the units of the training data, or leave it out",
        )

        episodes = robot.start(robot.standardised(latents), states[:, None], texts, pose)
        episodes["seed"] = torch.from_numpy(np.random.default_rng(seed).integers(2**31, size=count)).to(latents.device)
        episodes["start_frame"] = fit_all(frames, *self.size, self.trained.args.fit).to(latents.device)[:, None] / 255
        episodes["decoded_start"] = decode_views(self.trained.codec, latents)
        self._lead_ins = list(latents)  # for Wan's decoder
        self._keep(episodes)

    @torch.no_grad()
    def restart(self, rows: list[int], *starts: Any, **options: Any) -> None:
        """Reset only these episodes of the batch. The other arguments are `reset`'s, for as many starts as rows."""
        require(self._episodes, "call reset before restart")
        trained = self.trained
        fresh = type(self)(trained)
        fresh.reset(*starts, **options)
        require(len(fresh._lead_ins) == len(rows), f"there are {len(fresh._lead_ins)} frames for {len(rows)} rows")
        require(fresh.robot.name == self.robot.name, "the episodes of a batch share one embodiment")

        no_actions = self._episodes["actions"][:, :0]
        *_, episodes = trained.rollout(trained.denoiser, self._episodes, no_actions, trained.args, ends_chunk=True)
        places = torch.full((len(self._lead_ins),), -1)  # of each row among the fresh episodes
        places[rows] = torch.arange(len(rows))
        places = places.to(trained.device)
        self._keep(replaced(episodes, {name: value[places] for name, value in fresh._episodes.items()}, places >= 0))
        for row, lead_in in zip(rows, fresh._lead_ins):
            self._lead_ins[row] = lead_in

    @torch.no_grad()
    def step(self, actions: Any, decode: bool = True) -> Tensor:
        """The frames that these actions lead to: one for each `actions_per_latent` of them (Wan's VAE gives four).

        Without `decode` it returns their latents, which is much quicker where nobody looks.
        """
        scaled = self.robot.scaled(self._checked(actions))
        path, outcomes, episodes = self.robot.advance(self._episodes, scaled)
        self._report(outcomes)
        self._keep(episodes)
        latents = self.trained.denoiser.unstandardise(path)[:, :, : len(self.cameras)]
        if not decode:
            return latents[:, 1:]
        starts = episodes["start_frame"], episodes["decoded_start"], episodes["embodiment"]
        return self.trained.drawer(self._decode(latents), latents[:, 1:], *starts).mul(255).round().byte()

    def _checked(self, actions: Any) -> np.ndarray:
        require(self._episodes, "call reset before step")
        count = len(self._lead_ins)
        raw = torch.as_tensor(actions).detach().float().cpu().numpy()
        fits = raw.ndim == 3 and len(raw) == count and raw.shape[2] == self.action_dim
        fits = fits and raw.shape[1] > 0 and raw.shape[1] % self.actions_per_latent == 0
        wanted = f"({count}, n × {self.actions_per_latent}, {self.action_dim})"
        require(fits and np.isfinite(raw).all(), f"step takes finite actions {wanted}, not {raw.shape}")
        if self.action_choices:
            are_known = discrete.are_among([raw], np.array(self.action_choices, np.float32))
            require(are_known, f"this model's actions are discrete, and each must be one of {self.action_choices}")
        return raw

    def _report(self, outcomes: data.Batch) -> None:
        """A step's outcomes, in raw units."""
        predicts = self.robot.predicts
        self.outcomes = {}
        if "state" in predicts:
            self.outcomes["state"] = self.robot.raw_state(outcomes["state"])
        if "success" in predicts:
            self.outcomes["success"] = outcomes["success"].sigmoid()
            self.success = self.outcomes["success"].amax(1)
            self.reward = self.success
        if "end" in predicts:
            self.outcomes["end"] = outcomes["end"].sigmoid()
            self.end = self.outcomes["end"].amax(1)
        if "reward" in predicts:
            mean, deviation = self.robot.embodiment["reward"]
            self.outcomes["reward"] = outcomes["reward"] * deviation + mean
            self.reward = self.outcomes["reward"].sum(1)

    def _decode(self, latents: Tensor) -> Tensor:
        """The frames after the first of these."""
        codec = self.trained.codec
        if codec.time_factor == 1:
            return decode_views(codec, latents[:, :1], latents[:, 1:])
        frames = decode_views(codec, self._lead_ins, latents[:, 1:])
        seen = [torch.cat(parts) for parts in zip(self._lead_ins, latents[:, 1:])]
        self._lead_ins = [own[codecs.lead_in(len(own))] for own in seen]
        return frames
