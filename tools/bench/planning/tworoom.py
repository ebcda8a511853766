"""A disc in two rooms that a door joins. A state is its x and y, in px."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
import torch

from tools.bench.planning.task import Task

RADIUS = 7
FREE = (21, 203)  # where the disc's centre can be, within the outer walls
MIDDLE = 112
WALL = (107, 117)  # in x
DOOR = (35, 63)  # in y
SUBSTEPS = 100


def from_wall(point: complex) -> complex:
    """The vector to a point from the nearest point of the middle wall."""
    x = min(max(point.real, WALL[0]), WALL[1])
    nearest = complex(x, min(point.imag, DOOR[0])), complex(x, max(point.imag, DOOR[1]))
    return min((point - each for each in nearest), key=abs)


def slide(start: complex, end: complex) -> complex:
    """CLEAR-LeWM's physics: the whole disc stays out of the wall all the way, and slides along what it touches."""
    point = start
    step = (end - start) / SUBSTEPS
    for _ in range(SUBSTEPS):
        if abs(from_wall(point + step)) < RADIUS:
            normal = from_wall(point) / abs(from_wall(point))
            step -= normal * min(0, (step * normal.conjugate()).real)
        point += step
    return point


class TwoRoom(Task):
    world = "swm/TwoRoom-v1"
    columns = {"state": slice(0, 2)}
    set_start = {"method": "_set_state", "args": {"state": {"value": "state"}}}
    set_goal = {"method": "_set_goal_state", "args": {"goal_state": {"value": "goal_state"}}}
    strict_steps = 1
    episodes = 1500
    episode_steps = 100
    cost_mean = 1.0
    training_steps = 1200

    def collector(self, seed: int) -> Any:
        from stable_worldmodel.envs.two_room import ExpertPolicy

        return ExpertPolicy(action_noise=2.0, action_repeat_prob=0.05, seed=seed)

    def state_of(self, env: Any) -> np.ndarray:
        return env.agent_position.numpy().copy()

    @cached_property
    def env(self) -> Any:
        env = gymnasium.make(f"stable_worldmodel:{self.world}").unwrapped
        env.reset(seed=0)
        return env

    def picture(self, state: np.ndarray) -> np.ndarray:
        self.env._set_state(state)
        return self.env.render()

    def meets_moderate(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return np.linalg.norm(states - goal, axis=1) < 16

    def meets_strict(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        is_in_goal_room = (states[:, 0] < MIDDLE) == (goal[0] < MIDDLE)
        return is_in_goal_room & (np.linalg.norm(states - goal, axis=1) < 8)

    def suits_clear(self, states: np.ndarray) -> bool:
        """The goal is in the other room, and the recorded disc never entered the wall."""
        if (states[0, 0] < MIDDLE) == (states[-1, 0] < MIDDLE) or not super().suits_clear(states):
            return False
        path = np.linspace(states[:-1], states[1:], 10).reshape(-1, 2)
        return all(abs(from_wall(complex(*point))) >= RADIUS for point in path)

    def mend_physics(self, env: Any) -> None:
        def apply_collisions(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
            point = slide(complex(*start.tolist()), complex(*end.clamp(*FREE).tolist()))
            return torch.tensor([point.real, point.imag]).clamp(*FREE)

        env._apply_collisions = apply_collisions
