"""Makes a task's data, and trains and scores a JEPA for each seed. This runs in stable-worldmodel's Python.

python -m tools.bench.planning KEY FOLDER SETTINGS
"""

import json
import math
import statistics
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from sources import load_triton
from support import metrics, ranks
from support.errors import run_main
from support.logger import say
from support.storage.files import to_json, write_text
from tools.bench.planning.evaluation import outcomes, planning_policy
from tools.bench.planning.pusht import PushT
from tools.bench.planning.reacher import Reacher
from tools.bench.planning.task import STORED, Task
from tools.bench.planning.tworoom import TwoRoom
from tools.bench.runs import once, seeds_of, train
from train_jepa import JEPA

TASKS = {"tworoom_planning": TwoRoom, "reacher_planning": Reacher, "pusht_planning": PushT}
COMMON_FLAGS = f"--frame_stride 1 --height {STORED} --width {STORED} --total_batch 64 --eval_every 0 --save_every 0"
KEYPOINT_FLAGS = "--encoder points --dense_windows false --patch 4 --encoder_width 32 --encoder_depth 2 --lr 3e-3"
LEWM_FLAGS = """--encoder_width 64 --encoder_depth 3 --d_model 16 --d_projector 256 --d_predictor 96 --d_mlp 256
--depth 2 --past_actions --rollout_steps 1 --rollout_starts 3"""
LEWM_STEPS = 8000


def training_flags(task: Task, args: Namespace) -> list[str]:
    if args.geometry == "lewm":
        words = f"{LEWM_FLAGS} --max_steps {math.ceil(LEWM_STEPS * args.effort)}"
    else:
        steps = math.ceil(task.training_steps * args.effort)
        words = f"{KEYPOINT_FLAGS} {task.flags} --max_steps {steps} --rollout_warmup {steps}"
    precision = "bf16" if ranks.has_bf16(torch.device(args.device)) else "fp32"  # which some CPUs have too
    words += f" --geometry {args.geometry} --cost_mean {task.cost_mean} --precision {precision}"
    return f"{COMMON_FLAGS} {words}".split()


def measure(key: str, folder: Path, args: Namespace) -> dict[str, Any]:
    from stable_worldmodel.policy import RandomPolicy

    task = TASKS[key](args)
    dataset = Path(args.cache, "planning", f"{key.removesuffix('_planning')}-{args.effort:g}")
    task.make_dataset(dataset)
    episodes = task.held_out(dataset)
    scores = f"{args.split}-{args.test_cases or 'all'}.json"
    random = once(folder / f"random-{scores}", lambda: outcomes(task, episodes, RandomPolicy(), args.test_cases))
    rules = ["success", "moderate", "strict"]

    def one_seed(seed: int) -> dict[str, float]:
        run = folder / f"{args.geometry}-{seed}"
        words = [*training_flags(task, args), "--seed", seed, "--data", dataset]
        training = once(run / "training.json", lambda: train("jepa", run, args, *words))
        policy = planning_policy(JEPA.load(run, args.device))
        trial = once(run / scores, lambda: outcomes(task, episodes, policy, args.test_cases))
        row = {rule: statistics.fmean(trial[rule]) for rule in rules}
        row |= {"training_cpu_minutes": training["cpu_minutes"], "scoring_cpu_minutes": trial["cpu_minutes"]}
        say(f"{key}, seed {seed}: " + ", ".join(f"{name} {value:.3g}" for name, value in row.items()))
        return row

    rows = list(map(one_seed, seeds_of(args)))
    result: dict[str, Any] = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
    for rule in rules:  # the seeds share their starts, so more seeds do not narrow an interval
        result[f"{rule}_interval"] = list(metrics.wilson(result[rule], len(random[rule])))
        result[f"{rule}_random"] = statistics.fmean(random[rule])
    result |= {"starts": len(random["success"]), "clear_starts": len(random["strict"])}
    return result | {"geometry": args.geometry, "by_seed": rows}


def main() -> None:
    key, folder, settings = sys.argv[1:]
    warnings.filterwarnings("ignore", module="stable_worldmodel|gymnasium")  # of environments that we do not use
    load_triton()
    result = measure(key, Path(folder), Namespace(**json.loads(settings)))
    write_text(Path(folder, "result.json"), to_json(result, indent=2))


if __name__ == "__main__":
    run_main(main)
