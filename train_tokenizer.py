"""Dreamer 4's video tokenizer (arXiv 2509.24527): a causal transformer autoencoder, trained by masked autoencoding.

python train_tokenizer.py --data /my/episodes
torchrun --nproc_per_node=8 train_tokenizer.py --data /my/episodes --preset full

The network is model.Tokenizer, because train_ctrlworld.py uses it too. See docs/tokenizer.md.
"""

import itertools
import math
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import Tokenizer, from_mmbench2, latent_grid, to_mmbench2
from optim import Guard, MuonAdamW, cosine
from support import checkpoints, flags, metrics, ranks, video
from support.errors import require, run_main
from support.files import load_pt
from support.flags import Args, Preset
from support.logs import say
from support.run import Run

# ------------------------------------------------------------------------------------------------------------- flags

NO_EFFECT = ("shard_cache_size", "prefetch_factor", "samples_per_shard", "val_samples_per_shard", "print_every")


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.Flags(
        __file__,
        __doc__,
        data=["world:push"],
        max_steps=Preset(2500, 30_000, 300_000),
        batch_size=Preset(8, 16, 12),
        optimizer=Preset("muon", "muon", "adamw"),
        lr=Preset(4e-3, 1e-3, 1e-4),
        min_lr_ratio=Preset(0.02, 0.05, 1.0),
        warmup_steps=Preset(30, 500, 0),
        eval_batches=32,
        grad_checkpoint=Preset(False, False, True),
        num_workers=Preset(1, 4, 8),
    )
    flag = parser.flag
    parser.section("data")
    flags.add_source_flags(parser)
    parser.values["frame_stride"] = Preset(0, 0, 1)
    flag("seq_len", Preset(2, 8, 24), "frames in a clip", low=1)
    flag("val_data_dir", [], "validate on these datasets, and train on all of --data", nargs="+", type=flags.source)
    flag("val_unseen_data_dir", [], "datasets of new tasks, reported task by task", nargs="+", type=flags.source)
    flag(
        "task_weighting", "valid_starts", "even over windows, or tasks", choices=["valid_starts", "uniform", "targeted"]
    )
    flag("targeted_tasks", [], "the tasks that `targeted` favours", nargs="+")
    flag("targeted_alpha", 0.5, "their share of the windows", high=1)
    parser.section("network")
    flag("arch", "anchored", "ours, or the function of nicklashansen/mmbench2", choices=["anchored", "mmbench2"])
    flag("height H", Preset(64, 128, 224), "of a frame, in px", low=1, high=8192)
    flag("width W", Preset(64, 128, 224), "of a frame, in px", low=1, high=8192)
    flag("channels C", 3, "frames are RGB; grey ones are converted", low=3, high=3)
    flag("patch", Preset(8, 8, 14), "side of a patch, in px", low=1)
    flag("d_model", Preset(96, 256, 512), "width of a token", low=2)
    flag("n_heads", Preset(2, 4, 8), "attention heads", low=1)
    flag("depth", Preset(2, 4, 12), "layers in the encoder, and in the decoder", low=1)
    flag("n_latents", Preset(16, 64, 64), "latents a frame", low=1)
    flag("d_bottleneck", Preset(16, 16, 64), "channels a latent", low=1)
    flag("mlp_ratio", Preset(3.0, 3.0, 4.0), "the SwiGLU is two thirds of this times as wide as a token", low=1)
    flag("time_every", Preset(2, 2, 1), "layers between attentions over time; 0 for none")
    parser.section("loss")
    flag("dropout", Preset(0.0, 0.0, 0.05), "on attention weights and residual branches", high=0.99)
    flag("mae_p_min", 0.0, "each frame masks a share of its patches, drawn between this", high=1)
    flag("mae_p_max", Preset(0.0, 0.5, 0.9), "and this", high=1)
    flag("unmasked_weight", Preset(1.0, 1.0, 0.0), "weight of a visible patch in the loss; a masked one has 1")
    flag(
        "latent_noise",
        Preset(0.25, 0.25, 0.0),
        "the decoder sees noise of σ ~ U(0, this), and learns to forgive errors",
    )
    flag("lpips_weight", Preset(0.0, 0.2, 0.2), "weight of the perceptual term")
    flag("lpips_frac", 0.5, "share of a clip's frames that it sees", low=1e-3, high=1)
    flag("lpips_net", "alex", "its backbone", choices=metrics.BACKBONES)
    flag("lpips_weights", None, "that backbone's ImageNet weights, in place of torchvision's download", type=flags.path)
    flag("grad_clip_enc", None, "largest gradient norm of the encoder; by default --clip", type=float)
    flag("grad_clip_dec", None, "the same for the decoder", type=float)
    parser.section("outputs")
    flag("viz_every", Preset(0, 2000, 5000), "steps between pictures; each evaluation writes them too")
    flag("viz_max_items", 4, "clips in a picture", low=1)
    flag("viz_max_T", Preset(2, 4, 4), "frames of each", low=1)
    flag("export", None, "write the final weights here, as a checkpoint of mmbench2", type=flags.path)
    for name in NO_EFFECT:
        flag(name, 0, "accepted, with no effect: frames are memory-mapped, and the bar shows the loss")
    parser.alias(data="data_dirs", out="ckpt_dir", eval_every="val_every", eval_batches="val_batches")
    args = parser.parse(argv)

    if args.init and (published := from_mmbench2(load_pt(Path(args.init), mmap=True))):
        args.prefer(**published["args"])
    shards = [flags.path(f"data/{name}-shards") for name in ("expert", "mixed-large", "mixed-small", "zeros")]
    if "data" not in args.given and (found := [folder for folder in shards if os.path.isdir(folder)]):
        args.prefer(data=found, val_data_dir=[flags.path("data/val-shards")] * os.path.isdir("data/val-shards"))
    if args.smoke:
        args.prefer(seq_len=min(args.seq_len, 4))
    for name in NO_EFFECT:
        if getattr(args, name):
            say(f"--{name} has no effect here")
    require(
        args.height % args.patch == args.width % args.patch == 0, "--height and --width must be multiples of --patch"
    )
    require(args.d_model % (2 * args.n_heads) == 0, "--d_model must be a multiple of twice --n_heads")
    require(args.mae_p_min <= args.mae_p_max, "--mae_p_min is above --mae_p_max")
    rows, columns = args.height // args.patch, args.width // args.patch
    tiled = args.arch == "mmbench2" or columns % latent_grid(args)[1] == 0
    require(tiled, f"--n_latents {args.n_latents} cannot share the {rows} × {columns} patches out in equal blocks")
    require(
        not args.export or args.arch == "mmbench2", "--export writes mmbench2's format, so it needs --arch mmbench2"
    )
    checkpoints.check_export(args.export, args.out)
    return args


