"""Whether objects keep their shapes in world:push. PSNR rewards blur, so the top view is also read by colour."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

TABLE, BLOCK, DISC = range(3)  # places in a world's palette
SIDE = 64  # px, at which every picture is read


def labels(world: Any, picture: np.ndarray) -> np.ndarray:
    """(3, SIDE, SIDE) uint8 → each pixel's nearest colour."""
    palette = np.array(world.palette, np.float32)[:, :, None, None]
    return np.square(picture - palette).sum(1).argmin(0)


def true_labels(world: Any, state: np.ndarray) -> np.ndarray:
    return labels(world, np.moveaxis(np.asarray(world.draw(state, "top", SIDE)), -1, 0))


def spectrum(masks: np.ndarray) -> np.ndarray:
    padded = SIDE + SIDE // 2  # by more than the block, so that no shift wraps it around
    return np.fft.rfft2(masks.astype(np.float32), (padded, padded))


@lru_cache
def turned_blocks(kind: Any) -> tuple[np.ndarray, np.ndarray]:
    """The block alone, turned in steps of 5°: its masks' spectra, and their areas."""
    centre = kind.arena / 2
    states = [np.array([-kind.arena, -kind.arena, centre, centre, math.radians(angle)]) for angle in range(0, 360, 5)]
    masks = np.stack([true_labels(kind, state) == BLOCK for state in states])
    return spectrum(masks), masks.sum((1, 2))


def rigid_fit(world: Any, mask: np.ndarray) -> float:
    """The best IoU of a mask with the true shape, at any place and angle."""
    kind: Any = type(world)
    spectra, areas = turned_blocks(kind)
    overlaps = np.fft.irfft2(spectrum(mask) * spectra.conj()).max((1, 2))
    return float((overlaps / (areas + mask.sum() - overlaps)).max())


def measure(world: Any, picture: np.ndarray, state: np.ndarray) -> dict[str, float]:
    """Of a predicted top view (3, SIDE, SIDE) uint8, against the true state. A lost disc is an arena's width off."""
    predicted = labels(world, picture)
    block = predicted == BLOCK
    true_block = true_labels(world, state) == BLOCK
    px = world.arena / SIDE
    rows, columns = np.nonzero(predicted == DISC)
    disc_share = len(rows) * px**2 / (math.pi * world.radius**2)
    disc_error = world.arena
    if len(rows):
        disc_error = math.dist([(columns.mean() + 0.5) * px, (rows.mean() + 0.5) * px], state[:2])
    return {
        "whole": float(rigid_fit(world, block) >= 0.8 and 0.6 <= disc_share <= 1.5),
        "block_iou": float((block & true_block).sum() / max(1, (block | true_block).sum())),
        "disc_error_px": disc_error,
    }
