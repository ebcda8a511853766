"""Kill a two-rank run at random moments, and check that it ends with the bits of a run that was left alone.

python -m tools.soak [--kills 50] [--stage moe]
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from support import checkpoints, flags
from support.errors import run_main
from support.logger import read_metrics
from support.storage.files import ROOT

SMALL = {
    "tokenizer": "--data world:push:6 --height 16 --width 16 --n_latents 4 --d_model 16 --dropout 0.1 --mae_p_max 0.5",
    "jepa": "--data world:tworoom:6 --height 16 --width 16 --eval_episodes 0 --dropout 0.1",
    "moe": "--data world:physics:50 --d_model 32 --d_expert 32 --depth 2",
}


def same_bits(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_bits(a[key], b[key]) for key in a)
    return torch.equal(a, b) if torch.is_tensor(a) else a == b


def children(pid: int) -> list[int]:
    return [int(word) for word in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]


def launch(stage: str, steps: int, output_dir: Path) -> subprocess.Popen[str]:
    words = f"{SMALL[stage]} --max_steps {steps} --batch_size 2 --grad_accum 2 --save_every 2 --log_every 1"
    command = ["bash", str(ROOT / "run.sh"), stage, *words.split(), "--device", "cpu", "--eval_batches", "1"]
    variables = {
        "NUM_GPUS": "2",
        "OUTPUT_DIR": str(output_dir),
        "CACHE_DIR": str(output_dir.parent / "cache"),
        "PYTHON": sys.executable,
    }
    environment = os.environ | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def last_saved(folder: Path) -> int:
    return max(map(checkpoints.step_of, checkpoints.numbered(folder)), default=0)


def kill_at_random(run: subprocess.Popen[str], folder: Path, rng: random.Random) -> str:
    """Mostly while it trains and saves; else while it starts, builds its cache or reads its checkpoint."""
    assert run.stdout
    while_training = rng.random() < 0.8
    for line in run.stdout:
        if line.startswith("total batch" if while_training else "=="):
            break
    if while_training:  # however slow the machine is, it first gets a few steps further
        target = last_saved(folder) + rng.randint(1, 12)
        while last_saved(folder) < target and run.poll() is None:
            time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.1) if while_training else rng.uniform(0.2, 8))
    victims = {"run.sh": run.pid}
    for torchrun in children(run.pid):
        victims["torchrun"] = torchrun
        if ranks := children(torchrun):
            victims["a rank"] = rng.choice(ranks)
    victim = rng.choice(list(victims))
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    try:
        os.kill(victims[victim], number)
    except ProcessLookupError:
        return "too late"
    finally:
        run.communicate()
    return f"{number.name} to {victim}"


def end_the_same(a: Path, b: Path) -> bool:
    first = checkpoints.load(a / "latest.pt")
    second = checkpoints.load(b / "latest.pt")
    losses = [[(row["step"], row.get("loss")) for row in read_metrics(run / "metrics.jsonl")] for run in (a, b)]
    same_state = same_bits(first.model, second.model) and same_bits(first.optimizer, second.optimizer)
    return same_state and losses[0] == losses[1]


def main() -> int:
    parser = flags.ArgumentParser(__doc__)
    parser.add_argument("--kills", type=flags.integer(1), default=50, help="how many")
    parser.add_argument("--stage", choices=SMALL, default="moe", help="the trainer")
    parser.add_argument("--seed", type=flags.integer(), default=0, help="decides the moments")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    steps = 20 * args.kills + 20
    hits: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        killed = Path(folder, "killed")
        unbroken = Path(folder, "unbroken")
        for kill in range(1, args.kills + 1):
            run = launch(args.stage, steps, killed)
            hit = kill_at_random(run, killed / args.stage, rng)
            hits[hit] += 1
            print(f"{kill}: {hit}, status {run.returncode}, saved at {last_saved(killed / args.stage)}", flush=True)
        for output_dir in (killed, unbroken):
            run = launch(args.stage, steps, output_dir)
            output, _ = run.communicate()
            if run.returncode:
                print(output)
                return 1
        same = end_the_same(killed / args.stage, unbroken / args.stage)
    print(f"{hits.total()} kills in {steps} steps ({dict(hits)})")
    print(f"weights, optimizer state and every logged loss are {'the same' if same else 'NOT the same'}")
    return 0 if same else 1


if __name__ == "__main__":
    run_main(main)
