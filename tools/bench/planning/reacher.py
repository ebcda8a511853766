"""DeepMind Control's two-joint arm. A state is the shoulder's and the wrist's angles, and then their velocities."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from tools.bench.planning.task import Task, angle_between

LINK = 0.12  # m, the length of both


def fingertip(states: np.ndarray) -> np.ndarray:
    angles = states[..., :2].cumsum(-1)
    return LINK * np.stack([np.cos(angles).sum(-1), np.sin(angles).sum(-1)], -1)


class Reacher(Task):
    world = "swm/ReacherDMControl-v0"
    keywords = {"task": "qpos_match"}
    columns = {"qpos": slice(0, 2), "qvel": slice(2, 4)}
    set_start = {"method": "set_state", "args": {"qpos": {"value": "qpos"}, "qvel": {"value": "qvel"}}}
    set_goal = {"method": "set_target_qpos", "args": {"target_qpos": {"value": "goal_qpos"}}}
    strict_steps = 2
    episodes = 500
    episode_steps = 200
    cost_mean = 0.3
    flags = "--past_actions --rollout_error rms --rollout_weight 1.5"
    training_steps = 3000

    def collector(self, seed: int) -> Any:
        from stable_worldmodel.policy import RandomPolicy

        return RandomPolicy(seed)

    def state_of(self, env: Any) -> np.ndarray:
        return env.dmc_env.physics.get_state()

    @cached_property
    def env(self) -> Any:
        env = gymnasium.make(f"stable_worldmodel:{self.world}", task="qpos_match").unwrapped
        env.reset(seed=0)
        return env

    def picture(self, state: np.ndarray) -> np.ndarray:
        self.env.set_state(state[:2], state[2:])
        return self.env.render()

    def meets_moderate(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return (angle_between(states[:, 0], goal[0]) < 0.05) & (np.abs(states[:, 1] - goal[1]) < 0.05)

    def meets_strict(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return np.linalg.norm(fingertip(states) - fingertip(goal), axis=1) <= 0.01
