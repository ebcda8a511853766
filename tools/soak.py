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
from support.logs import read_metrics

ROOT = Path(__file__).resolve().parents[1]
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


def main() -> int:
    parser = flags.Parser(__doc__)
    parser.flag("kills", 50, "how many", low=1)
    parser.flag("stage", "moe", "the trainer", choices=SMALL)
    parser.flag("seed", 0, "decides the moments")
    args = parser.parse()
    rng, hits = random.Random(args.seed), Counter[str]()
    steps = 20 * args.kills + 20
    with tempfile.TemporaryDirectory() as folder:

        def launch(name: str) -> subprocess.Popen[str]:
            words = (
                f"{SMALL[args.stage]} --max_steps {steps} --batch_size 2 --grad_accum 2 --save_every 2 --log_every 1"
            )
            variables = {
                "NUM_GPUS": "2",
                "OUTPUT_DIR": f"{folder}/{name}",
                "CACHE_DIR": f"{folder}/cache",
                "PYTHON": sys.executable,
            }
            command = [
                "bash",
                str(ROOT / "run.sh"),
                args.stage,
                *words.split(),
                "--device",
                "cpu",
                "--eval_batches",
                "1",
            ]
            return subprocess.Popen(
                command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )

        for kill in range(args.kills):
            run = launch("killed")
            assert run.stdout
            # Mostly while it trains and saves; else while it starts, reads its checkpoint or builds its cache.
            training = rng.random() < 0.8
            next((line for line in run.stdout if line.startswith("total batch" if training else "==")), None)
            time.sleep(rng.uniform(0.1, 0.7) if training else rng.uniform(0.2, 5))
            victims = {"the launcher": run.pid, "a rank": rng.choice(children(run.pid) or [run.pid])}
            victim, number = rng.choice(list(victims)), rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            if run.poll() is None:
                os.kill(victims[victim], number)
                hits[f"{number.name} to {victim}"] += 1
            run.communicate()
            reached = checkpoints.numbered(Path(folder, "killed", args.stage))[-1:]
            print(
                f"{kill + 1}: {number.name} to {victim}, status {run.returncode}, at {[file.name for file in reached]}",
                flush=True,
            )
        for name in ("killed", "unbroken"):
            output = (run := launch(name)).communicate()[0]
            if run.returncode:
                print(output)
                return 1
        runs = [Path(folder, name, args.stage) for name in ("killed", "unbroken")]
        saved = [checkpoints.read(path / "latest.pt") for path in runs]
        losses = [[(row["step"], row.get("loss")) for row in read_metrics(path / "metrics.jsonl")] for path in runs]
    same = all(same_bits(saved[0][part], saved[1][part]) for part in ("model", "optimizer")) and losses[0] == losses[1]
    print(f"{hits.total()} kills in {steps} steps ({dict(hits)})")
    print(f"weights, optimizer state and every logged loss are {'the same' if same else 'NOT the same'}")
    return int(not same)


if __name__ == "__main__":
    run_main(main)
