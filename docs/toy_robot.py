"""A stand-in for a real robot, for docs/tutorial.md: a gripper, seen from above, carries a block to a tray.

bash run.sh collect docs/toy_robot.py:demonstrator gym:docs.toy_robot:ToyRobot-v0 recordings --episodes 40

As on a real robot, the state has only the hand's position and the gripper's opening, and only the camera sees the
block. There is no reward, and nothing says what a success is unless it is made with `judge=True`.
"""

from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

SIDE = 128  # of the camera's picture, in px, which are also the unit of positions
SPEED = 5  # px in a step, at an action of 1
REACH = 4  # px from the block's centre, within which a closing gripper grasps it
BLOCK_CORNERS = ([16, 45], [70, 112])  # of the area in which the block begins
TRAY = np.array([104, 80])
RED = (215, 60, 50)


class ToyRobot(gymnasium.Env):
    """An action is the hand's velocity in x and y, and the gripper's: 1 opens it, and −1 closes it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = gymnasium.spaces.Box(-1, 1, (3,))
    observation_space = gymnasium.spaces.Box(0, SIDE, (3,))

    def __init__(self, render_mode: str | None = None, judge: bool = False) -> None:
        self.render_mode = render_mode
        self.judge = judge

    def state(self) -> np.ndarray:
        return np.array([*self.hand, self.opening], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.hand = np.array([64.0, 16.0])
        self.opening = 1.0
        self.block = self.np_random.uniform(*BLOCK_CORNERS)
        self.is_held = False
        self.steps_in_tray = 0
        return self.state(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before = self.hand
        was_open = self.opening > 0.4
        self.hand = np.clip(self.hand + SPEED * action[:2], 10, SIDE - 10)
        self.opening = float(np.clip(self.opening + action[2] / 4, 0, 1))
        if self.is_held:
            self.block = self.block + self.hand - before
        is_near = np.linalg.norm(self.hand - self.block) < REACH
        self.is_held = bool(self.opening <= 0.4 and (self.is_held or (was_open and is_near)))
        is_success = bool(np.abs(self.block - TRAY).max() < 10)
        self.steps_in_tray += is_success
        is_stopped = self.steps_in_tray > 5  # as an operator would stop the recording
        return self.state(), np.nan, False, is_stopped, {"is_success": is_success} if self.judge else {}

    def render(self) -> np.ndarray:
        scale = 4  # drawn large and shrunk, for smooth edges
        image = Image.new("RGB", (scale * SIDE, scale * SIDE), (226, 220, 205))
        pen = ImageDraw.Draw(image)

        def box(centre: np.ndarray, half_size: tuple[float, float], colour: tuple[int, int, int]) -> None:
            pen.rectangle([*(scale * (centre - half_size)), *(scale * (centre + half_size))], colour)

        box(TRAY, (17, 17), (120, 180, 130))
        box(self.block, (7, 7), RED)
        box(self.hand + (0, -12), (16, 3), (45, 70, 130))
        for side in (-1, 1):
            box(self.hand + (side * (9 + 5 * self.opening), -3), (2, 8), (45, 70, 130))
        return np.array(image.reduce(scale))


def find_block(frames: np.ndarray) -> np.ndarray:
    """The centre of what is red in frames (1, 3, H, W)."""
    red, green, _ = frames[0].astype(int)
    ys, xs = np.nonzero(red - green > 80)
    return (np.array([xs.mean(), ys.mean()]) + 0.5) * SIDE / len(red) if len(xs) else TRAY


def demonstrator(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """A person at the controls, whose hand is a little unsteady: go to the block, close, and go to the tray."""
    hand = state[:2]
    opening = state[2]
    to_block = find_block(frames) - hand
    if opening < 0.2:
        way, gripper = TRAY - hand, -1
    else:
        way, gripper = to_block, (-1 if np.linalg.norm(to_block) < 2.5 or opening < 0.9 else 1)
    velocity = way / max(2 * SPEED, np.linalg.norm(way))
    tremor = np.random.default_rng(int(frames.sum())).normal(0, 0.1, 2)
    return np.array([*np.clip(velocity + tremor, -1, 1), gripper])


if "ToyRobot-v0" not in gymnasium.registry:
    # The checker would object to the reward of NaN, which flatworld reads as "no reward".
    gymnasium.register("ToyRobot-v0", ToyRobot, max_episode_steps=50, disable_env_checker=True)
