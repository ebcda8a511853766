"""A source's episodes as frames or as latents, with their actions and states."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sources.align import actions_into_frames, aligned_frames, is_trimmed, report_skipped, usable_length
from sources.base import HOLD_OUT_EVERY, Episode, Source
from sources.frames import fit, size_of
from support import ranks
from support.codecs import Codec
from support.errors import InputError
from support.files import digest
from support.logs import say
from support.store import Store, mapped


def stride_of(source: Source, args: Namespace) -> int:
    """By default about 5 frames a second, as in Ctrl-World."""
    return args.frame_stride or max(1, round(source.fps / 5))


class EpisodeCache(Store):
    """Frames (T, V, 3, H, W) uint8, or with a `codec` latents (T, V, C, h, w) float16. `only` picks some episodes."""

    tables = ("actions", "state")

    def __init__(
        self,
        source: Source,
        args: Namespace,
        size: tuple[int, int],
        codec: Codec | None = None,
        only: list[int] | None = None,
    ) -> None:
        self.source = source
        self.args = args
        self.size = size
        self.codec = codec
        self.only = only
        self.stride = stride_of(source, args)
        self.time_factor = codec.time_factor if codec else 1  # kept frames in one row of the cache
        self.action_count = self.stride * self.time_factor  # actions that lead to one row
        self.action_widths: dict[str, int] = {}  # by embodiment, of the first episode that was accepted
        self.row_shape: tuple[int, ...] | None = None  # likewise
        key: dict[str, Any] = {
            "kind": "latents" if codec else "frames",
            "source": source.fingerprint,
            "size": size,
            "fit": args.fit,
            "stride": self.stride,
            "cameras": source.cameras,
            "actions": source.action_keys,
            "codec": codec.cache_key if codec else None,
            "episodes": digest(only) if only else args.max_episodes,
        }
        super().__init__(args.cache, source.name, key)
        revision = 0
        while self.is_from_other_code():
            revision += 1
            super().__init__(args.cache, source.name, key | {"code": revision})

    def is_from_other_code(self) -> bool:
        """Whether the codec no longer gives the latents that are in the folder, though its weights are the same.

        Encoding a few frames again notices an edit to the tokenizer's script or to any layer that it imports, and
        takes no notice of an edit that changes nothing.
        """
        codec = self.codec
        if codec is None or not codec.editable or codec.stored or not self.folder.exists():
            return False
        for item in self.items():
            facts = self.trailer(item)
            if facts and "skipped" not in facts:
                before = self.load(item)[:8]
                pictures = itertools.islice(self.pictures(self.source.episode(item), {}, set()), len(before))
                now = np.concatenate(list(codec.encode_stream(pictures)))
                return now.shape != before.shape or not np.allclose(now, before, rtol=2e-3, atol=2e-3, equal_nan=True)
        return False

    # ------------------------------------------------------------------------------------------------------ building

    def items(self) -> Sequence[int]:
        return self.only or range(len(self.source.names))[: self.args.max_episodes or None]

    def label(self, item: int) -> str:
        return self.source.names[item] or self.source.name

    def is_in_place(self, item: int) -> bool:
        """Whether its frames can be read from the source as they are, with no copy."""
        frames = None if self.codec else self.source.in_place(item)
        return frames is not None and frames.shape[2:] == self.size

    def estimate(self, items: Sequence[int]) -> float:
        lengths = []
        for item in items[:: max(1, len(items) // 8)]:
            try:
                lengths.append(0 if self.is_in_place(item) else self.source.episode(item).length)
            except InputError:
                continue  # it is skipped by name when its turn comes
        rows = sum(lengths) / max(len(lengths), 1) * len(items) / self.action_count
        bytes_a_view = 2 * np.prod(self.codec.latent_shape) if self.codec else 3 * np.prod(self.size)
        return rows * len(self.source.cameras) * int(bytes_a_view)

    def pictures(self, episode: Episode, counts: dict[str, int], sizes: set[tuple[int, int]]) -> Iterator[np.ndarray]:
        """The kept frames (V, 3, H, W). It fills `counts` with each camera's frames, and `sizes` with theirs."""
        for frames in itertools.islice(aligned_frames(episode, counts), 0, None, self.stride):
            sizes.update(map(size_of, frames))
            yield np.stack([fit(frame, *self.size, self.args.fit) for frame in frames])

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        episode = self.source.episode(item)
        in_place = self.is_in_place(item)
        counts = dict.fromkeys(episode.views, episode.length)
        sizes: set[tuple[int, int]] = set()
        if self.codec and self.codec.stored:
            latents = self.codec.check_stored(episode.latents() if episode.latents else None)
            counts = {"its latents": len(latents)}
            add(latents[: episode.length : self.stride].astype(np.float16))
        elif self.codec:
            for latents in self.codec.encode_stream(self.pictures(episode, counts, sizes)):
                add(latents)
        elif in_place:
            add(np.empty((0, 1, 3, *self.size), np.uint8))
        else:
            for picture in self.pictures(episode, counts, sizes):
                add(picture[None])
        length = usable_length(episode, counts)
        actions = actions_into_frames(episode, length, self.action_count)
        state = np.empty((length, 0)) if episode.state is None else episode.state[:length]
        aspect = self.size[0] / self.size[1]
        return {
            "instruction": episode.instruction,
            "task": episode.task,
            "embodiment": episode.embodiment,
            "split": episode.split,
            "length": len(actions),
            "in_place": in_place,
            "reshaped": any(abs(height / width / aspect - 1) > 0.02 for height, width in sizes),
            "trimmed": is_trimmed(episode, counts),
            "action_dim": actions.shape[2],
            "state_dim": state.shape[1],
            # Embodiments in one dataset differ in width, so the tables are flat.
            "actions": actions.ravel(),
            "state": state[:: self.action_count].astype(np.float32).ravel(),
        }

    def accept(self, facts: dict[str, Any]) -> str:
        width = self.action_widths.setdefault(facts["embodiment"], facts["action_dim"])
        if facts["action_dim"] != width:
            return f"it has {facts['action_dim']} action columns, and earlier episodes have {width}"
        row_shape = facts["shape"][1:]
        self.row_shape = self.row_shape or row_shape
        if row_shape != self.row_shape:
            return f"its frames are {row_shape}, and earlier ones {self.row_shape}"
        return ""

    def prepare(self) -> "EpisodeCache":
        """Build the cache with all ranks, if it is missing, and open it."""
        self.build(ranks.rank(), ranks.size())
        index = self.index
        is_partial = self.only or (self.codec and self.codec.stored)  # few episodes may come with latents
        report_skipped(self.source, len(index["item"]), index["skipped"], 0 if is_partial else self.args.min_usable)
        if not self.only:
            self.report_changes()
        self.lengths = np.array(index["length"])
        widths = {"actions": np.array(index["action_dim"]) * self.action_count, "state": np.array(index["state_dim"])}
        self.offsets = {name: np.cumsum([0, *(self.lengths * width).tolist()]) for name, width in widths.items()}
        # A few points a frame take less time to train on than their file takes to open.
        self.fits_in_memory = self.codec is not None and sum(index["bytes"]) < 64 << 20
        self.in_memory: dict[int, np.ndarray] = {}
        self.flat = {name: self.table(name) for name in self.tables}
        return self

    def report_changes(self) -> None:
        name = self.source.name
        for note in self.source.notes:
            say(f"{name}: {note}")
        if trimmed := sum(self.index["trimmed"]):
            say(f"{name}: {trimmed} episodes lose a few frames or rows at the end, where these differ")
        if any(self.index["reshaped"]):
            height, width = self.size
            say(f"{name}: frames of another shape become {width} × {height} by --fit {self.args.fit}")

    # ------------------------------------------------------------------------------------------------------- reading

    def load_episode(self, episode: int) -> np.ndarray:
        item = self.index["item"][episode]
        frames = self.source.in_place(item) if self.index["in_place"][episode] else None
        return np.asarray(self.load(item)) if frames is None else frames[:: self.stride, None]

    def frames(self, episode: int) -> np.ndarray:
        if not self.fits_in_memory:
            return mapped(self.load_episode, episode)
        if episode not in self.in_memory:
            self.in_memory[episode] = self.load_episode(episode).copy()
        return self.in_memory[episode]

    def actions(self, episode: int) -> np.ndarray:
        """(T, actions a frame, A): row t has the actions that led to frame t."""
        start, end = self.offsets["actions"][episode : episode + 2]
        shape = self.lengths[episode], self.action_count, self.index["action_dim"][episode]
        return self.flat["actions"][start:end].reshape(shape)

    def state(self, episode: int) -> np.ndarray:
        start, end = self.offsets["state"][episode : episode + 2]
        return self.flat["state"][start:end].reshape(self.lengths[episode], self.index["state_dim"][episode])

    def held_out(self) -> np.ndarray:
        """By the dataset's own split, else by place in the source, so that every model holds out the same episodes."""
        own_split = np.array(self.index["split"]) == "val"
        if own_split.any():
            return own_split
        return np.array(self.index["item"]) % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2 - 1

    @property
    def contents(self) -> str:
        """A digest of what is in it. Unlike the fingerprint, this does not depend on where the dataset is."""
        actions = self.flat["actions"]
        return digest([self.index["item"], self.index["length"], actions[:: len(actions) // 1000 + 1].tolist()])