# -------------------------------------------------------------------------------------------------------------- data

DOMAINS = {"mw": "metaworld", "ms": "maniskill", "mujoco": "mujoco", "bipedal": "box2d", "lunarlander": "box2d"}
DOMAINS |= {"rd": "robodesk", "og": "ogbench", "pygame": "pygame", "atari": "atari"}


def task_of(window: data.Window) -> str:
    return window.fact("task") or window.cache.source.name


def domain_of(window: data.Window) -> str:
    prefix, dash, _ = task_of(window).partition("-")
    return DOMAINS[prefix] if dash and prefix in DOMAINS else window.cache.source.name


def weigh_tasks(windows: data.Windows, args: Args) -> None:
    """Give each task its share of the draws. Within a task, every window is as likely as any other."""
    tasks = [task_of(window) for window in windows.episodes()]
    sizes: Counter[str] = Counter()
    for task, count in zip(tasks, windows.counts):
        sizes[task] += count
    shares = dict.fromkeys(sizes, 1.0)
    if args.task_weighting == "targeted":
        wanted = {task for text in args.targeted_tasks for task in ([text] if text in sizes else text.split(","))}
        targeted = wanted & set(sizes)
        if wanted - targeted:
            say(f"--targeted_tasks that are not in the training data: {', '.join(sorted(wanted - targeted))}")
        if 0 < len(targeted) < len(sizes):
            inside, outside = (
                args.targeted_alpha / len(targeted),
                (1 - args.targeted_alpha) / (len(sizes) - len(targeted)),
            )
            shares = {task: inside if task in targeted else outside for task in sizes}
    windows.weigh(windows.counts * np.array([shares[task] / sizes[task] for task in tasks]))


