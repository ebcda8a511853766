"""A video tokenizer. At `tiny` its latents are keypoints, which a small U-Net finds and another decodes.

At `small` and `full` it is `--arch anchored`, which follows Dreamer 4 (arXiv 2509.24527): a causal transformer, trained
by masked autoencoding. `--arch mmbench2` is that transformer exactly as the mmbench2 repository has it.

python train_tokenizer.py --data /my/episodes
torchrun --nproc_per_node=8 train_tokenizer.py --data /my/episodes --preset full

`Tokenizer.load` gives a trained one, and train_ctrlworld.py uses it as its codec. See docs/tokenizer.md.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import Linear, RMSNorm, SwiGLU, evaluating, learned, merge_heads, rope, rope_angles, run_layer, split_heads
from optim import MuonAdamW, NanGuard, cosine, every, weight_norm
from parts.tokenizer import Episodes, Evaluator, open_lpips
from support import aliases, convert, flags, ranks, video
from support.dino import DINO
from support.errors import require, run_main
from support.flags import NA, Args, integer, real
from support.run import Run

KIND = "tokenizer"  # what its checkpoints hold
NEEDS = ("video",)  # what it trains on

# ------------------------------------------------------------------------------------------------------------- flags

# A recipe is one column. A cell has a value for each of the presets (tiny, small, full), or one for all three.
# fmt: off
RECIPES: dict[str, Any] = {
    "recipe":          ("--arch points",          "--arch anchored"),  # and mmbench2
    "arch":            ("points",                 "anchored"),
    "max_steps":       ((4000, 60_000, 300_000),  (2500, 30_000, 300_000)),
    "batch_size":      ((8, 64, 32),              (8, 16, 12)),
    "optimizer":       ("muon",                   ("muon", "muon", "adamw")),
    "lr":              ((4e-3, 2e-3, 1e-3),       (4e-3, 1e-3, 1e-4)),
    "min_lr_ratio":    (0.02,                     (0.02, 0.05, 1.0)),
    "warmup_steps":    ((30, 500, 2000),          (30, 500, 0)),
    "grad_checkpoint": ((False, False, True),     (False, False, True)),
    "num_workers":     ((1, 4, 8),                (1, 4, 8)),
    "frame_stride":    ((0, 0, 1),                (0, 0, 1)),
    "seq_len":         (2,                        (2, 8, 24)),
    "height":          ((64, 128, 224),           (64, 128, 224)),
    "width":           ((64, 128, 224),           (64, 128, 224)),
    "patch":           (4,                        (8, 8, 14)),
    "d_model":         ((32, 96, 256),            (96, 256, 512)),
    "n_heads":         (NA,                       (2, 4, 8)),
    "depth":           ((2, 4, 8),                (2, 4, 12)),
    "n_latents":       ((12, 32, 64),             (16, 64, 64)),
    "d_bottleneck":    ((3, 4, 8),                (16, 16, 64)),
    "mlp_ratio":       (NA,                       (3.0, 3.0, 4.0)),
    "time_every":      (NA,                       (2, 2, 1)),
    "dropout":         (NA,                       (0.0, 0.0, 0.05)),
    "mae_p_max":       (0.0,                      (0.0, 0.5, 0.9)),
    "unmasked_weight": (1.0,                      (1.0, 1.0, 0.0)),
    "latent_noise":    (0.02,                     (0.25, 0.25, 0.0)),
    "error":           ("rms",                    "mse"),
    "motion_weight":   (0.25,                     0.0),
    "small_weight":    (1.0,                      0.0),
    "coverage_weight": (0.1,                      NA),
    "smoothness":      (0.04,                     0.0),
    "lpips_weight":    ((0.0, 0.2, 0.2),          (0.0, 0.2, 0.2)),
    "eval_every":      ((2000, 2000, 5000),       (1000, 2000, 5000)),
    "save_every":      ((500, 2000, 10_000),      (500, 2000, 10_000)),
    "viz_every":       ((0, 2000, 5000),          (0, 2000, 5000)),
    "viz_max_T":       ((2, 4, 4),                (2, 4, 4)),
    # Constants, which have no flag
    "beta2":           (0.95,                     (0.95, 0.95, 0.999)),  # AdamW's
    "decay_vectors":   (False,                    (False, False, True)),  # and not only matrices
}
# fmt: on


def make_parser() -> flags.ArgumentParser:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    parser.set_defaults(data=["world:push_keys:600"], eval_batches=32)
    parser.add_constants("beta2", "decay_vectors", role="optimization")

    group = parser.add_argument_group("clips and tasks")
    group.add_argument("--seq_len", type=integer(1), help="frames in a clip")
    group.add_argument(
        "--val_data_dir", nargs="+", type=flags.source, default=[], help="held-out datasets, to score on"
    )
    group.add_argument(
        "--val_unseen_data_dir", nargs="+", type=flags.source, default=[], help="datasets of unseen tasks"
    )
    group.add_argument(
        "--task_weighting",
        choices=["valid_starts", "uniform", "targeted"],
        default="valid_starts",
        help="sample evenly over clips, evenly over tasks, or in favour of --targeted_tasks",
    )
    group.add_argument("--targeted_tasks", nargs="+", default=[], help="the tasks that `targeted` favours")
    group.add_argument("--targeted_alpha", type=real(0, 1), default=0.5, help="their share of the clips")

    group = parser.add_argument_group("network")
    group.add_argument(
        "--arch",
        choices=["points", "anchored", "mmbench2"],
        help="points finds keypoints, and the others are transformers. Unless given, points at tiny and else anchored",
    )
    group.add_argument("--height", type=integer(1, 8192), help="height of a frame, in px")
    group.add_argument("--width", type=integer(1, 8192), help="width of a frame, in px")
    group.add_argument("--patch", type=integer(1), help="side of a patch, in px")
    group.add_argument("--d_model", type=integer(2), help="width of a token, or of the U-Net's finest feature map")
    group.add_argument("--n_heads", type=integer(1), help="attention heads")
    group.add_argument("--depth", type=integer(1), help="layers in the encoder, and in the decoder")
    group.add_argument("--n_latents", type=integer(1), help="latents in a frame; with --arch points, keypoints")
    group.add_argument("--d_bottleneck", type=integer(1), help="channels in a latent; a keypoint's first two are x, y")
    group.add_argument("--mlp_ratio", type=real(1), help="a SwiGLU's hidden width is 2/3 × this × --d_model")
    group.add_argument("--time_every", type=integer(), help="layers between attentions over time; 0 for none")

    group = parser.add_argument_group("loss")
    group.add_argument("--error", choices=["mse", "rms"], help="rms is the root of each frame's mean squared error")
    group.add_argument("--motion_weight", type=real(), help="extra loss weight on the patches that move")
    group.add_argument("--small_weight", type=real(), help="extra loss weight on small objects, still or moving")
    group.add_argument("--coverage_weight", type=real(), help="weight of the loss that pulls a keypoint to each object")
    group.add_argument("--smoothness", type=real(), help="weight of the penalty on latents' change between frames")
    group.add_argument("--straightness", type=real(), default=0.0, help="weight of the penalty on their acceleration")
    group.add_argument("--shift", type=integer(), default=0, help="shift frames by up to this many px in training")
    group.add_argument("--dropout", type=real(0, 0.99), help="dropout on attention weights and residual branches")
    group.add_argument("--mae_p_min", type=real(0, 1), default=0.0, help="least share of a frame's patches to mask")
    group.add_argument("--mae_p_max", type=real(0, 1), help="greatest share of a frame's patches to mask")
    group.add_argument("--unmasked_weight", type=real(), help="loss weight of a visible patch; a masked one has 1")
    group.add_argument("--latent_noise", type=real(), help="the decoder sees noise of σ ~ U(0, this)")
    group.add_argument("--lpips_weight", type=real(), help="weight of the perceptual loss, LPIPS")
    group.add_argument("--lpips_frac", type=real(1e-3, 1), default=0.5, help="share of a clip's frames that LPIPS sees")
    group.add_argument("--lpips_net", choices=["alex", "vgg", "squeeze"], default="alex", help="LPIPS' backbone")
    group.add_argument("--lpips_weights", type=flags.path, help="that backbone's weights, in place of a download")
    group.add_argument("--grad_clip_enc", type=real(), help="the encoder's largest gradient norm; by default --clip")
    group.add_argument("--grad_clip_dec", type=real(), help="the decoder's largest gradient norm; by default --clip")

    group = parser.add_argument_group("logs")
    group.add_argument("--viz_every", type=integer(), help="steps between pictures; each evaluation writes them too")
    group.add_argument("--viz_max_items", type=integer(1), default=4, help="clips in a picture")
    group.add_argument("--viz_max_T", type=integer(1), help="frames of each clip in a picture")

    group = parser.add_argument_group("locations")
    group.add_argument("--dino", type=flags.folder_or_name, default=DINO, help="DINOv2 model to score with, or none")

    group = parser.add_argument_group("command")
    group.add_argument("--export", type=flags.path, help="write the final weights here, as a checkpoint of mmbench2")

    aliases.add_reference_flags(parser, KIND)
    return parser


def parse_args(argv: list[str] | None = None) -> Args:
    args = flags.parse(make_parser(), argv, __file__, KIND, RECIPES, choose_recipe, flags_of_init, smoke={"seq_len": 2})
    aliases.apply_reference_flags(args, KIND)
    check_args(args)
    return args


def choose_recipe(args: Args) -> str:
    arch = args.arch or ("points" if args.preset == "tiny" else "anchored")
    return "--arch points" if arch == "points" else "--arch anchored"


def flags_of_init(args: Args) -> dict[str, Any]:
    """--init brings its network, whether it is ours or mmbench2's."""
    published = convert.read_mmbench2(args.init) if args.init else None
    return published["args"] if published else flags.of_init(args, KIND, args.with_role("network"))


