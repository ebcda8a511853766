"""From a camera's numbers to the colours that it saw: 16-bit frames, swapped red and blue, and blank frames."""

import threading

import numpy as np

from sources.base import Frame, Source
from sources.frames import fit, is_deep, size_of
from sources.views import View, views_of
from support.errors import InputError, raise_if_passing

sampling = threading.Lock()


def white_level(source: Source, camera: str) -> int:
    """Sensors of 10, 12 or 14 bits are stored in 16. One level serves a whole dataset, or its frames would flicker."""
    with sampling:
        if camera not in source.white_levels:
            brightest = 255
            for index in range(min(len(source.names), 16)):
                try:
                    view = views_of(source, index, source.episode(index))[camera]
                    frames = view.pick(range(0, len(view), len(view) // 4 + 1))
                    # Not the very brightest: a hot pixel would darken the rest.
                    brightest = max([brightest, *(int(np.percentile(one, 99.9)) for one in filter(is_deep, frames))])
                except InputError as error:
                    raise_if_passing(error)  # anything else gets it skipped by name, later
            source.white_levels[camera] = 2 ** brightest.bit_length() - 1
        return source.white_levels[camera]


def as_seen(source: Source, camera: str, frame: Frame) -> Frame:
    if is_deep(frame):
        frame = np.rint(frame * np.float32(255 / white_level(source, camera))).clip(0, 255).astype(np.uint8)
    if source.bgr:
        frame = fit(frame, *size_of(frame)).transpose(1, 2, 0)[..., ::-1]
    return frame


def is_blank(source: Source, camera: str, view: View) -> bool:
    """Whether it shows one colour from start to end. Mostly the first frame tells."""

    def colours(rows: range) -> np.ndarray:
        pictures = [fit(as_seen(source, camera, frame), 32, 32, "stretch") for frame in view.pick(rows)]
        return np.ptp(np.stack(pictures), (0, 2, 3))

    return colours(range(1)).max() <= 2 and colours(range(0, len(view), len(view) // 64 + 1)).max() <= 2
