"""A joint-embedding predictive model that plans: LeWorldModel, with distances on the Lorentz manifold.

The encoder is a small CNN, and LeWorldModel's ViT at `--preset full`. For pushing objects, give `--encoder points`.

python train_jepa.py --data world:tworoom --trm hybrid
torchrun --nproc_per_node=8 train_jepa.py --data /my/episodes --preset full

`JEPA.load(path).plan(frame, goal)` gives actions, and `.get_cost` serves stable-worldmodel's solvers.
See docs/jepa.md.
"""

import math
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import (
    BatchNorm,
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
    pairwise_distance,
    run_layer,
    safe_norm,
    to_poincare,
    zeroed,
)
from optim import MuonAdamW, NanGuard, cosine, every
from parts.jepa import evaluation, planner
from parts.jepa.actions import Actions
from support import aliases, flags, ranks, video
from support.errors import require, run_main
from support.flags import NA, Args, Switch, integer, real
from support.logger import say
from support.run import Run

KIND = "jepa"  # what its checkpoints hold
NEEDS = ("video", "actions")  # what it trains on

# ------------------------------------------------------------------------------------------------------------- flags

# A recipe is one column. A cell has a value for each of the presets (tiny, small, full), or one for all three.
# fmt: off
RECIPES: dict[str, Any] = {
    "recipe":             ("--encoder cnn",            "--encoder points",         "--geometry lewm"),
    "encoder":            (("cnn", "cnn", "vit"),      "points",                   ("cnn", "cnn", "vit")),
    "max_steps":          ((800, 30_000, 100_000),     (3600, 30_000, 100_000),    (800, 30_000, 100_000)),
    "total_batch":        ((64, 128, 128),             (40, 128, 128),             (64, 128, 128)),
    "optimizer":          (("muon", "muon", "adamw"),  "muon",                     ("muon", "muon", "adamw")),
    "lr":                 ((3e-3, 5e-4, 5e-5),         (6e-3, 1e-3, 5e-4),         (3e-3, 5e-4, 5e-5)),
    "warmup_steps":       ((30, 500, 1000),            (30, 500, 1000),            (30, 500, 1000)),
    "num_workers":        ((1, 4, 8),                  (1, 4, 8),                  (1, 4, 8)),
    "dense_windows":      (False,                      (True, True, False),        False),
    "height":             ((32, 64, 224),              (32, 64, 224),              (32, 64, 224)),
    "width":              ((32, 64, 224),              (32, 64, 224),              (32, 64, 224)),
    "patch":              ((8, 8, 14),                 (2, 2, 4),                  (8, 8, 14)),
    "encoder_width":      ((64, 192, 192),             (16, 64, 128),              (64, 192, 192)),
    "encoder_depth":      ((3, 4, 12),                 (1, 2, 4),                  (3, 4, 12)),
    "encoder_heads":      ((2, 3, 3),                  NA,                         (2, 3, 3)),
    "n_points":           (NA,                         (8, 16, 32),                8),
    "d_model":            ((32, 192, 192),             (16, 32, 64),               (32, 192, 192)),
    "d_projector":        ((128, 1024, 2048),          (128, 1024, 2048),          (128, 1024, 2048)),
    "predictor":          ("adaln",                    "residual",                 "adaln"),
    "d_predictor":        (0,                          (96, 256, 512),             0),
    "depth":              ((2, 4, 6),                  (2, 4, 6),                  (2, 4, 6)),
    "n_heads":            ((1, 8, 16),                 (1, 8, 16),                 (1, 8, 16)),
    "head_dim":           ((32, 64, 64),               (32, 64, 64),               (32, 64, 64)),
    "d_mlp":              ((128, 1024, 2048),          (192, 1024, 2048),          (128, 1024, 2048)),
    "history_size":       ((1, 3, 3),                  (1, 3, 3),                  (1, 3, 3)),
    "head":               (True,                       False,                      False),
    "dropout":            ((0.0, 0.1, 0.1),            0.0,                        (0.0, 0.1, 0.1)),
    "pred_weight":        (1.0,                        0.0,                        1.0),
    "sigreg_weight":      (0.09,                       (0.015, 0.005, 0.005),      0.09),
    "sigreg_directions":  ((128, 1024, 1024),          (32, 128, 128),             (128, 1024, 1024)),
    "contrastive_weight": (0.05,                       1.0,                        0.0),
    "contrast_rollout":   (False,                      True,                       False),
    "temperature":        (0.2,                        0.15,                       0.2),
    "coverage_weight":    (NA,                         80.0,                       0.0),
    "cone_weight":        (0.05,                       0.0,                        0.0),
    "rollout_weight":     (0.25,                       4.0,                        0.0),
    "rollout_warmup":     (0,                          (3600, 30_000, 100_000),    0),
    "rollout_starts":     (1,                          3,                          1),
    "cem_samples":        ((100, 300, 300),            (100, 300, 300),            (100, 300, 300)),
    "cem_iterations":     ((10, 30, 30),               (6, 10, 10),                (10, 30, 30)),
    "cem_elites":         ((10, 30, 30),               (10, 30, 30),               (10, 30, 30)),
    "replan_every":       (5,                          1,                          5),
    "keep_deadline":      (False,                      True,                       False),
    "whiten_cost":        (False,                      True,                       False),
    "cost_min":           (0.35,                       0.0,                        0.0),
    "cost_mean":          (0.15,                       0.0,                        0.0),
    "cost_progress":      (0.1,                        0.0,                        0.0),
    "cost_cone":          (0.08,                       0.0,                        0.0),
    "eval_every":         ((400, 2000, 5000),          (1200, 2000, 5000),         (400, 2000, 5000)),
    "save_every":         ((500, 2000, 10_000),        (500, 2000, 10_000),        (500, 2000, 10_000)),
    # Constants, which have no flag. parts/jepa/planner.py says what they are.
    "trm_steps":          ((2000, 5000, 10_000),       (2000, 5000, 10_000),       (2000, 5000, 10_000)),
    "trm_expectile":      (0.1,                        0.1,                        0.1),
    "trm_noise":          (0.2,                        0.2,                        0.2),
}
# fmt: on