def check_args(args: Args) -> None:
    whole_patches = args.height % args.patch == 0 and args.width % args.patch == 0
    require(whole_patches, "--height and --width must be multiples of --patch")
    if args.arch == "points":
        require(
            args.d_bottleneck >= 2,
            "a keypoint has an x and a y: give a --d_bottleneck of 2 or more, or --arch anchored",
        )
        require(
            min(patch_grid(args)) >= 2,
            "keypoints need at least two patches each way: lower --patch, or add --arch anchored",
        )
    else:
        require(args.d_model % (2 * args.n_heads) == 0, "--d_model must be a multiple of twice --n_heads")
    require(args.task_weighting != "targeted" or args.targeted_tasks, "targeted weighting needs --targeted_tasks")
    require(args.mae_p_min <= args.mae_p_max, "--mae_p_min is above --mae_p_max")
    if args.arch == "anchored":
        rows, columns = patch_grid(args)
        _, latent_columns = latent_grid(args)
        problem = f"--n_latents {args.n_latents} cannot share the {rows} × {columns} patches out in equal blocks"
        require(columns % latent_columns == 0, problem)
    require(args.arch == "mmbench2" or not args.export, "--export writes mmbench2's format: add --arch mmbench2")
    args.refuse_unless(
        args.task_weighting == "targeted", "targeted_tasks targeted_alpha", "add --task_weighting targeted"
    )
    args.refuse_unless(args.seq_len > 1, "motion_weight smoothness", "a clip of one frame has no motion")
    args.refuse_unless(args.seq_len > 2, "straightness", "give a --seq_len of at least 3")
    args.refuse_unless(args.arch == "points", "shift", "it is for --arch points")
    args.refuse_unless(args.mae_p_max, "unmasked_weight", "with --mae_p_max 0, every patch is visible")
    args.refuse_unless(args.lpips_weight, "lpips_frac", "--lpips_weight is 0")


