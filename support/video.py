"""Frames as pictures and videos."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from support.errors import require
from support.storage.files import atomic


def white_level(frames: Tensor) -> int:
    """1 or 255: the value of white in a caller's frames. Floats may have either, and overshoot a little."""
    if not frames.is_floating_point() or not frames.numel():
        return 255
    low = frames.min().item()
    high = frames.max().item()
    white = 1 if high <= 1.5 else 255
    in_range = low >= -0.25 * white and high <= 1.5 * white
    is_normalised = low < -0.25 and high < 16  # as with ImageNet's mean and deviation
    problem = f"frames must be uint8, or floats from 0 to 1 or to 255, and these go from {low:.3g} to {high:.3g}"
    require(in_range and not is_normalised, f"{problem}: leave out any normalisation")
    return white


def to_uint8(frames: Tensor) -> np.ndarray:
    """(..., 3, H, W), uint8 or in [0, 1] → (..., H, W, 3) uint8."""
    if frames.is_floating_point():
        frames = frames.detach().float().nan_to_num().clamp(0, 1).mul(255).round().byte()
    return frames.movedim(-3, -1).cpu().numpy()


def grid(tiles: np.ndarray) -> np.ndarray:
    """(..., rows, columns, H, W, 3) → (..., rows × H, columns × W, 3)."""
    # Not einops: its first sight of an array would make torch.compile recompile the models.
    *batch, rows, columns, height, width, _ = tiles.shape
    return tiles.swapaxes(-4, -3).reshape(*batch, rows * height, columns * width, 3)


def side_by_side(views: np.ndarray) -> np.ndarray:
    """(T, V, H, W, 3) → one picture a frame: a row of views, or 2 × 2 for four."""
    rows = 2 if views.shape[1] == 4 else 1
    return grid(views.reshape(len(views), rows, -1, *views.shape[2:]))


def enlarge(pixels: np.ndarray) -> np.ndarray:
    """A copy, in which small frames get whole multiples of their pixels, which players would otherwise blur."""
    factor = max(1, 512 // max(pixels.shape[-3:-1]))
    return pixels.repeat(factor, -2).repeat(factor, -3) if factor > 1 else pixels.copy()


def labelled(pictures: np.ndarray, labels: list[list[str]], font_size: int = 0) -> np.ndarray:
    """Pictures (..., H, W, 3), enlarged. Each is a grid of equal tiles, and gets a label in the corner of each."""
    pictures = enlarge(pictures)
    height, width = pictures.shape[-3:-1]
    font = ImageFont.load_default(font_size or max(11, width // 64))
    overlay = Image.new("RGBA", (width, height))
    pen = ImageDraw.Draw(overlay)
    for row, own in enumerate(labels):
        for column, label in enumerate(own):
            corner = column * width // len(own) + 5, row * height // len(labels) + 3
            left, top, right, bottom = pen.textbbox(corner, label, font)
            pen.rectangle((left - 3, top - 3, right + 3, bottom + 3), (0, 0, 0, 255))
            pen.text(corner, label, (255, 255, 255, 255), font)
    pixels = np.asarray(overlay)
    rows, columns = pixels[..., 3].nonzero()
    pictures[..., rows, columns, :] = pixels[rows, columns, :3]
    return pictures


def as_png(picture: np.ndarray) -> bytes:
    """As it is, and quickly."""
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "png", compress_level=1)
    return file.getvalue()


def write_png(path: Path, picture: np.ndarray) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(as_png(enlarge(picture)))


@contextmanager
def mp4_writer(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that adds a frame (H, W, 3). Browsers play this H.264, which takes even sizes and yuv420p."""
    import av

    def add(frame: np.ndarray) -> None:
        frame = enlarge(frame)
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")
        if not encoder.is_open:
            encoder.height, encoder.width = frame.shape[:2]
        file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))

    with atomic(path) as temporary, av.open(str(temporary), "w", "mp4", options={"movflags": "faststart"}) as file:
        options = {"crf": "18", "preset": "veryfast"}
        stream = file.add_stream("libx264", rate=Fraction(fps).limit_denominator(1000), options=options)
        encoder = stream.codec_context
        encoder.pix_fmt = "yuv420p"
        yield add
        file.mux(stream.encode())


def write_mp4(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    with mp4_writer(path, fps) as add_frame:
        for frame in frames:
            add_frame(frame)
