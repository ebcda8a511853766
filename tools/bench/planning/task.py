"""What a planning task consists of, and how stable-worldmodel's collectors make its data."""

import math
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from sources import collected, fit
from support import video
from support.logger import progress
from support.storage.files import atomic
from tools.bench.blocks import BLOCK, finish_dataset, write_blocks

SIDE = 224  # px, at which the environments draw
STORED = 56  # px, at which our models see
GOAL_STEPS = 25
BUDGET = 50
HELD_OUT_EPISODES = 1000
FIRST_SEEDS = {"train": 0, "val": 100_000, "validation": 200_000, "test": 300_000}  # of each part's episodes
SHARD = 50  # episodes that are collected in one call, and are not collected again


class DrawSometimes(gymnasium.Wrapper):
    """Draws anew only after the steps whose pictures are used. Drawing takes nearly all of a simulator's time."""

    def __init__(self, env: gymnasium.Env, steps: range) -> None:
        super().__init__(env)
        self.used_steps = steps
        self.steps = 0
        self.picture: Any = np.zeros((SIDE, SIDE, 3), np.uint8)

    def reset(self, **options: Any) -> Any:
        self.steps = 0
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        self.steps += 1
        return super().step(action)

    def render(self) -> Any:
        if self.steps in self.used_steps:
            self.picture = self.env.render()
        return self.picture


class Episodes(list):
    """A writer for `World.collect`, which keeps in memory what we need of each episode."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.columns = columns

    def __enter__(self) -> "Episodes":
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def write_episodes(self, episodes: Iterable[dict[str, Any]]) -> None:
        for episode in episodes:
            pictures = [fit(each, STORED, STORED).transpose(1, 2, 0) for each in episode.get("pixels", [])[::BLOCK]]
            states = np.concatenate([episode[name] for name in self.columns], 1)
            self.append({"pngs": list(map(video.as_png, pictures)), "state": states, "action": episode["action"]})


class Task:
    """A state is a flat vector. CLEAR-LeWM's rules take states (T, S) and a goal, and say which states meet them."""

    world: str
    keywords: dict[str, str] = {}
    columns: dict[str, slice]  # the parts of a state, under stable-worldmodel's names
    set_start: dict[str, Any]  # its evaluator's "callables"
    set_goal: dict[str, Any]
    strict_steps: int  # for which the strict rule has to hold in a row
    episodes: int  # to train on. The published models have 10,000
    episode_steps: int
    cost_mean: float  # the weight of a plan's mean distance to the goal, in every geometry
    flags = ""  # for train_jepa.py --encoder points, beside those that all tasks have
    training_steps: int

    def __init__(self, args: Namespace) -> None:
        self.args = args

    def collector(self, seed: int) -> Any:
        raise NotImplementedError

    def state_of(self, env: Any) -> np.ndarray:
        raise NotImplementedError

    def picture(self, state: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def meets_moderate(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def meets_strict(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def suits_clear(self, states: np.ndarray) -> bool:
        """Whether CLEAR-LeWM would take this stretch of an episode's first state as a start, and its last as a goal."""
        start, goal = states[:1], states[-1]
        return not (self.meets_moderate(start, goal)[0] or self.meets_strict(start, goal)[0])

    def mend_physics(self, env: Any) -> None:
        """Change the environment as CLEAR-LeWM does."""

    def collect(self, count: int, seed: int, with_pictures: bool) -> list[dict[str, Any]]:
        import stable_worldmodel as swm

        first_of_each_block = range(1, self.episode_steps + 1, BLOCK)  # its first row is the state after one step
        wrappers = [partial(DrawSometimes, steps=first_of_each_block)]
        options = {"pre_wrappers": wrappers, "add_pixels": with_pictures} | self.keywords
        world = swm.World(self.world, 1, (SIDE, SIDE), self.episode_steps, **options)
        world.set_policy(self.collector(seed))
        episodes = Episodes(self.columns)
        world.collect(writer=episodes, episodes=count, seed=seed, progress=False)
        world.close()
        return episodes

    def make_dataset(self, folder: Path) -> None:
        if (folder / collected.ABOUT).exists():
            return
        for side, total in {"train": math.ceil(self.episodes * self.args.effort), "val": 10}.items():
            (folder / side).mkdir(parents=True, exist_ok=True)
            for first in progress(range(0, total, SHARD), desc=f"collecting {side} episodes, {SHARD} at a time"):
                files = [folder / side / f"episode_{number:05d}.npz" for number in range(total)[first : first + SHARD]]
                if files[-1].exists():
                    continue
                for file, episode in zip(files, self.collect(len(files), FIRST_SEEDS[side] + first, True)):
                    write_blocks(file, episode["pngs"], episode["state"], episode["action"])
        finish_dataset(folder, self.world)

    def held_out(self, folder: Path) -> list[np.ndarray]:
        """The states, at every step, of the episodes that --split's starts and goals come from."""
        file = folder / f"{self.args.split}.states"
        if not file.exists():
            count = max(50, math.ceil(HELD_OUT_EPISODES * self.args.effort))
            episodes = self.collect(count, FIRST_SEEDS[self.args.split], False)
            with atomic(file) as temporary, open(temporary, "wb") as opened:
                np.savez(opened, *(episode["state"] for episode in episodes))
        with np.load(file) as saved:
            return list(saved.values())


def angle_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.abs((a - b + math.pi) % math.tau - math.pi)
