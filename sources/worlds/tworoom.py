"""world:tworoom, with the sizes and rules of stable-worldmodel's TwoRoom: a dot, two rooms and a door.

The state is the dot's x and y. An action moves it by up to 5 px along each.
"""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from sources.worlds.world import Simulator, World

ARENA = 224  # px
LOW, HIGH = 21, 203  # where the dot's centre can be
DOT = 7  # its radius
SPEED = 5  # px a step
LENGTH = 201  # frames
WALL = 112  # the x of its middle
HALF_WALL = 5
DOOR = 49  # the y of its middle
HALF_DOOR = 14
DOOR_MARGIN = 1.75


def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@lru_cache
def floor(side: int) -> np.ndarray:
    pixels = np.full((ARENA, ARENA, 3), 255, dtype=np.uint8)
    pixels[:, WALL - HALF_WALL : WALL + HALF_WALL] = 0
    pixels[DOOR - HALF_DOOR : DOOR + HALF_DOOR] = 255
    for border in (slice(10, 14), slice(ARENA - 14, ARENA - 10)):
        pixels[border] = 0
        pixels[:, border] = 0
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BOX), dtype=np.float32)


def with_dot(background: np.ndarray, place: np.ndarray) -> Image.Image:
    side = len(background)
    centres = (np.arange(side, dtype=np.float32) + 0.5) * (ARENA / side)
    across, down = np.exp(-((centres - place[:, None]) ** 2) / (2 * DOT**2))
    dot = (down[:, None] * across)[..., None]
    pixels = background * (1 - dot) + dot * np.array([255, 0, 0], np.float32)
    return Image.fromarray((pixels + 0.5).astype(np.uint8))


class TwoRoom(World):
    count = 600
    views = ("pixels",)
    state_names = ("x", "y")

    def simulator(self, state: np.ndarray) -> Simulator:
        x, y = state.tolist()

        def step(action: np.ndarray) -> np.ndarray:
            nonlocal x, y
            side = -1 if x < WALL else 1
            push_x, push_y = action.tolist()
            x = clamp(x + SPEED * clamp(push_x, -1, 1), LOW, HIGH)
            y = clamp(y + SPEED * clamp(push_y, -1, 1), LOW, HIGH)
            if side * (x - WALL) < HALF_WALL + DOT and abs(y - DOOR) > HALF_DOOR + DOOR_MARGIN:
                x = WALL + side * (HALF_WALL + DOT + 0.5)
            return np.array([x, y], dtype=np.float32)

        return step

    def play(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        """Head for one random point after another, by the door where needed, under much noise."""
        states = [self.somewhere(rng)]
        target = self.somewhere(rng)
        actions = []
        step = self.simulator(states[0])
        for noise in rng.normal(0, 2, (LENGTH - 1, 2)):
            if self.reached(states[-1], target):
                target = self.somewhere(rng)
            across = (states[-1][0] < WALL) != (target[0] < WALL)
            past_the_door = np.array([WALL + math.copysign(3, target[0] - WALL), DOOR])
            way = (past_the_door if across else target) - states[-1]
            actions.append(np.clip(way / (math.hypot(*way) + 1e-6) + noise, -1, 1).astype(np.float32))
            states.append(step(actions[-1]))
        return states, actions, ""

    def somewhere(self, rng: np.random.Generator) -> np.ndarray:
        point = rng.uniform(LOW, HIGH, 2).astype(np.float32)
        return point if abs(point[0] - WALL) > HALF_WALL + DOT else self.somewhere(rng)

    def draw(self, state: np.ndarray, camera: str, side: int) -> Image.Image:
        return with_dot(floor(side), state)

    def reached(self, state: np.ndarray, goal: np.ndarray) -> bool:
        return math.dist(state, goal) < 16

    def is_hard(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """The goal is in the other room, and the straight line to it hits the wall."""
        if (start[0] < WALL) == (goal[0] < WALL) or min(abs(start[0] - WALL), abs(goal[0] - WALL)) < HALF_WALL + DOT:
            return False
        crossing = start[1] + (goal[1] - start[1]) * (WALL - start[0]) / (goal[0] - start[0])
        return bool(abs(crossing - DOOR) > HALF_DOOR + DOOR_MARGIN)
