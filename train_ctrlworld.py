"""Ctrl-World (arXiv 2510.10125): latent video diffusion over all of a robot's cameras, given its actions.

A frozen codec turns frames into latents. On the `tiny` tokenizer's keypoints the denoiser is a small MLP, and on other
latents a diffusion transformer. `--svd_model_path` fine-tunes Stable Video Diffusion, as published. If the data have
the robot's state, a second small network predicts it. A third moves the objects, if the keypoints show any.

python train_ctrlworld.py --data /my/episodes --vae out/tokenizer/best.pt
torchrun --nproc_per_node=8 train_ctrlworld.py --data /my/episodes --svd_model_path /models/svd

`WorldModel` runs a trained one, in pixels and raw action units. See docs/ctrlworld.md and docs/library.md.
"""

import copy
import itertools
import math
from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import (
    Linear,
    Objective,
    SelfAttention,
    SwiGLU,
    SwiGLUStack,
    evaluating,
    learned,
    mlp,
    modulate,
    run_layer,
    zeroed,
)
from optim import MuonAdamW, NanGuard, cosine, every, update_average
from parts.ctrlworld import (
    CLIPS,
    REACH,
    Conditioned,
    Evaluator,
    Inputs,
    ObjectClips,
    Reader,
    Shape,
    Simulator,
    action_shape,
    add_frozen_model_flags,
    add_output_flags,
    add_roles,
    choose_codec,
    describe_data,
    example_pairs,
    flat,
    has_dynamics,
    inherited,
    of_known_robots,
    open_codec,
    open_drawer,
    open_init,
    open_outcomes,
    open_text_encoder,
    per_view,
    per_window,
    rest,
    role_masks,
    state_changes,
    svd,
    unflat,
    with_presence,
    with_skip,
)
from support import aliases, flags, ranks
from support.errors import require, run_main
from support.flags import NA, Args, Switch, integer, real
from support.logger import say
from support.run import Run

KIND = "ctrlworld"  # what its checkpoints hold
NEEDS = ("video", "actions", "codec")  # what it trains on; run.sh trains a tokenizer first, unless a codec is given

# ------------------------------------------------------------------------------------------------------------- flags

# A recipe is one column. A cell has a value for each of the presets (tiny, small, full), or one for all three.
# fmt: off
RECIPES: dict[str, Any] = {
    "recipe":          ("--backbone mlp",          "--backbone dit",          "--svd_model_path"),
    "backbone":        ("mlp",                     "dit",                     "svd"),
    "max_steps":       ((3000, 60_000, 100_000),   (3000, 30_000, 100_000),   500_000),
    "max_epochs":      (300,                       0,                         0),
    "batch_size":      ((32, 128, 128),            (12, 32, 8),               4),
    "optimizer":       ("muon",                    "muon",                    "adamw"),
    "lr":              ((8e-3, 1.3e-3, 3e-4),      (6e-3, 1e-3, 3e-4),        1e-5),
    "min_lr_ratio":    (0.02,                      (0.02, 0.1, 0.1),          1.0),
    "warmup_steps":    ((30, 500, 2000),           (30, 500, 2000),           0),
    "grad_checkpoint": (False,                     (False, False, True),      True),
    "num_workers":     ((1, 8, 8),                 (1, 4, 4),                 (1, 4, 4)),
    "height":          ((160, 192, 192),           (160, 192, 192),           192),  # a VAE is garish on less
    "width":           ((192, 256, 320),           (192, 256, 320),           320),
    "d_model":         ((160, 384, 1024),          (96, 384, 1024),           NA),
    "n_heads":         (NA,                        (2, 6, 16),                NA),
    "depth":           ((4, 6, 16),                (3, 8, 16),                NA),
    "latent_patch":    (NA,                        0,                         NA),
    "dropout":         (0.0,                       NA,                        NA),
    "num_history":     ((1, 3, 6),                 (2, 3, 6),                 6),
    "keep_first":      (0,                         1,                         2),
    "num_frames":      (2,                         5,                         5),
    "train_chunks":    ((24, 8, 8),                1,                         1),
    "unroll":          (4,                         1,                         1),
    "error":           ("l1",                      "mse",                     "mse"),
    "ema":             ((0.98, 0.999, 0.999),      0.0,                       0.0),
    "current_noise":   (0.6,                       (1.0, 1.0, 0.2),           0.2),
    "history_noise":   (0.0,                       0.3,                       0.3),
    "noise_skew":      (5.0,                       (2.0, 2.0, 0.0),           0.0),
    "cond_dropout":    ((0.0, 0.05, 0.05),         (0.0, 0.05, 0.05),         0.05),
    "sigma_mean":      ((0.7, 0.0, 0.0),           (2.5, 0.7, 0.7),           0.7),
    "sample_steps":    ((1, 4, 8),                 (1, 4, 8),                 50),
    "sigma_max":       (80.0,                      80.0,                      700.0),
    "sigma_min":       (0.05,                      (2.0, 0.3, 0.1),           0.002),
    "guidance":        (1.0,                       1.0,                       2.0),
    "text_moves":      (False,                     True,                      True),
    "past_actions":    (False,                     NA,                        NA),
    "miss_rate":       (0.5,                       NA,                        NA),
    "state_cond":      (True,                      True,                      False),
    "outcome_steps":   ((1000, 10_000, 20_000),    (1000, 10_000, 20_000),    (1000, 10_000, 20_000)),
    "eval_every":      ((1500, 2000, 5000),        (1000, 2000, 5000),        (1000, 2000, 5000)),
    "eval_batches":    ((6, 8, 16),                (16, 8, 16),               (16, 8, 16)),
    "video_every":     ((0, 1000, 1000),           (0, 1000, 1000),           (0, 1000, 1000)),
    "save_every":      ((500, 2000, 10_000),       (500, 2000, 10_000),       (500, 2000, 10_000)),
    "keep":            ((3, 3, 10),                (3, 3, 10),                (3, 3, 10)),
    # Constants, which have no flag
    "history_gap":     (1,                         (1, 2, 4),                 4),  # between past frames
    "max_skip":        (1,                         (1, 1, 2),                 2),  # between future ones, at most
    "history_repeat":  (0.05,                      (0.05, 0.15, 0.15),        0.15),  # clips with no past
    "shared_noise":    (True,                      False,                     False),  # one noise for the whole context
    "beta2":           (0.95,                      0.95,                      0.999),  # AdamW's
    "decay_vectors":   (False,                     False,                     True),  # and not only matrices
    "state_weight":    (0.5,                       0.5,                       0.5),  # in the loss, and the objects' too
    "outcome_width":   ((128, 256, 512),           (128, 256, 512),           (128, 256, 512)),
    "eval_frames":     (4,                         0,                         0),  # 0 scores one chunk
}
# fmt: on


