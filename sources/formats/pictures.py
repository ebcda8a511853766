"""Columns of pictures: bytes or floats, channels first or last, JPEG or PNG in each row, or stacks of recent frames."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Frame, other_than_colour
from sources.formats.array_files import reading
from sources.frames import MAX_PIXELS, check_size, read_image
from sources.views import View
from support.errors import require

MAGIC = (b"\xff\xd8\xff", b"\x89PNG")
MOST_CHANNELS = 4  # of a picture; any more are a stack


def as_bytes(cell: Any) -> bytes:
    return cell.tobytes() if isinstance(cell, np.ndarray) else bytes(cell)


def is_encoded(column: Any) -> bool:
    """Whether each row is an image file: as bytes of its own length, or padded with zeros."""
    is_padded = len(column.shape) == 2 and column.dtype == np.uint8 and column.shape[1] > 16
    if not (is_padded or (len(column.shape) == 1 and column.dtype.kind in "OSV")) or not column.shape[0]:
        return False
    cell = column[0:1][0]
    return isinstance(cell, (bytes, np.ndarray, np.void)) and as_bytes(cell).startswith(MAGIC)


def frame_shape(column: Any) -> tuple[int, ...]:
    """(H, W, C) of a raw column's rows, with a stack's frames among the channels. Empty if they are no pictures."""
    shape = tuple(column.shape[1:])
    if column.dtype.kind not in "uifb" or len(shape) not in (2, 3, 4):
        return ()
    if len(shape) == 2:
        return (*shape, 1) if min(shape) >= 16 else ()
    if len(shape) == 4:
        stack, *rest = shape
        shape = (stack * rest[0], *rest[1:]) if rest[2] > MOST_CHANNELS else (*rest[:2], stack * rest[2])
    if shape[2] > MOST_CHANNELS and shape[0] < shape[2]:
        shape = (*shape[1:], shape[0])
    return shape if min(shape[:2]) >= 4 and shape[2] <= 48 else ()


def channels_last(rows: np.ndarray) -> np.ndarray:
    """Rows of such a column → (N, H, W, C)."""
    if rows.ndim == 3:
        return rows[..., None]
    if rows.ndim == 5:
        frames = rows if rows.shape[4] <= MOST_CHANNELS else np.moveaxis(rows, 2, -1)
        return np.concatenate(list(frames.swapaxes(0, 1)), -1)
    return np.moveaxis(rows, 1, -1) if rows.shape[3] > MOST_CHANNELS and rows.shape[1] < rows.shape[3] else rows


def why_left_out(key: str, column: Any) -> str:
    """What a column of pictures is, if not a colour or grey camera."""
    if kind := other_than_colour(key):
        return kind
    if key.lower().startswith("next_") or "goal" in key.lower():
        return "no view of the present"
    shape = frame_shape(column)
    if shape and column.dtype != np.uint8 and not (shape[2] >= 3 and column.dtype.char in "efdH"):
        return f"{column.dtype} values that may be depth or a mask"
    return ""


@dataclass
class Reading:
    """How a column's numbers become pixels. It is settled once, so that all episodes are read alike."""

    black: float = 0
    white: float = 255
    upside_down: bool = False

    @classmethod
    def of(cls, key: str, column: Any, upside_down: bool) -> "Reading":
        shape = frame_shape(column)
        if shape:
            check_size(shape[0], shape[1], key)
        if not shape or column.dtype == np.uint8:
            return cls(upside_down=upside_down)
        rows = range(0, column.shape[0], max(1, column.shape[0] // 4))
        values = np.concatenate([column[row : row + 1].ravel() for row in rows]).astype(np.float32)
        least = float(values.min(initial=0, where=np.isfinite(values)))
        most = float(values.max(initial=0, where=np.isfinite(values)))
        if column.dtype == np.uint16 and shape[2] >= 3:
            return cls(0, 2 ** max(8, int(most).bit_length()) - 1, upside_down)
        if why_left_out(key, column) and (shape[2] < 3 or most > 255):
            return cls(least, max(most, least + 1e-6), upside_down)
        require(
            least >= -1.05 and most <= 256, f"{key} goes from {least:.3g} to {most:.3g}, which is no range of pixels"
        )
        if most > 1.5:
            return cls(0, 255, upside_down)
        if least < -0.1:  # centred on zero
            half = 0.5 if least >= -0.51 and most <= 0.51 else 1
            return cls(-half, half, upside_down)
        return cls(0, 1, upside_down)


def newest_in_stack(frames: np.ndarray) -> slice | None:
    """The channels of the newest frame, if each row is the row before with one frame shifted out and one in."""
    channels = frames.shape[-1]
    for width in (1, 3):
        if channels > width and channels % width == 0:
            if np.array_equal(frames[1:, ..., :-width], frames[:-1, ..., width:]):
                return slice(channels - width, channels)
            if np.array_equal(frames[1:, ..., width:], frames[:-1, ..., :-width]):
                return slice(0, width)
    return None


class Pictures(View):
    """Some rows of such a column."""

    def __init__(self, path: Path, key: str, column: Any, rows: range, settings: Reading, version: Any) -> None:
        self.path = path
        self.key = key
        self.column = column
        self.rows = rows
        self.settings = settings
        self.file_version = version
        self.shape = frame_shape(column)
        self.at_once = int(np.clip(MAX_PIXELS // max(1, math.prod(self.shape)), 2, 128))
        self.chosen: slice | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def block(self, first: int, count: int) -> Any:
        rows = self.rows[first : first + count]
        with reading(self.path):
            return self.column[rows.start : rows.stop]

    def channels(self) -> slice:
        """Those that are the present frame. Only frames that move tell a stack of three from red, green and blue."""
        count = self.shape[2]
        chosen = slice(0, 3 if count in (3, 4) else 1)
        at_once = min(self.at_once, 16)
        for first in range(0, len(self) - 1 if count > 1 else 0, at_once - 1):
            frames = channels_last(self.block(first, at_once))
            newest = newest_in_stack(frames)
            if newest is None:
                is_rgba = count == 4 and (self.column.shape[-1] == 4 or (frames[..., 3] == frames[0, 0, 0, 3]).all())
                require(count == 3 or is_rgba, f"{self.key} has {count} channels: neither colours nor recent frames")
                return chosen
            if (frames != frames[:1]).any():
                return newest
            chosen = chosen if count == 3 else newest
        return chosen

    def settled_channels(self) -> slice:
        self.chosen = self.chosen or self.channels()
        return self.chosen

    def as_pixels(self, row: Any) -> np.ndarray:
        if not self.shape:
            return np.asarray(read_image(as_bytes(row)))
        pixels = channels_last(row[None])[0, ..., self.settled_channels()]
        if pixels.dtype != np.uint8:
            require(np.isfinite(pixels).all(), f"{self.key} has pixels that are not finite")
            scale = 255 / (self.settings.white - self.settings.black)
            pixels = np.rint((pixels - self.settings.black) * scale).clip(0, 255).astype(np.uint8)
        return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        loaded = range(0)
        for row in rows:
            if row not in loaded:
                loaded = range(row, min(row + self.at_once, rows[-1] + 1))
                block = self.block(row, len(loaded))
            pixels = self.as_pixels(block[row - loaded.start])
            yield pixels[::-1] if self.settings.upside_down else pixels

    def stored(self) -> Iterator[Any]:
        yield repr((self.shape, astuple(self.settings))).encode()
        for first in range(0, len(self), self.at_once):
            block = self.block(first, self.at_once)
            yield from [np.ascontiguousarray(block)] if self.shape else map(as_bytes, block)

    def version(self) -> Any:
        return [self.file_version, self.key, self.rows.start, self.rows.stop, astuple(self.settings)]

    def notes(self) -> list[str]:
        is_stack = self.shape and self.shape[2] > 1 and self.settled_channels() != slice(0, 3)
        return [f"{self.key} holds stacks of recent frames, of which the newest is used"] if is_stack else []
