"""What `run.sh collect` writes: an npz file for each episode, with a PNG for each frame, beside collected.json."""

import posixpath
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Episode, Files, Source, natural
from sources.formats.array_files import reading
from sources.formats.pictures import Pictures, Reading
from support.errors import require
from support.storage.files import atomic, read_json

ABOUT = "collected.json"
FORMAT = 1
LONGEST_SIDE = 320  # px, of a stored frame, by default
Tape = Mapping[str, Any]  # an episode's arrays: actions, state, reward, success, terminated, instruction, its cameras


def write_tape(file: Path, tape: Tape) -> None:
    with atomic(file) as temporary, open(temporary, "wb") as opened:
        np.savez(opened, **tape)


def read_tape(file: Path) -> Tape:
    with reading(file), np.load(file) as columns:
        return dict(columns)


def count_steps(file: Path) -> int:
    with reading(file), np.load(file) as columns:
        return len(columns["actions"])


def episode_of(tape: Tape, views: Mapping[str, Any], embodiment: str) -> Episode:
    """NaN stands for a reward or a success that the world does not give."""
    says_success = not np.isnan(tape["success"]).all()
    instruction = str(tape.get("instruction", ""))
    return Episode(
        views,
        len(tape["state"]),
        actions=tape["actions"],
        state=tape["state"] if tape["state"].size else None,
        instruction=instruction,
        task=instruction,
        embodiment=embodiment,
        reward=None if np.isnan(tape["reward"]).all() else tape["reward"],
        success=bool((tape["success"] > 0).any()) if says_success else None,
        solved=tape["success"] > 0 if says_success else None,
        terminated=bool(tape["terminated"]) if "terminated" in tape else None,
    )


def views_in(tape: Tape, cameras: list[str], file: Path, version: Any) -> dict[str, Pictures]:
    rows = range(len(tape["state"]))
    return {camera: Pictures(file, camera, tape[camera], rows, Reading(), version) for camera in cameras}


def about(world: Source, name: str, embodiment: str) -> dict[str, Any]:
    """What the episodes of one folder have in common."""
    return {
        "format": FORMAT,
        "world": name,
        "embodiment": embodiment,
        "fps": world.fps,
        "stride": world.usual_stride,
        "time_limit": world.time_limit,
        "cameras": world.cameras,
        "action_names": world.names_of(world.action_keys),
        "state_names": world.names_of(world.state_keys),
        "discrete_actions": world.discrete_actions,
    }


class Collected(Source):
    format = "collected"
    suffixes = (".npz", ABOUT)
    tells_ends = True
    silence_fails = True

    @staticmethod
    def find(files: Files) -> set[str]:
        return {posixpath.dirname(name) for name in files if posixpath.basename(name) == ABOUT}

    def open(self) -> None:
        require(self.path.is_dir(), f"{self.path} only describes a dataset: give its folder")
        facts = read_json(self.file(ABOUT))
        with reading(self.file(ABOUT)):
            require(facts["format"] <= FORMAT, f"{self.path} is from a later flatworld")
            self.embodiment = str(facts["embodiment"])
            self.fps = float(facts["fps"])
            self.stride = int(facts["stride"])
            require(0 < self.fps < np.inf and self.stride > 0, f"{self.file(ABOUT)} needs an fps and a stride above 0")
            self.time_limit = int(facts["time_limit"])
            self.discrete_actions = facts["discrete_actions"]
            self.choose_cameras(list(facts["cameras"]))
            self.column_names = {"action": list(facts["action_names"]), "state": list(facts["state_names"])}
        self.choose_actions(["action"])
        self.state_keys = ["state"]

    @property
    def usual_stride(self) -> int:
        return self.stride

    @cached_property
    def names(self) -> list[str]:
        return sorted((name for name in self.files if name.endswith(".npz")), key=natural)

    def episode(self, index: int) -> Episode:
        name = self.names[index]
        tape = read_tape(self.file(name))
        with reading(self.file(name)):
            return episode_of(tape, views_in(tape, self.cameras, self.file(name), self.files[name]), self.embodiment)
