"""A mixture-of-experts language model that reads a 2-D rigid-body scene and writes its next frames.

By default a sequence is one object in one frame, in the relative encoding of parts/moe/relative.py.

python train_moe.py --data /my/scenes
python train_moe.py --eval_only --prompt scene.jsonl

See docs/moe.md.
"""

import math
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
from parts.moe import (
    BINS,
    SENTENCE,
    VALUES,
    Encoding,
    Evaluator,
    NumericEncoding,
    RelativeEncoding,
    SceneEncoding,
    TextEncoding,
    Writer,
    choose_windows,
    gather_frame,
    joined,
    median_bin,
    open_encoding,
    send,
    variation,
)
from sources import Scene, Shapes
from support import aliases, cpu, flags, ranks
from support.errors import require, run_main
from support.flags import Args, integer, real
from support.run import Run

KIND = "moe"  # what its checkpoints hold
NEEDS = ("scenes",)  # what it trains on

# ------------------------------------------------------------------------------------------------------------- flags

# A recipe is one column. A cell has a value for each of the presets (tiny, small, full), or one for all three.
# fmt: off
RECIPES: dict[str, Any] = {
    "recipe":         ("--tokenizer relative",                     "--tokenizer bpe"),  # and numeric; and a file
    "token_budget":   ((3_500_000, 1_000_000_000, 2_500_000_000),  (3_500_000, 1_000_000_000, 2_500_000_000)),
    "batch_size":     ((32, 64, 8),                                (3, 64, 8)),
    "seq_len":        ((48, 512, 1024),                            (512, 512, 1024)),
    "lr":             ((6e-3, 2e-3, 6e-4),                         (6e-3, 2e-3, 6e-4)),
    "min_lr_ratio":   ((0.02, 0.05, 0.05),                         (0.02, 0.05, 0.05)),
    "warmup_steps":   ((30, 300, 500),                             (30, 300, 500)),
    "num_workers":    ((1, 8, 2),                                  (1, 8, 2)),
    "d_model":        ((96, 384, 640),                             (96, 384, 640)),
    "depth":          ((3, 8, 14),                                 (3, 8, 14)),
    "n_heads":        ((2, 6, 10),                                 (2, 6, 10)),
    "n_kv_heads":     ((1, 2, 2),                                  (1, 2, 2)),
    "head_dim":       ((32, 64, 64),                               (32, 64, 64)),
    "n_experts":      ((4, 8, 8),                                  (4, 8, 8)),
    "d_expert":       ((96, 512, 1024),                            (96, 512, 1024)),
    "eval_every":     ((1200, 2000, 5000),                         (1200, 2000, 5000)),
    "eval_batches":   ((16, 8, 32),                                (16, 8, 32)),
    "save_every":     ((500, 2000, 10_000),                        (500, 2000, 10_000)),
    # Constants, which have no flag
    "dense_layers":   (1,                                          1),  # the first layers have no experts
    "balance_weight": (1e-3,                                       1e-3),  # of the load-balancing loss
    "z_weight":       (1e-3,                                       1e-3),  # of the router's z-loss
    "bias_rate":      (1e-3,                                       1e-3),  # how far a router's bias moves in a step
}
# fmt: on
ENCODINGS = ("relative", "numeric", "bpe")
HELD_OUT = ["pong", "bowling", "ramp_roll", "angry_birds", "hourglass", "newtons_cradle"]


def encoding_or_path(text: str) -> str:
    return text if text in ENCODINGS else flags.path(text)


def make_parser() -> flags.ArgumentParser:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    parser.set_defaults(data=["world:physics"], max_steps=0)
    parser.add_constants("dense_layers", role="network")
    parser.add_constants("balance_weight", "z_weight", "bias_rate", role="optimization")

    group = parser.add_argument_group("optimization")
    group.add_argument("--token_budget", type=integer(1), help="sets the steps, if --max_steps is 0")
    group.add_argument("--real_share", type=real(0, 1), default=0.0, help="share of non-padding tokens; 0 measures it")

    group = parser.add_argument_group("sequences")
    group.add_argument("--seq_len", type=integer(8), help="tokens in a training sequence")
    group.add_argument(
        "--tokenizer", type=encoding_or_path, default="relative", help="relative, numeric, bpe or a file"
    )

    group = parser.add_argument_group("dataset")
    group.add_argument("--holdout_types", nargs="*", default=HELD_OUT, help="scene types that are never trained on")

    group = parser.add_argument_group("network")
    group.add_argument("--vocab", type=integer(NumericEncoding.size), default=512, help="vocabulary size")
    group.add_argument("--d_model", type=integer(8), help="width of a token")
    group.add_argument("--depth", type=integer(1), help="layers")
    group.add_argument("--n_heads", type=integer(1), help="query heads")
    group.add_argument("--n_kv_heads", type=integer(1), help="key and value heads")
    group.add_argument("--head_dim", type=integer(4), help="width of a head; RoPE turns half of it")
    group.add_argument("--n_experts", type=integer(1), help="routed experts in a layer, beside one shared")
    group.add_argument("--top_k", type=integer(1), default=2, help="routed experts for a token")
    group.add_argument("--d_expert", type=integer(8), help="hidden width of an expert, and of a dense layer")

    group = parser.add_argument_group("outputs")
    group.add_argument("--horizon", type=integer(1), default=15, help="frames for error_px; long/ has 4 times as many")
    group.add_argument("--prompt_frames", type=integer(1), default=60, help="frames that --prompt is continued by")

    group = parser.add_argument_group("command")
    group.add_argument("--prompt", nargs="+", type=flags.path, default=[], help="with --eval_only: scenes to continue")

    aliases.add_reference_flags(parser, KIND)
    return parser


