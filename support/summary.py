"""What a run says when it starts and when it ends: its size, summary.json, its scores and its exit status."""

import os
import signal
from pathlib import Path
from typing import Any

import torch
from torch import nn

from support import hardware, ranks
from support.checkpoints import Progress
from support.errors import Diverged
from support.flags import Args
from support.logger import Logger, say
from support.stop import StopRequest
from support.storage.files import to_json, write_text

FOR_THE_REPORT = ("margin/", "horizon/", "type/")


def introduce(kind: str, model: nn.Module, args: Args, device: torch.device) -> dict[str, Any]:
    """Print what is about to train. Returns those facts, for `finish`."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    environment = hardware.environment(device)
    total = args.batch_size * args.grad_accum * ranks.size()
    say(f"preset {args.preset}: {parameters:,} parameters, {args.precision} on {environment['hardware']}")
    say(f"total batch {total} = {args.batch_size} × {args.grad_accum} micro-batches × {ranks.size()} ranks")
    return {"kind": kind, "parameters": parameters, **environment}


def write_summary(folder: Path, status: str, step: int, progress: Progress, facts: dict[str, Any]) -> None:
    summary = {
        "status": status,
        "step": step,
        "train_seconds": round(progress.train_seconds, 1),
        "eval": progress.eval,
        "best_step": progress.best_step if progress.best_step >= 0 else None,
        "changes": progress.changes,
        **facts,
    }
    try:
        write_text(folder / "summary.json", to_json(summary, indent=2))
    except OSError as error:
        say(f"WARNING: cannot write summary.json: {error.strerror}")


def score_lines(scores: dict[str, float]) -> list[str]:
    shown = {name: value for name, value in scores.items() if not name.startswith(FOR_THE_REPORT)}
    width = max(map(len, shown), default=0)
    return [f"{name:<{width}}  {value:.4g}" for name, value in shown.items()]


def print_results(folder: Path, step: int, progress: Progress) -> None:
    if progress.evaluated == step:
        say(f"held-out scores at step {step}:")
        for line in score_lines(progress.eval):
            say(f"  {line}")
    if 0 <= progress.best_step < step:
        say(f"best.pt, which the tools use, is from step {progress.best_step}: it scored best on these same episodes")
    samples = [file for file in folder.glob("samples/[!.]*") if file.suffix in (".png", ".mp4")]
    if samples:
        say(f"look at {max(samples, key=os.path.getmtime)}")


def finish(
    log: Logger, step: int, progress: Progress, stop: StopRequest, divergence: str, facts: dict[str, Any]
) -> int:
    """Write summary.json, with `facts`, and print the scores. Returns the exit status, or raises Diverged."""
    args = log.args
    done = args.eval_only or (step >= args.max_steps and progress.evaluated == step)
    status = "diverged" if divergence else "done" if done else "stopped"
    if ranks.rank() == 0:
        memory = hardware.peak_memory_gb(ranks.pick_device(args.device))
        if not (log.folder / "summary.json").exists():  # as it does if the run was done already
            write_summary(log.folder, status, step, progress, facts | {"peak_memory_gb": round(memory, 2)})
        if not divergence:
            print_results(log.folder, step, progress)
    if status == "stopped":
        cause = signal.Signals(stop.signal).name if stop.signal else "--max_wall_hours"
        say(f"stopped by {cause} and saved at step {step}: the same command continues")
        if "FLATWORLD_STOPPED" in os.environ:  # tells this node's run.sh to start no later stage
            Path(os.environ["FLATWORLD_STOPPED"]).touch()
    log.close()
    ranks.disconnect()
    if divergence:
        raise Diverged(
            f"diverged at step {step}, {divergence}. The checkpoints in {log.folder} are as they were; "
            "try a lower --lr."
        )
    return 128 + stop.signal if stop.signal else 0
