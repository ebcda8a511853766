"""Ctrl-World (arXiv 2510.10125): latent video diffusion over all of a robot's cameras, given its actions.

python train_ctrlworld.py --data /my/episodes --vae out/tokenizer/best.pt
torchrun --nproc_per_node=8 train_ctrlworld.py --data /my/episodes --svd_model_path /models/svd

`WorldModel` runs a trained one, in pixels and raw action units. See docs/ctrlworld.md.
"""

import copy
import itertools
import math
import os
import shlex
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import KVCache, Linear, SelfAttention, SwiGLU, evaluating, learned, mlp, modulate, run_layer, zeroed
from optim import MuonAdamW, NanGuard, cosine, every, update_average
from sources import Source, World, discrete
from sources.embodiments import (
    Embodiment,
    check_known,
    embodiment_of,
    find_embodiments,
    has_outcomes,
    inherit_embodiments,
    scaled_actions,
    scaled_width,
    standardised,
    state_width,
    turning,
)
from sources.frames import fit_all
from support import (
    aliases,
    checkpoints,
    codecs,
    convert,
    flags,
    hardware,
    metrics,
    ranks,
    resume,
    scripts,
    summary,
    text,
    video,
)
from support.checkpoints import Checkpoint, Progress
from support.errors import import_extra, require, run_main
from support.export import published_form
from support.files import digest
from support.flags import Args, Switch, integer, real
from support.folder import RunFolder, export
from support.logger import Logger
from support.logs import say
from support.meter import Meter
from support.stop import StopRequest

KIND = "ctrlworld"  # what its checkpoints hold
NEEDS = ("video", "actions", "codec")  # what it trains on; run.sh trains a tokenizer first, unless a codec is given

# ------------------------------------------------------------------------------------------------------------- flags

# fmt: off
PRESETS: dict[str, tuple[Any, Any, Any]] = {
    #                   tiny   small    full
    "max_steps":       (3000,  30_000,  100_000),
    "batch_size":      (12,    32,      8),
    "lr":              (6e-3,  1e-3,    3e-4),
    "min_lr_ratio":    (0.02,  0.1,     0.1),
    "warmup_steps":    (30,    500,     2000),
    "grad_checkpoint": (False, False,   True),
    "num_workers":     (1,     4,       4),
    "height":          (64,    128,     192),
    "width":           (64,    128,     320),
    "d_model":         (96,    384,     1024),
    "n_heads":         (2,     6,       16),
    "depth":           (3,     8,       16),
    "num_history":     (1,     3,       6),
    "history_gap":     (1,     2,       4),
    "max_skip":        (1,     1,       2),
    "history_repeat":  (0.05,  0.15,    0.15),
    "current_noise":   (0.05,  0.2,     0.2),
    "cond_dropout":    (0.0,   0.05,    0.05),
    "sigma_mean":      (2.5,   0.7,     0.7),
    "sample_steps":    (1,     4,       8),
    "sigma_min":       (2.0,   0.3,     0.1),
    "outcome_steps":   (1000,  10_000,  20_000),
    "outcome_width":   (128,   256,     512),
    "eval_every":      (1000,  2000,    5000),
    "eval_batches":    (16,    8,       16),
    "video_every":     (0,     1000,    1000),
    "save_every":      (500,   2000,    10_000),
    "keep":            (3,     3,       10),
}
# With --backbone mlp, these take their place.
MLP_PRESETS: dict[str, tuple[Any, Any, Any]] = {
    #                   tiny   small    full
    "max_steps":       (3000,  60_000,  100_000),
    "batch_size":      (32,    128,     128),
    "lr":              (8e-3,  1.3e-3,  3e-4),
    "min_lr_ratio":    (0.02,  0.02,    0.02),
    "grad_checkpoint": (False, False,   False),
    "num_workers":     (1,     8,       8),
    "d_model":         (160,   384,     1024),
    "depth":           (4,     6,       16),
    "num_frames":      (2,     2,       2),
    "eval_frames":     (4,     4,       4),
    "history_gap":     (1,     1,       1),
    "max_skip":        (1,     1,       1),
    "train_chunks":    (24,    8,       8),
    "unroll":          (4,     4,       4),
    "error":           ("l1",  "l1",    "l1"),
    "ema":             (0.98,  0.999,   0.999),
    "history_repeat":  (0.05,  0.05,    0.05),
    "current_noise":   (0.6,   0.6,     0.6),
    "noise_skew":      (5.0,   5.0,     5.0),
    "history_noise":   (0.5,   0.5,     0.5),
    "sigma_mean":      (0.7,   0.0,     0.0),
    "sigma_min":       (0.05,  0.05,    0.05),
    "state_cond":      (True,  True,    True),
    "keep_detail":     (0.1,   0.1,     0.1),
    "eval_batches":    (6,     8,       16),
}
# With --svd_model_path, the published settings take the preset's place.
PUBLISHED: dict[str, Any] = {
    "backbone": "svd", "height": 192, "width": 320, "num_history": 6, "history_gap": 4, "max_skip": 2,
    "history_repeat": 0.15, "current_noise": 0.2, "history_noise": 0.3, "sigma_mean": 0.7, "cond_dropout": 0.05,
    "sample_steps": 50, "sigma_max": 700.0, "sigma_min": 0.002, "guidance": 2.0,
    "optimizer": "adamw", "lr": 1e-5, "min_lr_ratio": 1.0, "warmup_steps": 0, "grad_checkpoint": True,
    "beta2": 0.999,
}
# A checkpoint is used only with the values of these that it was trained with.
NETWORK_FLAGS = (
    "backbone", "d_model", "n_heads", "depth", "latent_patch", "text_cond", "num_history", "num_frames", "history_gap",
    "max_skip", "state_cond", "outcome_width",
)
# fmt: on
DATA_FLAGS = ("stored_latents", "height", "width", "discrete_actions")  # a resumed run cannot change these either
# Unless they are given, --init brings these.
INIT_FLAGS = (*NETWORK_FLAGS, "stored_latents", "height", "width", "fit", "text_encoder")


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    flags.add_mixing_flags(parser)
    parser.set_defaults(data=["world:push_keys"])
    parser.epilog = flags.describe_presets("--backbone mlp", MLP_PRESETS)

    group = parser.add_argument_group("frozen models", "Each is a local path, or a name on the Hugging Face hub.")
    group.add_argument("--vae", type=flags.folder_or_name, help="the codec; by default tokenizer/best.pt beside --out")
    group.add_argument("--script", type=flags.path, help="the script of that tokenizer, if it is not found")
    group.add_argument("--stored_latents", action=Switch, help="train on the dataset's own; --vae then only decodes")
    group.add_argument("--height", type=integer(1, 8192), help="of a frame for a VAE; a tokenizer has its own")
    group.add_argument("--width", type=integer(1, 8192), help="likewise")
    group.add_argument("--text_encoder", type=flags.folder_or_name, help="CLIP, T5 or umT5; else words are learned")
    group.add_argument("--svd_model_path", type=flags.folder_or_name, help="fine-tune SVD, with the published settings")
    group.add_argument("--action_stats", type=flags.path, help="the published stat.json, not the data's percentiles")

    group = parser.add_argument_group("network")
    group.add_argument(
        "--backbone",
        choices=["dit", "svd", "mlp"],
        help="a transformer, SVD's UNet or an MLP; by default mlp if the codec's latents are points, and else dit",
    )
    group.add_argument("--d_model", type=integer(1), help="width of a token; for svd from scratch, of its first level")
    group.add_argument("--n_heads", type=integer(1), help="attention heads")
    group.add_argument("--depth", type=integer(1), help="blocks; for svd from scratch, levels")
    group.add_argument("--latent_patch", type=integer(), default=0, help="side of a token, in latents; 0 chooses one")
    group.add_argument("--text_cond", action=Switch, default=True, help="condition on the instruction")
    group.add_argument("--num_history", type=integer(), help="past frames")
    group.add_argument("--num_frames", type=integer(2), default=5, help="frames from the current one on")
    group.add_argument("--history_gap", type=integer(1), help="past frames are this many times further apart")
    group.add_argument("--max_skip", type=integer(1), help="in training, future frames are 1 to this many apart")

    group = parser.add_argument_group("diffusion")
    group.add_argument("--history_repeat", type=real(0, 1), help="share of windows whose past is the current frame")
    group.add_argument("--current_noise", type=real(), help="the current frame gets noise of σ ~ U(0, this)")
    group.add_argument("--history_noise", type=real(), default=0.3, help="past frames get noise of σ ~ N(0, this²)")
    group.add_argument("--cond_dropout", type=real(0, 1), help="share of windows with no conditioning, for guidance")
    group.add_argument("--sigma_mean", type=real(-10, 10), help="in training, ln σ ~ N(this, 1.6²)")
    group.add_argument("--sample_steps", type=integer(1), help="Euler steps")
    group.add_argument("--sigma_max", type=real(1e-6), default=80.0, help="the first step's σ")
    group.add_argument("--sigma_min", type=real(1e-6), help="the last step's σ")
    group.add_argument("--guidance", type=real(), default=1.0, help="classifier-free; it rises to this over a chunk")
    group.add_argument("--beta2", type=real(0, 0.99999), default=0.95, help="AdamW's decay of its squared gradients")

    group = parser.add_argument_group("training for long rollouts", "A chunk is the frames after the current one.")
    group.add_argument("--train_chunks", type=integer(1), default=1, help="chunks in a window, one after another")
    group.add_argument("--unroll", type=integer(1), default=1, help="so many in a row follow the model's own frames")
    group.add_argument("--unroll_after", type=real(0, 1), default=0.4, help="share of the steps before that begins")
    group.add_argument(
        "--noise_skew", type=real(), default=0.0, help="makes most --current_noise small, and some large"
    )
    group.add_argument("--error", choices=["mse", "l1"], default="mse", help="l1 is swayed less by rare large errors")
    group.add_argument("--ema", type=real(0, 1), default=0.0, help="decay of an average of the weights; 0 keeps none")

    group = parser.add_argument_group("outcomes", "State, reward and success, as far as the data have them.")
    group.add_argument("--state_cond", action=Switch, help="the denoiser sees the state at a start, if it is given")
    group.add_argument("--outcome_steps", type=integer(), help="that fit their network, up to --max_steps; 0 has none")
    group.add_argument("--outcome_width", type=integer(1), help="of that network")

    group = parser.add_argument_group("outputs")
    group.add_argument(
        "--keep_detail",
        type=real(),
        default=0.0,
        help="where the picture has changed by less than about this, show what the codec lost of the start; 0 is off",
    )
    group.add_argument("--eval_frames", type=integer(), default=0, help="that the main scores cover; 0 for one chunk")
    group.add_argument("--video_every", type=integer(), help="steps between videos; each evaluation writes one too")
    group.add_argument("--video_episode", type=integer(), default=0, help="which held-out episode")
    group.add_argument("--video_num_chunks", type=integer(1), default=4, help="a rollout is this many times as long")
    group.add_argument("--no_sample_video", action=Switch, help="write no videos")
    group.add_argument("--video_save_local", action=Switch, default=True, help="if false, W&B alone keeps old videos")
    group.add_argument("--decode_chunk_size", type=integer(), default=0, help="frames decoded at once; 0 chooses")
    group.add_argument("--lpips_weights", type=flags.path, help="AlexNet's ImageNet weights, to score LPIPS")
    group.add_argument("--export", type=flags.path, help="write the final weights here, as a published checkpoint")

    aliases.add_reference_flags(parser, KIND)
    args = flags.parse(parser, argv, __file__, KIND, PRESETS)
    args.prefer(backbone=default_backbone(args))
    args.prefer_those_of_init(KIND, ["backbone"])
    if args.svd_model_path:
        prefer_published_settings(args)
    aliases.apply_reference_flags(args, KIND)

    if args.backbone == "mlp":
        args.prefer_preset(MLP_PRESETS)
    start = args.prefer_those_of_init(KIND, INIT_FLAGS)
    if start and start.extra["codec"]["identity"] != codecs.Codec.identity and not args.svd_model_path:
        args.prefer(vae=args.init)  # a world model's checkpoint holds its codec, or its name
    if not args.stored:  # a run that resumes has its own
        codecs.follow_tokenizer(args, Path(args.vae or default_codec(args)))
    if args.train_chunks % args.unroll:
        args.prefer(train_chunks=args.unroll * math.ceil(args.train_chunks / args.unroll))
    if args.smoke:
        args.prefer(sample_steps=2, video_num_chunks=2)
    if args.stored_latents and not start:
        args.prefer(height=192, width=320)
    check_args(args)
    return args


