"""Reward, success and an episode's end: a small network that reads them from latents and state, and its fitting."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from model import Linear, SwiGLUStack, mlp, zeroed
from optim import MuonAdamW, cosine
from parts.ctrlworld.conditioning import (
    EVENTS,
    REACH,
    Conditioned,
    Shape,
    action_shape,
    flat,
    role_masks,
    unflat,
    with_presence,
)
from parts.ctrlworld.inputs import Inputs
from parts.ctrlworld.reader import Reader
from parts.legacy.kalman import Kalman
from support import checkpoints, metrics, ranks
from support.checkpoints import Checkpoint
from support.logger import say
from support.run import Run

OUTCOME_FRAMES = 9  # in a window that the outcomes are fitted on
NOISE = 0.15  # at most, on the latents and the state that it is fitted on, since imagined ones are not exact
MOVED = 0.4  # deviations, by which an object must be out of place for a made-up failure to count
MADE_UP_WEIGHT = 0.5  # of a success's own. Below 1, so that a success still wins where all of them look alike
UNFINISHED_WEIGHT = 3.0  # of a made-up failure whose object is still on its way, which is surely one
PART_WAY = 0.7  # the most of its way that an object has gone in a made-up failure
SURE = 30.0  # a logit


class Placed(Conditioned):
    """Whether the objects are where a success leaves them. It does not see the robot.

    In demonstrations the robot's last pose tells a success as well as the objects do, and more easily.
    """

    is_object: Tensor

    def __init__(self, args: Namespace, shape: Shape, width: int) -> None:
        super().__init__(args, shape, width)
        self.register_buffer("is_object", role_masks(shape, "objects"), persistent=False)
        self.embed = Linear(self.is_object.shape[1], width)
        self.head = mlp(width, width, 1)  # small, or it would memorise the demonstrations that failed

    def forward(self, numbers: Tensor, batch: data.Batch) -> Tensor:
        """The logits (B, n) of `flat` frames. They are high for an embodiment that has no known objects."""
        is_object = self.is_object[batch["embodiment"], None]
        hidden = self.embed(numbers.nan_to_num() * is_object) + 5 * self.context(batch)
        return torch.where(is_object.any(2), self.head(F.silu(hidden))[..., 0], SURE)


class Outcomes(Conditioned):
    """It reads what the dynamics predict. States and rewards are standardised, and NaN where they are unknown.

    Success and the end are read from one frame, with no action or motion: a demonstrator stops when the task is done,
    and stopping is no success. If objects are known, a success also needs the word of `Placed`.
    """

    weight_decay = 0.1
    is_moved: Tensor

    def __init__(self, args: Namespace, shape: Shape, width: int) -> None:
        super().__init__(args, shape, width)
        self.register_buffer("is_moved", role_masks(shape, "moved"), persistent=False)
        self.latent_embed = Linear(shape["views"] * math.prod(shape["latent"]), width)
        self.state_embed = Linear(2 * max(1, shape.get("state_dim", 0)), width, bias=False)
        self.blocks = SwiGLUStack(width, 2)
        self.head = zeroed(Linear(width, len(EVENTS)))
        self.reward_embed = Linear(width + math.prod(action_shape(args, shape)), width)
        self.reward_blocks = SwiGLUStack(width, 2)
        self.reward_head = zeroed(Linear(width, 1))
        self.placed = Placed(args, shape, width) if "roles" in shape else None

    def embed(self, latents: Tensor, states: Tensor, batch: data.Batch) -> Tensor:
        context = 5 * self.context(batch)  # it starts at zero, and one word in several has to count
        return self.latent_embed(latents.flatten(2)) + self.state_embed(with_presence(states, REACH)) + context

    def events(self, latents: Tensor, states: Tensor, batch: data.Batch, embedded: Tensor | None = None) -> data.Batch:
        """The logits (B, n) of "success" and of an "end", in n frames."""
        events = self.events_in(self.embed(latents, states, batch) if embedded is None else embedded)
        if self.placed:
            events["success"] = torch.minimum(events["success"], self.placed(flat(latents, states), batch))
        return events

    def events_in(self, frames: Tensor) -> data.Batch:
        return dict(zip(EVENTS, self.head(self.blocks(frames)).unbind(-1)))

    def rewards_in(self, frames: Tensor, actions: Tensor) -> Tensor:
        step = self.reward_embed(torch.cat([frames.diff(dim=1), actions.flatten(2)], -1))
        return self.reward_head(self.reward_blocks(frames[:, 1:] + step))[..., 0]

    def forward(self, latents: Tensor, states: Tensor, actions: Tensor, batch: data.Batch) -> data.Batch:
        """The events and the "reward", from the current frame and n more, and the n rows of actions between them."""
        embedded = self.embed(latents, states, batch)
        events = self.events(latents[:, 1:], states[:, 1:], batch, embedded[:, 1:])
        return events | {"reward": self.rewards_in(embedded, actions)}

    def loss(self, batch: data.Batch) -> Tensor:
        """Windows of "latents" and their "state", with the labels of each frame, and each window's "weight"."""
        latents = with_noise(batch["latents"]) * (batch["latents"] != 0)  # views that pad stay zeros
        states = with_noise(batch["state"])
        embedded = self.embed(latents, states, batch)
        errors = where_known(F.mse_loss, self.rewards_in(embedded, batch["actions"][:, 1:]), batch["reward"][:, 1:])
        for name, logits in self.events_in(embedded[:, 1:]).items():
            errors = errors + where_known(F.binary_cross_entropy_with_logits, logits, batch[name][:, 1:])
        total = (batch["weight"][:, None] * errors).sum() + self.made_up_loss(latents, states, batch)
        return total / errors.numel()

    def made_up_loss(self, latents: Tensor, states: Tensor, batch: data.Batch) -> Tensor | float:
        """The data seldom hold a near miss, so a success could be told by any one part, such as the hand's height.

        So failures are made from the successes, with the right parts in the wrong relation.
        """
        windows, frames = (batch["success"][:, 1:] > 0.5).nonzero().unbind(1)
        if len(windows) < 2:
            return 0.0
        theirs = {name: batch[name][windows] for name in ("embodiment", "text")}
        successes = latents[windows, 1 + frames, None], states[windows, 1 + frames, None]
        firsts = batch["first_latents"][windows] if "first_latents" in batch else None
        failures, weights = self.failures(*successes, firsts, theirs)
        made_up = F.softplus(self.events_in(self.embed(*unflat(failures, successes[0]), theirs))["success"])
        total: Tensor | float = 0.0
        if self.placed:
            made_up = made_up + F.softplus(self.placed(failures, theirs))
            total = batch["weight"][windows] @ F.softplus(-self.placed(flat(*successes), theirs))[:, 0]
        total = total + (weights * batch["weight"][windows]) @ made_up[:, 0]

        # Far outside the data, as after actions in the wrong units, the objects' predictions mean nothing.
        wild = self.events_in(self.embed(successes[0], far_away(successes[1]), theirs))["success"][:, 0]
        has_state = successes[1].isfinite().any(2)[:, 0]
        return total + MADE_UP_WEIGHT * (has_state * batch["weight"][windows]) @ F.softplus(wild)

    def failures(
        self, latents: Tensor, states: Tensor, firsts: Tensor | None, batch: data.Batch
    ) -> tuple[Tensor, Tensor]:
        """A `flat` failure for each of N successes (N, 1, ...), and its weight, which is 0 if it hardly differs.

        Objects that the robot has moved go back toward the episode's first frame, or to where another success has
        them. If none are known, each keypoint or cell, and the state, is as likely another success's as its own.
        """
        own = flat(latents, states)
        others = own.roll(len(own) // 2, 0)  # neighbours come from one episode
        is_swapped = flat(
            (torch.rand_like(latents[:, :, :, :1]) < 0.5).expand_as(latents),
            (torch.rand_like(states[..., :1]) < 0.5).expand_as(states),
        )
        is_moved = self.is_moved[batch["embodiment"], None]
        has_objects = is_moved.any(2, keepdim=True)
        weights = torch.full_like(own[..., :1], MADE_UP_WEIGHT)
        if firsts is not None:
            goes_back = has_objects & (torch.rand_like(own[..., :1]) < 0.5)
            way = torch.empty_like(own[..., :1]).uniform_(-PART_WAY, PART_WAY).clamp_min(0)
            others = torch.where(goes_back, torch.lerp(flat(firsts, states), own, way), others)
            weights[goes_back] = UNFINISHED_WEIGHT
        failures = torch.where(torch.where(has_objects, is_moved, is_swapped), others, own)
        gaps = (failures - own).nan_to_num().norm(dim=2, keepdim=True) / is_moved.sum(2, keepdim=True).sqrt()
        return failures, (weights * (~has_objects | (gaps > MOVED))).flatten()


def with_noise(values: Tensor) -> Tensor:
    sigmas = NOISE * torch.rand(len(values), *[1] * (values.ndim - 1), device=values.device)
    return values + sigmas * torch.randn_like(values)


def far_away(states: Tensor) -> Tensor:
    """Some of each state's known numbers are moved by 3 to 30 deviations."""
    draws = torch.rand_like(states) * states.isfinite()
    is_moved = draws >= draws.amax(-1, keepdim=True) * torch.rand_like(states[..., :1]).sqrt()
    distances = torch.randn_like(states).sign() * 3 * 10 ** torch.rand_like(states)
    return states + is_moved * distances


def where_known(error: Callable[..., Tensor], guess: Tensor, truth: Tensor) -> Tensor:
    return error(guess, truth.nan_to_num(0, 0, 0), reduction="none") * truth.isfinite()


def make_outcomes(args: Namespace, shape: Shape) -> Outcomes | Kalman:
    return Kalman(args, shape) if "kalman" in args.legacy else Outcomes(args, shape, args.outcome_width)


# ------------------------------------------------------------------------------------------------------------- fitting


class Fitter:
    """The network's optimizer, and its schedule over so many steps."""

    def __init__(self, network: Outcomes | Kalman, steps: int) -> None:
        self.network = network
        lr = min(4e-3, 0.5 / network.latent_embed.out_features)
        self.recipe = Namespace(optimizer="muon", lr=lr, min_lr=0.0, warmup_steps=50, max_steps=steps)
        self.recipe.weight_decay = network.weight_decay
        self.optimizer = MuonAdamW(network, self.recipe, ("embed", "head"))

    def step(self, step: int, micro_batches: list[data.Batch]) -> Tensor:
        self.optimizer.set_lr(cosine(step, self.recipe))
        for batch in micro_batches:
            loss = self.network.loss(batch)
            (loss / len(micro_batches)).backward()
        for parameter in self.network.parameters():
            if parameter.grad is not None:
                parameter.grad = ranks.mean(parameter.grad).nan_to_num_(0, 0, 0)
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def read_outcomes(
    network: Outcomes | Kalman, reader: Reader, window: data.Window, rng: np.random.Generator
) -> data.Sample:
    frames = window.start + np.arange(OUTCOME_FRAMES)
    sample = reader.rows(window, np.minimum(frames, window.end - 1)) | reader.labels(window, frames)
    sample["weight"] = np.float32(1)
    if "roles" in reader.shape:
        sample["first_latents"] = reader.latents(window, np.array([window.first]))
    return network.augmented(sample, rng) if isinstance(network, Kalman) else sample


def outcome_sampler(
    train: data.Windows, reader: Reader, read: Callable[..., data.Sample]
) -> Callable[[np.random.Generator], data.Sample]:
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
            return read(train.draw(rng), rng)
        window = train.window(*with_event[rng.integers(len(with_event))]) if rng.random() < 0.5 else train.draw(rng)
        drawn = read(window, rng)
        has_event = any((drawn[name][1:] > 0).any() for name in EVENTS)
        return drawn | {"weight": np.float32(2 / (1 + has_event / share))}

    return sample


@dataclass
class Fitting:
    """The network, and how far it has been fitted."""

    network: Outcomes | Kalman
    done: int = 0  # steps of the fits that were finished
    begun: dict[str, Any] = field(default_factory=dict)  # where a fit was stopped

    def fit(self, model: Any, inputs: Inputs, run: Run) -> None:
        """As far as --outcome_steps asks. It learns from true frames, so it comes before the denoiser's training."""
        args = run.args
        steps = min(args.outcome_steps, args.max_steps) - self.done
        if steps <= 0 or args.eval_only:
            return

        def standardised(batch: data.Batch) -> data.Batch:
            names = batch.keys() & {"latents", "first_latents"}
            return batch | {name: model.standardise(batch[name], batch["views"]) for name in names}

        say(f"fitting reward, success and the end, as far as the data have them, in {steps} steps")
        read = partial(read_outcomes, self.network, inputs.reader)
        sampler = outcome_sampler(inputs.train, inputs.reader, read)
        batches = data.Batches(sampler, args, run.device, self.done + self.begun.get("step", 0))
        self.take_steps((list(map(standardised, next(batches))) for _ in range(steps)), steps, run)
        batches.close()
        run.folder.on_disk = None  # the step is the same, and the outcomes are not
        if isinstance(self.network, Kalman) and not self.begun:
            held_out = data.eval_batches(inputs.val.spread(2000), read, args.batch_size, run.device)
            self.network.choose_inputs(standardised(batch) for _, batch in held_out)

    def take_steps(self, batches: Iterator[list[data.Batch]], steps: int, run: Run) -> None:
        fitter = Fitter(self.network, steps)
        if self.begun:
            fitter.optimizer.load_state_dict(self.begun["optimizer"])
        for step in range(self.begun.get("step", 0), steps):
            if run.stop.signal:
                self.begun = {"step": step, "optimizer": fitter.optimizer.state_dict()}
                return
            ranks.seed(run.device, run.args.seed, self.done + step, ranks.rank())
            stats = metrics.StepStats()
            stats.add({"loss": fitter.step(step, next(batches))})
            run.stop.count_votes(stats.mean_over_ranks(run.stop.votes()))
        self.begun = {}
        self.done += steps

    def for_checkpoint(self) -> dict[str, Any]:
        return {"outcomes": self.network.state_dict(), "outcome_steps": self.done, "outcomes_begun": self.begun}


def has_outcomes(args: Namespace, reader: Reader) -> bool:
    names = {"reward", *EVENTS} | ({"state"} if "kalman" in args.legacy else set())
    return any(embodiment.keys() & names for embodiment in reader.embodiments.values())


def open_outcomes(reader: Reader, run: Run, start: Checkpoint | None) -> Fitting | None:
    """As the run has it, or as --init has, or new. None if the data have no outcomes."""
    args = run.args
    saved = run.saved
    is_wanted = has_outcomes(args, reader) and args.outcome_steps and not (args.eval_only and saved)
    if not (is_wanted or (saved and "outcomes" in saved.extra)):
        return None
    ranks.seed(run.device, args.seed)
    network = make_outcomes(args, reader.shape).to(run.device)
    if saved and "outcomes" in saved.extra:
        checkpoints.load_weights(network, saved.extra["outcomes"], "the checkpoint")
        return Fitting(network, saved.extra.get("outcome_steps", 0), saved.extra.get("outcomes_begun", {}))
    if start and "outcomes" in start.extra:
        skipped = checkpoints.load_weights(network, start.extra["outcomes"], args.init, may_differ=("",))
        if skipped:
            say(f"of the outcomes' network, these start anew: {', '.join(skipped)}")
    return Fitting(network)
