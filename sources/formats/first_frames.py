"""The starts that a shared model carries in place of its dataset: episodes of which only the first frame is kept."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Episode, Source


class FirstFrames(Source):
    """Every later frame repeats the first, so nothing may be scored against them."""

    format = "first frames"

    def __init__(self, stored: dict[str, Any]) -> None:
        """It takes what `tools.share.pack_starts` gives for one dataset."""
        super().__init__(Path("starts"), {}, stored["cameras"], ["action"], stored["fps"], title=stored["name"])
        self.state_keys = ["state"]
        self.column_names = {"action": stored["action_names"], "state": stored["state_names"]}
        self.time_limit = stored["time_limit"]
        self.starts = stored["starts"]
        self.scratch = tempfile.TemporaryDirectory(prefix="flatworld-")  # for its cache

    @cached_property
    def names(self) -> list[str]:
        return [start["name"] for start in self.starts]

    def episode(self, index: int) -> Episode:
        start = self.starts[index]
        length = len(start["actions"]) + 1
        frames = np.moveaxis(start["frames"].numpy(), 1, -1)
        return Episode(
            {camera: [frame] * length for camera, frame in zip(self.cameras, frames)},
            length,
            actions=start["actions"].numpy(),
            state=start["state"].numpy()[None] if len(start["state"]) else None,
            instruction=start["instruction"],
            embodiment=start["embodiment"],
            first_pose=start["pose"].numpy(),
        )
