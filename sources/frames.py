"""Decoding images, and fitting a frame to a size."""

import io
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from sources.base import Frame
from support.errors import InputError, first_line, raise_if_passing, require
from support.storage.files import open_input
from support.video import white_level

MAX_PIXELS = 8192 * 8192
VIDEOS = (".mp4", ".m4v", ".webm", ".mov", ".mkv", ".avi", ".gif")
IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
local = threading.local()


def check_size(height: int, width: int, what: object) -> None:
    require(height * width <= MAX_PIXELS, f"{what} has frames of {width} × {height}, past the limit of 8192 × 8192")


def is_deep(frame: Frame) -> bool:
    return isinstance(frame, np.ndarray) and frame.dtype == np.uint16


def deep_colours(png: bytes) -> np.ndarray:
    """A PNG with three channels of 16 bits, of which PIL would keep only the upper 8."""
    import av

    [frame] = av.CodecContext.create("png", "r").decode(av.Packet(png))
    return frame.to_ndarray(format="rgb48le")


def read_image(file: Path | bytes) -> Frame:
    """A PIL image, or (H, W, 3) uint16 if the file has 16 bits."""
    name = "an image" if isinstance(file, bytes) else file
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else open_input(file) as opened:
            image: Image.Image = Image.open(opened, formats=["PNG", "JPEG", "BMP", "WEBP"])
            check_size(image.height, image.width, name)
            if image.mode.startswith("I"):
                return np.asarray(image, np.uint16)[..., None].repeat(3, 2)
            if image.format == "PNG" and ";16" in str(image.tile):  # type: ignore[attr-defined]
                opened.seek(0)
                return deep_colours(opened.read())
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is past the limit of 8192 × 8192") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is damaged or cut short: {first_line(error)}") from error


def is_deep_grey(path: Path) -> bool:
    """Whether an image has one channel of 16 bits or more, as depth has. A damaged one is named when it is decoded."""
    try:
        with open_input(path) as file:
            return Image.open(file, formats=["PNG"]).mode.startswith(("I", "F"))
    except (InputError, OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise_if_passing(error)
        return False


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
