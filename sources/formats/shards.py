"""Frame shards of mmbench2 and nicklashansen/dreamer4: ROOT/TASK/TASK_shard0000.pt, each counting as an episode."""

import re
from functools import cached_property

import numpy as np

from sources.base import Episode, Files, Source, natural
from sources.frames import check_size
from support.errors import require
from support.storage.files import load_pt

SHARD = re.compile(r"(?:^|/)([^/]*)_shard\d+\.pt$", re.IGNORECASE)


class Shards(Source):
    format = "shards"
    suffixes = (".pt",)

    @staticmethod
    def find(files: Files) -> set[str]:
        return {"/".join(name.split("/")[:-2]) for name in files if name[-3:].lower() == ".pt" and SHARD.search(name)}

    def open(self) -> None:
        self.choose_cameras(["frames"])
        self.no_actions = "frame shards hold none"

    @cached_property
    def names(self) -> list[str]:
        return sorted((name for name in self.files if SHARD.search(name or self.path.name)), key=natural)

    def in_place(self, index: int) -> np.ndarray:
        path = self.file(self.names[index])
        saved = load_pt(path, mmap=True)
        frames = saved.get("frames") if isinstance(saved, dict) else None
        good = str(getattr(frames, "dtype", "")) == "torch.uint8"
        require(frames is not None and good and frames.ndim == 4, f"{path} has no `frames` of uint8 (N, 3, H, W)")
        array = saved["frames"].numpy()
        require(array.shape[1] == 3, f"{path} has frames of {array.shape}, not (N, 3, H, W)")
        check_size(array.shape[2], array.shape[3], path)
        return array

    def episode(self, index: int) -> Episode:
        frames = self.in_place(index)
        task = SHARD.findall(self.names[index] or self.path.name)[0]
        return Episode({"frames": frames.transpose(0, 2, 3, 1)}, len(frames), task=task)
