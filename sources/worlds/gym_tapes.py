"""An environment that does not repeat an episode exactly. Each is recorded once, frames and all, into the cache."""

import json
import os
import statistics
import tempfile
import uuid
from functools import cached_property
from pathlib import Path

import filelock
import numpy as np

from sources.base import Episode
from sources.formats.collected import LONGEST_SIDE, Tape, episode_of, read_tape, views_in, write_tape
from sources.worlds.environment import Generated
from sources.worlds.gym import TRIALS, Gym, rows_of, usual_count
from support.legacy.datasets import earlier_tapes
from support.storage.files import make_folder, read_json, write_text
from support.storage.store import read_note
from support.video import as_png


class Tapes(Generated):
    """No state of it can be restored, so it is no Environment: nothing is planned or replayed in it."""

    format = "Gymnasium"
    is_threadsafe = False
    tells_ends = True
    silence_fails = True

    def __init__(self, gym: Gym, cache: str | None) -> None:
        super().__init__(gym.path, {}, gym.cameras, gym.action_keys, gym.fps, gym.columns)
        self.gym = gym
        self.state_keys = gym.state_keys
        self.column_names = gym.column_names
        self.discrete_actions = gym.discrete_actions
        self.notes.append("it does not repeat an episode exactly, so its frames are stored, and nothing is tried in it")
        self.scratch = None if cache else tempfile.TemporaryDirectory(prefix="flatworld-")
        root = Path(self.scratch.name if self.scratch else str(cache))
        self.folder = earlier_tapes(root, self.name, gym.code) or root / f"{self.name}-episodes-{gym.code}"
        make_folder(self.folder, "--cache")
        self.lock = filelock.FileLock(self.folder / "lock")
        file = self.folder / "settings.json"  # its trials differ from run to run, so the first ones count
        if "code" not in read_note(file) and os.access(self.folder, os.W_OK):
            with self.lock:
                settings = {"stride": gym.stride, "id": uuid.uuid4().hex, "code": gym.code} | read_note(file)
                write_text(file, json.dumps(settings))
        gym.stride = read_json(file)["stride"]
        self.code = read_json(file)["id"]  # so that no cache outlives these episodes
        self.count = gym.count
        if not self.count:
            self.count = usual_count(statistics.mean(len(self.tape(i)["state"]) for i in range(TRIALS)), gym.stride)

    @property
    def usual_stride(self) -> int:
        return self.gym.stride

    @cached_property
    def names(self) -> list[str]:
        return [f"episode_{index:06d}" for index in range(self.count)]

    def record(self, index: int) -> Tape:
        gym = self.gym
        moments = []
        pngs = []
        actions = gym.usual_random_actions(index)
        for moment in gym.passing(gym.begin(index), actions):
            moments.append(moment)
            pngs.append(as_png(gym.pictures(moment, LONGEST_SIDE)[0]))
        return rows_of(moments) | {"pixels": np.array(pngs)}

    def tape(self, index: int) -> Tape:
        file = self.folder / f"{index:06d}.npz"
        if not file.exists():
            with self.lock:
                if not file.exists():
                    write_tape(file, self.record(index))
        return read_tape(file)

    def episode(self, index: int) -> Episode:
        tape = self.tape(index)
        return episode_of(tape, views_in(tape, self.cameras, self.folder, None), self.gym.id)