def make_parser() -> flags.ArgumentParser:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    flags.add_mixing_flags(parser)
    parser.set_defaults(data=["world:push_keys"])
    parser.add_constants("history_gap", "max_skip", "outcome_width", role="network")
    parser.add_constants("beta2", "decay_vectors", "state_weight", role="optimization")
    parser.add_constants("history_repeat", "shared_noise", "eval_frames")
    add_frozen_model_flags(parser)
    add_output_flags(parser)

    group = parser.add_argument_group("network")
    group.add_argument(
        "--backbone",
        choices=["mlp", "dit", "svd"],
        help="an MLP, a transformer or SVD's UNet; by default mlp if the latents are keypoints, and else dit",
    )
    group.add_argument("--d_model", type=integer(1), help="width of a token; for svd from scratch, of its first level")
    group.add_argument("--n_heads", type=integer(1), help="attention heads")
    group.add_argument("--depth", type=integer(1), help="blocks; for svd from scratch, levels")
    group.add_argument("--latent_patch", type=integer(), help="side of a token, in latents; 0 chooses one")
    group.add_argument("--text_cond", action=Switch, default=True, help="condition on the instruction")
    group.add_argument("--text_moves", action=Switch, help="give the instruction to the denoiser too")
    group.add_argument("--num_history", type=integer(), help="past frames that the denoiser sees")
    group.add_argument("--keep_first", type=integer(), help="how many of those are a rollout's first frame")
    group.add_argument("--past_actions", action=Switch, help="mlp also sees the actions before the current frame")
    group.add_argument("--num_frames", type=integer(2), help="the current frame plus the predicted ones")
    group.add_argument("--state_dynamics", action=Switch, default=True, help="predict the robot's state too")
    group.add_argument("--state_cond", action=Switch, help="condition the denoiser on that state")

    group = parser.add_argument_group("diffusion")
    group.add_argument("--current_noise", type=real(), help="the current frame gets noise of σ ~ U(0, this)")
    group.add_argument("--history_noise", type=real(), help="past frames get noise of σ ~ N(0, this²)")
    group.add_argument("--cond_dropout", type=real(0, 1), help="share of clips with no conditioning, for guidance")
    group.add_argument("--sigma_mean", type=real(-10, 10), help="in training, ln σ ~ N(this, 1.6²)")
    group.add_argument("--sample_steps", type=integer(1), help="Euler steps in sampling")
    group.add_argument("--sigma_max", type=real(1e-6), help="the first step's σ")
    group.add_argument("--sigma_min", type=real(1e-6), help="the last step's σ")
    group.add_argument("--guidance", type=real(), help="classifier-free guidance scale of a chunk's last frame")

    group = parser.add_argument_group("training for long rollouts", "A chunk is the frames after the current one.")
    group.add_argument("--train_chunks", type=integer(1), help="consecutive chunks in a training clip")
    group.add_argument("--unroll", type=integer(1), help="chunks in a row that follow the model's own predictions")
    group.add_argument("--unroll_after", type=real(0, 1), default=0.4, help="share of training before --unroll begins")
    group.add_argument("--noise_skew", type=real(), help="makes most --current_noise small, and some large")
    group.add_argument("--error", choices=["mse", "l1"], help="l1 is swayed less by rare large errors")
    group.add_argument("--ema", type=real(0, 1), help="decay of the weights' moving average; 0 keeps none")

    group = parser.add_argument_group("optimization")
    group.add_argument("--max_epochs", type=integer(), help="shorten the default run to so many passes; 0 does not")
    group.add_argument("--miss_rate", type=real(0, 1), help="share of synthetic misses; 0 turns the object network off")
    group.add_argument("--dropout", type=real(0, 0.99), help="dropout in mlp; raised to 0.5 on very little data")
    group.add_argument(
        "--outcome_steps", type=integer(), help="steps that fit reward, success and termination; 0 fits none"
    )

    aliases.add_reference_flags(parser, KIND)
    return parser


def parse_args(argv: list[str] | None = None) -> Args:
    smoke = {"sample_steps": 2, "video_num_chunks": 2}
    args = flags.parse(make_parser(), argv, __file__, KIND, RECIPES, choose_recipe, partial(inherited, KIND), smoke)
    aliases.apply_reference_flags(args, KIND)
    most_kept = max(0, args.num_history - 1)  # the latest past frame shows how things move
    args.refuse_unless(args.keep_first <= most_kept, "keep_first", f"give a --num_history above {args.keep_first}")
    args.keep_first = min(args.keep_first, most_kept)  # the recipe's own gives way
    check_args(args)
    return args


def choose_recipe(args: Args) -> str:
    if args.svd_model_path:
        return "--svd_model_path"
    return "--backbone mlp" if args.backbone == "mlp" else "--backbone dit"  # and svd from scratch


def check_args(args: Args) -> None:
    if args.backbone == "mlp":
        require(args.num_frames == 2, "mlp predicts one frame at a time: for more --num_frames, add --backbone dit")
    elif not args.svd_model_path:
        require(args.d_model % args.n_heads == 0, "--d_model must be a multiple of --n_heads")
    require(args.sigma_min <= args.sigma_max, "--sigma_min is above --sigma_max")
    if args.backbone == "svd":
        require(args.svd_model_path or args.d_model % 32 == 0, "svd needs a --d_model of 32 × n")
    else:
        require(not args.svd_model_path, "--svd_model_path needs --backbone svd")
        require(not args.export, "--export writes the published format, so it needs svd")
    args.refuse_unless(args.backbone == "dit", "latent_patch", "it is for --backbone dit")
    args.refuse_unless(args.sample_steps > 1, "sigma_min", "one sampling step has one σ, so raise --sample_steps")
    args.refuse_unless(args.unroll > 1, "unroll_after", "raise --unroll")
    args.refuse_unless(args.num_history, "history_noise", "raise --num_history")
    args.refuse_unless(args.text_cond, "text_moves text_encoder", "--text_cond is off")
    args.refuse_unless(args.state_dynamics, "state_cond", "--state_dynamics is off")
    args.refuse_unless("max_steps" not in args.new, "max_epochs", "--max_steps decides the steps")
    args.refuse_unless(not args.no_sample_video, "video_every video_episode", "--no_sample_video writes none")


def suit_little_data(args: Args, windows: int, has_objects: bool) -> None:
    """A default run would pass over few episodes so often that it memorised them. So it is cut, and regularised."""
    windows_a_step = args.batch_size * args.grad_accum * ranks.size() * args.train_chunks
    steps = math.ceil(args.max_epochs * windows / windows_a_step)
    if steps and has_objects:  # misses are new in each pass, and take as long to learn on any data
        steps = max(steps, 1000)
    if args.is_default("max_steps") and 0 < steps < args.max_steps and not args.smoke:
        is_very_little = steps < 0.75 * args.max_steps
        args.max_steps = steps
        if is_very_little and args.is_default("weight_decay"):
            args.weight_decay = 0.5
        if is_very_little and args.is_default("dropout") and args.backbone == "mlp":
            args.dropout = 0.5
        changes = f"--max_steps {steps} --weight_decay {args.weight_decay} --dropout {args.dropout or 0}"
        say(f"there is little data, so this run overrides its recipe with {changes}")


# ----------------------------------------------------------------------------------------------------------- network
# Latents are (B, T, V, C, h, w): clips, frames, views, channels, rows and columns. An action has A numbers.
# A state has S numbers. It is standardised, and NaN where it is unknown or only pads a batch.


