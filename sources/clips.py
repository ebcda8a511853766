"""Video files: when each frame is shown, and decoding chosen frames as a player would show them."""

import errno
import os
import re
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sources import hdr
from sources.base import Frame, stamp
from sources.frames import MAX_PIXELS, check_size
from sources.views import View, picked_in_order
from support.errors import InputError, require
from support.storage.files import open_input

# A playlist under a video's name must not make FFmpeg open other files or addresses.
CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif,mpegts", "protocol_whitelist": "file"}
WORTH_A_SEEK = 0.1  # seconds of video; over less, decoding on is quicker
KEPT_OPEN = 64  # files, between the windows that are read from them
UPRIGHT = (1, 0, 0, 1)

# ----------------------------------------------------------------------------------------------------------- opening


@contextmanager
def reading(path: Path) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        if error.errno != errno.EIO:
            raise InputError(f"{path} is damaged or cut short: {error.strerror}") from error
        # FFmpeg says this of a file that ends early, too. If the storage is at fault, a plain read fails as well.
        with open(path, "rb") as file:
            while file.read(1 << 24):
                pass
        raise InputError(f"{path} is damaged or cut short") from None


def open_container(path: Path, threads: int) -> Any:
    import av

    open_input(path).close()
    limits = {"max_pixels": str(MAX_PIXELS)}
    # Before version 19, which needs Python 3.12, PyAV refuses a tag that is not UTF-8 unless it is told otherwise.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    container = av.open(str(path), options=limits, container_options=CONTAINERS, **tags)
    require(container.streams.video, f"{path} has no video stream")
    decoder = container.streams.video[0].codec_context
    require(decoder, f"{path} has a codec that PyAV cannot decode")
    check_size(decoder.height, decoder.width, path)
    require(decoder.width, f"{path} is damaged, or its frames are past the limit of 8192 × 8192")
    decoder.options = limits
    decoder.thread_type = "AUTO"
    decoder.thread_count = threads
    return container


@contextmanager
def open_video(path: Path, threads: int = 2) -> Iterator[Any]:
    with reading(path), open_container(path, threads) as container:
        yield container


idle: deque[tuple[Path, Any]] = deque(maxlen=KEPT_OPEN)  # open files that no thread is using; the oldest drop out
idle_lock = threading.Lock()
os.register_at_fork(before=idle.clear)  # two processes would share an open file's position


@contextmanager
def reopen_video(path: Path) -> Iterator[Any]:
    """For a few frames at a time: opening a file takes longer than decoding them."""
    with idle_lock:
        entry = next((entry for entry in idle if entry[0] == path), None)
        if entry:
            idle.remove(entry)
    with reading(path):
        container = entry[1] if entry else open_container(path, threads=1)
        yield container
    with idle_lock:
        idle.append((path, container))


# ---------------------------------------------------------------------------------------------------------- timeline


