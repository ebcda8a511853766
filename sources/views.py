"""One camera's frames in one episode. They are counted and told apart without decoding, and decoded on demand."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Episode, Frame, Source, stamp
from sources.frames import read_image
from support.errors import require
from support.storage.files import open_input


class View:
    def __len__(self) -> int:
        raise NotImplementedError

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        """These frames, which are in rising order and may repeat."""
        raise NotImplementedError

    def stored(self) -> Iterator[Any]:
        """Bytes that decide its frames, and that are the same wherever the dataset is."""
        raise NotImplementedError

    def version(self) -> Any:
        """Plain values that take no reading, and change whenever `stored` might. None stands for the whole source's."""
        return None

    def differs_at_end(self) -> bool:
        """Whether it is known that any frames too many or too few, for the episode's rows, are at the end."""
        return False

    def notes(self) -> list[str]:
        """What the user should know about how it is read."""
        return []

    def __iter__(self) -> Iterator[Frame]:
        return self.pick(range(len(self)))


class Plain(View):
    """Whatever a source gives that is no View: an array, a list, or a generator, which `again` makes anew."""

    def __init__(self, frames: Iterable[Frame], again: Callable[[], Iterable[Frame]]) -> None:
        self.frames: Any = frames if hasattr(frames, "__len__") else None
        self.again = again

    @cached_property
    def length(self) -> int:
        return sum(1 for _ in self.again()) if self.frames is None else len(self.frames)

    def __len__(self) -> int:
        return self.length

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        if self.frames is not None:
            return (self.frames[row] for row in rows)
        return picked_in_order(self.again(), rows)

    def stored(self) -> Iterator[Any]:
        for frame in self:
            if not callable(frame):  # a world's frames are drawn from its states
                yield np.ascontiguousarray(frame.to_ndarray() if hasattr(frame, "to_ndarray") else frame)


class ImageFiles(View):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        return (read_image(self.paths[row]) for row in rows)

    def stored(self) -> Iterator[Any]:
        for path in self.paths:
            with open_input(path) as file:
                yield file.read()

    def version(self) -> Any:
        return [[path.name, *stamp(path)] for path in self.paths]


def picked_in_order(frames: Iterable[Frame], rows: Sequence[int]) -> Iterator[Frame]:
    """These rows of frames that can only be read from the start."""
    remaining = iter(frames)
    frame = None
    place = -1
    for row in rows:
        while place < row:
            frame = next(remaining, None)
            place += 1
            require(frame is not None, f"its frames end after {place}, before frame {row}")
        yield frame


def views_of(source: Source, index: int, episode: Episode) -> dict[str, View]:
    def as_view(camera: str, frames: Iterable[Frame]) -> View:
        return frames if isinstance(frames, View) else Plain(frames, lambda: source.episode(index).views[camera])

    return {camera: as_view(camera, frames) for camera, frames in episode.views.items()}


def checksum(episode: Episode, pixels: Iterable[Any]) -> str:
    """Of an episode's rows and words, and of `pixels`, which are bytes or contiguous arrays."""
    return checksums(episode, pixels)[0]


def checksums(episode: Episode, pixels: Iterable[Any]) -> tuple[str, str]:
    """`checksum`, and one without the words and outcomes, which a copy keeps under any name, instruction or split."""
    words = [episode.instruction, episode.task, episode.embodiment, episode.split, episode.success]
    everything = hashlib.sha256(ascii(words).encode())
    for table in (episode.actions, episode.state, episode.reward, episode.first_pose, episode.solved):
        numbers = np.asarray([] if table is None else table, np.float32)
        everything.update(repr(numbers.shape).encode() + numbers.tobytes())
    if episode.first_reward:
        everything.update(np.float32(episode.first_reward).tobytes())
    contents = hashlib.sha256()
    for table in (episode.actions, episode.state):
        contents.update(np.asarray([] if table is None else table, np.float32).tobytes())
    for part in pixels:
        everything.update(part)
        contents.update(part)
    return everything.hexdigest()[:16], contents.hexdigest()[:16]


def stored_pixels(episode: Episode, views: Iterable[View]) -> Iterator[Any]:
    for view in views:
        yield from view.stored()
    if episode.clock:
        seconds, _ = episode.clock()
        yield seconds.tobytes()
