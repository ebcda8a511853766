"""world:maze. A dot in corridors that form a binary tree with 16 leaves, laid out as an H-tree.

There is one way between any two places, and places that look close can be far apart. State and actions are TwoRoom's.
"""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from sources.worlds.tworoom import ARENA, LENGTH, SPEED, TwoRoom, with_dot
from sources.worlds.world import Simulator

HALF_WIDTH = 8  # px: how far the dot's centre can be from the middle of a corridor
MARGIN = 5  # corridors are drawn this much wider
BRANCHES = [(64, 0), (0, 64), (32, 0), (0, 32)]  # from a node to its children, either way, at each depth


def grow() -> np.ndarray:
    """The nodes' places, level by level, so that node n's parent is node (n − 1) // 2."""
    levels = [np.full((1, 2), ARENA / 2)]
    for branch in BRANCHES:
        levels.append(np.stack([levels[-1] - branch, levels[-1] + branch], 1).reshape(-1, 2))
    return np.concatenate(levels)


NODES = grow()
PARENTS = np.maximum(np.arange(len(NODES)) - 1, 0) // 2
# Corridor n leads from node n's parent to node n. These are its corners.
LOW = np.minimum(NODES, NODES[PARENTS]) - HALF_WIDTH
HIGH = np.maximum(NODES, NODES[PARENTS]) + HALF_WIDTH


def route(start: int, end: int) -> list[int]:
    """The nodes after `start`, on the way to `end`."""
    if start == end:
        return []
    if start > end:
        return [PARENTS[start], *route(PARENTS[start], end)]
    return [*route(start, PARENTS[end]), end]


@lru_cache
def floor(side: int) -> np.ndarray:
    pixels = np.zeros((ARENA, ARENA, 3), np.uint8)
    for (left, top), (right, bottom) in zip((LOW - MARGIN).astype(int), (HIGH + MARGIN).astype(int)):
        pixels[top:bottom, left:right] = 255
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BOX), dtype=np.float32)


class Maze(TwoRoom):
    """TwoRoom's dot and tolerance. Corridors are 16 px apart, so no goal is reached through a wall."""

    def simulator(self, state: np.ndarray) -> Simulator:
        place = state.astype(np.float32)

        def step(action: np.ndarray) -> np.ndarray:
            for axis, push in enumerate(action.clip(-1, 1)):  # one after the other, so that it slides along a wall
                inside = ((place >= LOW) & (place <= HIGH)).all(1)
                place[axis] = min(max(place[axis] + SPEED * push, LOW[inside, axis].min()), HIGH[inside, axis].max())
            return place.copy()

        return step

    def play(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        """Go to one random node after another, under noise."""
        ahead = [int(rng.integers(len(NODES)))]
        states = [(NODES[ahead[0]] + rng.uniform(-HALF_WIDTH, HALF_WIDTH, 2)).astype(np.float32)]
        actions = []
        step = self.simulator(states[0])
        for noise in rng.normal(0, 1, (LENGTH - 1, 2)):
            if math.dist(states[-1], NODES[ahead[0]]) < HALF_WIDTH:
                node = ahead.pop(0)
                while not ahead:
                    ahead = route(node, int(rng.integers(len(NODES))))
            way = NODES[ahead[0]] - states[-1]
            actions.append(np.clip(way / (math.hypot(*way) + 1e-6) + noise, -1, 1).astype(np.float32))
            states.append(step(actions[-1]))
        return states, actions, ""

    def draw(self, state: np.ndarray, camera: str, side: int) -> Image.Image:
        return with_dot(floor(side), state)

    def is_task(self, start: np.ndarray, goal: np.ndarray) -> bool:
        return not self.reached(start, goal)

    def is_hard(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """Heading straight for the goal, and sliding along walls, does not get there."""
        step = self.simulator(start)
        place = start
        for _ in range(2 * ARENA // SPEED):
            place = step((goal - place) / SPEED)
        return not self.reached(place, goal)
