"""A trained world model, with the held-out episodes that play and policy start from."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import data
from sources import open_source
from support import checkpoints, flags
from support.cluster import variable
from support.errors import require
from train_ctrlworld import WorldModel

DEMO = Path(__file__).with_name("demo.pt")  # a trained model of world:push, which tools/demo.py makes


@dataclass
class Start:
    window: data.Window
    embodiment: str

    @property
    def instruction(self) -> str:
        return self.window.fact("instruction")

    @property
    def name(self) -> str:
        cache = self.window.cache
        return f"{cache.source.name} / {cache.label(self.window.fact('item'))}"

    def frames(self, row: int) -> np.ndarray:
        """(V, 3, H, W), this many cached frames after the start."""
        return self.window.cache.frames(self.window.episode)[min(self.window.start + row, self.window.end - 1)]

    def actions(self) -> np.ndarray:
        """(steps, A): what the robot did from the start on."""
        return np.concatenate(self.window.cache.actions(self.window.episode)[self.window.start + 1 :])

    def reset(self, model: WorldModel, instruction: str) -> None:
        pose = self.window.cache.actions(self.window.episode)[self.window.start, -1]
        model.reset(self.frames(0)[None], instruction, self.embodiment, pose[None])


def add_model_flags(parser: flags.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", help="a run's folder, a checkpoint or demo; by default $OUTPUT_DIR/ctrlworld")
    parser.add_argument("--device", default="auto", help="where the model runs")
    parser.add_argument("--script", action="append", help="the model's script or its tokenizer's, if it is not found")


def checkpoints_in(path: Path) -> list[Path]:
    """`path` is a checkpoint, a run's folder, or the folder above it."""
    places = [path, path / "best.pt", path / "latest.pt", path / "ctrlworld/best.pt", path / "ctrlworld/latest.pt"]
    return [place for place in places if place.is_file()]


def find_checkpoint(run: str | None) -> Path:
    path = Path(run) if run else flags.output_dir()
    found = checkpoints_in(path)
    if run == "demo" and not found:
        return DEMO
    remedy = "train one with `bash run.sh ctrlworld`, name its folder, or name `demo`"
    require(found, f"there is no world model in {path}: {remedy}")
    return found[0]


def results_folder(checkpoint: Path, name: str) -> Path:
    """Where a tool writes by default: in the run's folder. The demo model has none."""
    return (flags.output_dir() / "demo" if checkpoint == DEMO else checkpoint.parent) / name


def held_out_starts(file: Path, limit: int = 64) -> list[Start]:
    """At most `limit` from each dataset, evenly spread, since each needs its frames decoded. 0 gives them all."""
    saved = checkpoints.load(file, mmap=True)
    args = Namespace(**saved.args)
    if file == DEMO:
        args.cache = variable("CACHE_DIR") or args.cache
    height, width = saved.extra["codec"]["size"]
    starts = []
    for dataset, path in enumerate(args.data):
        held_out = [row[1:] for row in saved.extra["held_out"] if row[0] == dataset]
        if not held_out:
            continue
        if limit:
            held_out = data.thinned(held_out, limit)
        source = open_source(path, args.cameras, args.action_keys)
        cache = data.EpisodeCache(source, args, (height, width), only=[item for item, _, _ in held_out]).prepare()
        for item, first, embodiment in held_out:
            if item in cache.index["item"]:
                episode = cache.index["item"].index(item)
                window = data.Window(cache, dataset, episode, start=first, first=first, end=cache.lengths[episode])
                starts.append(Start(window, embodiment))
    return starts


def open_run(
    run: str | None, device: str, script: list[str] | None = None, limit: int = 64
) -> tuple[Path, WorldModel, list[Start]]:
    file = find_checkpoint(run)
    return file, WorldModel.load(file, device, script=script), held_out_starts(file, limit)