def default_codec(args: Args) -> Path:
    """The tokenizer that was trained beside --out, or where it would be."""
    names = ["tokenizer-smoke", "tokenizer"] if args.smoke else ["tokenizer"]
    files = [Path(args.out).parent / name / "best.pt" for name in names]
    return next((file for file in files if file.is_file()), files[0])


def default_backbone(args: Args) -> str:
    """mlp goes with latents that are points, unless the command asks for what only dit has."""
    has_chunks = "num_frames" in args.given and args.num_frames > 2
    if has_chunks or args.stored_latents or args.given & {"n_heads", "latent_patch"}:
        return "dit"
    return "mlp" if codecs.has_points(Path(args.vae or default_codec(args))) else "dit"


def prefer_published_settings(args: Args) -> None:
    args.prefer(**PUBLISHED, batch_size=min(args.batch_size, 4))
    if args.stored:  # a run from before there was such a flag goes on as it began
        args.prefer(beta2=0.95)
    if not os.path.isdir(args.svd_model_path) or os.path.isdir(f"{args.svd_model_path}/vae"):
        args.prefer(vae=args.svd_model_path)
    if args.text_cond:
        args.prefer(text_encoder="openai/clip-vit-base-patch32")
    if not ranks.is_laptop(args.device):
        args.prefer(precision="fp16")


def check_args(args: Args) -> None:
    require((args.min_lr or 0) <= args.lr, f"--min_lr {args.min_lr} is above --lr {args.lr}")
    require(args.train_chunks % args.unroll == 0, "--train_chunks must be a multiple of --unroll")
    if args.backbone == "mlp":
        require(args.num_frames == 2, "mlp predicts one frame at a time, so it needs --num_frames 2")
    else:
        require(args.d_model % args.n_heads == 0, "--d_model must be a multiple of --n_heads")
    require(args.sigma_min <= args.sigma_max, "--sigma_min is above --sigma_max")
    if args.backbone == "svd":
        require(args.svd_model_path or args.d_model % 32 == 0, "svd needs a --d_model of 32 × n")
    else:
        require(not args.svd_model_path, "--svd_model_path needs --backbone svd")
        require(not args.export, "--export writes the published format, so it needs svd")
    checkpoints.check_export(args.export, args.out)


# ----------------------------------------------------------------------------------------------------------- network
# Latents are (B, T, V, C, h, w): windows, frames, views, channels, rows and columns. An action has A numbers.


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
    unet: NotRequired[dict[str, Any]]  # svd's configuration, so that a checkpoint loads without the pretrained folder


def per_window(values: Tensor) -> Tensor:
    """(B,) → a shape that broadcasts over latents."""
    return values.view(-1, 1, 1, 1, 1, 1)


def per_view(values: Tensor) -> Tensor:
    """(B, V) → a shape that broadcasts over latents."""
    return values[:, None, :, None, None, None]


def with_presence(state: Tensor) -> Tensor:
    """(..., S), with NaN for what is unknown → (..., 2S): the numbers, and which of them are known."""
    return torch.cat([state.nan_to_num().clamp(-10, 10), state.isfinite()], -1)


class Conditioned(nn.Module):
    """A network that knows which robot it has, and what the instruction is."""

    def __init__(self, args: Namespace, shape: Shape, cond_width: int) -> None:
        super().__init__()
        self.embodiment_embed = nn.Embedding(max(16, shape["embodiments"]), cond_width)
        nn.init.zeros_(self.embodiment_embed.weight)
        self.text_cond = args.text_cond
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


