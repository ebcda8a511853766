"""Policies to rank in a model of world:push_demos: its expert, that expert with a flaw, and some that are of no use.

bash run.sh policy docs/demo_policies.py:{expert,Shaky,Noisy,Late,Later,offset,askew,slow,short,still,chase,away}
"""

import numpy as np

from sources import push, push_demos


def target_of(instruction: str) -> np.ndarray:
    return np.array(push.TARGETS[instruction.split()[-1]])


def expert(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    return push_demos.expert(state, target_of(instruction))


class Shaky:
    """Its noise depends on the start alone, so it is the same in the model and in the true world."""

    noise = 0.25

    def reset(self) -> None:
        self.rng: np.random.Generator | None = None

    def act(self, frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
        self.rng = self.rng or np.random.default_rng(int(frames.sum()))
        return np.clip(expert(frames, instruction, state) + self.rng.normal(0, self.noise, 2), -1, 1)


class Noisy(Shaky):
    noise = 0.8


class Late:
    delay = 1  # frames

    def reset(self) -> None:
        self.waiting = [np.zeros(2)] * self.delay

    def act(self, frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
        self.waiting.append(expert(frames, instruction, state))
        return self.waiting.pop(0)


class Later(Late):
    delay = 3


def offset(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """It aims 45 px beside the target."""
    return push_demos.expert(state, target_of(instruction) + [32, 32])


def askew(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """It drifts to the right."""
    return np.clip(expert(frames, instruction, state) + [0.4, 0], -1, 1)


def slow(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    return 0.5 * expert(frames, instruction, state)


def short(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """It stops 70 px before the target."""
    return push_demos.expert(state, target_of(instruction), within=70)


def still(frames: np.ndarray, instruction: str) -> np.ndarray:
    return np.zeros(2)


def chase(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """Straight at the block, wherever that sends it."""
    return push_demos.unit(state[2:4] - state[:2])


def away(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """Straight to the target, without the block."""
    return push_demos.unit(target_of(instruction) - state[:2])
