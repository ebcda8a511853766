"""Two public protocols on Push-T. Each makes its data, trains and scores. docs/results.md says how ours differ.

pusht_planning is stable-worldmodel's scripts/plan/config/pusht.yaml, with its environment, solver and evaluator.
pusht_prediction is nano-world-model's docs/evaluation.md. As a program, this runs in stable-worldmodel's Python.
"""

import io
import json
import math
import shutil
import sys
import time
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import metrics, video
from support.errors import require, run_main
from support.storage.files import read_json, to_json, write_text
from tools.bench import pusht_data
from tools.bench.environments import call, peer_python
from tools.bench.pusht_data import BLOCK, Demo
from tools.bench.runs import train
from train_ctrlworld import WorldModel
from train_jepa import JEPA

PEER = ["stable-worldmodel", "opencv-python-headless", "imageio", "shapely"]
GOAL_STEPS = 25
BUDGET = 50
JEPA_FLAGS = """--encoder points --frame_stride 1 --dense_windows false --height 56 --width 56 --patch 4 --past_actions
--encoder_width 32 --encoder_depth 2 --d_predictor 128 --d_mlp 256 --depth 3 --total_batch 64 --lr 3e-3
--eval_every 0 --save_every 4000"""
TOKENIZER_FLAGS = """--n_latents 8 --small_weight 0 --coverage_weight 0 --lpips_weight 0 --eval_every 0
--eval_batches 1 --dino none --save_every 4000"""
WORLD_FLAGS = """--size 256 --kept_frames 15000 --past_actions --num_history 0 --state_dynamics false --miss_rate 0
--train_chunks 12 --unroll 3 --batch_size 48 --lr 5e-3 --current_noise 0.1 --outcome_steps 0 --eval_every 0
--eval_batches 1 --dino none --no_sample_video --save_every 0"""


def test_windows(demos: list[Demo], steps: int, count: int, counts: Any = None) -> list[dict[str, np.ndarray]]:
    """Stretches of the test demonstrations, replayed with no noise, whose first and last states `counts` accepts."""
    windows = []
    for demo in demos:
        if demo.side == "test":
            replay = pusht_data.replay(demo, 0, 224)
            for start in range(len(replay["actions"]) - steps + 1):
                states = replay["state"][start : start + steps + 1]
                if counts is None or counts(states[0], states[-1]):
                    windows.append({"state": states, "actions": replay["actions"][start : start + steps]})
    return [windows[place] for place in np.random.default_rng(42).permutation(len(windows))[:count]]


# ---------------------------------------------------------------------------------------------------------- planning


