"""A joint-embedding predictive model that plans: LeWorldModel, with distances on the Lorentz manifold.

python train_jepa.py --data world:tworoom --trm hybrid
torchrun --nproc_per_node=8 train_jepa.py --data /my/episodes --preset full

`JEPA.load(path).plan(frame, goal)` gives actions, and `.get_cost` serves stable-worldmodel's solvers.
See docs/jepa.md.
"""

import colorsys
import copy
import math
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import ImageOps
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import (
    Linear,
    SelfAttention,
    cap_norm,
    cone_violations,
    evaluating,
    exp_map,
    learned,
    lorentz_distance,
    mlp,
    modulate,
    run_layer,
    safe_norm,
    to_poincare,
    zeroed,
)
from optim import MuonAdamW, NanGuard, cosine, every
from sources import Environment, Source, World, discrete, scaling
from sources.environment import Simulator, State
from sources.frames import fit_all
from sources.world import Canvas
from support import aliases, checkpoints, flags, hardware, metrics, policies, ranks, resume, scripts, summary, video
from support.checkpoints import Checkpoint, Progress
from support.errors import require, run_main
from support.flags import Args, Switch, integer, real
from support.folder import RunFolder
from support.logger import Logger
from support.logs import note, say
from support.meter import Meter
from support.stop import StopRequest

KIND = "jepa"  # what its checkpoints hold
NEEDS = ("video", "actions")  # what it trains on

# ------------------------------------------------------------------------------------------------------------- flags

# fmt: off
PRESETS: dict[str, tuple[Any, Any, Any]] = {
    #                     tiny    small   full
    "max_steps":         (800,    30_000, 100_000),
    "total_batch":       (64,     128,    128),
    "optimizer":         ("muon", "muon", "adamw"),
    "lr":                (3e-3,   5e-4,   5e-5),
    "warmup_steps":      (30,     500,    1000),
    "num_workers":       (1,      4,      8),
    "encoder":           ("cnn",  "cnn",  "vit"),
    "height":            (32,     64,     224),
    "width":             (32,     64,     224),
    "patch":             (8,      8,      14),
    "encoder_width":     (64,     192,    192),
    "encoder_depth":     (3,      4,      12),
    "encoder_heads":     (2,      3,      3),
    "d_model":           (32,     192,    192),
    "d_projector":       (128,    1024,   2048),
    "depth":             (2,      4,      6),
    "n_heads":           (1,      8,      16),
    "head_dim":          (32,     64,     64),
    "d_mlp":             (128,    1024,   2048),
    "history_size":      (1,      3,      3),
    "dropout":           (0.0,    0.1,    0.1),
    "sigreg_directions": (128,    1024,   1024),
    "cem_samples":       (100,    300,    300),
    "cem_iterations":    (10,     30,     30),
    "cem_elites":        (10,     30,     30),
    "trm_steps":         (2000,   5000,   10_000),
    "eval_every":        (300,    2000,   5000),
    "save_every":        (500,    2000,   10_000),
}
# With --encoder points, these take their place.
POINTS_PRESETS: dict[str, tuple[Any, Any, Any]] = {
    #                      tiny        small       full
    "max_steps":          (3600,       30_000,     100_000),
    "total_batch":        (40,         128,        128),
    "eval_every":         (1200,       2000,       5000),
    "optimizer":          ("muon",     "muon",     "muon"),
    "lr":                 (6e-3,       1e-3,       5e-4),
    "dense_windows":      (True,       True,       False),
    "patch":              (2,          2,          4),
    "encoder_width":      (16,         64,         128),
    "encoder_depth":      (1,          2,          4),
    "n_points":           (8,          16,         32),
    "d_model":            (8,          16,         32),
    "predictor":          ("residual", "residual", "residual"),
    "d_predictor":        (96,         256,        512),
    "d_mlp":              (192,        1024,       2048),
    "head":               (False,      False,      False),
    "dropout":            (0.0,        0.0,        0.0),
    "pred_weight":        (0.0,        0.0,        0.0),
    "sigreg_weight":      (0.015,      0.005,      0.005),
    "sigreg_directions":  (32,         128,        128),
    "contrastive_weight": (1.0,        1.0,        1.0),
    "contrast_rollout":   (True,       True,       True),
    "temperature":        (0.15,       0.15,       0.15),
    "cone_weight":        (0.0,        0.0,        0.0),
    "rollout_weight":     (4.0,        4.0,        4.0),
    "rollout_warmup":     (3600,       30_000,     100_000),
    "rollout_starts":     (3,          3,          3),
    "cem_iterations":     (6,          10,         10),
    "replan_every":       (1,          1,          1),
    "keep_deadline":      (True,       True,       True),
    "whiten_cost":        (True,       True,       True),
    "cost_min":           (0.0,        0.0,        0.0),
    "cost_mean":          (0.0,        0.0,        0.0),
    "cost_progress":      (0.0,        0.0,        0.0),
    "cost_cone":          (0.0,        0.0,        0.0),
}
# A checkpoint is used only with the values of these that it was trained with.
NETWORK_FLAGS = (
    "geometry", "encoder", "height", "width", "patch", "encoder_width", "encoder_depth", "encoder_heads", "d_model",
    "d_predictor", "d_projector", "depth", "n_heads", "head_dim", "d_mlp", "history_size", "curvature",
    "learn_curvature", "max_tangent_norm", "stabilize", "n_points", "predictor", "head", "whiten_cost",
    "cnn_activation",
)
# Older checkpoints lack these.
ADDED_FLAGS = {
    "predictor": "adaln", "d_predictor": 0, "head": True, "rollout_starts": 1, "contrast_rollout": False,
    "keep_deadline": False, "whiten_cost": False, "cem_correlation": 0.0, "cnn_activation": "gelu", "reader": 3,
}
# summary.json keeps these beside the planning scores.
PROTOCOL_FLAGS = (
    "goal_steps", "budget", "hard_budget", "frame_stride", "horizon", "replan_every", "cem_samples", "cem_iterations",
    "cem_elites", "cem_correlation", "keep_deadline", "trm",
)
# fmt: on


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    flags.add_mixing_flags(parser)
    parser.set_defaults(data=["world:tworoom"], frame_stride=5, min_lr_ratio=0.02, weight_decay=1e-3, eval_batches=8)
    parser.epilog = flags.describe_presets("--encoder points", POINTS_PRESETS)

    group = parser.add_argument_group("network")
    group.add_argument(
        "--geometry",
        choices=["hyperbolic", "euclidean", "lewm"],
        default="hyperbolic",
        help="euclidean swaps the distance; lewm also has no head",
    )
    group.add_argument("--encoder", choices=["cnn", "vit", "points"], help="points are places in the picture")
    group.add_argument("--height", type=integer(8, 8192), help="of a frame, in px")
    group.add_argument("--width", type=integer(8, 8192), help="of a frame, in px")
    group.add_argument("--patch", type=integer(1), help="the ViT's patch, or the pixels to a cell of the points' maps")
    group.add_argument("--n_points", type=integer(1), default=8, help="that --encoder points finds")
    group.add_argument("--encoder_width", type=integer(8), help="the ViT's width, or the last convolution's channels")
    group.add_argument("--encoder_depth", type=integer(1), help="the encoder's layers")
    group.add_argument("--cnn_activation", choices=["relu", "gelu"], default="relu", help="gelu is slow on a CPU")
    group.add_argument("--encoder_heads", type=integer(1), help="the ViT's heads")
    group.add_argument("--d_model", type=integer(2), help="width of an embedding")
    group.add_argument(
        "--predictor",
        choices=["adaln", "residual"],
        default="adaln",
        help="residual adds the action to its input, and predicts the change of the embedding",
    )
    group.add_argument("--d_predictor", type=integer(), default=0, help="the predictor's width; 0 is --d_model")
    group.add_argument("--d_projector", type=integer(1), help="hidden width of both projectors")
    group.add_argument("--depth", type=integer(1), help="the predictor's blocks")
    group.add_argument("--n_heads", type=integer(1), help="its heads")
    group.add_argument("--head_dim", type=integer(1), help="their width")
    group.add_argument("--d_mlp", type=integer(1), help="its MLP's hidden width")
    group.add_argument("--history_size", type=integer(1), help="frames that it sees")
    group.add_argument("--head", action=Switch, default=True, help="an MLP between embeddings and their distances")
    group.add_argument("--curvature", type=real(1e-3, 50), default=1.0, help="c, where the manifold's curvature is −c")
    group.add_argument("--learn_curvature", action=Switch, help="train it too")
    group.add_argument("--max_tangent_norm", type=real(1e-3, 20), default=5.0, help="cap on a tangent vector")
    group.add_argument("--stabilize", action=Switch, default=True, help="scale tangent vectors, and cap them softly")

    group = parser.add_argument_group("loss")
    group.add_argument("--total_batch", type=integer(), help="which the ranks share, unless --batch_size is given")
    group.add_argument("--dropout", type=real(0, 0.99), help="in the predictor")
    group.add_argument("--pred_weight", type=real(), default=1.0, help="of a prediction's squared distance")
    group.add_argument("--sigreg_weight", type=real(), default=0.09, help="of SIGReg, which prevents collapse")
    group.add_argument("--contrastive_weight", type=real(), default=0.05, help="of telling a target from the others")
    group.add_argument("--cone_weight", type=real(), default=0.05, help="of a later frame leaving its parent's cone")
    group.add_argument("--rollout_weight", type=real(), default=0.25, help="of a rollout's error in embeddings")
    group.add_argument("--rollout_hyp_weight", type=real(), default=0.0, help="of a rollout's squared distance")
    group.add_argument("--tangent_weight", type=real(), default=0.0, help="of a prediction's error in embeddings")
    group.add_argument("--radius_weight", type=real(), default=0.0, help="of norms above --radius_target")
    group.add_argument("--num_preds", type=integer(1), default=1, help="steps of the predictor before the loss")
    group.add_argument("--rollout_steps", type=integer(1), default=3, help="length of the autoregressive rollout")
    group.add_argument("--rollout_starts", type=integer(1), default=1, help="rollouts from a window, a frame apart")
    group.add_argument("--contrast_rollout", action=Switch, help="the contrastive term takes all of a rollout's steps")
    group.add_argument("--dense_windows", action=Switch, help="windows start at any step, so every frame is cached")
    group.add_argument("--rollout_warmup", type=integer(), default=0, help="steps over which its terms fade in")
    group.add_argument("--sigreg_directions", type=integer(1), help="random projections")
    group.add_argument("--sigreg_knots", type=integer(2), default=17, help="points at which SIGReg compares")
    group.add_argument("--sigreg_range", type=real(1e-3), default=3.0, help="they lie between 0 and this")
    group.add_argument("--temperature", type=real(1e-6), default=0.2, help="of the contrastive term")
    group.add_argument("--label_smoothing", type=real(0, 1), default=0.0, help="of the contrastive term")
    group.add_argument("--cone_offset", type=integer(1), default=1, help="frames from a parent to its child")
    group.add_argument("--cone_min_aperture", type=real(), default=0.1, help="at the rim, in radians")
    group.add_argument("--cone_max_aperture", type=real(), default=1.1, help="at the origin")
    group.add_argument("--cone_margin", type=real(), default=0.02, help="how much further out a child has to be")
    group.add_argument("--cone_angle_weight", type=real(), default=1.0, help="of leaving the cone")
    group.add_argument("--cone_radius_weight", type=real(), default=1.0, help="of not being further out")
    group.add_argument("--radius_target", type=real(), default=2.0, help="norm past which the radius term starts")

    group = parser.add_argument_group("planning")
    group.add_argument("--eval_episodes", type=integer(), default=100, help="goals in an evaluation; 0 plans none")
    group.add_argument("--goal_steps", type=integer(1), default=25, help="a goal is this many steps after its start")
    group.add_argument("--budget", type=integer(1), default=50, help="steps allowed")
    group.add_argument("--goal_rule", type=flags.function, help="FILE.py:FUNCTION(state, goal): whether it is reached")
    group.add_argument("--hard_budget", type=integer(1), default=150, help="steps allowed for a goal behind the wall")
    group.add_argument("--horizon", type=integer(1), default=5, help="blocks of --frameskip actions in a plan")
    group.add_argument("--replan_every", type=integer(1), default=5, help="blocks carried out before the next plan")
    group.add_argument(
        "--keep_deadline", action=Switch, help="a new plan refines the last one's rest, and ends with it"
    )
    group.add_argument("--cem_samples", type=integer(2), help="candidates in a round of the cross-entropy method")
    group.add_argument("--cem_iterations", type=integer(1), help="rounds")
    group.add_argument("--cem_elites", type=integer(2), help="candidates that shape the next round")
    group.add_argument(
        "--cem_correlation",
        type=real(0, 1),
        default=0.0,
        help="of the noise on one action and the next; near 1 if actions are places to go to",
    )
    group.add_argument("--whiten_cost", action=Switch, help="a direction's unit is its usual change between frames")
    group.add_argument("--cost_last", type=real(), default=1.0, help="weight of the last squared distance to the goal")
    group.add_argument("--cost_min", type=real(), default=0.35, help="of the least one")
    group.add_argument("--cost_mean", type=real(), default=0.15, help="of the mean one")
    group.add_argument("--cost_progress", type=real(), default=0.1, help="of steps that lead away from the goal")
    group.add_argument("--cost_cone", type=real(), default=0.08, help="of the goal being outside a step's cone")
    group.add_argument("--cost_margin", type=real(), default=0.0, help="the progress that each step is asked for")

    group = parser.add_argument_group("trajectory reachability metric (TRM)", "The learned time between two frames.")
    group.add_argument("--trm", choices=["none", "replace", "add", "hybrid"], default="none", help="use in the cost")
    group.add_argument("--trm_input", choices=["euclidean", "tangent", "lorentz"], default="tangent", help="its input")
    group.add_argument("--trm_weight", type=real(), default=0.5, help="its weight in the cost; by default 4 for hybrid")
    group.add_argument("--trm_expectile", type=real(0, 1), default=0.1, help="0.5 fits mean times, and less short ones")
    group.add_argument("--trm_noise", type=real(), default=0.2, help="jitter on its inputs, against false minima")
    group.add_argument("--trm_steps", type=integer(1), help="steps to fit it, before each evaluation")

    aliases.add_reference_flags(parser, KIND)
    args = flags.parse(parser, argv, __file__, KIND, PRESETS)

    if args.data[0].startswith("world:push") and args.preset == "tiny" and args.geometry != "lewm":
        args.prefer(encoder="points")  # on this budget, the CNN does not learn the block's angle
    start = args.prefer_those_of_init(KIND, ["encoder"])
    if "cnn_activation" not in args.stored and (args.stored or start or "config" in args.given):
        args.prefer(cnn_activation="gelu")  # a checkpoint or config that does not name it is from before the flag
    if args.encoder == "points":
        args.prefer_preset(POINTS_PRESETS)
    if args.data[0].startswith("gym:"):  # its things may have momentum, which one frame does not show
        args.prefer(frame_stride=0, history_size=max(2, args.history_size), replan_every=1)
    args.prefer_those_of_init(KIND, (*NETWORK_FLAGS, "frame_stride", "fit"))
    share_batch(args)
    if args.geometry == "lewm":
        args.prefer(pred_weight=1.0, sigreg_weight=0.09, contrastive_weight=0.0, rollout_weight=0.0)
        args.prefer(cost_min=0.0, cost_mean=0.0, cost_progress=0.0)
    if "trm" in args.given and "trm_weight" not in args.given:
        args.trm_weight = 4.0 if args.trm == "hybrid" else 0.5  # between z-scores, the cost would outvote a detour
    if "replan_every" not in args.given:
        args.replan_every = min(args.replan_every, args.horizon)
    if args.smoke:
        args.prefer(eval_episodes=2, hard_budget=args.budget, trm_steps=2)
        args.prefer(cem_samples=4, cem_elites=2, cem_iterations=1)
    check_args(args)
    return args


