"""Plain video: a file, a tree of them, or folders of numbered images. A subfolder names the task."""

import re
from collections import defaultdict
from functools import cached_property

from sources.base import Episode, Files, Source, natural
from sources.frames import IMAGES, VIDEOS, open_video, read_image, video_frames
from support.errors import InputError


def sequences(files: Files) -> dict[str, list[str]]:
    """Numbered images, by folder."""
    folders = defaultdict(list)
    for name in files:
        folder, _, file = name.rpartition("/")
        if file.lower().endswith(IMAGES) and re.search(r"\d", file):
            folders[folder + "/"].append(name)
    return {folder: sorted(names, key=natural) for folder, names in folders.items() if len(names) > 1}


class Videos(Source):
    format = "videos"
    suffixes = VIDEOS + IMAGES

    @staticmethod
    def find(files: Files) -> set[str]:
        return {""} if any(name.lower().endswith(VIDEOS) for name in files) or sequences(files) else set()

    def open(self) -> None:
        self.choose_cameras(["video"])
        self.no_actions = "plain video holds none"
        self.sequences = sequences(self.files)
        self.videos = [name for name in self.files if (name or self.path.name).lower().endswith(VIDEOS)]
        for name in self.videos:
            try:
                with open_video(self.file(name)) as (_, stream):
                    self.fps = float(stream.average_rate or stream.guessed_rate or self.fps)
                    return
            except InputError:
                continue  # it is skipped by name later

    @cached_property
    def names(self) -> list[str]:
        return sorted([*self.videos, *self.sequences], key=natural)

    def episode(self, index: int) -> Episode:
        name = self.names[index]
        folders = name.strip("/").split("/")
        task = folders[0] if len(folders) > 1 or name in self.sequences else name.rpartition(".")[0]
        if name in self.sequences:
            images = self.sequences[name]
            return Episode({"video": (read_image(self.file(image)) for image in images)}, len(images), task=task)
        with open_video(self.file(name)) as (container, stream):
            # MP4 and AVI count their frames, which shows a cut; an edit list can hide some of them by design.
            seconds = float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6
            timed = round(seconds * float(stream.average_rate or self.fps))
            estimated = not stream.frames
            length = timed if estimated else min(stream.frames, timed or stream.frames)
        return Episode({"video": video_frames(self.file(name))}, length, task=task, estimated=estimated)