class Dynamics(Conditioned):
    """The robot's state. It is predicted from the actions, and from the current frame, which shows obstacles."""

    change_std: Tensor

    def __init__(self, args: Namespace, shape: Shape) -> None:
        width = args.outcome_width
        super().__init__(args, shape, width, reads_text=False)
        state_dim = shape["state_dim"]
        actions_a_frame = math.prod(action_shape(args, shape))
        self.register_buffer("change_std", torch.ones(state_dim))
        self.latent_embed = Linear(shape["views"] * math.prod(shape["latent"]), width)
        self.state_embed = Linear(3 * state_dim, width)
        self.action_embed = Linear(2 * actions_a_frame + 1, width)  # a controller lags, so the last action still acts
        self.blocks = SwiGLUStack(width, 2)
        self.head = zeroed(Linear(width, state_dim))
        # These estimate a state that is not given.
        self.context_embed = Linear((args.num_history + 1) * width, width)
        self.context_action_embed = Linear((args.num_history + 1) * actions_a_frame + 1, width)
        self.estimate_blocks = SwiGLUStack(width, 2)
        self.estimate_head = zeroed(Linear(width, state_dim))

    def fit_statistics(self, changes: Tensor) -> None:
        self.change_std.copy_(changes.square().nanmean(0).sqrt().nan_to_num(1).clamp_min(0.01))

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        """In units of a usual step's, and 0 where it is unknown."""
        return ((after - before).nan_to_num() / self.change_std).clamp(-10, 10)

    def forward(self, last_states: Tensor, current: Tensor, actions: Tensor, batch: data.Batch) -> Tensor:
        """The next n states, from the last two (B, 2, S). `actions` were taken before each of 1 + n frames."""
        scene = self.latent_embed(current.flatten(1)) + self.context(batch)[:, 0]
        states = list(last_states.unbind(1))
        for row in range(actions.shape[1] - 1):
            previous, state = states[-2:]
            motion = torch.cat([with_presence(state, REACH), self.change(previous, state)], 1)
            hidden = scene + self.state_embed(motion) + self.action_embed(with_skip(actions[:, row : row + 2], batch))
            change = self.head(self.blocks(hidden)).float() * self.change_std
            states.append((state + change).clamp(-REACH, REACH))  # far from the data it may grow without bound
        return torch.stack(states[2:], 1)

    def estimate(self, context: Tensor, sigma_data: Tensor | float, actions: Tensor, batch: data.Batch) -> Tensor:
        """The current state (B, S), from the past and current frames and the actions taken before each."""
        current = context[:, -1:]
        frames = torch.cat([(context[:, :-1] - current) / sigma_data, current], 1)
        hidden = self.context_embed(self.latent_embed(frames.flatten(2)).flatten(1)) + self.context(batch)[:, 0]
        hidden = hidden + self.context_action_embed(with_skip(actions.nan_to_num(), batch))
        state = self.estimate_head(self.estimate_blocks(hidden)).float()
        return torch.where(batch["state_columns"], state, math.nan)


class ObjectDynamics(Conditioned):
    """The objects' keypoints. It sees the robot's motion and the objects that it moves, and nothing else.

    An action or another camera would give away whether a grasp holds, and a background would identify the episode.
    Its inputs (B, X) are frames with their states, made `flat`. parts/ctrlworld/objects.py finds the objects in those.
    """

    is_object: Tensor
    is_seen: Tensor
    change_std: Tensor

    def __init__(self, args: Namespace, shape: Shape) -> None:
        width = args.outcome_width
        super().__init__(args, shape, width, reads_text=False)
        self.register_buffer("is_object", role_masks(shape, "objects"), persistent=False)
        self.register_buffer("is_seen", role_masks(shape, "moved") | role_masks(shape, "robot"), persistent=False)
        numbers = self.is_object.shape[1]
        self.register_buffer("change_std", torch.ones(numbers))
        self.embed = Linear(2 * numbers, width)
        self.blocks = SwiGLUStack(width, 2)
        self.motion_embed = Linear(numbers, width)
        self.head = zeroed(Linear(width, numbers))
        self.gate_head = zeroed(Linear(width, numbers))  # which lets it hold an object exactly still

    def fit_statistics(self, latent_change_std: Tensor | float, dynamics: Dynamics | None) -> None:
        self.change_std[:] = latent_change_std
        if dynamics:
            self.change_std[-len(dynamics.change_std) :] = dynamics.change_std

    def forward(self, previous: Tensor, current: Tensor, following: Tensor, batch: data.Batch) -> tuple[Tensor, Tensor]:
        """The `following` frame, with its objects moved on from the `current` one, and the logits that they move."""
        is_object = self.is_object[batch["embodiment"]]
        is_seen = self.is_seen[batch["embodiment"]]
        now = torch.where(is_object, current, following)  # the robot is a frame ahead
        before = torch.where(is_object, previous, current)
        motion = ((now - before).nan_to_num() / (2 * self.change_std)).clamp(-10, 10) * is_seen
        hidden = self.embed(torch.cat([now.nan_to_num().clamp(-10, 10) * is_seen, motion], 1))
        hidden = self.blocks(hidden + self.context(batch)[:, 0])
        gate = self.gate_head(hidden).float()
        change = self.head(hidden * (1 + self.motion_embed(motion))) * 2 * gate.sigmoid()
        return torch.where(is_object, current + change * self.change_std, following), gate