def parse_args(argv: list[str] | None = None) -> Args:
    smoke = {"max_episodes": 1, "horizon": 2, "prompt_frames": 4}  # one file of a built-in world has 100 scenes
    args = flags.parse(make_parser(), argv, __file__, KIND, RECIPES, choose_recipe, flags_of_init, smoke)
    aliases.apply_reference_flags(args, KIND)
    if args.smoke and args.is_default("max_episodes") and not args.data[0].startswith("world:"):
        args.max_episodes = 100
    if not args.max_steps:
        args.given.discard("max_steps")
    new_budget = "token_budget" in args.given and "max_steps" not in args.given and not args.smoke
    if new_budget or not args.max_steps:
        args.max_steps = steps_for_budget(args)
    check_args(args)
    return args


def choose_recipe(args: Args) -> str:
    return "--tokenizer relative" if args.tokenizer in ("relative", "numeric") else "--tokenizer bpe"


def flags_of_init(args: Args) -> dict[str, Any]:
    return flags.of_init(args, KIND, ["tokenizer", *args.with_role("network")])


def steps_for_budget(args: Args) -> int:
    tokens_a_step = args.batch_size * args.grad_accum * ranks.size() * args.seq_len * (args.real_share or 1)
    return math.ceil(args.token_budget / tokens_a_step)


def check_args(args: Args) -> None:
    require(args.top_k <= args.n_experts, "--top_k is above --n_experts")
    require(args.dense_layers < args.depth, "the dense layers leave none for the experts: raise --depth")
    require(args.n_heads % args.n_kv_heads == 0, "--n_heads must be a multiple of --n_kv_heads")
    require(args.d_model % 8 == 0 and args.d_expert % 8 == 0, "--d_model and --d_expert must be multiples of 8")
    require(args.head_dim % 4 == 0, "--head_dim must be a multiple of 4")
    require(args.eval_only or not args.prompt, "--prompt needs --eval_only")
    args.refuse_unless("max_steps" not in args.new or not args.max_steps, "token_budget", "--max_steps sets the steps")
    args.refuse_unless(args.prompt, "prompt_frames", "add --prompt")
    for path in args.prompt:
        require(Path(path).exists(), f"{path} does not exist")
    if args.tokenizer not in ENCODINGS and not args.eval_only:
        require(Path(args.tokenizer).exists(), f"{args.tokenizer} does not exist")


# ----------------------------------------------------------------------------------------------------------- network
# B sequences of T tokens, or N tokens in all, of D channels. A layer has E routed experts.

OCTAVES = 7  # frequencies at which the model sees each number that a token of the numeric encoding carries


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
        counts = picked.sum(0)
        first_rows = counts.cumsum(0) - counts  # (E,)
        queue_positions = picked.T.contiguous().cumsum(1).T - 1  # (N, E)
        rows = (first_rows + queue_positions).gather(1, chosen).flatten()  # of each pair, once sorted
        tokens = torch.arange(len(rows), device=x.device) // self.top_k
        token_of_row = torch.empty_like(rows).scatter_(0, rows, tokens)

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


# -------------------------------------------------------------------------------------------------------------- sample


def read_objects(encoding: RelativeEncoding, length: int, window: data.Window, rng: np.random.Generator) -> data.Sample:
    """Random objects in random frames, of the 100 around the clip's first frame: enough for `length` tokens."""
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
    """A batch of clips as ids, values, targets, and which of them are real."""
    if isinstance(encoding, RelativeEncoding):
        return encoding.tokens({name: tensor.flatten(0, 1) for name, tensor in batch.items()})
    return batch


def real_share(encoding: Encoding, length: int, windows: data.Windows) -> float:
    """Of the `length` tokens in a clip, the share that is not padding, measured on 200 fixed clips."""
    if isinstance(encoding, RelativeEncoding):
        return length // SENTENCE * SENTENCE / length
    rng = np.random.default_rng(0)
    real = [read_window(encoding, length, windows.draw(rng), rng)["real"] for _ in range(200)]
    return float(np.mean(real))