# ----------------------------------------------------------------------------------------------------------- network
# B clips, T frames, P patches and N latents in a frame, D channels in a token, C in a latent.


def patch_grid(config: Namespace) -> tuple[int, int]:
    return config.height // config.patch, config.width // config.patch


# Latents as keypoints (Finn et al., arXiv 1509.06113; Jakab et al., 1806.07823; Minderer et al., 1906.07889). On a
# grid of latents, moving an object rewrites several cells, so a world model's errors decode to a smear. A keypoint just
# moves, so an error decodes to a whole object that is slightly misplaced. Each frame is encoded alone, as a feature map
# (D, rows, columns) with a cell for each patch. The encoder and the decoder work on the difference from the training
# set's median image, since keypoints that could see the still background would settle on it.


def channel_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2)


def cell_centres(config: Namespace) -> Tensor:
    """(2, P): the x and y of each patch, where the frame spans ±1."""
    rows, columns = patch_grid(config)
    xs = (2 * torch.arange(columns) + 1) / columns - 1
    ys = (2 * torch.arange(rows) + 1) / rows - 1
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy")).flatten(1)


def grey_patches(config: Namespace) -> Tensor:
    return torch.full((math.prod(patch_grid(config)), 3 * config.patch**2), 0.5)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spread = nn.Conv2d(width, width, 3, padding=1)
        self.mix = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.silu(self.spread(channel_norm(x))))


