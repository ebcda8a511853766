"""world:push. A disc pushes a T-shaped block across a table, seen from above and by a camera that follows the disc.

The state is the disc's x and y, then the block's x, y and angle. An action is the disc's velocity.
"""

import math
import re

import numpy as np
from PIL import Image

from sources.frames import fit
from sources.worlds import push_measures
from sources.worlds.world import Canvas, Simulator, World, place

ARENA = 512  # px
RADIUS = 32  # of the disc
SPEED = 160  # px a second
LENGTH = 81  # frames
FOLLOW_SPAN = 384
BAR = [(-90, -60), (90, -60), (90, 0), (-90, 0)]
STEM = [(-30, 0), (30, 0), (30, 110), (-30, 110)]
TABLE = [(0, 0), (ARENA, 0), (ARENA, ARENA), (0, ARENA)]
TABLE_COLOUR = (228, 226, 218)
BLOCK_COLOUR = (222, 110, 60)
DISC_COLOUR = (50, 100, 210)
KEYS = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y], np.float32)  # one arrow, or two at once
TARGETS = {"left": (130, 256), "right": (382, 256), "top": (256, 130), "bottom": (256, 382)}
LATE = 1500  # the first episode of world:push_keys that begins late in a game
NEAR = 40  # px from its target, within which the block's centre counts as there