class Denoiser(Conditioned):
    """EDM's preconditioning (Karras et al., arXiv 2206.00364) around a backbone."""

    redraws_current = False  # whether the current frame is among the denoised ones
    mean: Tensor
    std: Tensor

    def __init__(self, args: Namespace, shape: Shape, cond_width: int) -> None:
        super().__init__(args, shape, cond_width)
        self.state_cond = bool(shape.get("state_dim") and args.state_cond)
        if self.state_cond:
            self.state_embed = nn.Parameter(torch.zeros(2 * shape["state_dim"], cond_width))

    @property
    def sigma_data(self) -> Tensor | float:
        """The deviation of what is denoised."""
        return 1.0

    def standardise(self, latents: Tensor, views: Tensor) -> Tensor:
        """Views that only pad a batch become zeros."""
        return (latents.float() - self.mean) / self.std * per_view(views)

    def fit_statistics(self, pairs: Tensor, views: Tensor) -> None:
        """From neighbouring frames of the training split, (B, 2, V, C, h, w), with which of their views are real."""

    def confine(self, latents: Tensor) -> Tensor:
        """Sampled latents, kept within the codec's range if the backbone does not keep them there itself."""
        return latents

    def context(self, batch: data.Batch) -> Tensor:
        """At a start there is no history to show how things move, so there the state stands in for it."""
        vector = super().context(batch)
        if self.state_cond and "start_state" in batch:
            vector = vector + with_presence(batch["start_state"])[:, None] @ self.state_embed
        return vector

    def forward(self, noisy: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        """The clean frames. `current` is (B, 1, ...). Of `batch` it reads actions, skip, text, embodiment and keep."""
        c_in = (per_window(sigma) ** 2 + 1).rsqrt()
        c_skip = c_in**2
        c_out = per_window(sigma) * c_in
        c_noise = sigma.log() / 4
        # dit denoises the change since the current frame, so that a still scene costs it nothing.
        origin = 0 if self.redraws_current else current
        output = self.backbone(c_in * (noisy - origin), c_noise, history - origin, current, batch)
        return origin + c_skip * (noisy - origin) - c_out * output.float()

    def backbone(self, x: Tensor, c_noise: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        raise NotImplementedError


class Block(nn.Module):
    """Attention over all views of a frame, causal attention over time, and an MLP, each under the frame's AdaLN."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.space = SelfAttention(width, heads)
        self.time = SelfAttention(width, heads)
        self.mlp = mlp(width, 4 * width, width)
        self.adaln = zeroed(Linear(width, 9 * width))

    def forward(self, x: Tensor, cond: Tensor, cache: KVCache | None = None) -> Tensor:  # (B, T, tokens, D), (B, T, D)
        for_space, for_time, for_mlp = self.adaln(cond)[:, :, None].chunk(3, -1)

        shift, scale, gate = for_space.chunk(3, -1)
        y = self.space(modulate(x, shift, scale).flatten(0, 1))
        x = x.addcmul(1 + gate, y.view_as(x))

        shift, scale, gate = for_time.chunk(3, -1)
        y = self.time(rearrange(modulate(x, shift, scale), "b t n d -> (b n) t d"), causal=True, cache=cache)
        x = x.addcmul(1 + gate, rearrange(y, "(b n) t d -> b t n d", b=len(x)))

        shift, scale, gate = for_mlp.chunk(3, -1)
        y = self.mlp(modulate(x, shift, scale))
        return x.addcmul(1 + gate, y)


class Memory:
    """What one call of dit has made of an unfinished chunk. It is causal, so later frames change none of that."""

    def __init__(self) -> None:
        self.frames = 0  # the past ones included
        self.caches: dict[int, KVCache] = defaultdict(KVCache)  # of each block's attention over time
        self.outputs: list[Tensor] = []


Memories = dict[Any, Memory]  # one for each call that the sampler makes


def choose_patch(args: Namespace, h: int, w: int) -> int:
    """--latent_patch, or the side that gives about 16 tokens a view at tiny, and otherwise about 128."""
    sides = [side for side in range(1, h + 1) if h % side == 0 and w % side == 0]
    if args.latent_patch:
        require(args.latent_patch in sides, f"--latent_patch {args.latent_patch} does not divide latents of {h} × {w}")
        return args.latent_patch
    wanted = 16 if args.preset == "tiny" else 128
    return min(sides, key=lambda side: abs(math.log(h * w / side**2 / wanted)))


class DiT(Denoiser):
    def __init__(self, args: Namespace, shape: Shape) -> None:
        super().__init__(args, shape, args.d_model)
        channels, h, w = shape["latent"]
        width = args.d_model
        self.patch = choose_patch(args, h, w)
        self.recompute = args.grad_checkpoint
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

        self.patch_embed = Linear(channels * self.patch**2, width)
        # Each token starts from the current frame in and around its cell, which is where things will move in from.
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
        self.head = zeroed(Linear(width, channels * self.patch**2))

    def fit_statistics(self, pairs: Tensor, views: Tensor) -> None:
        latents = pairs[:, 0][views].numpy()
        self.mean.copy_(torch.tensor(latents.mean((0, 2, 3)))[:, None, None])
        self.std.copy_(torch.tensor(latents.std((0, 2, 3)) + 1e-4)[:, None, None])

    def condition(self, c_noise: Tensor, past: int, future: int, batch: data.Batch) -> Tensor:
        """(B, past + future, D): each frame's actions and place in time, with the noise level and the instruction."""
        actions = batch["actions"][:, past + 1 :]  # (B, future, actions a frame, A)
        so_far = actions.sum(2).cumsum(1) / (2 * actions.shape[2])  # for velocities, the way since the current frame
        skip = repeat(batch["skip"] - 1.0, "b -> b t 1", t=future)
        cond = self.action_embed(torch.cat([actions.flatten(2), so_far, skip], -1))
        cond = F.pad(cond, (0, 0, past, 0))  # past frames get no actions
        angles = c_noise[:, None, None] * torch.arange(1, 9, device=c_noise.device) / 2
        level = self.noise_embed(torch.cat([angles.cos(), angles.sin()], -1) / 2)
        cond = (cond + self.context(batch)) * batch["keep"][:, None, None]
        cond = cond + level + self.frame_embed[: past + future]
        return F.silu(self.cond_mlp(F.silu(cond)) + cond)

    def backbone(self, x: Tensor, c_noise: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        past = history.shape[1]
        cond = self.condition(c_noise, past, x.shape[1], batch)
        sizes = {"i": self.patch, "j": self.patch, "v": x.shape[2], "h": x.shape[4] // self.patch}

        memory: Any = batch.get("memory")
        done = memory.frames if memory else 0
        x = torch.cat([history, x], 1)[:, done:]
        cond = cond[:, done:]
        past = max(0, past - done)
        around = rearrange(self.current_embed(current.flatten(0, 2)), "(b v) d h w -> b 1 v (h w) d", b=len(x))
        x = self.patch_embed(rearrange(x, "b t v c (h i) (w j) -> b t v (h w) (c i j)", **sizes))
        x = x + (2 * around + self.place_embed + self.view_embed)
        x = x.flatten(2, 3)  # (B, T, tokens, D)
        for index, block in enumerate(self.blocks):
            x = block(x, cond, memory.caches[index]) if memory else run_layer(block, self.recompute, x, cond)
        shift, scale = self.final_adaln(cond[:, past:, None]).chunk(2, -1)
        x = self.head(modulate(x[:, past:], shift, scale))
        if memory:
            memory.frames += cond.shape[1]
            memory.outputs.append(x)
            x = torch.cat(memory.outputs, 1)
        return rearrange(x, "b t (v h w) (c i j) -> b t v c (h i) (w j)", **sizes)


class MLP(Denoiser):
    """For latents that are a few points: all views of a frame are one vector, and it predicts the next frame.

    It gives each number's change a mean and a variance, and denoises as is best for such a Gaussian. So at a high σ
    it returns the mean, and at a low one it keeps the noisy value where the future is uncertain.
    """

    change_std: Tensor
    limit: Tensor

    def __init__(self, args: Namespace, shape: Shape) -> None:
        super().__init__(args, shape, args.d_model)
        frame_shape = (shape["views"], *shape["latent"])
        numbers = math.prod(frame_shape)
        width = args.d_model
        self.register_buffer("mean", torch.zeros(frame_shape))
        self.register_buffer("std", torch.ones(()))  # one for all, so that a point that hardly moves stays unimportant
        self.register_buffer("change_std", torch.ones(()))
        self.register_buffer("limit", torch.ones(()))  # of a latent's size; our tokenizer's are within ±1
        self.latent_embed = Linear(numbers * (2 + args.num_history) + 1, width)
        self.action_embed = Linear(args.max_skip * shape["action_count"] * shape["action_dim"] + 1, width)
        self.blocks = nn.ModuleList(SwiGLU(width, width, bias=True) for _ in range(args.depth))
        self.head = zeroed(Linear(width, 2 * numbers))

    @property
    def sigma_data(self) -> Tensor:
        return self.change_std

    def fit_statistics(self, pairs: Tensor, views: Tensor) -> None:
        self.mean.copy_(pairs[:, 0].sum(0) / views.sum(0).clamp_min(1)[:, None, None, None])
        self.std.copy_((pairs[:, 0] - self.mean.cpu())[views].std() + 1e-4)
        self.change_std.copy_(((pairs[:, 1] - pairs[:, 0])[views].std() + 1e-4) / self.std.cpu())
        self.limit.copy_(pairs.abs().max().clamp_min(1))

    def confine(self, latents: Tensor) -> Tensor:
        """Else a rollout that has gone astray can grow without bound."""
        return latents.clamp((-self.limit - self.mean) / self.std, (self.limit - self.mean) / self.std)

    def forward(self, noisy: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        change = (noisy - current).flatten(1) / self.change_std
        sigma = sigma[:, None] / self.change_std
        c_in = (sigma**2 + 1).rsqrt()
        # The noisy change fades with σ, so that one sampling step from a high σ hardly depends on its noise.
        latents = torch.cat([c_in**2 * change, current.flatten(1), (history - current).flatten(1), c_in], 1)
        actions = torch.cat([batch["actions"][:, -1].flatten(1), batch["skip"][:, None] - 1.0], 1)
        cond = self.action_embed(actions) + self.context(batch)[:, 0]
        x = self.latent_embed(latents) + cond * batch["keep"][:, None]
        for block in self.blocks:
            x = x + block(F.layer_norm(x, x.shape[-1:]))
        mean, log_variance = self.head(x).float().chunk(2, 1)
        kept = (log_variance - 2 - 2 * sigma.log()).sigmoid()  # variance / (variance + σ²)
        return current + self.change_std * torch.lerp(mean, change, kept).view_as(current)


def own_frame_only(module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """diffusers hands every frame all the frames' vectors, (B × T, T, D). Each is to get its own, (B × T, 1, D)."""
    vectors = named["encoder_hidden_states"]
    frames = vectors.shape[1]
    own = rearrange(vectors[::frames], "b t d -> (b t) 1 d")
    return inputs, named | {"encoder_hidden_states": own}


class SVD(Denoiser):
    """The published model, under the names that its checkpoints use. Views are stacked along the height."""

    redraws_current = True
    added_ids: Tensor

    def __init__(self, args: Namespace, shape: Shape, pretrained: bool) -> None:
        unet_class = import_extra("diffusers").UNetSpatioTemporalConditionModel
        channels, h, w = shape["latent"]
        if pretrained:
            unet = codecs.whole_model(unet_class, args.svd_model_path, "unet", "--svd_model_path")
        else:
            unet = unet_class.from_config(shape.get("unet") or self.layout(args, channels))
        shape["unet"] = {key: value for key, value in unet.config.items() if not key.startswith("_")}
        theirs = unet.config.out_channels
        require(theirs == channels, f"the UNet makes latents of {theirs} channels, and the codec's have {channels}")
        multiple = 2 ** (len(unet.down_blocks) - 1)
        divides = h * shape["views"] % multiple == 0 and w % multiple == 0
        require(divides, f"the UNet needs latents of {multiple} × n, not {h} × {w}")

        width = unet.config.cross_attention_dim
        super().__init__(args, shape, width)
        self.unet = unet.train()
        self.scale = shape["latent_scale"]
        self.action_encoder = nn.ModuleDict({"action_encode": mlp(shape["action_dim"], width, width, width)})
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("std", torch.ones(()), persistent=False)
        self.register_buffer("added_ids", torch.tensor([[7.0, 127.0, 0.0]]), persistent=False)  # fps, motion, noise
        for module in unet.modules():
            if type(module).__name__ == "TransformerSpatioTemporalModel":
                module.register_forward_pre_hook(own_frame_only, with_kwargs=True)
        if args.grad_checkpoint:
            unet.enable_gradient_checkpointing()

    @staticmethod
    def layout(args: Namespace, channels: int) -> dict[str, Any]:
        """SVD's UNet at any size. --d_model 320 --depth 4 --n_heads 5 is the published one."""
        growth = [2 ** min(level, 2) for level in range(args.depth)]
        kinds = ["CrossAttn"] * args.depth
        if args.depth > 1:
            kinds[-1] = ""  # the deepest level has no attention
        return {
            "in_channels": 2 * channels,
            "out_channels": channels,
            "down_block_types": [f"{kind}DownBlockSpatioTemporal" for kind in kinds],
            "up_block_types": [f"{kind}UpBlockSpatioTemporal" for kind in reversed(kinds)],
            "block_out_channels": [args.d_model * factor for factor in growth],
            "num_attention_heads": [args.n_heads * factor for factor in growth],
        }

    def backbone(self, x: Tensor, c_noise: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        poses = batch["actions"][:, :, 0]
        cond = self.action_encoder["action_encode"](poses) + self.context(batch)
        cond = cond * batch["keep"][:, None, None]
        x = torch.cat([history, x], 1)
        x = torch.cat([x, current.expand_as(x) / self.scale], 3)  # every frame sees the current one, in its channels
        x = rearrange(x, "b t v c h w -> b t c (v h) w")
        x = self.unet(x, c_noise, cond, self.added_ids.expand(len(x), -1)).sample
        return rearrange(x[:, history.shape[1] :], "b t c (v h) w -> b t v c h w", v=current.shape[2])


def make_denoiser(args: Namespace, shape: Shape, pretrained: bool = False) -> Denoiser:
    if args.backbone == "svd":
        return SVD(args, shape, pretrained)
    return MLP(args, shape) if args.backbone == "mlp" else DiT(args, shape)


class Outcomes(Conditioned):
    """State, reward and success, read off the latents. States and rewards are standardised, and NaN where unknown.

    As in a Kalman filter, each number of the state is a blend of what the frame shows and of the last state moved on
    by the actions. So it can follow what no camera sees. Reward and success follow from that state, and from the
    frames too only if the state does not tell enough: with few successes to learn from, frames are learned by heart.
    """

    reads_frames: Tensor  # for each embodiment, 1 if they do

    def __init__(self, args: Namespace, shape: Shape) -> None:
        width = args.outcome_width
        super().__init__(args, shape, width)
        self.state_dim = max(1, shape["state_dim"])
        numbers = shape["views"] * math.prod(shape["latent"])
        self.action_shape = action_shape(args, shape)
        self.latent_embed = Linear(2 * numbers + math.prod(self.action_shape), width)
        self.blocks = nn.ModuleList(SwiGLU(width, width, bias=True) for _ in range(2))
        self.state_embed = Linear(2 * self.state_dim, width)
        self.state_block = SwiGLU(width, width, bias=True)
        self.state_head = zeroed(Linear(width, 3 * self.state_dim))
        self.register_buffer("reads_frames", torch.ones(self.embodiment_embed.num_embeddings))
        self.log_noise = nn.Parameter(torch.full((count_facts(args, shape),), -0.2))  # a tenth of ln σ
        self.task_embed = Linear(count_facts(args, shape), width)
        self.task_blocks = nn.ModuleList(SwiGLU(width, width, bias=True) for _ in range(2))
        self.task_head = zeroed(Linear(width, 2))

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

        Returns the "state" (B, n, S), the "reward" (B, n) and the logit of "success" (B, n).
        """
        frames = latents.flatten(2)
        context = 5 * self.context(batch)  # it starts at zero, and one word in several has to count
        x = self.latent_embed(torch.cat([frames[:, 1:], frames.diff(dim=1), actions.flatten(2)], -1)) + context
        for block in self.blocks:
            x = x + block(F.layer_norm(x, x.shape[-1:]))

        states = [state.nan_to_num()]
        for features in x.unbind(1):
            y = features + self.state_embed(with_presence(state))
            y = y + self.state_block(F.layer_norm(y, y.shape[-1:]))
            seen, change, trust = self.state_head(y).chunk(3, -1)
            state = torch.lerp(seen, states[-1] + change, trust.sigmoid() * state.isfinite())
            states.append(state)
        path = torch.stack(states, 1)

        reads_frames = batch["reads_frames"] if "reads_frames" in batch else self.reads_frames[batch["embodiment"]]
        facts = torch.cat([path[:, 1:], path.diff(dim=1), actions.flatten(2)], -1)
        if "jitter" in batch:  # in training
            facts = facts.detach() + self.sigmas * batch["jitter"][:, : facts.shape[1]]
        x = self.task_embed(facts * (1 + self.sigmas**2).rsqrt()) + context + x * reads_frames[:, None, None]
        for block in self.task_blocks:
            x = x + block(F.layer_norm(x, x.shape[-1:]))
        reward, success = self.task_head(x).unbind(-1)
        return {"state": path[:, 1:], "reward": reward, "success": success}

    def begin(self, frame: Tensor, given: Tensor, batch: data.Batch) -> Tensor:
        """The state (B, S) at a start, (B, 1, ...): what is `given`, and the rest as it looks."""
        no_actions = frame.new_zeros(len(frame), 1, *self.action_shape)
        seen = self(torch.cat([frame, frame], 1), no_actions, torch.full_like(given, math.nan), batch)["state"][:, 0]
        return torch.where(given.isfinite(), given, seen)


def count_facts(args: Namespace, shape: Shape) -> int:
    """A frame's state, its change, and the actions that led to it."""
    return 2 * max(1, shape["state_dim"]) + math.prod(action_shape(args, shape))


def action_shape(args: Namespace, shape: Shape) -> tuple[int, int]:
    """Of what leads to one frame: all its actions, or for svd the last pose."""
    return 1 if args.backbone == "svd" else args.max_skip * shape["action_count"], shape["action_dim"]


# -------------------------------------------------------------------------------------------------------------- data


def find_shape(caches: list[Any], embodiments: dict[str, Embodiment], scale: float, text_width: int) -> Shape:
    latent_shapes = {tuple(cache.index["shape"][1:]) for cache in caches}
    require(len(latent_shapes) == 1, "the datasets' latents differ in shape")
    return Shape(
        views=max(len(cache.source.cameras) for cache in caches),
        latent=list(latent_shapes.pop()),
        latent_scale=scale,
        action_count=max(cache.action_count for cache in caches),
        action_dim=max(map(scaled_width, embodiments.values())),
        text_width=text_width,
        embodiments=max(len(embodiments), *(embodiment["id"] + 1 for embodiment in embodiments.values())),
        state_dim=max(map(state_width, embodiments.values())),
    )


def describe_data(
    args: Args, train: data.Windows, codec: codecs.Codec, text_width: int, start: Checkpoint | None
) -> tuple[dict[str, Embodiment], Shape]:
    """For a new run, which may `start` from another's weights."""
    clips = args.backbone == "svd" or args.reader < 4
    embodiments = find_embodiments(train, args.action_stats, args.discrete_actions, clips)
    knows_any = False
    if start:
        embodiments, knows_any = inherit_embodiments(embodiments, start.extra["embodiments"], train, args)
    shape: Any = find_shape(list(train.caches), embodiments, codec.scale, text_width)
    if start:
        before = start.extra["shape"]
        sizes = ["embodiments", "views", "action_count", "action_dim"] if knows_any else ["embodiments"]
        shape |= {name: max(shape[name], before[name]) for name in sizes}
        if "unet" in before:
            shape["unet"] = before["unet"]
    return embodiments, shape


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


def example_pairs(train: data.Windows, views: int) -> tuple[Tensor, Tensor]:
    """Up to 2,000 pairs of neighbouring latents, (B, 2, V, C, h, w), and which of their views are real, (B, V)."""
    samples = []
    for window in train.spread(2000):
        pair = window.cache.frames(window.episode)[window.start : window.start + 2]
        samples.append({"pair": data.pad_to(pair, views, *pair.shape[2:]), "views": np.arange(views) < pair.shape[1]})
    batch = data.collate(samples)
    return batch["pair"].float(), batch["views"]


PER_CHUNK = ("latents", "actions", "inside", "noise", "sigma", "context_sigmas", "start_state")
OUTCOME_FRAMES = 9  # in a window that the outcomes are fitted on


class Reader:
    """Windows → samples."""

    def __init__(
        self, args: Args, shape: Shape, embodiments: dict[str, Embodiment], embed_text: Callable[[str], np.ndarray]
    ) -> None:
        self.args = args
        self.shape = shape
        self.embodiments = embodiments
        self.embed_text = embed_text

    def rows(self, window: data.Window, frames: np.ndarray, skip: int = 1) -> data.Sample:
        """These frames, each with all the actions of the `skip` rows up to it. Before the start, the first repeats."""
        embodiment = self.embodiments[embodiment_of(window)]
        frames = np.maximum(frames, window.first)
        latents = window.cache.frames(window.episode)[frames]
        action_rows = np.maximum(frames[:, None] + np.arange(1 - skip, 1), window.first)
        actions = window.cache.actions(window.episode)[action_rows]
        actions = actions.reshape(len(frames), -1, window.fact("action_dim"))
        return {
            "latents": data.pad_to(latents, self.shape["views"], *latents.shape[2:]),  # (T, V, C, h, w)
            "views": np.arange(self.shape["views"]) < latents.shape[1],  # (V,): which are real, and not padding
            "actions": scale_actions(actions, embodiment, self.args, self.shape),  # (T, actions a frame, A)
            "skip": skip,
            "text": self.embed_text(window.fact("instruction")),
            "embodiment": embodiment["id"],
        }

    def labels(self, window: data.Window, frames: np.ndarray) -> data.Sample:
        """The outcomes in these frames, with NaN for what is unknown, and after the episode's end."""
        embodiment = self.embodiments[embodiment_of(window)]
        rows = frames.clip(window.first, window.end - 1)
        inside = np.where(frames < window.end, np.float32(1), np.float32(np.nan))
        mean, deviation = embodiment.get("reward", [math.nan, 1])
        return {
            "state": scale_state(window.cache.state(window.episode)[rows], embodiment, self.shape) * inside[:, None],
            "reward": standardised(window.cache.reward(window.episode)[rows], mean, deviation) * inside,
            "success": window.cache.success(window.episode)[rows] * inside,
        }

    def outcomes(self, window: data.Window, rng: np.random.Generator) -> data.Sample:
        """Frames with some noise, as imagined ones have. Half of the windows are given their first state."""
        frames = window.start + np.arange(OUTCOME_FRAMES)
        sample = self.rows(window, np.minimum(frames, window.end - 1)) | self.labels(window, frames)
        return sample | {
            "noise": rng.uniform(0, 0.1) * rng.standard_normal(sample["latents"].shape, np.float32),
            "given": sample["state"][0] * (1 if rng.random() < 0.5 else math.nan),
            "reads_frames": np.float32(rng.random() < 0.5 or np.isnan(sample["state"]).all()),
            "jitter": rng.standard_normal((OUTCOME_FRAMES - 1, count_facts(self.args, self.shape)), np.float32),
            "weight": np.float32(1),
        }

    def training(self, window: data.Window, rng: np.random.Generator) -> data.Sample:
        """Chunks that follow one another, each with its past and current frames and all that is random about its loss.

        The entries in PER_CHUNK have the chunk as their first axis.
        """
        args = self.args
        chunks = args.train_chunks
        last = window.end - 1
        widest_skip = (last - window.start) // (args.num_frames - 1)
        skip = min(int(rng.integers(1, args.max_skip + 1)), widest_skip)
        if window.cache.time_factor > 1:  # such a latent cannot skip the frames inside it
            skip = 1
        chunk_length = skip * (args.num_frames - 1)
        start = window.start
        if chunks > 1:  # the window has room for one, so a start is drawn that has room for all, if there is any
            latest = max(window.first, last - chunks * chunk_length)
            start = int(rng.integers(window.first, latest, endpoint=True))
        gap = 0 if rng.random() < args.history_repeat else args.history_gap * skip
        offsets = np.concatenate([gap * np.arange(-args.num_history, 0), skip * np.arange(args.num_frames)])
        frames = start + chunk_length * np.arange(chunks)[:, None] + offsets
        sample = self.rows(window, np.minimum(frames, last).ravel(), skip)
        latent_shape = sample["latents"].shape[1:]
        history_sigmas = rng.normal(0, args.history_noise, (chunks, args.num_history))
        current_sigmas = rng.uniform(0, args.current_noise, (chunks, 1))
        context_sigmas = np.concatenate([history_sigmas, current_sigmas], 1)
        if args.noise_skew:  # little noise teaches precision, and much of it teaches the way back from a bad state
            context_sigmas *= (current_sigmas / max(args.current_noise, 1e-9)) ** args.noise_skew
        if self.shape.get("state_dim") and args.state_cond:  # half of the windows that have no history get it
            sample["start_state"] = np.full((chunks, self.shape["state_dim"]), np.nan, np.float32)
            if gap * args.num_history == 0 and start % 2 == 0:
                sample["start_state"] = self.labels(window, frames[:, args.num_history])["state"]
        return sample | {
            "latents": sample["latents"].reshape(*frames.shape, *latent_shape),
            "actions": sample["actions"].reshape(*frames.shape, *sample["actions"].shape[1:]),
            "inside": frames[:, -1] <= last,  # false for a chunk that runs past the episode's end
            # One more than the frames: svd has the current frame twice, as context and among the noisy ones.
            "noise": rng.standard_normal((chunks, len(offsets) + 1, *latent_shape), np.float32),
            "sigma": np.exp(rng.normal(args.sigma_mean, 1.6, chunks)).astype(np.float32),
            "context_sigmas": context_sigmas.astype(np.float32),
            "keep": rng.random() >= args.cond_dropout,  # whether the model sees the actions and the instruction
        }

    def rollout(self, frames: int, window: data.Window, rng: np.random.Generator) -> data.Sample:
        """All the past that a chunk can look at, the current frame, and `frames` more."""
        past = self.args.num_history * self.args.history_gap
        sample = self.rows(window, window.start + np.arange(-past, frames + 1))
        if window.cache.time_factor > 1:
            latents = window.cache.frames(window.episode)[codecs.lead_in(window.start + 1)]
            sample["lead_in"] = data.pad_to(latents, codecs.LEAD_IN, *sample["latents"].shape[1:])
            sample["lead_in_length"] = len(latents)
        return sample | {"seed": rng.integers(2**31)}


def choose_codec(args: Args, sources: list[Source]) -> None:
    """Without --vae: the tokenizer that was trained beside --out, or else the latents that come with the data."""
    if args.vae or args.stored_latents or args.stored:  # a run that resumes has its own
        return
    file = default_codec(args)
    if file.is_file():
        args.vae = str(file)
        return
    command = ["python", "train_tokenizer.py", "--data", *args.data, "--out", str(file.parent)]
    if args.smoke:
        command.append("--smoke")
    have_latents = all(source.has_latents for source in sources)
    require(have_latents, f"there is no codec at {file}. Give --vae, or make it: {shlex.join(command)}")
    say(f"there is no {file} and no --vae, so this trains on the dataset's own latents, and makes no video")
    args.stored_latents = True


def open_codec(args: Args, saved: Checkpoint | None, device: torch.device) -> codecs.Codec:
    size = args.height, args.width
    with scripts.preferring(args.script):
        if saved and args.vae in (None, saved.args["vae"]):
            args.vae = saved.args["vae"]
            codec = codecs.codec_from(saved.extra["codec"], device, came_in=saved.path)
            if codecs.has_moved_on(saved.extra["codec"], args.vae):
                say(f"{args.vae} has changed. This run keeps the codec that it began with; a new --out takes that one")
        elif args.vae:
            codec = codecs.load_codec(args.vae, size, device)
            theirs = codecs.tokenizer_flags(Path(args.vae)).get("preset", args.preset)
            if theirs != args.preset:
                say(f"WARNING: this run is {args.preset}, and its codec, {args.vae}, is {theirs}, at {codec.size} px")
        else:
            codec = codecs.Codec()
    size_was_typed = bool({"height", "width"} & args.given) and "config" not in args.given
    if size_was_typed and codec.decodes:
        require(codec.size == size, f"--height and --width must be the codec's {codec.size}")
    codec.stored = args.stored_latents
    codec.chunk = args.decode_chunk_size or codec.chunk
    return codec


def open_text_encoder(args: Args, device: torch.device) -> tuple[text.TextEncoder | None, str, int]:
    """The encoder, which only the first rank loads, and on every rank its identity and the width of its vectors."""
    if not (args.text_encoder and args.text_cond):
        return None, "none", 0
    encoder = None

    def load() -> tuple[str, int]:
        nonlocal encoder
        encoder = text.TextEncoder(args.text_encoder, device)
        return encoder.identity, encoder.width

    identity, width = ranks.on_first(load)
    return encoder, identity, width


# -------------------------------------------------------------------------------------------------------------- loss


def chunk_loss(
    net: nn.Module, model: Denoiser, chunk: data.Batch, args: Args, own_frames: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Each window's loss, and its denoised future. `own_frames` are the model's predictions up to the current frame."""
    past = args.num_history
    latents = model.standardise(chunk["latents"], chunk["views"])
    noise = chunk["noise"]

    # The past and the current frame are seen through noise, so that a rollout copes with its own errors. Where the
    # model has predicted them, it sees those errors themselves, and its gradient flows back through them.
    context_sigmas = chunk["context_sigmas"][..., None, None, None, None]
    context = latents[:, : past + 1] + context_sigmas * noise[:, : past + 1]
    context = context * (context_sigmas**2 + 1).rsqrt()
    if own_frames:
        frames = list(context.unbind(1))
        for back, frame in enumerate(own_frames[:: -args.history_gap][: past + 1]):
            frames[past - back] = frame
        context = torch.stack(frames, 1)

    sigma = chunk["sigma"]
    target = latents[:, past:] if model.redraws_current else latents[:, past + 1 :]
    noisy = target + per_window(sigma) * noise[:, -target.shape[1] :]
    denoised = net(noisy, sigma, context[:, :past], context[:, past:], chunk)
    edm_weight = model.sigma_data**-2 + sigma**-2
    errors = (denoised - target).square()
    if args.error == "l1":  # its best guess is a median, so that what most likely stays still does stay still
        errors = (errors + 1e-4 / per_window(edm_weight)).sqrt()
        edm_weight = edm_weight.sqrt()
    errors = errors.mean((1, 3, 4, 5))  # (B, V)
    loss = edm_weight * (errors * chunk["views"]).sum(1) / chunk["views"].sum(1)
    return loss * chunk["inside"], denoised[:, 1 - args.num_frames :] * per_view(chunk["views"])


def diffusion_loss(net: nn.Module, model: Denoiser, batch: data.Batch, args: Args, unroll: int = 1) -> Tensor:
    """One loss for each window. `net` is `model`, wrapped for several ranks.

    A window's chunks are cut into runs of `unroll`. A run starts from true frames, and goes on from the model's own.
    """
    runs = args.train_chunks // unroll
    shared = {name: value.repeat_interleave(runs, 0) for name, value in batch.items() if name not in PER_CHUNK}
    own_frames: list[Tensor] = []
    losses = []
    for place in range(unroll):
        chunk = shared | {name: batch[name][:, place::unroll].flatten(0, 1) for name in PER_CHUNK if name in batch}
        if place and "start_state" in chunk:
            del chunk["start_state"]
        loss, predicted = chunk_loss(net, model, chunk, args, own_frames)
        own_frames += predicted.unbind(1)
        losses.append(loss)
    return torch.stack(losses, 1).view(-1, args.train_chunks).mean(1)


def outcome_losses(outcomes: Outcomes, model: Denoiser, batch: data.Batch) -> tuple[Tensor, Tensor]:
    """For each window, that of the state, and that of reward and success."""
    latents = model.standardise(batch["latents"], batch["views"]) + batch["noise"] * per_view(batch["views"])
    first = outcomes.begin(latents[:, :1], batch["given"], batch)
    predicted = outcomes(latents, batch["actions"][:, 1:], first, batch)
    states = torch.cat([first[:, None], predicted["state"]], 1)

    def where_known(error: Callable[..., Tensor], guess: Tensor, truth: Tensor) -> Tensor:
        return (error(guess, truth.nan_to_num(0, 0, 0), reduction="none") * truth.isfinite()).flatten(1).mean(1)

    state = where_known(partial(F.smooth_l1_loss, beta=0.02), states, batch["state"])
    reward = where_known(F.mse_loss, predicted["reward"], batch["reward"][:, 1:])
    success = where_known(F.binary_cross_entropy_with_logits, predicted["success"], batch["success"][:, 1:])
    return state, (reward + success) * batch["weight"]


def outcome_sampler(train: data.Windows, reader: Reader) -> Callable[[np.random.Generator], data.Sample]:
    """Successes are rare, so half of the windows are drawn from those that have one, and weigh that much less."""
    with_success = []
    for stretch, window in enumerate(train.episodes()):
        is_success = window.cache.success(window.episode)[window.first + 1 : window.end] > 0
        ahead = np.convolve(is_success, np.ones(OUTCOME_FRAMES - 1))[OUTCOME_FRAMES - 2 :]
        with_success += [(stretch, offset) for offset in np.flatnonzero(ahead[: train.counts[stretch]]).tolist()]
    share = len(with_success) / len(train)

    def sample(rng: np.random.Generator) -> data.Sample:
        if not share:
            return reader.outcomes(train.draw(rng), rng)
        window = train.window(*with_success[rng.integers(len(with_success))]) if rng.random() < 0.5 else train.draw(rng)
        drawn = reader.outcomes(window, rng)
        return drawn | {"weight": np.float32(2 / (1 + (drawn["success"][1:] > 0).any() / share))}

    return sample


def fit_outcomes(
    outcomes: Outcomes, model: Denoiser, batches: data.Batches, steps: int, stop: StopRequest, begun: dict[str, Any]
) -> dict[str, Any]:
    """It learns from true latents alone, so this comes before the denoiser's training, and leaves that as it is.

    If it is stopped, it returns where it was, to be given back as `begun`.
    """
    say(f"fitting state, reward and success, as far as the data have them, in {steps} steps")
    lr = min(4e-3, 0.5 / outcomes.latent_embed.out_features)
    recipe = Namespace(optimizer="muon", lr=lr, min_lr=0.0, warmup_steps=50, max_steps=steps, weight_decay=0.01)
    optimizer = MuonAdamW(outcomes, recipe, NOT_HIDDEN)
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
def choose_what_outcomes_read(outcomes: Outcomes, model: Denoiser, val: data.Windows, reader: Reader) -> None:
    """For each embodiment, whether the frames add to the state, by the loss on held-out windows."""
    device = outcomes.reads_frames.device
    gain = torch.zeros_like(outcomes.reads_frames)
    for _, batch in data.eval_batches(val.spread(2000), reader.outcomes, reader.args.batch_size, device):
        ones = torch.ones_like(batch["reads_frames"])
        _, without = outcome_losses(outcomes, model, batch | {"reads_frames": 0 * ones})
        _, with_frames = outcome_losses(outcomes, model, batch | {"reads_frames": ones})
        has_no_state = batch["state"].isnan().flatten(1).all(1)
        gain.index_add_(0, batch["embodiment"], torch.where(has_no_state, 1, without - with_frames))
    gain = ranks.mean(gain)
    outcomes.reads_frames.copy_(torch.where(gain == 0, outcomes.reads_frames, gain > 0))


# ---------------------------------------------------------------------------------------------------------- sampling


def karras_sigmas(args: Namespace) -> list[float]:
    roots = np.linspace(args.sigma_max ** (1 / 7), args.sigma_min ** (1 / 7), args.sample_steps)
    return [*(roots**7).tolist(), 0.0]


def sample_chunk(
    model: Denoiser,
    context: Tensor,
    noise: Tensor,
    batch: data.Batch,
    args: Namespace,
    memories: Memories | None = None,
) -> Tensor:
    """Euler steps from noise to the frames after `context`, which is the past frames and then the current one."""
    history = context[:, :-1]
    current = context[:, -1:]
    guidance = torch.linspace(1, args.guidance, args.num_frames, device=noise.device).view(-1, 1, 1, 1, 1)
    if not model.redraws_current:
        guidance = guidance[1:]
    ones = noise.new_ones(len(noise))
    sigmas = karras_sigmas(args)

    def denoise(x: Tensor, step: int, keep: int) -> Tensor:
        inputs: dict[str, Any] = batch | {"keep": keep * ones}
        if memories is not None:
            inputs["memory"] = memories.setdefault((step, keep, args.guidance, *sigmas), Memory())
        return model(x, sigmas[step] * ones, history, current, inputs)

    x = current + sigmas[0] * noise
    for step, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas)):
        clean = denoise(x, step, keep=1)
        if args.guidance != 1:
            clean = torch.lerp(denoise(x, step, keep=0), clean, guidance[: x.shape[1]])
        clean = model.confine(clean) * per_view(batch["views"])
        x = torch.lerp(clean, x, next_sigma / sigma)
    return x[:, 1:] if model.redraws_current else x


@torch.no_grad()
def imagine(
    model: Denoiser, past: Tensor, batch: data.Batch, args: Namespace, memories: Memories | None = None
) -> Tensor:
    """The latents that follow `past`, one for each further row of actions. Later chunks see the model's own frames.

    `memories` come with what an earlier call made of the first chunk, and leave with the last one, if it is unfinished.
    """
    timeline = model.standardise(past, batch["views"])
    known = past.shape[1]
    total = batch["actions"].shape[1]
    noise_shape = (args.num_frames, *timeline.shape[2:])
    while timeline.shape[1] < total:
        now = timeline.shape[1] - 1
        context_rows = [now - args.history_gap * back for back in range(args.num_history, -1, -1)]
        # dit is causal, so it can stop short. svd always makes a whole chunk, and holds the last pose.
        count = args.num_frames - 1 if model.redraws_current else min(args.num_frames - 1, total - 1 - now)
        future_rows = [min(now + ahead, total - 1) for ahead in range(1, count + 1)]
        actions = batch["actions"][:, context_rows + future_rows]

        # Each window has its own noise, which depends on its seed and on how far it has come.
        generators = [np.random.default_rng(seed + now + 1 - known) for seed in batch["seed"].tolist()]
        noise = torch.from_numpy(np.stack([rng.standard_normal(noise_shape, np.float32) for rng in generators]))
        noise = (noise if model.redraws_current else noise[:, :count]).to(past.device)
        is_whole = count == args.num_frames - 1
        in_use = memories if memories or not is_whole else None
        chunk = sample_chunk(model, timeline[:, context_rows], noise, batch | {"actions": actions}, args, in_use)
        if memories and is_whole:
            memories.clear()
        timeline = torch.cat([timeline, chunk], 1)
        batch = {name: value for name, value in batch.items() if name != "start_state"}
    return timeline[:, known:total] * model.std + model.mean


def decode_views(codec: codecs.Codec, current: Tensor | list[Tensor], future: Tensor | None = None) -> Tensor:
    """Latents (B, T, V, C, h, w) → the frames after the current one, or that one alone, (B, T', V, 3, H, W) in [0, 1].

    For Wan's VAE, `current` is a list with each window's `codecs.lead_in`, since their lengths differ.
    """
    if isinstance(current, list):
        futures = [None] * len(current) if future is None else future.split(1)
        return torch.cat([decode_views(codec, own[None], ahead) for own, ahead in zip(current, futures)])
    clips = rearrange(current.float(), "b t v c h w -> (b v) t c h w")
    if future is None:
        frames = codec.decode_current(clips)
    else:
        frames = codec.decode_after(clips, rearrange(future.float(), "b t v c h w -> (b v) t c h w"))
    return rearrange(frames, "(b v) t c h w -> b t v c h w", b=len(current))


def with_detail(frames: Tensor, start: Tensor, decoded_start: Tensor, tolerance: float) -> Tensor:
    """Add what the codec lost of the `start` frame, wherever the decoded `frames` still look as its decoding did.

    So detail that never moves costs the latents nothing. `frames` are (B, T, V, 3, H, W), and the others have T = 1.
    """
    radius = max(1, min(frames.shape[-2:]) // 32)
    change = (frames - decoded_start).abs().amax(3, keepdim=True)
    nearby = F.avg_pool2d(change.flatten(0, 2), 2 * radius + 1, 1, radius, count_include_pad=False).view_as(change)
    return (frames + (start - decoded_start) * (-nearby / tolerance).exp()).clamp(0, 1)


class WorldModel:
    """A trained model as a batch of simulators, in pixels and raw action units.

    >>> world = WorldModel.load("out/ctrlworld/best.pt")
    >>> world.reset(frames, "push the block to the left")  # (B, V, 3, H, W) uint8
    >>> frames = world.step(actions)  # (B, n × world.actions_per_latent, A) → (B, n, V, 3, H, W) uint8
    >>> world.state, world.reward, world.success  # (B, S), (B,) and (B,), or None where the data had no such thing
    """

    def __init__(
        self, saved: Checkpoint | dict[str, Any], device: torch.device, vae: str | None, text_encoder: str | None
    ) -> None:
        saved = Checkpoint.from_dict(saved) if isinstance(saved, dict) else saved
        self.args = Namespace(**{"keep_detail": 0.0} | saved.args)  # older checkpoints lack that flag
        self.device = device
        self.embodiments: dict[str, Embodiment] = saved.extra["embodiments"]
        self._shape: Shape = saved.extra["shape"]
        self._codec = codecs.codec_from(saved.extra["codec"], device, vae, came_in=saved.path)
        require(self._codec.decodes, "this model was trained on a dataset's own latents, so it has no pixels")
        self._model = make_denoiser(self.args, self._shape).to(device).eval()
        checkpoints.load_weights(self._model, saved.extra.get("ema") or saved.model, "the checkpoint")
        self.latent_identity = digest([self._codec.identity, self._model.mean.tolist(), self._model.std.tolist()])
        self._outcomes = None
        if "outcomes" in saved.extra:
            self._outcomes = Outcomes(self.args, self._shape).to(device).eval().requires_grad_(False)
            checkpoints.load_weights(self._outcomes, saved.extra["outcomes"], "the checkpoint")
        self._text = None
        if self._shape["text_width"]:
            self._text = text.TextEncoder(text_encoder or self.args.text_encoder, device)
            before = saved.identity["text encoder"]
            require(before == self._text.identity, f"the text encoder was {before}, now {self._text.identity}")
        self._choose(None)
        self._batch: data.Batch = {}

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | torch.device = "cpu",
        vae: str | None = None,
        text_encoder: str | None = None,
        script: scripts.Choice = None,
    ) -> "WorldModel":
        """A copy's checkpoint gets the copy's code. The last three say where things are, if they have moved."""
        saved = checkpoints.load(path, KIND)
        with scripts.preferring(script):
            owner = scripts.class_for(cls, saved)
            if owner is not cls:
                return owner.load(path, device, vae, text_encoder)
            return cls(saved, ranks.pick_device(str(device)), vae, text_encoder)

    def _choose(self, name: str | None) -> None:
        name = name or next(iter(self.embodiments))
        require(name in self.embodiments, f"{name} is not one of this model's embodiments: {list(self.embodiments)}")
        self._embodiment = self.embodiments[name]
        self.cameras = self._embodiment["cameras"]
        self.action_dim = len(self._embodiment["low"])
        self.action_choices = self._embodiment.get("choices")  # None, unless the actions are discrete
        self.actions_per_latent = self._embodiment["action_count"]
        self.size = self._codec.size
        self.state_dim = state_width(self._embodiment) if self._outcomes else 0
        self.predicts = [name for name in ("state", "reward", "success") if self._outcomes and name in self._embodiment]
        self.outcomes: dict[str, Tensor] = {}  # those that it predicts, for each latent of the last step: (B, n, ...)
        self.state: Tensor | None = None
        self.reward: Tensor | None = None  # of the last step: its rewards' sum, or with none in the data its success
        self.success: Tensor | None = None  # the highest probability, among the last step's frames, of a done task

    def _scaled(self, actions: np.ndarray) -> Tensor:
        return torch.from_numpy(scale_actions(actions, self._embodiment, self.args, self._shape)).to(self.device)

    def _fit(self, frames: Any) -> Tensor:
        views = len(self.cameras)
        require(np.ndim(frames) == 5 and frames.shape[1] == views, f"reset takes frames (B, {views}, 3, H, W)")
        return fit_all(frames, *self._codec.size, self.args.fit).to(self.device)

    def _encode(self, pixels: Tensor) -> Tensor:
        """(B, V, 3, H, W) → (B, 1, V, C, h, w), with the views that pad them."""
        latents = self._codec.encode(rearrange(pixels, "b v c h w -> (b v) 1 c h w"))
        latents = rearrange(latents, "(b v) 1 c h w -> b 1 v c h w", b=len(pixels))
        return F.pad(latents, (0, 0, 0, 0, 0, 0, 0, self._shape["views"] - len(self.cameras)))

    def conditions(self, instructions: list[str], embodiment: str | None = None) -> data.Batch:
        """What the networks take beside frames and actions. Naming an embodiment makes it the current one."""
        if embodiment:
            self._choose(embodiment)
        vectors = self._text(instructions) if self._text else [text.hashed_words(words) for words in instructions]
        views = np.arange(self._shape["views"]) < len(self.cameras)
        samples = [{"views": views, "skip": 1, "embodiment": self._embodiment["id"], "text": row} for row in vectors]
        return data.to_device(data.collate(samples), self.device)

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

        `state` is (B, S), in raw units. Without it, or where it is NaN, the model reads it off the frames.
        """
        self._choose(embodiment)
        self._batch = {}
        pixels = self._fit(frames)
        count = len(pixels)
        texts = [instruction] * count if isinstance(instruction, str) else instruction
        require(len(texts) == count, f"there are {len(texts)} instructions for {count} starts")

        latents = self._encode(pixels)
        real = latents[:, :, : len(self.cameras)]
        self._lead_ins = list(real)  # for Wan's decoder
        if self.args.keep_detail:
            self._start = pixels[:, None] / 255
            self._decoded_start = decode_views(self._codec, real)
        length = self.args.num_history * self.args.history_gap + 1
        self._past = repeat(latents, "b 1 ... -> b t ...", t=length)
        self._ahead = self._past[:, :0]  # an unfinished chunk
        self._memories: Memories = {}  # of that chunk
        self._actions: Tensor | None = None  # those that led to all of these
        if pose is not None:
            require(np.shape(pose) == (count, self.action_dim), f"pose must be ({count}, {self.action_dim})")
            self._actions = self._scaled(np.tile(np.asarray(pose)[:, None, None], (1, length, 1, 1)))

        seeds = np.random.default_rng(seed).integers(2**31, size=count)
        batch = self.conditions(texts) | {"seed": torch.from_numpy(seeds).to(self.device)}
        batch["start_state"] = self._given(state, count)
        if self._outcomes:
            frame = self._model.standardise(latents, batch["views"])
            self._state = self._outcomes.begin(frame, batch["start_state"], batch)
            self.state = self._raw_state(self._state) if self.state_dim else None
        self._batch = batch

    def restart(self, rows: list[int], *starts: Any, **options: Any) -> None:
        """Reset only these episodes of the batch. The other arguments are `reset`'s, for as many starts as rows."""
        require(self._batch, "call reset before restart")
        fresh = copy.copy(self)
        fresh.reset(*starts, **options)
        require(len(fresh._past) == len(rows), f"there are {len(fresh._past)} starts for {len(rows)} rows")
        require(fresh._embodiment is self._embodiment, "the episodes of a batch share one embodiment")

        def merged(ours: Tensor, theirs: Tensor) -> Tensor:
            return ours.index_copy(0, torch.tensor(rows, device=self.device), theirs.to(ours.dtype))

        self._memories = {}
        if self._actions is not None:
            self._settle(self._ahead.shape[1])
            self._actions = merged(self._actions, self._actions[rows] if fresh._actions is None else fresh._actions)
        self._batch.setdefault("start_state", self._given(None, len(self._past)))
        self._batch = {name: merged(value, fresh._batch[name]) for name, value in self._batch.items()}
        for row, lead_in in zip(rows, fresh._lead_ins):
            self._lead_ins[row] = lead_in
        for name in ("_past", "_start", "_decoded_start", "_state", "state"):
            if getattr(self, name, None) is not None:
                setattr(self, name, merged(getattr(self, name), getattr(fresh, name)))

    def _given(self, state: Any, count: int) -> Tensor:
        raw = np.full((count, self.state_dim), np.nan)
        if state is not None:
            require(self.state_dim, "this model takes no state: it was trained without one")
            raw = torch.as_tensor(state).detach().double().cpu().numpy()
            wanted = (count, self.state_dim)
            require(raw.shape == wanted and not np.isinf(raw).any(), f"state must be finite {wanted}, not {raw.shape}")
        return torch.from_numpy(scale_state(raw, self._embodiment, self._shape)).to(self.device)

    def _raw_state(self, state: Tensor) -> Tensor:
        mean, deviation = state.new_tensor(self._embodiment["state"])
        return state[..., : self.state_dim] * deviation + mean

    def _read_outcomes(self, outcomes: Outcomes, latents: Tensor, actions: Tensor) -> None:
        predicted = outcomes(self._model.standardise(latents, self._batch["views"]), actions, self._state, self._batch)
        self._state = predicted["state"][:, -1]
        self.outcomes = {}
        if "state" in self.predicts:
            self.outcomes["state"] = self._raw_state(predicted["state"])
            self.state = self.outcomes["state"][:, -1]
        if "success" in self.predicts:
            self.outcomes["success"] = predicted["success"].sigmoid()
            self.success = self.outcomes["success"].amax(1)
            self.reward = self.success
        if "reward" in self.predicts:
            mean, deviation = self._embodiment["reward"]
            self.outcomes["reward"] = predicted["reward"] * deviation + mean
            self.reward = self.outcomes["reward"].sum(1)

    def step(self, actions: Any) -> Tensor:
        """The frames that these actions lead to: one for each `actions_per_latent` of them (Wan's VAE gives four)."""
        require(self._batch, "call reset before step")
        count, length = self._past.shape[:2]
        per_latent = self.actions_per_latent
        raw = torch.as_tensor(actions).detach().float().cpu().numpy()
        fits = raw.ndim == 3 and len(raw) == count and raw.shape[2] == self.action_dim
        fits = fits and raw.shape[1] > 0 and raw.shape[1] % per_latent == 0
        wanted = f"({count}, n × {per_latent}, {self.action_dim})"
        require(fits and np.isfinite(raw).all(), f"step takes finite actions {wanted}, not {raw.shape}")
        if self.action_choices:
            are_known = discrete.are_among([raw], np.array(self.action_choices, np.float32))
            require(are_known, f"this model's actions are discrete, and each must be one of {self.action_choices}")

        new_actions = self._scaled(raw.reshape(count, -1, per_latent, self.action_dim))
        if self._actions is None:
            self._actions = new_actions[:, :1].expand(-1, length, -1, -1)
        all_actions = torch.cat([self._actions, new_actions], 1)
        precision = "fp32" if ranks.is_laptop(self.device) else self.args.precision
        memories = self._memories if self._can_remember() else None
        self._memories = {}  # so that a step that fails leaves none
        with ranks.autocast(self.device, precision):
            future = imagine(self._model, self._past, self._batch | {"actions": all_actions}, self.args, memories)
        timeline = torch.cat([self._past, future], 1)
        if self._outcomes:
            self._read_outcomes(self._outcomes, timeline[:, -1 - new_actions.shape[1] :], new_actions)
        shown = timeline[:, -1 - new_actions.shape[1] :, : len(self.cameras)]
        if self._codec.time_factor > 1:
            frames = decode_views(self._codec, self._lead_ins, shown[:, 1:])
            seen = [torch.cat(parts) for parts in zip(self._lead_ins, shown[:, 1:])]
            self._lead_ins = [latents[codecs.lead_in(len(latents))] for latents in seen]
        else:
            frames = decode_views(self._codec, shown[:, :1], shown[:, 1:])
        if self.args.keep_detail:
            frames = with_detail(frames, self._start, self._decoded_start, self.args.keep_detail)

        # dit goes on with an unfinished chunk next time, so that many short steps give the frames of one long one.
        unfinished = 0 if self._model.redraws_current else future.shape[1] % (self.args.num_frames - 1)
        self._ahead = future
        self._memories = memories or {}
        self._actions = all_actions
        self._settle(future.shape[1] - unfinished)
        return frames.mul(255).round().byte()

    def _can_remember(self) -> bool:
        """Whether dit's keys and values, for every step of the sampler, are within 1 GB on a laptop and 4 on a GPU."""
        args = self.args
        if not isinstance(self._model, DiT):
            return False
        frames = len(self._past) * self._shape["views"] * (args.num_history + args.num_frames)
        calls = args.sample_steps * (1 if args.guidance == 1 else 2)
        size = 2 * self._model.place_embed.nbytes * frames * args.depth * calls
        return size <= (1e9 if ranks.is_laptop(self.device) else 4e9)

    def _settle(self, count: int) -> None:
        """So many of the latents ahead become the past."""
        assert self._actions is not None
        self._past = torch.cat([self._past, self._ahead[:, :count]], 1)[:, count:]
        self._ahead = self._ahead[:, count:]
        self._actions = self._actions[:, count:]
        self._batch["seed"] += count
        if count:
            self._batch.pop("start_state", None)

    # An agent learns in standardised latents and scaled actions, with the gradient flowing through the frozen model.

    def perceive(self, frames: Any, batch: data.Batch) -> tuple[Tensor, Tensor]:
        """Frames (B, V, 3, H, W) under these `conditions` → the past (B, T, ...) and the state of a start there."""
        require(self._outcomes, "this model predicts no reward or success")
        assert self._outcomes
        frame = self._model.standardise(self._encode(self._fit(frames)), batch["views"])
        past = repeat(frame, "b 1 ... -> b t ...", t=self.args.num_history * self.args.history_gap + 1)
        return past, self._outcomes.begin(frame, self._given(None, len(frame)), batch)

    def dream(self, past: Tensor, state: Tensor, actions: Tensor, batch: data.Batch) -> tuple[Tensor, data.Batch]:
        """One frame on, by scaled actions (B, actions_per_latent, A). Returns the new past and the outcomes."""
        require(not self._model.redraws_current, "svd makes whole chunks in many steps, too slowly to learn in")
        assert self._outcomes
        self._model.requires_grad_(False)  # only here, since torch then takes kernels that round differently
        if columns := turning(self._embodiment):  # as `scaled_actions` has them
            phases = math.pi * actions[..., columns]
            actions = actions.index_copy(2, torch.tensor(columns, device=self.device), phases.sin())
            actions = torch.cat([actions, phases.cos()], 2)
        rows, width = action_shape(self.args, self._shape)
        actions = F.pad(actions, (0, width - actions.shape[2], 0, rows - actions.shape[1]))[:, None]
        context = past[:, :: self.args.history_gap]
        inputs = batch | {"actions": actions.expand(-1, context.shape[1] + 1, -1, -1)}
        frame = sample_chunk(self._model, context, torch.randn_like(past[:, -1:]), inputs, self.args)
        predicted = self._outcomes(torch.cat([past[:, -1:], frame], 1), actions, state, batch)
        return torch.cat([past[:, 1:], frame], 1), {name: value[:, 0] for name, value in predicted.items()}


# -------------------------------------------------------------------------------------------------------- evaluation


class Evaluator:
    """Held-out scores, each beside its baselines, against the true pixels; with no decoder, against the latents."""

    def __init__(
        self, args: Args, val: data.Windows, reader: Reader, codec: codecs.Codec, device: torch.device
    ) -> None:
        self.args = args
        self.reader = reader
        self.codec = codec
        self.device = device
        self.now = args.num_history * args.history_gap  # the current frame's place in a sample

        self.held_out = val
        # Up to 64 episodes of each dataset are scored, and only those need their pixels.
        scored = []
        self.pixels: dict[int, data.EpisodeCache] = {}
        for dataset, cache in enumerate(val.caches):
            stretches = data.thinned(val.of_dataset(dataset), 64)
            scored.append(stretches)
            if codec.decodes and len(stretches):
                items = [cache.index["item"][episode] for episode in stretches[:, 1]]
                self.pixels[dataset] = data.EpisodeCache(cache.source, args, codec.size, only=items).prepare()
                is_whole = self.pixels[dataset].index["item"] == items
                require(is_whole, f"held-out episodes of {cache.source.name} lack video")
        self.episodes = data.Windows(val.caches, np.concatenate(scored), args.num_frames)
        longest = int(self.episodes.counts.max()) + args.num_frames - 2  # future frames in one episode
        chunk = min(args.eval_frames or args.num_frames - 1, longest)
        self.val = data.Windows(val.caches, self.episodes.stretches, chunk + 1)

        chunks = min(args.video_num_chunks, math.ceil(self.val.counts.max() / chunk))
        if chunks < args.video_num_chunks:
            say(f"rollouts have {chunks} chunks: no held-out episode is long enough for {args.video_num_chunks}")
        self.rollouts = data.Windows(val.caches, self.val.stretches, 1 + chunks * chunk)
        count = len(self.rollouts.stretches)
        if count < len(val.stretches):
            say(
                f"rollouts are scored on {count} of {len(val.stretches)} held-out episodes; `run.sh evaluate` takes all"
            )
        require(args.video_episode < count, f"--video_episode {args.video_episode}: there are {count}, from 0")
        filmed = self.rollouts.window(args.video_episode).cache
        self.fps = filmed.source.fps / filmed.stride
        lpips = metrics.find_lpips("alex", args.lpips_weights, min(codec.size), download=False)
        self.lpips = None if isinstance(lpips, str) else lpips.to(device)

    def starts(self) -> list[list[Any]]:
        """Where play, policy and evaluate may begin: a dataset, its episode, a frame, and the embodiment."""
        return [
            [window.dataset, window.fact("item"), window.first * self.codec.time_factor, embodiment_of(window)]
            for window in self.held_out.episodes()
        ]

    def sample(self, windows: data.Windows, window: data.Window, rng: np.random.Generator) -> data.Sample:
        """A rollout's inputs, with another window's actions as "shuffled", and the true "pixels"."""
        future = windows.span - 1
        sample = self.reader.rollout(future, window, rng)
        other = window
        for _ in range(100):
            drawn = windows.draw(rng)
            if embodiment_of(drawn) == embodiment_of(window) and drawn != window:
                other = drawn
                break
        other_actions = self.reader.rollout(future, other, rng)["actions"]
        sample |= self.reader.labels(window, window.start + np.arange(future + 1))
        sample["shuffled"] = np.concatenate([sample["actions"][: self.now + 1], other_actions[self.now + 1 :]])
        if self.codec.decodes:
            cache = self.pixels[window.dataset]
            frames = cache.frames(cache.index["item"].index(window.fact("item")))
            factor = self.codec.time_factor
            pixels = frames[window.start * factor : (window.start + future) * factor + 1]
            sample["pixels"] = data.pad_to(pixels, len(sample["views"]), *pixels.shape[2:])
        return sample

    def show(self, batch: data.Batch, future: Tensor) -> Tensor:
        """Latents as what is scored: pixels, if there is a decoder."""
        if not self.codec.decodes:
            return future.float()
        frames = decode_views(self.codec, self.current(batch), future)
        if self.args.keep_detail:
            frames = with_detail(frames, batch["pixels"][:, :1] / 255, self.decoded_start(batch), self.args.keep_detail)
        return frames

    def current(self, batch: data.Batch) -> Tensor | list[Tensor]:
        if "lead_in" in batch:
            return [latents[:length] for latents, length in zip(batch["lead_in"], batch["lead_in_length"].tolist())]
        return batch["latents"][:, self.now : self.now + 1]

    def decoded_start(self, batch: data.Batch) -> Tensor:
        return decode_views(self.codec, self.current(batch))

    def imagined(self, model: Denoiser, batch: data.Batch, actions: Tensor) -> Tensor:
        past = batch["latents"][:, : self.now + 1]
        with ranks.autocast(self.device, self.args.precision):
            return imagine(model, past, batch | {"actions": actions}, self.args)

    def predict(self, model: Denoiser, batch: data.Batch, actions: Tensor) -> Tensor:
        return self.show(batch, self.imagined(model, batch, actions))

    def truth(self, batch: data.Batch) -> Tensor:
        """The current frame and those after it."""
        return batch["pixels"] / 255 if self.codec.decodes else batch["latents"][:, self.now :].float()

    def add_errors(
        self, scores: metrics.Averages, errors: Tensor, prefix: str = "", suffix: str = "", episode: Any = None
    ) -> None:
        if self.codec.decodes:
            scores.add_psnr(f"{prefix}psnr{suffix}", errors, episode)
        else:
            scores.add(f"{prefix}latent_mse{suffix}", errors, episode)

    def score_chunk(
        self, scores: metrics.Averages, model: Denoiser, windows: list[data.Window], batch: data.Batch
    ) -> None:
        truth = self.truth(batch)
        future = truth[:, 1:]
        real = batch["views"][:, None].expand(future.shape[:3])  # (B, T, V)
        predicted = self.predict(model, batch, batch["actions"])
        guesses = {
            "": predicted,
            "_copy": truth[:, :1],
            "_shuffled_actions": self.predict(model, batch, batch["shuffled"]),
        }
        if self.codec.decodes:
            decoded = self.decoded_start(batch)
            if self.args.keep_detail:  # what is added to a prediction is added to its baselines too
                decoded = with_detail(decoded, truth[:, :1], decoded, self.args.keep_detail)
            guesses["_copy_codec"] = decoded
            guesses["_codec"] = self.show(batch, batch["latents"][:, self.now + 1 :])
        for suffix, guess in guesses.items():
            for window, errors, is_real in zip(windows, metrics.squared_error(guess, future), real):
                self.add_errors(scores, errors[is_real], "", suffix, window.key)
                if len(self.val.caches) > 1:
                    self.add_errors(scores, errors[is_real], f"dataset/{window.cache.source.name}/", suffix, window.key)
        if self.codec.decodes:
            scores.add("ssim", metrics.ssim(predicted[real], future[real]))
            if self.lpips is not None:
                scores.add("lpips", self.lpips(predicted[real], future[real]))
        for window, errors in zip(windows, metrics.squared_error(predicted, future)):
            for view, camera in enumerate(window.cache.source.cameras):
                self.add_errors(scores, errors[:, view], prefix=f"view/{camera}/")

    def score_rollout(
        self, scores: metrics.Averages, windows: list[data.Window], batch: data.Batch, imagined: Tensor
    ) -> None:
        truth = self.truth(batch)
        future = truth[:, 1:]
        real = batch["views"][:, None].expand(future.shape[:3])
        guesses = {"": self.show(batch, imagined), "_copy": truth[:, :1]}
        for suffix, guess in guesses.items():
            errors = metrics.squared_error(guess, future)
            for window, own, is_real in zip(windows, errors, real):
                self.add_errors(scores, own[is_real], "rollout/", suffix, window.key)
            for ahead in range(future.shape[1]):
                self.add_errors(scores, errors[:, ahead][batch["views"]], f"horizon/{ahead + 1}/", suffix)

    def score_outcomes(
        self, scores: metrics.Averages, windows: list[data.Window], batch: data.Batch, predicted: data.Batch
    ) -> None:
        """Squared errors, in standardised units, beside those of the first state and of the training split's means."""
        rates = [self.reader.embodiments[embodiment_of(window)].get("success", 0.0) for window in windows]
        guesses = {
            "state_mse": predicted["state"],
            "state_mse_copy": batch["state"][:, :1].nan_to_num(),
            "reward_mse": predicted["reward"],
            "reward_mse_mean": torch.zeros_like(predicted["reward"]),
            "success_brier": predicted["success"].sigmoid(),
            "success_brier_mean": torch.tensor(rates, device=self.device)[:, None],
        }
        for name, guess in guesses.items():
            truth = batch[name.partition("_")[0]][:, 1:]
            for window, errors, is_known in zip(windows, (guess - truth).square(), truth.isfinite()):
                scores.add(name, errors[is_known], window.key)

    def score_in_world(self, scores: metrics.Averages, model: Denoiser, windows: list[data.Window]) -> None:
        """A built-in world's own measures, from each episode's first frame alone.

        They are taken after the recorded actions ("replay"), and after 20 s under the arrow keys ("keys").
        """
        cache = windows[0].cache
        world = cache.source
        seconds = 2 if self.args.smoke else 20
        steps = math.ceil(seconds * world.fps / cache.action_count) * cache.action_count
        trials: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {"replay": [], "keys": []}  # actions, last state
        for window in windows:
            states = cache.state(window.episode)[window.first : window.end]
            trials["replay"].append((cache.actions(window.episode)[window.first + 1 : window.end], states[-1]))
            keys, steered = world.steer(np.array(states[0]), steps, np.random.default_rng(window.fact("item")))
            trials["keys"].append((keys.reshape(-1, cache.action_count, world.action_dim), steered[-1]))

        embodiment = self.reader.embodiments[embodiment_of(windows[0])]
        samples = []
        for window in windows:
            sample = self.reader.rollout(0, window, np.random.default_rng(window.fact("item")))
            start = world.render(cache.state(window.episode)[window.first], *self.codec.size, self.args.fit)
            samples.append(sample | {"pixels": data.pad_to(start[None], len(sample["views"]), *start.shape[1:])})
        batch = data.to_device(data.collate(samples), self.device)
        for name, trial in trials.items():
            raw = np.stack([actions for actions, _ in trial])
            scaled = torch.from_numpy(scale_actions(raw, embodiment, self.args, self.reader.shape))
            actions = torch.cat([batch["actions"], scaled.to(self.device)], 1)
            with ranks.autocast(self.device, self.args.precision):
                future = imagine(model, batch["latents"], batch | {"actions": actions}, self.args)
            needed = future if self.codec.time_factor > 1 else future[:, -2:]  # a video decoder needs those before
            pictures = self.show(batch, needed)[:, -1]
            for views, (_, state) in zip(pictures.mul(255).round().byte().cpu().numpy(), trial):
                for measure, value in world.measure(views, state).items():
                    if measure in world.medians:
                        scores.add_to_median(f"{name}/{measure}", value)
                    else:
                        scores.add(f"{name}/{measure}", torch.tensor(value))

    @torch.no_grad()
    def check_ceiling(self) -> None:
        """Say if even a perfect world model would lose to copying the last frame, because the codec loses so much."""
        count = min(32, self.args.eval_batches * self.args.batch_size)
        for dataset, cache in enumerate(self.val.caches):
            own = data.Windows(self.val.caches, self.val.of_dataset(dataset), self.val.span)
            sample = partial(self.sample, own)
            averages = metrics.Averages()
            for _, batch in data.eval_batches(own.spread(count), sample, self.args.batch_size, self.device):
                truth = self.truth(batch)[:, :, : len(cache.source.cameras)]
                perfect = decode_views(self.codec, self.current(batch), batch["latents"][:, self.now + 1 :])
                perfect = perfect[:, :, : truth.shape[2]]
                averages.add_psnr("codec", metrics.squared_error(perfect, truth[:, 1:]))
                averages.add_psnr("copy", metrics.squared_error(truth[:, :1], truth[:, 1:]))
            psnr = averages.result()
            if psnr and psnr["codec"] < psnr["copy"]:
                say(
                    f"WARNING: on {cache.source.name}, a perfect world model would score {psnr['codec']:.1f} dB "
                    f"through this codec, and copying the last frame scores {psnr['copy']:.1f}. Train the tokenizer "
                    "for longer or on more episodes, or see the flags for real video in docs/rollouts.md."
                )

    @torch.no_grad()
    def scores(self, model: Denoiser, outcomes: Outcomes | None = None) -> dict[str, float]:
        args = self.args
        scores = metrics.Averages()
        count = args.eval_batches * args.batch_size
        batches = partial(data.eval_batches, size=args.batch_size, device=self.device)
        for windows, batch in batches(self.val.spread(count), partial(self.sample, self.val)):
            self.score_chunk(scores, model, windows, batch)
        for windows, batch in batches(self.rollouts.spread(max(1, count // 4)), partial(self.sample, self.rollouts)):
            imagined = self.imagined(model, batch, batch["actions"])
            self.score_rollout(scores, windows, batch, imagined)
            if outcomes:  # they are read off imagined frames, from the true first state on
                latents = torch.cat([batch["latents"][:, self.now : self.now + 1], imagined], 1)
                latents = model.standardise(latents, batch["views"])
                state = outcomes.begin(latents[:, :1], batch["state"][:, 0], batch)
                predicted = outcomes(latents, batch["actions"][:, self.now + 1 :], state, batch)
                self.score_outcomes(scores, windows, batch, predicted)
        for _, batch in batches(self.episodes.spread(count), self.reader.training):
            with ranks.autocast(self.device, args.precision):
                scores.add("loss", diffusion_loss(model, model, batch, args))
        for cache in self.val.caches:
            if self.codec.decodes and isinstance(cache.source, World) and cache.source.has_measures:
                episodes = [window for window in self.held_out.episodes() if window.cache is cache]
                for first in ranks.share(range(0, len(episodes), args.batch_size)):
                    self.score_in_world(scores, model, episodes[first : first + args.batch_size])
        return metrics.headlines_first(scores.result())

    @torch.no_grad()
    def video(self, model: Denoiser) -> np.ndarray:
        """Truth above prediction, over the stretch of the episode in which most changes."""
        episode = self.rollouts.window(self.args.video_episode)
        ahead = self.rollouts.span - 1
        latents = episode.cache.frames(episode.episode)[episode.first : episode.end].astype(np.float32)
        change = np.square(latents[ahead:] - latents[:-ahead]).mean((1, 2, 3, 4))
        window = self.rollouts.window(self.args.video_episode, int(change.argmax()))
        sample = self.sample(self.rollouts, window, np.random.default_rng(0))
        batch = data.to_device(data.collate([sample]), self.device)
        truth = self.truth(batch)[0]
        predicted = torch.cat([truth[:1], self.predict(model, batch, batch["actions"])[0]])
        real = batch["views"][0]
        rows = [video.side_by_side(video.to_uint8(frames[:, real])) for frames in (truth, predicted)]
        return video.labelled(np.concatenate(rows, 1), [["truth"], ["prediction"]])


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
)


def widen_actions(weights: dict[str, Tensor], model: Denoiser, before: int, now: int) -> dict[str, Tensor]:
    """A wider robot has joined a known one. Each action's new columns get zeros, so the known robot's stay right."""
    widened = dict(weights)
    for name, ours in model.state_dict().items():
        if name in ("action_embed.weight", "action_encoder.action_encode.0.weight") and name in weights:
            columns = weights[name].shape[1] - (name == "action_embed.weight")  # its last one is for the skip
            actions = F.pad(weights[name][:, :columns].unflatten(1, (-1, before)), (0, now - before))
            weight = torch.cat([actions.flatten(1), weights[name][:, columns:]], 1)
            widened[name] = weight if weight.shape == ours.shape else weights[name]
    return widened


def start_from(
    start: Checkpoint, model: Denoiser, args: Args, identity: resume.Identity, extra: dict[str, Any]
) -> None:
    """Take the weights of --init that were evaluated."""
    raw = resume.initial_weights(args, KIND, NETWORK_FLAGS, identity)
    weights = start.extra.get("ema") or raw
    before = start.extra["shape"]["action_dim"]
    known_ids = {embodiment["id"] for embodiment in start.extra["embodiments"].values()}
    knows_any = any(embodiment["id"] in known_ids for embodiment in extra["embodiments"].values())
    if knows_any and extra["shape"]["action_dim"] > before:
        weights = widen_actions(weights, model, before, extra["shape"]["action_dim"])
    resume.initialize(model, args, KIND, NETWORK_FLAGS, identity, DATA_SHAPED, weights)


def open_outcomes(
    args: Args,
    model: Denoiser,
    train: data.Windows,
    val: data.Windows,
    reader: Reader,
    before: Checkpoint | None,
    resumes: bool,
    stop: StopRequest,
) -> tuple[Outcomes | None, dict[str, Any]]:
    """The network for state, reward and success, and its entries in a checkpoint."""
    device = model.mean.device
    weights = before.extra.get("outcomes") if before else None
    is_wanted = has_outcomes(reader.embodiments) and args.outcome_steps and not (args.eval_only and resumes)
    if not (is_wanted or (resumes and weights)):
        return None, {}
    ranks.seed(device, args.seed)
    outcomes = Outcomes(args, reader.shape).to(device)
    done = 0
    if before and weights:
        skipped = checkpoints.load_weights(outcomes, weights, "the checkpoint", () if resumes else ("",))
        done = before.extra["outcome_steps"] if resumes else 0
        if skipped:
            say(f"of the outcomes' network, these start anew: {', '.join(skipped)}")
    steps = min(args.outcome_steps, args.max_steps) - done
    begun = before.extra.get("outcomes_begun", {}) if before and resumes else {}
    if steps > 0 and not args.eval_only:
        batches = data.Batches(outcome_sampler(train, reader), args, device, done + begun.get("step", 0))
        begun = fit_outcomes(outcomes, model, batches, steps, stop, begun)
        batches.close()
        if not begun:
            choose_what_outcomes_read(outcomes, model, val, reader)
            done += steps
    return outcomes.eval(), {"outcomes": outcomes.state_dict(), "outcome_steps": done, "outcomes_begun": begun}


def main() -> int:
    args = parse_args()
    device = hardware.set_up(args)
    sources = data.open_sources(args, args.data, needs=NEEDS)
    choose_codec(args, sources)

    # The run's folder, and the checkpoint to continue from. What does not fit is refused before any long work.
    folder = RunFolder(args)
    saved = folder.load(device)
    if saved:
        resume.check_flags(saved, args, KIND, NETWORK_FLAGS, DATA_FLAGS)
    identity = resume.Identity(saved, args)
    identity.record_sources(sources)
    step = saved.step if saved else 0
    progress = saved.progress if saved else Progress()
    published = convert.read_ctrlworld(args.init) if args.init and not saved else None
    if published:
        require(args.backbone == "svd", f"{args.init} is a published checkpoint, so it needs --svd_model_path")
        if not args.action_stats:
            say("WARNING: published weights hold no action statistics. Give --action_stats, or actions change meaning.")
    start = checkpoints.load(args.init, KIND, mmap=True) if args.init and not (saved or published) else None

    # Frozen models
    codec = open_codec(args, saved, device)
    identity.record("codec", codec.identity, "leave out --vae")
    if saved:
        codec.check_against(saved.extra["codec"])
    encoder, encoder_identity, text_width = open_text_encoder(args, device)
    identity.record("text encoder", encoder_identity)

    # Data
    caches = [data.EpisodeCache(source, args, codec.size, codec).prepare() for source in sources]
    identity.record_caches(caches)
    embed_text: Callable[[str], np.ndarray] = text.hashed_words
    if text_width:
        instructions = [instruction for cache in caches for instruction in cache.index["instruction"]]
        embed_text = data.TextCache(instructions, encoder_identity, args, encoder).prepare()
    del encoder  # umT5 takes 11 GB, and its work is done
    if args.cache_only:
        ranks.disconnect()
        return 0
    train, val = data.split(caches, args.num_frames)
    train.weigh_datasets(args.data_weights)
    if saved:
        embodiments, shape = saved.extra["embodiments"], saved.extra["shape"]
    else:
        embodiments, shape = describe_data(args, train, codec, text_width, start)
    check_known(train, embodiments)
    known = np.array([embodiment_of(window) in embodiments for window in val.episodes()])
    require(known.any(), f"no held-out episode has an embodiment that is trained on: {list(embodiments)}")
    val = data.Windows(caches, val.stretches[known], args.num_frames)
    reader = Reader(args, shape, embodiments, embed_text)
    batches = data.Batches(lambda rng: reader.training(train.draw(rng), rng), args, device, step)
    evaluator = Evaluator(args, val, reader, codec, device)

    # Model and optimizer
    ranks.seed(device, args.seed)
    model = make_denoiser(args, shape, pretrained=bool(args.svd_model_path) and not saved).to(device)
    if args.backbone != "svd" and not saved:
        model.fit_statistics(*example_pairs(train, shape["views"]))
    optimizer = MuonAdamW(model, args, NOT_HIDDEN, betas=(0.9, args.beta2))
    guard = NanGuard(args.precision)
    extra = {"shape": shape, "embodiments": embodiments, "codec": codec.description(), "held_out": evaluator.starts()}
    extra["held_out_names"] = [[w.cache.names[w.episode], w.cache.signatures[w.episode]] for w in val.episodes()]
    if saved:
        checkpoints.load_weights(model, saved.model, "the checkpoint")
        optimizer.load_state_dict(saved.optimizer)
        guard.load_state_dict(saved.guard)
    elif start:
        start_from(start, model, args, identity, extra)
    elif published:
        resume.initialize(model, args, KIND, NETWORK_FLAGS, identity, DATA_SHAPED, published)
    averaged = copy.deepcopy(model).requires_grad_(False) if args.ema else model  # this is what is evaluated and used
    if args.ema and saved and "ema" in saved.extra:
        checkpoints.load_weights(averaged, saved.extra["ema"], "the checkpoint")
    stop = StopRequest(args.max_wall_hours)
    outcomes, entries = open_outcomes(args, model, train, val, reader, saved or start, bool(saved), stop)
    extra |= entries
    if stop.signal:
        folder.on_disk = None  # the step is the same, and the outcomes are not
    del saved, start, published  # each is at least as large as the model

    # Logs
    facts = summary.introduce(KIND, model, args, device)
    folder.begin(step, progress.evaluated)
    log = Logger(args, folder.path, progress.id)
    if codec.decodes and step == 0 and not args.smoke and not stop.signal:
        evaluator.check_ceiling()
    meter = Meter(args, step, progress, "windows")
    with evaluating(model):
        forward = partial(diffusion_loss, model, model, batches.example(), args)
        meter.seconds_at_peak = hardware.seconds_at_peak(forward, args, device)

    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    def checkpoint() -> Checkpoint:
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
            extra=extra | {"ema": averaged.state_dict()} if args.ema else extra,
        )

    first_step = step
    try:
        while True:
            # Evaluate and save, but not in a row of bad steps. After a signal, the time left belongs to the save.
            is_last = args.eval_only or step >= args.max_steps or stop.requested
            is_sound = guard.bad_steps == 0
            eval_due = step != progress.evaluated and (is_last or (is_sound and every(args.eval_every, step)))
            video_due = step > first_step and is_sound and every(args.video_every, step)
            save_due = is_last or (is_sound and every(args.save_every, step))
            is_best = False
            if eval_due and not stop.signal:
                folder.save_if_stale(checkpoint())  # an evaluation may outlast the job
                with evaluating(averaged):
                    scores = evaluator.scores(averaged, outcomes)
                log.scores(step, scores, is_last)
                is_best = progress.record(step, scores, scores["psnr"] if codec.decodes else -scores["latent_mse"])
            if (eval_due or video_due) and codec.decodes and not args.no_sample_video and not stop.signal:
                with evaluating(averaged):
                    log.sample(
                        step, "rollout", partial(evaluator.video, averaged), evaluator.fps, args.video_save_local
                    )
            if (save_due or is_best) and not args.eval_only:
                log.checkpoint(folder.save(checkpoint(), is_best, is_last))
            if is_last:
                break

            # Forward and backward, one micro-batch at a time
            meter.start_step()
            guard.remember_buffers(model)
            lr = cosine(step, args)
            optimizer.set_lr(lr)
            unroll = args.unroll if step >= args.unroll_after * args.max_steps else 1
            stats = metrics.StepStats()
            for micro, batch in enumerate(next(batches)):
                ranks.seed(device, args.seed, step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        loss = diffusion_loss(net, model, batch, args, unroll).mean()
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss})

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = stats.mean_over_ranks(stop.votes())  # the step's one wait for the device
            stop.count_votes(row)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
                if args.ema:
                    update_average(averaged, model, args.ema, step)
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
    divergence = guard.divergence(args.nan_cap)
    if args.export and not stop.signal and not divergence:
        ids = [embodiment["id"] for embodiment in embodiments.values()]
        export(args.export, published_form(averaged.state_dict(), ids, codec, args) if ranks.rank() == 0 else None)
    return summary.finish(log, step, progress, stop, divergence, facts)


if __name__ == "__main__":
    run_main(main)
