"""world:push_demos. Like teleoperated data, it holds an expert's successes in world:push, and nothing else."""

import math

import numpy as np

from sources.worlds.push import ARENA as ARENA
from sources.worlds.push import NEAR, TARGETS, Push


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-6)


def expert(state: np.ndarray, target: np.ndarray, within: float = 25) -> np.ndarray:
    """Round the block until it is behind it, then through it, until the block is `within` so many px of the target."""
    to_block = state[2:4] - state[:2]
    to_target = target - state[2:4]
    if np.linalg.norm(to_target) < within:
        return np.zeros(2)
    inward = unit(to_block)
    if inward @ unit(to_target) > 0.8:
        return unit(2 * inward - unit(to_target))
    sideways = np.array([-inward[1], inward[0]])
    sideways *= -math.copysign(1, sideways @ to_target)
    return unit(sideways + inward * np.clip((np.linalg.norm(to_block) - 130) / 40, -1, 2))


class PushDemos(Push):
    """The expert's hand is a little unsteady. An attempt that does not end at the target is thrown away."""

    count = 200

    def play(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        while True:
            (start, *rest), _, instruction = super().play(rng)
            target = np.array(TARGETS[instruction.split()[-1]])
            step = self.simulator(start)
            states = [start]
            actions = []
            tremor = np.zeros(2)
            for _ in rest:
                tremor = 0.8 * tremor + rng.normal(0, 0.12, 2)
                wanted = expert(states[-1], target)
                actions.append(np.clip(wanted + tremor * wanted.any(), -1, 1).astype(np.float32))
                states.append(step(actions[-1]))
            if math.dist(start[2:4], target) > 2 * NEAR and self.success(states[-1], instruction):
                return states, actions, instruction
