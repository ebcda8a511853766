"""A mixture-of-experts language model that reads a 2-D rigid-body scene and writes its next frames.

python train_moe.py --data /my/scenes
python train_moe.py --eval_only --prompt scene.jsonl

See docs/moe.md.
"""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import data
from model import (
    IGNORE,
    KVCache,
    Linear,
    RMSNorm,
    SwiGLU,
    evaluating,
    fused_cross_entropy,
    merge_heads,
    rope,
    rope_angles,
    run_layer,
    zeroed,
)
from optim import MuonAdamW, NanGuard, cosine, every
from sources.physics import draw_scene
from sources.scenes import Scene, frame_lines, parse_scene
from sources.shapes import FAR, Bodies, Contacts, Shapes, dot, left_of, passes_through
from support import aliases, checkpoints, cpu, flags, hardware, metrics, ranks, resume, summary, video
from support.checkpoints import Checkpoint, Progress
from support.errors import InputError, first_line, import_extra, require, run_main
from support.files import digest, open_input, read_json, slug, write_text
from support.flags import Args, integer, real
from support.folder import RunFolder
from support.logger import Logger
from support.logs import say
from support.meter import Meter
from support.stop import StopRequest

KIND = "moe"  # what its checkpoints hold
NEEDS = ("scenes",)  # what it trains on

# ------------------------------------------------------------------------------------------------------------- flags

# fmt: off
PRESETS: dict[str, tuple[Any, Any, Any]] = {
    #                tiny       small          full
    "token_budget": (3_500_000, 1_000_000_000, 2_500_000_000),
    "batch_size":   (32,        64,            8),
    "lr":           (6e-3,      2e-3,          6e-4),
    "min_lr_ratio": (0.02,      0.05,          0.05),
    "warmup_steps": (30,        300,           500),
    "num_workers":  (1,         8,             2),
    "seq_len":      (48,        512,           1024),
    "d_model":      (96,        384,           640),
    "depth":        (3,         8,             14),
    "n_heads":      (2,         6,             10),
    "n_kv_heads":   (1,         2,             2),
    "head_dim":     (32,        64,            64),
    "n_experts":    (4,         8,             8),
    "d_expert":     (96,        512,           1024),
    "eval_every":   (800,       2000,          5000),
    "eval_batches": (16,        8,             32),
    "save_every":   (500,       2000,          10_000),
}
# A checkpoint is used only with the values of these that it was trained with.
NETWORK_FLAGS = (
    "vocab", "d_model", "depth", "dense_layers", "n_heads", "n_kv_heads", "head_dim", "n_experts", "top_k", "d_expert",
)
# fmt: on
DATA_FLAGS = ("holdout_types",)  # a resumed run cannot change these either
ENCODINGS = ("relative", "numeric", "bpe")
HELD_OUT = ["pong", "bowling", "ramp_roll", "angry_birds", "hourglass", "newtons_cradle"]