def make_parser() -> flags.ArgumentParser:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    flags.add_mixing_flags(parser)
    parser.set_defaults(data=["world:tworoom"], frame_stride=5, min_lr_ratio=0.02, weight_decay=1e-3, eval_batches=8)
    parser.add_constants("block_length", role="records")  # the actions in a block, once the data have decided it
    parser.set_defaults(block_length=0)
    planner.add_flags(parser)

    group = parser.add_argument_group("network")
    group.add_argument(
        "--geometry",
        choices=["hyperbolic", "euclidean", "lewm"],
        default="hyperbolic",
        help="euclidean swaps the distance; lewm is LeWorldModel, with a recipe of its own",
    )
    group.add_argument(
        "--encoder", choices=["cnn", "vit", "points"], help="points finds keypoints; by default cnn, and vit at full"
    )
    group.add_argument("--height", type=integer(8, 8192), help="height of a frame, in px")
    group.add_argument("--width", type=integer(8, 8192), help="width of a frame, in px")
    group.add_argument("--patch", type=integer(1), help="side of the ViT's patch, or of a keypoint map's cell, in px")
    group.add_argument("--n_points", type=integer(1), help="keypoints that --encoder points finds")
    group.add_argument("--encoder_width", type=integer(8), help="the ViT's width, or the last convolution's channels")
    group.add_argument("--encoder_depth", type=integer(1), help="the encoder's layers")
    group.add_argument("--cnn_activation", choices=["relu", "gelu"], default="relu", help="gelu is slow on a CPU")
    group.add_argument("--encoder_heads", type=integer(1), help="the ViT's heads")
    group.add_argument("--d_model", type=integer(2), help="width of an embedding")
    group.add_argument(
        "--predictor",
        choices=["adaln", "residual"],
        help="residual adds the action to its input, and predicts the change of the embedding",
    )
    group.add_argument("--d_predictor", type=integer(), help="the predictor's width; 0 is --d_model")
    group.add_argument("--d_projector", type=integer(1), help="hidden width of both projectors")
    group.add_argument("--depth", type=integer(1), help="the predictor's blocks")
    group.add_argument("--n_heads", type=integer(1), help="the predictor's attention heads")
    group.add_argument("--head_dim", type=integer(1), help="width of each of those heads")
    group.add_argument("--d_mlp", type=integer(1), help="hidden width of the predictor's MLPs")
    group.add_argument("--history_size", type=integer(1), help="frames that the predictor sees")
    group.add_argument("--past_actions", action=Switch, help="it also sees the previous actions, for momentum")
    group.add_argument("--head", action=Switch, help="an MLP between embeddings and their distances")
    group.add_argument("--curvature", type=real(1e-3, 50), default=1.0, help="c, where the manifold's curvature is −c")
    group.add_argument("--learn_curvature", action=Switch, help="learn the curvature too")
    group.add_argument("--max_tangent_norm", type=real(1e-3, 20), default=5.0, help="cap on a tangent's norm")
    group.add_argument("--stabilize", action=Switch, default=True, help="scale tangent vectors, and cap them softly")
    group.add_argument(
        "--whiten_cost", action=Switch, help="a plan's cost is in units of each direction's usual change"
    )

    group = parser.add_argument_group("loss")
    group.add_argument("--total_batch", type=integer(), help="batch of all ranks together, if no --batch_size is given")
    group.add_argument("--dropout", type=real(0, 0.99), help="dropout in the predictor")
    group.add_argument(
        "--freeze_norm", type=real(0, 1), default=0.25, help="freeze BatchNorm after this share of steps"
    )
    group.add_argument("--pred_weight", type=real(), help="weight of a prediction's squared distance from its target")
    group.add_argument("--sigreg_weight", type=real(), help="weight of SIGReg, which prevents collapse")
    group.add_argument("--contrastive_weight", type=real(), help="weight of the contrastive loss, InfoNCE")
    group.add_argument("--coverage_weight", type=real(), help="weight of the loss that spreads keypoints over objects")
    group.add_argument("--cone_weight", type=real(), help="weight of the entailment cone loss")
    group.add_argument("--rollout_weight", type=real(), help="weight of a rollout's error in embeddings")
    group.add_argument("--rollout_error", choices=["mse", "rms"], default="mse", help="rms is each frame's root")
    group.add_argument("--rollout_hyp_weight", type=real(), default=0.0, help="weight of a rollout's squared distance")
    group.add_argument("--tangent_weight", type=real(), default=0.0, help="weight of the one-step error in embeddings")
    group.add_argument("--radius_weight", type=real(), default=0.0, help="weight of norms above --radius_target")
    group.add_argument("--num_preds", type=integer(1), default=1, help="steps of the predictor before the loss")
    group.add_argument("--rollout_steps", type=integer(1), default=3, help="length of the autoregressive rollout")
    group.add_argument("--rollout_starts", type=integer(1), help="rollouts from a clip, a frame apart")
    group.add_argument("--contrast_rollout", action=Switch, help="the contrastive term takes all of a rollout's steps")
    group.add_argument("--dense_windows", action=Switch, help="clips begin at any step, so every frame is cached")
    group.add_argument("--rollout_warmup", type=integer(), help="steps over which the rollout's losses fade in")
    group.add_argument("--sigreg_directions", type=integer(1), help="SIGReg's random projections")
    group.add_argument("--sigreg_knots", type=integer(2), default=17, help="knots of SIGReg's integral")
    group.add_argument("--sigreg_range", type=real(1e-3), default=3.0, help="upper limit of that integral")
    group.add_argument("--temperature", type=real(1e-6), help="temperature of the contrastive loss")
    group.add_argument("--label_smoothing", type=real(0, 1), default=0.0, help="in the contrastive loss")
    group.add_argument("--cone_offset", type=integer(1), default=1, help="frames from a parent to its child")
    group.add_argument("--cone_min_aperture", type=real(), default=0.1, help="a cone's angle at the rim, in radians")
    group.add_argument("--cone_max_aperture", type=real(), default=1.1, help="a cone's angle at the origin")
    group.add_argument("--cone_margin", type=real(), default=0.02, help="how much further out a child has to be")
    group.add_argument("--cone_angle_weight", type=real(), default=1.0, help="weight of a child outside the cone")
    group.add_argument("--cone_radius_weight", type=real(), default=1.0, help="weight of a child not further out")
    group.add_argument("--radius_target", type=real(), default=2.0, help="norm past which the radius term starts")

    aliases.add_reference_flags(parser, KIND)
    return parser


