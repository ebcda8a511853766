"""Us beside what users would pick instead: in alternation, on one device, with the same shapes, precision and threads.

bash run.sh bench [KEY ...] [--json PATH]

It reads DATA_ROOT, else world:push. A ratio above 1 means that we are ahead. docs/results.md describes each key.
Other keys run only if they are named. They train models, which takes from 10 minutes to 3 hours, and give scores.
"""

import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from parts.trials.starts import open_run
from support import flags, hardware, ranks
from support.errors import InputError, require, run_main
from support.launch.cluster import variable
from support.storage.files import make_folder, read_json, to_json, write_text
from tools.bench import online, pusht_data
from tools.bench.environments import environment, peer_python, show
from tools.bench.ranking import improvement
from tools.bench.ranking import measure as ranking
from tools.bench.ranking.protocol import EPISODES, TASKS
from tools.bench.runs import seeds_of, trained

KEYS = ["tokenizer_step", "moe_step", "muon_step", "fused_ce_memory"]
KEYS += ["windows", "streamed_windows", "plan", "world_step"]
# These train for long, and run only if they are named.
SCOREBOARDS = ["tworoom_planning", "reacher_planning", "pusht_planning", "pusht_prediction"]
LONG = ["online", "pixel_control", "policy_ranking", "policy_improvement", *SCOREBOARDS]
PEERS = {
    "tokenizer_step": "dreamer4",
    "moe_step": "transformers",
    "windows": "lerobot",
    "streamed_windows": "lerobot",
    "plan": "stable-worldmodel",
}


