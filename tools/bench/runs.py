"""The training runs that benchmarks need, through the trainers' own command lines."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import flags
from support.storage.files import ROOT, read_json, to_json, write_text
from tools.bench.environments import show


def seeds_of(args: Namespace, first_test_seed: int = 100) -> range:
    """The validation split, which is for tuning, has its own seeds from 0 on."""
    usual = first_test_seed if args.split == "test" else 0
    first = usual if args.seed is None else args.seed
    return range(first, first + args.seeds)


def cpu_minutes() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4]) / 60


def once(file: Path, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `work` returns and the CPU time that it took, from `file` if it has been done before."""
    if not file.exists():
        began = cpu_minutes()
        result = work()
        write_text(file, to_json(result | {"cpu_minutes": cpu_minutes() - began}))
    return read_json(file)


def train(stage: str, out: Path, args: Namespace, *words: Any) -> dict[str, Any]:
    """Returns the run's summary, at once if it is done already."""
    common = [
        "--data",
        args.data,
        "--out",
        out,
        "--cache",
        args.cache,
        "--device",
        args.device,
        "--preset",
        args.preset,
    ]
    show(sys.executable, ROOT / f"train_{stage}.py", *common, *words)
    return read_json(out / "summary.json")


def trained(stage: str, args: Namespace) -> str:
    """A run's checkpoint: the one in $OUTPUT_DIR, else one that is trained now."""
    own_folder = Path(args.out, stage)
    for folder in (flags.output_dir() / stage, own_folder):
        if (folder / "summary.json").exists():
            return str(folder / "best.pt")
    words = ["--vae", trained("tokenizer", args)] if stage == "ctrlworld" else []
    print(f"training {stage} in {own_folder}", flush=True)
    train(stage, own_folder, args, *words)
    return str(own_folder / "best.pt")