def share_batch(args: Args) -> None:
    """SIGReg grows with the batch of all ranks together, so that batch stays the same however many there are."""
    asked = args.typed if args.typed & {"batch_size", "total_batch"} else args.given
    if args.smoke or ("batch_size" in asked and "total_batch" not in asked):
        args.total_batch = 0
    if args.total_batch:
        args.batch_size = max(1, args.total_batch // ranks.size())
        args.given.discard("batch_size")


def check_args(args: Args) -> None:
    require((args.min_lr or 0) <= args.lr, f"--min_lr {args.min_lr} is above --lr {args.lr}")
    require(args.batch_size * ranks.size() > 1, "--batch_size must be at least 2: BatchNorm needs a batch")
    require(args.cem_elites <= args.cem_samples, "--cem_elites is above --cem_samples")
    require(args.replan_every <= args.horizon, "--replan_every is above --horizon")
    length = start_length(args)
    require(args.cone_offset < length, f"--cone_offset must be under the window's {length} frames")
    if args.encoder == "vit":
        whole_patches = args.height % args.patch == 0 and args.width % args.patch == 0
        require(whole_patches, "--height and --width must be multiples of --patch")
        require(args.encoder_width % args.encoder_heads == 0, "--encoder_width must be a multiple of --encoder_heads")


def fit_protocol(args: Args, source: Source) -> None:
    """Where the stride is the source's own, goals and budgets stay as many frames away."""
    if not args.frame_stride and source.format == "Gymnasium":
        stride = source.usual_stride
        args.prefer(frame_stride=stride, goal_steps=5 * stride, budget=10 * stride)


def start_length(args: Namespace) -> int:
    """The frames that one start takes: those that are seen, and those that are predicted."""
    return args.history_size + max(args.num_preds, args.rollout_steps)


def window_length(args: Namespace) -> int:
    return start_length(args) + args.rollout_starts - 1


# ----------------------------------------------------------------------------------------------------------- network
# B windows, T frames, D channels in an embedding, S candidate plans. An action here is a block: the --frameskip
# actions between two frames, side by side, A numbers in all.


class BatchNorm(nn.BatchNorm1d):
    """Over the batch of all ranks, on any device: torch's SyncBatchNorm refuses CPUs."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float().flatten(0, -2)
        if not self.training or ranks.size() == 1:
            rows = F.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias, self.training)
            return rows.view_as(x)
        mean = ranks.mean_with_grad(rows.mean(0))
        variance = ranks.mean_with_grad((rows - mean).square().mean(0))
        count = len(rows) * ranks.size()
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(variance.detach() * count / (count - 1), 0.1)
        rows = (rows - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return rows.view_as(x)


def two_layers(inputs: int, hidden: int, outputs: int, norm: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, hidden), norm(hidden), nn.GELU(), Linear(hidden, outputs))


def cnn(args: Namespace) -> nn.Sequential:
    """Each layer halves the picture and doubles the channels, up to --encoder_width."""
    layers: list[nn.Module] = []
    channels = 3
    for layers_left in reversed(range(args.encoder_depth)):
        outputs = max(8, args.encoder_width // 2**layers_left)
        is_relu = args.cnn_activation == "relu"
        # The projector's BatchNorm cancels the last bias where a ReLU is always on, and Adam would follow the rounding.
        has_bias = layers_left > 0 or not is_relu
        layers.append(nn.Conv2d(channels, outputs, 3, stride=2, padding=1, bias=has_bias))
        layers.append(nn.ReLU(inplace=True) if is_relu else nn.GELU())
        channels = outputs
    cells = math.ceil(args.height / 2**args.encoder_depth) * math.ceil(args.width / 2**args.encoder_depth)
    return nn.Sequential(*layers, nn.Flatten(), Linear(cells * channels, args.encoder_width))


class ViTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads)
        self.mlp = mlp(width, 4 * width, width, activation=nn.GELU)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width = args.encoder_width
        self.recompute = args.grad_checkpoint
        self.patch_embed = nn.Conv2d(3, width, args.patch, stride=args.patch)
        self.class_embed = learned(1, 1, width)
        self.place_embed = learned(1, width, args.height // args.patch, args.width // args.patch)
        self.blocks = nn.ModuleList(ViTBlock(width, args.encoder_heads) for _ in range(args.encoder_depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patch_embed(pixels)
        places: Tensor = self.place_embed
        if places.shape[2:] != x.shape[2:]:
            places = F.interpolate(places, x.shape[2:], mode="bicubic")
        x = (x + places).flatten(2).mT
        x = torch.cat([self.class_embed.expand(len(x), -1, -1), x], 1)
        for block in self.blocks:
            x = run_layer(block, self.recompute, x)
        return self.norm(x[:, 0])


class Points(nn.Module):
    """Where things are: the mean place in each of some softmax maps (Finn et al., arXiv 1509.06113)."""

    background: Tensor  # the training set's median image, scaled as the input is. Points would settle on what is still

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width = args.encoder_width
        self.patch_embed = nn.Conv2d(3, width, 2 * args.patch, stride=args.patch, padding=(args.patch + 1) // 2)
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(args.encoder_depth - 1))
        self.to_maps = nn.Conv2d(width, args.n_points, 3, padding=1, bias=False)
        self.register_buffer("background", torch.zeros(3, args.height, args.width))

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patch_embed(pixels - self.background).relu_()
        for layer in self.layers:
            x = layer(x).relu_()
        maps = self.to_maps(x).float()
        shares = (2 * maps).flatten(2).mT.softmax(1)  # (B, cells, points), as the maps lie in memory
        places = torch.cartesian_prod(*(torch.linspace(-1, 1, size, device=x.device) for size in maps.shape[2:]))
        with torch.autocast(x.device.type, enabled=False):  # bf16 has only 256 steps from the middle to the edge
            return (places.T @ shares).flatten(1)


def predictor_width(args: Namespace) -> int:
    return args.d_predictor or args.d_model


class PredictorBlock(nn.Module):
    """Causal attention over frames and an MLP, each under the frame's action, by AdaLN-zero."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width = predictor_width(args)
        self.attention = SelfAttention(width, args.n_heads, args.head_dim, args.dropout)
        self.mlp = mlp(width, args.d_mlp, width, activation=nn.GELU)
        self.adaln = zeroed(Linear(width, 6 * width))
        self.drop = nn.Dropout(args.dropout)

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:
        for_attention, for_mlp = self.adaln(cond).chunk(2, -1)
        shift, scale, gate = for_attention.chunk(3, -1)
        x = x.addcmul(gate, self.drop(self.attention(modulate(x, shift, scale), causal=True)))
        shift, scale, gate = for_mlp.chunk(3, -1)
        return x.addcmul(gate, self.drop(self.mlp(modulate(x, shift, scale))))


class ResidualBlock(nn.Module):
    """The same two layers, without the modulation. A lone frame needs no attention."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width = predictor_width(args)
        has_history = args.history_size > 1
        self.attention = SelfAttention(width, args.n_heads, args.head_dim, args.dropout) if has_history else None
        self.mlp = mlp(width, args.d_mlp, width, activation=nn.GELU)
        self.drop = nn.Dropout(args.dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.attention:
            x = x + self.drop(self.attention(F.layer_norm(x, x.shape[-1:]), causal=True))
        return x + self.drop(self.mlp(F.layer_norm(x, x.shape[-1:])))


def trm_head(width: int) -> nn.Sequential:
    return mlp(4 * (width + 1), 256, 256, 1)


def z_scores(costs: Tensor) -> Tensor:
    return F.layer_norm(costs, costs.shape[-1:], eps=1e-12)


class JEPA(nn.Module):
    """Embeddings are the projector's output. Points are embeddings after the head, as tangent vectors."""

    trm_stats: Tensor  # (2, D + 1): mean and deviation of the reachability metric's inputs
    whitening: Tensor | None  # (D, D): with --whiten_cost, what the cost multiplies points by
    action_stats: Tensor  # (4, A): mean, deviation, least, greatest
    action_angles: Tensor | None  # (2, A): the period of each action that is an angle, or 0, and its middle
    action_choices: Tensor | None  # (K, A / frameskip): if actions are discrete, all that there are

    def __init__(self, args: Namespace, action_width: int, choices: Tensor | None = None) -> None:
        super().__init__()
        for name, value in ADDED_FLAGS.items():
            vars(args).setdefault(name, value)
        width = args.d_model
        inner = predictor_width(args)
        self.args = args
        self.hyperbolic = args.geometry == "hyperbolic"
        self.is_residual = args.predictor == "residual"
        self.encoder: nn.Module
        if args.encoder == "points":
            self.encoder = Points(args)
            self.projector = nn.Sequential(BatchNorm(2 * args.n_points), Linear(2 * args.n_points, width))
        else:
            self.encoder = cnn(args) if args.encoder == "cnn" else ViT(args)
            self.projector = two_layers(args.encoder_width, args.d_projector, width, BatchNorm)
        inputs = action_width if choices is None else action_width // choices.shape[1] * len(choices)
        self.action_embed = mlp(inputs, inner) if self.is_residual else mlp(inputs, 4 * inner, inner).append(nn.SiLU())
        self.widen = nn.Identity() if inner == width else Linear(width, inner)
        self.frame_embed = learned(args.history_size, inner)
        if self.is_residual:
            self.blocks = nn.ModuleList(ResidualBlock(args) for _ in range(args.depth))
            self.to_change = zeroed(Linear(inner, width))
        else:
            self.blocks = nn.ModuleList(PredictorBlock(args) for _ in range(args.depth))
            self.pred_projector = two_layers(inner, args.d_projector, width, BatchNorm)
        has_head = args.head and args.geometry != "lewm"
        self.head = two_layers(width, 2 * inner, width, nn.LayerNorm) if has_head else nn.Identity()
        raw_curvature = torch.tensor(math.log(math.expm1(args.curvature - 1e-5)))  # the inverse of `c`, below
        self.raw_curvature = nn.Parameter(raw_curvature, requires_grad=args.learn_curvature and self.hyperbolic)
        self.trm = trm_head(width).requires_grad_(False)  # fit_trm trains it, apart from the rest
        self.register_buffer("trm_stats", torch.ones(2, width + 1))
        self.register_buffer("whitening", torch.eye(width) if args.whiten_cost else None)
        self.register_buffer("action_stats", torch.ones(4, action_width))
        self.register_buffer("action_angles", torch.zeros(2, action_width) if args.reader > 3 else None)
        self.register_buffer("action_choices", None if choices is None else choices.clone())

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu", script: scripts.Choice = None) -> "JEPA":
        """A copy's checkpoint gets the copy's code, or `script`'s."""
        saved = checkpoints.load(path, KIND)
        with scripts.preferring(script):
            network = scripts.class_for(cls, saved)
        if network is not cls:
            return network.load(path, device)
        model = cls(Namespace(**saved.args), saved.model["action_stats"].shape[1], saved.model.get("action_choices"))
        checkpoints.load_weights(model, saved.model, str(path))
        if model.args.trm != "none" and saved.progress.evaluated != saved.step:
            note(f"{path} was saved between evaluations, so it plans without --trm. --eval_only fits and saves that.")
            model.args.trm = "none"
        return model.to(device).eval()

    @property
    def c(self) -> Tensor:
        return F.softplus(self.raw_curvature) + 1e-5

    @property
    def device(self) -> torch.device:
        return self.action_stats.device

    @property
    def action_width(self) -> int:
        return self.action_stats.shape[1]

    @property
    def frameskip(self) -> int:
        """The actions in a block. If the data chose it, it shows in the statistics, which repeat for each."""
        width = self.action_width
        periods = [size for size in range(1, width + 1) if width % size == 0]
        period = next(size for size in periods if self.action_stats.equal(self.action_stats.roll(size, 1)))
        return self.args.frame_stride or width // period

    def set_background(self, image: Tensor) -> None:
        """For points: the training set's median image, (3, H, W) in [0, 1]."""
        self.encoder.get_buffer("background").copy_(image * 255 / 64 - 2)

    def encode(self, pixels: Tensor) -> Tensor:
        """(..., 3, H, W), uint8 or in [0, 1] → (..., D)."""
        if video.white_level(pixels) == 1:
            pixels = pixels * 255
        frames = pixels.reshape(-1, *pixels.shape[-3:]).contiguous(memory_format=torch.channels_last)
        return self.projector(self.encoder(frames / 64 - 2)).view(*pixels.shape[:-3], -1)

    def condition(self, actions: Tensor) -> Tensor:
        """Raw actions (..., A) → (..., D). A discrete one counts as the nearest choice, and goes in one-hot."""
        if self.action_choices is not None:
            steps = actions.unflatten(-1, (-1, 1, self.action_choices.shape[1]))
            nearest = (steps - self.action_choices).abs().sum(-1).argmin(-1, keepdim=True)
            one_hot = nearest == torch.arange(len(self.action_choices), device=actions.device)
            return self.action_embed(one_hot.flatten(-2).float())
        mean, deviation, _, _ = self.action_stats
        scaled = (self.unwrapped(actions) - mean) / deviation
        if self.action_angles is not None:  # logarithmic past 10 deviations, so that a glitch is no blow
            scaled = scaled.clamp(-10, 10) + scaled.sign() * (scaled.abs() - 10).relu().log1p()
        return self.action_embed(scaled)

    def unwrapped(self, actions: Tensor) -> Tensor:
        """With each angle within half a period of its middle, where its statistics are."""
        if self.action_angles is None:
            return actions
        periods, middles = self.action_angles
        return actions - periods * ((actions - middles) / periods.clamp_min(1)).round()

    def predict(self, embeddings: Tensor, conds: Tensor) -> Tensor:
        """(B, T, D): for each frame, the embedding that its action leads to."""
        x = self.widen(embeddings) + self.frame_embed[: embeddings.shape[1]]
        if self.is_residual:
            x = x + conds
            for block in self.blocks:
                x = run_layer(block, self.args.grad_checkpoint, x)
            return embeddings + self.to_change(x)
        for block in self.blocks:
            x = run_layer(block, self.args.grad_checkpoint, x, conds)
        return self.pred_projector(x)

    def rollout(self, embeddings: Tensor, conds: Tensor) -> Tensor:
        """Takes a conditioning for each known frame and each predicted one but the last. Returns the predicted ones."""
        known = embeddings.shape[1]
        for now in range(known, conds.shape[1] + 1):
            seen = slice(max(0, now - self.args.history_size), now)
            predicted = self.predict(embeddings[:, seen], conds[:, seen])
            embeddings = torch.cat([embeddings, predicted[:, -1:]], 1)
        return embeddings[:, known:]

    def points(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Tangent vectors under the cap, and their norms before it."""
        u = self.head(embeddings).float()
        cap = self.args.max_tangent_norm
        if self.args.geometry == "lewm":
            return u, safe_norm(u)
        if not self.args.stabilize:
            return cap_norm(u, cap), safe_norm(u)
        u = u / math.sqrt(u.shape[-1])
        norm = safe_norm(u)
        return u * (cap * (norm / cap).tanh() / norm), norm

    def distance(self, u: Tensor, v: Tensor) -> Tensor:
        return lorentz_distance(u, v, self.c) if self.hyperbolic else safe_norm(u - v)[..., 0]

    def ball(self, u: Tensor) -> Tensor:
        """Points in the Poincaré ball."""
        return to_poincare(exp_map(u, self.c), self.c)

    def cone(self, parent: Tensor, child: Tensor) -> tuple[Tensor, Tensor]:
        """The penalty, and the parent's aperture."""
        args = self.args
        apertures = args.cone_min_aperture, args.cone_max_aperture
        angle, radius, aperture = cone_violations(self.ball(parent), self.ball(child), apertures, args.cone_margin)
        return args.cone_angle_weight * angle + args.cone_radius_weight * radius, aperture

    def forward(
        self, pixels: Tensor, actions: Tensor, directions: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return loss_terms(self, pixels, actions, directions)

    def trm_features(self, embeddings: Tensor) -> Tensor:
        """(..., D + 1): what the reachability metric reads. Only a Lorentz point has the extra coordinate."""
        if self.args.trm_input == "euclidean":
            return F.pad(embeddings.float(), (1, 0))
        points, _ = self.points(embeddings)
        if self.args.trm_input == "lorentz":
            return exp_map(cap_norm(points, self.args.max_tangent_norm), self.c)
        return F.pad(points, (1, 0))

    def reachability(self, a: Tensor, b: Tensor) -> Tensor:
        """The learned time from one frame's features to another's, as a share of an episode."""
        mean, deviation = self.trm_stats
        a, b = torch.broadcast_tensors((a - mean) / deviation, (b - mean) / deviation)
        time_between = self.trm(torch.cat([a, b, a - b, (a - b).abs()], -1))
        return F.softplus(time_between.float())[..., 0]

    def cost(self, context: Tensor, past: Tensor, candidates: Tensor, goal: Tensor, trm: str) -> dict[str, Tensor]:
        """The cost's parts and its `total`, each (B, S).

        `context` (B, T, D) are real frames and `past` (B, T − 1, A) the real actions between them. `candidates` are
        (B, S, horizon, A), in raw units, and `goal` (B, D) is an embedding.
        """
        args = self.args
        count, samples, horizon, _ = candidates.shape
        _, _, least, greatest = self.action_stats
        if self.action_choices is None:
            candidates = self.unwrapped(candidates).clamp(least, greatest)  # the model knows nothing beyond
        actions = torch.cat([past.repeat_interleave(samples, 0), candidates.flatten(0, 1)], 1)
        path = self.rollout(context.repeat_interleave(samples, 0), self.condition(actions))
        path = path.unflatten(0, (count, samples))
        points, _ = self.points(path)
        goal_point, _ = self.points(goal)
        goal_point = goal_point[:, None, None]
        if self.whitening is not None:
            points = points @ self.whitening
            goal_point = goal_point @ self.whitening
        squared = self.distance(points, goal_point).square()  # (B, S, horizon)
        parts = {
            "last": squared[..., -1],
            "min": squared.amin(-1),
            "mean": squared.mean(-1),
            "progress": F.relu(squared.diff(dim=-1) + args.cost_margin).sum(-1) / max(1, horizon - 1),
        }
        if self.hyperbolic:
            penalty, _ = self.cone(points, goal_point)
            parts["cone"] = penalty.mean(-1)
        total = torch.stack([getattr(args, f"cost_{name}") * part for name, part in parts.items()]).sum(0)
        if trm != "none":
            parts["trm"] = self.reachability(self.trm_features(path[:, :, -1]), self.trm_features(goal)[:, None])
        if trm == "replace":
            total = parts["trm"]
        elif trm == "add":
            total = total + args.trm_weight * parts["trm"]
        elif trm == "hybrid":
            total = z_scores(total) + args.trm_weight * z_scores(parts["trm"])
        return parts | {"total": total}

    @torch.no_grad()
    def get_cost(self, info: dict[str, Any], candidates: Tensor) -> Tensor:
        """stable-worldmodel's interface: candidates (B, S, horizon, frameskip × actions), in raw units → costs (B, S).

        info["pixels"] and info["goal"] are (B, S, T, C, H, W), uint8 or in [0, 1], and alike along S. Frames before
        the last count only if info["action_history"] (B, S, T − 1, frameskip × actions) has the actions between them.
        """
        args = self.args
        width = candidates.shape[-1]
        problem = f"candidates must be {self.action_width} wide, frameskip × actions, not {width}"
        require(width == self.action_width, problem)
        history = torch.as_tensor(info.get("action_history", candidates[:, :, :0]))
        past = last_actions(history[:, 0].to(self.device).float(), args)
        context = fit_all(info["pixels"][:, 0, -1 - past.shape[1] :], args.height, args.width, args.fit)
        goal = fit_all(info["goal"][:, 0, -1:], args.height, args.width, args.fit)
        embeddings = self.encode(torch.cat([context, goal], 1).to(self.device))
        costs = self.cost(embeddings[:, :-1], past, candidates.to(self.device).float(), embeddings[:, -1], args.trm)
        return costs["total"].to(candidates.device)

    @torch.no_grad()
    def plan(self, frame: Any, goal: Any, seed: int = 0) -> np.ndarray:
        """Raw actions (horizon × frameskip, actions) from one image to another, or (B, ...) for B pairs.

        Images have any size, channels first or last, and are uint8 or in [0, 1].
        """
        args = self.args
        start, end = (fit_all(image, args.height, args.width, args.fit).to(self.device) for image in (frame, goal))
        fits = start.shape == end.shape and start.ndim <= 4
        require(fits, "plan takes an image and a goal image, or as many of the one as of the other")
        context = self.encode(start.view(-1, 1, *start.shape[-3:]))
        past = context.new_zeros(len(context), 0, self.action_width)
        generator = torch.Generator(self.device).manual_seed(seed)
        blocks = plan(self, context, past, self.encode(end.view(-1, *end.shape[-3:])), args.trm, generator)
        return blocks.reshape(*start.shape[:-3], args.horizon * self.frameskip, -1).cpu().numpy()


def last_actions(actions: Tensor, args: Namespace) -> Tensor:
    """Of (B, T, A), those between the frames that the predictor can still see."""
    return actions[:, max(0, actions.shape[1] + 1 - args.history_size) :]


# -------------------------------------------------------------------------------------------------------------- data


def read_window(length: int, window: data.Window, rng: np.random.Generator, skip: int = 1) -> data.Sample:
    """The first camera's frames (T, 3, H, W), `skip` rows apart, and the actions (T − 1, A) from each to the next."""
    end = window.start + (length - 1) * skip + 1
    return {
        "pixels": window.cache.frames(window.episode)[window.start : end : skip, 0],
        "actions": window.cache.actions(window.episode)[window.start + 1 : end].reshape(length - 1, -1),
    }


def find_action_width(caches: list[Any]) -> int:
    spaces = {(cache.action_count, width) for cache in caches for width in cache.index["action_dim"]}
    require(len(spaces) == 1, f"this model has one action space, but the data have (frameskip, width) of {spaces}")
    frameskip, width = spaces.pop()
    return frameskip * width


def fit_action_stats(model: JEPA, train: data.Windows) -> None:
    episodes = data.training_actions(train)
    rows = np.concatenate(episodes)
    count = train.caches[0].action_count
    if model.action_angles is not None:
        angles = scaling.find_angles(episodes)[:2]
        model.action_angles.copy_(torch.tensor(np.tile(angles, count)))
        rows = scaling.without_glitches(scaling.unwrapped(rows, *angles)).astype(np.float32)
    deviation = np.where(np.nanstd(rows, 0) > 1e-6, np.nanstd(rows, 0), 1)
    stats = np.stack([np.nanmean(rows, 0), deviation, np.nanmin(rows, 0), np.nanmax(rows, 0)])
    model.action_stats.copy_(torch.tensor(np.tile(stats, count)))


def action_choices(
    caches: list[Any], args: Args, saved: Checkpoint | None, known: Checkpoint | None = None
) -> Tensor | None:
    """A resumed run keeps those that it began with, and a run that starts from a `known` robot keeps its."""
    before = saved or known
    if not before:
        declared = discrete.declared(args.discrete_actions, caches[0].source)
        found = discrete.find_choices(data.episode_actions(caches), declared, caches[0].source.name)
        return None if found is None else torch.from_numpy(found)
    choices = before.model.get("action_choices")
    fits = choices is None or discrete.are_among(data.episode_actions(caches), choices.cpu().numpy())
    require(fits, "the data have a discrete action that is new to this run: start a new one, with --init")
    return choices


def init_if_same_robot(args: Args, train: data.Windows, action_width: int) -> Checkpoint | None:
    """--init, if these actions are of the kind that it knows. Then they must go on meaning what they did."""
    start = checkpoints.load(args.init, KIND, mmap=True)
    stats = start.model["action_stats"]
    choices = start.model.get("action_choices")
    rows = data.action_rows(train)
    is_same = not args.new_embodiment and stats.shape[1] == action_width
    if is_same and choices is not None:
        is_same = choices.shape[1] == rows.shape[1]
        is_same = is_same and discrete.are_among(data.episode_actions(train.caches), choices.numpy())
    elif is_same:
        _, _, least, greatest = stats[:, : rows.shape[1]].numpy()
        if "action_angles" in start.model:
            rows = scaling.unwrapped(rows, *start.model["action_angles"][:, : rows.shape[1]].numpy())
        is_same = data.share_outside(rows, least, greatest) <= 0.5
    if is_same:
        say("the action statistics of --init are kept; --new_embodiment takes them from the data")
    return start if is_same else None


# -------------------------------------------------------------------------------------------------------------- loss


def draw_directions(args: Namespace, device: torch.device, *key: int) -> Tensor:
    """Unit vectors for SIGReg: fresh for each key, and the same on every rank."""
    rng = np.random.default_rng([args.seed, *key, 2**32 - 1])
    normal = rng.standard_normal((args.sigreg_directions, args.d_model), np.float32)
    return data.to_device({"directions": F.normalize(torch.from_numpy(normal))}, device)["directions"]


def sigreg(
    embeddings: Tensor, directions: Tensor, knots: int = 17, reach: float = 3.0, everywhere: bool = True
) -> Tensor:
    """How far projections of (B, T, D) are from N(0, 1), by the Epps–Pulley statistic. Near 1.1 for Gaussian input.

    It grows with the batch, so `everywhere` takes the characteristic function over all ranks.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        t = torch.linspace(0, reach, knots, device=embeddings.device)
        phases = (embeddings.float() @ directions.T)[..., None] * t
        characteristic = torch.stack([phases.cos().mean(0), phases.sin().mean(0)])  # (2, T, directions, knots)
        if everywhere:
            characteristic = ranks.mean_with_grad(characteristic)
        real_part, imaginary_part = characteristic
        gaussian = (-t.square() / 2).exp()
        gaps = ((real_part - gaussian).square() + imaginary_part.square()) * gaussian
        statistic = 2 * torch.trapezoid(gaps, t).mean() * len(embeddings)
        return statistic * ranks.size() if everywhere else statistic


def contrastive(model: JEPA, guesses: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """InfoNCE in both directions, between points (N, D), or within each of K sets (N, K, D).

    In training, a rank's rows meet the negatives of all ranks.
    """
    count = len(guesses)
    guesses = guesses.view(count, -1, guesses.shape[-1])
    targets = targets.view_as(guesses)
    labels = torch.arange(count, device=guesses.device)[:, None].expand(guesses.shape[:2])
    if model.training and ranks.size() > 1:
        all_targets = ranks.concat_with_grad(targets)
        all_guesses = ranks.concat_with_grad(guesses)
        to_targets = model.distance(guesses[:, None], all_targets)
        to_guesses = model.distance(targets[:, None], all_guesses)
        labels = labels + ranks.rank() * count
    else:
        to_targets = model.distance(guesses[:, None], targets)  # (N, N, K)
        to_guesses = to_targets.transpose(0, 1)
    logits = torch.cat([to_targets, to_guesses]) / -model.args.temperature
    logits = rearrange(logits, "rows columns k -> (rows k) columns")
    loss = F.cross_entropy(logits, labels.repeat(2, 1).flatten(), label_smoothing=model.args.label_smoothing)
    positive = to_targets.gather(1, labels[:, None]).mean()
    negative = (to_targets.sum(1).mean() - positive) / max(1, to_targets.shape[1] - 1)
    return loss, {"positive_distance": positive, "negative_distance": negative}


def loss_terms(
    model: JEPA, pixels: Tensor, actions: Tensor, directions: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The terms, unweighted, and statistics for the log. Nothing is detached: SIGReg alone prevents collapse.

    Their order decides how gradients are rounded, and released runs resume to the same scores only in this one.
    """
    args = model.args
    history = args.history_size
    encoded = model.encode(pixels)  # (B, T, D)
    embeddings = encoded
    conds = model.condition(actions)  # (B, T − 1, D)
    if args.rollout_starts > 1:  # each becomes a window of its own, so a frame is encoded once and used several times
        length = start_length(args)
        embeddings = torch.cat([encoded[:, start : start + length] for start in range(args.rollout_starts)])
        conds = torch.cat([conds[:, start : start + length - 1] for start in range(args.rollout_starts)])

    # The predictor always takes one step, as it does in a plan. To look further, it takes several.
    predicted = embeddings[:, :history]
    for ahead in range(args.num_preds):
        predicted = model.predict(predicted, conds[:, ahead : ahead + history])
    predicted_frames = slice(args.num_preds, args.num_preds + history)
    # A rollout moves BatchNorm's running statistics, so it is not made unless it counts.
    with_rollout = args.rollout_weight > 0 or args.rollout_hyp_weight > 0 or args.contrast_rollout
    if with_rollout:
        rolled = model.rollout(embeddings[:, :history], conds[:, : history + args.rollout_steps - 1])
    rolled_frames = slice(history, history + args.rollout_steps)

    points, norms = model.points(embeddings)
    guesses, _ = model.points(predicted)
    targets = points[:, predicted_frames]
    terms = {"tangent": F.mse_loss(predicted.float(), embeddings[:, predicted_frames].float())}
    terms["pred"] = terms["tangent"] if args.geometry == "lewm" else model.distance(guesses, targets).square().mean()
    if with_rollout:
        terms["rollout"] = F.mse_loss(rolled.float(), embeddings[:, rolled_frames].float())
        rolled_points, _ = model.points(rolled)
        terms["rollout_hyp"] = model.distance(rolled_points, points[:, rolled_frames]).square().mean()
    terms["sigreg"] = sigreg(encoded, directions, args.sigreg_knots, args.sigreg_range, everywhere=model.training)
    terms["radius"] = F.relu(norms - args.radius_target).square().mean()
    # A window's starts are not each other's negatives. They differ only in what moves fast, which would then take over.
    sets = "(starts b) t d -> (b t) starts d"
    if args.contrast_rollout:
        guesses = rolled_points
        targets = points[:, rolled_frames]
        sets = "(starts b) t d -> b (starts t) d"
    guesses = rearrange(guesses, sets, starts=args.rollout_starts)
    targets = rearrange(targets, sets, starts=args.rollout_starts)
    terms["contrastive"], stats = contrastive(model, guesses, targets)
    stats["tangent_norm"] = norms.mean()
    stats["near_cap"] = (safe_norm(points) > 0.95 * args.max_tangent_norm).float().mean()
    if model.hyperbolic:
        penalty, aperture = model.cone(points[:, : -args.cone_offset], points[:, args.cone_offset :])
        terms["cone"] = penalty.mean()
        stats["curvature"] = model.c
        stats["ball_radius"] = safe_norm(model.ball(points)).mean()
        stats["aperture"] = aperture.mean()
    return terms, {name: value.detach() for name, value in stats.items()}


def total_loss(terms: dict[str, Tensor], args: Namespace, step: float = math.inf) -> Tensor:
    """Each term times its --NAME_weight."""
    weighted = []
    for name, term in terms.items():
        weight = getattr(args, f"{name}_weight")
        if name in ("rollout", "rollout_hyp"):
            weight *= min(1.0, (step + 1) / max(1, args.rollout_warmup))
        if weight or name == "pred":  # through `pred` every weight has a gradient, which DDP expects
            weighted.append(weight * term)
    return torch.stack(weighted).sum()


# ---------------------------------------------------------------------------------------------------------- planning


def smooth(noise: Tensor, frameskip: int, correlation: float) -> Tensor:
    """White noise on blocks (..., horizon, A) → an AR(1) process over their actions, of the same variance."""
    steps = torch.arange(noise.shape[-2] * frameskip, device=noise.device)
    mixing = (correlation ** (steps[:, None] - steps).abs()).tril()
    mixing[:, 1:] *= math.sqrt(1 - correlation**2)
    return (mixing @ noise.view(*noise.shape[:-2], len(steps), -1)).view_as(noise)


@torch.no_grad()
def plan(
    model: JEPA,
    context: Tensor,
    past: Tensor,
    goal: Tensor,
    trm: str,
    generator: torch.Generator,
    rest: Tensor | None = None,
) -> Tensor:
    """The cross-entropy method, for a batch of goals at once. Returns raw actions (B, horizon, A).

    Given the `rest` of an earlier plan, it searches around that, for a plan of the same length.
    """
    args = model.args
    horizon = args.horizon if rest is None else rest.shape[1]
    if model.action_choices is not None:
        return plan_discrete(model, model.action_choices, context, past, goal, trm, generator, horizon)
    mean, deviation, least, greatest = model.action_stats
    if rest is not None:
        mean = rest[:, None]
    shape = (len(goal), args.cem_samples, horizon, model.action_width)
    for _ in range(args.cem_iterations):
        noise = torch.randn(shape, generator=generator, device=goal.device)
        if args.cem_correlation:
            noise = smooth(noise, model.frameskip, args.cem_correlation)
        noise[:, 0] = 0  # the best plan so far stays in the running
        candidates = torch.addcmul(mean, deviation, noise)
        costs = model.cost(context, past, candidates, goal, trm)["total"]
        best = costs.topk(args.cem_elites, largest=False).indices
        elites = candidates.take_along_dim(best[:, :, None, None], 1)
        mean = elites.mean(1, keepdim=True)
        deviation = elites.std(1, keepdim=True)
    return mean[:, 0].clamp(least, greatest)


def plan_discrete(
    model: JEPA,
    choices: Tensor,
    context: Tensor,
    past: Tensor,
    goal: Tensor,
    trm: str,
    generator: torch.Generator,
    horizon: int,
) -> Tensor:
    """The same method, with a categorical distribution for each step in place of a Gaussian."""
    args = model.args
    steps = model.action_width // choices.shape[1]
    shape = (len(goal), args.cem_samples, horizon, steps, len(choices))
    shares = goal.new_ones(len(goal), 1, *shape[2:])
    elites = None
    for _ in range(args.cem_iterations):
        gumbel = -torch.empty(shape, device=goal.device).exponential_(generator=generator).log()
        drawn = (shares.log() + gumbel).argmax(-1)  # (B, S, horizon, steps)
        if elites is not None:
            drawn[:, 0] = elites[:, 0]  # the best plan so far stays in the running
        costs = model.cost(context, past, choices[drawn].flatten(-2), goal, trm)["total"]
        best = costs.topk(args.cem_elites, largest=False).indices
        elites = drawn.take_along_dim(best[:, :, None, None], 1)
        shares = F.one_hot(elites, len(choices)).sum(1, keepdim=True) + 0.1  # so that no choice is ruled out for good
    assert elites is not None
    return choices[elites[:, 0]].flatten(-2)


def encode_frames(model: JEPA, frames: np.ndarray) -> Tensor:
    return torch.cat([model.encode(part.to(model.device)) for part in torch.tensor(frames).split(128)])


def embed_episodes(model: JEPA, windows: data.Windows, frames: int) -> list[Tensor]:
    """Whole episodes, spread over the set, of about `frames` frames together."""
    episodes = list(windows.episodes())
    total = sum(window.end - window.first for window in episodes)
    return [
        encode_frames(model, window.cache.frames(window.episode)[window.first : window.end, 0])
        for window in episodes[:: total // frames + 1]
    ]


def fit_whitening(model: JEPA, train: data.Windows) -> None:
    """Make points change equally fast in all directions, at the same overall size.

    Otherwise a plan serves what is quick, such as the robot itself, and neglects what is slow to move.
    """
    episodes = [model.points(episode)[0].cpu().double() for episode in embed_episodes(model, train, 10_000)]
    points = torch.cat(episodes)
    changes = torch.cat([episode.diff(dim=0) for episode in episodes])
    if not (changes.isfinite().all() and changes.any()):
        return
    variances, directions = torch.linalg.eigh(changes.T @ changes)
    whitening = directions * (variances + 0.01 * variances.mean()).rsqrt() @ directions.T
    model.get_buffer("whitening").copy_(whitening * points.norm() / (points @ whitening).norm())


def fit_trm(model: JEPA, train: data.Windows) -> None:
    """The trajectory reachability metric (arXiv 2605.22164): regress the time between two frames of one episode."""
    args = model.args
    episodes = embed_episodes(model, train, 50_000)
    features = model.trm_features(torch.cat(episodes))
    lengths = np.array([len(episode) for episode in episodes])
    starts = lengths.cumsum() - lengths
    deviation = features.std(0).mean() + 1e-8
    model.trm_stats[0] = features.mean(0)
    model.trm_stats[1] = deviation

    rng = np.random.default_rng(args.seed)
    ranks.seed(model.device, args.seed)
    model.trm.load_state_dict(trm_head(args.d_model).state_dict())  # from scratch each time
    optimizer = torch.optim.AdamW(model.trm.requires_grad_().parameters(), fused=True)
    with torch.enable_grad():
        for step in range(args.trm_steps):
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / args.trm_steps)
            chosen = rng.integers(len(lengths), size=256)
            gaps = rng.integers(lengths[chosen])  # the gap is drawn first, so long ones are as common as short ones
            first = starts[chosen] + rng.integers(lengths[chosen] - gaps)
            pairs = rng.permuted(np.stack([first, first + gaps]), axis=0)  # in either order
            a, b = features[torch.from_numpy(pairs).to(model.device)]
            target = torch.from_numpy(np.float32(gaps / lengths.max())).to(model.device)
            jitter = args.trm_noise * deviation * torch.randn_like(a)
            excess = model.reachability(a + jitter, b) - target
            weights = torch.where(excess > 0, 1 - args.trm_expectile, args.trm_expectile)
            (weights * excess.square()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for parameter in model.trm.requires_grad_(False).parameters():
        parameter.copy_(ranks.mean(parameter))  # GPUs do not add in a fixed order


def walk(world: Environment, step: Simulator, path: list[State], actions: np.ndarray, goal: State) -> None:
    """Extend a path of states by these actions, until it reaches the goal."""
    for action in actions:
        if not world.reached(path[-1], goal):
            path.append(step(action))


def act(
    model: JEPA,
    world: Environment,
    pairs: Sequence[tuple[State, State]],
    budget: int,
    trm: str,
    seed: int,
    scores: metrics.Averages | None = None,
) -> list[list[State]]:
    """Carry out plans, from starts to goals. Each path ends at its goal, or when the budget does."""
    args = model.args
    frameskip = model.action_width // world.action_dim

    def see(states: Any) -> Tensor:
        frames = np.stack([world.render(state, args.height, args.width, args.fit)[0] for state in states])
        return model.encode(torch.from_numpy(frames).to(model.device))

    goals = [goal for _, goal in pairs]
    goal_embeddings = see(goals)
    paths = [[start] for start, _ in pairs]
    simulators = [world.simulator(start) for start, _ in pairs]
    generator = torch.Generator(model.device).manual_seed(seed)
    past = goal_embeddings.new_zeros(len(pairs), 0, model.action_width)
    plans = past  # what has not been carried out yet
    steps_taken = 0
    while steps_taken < budget:
        going = [i for i, path in enumerate(paths) if not world.reached(path[-1], goals[i])]
        if not going:
            break
        frames_back = range(past.shape[1], -1, -1)
        context = torch.stack([see([paths[i][-1 - frameskip * back] for i in going]) for back in frames_back], 1)
        began = time.perf_counter()
        rest = plans[going] if args.keep_deadline and plans.shape[1] else None
        chosen = plan(model, context, past[going], goal_embeddings[going], trm, generator, rest)
        plans = past.new_zeros(len(pairs), *chosen.shape[1:])
        plans[going] = chosen
        blocks = plans[:, : args.replan_every]
        plans = plans[:, args.replan_every :]
        actions = blocks.reshape(len(pairs), -1, world.action_dim).cpu().numpy()
        if scores:
            scores.add("plan_seconds", torch.full((len(going),), (time.perf_counter() - began) / len(going)))
            unscaled = "add" if trm == "hybrid" else trm  # a lone plan has no z-score
            parts = model.cost(context, past[going], chosen[:, None], goal_embeddings[going], unscaled)
            for name, part in parts.items():
                scores.add(f"cost/{name}", part)
        for i in going:
            walk(world, simulators[i], paths[i], actions[i][: budget - steps_taken], goals[i])
        steps_taken += actions.shape[1]
        past = last_actions(torch.cat([past, blocks], 1), args)
    return paths


# -------------------------------------------------------------------------------------------------------- evaluation


def goal_pairs(val: data.Windows, world: Environment, args: Args, hard: bool) -> list[tuple[State, State]]:
    """Held-out starts and goals, always the same. A hard goal comes from any held-out frame."""
    cache = val.caches[0]
    gap = 0 if hard else max(1, round(args.goal_steps / cache.stride))
    windows = data.Windows(val.caches, val.of_dataset(0), gap + 1)
    if not len(windows) or (hard and not isinstance(world, World)):
        return []

    def state_at(window: data.Window, row: int) -> State:
        return world.state_at(window.fact("item"), row * cache.stride, cache.state(window.episode)[row])

    counts = world.is_hard if hard else world.is_task
    rng = np.random.default_rng(0)
    pairs = []
    for _ in range(100 * args.eval_episodes):
        first = windows.draw(rng)
        second = windows.draw(rng) if hard else first
        start = state_at(first, first.start)
        goal = state_at(second, second.start + gap)
        if counts(start, goal):
            pairs.append((start, goal))
        if len(pairs) == args.eval_episodes:
            break
    return pairs


def world_to_plan_in(val: data.Windows, args: Args) -> Environment | None:
    """The first dataset, if it can be stepped and has goals, under its own rule for reaching one or --goal_rule."""
    source = val.caches[0].source
    if not (isinstance(source, Environment) and args.eval_episodes):
        require(not args.goal_rule, "--goal_rule needs --eval_episodes, and a world:NAME or gym:ID as the first --data")
        return None
    world: Any = source
    if args.goal_rule:
        rule = policies.named_in_file(args.goal_rule)
        require(callable(rule), f"--goal_rule {args.goal_rule} is not a function")
        world = copy.copy(source) if isinstance(source, World) else source  # a world's episodes may use its own rule
        world.reached = lambda state, goal: bool(rule(source.observe(state), source.observe(goal)))
    if goal_pairs(val, world, args, hard=False):
        return world
    problem = f"no held-out episode has a goal that is --goal_steps {args.goal_steps} away, and not reached at once"
    require("goal_steps" not in args.given, problem)
    say(f"no plans are carried out: {problem}")
    return None


def reaches_by_chance(world: Environment, start: State, goal: State, budget: int, seed: int) -> bool:
    path = [start]
    actions = world.random_actions(budget, np.random.default_rng(seed))
    walk(world, world.simulator(start), path, actions, goal)
    return world.reached(path[-1], goal)


def planning_scores(model: JEPA, val: data.Windows, world: Environment, args: Args) -> dict[str, float]:
    usual = goal_pairs(val, world, args, hard=False)
    trials = {"success": (usual, args.budget, args.trm)}
    if args.trm != "none":
        hard = goal_pairs(val, world, args, hard=True)
        trials["success_hard"] = (hard, args.hard_budget, args.trm)
        trials["success_hard_no_trm"] = (hard, args.hard_budget, "none")
    successes = metrics.Averages()
    details = metrics.Averages()
    for name, (pairs, budget, trm) in trials.items():
        for first in ranks.share(range(0, len(pairs), 10)):
            some = pairs[first : first + 10]
            paths = act(model, world, some, budget, trm, seed=first, scores=details if name == "success" else None)
            for index, (path, (start, goal)) in enumerate(zip(paths, some), first):
                successes.add(name, torch.tensor(world.reached(path[-1], goal)), index)
                if name != "success_hard_no_trm":  # its goals are success_hard's
                    by_chance = reaches_by_chance(world, start, goal, budget, index)
                    successes.add(f"{name}_random", torch.tensor(by_chance), index)
    scores = successes.result() | details.result()
    for name, (pairs, _, _) in trials.items():
        if len(pairs):
            low, high = metrics.wilson(scores[name], len(pairs))
            scores[f"interval/{name}_low"] = low
            scores[f"interval/{name}_high"] = high
    return scores | {"episodes": len(usual)}


def embeddings_and_states(model: JEPA, windows: data.Windows) -> tuple[Tensor, Tensor, list[int]]:
    """Of frames spread over the first dataset, where the state is finite. With each one's episode."""
    chosen = data.Windows(windows.caches, windows.of_dataset(0), 1).spread(8 if model.args.smoke else 2000)
    frames = np.stack([window.cache.frames(window.episode)[window.start, 0] for window in chosen])
    states = torch.tensor(np.stack([window.cache.state(window.episode)[window.start] for window in chosen]))
    finite = states.isfinite().all(1)
    episodes = [window.episode for window, is_finite in zip(chosen, finite) if is_finite]
    return encode_frames(model, frames).cpu().double()[finite], states.double()[finite], episodes


def probe_r2(model: JEPA, train: data.Windows, val: data.Windows) -> list[tuple[int, Tensor]]:
    """Each held-out frame's episode, and how much of the state's variance a ridge regression explains in it."""
    x, y, _ = embeddings_and_states(model, train)
    x_val, y_val, episodes = embeddings_and_states(model, val)
    mean = x.mean(0)
    deviation = x.std(0) + 1e-12
    x = (x - mean) / deviation
    x_val = (x_val - mean) / deviation
    weights = torch.linalg.solve(x.T @ x + 1e-3 * len(x) * torch.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    errors = (x_val @ weights + y.mean(0) - y_val).square()
    varies = y_val.var(0) > 1e-10
    return list(zip(episodes, (1 - errors / y_val.var(0, correction=0))[:, varies].mean(1)))


@torch.no_grad()
def evaluate(
    model: JEPA, args: Args, train: data.Windows, val: data.Windows, world: Environment | None
) -> dict[str, float]:
    device = model.device
    history = args.history_size
    if args.whiten_cost:
        fit_whitening(model, train)
    if args.trm != "none":
        fit_trm(model, train)

    def read(window: data.Window, rng: np.random.Generator) -> data.Sample:
        other = read_window(val.span, val.draw(rng), rng)
        return read_window(val.span, window, rng) | {"other_actions": other["actions"]}

    averages = metrics.Averages()
    size = min(args.batch_size * ranks.size(), 128)  # SIGReg and the negatives depend on it, so it is the total batch
    for windows, batch in data.eval_batches(val.spread(args.eval_batches * size), read, size, device):
        terms, _ = loss_terms(model, batch["pixels"], batch["actions"], draw_directions(args, device))
        averages.add("loss", total_loss(terms, args).expand(len(batch["pixels"])))
        # With the window's last frame as the goal, its own actions should cost less than another window's.
        embeddings = model.encode(batch["pixels"])
        past = batch["actions"][:, : history - 1]
        candidates = torch.stack([batch["actions"], batch["other_actions"]], 1)[:, :, history - 1 :]
        own, other = model.cost(embeddings[:, :history], past, candidates, embeddings[:, -1], "none")["total"].T
        for window, is_right in zip(windows, torch.where(own == other, 0.5, (own < other).float())):
            averages.add("action_accuracy", is_right, window.key)
            averages.add("action_accuracy_chance", torch.tensor(0.5), window.key)
    scores = averages.result()

    state_widths = set(val.caches[0].index["state_dim"])
    if len(state_widths) == 1 and 0 not in state_widths:
        ranks.seed(device, args.seed)
        untrained = JEPA(args, model.action_width, model.action_choices).to(device).eval()
        if args.encoder == "points":
            untrained.set_background(data.median_image(train))
        probes = metrics.Averages()
        for name, encoder in {"probe_r2": model, "probe_r2_untrained": untrained}.items():
            for episode, share in probe_r2(encoder, train, val):
                probes.add(name, share, episode)
        scores |= probes.result()
    if world:
        scores |= planning_scores(model, val, world, args)
    return metrics.headlines_first(scores)


@torch.no_grad()
def plan_video(model: JEPA, val: data.Windows, world: Environment, args: Args) -> np.ndarray:
    """Four plans as they are carried out, each beside its goal, which is framed in green."""
    hard = [] if args.trm == "none" else goal_pairs(val, world, args, hard=True)[:2]
    pairs = goal_pairs(val, world, args, hard=False)[: 4 - len(hard)] + hard
    paths = act(model, world, pairs, args.hard_budget if hard else args.budget, args.trm, seed=0)

    def framed(state: State, colour: tuple[int, int, int]) -> np.ndarray:
        return np.asarray(ImageOps.expand(world.draw(state, world.cameras[0], 128), 4, colour))

    frames = []
    for t in range(max(map(len, paths)) + 10):
        tiles = []
        for path, (_, goal) in zip(paths, pairs):
            state = path[min(t, len(path) - 1)]
            tiles.append(np.hstack([framed(state, (128, 128, 128)), framed(goal, (40, 170, 90))]))
        frames.append(tiles)
    labels = [["plan", "goal"] * 2] * 2 if len(pairs) == 4 else [["plan", "goal"] * len(pairs)]
    return video.labelled(video.side_by_side(np.array(frames)), labels)


@torch.no_grad()
def plan_picture(model: JEPA, val: data.Windows) -> np.ndarray:
    """With no world to act in. Each row is a start, the held-out frames nearest to the plan's steps, and the goal."""
    rng = np.random.default_rng(0)
    clips = data.collate([read_window(val.span, window, rng) for window in val.spread(64)])["pixels"].to(model.device)
    embeddings = torch.stack([model.encode(clip) for clip in clips])
    rows = slice(None, None, len(clips) // 4 + 1)
    start = embeddings[rows, :1]
    past = start.new_zeros(len(start), 0, model.action_width)
    generator = torch.Generator(model.device).manual_seed(0)
    actions = plan(model, start, past, embeddings[rows, -1], model.args.trm, generator)
    path = model.rollout(start, model.condition(actions))
    distances = (path[:, :, None] - embeddings.flatten(0, 1)).square().sum(-1)
    nearest = clips.flatten(0, 1)[distances.argmin(-1)]
    return video.grid(video.to_uint8(torch.cat([clips[rows, :1], nearest, clips[rows, -1:]], 1)))


@torch.no_grad()
def disc_picture(model: JEPA, val: data.Windows) -> np.ndarray:
    """Held-out episodes, from a dot at each start. Radii are the true ones; angles are in the points' main plane."""
    episodes = [model.points(episode)[0] for episode in embed_episodes(model, val, 300)[:12]]
    largest = safe_norm(torch.cat(episodes)).max()
    episodes = [(model.ball(u) if model.hyperbolic else u / largest).cpu() for u in episodes]
    plane = torch.linalg.svd(torch.cat(episodes), full_matrices=False).Vh[:2]
    canvas = Canvas(512, 512, corner=(-1.03, -1.03), span=2.06, background=(255, 255, 255))
    canvas.disc(0, 0, 1, (246, 246, 242), outline=(60, 60, 60))
    for index, points in enumerate(episodes):
        line = (F.normalize(points @ plane.T) * safe_norm(points)).tolist()
        red, green, blue = colorsys.hsv_to_rgb(index / len(episodes), 0.8, 0.8)
        colour = int(255 * red), int(255 * green), int(255 * blue)
        x, y = line[0]
        canvas.line(line, colour, width=2)
        canvas.disc(x, y, 0.02, colour)
    return np.asarray(canvas.finish())


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "adaln", "encoder.0.", "to_change")  # matrices with such names get AdamW, not Muon
# --init skips these where the new data give them another shape.
DATA_SHAPED = ("action_embed.0", "action_stats", "action_angles", "action_choices")


def main() -> int:
    args = parse_args()
    device = hardware.set_up(args)
    sources = data.open_sources(args, args.data, needs=NEEDS)
    fit_protocol(args, sources[0])

    # The run's folder, and the checkpoint to continue from. What does not fit is refused before any long work.
    folder = RunFolder(args)
    saved = folder.load(device)
    if saved:
        resume.check_flags(saved, args, KIND, NETWORK_FLAGS, ["discrete_actions"])
    identity = resume.Identity(saved, args)
    identity.record_sources(sources)
    step = saved.step if saved else 0
    progress = saved.progress if saved else Progress()

    # Data
    for source in sources:
        if len(source.cameras) > 1:
            say(f"{source.name}: this model sees one camera, {source.cameras[0]}; --cameras chooses another")
            source.cameras = source.cameras[:1]
    caches = [data.EpisodeCache(source, args, (args.height, args.width)).prepare() for source in sources]
    identity.record_caches(caches)
    dense_caches = [data.with_every_frame(cache) for cache in caches] if args.dense_windows else []
    if args.cache_only:
        ranks.disconnect()
        return 0
    action_width = find_action_width(caches)
    train, val = data.split(caches, window_length(args))
    drawn = data.at_every_step(train, dense_caches) if args.dense_windows else train
    drawn.weigh_datasets(args.data_weights)
    skip = caches[0].stride if args.dense_windows else 1
    batches = data.Batches(lambda rng: read_window(train.span, drawn.draw(rng), rng, skip), args, device, step)
    world = world_to_plan_in(val, args)

    # Model and optimizer
    ranks.seed(device, args.seed)
    known = init_if_same_robot(args, train, action_width) if args.init and not saved else None
    choices = action_choices(caches, args, saved, known)
    model = JEPA(args, action_width, choices).to(device)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = NanGuard(args.precision)
    if saved:
        checkpoints.load_weights(model, saved.model, "the checkpoint")
        optimizer.load_state_dict(saved.optimizer)
        guard.load_state_dict(saved.guard)
    else:
        if args.init:
            resume.initialize(model, args, KIND, NETWORK_FLAGS, identity, DATA_SHAPED)
        if args.encoder == "points":
            model.set_background(data.median_image(train))
        if not known:
            fit_action_stats(model, train)
        if choices is not None:  # --init may have brought another dataset's
            model.get_buffer("action_choices").copy_(choices)
    del saved, known  # it is as large as the model and the optimizer together

    # Logs
    facts = summary.introduce(KIND, model, args, device)
    folder.begin(step, progress.evaluated)
    log = Logger(args, folder.path, progress.id)
    meter = Meter(args, step, progress, "windows")
    with evaluating(model):
        forward = partial(model, **batches.example(), directions=draw_directions(args, device))
        meter.seconds_at_peak = hardware.seconds_at_peak(forward, args, device)
    stop = StopRequest(args.max_wall_hours)

    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    def checkpoint() -> Checkpoint:
        if args.whiten_cost and progress.evaluated != step:  # the planner needs it, and an evaluation fits it
            with evaluating(model), torch.no_grad():
                fit_whitening(model, train)
        return Checkpoint(
            kind=KIND,
            step=step,
            model=model.state_dict(),
            args=vars(args),
            optimizer=optimizer.state_dict(),
            guard=guard.state_dict(),
            script=folder.script,
            identity=identity.facts,
            progress=progress,
        )

    try:
        while True:
            # Evaluate and save, but not in a row of bad steps. After a signal, the time left belongs to the save.
            is_last = args.eval_only or step >= args.max_steps or stop.requested
            is_sound = guard.bad_steps == 0
            eval_due = step != progress.evaluated and (is_last or (is_sound and every(args.eval_every, step)))
            save_due = is_last or (is_sound and every(args.save_every, step))
            is_best = False
            if eval_due and not stop.signal:
                folder.save_if_stale(checkpoint())  # an evaluation may outlast the job
                with evaluating(model):
                    scores = evaluate(model, args, train, val, world)
                    log.sample(step, "disc", partial(disc_picture, model, val))
                    if world:
                        log.sample(step, "plan", partial(plan_video, model, val, world, args), fps=10)
                    else:
                        log.sample(step, "plan", partial(plan_picture, model, val))
                log.scores(step, scores, is_last)
                is_best = progress.record(step, scores, scores.get("success" if world else "action_accuracy", math.nan))
            if (save_due or is_best) and not args.eval_only:
                log.checkpoint(folder.save(checkpoint(), is_best, is_last))
            elif args.eval_only and args.trm != "none" and progress.evaluated == step:
                say(f"with the reachability metric that was just fitted: {folder.save(checkpoint(), True, True)}")
            if is_last:
                break

            # Forward and backward, one micro-batch at a time
            meter.start_step()
            guard.remember_buffers(model)
            lr = cosine(step, args)
            optimizer.set_lr(lr)
            stats = metrics.StepStats()
            for micro, batch in enumerate(next(batches)):
                ranks.seed(device, args.seed, step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        terms, details = net(
                            batch["pixels"], batch["actions"], draw_directions(args, device, step, micro)
                        )
                    loss = total_loss(terms, args, step)
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss} | terms | details)

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = stats.mean_over_ranks(stop.votes())  # the step's one wait for the device
            stop.count_votes(row)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
            else:
                guard.undo_bad_step(model, row)
                say(f"step {step + 1} skipped: {guard.culprits}")
            optimizer.zero_grad()
            step += 1

            meter.end_step(row["loss"], batches.waited)
            if guard.bad_steps > args.nan_cap:
                break
            if every(args.log_every, step) or step == args.max_steps:
                log.row(step, row | {"lr": lr} | guard.report() | meter.rates())
    except Exception:
        if guard.abandon_step(model):
            folder.rescue(checkpoint())
        raise

    meter.close()
    facts["protocol"] = {name: getattr(args, name) for name in PROTOCOL_FLAGS}
    return summary.finish(log, step, progress, stop, guard.divergence(args.nan_cap), facts)


if __name__ == "__main__":
    run_main(main)
