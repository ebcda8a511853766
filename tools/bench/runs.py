"""The training runs that benchmarks need, through the trainers' own command lines."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from support import flags
from support.storage.files import ROOT, read_json
from tools.bench.environments import call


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
    call(sys.executable, ROOT / f"train_{stage}.py", *common, *words)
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
