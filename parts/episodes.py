"""A dataset's episodes for a user's own code, aligned and split as the trainers have them."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import numpy as np

import data
from sources import fit
from support import flags
from support.errors import require
from support.launch.cluster import variable

INDEX_SIZE = (8, 8)  # of the cached frames, when the real ones come from the dataset itself


@dataclass
class Episode:
    """It has T frames. The actions from row t × stride up to (t + 1) × stride lead from frame t to frame t + 1."""

    name: str
    cameras: list[str]
    fps: float  # actions a second
    frames: np.ndarray  # (T, V, 3, H, W) uint8
    actions: np.ndarray | None  # ((T − 1) × stride, A), in the dataset's units
    state: np.ndarray | None  # (T, S)
    reward: np.ndarray | None  # (T − 1,): the sum from each frame to the next, and for the last to the end
    success: bool | None  # whether the task was ever done; None if the dataset does not say
    instruction: str


def reading_flags(options: dict[str, Any]) -> Namespace:
    """The trainers' own, so that their defaults and their checks apply."""
    parser = flags.ArgumentParser(None)
    flags.add_video_flags(parser)
    flags.add_cache_flags(parser)
    parser.set_defaults(cache=variable("CACHE_DIR") or "cache")
    known = vars(parser.parse_args([]))
    words = []
    for name, value in options.items():
        require(name in known, f"episodes() has no option {name}: it has split, size, stride, {', '.join(known)}")
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, (list, tuple)) else [value])]
    return parser.parse_args(words)


def read(window: data.Window, size: tuple[int, int] | None) -> Episode:
    cache = window.cache
    episode = window.episode
    rows = slice(window.first, window.end)
    if size:
        frames = np.array(cache.frames(episode)[rows])
    else:
        height, width = cache.camera_sizes(episode)[0]
        originals = cache.originals(episode, range(window.first, window.end))
        frames = np.array([[fit(frame, height, width, cache.args.fit) for frame in views] for views in originals])
    actions = cache.actions(episode)[rows][1:]
    reward = cache.reward(episode)[rows][1:]
    solved = cache.success(episode)[rows]
    success = bool((solved > 0.5).any()) if np.isfinite(solved).any() else None
    if window.end - window.first == cache.lengths[episode] and window.fact("success") is not None:
        success = bool(window.fact("success"))  # a stride may have left out the frame in which it came
    return Episode(
        name=cache.names[episode],
        cameras=list(cache.source.cameras),
        fps=float(cache.source.fps),
        frames=frames,
        actions=actions.reshape(-1, actions.shape[2]).copy() if actions.shape[2] else None,
        state=cache.state(episode)[rows].copy() if window.fact("state_dim") else None,
        reward=reward.copy() if np.isfinite(reward).any() else None,
        success=success,
        instruction=window.fact("instruction"),
    )


def episodes(
    path: str | PathLike[str],
    split: Literal["train", "val", "all"] = "train",
    size: int | tuple[int, int] | None = None,
    stride: int = 1,
    **options: Any,
) -> Iterator[Episode]:
    """Of anything that `--data` takes. "val" has the episodes that the trainers hold out.

    `size` is (height, width), or one number for both; by default the first camera's own. Every `stride`-th frame is
    kept, with all the actions between. The `options` are the trainers' flags for data, such as `cameras` and `cache`.
    """
    require(split in ("train", "val", "all"), f"split must be 'train', 'val' or 'all', and not {split!r}")
    size = (size, size) if isinstance(size, int) else size
    require(size is None or (len(size) == 2 and min(size) > 0), f"size must be (height, width), and not {size}")
    require(stride >= 1, f"stride must be at least 1, and not {stride}")
    args = reading_flags({"frame_stride": stride} | options)
    (source,) = data.open_sources(args, [flags.source(str(path))])
    cache = data.EpisodeCache(source, args, (size[0], size[1]) if size else INDEX_SIZE).prepare()
    if split == "all":
        windows = data.Windows([cache], data.whole_episodes([cache]), 1)
    else:
        train, val = data.split([cache], 2)
        windows = train if split == "train" else val
    return (read(window, size) for window in windows.episodes())
