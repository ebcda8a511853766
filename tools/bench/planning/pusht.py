"""Push-T. A state is the pusher's x and y, the block's x, y and angle, and the pusher's velocity."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench import pusht_data
from tools.bench.planning.task import SIDE, STORED, Task, angle_between

REPLAYS = 30  # of each demonstration
STRAY = 70  # px


class PushT(Task):
    """Its published data are not to be had, so ours are replays of people's demonstrations."""

    world = "swm/PushT-v1"
    columns = {"state": slice(0, 7)}
    set_start = {"method": "_set_state", "args": {"state": {"value": "state"}}}
    set_goal = {"method": "_set_goal_state", "args": {"goal_state": {"value": "goal_state"}}}
    strict_steps = 3
    cost_mean = 0.1
    flags = "--past_actions --d_predictor 192 --d_mlp 384 --depth 4 --rollout_error rms --rollout_weight 1.5"
    training_steps = 8000

    def make_dataset(self, folder: Path) -> None:
        replays = math.ceil(REPLAYS * self.args.effort)
        demos = pusht_data.demos_in(self.args.data)
        pusht_data.make_dataset(folder, demos, replays, SIDE, STORED, STRAY)

    def held_out(self, folder: Path) -> list[np.ndarray]:
        return [replay["state"] for replay in pusht_data.clean_replays(self.args.data, self.args.split)]

    def state_of(self, env: Any) -> np.ndarray:
        return env._get_obs()

    def picture(self, state: np.ndarray) -> np.ndarray:
        return pusht_data.picture(state, SIDE)

    def meets_moderate(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        is_near = np.linalg.norm(states[:, :4] - goal[:4], axis=1) < 20
        return is_near & (angle_between(states[:, 4], goal[4]) < math.radians(20))

    def meets_strict(self, states: np.ndarray, goal: np.ndarray) -> np.ndarray:
        is_near = np.linalg.norm(states[:, 2:4] - goal[2:4], axis=1) < 10
        return is_near & (angle_between(states[:, 4], goal[4]) < math.radians(10))
