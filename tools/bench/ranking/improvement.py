"""Does docs/improve.py make a cloned policy better than the real episodes alone do?"""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from support.storage.files import ROOT, read_json, to_json, write_text
from tools.bench.environments import call
from tools.bench.ranking.measure import imagined_successes, in_words, mean_of, train_world_model
from tools.bench.ranking.protocol import CLONED_FROM, EPISODES
from tools.bench.ranking.truth import Task
from tools.bench.runs import seeds_of

POLICIES = ("cloned", "real_only", "improved")


def make_policies(task: Task, seed: int, run: Path, folder: Path, args: Namespace) -> float:
    """By the manual's commands. Returns the minutes that the improvement took."""
    cloned, real_only, improved = (folder / f"{name}.pt" for name in POLICIES)
    commands = {
        cloned: ["clone.py", "--episodes", CLONED_FROM.get(task.name, 20), "--steps", 1500],
        real_only: ["clone.py", "--init", cloned],
        improved: ["improve.py", "--init", cloned, "--world", run / "ctrlworld"],
    }
    times = folder / "minutes.json"
    for file, (script, *words) in commands.items():
        if not file.exists():
            print(f"{task.name}, seed {seed}: training {file}", flush=True)
            began = time.monotonic()
            unfinished = file.with_suffix(".tmp")
            unfinished.unlink(missing_ok=True)
            words += [task.dataset(EPISODES["policy"]), "--seed", seed, "--out", unfinished]
            call(sys.executable, ROOT / "docs" / str(script), *words, CACHE_DIR=str(args.cache))
            if file == improved:
                write_text(times, to_json({"improved": (time.monotonic() - began) / 60}))
            unfinished.rename(file)
    return read_json(times)["improved"]


def score_seed(task: Task, seed: int, args: Namespace) -> dict[str, float]:
    folder = Path(args.out, "policy_improvement", f"{task.name}-{seed}")
    result = folder / f"{args.split}.json"
    if not result.exists():
        folder.mkdir(parents=True, exist_ok=True)
        run, training_minutes = train_world_model(task, EPISODES["policy"], seed, args)
        scores = {"minutes": training_minutes + make_policies(task, seed, run, folder, args)}
        specs = [f"{ROOT / 'docs/clone.py'}:load:{folder / name}.pt" for name in POLICIES]
        print(f"{task.name}, seed {seed}: running the policies", flush=True)
        printed = task.call_simulator("trying", args.split, *specs)
        scores |= dict(zip(POLICIES, json.loads(printed.splitlines()[-1])))
        imagined = imagined_successes(task, specs, run, folder, args)
        scores |= {f"imagined_{name}": sum(own) / len(own) for name, own in zip(POLICIES, imagined)}
        write_text(result, to_json(scores))
    scores = read_json(result)
    print(f"{task.name}, seed {seed}: {in_words(scores)}", flush=True)
    return scores


def measure(args: Namespace) -> dict[str, Any]:
    """True and imagined success rates, as means over tasks and seeds."""
    tasks: dict[str, Any] = {}
    means = []
    for name in args.tasks:
        task = Task(name, args)
        task.prepare()
        by_seed = [score_seed(task, seed, args) for seed in seeds_of(args)]
        means.append(mean_of(by_seed))
        tasks[name] = means[-1] | {"by_seed": by_seed}
    return {"no_ratio": "these are success rates"} | mean_of(means) | {"details": {"tasks": tasks}}
