"""Scripted policies for world:push, from hopeless to good. All but one act on the state.

bash run.sh policy docs/push_policies.py:{still,away,chase,noisy,pusher,slow,hasty,circler} demo
"""

import math

import numpy as np

TARGETS = {"left": (130, 256), "right": (382, 256), "top": (256, 130), "bottom": (256, 382)}
rng = np.random.default_rng(0)


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-6)


def ways(instruction: str, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the disc to the block, and from the block to its target."""
    return state[2:4] - state[:2], TARGETS[instruction.split()[-1]] - state[2:4]


def still(frames: np.ndarray, instruction: str) -> np.ndarray:
    return np.zeros(2)


def chase(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """Straight at the block, wherever that sends it."""
    to_block, _ = ways(instruction, state)
    return unit(to_block)


def away(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """Straight to the target, without the block."""
    to_block, to_target = ways(instruction, state)
    return unit(to_block + to_target)


def pusher(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """To the far side of the block, even if that bumps it, and then through it. The data's policy, without noise."""
    to_block, to_target = ways(instruction, state)
    is_behind = unit(to_block) @ unit(to_target) > 0.5
    return unit(to_block if is_behind else to_block - 130 * unit(to_target))


def noisy(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    return np.clip(pusher(frames, instruction, state) + rng.normal(0, 1, 2), -1, 1)


def circler(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """Round the block until it is behind it, and then through it."""
    to_block, to_target = ways(instruction, state)
    inward = unit(to_block)
    if inward @ unit(to_target) > 0.8:
        return unit(2 * inward - unit(to_target))
    sideways = np.array([-inward[1], inward[0]])
    sideways *= -math.copysign(1, sideways @ to_target)
    return unit(sideways + inward * np.clip((np.linalg.norm(to_block) - 130) / 40, -1, 2))


def slow(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    return 0.5 * circler(frames, instruction, state)


def hasty(frames: np.ndarray, instruction: str, state: np.ndarray) -> np.ndarray:
    """As fast as each axis allows."""
    action = circler(frames, instruction, state)
    return action / np.abs(action).max()
