"""The returns of docs/online.sh, beside those of random actions."""

import csv
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from support.storage.files import ROOT, read_json, slug
from tools.bench.environments import call

ROUNDS = 5


def one_seed(name: str, seed: int, args: Namespace) -> dict[str, float]:
    folder = Path(args.out, f"online-{slug(name)}-{seed}")
    began = time.monotonic()
    call("bash", ROOT / "docs/online.sh", name, ROUNDS, OUTPUT_DIR=str(folder), SEED=str(seed), PYTHON=sys.executable)
    minutes = (time.monotonic() - began) / 60
    with open(folder / "rounds.csv") as file:
        *_, last = csv.DictReader(file)
    words = ["random", f"gym:{name}", "--seed", seed, "--json", folder / "random.json"]
    call(sys.executable, "-P", "-m", "tools.collect", *words)
    returns = {"ours": last["true_return"], "random": read_json(folder / "random.json")["return"]}
    return {key: float(value) for key, value in (returns | {"steps": last["true_steps"], "minutes": minutes}).items()}


def measure(args: Namespace) -> dict[str, Any]:
    result: dict[str, Any] = {"no_ratio": "these are returns"}
    for name in args.envs:
        rows = [one_seed(name, seed, args) for seed in range(3, args.seeds + 3)]  # 0 to 2 chose the recipe
        result[name] = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]} | {"by_seed": rows}
    return result
