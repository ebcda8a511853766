"""Plain video: a file, a tree of them, or folders of numbered images. A subfolder names the task."""

import posixpath
from functools import cached_property
from pathlib import Path

import numpy as np

from sources.base import NOT_COLOUR_WORDS, Episode, Files, Source, natural, other_than_colour, stamp
from sources.clips import Clip
from sources.formats.pairing import instruction_in_text, texts_beside
from sources.formats.sequences import sequences, stem_of
from sources.frames import IMAGES, VIDEOS, is_deep_grey
from sources.views import ImageFiles
from support.errors import InputError, raise_if_passing, require
from support.logger import some_of

IMAGE_RATE = 10.0  # frames a second, since numbered images do not say


class LooseClip(Clip):
    """A whole file with no actions to keep in step with, so a frame that cannot be decoded gives way to the next."""

    exact = False

    def __init__(self, source: "Videos", name: str) -> None:
        super().__init__(source.file(name))
        self.wants_colour = source.cameras == ["video"]

    def place(self) -> range:
        timeline = self.timeline
        is_whole = timeline.missing_seconds <= max(0.25, 3 * timeline.period)
        require(is_whole, f"{self.path} is cut short: it lacks its last {timeline.missing_seconds:.1f} s")
        is_depth = timeline.is_deep_grey and self.wants_colour
        require(not is_depth, f"{self.path} has one deep channel, so it is taken for depth; --cameras all keeps it")
        return range(int(timeline.stamps.searchsorted(timeline.keys[0])), len(timeline.stamps))

    def clock(self) -> tuple[np.ndarray, float]:
        return self.timeline.seconds[self.rows.start :], self.timeline.period


class Videos(Source):
    """Each clip is an episode with one camera. --cameras chooses the clips: video for colour, depth, mask or all."""

    format = "videos"
    suffixes = VIDEOS + IMAGES
    has_clocks = True

    @staticmethod
    def find(files: Files) -> set[str]:
        return {""} if any(name.lower().endswith(VIDEOS) for name in files) or sequences(files) else set()

    def open(self) -> None:
        self.no_actions = self.no_actions or "plain video holds none. Put a CSV, npy or pt file beside each video"
        self.sequences = sequences(self.files)
        videos = [name for name in self.files if (name or self.path.name).lower().endswith(VIDEOS)]
        self.kinds = {name: self.kind_of(name) for name in sorted([*videos, *self.sequences], key=natural)}
        self.cameras = self.cameras or ["video"]
        require(len(self.cameras) == 1, f"--cameras: {self.name} is plain video, with one camera in each episode")
        self.choose_cameras(["video", "depth", "mask", "all"])
        for kind in sorted(set(self.kinds.values()) - set(self.cameras)):
            others = [name for name in self.kinds if self.kinds[name] == kind]
            if self.cameras != ["all"]:
                self.notes.append(f"left out as {kind}: {some_of(others)}; --cameras {kind} or all can ask for them")
        in_sequences = {image for images in self.sequences.values() for image in images}
        if alone := [name for name in self.files if name.lower().endswith(IMAGES) and name not in in_sequences]:
            self.notes.append(f"left out as images that are in no numbered sequence: {some_of(alone)}")
        self.fps = self.first_rate()

    def kind_of(self, name: str) -> str:
        """By its file's name, else by its folder's. A video's folder may be a task, and counts only as a lone word."""
        first = self.sequences[name][0] if name in self.sequences else name
        folder = first.rpartition("/")[0].rpartition("/")[2]
        if name not in self.sequences:
            return other_than_colour(stem_of(first)) or NOT_COLOUR_WORDS.get(folder.lower(), "video")
        by_name = other_than_colour(f"{folder} {stem_of(first)}")
        return by_name or ("depth" if is_deep_grey(self.file(first)) else "video")

    def first_rate(self) -> float:
        """It is what a run shows and what its videos play at. Each clip is read at its own."""
        for name in self.names:
            if name not in self.sequences:
                try:
                    return round(1 / Clip(self.file(name)).timeline.period, 2)
                except InputError as error:
                    raise_if_passing(error)  # anything else gets it skipped by name, later
        return IMAGE_RATE

    @cached_property
    def names(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if self.cameras[0] in (kind, "all")]

    @cached_property
    def texts(self) -> dict[str, str]:
        """By clip, the file that holds its instruction, from the folder of the dataset or of its one video."""
        beside = self.other_files if self.path.is_dir() else [path.name for path in self.path.parent.iterdir()]
        stems = {name: self.stem(name) for name in self.names}
        files = texts_beside(stems.values(), beside)
        return {name: files[stem] for name, stem in stems.items() if stem in files}

    def stem(self, name: str) -> str:
        if name in self.sequences:
            return posixpath.dirname(self.sequences[name][0])
        return posixpath.splitext(name or self.path.name)[0]

    def text_file(self, text: str) -> Path:
        return (self.path if self.path.is_dir() else self.path.parent) / text

    def outer_stamps(self) -> Files:
        return {text: stamp(self.text_file(text)) for text in self.texts.values()}

    def unused_files(self) -> list[str]:
        used = {text for text in self.texts.values() if instruction_in_text(self.text_file(text))}
        return [name for name in self.other_files if name not in used]

    def episode(self, index: int) -> Episode:
        name = self.names[index]
        folders = name.split("/")
        task = folders[0] if len(folders) > 1 else name.rpartition(".")[0]
        text = instruction_in_text(self.text_file(self.texts[name])) if name in self.texts else ""
        if name in self.sequences:
            images = ImageFiles([self.file(image) for image in self.sequences[name]])
            clock = np.arange(len(images)) / IMAGE_RATE, 1 / IMAGE_RATE
            return Episode({self.cameras[0]: images}, None, instruction=text, task=task, clock=lambda: clock)
        clip = LooseClip(self, name)
        return Episode({self.cameras[0]: clip}, None, instruction=text, task=task, clock=clip.clock)