def parse_args(argv: list[str] | None = None) -> Args:
    smoke = {
        "eval_episodes": 2,
        "hard_budget": 50,
        "trm_steps": 2,
        "cem_samples": 4,
        "cem_elites": 2,
        "cem_iterations": 1,
    }
    args = flags.parse(make_parser(), argv, __file__, KIND, RECIPES, choose_recipe, flags_of_init, smoke)
    share_batch(args)
    check_args(args)
    refuse_unused(args)
    planner.check_args(args)
    return args


def choose_recipe(args: Args) -> str:
    if args.geometry == "lewm":
        return "--geometry lewm"
    return "--encoder points" if args.encoder == "points" else "--encoder cnn"  # and vit


def flags_of_init(args: Args) -> dict[str, Any]:
    return flags.of_init(args, KIND, [*args.with_role("network"), "frame_stride", "fit"])


def share_batch(args: Args) -> None:
    """SIGReg grows with the batch of all ranks together, so that batch stays the same however many there are."""
    has_both = args.total_batch and {"batch_size", "total_batch"} <= args.typed
    require(not has_both, "give --batch_size or --total_batch, since each decides the other")
    asked = args.typed if args.typed & {"batch_size", "total_batch"} else args.given
    if args.smoke or ("batch_size" in asked and "total_batch" not in asked):
        args.total_batch = 0
    if args.total_batch:
        args.batch_size = max(1, args.total_batch // ranks.size())
        args.given.discard("batch_size")


def check_args(args: Args) -> None:
    require(args.batch_size * ranks.size() > 1, "--batch_size must be at least 2: BatchNorm needs a batch")
    length = start_length(args)
    require(args.cone_offset < length, f"--cone_offset must be under the clip's {length} frames")
    if args.encoder == "vit":
        whole_patches = args.height % args.patch == 0 and args.width % args.patch == 0
        require(whole_patches, "--height and --width must be multiples of --patch")
        require(args.encoder_width % args.encoder_heads == 0, "--encoder_width must be a multiple of --encoder_heads")


def refuse_unused(args: Args) -> None:
    is_hyperbolic = args.geometry == "hyperbolic"
    cone = "cone_min_aperture cone_max_aperture cone_margin cone_angle_weight cone_radius_weight"
    args.refuse_unless(
        is_hyperbolic, f"cone_weight cone_offset cost_cone learn_curvature {cone}", "it is for --geometry hyperbolic"
    )
    args.refuse_unless(is_hyperbolic or args.trm_input == "lorentz", "curvature", "it is for --geometry hyperbolic")
    args.refuse_unless(args.geometry != "lewm", "head stabilize", "--geometry lewm has no head")
    args.refuse_unless(args.cone_weight or args.cost_cone, cone, "--cone_weight and --cost_cone are 0")
    args.refuse_unless(args.cone_weight, "cone_offset", "--cone_weight is 0")
    args.refuse_unless(args.encoder != "cnn", "patch", "add --encoder vit")
    args.refuse_unless(args.encoder == "vit", "encoder_heads", "add --encoder vit")
    args.refuse_unless(args.encoder == "cnn", "cnn_activation", "add --encoder cnn")
    args.refuse_unless(args.encoder == "points", "n_points coverage_weight freeze_norm", "add --encoder points")
    is_adaln = args.predictor == "adaln"
    args.refuse_unless(is_adaln or args.history_size > 1, "n_heads head_dim", "a lone frame needs no attention")
    args.refuse_unless(is_adaln or args.encoder != "points", "d_projector", "these layers have no such projector")
    args.refuse_unless(
        args.contrastive_weight, "temperature label_smoothing contrast_rollout", "--contrastive_weight is 0"
    )
    args.refuse_unless(args.sigreg_weight, "sigreg_directions sigreg_knots sigreg_range", "--sigreg_weight is 0")
    args.refuse_unless(args.radius_weight, "radius_target", "--radius_weight is 0")
    args.refuse_unless(args.rollout_weight or args.rollout_hyp_weight, "rollout_warmup", "--rollout_weight is 0")


def start_length(args: Namespace) -> int:
    """The frames that one rollout needs: those that are seen, and those that are predicted."""
    return args.history_size + max(args.num_preds, args.rollout_steps)


def window_length(args: Namespace) -> int:
    return start_length(args) + args.rollout_starts - 1


# ----------------------------------------------------------------------------------------------------------- network
# B clips, T frames, D channels in an embedding, S candidate plans. An action here is a block: the --frameskip
# actions between two frames, side by side, A numbers in all.


def two_layers(inputs: int, hidden: int, outputs: int, norm: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, hidden), norm(hidden), nn.GELU(), Linear(hidden, outputs))


