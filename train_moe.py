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
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import IGNORE, Linear, RMSNorm, SwiGLU, fused_cross_entropy, rope, rope_angles, run_layer, zeroed
from optim import Guard, MuonAdamW, cosine
from sources.physics import draw_scene
from sources.scenes import Scene, frame_lines, parse_scene
from support import cpu, flags, metrics, ranks, video
from support.errors import InputError, first_line, import_extra, require, run_main
from support.files import digest, open_input, read_json, slug, write_text
from support.flags import Args, Preset
from support.logs import say
from support.run import Run

# ------------------------------------------------------------------------------------------------------------- flags

HELD_OUT = ["pong", "bowling", "ramp_roll", "angry_birds", "hourglass", "newtons_cradle"]


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.Flags(
        __file__,
        __doc__,
        data=["world:physics"],
        max_steps=0,
        batch_size=Preset(32, 64, 8),
        lr=Preset(6e-3, 2e-3, 6e-4),
        min_lr_ratio=Preset(0.02, 0.05, 0.05),
        warmup_steps=Preset(30, 300, 500),
        eval_batches=Preset(16, 8, 32),
        num_workers=Preset(1, 4, 2),
    )
    flag = parser.flag
    parser.section("data")
    flag("token_budget", Preset(3_500_000, 1_000_000_000, 2_500_000_000), "sets the steps, if --max_steps is 0", low=1)
    flag("seq_len", Preset(48, 512, 1024), "context, in tokens; for text, by default at least 512", low=8)
    flag("holdout_types", HELD_OUT, "scene types that are never trained on", nargs="*", fixed=True)
    kinds = ("numeric", "bpe")
    flag(
        "tokenizer",
        "numeric",
        "or text: bpe to train one, or a tokenizer.json",
        type=lambda s: s if s in kinds else flags.path(s),
    )
    flag("shuffle_buffer", 0, "accepted, with no effect: windows are drawn from all the scenes")
    parser.section("network")
    flag("vocab", 512, "tied embeddings", low=NumericEncoding.size)
    flag("d_model", Preset(96, 384, 640), "width of a token", low=8)
    flag("depth", Preset(3, 8, 14), "layers", low=1)
    flag("dense_layers", 1, "the first layers have no experts")
    flag("n_heads", Preset(2, 6, 10), "query heads", low=1)
    flag("n_kv_heads", Preset(1, 2, 2), "key and value heads", low=1)
    flag("head_dim", Preset(32, 64, 64), "width of a head; RoPE turns half of it", low=4)
    flag("n_experts", Preset(4, 8, 8), "routed experts in a layer, beside one shared", low=1)
    flag("top_k", 2, "routed experts for a token", low=1)
    flag("d_expert", Preset(96, 512, 1024), "hidden width of an expert, and of a dense layer", low=8)
    parser.section("loss")
    flag("balance_weight", 1e-3, "weight of the load-balancing loss")
    flag("z_weight", 1e-3, "weight of the router's z-loss")
    flag("bias_rate", 1e-3, "how far a router's bias moves toward balance in a step")
    parser.section("outputs")
    flag("horizon", 15, "frames that an evaluation generates", low=1)
    flag("prompt", [], "with --eval_only: continue these scene files, or folders of them", nargs="+", type=flags.path)
    flag("prompt_frames", 60, "by this many frames", low=1)
    parser.alias(lr="peak_lr", warmup_steps="warmup", save_every="ckpt_every", seed="data_seed")
    args = parser.parse(argv)

    if args.tokenizer != "numeric":
        args.prefer(
            seq_len=max(args.seq_len, 512), batch_size=max(1, args.batch_size * args.seq_len // max(args.seq_len, 512))
        )
    if args.smoke:
        args.prefer(max_episodes=1 if args.data[0].startswith("world:") else 100, horizon=2, prompt_frames=4)
    args.max_steps = args.max_steps or math.ceil(args.token_budget / step_tokens(args))
    if args.shuffle_buffer:
        say("--shuffle_buffer has no effect here")
    require(args.top_k <= args.n_experts, "--top_k is above --n_experts")
    require(args.dense_layers < args.depth, "--dense_layers leaves no layer for the experts: raise --depth")
    require(args.n_heads % args.n_kv_heads == 0, "--n_heads must be a multiple of --n_kv_heads")
    require(
        args.d_model % 8 == args.d_expert % 8 == args.head_dim % 4 == 0,
        "--d_model and --d_expert must be 8 × n, and --head_dim 4 × n",
    )
    require(args.eval_only or not args.prompt, "--prompt needs --eval_only")
    for path in [*args.prompt, *[args.tokenizer] * (args.tokenizer not in kinds and not args.eval_only)]:
        require(Path(path).exists(), f"{path} does not exist")
    return args


def step_tokens(args: Args) -> int:
    return args.batch_size * args.grad_accum * ranks.size() * args.seq_len


# ----------------------------------------------------------------------------------------------------------- network

VALUES, OCTAVES = 16, 7  # numbers that a token carries, and frequencies at which the model sees each
Cache = list[Tensor]  # one layer's keys and values so far


class Attention(nn.Module):
    """Grouped queries, QK-norm, and RoPE on half of each head."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.heads = [args.n_heads, args.n_kv_heads, args.n_kv_heads]
        self.qkv = Linear(args.d_model, sum(self.heads) * args.head_dim, bias=False)
        self.out = zeroed(Linear(args.n_heads * args.head_dim, args.d_model, bias=False))
        self.q_norm, self.k_norm = RMSNorm(args.head_dim), RMSNorm(args.head_dim)

    def forward(self, x: Tensor, angles: Tensor, cache: Cache | None, mask: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)  # (B, T, heads, head_dim)
        q, k, v = (y.transpose(1, 2) for y in (rope(self.q_norm(q), angles), rope(self.k_norm(k), angles), v))
        if cache is not None:
            k, v = cache[:] = [torch.cat(pair, 2) for pair in zip(cache, (k, v))] or [k, v]
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    """Sigmoid routing with a balancing bias (DeepSeek-V3, arXiv 2412.19437). No token is ever dropped."""

    bias: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        count, width, hidden, self.top_k = args.n_experts, args.d_model, args.d_expert, args.top_k
        self.router = nn.Parameter(torch.randn(count, width) * 0.02)
        self.register_buffer("bias", torch.zeros(count))
        self.fc_in = nn.Parameter(torch.randn(count, 2 * hidden, width) / math.sqrt(3 * width))  # value, then gate
        self.fc_out = nn.Parameter(torch.randn(count, width, hidden) / math.sqrt(3 * hidden))
        self.shared = SwiGLU(width, hidden)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens (N, D) → outputs, the router's logits (N, E), and which experts were picked (N, E)."""
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.router)
        scores = logits.sigmoid()
        chosen = (scores + self.bias).topk(self.top_k).indices  # the bias sways the choice, but not the weights
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        picked = torch.zeros_like(logits, dtype=torch.long).scatter_(1, chosen, 1)

        # Sort the (token, expert) pairs by expert: a pair's row is its expert's first, plus its place in the queue.
        multiple = cpu.group_multiple(x)
        counts = (picked.sum(0) + multiple - 1) // multiple * multiple
        rows = (counts.cumsum(0) - counts + picked.T.contiguous().cumsum(1).T - 1).gather(1, chosen).flatten()
        tokens = torch.arange(len(rows), device=x.device) // self.top_k
        order = rows.new_zeros(int(counts.sum()) if multiple > 1 else len(rows)).scatter_(0, rows, tokens)
        value, gate = cpu.grouped_linear(x.index_select(0, order), self.fc_in, counts).chunk(2, -1)
        outputs = cpu.grouped_linear(value * F.silu(gate), self.fc_out, counts).index_select(0, rows)
        y = self.shared(x)
        for output, weight in zip(outputs.unflatten(0, chosen.shape).unbind(1), weights.to(y.dtype).unbind(1)):
            y = y.addcmul(output, weight[:, None])
        return y, logits, picked


