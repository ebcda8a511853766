"""Our side of each benchmark, through the trainers' own functions."""

import os
from argparse import Namespace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import data
import train_jepa
import train_moe
import train_tokenizer
from model import fused_cross_entropy
from optim import MuonAdamW, NanGuard, as_matrices
from parts.jepa import planner
from sources import open_source
from support.errors import require
from support.metrics import StepStats
from tools.bench import worker
from tools.bench.worker import Case


def flags_of(trainer: Any, bench: Namespace, *words: str) -> Any:
    common = {name: getattr(bench, name) for name in ("preset", "device", "precision", "cache")}
    return trainer.parse_args([*(f"--{name}={value}" for name, value in common.items()), *words])


def clips(bench: Namespace, *words: str) -> tuple[Any, data.Batches]:
    args = flags_of(train_tokenizer, bench, "--data", bench.data, "--arch=anchored", *words)  # a transformer, as theirs
    cache = data.EpisodeCache(data.open_sources(args, args.data)[0], args, (args.height, args.width)).prepare()
    train = data.split([cache], args.seq_len)[0]
    read = partial(train_tokenizer.read_clip, args)
    return args, data.Batches(lambda rng: read(train.draw(rng), rng), args, torch.device(bench.device), 0)


def update(model: nn.Module, optimizer: MuonAdamW, guard: NanGuard, values: dict[str, Tensor], clip: float) -> None:
    """The backward pass of values["loss"] and the rest of a step, as the trainers' loops do them."""
    values["loss"].backward()
    stats = StepStats()
    stats.add(values | {"grad_norm": guard.grad_norm(model)})
    row = stats.mean_over_ranks({})
    require(guard.all_finite(row["loss"], row["grad_norm"]), "a benchmark's step was not finite")
    guard.unscale_and_clip(model, row["grad_norm"], clip)
    optimizer.step()
    optimizer.zero_grad()


def tokenizer_step(bench: Namespace) -> Case:
    args, batches = clips(bench, "--optimizer=adamw")  # as the peer has; muon_step compares Muons
    batch = batches.example()
    model = train_tokenizer.Tokenizer(args).to(bench.device)
    optimizer = MuonAdamW(model, args, train_tokenizer.NOT_HIDDEN)
    guard = NanGuard(args.precision)

    def forward() -> Any:
        weights = train_tokenizer.patch_weights([batch], args)[0]
        with worker.autocast(bench):
            return train_tokenizer.reconstruction_loss(model, model, batch, weights, None)

    def work() -> int:
        guard.remember_buffers(model)
        terms, stats, _ = forward()
        update(model, optimizer, guard, {"loss": terms["mse"]} | stats, args.clip)
        return args.batch_size * args.seq_len

    return work, {"flags": vars(args)} | worker.size(model, forward, bench)


def moe_step(bench: Namespace) -> Case:
    args = flags_of(train_moe, bench, "--optimizer=adamw")
    model = train_moe.PhysicsLM(args, numeric=False).to(bench.device)
    optimizer = MuonAdamW(model, args, train_moe.NOT_HIDDEN)
    guard = NanGuard(args.precision)
    ids = torch.randint(args.vocab, (2, args.batch_size, args.seq_len), device=bench.device)
    batch = {"ids": ids[0], "values": ids[0], "targets": ids[1], "real": ids[0] >= 0}

    def forward() -> Any:
        with worker.autocast(bench):
            return train_moe.language_loss(model, batch, train_moe.token_counts([batch]), args)

    def work() -> int:
        guard.remember_buffers(model)
        loss, terms, load = forward()
        update(model, optimizer, guard, {"loss": loss} | terms, args.clip)
        model.rebalance(load, args.bias_rate)
        return ids[0].numel()

    return work, {"flags": vars(args)} | worker.size(model, forward, bench)


def muon_step(bench: Namespace) -> Case:
    """On the hidden matrices of the mixture of experts, each expert's apart."""
    args = flags_of(train_moe, bench)
    groups = MuonAdamW(train_moe.PhysicsLM(args, False), args, train_moe.NOT_HIDDEN).param_groups
    hidden = [parameter for group in groups if group["muon"] for parameter in group["params"]]
    bench.shapes = [list(matrix.shape) for parameter in hidden for matrix in as_matrices(parameter)]
    matrices = worker.muon_matrices(bench)
    optimizer = MuonAdamW(matrices, args)
    work = worker.muon_case(matrices, optimizer)
    facts = {"shapes": bench.shapes, "iterates_in": str(optimizer.muon_dtype)}
    return work, facts | worker.size(matrices, work, bench)


def fused_ce_memory(bench: Namespace) -> Case:
    """On a batch of the physics model, at its own width and vocabulary."""
    args = flags_of(train_moe, bench)
    bench.shape = [args.batch_size * args.seq_len, args.d_model, bench.vocab or args.vocab]
    work, facts = worker.cross_entropy_case(fused_cross_entropy, bench)
    return work, facts | {"shape": bench.shape}


def windows(bench: Namespace, *words: str) -> Case:
    """Also copies some episodes out, for the peer to write in its own format if it cannot open the dataset."""
    args, batches = clips(bench, *words)
    source = open_source(bench.data)
    files = []
    if not source.format.startswith("lerobot"):
        every_frame = Namespace(**vars(args) | {"stream_frames": False, "frame_stride": 1, "max_episodes": 20})
        episodes = data.EpisodeCache(source, every_frame, (224, 224)).prepare()
        files = [episodes.file(item) for item in episodes.index["item"]]
    facts = {"root": str(source.path), "format": source.format, "fps": source.fps, "files": files, "flags": vars(args)}
    facts |= {"stride": args.frame_stride or source.usual_stride, "camera": source.cameras[0]}
    return lambda: sum(len(batch["clip"]) for batch in next(batches)), facts


def streamed_windows(bench: Namespace) -> Case:
    """Decoded from the dataset, with as many threads as the peer has workers."""
    return windows(bench, "--stream_frames", f"--num_workers={min(os.cpu_count() or 1, 16)}")


def plan(bench: Namespace) -> Case:
    """The published settings, for one goal."""
    model = train_jepa.JEPA.load(bench.checkpoint, bench.device)
    vars(model.args).update(cem_samples=300, cem_iterations=30, cem_elites=30, horizon=5)
    pixels = torch.randint(256, (1, 2, 3, model.args.height, model.args.width), dtype=torch.uint8, device=bench.device)
    generator = torch.Generator(bench.device)
    past = torch.zeros(1, 0, model.action_stats.shape[1], device=bench.device)

    @torch.inference_mode()
    def work() -> int:
        embeddings = model.encode(pixels)
        return len(planner.plan(model, embeddings[:, :1], past, embeddings[:, 1], model.args.trm, generator).cpu())

    return work, {}


if __name__ == "__main__":
    worker.serve(globals())