class UNet(nn.Module):
    """A block at full size, `depth` at half the size and twice the width, and one more at full size."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.first = Residual(width)
        self.down = nn.Conv2d(width, 2 * width, 2, stride=2)
        self.middle = nn.Sequential(*(Residual(2 * width) for _ in range(depth)))
        self.up = nn.Conv2d(2 * width, width, 1)
        self.last = Residual(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        coarse = self.up(self.middle(self.down(x)))
        return self.last(x + F.interpolate(coarse, x.shape[2:]))


class PointEncoder(nn.Module):
    """A keypoint is the expected position under a softmax over the cells, with the expected features there."""

    centres: Tensor
    background: Tensor

    def __init__(self, config: Namespace) -> None:
        super().__init__()
        width = config.d_model
        self.patch = config.patch
        self.rows, _ = patch_grid(config)
        self.n_points = config.n_latents
        self.recompute = False
        overlap = config.patch // 2
        self.patch_proj = nn.Conv2d(3, width, config.patch + 2 * overlap, stride=config.patch, padding=overlap)
        self.unet = UNet(width, config.depth)
        self.point_head = nn.Conv2d(width, self.n_points * (config.d_bottleneck - 1), 3, padding=1)
        self.register_buffer("centres", cell_centres(config), persistent=False)
        self.register_buffer("background", grey_patches(config))

    def forward(self, patches: Tensor, masked: Tensor | None = None) -> Tensor:
        x = 4 * (patches - self.background)
        if masked is not None:
            x = x * ~masked[..., None]
        x = rearrange(x, "b t (h w) (c i j) -> (b t) (h i) (w j) c", c=3, i=self.patch, h=self.rows)
        x = run_layer(self.unet, self.recompute, self.patch_proj(x.permute(0, 3, 1, 2)))
        # Without both of these normalisations the softmax saturates, and on real video every keypoint freezes.
        maps = rearrange(self.point_head(channel_norm(x)).float(), "f (n c) h w -> f n c (h w)", n=self.n_points)
        logits = F.layer_norm(maps[:, :, :1], maps.shape[-1:])
        attention = (1.5 * logits).softmax(-1)  # (frames, N, 1, P)
        positions = (attention * self.centres).sum(-1)  # not a matrix product, which autocast would round
        features = ((attention * maps[:, :, 1:]).sum(-1) / 4).tanh()
        return torch.cat([positions, features], -1).unflatten(0, patches.shape[:2])


class PointDecoder(nn.Module):
    """Each keypoint becomes a Gaussian blob, with its slopes and features, and a U-Net turns those into a frame."""

    centres: Tensor
    background: Tensor

    def __init__(self, config: Namespace) -> None:
        super().__init__()
        width = config.d_model
        self.rows, columns = patch_grid(config)
        self.recompute = False
        self.log_sizes = nn.Parameter(torch.linspace(0.15, 0.4, config.n_latents).log())
        self.up_proj = Linear(config.n_latents * (config.d_bottleneck + 1), width)
        self.positions = nn.Parameter(torch.zeros(self.rows * columns, width))  # holds whatever never moves
        self.unet = UNet(width, config.depth)
        self.patch_head = nn.Conv2d(width, 3 * config.patch**2, 3, padding=1)
        self.register_buffer("centres", cell_centres(config), persistent=False)
        self.register_buffer("background", grey_patches(config))
        for parameter in self.patch_head.parameters():  # so that it starts out decoding little but the background
            parameter.data.mul_(0.1)

    def forward(self, latents: Tensor) -> Tensor:
        points = latents.flatten(0, 1)[..., None].float()  # (frames, N, C, 1)
        offsets = (self.centres - points[:, :, :2]) / self.log_sizes.exp()[:, None, None]
        # The clamp keeps denormal numbers away, which are very slow on a CPU.
        blobs = (offsets.square().sum(2, keepdim=True) / -2).clamp_min(-20).exp()
        x = torch.cat([blobs, blobs * offsets, blobs * points[:, :, 2:]], 2)
        x = self.up_proj(rearrange(x, "f n c p -> f p (n c)")) + self.positions
        x = run_layer(self.unet, self.recompute, rearrange(x, "f (h w) d -> f d h w", h=self.rows))
        x = self.patch_head(F.silu(x))
        patches = rearrange(x, "(b t) c h w -> b t (h w) c", b=len(latents)) / 2 + self.background
        return patches if self.training else patches.clamp(0, 1)


# ----------------------------------------------------------------------------------------------------- the transformer
# The "readers" are the tokens that attend to everything: the latents in the encoder, and the patches in the decoder.
# The other tokens attend only to their own kind.
Readers = Literal["latents", "patches"]


def latent_grid(config: Namespace) -> tuple[int, int]:
    """Rows and columns of latents, each over a block of patches that is as square as can be. One row if none fits."""
    rows, columns = patch_grid(config)
    count = config.n_latents
    grids = [(h, count // h) for h in range(1, count + 1) if count % h == 0]
    fitting = [(h, w) for h, w in grids if rows % h == 0 and columns % w == 0]
    return min(fitting, key=lambda grid: abs(rows // grid[0] - columns // grid[1]), default=(1, count))


def mmbench2_rope(x: Tensor) -> Tensor:
    """Adjacent channels are mixed, by a table laid out for halves. It is no rotation, but the weights expect it."""
    angles = rope_angles(torch.arange(x.shape[-2], device=x.device), x.shape[-1]).repeat(1, 2)
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * angles.cos().to(x.dtype) + swapped * angles.sin().to(x.dtype)


def inverse_norm(x: Tensor) -> Tensor:
    return (x.float().square().sum(-1, keepdim=True) + 1e-12).rsqrt()


class Attention(nn.Module):
    """Unit-length queries and keys, with a learned temperature for each head."""

    def __init__(self, config: Namespace) -> None:
        super().__init__()
        width = config.d_model
        self.heads = config.n_heads
        self.dropout = config.dropout
        self.is_mmbench2 = config.arch == "mmbench2"
        self.qkv = Linear(width, 3 * width, bias=self.is_mmbench2)
        self.out = Linear(width, width, bias=self.is_mmbench2)
        self.log_qk_scale = nn.Parameter(torch.full((self.heads,), math.log(width // self.heads) / 2))

    def project(self, x: Tensor, over_time: bool) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = split_heads(self.qkv(x), self.heads)
        if self.is_mmbench2:
            q = mmbench2_rope(q)
            k = mmbench2_rope(k)
        elif over_time:  # in space, our tokens have learned positions
            angles = rope_angles(torch.arange(x.shape[1], device=x.device), q.shape[-1])
            q = rope(q, angles)
            k = rope(k, angles)
        temperature = self.log_qk_scale.exp().clamp(max=100)[:, None, None]
        q = q * (inverse_norm(q) * temperature).to(q.dtype)
        k = k * inverse_norm(k).to(k.dtype)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return merge_heads(F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, scale=1))

    def over_time(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x, over_time=True)
        return self.out(self.attend(q, k, v, causal=True))

    def over_space(self, x: Tensor, n_latents: int, readers: Readers, readers_only: bool) -> Tensor:
        """Over a frame's latents and then its patches. Two calls without a mask are quicker than one with."""
        q, k, v = self.project(x, over_time=False)
        latent_q, patch_q = q.split([n_latents, x.shape[1] - n_latents], 2)
        read = self.attend(latent_q if readers == "latents" else patch_q, k, v)
        if readers_only:
            return self.out(read)
        if readers == "latents":
            patches = self.attend(patch_q, k[:, :, n_latents:], v[:, :, n_latents:])
            return self.out(torch.cat([read, patches], 1))
        latents = self.attend(latent_q, k[:, :, :n_latents], v[:, :, :n_latents])
        return self.out(torch.cat([latents, read], 1))