# -------------------------------------------------------------------------------------------------------------- loss


def token_counts(micro_batches: list[data.Batch]) -> Tensor:
    """The targets, and the tokens that are not padding, in the mean micro-batch of this step on all ranks."""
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


# ------------------------------------------------------------------------------------------------------------- sampler


def next_states(model: PhysicsLM, encoding: RelativeEncoding, found: data.Batch) -> Tensor:
    """(N, 6). The tokens of all objects are generated in one batch, without waiting for the device."""
    values, basis = encoding.describe(found)
    caches = [KVCache() for _ in model.layers]
    everything = torch.ones(1, SENTENCE, dtype=torch.bool, device=values.device)
    ids = [torch.full((len(values),), encoding.START, device=values.device)]
    for index in range(SENTENCE):
        hidden, _ = model.hidden(ids[-1][:, None], values[:, index, None], caches, everything[:, : index + 1])
        ids.append(median_bin(F.linear(hidden[:, -1], model.embed.weight).float()))
    return encoding.decode(found, basis, torch.stack(ids[1:], 1))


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


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "router")  # matrices with such names get AdamW, not Muon


def main() -> int:
    args = parse_args()
    run = Run(args, KIND)
    device = run.device
    sources = [] if args.prompt else data.open_sources(args, args.data, needs=NEEDS)  # a prompt needs no other data
    run.open(sources)

    # Data
    caches = [data.SceneCache(source, args).prepare() for source in sources]
    run.caches_are_ready(caches)
    encoding, vocabulary = open_encoding(args, run.saved, caches)
    run.identity.record("encoding", encoding.identity)
    if not args.prompt:
        train, val, unseen = choose_windows(caches, encoding, args)
        has_fixed_steps = run.saved or args.real_share or args.smoke or "max_steps" in args.given
        if not has_fixed_steps:  # padding does not count toward --token_budget
            args.real_share = real_share(encoding, args.seq_len, train)
            args.max_steps = steps_for_budget(args)
    read = partial(read_window, encoding, args.seq_len)
    evaluator = Evaluator(args, encoding, read, partial(as_tokens, encoding), generate, device)

    # Model and optimizer
    ranks.seed(device, args.seed)
    features = encoding.features if isinstance(encoding, RelativeEncoding) else 0
    model = PhysicsLM(args, not isinstance(encoding, TextEncoding), features).to(device)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = NanGuard(args.precision)
    run.restore(model, optimizer, guard)

    run.begin(model, "tokens", per_window=args.seq_len, active_parameters=model.active_parameters())
    if args.prompt:
        with evaluating(model):
            ranks.on_first(partial(evaluator.continue_prompts, model, run))
        return run.finish()
    batches = data.Batches(lambda rng: read(train.draw(rng), rng), args, device, run.step)
    with evaluating(model):
        example = as_tokens(encoding, batches.example())
        run.count_flops(partial(model, example["ids"], example["values"], example["targets"]))
    if args.compile:
        for layer in model.layers:  # one by one, so that they share their code
            layer.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model
    checkpoint = partial(run.checkpoint, model, optimizer, vocabulary=vocabulary)

    try:
        while guard.bad_steps <= args.nan_cap:
            if run.is_due(args.eval_every) and not run.is_evaluated:
                run.save_if_stale(checkpoint)
                with evaluating(model):
                    scores = evaluator.scores(model, val, unseen)
                    run.sample("scenes", partial(evaluator.video, model, val), fps=20)
                run.record(scores, -scores["loss"])
            if run.is_due(args.save_every) or run.is_best or run.is_over:
                run.save(checkpoint())
            if run.is_over:
                break

            # Forward and backward, one micro-batch at a time
            stats = run.start_step()
            guard.remember_buffers(model)
            lr = cosine(run.step, args)
            optimizer.set_lr(lr)
            micro_batches = [as_tokens(encoding, batch) for batch in next(batches)]
            counts = token_counts(micro_batches)
            stats.add({"real_share": counts[1] / (args.batch_size * args.seq_len)})
            loads = []
            for micro, batch in enumerate(micro_batches):
                ranks.seed(device, args.seed, run.step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        loss, terms, load = language_loss(net, batch, counts, args)
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss} | terms | {"router_cv": variation(load)})
                loads.append(load)

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = run.mean_over_ranks(stats)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
                model.rebalance(torch.stack(loads).sum(0), args.bias_rate)
            else:
                guard.undo_bad_step(model, row)
            optimizer.zero_grad()

            run.end_step(row["loss"], batches.waited, row["real_share"])
            if every(args.log_every, run.step) or run.step == args.max_steps:
                run.log(row | {"lr": lr})
    except Exception:
        if guard.abandon_step(model):
            run.rescue(checkpoint())
        raise

    best = run.progress.best
    return run.finish(tokens_seen=run.progress.units, best_loss=None if best is None else -best)


if __name__ == "__main__":
    run_main(main)