def read_clip(args: Args, domains: list[str], window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
    """One camera's clip, with everything that is random about its loss."""
    frames = window.cache.frames(window.episode)
    rates = rng.uniform(args.mae_p_min, args.mae_p_max, (args.seq_len, 1))
    sigmas = rng.uniform(0, args.latent_noise, (args.seq_len, 1, 1))
    return {
        "clip": frames[window.start : window.start + args.seq_len, rng.integers(frames.shape[1])],  # (T, 3, H, W) uint8
        "masked": rng.random((args.seq_len, args.height * args.width // args.patch**2)) < rates,  # (T, P)
        "judged": rng.permutation(args.seq_len)[: math.ceil(args.lpips_frac * args.seq_len)],  # frames that LPIPS sees
        "noise": np.float32(sigmas * rng.standard_normal((args.seq_len, args.n_latents, args.d_bottleneck))),
        "domain": domains.index(domain_of(window)),
    }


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


def patch_weights(micros: list[data.Batch], args: Args) -> list[Tensor]:
    """Each patch's weight in the loss. Over a whole step, on all ranks, the weights average 1."""
    weights = [torch.where(batch["masked"], 1.0, args.unmasked_weight) for batch in micros]
    mean = ranks.mean(torch.stack(weights).mean())
    return [torch.where(mean > 0, weight / mean, 1.0) for weight in weights]  # with nothing masked, all patches count


def reconstruction_loss(
    net: nn.Module, model: Tokenizer, batch: data.Batch, weights: Tensor, lpips: nn.Module | None, domains: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The raw loss terms, and statistics for the log."""
    target = model.patchify(batch["clip"])  # (B, T, P, 3 × patch²)
    predicted, latents = net(target, batch["masked"], batch["noise"])
    predicted, latents = predicted.float(), latents.detach().float()
    errors = F.mse_loss(predicted, target, reduction="none").mean(-1)
    terms = {"mse": (errors * weights).mean()}
    if lpips is not None:
        filled = torch.where(weights[..., None] > 0, predicted, target)
        chosen = torch.arange(len(target), device=target.device)[:, None], batch["judged"]
        terms["lpips"] = lpips(*(model.unpatchify(x[chosen]).flatten(0, 1) for x in (filled, target))).mean()
    stats = {"masked": batch["masked"].float().mean(), "latent_mean": latents.mean(), "latent_std": latents.std()}
    stats["latent_max"] = latents.abs().max()
    per_clip = errors.detach().mean((1, 2))
    for domain in range(domains):
        inside = batch["domain"] == domain
        stats |= {f"error/{domain}": (per_clip * inside).mean(), f"share/{domain}": inside.float().mean()}
    return terms, stats


def with_psnr(stats: dict[str, float], domains: list[str]) -> dict[str, float]:
    """Turn the step's errors by domain, now summed over all ranks, into dB."""
    parts = {name: (stats.pop(f"error/{i}"), stats.pop(f"share/{i}")) for i, name in enumerate(domains)}
    stats["psnr"] = metrics.psnr(sum(error for error, _ in parts.values()))
    return stats | {
        f"domain/{name}/psnr": metrics.psnr(error / share) for name, (error, share) in parts.items() if share
    }


# -------------------------------------------------------------------------------------------------------- evaluation


def mean_image(train: data.Windows) -> Tensor:
    """Of up to 2,000 frames from each camera, spread over the training set."""
    total, count = 0.0, 0
    for window in data.Windows(train.caches, train.stretches, 1).spread(2000):
        views = window.cache.frames(window.episode)[window.start]
        total, count = total + views.sum(0, dtype=np.float64), count + len(views)
    return torch.tensor(total / count / 255, dtype=torch.float32)


def downsampled(frames: Tensor, args: Args) -> Tensor:
    """Frames shrunk to as many numbers as their latents, and enlarged again."""
    scale = min(1, math.sqrt(args.n_latents * args.d_bottleneck / frames[0, 0].numel()))
    size = max(1, round(args.height * scale)), max(1, round(args.width * scale))
    small = F.interpolate(frames.flatten(0, 1), size, mode="bilinear", antialias=True)
    return F.interpolate(small, frames.shape[-2:], mode="bicubic").clamp(0, 1).view_as(frames)


@torch.no_grad()
def evaluate(
    model: Tokenizer,
    run: Run,
    val: data.Windows,
    unseen: data.Windows,
    read: Any,
    mean: Tensor,
    lpips: nn.Module | None,
) -> dict[str, float]:
    args, means = run.args, metrics.Means()
    count = args.eval_batches * args.batch_size
    for windows, batch in data.eval_batches(val.spread(count), read, args.batch_size, run.device):
        truth = batch["clip"] / 255
        with run.autocast():
            rebuilt = model.decode(model.encode(truth)).float()
        errors = metrics.squared_error(rebuilt, truth)
        means.add("psnr", errors)
        means.add("psnr_mean_image", metrics.squared_error(mean, truth))
        means.add("psnr_downsampled", metrics.squared_error(downsampled(truth, args), truth))
        means.add("mse", errors)
        means.add("ssim", metrics.ssim(rebuilt, truth))
        if lpips is not None:
            means.add("lpips", lpips(rebuilt.flatten(0, 1), truth.flatten(0, 1)))
        for window, error in zip(windows, errors):
            means.add(f"domain/{domain_of(window)}/psnr", error)
    tasks = np.array([task_of(window) for window in unseen.episodes()])
    each = [data.Windows(unseen.caches, unseen.stretches[tasks == task], args.seq_len) for task in np.unique(tasks)]
    chosen = [window for task in each for window in task.spread(max(4, count // len(each)))]
    for windows, batch in data.eval_batches(chosen, read, args.batch_size, run.device):
        with run.autocast():
            errors = metrics.squared_error(model.decode(model.encode(batch["clip"])), batch["clip"] / 255)
        means.add("unseen/psnr", errors)
        for window, error in zip(windows, errors):
            means.add(f"unseen/{task_of(window)}/psnr", error)
    return means.result()


@torch.no_grad()
def picture(model: Tokenizer, run: Run, windows: data.Windows, read: Any, masking: bool) -> np.ndarray:
    """Rows: target, masked input, masked patches filled in, reconstruction. Without masking, the first and last."""
    args, rng = run.args, np.random.default_rng(0)
    batch = data.to_device(data.collate([read(w, rng) for w in windows.spread(args.viz_max_items)]), run.device)
    target, masked = model.patchify(batch["clip"]), batch["masked"] & masking
    rebuilt, masked = model(target, masked)[0], masked[..., None]
    rows = [target, target * ~masked, torch.where(masked, rebuilt, target), rebuilt] if masking else [target, rebuilt]
    return video.grid(
        video.to_uint8(torch.stack([model.unpatchify(r)[:, : args.viz_max_T].flatten(0, 1) for r in rows]))
    )


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("_proj", "_head", "latents", "queries", "positions")  # these get AdamW, not Muon


def main() -> int:
    args = parse_args()
    sources = [data.open_sources(args, paths) for paths in (args.data, args.val_data_dir, args.val_unseen_data_dir)]
    run = Run(args, sources[0])
    device = run.device

    lpips = metrics.find_lpips(args.lpips_net, args.lpips_weights, min(args.height, args.width), args.lpips_weight > 0)
    if isinstance(lpips, str) and args.lpips_weight:
        require("lpips_weight" not in args.given or args.eval_only, f"--lpips_weight cannot be honoured. {lpips}")
        say(f"WARNING: training without LPIPS. {lpips}")
        args.lpips_weight = 0.0
    judge = None if isinstance(lpips, str) else lpips.to(device)

    size = args.height, args.width
    caches = [[data.EpisodeCache(source, args, size).prepare() for source in group] for group in sources]
    run.same("dataset's contents", " ".join(cache.contents for cache in caches[0]))
    train, val, unseen = (data.Windows(group, data.whole_episodes(group), args.seq_len) for group in caches)
    if not args.val_data_dir:
        train, val = data.split(caches[0], args.seq_len)
    require(len(train) and len(val), f"no episode to train on, or to validate on, has --seq_len {args.seq_len} frames")
    if args.task_weighting != "valid_starts":
        weigh_tasks(train, args)
    domains = sorted({domain_of(window) for windows in (train, val, unseen) for window in windows.episodes()})
    read, mean = partial(read_clip, args, domains), mean_image(train).to(device)
    batches = data.Batches(lambda rng: read(train.draw(rng), rng), args, device, run.step)

    model = Tokenizer(args).to(device)
    model.encoder.recompute = model.decoder.recompute = args.grad_checkpoint
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    clips = {"encoder": args.grad_clip_enc, "decoder": args.grad_clip_dec}
    guard = Guard(model, optimizer, args, {name: args.clip if clip is None else clip for name, clip in clips.items()})
    rms = RunningRMS(run.saved.get("rms", {}))
    run.start(
        model,
        guard,
        best="psnr",
        unit=("frames", args.seq_len),
        extra={"rms": rms.state},
        convert=lambda path: (from_mmbench2(load_pt(Path(path))) or {}).get("model"),
    )
    run.count_flops(lambda: model(model.patchify(batches.example()["clip"])))
    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model
    term_weights = {"mse": 1.0, "lpips": args.lpips_weight}

    for step in itertools.count(run.step):
        if run.eval_due or run.picture_due(args.viz_every):
            with run.evaluating():
                if run.eval_due:
                    run.log_eval(evaluate(model, run, val, unseen, read, mean, judge))
                run.sample("train", partial(picture, model, run, train, read, True))
                run.sample("val", partial(picture, model, run, val, read, False))
        if run.save_due:
            run.save()
        if run.over:
            break

        optimizer.set_lr(cosine(step, args))
        micros = next(batches)
        for micro, (batch, weights) in enumerate(zip(micros, patch_weights(micros, args))):
            ranks.seed(device, args.seed, step, micro, ranks.rank())
            with ranks.sync_if(net, micro == args.grad_accum - 1):
                with run.autocast():
                    perceptual = judge if args.lpips_weight else None
                    terms, stats = reconstruction_loss(net, model, batch, weights, perceptual, len(domains))
                scaled = {f"{name}_normalised": term / rms[name] for name, term in terms.items()}
                loss = torch.stack([term_weights[name] * scaled[f"{name}_normalised"] for name in terms]).sum()
                guard.backward(loss, terms | scaled | stats | (guard.weight_norms() if run.log_due else {}))
        row = guard.step(run.stop_votes())
        if not guard.bad_steps:
            for name in terms:
                rms.update(name, row[name])
        run.log_step(with_psnr(row, domains), batches.waited)

    if args.export:
        run.export(args.export, to_mmbench2(model) | {"step": run.step, "epoch": 0, "opt": {}})
    return run.finish()


if __name__ == "__main__":
    run_main(main)
