"""A joint-embedding predictive model that plans: LeWorldModel, with distances on the Lorentz manifold.

python train_jepa.py --data world:tworoom --trm hybrid
torchrun --nproc_per_node=8 train_jepa.py --data /my/episodes --preset full

`JEPA.load(path).get_cost` serves stable-worldmodel's solvers. See docs/jepa.md.
"""

import colorsys
import itertools
import math
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
import model as shared
from model import Linear, SelfAttention, learned, mlp, modulate, run_layer, safe_norm, zeroed
from optim import Guard, MuonAdamW, cosine
from sources import World
from sources.frames import fit_all
from sources.world import Canvas
from support import checkpoints, flags, metrics, ranks, video
from support.errors import require, run_main
from support.flags import Args, Preset
from support.logs import say
from support.run import Run

# ------------------------------------------------------------------------------------------------------------- flags

TERMS = {"pred": 1.0, "sigreg": 0.09, "contrastive": 0.05, "cone": 0.05, "rollout": 0.25}
TERMS |= {"rollout_hyp": 0.0, "tangent": 0.0, "radius": 0.0}
COSTS = {"last": 1.0, "min": 0.35, "mean": 0.15, "progress": 0.1, "cone": 0.08}


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.Flags(
        __file__,
        __doc__,
        data=["world:tworoom"],
        max_steps=Preset(800, 30_000, 100_000),
        batch_size=Preset(64, 128, max(1, 128 // ranks.size())),
        optimizer=Preset("muon", "muon", "adamw"),
        lr=Preset(3e-3, 5e-4, 5e-5),
        min_lr_ratio=0.02,
        warmup_steps=Preset(30, 500, 1000),
        weight_decay=1e-3,
        eval_batches=8,
        num_workers=Preset(1, 4, 8),
    )
    flag = parser.flag
    parser.section("data")
    flags.add_source_flags(parser)
    parser.values["frame_stride"] = 5
    parser.section("network")
    flag(
        "geometry",
        "hyperbolic",
        "euclidean swaps the distance; lewm has no head",
        choices=["hyperbolic", "euclidean", "lewm"],
    )
    flag("encoder", Preset("cnn", "cnn", "vit"), "stride-2 convolutions, or a ViT", choices=["cnn", "vit"])
    flag("height", Preset(32, 64, 224), "of a frame, in px", low=8, high=8192)
    flag("width", Preset(32, 64, 224), "of a frame, in px", low=8, high=8192)
    flag("patch", Preset(8, 8, 14), "the ViT's patch", low=1)
    flag("encoder_width", Preset(64, 192, 192), "the ViT's width, or the last convolution's channels", low=8)
    flag("encoder_depth", Preset(3, 4, 12), "its layers", low=1)
    flag("encoder_heads", Preset(2, 3, 3), "the ViT's heads", low=1)
    flag("d_model", Preset(32, 192, 192), "width of an embedding", low=2)
    flag("d_projector", Preset(128, 1024, 2048), "hidden width of both projectors", low=1)
    flag("depth", Preset(2, 4, 6), "the predictor's blocks", low=1)
    flag("n_heads", Preset(1, 8, 16), "its heads", low=1)
    flag("head_dim", Preset(32, 64, 64), "their width", low=1)
    flag("d_mlp", Preset(128, 1024, 2048), "its MLP's hidden width", low=1)
    flag("history_size", Preset(1, 3, 3), "frames that it sees", low=1)
    flag("curvature", 1.0, "c, where the manifold's curvature is −c", low=1e-3, high=50)
    flag("learn_curvature", False, "train it too")
    flag("max_tangent_norm", 5.0, "cap on a tangent vector", low=1e-3, high=20)
    flag("stabilize", True, "divide tangent vectors by √width, and squash them under the cap with tanh")
    parser.section("loss")
    flag("dropout", Preset(0.0, 0.1, 0.1), "in the predictor", high=0.99)
    for name, weight in TERMS.items():
        flag(f"{name}_weight", weight, f"weight of the {name} term")
    flag("num_preds", 1, "frames between a prediction's input and its target", low=1)
    flag("rollout_steps", 3, "length of the autoregressive rollout", low=1)
    flag("rollout_warmup", 0, "steps over which both rollout terms fade in")
    flag("sigreg_directions", Preset(128, 1024, 1024), "random projections", low=1)
    flag("sigreg_knots", 17, "points on [0, --sigreg_range] at which characteristic functions are compared", low=2)
    flag("sigreg_range", 3.0, "see --sigreg_knots", low=1e-3)
    flag("temperature", 0.2, "of the contrastive term", low=1e-6)
    flag("label_smoothing", 0.0, "of the contrastive term", high=1)
    flag("cone_offset", 1, "frames from a parent to its child", low=1)
    flag("cone_min_aperture", 0.1, "at the rim, in radians")
    flag("cone_max_aperture", 1.1, "at the origin")
    flag("cone_margin", 0.02, "how much further out a child has to be")
    flag("cone_angle_weight", 1.0, "weight of leaving the cone")
    flag("cone_radius_weight", 1.0, "weight of not being further out")
    flag("radius_target", 2.0, "norm past which the radius term starts")
    parser.section("planning")
    flag("eval_episodes", 100, "goals in an evaluation; 0 plans none")
    flag("goal_steps", 25, "a goal is this many steps after its start", low=1)
    flag("budget", 50, "steps allowed", low=1)
    flag("hard_budget", 150, "steps allowed for a goal behind the wall", low=1)
    flag("horizon", 5, "blocks of --frameskip actions in a plan", low=1)
    flag("replan_every", 5, "blocks carried out before planning again", low=1)
    flag("cem_samples", Preset(100, 300, 300), "candidates", low=2)
    flag("cem_iterations", Preset(10, 30, 30), "rounds", low=1)
    flag("cem_elites", Preset(10, 30, 30), "candidates that shape the next round", low=2)
    for name, weight in COSTS.items():
        flag(f"cost_{name}", weight, f"weight of the cost's `{name}` part")
    flag("cost_margin", 0.0, "the progress that each step is asked for")
    flag("trm", "none", "how the reachability metric enters the cost", choices=["none", "replace", "add", "hybrid"])
    flag("trm_input", "tangent", "what it reads", choices=["euclidean", "tangent", "lorentz"])
    flag("trm_weight", 0.5, "its weight beside the cost; by default 4 for hybrid")
    flag("trm_expectile", 0.1, "0.5 fits the mean time between two frames, and less the shorter ones", high=1)
    flag("trm_noise", 0.2, "jitter on its inputs while it is fitted, which smooths out false minima")
    flag("trm_steps", Preset(2000, 5000, 10_000), "steps to fit it, before each evaluation", low=1)
    args = parser.parse(argv)

    if args.geometry == "lewm":
        args.prefer(contrastive_weight=0.0, rollout_weight=0.0, cost_min=0.0, cost_mean=0.0, cost_progress=0.0)
    if "trm" in args.typed and "trm_weight" not in args.typed:
        args.trm_weight = 4.0 if args.trm == "hybrid" else 0.5  # between z-scores, the cost would outvote a detour
    if args.smoke:
        args.prefer(
            eval_episodes=2, cem_samples=4, cem_elites=2, cem_iterations=1, trm_steps=2, hard_budget=args.budget
        )
    args.prefer(replan_every=min(args.replan_every, args.horizon))
    require(args.batch_size * ranks.size() > 1, "--batch_size must be at least 2: BatchNorm needs a batch")
    require(args.cem_elites <= args.cem_samples, "--cem_elites is above --cem_samples")
    require(args.replan_every <= args.horizon, "--replan_every is above --horizon")
    require(
        args.cone_offset < window_length(args), f"--cone_offset must be under the window's {window_length(args)} frames"
    )
    tiles = args.height % args.patch == args.width % args.patch == args.encoder_width % args.encoder_heads == 0
    require(
        args.encoder == "cnn" or tiles, "the ViT needs sizes of --patch × n, and --encoder_width of --encoder_heads × n"
    )
    return args


def window_length(args: Namespace) -> int:
    return args.history_size + max(args.num_preds, args.rollout_steps)


# ----------------------------------------------------------------------------------------------------------- network


class BatchNorm(nn.BatchNorm1d):
    """Over the batch of all ranks, on any device: torch's SyncBatchNorm refuses CPUs."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float().flatten(0, -2)
        if not self.training or ranks.size() == 1:
            return F.batch_norm(
                rows, self.running_mean, self.running_var, self.weight, self.bias, self.training
            ).view_as(x)
        mean = ranks.mean_with_grad(rows.mean(0))
        variance, count = ranks.mean_with_grad((rows - mean).square().mean(0)), len(rows) * ranks.size()
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(variance.detach() * count / (count - 1), 0.1)
        return ((rows - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).view_as(x)


def two_layers(inputs: int, hidden: int, outputs: int, norm: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, hidden), norm(hidden), nn.GELU(), Linear(hidden, outputs))


def cnn(args: Namespace) -> nn.Sequential:
    channels = [3] + [max(8, args.encoder_width >> back) for back in reversed(range(args.encoder_depth))]
    layers = [layer for a, b in itertools.pairwise(channels) for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.GELU())]
    cells = math.ceil(args.height / 2**args.encoder_depth) * math.ceil(args.width / 2**args.encoder_depth)
    return nn.Sequential(*layers, nn.Flatten(), Linear(cells * channels[-1], args.encoder_width))


def trm_head(width: int) -> nn.Sequential:
    return mlp(4 * (width + 1), 256, 256, 1)


class Block(nn.Module):
    """A pre-norm transformer block: the ViT's, or with `conditioned` the predictor's, causal and under AdaLN-zero."""

    def __init__(self, width: int, heads: int, head_width: int, hidden: int, dropout: float, conditioned: bool) -> None:
        super().__init__()
        self.attention, self.drop = SelfAttention(width, heads, head_width, dropout), nn.Dropout(dropout)
        self.mlp = mlp(width, hidden, width, activation=nn.GELU)
        if conditioned:
            self.adaln = zeroed(Linear(width, 6 * width))
        else:
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, cond: Tensor | None = None) -> Tensor:
        if cond is None:
            x = x + self.attention(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        m = self.adaln(cond).chunk(6, -1)
        x = x.addcmul(m[2], self.drop(self.attention(modulate(x, m[0], m[1]), causal=True)))
        return x.addcmul(m[5], self.drop(self.mlp(modulate(x, m[3], m[4]))))


class ViT(nn.Module):
    def __init__(self, args: Namespace) -> None:
        super().__init__()
        width, self.recompute = args.encoder_width, args.grad_checkpoint
        self.patch_embed = nn.Conv2d(3, width, args.patch, args.patch)
        self.class_embed = learned(1, 1, width)
        self.place_embed = learned(1, width, args.height // args.patch, args.width // args.patch)
        self.blocks = nn.ModuleList(
            Block(width, args.encoder_heads, 0, 4 * width, 0, False) for _ in range(args.encoder_depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, pixels: Tensor) -> Tensor:
        x, places = self.patch_embed(pixels), self.place_embed
        x = x + (places if x.shape[2:] == places.shape[2:] else F.interpolate(places, x.shape[2:], mode="bicubic"))
        x = torch.cat([self.class_embed.expand(len(x), -1, -1), x.flatten(2).mT], 1)
        for block in self.blocks:
            x = run_layer(block, self.recompute, x)
        return self.norm(x[:, 0])


class JEPA(nn.Module):
    """Embeddings are the projector's output. Points are embeddings after the head, as tangent vectors."""

    trm_stats: Tensor  # (2, D + 1): mean and deviation of the reachability metric's inputs
    action_stats: Tensor  # (4, frameskip × A): mean, deviation, least, greatest

    def __init__(self, args: Namespace, action_width: int) -> None:
        super().__init__()
        self.args, width, self.hyperbolic = args, args.d_model, args.geometry == "hyperbolic"
        self.encoder = cnn(args) if args.encoder == "cnn" else ViT(args)
        self.projector = two_layers(args.encoder_width, args.d_projector, width, BatchNorm)
        self.action_embed, self.frame_embed = mlp(action_width, 4 * width, width), learned(args.history_size, width)
        sizes = width, args.n_heads, args.head_dim, args.d_mlp, args.dropout
        self.blocks = nn.ModuleList(Block(*sizes, conditioned=True) for _ in range(args.depth))
        self.pred_projector = two_layers(width, args.d_projector, width, BatchNorm)
        self.head = nn.Identity() if args.geometry == "lewm" else two_layers(width, 2 * width, width, nn.LayerNorm)
        raw = torch.tensor(math.log(math.expm1(args.curvature - 1e-5)))
        self.raw_curvature = nn.Parameter(raw, requires_grad=args.learn_curvature and self.hyperbolic)
        self.trm = trm_head(width).requires_grad_(False)  # fit_trm trains it, apart from the rest
        self.register_buffer("trm_stats", torch.ones(2, width + 1))
        self.register_buffer("action_stats", torch.ones(4, action_width))

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> "JEPA":
        saved = checkpoints.read(path, cls.__name__)
        model = cls(Namespace(**saved["args"]), saved["model"]["action_stats"].shape[1])
        checkpoints.load_weights(model, saved["model"], str(path))
        return model.to(device).eval()

    @property
    def c(self) -> Tensor:
        return F.softplus(self.raw_curvature) + 1e-5

    def encode(self, pixels: Tensor) -> Tensor:
        """(..., 3, H, W) uint8 → (..., D)."""
        frames = pixels.reshape(-1, *pixels.shape[-3:]).contiguous(memory_format=torch.channels_last)
        return self.projector(self.encoder(frames / 64 - 2)).view(*pixels.shape[:-3], -1)

    def condition(self, actions: Tensor) -> Tensor:
        return F.silu(self.action_embed((actions - self.action_stats[0]) / self.action_stats[1]))

    def predict(self, embeddings: Tensor, conds: Tensor) -> Tensor:
        """(B, T, D): for each frame, the embedding that its actions lead to."""
        x = embeddings + self.frame_embed[: embeddings.shape[1]]
        for block in self.blocks:
            x = run_layer(block, self.args.grad_checkpoint, x, conds)
        return self.pred_projector(x)

    def rollout(self, embeddings: Tensor, conds: Tensor) -> Tensor:
        """One conditioning for each known frame and each predicted one but the last. Returns the predicted ones."""
        known = embeddings.shape[1]
        for now in range(known, conds.shape[1] + 1):
            seen = slice(max(0, now - self.args.history_size), now)
            embeddings = torch.cat([embeddings, self.predict(embeddings[:, seen], conds[:, seen])[:, -1:]], 1)
        return embeddings[:, known:]

    def points(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Tangent vectors under the cap, and their norms before it."""
        u, cap = self.head(embeddings).float(), self.args.max_tangent_norm
        if self.args.geometry == "lewm":
            return u, safe_norm(u)
        if not self.args.stabilize:
            return shared.cap_norm(u, cap), safe_norm(u)
        norm = safe_norm(u := u / math.sqrt(u.shape[-1]))
        return u * (cap * (norm / cap).tanh() / norm), norm

    def distance(self, u: Tensor, v: Tensor) -> Tensor:
        return shared.lorentz_distance(u, v, self.c) if self.hyperbolic else safe_norm(u - v)[..., 0]

    def ball(self, u: Tensor) -> Tensor:
        return shared.to_poincare(shared.exp_map(u, self.c), self.c)

    def cone(self, parent: Tensor, child: Tensor) -> tuple[Tensor, Tensor]:
        """The penalty, and the parent's aperture."""
        args, apertures = self.args, (self.args.cone_min_aperture, self.args.cone_max_aperture)
        angle, radius, aperture = shared.cone_violations(
            self.ball(parent), self.ball(child), apertures, args.cone_margin
        )
        return args.cone_angle_weight * angle + args.cone_radius_weight * radius, aperture

    def forward(
        self, pixels: Tensor, actions: Tensor, directions: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return loss_terms(self, pixels, actions, directions)

    def trm_features(self, embeddings: Tensor) -> Tensor:
        x = embeddings.float() if self.args.trm_input == "euclidean" else self.points(embeddings)[0]
        if self.args.trm_input == "lorentz":
            return shared.exp_map(shared.cap_norm(x, self.args.max_tangent_norm), self.c)
        return F.pad(x, (1, 0))

    def reachability(self, a: Tensor, b: Tensor) -> Tensor:
        """The learned time from one frame's features to another's, as a share of an episode."""
        a, b = ((x - self.trm_stats[0]) / self.trm_stats[1] for x in torch.broadcast_tensors(a, b))
        return F.softplus(self.trm(torch.cat([a, b, a - b, (a - b).abs()], -1)).float())[..., 0]

    def cost(self, context: Tensor, past: Tensor, candidates: Tensor, goal: Tensor, trm: str) -> dict[str, Tensor]:
        """The cost's parts and its `total`, each (B, S).

        `context` (B, T, D) are real frames and `past` (B, T − 1, A) the real actions between them. `candidates` are
        (B, S, horizon, A), in raw units, and `goal` (B, D) is an embedding.
        """
        args, (count, samples) = self.args, candidates.shape[:2]
        candidates = candidates.clamp(self.action_stats[2], self.action_stats[3])  # the model knows nothing beyond
        actions = torch.cat([past.repeat_interleave(samples, 0), candidates.flatten(0, 1)], 1)
        path = self.rollout(context.repeat_interleave(samples, 0), self.condition(actions)).unflatten(
            0, (count, samples)
        )
        points, target = self.points(path)[0], self.points(goal)[0][:, None, None]
        s = self.distance(points, target).square()  # (B, S, horizon)
        parts = {"last": s[..., -1], "min": s.amin(-1), "mean": s.mean(-1)}
        parts["progress"] = F.relu(s.diff(dim=-1) + args.cost_margin).sum(-1) / max(1, s.shape[-1] - 1)
        if self.hyperbolic:
            parts["cone"] = self.cone(points, target)[0].mean(-1)
        total = torch.stack([getattr(args, f"cost_{name}") * part for name, part in parts.items()]).sum(0)
        if trm != "none":
            reach = parts["trm"] = self.reachability(
                self.trm_features(path[:, :, -1]), self.trm_features(goal)[:, None]
            )
            if trm == "hybrid":
                total, reach = (F.layer_norm(x, (samples,), eps=1e-12) for x in (total, reach))  # z-scores
            total = reach if trm == "replace" else total + args.trm_weight * reach
        return parts | {"total": total}

    @torch.no_grad()
    def get_cost(self, info: dict[str, Any], candidates: Tensor) -> Tensor:
        """stable-worldmodel's interface: candidates (B, S, horizon, frameskip × A), in raw units → costs (B, S).

        info["pixels"] and info["goal"] are (B, S, T, C, H, W), uint8 or in [0, 1], and alike along S. Frames before
        the last count only if info["action_history"] (B, S, T − 1, frameskip × A) has the actions between them.
        """
        device, width = self.action_stats.device, self.action_stats.shape[1]
        require(
            candidates.shape[-1] == width,
            f"candidates must be {width} wide, frameskip × actions, not {candidates.shape[-1]}",
        )
        history = torch.as_tensor(info.get("action_history", candidates[:, :, :0]))[:, 0].to(device).float()
        past = history[:, max(0, history.shape[1] + 1 - self.args.history_size) :]
        frames = [info["pixels"][:, 0, -1 - past.shape[1] :], info["goal"][:, 0, -1:]]
        pixels = torch.cat([fit_all(x, self.args.height, self.args.width, self.args.fit) for x in frames], 1)
        embeddings = self.encode(pixels.to(device))
        costs = self.cost(embeddings[:, :-1], past, candidates.to(device).float(), embeddings[:, -1], self.args.trm)
        return costs["total"].to(candidates.device)


# -------------------------------------------------------------------------------------------------------------- data


def read_window(length: int, window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
    """Frames, and the actions that lead from each to the next."""
    cache, rows = window.cache, slice(window.start, window.start + length)
    return {
        "pixels": cache.frames(window.episode)[rows, 0],
        "actions": cache.actions(window.episode)[rows][1:].reshape(length - 1, -1),
    }


def action_stats(train: data.Windows) -> Tensor:
    rows = data.action_rows(train)
    stats = np.stack([rows.mean(0), np.where(rows.std(0) > 1e-6, rows.std(0), 1), rows.min(0), rows.max(0)])
    return torch.tensor(np.tile(stats, train.caches[0].action_count))


# -------------------------------------------------------------------------------------------------------------- loss


def draw_directions(args: Namespace, device: torch.device, *key: int) -> Tensor:
    """Fresh for each key, and the same on every rank."""
    normal = np.random.default_rng([args.seed, *key, 2**32 - 1]).standard_normal(
        (args.sigreg_directions, args.d_model), np.float32
    )
    return data.to_device({"": F.normalize(torch.from_numpy(normal))}, device)[""]


def sigreg(
    embeddings: Tensor, directions: Tensor, knots: int = 17, reach: float = 3.0, everywhere: bool = True
) -> Tensor:
    """How far projections of (B, T, D) are from N(0, 1), by the Epps–Pulley statistic. Near 1.1 for Gaussian input.

    It grows with the batch, so `everywhere` takes the characteristic function over all ranks.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        t = torch.linspace(0, reach, knots, device=embeddings.device)
        phases = (embeddings.float() @ directions.T)[..., None] * t
        function = torch.stack([phases.cos().mean(0), phases.sin().mean(0)])  # (2, T, directions, knots)
        (real, imaginary), gaussian = (
            ranks.mean_with_grad(function) if everywhere else function,
            (-t.square() / 2).exp(),
        )
        gaps = ((real - gaussian).square() + imaginary.square()) * gaussian
        return 2 * torch.trapezoid(gaps, t).mean() * len(embeddings) * (ranks.size() if everywhere else 1)


def loss_terms(
    model: JEPA, pixels: Tensor, actions: Tensor, directions: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Every term, unweighted, and statistics for the log. Nothing is detached: SIGReg alone prevents collapse."""
    args, history, everywhere = model.args, model.args.history_size, model.training
    embeddings, conds = model.encode(pixels), model.condition(actions)  # (B, T, D), (B, T − 1, D)
    predicted = model.predict(embeddings[:, :history], conds[:, :history])
    rolled = model.rollout(embeddings[:, :history], conds[:, : history + args.rollout_steps - 1])
    ahead, further = slice(args.num_preds, args.num_preds + history), slice(history, history + args.rollout_steps)
    points, norms = model.points(embeddings)
    guesses, targets = model.points(predicted)[0].flatten(0, 1), points[:, ahead].flatten(0, 1)
    terms = {"tangent": F.mse_loss(predicted.float(), embeddings[:, ahead].float())}
    terms["pred"] = terms["tangent"] if args.geometry == "lewm" else model.distance(guesses, targets).square().mean()
    terms["sigreg"] = sigreg(embeddings, directions, args.sigreg_knots, args.sigreg_range, everywhere)
    terms["rollout"] = F.mse_loss(rolled.float(), embeddings[:, further].float())
    terms["rollout_hyp"] = model.distance(model.points(rolled)[0], points[:, further]).square().mean()
    terms["radius"] = F.relu(norms - args.radius_target).square().mean()

    # Each rank scores its own rows, against the negatives of all.
    gathered = [ranks.concat_with_grad(x) if everywhere else x for x in (targets, guesses)]
    forward = model.distance(guesses[:, None], gathered[0])
    backward = forward.T if len(gathered[0]) == len(targets) else model.distance(targets[:, None], gathered[1])
    labels = torch.arange(len(guesses), device=guesses.device) + ranks.rank() * len(guesses) * everywhere
    logits = torch.cat([forward, backward]) / -args.temperature
    terms["contrastive"] = F.cross_entropy(logits, labels.repeat(2), label_smoothing=args.label_smoothing)
    positive, others = forward.gather(1, labels[:, None]).mean(), max(1, forward.shape[1] - 1)
    stats = {"positive_distance": positive, "negative_distance": (forward.sum(1).mean() - positive) / others}
    stats |= {
        "tangent_norm": norms.mean(),
        "near_cap": (safe_norm(points) > 0.95 * args.max_tangent_norm).float().mean(),
    }
    if model.hyperbolic:
        penalty, aperture = model.cone(points[:, : -args.cone_offset], points[:, args.cone_offset :])
        terms["cone"] = penalty.mean()
        stats |= {
            "curvature": model.c,
            "ball_radius": safe_norm(model.ball(points)).mean(),
            "aperture": aperture.mean(),
        }
    return terms, {name: value.detach() for name, value in stats.items()}


def total_loss(terms: dict[str, Tensor], args: Namespace, step: float = math.inf) -> Tensor:
    fade = min(1.0, (step + 1) / max(1, args.rollout_warmup))
    weights = {name: getattr(args, f"{name}_weight") * (fade if "rollout" in name else 1) for name in terms}
    return torch.stack([weight * terms[name] for name, weight in weights.items() if weight or name == "pred"]).sum()


# ---------------------------------------------------------------------------------------------------------- planning


@torch.no_grad()
def plan(model: JEPA, context: Tensor, past: Tensor, goal: Tensor, trm: str, generator: torch.Generator) -> Tensor:
    """The cross-entropy method, for a batch of goals at once. Returns blocks of raw actions (B, horizon, A)."""
    args, (mean, deviation, least, greatest) = model.args, model.action_stats
    mean, deviation = (x.expand(len(goal), 1, args.horizon, -1) for x in (mean, deviation))
    for _ in range(args.cem_iterations):
        noise = torch.randn(len(goal), args.cem_samples, *mean.shape[2:], generator=generator, device=goal.device)
        noise[:, 0] = 0  # the best plan so far stays in the running
        candidates = torch.addcmul(mean, deviation, noise)
        best = model.cost(context, past, candidates, goal, trm)["total"].topk(args.cem_elites, largest=False).indices
        elites = candidates.take_along_dim(best[:, :, None, None], 1)
        mean, deviation = elites.mean(1, keepdim=True), elites.std(1, keepdim=True)
    return mean[:, 0].clamp(least, greatest)


def embed_episodes(model: JEPA, windows: data.Windows, frames: int) -> list[Tensor]:
    """Whole episodes, spread over the set, of about `frames` frames together."""
    device, stride = model.action_stats.device, int(np.ptp(windows.stretches[:, 2:], axis=1).sum() // frames) + 1
    clips = [
        w.cache.frames(w.episode)[w.first : w.end, 0] for w in itertools.islice(windows.episodes(), 0, None, stride)
    ]
    return [torch.cat([model.encode(part.to(device)) for part in torch.tensor(clip).split(128)]) for clip in clips]


def fit_trm(model: JEPA, train: data.Windows) -> None:
    """The trajectory reachability metric (arXiv 2605.22164): regress the time between two frames of one episode."""
    args, rng = model.args, np.random.default_rng(model.args.seed)
    episodes = embed_episodes(model, train, 50_000)
    features, lengths = model.trm_features(torch.cat(episodes)), np.array([len(episode) for episode in episodes])
    model.trm_stats[0], model.trm_stats[1] = features.mean(0), features.std(0).mean() + 1e-8
    ranks.seed(features.device, args.seed)
    model.trm.load_state_dict(trm_head(args.d_model).state_dict())
    optimizer = torch.optim.AdamW(model.trm.requires_grad_().parameters(), fused=True)
    with torch.enable_grad():
        for step in range(args.trm_steps):
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / args.trm_steps)
            chosen = rng.integers(len(lengths), size=256)
            gaps = rng.integers(lengths[chosen])  # the gap is drawn first, so long ones are as common as short ones
            first = (lengths.cumsum() - lengths)[chosen] + rng.integers(lengths[chosen] - gaps)
            a, b = torch.from_numpy(rng.permuted(np.stack([first, first + gaps]), axis=0)).to(features.device)
            target = torch.from_numpy(np.float32(gaps / lengths.max())).to(features.device)
            jitter = args.trm_noise * model.trm_stats[1] * torch.randn_like(features[a])
            excess = model.reachability(features[a] + jitter, features[b]) - target
            (torch.where(excess > 0, 1 - args.trm_expectile, args.trm_expectile) * excess.square()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for parameter in model.trm.requires_grad_(False).parameters():
        parameter.copy_(ranks.mean(parameter))  # GPUs do not add in a fixed order


def act(
    model: JEPA, world: World, pairs: np.ndarray, budget: int, trm: str, seed: int, means: metrics.Means | None = None
) -> list[list[np.ndarray]]:
    """Carry out plans, from starts to goals (N, 2, state). Each path ends at its goal, or when the budget does."""
    args, device = model.args, model.action_stats.device

    def see(states: Any) -> Tensor:
        frames = np.stack([world.render(state, args.height, args.width, args.fit)[0] for state in states])
        return model.encode(torch.from_numpy(frames).to(device))

    paths, steppers, goals = (
        [[start] for start in pairs[:, 0]],
        list(map(world.simulator, pairs[:, 0])),
        see(pairs[:, 1]),
    )
    generator, skip = torch.Generator(device).manual_seed(seed), model.action_stats.shape[1] // 2
    past = goals.new_zeros(len(pairs), 0, 2 * skip)
    for _ in range(math.ceil(budget / (skip * args.replan_every))):
        going = [i for i, path in enumerate(paths) if not world.reached(path[-1], pairs[i, 1])]
        if not going:
            break
        context = torch.stack(
            [see([paths[i][-1 - skip * back] for i in going]) for back in range(past.shape[1], -1, -1)], 1
        )
        began, blocks = time.perf_counter(), past.new_zeros(len(pairs), args.replan_every, 2 * skip)
        chosen = plan(model, context, past[going], goals[going], trm, generator)
        blocks[going] = chosen[:, : args.replan_every]
        steps = blocks.reshape(len(pairs), -1, 2).cpu().numpy()
        if means:
            means.add("plan_seconds", torch.full((len(going),), (time.perf_counter() - began) / len(going)))
            for name, part in model.cost(
                context, past[going], chosen[:, None], goals[going], trm.replace("hybrid", "add")
            ).items():
                means.add(f"cost/{name}", part)
        for i in going:
            walk(world, steppers[i], paths[i], steps[i][: budget + 1 - len(paths[i])], pairs[i, 1])
        past = torch.cat([past, blocks], 1)
        past = past[:, max(0, past.shape[1] + 1 - args.history_size) :]
    return paths


def walk(world: World, step: Any, path: list[np.ndarray], actions: np.ndarray, goal: np.ndarray) -> list[np.ndarray]:
    for action in actions:
        if not world.reached(path[-1], goal):
            path.append(step(action))
    return path


# -------------------------------------------------------------------------------------------------------- evaluation


def goal_pairs(val: data.Windows, world: World, args: Args, hard: bool) -> np.ndarray:
    """Held-out starts and goals (N, 2, state), always the same. A hard goal comes from any held-out frame."""
    own, rng = val.stretches[val.stretches[:, 0] == 0], np.random.default_rng(0)
    pairs: list[tuple[np.ndarray, np.ndarray]] = []
    gap = 0 if hard else max(1, round(args.goal_steps / val.caches[0].stride))
    windows = data.Windows(val.caches, own, gap + 1)
    require(len(windows), f"--goal_steps {args.goal_steps} is longer than the world's episodes")
    for _ in range(100 * args.eval_episodes):
        first = windows.draw(rng)
        second = windows.draw(rng) if hard else first
        pair = first.cache.state(first.episode)[first.start], first.cache.state(second.episode)[second.start + gap]
        if len(pairs) < args.eval_episodes and (world.is_hard if hard else world.is_task)(*pair):
            pairs.append(pair)
    return np.array(pairs)


def planning_scores(model: JEPA, val: data.Windows, world: World, args: Args) -> dict[str, float]:
    means, usual = metrics.Means(), goal_pairs(val, world, args, False)
    trials = {"success": (usual, args.budget, args.trm)}
    if args.trm != "none":
        hard = goal_pairs(val, world, args, True)
        trials |= {
            "success_hard": (hard, args.hard_budget, args.trm),
            "success_hard_no_trm": (hard, args.hard_budget, "none"),
        }
    for name, (pairs, budget, trm) in trials.items():
        for first in ranks.share(range(0, len(pairs), 10)):
            some = pairs[first : first + 10]
            paths = act(model, world, some, budget, trm, first, means if name == "success" else None)
            means.add(name, torch.tensor([world.reached(path[-1], goal) for path, (_, goal) in zip(paths, some)]))
            for index, (start, goal) in enumerate(some, first) if name != "success_hard_no_trm" else ():
                path = walk(
                    world,
                    world.simulator(start),
                    [start],
                    np.random.default_rng(index).uniform(-1, 1, (budget, 2)),
                    goal,
                )
                means.add(f"{name}_random", torch.tensor(world.reached(path[-1], goal)))
    scores = dict(sorted(means.result().items(), key=lambda item: not item[0].startswith("success")))
    for name in trials.keys() & scores.keys():
        scores[f"interval/{name}_low"], scores[f"interval/{name}_high"] = metrics.wilson(
            scores[name], len(trials[name][0])
        )
    return scores | {"episodes": len(usual)}


def probe_r2(model: JEPA, train: data.Windows, val: data.Windows) -> float:
    """How much of the state's variance a ridge regression from the embedding explains, on held-out frames."""
    sets = []
    for windows in (train, val):
        chosen = data.Windows(windows.caches, windows.stretches[windows.stretches[:, 0] == 0], 1).spread(
            8 if model.args.smoke else 2000
        )
        groups = (chosen[first : first + 128] for first in range(0, len(chosen), 128))
        pixels = (torch.tensor(np.stack([w.cache.frames(w.episode)[w.start, 0] for w in group])) for group in groups)
        x = torch.cat([model.encode(part.to(model.action_stats.device)).cpu() for part in pixels]).double()
        y = torch.tensor(np.stack([w.cache.state(w.episode)[w.start] for w in chosen])).double()
        sets.append((x[y.isfinite().all(1)], y[y.isfinite().all(1)]))
    (x, y), (x_val, y_val) = sets
    x_val, x = ((part - x.mean(0)) / (x.std(0) + 1e-12) for part in (x_val, x))
    weights = torch.linalg.solve(x.T @ x + 1e-3 * len(x) * torch.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    errors, varies = (x_val @ weights + y.mean(0) - y_val).square().mean(0), y_val.var(0) > 1e-10
    return (1 - errors / y_val.var(0, correction=0))[varies].mean().item()


@torch.no_grad()
def evaluate(model: JEPA, run: Run, train: data.Windows, val: data.Windows) -> dict[str, float]:
    args, means, history, source = run.args, metrics.Means(), run.args.history_size, val.caches[0].source
    if args.trm != "none":
        fit_trm(model, train)

    def read(window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
        return read_window(val.span, window, rng) | {"other": read_window(val.span, val.draw(rng), rng)["actions"]}

    for _, batch in data.eval_batches(
        val.spread(args.eval_batches * args.batch_size), read, args.batch_size, run.device
    ):
        terms, _ = loss_terms(model, batch["pixels"], batch["actions"], draw_directions(args, run.device))
        means.add("loss", total_loss(terms, args).expand(len(batch["pixels"])))
        embeddings, both = model.encode(batch["pixels"]), torch.stack([batch["actions"], batch["other"]], 1)
        past, candidates = batch["actions"][:, : history - 1], both[:, :, history - 1 :]
        true, other = model.cost(embeddings[:, :history], past, candidates, embeddings[:, -1], "none")["total"].T
        means.add("action_accuracy", (true < other) + 0.5 * (true == other))
    scores = means.result()
    if len(set(val.caches[0].index["state_dim"]) - {0}) == 1 and all(val.caches[0].index["state_dim"]):
        ranks.seed(run.device, args.seed)
        untrained = JEPA(args, model.action_stats.shape[1]).to(run.device).eval()
        scores |= {"probe_r2": probe_r2(model, train, val), "probe_r2_untrained": probe_r2(untrained, train, val)}
    if isinstance(source, World) and args.eval_episodes:
        scores |= planning_scores(model, val, source, args)
    return dict(sorted(scores.items(), key=lambda item: "/" in item[0]))


@torch.no_grad()
def plan_video(model: JEPA, val: data.Windows, world: World, args: Args) -> np.ndarray:
    """Four plans as they are carried out, each beside its goal, which is framed in green."""
    hard = goal_pairs(val, world, args, True)[: 2 * (args.trm != "none")]
    pairs = np.array([*goal_pairs(val, world, args, False)[: 4 - len(hard)], *hard])
    paths = act(model, world, pairs, args.hard_budget if len(hard) else args.budget, args.trm, 0)

    def framed(state: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
        return np.asarray(ImageOps.expand(world.draw(state, world.cameras[0], 128), 4, colour))

    def tile(path: list[np.ndarray], goal: np.ndarray, t: int) -> np.ndarray:
        return np.hstack([framed(path[min(t, len(path) - 1)], (128, 128, 128)), framed(goal, (40, 170, 90))])

    times = range(max(map(len, paths)) + 10)
    return video.side_by_side(np.array([[tile(*both, t) for both in zip(paths, pairs[:, 1])] for t in times]))


@torch.no_grad()
def plan_picture(model: JEPA, val: data.Windows) -> np.ndarray:
    """With no world to act in. Each row is a start, the held-out frames nearest to the plan's steps, and the goal."""
    device, rng = model.action_stats.device, np.random.default_rng(0)
    bank = data.collate([read_window(val.span, window, rng) for window in val.spread(64)])["pixels"].to(device)
    embeddings = torch.stack([model.encode(clip) for clip in bank])
    rows = slice(None, None, len(bank) // 4 + 1)
    start, past = embeddings[rows, :1], embeddings.new_zeros(len(bank[rows]), 0, model.action_stats.shape[1])
    blocks = plan(model, start, past, embeddings[rows, -1], model.args.trm, torch.Generator(device).manual_seed(0))
    path = model.rollout(start, model.condition(blocks))
    nearest = bank.flatten(0, 1)[(path[:, :, None] - embeddings.flatten(0, 1)).square().sum(-1).argmin(-1)]
    return video.grid(video.to_uint8(torch.cat([bank[rows, :1], nearest, bank[rows, -1:]], 1)))


@torch.no_grad()
def disc_picture(model: JEPA, val: data.Windows) -> np.ndarray:
    """Held-out episodes, from a dot at each start. Radii are the true ones; angles are in the points' main plane."""
    episodes = [model.points(episode)[0] for episode in embed_episodes(model, val, 300)[:12]]
    largest = safe_norm(torch.cat(episodes)).max()
    episodes = [(model.ball(u) if model.hyperbolic else u / largest).cpu() for u in episodes]
    plane = torch.linalg.svd(torch.cat(episodes), full_matrices=False).Vh[:2]
    canvas = Canvas(512, 512, (-1.03, -1.03), 2.06, (255, 255, 255))
    canvas.disc(0, 0, 1, (246, 246, 242), (60, 60, 60))
    for index, points in enumerate(episodes):
        flat = (F.normalize(points @ plane.T) * safe_norm(points)).tolist()
        red, green, blue = (int(255 * part) for part in colorsys.hsv_to_rgb(index / len(episodes), 0.8, 0.8))
        canvas.line(flat, (red, green, blue), 2)
        canvas.disc(flat[0][0], flat[0][1], 0.02, (red, green, blue))
    return np.asarray(canvas.finish())


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "adaln", "encoder.0.")  # these get AdamW, not Muon


def main() -> int:
    args = parse_args()
    sources = data.open_sources(args, args.data, actions=True)
    run = Run(args, sources)
    device = run.device

    for source in sources:
        if len(source.cameras) > 1:
            say(f"{source.name}: this model sees one camera, {source.cameras[0]}; --cameras chooses another")
            source.cameras = source.cameras[:1]
    caches = [data.EpisodeCache(source, args, (args.height, args.width)).prepare() for source in sources]
    run.same("dataset's contents", " ".join(cache.contents for cache in caches))
    blocks = {(cache.action_count, width) for cache in caches for width in cache.index["action_dim"]}
    require(
        len(blocks) == 1, f"this model has one action space, and the data have several (frameskip, width): {blocks}"
    )
    train, val = data.split(caches, window_length(args))
    batches = data.Batches(lambda rng: read_window(train.span, train.draw(rng), rng), args, device, run.step)

    model, resumed = JEPA(args, math.prod(blocks.pop())).to(device), bool(run.saved)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = Guard(model, optimizer, args)
    world = sources[0] if isinstance(sources[0], World) and args.eval_episodes else None
    best = "success" if world else "action_accuracy"
    run.start(model, guard, best=best, unit=("windows", 1), data_shaped=("action_embed.0", "action_stats"))
    if not resumed:
        model.action_stats.copy_(action_stats(train))
    run.count_flops(lambda: model(**batches.example(), directions=draw_directions(args, device)))
    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    for step in itertools.count(run.step):
        if run.eval_due:
            with run.evaluating():
                run.log_eval(evaluate(model, run, train, val))
                run.sample("disc", partial(disc_picture, model, val))
                if world:
                    run.sample("plan", partial(plan_video, model, val, world, args), fps=10)
                else:
                    run.sample("plan", partial(plan_picture, model, val))
        if run.save_due:
            run.save()
        if run.over:
            break

        optimizer.set_lr(cosine(step, args))
        for micro, batch in enumerate(next(batches)):
            ranks.seed(device, args.seed, step, micro, ranks.rank())
            with ranks.sync_if(net, micro == args.grad_accum - 1):
                with run.autocast():
                    terms, stats = net(batch["pixels"], batch["actions"], draw_directions(args, device, step, micro))
                guard.backward(total_loss(terms, args, step), terms | stats)
        run.log_step(guard.step(run.stop_votes()), batches.waited)

    settings = (
        "goal_steps budget hard_budget frame_stride horizon replan_every cem_samples cem_iterations cem_elites trm"
    )
    return run.finish(protocol={name: getattr(args, name) for name in settings.split()})


if __name__ == "__main__":
    run_main(main)