def scaled_frames(pixels: Tensor) -> Tensor:
    """(..., 3, H, W), uint8 or in [0, 1] → (N, 3, H, W) in about ±2."""
    if video.white_level(pixels) == 1:
        pixels = pixels * 255
    frames = pixels.reshape(-1, *pixels.shape[-3:]).contiguous(memory_format=torch.channels_last)
    return frames.to(torch.float32, copy=True).div_(64).sub_(2)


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
        positions: Tensor = self.place_embed
        if positions.shape[2:] != x.shape[2:]:
            positions = F.interpolate(positions, x.shape[2:], mode="bicubic")
        x = (x + positions).flatten(2).mT
        x = torch.cat([self.class_embed.expand(len(x), -1, -1), x], 1)
        for block in self.blocks:
            x = run_layer(block, self.recompute, x)
        return self.norm(x[:, 0])


def cell_positions(maps: Tensor) -> Tensor:
    """(cells, 2), between −1 and 1."""
    return torch.cartesian_prod(*(torch.linspace(-1, 1, size, device=maps.device) for size in maps.shape[-2:]))


class Points(nn.Module):
    """Keypoints: the expected position in each of several softmax maps (Finn et al., arXiv 1509.06113)."""

    background: Tensor  # the training set's median image, scaled as the input is. It is subtracted

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width = args.encoder_width
        self.patch_embed = nn.Conv2d(3, width, 2 * args.patch, stride=args.patch, padding=(args.patch + 1) // 2)
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(args.encoder_depth - 1))
        self.to_maps = nn.Conv2d(width, args.n_points, 3, padding=1, bias=False)
        self.register_buffer("background", torch.zeros(3, args.height, args.width))

    def forward(self, pixels: Tensor) -> Tensor:
        background = self.background[None].contiguous(memory_format=torch.channels_last)  # as the pixels are
        x = self.patch_embed(pixels - background).relu_()
        for layer in self.layers:
            x = layer(x).relu_()
        maps = self.to_maps(x).float()
        shares = (2 * maps).flatten(2).mT.softmax(1)  # (B, cells, points), as the maps lie in memory
        with torch.autocast(x.device.type, enabled=False):  # bf16 has only 256 steps from the middle to the edge
            return (cell_positions(maps).T @ shares).flatten(1)

    def coverage(self, pixels: Tensor, points: Tensor) -> Tensor:
        """k-means' loss, from the foreground to its nearest keypoint. Spread over an object, they show its angle."""
        patch = self.patch_embed.stride
        foreground = (F.avg_pool2d(pixels, patch) - F.avg_pool2d(self.background, patch)).abs().sum(1)
        cells = cell_positions(foreground)[None]
        points = points.unflatten(1, (2, -1)).mT  # (B, points, 2)
        nearest = torch.cdist(cells, points.detach()).argmin(2, keepdim=True)
        gaps = (cells - points.take_along_dim(nearest, 1)).square().sum(2)
        return (F.normalize(foreground.flatten(1), 1) * gaps).sum(1).mean()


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