class Layer(nn.Module):
    """Attention over a frame's tokens, in some layers attention of each latent over time, and a SwiGLU."""

    def __init__(self, config: Namespace, index: int, readers: Readers) -> None:
        super().__init__()
        width = config.d_model
        self.n_latents = config.n_latents
        self.readers = readers
        self.is_mmbench2 = config.arch == "mmbench2"
        self.is_last = index == config.depth - 1  # it returns the readers alone, since nothing reads the others again
        self.keeps_latents = readers == "latents" or not self.is_last
        # Attention over time moves only latents. mmbench2 has it even where they are dropped.
        is_time_layer = config.time_every > 0 and (index + 1) % config.time_every == 0
        self.has_time = is_time_layer and (self.keeps_latents or self.is_mmbench2)

        self.norm1 = RMSNorm(width)
        self.space = Attention(config)
        if self.has_time:
            self.norm2 = RMSNorm(width)
            self.time = Attention(config).requires_grad_(self.keeps_latents)
        self.norm3 = RMSNorm(width)
        self.mlp = SwiGLU(width, int(2 * config.mlp_ratio * width / 3), bias=self.is_mmbench2)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, frames: int) -> Tensor:  # (B × T, N + P, D)
        attended = self.space.over_space(self.norm1(x), self.n_latents, self.readers, readers_only=self.is_last)
        if self.is_last:
            x = x[:, : self.n_latents] if self.readers == "latents" else x[:, self.n_latents :]
        x = x + self.drop(attended)
        if self.has_time:
            x = self.mix_frames(x, frames)
        return x + self.drop(self.mlp(self.norm3(x)))

    def mix_frames(self, x: Tensor, frames: int) -> Tensor:
        n_latents = self.n_latents if self.keeps_latents else 0
        latents, patches = x.split([n_latents, x.shape[1] - n_latents], 1)
        if self.keeps_latents:
            moved = self.time.over_time(rearrange(self.norm2(latents), "(b t) n d -> (b n) t d", t=frames))
            latents = latents + self.drop(rearrange(moved, "(b n) t d -> (b t) n d", n=n_latents))
        if self.is_mmbench2:  # there a patch gains its own normalised value
            patches = patches + self.drop(self.norm2(patches))
        return torch.cat([latents, patches], 1)