def encoding_or_path(text: str) -> str:
    return text if text in ENCODINGS else flags.path(text)


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    parser.set_defaults(data=["world:physics"], max_steps=0)

    group = parser.add_argument_group("data")
    group.add_argument("--token_budget", type=integer(1), help="sets the steps, if --max_steps is 0")
    group.add_argument("--real_share", type=real(0, 1), default=0.0, help="tokens that are no padding; 0 measures it")
    group.add_argument("--seq_len", type=integer(8), help="tokens in a window; for text, by default at least 512")
    group.add_argument("--holdout_types", nargs="*", default=HELD_OUT, help="scene types that are never trained on")
    group.add_argument("--tokenizer", type=encoding_or_path, default="relative", help="numeric, bpe or a file")

    group = parser.add_argument_group("network")
    group.add_argument("--vocab", type=integer(NumericEncoding.size), default=512, help="tied embeddings")
    group.add_argument("--d_model", type=integer(8), help="width of a token")
    group.add_argument("--depth", type=integer(1), help="layers")
    group.add_argument("--dense_layers", type=integer(), default=1, help="the first layers have no experts")
    group.add_argument("--n_heads", type=integer(1), help="query heads")
    group.add_argument("--n_kv_heads", type=integer(1), help="key and value heads")
    group.add_argument("--head_dim", type=integer(4), help="width of a head; RoPE turns half of it")
    group.add_argument("--n_experts", type=integer(1), help="routed experts in a layer, beside one shared")
    group.add_argument("--top_k", type=integer(1), default=2, help="routed experts for a token")
    group.add_argument("--d_expert", type=integer(8), help="hidden width of an expert, and of a dense layer")

    group = parser.add_argument_group("loss")
    group.add_argument("--balance_weight", type=real(), default=1e-3, help="of the load-balancing loss")
    group.add_argument("--z_weight", type=real(), default=1e-3, help="of the router's z-loss")
    group.add_argument("--bias_rate", type=real(), default=1e-3, help="how far a router's bias moves in a step")

    group = parser.add_argument_group("outputs")
    group.add_argument("--horizon", type=integer(1), default=15, help="frames for error_px; long/ has 4 times as many")
    group.add_argument("--prompt", nargs="+", type=flags.path, default=[], help="with --eval_only: scenes to continue")
    group.add_argument("--prompt_frames", type=integer(1), default=60, help="by this many frames")

    aliases.add_reference_flags(parser, KIND)
    args = flags.parse(parser, argv, __file__, KIND, PRESETS)
    aliases.apply_reference_flags(args, KIND)

    args.prefer_those_of_init(KIND, ["tokenizer"])
    if args.tokenizer not in ("relative", "numeric"):  # text needs a longer context, and keeps the tokens in a batch
        seq_len = max(args.seq_len, 512)
        args.prefer(seq_len=seq_len, batch_size=max(1, args.batch_size * args.seq_len // seq_len))
    if args.smoke:
        files = 1 if args.data[0].startswith("world:") else 100  # a built-in world's file has 100 scenes
        args.prefer(max_episodes=files, horizon=2, prompt_frames=4)
    if not args.max_steps:
        args.given.discard("max_steps")
    new_budget = "token_budget" in args.given and "max_steps" not in args.given and not args.smoke
    if new_budget or not args.max_steps:
        args.max_steps = steps_for_budget(args)
    check_args(args)
    return args


def steps_for_budget(args: Args) -> int:
    tokens_a_step = args.batch_size * args.grad_accum * ranks.size() * args.seq_len * (args.real_share or 1)
    return math.ceil(args.token_budget / tokens_a_step)


def check_args(args: Args) -> None:
    require((args.min_lr or 0) <= args.lr, f"--min_lr {args.min_lr} is above --lr {args.lr}")
    require(args.top_k <= args.n_experts, "--top_k is above --n_experts")
    require(args.dense_layers < args.depth, "--dense_layers leaves no layer for the experts: raise --depth")
    require(args.n_heads % args.n_kv_heads == 0, "--n_heads must be a multiple of --n_kv_heads")
    require(args.d_model % 8 == 0 and args.d_expert % 8 == 0, "--d_model and --d_expert must be multiples of 8")
    require(args.head_dim % 4 == 0, "--head_dim must be a multiple of 4")
    require(args.eval_only or not args.prompt, "--prompt needs --eval_only")
    for path in args.prompt:
        require(Path(path).exists(), f"{path} does not exist")
    if args.tokenizer not in ENCODINGS and not args.eval_only:
        require(Path(args.tokenizer).exists(), f"{args.tokenizer} does not exist")


# ----------------------------------------------------------------------------------------------------------- network
# B sequences of T tokens, or N tokens in all, of D channels. A layer has E routed experts.

VALUES = 16  # numbers that a token of the numeric encoding carries beside its id
OCTAVES = 7  # frequencies at which the model sees each of them
SENTENCE = 4  # tokens in a sequence of the relative encoding


class Routing(NamedTuple):
    logits: Tensor  # (N, E)
    picked: Tensor  # (N, E): 1 for the experts that a token went to


def attention_kernels(keys: int, is_generating: bool) -> list[SDPBackend]:
    if keys <= SENTENCE:  # the fused kernels would pad it to a tile of 64 or 128
        return [SDPBackend.MATH]
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]
    # cuDNN builds a plan for each new shape, and in generation every token brings one.
    return kernels if is_generating else [*kernels, SDPBackend.CUDNN_ATTENTION]


class Attention(nn.Module):
    """Grouped queries, QK-norm, and RoPE on half of each head."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.heads = [args.n_heads, args.n_kv_heads, args.n_kv_heads]
        self.qkv = Linear(args.d_model, sum(self.heads) * args.head_dim, bias=False)
        self.out = zeroed(Linear(args.n_heads * args.head_dim, args.d_model, bias=False))
        self.q_norm = RMSNorm(args.head_dim)
        self.k_norm = RMSNorm(args.head_dim)

    def forward(self, x: Tensor, angles: Tensor, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)  # (B, T, heads, head_dim)
        q = rope(self.q_norm(q), angles).transpose(1, 2)
        k = rope(self.k_norm(k), angles).transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.append(k, v)
        with sdpa_kernel(attention_kernels(k.shape[2], cache is not None)):
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return self.out(merge_heads(y))


class Experts(nn.Module):
    """Sigmoid routing with a balancing bias (DeepSeek-V3, arXiv 2412.19437). No token is ever dropped."""

    bias: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        count = args.n_experts
        width = args.d_model
        hidden = args.d_expert
        self.top_k = args.top_k
        self.router = nn.Parameter(torch.randn(count, width) * 0.02)
        self.register_buffer("bias", torch.zeros(count))
        self.fc_in = nn.Parameter(torch.randn(count, 2 * hidden, width) / math.sqrt(3 * width))  # value, then gate
        self.fc_out = nn.Parameter(torch.randn(count, width, hidden) / math.sqrt(3 * hidden))
        self.shared = SwiGLU(width, hidden)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:  # (N, D)
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.router)
        scores = logits.sigmoid()
        chosen = (scores + self.bias).topk(self.top_k).indices  # the bias sways the choice, but not the weights
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        picked = torch.zeros_like(logits, dtype=torch.long).scatter_(1, chosen, 1)

        outputs = self.run_chosen(x, chosen, picked)  # (N, top_k, D)
        y = self.shared(x)
        for output, weight in zip(outputs.unbind(1), weights.to(y.dtype).unbind(1)):
            y = y.addcmul(output, weight[:, None])
        return y, Routing(logits, picked)

    def run_chosen(self, x: Tensor, chosen: Tensor, picked: Tensor) -> Tensor:
        """Sort the (token, expert) pairs by expert, so that each expert takes its tokens in one product."""
        multiple = cpu.group_multiple(x)  # 1, except on a CPU that likes its groups padded
        counts = (picked.sum(0) + multiple - 1) // multiple * multiple
        first_rows = counts.cumsum(0) - counts  # (E,)
        places_in_queue = picked.T.contiguous().cumsum(1).T - 1  # (N, E)
        rows = (first_rows + places_in_queue).gather(1, chosen).flatten()  # of each pair, once sorted
        tokens = torch.arange(len(rows), device=x.device) // self.top_k
        total_rows = int(counts.sum()) if multiple > 1 else len(rows)  # a GPU must not be asked for the sum
        token_of_row = rows.new_zeros(total_rows).scatter_(0, rows, tokens)

        value, gate = cpu.grouped_linear(x.index_select(0, token_of_row), self.fc_in, counts).chunk(2, -1)
        outputs = cpu.grouped_linear(value * F.silu(gate), self.fc_out, counts)
        return outputs.index_select(0, rows).unflatten(0, chosen.shape)


class Layer(nn.Module):
    def __init__(self, args: Args, dense: bool) -> None:
        super().__init__()
        self.dense = dense
        self.norm1 = RMSNorm(args.d_model)
        self.attention = Attention(args)
        self.norm2 = RMSNorm(args.d_model)
        self.mlp = SwiGLU(args.d_model, args.d_expert) if dense else Experts(args)

    def forward(
        self, x: Tensor, angles: Tensor, cache: KVCache | None, mask: Tensor | None
    ) -> tuple[Tensor, Routing | None]:
        x = x + self.attention(self.norm1(x), angles, cache, mask)
        tokens = self.norm2(x).flatten(0, 1)
        if self.dense:
            return x + self.mlp(tokens).view_as(x), None
        y, routing = self.mlp(tokens)
        return x + y.view_as(x), routing


class PhysicsLM(nn.Module):
    """If it is `numeric`, its first ids are bins, and a token carries VALUES numbers, or that many `features`."""

    def __init__(self, args: Args, numeric: bool, features: int = 0) -> None:
        super().__init__()
        width = args.d_model
        inputs = features or VALUES * (1 + 2 * OCTAVES)
        self.has_octaves = numeric and not features
        self.head_dim = args.head_dim
        self.recompute = args.grad_checkpoint
        self.embed = nn.Embedding(args.vocab, width)
        self.value_embed = Linear(inputs, width, bias=False) if numeric else None
        self.layers = nn.ModuleList(Layer(args, dense=index < args.dense_layers) for index in range(args.depth))
        self.experts = [module for module in self.modules() if isinstance(module, Experts)]
        self.norm = RMSNorm(width)
        with torch.no_grad():
            if numeric:  # neighbouring bins start alike, so that what one learns helps the next
                waves = torch.arange(BINS)[:, None] * torch.logspace(-2, 0.3, width) * torch.rand(width)
                self.embed.weight[:BINS] = math.sqrt(2) * (waves + math.tau * torch.rand(width)).sin()
            self.embed.weight /= math.sqrt(width)

    def hidden(
        self, ids: Tensor, values: Tensor, caches: list[KVCache] | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, list[Routing]]:
        """Final states (B, T, D), and each expert layer's routing. With `caches`, `mask` says what each token sees."""
        x = self.embed(ids)
        if self.has_octaves:
            phases = (values[..., None] * 2 ** torch.arange(1, OCTAVES + 1, device=x.device)).flatten(2)
            values = torch.cat([values, phases.sin() / 4, phases.cos() / 4], -1)
        if self.value_embed:
            x = x + self.value_embed(values)
        start = caches[0].length if caches else 0
        positions = torch.arange(start, start + ids.shape[1], device=x.device)
        angles = rope_angles(positions, self.head_dim // 2)[:, None]
        routings = []
        for index, layer in enumerate(self.layers):
            x, routing = run_layer(layer, self.recompute, x, angles, caches[index] if caches else None, mask)
            if routing is not None:
                routings.append(routing)
        return self.norm(x), routings

    def forward(self, ids: Tensor, values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The summed cross-entropy, and the routers' logits and picks, each (layers, N, E)."""
        x, routings = self.hidden(ids, values)
        logits = torch.stack([routing.logits for routing in routings])
        picked = torch.stack([routing.picked for routing in routings])
        return fused_cross_entropy(x, self.embed.weight, targets), logits, picked

    def rebalance(self, load: Tensor, rate: float) -> None:
        """Move each router's bias toward the experts that got fewer tokens than the mean. `load` is (layers, E)."""
        for experts, tokens in zip(self.experts, load):
            experts.bias += rate * (tokens.mean() - tokens).sign()

    def active_parameters(self) -> int:
        count = sum(parameter.numel() for parameter in self.parameters())
        for experts in self.experts:
            idle = len(experts.bias) - experts.top_k
            count -= idle * (experts.fc_in[0].numel() + experts.fc_out[0].numel())
        return count


# --------------------------------------------------------------------------------------------------------- encodings
# sources/scenes.py lists the columns of a scene's tables. A state is x, y, vx, vy, angle and spin.

BINS = 401


def median_bin(logits: Tensor) -> Tensor:
    """A bounce spreads its chance over many bins, so the likeliest one is often no bounce."""
    return (logits[:, :BINS].softmax(-1).cumsum(-1) < 0.5).sum(-1)


class Basis(NamedTuple):
    """The axes and units in which each of N objects sees and is seen. Vectors are (2, N)."""

    normal: Tensor  # away from the neighbour that approaches fastest, or up if it has none
    side: Tensor  # ±1: it is mirrored, so that it always moves along its tangent
    speed: Tensor  # in px/s
    size: Tensor  # in px

    @property
    def tangent(self) -> Tensor:
        return self.side * left_of(self.normal)

    def parts(self, vector: Tensor) -> list[Tensor]:
        return [dot(vector, self.normal), dot(vector, self.tangent)]

    def squashed(self, *speeds: Tensor) -> list[Tensor]:
        return [(4 * speed / self.speed).asinh() / 2 for speed in speeds]


class RelativeEncoding:
    """A sentence is one object in one frame. Its tokens carry what it touches, and say how its motion changes.

    As in a graph simulator (Sanchez-Gonzalez et al., arXiv 2002.09405), an object sees no absolute place. It also has
    its own Basis, so that a bounce is the same sentence at any place, angle and speed. The four tokens are μ-law bins
    of the changes in velocity along the normal and the tangent and in spin, and of a shift along the normal.

    `gather` picks rows of the scene on the host. All the rest works on whole batches, on the model's device.
    """

    identity = "relative"
    START = BINS  # the id that begins a sentence
    CANDIDATES = 10  # shapes that are gathered for an object
    NEIGHBOURS = 4  # of which it sees this many
    NEAR = 6.0  # px: if they are this close, or were a frame ago
    SLOW = 16.0  # px/s: the unit of speed when nothing approaches
    RANGE = 100.0  # the largest change, in its units
    MU = 2000.0
    features = 22 + 25 * NEIGHBOURS + SENTENCE

    def gather(
        self, scene: Scene, shapes: Shapes, states: np.ndarray, now: np.ndarray, before: np.ndarray, objects: np.ndarray
    ) -> data.Sample:
        """N objects, each with its candidates after it, in its two frames of `states` (T, shapes, 6).

        Where `before` is `now`, the past is unknown.
        """
        columns = np.moveaxis(states, 2, 0)
        places = np.add(columns[:2], scene.timestep * columns[2:4], order="C")
        candidates, joints = shapes.nearest(places, now, objects, self.CANDIDATES)
        chosen = np.column_stack([objects, candidates])
        rows = states.reshape(-1, 6)
        return {
            "states": rows.take(now[:, None] * states.shape[1] + chosen, 0),  # (N, 1 + CANDIDATES, 6)
            "before": rows.take(before[:, None] * states.shape[1] + chosen, 0),
            "shapes": shapes.table.take(chosen, 0),
            "joints": joints,  # (N, CANDIDATES)
            "world": np.tile(scene.world, (len(objects), 1)),  # (N, 3)
            "has_past": before < now,
        }

    def moved(self, states: Tensor, timestep: Tensor) -> Tensor:
        """(6, ..., N) a frame later, at the same velocities. This sum is all that decoding knows of physics."""
        return torch.cat(
            [states[:2] + timestep * states[2:4], states[2:4], states[4:5] + timestep * states[5], states[5:]]
        )

    def describe(self, found: data.Batch) -> tuple[Tensor, Basis]:
        """The values (N, SENTENCE, features) that each object's tokens carry, and its basis."""
        states, before, shapes = (found[name].permute(2, 1, 0) for name in ("states", "before", "shapes"))
        timestep = found["world"][:, 2]
        change = states - before
        rows = torch.cat([self.moved(states, timestep), shapes, change[2:4], change[5:]]).contiguous()
        own = Bodies.of(rows[:, :1])

        # The neighbours, (NEIGHBOURS, N): first those that approach fastest or overlap most
        joints = found["joints"].T
        contacts = Contacts.of(own, Bodies.of(rows[:, 1:]), joints > 0)
        is_near = contacts.gap + timestep * contacts.closing.clamp_max(0) < self.NEAR
        is_placed = is_near & (rows[0, 1:] < FAR / 2)  # a joint may hold on to the world at an unknown place
        approach = contacts.closing.clamp_min(0) * (is_placed & (contacts.gap < self.NEAR))
        urgency = torch.where(is_placed, approach - contacts.gap, torch.where(is_near, -FAR, -2 * FAR))
        order = urgency.topk(self.NEIGHBOURS, 0).indices

        def first(tensor: Tensor) -> Tensor:
            return tensor.gather(-2, order.expand(*tensor.shape[:-2], -1, -1))

        others = Bodies.of(first(rows[:, 1:]))
        contacts = Contacts(*map(first, contacts))
        is_placed = first(is_placed)
        own = Bodies.of(rows[:, 0])

        up = torch.stack([torch.zeros_like(timestep), torch.ones_like(timestep)])
        normal = torch.where(is_placed[0], contacts.normal[:, 0], up)
        passing = dot(own.velocity - others.velocity[:, 0] * is_placed[0], left_of(normal))
        basis = Basis(normal, torch.where(passing < 0, -1.0, 1.0), self.SLOW + approach.amax(0), own.box.size)

        about_itself = self.own_values(own, basis, found["world"][:, :2].T * timestep, found["has_past"])
        where_they_touch = self.contact_values(own, others, contacts, basis, first(joints)) * is_placed
        what_they_are = self.neighbour_values(own, others, basis, first(joints)) * first(is_near)
        values = torch.cat([about_itself, where_they_touch.flatten(0, 1), what_they_are.flatten(0, 1)]).T
        which_token = torch.eye(SENTENCE, device=values.device).expand(len(values), -1, -1)
        return torch.cat([values[:, None].expand(-1, SENTENCE, -1), which_token], -1), basis

    def own_values(self, own: Bodies, basis: Basis, fall: Tensor, has_past: Tensor) -> Tensor:
        """(22, N). `fall` is gravity times the timestep."""
        rim = basis.side * basis.size  # from a spin to a speed
        is_box = own.box.radius == 0
        cos, sin = basis.parts(own.box.along)
        cos_twice = cos.square() - sin.square()
        sin_twice = 2 * cos * sin
        elongation = (own.box.half_width - own.box.half_height) / basis.size
        values = [
            *basis.squashed(*basis.parts(own.velocity), rim * own.spin),
            *basis.squashed(*basis.parts(own.velocity_change), rim * own.spin_change),
            *basis.squashed(*basis.parts(fall)),
            *basis.parts(fall / basis.speed),
            (torch.hypot(*own.velocity) / 4).asinh() / 2,
            (torch.hypot(*own.velocity_change) / 4).asinh() / 2,
            (basis.speed / self.SLOW).log() / 2,
            has_past,
            is_box,
            elongation.abs(),
            elongation * cos_twice,  # its tilt, in terms that a half turn leaves alone
            elongation * sin_twice,
            is_box * 2 * cos_twice * sin_twice,  # and a quarter turn
            (basis.size / 16).log(),
            2 * own.friction - 1,
            2 * own.elasticity - 1,
        ]
        return torch.stack(values)

    def contact_values(self, own: Bodies, others: Bodies, contacts: Contacts, basis: Basis, joints: Tensor) -> Tensor:
        """(15, NEIGHBOURS, N)."""
        gap = contacts.gap
        length = torch.hypot(*own.box.centre[:, None] - others.box.centre) * (joints > 0)
        values = [
            torch.ones_like(gap),
            (gap / 8).clamp(-3, 3),  # a pixel decides whether they touch, so the gap comes at several scales
            (gap / 2).tanh(),
            (2 * gap).tanh(),
            (2 * gap - 4).tanh(),
            *basis.parts(contacts.normal),
            (contacts.closing / basis.speed).clamp(-2, 2),
            *basis.squashed(contacts.closing, basis.side * contacts.sliding),
            basis.side * contacts.lever / basis.size,
            (basis.side * contacts.other_lever / others.box.size.clamp_min(1)).clamp(-2, 2),
            contacts.spread / basis.size,
            contacts.depth / basis.size,
            (length / 32).asinh() / 2,
        ]
        return torch.stack(values)

    def neighbour_values(self, own: Bodies, others: Bodies, basis: Basis, joints: Tensor) -> Tensor:
        """(10, NEIGHBOURS, N)."""
        values = [
            torch.ones_like(others.spin),
            joints == 1,
            joints > 1,
            others.box.radius == 0,
            others.inverse_mass == 0,
            (own.inverse_mass - others.inverse_mass) / (own.inverse_mass + others.inverse_mass),
            2 * own.friction * others.friction,
            2 * own.elasticity * others.elasticity,
            *basis.squashed(*basis.parts(others.velocity_change)),
        ]
        return torch.stack(values)

    def units(self, basis: Basis) -> Tensor:
        """(SENTENCE, N): what the last bin of each token stands for."""
        spin = basis.side * basis.speed / basis.size
        return self.RANGE * torch.stack([basis.speed, basis.speed, spin, torch.ones_like(spin)])

    def tokens(self, found: data.Batch) -> data.Batch:
        """Sentences (N, SENTENCE), from what `gather` gave and each object's `next` state."""
        values, basis = self.describe(found)
        change = found["next"].T - self.moved(found["states"][:, 0].T, found["world"][:, 2])
        numbers = torch.stack([*basis.parts(change[2:4]), change[5], dot(change[:2], basis.normal)])
        shares = (numbers / self.units(basis)).clamp(-1, 1).T
        squeezed = shares.sign() * (self.MU * shares.abs()).log1p() / math.log1p(self.MU)
        bins = (squeezed * (BINS // 2)).round().long().contiguous() + BINS // 2
        ids = F.pad(bins[:, :-1], (1, 0), value=self.START)
        return {"ids": ids, "values": values, "targets": bins, "real": torch.ones_like(ids, dtype=torch.bool)}

    def decode(self, found: data.Batch, basis: Basis, bins: Tensor) -> Tensor:
        """The next states (N, 6)."""
        squeezed = bins.T / (BINS // 2) - 1
        shares = squeezed.sign() * (squeezed.abs() * math.log1p(self.MU)).expm1() / self.MU
        along_normal, along_tangent, spin, shift = shares * self.units(basis)
        states = self.moved(found["states"][:, 0].T, found["world"][:, 2])
        states[:2] += shift * basis.normal
        states[2:4] += along_normal * basis.normal + along_tangent * basis.tangent
        states[5] += spin
        return states.T


# The other two encodings write a whole scene as one sequence. `encode` gives its header and frames as ids, the values
# that each id carries, and where the loss begins. `write` is the same sequence as a coroutine: it yields what the model
# reads, and is sent the model's next token.

Tokens = tuple[np.ndarray, np.ndarray]  # ids (T,) and values (T, VALUES)
Writer = Generator[Tokens, int, None]
MU = 1000.0


class NumericEncoding:
    """Three tokens an object a frame: the changes in vx, vy and spin, in μ-law bins. Positions are their running sums.

    Each input also carries the numbers of the object that is written next, all computed from what came before.
    """

    # The ids after the bins
    GRAVITY = BINS
    STATIC = BINS + 1  # one for each of the two shapes
    JOINT = BINS + 3  # three kinds
    OBJECT = BINS + 6  # two shapes
    PAD = BINS + 8
    size = BINS + 9
    identity = "numeric"

    RANGE = np.array([2500, 2500, 100], np.float32)  # largest changes: px/s, px/s, rad/s
    PLACE = [0, 1, 4]  # columns of a state
    VELOCITY = [2, 3, 5]

    def to_bins(self, change: np.ndarray) -> np.ndarray:
        squeezed = np.sign(change) * np.log1p(MU * np.minimum(np.abs(change) / self.RANGE, 1)) / math.log1p(MU)
        return np.rint(squeezed * (BINS // 2)).astype(np.int64) + BINS // 2

    def to_change(self, token: int, part: int) -> float:
        squeezed = token / (BINS // 2) - 1
        return math.copysign(self.RANGE[part] * math.expm1(abs(squeezed) * math.log1p(MU)) / MU, squeezed)

    def moved(self, scene: Scene, states: np.ndarray) -> np.ndarray:
        """A frame later, at the same velocities. This sum is all that decoding knows of physics."""
        states = states.copy()
        states[..., self.PLACE] += scene.timestep * states[..., self.VELOCITY]
        return states

    def describe(self, scene: Scene, states: np.ndarray, part: Any = 0) -> np.ndarray:
        """States (..., objects, 6) → the values that a token carries about each object, scaled to about ±1."""
        is_box = scene.objects[:, 0]
        half_size = scene.objects[:, 1:3] / 2
        centre = states[..., :2] - np.array([400, 300], np.float32)
        values = np.empty((*states.shape[:-1], VALUES), np.float32)
        values[..., 0:2] = (centre - half_size) / 400  # its bounding box, unrotated
        values[..., 2:4] = (centre + half_size) / 400
        values[..., 4:7] = states[..., self.VELOCITY] / np.array([800, 800, 40], np.float32)
        values[..., 7] = np.sin(2 * states[..., 4]) * is_box / 4  # tilt
        values[..., 8] = is_box / 2
        values[..., 9] = np.log(scene.objects[:, 3]) / 16  # mass
        values[..., 10:12] = scene.objects[:, 4:] / 2  # friction and elasticity
        values[..., 12:14] = scene.gravity / 2000
        values[..., 14] = np.arange(len(is_box)) / 16  # which object
        values[..., 15] = part  # which of its three tokens comes next
        return values.clip(-4, 4)

    def header(self, scene: Scene, state: np.ndarray) -> Tokens:
        """A token for gravity, and one for each static shape, joint and object."""
        world = np.zeros((1, VALUES), np.float32)
        world[0, 11] = scene.timestep * 10
        world[0, 12:14] = scene.gravity / 2000
        statics = np.zeros((len(scene.statics), VALUES), np.float32)
        statics[:, :4] = scene.statics[:, 1:5] / 400 - (1, 0.75, 1, 0.75)  # its ends, from the centre of the screen
        statics[:, 10:12] = scene.statics[:, 5:] / 2  # friction and elasticity
        joints = np.zeros((len(scene.joints), VALUES), np.float32)
        joints[:, :4] = scene.joints[:, 3:] / 400 - (1, 0.75, 0, 0)  # its anchors
        joints[:, 13:15] = scene.joints[:, 1:3] / 16  # its bodies
        objects = self.describe(scene, self.moved(scene, state), part=-1)
        ids = [
            [self.GRAVITY],
            self.STATIC + scene.statics[:, 0],
            self.JOINT + scene.joints[:, 0],
            self.OBJECT + scene.objects[:, 0],
        ]
        return np.concatenate(ids).astype(np.int64), np.concatenate([world, statics, joints, objects])

    def cost(self, scene: Scene) -> tuple[int, int]:
        """Tokens before the first generated one, and in a frame."""
        return 2 + len(scene.statics) + len(scene.joints) + len(scene.objects), 3 * len(scene.objects)

    def encode(self, scene: Scene, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        bins = self.to_bins(np.diff(states[..., self.VELOCITY], axis=0))  # (frames − 1, objects, 3)
        # What is known before each of an object's three tokens: its new vx after the first, and vy after the second.
        known = np.stack([self.moved(scene, states[:-1])] * 3)
        known[1:, ..., 2] = states[1:, :, 2]
        known[2:, ..., 3] = states[1:, :, 3]
        values = self.describe(scene, known, part=np.arange(3)[:, None, None])
        values = np.moveaxis(values, 0, 2).reshape(-1, VALUES)  # in the order of the bins
        header_ids, header_values = self.header(scene, states[0])
        ids = np.concatenate([header_ids, [self.PAD], bins.ravel()])
        return ids, np.concatenate([header_values, values]), len(header_ids) + 1

    def write(self, scene: Scene, frames: list[np.ndarray], count: int, room: int) -> Writer:
        """Appends `count` states to `frames`."""
        unread_ids, unread_values = self.header(scene, frames[-1])
        token = self.PAD
        for _ in range(count):
            state = self.moved(scene, frames[-1])
            for index, part in itertools.product(range(len(state)), range(3)):
                values = self.describe(scene, state, part)[index]
                token = yield np.append(unread_ids, token), np.vstack([unread_values, values])
                state[index, self.VELOCITY[part]] += self.to_change(token, part)
                unread_ids = unread_ids[:0]  # the header is read once
                unread_values = unread_values[:0]
            frames.append(state)

    def choose(self, logits: Tensor) -> Tensor:
        return median_bin(logits)


class TextEncoding:
    """The reference's way: decimal text through BPE. Unlike the reference's, the header has sizes and materials."""

    NUMBER = r"(-?\d{1,6}\.\d+)"
    LINE = re.compile(rf"obj_(\d+): pos=\({NUMBER}, {NUMBER}\), vel=\({NUMBER}, {NUMBER}\), a={NUMBER}, av={NUMBER}\n")

    def __init__(self, definition: str) -> None:
        self.bpe = import_extra("tokenizers").Tokenizer.from_str(definition)
        self.identity = f"text {digest(definition)}"
        self.size = self.bpe.get_vocab_size()

    @classmethod
    def train(cls, scenes: Sequence[Scene], size: int) -> str:
        """A tokenizer's definition, in which no token spans two lines or mixes digits with letters."""
        tokenizers = import_extra("tokenizers")
        splitters = tokenizers.pre_tokenizers
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
        lines = splitters.Split("\n", "merged_with_previous")
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        bpe.pre_tokenizer = splitters.Sequence([lines, splitters.Digits(), as_bytes])
        bpe.decoder = tokenizers.decoders.ByteLevel()
        texts = [cls.header(scene) + "".join(map(cls.frame, scene.states[::20])) for scene in scenes]
        alphabet = splitters.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        bpe.train_from_iterator(texts, trainer)
        return bpe.to_str()

    @staticmethod
    def header(scene: Scene) -> str:
        tables = {"World": scene.world[None], "Static": scene.statics, "Joint": scene.joints, "Object": scene.objects}
        lines = []
        for name, rows in tables.items():
            for row in rows.tolist():
                numbers = " ".join(f"{number:.3g}" for number in row)
                lines.append(f"{name}: {numbers}\n")
        return "".join(lines)

    @staticmethod
    def frame(state: np.ndarray) -> str:
        line = "obj_{}: pos=({:.1f}, {:.1f}), vel=({:.1f}, {:.1f}), a={:.2f}, av={:.2f}\n"
        return "Frame:\n" + "".join(line.format(index, *row) for index, row in enumerate(state.tolist()))

    @staticmethod
    def no_values(ids: np.ndarray) -> np.ndarray:
        return np.zeros((len(ids), 0), np.float32)

    def ids(self, text: str) -> np.ndarray:
        return np.array(self.bpe.encode(text, add_special_tokens=False).ids, dtype=np.int64)

    def cost(self, scene: Scene) -> tuple[int, int]:
        frame = len(self.ids(self.frame(scene.states[-1]))) + 4 * len(scene.objects)  # numbers can grow
        return len(self.ids(self.header(scene))) + frame, frame

    def encode(self, scene: Scene, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        given = self.ids(self.header(scene) + self.frame(states[0]))
        ids = np.concatenate([given, self.ids("".join(map(self.frame, states[1:])))])
        return ids, self.no_values(ids), len(given)

    def write(self, scene: Scene, frames: list[np.ndarray], count: int, room: int) -> Writer:
        """Text is not constrained. An object whose line does not parse stays as it was."""
        unread, _, _ = self.encode(scene, frames[-1][None])
        written: list[int] = []
        lines = 0
        while len(written) < max(room, 1) and lines < count * (1 + len(scene.objects)):
            token = yield unread, self.no_values(unread)
            written.append(token)
            lines += self.bpe.decode([token]).count("\n")
            unread = np.array([token])
        texts = self.bpe.decode(written).split("Frame:")[1:]
        texts += [""] * count  # for frames that it never began
        for text in texts[:count]:
            state = frames[-1].copy()
            for digits, *numbers in self.LINE.findall(text):
                index = int(digits[:6])
                if index < len(state):
                    state[index] = np.array(numbers, np.float32)
            frames.append(state)

    def choose(self, logits: Tensor) -> Tensor:
        return logits[:, : self.size].argmax(-1)


SceneEncoding = NumericEncoding | TextEncoding
Encoding = RelativeEncoding | SceneEncoding


def open_encoding(args: Args, saved: Checkpoint | None, caches: list[Any]) -> tuple[Encoding, str]:
    """The encoding, and for text its tokenizer's definition, which travels in the checkpoint."""
    if args.tokenizer == "relative":
        return RelativeEncoding(), ""
    if args.tokenizer == "numeric":
        return NumericEncoding(), ""
    import_extra("tokenizers")
    rereads_file = args.tokenizer != "bpe" and not args.eval_only  # so that a changed file is noticed
    if saved and saved.args["tokenizer"] == args.tokenizer and not rereads_file:
        definition = saved.extra["vocabulary"]
    elif args.tokenizer == "bpe":
        definition = ranks.on_first(lambda: TextEncoding.train(example_scenes(caches, args), args.vocab))
    else:
        definition = json.dumps(read_json(Path(args.tokenizer)))
    try:
        encoding = TextEncoding(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"--tokenizer {args.tokenizer} is not a tokenizer.json: {first_line(error)}") from error
    require(encoding.size <= args.vocab, f"--tokenizer has {encoding.size} entries: give --vocab {encoding.size}")
    return encoding, definition


# -------------------------------------------------------------------------------------------------------------- data


def has_held_out_type(caches: list[Any], args: Args) -> np.ndarray:
    unseen = np.array([kind in args.holdout_types for cache in caches for kind in cache.kinds])
    require(not unseen.all(), "every scene has one of the --holdout_types: give that flag alone, to hold none out")
    return unseen


def example_scenes(caches: list[Any], args: Args) -> list[Scene]:
    """About 500 of the training scenes, for a text tokenizer to learn from."""
    held_out = has_held_out_type(caches, args) | np.concatenate([cache.held_out() for cache in caches])
    trained_on = data.whole_episodes(caches)[~held_out]
    return [caches[dataset].scene(index) for dataset, index, _, _ in data.thinned(trained_on, 500)]


def choose_windows(caches: list[Any], encoding: Encoding, args: Args) -> tuple[data.Windows, ...]:
    """Windows to train on, held-out ones, and those of held-out types, from the scenes that fit the context."""
    everything = data.whole_episodes(caches)
    unseen = has_held_out_type(caches, args)
    if isinstance(encoding, RelativeEncoding):  # no scene has to be read for that
        needed = np.full(len(everything), SENTENCE)
    else:
        needed = np.array([sum(encoding.cost(caches[dataset].scene(index))) for dataset, index, _, _ in everything])
    fits = needed <= args.seq_len
    require((fits & ~unseen).any(), f"no scene fits the context: the smallest needs --seq_len {needed[~unseen].min()}")
    if not fits.all():
        say(f"{(~fits).sum()} of {len(fits)} scenes are too large for the context; all fit --seq_len {needed.max()}")
    train, val = data.split(caches, 2, fits & ~unseen)
    return train, val, data.Windows(caches, everything[fits & unseen], 2)


def read_objects(encoding: RelativeEncoding, length: int, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """Random objects in random frames, of the 100 around the window's start: enough for `length` tokens."""
    scene = window.cache.scene(window.episode)
    first = max(window.first, min(window.start - 50, window.end - 100))
    states = scene.states[first : min(first + 100, window.end)]
    count = length // SENTENCE
    objects = rng.integers(len(scene.objects), size=count)
    now = rng.integers(len(states) - 1, size=count)
    knows_past = (now > 0) & (rng.random(count) < 0.9)  # a prompt may have one frame only
    shapes = Shapes(scene)
    found = encoding.gather(scene, shapes, shapes.states(states), now, now - knows_past, objects)
    return found | {"next": states[now + 1, objects]}


def read_window(encoding: Encoding, length: int, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """Objects for the relative encoding. Else the header, then as many frames as fit, padded to `length` tokens."""
    if isinstance(encoding, RelativeEncoding):
        return read_objects(encoding, length, window, rng)
    scene = window.cache.scene(window.episode)
    given, frame = encoding.cost(scene)
    end = min(window.end, window.start + 2 + (length - given) // frame)
    ids, values, first_target = encoding.encode(scene, scene.states[window.start : end])
    targets = np.full(length, IGNORE)
    targets[first_target - 1 : len(ids) - 1] = ids[first_target : length + 1]
    return {
        "ids": data.pad_to(ids[:-1][:length], length),
        "values": data.pad_to(values[:length], length, values.shape[1]),
        "targets": targets,
        "real": np.arange(length) < len(ids) - 1,  # false for padding
    }


def as_tokens(encoding: Encoding, batch: data.Batch) -> data.Batch:
    """A batch of windows as ids, values, targets, and which of them are real."""
    if isinstance(encoding, RelativeEncoding):
        return encoding.tokens({name: tensor.flatten(0, 1) for name, tensor in batch.items()})
    return batch


def real_share(encoding: Encoding, length: int, windows: data.Windows) -> float:
    """Of the `length` tokens in a window, those that are no padding, by 200 windows that are always the same."""
    if isinstance(encoding, RelativeEncoding):
        return length // SENTENCE * SENTENCE / length
    rng = np.random.default_rng(0)
    real = [read_window(encoding, length, windows.draw(rng), rng)["real"] for _ in range(200)]
    return float(np.mean(real))


# -------------------------------------------------------------------------------------------------------------- loss


def token_counts(micro_batches: list[data.Batch]) -> Tensor:
    """The targets, and the tokens that are no padding, in the mean micro-batch of this step on all ranks."""
    counts = [torch.stack([(batch["targets"] != IGNORE).sum(), batch["real"].sum()]) for batch in micro_batches]
    return ranks.mean(torch.stack(counts).float().mean(0))


def language_loss(
    net: nn.Module, batch: data.Batch, counts: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss, its terms, and the load: the tokens that each expert got, (layers, E), as a mean over ranks."""
    target_count, token_count = counts
    summed_cross_entropy, logits, picked = net(batch["ids"], batch["values"], batch["targets"])
    is_real = batch["real"].view(1, -1, 1)
    scores = logits.sigmoid()
    load = ranks.mean((picked * is_real).sum(1).float())
    mean_router_prob = (scores / (scores.sum(-1, keepdim=True) + 1e-20) * is_real).sum(1) / token_count
    terms = {
        "cross_entropy": summed_cross_entropy / target_count,
        "balance": (load / load.mean(1, keepdim=True) * mean_router_prob).sum(1).mean(),  # 1 when the load is even
        "z": (logits.logsumexp(-1, keepdim=True).square() * is_real).sum(1).mean() / token_count,
    }
    loss = terms["cross_entropy"] + args.balance_weight * terms["balance"] + args.z_weight * terms["z"]
    return loss, terms, load


def variation(load: Tensor) -> Tensor:
    """The coefficient of variation of the experts' load, as a mean over layers."""
    return (load.std(1, correction=0) / load.mean(1)).mean()


# -------------------------------------------------------------------------------------------------------- generation


def next_states(model: PhysicsLM, encoding: RelativeEncoding, found: data.Batch) -> Tensor:
    """(N, 6). All the objects write their sentences together, without a wait for the device."""
    values, basis = encoding.describe(found)
    caches = [KVCache() for _ in model.layers]
    everything = torch.ones(1, SENTENCE, dtype=torch.bool, device=values.device)
    ids = [torch.full((len(values),), encoding.START, device=values.device)]
    for place in range(SENTENCE):
        hidden, _ = model.hidden(ids[-1][:, None], values[:, place, None], caches, everything[:, : place + 1])
        ids.append(median_bin(F.linear(hidden[:, -1], model.embed.weight).float()))
    return encoding.decode(found, basis, torch.stack(ids[1:], 1))


def joined(samples: list[data.Sample]) -> data.Sample:
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def gather_frame(encoding: RelativeEncoding, scene: Scene, shapes: Shapes, frames: np.ndarray) -> data.Sample:
    """Every object in the last of one or two frames. They are taken in strips, so that each has few candidates."""
    states = shapes.states(frames)
    order = frames[-1, :, 0].argsort()
    strips = []
    for objects in np.array_split(order, math.ceil(len(order) / 128)):
        before = np.zeros_like(objects)
        strips.append(encoding.gather(scene, shapes, states, before + len(frames) - 1, before, objects))
    back = order.argsort()
    return {name: rows[back] for name, rows in joined(strips).items()}


def generate_objects(model: PhysicsLM, encoding: RelativeEncoding, scenes: list[Scene], count: int) -> list[np.ndarray]:
    device = model.embed.weight.device
    at_once = 2048 if ranks.is_laptop(device) else 16384  # objects
    shapes = [Shapes(scene) for scene in scenes]
    ends = np.cumsum([len(scene.objects) for scene in scenes])
    timelines = [list(scene.states[-2:]) for scene in scenes]
    for _ in range(count):
        latest = [np.stack(frames[-2:]) for frames in timelines]
        found = joined(list(map(partial(gather_frame, encoding), scenes, shapes, latest)))
        states = []
        for first in range(0, ends[-1], at_once):
            some = {name: torch.from_numpy(rows[first : first + at_once]) for name, rows in found.items()}
            states.append(next_states(model, encoding, data.to_device(some, device)))
        for frames, state in zip(timelines, np.split(torch.cat(states).cpu().numpy(), ends)):
            frames.append(state)
    return [np.stack(frames[-count:]) for frames in timelines]


def send(writer: Writer, token: int) -> Tokens | None:
    """What the model reads next, or None if the writer has finished."""
    try:
        return writer.send(token)
    except StopIteration:
        return None


def run_writers(model: PhysicsLM, encoding: SceneEncoding, writers: list[Writer]) -> None:
    """Feed each writer the model's tokens, all in one batch, until every one has finished."""
    device = model.embed.weight.device
    prompts = [next(writer) for writer in writers]

    # Prompts are padded on the left, so that all end together. RoPE sees only distances, and does not mind.
    width = max(len(ids) for ids, _ in prompts)
    inputs = []
    for ids, values in prompts:
        padding = width - len(ids)
        inputs.append((np.pad(ids, (padding, 0)), np.pad(values, [(padding, 0), (0, 0)])))
    lengths = torch.tensor([len(ids) for ids, _ in prompts], device=device)
    is_real = torch.arange(width, device=device) >= width - lengths[:, None]  # (B, T)
    itself = torch.eye(width, dtype=torch.bool, device=device)  # padding has to attend to something
    mask = (is_real[:, None, None] | itself) & torch.ones_like(itself).tril()

    caches = [KVCache() for _ in model.layers]
    while writers:
        batch = data.collate([{"ids": ids, "values": values} for ids, values in inputs])
        hidden, _ = model.hidden(batch["ids"].to(device), batch["values"].to(device), caches, mask)
        tokens = encoding.choose(F.linear(hidden[:, -1], model.embed.weight).float()).tolist()
        replies = [send(writer, token) for writer, token in zip(writers, tokens)]
        going = [row for row, reply in enumerate(replies) if reply]
        if len(going) < len(writers):
            writers = [writers[row] for row in going]
            is_real = is_real[going]
            for cache in caches:
                cache.keep(going)
        inputs = [reply for reply in replies if reply]
        is_real = F.pad(is_real, (0, 1), value=True)
        mask = is_real[:, None, None]


@torch.no_grad()
def generate(model: PhysicsLM, encoding: Encoding, scenes: list[Scene], count: int, length: int) -> list[np.ndarray]:
    """`count` frames after each scene's last. When a context of `length` is full, it starts again from the header."""
    if isinstance(encoding, RelativeEncoding):
        return generate_objects(model, encoding, scenes, count)
    timelines = [[scene.states[-1]] for scene in scenes]
    while True:
        writers = []
        for scene, frames in zip(scenes, timelines):
            missing = count + 1 - len(frames)
            if missing:
                given, frame = encoding.cost(scene)
                room = length - given
                writers.append(encoding.write(scene, frames, min(missing, max(1, room // frame)), room))
        if not writers:
            return [np.stack(frames[1:]) for frames in timelines]
        run_writers(model, encoding, writers)


def draw_frames(scene: Scene, generated: np.ndarray, truth: np.ndarray | None = None) -> np.ndarray:
    truths: Any = itertools.repeat(None) if truth is None else truth
    return np.stack([draw_scene(scene, state, true_state) for state, true_state in zip(generated, truths)])


def continue_prompts(model: PhysicsLM, encoding: Encoding, args: Args, log: Logger, step: int) -> None:
    """Write each scene of --prompt with its next frames, as JSON Lines and as a video."""
    files = []
    for path in map(Path, args.prompt):
        files += sorted(path.rglob("[!.]*.[jJ][sS][oO][nN][lL]")) if path.is_dir() else [path]
    names = [slug(file.stem) for file in files]
    problems = []
    for index, (file, name) in enumerate(zip(files, names)):
        try:
            with open_input(file) as opened:
                scene, header, last_frame = parse_scene(opened, str(file))
            needed = SENTENCE if isinstance(encoding, RelativeEncoding) else sum(encoding.cost(scene))
            require(needed <= args.seq_len, f"{file} has {len(scene.objects)} objects, and needs --seq_len {needed}")
        except InputError as error:
            problems.append(str(error))
            continue
        with ranks.autocast(model.embed.weight.device, args.precision):
            [states] = generate(model, encoding, [scene], args.prompt_frames, args.seq_len)
        if names.count(name) > 1:
            name = f"{name}-{index}"
        first_frame = last_frame + 1 - len(scene.states)
        lines = [json.dumps(header), *frame_lines(header, np.concatenate([scene.states, states]), first_frame)]
        written = log.folder / "samples" / f"{name}.jsonl"
        write_text(written, "\n".join(lines) + "\n")
        log.sample(step, name, partial(draw_frames, scene, states), fps=30)
        say(f"continued {file}: {written}")
    require(len(problems) < len(files), "; ".join(problems) or f"--prompt {args.prompt[0]} has no .jsonl files")
    for problem in problems:
        say(f"skipped: {problem}")


# -------------------------------------------------------------------------------------------------------- evaluation


def start_and_future(window: data.Window, count: int) -> tuple[Scene, np.ndarray]:
    """A scene up to the window's first frame, and its `count` true states after that."""
    scene = window.cache.scene(window.episode)
    known = window.start + 1
    return dataclasses.replace(scene, states=scene.states[:known]), scene.states[known : known + count]


def baselines(scene: Scene, count: int) -> dict[str, np.ndarray]:
    """Positions (count, objects, 2). Ballistic steps as pymunk does, so it is exact in free flight."""
    position = scene.states[-1, :, :2]
    velocity = scene.states[-1, :, 2:4]
    k = np.arange(1, count + 1)[:, None, None]
    linear = position + velocity * k * scene.timestep
    return {
        "_copy": np.broadcast_to(position, linear.shape).astype(linear.dtype),
        "_linear": linear,
        "_ballistic": linear + scene.gravity * scene.timestep**2 * k * (k - 1) / 2,
    }


def longest_runs(windows: data.Windows, count: int) -> data.Windows:
    """Windows of a start and `count` frames more, or as many as the longest scene has."""
    count = min(count, int(windows.counts.max(initial=1)))
    return data.Windows(windows.caches, windows.stretches, count + 1)


def rollouts(
    model: PhysicsLM, encoding: Encoding, args: Args, windows: data.Windows, count: int, number: int
) -> Iterator[tuple[data.Window, Scene, np.ndarray, dict[str, np.ndarray]]]:
    """For this rank's share of `number` starts: the true future, and by their suffixes the guesses at it."""
    starts = longest_runs(windows, count)
    count = starts.span - 1
    mine = ranks.share(starts.spread(2 if args.smoke else number))
    for first in range(0, len(mine), 256):
        some = mine[first : first + 256]
        pairs = [start_and_future(window, count) for window in some]
        with ranks.autocast(model.embed.weight.device, args.precision):
            generated = generate(model, encoding, [scene for scene, _ in pairs], count, args.seq_len)
        for window, (scene, future), states in zip(some, pairs, generated):
            guesses = {"": states}
            for suffix, positions in baselines(scene, count).items():
                unchanged = np.broadcast_to(scene.states[-1, :, 2:], future[..., 2:].shape)
                guesses[suffix] = np.concatenate([positions, unchanged], -1)
            yield window, scene, future, guesses


def errors_px(guess: np.ndarray, future: np.ndarray) -> Tensor:
    """For each frame, the mean over the objects."""
    return torch.tensor(np.linalg.norm(guess[..., :2] - future[..., :2], axis=-1).mean(1))


def score_rollouts(
    scores: metrics.Averages, prefix: str, model: PhysicsLM, encoding: Encoding, args: Args, windows: data.Windows
) -> None:
    number = 32 * args.eval_batches  # not by --batch_size, so that all encodings meet the same starts
    for window, scene, future, guesses in rollouts(model, encoding, args, windows, args.horizon, number):
        for suffix, guess in guesses.items():
            errors = errors_px(guess, future)
            scores.add(f"{prefix}error_px{suffix}", errors.mean(), window.key)
            scores.add(f"type/{scene.kind}/error_px{suffix}", errors.mean())
            for ahead, error in enumerate([] if prefix else errors, 1):
                scores.add(f"horizon/{ahead}/error_px{suffix}", error)


def score_long_rollouts(
    scores: metrics.Averages, prefix: str, model: PhysicsLM, encoding: Encoding, args: Args, windows: data.Windows
) -> None:
    """Four times the frames, from a quarter of the starts."""
    number = 8 * args.eval_batches
    for window, scene, future, guesses in rollouts(model, encoding, args, windows, 4 * args.horizon, number):
        for suffix, guess in guesses.items():
            errors = errors_px(guess, future)
            scores.add(f"{prefix}error_px{suffix}", errors.mean(), window.key)
            scores.add(f"{prefix}last_error_px{suffix}", errors[-1], window.key)
        del guesses["_copy"]  # what does not move passes through nothing
        for suffix, guess in (guesses | {"_truth": future}).items():
            passes = passes_through(scene, np.concatenate([scene.states[-1:], guess]))
            scores.add(f"{prefix}pass_through{suffix}", torch.tensor(passes.mean()), window.key)


def score_loss(
    scores: metrics.Averages, prefix: str, model: PhysicsLM, encoding: Encoding, args: Args, windows: data.Windows
) -> Tensor:
    """Returns the experts' load on this rank, (layers, E)."""
    device = model.embed.weight.device
    load = torch.zeros(len(model.experts), args.n_experts)
    read = partial(read_window, encoding, args.seq_len)
    chosen = windows.spread(args.eval_batches * args.batch_size)
    for _, batch in data.eval_batches(chosen, read, args.batch_size, device):
        batch = as_tokens(encoding, batch)
        with ranks.autocast(device, args.precision):
            total, _, picked = model(batch["ids"], batch["values"], batch["targets"])
        targets = int((batch["targets"] != IGNORE).sum())
        scores.add(f"{prefix}loss", (total / targets).expand(targets))
        load += (picked * batch["real"].view(1, -1, 1)).sum(1).cpu()
    return load


@torch.no_grad()
def evaluate(
    model: PhysicsLM, encoding: Encoding, args: Args, val: data.Windows, unseen: data.Windows
) -> dict[str, float]:
    averages = metrics.Averages()
    score_rollouts(averages, "", model, encoding, args, val)
    score_long_rollouts(averages, "long/", model, encoding, args, val)
    load = score_loss(averages, "", model, encoding, args, val)
    score_rollouts(averages, "unseen/", model, encoding, args, unseen)
    score_long_rollouts(averages, "unseen/long/", model, encoding, args, unseen)
    score_loss(averages, "unseen/", model, encoding, args, unseen)
    scores = averages.result()
    load = torch.stack(ranks.gather(load)).sum(0)
    scores["router_cv"] = variation(load).item()
    scores["least_expert_share"] = (load / load.sum(1, keepdim=True)).min().item()
    return metrics.headlines_first(scores)


def rollout_video(model: PhysicsLM, encoding: Encoding, args: Args, val: data.Windows) -> np.ndarray:
    """Four held-out scenes from their starts: the generated objects in outline, over the true ones."""
    starts = longest_runs(val, 3 * args.horizon)
    count = starts.span - 1
    pairs = [start_and_future(window, count) for window in itertools.islice(itertools.cycle(starts.episodes()), 4)]
    with ranks.autocast(model.embed.weight.device, args.precision):
        generated = generate(model, encoding, [scene for scene, _ in pairs], count, args.seq_len)
    clips = [draw_frames(scene, states, future) for (scene, future), states in zip(pairs, generated)]
    return video.labelled(video.side_by_side(np.stack(clips, 1)), [["filled: the truth; outlines: the model"]])


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "router")  # matrices with such names get AdamW, not Muon


def main() -> int:
    args = parse_args()
    device = hardware.set_up(args)
    sources = [] if args.prompt else data.open_sources(args, args.data, needs=NEEDS)  # a prompt needs no other data

    # The run's folder, and the checkpoint to continue from. What does not fit is refused before any long work.
    folder = RunFolder(args)
    saved = folder.load(device)
    if saved:
        resume.check_flags(saved, args, KIND, NETWORK_FLAGS, DATA_FLAGS)
    identity = resume.Identity(saved, args)
    identity.record_sources(sources)
    step = saved.step if saved else 0
    progress = saved.progress if saved else Progress()

    # Data
    caches = [data.SceneCache(source, args).prepare() for source in sources]
    identity.record_caches(caches)
    if args.cache_only:
        ranks.disconnect()
        return 0
    encoding, vocabulary = open_encoding(args, saved, caches)
    identity.record("encoding", encoding.identity)
    if not args.prompt:
        train, val, unseen = choose_windows(caches, encoding, args)
        if not (saved or args.real_share or args.smoke or "max_steps" in args.given):  # padding is not in the budget
            args.real_share = real_share(encoding, args.seq_len, train)
            args.max_steps = steps_for_budget(args)

    # Model and optimizer
    ranks.seed(device, args.seed)
    features = encoding.features if isinstance(encoding, RelativeEncoding) else 0
    model = PhysicsLM(args, not isinstance(encoding, TextEncoding), features).to(device)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = NanGuard(args.precision)
    if saved:
        checkpoints.load_weights(model, saved.model, "the checkpoint")
        optimizer.load_state_dict(saved.optimizer)
        guard.load_state_dict(saved.guard)
    elif args.init:
        resume.initialize(model, args, KIND, NETWORK_FLAGS, identity)
    del saved  # it is as large as the model and the optimizer together

    # Logs
    facts = summary.introduce(KIND, model, args, device)
    facts["active_parameters"] = model.active_parameters()
    say(f"{model.active_parameters():,} parameters are active for a token")
    folder.begin(step, progress.evaluated)
    log = Logger(args, folder.path, progress.id)
    if args.prompt:
        with evaluating(model):
            ranks.on_first(partial(continue_prompts, model, encoding, args, log, step))
        return summary.finish(log, step, progress, StopRequest(0), "", facts)

    batches = data.Batches(lambda rng: read_window(encoding, args.seq_len, train.draw(rng), rng), args, device, step)
    meter = Meter(args, step, progress, "tokens", per_window=args.seq_len)
    with evaluating(model):
        example = as_tokens(encoding, batches.example())
        forward = partial(model, example["ids"], example["values"], example["targets"])
        meter.seconds_at_peak = hardware.seconds_at_peak(forward, args, device)
    stop = StopRequest(args.max_wall_hours)

    if args.compile:
        for layer in model.layers:  # one by one, so that they share their code
            layer.compile(dynamic=False)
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
            extra={"vocabulary": vocabulary},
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
                    scores = evaluate(model, encoding, args, val, unseen)
                    log.sample(step, "scenes", partial(rollout_video, model, encoding, args, val), fps=20)
                log.scores(step, scores, is_last)
                is_best = progress.record(step, scores, -scores["loss"])
            if (save_due or is_best) and not args.eval_only:
                log.checkpoint(folder.save(checkpoint(), is_best, is_last))
            if is_last:
                break

            # Forward and backward, one micro-batch at a time
            meter.start_step()
            guard.remember_buffers(model)
            lr = cosine(step, args)
            optimizer.set_lr(lr)
            stats = metrics.StepStats()
            micro_batches = [as_tokens(encoding, batch) for batch in next(batches)]
            counts = token_counts(micro_batches)
            stats.add({"real_share": counts[1] / (args.batch_size * args.seq_len)})
            loads = []
            for micro, batch in enumerate(micro_batches):
                ranks.seed(device, args.seed, step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        loss, terms, load = language_loss(net, batch, counts, args)
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss} | terms | {"router_cv": variation(load)})
                loads.append(load)

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = stats.mean_over_ranks(stop.votes())  # the step's one wait for the device
            stop.count_votes(row)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
                model.rebalance(torch.stack(loads).sum(0), args.bias_rate)
            else:
                guard.undo_bad_step(model, row)
                say(f"step {step + 1} skipped: {guard.culprits}")
            optimizer.zero_grad()
            step += 1

            meter.end_step(row["loss"], batches.waited, row["real_share"])
            if guard.bad_steps > args.nan_cap:
                break
            if every(args.log_every, step) or step == args.max_steps:
                log.row(step, row | {"lr": lr} | guard.report() | meter.rates())
    except Exception:
        if guard.abandon_step(model):
            folder.rescue(checkpoint())
        raise

    meter.close()
    facts["tokens_seen"] = progress.units
    facts["best_loss"] = None if progress.best is None else -progress.best
    return summary.finish(log, step, progress, stop, guard.divergence(args.nan_cap), facts)


if __name__ == "__main__":
    run_main(main)