class Denoiser(Conditioned):
    """EDM's preconditioning (Karras et al., arXiv 2206.00364) around every backbone."""

    redraws_current = False  # whether the current frame is among the denoised ones
    mean: Tensor
    std: Tensor

    def __init__(self, args: Namespace, shape: Shape, cond_width: int) -> None:
        super().__init__(args, shape, cond_width, args.text_moves)
        self.state_cond = bool(shape.get("state_dim") and args.state_cond)
        if self.state_cond:
            self.state_embed = nn.Parameter(torch.zeros(2 * shape["state_dim"], cond_width))
        self.dynamics = Dynamics(args, shape) if has_dynamics(args, shape) else None
        self.objects = ObjectDynamics(args, shape) if "roles" in shape else None
        self.follows_state = bool(self.dynamics and self.state_cond)

    @property
    def sigma_data(self) -> Tensor | float:
        """The deviation of what is denoised."""
        return 1.0

    def standardise(self, latents: Tensor, views: Tensor) -> Tensor:
        """Views that only pad a batch become zeros."""
        return (latents.float() - self.mean) / self.std * per_view(views)

    def unstandardise(self, latents: Tensor) -> Tensor:
        return latents * self.std + self.mean

    def fit_statistics(self, pairs: Tensor, views: Tensor) -> None:
        """From neighbouring frames of the training split, (B, 2, V, C, h, w), with which of their views are real."""

    def confine(self, latents: Tensor) -> Tensor:
        """Sampled latents, kept within the codec's range if the backbone does not keep them there itself."""
        return latents

    def next_states(self, last_states: Tensor, current: Tensor, actions: Tensor, batch: data.Batch) -> Tensor:
        """(B, n, S), as `Dynamics` gives them. Without it they are unknown."""
        if self.dynamics:
            return self.dynamics(last_states, current, actions, batch)
        return last_states[:, 1:].expand(-1, actions.shape[1] - 1, -1) * math.nan

    def robot_motion(self, batch: data.Batch) -> Tensor:
        """(B, n, S): how far the state has changed by each future frame."""
        assert self.dynamics
        return self.dynamics.change(batch["states"][:, :1], batch["states"][:, 1:])

    def context(self, batch: data.Batch) -> Tensor:
        vector = super().context(batch)
        if self.state_cond:
            vector = vector + with_presence(batch["states"][:, :1]) @ self.state_embed
        return vector

    def forward(self, noisy: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        """The clean frames. `current` is (B, 1, ...).

        Of `batch` it reads actions, skip, text, embodiment, keep, and the current and predicted states (B, 1 + n, S).
        """
        origin = 0 if self.redraws_current else current  # so that a still scene costs nothing
        x = (noisy - origin) / self.sigma_data
        sigma = sigma / self.sigma_data
        c_in = (per_window(sigma) ** 2 + 1).rsqrt()
        c_skip = c_in**2
        c_out = per_window(sigma) * c_in
        output = self.backbone(c_in * x, sigma, history - origin, current, batch)
        return origin + self.sigma_data * (c_skip * x - c_out * output.float())

    def backbone(self, x: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        """From noisy frames of unit variance, their v (Salimans and Ho, arXiv 2202.00512)."""
        raise NotImplementedError


class MLP(Denoiser):
    """For latents that are a few keypoints: all views of a frame are one vector, and it predicts the next frame.

    It gives each number's change a mean and a variance, and denoises as is best for such a Gaussian. So at a high σ
    it returns the mean, and at a low one it keeps the noisy value where the future is uncertain.

    If there is a state, its blocks see only where objects are and where the robot will be. Actions and velocities
    enter afterwards, as a gain, so the scene decides what moves with the robot. Blocks that saw the actions would learn
    a shortcut: demonstrators lift the hand only after a grasp, so any hand that is lifted would hold the object.
    """

    change_std: Tensor
    limit: Tensor

    def __init__(self, args: Namespace, shape: Shape) -> None:
        super().__init__(args, shape, args.d_model)
        frame_shape = (shape["views"], *shape["latent"])
        numbers = math.prod(frame_shape)
        width = args.d_model
        self.register_buffer("mean", torch.zeros(frame_shape))
        self.register_buffer("std", torch.ones(()))  # one for all, so a keypoint that hardly moves counts for little
        self.register_buffer("change_std", torch.ones(()))
        self.register_buffer("limit", torch.ones(()))  # of a latent's size; our tokenizer's are within ±1
        self.latent_embed = Linear(numbers * (2 + args.num_history) + 1, width)
        self.acted = 2 if args.past_actions else 1  # frames of actions: a force shows one frame later
        self.action_embed = Linear(self.acted * args.max_skip * shape["action_count"] * shape["action_dim"] + 1, width)
        self.blocks = nn.ModuleList(SwiGLU(width, width, bias=True) for _ in range(args.depth))
        self.drop = nn.Dropout(args.dropout)
        self.recompute = args.grad_checkpoint
        self.head = zeroed(Linear(width, 2 * numbers))
        if self.follows_state:
            self.motion_embed = Linear(shape["state_dim"] + numbers * args.num_history, width)

    @property
    def sigma_data(self) -> Tensor:
        return self.change_std

    def fit_statistics(self, pairs: Tensor, views: Tensor) -> None:
        self.mean.copy_(pairs[:, 0].sum(0) / views.sum(0).clamp_min(1)[:, None, None, None])
        self.std.copy_((pairs[:, 0] - self.mean.cpu())[views].std() + 1e-4)
        self.change_std.copy_(((pairs[:, 1] - pairs[:, 0])[views].std() + 1e-4) / self.std.cpu())
        self.limit.copy_(pairs.abs().max().clamp_min(1))

    def confine(self, latents: Tensor) -> Tensor:
        """Clamp the latents, which can otherwise grow without bound once a rollout is out of distribution."""
        return latents.clamp((-self.limit - self.mean) / self.std, (self.limit - self.mean) / self.std)

    def backbone(self, x: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        x = x.flatten(1)
        sigma = sigma[:, None]
        c_in = (sigma**2 + 1).rsqrt()
        keep = batch["keep"][:, None]
        history = history.flatten(1)
        actions = self.action_embed(with_skip(batch["actions"][:, -self.acted :], batch))
        gain: Tensor | float = 1.0
        if self.follows_state:
            has_state = batch["states"][:, 0].isfinite().any(1, keepdim=True)
            motion = torch.cat([self.robot_motion(batch)[:, 0] * keep, history / (2 * self.change_std)], 1)
            gain = 1 + has_state * (self.motion_embed(motion) + actions * keep)
            history = history * ~has_state
            actions = actions * ~has_state
            batch = batch | {"states": batch["states"][:, 1:]}  # `context` is to show where the robot will be
        # The noisy change fades with σ, so that one sampling step from a high σ hardly depends on its noise.
        latents = torch.cat([c_in * x, current.flatten(1), history, c_in], 1)
        hidden = self.latent_embed(latents) + (actions + self.context(batch)[:, 0]) * keep
        for block in self.blocks:
            hidden = hidden + self.drop(run_layer(block, self.recompute, F.layer_norm(hidden, hidden.shape[-1:])))
        mean, log_variance = self.head(gain * hidden).float().chunk(2, 1)
        kept = (log_variance - 2 - 2 * sigma.log()).sigmoid()  # variance / (variance + σ²)
        clean = torch.lerp(mean, x / c_in, kept)
        return ((x - clean / c_in) / sigma).view_as(current)


class Block(nn.Module):
    """Attention over all views of a frame, causal attention over time, and an MLP, each under the frame's AdaLN."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.space = SelfAttention(width, heads)
        self.time = SelfAttention(width, heads)
        self.mlp = mlp(width, 4 * width, width)
        self.adaln = zeroed(Linear(width, 9 * width))

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:  # (B, T, tokens, D), (B, T, D)
        for_space, for_time, for_mlp = self.adaln(cond)[:, :, None].chunk(3, -1)

        shift, scale, gate = for_space.chunk(3, -1)
        y = self.space(modulate(x, shift, scale).flatten(0, 1))
        x = x.addcmul(1 + gate, y.view_as(x))

        shift, scale, gate = for_time.chunk(3, -1)
        y = self.time(rearrange(modulate(x, shift, scale), "b t n d -> (b n) t d"), causal=True)
        x = x.addcmul(1 + gate, rearrange(y, "(b n) t d -> b t n d", b=len(x)))

        shift, scale, gate = for_mlp.chunk(3, -1)
        y = self.mlp(modulate(x, shift, scale))
        return x.addcmul(1 + gate, y)


def choose_patch(args: Namespace, h: int, w: int) -> int:
    """--latent_patch, or the side that gives about 16 tokens a view at tiny, and otherwise about 128."""
    sides = [side for side in range(1, h + 1) if h % side == 0 and w % side == 0]
    if args.latent_patch:
        require(args.latent_patch in sides, f"--latent_patch {args.latent_patch} does not divide latents of {h} × {w}")
        return args.latent_patch
    wanted = 16 if args.preset == "tiny" else 128
    return min(sides, key=lambda side: abs(math.log(h * w / side**2 / wanted)))


class DiT(Denoiser):
    """With --keep_first, each number that it returns also takes a share of the noisy, current and first frames.

    So what stands still is copied, and need not pass through a narrow token, where a long rollout would wear it away.
    Ebert et al. (arXiv 1710.05268) copy pixels from the first frame for the same reason.
    """

    def __init__(self, args: Namespace, shape: Shape) -> None:
        super().__init__(args, shape, args.d_model)
        channels, h, w = shape["latent"]
        width = args.d_model
        self.patch = choose_patch(args, h, w)
        self.recompute = args.grad_checkpoint
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

        self.patch_embed = Linear(channels * self.patch**2, width)
        # Each token starts from the current frame in and around its cell, which is where objects will move in from.
        self.current_embed = nn.Conv2d(channels, width, 3 * self.patch, stride=self.patch, padding=self.patch)
        self.place_embed = nn.Parameter(0.5 * torch.randn(h * w // self.patch**2, width))
        self.view_embed = nn.Parameter(0.5 * torch.randn(shape["views"], 1, width))
        self.frame_embed = learned(args.num_history + args.num_frames - 1, width)
        actions_a_frame = args.max_skip * shape["action_count"]
        self.action_embed = Linear((actions_a_frame + 1) * shape["action_dim"] + 1, width)
        self.noise_embed = Linear(16, width)
        self.cond_mlp = mlp(width, width, width)
        self.blocks = nn.ModuleList(Block(width, args.n_heads) for _ in range(args.depth))
        self.final_adaln = zeroed(Linear(width, 2 * width))
        outputs = 4 if args.keep_first else 1
        self.head = zeroed(Linear(width, outputs * channels * self.patch**2))
        if self.follows_state:
            self.motion_embed = zeroed(Linear(shape["state_dim"], width))

    def fit_statistics(self, pairs: Tensor, views: Tensor) -> None:
        latents = pairs[:, 0][views].numpy()
        self.mean.copy_(torch.tensor(latents.mean((0, 2, 3)))[:, None, None])
        self.std.copy_(torch.tensor(latents.std((0, 2, 3)) + 1e-4)[:, None, None])

    def condition(self, c_noise: Tensor, past: int, future: int, batch: data.Batch) -> Tensor:
        """(B, past + future, D): each frame's actions and time step, with the noise level and the instruction."""
        actions = batch["actions"][:, past + 1 :]  # (B, future, actions a frame, A)
        so_far = actions.sum(2).cumsum(1) / (2 * actions.shape[2])  # if actions are velocities, the displacement
        skip = repeat(batch["skip"] - 1.0, "b -> b t 1", t=future)
        cond = self.action_embed(torch.cat([actions.flatten(2), so_far, skip], -1))
        if self.follows_state:
            cond = cond + self.motion_embed(self.robot_motion(batch) / 4)  # a chunk is about four steps long
        cond = F.pad(cond, (0, 0, past, 0))  # past frames get no actions
        angles = c_noise[:, None, None] * torch.arange(1, 9, device=c_noise.device) / 2
        level = self.noise_embed(torch.cat([angles.cos(), angles.sin()], -1) / 2)
        cond = (cond + self.context(batch)) * batch["keep"][:, None, None]
        cond = cond + level + self.frame_embed[: past + future]
        return F.silu(self.cond_mlp(F.silu(cond)) + cond)

    def backbone(self, x: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        past = history.shape[1]
        cond = self.condition(sigma.log() / 4, past, x.shape[1], batch)
        sizes = {"i": self.patch, "j": self.patch, "v": x.shape[2], "h": x.shape[4] // self.patch}
        copied = [x, current, history[:, :1]]

        x = torch.cat([history, x], 1)
        around = rearrange(self.current_embed(current.flatten(0, 2)), "(b v) d h w -> b 1 v (h w) d", b=len(x))
        x = self.patch_embed(rearrange(x, "b t v c (h i) (w j) -> b t v (h w) (c i j)", **sizes))
        x = x + (2 * around + self.place_embed + self.view_embed)
        x = x.flatten(2, 3)  # (B, T, tokens, D)
        for block in self.blocks:
            x = run_layer(block, self.recompute, x, cond)
        shift, scale = self.final_adaln(cond[:, past:, None]).chunk(2, -1)
        x = self.head(modulate(x[:, past:], shift, scale))
        output, *shares = rearrange(x, "b t (v h w) (n c i j) -> n b t v c (h i) (w j)", c=current.shape[3], **sizes)
        for share, frame in zip(shares, copied):
            output = output + share * frame
        return output


class SVD(Denoiser):
    """The published model, under the names that its checkpoints use. Views are stacked along the height."""

    redraws_current = True
    added_ids: Tensor

    def __init__(self, args: Namespace, shape: Shape, pretrained: bool) -> None:
        unet = svd.open_unet(args, shape, pretrained)
        width = unet.config.cross_attention_dim
        super().__init__(args, shape, width)
        self.unet = unet
        self.scale = shape["latent_scale"]
        self.action_encoder = nn.ModuleDict({"action_encode": mlp(shape["action_dim"], width, width, width)})
        for layer in self.action_encoder.get_submodule("action_encode").children():
            if isinstance(layer, Linear):
                nn.init.kaiming_normal_(layer.weight)
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("std", torch.ones(()), persistent=False)
        self.register_buffer("added_ids", torch.tensor([[7.0, 127.0, 0.0]]), persistent=False)  # fps, motion, noise

    def backbone(self, x: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        poses = batch["actions"][:, :, 0]
        cond = self.action_encoder["action_encode"](poses) + self.context(batch)
        cond = cond * batch["keep"][:, None, None]
        x = torch.cat([history, x], 1)
        x = torch.cat([x, current.expand_as(x) / self.scale], 3)  # every frame sees the current one, in its channels
        x = rearrange(x, "b t v c h w -> b t c (v h) w")
        x = self.unet(x, sigma.log() / 4, cond, self.added_ids.expand(len(x), -1)).sample
        return rearrange(x[:, history.shape[1] :], "b t c (v h) w -> b t v c h w", v=current.shape[2])


def make_denoiser(args: Namespace, shape: Shape, pretrained: bool = False) -> Denoiser:
    if args.backbone == "svd":
        return SVD(args, shape, pretrained)
    return MLP(args, shape) if args.backbone == "mlp" else DiT(args, shape)


# -------------------------------------------------------------------------------------------------------------- sample

# A training batch's keys. Each shape follows the batch's own axis. T counts the past, current and future frames.
PER_WINDOW = {
    "views": "(V,) which are real cameras, and do not only pad the batch",
    "scored": "(V,) which of those count in the loss",
    "state_columns": "(S,) which numbers of a state are this robot's",
    "embodiment": "() the robot's number",
    "text": "(L,) the instruction's hashed words, or a frozen encoder's vector",
    "skip": "() cached frames from one of the clip's frames to the next",
    "keep": "() whether the model sees the actions and the instruction",
}
PER_CHUNK = {
    "latents": "(chunks, T, V, C, h, w) as the codec gives them",
    "actions": "(chunks, T, actions a frame, A) the scaled actions taken before each frame",
    "states": "(chunks, 2 + future, S) in the frame before the current one, in that one, and in the future ones",
    "inside": "(chunks,) false for one that runs past the episode's end",
    "noise": "(chunks, T + 1, V, C, h, w) unit normal. svd has the current frame twice: as context, and to denoise",
    "sigma": "(chunks,) the noise level of the future frames",
    "context_sigmas": "(chunks, past + 1) that of each past frame, and of the current one",
}
PER_CLIP = {
    "clip_latents": "(CLIPS, 2 + n, V, C, h, w) for `ObjectDynamics`, if there is one. Some are synthetic misses",
    "clip_states": "(CLIPS, 2 + n, S) likewise",
    "clip_inside": "(CLIPS, n) false for a frame past the episode's end",
}


def kept_in_training(args: Namespace) -> int:
    """The published model uses --keep_first in its rollouts, but not in training."""
    return 0 if args.svd_model_path else args.keep_first


def read_window(reader: Reader, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """Chunks that follow one another, each with its past and current frames, and with its noise."""
    args = reader.args
    chunks = args.unroll * math.ceil(args.train_chunks / args.unroll)
    last = window.end - 1
    widest_skip = (last - window.start) // (args.num_frames - 1)
    skip = min(int(rng.integers(1, args.max_skip + 1)), widest_skip)
    if window.cache.time_factor > 1:  # such a latent cannot skip the frames inside it
        skip = 1
    chunk_length = skip * (args.num_frames - 1)
    start = window.start
    if chunks > 1:  # `window` has room for one chunk, so pick a first frame with room for all, if there is one
        latest = max(window.first, last - chunks * chunk_length)
        start = int(rng.integers(window.first, latest, endpoint=True))
    gap = 0 if rng.random() < args.history_repeat else args.history_gap * skip
    offsets = np.concatenate([gap * np.arange(-args.num_history, 0), skip * np.arange(args.num_frames)])
    frames = start + chunk_length * np.arange(chunks)[:, None] + offsets
    if kept_in_training(args):  # a rollout can have begun at any earlier frame, and half begin at the episode's first
        elapsed = rng.integers(2 * (start - window.first), endpoint=True) if gap else 0
        frames[:, : args.keep_first] = start - elapsed
    sample = reader.rows(window, np.minimum(frames, last).ravel(), skip)
    for name in ("latents", "actions"):
        sample[name] = sample[name].reshape(*frames.shape, *sample[name].shape[1:])
    sample["scored"] = sample["views"]
    sample["inside"] = frames[:, -1] <= last
    is_start = gap * args.num_history == 0
    if is_start and args.past_actions:  # as in a rollout, the unknown earlier actions equal the first ones
        sample["actions"][:: args.unroll, -2] = sample["actions"][:: args.unroll, -1]
    onward = frames[:, args.num_history :]
    previous = onward[:, :1] - (skip if gap else 0)
    sample["states"] = reader.chunk_states(window, np.concatenate([previous, onward], 1))
    return sample | draw_noise(args, sample["latents"].shape, rng)


# ----------------------------------------------------------------------------------------------------------- diffusion
# The noise, the target and the sampler, for every backbone. A noisy frame is the clean one plus σ times a unit normal.


def draw_noise(args: Namespace, shape: tuple[int, ...], rng: np.random.Generator) -> data.Sample:
    """All that is random about the loss of latents of this shape, (chunks, frames, ...)."""
    chunks, frames, *latent_shape = shape
    history_sigmas = rng.normal(0, args.history_noise, (chunks, args.num_history))
    history_sigmas[:, : kept_in_training(args)] = 0  # a rollout's first frame is a true one
    current_sigmas = rng.uniform(0, args.current_noise, (chunks, 1))
    context_sigmas = np.concatenate([history_sigmas, current_sigmas], 1)
    if args.noise_skew:  # little noise teaches precision, and much of it teaches the way back from a bad state
        context_sigmas *= (current_sigmas / max(args.current_noise, 1e-9)) ** args.noise_skew
    noise = rng.standard_normal((chunks, frames + 1, *latent_shape), np.float32)
    sigma = np.exp(rng.normal(args.sigma_mean, 1.6, chunks))
    keep = rng.random() >= args.cond_dropout
    return {"noise": noise, "sigma": np.float32(sigma), "context_sigmas": np.float32(context_sigmas), "keep": keep}


def denoising_errors(model: Denoiser, denoised: Tensor, clean: Tensor, sigma: Tensor, args: Namespace) -> Tensor:
    """The target is the clean frame, under EDM's weight, which gives the error unit size at every σ."""
    squared = (denoised - clean).square() * per_window(model.sigma_data**-2 + sigma**-2)
    # l1 is minimised by the median, so an object that most likely stays still is predicted to stay still.
    return (squared + 1e-4).sqrt() if args.error == "l1" else squared


def sampling_sigmas(args: Namespace) -> list[float]:
    roots = np.linspace(args.sigma_max ** (1 / 7), args.sigma_min ** (1 / 7), args.sample_steps)
    return [*(roots**7).tolist(), 0.0]


def sample_chunk(model: Denoiser, context: Tensor, noise: Tensor, batch: data.Batch, args: Namespace) -> Tensor:
    """Euler steps from noise to the frames after `context`, which is the past frames and then the current one."""
    history = context[:, :-1]
    current = context[:, -1:]
    guidance = torch.linspace(1, args.guidance, args.num_frames, device=noise.device).view(-1, 1, 1, 1, 1)
    if not model.redraws_current:
        guidance = guidance[1:]
    ones = noise.new_ones(len(noise))
    sigmas = sampling_sigmas(args)
    x = current + sigmas[0] * noise
    for sigma, next_sigma in itertools.pairwise(sigmas):
        clean = model(x, sigma * ones, history, current, batch | {"keep": ones})
        if args.guidance != 1:
            unguided = model(x, sigma * ones, history, current, batch | {"keep": 0 * ones})
            clean = torch.lerp(unguided, clean, guidance[: x.shape[1]])
        clean = model.confine(clean) * per_view(batch["views"])
        x = torch.lerp(clean, x, next_sigma / sigma)
    return x[:, 1:] if model.redraws_current else x


# ------------------------------------------------------------------------------------------------------------- rollout


def rollout(
    model: Denoiser, past: data.Batch, actions: Tensor, args: Namespace, ends_chunk: bool = False
) -> tuple[Tensor, Tensor, data.Batch]:
    """The frames and the states that follow `actions` (B, n, actions a frame, A), and the `past` for the next call.

    Scores, `WorldModel.step`, play and agents all come here, with or without gradients. Latents are standardised.
    Beside the keys of PER_WINDOW, and those of `rest.entries`, `past` has:

    latents      (B, T, V, C, h, w) the frames that are remembered, from the rollout's first to the current one
    actions      (B, T + waiting, ...) the actions taken before them, or NaN, and then those of an unfinished chunk
    last_states  (B, 2, S) in the previous frame and the current one. What is unknown is estimated from the frames
    seed         (B,) of each episode's own noise. Without it the noise is torch's

    An unfinished chunk is sampled again with the next actions, so that many short rollouts equal one long one.
    With `ends_chunk`, it is taken as it is.
    """
    frames = list(past["latents"].unbind(1))
    known = len(frames)
    wanted = actions.shape[1]
    earlier = past["actions"]
    if wanted:  # the unknown actions before an initial state are taken to equal the first ones
        earlier = torch.where(earlier.isnan(), actions[:, :1], earlier)
    actions = torch.cat([earlier, actions], 1)
    total = actions.shape[1]
    motions = rest.motions(actions[:, known - 1 :].detach(), past)
    chunk_length = args.num_frames - 1

    def context_at(now: int) -> tuple[list[int], Tensor]:
        """The history is every `history_gap`-th frame back from the current one. The first frame anchors the scene."""
        context_rows = [max(0, now - args.history_gap * back) for back in range(args.num_history, -1, -1)]
        context_rows[: args.keep_first] = [0] * args.keep_first
        return context_rows, torch.stack([frames[row] for row in context_rows], 1)

    previous, state = past["last_states"].unbind(1)
    if model.dynamics and (state.isnan() & past["state_columns"]).any():
        context_rows, context = context_at(known - 1)
        estimate = model.dynamics.estimate(context, model.sigma_data, actions[:, context_rows], past)
        state = torch.where(state.isnan(), estimate, state)
    states = [torch.where(previous.isnan(), state, previous), state]

    for now in range(known - 1, total - 1, chunk_length):
        context_rows, context = context_at(now)
        # dit is causal, so it can stop short. svd always makes a whole chunk, and holds the last pose.
        count = chunk_length if model.redraws_current else min(chunk_length, total - 1 - now)
        future_rows = [min(now + ahead, total - 1) for ahead in range(1, count + 1)]
        last_states = torch.stack(states[-2:], 1)
        next_states = model.next_states(last_states, context[:, -1], actions[:, [now, *future_rows]], past)
        batch = past | {"actions": actions[:, context_rows + future_rows]}
        batch["states"] = torch.cat([last_states[:, 1:], next_states], 1)
        done = now + 1 - known
        noise = rollout_noise(past, done, count + 1 if model.redraws_current else count)
        chunk = sample_chunk(model, context, noise, batch, args)
        if model.objects:  # only mlp has them, so a chunk is one frame
            previous, current = flat(torch.stack([frames[max(0, now - 1)], frames[now]], 1), last_states).unbind(1)
            moved, _ = model.objects(previous, current, flat(chunk, next_states)[:, 0], past)
            chunk, _ = unflat(moved[:, None], chunk)
            chunk = model.confine(chunk) * per_view(past["views"])
        states += next_states.unbind(1)
        for frame, motion in zip(chunk.unbind(1), motions[:, done:].unbind(1)):
            pace = motion.clamp_max(1).view(-1, 1, 1, 1, 1)  # 1, except in an old model: parts/legacy/rest.py
            frames.append(torch.lerp(frames[-1], frame.float(), pace))

    # What is remembered: the first frame, and as many of the latest as the history can reach.
    waiting = 0 if ends_chunk or model.redraws_current else (total - known) % chunk_length
    now = total - 1 - waiting
    reach = args.num_history * args.history_gap
    kept_rows = [0, *(max(0, now - back) for back in range(max(1, reach), -1, -1))]
    later = past | {"latents": torch.stack([frames[row] for row in kept_rows], 1)}
    later["actions"] = actions[:, kept_rows + list(range(now + 1, total))]
    done = now + 1 - known
    later["last_states"] = torch.stack(states[done : done + 2], 1)
    if done:
        later["motion"] = motions[:, done - 1]
        if "seed" in past:
            later["seed"] = past["seed"] + done
    end = 2 + total - known  # of the states that were asked for: svd may have made more
    return torch.stack(frames, 1)[:, total - wanted :], torch.stack(states, 1)[:, end - wanted : end], later


def rollout_noise(past: data.Batch, done: int, frames: int) -> Tensor:
    """For a chunk of so many frames. An episode's own depends on its seed and on the frames that are `done`."""
    count, _, *frame_shape = past["latents"].shape
    device = past["latents"].device
    if "seed" not in past:
        return torch.randn(count, frames, *frame_shape, device=device)
    generators = [np.random.default_rng(seed + done) for seed in past["seed"].tolist()]
    noise = np.stack([rng.standard_normal((frames, *frame_shape), np.float32) for rng in generators])
    return torch.from_numpy(noise).to(device)


# ---------------------------------------------------------------------------------------------------------------- loss


def state_error(predicted: Tensor, true: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """For each clip, a smoothed L1 loss of the numbers that are known."""
    gaps = (predicted - true).nan_to_num() / scale
    return (gaps.square() + 1e-4).sqrt().flatten(1).mean(1)


def chunk_loss(
    model: Denoiser, chunk: data.Batch, args: Args, own_frames: list[Tensor], last_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each clip's loss, with its future frames and states.

    `own_frames` are the model's predictions up to the current frame, and `last_states` the two that go with them.
    """
    past = args.num_history
    latents = model.standardise(chunk["latents"], chunk["views"])
    noise = chunk["noise"]

    # The past and the current frame get noise, so that a rollout copes with its own errors. Where the model has
    # predicted them, it sees those errors themselves, and its gradient flows back through them.
    context_sigmas = chunk["context_sigmas"][..., None, None, None, None]
    context_noise = context_sigmas * noise[:, : past + 1]
    if args.shared_noise:  # or the past would give that noise away, and nothing would teach what a frame looks like
        context_noise[:, :past] += context_noise[:, past:]
        context_sigmas = context_sigmas[:, past:]
    context = (latents[:, : past + 1] + context_noise) * (context_sigmas**2 + 1).rsqrt()
    if own_frames:
        frames = list(context.unbind(1))
        for back, frame in enumerate(own_frames[:: -args.history_gap][: past + 1 - kept_in_training(args)]):
            frames[past - back] = frame
        context = torch.stack(frames, 1)

    # The state comes first, and the frames follow it. Neither's loss changes the other's network.
    next_states = model.next_states(last_states, context[:, -1].detach(), chunk["actions"][:, past:], chunk)
    states = torch.cat([last_states[:, 1:], next_states], 1).detach()

    sigma = chunk["sigma"]
    target = latents[:, past:] if model.redraws_current else latents[:, past + 1 :]
    noisy = target + per_window(sigma) * noise[:, -target.shape[1] :]
    denoised = model(noisy, sigma, context[:, :past], context[:, past:], chunk | {"states": states})
    errors = denoising_errors(model, denoised, target, sigma, args).mean((1, 3, 4, 5))  # (B, V)
    loss = (errors * chunk["scored"]).sum(1) / chunk["views"].sum(1)

    if model.dynamics:
        state_loss = state_error(next_states, chunk["states"][:, 2:], model.dynamics.change_std)
        if not own_frames:
            rows = slice(past + 1)
            estimate = model.dynamics.estimate(latents[:, rows], model.sigma_data, chunk["actions"][:, rows], chunk)
            state_loss = state_loss + state_error(estimate, chunk["states"][:, 1])
        loss = loss + args.state_weight * state_loss
    return loss * chunk["inside"], denoised[:, 1 - args.num_frames :] * per_view(chunk["views"]), next_states


def object_loss(model: Denoiser, batch: data.Batch) -> Tensor:
    """One loss for each row of the batch. The objects follow their own predictions, and the robot its recording."""
    assert model.objects
    clips = {name: batch[name].repeat_interleave(CLIPS, 0) for name in ("views", "embodiment")}
    latents = model.standardise(batch["clip_latents"].flatten(0, 1), clips["views"])
    true = flat(latents, batch["clip_states"].flatten(0, 1))
    path = [true[:, 0], true[:, 1]]
    gates = []
    for following in true[:, 2:].unbind(1):
        predicted, gate = model.objects(path[-2], path[-1], following, clips)
        path.append(predicted)
        gates.append(gate)
    gaps = (torch.stack(path[2:], 1) - true[:, 2:]).nan_to_num() / model.objects.change_std
    # Objects mostly rest, so without a loss of its own the gate can close for good.
    speeds = true[:, 1:].diff(dim=1).nan_to_num().abs() / model.objects.change_std
    gate_errors = F.binary_cross_entropy_with_logits(torch.stack(gates, 1), (speeds > 0.5).float(), reduction="none")
    is_object = model.objects.is_object[clips["embodiment"], None]
    errors = (gaps.square() + 1e-4).sqrt() + 0.02 * gate_errors
    errors = (errors * is_object).sum(2) / is_object.sum(2).clamp_min(1)
    return (errors.view_as(batch["clip_inside"]) * batch["clip_inside"]).mean((1, 2))


def diffusion_loss(model: Denoiser, batch: data.Batch, args: Args, unroll: int = 1) -> Tensor:
    """One loss for each clip.

    A clip's chunks are cut into runs of `unroll`. A run starts from true frames, and goes on from the model's own.
    """
    windows, chunks = batch["inside"].shape
    runs = chunks // unroll
    shared = {name: value.repeat_interleave(runs, 0) for name, value in batch.items() if name not in PER_CHUNK}
    own_frames: list[Tensor] = []
    states = batch["states"][:, ::unroll, :2].flatten(0, 1)
    losses = []
    for index in range(unroll):
        chunk = shared | {name: batch[name][:, index::unroll].flatten(0, 1) for name in PER_CHUNK}
        loss, next_frames, next_states = chunk_loss(model, chunk, args, own_frames, states[:, -2:])
        own_frames += next_frames.unbind(1)
        states = torch.cat([states, next_states], 1)
        losses.append(loss)
    loss = torch.stack(losses, 1).view(windows, chunks).mean(1)
    return loss + args.state_weight * object_loss(model, batch) if model.objects else loss


# ------------------------------------------------------------------------------------------------------- a trained one


class WorldModel(Simulator):
    """A trained model as a batch of simulators, in pixels and raw action units.

    >>> world = WorldModel.load("out/ctrlworld/best.pt")
    >>> world.reset(frames, "push the block to the left")  # (B, V, 3, H, W) uint8
    >>> frames = world.step(actions)  # (B, n × world.actions_per_latent, A) → (B, n, V, 3, H, W) uint8
    >>> world.state, world.reward, world.success, world.end  # (B, S) and three (B,), or None where the data lack it
    """

    _kind = KIND
    _make_denoiser = staticmethod(make_denoiser)
    _rollout = staticmethod(rollout)


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "head", "adaln", "conv_in", "conv_out")  # matrices with such names get AdamW, not Muon


# --init skips these where the new data give them another shape.
DATA_SHAPED = (
    "action_embed",
    "action_encoder.action_encode.0",
    "embodiment_embed",
    "view_embed",
    "text_embed",
    "state_embed",
    "motion_embed",
    "dynamics",
    "objects",
)


def main() -> int:
    args = parse_args()
    run = Run(args, KIND)
    device = run.device
    sources = data.open_sources(args, args.data, needs=NEEDS)
    choose_codec(args, sources)
    run.open(sources)

    # Frozen models, and the caches of their outputs
    init = open_init(args, run)
    codec = open_codec(args, run)
    text = open_text_encoder(args, run, run.saved or init.checkpoint)
    caches = [data.EpisodeCache(source, args, codec.size, codec).prepare() for source in sources]
    embed_text = text.cached(caches, args)
    run.caches_are_ready(caches)  # --cache_only ends here

    # Data
    train, val = data.split(caches, args.num_frames)
    train.weigh_datasets(args.data_weights)
    embodiments, shape = describe_data(args, train, codec, text.width, run.saved, init.checkpoint)
    reader = Reader(args, shape, embodiments, embed_text)
    if args.miss_rate and codec.has_keypoints and not run.saved and "kalman" not in args.legacy:
        add_roles(reader, train)
    suit_little_data(args, len(train), "roles" in shape)
    with_clips = ObjectClips(train, reader)

    def read(window: data.Window, rng: np.random.Generator) -> data.Sample:
        return with_clips(read_window(reader, window, rng), window, rng)

    batches = data.Batches(lambda rng: read(train.draw(rng), rng), args, device, run.step)

    # A trained model keeps reference frames to warp.
    drawer = open_drawer(args, train, reader, codec, run.saved)
    inputs = Inputs(codec, reader, train, of_known_robots(val, embodiments), drawer)
    evaluator = Evaluator(args, run, inputs, rollout, read, diffusion_loss)
    extra = inputs.for_checkpoint()

    # Model and optimizer
    ranks.seed(device, args.seed)
    model = make_denoiser(args, shape, pretrained=bool(args.svd_model_path) and not run.saved).to(device)
    if args.backbone != "svd" and not run.saved:
        model.fit_statistics(*example_pairs(train, shape["views"]))
    if model.dynamics and not run.saved:
        model.dynamics.fit_statistics(state_changes(train, reader))
    if model.objects and not run.saved:
        model.objects.fit_statistics(model.sigma_data, model.dynamics)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN, (0.9, args.beta2), args.decay_vectors)
    guard = NanGuard(args.precision)
    run.restore(model, optimizer, guard, DATA_SHAPED, init.weights_for(model, reader, run))
    averaged = model  # this is what is evaluated and used
    if args.ema:
        averaged = copy.deepcopy(model).requires_grad_(False)
        if run.saved and "ema" in run.saved.extra:
            averaged.load_state_dict(run.saved.extra["ema"])
        extra["ema"] = averaged.state_dict()
    outcomes = open_outcomes(reader, run, init.checkpoint)
    del init  # it may be large

    run.begin(model)
    if outcomes:  # reward and success are learned from true frames, so they come first
        outcomes.fit(model, inputs, run)
        extra |= outcomes.for_checkpoint()
    if codec.decodes and run.step == 0 and not run.stop.signal:
        run.sample("codec", evaluator.round_trip)
        if not args.smoke:
            evaluator.check_ceiling()
    with evaluating(model):
        run.count_flops(partial(diffusion_loss, model, batches.example(), args))
    if args.compile:
        model.compile(dynamic=False)
    objective = Objective(model, diffusion_loss)
    net = DistributedDataParallel(objective, **ranks.ddp_options(device)) if ranks.size() > 1 else objective
    checkpoint = partial(run.checkpoint, model, optimizer, **extra)
    writes_videos = codec.decodes and not args.no_sample_video

    try:
        while guard.bad_steps <= args.nan_cap:
            if run.is_due(args.eval_every) and not run.is_evaluated:
                run.save_if_stale(checkpoint)
                with evaluating(averaged):
                    scores = evaluator.scores(averaged, outcomes.network if outcomes else None)
                merit = scores["psnr"] if codec.decodes else -scores["latent_mse"]
                run.record(scores, -scores["loss"] if model.objects else merit)  # PSNR has no synthetic misses
            if writes_videos and (run.is_due(args.eval_every) or run.is_due(args.video_every)):
                with evaluating(averaged):
                    run.sample("rollout", partial(evaluator.video, averaged), evaluator.fps, args.video_save_local)
            if run.is_due(args.save_every) or run.is_best or run.is_over:
                run.save(checkpoint())
            if run.is_over:
                break

            # Forward and backward, one micro-batch at a time
            stats = run.start_step()
            guard.remember_buffers(model)
            lr = cosine(run.step, args)
            optimizer.set_lr(lr)
            unroll = args.unroll if run.step >= args.unroll_after * args.max_steps else 1
            for micro, batch in enumerate(next(batches)):
                ranks.seed(device, args.seed, run.step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        loss = net(batch, args, unroll).mean()
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss})

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = run.mean_over_ranks(stats)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
                if args.ema:
                    update_average(averaged, model, args.ema, run.step)
            else:
                guard.undo_bad_step(model, row)
            optimizer.zero_grad()

            run.end_step(row["loss"], batches.waited)
            if every(args.log_every, run.step) or run.step == args.max_steps:
                run.log(row | {"lr": lr})
    except Exception:
        if guard.abandon_step(model):
            run.rescue(checkpoint())
        raise

    evaluator.say_what_it_lacks(run.progress.eval)
    run.export(partial(svd.published_form, averaged, embodiments, codec, args))
    return run.finish()


if __name__ == "__main__":
    run_main(main)