class Goals:
    """Windows as its evaluator takes a dataset. It reads only the first and the last row of each."""

    column_names = ["pixels", "state"]

    def __init__(self, windows: list[dict[str, np.ndarray]]) -> None:
        self.windows = windows

    def load_chunk(self, episodes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[dict[str, Tensor]]:
        chunks = []
        for episode in episodes:
            states = self.windows[episode]["state"][[0, -1]].astype(np.float64)
            pixels = torch.tensor(np.stack([pusht_data.picture(state, 224) for state in states]))
            chunks.append({"pixels": pixels.permute(0, 3, 1, 2), "state": torch.tensor(states)})
        return chunks


class Standardised:
    """Its solver searches among standardised actions, and its policy turns those back."""

    def __init__(self, model: JEPA) -> None:
        self.model = model
        self.mean, self.deviation = (row.view(BLOCK, 2).mean(0).cpu().numpy() for row in model.action_stats[:2])

    def transform(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.mean) / self.deviation

    def inverse_transform(self, actions: np.ndarray) -> np.ndarray:
        return actions * self.deviation + self.mean

    def get_cost(self, info: dict[str, Any], candidates: Tensor) -> Tensor:
        mean, deviation = (candidates.new_tensor(row).tile(BLOCK) for row in (self.mean, self.deviation))
        return self.model.get_cost({name: info[name] for name in ("pixels", "goal")}, candidates * deviation + mean)


def successes(policy: Any, windows: list[dict[str, np.ndarray]]) -> np.ndarray:
    import stable_worldmodel as swm

    world = swm.World("swm/PushT-v1", len(windows), (224, 224), max_episode_steps=2 * BUDGET)
    world.set_policy(policy)
    callables = [
        {"method": "_set_state", "args": {"state": {"value": "state"}}},
        {"method": "_set_goal_state", "args": {"goal_state": {"value": "goal_state"}}},
    ]
    places = {"episodes_idx": list(range(len(windows))), "start_steps": [0] * len(windows), "goal_offset": GOAL_STEPS}
    with redirect_stdout(io.StringIO()):  # its solver prints each plan's time
        return world.evaluate(dataset=Goals(windows), eval_budget=BUDGET, callables=callables, **places)[
            "episode_successes"
        ]


def pusht_planning(demos: list[Demo], folder: Path, args: Namespace) -> dict[str, Any]:
    from stable_worldmodel.policy import PlanConfig, RandomPolicy, WorldModelPolicy
    from stable_worldmodel.solver import CEMSolver

    pusht_data.make_dataset(Path(args.data), demos, math.ceil(30 * args.effort), 224, 56, 70)
    steps = math.ceil(8000 * args.effort)
    compiles = args.effort >= 0.5 and shutil.which("g++") is not None  # which takes a minute or two
    words = [f"--max_steps={steps}", f"--rollout_warmup={steps}", f"--compile={compiles}"]
    train("jepa", folder / "jepa", args, *JEPA_FLAGS.split(), *words, f"--seed={args.seed}")

    judge = pusht_data.simulator(224).eval_state
    windows = test_windows(demos, GOAL_STEPS, args.test_cases or 200, lambda start, goal: not judge(goal, start)[0])
    model = Standardised(JEPA.load(folder / "jepa", args.device))
    solver = CEMSolver(model, num_samples=300, n_steps=30, topk=30, device=args.device, seed=42)
    config = PlanConfig(horizon=5, receding_horizon=5, action_block=BLOCK)
    success = float(successes(WorldModelPolicy(solver, config, {"action": model}), windows).mean())
    return {
        "success": success,
        "success_interval": list(metrics.wilson(success, len(windows))),
        "success_random": float(successes(RandomPolicy(42), windows).mean()),
        "starts": len(windows),
    }


# -------------------------------------------------------------------------------------------------------- prediction


def pusht_prediction(demos: list[Demo], folder: Path, args: Namespace) -> dict[str, Any]:
    lpips = metrics.find_lpips("alex", args.lpips_weights, 256, download=True)
    require(not isinstance(lpips, str), str(lpips))
    assert not isinstance(lpips, str)
    pusht_data.make_dataset(Path(args.data), demos, math.ceil(10 * args.effort), 256, 256, 25)
    words = [f"--max_steps={math.ceil(6000 * args.effort)}", f"--seed={args.seed}"]
    train("tokenizer", folder / "tokenizer", args, *TOKENIZER_FLAGS.split(), *words)
    train("ctrlworld", folder / "ctrlworld", args, *WORLD_FLAGS.split(), *words, "--vae", folder / "tokenizer")

    world = WorldModel.load(folder / "ctrlworld", args.device)
    columns: dict[str, list[Tensor]] = {}
    shown = []
    windows = test_windows(demos, 3 * BLOCK, args.test_cases or 256)
    for window in windows:
        frames = torch.tensor(np.stack([pusht_data.picture(state, 256) for state in window["state"][::BLOCK]]))
        frames = frames.permute(0, 3, 1, 2)
        world.reset(frames[None, :1])
        predicted = world.step(window["actions"].reshape(1, 3, -1))[0, :, 0].cpu() / 255
        truth = frames[1:] / 255
        for suffix, guess in {"": predicted, "_copy": frames[:1].expand_as(truth) / 255}.items():
            scores = {"psnr": -10 * (metrics.squared_error(guess, truth) + 1e-8).log10()}
            scores |= {"ssim": metrics.ssim(guess, truth), "lpips": lpips(guess, truth)}
            for name, values in scores.items():
                columns.setdefault(name + suffix, []).append(values)
        shown.append(torch.stack([truth, predicted]))
        del shown[2:]
    video.write_png(folder / "clips.png", video.grid(video.to_uint8(torch.cat(shown, 1))))
    return {name: torch.cat(values).mean().item() for name, values in columns.items()} | {"clips": len(windows)}


# ----------------------------------------------------------------------------------------------------------- running


def measure(key: str, args: Namespace) -> dict[str, Any]:
    """Each --effort and --seed has a folder of its own, in which a second run only scores again."""
    pusht_data.demos_in(args.data)  # before the peer is installed
    python = peer_python(PEER, args.peers, "scoreboards")
    folder = Path(args.out, f"{key}-{args.effort:g}", f"seed-{args.seed}")
    began = time.monotonic()
    call(python, "-P", "-m", "tools.bench.scoreboards", key, folder, json.dumps(vars(args)))
    facts = {"minutes": (time.monotonic() - began) / 60, "no_ratio": "its peers' scores are published ones"}
    return read_json(folder / "result.json") | facts


@torch.no_grad()
def main() -> None:
    key, folder, settings = sys.argv[1:]
    args = Namespace(**json.loads(settings))
    demos = pusht_data.demos_in(args.data)
    args.data = str(Path(folder).parent / "replays")  # which all seeds share
    protocol = {"pusht_planning": pusht_planning, "pusht_prediction": pusht_prediction}[key]
    write_text(Path(folder, "result.json"), to_json(protocol(demos, Path(folder), args), indent=2))


if __name__ == "__main__":
    run_main(main)
