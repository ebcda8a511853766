"""Decoding videos and images, and fitting a frame to a size."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from sources.base import Frame, stamp
from support.errors import InputError, first_line, require
from support.files import open_input
from support.video import white_level

MAX_PIXELS = 8192 * 8192
VIDEOS = (".mp4", ".m4v", ".webm", ".mov", ".mkv", ".avi", ".gif")
IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
# A playlist under a video's name must not make FFmpeg open other files or addresses.
CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi,gif,mpegts", "protocol_whitelist": "file"}
local = threading.local()


def check_size(height: int, width: int, what: object) -> None:
    require(height * width <= MAX_PIXELS, f"{what} has frames of {width} × {height}, past the limit of 8192 × 8192")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    open_input(path).close()
    try:
        limits = {"max_pixels": str(MAX_PIXELS)}
        with av.open(str(path), options=limits, container_options=CONTAINERS, metadata_errors="ignore") as container:
            require(container.streams.video, f"{path} has no video stream")
            stream = container.streams.video[0]
            require(stream.codec_context, f"{path} has a codec that PyAV cannot decode")
            check_size(stream.height, stream.width, path)
            require(stream.width, f"{path} is damaged, or its frames are past the limit of 8192 × 8192")
            stream.codec_context.options = limits
            stream.thread_type = "AUTO"
            stream.thread_count = 2  # episodes are decoded side by side too
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, OSError) and not isinstance(error, (PermissionError, FileNotFoundError)):
            require(error.errno != 5, f"{path} is damaged or cut short")  # FFmpeg's word for a file that ends early
            raise
        raise InputError(f"{path} is damaged or cut short: {error.strerror}") from error


@lru_cache(maxsize=32)
def frame_times(path: Path, version: tuple[int, ...]) -> np.ndarray:
    """Every frame's time stamp, in the order shown. Reading packets is much quicker than decoding them."""
    with open_video(path) as (container, stream):
        return np.sort([p.pts for p in container.demux(stream) if p.pts is not None and not p.is_discard])


def video_frames(path: Path, start: int = 0, count: int | None = None) -> Iterator[Frame]:
    """Frames by their place in the order shown. Stamps drift and jitter, so no time is turned into a place."""
    with open_video(path) as (container, stream):
        frames = container.decode(stream)
        if start:
            times = frame_times(path, stamp(path))
            require(start < len(times), f"the episode starts at frame {start} of {path}, which has {len(times)}")
            # A seek goes by decoding order, in which a later key frame can come before the frame that we want.
            container.seek(int(times[max(start - 16, 0)]), stream=stream)
            frames = (frame for frame in container.decode(stream) if frame.pts >= times[start])
        aspect = stream.sample_aspect_ratio or 1
        for frame in islice(frames, count):
            if frame.rotation or aspect != 1:
                image = frame.to_image().resize((round(frame.width * aspect), frame.height))
                frame = image.rotate(frame.rotation, expand=True)
            yield frame


def read_image(file: Path | bytes) -> Image.Image:
    name = "an image" if isinstance(file, bytes) else file
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else open_input(file) as opened:
            image: Image.Image = Image.open(opened, formats=["PNG", "JPEG", "BMP", "WEBP"])
            check_size(image.height, image.width, name)
            if image.mode.startswith("I"):  # 16-bit grey, which converting would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is past the limit of 8192 × 8192") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is damaged or cut short: {first_line(error)}") from error


def size_of(frame: Frame) -> tuple[int, int]:
    """Height and width. A world's frames are drawn to order, and square."""
    if callable(frame):
        return 224, 224
    return frame.shape[:2] if isinstance(frame, np.ndarray) else (frame.height, frame.width)


def fit(frame: Frame, height: int, width: int, how: str = "crop") -> np.ndarray:
    """(3, height, width) uint8. A frame of another shape loses its edges, gains black bars, or is stretched."""
    rows, columns = size_of(frame)
    scales = height / rows, width / columns
    scale = max(scales) if how == "crop" else min(scales)
    rows = height if how == "stretch" else max(1, round(rows * scale))
    columns = width if how == "stretch" else max(1, round(columns * scale))
    check_size(rows, columns, "this dataset, once scaled,")
    if callable(frame):
        frame = frame(max(rows, columns))
    if not isinstance(frame, (np.ndarray, Image.Image)):
        if not hasattr(local, "scaler"):  # setting one up costs more than using it
            from av.video.reformatter import VideoReformatter

            local.scaler = VideoReformatter()
        frame = local.scaler.reformat(frame, columns, rows, "rgb24", interpolation="AREA").to_ndarray()
    if size_of(frame) != (rows, columns):
        image = Image.fromarray(frame) if isinstance(frame, np.ndarray) else frame
        frame = image.resize((columns, rows), Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR)
    pixels = np.asarray(frame)
    top = abs(rows - height) // 2
    left = abs(columns - width) // 2
    if how == "pad":
        pixels = np.pad(pixels, [(top, height - rows - top), (left, width - columns - left), (0, 0)])
    else:
        pixels = pixels[top : top + height, left : left + width]
    return pixels.transpose(2, 0, 1)


def fit_all(frames: Any, height: int, width: int, how: str) -> torch.Tensor:
    """A caller's frames, (..., 3, H, W) or (..., H, W, 3), uint8 or in [0, 1] → (..., 3, height, width) uint8."""
    pixels = torch.as_tensor(frames if torch.is_tensor(frames) else np.array(frames)).detach().cpu()
    require(pixels.ndim >= 3 and 3 in (pixels.shape[-1], pixels.shape[-3]), f"{tuple(pixels.shape)} is not RGB frames")
    if pixels.dtype != torch.uint8:
        pixels = pixels.float()
        pixels = (pixels * (255 / white_level(pixels))).round().clamp(0, 255).byte()
    if pixels.shape[-3] == 3:
        pixels = pixels.movedim(-3, -1)
    fitted = [fit(frame, height, width, how) for frame in pixels.reshape(-1, *pixels.shape[-3:]).numpy()]
    return torch.from_numpy(np.stack(fitted)).view(*pixels.shape[:-3], 3, height, width)