class Push(World):
    count = 600
    views = ("top", "follow")
    state_names = ("disc x", "disc y", "block x", "block y", "block angle")
    medians = ("disc_error_px",)
    arena = ARENA
    radius = RADIUS
    palette = (TABLE_COLOUR, BLOCK_COLOUR, DISC_COLOUR)

    def simulator(self, state: np.ndarray) -> Simulator:
        import pymunk

        space = pymunk.Space()
        space.damping = 0  # the block stops as soon as it is left alone, so the state needs no velocities
        agent = pymunk.Body(mass=10, moment=math.inf)
        agent.position = tuple(state[:2].tolist())
        block = pymunk.Body(mass=1, moment=5000)
        block.position = tuple(state[2:4].tolist())
        block.angle = state[4]
        space.add(agent, block, pymunk.Circle(agent, RADIUS), pymunk.Poly(block, BAR), pymunk.Poly(block, STEM))
        outside = [(-50, -50), (ARENA + 50, -50), (ARENA + 50, ARENA + 50), (-50, ARENA + 50)]
        space.add(*(pymunk.Segment(space.static_body, outside[i - 1], outside[i], 50) for i in range(4)))

        def step(action: np.ndarray) -> np.ndarray:
            # A force, not a set velocity, so that walls can stop the disc. pymunk moves bodies before it applies
            # forces: the last, forceless substep finishes the move, and leaves everything at rest.
            dt = 1 / (4 * self.fps)
            force = tuple((np.clip(action, -1, 1) * SPEED * agent.mass / dt).tolist())
            for substep in range(5):
                agent.force = force if substep < 4 else (0, 0)
                space.step(dt)
            return np.array([*agent.position, *block.position, block.angle], dtype=np.float32)

        return step

    def play(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        side = str(rng.choice(list(TARGETS)))
        block = rng.uniform(130, ARENA - 130, 2)
        agent = rng.uniform(RADIUS, ARENA - RADIUS, 2)
        while not 150 < np.linalg.norm(agent - block) < 220:
            agent = rng.uniform(RADIUS, ARENA - RADIUS, 2)
        states = [np.array([*agent, *block, rng.uniform(-math.pi, math.pi)], dtype=np.float32)]
        step = self.simulator(states[0])
        actions = []
        wander = None
        until = 0
        for t in range(LENGTH - 1):
            if t == until:  # half of the time it wanders, so that the picture alone does not give the action away
                wander = rng.uniform(-1, 1, 2) if rng.random() < 0.5 else None
                until = t + int(rng.integers(3, 9))
            action = self.heading(states[-1], np.array(TARGETS[side])) if wander is None else wander
            actions.append(np.clip(action + rng.normal(0, 0.2, 2), -1, 1).astype(np.float32))
            states.append(step(actions[-1]))
        return states, actions, f"push the block to the {side}"

    def heading(self, state: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Go round to the far side of the block, then through it."""
        to_block = state[2:4] - state[:2]
        to_target = target - state[2:4]
        behind = to_block @ to_target > 0.5 * math.hypot(*to_block) * math.hypot(*to_target)
        way = to_block if behind else to_block - 130 * to_target / (math.hypot(*to_target) + 1e-6)
        return way / (math.hypot(*way) + 1e-6)

    def steer(
        self, state: np.ndarray, steps: int, rng: np.random.Generator, hold: tuple[int, int] = (8, 8)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Full speed in one of eight directions, at the block 60% of the time, each for a number of steps in `hold`."""
        step = self.simulator(state)
        actions: list[np.ndarray] = []
        states = [state]
        while len(actions) < steps:
            to_block = states[-1][2:4] - states[-1][:2]
            at_block = KEYS[(KEYS @ to_block / np.linalg.norm(KEYS, axis=1)).argmax()]
            keys = at_block if rng.random() < 0.6 else KEYS[rng.integers(len(KEYS))]
            duration = int(rng.integers(*hold, endpoint=True))
            for _ in range(min(duration, steps - len(actions))):
                actions.append(keys)
                states.append(step(keys))
        return np.array(actions), np.array(states[1:])

    @property
    def has_measures(self) -> bool:
        return "top" in self.cameras

    def measure(self, views: np.ndarray, state: np.ndarray) -> dict[str, float]:
        if views.shape[2] != views.shape[3]:
            return {}  # the measures need the whole table, undistorted
        top = np.moveaxis(views[self.cameras.index("top")], 0, -1)
        return push_measures.measure(self, fit(top, push_measures.SIDE, push_measures.SIDE), state)

    @staticmethod
    def draw(state: np.ndarray, camera: str, side: int) -> Image.Image:
        x, y, *block = state.tolist()
        if camera == "top":
            canvas = Canvas(side, side, (0, 0), ARENA, TABLE_COLOUR)
        else:
            canvas = Canvas(side, side, (x - FOLLOW_SPAN / 2, y - FOLLOW_SPAN / 2), FOLLOW_SPAN, (150, 146, 138))
            canvas.polygon(TABLE, TABLE_COLOUR)
        for part in (BAR, STEM):
            canvas.polygon(place(part, *block), BLOCK_COLOUR)
        canvas.disc(x, y, RADIUS, DISC_COLOUR)
        return canvas.finish()

    def success(self, state: np.ndarray, instruction: str) -> float:
        """By the one side that the instruction names."""
        sides = TARGETS.keys() & re.findall("[a-z]+", instruction.lower())
        return float(math.dist(state[2:4], TARGETS[sides.pop()]) <= NEAR) if len(sides) == 1 else math.nan

    def reached(self, state: np.ndarray, goal: np.ndarray) -> bool:
        """The block's pose alone, within PushT's tolerances of 20 px and 20 degrees."""
        turn = abs(math.remainder(state[4] - goal[4], math.tau))
        return math.dist(state[2:4], goal[2:4]) < 20 and turn < math.radians(20)

    def is_task(self, start: np.ndarray, goal: np.ndarray) -> bool:
        return not self.reached(start, goal)


class PushKeys(Push):
    """world:push_keys. The same world with more episodes, three in ten of them steered as a person would in `play`.

    The others, and so all that are held out, are world:push's own. From episode LATE on, all but the held-out ones are
    steered, and begin after up to 20 s of that, by when the block is often against a wall.
    """

    count = 1800

    def trajectory(self, index: int) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        is_late = index >= LATE and index % 10 != 4
        states, actions, instruction = super().trajectory(index)
        if index % 10 not in (2, 6, 9) and not is_late:
            return states, actions, instruction
        rng = np.random.default_rng([index, 1])
        skipped = int(rng.integers(60, 200)) if is_late else 0
        keys, steered = self.steer(states[0], skipped + len(actions), rng, hold=(2, 12))
        return [states[0], *steered][skipped:], list(keys[skipped:]), ""
