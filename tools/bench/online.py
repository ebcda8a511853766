"""docs/online.sh beside random actions, and beside Stable-Baselines3's PPO on the same pictures and true steps.

`run.sh bench online` runs all three. As a program, in the peer's Python, this file is PPO's side:

python -m tools.bench.online ENV_ID STEPS SEED
"""

import csv
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from sources.frames import fit
from sources.worlds import gym
from support.files import ROOT, read_json, slug
from tools.peers import call, peer_python

ROUNDS = 5
STORED = 128  # px, as online.sh collects
SEEN = 64  # px, as its tokenizer takes


class Pictures(gymnasium.Wrapper):
    """What our agent is given: a picture after each `stride` steps of one action."""

    def __init__(self, name: str) -> None:
        self.world = gym.Gym(f"gym:{name}")
        self.world.open()
        super().__init__(self.world.env)
        self.observation_space = gymnasium.spaces.Box(0, 255, (3, SEEN, SEEN), np.uint8)

    def picture(self) -> np.ndarray:
        return fit(self.world.pictures(self.moment, STORED)[0], SEEN, SEEN, "stretch")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.moment = self.world.begin(int(self.rng.integers(2**31)))
        return self.picture(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        _, *moments = self.world.follow(self.moment, [self.world.actions.to_vector(action)] * self.world.stride)
        self.moment = moments[-1]
        return self.picture(), sum(each.reward for each in moments), *self.world.ends(self.moment), {}


def ppo_return(name: str, steps: int, seed: int) -> float:
    """Its own defaults, with four stacked frames and normalised rewards, as its manual advises."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    env = Pictures(name)
    stacked = VecFrameStack(DummyVecEnv([lambda: env]), 4)
    model = PPO("CnnPolicy", VecNormalize(stacked, norm_obs=False), seed=seed, device="cpu")
    model.learn(steps // env.world.stride)  # it rounds that up to whole rollouts
    stacked.seed(seed + 10**6)
    returns, _ = evaluate_policy(model, stacked, 20, return_episode_rewards=True, warn=False)
    return float(np.mean(returns))


def one_seed(name: str, seed: int, args: Namespace) -> dict[str, float]:
    folder = Path(args.out, f"online-{slug(name)}-{seed}")
    began = time.monotonic()
    call("bash", ROOT / "docs/online.sh", name, ROUNDS, OUTPUT_DIR=str(folder), SEED=str(seed), PYTHON=sys.executable)
    minutes = (time.monotonic() - began) / 60
    with open(folder / "rounds.csv") as file:
        *_, last = csv.DictReader(file)
    words = ["random", f"gym:{name}", "--seed", seed, "--json", folder / "random.json"]
    call(sys.executable, "-P", "-m", "tools.collect", *words)
    python = peer_python(["stable-baselines3"], args.peers)
    ppo = call(python, "-P", "-m", "tools.bench.online", name, last["true_steps"], seed).split()[-1]
    returns = {"ours": last["true_return"], "ppo": ppo, "random": read_json(folder / "random.json")["return"]}
    return {key: float(value) for key, value in (returns | {"steps": last["true_steps"], "minutes": minutes}).items()}


def measure(args: Namespace) -> dict[str, Any]:
    result: dict[str, Any] = {"no_ratio": "these are returns"}
    for name in args.envs:
        rows = [one_seed(name, seed, args) for seed in range(3, args.seeds + 3)]  # 0 to 2 chose the recipe
        result[name] = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]} | {"by_seed": rows}
    return result


if __name__ == "__main__":
    print(ppo_return(sys.argv[1], *map(int, sys.argv[2:])))
