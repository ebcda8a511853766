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
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import (
    IGNORE,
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
    "num_workers":  (1,         4,             2),
    "seq_len":      (48,        512,           1024),
    "d_model":      (96,        384,           640),
    "depth":        (3,         8,             14),
    "n_heads":      (2,         6,             10),
    "n_kv_heads":   (1,         2,             2),
    "head_dim":     (32,        64,            64),
    "n_experts":    (4,         8,             8),
    "d_expert":     (96,        512,           1024),
    "eval_every":   (0,         2000,          5000),
    "eval_batches": (16,        8,             32),
    "save_every":   (500,       2000,          10_000),
}
# A checkpoint is used only with the values of these that it was trained with.
NETWORK_FLAGS = (
    "vocab", "d_model", "depth", "dense_layers", "n_heads", "n_kv_heads", "head_dim", "n_experts", "top_k", "d_expert",
)
# fmt: on
DATA_FLAGS = ("holdout_types",)  # a resumed run cannot change these either
HELD_OUT = ["pong", "bowling", "ramp_roll", "angry_birds", "hourglass", "newtons_cradle"]


def encoding_or_path(text: str) -> str:
    return text if text in ("numeric", "bpe") else flags.path(text)


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    parser.set_defaults(data=["world:physics"], max_steps=0)

    group = parser.add_argument_group("data")
    group.add_argument("--token_budget", type=integer(1), help="sets the steps, if --max_steps is 0")
    group.add_argument("--seq_len", type=integer(8), help="context, in tokens; for text, by default at least 512")
    group.add_argument("--holdout_types", nargs="*", default=HELD_OUT, help="scene types that are never trained on")
    group.add_argument("--tokenizer", type=encoding_or_path, default="numeric", help="or bpe, or a tokenizer.json")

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
    group.add_argument("--horizon", type=integer(1), default=15, help="frames that an evaluation generates")
    group.add_argument("--prompt", nargs="+", type=flags.path, default=[], help="with --eval_only: scenes to continue")
    group.add_argument("--prompt_frames", type=integer(1), default=60, help="by this many frames")

    aliases.add_reference_flags(parser, KIND)
    args = flags.parse(parser, argv, __file__, KIND, PRESETS)
    aliases.apply_reference_flags(args, KIND)

    if args.tokenizer != "numeric":  # text needs a longer context, and keeps the tokens in a batch
        seq_len = max(args.seq_len, 512)
        args.prefer(seq_len=seq_len, batch_size=max(1, args.batch_size * args.seq_len // seq_len))
    if args.smoke:
        files = 1 if args.data[0].startswith("world:") else 100  # a built-in world's file has 100 scenes
        args.prefer(max_episodes=files, horizon=2, prompt_frames=4)
    new_budget = "token_budget" in args.given and "max_steps" not in args.given and not args.smoke
    if new_budget or not args.max_steps:
        tokens_a_step = args.batch_size * args.grad_accum * ranks.size() * args.seq_len
        args.max_steps = math.ceil(args.token_budget / tokens_a_step)
    check_args(args)
    return args


def check_args(args: Args) -> None:
    require(args.top_k <= args.n_experts, "--top_k is above --n_experts")
    require(args.dense_layers < args.depth, "--dense_layers leaves no layer for the experts: raise --depth")
    require(args.n_heads % args.n_kv_heads == 0, "--n_heads must be a multiple of --n_kv_heads")
    require(args.d_model % 8 == 0 and args.d_expert % 8 == 0, "--d_model and --d_expert must be multiples of 8")
    require(args.head_dim % 4 == 0, "--head_dim must be a multiple of 4")
    require(args.eval_only or not args.prompt, "--prompt needs --eval_only")
    for path in args.prompt:
        require(Path(path).exists(), f"{path} does not exist")
    if args.tokenizer not in ("numeric", "bpe") and not args.eval_only:
        require(Path(args.tokenizer).exists(), f"{args.tokenizer} does not exist")


# ----------------------------------------------------------------------------------------------------------- network
# B sequences of T tokens, or N tokens in all, of D channels. A layer has E routed experts.

VALUES = 16  # numbers that a token carries beside its id
OCTAVES = 7  # frequencies at which the model sees each of them


class KVCache:
    """One layer's keys and values so far, (B, heads, T, head_dim)."""

    def __init__(self) -> None:
        self.length = 0

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.k: Tensor = torch.cat([self.k, k], 2) if self.length else k
        self.v: Tensor = torch.cat([self.v, v], 2) if self.length else v
        self.length = self.k.shape[2]
        return self.k, self.v

    def keep(self, sequences: list[int]) -> None:
        self.k = self.k[sequences]
        self.v = self.v[sequences]


class Routing(NamedTuple):
    logits: Tensor  # (N, E)
    picked: Tensor  # (N, E): 1 for the experts that a token went to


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
    def __init__(self, args: Args, numeric: bool) -> None:
        super().__init__()
        width = args.d_model
        self.head_dim = args.head_dim
        self.recompute = args.grad_checkpoint
        self.embed = nn.Embedding(args.vocab, width)
        self.value_embed = Linear(VALUES * (1 + 2 * OCTAVES), width, bias=False) if numeric else None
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
        if self.value_embed:
            phases = (values[..., None] * 2 ** torch.arange(1, OCTAVES + 1, device=x.device)).flatten(2)
            x = x + self.value_embed(torch.cat([values, phases.sin() / 4, phases.cos() / 4], -1))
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
# `encode` gives a scene's header and frames as ids, the values that each id carries, and where the loss begins.
# `write` is the same sequence as a coroutine: it yields what the model reads, and is sent the model's next token.
# sources/scenes.py lists the columns of a scene's tables. A state is x, y, vx, vy, angle and spin.

Tokens = tuple[np.ndarray, np.ndarray]  # ids (T,) and values (T, VALUES)
Writer = Generator[Tokens, int, None]
BINS = 401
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
        """The median bin. A bounce spreads its chance over many, so the likeliest one is often no bounce."""
        return (logits[:, :BINS].softmax(-1).cumsum(-1) < 0.5).sum(-1)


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


Encoding = NumericEncoding | TextEncoding


def open_encoding(args: Args, saved: Checkpoint | None, caches: list[Any]) -> tuple[Encoding, str]:
    """The encoding, and for text its tokenizer's definition, which travels in the checkpoint."""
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
    needed = np.array([sum(encoding.cost(caches[dataset].scene(index))) for dataset, index, _, _ in everything])
    fits = needed <= args.seq_len
    require((fits & ~unseen).any(), f"no scene fits the context: the smallest needs --seq_len {needed[~unseen].min()}")
    if not fits.all():
        say(f"{(~fits).sum()} of {len(fits)} scenes are too large for the context; all fit --seq_len {needed.max()}")
    train, val = data.split(caches, 2, fits & ~unseen)
    return train, val, data.Windows(caches, everything[fits & unseen], 2)


def read_window(encoding: Encoding, length: int, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """The header, then as many frames as fit, padded to `length` tokens."""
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


def send(writer: Writer, token: int) -> Tokens | None:
    """What the model reads next, or None if the writer has finished."""
    try:
        return writer.send(token)
    except StopIteration:
        return None


def run_writers(model: PhysicsLM, encoding: Encoding, writers: list[Writer]) -> None:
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
            needed = sum(encoding.cost(scene))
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


def score_rollouts(
    scores: metrics.Averages, prefix: str, model: PhysicsLM, encoding: Encoding, args: Args, windows: data.Windows
) -> None:
    starts = longest_runs(windows, args.horizon)
    count = starts.span - 1
    # Their number does not depend on --batch_size, so that the two encodings meet the same starts.
    mine = ranks.share(starts.spread(2 if args.smoke else 32 * args.eval_batches))
    for first in range(0, len(mine), 256):
        some = mine[first : first + 256]
        pairs = [start_and_future(window, count) for window in some]
        with ranks.autocast(model.embed.weight.device, args.precision):
            generated = generate(model, encoding, [scene for scene, _ in pairs], count, args.seq_len)
        for window, (scene, future), states in zip(some, pairs, generated):
            guesses = {"": states[..., :2]} | baselines(scene, count)
            for suffix, positions in guesses.items():
                errors = torch.tensor(np.linalg.norm(positions - future[..., :2], axis=-1).mean(1))  # by frame
                scores.add(f"{prefix}error_px{suffix}", errors.mean(), window.key)
                if not prefix and not suffix:
                    scores.add(f"type/{scene.kind}/error_px", errors.mean())
                for ahead, error in enumerate([] if prefix else errors, 1):
                    scores.add(f"horizon/{ahead}/error_px{suffix}", error)


def score_loss(
    scores: metrics.Averages, prefix: str, model: PhysicsLM, encoding: Encoding, args: Args, windows: data.Windows
) -> Tensor:
    """Returns the experts' load on this rank, (layers, E)."""
    device = model.embed.weight.device
    load = torch.zeros(len(model.experts), args.n_experts)
    read = partial(read_window, encoding, args.seq_len)
    chosen = windows.spread(args.eval_batches * args.batch_size)
    for _, batch in data.eval_batches(chosen, read, args.batch_size, device):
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
    load = score_loss(averages, "", model, encoding, args, val)
    score_rollouts(averages, "unseen/", model, encoding, args, unseen)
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
    return video.side_by_side(np.stack(clips, 1))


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

    # Model and optimizer
    ranks.seed(device, args.seed)
    model = PhysicsLM(args, numeric=args.tokenizer == "numeric").to(device)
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

    train, val, unseen = choose_windows(caches, encoding, args)
    batches = data.Batches(lambda rng: read_window(encoding, args.seq_len, train.draw(rng), rng), args, device, step)
    meter = Meter(args, step, progress, "tokens", per_window=args.seq_len)
    with evaluating(model):
        example = batches.example()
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
            micro_batches = next(batches)
            counts = token_counts(micro_batches)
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
    facts["tokens_seen"] = progress.units
    facts["best_loss"] = None if progress.best is None else -progress.best
    return summary.finish(log, step, progress, stop, guard.divergence(args.nan_cap), facts)


if __name__ == "__main__":
    run_main(main)
