"""A trained world model, with the held-out episodes that play and policy start from."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import data
from sources import open_source
from support import checkpoints, ranks
from support.errors import require
from train_ctrlworld import WorldModel


@dataclass
class Start:
    window: data.Window
    embodiment: str

    @property
    def instruction(self) -> str:
        return self.window.fact("instruction")

    def frames(self, row: int) -> np.ndarray:
        """(V, 3, H, W), this many cached frames after the start."""
        return self.window.cache.frames(self.window.episode)[min(self.window.start + row, self.window.end - 1)]

    def actions(self) -> np.ndarray:
        """(steps, A): what the robot did from the start on."""
        return np.concatenate(self.window.cache.actions(self.window.episode)[self.window.start + 1 :])

    def reset(self, model: WorldModel, instruction: str) -> None:
        pose = self.window.cache.actions(self.window.episode)[self.window.start, -1]
        model.reset(self.frames(0)[None], instruction, self.embodiment, pose[None])


def find_checkpoint(run: str | None) -> Path:
    """A checkpoint, a run's folder, or the folder above it."""
    path = Path(run or os.environ.get("OUTPUT_DIR", "out"))
    options = [path, *(folder / name for folder in (path, path / "ctrlworld") for name in ("best.pt", "latest.pt"))]
    found = [option for option in options if option.is_file()]
    require(found, f"there is no world model in {path}: train one with `bash run.sh ctrlworld`, or name its folder")
    return found[0]


def open_run(run: str | None, device: str) -> tuple[Path, WorldModel, list[Start]]:
    file = find_checkpoint(run)
    model, saved, starts = WorldModel.load(file, ranks.pick_device(device)), checkpoints.read(file), []
    args = model.args
    for dataset, path in enumerate(args.data):
        held = [row[1:] for row in saved["held_out"] if row[0] == dataset]
        source = open_source(path, args.cameras, args.action_keys)
        cache = data.EpisodeCache(
            source, args, tuple(saved["codec"]["size"]), only=[item for item, _, _ in held]
        ).prepare()
        for item, first, embodiment in held:
            if item in cache.index["item"]:
                episode = cache.index["item"].index(item)
                starts.append(
                    Start(data.Window(cache, dataset, episode, first, first, cache.lengths[episode]), embodiment)
                )
    return file, model, starts