class Layer(nn.Module):
    def __init__(self, args: Args, dense: bool) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = RMSNorm(args.d_model), Attention(args), RMSNorm(args.d_model)
        self.mlp = SwiGLU(args.d_model, args.d_expert) if dense else Experts(args)

    def forward(self, x: Tensor, angles: Tensor, cache: Cache | None, mask: Tensor | None) -> list[Tensor]:
        x = x + self.attention(self.norm1(x), angles, cache, mask)
        y = self.mlp(self.norm2(x).flatten(0, 1))
        y, *routing = y if isinstance(y, tuple) else (y,)
        return [x + y.view_as(x), *routing]


class PhysicsLM(nn.Module):
    def __init__(self, args: Args, numeric: bool) -> None:
        super().__init__()
        self.embed, self.head_dim, self.recompute = (
            nn.Embedding(args.vocab, args.d_model),
            args.head_dim,
            args.grad_checkpoint,
        )
        self.value_embed = Linear(VALUES * (1 + 2 * OCTAVES), args.d_model, bias=False) if numeric else None
        self.layers = nn.ModuleList(Layer(args, index < args.dense_layers) for index in range(args.depth))
        self.experts = [module for module in self.modules() if isinstance(module, Experts)]
        self.norm = RMSNorm(args.d_model)
        with torch.no_grad():
            if numeric:  # neighbouring bins start alike, so that what one learns helps the next
                waves = torch.arange(BINS)[:, None] * torch.logspace(-2, 0.3, args.d_model) * torch.rand(args.d_model)
                self.embed.weight[:BINS] = math.sqrt(2) * (waves + math.tau * torch.rand(args.d_model)).sin()
            self.embed.weight /= math.sqrt(args.d_model)

    def hidden(
        self, ids: Tensor, values: Tensor, caches: list[Cache] | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """Final states (B, T, D), and each expert layer's routing. With `caches`, `mask` says what each token sees."""
        x, start = self.embed(ids), caches[0][0].shape[2] if caches and caches[0] else 0
        if self.value_embed:
            phases = (values[..., None] * 2 ** torch.arange(1, OCTAVES + 1, device=x.device)).flatten(2)
            x = x + self.value_embed(torch.cat([values, phases.sin() / 4, phases.cos() / 4], -1))
        angles = rope_angles(torch.arange(start, start + ids.shape[1], device=x.device), self.head_dim // 2)[:, None]
        routings = []
        for index, layer in enumerate(self.layers):
            x, *routing = run_layer(layer, self.recompute, x, angles, caches[index] if caches else None, mask)
            routings += [routing] * bool(routing)
        return self.norm(x), routings

    def forward(self, ids: Tensor, values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The summed cross-entropy, and the routers' logits and picks, (layers, tokens, experts)."""
        x, routings = self.hidden(ids, values)
        logits, picked = (torch.stack(parts) for parts in zip(*routings))
        return fused_cross_entropy(x, self.embed.weight, targets), logits, picked

    def rebalance(self, load: Tensor, rate: float) -> None:
        for experts, shares in zip(self.experts, load):
            experts.bias += rate * (shares.mean() - shares).sign()

    def active_parameters(self) -> int:
        idle = sum((e.fc_in[0].numel() + e.fc_out[0].numel()) * (len(e.bias) - e.top_k) for e in self.experts)
        return sum(parameter.numel() for parameter in self.parameters()) - idle


# --------------------------------------------------------------------------------------------------------- encodings
# `encode` gives a scene's header and frames as ids, the values that each id carries, and where the loss begins.
# `write` is the same sequence as a coroutine: it yields what the model reads, and is sent the model's next token.

Tokens = tuple[np.ndarray, np.ndarray]
Writer = Generator[Tokens, int, None]
BINS, MU = 401, 1000.0


class NumericEncoding:
    """Three tokens an object a frame: the changes in vx, vy and spin, in μ-law bins. Positions are their running sums.

    Each input also carries the numbers of the object that is written next, all computed from what came before.
    """

    GRAVITY, STATIC, JOINT, OBJECT, PAD, size = BINS, BINS + 1, BINS + 3, BINS + 6, BINS + 8, BINS + 9
    RANGE = np.array([2500, 2500, 100], np.float32)  # largest changes: px/s, px/s, rad/s
    VELOCITY, PLACE = [2, 3, 5], [0, 1, 4]
    identity = "numeric"

    def to_bins(self, change: np.ndarray) -> np.ndarray:
        squeezed = np.sign(change) * np.log1p(MU * np.minimum(np.abs(change) / self.RANGE, 1)) / math.log1p(MU)
        return np.rint(squeezed * (BINS // 2)).astype(np.int64) + BINS // 2

    def to_change(self, token: int, part: int) -> float:
        squeezed = token / (BINS // 2) - 1
        return math.copysign(self.RANGE[part] * math.expm1(abs(squeezed) * math.log1p(MU)) / MU, squeezed)

    def moved(self, scene: Scene, states: np.ndarray) -> np.ndarray:
        """A frame later, at the same velocities. This sum is all that decoding knows of physics."""
        states = states.copy()
        states[..., self.PLACE] += scene.world[2] * states[..., self.VELOCITY]
        return states

    def describe(self, scene: Scene, states: np.ndarray, part: Any = 0) -> np.ndarray:
        """(..., N, VALUES): unrotated bounding box, motion, material, gravity, index, and which token comes next."""
        values = np.empty((*states.shape[:-1], VALUES), np.float32)
        centre, half = states[..., :2] - np.array([400, 300], np.float32), scene.objects[:, 1:3] / 2
        values[..., 0:2], values[..., 2:4] = (centre - half) / 400, (centre + half) / 400
        values[..., 4:7] = states[..., self.VELOCITY] / np.array([800, 800, 40], np.float32)
        values[..., 7], values[..., 8] = np.sin(2 * states[..., 4]) * scene.objects[:, 0] / 4, scene.objects[:, 0] / 2
        values[..., 9], values[..., 10:12] = np.log(scene.objects[:, 3]) / 16, scene.objects[:, 4:] / 2
        values[..., 12:14], values[..., 14], values[..., 15] = scene.world[:2] / 2000, np.arange(len(half)) / 16, part
        return values.clip(-4, 4)

    def header(self, scene: Scene, state: np.ndarray) -> Tokens:
        statics, joints = scene.statics, scene.joints
        ids = np.concatenate(
            [[self.GRAVITY], self.STATIC + statics[:, 0], self.JOINT + joints[:, 0], self.OBJECT + scene.objects[:, 0]]
        )
        values, first_joint = np.zeros((len(ids), VALUES), np.float32), 1 + len(statics)
        values[0, 11:14] = scene.world[2] * 10, *scene.world[:2] / 2000
        values[1:first_joint, :4], values[1:first_joint, 10:12] = (
            statics[:, 1:5] / 400 - (1, 0.75, 1, 0.75),
            statics[:, 5:] / 2,
        )
        values[first_joint : -len(state), :4] = joints[:, 3:] / 400 - (1, 0.75, 0, 0)
        values[first_joint : -len(state), 13:15] = joints[:, 1:3] / 16
        values[-len(state) :] = self.describe(scene, self.moved(scene, state), -1)
        return ids.astype(np.int64), values

    def cost(self, scene: Scene) -> tuple[int, int]:
        """Tokens before the first generated one, and in a frame."""
        return 2 + len(scene.statics) + len(scene.joints) + len(scene.objects), 3 * len(scene.objects)

    def encode(self, scene: Scene, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        bins = self.to_bins(np.diff(states[..., self.VELOCITY], axis=0))  # (T − 1, N, 3)
        known = np.stack([self.moved(scene, states[:-1])] * 3)  # before each of an object's three tokens
        known[1:, ..., 2], known[2:, ..., 3] = states[1:, :, 2], states[1:, :, 3]
        values = self.describe(scene, known, np.arange(3)[:, None, None]).transpose(1, 2, 0, 3).reshape(-1, VALUES)
        ids, carried = self.header(scene, states[0])
        return np.concatenate([ids, [self.PAD], bins.ravel()]), np.concatenate([carried, values]), len(ids) + 1

    def write(self, scene: Scene, frames: list[np.ndarray], count: int, room: int) -> Writer:
        (ids, values), token = self.header(scene, frames[-1]), self.PAD
        for _ in range(count):
            state = self.moved(scene, frames[-1])
            for index, part in itertools.product(range(len(state)), range(3)):
                token = yield np.append(ids, token), np.vstack([values, self.describe(scene, state, part)[index]])
                state[index, self.VELOCITY[part]] += self.to_change(token, part)
                ids, values = ids[:0], values[:0]
            frames.append(state)

    def choose(self, logits: Tensor) -> Tensor:
        """The median bin. A bounce spreads its chance over many, so the likeliest one is often no bounce."""
        return (logits[:, :BINS].softmax(-1).cumsum(-1) < 0.5).sum(-1)


class TextEncoding:
    """The reference's way: decimal text through BPE. Unlike the reference's, the header has sizes and materials."""

    NUMBER = r"(-?\d{1,6}\.\d+)"
    LINE = re.compile(rf"obj_(\d+): pos=\({NUMBER}, {NUMBER}\), vel=\({NUMBER}, {NUMBER}\), a={NUMBER}, av={NUMBER}\n")
    PAD = 0

    def __init__(self, definition: str) -> None:
        self.bpe, self.identity = (
            import_extra("tokenizers").Tokenizer.from_str(definition),
            f"text {digest(definition)}",
        )
        self.size = self.bpe.get_vocab_size()

    @classmethod
    def train(cls, scenes: Sequence[Scene], size: int) -> str:
        tokenizers = import_extra("tokenizers")
        bpe, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
        lines = tokenizers.pre_tokenizers.Split("\n", "merged_with_previous")
        digits = tokenizers.pre_tokenizers.Digits()
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [lines, digits, level(add_prefix_space=False, use_regex=False)]
        )
        bpe.decoder = tokenizers.decoders.ByteLevel()
        texts = [cls.header(scene) + "".join(map(cls.frame, scene.states[::20])) for scene in scenes]
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=level.alphabet(), show_progress=False
        )
        bpe.train_from_iterator(texts, trainer)
        return bpe.to_str()

    @staticmethod
    def header(scene: Scene) -> str:
        tables = {"World": scene.world[None], "Static": scene.statics, "Joint": scene.joints, "Object": scene.objects}
        return "".join(
            f"{name}: {' '.join(f'{x:.3g}' for x in row)}\n" for name, rows in tables.items() for row in rows.tolist()
        )

    @staticmethod
    def frame(state: np.ndarray) -> str:
        line = "obj_{}: pos=({:.1f}, {:.1f}), vel=({:.1f}, {:.1f}), a={:.2f}, av={:.2f}\n"
        return "Frame:\n" + "".join(line.format(index, *row) for index, row in enumerate(state.tolist()))

    def ids(self, text: str) -> np.ndarray:
        return np.array(self.bpe.encode(text, add_special_tokens=False).ids, dtype=np.int64)

    def cost(self, scene: Scene) -> tuple[int, int]:
        frame = len(self.ids(self.frame(scene.states[-1]))) + 4 * len(scene.objects)  # numbers can grow
        return len(self.ids(self.header(scene))) + frame, frame

    def encode(self, scene: Scene, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        given = self.ids(self.header(scene) + self.frame(states[0]))
        ids = np.concatenate([given, self.ids("".join(map(self.frame, states[1:])))])
        return ids, np.zeros((len(ids), 0), np.float32), len(given)

    def write(self, scene: Scene, frames: list[np.ndarray], count: int, room: int) -> Writer:
        """Text is not constrained. An object whose line does not parse stays as it was."""
        ids, lines = self.encode(scene, frames[-1][None])[0], 0
        written: list[int] = []
        while len(written) < max(room, 1) and lines < count * (1 + len(scene.objects)):
            written.append((yield ids, np.zeros((len(ids), 0), np.float32)))
            ids, lines = np.array(written[-1:]), lines + self.bpe.decode(written[-1:]).count("\n")
        texts = self.bpe.decode(written).split("Frame:")[1:]
        for text in (texts + [""] * count)[:count]:
            frames.append(frames[-1].copy())
            for index, *numbers in self.LINE.findall(text):
                frames[-1][int(index[:6]) : int(index[:6]) + 1] = np.array(numbers, np.float32)

    def choose(self, logits: Tensor) -> Tensor:
        return logits[:, : self.size].argmax(-1)


Encoding = NumericEncoding | TextEncoding


def open_encoding(args: Args, saved: dict[str, Any], scenes: Sequence[Scene]) -> tuple[Encoding, str]:
    """The encoding, and for text its tokenizer's definition, which travels in the checkpoint."""
    if args.tokenizer == "numeric":
        return NumericEncoding(), ""
    if (
        saved.get("vocabulary")
        and saved["args"]["tokenizer"] == args.tokenizer
        and (args.eval_only or args.tokenizer == "bpe")
    ):
        definition = saved["vocabulary"]
    elif args.tokenizer == "bpe":
        definition = ranks.on_first(lambda: TextEncoding.train(scenes, args.vocab))
    else:
        definition = json.dumps(read_json(Path(args.tokenizer)))
    import_extra("tokenizers")
    try:
        encoding = TextEncoding(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"--tokenizer {args.tokenizer} is not a tokenizer.json: {first_line(error)}") from error
    require(encoding.size <= args.vocab, f"--tokenizer has {encoding.size} entries: give --vocab {encoding.size}")
    return encoding, definition


def read_window(encoding: Encoding, length: int, window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
    """The header, then as many frames as fit."""
    scene = window.cache.scene(window.episode)
    given, frame = encoding.cost(scene)
    end = min(window.end, window.start + 2 + (length - given) // frame)
    ids, values, first = encoding.encode(scene, scene.states[window.start : end])
    targets = np.full(length, IGNORE)
    targets[first - 1 : len(ids) - 1] = ids[first : length + 1]
    inputs, values = data.pad_to(ids[:-1][:length], length), data.pad_to(values[:length], length, values.shape[1])
    return {"ids": inputs, "values": values, "targets": targets, "real": np.arange(length) < len(ids) - 1}


# -------------------------------------------------------------------------------------------------------------- loss


def token_counts(micros: list[data.Batch]) -> Tensor:
    """Targets, and tokens that are no padding, in the mean micro-batch of this step on all ranks."""
    counts = [torch.stack([(batch["targets"] != IGNORE).sum(), batch["real"].sum()]) for batch in micros]
    return ranks.mean(torch.stack(counts).float().mean(0))


def language_loss(
    net: nn.Module, batch: data.Batch, counts: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The loss, its terms, and the tokens that each expert got, (layers, experts), as a mean over ranks."""
    total, logits, picked = net(batch["ids"], batch["values"], batch["targets"])
    real, scores = batch["real"].view(1, -1, 1), logits.sigmoid()
    load = ranks.mean((picked * real).sum(1).float())
    liking = (scores / (scores.sum(-1, keepdim=True) + 1e-20) * real).sum(1) / counts[1]
    terms = {"cross_entropy": total / counts[0]}
    terms["balance"] = (load / load.mean(1, keepdim=True) * liking).sum(1).mean()  # 1 when the load is even
    terms["z"] = (logits.logsumexp(-1, keepdim=True).square() * real).sum(1).mean() / counts[1]
    return terms["cross_entropy"] + args.balance_weight * terms["balance"] + args.z_weight * terms["z"], terms, load


def variation(load: Tensor) -> Tensor:
    return (load.std(1, correction=0) / load.mean(1)).mean()


# -------------------------------------------------------------------------------------------------------- generation


@torch.no_grad()
def generate(model: PhysicsLM, encoding: Encoding, scenes: list[Scene], count: int, length: int) -> list[np.ndarray]:
    """`count` frames after each scene's last. When a context is full, it starts again from the header."""
    timelines, costs, device = (
        [[s.states[-1]] for s in scenes],
        list(map(encoding.cost, scenes)),
        model.embed.weight.device,
    )
    while True:
        writers = [
            encoding.write(
                scene, frames, min(count + 1 - len(frames), max(1, (length - given) // frame)), length - given
            )
            for scene, frames, (given, frame) in zip(scenes, timelines, costs)
            if len(frames) <= count
        ]
        if not writers:
            return [np.stack(frames[1:]) for frames in timelines]
        inputs = [next(writer) for writer in writers]
        # Prompts are padded on the left, so that all end together. RoPE sees only distances, and does not mind.
        width = max(len(ids) for ids, _ in inputs)
        seen = torch.tensor([[place >= width - len(ids) for place in range(width)] for ids, _ in inputs], device=device)
        inputs = [(np.pad(i, (width - len(i), 0)), np.pad(v, [(width - len(v), 0), (0, 0)])) for i, v in inputs]
        own = torch.eye(width, dtype=torch.bool, device=device)
        mask, caches = (seen[:, None, None] | own) & torch.ones_like(own).tril(), [[] for _ in model.layers]  # type: ignore[var-annotated]
        while writers:
            ids, values = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*inputs))
            hidden = model.hidden(ids, values, caches, mask)[0][:, -1]
            tokens = encoding.choose(F.linear(hidden, model.embed.weight).float()).tolist()
            replies = [send(writer, token) for writer, token in zip(writers, tokens)]
            going = [row for row, reply in enumerate(replies) if reply]
            if len(going) < len(writers):
                seen, caches = seen[going], [[part[going] for part in cache] for cache in caches]
            writers, inputs = [writers[row] for row in going], [reply for reply in replies if reply]
            seen = F.pad(seen, (0, 1), value=True)
            mask = seen[:, None, None]


def send(writer: Writer, token: int) -> Tokens | None:
    try:
        return writer.send(token)
    except StopIteration:
        return None


def continue_prompts(model: PhysicsLM, encoding: Encoding, run: Run) -> None:
    args, paths, done = run.args, map(Path, run.args.prompt), 0
    files = [f for p in paths for f in (sorted(p.rglob("[!.]*.[jJ][sS][oO][nN][lL]")) if p.is_dir() else [p])]
    problems, names = [], [slug(file.stem) for file in files]
    for index, (file, name) in enumerate(zip(files, names)):
        try:
            with open_input(file) as opened:
                scene, header, last = parse_scene(opened, str(file))
            needed = sum(encoding.cost(scene))
            require(needed <= args.seq_len, f"{file} has {len(scene.objects)} objects, and needs --seq_len {needed}")
        except InputError as error:
            problems.append(str(error))
            continue
        with run.autocast():
            states = generate(model, encoding, [scene], args.prompt_frames, args.seq_len)[0]
        name += f"-{index}" * (names.count(name) > 1)
        lines = [
            json.dumps(header),
            *frame_lines(header, np.concatenate([scene.states, states]), last + 1 - len(scene.states)),
        ]
        write_text(run.folder / "samples" / f"{name}.jsonl", "\n".join(lines) + "\n")
        run.sample(name, lambda: np.stack([draw_scene(scene, state, None) for state in states]), fps=30)  # noqa: B023
        say(f"continued {file}: {run.folder / 'samples' / name}.jsonl")
        done += 1
    require(done, "; ".join(problems) or f"--prompt {args.prompt[0]} has no .jsonl files")
    for problem in problems:
        say(f"skipped: {problem}")


# -------------------------------------------------------------------------------------------------------- evaluation


def start_and_future(window: data.Window, count: int) -> tuple[Scene, np.ndarray]:
    scene, now = window.cache.scene(window.episode), window.start + 1
    return dataclasses.replace(scene, states=scene.states[:now]), scene.states[now : now + count]


def baselines(scene: Scene, count: int) -> dict[str, np.ndarray]:
    """Positions (count, N, 2). Ballistic steps as pymunk does, so it is exact in free flight."""
    state, dt, k = scene.states[-1], scene.world[2], np.arange(1, count + 1)[:, None, None]
    linear = state[:, :2] + state[:, 2:4] * k * dt
    return {
        "_copy": state[:, :2] + 0 * k,
        "_linear": linear,
        "_ballistic": linear + scene.world[:2] * dt**2 * k * (k - 1) / 2,
    }


def longest_runs(windows: data.Windows, count: int) -> data.Windows:
    """Windows of a start and `count` frames more, or as many as the longest scene has."""
    return data.Windows(windows.caches, windows.stretches, min(count, int(windows.counts.max(initial=1))) + 1)


@torch.no_grad()
def evaluate(
    model: PhysicsLM, encoding: Encoding, run: Run, val: data.Windows, unseen: data.Windows
) -> dict[str, float]:
    args, means, load = run.args, metrics.Means(), torch.zeros(len(model.experts), run.args.n_experts)
    number = (
        2 if args.smoke else 32 * args.eval_batches
    )  # not by --batch_size, so that the two encodings meet the same starts
    for prefix, windows in (("", val), ("unseen/", unseen)):
        starts = longest_runs(windows, args.horizon)
        mine, count = ranks.share(starts.spread(number)), starts.span - 1
        for first in range(0, len(mine), 256):
            scenes, futures = zip(*(start_and_future(window, count) for window in mine[first : first + 256]))
            with run.autocast():
                generated = generate(model, encoding, list(scenes), count, args.seq_len)
            for scene, future, states in zip(scenes, futures, generated):
                for name, guess in ({"": states[..., :2]} | baselines(scene, count)).items():
                    error = torch.tensor(np.linalg.norm(guess - future[..., :2], axis=-1).mean())
                    means.add(f"{prefix}error_px{name}", error)
                    if not prefix + name:
                        means.add(f"type/{scene.kind}/error_px", error)
        read = partial(read_window, encoding, args.seq_len)
        for _, batch in data.eval_batches(
            windows.spread(args.eval_batches * args.batch_size), read, args.batch_size, run.device
        ):
            with run.autocast():
                total, _, picked = model(batch["ids"], batch["values"], batch["targets"])
            targets = int((batch["targets"] != IGNORE).sum())
            means.add(f"{prefix}loss", (total / targets).expand(targets))
            load += (picked * batch["real"].view(1, -1, 1)).sum(1).cpu() * (not prefix)
    load, scores = torch.stack(ranks.gather(load)).sum(0), means.result()
    scores |= {
        "router_cv": variation(load).item(),
        "least_expert_share": (load / load.sum(1, keepdim=True)).min().item(),
    }
    return dict(sorted(scores.items(), key=lambda item: item[0].count("/")))


def rollout_video(model: PhysicsLM, encoding: Encoding, run: Run, val: data.Windows) -> np.ndarray:
    """Four held-out scenes from their starts: the generated objects in outline, over the true ones."""
    starts = longest_runs(val, 3 * run.args.horizon)
    pairs = [
        start_and_future(window, starts.span - 1) for window in itertools.islice(itertools.cycle(starts.episodes()), 4)
    ]
    with run.autocast():
        generated = generate(model, encoding, [scene for scene, _ in pairs], starts.span - 1, run.args.seq_len)
    clips = [
        [draw_scene(scene, *both) for both in zip(states, future)] for (scene, future), states in zip(pairs, generated)
    ]
    return video.side_by_side(np.stack(clips, 1))


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "router")  # these get AdamW, not Muon


def choose_scenes(
    args: Args, run: Run, sources: list[Any]
) -> tuple[Encoding, str, data.Windows, data.Windows, data.Windows]:
    caches = [data.SceneCache(source, args).prepare() for source in sources]
    everything = data.whole_episodes(caches)
    novel = np.array([kind in args.holdout_types for cache in caches for kind in cache.kinds])
    require(not novel.all(), "every scene has one of the --holdout_types: give that flag alone, to hold none out")
    known = everything[~novel & ~np.concatenate([cache.held_out() for cache in caches])]
    examples = [caches[dataset].scene(index) for dataset, index, _, _ in known[:: len(known) // 500 + 1]]
    encoding, vocabulary = open_encoding(args, run.saved, examples)
    needed = np.array([sum(encoding.cost(caches[dataset].scene(index))) for dataset, index, _, _ in everything])
    fits = needed <= args.seq_len
    require((fits & ~novel).any(), f"no scene fits the context: the smallest needs --seq_len {needed[~novel].min()}")
    if not fits.all():
        say(f"{(~fits).sum()} of {len(fits)} scenes are too large for the context; all fit --seq_len {needed.max()}")
    return (
        encoding,
        vocabulary,
        *data.split(caches, 2, fits & ~novel),
        data.Windows(caches, everything[fits & novel], 2),
    )


def main() -> int:
    args = parse_args()
    sources = [] if args.prompt else data.open_sources(args, args.data, scenes=True)
    run = Run(args, sources)
    device = run.device

    if args.prompt:  # which needs no data
        encoding, vocabulary = open_encoding(args, run.saved, [])
    else:
        encoding, vocabulary, train, val, unseen = choose_scenes(args, run, sources)
    run.same("encoding", encoding.identity)
    batches = data.Batches(
        lambda rng: read_window(encoding, args.seq_len, train.draw(rng), rng), args, device, run.step
    )

    model = PhysicsLM(args, numeric=not vocabulary).to(device)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = Guard(model, optimizer, args)
    run.start(model, guard, best="-loss", unit=("tokens", args.seq_len), extra={"vocabulary": vocabulary})
    say(f"{model.active_parameters():,} parameters are active for a token")
    if args.prompt:
        with run.evaluating():
            ranks.on_first(partial(continue_prompts, model, encoding, run))
        return run.finish()
    run.count_flops(lambda: model(*(batches.example()[name] for name in ("ids", "values", "targets"))))
    if args.compile:
        for layer in model.layers:  # one by one, so that they share their code
            layer.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    for step in itertools.count(run.step):
        if run.eval_due:
            with run.evaluating():
                run.log_eval(evaluate(model, encoding, run, val, unseen))
                run.sample("scenes", partial(rollout_video, model, encoding, run, val), fps=20)
        if run.save_due:
            run.save()
        if run.over:
            break

        optimizer.set_lr(cosine(step, args))
        micros, loads = next(batches), []
        counts = token_counts(micros)
        for micro, batch in enumerate(micros):
            ranks.seed(device, args.seed, step, micro, ranks.rank())
            with ranks.sync_if(net, micro == args.grad_accum - 1):
                with run.autocast():
                    loss, terms, load = language_loss(net, batch, counts, args)
                guard.backward(loss, terms | {"router_cv": variation(load)})
            loads.append(load)
        row = guard.step(run.stop_votes())
        if not guard.bad_steps:
            model.rebalance(torch.stack(loads).sum(0), args.bias_rate)
        run.log_step(row, batches.waited)

    best_loss = None if run.state["best"] is None else -run.state["best"]
    return run.finish(tokens_seen=run.state["units"], best_loss=best_loss, active_parameters=model.active_parameters())


if __name__ == "__main__":
    run_main(main)