@dataclass
class Timeline:
    """A file's frames in the order shown, without those that an edit list hides. It takes one frame's decoding."""

    stamps: np.ndarray  # in ticks
    keys: np.ndarray  # for each frame, the stamp of the key frame from which it is decoded
    checksums: np.ndarray  # of each frame's packet
    tick: float  # seconds
    can_seek: bool  # whether its stamps name its frames; if not, frames are counted from the start
    missing_seconds: float  # by which its frames fall short of the length that it declares
    appearance: str  # all else that decides the pictures
    is_hdr: bool
    is_deep_grey: bool  # one channel of more than 8 bits, as depth is kept

    @cached_property
    def seconds(self) -> np.ndarray:
        return self.stamps * self.tick

    @cached_property
    def period(self) -> float:
        """The usual seconds from one frame to the next. A header's rate can be anything: browsers write 1,000."""
        gaps = np.diff(self.seconds)
        gaps = gaps[gaps > 0]
        if not len(gaps):
            return 0.1
        middle = np.sort(gaps)[len(gaps) // 2]
        return float(gaps[(gaps > middle / 2) & (gaps < 1.5 * middle)].mean())  # stamps are rounded, and this is not


@lru_cache(maxsize=32)
def read_timeline(path: Path, version: tuple[int, ...]) -> Timeline:
    shown = []  # (stamp, checksum)
    keys = []
    first = None
    end = 0
    with open_video(path, threads=1) as container:
        stream = container.streams.video[0]
        can_seek = bool(re.search("mov|matroska", container.format.name))
        for packet in container.demux(stream):
            if first is None:
                first = next(iter(packet.decode()), None)
            if not packet.size:
                continue
            can_seek = can_seek and packet.pts is not None
            time = next((time for time in (packet.pts, packet.dts) if time is not None), end)
            end = max(end, time + (packet.duration or 0))
            if packet.is_keyframe:
                keys.append(time)
            if not packet.is_discard:
                shown.append((time, zlib.crc32(packet)))
        if first is None or not shown:
            raise InputError(f"{path} is damaged or cut short: it has no frame")
        tick = float(stream.time_base)
        declared_end = (stream.start_time or 0) + stream.duration if stream.duration and stream.frames else end
        colours = first.format.name, first.colorspace, first.color_range, first.color_trc, first.color_primaries
        headers = zlib.crc32(stream.codec_context.extradata or b"")
        appearance = repr((colours, orientation(first), float(stream.sample_aspect_ratio or 1), headers))
    stamps, checksums = np.array(sorted(shown), np.int64).T
    key_stamps = np.sort(keys or stamps[:1])
    return Timeline(
        stamps=stamps,
        keys=key_stamps[np.maximum(key_stamps.searchsorted(stamps, side="right") - 1, 0)],
        checksums=checksums,
        tick=tick,
        can_seek=can_seek and bool((np.diff(stamps) > 0).all()),
        missing_seconds=(declared_end - end) * tick,
        appearance=appearance,
        is_hdr=first.color_trc in (hdr.PQ, hdr.HLG),
        is_deep_grey=bool(re.match(r"gray(1\d|f)", first.format.name)),
    )


# ---------------------------------------------------------------------------------------------------------- decoding


def orientation(frame: Any) -> tuple[int, ...]:
    """The signs (a, b, c, d) of the display matrix, which shows the pixel (x, y) at (ax + cy, bx + dy)."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    if abs(a) >= abs(b):
        return -1 if a < 0 else 1, 0, 0, -1 if d < 0 else 1
    return 0, -1 if b < 0 else 1, -1 if c < 0 else 1, 0


def as_shown(frame: Any, aspect: Any) -> Frame:
    """With square pixels, the right way up, and in ordinary colours. Most frames are so already."""
    if frame.format.name.startswith("gray16"):  # how many of those bits are in use, only the numbers tell
        return frame.to_ndarray()[..., None].repeat(3, 2)
    a, b, c, d = orientation(frame)
    is_hdr = frame.color_trc in (hdr.PQ, hdr.HLG)
    if (a, b, c, d) == UPRIGHT and aspect == 1 and not is_hdr:
        return frame
    image = Image.fromarray(hdr.tone_mapped(frame)) if is_hdr else frame.to_image()
    image = image.resize((round(frame.width * aspect), frame.height))
    if b:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    if a + c < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if b + d < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image


def decode_from(container: Any, key: int, wanted: int) -> tuple[Any, Iterator[Any]]:
    """The first frame after a seek to `key`, and the rest. Seeks go by decoding order, so they can land late."""
    stream = container.streams.video[0]
    second = round(1 / stream.time_base)
    for back in (0, second // 4, 2 * second, 60 * second):
        frames: Iterator[Any] = iter(())
        with suppress(PermissionError):  # FFmpeg's word for a seek to before the start
            container.seek(key - back, stream=stream)
            frames = container.decode(stream)
        frame = next(frames, None)
        if frame is not None and frame.pts <= wanted:
            break
    return frame, frames


def frames_at(container: Any, places: np.ndarray, exact: bool) -> Iterator[Frame]:
    """`places` (N, 2) are frames' stamps, rising, each with its key frame's. Unless `exact`, a neighbour will do."""
    stream = container.streams.video[0]
    aspect = stream.sample_aspect_ratio or 1
    frame = None
    for wanted, key in places.tolist():
        if frame is None or (key - frame.pts) * stream.time_base > WORTH_A_SEEK:
            frame, frames = decode_from(container, key, wanted)
        while frame is not None and frame.pts < wanted and (following := next(frames, None)):
            frame = following
        is_found = frame is not None and abs(frame.pts - wanted) * stream.time_base <= (0 if exact else 0.5)
        require(
            is_found, f"{container.name} is damaged: it lacks its frame at {float(wanted * stream.time_base):.2f} s"
        )
        yield as_shown(frame, aspect)


class Clip(View):
    """A file's frames: all of them, or the run that a subclass's `place` gives."""

    exact = True  # whether a frame that the decoder does not give is an error

    def __init__(self, path: Path) -> None:
        self.path = path
        self._timeline: Timeline | None = None
        self._rows = range(0)

    def place(self) -> range:
        return range(len(self.timeline.stamps))

    # Not cached_property: in Python 3.11 it has one lock for all clips, so threads would read files in turn.
    @property
    def timeline(self) -> Timeline:
        self._timeline = self._timeline or read_timeline(self.path, stamp(self.path))
        return self._timeline

    @property
    def rows(self) -> range:
        self._rows = self._rows or self.place()
        return self._rows

    @property
    def period(self) -> float:
        return self.timeline.period

    def __len__(self) -> int:
        return len(self.rows)

    def places(self, rows: Sequence[int]) -> np.ndarray:
        """What `frames_at` needs to find these frames."""
        chosen = [self.rows[row] for row in rows]
        return np.stack([self.timeline.stamps[chosen], self.timeline.keys[chosen]], 1)

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        with open_video(self.path) as container:
            if self.timeline.can_seek:
                yield from frames_at(container, self.places(rows), self.exact)
                return
            stream = container.streams.video[0]
            for frame in picked_in_order(container.decode(stream), [self.rows[row] for row in rows]):
                yield as_shown(frame, stream.sample_aspect_ratio or 1)

    def stored(self) -> Iterator[Any]:
        yield self.timeline.appearance.encode()
        yield self.timeline.checksums[self.rows.start : self.rows.stop].tobytes()

    def version(self) -> Any:
        return [self.path.name, *stamp(self.path)]

    def notes(self) -> list[str]:
        return ["HDR is tone-mapped to ordinary colours, with white at 203 nits"] if self.timeline.is_hdr else []


class AtTimes(View):
    """The frames of a clip that were shown at these seconds after its start, for rows that have a rate of their own."""

    def __init__(self, clip: Clip, seconds: np.ndarray) -> None:
        self.clip = clip
        self.period = float(seconds[-1]) / (len(seconds) - 1)
        shown = clip.timeline.seconds - clip.timeline.seconds[0]
        self.rows = shown.searchsorted(seconds + clip.timeline.period / 2, side="right") - 1

    @staticmethod
    def suits(clip: Clip, seconds: np.ndarray) -> bool:
        """Whether the two have other rates, and last about as long. The camera may be stopped a little later."""
        spare = np.ptp(clip.timeline.seconds) - seconds[-1]
        ratio = clip.timeline.period * (len(seconds) - 1) / max(seconds[-1], 1e-9)
        return not 0.9 < ratio < 1.1 and -1.5 * clip.timeline.period <= spare <= min(0.5, seconds[-1])

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        return self.clip.pick(self.rows[list(rows)].tolist())

    def stored(self) -> Iterator[Any]:
        yield from self.clip.stored()
        yield self.rows.tobytes()

    def version(self) -> Any:
        return [*self.clip.version(), zlib.crc32(self.rows.tobytes())]

    def notes(self) -> list[str]:
        return [*self.clip.notes(), "its video has another rate than its rows, so they are paired by time"]
