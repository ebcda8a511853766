"""A source that can be stepped, so that plans and policies can be tried in it: a built-in world, or Gymnasium's."""

import inspect
import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sources.base import Source
from sources.frames import fit
from support.legacy.datasets import SAME_EPISODES
from support.storage.files import digest

MOST_STEPS = 10_000  # of an episode whose environment declares no time limit
State = Any  # all that decides what happens next. In a built-in world it is a vector
Simulator = Callable[[np.ndarray], State]  # takes an action, and returns the state after it


class Generated(Source):
    """Data that a seed decides. Editing a world's file changes its fingerprint, and so its cache."""

    count = 0

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.count, self.code])

    @cached_property
    def code(self) -> str:  # type: ignore[override]
        files = [inspect.getfile(kind) for kind in type(self).__mro__ if issubclass(kind, Generated)]
        texts = [Path(file).read_text() for file in files if file != __file__]
        code = digest([type(self).__name__, *texts])
        return SAME_EPISODES.get(code, code)

    @cached_property
    def identity(self) -> str:
        return f"{self.path.name} of {self.count}"


class Environment(Generated):
    action_dim: int
    can_interleave = True  # whether several episodes may take turns to step
    ever_ends = False  # whether it ends an episode by itself

    @cached_property
    def names(self) -> list[str]:
        return [f"episode_{index:06d}" for index in range(self.count)]

    def state_at(self, index: int, step: int, recorded: np.ndarray) -> State:
        """The state at a step of an episode, whose row in the cache is `recorded`."""
        return recorded

    def start(self, seed: int) -> tuple[State, str, int]:
        """A new episode's first state, its instruction, and the most steps that it lasts."""
        episode: Any = self.episode(seed)
        return episode.state[0], episode.instruction, episode.length - 1

    def ends(self, state: State) -> tuple[bool, bool]:
        """Whether an episode is terminated in this state, and whether truncated."""
        return False, False

    def carried_out(self, action: np.ndarray) -> np.ndarray:
        """The nearest action that it takes."""
        return action.clip(-1, 1)

    def pictures(self, state: State, side: int) -> np.ndarray:
        """(V, H, W, 3) uint8, in the cameras' own shape, and at most `side` px long."""
        return np.stack([np.asarray(self.draw(state, camera, side)) for camera in self.cameras])

    def simulator(self, state: State) -> Simulator:
        raise NotImplementedError

    def random_actions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, A)."""
        raise NotImplementedError

    def draw(self, state: State, camera: str, side: int) -> Image.Image:
        raise NotImplementedError

    def render(self, state: State, height: int, width: int, how: str = "crop") -> np.ndarray:
        """(V, 3, height, width) uint8, just as a cache holds it."""
        return np.stack([fit(partial(self.draw, state, camera), height, width, how) for camera in self.cameras])

    def observe(self, state: State) -> np.ndarray:
        """The vector that its episodes have as their state."""
        return state

    def reward(self, state: State) -> float:
        """Of the step that led to this state. NaN if it gives none."""
        return math.nan

    def success(self, state: State, instruction: str) -> float:
        """1 if the task is done in this state, and else 0. NaN if it does not say."""
        return math.nan

    def reached(self, state: State, goal: State) -> bool:
        raise NotImplementedError

    def is_task(self, start: State, goal: State) -> bool:
        """Whether this pair counts in the planning score."""
        return True

    def is_hard(self, start: State, goal: State) -> bool:
        """Whether heading straight for the goal fails."""
        return False
