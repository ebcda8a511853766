"""State, reward, success and an episode's end: a small network that reads them off the latents, and its fitting."""

import math
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from model import Linear, SwiGLU, SwiGLUStack, zeroed
from optim import MuonAdamW, cosine
from parts.ctrlworld.conditioning import Conditioned, Shape, action_shape, per_view, with_presence
from parts.ctrlworld.inputs import Inputs
from parts.ctrlworld.reader import Reader
from parts.robots.embodiments import has_outcomes
from support import checkpoints, metrics, ranks
from support.checkpoints import Checkpoint
from support.logger import say
from support.run import Run
from support.stop import StopRequest

OUTCOME_FRAMES = 9  # in a window that the outcomes are fitted on
REACH = 100  # deviations from the mean, of a state that is imagined blind
EVENTS = ("success", "end")


def count_facts(args: Namespace, shape: Shape) -> int:
    """A frame's state, its change, and the actions that led to it."""
    return 2 * max(1, shape["state_dim"]) + math.prod(action_shape(args, shape))


class Dynamics(nn.Module):
    """From a state and actions, the state's change. On little data it is far more exact than latents are."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.embed = Linear(inputs, width)
        self.blocks = SwiGLUStack(width, 2)
        self.head = zeroed(Linear(width, outputs))

    def forward(self, inputs: Tensor, context: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(inputs) + context))


class Outcomes(Conditioned):
    """State, reward and success, read off the latents. States and rewards are standardised, and NaN where unknown.

    As in a Kalman filter, each number of the state is a blend of what the frame shows and of the last state moved on
    by the actions. So it can follow what no camera sees. Reward and success follow from that state, and from the
    frames too only if the state does not tell enough: with few successes to learn from, frames are learned by heart.
    Success and the end read no action or change: a demonstrator stops when done, and stopping is no success.
    """

    reads_frames: Tensor  # for each embodiment, 1 if they do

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
        self.dynamics = Dynamics(inputs, width, self.state_dim) if args.state_dynamics else None

    @property
    def sigmas(self) -> Tensor:
        """Of the noise on each fact that reward and success follow from. Less noise costs `information`.

        So what they do not depend on is drowned, and cannot be learned by heart (Alemi et al., arXiv 1612.00410).
        """
        return (10 * self.log_noise).exp()

    def information(self) -> Tensor:
        return F.softplus(-20 * self.log_noise).sum() / 2

    def forward(self, latents: Tensor, actions: Tensor, state: Tensor, batch: data.Batch) -> dict[str, Tensor]:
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
        """As `forward`, from the state alone."""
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
        seen = self(torch.cat([frame, frame], 1), no_actions, torch.full_like(given, math.nan), batch)["state"][:, 0]
        return torch.where(given.isfinite(), given, seen)


def read_outcomes(reader: Reader, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """Frames with some noise, as imagined ones have. Half of the windows are given their first state."""
    frames = window.start + np.arange(OUTCOME_FRAMES)
    sample = reader.rows(window, np.minimum(frames, window.end - 1)) | reader.labels(window, frames)
    return sample | {
        "noise": rng.uniform(0, 0.1) * rng.standard_normal(sample["latents"].shape, np.float32),
        "given": sample["state"][0] * (1 if rng.random() < 0.5 else math.nan),
        "reads_frames": np.float32(rng.random() < 0.5 or np.isnan(sample["state"]).all()),
        "jitter": rng.standard_normal((OUTCOME_FRAMES - 1, count_facts(reader.args, reader.shape)), np.float32),
        "weight": np.float32(1),
    }


def outcome_losses(outcomes: Outcomes, model: Any, batch: data.Batch) -> tuple[Tensor, Tensor]:
    """For each window, that of the state, and that of the rest."""
    latents = model.standardise(batch["latents"], batch["views"]) + batch["noise"] * per_view(batch["views"])
    first = outcomes.begin(latents[:, :1], batch["given"], batch)
    predicted = outcomes(latents, batch["actions"][:, 1:], first, batch)
    states = torch.cat([first[:, None], predicted["state"]], 1)

    def where_known(error: Callable[..., Tensor], guess: Tensor, truth: Tensor) -> Tensor:
        return (error(guess, truth.nan_to_num(0, 0, 0), reduction="none") * truth.isfinite()).flatten(1).mean(1)

    state_error = partial(F.smooth_l1_loss, beta=0.02)
    state = where_known(state_error, states, batch["state"])
    if outcomes.dynamics:
        before = batch["state"][:, :-1]
        after = torch.where(before.isfinite(), batch["state"][:, 1:], math.nan)
        state = state + where_known(
            state_error, outcomes.moved(before.nan_to_num(), batch["actions"][:, 1:], batch), after
        )
    task = where_known(F.mse_loss, predicted["reward"], batch["reward"][:, 1:])
    for name in EVENTS:
        if name in predicted:
            task = task + where_known(F.binary_cross_entropy_with_logits, predicted[name], batch[name][:, 1:])
    return state, task * batch["weight"]


def outcome_sampler(train: data.Windows, reader: Reader) -> Callable[[np.random.Generator], data.Sample]:
    """Successes and ends are rare, so half of the windows are drawn from those with one, and weigh that much less."""
    with_event = []
    for stretch, window in enumerate(train.episodes()):
        is_event = window.cache.success(window.episode) > 0
        if reader.shape.get("ends"):
            is_event |= window.cache.end(window.episode) > 0
        ahead = np.convolve(is_event[window.first + 1 : window.end], np.ones(OUTCOME_FRAMES - 1))[OUTCOME_FRAMES - 2 :]
        with_event += [(stretch, offset) for offset in np.flatnonzero(ahead[: train.counts[stretch]]).tolist()]
    share = len(with_event) / len(train)

    def sample(rng: np.random.Generator) -> data.Sample:
        if not share:
            return read_outcomes(reader, train.draw(rng), rng)
        window = train.window(*with_event[rng.integers(len(with_event))]) if rng.random() < 0.5 else train.draw(rng)
        drawn = read_outcomes(reader, window, rng)
        has_event = any((drawn[name][1:] > 0).any() for name in EVENTS)
        return drawn | {"weight": np.float32(2 / (1 + has_event / share))}

    return sample


def fit_outcomes(
    outcomes: Outcomes, model: Any, batches: data.Batches, steps: int, stop: StopRequest, begun: dict[str, Any]
) -> dict[str, Any]:
    """It learns from true latents alone, so this comes before the denoiser's training, and leaves that as it is.

    If it is stopped, it returns where it was, to be given back as `begun`.
    """
    say(f"fitting state, reward and success, as far as the data have them, in {steps} steps")
    lr = min(4e-3, 0.5 / outcomes.latent_embed.out_features)
    recipe = Namespace(optimizer="muon", lr=lr, min_lr=0.0, warmup_steps=50, max_steps=steps, weight_decay=0.01)
    optimizer = MuonAdamW(outcomes, recipe, ("embed", "head"))
    if begun:
        optimizer.load_state_dict(begun["optimizer"])
    for step in range(begun.get("step", 0), steps):
        if stop.signal:
            return {"step": step, "optimizer": optimizer.state_dict()}
        optimizer.set_lr(cosine(step, recipe))
        micro_batches = next(batches)
        for batch in micro_batches:
            state_loss, task_loss = outcome_losses(outcomes, model, batch)
            loss = (state_loss + task_loss).mean() + 5e-4 * outcomes.information()
            (loss / len(micro_batches)).backward()
        for parameter in outcomes.parameters():
            if parameter.grad is not None:
                parameter.grad = ranks.mean(parameter.grad).nan_to_num_(0, 0, 0)
        nn.utils.clip_grad_norm_(outcomes.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stats = metrics.StepStats()
        stats.add({"loss": loss})
        stop.count_votes(stats.mean_over_ranks(stop.votes()))
    return {}


@torch.no_grad()
def choose_what_outcomes_read(outcomes: Outcomes, model: Any, val: data.Windows, reader: Reader) -> None:
    """For each embodiment, whether the frames add to the state, by the loss on held-out windows."""
    device = outcomes.reads_frames.device
    gain = torch.zeros_like(outcomes.reads_frames)
    for _, batch in data.eval_batches(val.spread(2000), partial(read_outcomes, reader), reader.args.batch_size, device):
        ones = torch.ones_like(batch["reads_frames"])
        _, without = outcome_losses(outcomes, model, batch | {"reads_frames": 0 * ones})
        _, with_frames = outcome_losses(outcomes, model, batch | {"reads_frames": ones})
        has_no_state = batch["state"].isnan().flatten(1).all(1)
        gain.index_add_(0, batch["embodiment"], torch.where(has_no_state, 1, without - with_frames))
    gain = ranks.mean(gain)
    outcomes.reads_frames.copy_(torch.where(gain == 0, outcomes.reads_frames, gain > 0))


@dataclass
class Fitting:
    """The network, and how far it has been fitted."""

    network: Outcomes
    done: int = 0  # steps of the fits that were finished
    begun: dict[str, Any] = field(default_factory=dict)  # where a fit was stopped

    def fit(self, model: Any, inputs: Inputs, run: Run) -> None:
        """As far as --outcome_steps asks."""
        args = run.args
        steps = min(args.outcome_steps, args.max_steps) - self.done
        if steps > 0 and not args.eval_only:
            sampler = outcome_sampler(inputs.train, inputs.reader)
            batches = data.Batches(sampler, args, run.device, self.done + self.begun.get("step", 0))
            self.begun = fit_outcomes(self.network, model, batches, steps, run.stop, self.begun)
            batches.close()
            run.folder.on_disk = None  # the step is the same, and the outcomes are not
            if not self.begun:
                choose_what_outcomes_read(self.network, model, inputs.val, inputs.reader)
                self.done += steps
        self.network.eval()

    def for_checkpoint(self) -> dict[str, Any]:
        return {"outcomes": self.network.state_dict(), "outcome_steps": self.done, "outcomes_begun": self.begun}


def open_outcomes(reader: Reader, run: Run, start: Checkpoint | None) -> Fitting | None:
    """As the run has it, or as --init has, or new. None if the data have no outcomes."""
    args = run.args
    saved = run.saved
    is_wanted = has_outcomes(reader.embodiments) and args.outcome_steps and not (args.eval_only and saved)
    if not (is_wanted or (saved and "outcomes" in saved.extra)):
        return None
    ranks.seed(run.device, args.seed)
    network = Outcomes(args, reader.shape).to(run.device)
    if saved and "outcomes" in saved.extra:
        checkpoints.load_weights(network, saved.extra["outcomes"], "the checkpoint")
        return Fitting(network, saved.extra.get("outcome_steps", 0), saved.extra.get("outcomes_begun", {}))
    if start and "outcomes" in start.extra:
        skipped = checkpoints.load_weights(network, start.extra["outcomes"], args.init, may_differ=("",))
        if skipped:
            say(f"of the outcomes' network, these start anew: {', '.join(skipped)}")
    return Fitting(network)
