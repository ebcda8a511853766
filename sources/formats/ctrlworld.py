"""Ctrl-World's folders, and its RoboCOIN fork's: annotation/{train,val}/ID.json, videos, and SVD's latents."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from sources.base import Episode, Files, Source, as_matrix, natural
from sources.clips import Clip
from sources.frames import VIDEOS
from sources.splits import side_of
from support.errors import InputError, raise_if_passing, require
from support.storage.files import load_pt, read_json

ANNOTATION = re.compile(r"(?:^|/)annotation/(train|val|valid|validation|test|eval)/[^/]+\.json$", re.IGNORECASE)


class OnDemand(Mapping[str, Clip]):
    """An episode's videos, which are looked for only when they are used: a folder may have latents alone."""

    def __init__(self, cameras: list[str], video: Callable[[int], Clip]) -> None:
        self.cameras = cameras
        self.video = video

    def __getitem__(self, camera: str) -> Clip:
        return self.video(self.cameras.index(camera))

    def __iter__(self) -> Iterator[str]:
        return iter(self.cameras)

    def __len__(self) -> int:
        return len(self.cameras)


class CtrlWorld(Source):
    format = "ctrlworld"
    suffixes = (".json", ".pt", *VIDEOS)

    @staticmethod
    def find(files: Files) -> set[str]:
        matches = (ANNOTATION.search(name) for name in files if name[-5:].lower() == ".json")
        return {match.string[: match.start()] for match in matches if match}

    def open(self) -> None:
        self.fps = 5.0
        problems = []
        for name in (name for name in self.files if ANNOTATION.match(name)):
            try:
                note = read_json(self.file(name))
                views = note.get("videos") or note.get("latent_videos")
                require(isinstance(views, list), f"{name} lists no videos")
            except InputError as error:
                raise_if_passing(error)
                problems.append(error)
                continue
            self.choose_cameras([str(view) for view in range(len(views or ()))])
            self.columns = [key for key, rows in note.items() if isinstance(rows, list) and "videos" not in key]
            self.action_keys = self.action_keys or ["states" if "states" in note else "actions"]
            self.choose_actions([key for key in self.columns if key != "texts"])
            self.unused_columns = [key for key in self.columns if key not in ("texts", *self.action_keys)]
            return
        raise problems[0]

    @cached_property
    def has_latents(self) -> bool:  # type: ignore[override]
        return any(name.lower().endswith(".pt") for name in self.files)

    @cached_property
    def names(self) -> list[str]:
        return sorted((name for name in self.files if ANNOTATION.match(name)), key=natural)

    def paths(self, note: dict[str, Any], key: str, field: str) -> list[str]:
        try:
            return [posixpath.normpath(note[key][int(view)][field].replace("\\", "/")) for view in self.cameras]
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"`{key}` has no {field} for each of the views {', '.join(self.cameras)}") from error

    def episode(self, index: int) -> Episode:
        name = self.names[index]
        note = read_json(self.file(name))
        keys = ["actions" if key == "states" and key not in note else key for key in self.action_keys]
        require(keys and all(key in note for key in keys), f"it has no {' and '.join(self.action_keys) or 'states'}")
        columns = [as_matrix(note[key], key) for key in keys]
        length = note.get("video_length", len(columns[0]))
        for key, column in zip(keys, columns):
            is_whole = str(len(column)) == str(length).removesuffix(".0")
            require(is_whole, f"{key} has {len(column)} rows for {length} frames")
        poses = np.concatenate(columns, 1)
        texts = note.get("texts") or [""]
        text = str(texts[0] if isinstance(texts, list) else texts)

        def video(view: int) -> Clip:
            return Clip(self.file(self.paths(note, "videos", "video_path")[view]))

        def latents() -> np.ndarray:
            files = self.paths(note, "latent_videos", "latent_video_path")
            views = [load_pt(self.file(file)) for file in files]
            shapes = {tuple(getattr(view, "shape", ())) for view in views}
            require(len(shapes) == 1 and len(shapes.pop()) == 4, f"{files[0]} and its other views are not (T, C, h, w)")
            return np.stack([view.detach().float().numpy() for view in views], 1)

        # A row is the pose at its own frame, so the one that leads from frame t is row t + 1.
        return Episode(
            OnDemand(self.cameras, video),
            len(poses),
            actions=poses[1:],
            state=poses,
            instruction=text,
            task=text,
            embodiment=str(note.get("embodiment_id", "")),
            split=side_of(name.split("/")[1]),
            first_pose=poses[0],
            latents=latents,
        )
