"""Datasets in the format of `run.sh collect`, in which a row is a frame and the five actions that follow it."""

from pathlib import Path

import numpy as np

from sources import collected
from support.storage.files import to_json, write_text

BLOCK = 5  # steps


def write_blocks(file: Path, pngs: list[bytes], states: np.ndarray, actions: np.ndarray) -> None:
    """`pngs` are of every fifth step, and the states and actions of every step."""
    blocks = len(pngs) - 1
    actions = np.array(actions[: blocks * BLOCK], np.float32).reshape(blocks, BLOCK * np.shape(actions)[1])
    unknown = np.full(len(pngs), np.nan)
    tape = {"pixels": np.array(pngs), "state": np.float32(states[::BLOCK]), "actions": actions}
    collected.write_tape(file, tape | {"reward": unknown[1:], "success": unknown})


def finish_dataset(folder: Path, world: str) -> None:
    """Without this description, the folder is not a dataset."""
    about = {"format": collected.FORMAT, "world": world, "embodiment": world, "cameras": ["pixels"]}
    about |= {"fps": 2, "stride": 1, "time_limit": 0, "action_names": [], "state_names": [], "discrete_actions": False}
    write_text(folder / collected.ABOUT, to_json(about))
