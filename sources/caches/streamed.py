"""--stream_frames: a cache holds only where each frame is, and a window is decoded when it is asked for."""

from typing import Any

import numpy as np

from sources.align import Aligned, align
from sources.base import Source
from sources.clips import Clip, frames_at, reopen_video
from sources.colours import as_seen
from sources.frames import fit


def addresses(source: Source, aligned: Aligned, kept: list[int]) -> tuple[np.ndarray, list[list[Any]]]:
    """For each kept frame and camera, (T, V, 2), and each camera's video with whether its stamps are exact.

    In a video that can seek, an address is the frame's stamp and its key frame's. Elsewhere it is the frame's row.
    """
    kept = [aligned.start + row for row in kept]
    columns = []
    videos: list[list[Any]] = []
    for view in aligned.views.values():
        if isinstance(view, Clip) and view.timeline.can_seek:
            columns.append(view.places(kept))
            videos.append([str(view.path.relative_to(source.path)), view.exact])
        else:
            columns.append(np.stack([kept, kept], 1))
            videos.append([])
    return np.stack(columns, 1).astype(np.int64), videos


class StreamedFrames:
    """An episode's frames (T, V, 3, H, W). Index it by rows, or by rows and a camera, as you would the array."""

    def __init__(self, cache: Any, episode: int, addresses: np.ndarray) -> None:
        self.cache = cache
        self.episode = episode
        self.addresses = addresses
        self.shape = (*addresses.shape[:2], 3, *cache.size)

    def __len__(self) -> int:
        return len(self.addresses)

    def decode(self, rows: np.ndarray, camera: int) -> np.ndarray:
        """(rows, 3, H, W), for rows in rising order."""
        cache = self.cache
        height, width = cache.size
        places = self.addresses[rows, camera]

        def fitted(frames: Any) -> np.ndarray:
            seen = (as_seen(cache.source, cache.source.cameras[camera], frame) for frame in frames)
            return np.stack([fit(frame, height, width, cache.args.fit) for frame in seen])

        if video := cache.index["videos"][self.episode][camera]:
            name, exact = video
            with reopen_video(cache.source.path / name) as container:
                return fitted(frames_at(container, places, exact))
        views = align(cache.source, cache.index["item"][self.episode], cache.max_trim).views
        return fitted(list(views.values())[camera].pick(places[:, 0].tolist()))

    def __getitem__(self, key: Any) -> np.ndarray:
        by_row, by_camera = key if isinstance(key, tuple) else (key, slice(None))
        rows = np.arange(self.shape[0])[by_row]
        cameras = np.arange(self.shape[1])[by_camera]
        distinct, order = np.unique(rows, return_inverse=True)
        if not rows.size:
            return np.empty((*rows.shape, *cameras.shape, *self.shape[2:]), np.uint8)
        frames = np.stack([self.decode(distinct, camera) for camera in np.ravel(cameras).tolist()], 1)[order.ravel()]
        return frames.reshape(*rows.shape, *cameras.shape, *self.shape[2:])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