class Side:
    """A process that sets one side of a case up, and then measures it whenever it is asked."""

    def __init__(self, python: str, module: str, key: str, settings: dict[str, Any]) -> None:
        command = [python, "-P", "-m", f"tools.bench.{module}", key, json.dumps(settings)]
        self.name = f"{key} ({module})"
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, env=environment(), text=True, **options)
        self.facts = self.read()

    def read(self) -> Any:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith("result "):
                return json.loads(line.removeprefix("result "))
        killed = self.process.wait() == -signal.SIGKILL
        require(not killed, f"{self.name} was killed, most likely for memory, which both sides hold at once")
        self.errors.seek(0)
        raise InputError(f"{self.name} failed:\n{self.errors.read()[-2000:]}")

    def measure(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self.read()


def spread(ratios: list[float]) -> dict[str, Any]:
    return {"ratio": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def alternate(key: str, args: Namespace, **more: Any) -> dict[str, Any]:
    settings = vars(args) | more
    ours = Side(sys.executable, "ours", key, settings)
    python = peer_python(PEERS[key], args.peers) if key in PEERS else sys.executable
    peer = Side(python, "peers", key, settings | ours.facts)
    sides = {"ours": ours, "peer": peer}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name, side in sides.items():
            rates[name].append(side.measure())
    for side in sides.values():
        side.process.communicate()

    result = spread([our / their for our, their in zip(rates["ours"], rates["peer"])])
    result["ours"] = statistics.median(rates["ours"])
    result["peer"] = statistics.median(rates["peer"])
    result["peer_version"] = peer.facts["version"]
    for name in ("parameters", "flops", "iterates_in"):
        if name in peer.facts:
            result[name] = [ours.facts[name], peer.facts[name]]
    if "flops" in result:
        result["matched"] = all(max(result[name]) <= 1.1 * min(result[name]) for name in ("parameters", "flops"))
    if "megabytes" in peer.facts:  # here the ratio is of memory, and the speed stands beside it
        result["shape"] = ours.facts["shape"]
        result["speed_ratio"] = result["ratio"]
        result["megabytes"] = [ours.facts["megabytes"][0], peer.facts["megabytes"][0]]
        result |= spread([their / our for our, their in zip(ours.facts["megabytes"], peer.facts["megabytes"])])
    return result


def world_step(args: Namespace) -> dict[str, Any]:
    """It has no peer. Held-out episodes at a height of 256 px, or the camera's, with a call for each frame."""
    _, model, starts = open_run(trained("ctrlworld", args), args.device, limit=args.rounds, size=256)
    rates = []
    for start in starts:
        start.reset(model, start.instruction)
        actions = start.actions()
        steps = actions[: len(actions) - len(actions) % model.actions_per_latent]
        steps = steps.reshape(-1, 1, model.actions_per_latent, model.action_dim)
        began = time.perf_counter()
        frames = sum(model.step(step).cpu().shape[1] for step in steps)
        rates.append(frames / (time.perf_counter() - began))
    facts = {"frames_per_second": statistics.median(rates), "size": list(model.size), "cameras": len(model.cameras)}
    return facts | {"no_ratio": "it has no peer"}


def scoreboard(key: str, args: Namespace) -> dict[str, Any]:
    """Each --effort has a folder of its own, in which a second run continues."""
    if key.startswith("pusht"):
        pusht_data.demos_in(args.data)  # which refuses other data, before the peer is installed
    python = peer_python("stable-worldmodel", args.peers)
    folder = Path(args.out, f"{key}-{args.effort:g}")
    make_folder(folder, "--out")
    program = "tools.bench.planning" if key.endswith("_planning") else f"tools.bench.{key}"
    show(python, "-P", "-m", program, key, folder, json.dumps(vars(args)))
    result = read_json(folder / "result.json")
    result |= {"split": args.split, "effort": args.effort, "seeds": list(seeds_of(args))}
    return result | {"no_ratio": "its peers' scores are published ones, which docs/results.md lists"}


def measure(key: str, args: Namespace) -> dict[str, Any]:
    if key in ("online", "pixel_control"):
        return online.measure(key, args)
    if key == "policy_ranking":
        return ranking.measure(args)
    if key == "policy_improvement":
        return improvement.measure(args)
    if key in SCOREBOARDS:
        return scoreboard(key, args)
    if key == "world_step":
        return world_step(args)
    if key == "plan":
        return alternate(key, args, checkpoint=trained("jepa", args))
    return alternate(key, args)


def ratio_text(result: dict[str, Any]) -> str:
    return f"{result['ratio']:.2f}× ({result['low']:.2f} to {result['high']:.2f})"


def rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [rounded(item) for item in value]
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def describe(key: str, result: dict[str, Any]) -> str:
    """The ratio, and under it the rest. Of a pair, the first is ours."""
    lines = [f"{key}: no ratio, since {result['no_ratio']}" if "no_ratio" in result else f"{key}: {ratio_text(result)}"]
    if not result.get("matched", True):
        lines[0] += ", NOT like for like: the sides' sizes differ by over 10%"
    for name, value in result.items():
        if name in ("parameters", "flops"):
            lines.append(f"  {name}: ours {value[0]:,}, the peer's {value[1]:,}")
        elif name not in ("ratio", "low", "high", "no_ratio", "matched", "details"):
            lines.append(f"  {name}: {rounded(value)}")
    return "\n".join(lines)


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__, "run.sh bench")
    parser.add_argument("keys", nargs="*", help=f"by default {' '.join(KEYS)}; or {' '.join(LONG)}")
    parser.add_argument("--json", type=flags.path, help="save the results here")
    parser.add_argument("--data", type=flags.source, default=variable("DATA_ROOT") or "world:push", help="the dataset")
    parser.add_argument("--device", default="auto", help="for both sides")
    parser.add_argument("--preset", choices=flags.PRESETS, help="by default tiny on CPU and MPS, else small")
    parser.add_argument("--rounds", type=flags.integer(1), default=7, help="alternations")
    parser.add_argument("--seconds", type=flags.real(), default=1.5, help="of work in each measurement")
    parser.add_argument("--seeds", type=flags.integer(1), default=3, help="seeds to run, in the benchmarks that train")
    parser.add_argument("--envs", nargs="+", help="for online and pixel_control; each has three by default")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), help="Meta-World's, for the policy_ keys")
    parser.add_argument(
        "--added",
        nargs="+",
        type=flags.integer(0, EPISODES["policy"]),
        default=[EPISODES["policy"]],
        help="policy episodes beside the demonstrations; several numbers give a curve",
    )
    parser.add_argument(
        "--split",
        choices=["test", "validation"],
        default="test",
        help="validation is for tuning, with its own episodes and seeds",
    )
    parser.add_argument("--test_cases", type=flags.integer(1), help="clips or goals; by default the protocol's")
    parser.add_argument("--effort", type=flags.real(1e-4), default=1.0, help="share of a scoreboard's data and steps")
    parser.add_argument(
        "--seed", type=flags.integer(), help="the first seed; by default one that was not used for tuning"
    )
    parser.add_argument(
        "--geometry", choices=["hyperbolic", "euclidean", "lewm"], default="hyperbolic", help="for the _planning keys"
    )
    parser.add_argument(
        "--lpips_weights", type=flags.path, default=variable("LPIPS_WEIGHTS") or None, help="AlexNet's, to add"
    )
    parser.add_argument("--vocab", type=flags.integer(1), help="for fused_ce_memory; by default the preset's")
    parser.add_argument("--cache", type=flags.path, help="decoded data")
    parser.add_argument("--peers", type=flags.path, help="folder for the peers' Python environments")
    parser.add_argument("--out", type=flags.path, default=str(flags.output_dir() / "bench"), help="runs that it trains")
    cache = variable("CACHE_DIR") or "cache"
    parser.set_defaults(cache=cache, peers=f"{cache}/peers")
    parser.set_defaults(preset=variable("PRESET") or None)
    args = parser.parse_args()
    for key in args.keys:
        require(key in [*KEYS, *LONG], f"{key} is not a benchmark: they are {' '.join([*KEYS, *LONG])}")
    require(not args.json or Path(args.json).parent.is_dir(), f"--json {args.json}: its folder does not exist")
    return args


def main() -> None:
    args = parse_args()
    device = ranks.pick_device(args.device)
    args.device = str(device)
    args.preset = args.preset or ("tiny" if ranks.is_laptop(args.device) else "small")
    args.precision = "bf16" if ranks.default_precision(device) == "bf16" else "fp32"
    make_folder(Path(args.out), "--out")
    machine = hardware.environment(device)
    print(f"{args.preset}, {args.precision}, {machine['hardware']}, {machine['versions']}", flush=True)
    results = {}
    for key in args.keys or KEYS:
        results[key] = measure(key, args)
        print(describe(key, results[key]), flush=True)
        if args.json:
            write_text(Path(args.json), to_json(results, indent=2))


if __name__ == "__main__":
    run_main(main)