class Transformer(nn.Module):
    """What the encoder and the decoder have in common."""

    def __init__(self, config: Namespace, readers: Readers) -> None:
        super().__init__()
        rows, columns = patch_grid(config)
        h, w = latent_grid(config)
        self.anchored = config.arch != "mmbench2"  # each latent is tied to its own block of patches
        self.n_patches = rows * columns
        self.patches_a_block = self.n_patches // config.n_latents
        self.blocks = {"h": h, "w": w, "i": rows // h, "j": columns // w}  # h × w blocks of i × j patches
        self.recompute = False
        self.layers = nn.ModuleList(Layer(config, index, readers) for index in range(config.depth))
        self.norm = RMSNorm(config.d_model) if self.anchored else nn.Identity()

    def transform(self, latents: Tensor, patches: Tensor) -> Tensor:
        """(B, T, N, D) and (B, T, P, D) → the readers' tokens."""
        clips, frames = latents.shape[:2]
        x = torch.cat([latents, patches], 2).flatten(0, 1)
        for layer in self.layers:
            x = run_layer(layer, self.recompute, x, frames)
        return self.norm(x).unflatten(0, (clips, frames))


class Encoder(Transformer):
    def __init__(self, config: Namespace) -> None:
        super().__init__(config, readers="latents")
        width = config.d_model
        self.patch_proj = Linear(3 * config.patch**2, width)
        self.bottleneck_proj = Linear(width, config.d_bottleneck)
        self.latents = learned(config.n_latents, width)
        self.mask_token = learned(width)
        if self.anchored:
            self.positions = learned(self.n_patches, width)
            self.anchor = Linear(self.patches_a_block * width, width)

    def forward(self, patches: Tensor, masked: Tensor | None = None) -> Tensor:
        x = self.patch_proj(4 * patches - 2 if self.anchored else patches)  # (B, T, P, D)
        if masked is not None:
            x = torch.where(masked[..., None], self.mask_token, x)
        latents = self.latents.expand(*x.shape[:2], -1, -1)
        if self.anchored:  # each latent starts from its own block of patches, and need not learn where to look
            x = x + self.positions
            latents = latents + self.anchor(rearrange(x, "b t (h i w j) d -> b t (h w) (i j d)", **self.blocks))
        latents = self.transform(latents, x)
        return self.bottleneck_proj(latents).tanh()


class Decoder(Transformer):
    def __init__(self, config: Namespace) -> None:
        super().__init__(config, readers="patches")
        width = config.d_model
        self.up_proj = Linear(config.d_bottleneck, width)
        self.patch_head = Linear(width, 3 * config.patch**2)
        self.patch_queries = learned(self.n_patches, width)
        if self.anchored:
            self.positions = learned(config.n_latents, width)
            self.anchor = Linear(width, self.patches_a_block * width)

    def forward(self, latents: Tensor) -> Tensor:
        x = self.up_proj(latents)  # (B, T, N, D)
        queries = self.patch_queries.expand(*x.shape[:2], -1, -1)
        if self.anchored:
            x = x + self.positions
            queries = queries + rearrange(self.anchor(x), "b t (h w) (i j d) -> b t (h i w j) d", **self.blocks)
        patches = self.transform(x, queries)
        return self.patch_head(patches).sigmoid()


# ------------------------------------------------------------------------------------------------------- the tokenizer


class Tokenizer(nn.Module):
    """Clips (B, T, 3, H, W) ↔ latents (B, T, N, C) in ±1. As a codec it needs `encode`, `decode` and `latent_shape`.

    A world model sharpens what it decodes by parts/ctrlworld/warping.py, unless this class has a `draw` of its own.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.config = Namespace(**vars(args))
        has_points = args.arch == "points"
        h, w = (1, args.n_latents) if has_points else latent_grid(args)
        self.latent_shape = (args.d_bottleneck, h, w)
        self.encoder = PointEncoder(args) if has_points else Encoder(args)
        self.decoder = PointDecoder(args) if has_points else Decoder(args)

    def patchify(self, clips: Tensor) -> Tensor:
        """Clips in uint8 or [0, 1] → (B, T, P, 3 × patch²) in [0, 1]."""
        size = self.config.patch
        patches = rearrange(clips, "b t c (h i) (w j) -> b t (h w) (c i j)", i=size, j=size)
        return patches if patches.is_floating_point() else patches / 255

    def unpatchify(self, patches: Tensor) -> Tensor:
        rows, _ = patch_grid(self.config)
        return rearrange(patches, "b t (h w) (c i j) -> b t c (h i) (w j)", c=3, i=self.config.patch, h=rows)

    def set_background(self, image: Tensor) -> None:
        """For keypoints: the training set's median image, (3, H, W) in [0, 1]."""
        # Where a still object is part of the median, the difference from that does not move as the object does.
        subtracted = image.mean((1, 2), keepdim=True).expand_as(image) if self.config.shift else image
        self.encoder.get_buffer("background").copy_(self.patchify(subtracted[None, None])[0, 0])
        self.decoder.get_buffer("background").copy_(self.patchify(image[None, None])[0, 0])

    def forward(self, patches: Tensor, masked: Tensor | None = None, noise: Any = 0) -> tuple[Tensor, Tensor]:
        """The reconstructed patches, and the latents."""
        latents = self.encoder(patches, masked)
        return self.decoder(latents + noise), latents

    def in_chunks(self, function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
        """Time is cut into clips of the trained length, which bounds memory and keeps the result causal."""
        length = self.config.seq_len
        device = next(self.parameters()).device
        clips_at_once = max(1, 64 // min(length, clips.shape[1]))
        results = []
        for group in clips.split(clips_at_once):
            parts = [function(part.to(device)).to(clips.device) for part in group.split(length, 1)]
            results.append(torch.cat(parts, 1))
        return torch.cat(results)

    @torch.no_grad()
    def encode(self, clips: Tensor) -> Tensor:
        """Takes clips of any length, in uint8 or in [0, 1]."""
        shape = (3, self.config.height, self.config.width)
        require(clips.shape[2:] == shape, f"this tokenizer takes clips (B, T, *{shape}), not {tuple(clips.shape)}")
        white = video.white_level(clips)
        return self.in_chunks(lambda part: self.encoder(self.patchify(part / white)), clips)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return self.in_chunks(lambda part: self.unpatchify(self.decoder(part)), latents)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu", script: Any = None) -> "Tokenizer":
        """From our checkpoint, or mmbench2's. A copy's checkpoint gets the copy's code, or `script`'s."""
        return convert.load_tokenizer(cls, path, script).to(device)


# -------------------------------------------------------------------------------------------------------------- sample


def read_clip(args: Args, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """One camera's clip, with everything that is random about its loss."""
    frames = window.cache.frames(window.episode)
    length = args.seq_len
    mask_rates = rng.uniform(args.mae_p_min, args.mae_p_max, (length, 1))
    sigmas = rng.uniform(0, args.latent_noise, (length, 1, 1))
    camera = rng.integers(frames.shape[1])
    return {
        "clip": frames[window.start : window.start + length, camera],  # (T, 3, H, W) uint8
        "camera": camera,
        "masked": rng.random((length, math.prod(patch_grid(args)))) < mask_rates,  # (T, P)
        "lpips_frames": rng.permutation(length)[: math.ceil(args.lpips_frac * length)],
        "noise": np.float32(sigmas * rng.standard_normal((length, args.n_latents, args.d_bottleneck))),  # (T, N, C)
    }


def shift_frames(clip: np.ndarray, args: Args, rng: np.random.Generator) -> data.Sample:
    """Each frame, moved by its own random number of pixels, and the offsets (T, 1, C) that this gives its keypoints."""
    margin = args.shift
    padded = np.pad(clip, [(0, 0), (0, 0), (margin, margin), (margin, margin)], mode="edge")
    corners = rng.integers(2 * margin + 1, size=(len(clip), 2))
    shifted = [frame[:, y : y + args.height, x : x + args.width] for frame, (x, y) in zip(padded, corners)]
    offsets = np.zeros((len(clip), 1, args.d_bottleneck), np.float32)
    offsets[:, 0, :2] = 2 * (margin - corners) / (args.width, args.height)
    return {"shifted": np.stack(shifted), "offsets": offsets}


# -------------------------------------------------------------------------------------------------------------- loss


class RunningRMS:
    """A loss term's size in earlier steps, without an average's bias toward its start. Every rank has the same."""

    def __init__(self, state: dict[str, list[float]]) -> None:
        self.state = state  # term → [average of squares, average of ones]

    def __getitem__(self, term: str) -> float:
        squares, ones = self.state.get(term, (1.0, 1.0))
        return math.sqrt(squares / ones) + 1e-8

    def update(self, term: str, value: float) -> None:
        squares, ones = self.state.get(term, (0.0, 0.0))
        self.state[term] = [0.99 * squares + 0.01 * value**2, 0.99 * ones + 0.01]


def patch_weights(micro_batches: list[data.Batch], args: Args) -> list[Tensor]:
    """Each patch's weight in the loss, (B, T, P). Over a whole step, on all ranks, the weights average 1."""
    weights = [torch.where(batch["masked"], 1.0, args.unmasked_weight) for batch in micro_batches]
    mean = ranks.mean(torch.stack(weights).mean())
    return [torch.where(mean > 0, weight / mean, 1.0) for weight in weights]  # with nothing masked, all patches count


def motion_weights(target: Tensor, extra: float) -> Tensor:
    """(B, T, P), averaging 1 in each clip. What moves gets `extra` times the rest's weight, however small it is."""
    moves = (target.diff(dim=1).abs().amax((1, 3)) > 0.1).float()[:, None]
    weights = 1 + extra * moves / (moves.mean(-1, keepdim=True) + 0.01)
    return weights / weights.mean(-1, keepdim=True)


def smallness(clips: Tensor, background: Tensor, patch: int) -> Tensor:
    """(B, T, P): each patch's foreground, over the share of foreground around it. So any object sums to about the same.

    Foreground is what differs from the camera's median image. Inside a large object this is 1, and in a speck up to 50.
    """
    difference = (clips.float() - background[:, None]).abs().amax(2) / 255
    foreground = (10 * difference - 1).clamp(0, 1)
    radius = round(0.1 * min(clips.shape[3:]))
    around = F.avg_pool2d(foreground, (2 * radius + 1, 1), 1, (radius, 0), count_include_pad=False)
    around = F.avg_pool2d(around, (1, 2 * radius + 1), 1, (0, radius), count_include_pad=False)
    return F.avg_pool2d(foreground / (around + 0.02), patch).flatten(2)


def coverage(latents: Tensor, small: Tensor, centres: Tensor) -> Tensor:
    """k-means' loss, from the foreground to its nearest keypoint. An object with no keypoint near it attracts one."""
    gaps = (centres.T[:, None] - latents[:, :, None, :, :2]).square().sum(-1).amin(-1)  # (B, T, P)
    return ((small * gaps).sum(-1) / (small.sum(-1) + 1)).mean()


def crookedness(latents: Tensor) -> Tensor:
    """0 for clips whose latents move at a steady velocity, and 2 for those that go back and forth.

    Jitter hides velocities. It is measured relative to a clip's speed, or the latents would ignore fast objects.
    """
    velocities = latents.diff(dim=1)
    accelerations = velocities.diff(dim=1)
    ratios = accelerations.square().mean((1, 2, 3)) / (2 * velocities.square().mean((1, 2, 3)) + 5e-5)
    return ratios.mean()


def reconstruction_loss(
    net: nn.Module, model: Tokenizer, batch: data.Batch, weights: Tensor, lpips: nn.Module | None
) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
    """The raw loss terms, statistics, and each clip's error. `net` is `model`, wrapped for several ranks."""
    target = model.patchify(batch["clip"])
    if "shifted" in batch:  # the encoder sees shifted frames, and the decoder gets its keypoints shifted back
        predicted, latents = net(model.patchify(batch["shifted"]), batch["masked"], batch["noise"] - batch["offsets"])
        latents = latents - batch["offsets"]
    else:
        predicted, latents = net(target, batch["masked"], batch["noise"])
    predicted = predicted.float()
    errors = F.mse_loss(predicted, target, reduction="none").mean(-1)  # (B, T, P)
    args = model.config
    weighted = errors * weights
    can_move = args.seq_len > 1
    if args.motion_weight and can_move:  # or a small object would count for less than the background
        weighted = weighted * motion_weights(target, args.motion_weight)
    if args.small_weight or args.coverage_weight:
        small = smallness(batch["clip"], batch["background"], args.patch)
        emphasis = 1 + args.small_weight * small
        weighted = weighted * emphasis / emphasis.mean(-1, keepdim=True)
    error = weighted.mean() if args.error == "mse" else (weighted.mean(-1) + 1e-8).sqrt().mean()
    if args.coverage_weight:
        error = error + args.coverage_weight * coverage(latents.float(), small, model.encoder.get_buffer("centres"))
    if args.smoothness and can_move:
        error = error + args.smoothness * latents.float().diff(dim=1).square().sum(-1).mean()
    if args.straightness and args.seq_len > 2:
        error = error + args.straightness * crookedness(latents.float())
    terms = {args.error: error}
    if lpips is not None:
        filled = torch.where(weights[..., None] > 0, predicted, target)  # patches with no weight come from the truth
        clips = torch.arange(len(target), device=target.device)[:, None]
        filled_frames = model.unpatchify(filled[clips, batch["lpips_frames"]]).flatten(0, 1)
        target_frames = model.unpatchify(target[clips, batch["lpips_frames"]]).flatten(0, 1)
        terms["lpips"] = lpips(filled_frames, target_frames).mean()

    latents = latents.detach().float()
    stats = {
        "masked": batch["masked"].float().mean(),
        "latent_mean": latents.mean(),
        "latent_std": latents.std(),
        "latent_max": latents.abs().max(),
    }
    return terms, stats, errors.detach().mean((1, 2))


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("_proj", "_head", "latents", "queries", "positions")  # matrices with such names get AdamW, not Muon


def main() -> int:
    args = parse_args()
    run = Run(args, KIND)
    device = run.device
    sources = data.open_sources(args, args.data, needs=NEEDS)
    run.open(sources)
    ranks.seed(device, args.seed)
    lpips = open_lpips(args, device)

    # Data
    episodes = Episodes(args, run, sources)
    backgrounds = data.camera_medians(episodes.train) if args.small_weight or args.coverage_weight else {}

    def sample(rng: np.random.Generator) -> data.Sample:
        window = episodes.train.draw(rng)
        clip: data.Sample = read_clip(args, window, rng) | {"domain": episodes.domain_number(window)}
        if backgrounds:
            clip["background"] = backgrounds[window.dataset][clip["camera"]]
        if args.shift:
            clip |= shift_frames(clip["clip"], args, rng)
        return clip

    batches = data.Batches(sample, args, device, run.step)
    evaluator = Evaluator(args, episodes, partial(read_clip, args), lpips, device)

    # Model and optimizer
    model = Tokenizer(args).to(device)
    model.encoder.recompute = args.grad_checkpoint
    model.decoder.recompute = args.grad_checkpoint
    optimizer = MuonAdamW(model, args, NOT_HIDDEN, (0.9, args.beta2), args.decay_vectors)
    guard = NanGuard(args.precision)
    rms = RunningRMS(run.saved.extra["rms"] if run.saved else {})
    published = convert.mmbench2_weights(args.init) if args.init and not run.saved else None
    run.restore(model, optimizer, guard, initial=published)
    # --init brings a background. On the same dataset, even if that has grown, it stays, so that the keypoints do too.
    has_background = run.saved or args.eval_only or flags.of_init(args, KIND, ["data"]) == {"data": args.data}
    if args.arch == "points" and not has_background:
        model.set_background(data.median_image(episodes.train))
    term_weights = {args.error: 1.0, "lpips": args.lpips_weight}
    perceptual = lpips if args.lpips_weight else None

    # The encoder's gradients are clipped apart from the decoder's, as in mmbench2. Layers outside both get --clip.
    parts = {name: part for name, part in model.named_children() if list(part.parameters())}
    parts |= {name: nn.ParameterList([parameter]) for name, parameter in model.named_parameters(recurse=False)}
    own_clips = {"encoder": args.grad_clip_enc, "decoder": args.grad_clip_dec}
    clips = {name: args.clip if own_clips.get(name) is None else own_clips[name] for name in parts}

    run.begin(model, "frames", per_window=args.seq_len)
    with evaluating(model):
        run.count_flops(partial(model, model.patchify(batches.example()["clip"])))
    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model
    checkpoint = partial(run.checkpoint, model, optimizer, rms=rms.state)

    try:
        while guard.bad_steps <= args.nan_cap:
            if run.is_due(args.eval_every) and not run.is_evaluated:
                run.save_if_stale(checkpoint)
                with evaluating(model):
                    scores = evaluator.scores(model)
                run.record(scores, scores["psnr"])
            if run.is_due(args.eval_every) or run.is_due(args.viz_every):
                with evaluating(model):
                    run.sample("train", partial(evaluator.picture, model, episodes.train, masking=True))
                    run.sample("val", partial(evaluator.picture, model, episodes.val, masking=False))
            if run.is_due(args.save_every) or run.is_best or run.is_over:
                run.save(checkpoint())
            if run.is_over:
                break

            # Forward and backward, one micro-batch at a time
            stats = run.start_step()
            guard.remember_buffers(model)
            lr = cosine(run.step, args)
            optimizer.set_lr(lr)
            micro_batches = next(batches)
            for micro, (batch, weights) in enumerate(zip(micro_batches, patch_weights(micro_batches, args))):
                ranks.seed(device, args.seed, run.step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        terms, details, errors = reconstruction_loss(net, model, batch, weights, perceptual)
                    normalised = {name: term / rms[name] for name, term in terms.items()}
                    loss = torch.stack([term_weights[name] * term for name, term in normalised.items()]).sum()
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss} | terms | details | episodes.errors_by_domain(errors, batch["domain"]))
                stats.add({f"{name}_normalised": term for name, term in normalised.items()})

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            is_logged = every(args.log_every, run.step + 1) or run.step + 1 == args.max_steps
            for name, part in parts.items():
                stats.add({f"grad_norm/{name}": guard.grad_norm(part)})
                if is_logged:
                    stats.add({f"weight_norm/{name}": weight_norm(part)})
            row = run.mean_over_ranks(stats)
            grad_norms = {name: row[f"grad_norm/{name}"] for name in parts}
            if guard.all_finite(row["loss"], *grad_norms.values()):
                for name, part in parts.items():
                    guard.unscale_and_clip(part, grad_norms[name], clips[name])
                optimizer.step()
                guard.count_good_step()
                for name in terms:
                    rms.update(name, row[name])
            else:
                guard.undo_bad_step(model, row)
            optimizer.zero_grad()

            run.end_step(row["loss"], batches.waited)
            if is_logged:
                run.log(episodes.with_psnr(row) | {"lr": lr})
    except Exception:
        if guard.abandon_step(model):
            run.rescue(checkpoint())
        raise

    run.export(partial(convert.to_mmbench2, model, run.step))
    return run.finish()


if __name__ == "__main__":
    run_main(main)
