"""Runs the two sides of a race, one after the other, and compares them."""

import json
import math
import shutil
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from sources import World, open_source
from support import hardware
from support.files import digest, make_folder, read_json
from tools.peers import call, peer_python

PEERS = {"time_to_rollout": "dreamer", "time_to_plan": "lewm"}  # the module of each race's other side
LEWM = ["stable-worldmodel", "transformers", "imageio"]
SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)  # of our default steps
SHARE_FOR_EQUAL_TIME = 1.0
# A peer has to pass the trivial score by this, in dB and as a share of goals. Less can come from having learnt nothing.
MARGINS = {"time_to_rollout": 0.2, "time_to_plan": 0.1}


def is_pusht(data: str) -> bool:
    episode = open_source(data).episode(0)
    widths = [getattr(table, "shape", ())[1:] for table in (episode.state, episode.actions)]
    return "pusht" in Path(data).name.lower() and widths == [(5,), (2,)]


def pythons(key: str, args: Namespace) -> tuple[str, str]:
    """Ours, and the peer's. gym-pusht needs an older pymunk than our worlds do."""
    if key == "time_to_rollout":
        return sys.executable, peer_python(["dreamer4"], args.peers)
    if is_pusht(args.data):
        return peer_python(["gym-pusht"], args.peers), peer_python([*LEWM, "gym-pusht"], args.peers, "lewm-pusht")
    return sys.executable, peer_python([*LEWM, "opencv-python-headless"], args.peers, "lewm")


def run_side(python: str, module: str, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    make_folder(folder, "--out")
    call(python, "-P", "-m", f"tools.bench.races.{module}", json.dumps(settings | {"folder": str(folder)}))
    return read_json(folder / "result.json")


def peer_result(python: str, key: str, seconds: float, args: Namespace) -> dict[str, Any]:
    """It is kept, and used again for as long as the machine, the packages, the data and the recipe are the same."""
    module = PEERS[key]
    packages = sorted(folder.name for folder in Path(python).parents[1].glob("lib/*/site-packages/*.dist-info"))
    code = [Path(__file__).with_name(f"{name}.py").read_text() for name in (module, "tasks")]
    machine = [hardware.describe(torch.device(args.device)), torch.__version__]
    settings = [open_source(args.data).fingerprint, args.preset, args.precision, args.test_cases, seconds]
    folder = Path(args.out, key, f"peer-{digest([packages, code, machine, settings])}")
    if (folder / "result.json").exists():
        print(f"the peer's result is the one in {folder}", flush=True)
        return read_json(folder / "result.json")
    print(f"the peer trains for {seconds / 60:.1f} minutes and its trials, in {folder}", flush=True)
    return run_side(python, module, folder, vars(args) | {"seconds": seconds})


def our_result(python: str, key: str, share: float, seed: int, args: Namespace) -> dict[str, Any]:
    folder = Path(args.out, key, f"ours-{digest(args.data)}-{seed}-{share}")
    result = run_side(python, "ours", folder, vars(args) | {"key": key, "share": share, "seed": seed})
    print(f"seed {seed}, {share:g} of our steps: {result['score']:.4g} in {result['seconds']:.0f} s", flush=True)
    return result


def first_to_reach(target: float, python: str, key: str, seed: int, args: Namespace) -> dict[str, Any]:
    """Our shortest whole run that has this score, or else the longest."""
    for share in SHARES:
        result = our_result(python, key, share, seed, args)
        if result["score"] >= target:
            break
    return result


def race(key: str, args: Namespace) -> dict[str, Any]:
    if key == "time_to_plan" and not (isinstance(open_source(args.data), World) or is_pusht(args.data)):
        print(f"plans cannot be carried out in {args.data}, so {key} takes world:push", flush=True)
        args = Namespace(**vars(args) | {"data": "world:push"})
    our_python, their_python = pythons(key, args)
    peer = peer_result(their_python, key, 60 * (args.peer_minutes or 20), args)
    facts = {"data": args.data, "trivial_score": peer["trivial"], "peer_score": peer["score"], "peer": peer["seconds"]}
    facts |= {"peer_version": peer["version"], "peer_lr": peer["rates"], "peer_steps": peer["steps"]}

    if not peer["score"] > peer["trivial"] + MARGINS[key]:
        ours = our_result(our_python, key, SHARE_FOR_EQUAL_TIME, 0, args)
        at_equal_time = peer_result(their_python, key, math.ceil(ours["seconds"]), args)
        facts |= {"ours": ours["seconds"], "scores_at_equal_time": [ours["score"], at_equal_time["score"]]}
        return {"no_ratio": f"the peer has not passed the trivial baseline by {MARGINS[key]}"} | facts

    runs = [first_to_reach(peer["score"], our_python, key, seed, args) for seed in range(args.seeds)]
    facts |= {"ours": statistics.median(run["seconds"] for run in runs), "our_scores": [run["score"] for run in runs]}
    if key == "time_to_plan":
        facts["seconds_a_goal"] = [statistics.median(run["seconds_a_goal"] for run in runs), peer["seconds_a_goal"]]
    if any(run["score"] < peer["score"] for run in runs):
        return {"no_ratio": f"we have not reached the peer's score in {SHARES[-1]} times our default steps"} | facts
    ratios = [peer["seconds"] / max(run["seconds"], 0.1) for run in runs]
    return {"ratio": statistics.median(ratios), "low": min(ratios), "high": max(ratios)} | facts
