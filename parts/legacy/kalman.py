"""The outcomes of a world model up to version 0.3.0, whose state was read back from predicted frames."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from model import Linear, SwiGLU, SwiGLUStack, zeroed
from parts.ctrlworld.conditioning import EVENTS, REACH, Conditioned, Shape, action_shape, per_view, with_presence
from support import ranks


def start_states(states: np.ndarray, rows: np.ndarray, args: Namespace) -> np.ndarray:
    """Its denoiser saw a state only in a window with no past, and only in half of those."""
    previous, current = rows[0, :2]
    is_start = previous == current or not args.num_history
    return states if is_start and current % 2 == 0 else states * np.float32(math.nan)


def count_facts(args: Namespace, shape: Shape) -> int:
    """A frame's state, its change, and the actions that led to it."""
    return 2 * max(1, shape["state_dim"]) + math.prod(action_shape(args, shape))


class BlindDynamics(nn.Module):
    """From a state and actions, the state's change. On little data it is far more exact than latents are."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.embed = Linear(inputs, width)
        self.blocks = SwiGLUStack(width, 2)
        self.head = zeroed(Linear(width, outputs))

    def forward(self, inputs: Tensor, context: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(inputs) + context))


class Kalman(Conditioned):
    """State, reward and success, read off the latents. States and rewards are standardised, and NaN where unknown.

    As in a Kalman filter, each number of the state is a blend of what the frame shows and of the last state moved on
    by the actions. So it can follow what no camera sees. Reward and success follow from that state, and from the
    frames too only if the state does not tell enough: with few successes to learn from, frames are learned by heart.
    Success and the end read no action or change: a demonstrator stops when done, and stopping is no success.
    """

    reads_frames: Tensor  # for each embodiment, 1 if they do
    weight_decay = 0.01
    is_blind = False  # for an agent that learns in the state's own dynamics

    def __init__(self, args: Namespace, shape: Shape) -> None:
        width = args.outcome_width
        super().__init__(args, shape, width)
        self.state_dim = max(1, shape["state_dim"])
        self.success_reads_motion = "success_reads_motion" in args.legacy
        numbers = shape["views"] * math.prod(shape["latent"])
        self.action_shape = action_shape(args, shape)
        self.latent_embed = Linear(2 * numbers + math.prod(self.action_shape), width)
        self.blocks = SwiGLUStack(width, 2)
        self.state_embed = Linear(2 * self.state_dim, width)
        self.state_block = SwiGLU(width, width, bias=True)
        self.state_head = zeroed(Linear(width, 3 * self.state_dim))
        self.register_buffer("reads_frames", torch.ones(self.embodiment_embed.num_embeddings))
        self.log_noise = nn.Parameter(torch.full((count_facts(args, shape),), -0.2))  # a tenth of ln σ
        self.task_embed = Linear(count_facts(args, shape), width)
        self.task_blocks = SwiGLUStack(width, 2)
        self.task_head = zeroed(Linear(width, 2))
        self.end_head = zeroed(Linear(width, 1)) if shape.get("ends") else None
        inputs = self.state_dim + math.prod(self.action_shape)
        self.dynamics = BlindDynamics(inputs, width, self.state_dim) if args.state_dynamics else None

    @property
    def sigmas(self) -> Tensor:
        """Of the noise on each fact that reward and success follow from. Less noise costs `information`.

        So what they do not depend on is drowned, and cannot be learned by heart (Alemi et al., arXiv 1612.00410).
        """
        return (10 * self.log_noise).exp()

    def information(self) -> Tensor:
        return F.softplus(-20 * self.log_noise).sum() / 2

    def forward(self, latents: Tensor, states: Tensor, actions: Tensor, batch: data.Batch) -> data.Batch:
        """As `Outcomes`, but it reads only the first state, and returns a "state" of its own."""
        if self.is_blind:
            return self.blind(states[:, 0], actions, batch)
        return self.filter(latents, actions, states[:, 0], batch)

    def filter(self, latents: Tensor, actions: Tensor, state: Tensor, batch: data.Batch) -> data.Batch:
        """From the current frame and n more, the n rows of actions that lead to those, and the current state (B, S).

        Returns the "state" (B, n, S), the "reward" (B, n) and the logits of "success" and of an "end" (B, n).
        """
        frames = latents.flatten(2)
        context = 5 * self.context(batch)  # it starts at zero, and one word in several has to count
        x = self.latent_embed(torch.cat([frames[:, 1:], frames.diff(dim=1), actions.flatten(2)], -1)) + context
        x = self.blocks(x)

        states = [state.nan_to_num()]
        for features in x.unbind(1):
            y = features + self.state_embed(with_presence(state))
            y = y + self.state_block(F.layer_norm(y, y.shape[-1:]))
            seen, change, trust = self.state_head(y).chunk(3, -1)
            state = torch.lerp(seen, states[-1] + change, trust.sigmoid() * state.isfinite())
            states.append(state)
        path = torch.stack(states, 1)

        reads_frames = batch["reads_frames"] if "reads_frames" in batch else self.reads_frames[batch["embodiment"]]
        gate = reads_frames[:, None, None]
        looks = self.latent_embed(F.pad(frames[:, 1:], (0, self.latent_embed.in_features - frames.shape[-1])))
        return self.judge(path, actions, context + x * gate, context + looks * gate, batch)

    def judge(self, path: Tensor, actions: Tensor, motion: Tensor, looks: Tensor, batch: data.Batch) -> data.Batch:
        """The outcomes along a path of states, with features of the frames' `motion`, and of their `looks` alone."""
        facts = torch.cat([path[:, 1:], path.diff(dim=1), actions.flatten(2)], -1)
        if "jitter" in batch:  # in training
            facts = facts.detach() + self.sigmas * batch["jitter"][:, : facts.shape[1]]
        facts = facts * (1 + self.sigmas**2).rsqrt()
        moving = still = self.task(facts, motion)
        if not self.success_reads_motion:
            still = self.task(F.pad(facts[..., : self.state_dim], (0, facts.shape[-1] - self.state_dim)), looks)
        predicted = {"state": path[:, 1:], "reward": self.task_head(moving)[..., 0]}
        predicted["success"] = self.task_head(still)[..., 1]
        if self.end_head:
            predicted["end"] = self.end_head(still)[..., 0]
        return predicted

    def moved(self, states: Tensor, actions: Tensor, batch: data.Batch) -> Tensor:
        """The state (B, n, S) that each of these leads to under its actions, with no frame to look at."""
        assert self.dynamics
        change = self.dynamics(torch.cat([states, actions.flatten(2)], -1), self.context(batch).detach())
        return (states + change).clamp(-REACH, REACH)  # far from the data it may grow without bound

    def blind(self, state: Tensor, actions: Tensor, batch: data.Batch) -> data.Batch:
        """As `filter`, from the state alone."""
        path = [state[:, None]]
        for row in actions.split(1, 1):
            path.append(self.moved(path[-1], row, batch))
        context = 5 * self.context(batch)
        return self.judge(torch.cat(path, 1), actions, context, context, batch)

    def task(self, facts: Tensor, features: Tensor) -> Tensor:
        return self.task_blocks(self.task_embed(facts) + features)

    def begin(self, frame: Tensor, given: Tensor, batch: data.Batch) -> Tensor:
        """The state (B, S) at a start, (B, 1, ...): what is `given`, and the rest as it looks."""
        no_actions = frame.new_zeros(len(frame), 1, *self.action_shape)
        unknown = torch.full_like(given, math.nan)
        seen = self.filter(torch.cat([frame, frame], 1), no_actions, unknown, batch)["state"][:, 0]
        return torch.where(given.isfinite(), given, seen)

    def augmented(self, sample: data.Sample, rng: np.random.Generator) -> data.Sample:
        """Frames get some noise, as imagined ones have. Half of the windows are given their first state."""
        return sample | {
            "noise": rng.uniform(0, 0.1) * rng.standard_normal(sample["latents"].shape, np.float32),
            "given": sample["state"][0] * (1 if rng.random() < 0.5 else math.nan),
            "reads_frames": np.float32(rng.random() < 0.5 or np.isnan(sample["state"]).all()),
            "jitter": rng.standard_normal((len(sample["state"]) - 1, len(self.log_noise)), np.float32),
        }

    def losses(self, batch: data.Batch) -> tuple[Tensor, Tensor]:
        """For each window, that of the state, and that of the rest."""
        latents = batch["latents"] + batch["noise"] * per_view(batch["views"])
        first = self.begin(latents[:, :1], batch["given"], batch)
        predicted = self.filter(latents, batch["actions"][:, 1:], first, batch)
        states = torch.cat([first[:, None], predicted["state"]], 1)

        def where_known(error: Callable[..., Tensor], guess: Tensor, truth: Tensor) -> Tensor:
            return (error(guess, truth.nan_to_num(0, 0, 0), reduction="none") * truth.isfinite()).flatten(1).mean(1)

        state_error = partial(F.smooth_l1_loss, beta=0.02)
        state = where_known(state_error, states, batch["state"])
        if self.dynamics:
            before = batch["state"][:, :-1]
            after = torch.where(before.isfinite(), batch["state"][:, 1:], math.nan)
            state = state + where_known(
                state_error, self.moved(before.nan_to_num(), batch["actions"][:, 1:], batch), after
            )
        task = where_known(F.mse_loss, predicted["reward"], batch["reward"][:, 1:])
        for name in EVENTS:
            if name in predicted:
                task = task + where_known(F.binary_cross_entropy_with_logits, predicted[name], batch[name][:, 1:])
        return state, task * batch["weight"]

    def loss(self, batch: data.Batch) -> Tensor:
        state_loss, task_loss = self.losses(batch)
        return (state_loss + task_loss).mean() + 5e-4 * self.information()

    @torch.no_grad()
    def choose_inputs(self, held_out: Iterable[data.Batch]) -> None:
        """For each embodiment, whether the frames add to the state, by the loss on held-out windows."""
        gain = torch.zeros_like(self.reads_frames)
        for batch in held_out:
            ones = torch.ones_like(batch["reads_frames"])
            _, without = self.losses(batch | {"reads_frames": 0 * ones})
            _, with_frames = self.losses(batch | {"reads_frames": ones})
            has_no_state = batch["state"].isnan().flatten(1).all(1)
            gain.index_add_(0, batch["embodiment"], torch.where(has_no_state, 1, without - with_frames))
        gain = ranks.mean(gain)
        self.reads_frames.copy_(torch.where(gain == 0, self.reads_frames, gain > 0))