class JEPA(nn.Module):
    """Embeddings are the projector's output. Distances are between tangents, which the head makes of them."""

    trm_stats: Tensor  # (2, D + 1): mean and deviation of the reachability metric's inputs
    whitening: Tensor | None  # (D, D): with --whiten_cost, what the cost multiplies tangents by
    action_stats: Tensor  # (4, A): mean, deviation, least, greatest
    action_angles: Tensor | None  # (2, A): the period of each action that is an angle, or 0, and its middle
    action_choices: Tensor | None  # (K, A / frameskip): if actions are discrete, all that there are

    def __init__(self, args: Namespace, action_width: int, choices: Tensor | None = None) -> None:
        super().__init__()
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
        inputs *= 2 if args.past_actions else 1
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
        self.trm = planner.trm_head(width).requires_grad_(False)  # planner.fit_trm trains it, apart from the rest
        self.register_buffer("trm_stats", torch.ones(2, width + 1))
        self.register_buffer("whitening", torch.eye(width) if args.whiten_cost else None)
        self.register_buffer("action_stats", torch.ones(4, action_width))
        self.register_buffer(
            "action_angles", torch.zeros(2, action_width) if "plain_actions" not in args.legacy else None
        )
        self.register_buffer("action_choices", None if choices is None else choices.clone())

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu", script: Any = None) -> "JEPA":
        """A copy's checkpoint gets the copy's code, or `script`'s."""
        return planner.load(cls, KIND, path, script).to(device).eval()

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
        return self.args.block_length or self.args.frame_stride

    def set_background(self, image: Tensor) -> None:
        """For keypoints: the training set's median image, (3, H, W) in [0, 1]."""
        self.encoder.get_buffer("background").copy_(image * 255 / 64 - 2)

    def encode(self, pixels: Tensor) -> Tensor:
        """(..., 3, H, W), uint8 or in [0, 1] → (..., D)."""
        return self.projector(self.encoder(scaled_frames(pixels))).view(*pixels.shape[:-3], -1)

    def condition(self, actions: Tensor) -> Tensor:
        """Raw actions (..., T, A) → (..., T, D). A discrete one counts as the nearest choice, and goes in one-hot."""
        if self.action_choices is not None:
            steps = actions.unflatten(-1, (-1, 1, self.action_choices.shape[1]))
            nearest = (steps - self.action_choices).abs().sum(-1).argmin(-1, keepdim=True)
            x = (nearest == torch.arange(len(self.action_choices), device=actions.device)).flatten(-2).float()
        else:
            mean, deviation, _, _ = self.action_stats
            x = (self.unwrapped(actions) - mean) / deviation
            if self.action_angles is not None:  # logarithmic past 10 deviations, so that a glitch does little harm
                x = x.clamp(-10, 10) + x.sign() * (x.abs() - 10).relu().log1p()
        if self.args.past_actions:
            x = torch.cat([x, F.pad(x[..., :-1, :], (0, 0, 1, 0))], -1)
        return self.action_embed(x)

    def unwrapped(self, actions: Tensor) -> Tensor:
        """With each angle within half a period of its middle, where its statistics are."""
        if self.action_angles is None:
            return actions
        periods, middles = self.action_angles
        return actions - periods * ((actions - middles) / periods.clamp_min(1)).round()

    def predict(self, embeddings: Tensor, conds: Tensor) -> Tensor:
        """(B, T, D): for each frame, the predicted embedding after its action."""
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

    def tangents(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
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
        """Positions in the Poincaré ball."""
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

    def cost(self, context: Tensor, past: Tensor, candidates: Tensor, goal: Tensor, trm: str) -> dict[str, Tensor]:
        """The cost's parts and its `total`, each (B, S).

        `context` (B, T, D) are real frames and `past` (B, T − 1, A) the real actions between them. `candidates` are
        (B, S, horizon, A), in raw units, and `goal` (B, D) is an embedding.
        """
        args = self.args
        count, samples, horizon, _ = candidates.shape
        _, _, least, greatest = self.action_stats
        if self.action_choices is None:
            candidates = self.unwrapped(candidates).clamp(least, greatest)  # the training data's range
        actions = torch.cat([past.repeat_interleave(samples, 0), candidates.flatten(0, 1)], 1)
        path = self.rollout(context.repeat_interleave(samples, 0), self.condition(actions))
        path = path.unflatten(0, (count, samples))
        tangents, _ = self.tangents(path)
        goal_tangent, _ = self.tangents(goal)
        goal_tangent = goal_tangent[:, None, None]
        if self.whitening is not None:
            tangents = tangents @ self.whitening
            goal_tangent = goal_tangent @ self.whitening
        squared = self.distance(tangents, goal_tangent).square()  # (B, S, horizon)
        parts = {
            "last": squared[..., -1],
            "min": squared.amin(-1),
            "mean": squared.mean(-1),
            "progress": F.relu(squared.diff(dim=-1) + args.cost_margin).sum(-1) / max(1, horizon - 1),
        }
        if self.hyperbolic:
            penalty, _ = self.cone(tangents, goal_tangent)
            parts["cone"] = penalty.mean(-1)
        total = torch.stack([getattr(args, f"cost_{name}") * part for name, part in parts.items()]).sum(0)
        if trm != "none":
            parts["trm"] = planner.time_to_goal(self, path[:, :, -1], goal)
            total = planner.with_trm(total, parts["trm"], trm, args.trm_weight)
        return parts | {"total": total}

    @torch.no_grad()
    def get_cost(self, info: dict[str, Any], candidates: Tensor) -> Tensor:
        """stable-worldmodel's interface: candidates (B, S, horizon, frameskip × actions), in raw units → costs (B, S).

        info["pixels"] and info["goal"] are (B, S, T, C, H, W), uint8 or in [0, 1], and alike along S. Frames before
        the last count only if info["action_history"] (B, S, T − 1, frameskip × actions) has the actions between them.
        """
        return planner.cost_of_candidates(self, info, candidates)

    @torch.no_grad()
    def plan(self, frame: Any, goal: Any, seed: int = 0) -> np.ndarray:
        """Raw actions (horizon × frameskip, actions) from one image to another, or (B, ...) for B pairs.

        Images have any size, channels first or last, and are uint8 or in [0, 1].
        """
        return planner.plan_between_images(self, frame, goal, seed)


# -------------------------------------------------------------------------------------------------------------- sample


def open_caches(sources: list[Any], args: Args) -> list[data.EpisodeCache]:
    for source in sources:
        if len(source.cameras) > 1:
            say(f"{source.name}: this model sees one camera, {source.cameras[0]}; --cameras chooses another")
            source.cameras = source.cameras[:1]
    return [data.EpisodeCache(source, args, (args.height, args.width)).prepare() for source in sources]


def read_window(length: int, window: data.Window, rng: np.random.Generator, skip: int = 1) -> data.Sample:
    """The first camera's frames (T, 3, H, W), `skip` rows apart, and the actions (T − 1, A) from each to the next."""
    end = window.start + (length - 1) * skip + 1
    return {
        "pixels": window.cache.frames(window.episode)[window.start : end : skip, 0],
        "actions": window.cache.actions(window.episode)[window.start + 1 : end].reshape(length - 1, -1),
    }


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
    """InfoNCE in both directions, between tangents (N, D), or within each of K sets (N, K, D).

    In training, a rank's rows meet the negatives of all ranks.
    """
    count = len(guesses)
    guesses = guesses.view(count, -1, guesses.shape[-1])
    targets = targets.view_as(guesses)
    labels = torch.arange(count, device=guesses.device).expand(guesses.shape[1], -1)  # (K, N)

    def distances(rows: Tensor, columns: Tensor) -> Tensor:
        return pairwise_distance(rows.transpose(0, 1), columns.transpose(0, 1), model.c if model.hyperbolic else None)

    if model.training and ranks.size() > 1:
        to_targets = distances(guesses, ranks.concat_with_grad(targets))
        to_guesses = distances(targets, ranks.concat_with_grad(guesses))
        labels = labels + ranks.rank() * count
    else:
        to_targets = distances(guesses, targets)  # (K, N, N)
        to_guesses = to_targets.mT
    logits = torch.cat([to_targets, to_guesses]).flatten(0, 1) / -model.args.temperature
    loss = F.cross_entropy(logits, labels.repeat(2, 1).flatten(), label_smoothing=model.args.label_smoothing)
    positive = to_targets.gather(2, labels[..., None]).mean()
    negative = (to_targets.sum(2).mean() - positive) / max(1, to_targets.shape[2] - 1)
    return loss, {"positive_distance": positive, "negative_distance": negative}


def each_start(rows: Tensor, length: int, args: Namespace) -> Tensor:
    """(B, T, D) → (starts × B, length, D). So a frame is encoded once, and used by several rollouts."""
    if args.rollout_starts == 1:
        return rows
    return torch.cat([rows[:, start : start + length] for start in range(args.rollout_starts)])


def look_ahead(model: JEPA, seen: Tensor, conds: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each seen frame's embedding --num_preds steps on, and the rollout after them all, if any term takes that."""
    args = model.args
    history = args.history_size
    rollout_conds = conds[:, : history + args.rollout_steps - 1]
    # A rollout moves BatchNorm's running statistics, so it is not made unless it counts.
    has_rollout = args.rollout_weight or args.rollout_hyp_weight or args.contrast_rollout
    if has_rollout and history == args.num_preds == 1:  # its first step is the prediction
        rolled = model.rollout(seen, rollout_conds)
        return rolled[:, :1], rolled
    predicted = seen
    for ahead in range(args.num_preds):  # the predictor always takes one step, as it does in a plan
        predicted = model.predict(predicted, conds[:, ahead : ahead + history])
    return predicted, model.rollout(seen, rollout_conds) if has_rollout else None


def loss_terms(
    model: JEPA, pixels: Tensor, actions: Tensor, directions: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The terms, unweighted, and statistics for the log. Nothing is detached: SIGReg alone prevents collapse.

    `pixels` are (B, T, 3, H, W), and `actions` the raw blocks (B, T − 1, A) from each frame to the next.
    """
    args = model.args
    history = args.history_size
    terms: dict[str, Tensor] = {}

    # Encode every frame.
    frames = scaled_frames(pixels)
    features = model.encoder(frames)
    if isinstance(model.encoder, Points) and args.coverage_weight:
        firsts = slice(None, None, pixels.shape[1])  # a clip's other frames are much like its first
        terms["coverage"] = model.encoder.coverage(frames[firsts], features[firsts])
    encoded = model.projector(features).unflatten(0, pixels.shape[:2])  # (B, T, D)
    conds = each_start(model.condition(actions), start_length(args) - 1, args)
    embeddings = each_start(encoded, start_length(args), args)
    tangents, norms = model.tangents(embeddings)

    # Predict from each frame that is seen.
    predicted, rolled = look_ahead(model, embeddings[:, :history], conds)
    predicted_tangents, _ = model.tangents(predicted)
    predicted_rows = slice(args.num_preds, args.num_preds + history)
    targets = tangents[:, predicted_rows]
    terms["tangent"] = F.mse_loss(predicted.float(), embeddings[:, predicted_rows].float())
    if args.geometry == "lewm":
        terms["pred"] = terms["tangent"]
    else:
        terms["pred"] = model.distance(predicted_tangents, targets).square().mean()

    # Go on from the predictor's own embeddings.
    rolled_rows = slice(history, history + args.rollout_steps)
    if rolled is not None:
        rolled_tangents, _ = model.tangents(rolled)
        errors = (rolled.float() - embeddings[:, rolled_rows].float()).square().mean(-1)
        # Under mse the large errors at contacts drown small ones, and a planner finds objects that drift untouched.
        terms["rollout"] = errors.mean() if args.rollout_error == "mse" else (errors + 1e-6).sqrt().mean()
        terms["rollout_hyp"] = model.distance(rolled_tangents, tangents[:, rolled_rows]).square().mean()

    # Keep the embeddings spread out, and away from the rim.
    terms["sigreg"] = sigreg(encoded, directions, args.sigreg_knots, args.sigreg_range, everywhere=model.training)
    terms["radius"] = F.relu(norms - args.radius_target).square().mean()

    # Tell each target from the others. The rollouts of a clip are not each other's negatives: they differ only in what
    # moves fast, which would then take over.
    if args.contrast_rollout:
        as_sets = partial(rearrange, pattern="(starts b) t d -> b (starts t) d", starts=args.rollout_starts)
        terms["contrastive"], stats = contrastive(model, as_sets(rolled_tangents), as_sets(tangents[:, rolled_rows]))
    else:
        as_sets = partial(rearrange, pattern="(starts b) t d -> (b t) starts d", starts=args.rollout_starts)
        terms["contrastive"], stats = contrastive(model, as_sets(predicted_tangents), as_sets(targets))
    stats["tangent_norm"] = norms.mean()
    stats["near_cap"] = (safe_norm(tangents) > 0.95 * args.max_tangent_norm).float().mean()

    # Keep a later frame inside an earlier one's cone.
    if model.hyperbolic:
        penalty, aperture = model.cone(tangents[:, : -args.cone_offset], tangents[:, args.cone_offset :])
        terms["cone"] = penalty.mean()
        stats["curvature"] = model.c
        stats["ball_radius"] = safe_norm(model.ball(tangents)).mean()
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


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "adaln", "encoder.0.", "to_change")  # matrices with such names get AdamW, not Muon
# --init skips these where the new data give them another shape.
DATA_SHAPED = ("action_embed.0", "action_stats", "action_angles", "action_choices")


def main() -> int:
    args = parse_args()
    run = Run(args, KIND)
    device = run.device
    sources = data.open_sources(args, args.data, needs=NEEDS)
    evaluation.fit_protocol(args, sources[0])
    run.open(sources)

    # Data
    caches = open_caches(sources, args)
    dense_caches = [data.with_every_frame(cache) for cache in caches] if args.dense_windows else []
    run.caches_are_ready(caches)
    train, val = data.split(caches, window_length(args))
    actions = Actions(args, train, run)
    args.block_length = caches[0].action_count
    drawn = data.at_every_step(train, dense_caches) if args.dense_windows else train
    drawn.weigh_datasets(args.data_weights)
    skip = caches[0].stride if args.dense_windows else 1
    batches = data.Batches(lambda rng: read_window(train.span, drawn.draw(rng), rng, skip), args, device, run.step)
    read = partial(read_window, train.span)
    world = evaluation.world_to_plan_in(val, args)

    # Model and optimizer
    ranks.seed(device, args.seed)
    model = JEPA(args, actions.width, actions.choices).to(device)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = NanGuard(args.precision)
    run.restore(model, optimizer, guard, DATA_SHAPED)
    if not run.saved:
        actions.teach(model)
        if args.encoder == "points":
            model.set_background(data.median_image(train))

    def held_out_loss(batch: data.Batch) -> Tensor:
        terms, _ = loss_terms(model, batch["pixels"], batch["actions"], draw_directions(args, device))
        return total_loss(terms, args)

    def checkpoint() -> Any:
        if args.whiten_cost and not run.is_evaluated:  # the planner needs it, and an evaluation fits it
            with evaluating(model), torch.no_grad():
                planner.fit_whitening(model, train)
        return run.checkpoint(model, optimizer)

    run.begin(model)
    with evaluating(model):
        run.count_flops(partial(held_out_loss, batches.example()))
    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    try:
        while guard.bad_steps <= args.nan_cap:
            if run.is_due(args.eval_every) and not run.is_evaluated:
                run.save_if_stale(checkpoint)
                with evaluating(model):
                    scores = evaluation.evaluate(model, train, val, world, read, held_out_loss)
                    evaluation.draw(run, model, val, world, read)
                run.record(scores, scores.get("success" if world else "action_accuracy", math.nan))
            if run.is_due(args.save_every) or run.is_best or run.is_over:
                run.save(checkpoint())
            if run.is_over:
                break

            # Forward and backward, one micro-batch at a time
            stats = run.start_step()
            # BatchNorm helps keypoints to form. But each batch's statistics shift them against each other by several
            # pixels, which blurs every contact for the predictor.
            if args.encoder == "points" and run.step >= args.freeze_norm * args.max_steps:
                model.projector.eval()
            guard.remember_buffers(model)
            lr = cosine(run.step, args)
            optimizer.set_lr(lr)
            for micro, batch in enumerate(next(batches)):
                ranks.seed(device, args.seed, run.step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        directions = draw_directions(args, device, run.step, micro)
                        terms, details = net(batch["pixels"], batch["actions"], directions)
                    loss = total_loss(terms, args, run.step)
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss} | terms | details)

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = run.mean_over_ranks(stats)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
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

    if args.eval_only and args.trm != "none" and run.is_evaluated:
        say(f"with the reachability metric that was just fitted: {run.folder.save(checkpoint(), True, True)}")
    return run.finish(protocol={name: getattr(args, name) for name in evaluation.PROTOCOL_FLAGS})


if __name__ == "__main__":
    run_main(main)
