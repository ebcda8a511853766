"""The returns of docs/online.sh, beside those of random actions: on Gymnasium's classics, or on DeepMind Control."""

import csv
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from support.storage.files import ROOT, read_json, slug
from tools.bench.environments import peer_python, show
from tools.bench.runs import once, seeds_of


class Protocol(NamedTuple):
    tasks: tuple[str, ...]
    module: str  # that registers them
    rounds: int
    variables: dict[str, int]  # those of docs/online.sh


CLASSICS = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1")
CONTROL_SUITE = ("cartpole-swingup", "reacher-easy", "finger-spin")
PROTOCOLS = {
    "online": Protocol(CLASSICS, "", 5, {"STEPS": 2000, "EPISODES": 3, "SHIFT": 4}),
    # The first round counts twice, which makes 50,000 steps: with the action repeat, the simulator's 100,000.
    "pixel_control": Protocol(CONTROL_SUITE, "docs.control_suite:", 7, {"STEPS": 6250, "EPISODES": 1, "SHIFT": 0}),
}
SCORED_EPISODES = 20
FIRST_TEST_SEED = 200  # some from 100 on were used for tuning


def one_seed(task: str, seed: int, protocol: Protocol, python: str, args: Namespace) -> dict[str, Any]:
    """The last round's agent is scored, and not the best round's: choosing that would take more true episodes."""
    folder = Path(args.out, "online", f"{slug(task)}-{seed}")
    world = protocol.module + task

    def score(policy: str, name: str) -> float:
        words = [policy, f"gym:{world}", "--no_state", "--size=128", "--seed", seed + 1000]  # none that the loop has
        show(python, "-P", "-m", "tools.collect", *words, "--episodes", SCORED_EPISODES, "--json", folder / name)
        return read_json(folder / name)["return"]

    def run_loop() -> dict[str, Any]:
        variables = protocol.variables | {"OUTPUT_DIR": folder, "SEED": seed}
        texts = {name: str(value) for name, value in variables.items()}
        show("bash", ROOT / "docs/online.sh", world, protocol.rounds, PYTHON=python, **texts)
        with open(folder / "rounds.csv") as file:
            rows = list(csv.DictReader(file))
        result = {"return": score(f"agent:{folder}/round-{protocol.rounds}/agent", "last.json")}
        result |= {"return_random": score("random", "random.json"), "steps": int(rows[-1]["true_steps"])}
        return result | {"by_round": [float(row["true_return"]) for row in rows]}

    return once(folder / "result.json", run_loop)


def measure(key: str, args: Namespace) -> dict[str, Any]:
    protocol = PROTOCOLS[key]
    python = peer_python("control-suite", args.peers) if protocol.module else sys.executable
    result: dict[str, Any] = {"no_ratio": "these are returns", "details": {}}
    for task in args.envs or protocol.tasks:
        rows = [one_seed(task, seed, protocol, python, args) for seed in seeds_of(args, FIRST_TEST_SEED)]
        result[task] = statistics.fmean(row["return"] for row in rows)
        for name in ("return_random", "cpu_minutes"):
            result.setdefault(name, {})[task] = statistics.fmean(row[name] for row in rows)
        result["details"][task] = rows
    return result
