"""A source's episodes as frames or as latents, with their actions and states."""

import atexit
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sources import ends, splits
from sources.align import (
    Aligned,
    actions_into_frames,
    align,
    blank_notes,
    gathered_notes,
    report_skipped,
    reward_into_frames,
    state_notes,
    success_into_frames,
)
from sources.base import Episode, Frame, Source
from sources.caches.streamed import StreamedFrames, addresses
from sources.frames import fit, size_of
from sources.views import checksum, checksums, stored_pixels, views_of
from support import ranks
from support.errors import InputError, require
from support.frozen.codecs import Codec
from support.legacy import caches as legacy
from support.legacy.datasets import READER
from support.logger import say, some_of
from support.storage.files import digest
from support.storage.store import RowWriter, Store, mapped, read_trailer, write_trailer

FRAMES_TO_COMPARE = 8  # of an episode, with a cache that may be out of date
Add = Callable[[np.ndarray], None]  # appends rows to an episode's file


def stride_of(source: Source, args: Namespace) -> int:
    return args.frame_stride or source.usual_stride


def writable(root: str) -> str:
    """`root`, or if that is read-only, a folder that lasts as long as this process."""
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        root = tempfile.mkdtemp(prefix="flatworld-")
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


class EpisodeCache(Store):
    """Frames (T, V, 3, H, W) uint8, or with a `codec` latents (T, V, C, h, w) float16. `only` picks some episodes.

    An episode's file holds its rows, unless they are elsewhere: "in_place" in the source, or with --stream_frames in
    the source's videos.
    """

    tables = ("actions", "state", "reward", "solved")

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
        self.is_stored = bool(codec and codec.stored)  # whether the latents come with the dataset
        self.only = only
        self.stride = stride_of(source, args)
        self.by_time = source.has_clocks and not args.frame_stride
        self.max_trim = getattr(args, "max_trim", 0)
        self.is_threadsafe = source.is_threadsafe
        self.streams = getattr(args, "stream_frames", False) and self.is_threadsafe and not (codec or only)
        self.has_ends = bool(codec) and source.tells_ends  # only a world model learns them
        self.time_factor = codec.time_factor if codec else 1  # kept frames in one row of the cache
        self.action_count = self.stride * self.time_factor  # actions that lead to one row
        self.action_widths: dict[str, int] = {}  # by embodiment, of the first episode that was accepted
        self.row_shape: tuple[int, ...] | None = None  # likewise
        self.has_same_code: dict[Path, bool] = {}  # by earlier folder
        self.kept_split: dict[int, bool] = {}  # by episode, whether a resumed run holds it out
        self.choose_folder()
        self.about = source.about

    def choose_folder(self) -> None:
        source = self.source
        key: dict[str, Any] = {
            "kind": "latents" if self.codec else "frames",
            "source": source.fingerprint,
            "size": self.size,
            "fit": self.args.fit,
            "stride": self.stride,
            "cameras": source.cameras,
            "actions": source.action_keys,
            "codec": self.codec.cache_key if self.codec else None,
            "episodes": digest(self.only) if self.only else self.args.max_episodes,
        }
        self.first_cache = None if self.streams else legacy.first_cache(self.args.cache, source.name, key)
        key |= {"reader": READER, "actions_lead": source.actions_lead}
        key |= {"max_trim": self.max_trim, "streams": self.streams, "drawn_by": source.code}
        key["files"] = source.outer_stamps()
        if source.bgr:
            key["bgr"] = True
        if source.orders:
            key["orders"] = source.orders
        if self.by_time:
            key["stride"] = "by time"
        if self.has_ends:
            key["ends"] = True
        root = self.args.cache
        super().__init__(root, source.name, key)
        revision = 0
        # The first rank decides for all, since each rounds in its own way.
        while self.codec and ranks.on_first(self.is_from_other_code):
            revision += 1
            super().__init__(root, source.name, key | {"code": revision})
        # A read-only cache can do without a few episodes, or a conversion of what it has.
        if not self.open() and (self.only or self.first_cache or self.find_earlier()):
            self.folder = Path(writable(root), self.folder.name)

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
                return not self.gives(item, self.load(item))
        return False

    def gives(self, item: int, rows: np.ndarray) -> bool:
        """Whether an episode would be cached as these rows, by a few of them from its start to its end."""
        aligned = align(self.source, item, self.max_trim)
        kept = aligned.kept_rows(self.stride, self.by_time)[:: self.time_factor]
        if len(kept) != len(rows):
            return False
        count = FRAMES_TO_COMPARE if self.time_factor == 1 else 1  # a later latent would depend on earlier frames
        chosen = np.unique(np.linspace(0, len(rows) - 1, count).astype(int))
        pictures = self.pictures(aligned.frames([kept[row] for row in chosen]), set())
        if self.codec is None:
            return np.array_equal(np.stack(list(pictures)), rows[chosen])
        now = np.concatenate(list(self.codec.encode_stream(pictures)))
        tolerance = 2e-3 if ranks.is_laptop(self.codec.device) else 2e-2  # TF32 has 10 bits, and batches choose kernels
        return now.shape == rows[chosen].shape and np.allclose(now, rows[chosen], tolerance, tolerance, equal_nan=True)

    # ------------------------------------------------------------------------------------------------------ building

    def items(self) -> Sequence[int]:
        return self.only or range(len(self.source.names))[: self.args.max_episodes or None]

    def label(self, item: int) -> str:
        return self.source.label(item)

    def is_in_place(self, item: int) -> bool:
        """Whether its frames can be read from the source as they are, with no copy."""
        frames = None if self.codec else self.source.in_place(item)
        return frames is not None and frames.shape[2:] == self.size

    def estimate(self, items: Sequence[int]) -> float:
        if self.streams:
            return 0
        lengths = []
        for item in items[:: max(1, len(items) // 8)]:
            try:
                lengths.append(0 if self.is_in_place(item) else self.count_kept(item))
            except InputError:
                continue  # it is skipped by name when its turn comes
        rows = sum(lengths) / max(len(lengths), 1) * len(items) / self.time_factor
        bytes_a_view = 2 * np.prod(self.codec.latent_shape) if self.codec else 3 * np.prod(self.size)
        return rows * len(self.source.cameras) * int(bytes_a_view)

    def count_kept(self, item: int) -> float:
        length = self.source.episode(item).length
        return length / self.stride if length else len(align(self.source, item).kept_rows(self.stride, self.by_time))

    def ways_out(self) -> str:
        streaming = "" if self.codec else "read the frames from the dataset with --stream_frames, "
        less = "keep less with --frame_stride, --cameras, --max_episodes, --height and --width, "
        return streaming + less + super().ways_out()

    def announce(self, missing: int, total: int, needed: float) -> None:
        if self.streams:
            say(f"checking and indexing {missing} of {total} episodes, in {self.folder}")
        else:
            super().announce(missing, total, needed)

    def stamp(self, item: int, episode: Episode) -> str:
        """It tells, without reading any pixels, that an episode is as it was. A move leaves it so."""
        if self.is_stored:
            versions: list[Any] = [None]
        else:
            versions = [view.version() for view in views_of(self.source, item, episode).values()]
        if None in versions:
            versions = [self.source.all_stamps, self.label(item)]
        return checksum(episode, [digest([versions, self.streams and self.label(item)]).encode()])

    def signatures_of(self, item: int, episode: Episode) -> tuple[str, str]:
        """The `checksums` of what an episode holds. They are the same wherever the episode is, and under any name."""
        if self.is_stored:
            return checksums(episode, [np.ascontiguousarray(episode.latents())] if episode.latents else [])
        if self.is_in_place(item):  # such collections reach terabytes, so a sample has to do
            frames: Any = self.source.in_place(item)
            return checksums(episode, [np.ascontiguousarray(frames[:: len(frames) // 32 + 1])])
        return checksums(episode, stored_pixels(episode, views_of(self.source, item, episode).values()))

    def marks(self, item: int) -> Iterator[str]:
        episode = self.source.ordered_episode(item)
        yield self.stamp(item, episode)
        if not self.streams:  # then an episode's file names its videos, and serves no other name
            if not self.is_stored:
                align(self.source, item, self.max_trim)  # the same frames may now have other rows to fit
            signature, _ = self.signatures_of(item, episode)
            yield signature

    def reuse(self, item: int, earlier: str, target: Path) -> bool:
        facts: Any = read_trailer(earlier, self.tables)
        rows = np.load(earlier, mmap_mode="r")
        if facts.get("made_by") != self.made_by:
            if not self.can_convert(item, rows, facts):
                return False
            with open(target, "wb") as file:
                writer = RowWriter(file)
                write_trailer(writer, self.convert(item, rows, facts, writer.add), self.tables)
            return True
        if self.codec and self.codec.editable and not self.is_stored:
            folder = Path(earlier).parents[1]
            if folder not in self.has_same_code:
                self.has_same_code[folder] = self.gives(item, rows)
            if not self.has_same_code[folder]:
                return False
        return super().reuse(item, earlier, target)

    @property
    def made_by(self) -> list[str]:
        return [READER, self.source.code]

    def can_convert(self, item: int, rows: np.ndarray, before: dict[str, Any]) -> bool:
        """Whether an episode that other code has cached has the pictures that it would have today."""
        return not (self.streams or self.is_stored or before["in_place"]) and self.gives(item, rows)

    def convert(self, item: int, rows: np.ndarray, before: dict[str, Any], add: Add) -> dict[str, Any]:
        """Its pictures are copied, and the rest is read again."""
        aligned = align(self.source, item, self.max_trim)
        aligned.require_live()
        add(rows)
        facts = self.facts(item, aligned, aligned.kept_rows(self.stride, self.by_time))
        return facts | {"reshaped": before.get("reshaped", False)}

    def pictures(self, moments: Iterable[Sequence[Frame]], sizes: set[tuple[int, int]]) -> Iterator[np.ndarray]:
        """These frames, each (V, 3, H, W). It fills `sizes` with those that they had."""
        for frames in moments:
            sizes.update(map(size_of, frames))
            yield np.stack([fit(frame, *self.size, self.args.fit) for frame in frames])

    def align_stored(self, item: int) -> tuple[Aligned, np.ndarray]:
        """An episode by the latents that come with it. Its videos need not be there."""
        assert self.codec
        episode = self.source.ordered_episode(item)
        latents = self.codec.check_stored(episode.latents() if episode.latents else None)
        length = episode.length or len(latents)
        fits = -2 <= length - len(latents) <= self.max_trim
        require(fits, f"its latents have {len(latents)} frames, not {length}")
        return Aligned(self.source, item, episode, {}, min(length, len(latents)), []), latents

    def facts(self, item: int, aligned: Aligned, kept: list[int]) -> dict[str, Any]:
        episode = aligned.episode
        length = (len(kept) - 1) * self.stride + 1 if self.by_time else aligned.length
        actions = actions_into_frames(episode, length, self.action_count)
        state = np.full((length, 0 if episode.state is None else episode.state.shape[1]), np.nan, np.float32)
        if episode.state is not None:
            state[: len(episode.state)] = episode.state[:length]
        signature, contents = self.signatures_of(item, aligned.whole)
        blank = aligned.blank_cameras()
        return {
            "made_by": self.made_by,
            "terminated": episode.terminated,
            "steps": aligned.start + aligned.length - 1,
            "stamp": self.stamp(item, aligned.whole),
            "signature": signature,
            "contents": contents,
            "is_blank": bool(blank) and len(blank) == len(aligned.views),
            "instruction": episode.instruction,
            "task": episode.task,
            "embodiment": episode.embodiment,
            "split": episode.split,
            "success": episode.success,
            "notes": aligned.notes + blank_notes(blank),
            "length": len(actions),
            "in_place": self.is_in_place(item),
            "videos": [],
            "action_dim": actions.shape[2],
            "state_dim": state.shape[1],
            # Embodiments in one dataset differ in width, so the tables are flat.
            "actions": actions.ravel(),
            "state": state[:: self.action_count].ravel(),
            "reward": reward_into_frames(episode, length, self.action_count),
            "solved": success_into_frames(episode, length, self.action_count),
        }

    def write(self, item: int, add: Add) -> dict[str, Any]:
        if (earlier := legacy.first_rows(self.first_cache, item)) and self.can_convert(item, *earlier):
            return self.convert(item, *earlier, add)
        stored = None
        if self.is_stored:
            aligned, stored = self.align_stored(item)
        else:
            aligned = align(self.source, item, self.max_trim)
        kept = aligned.kept_rows(self.stride, self.by_time)
        facts = self.facts(item, aligned, kept)
        sizes: set[tuple[int, int]] = set()
        if stored is not None:
            add(stored[kept].astype(np.float16))
        elif self.codec:
            for latents in self.codec.encode_stream(self.pictures(aligned.live_frames(kept), sizes)):
                add(latents)
        elif self.streams:
            for frames in aligned.live_frames(kept):  # so that a damaged file is found now, not hours into training
                sizes.update(map(size_of, frames))
            rows, facts["videos"] = addresses(self.source, aligned, kept)
            add(rows)
        elif facts["in_place"]:
            add(np.empty((0, 1, 3, *self.size), np.uint8))
        else:
            for picture in self.pictures(aligned.live_frames(kept), sizes):
                add(picture[None])
        aspect = self.size[0] / self.size[1]
        return facts | {"reshaped": any(abs(height / width / aspect - 1) > 0.02 for height, width in sizes)}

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
        is_partial = self.only or self.is_stored  # few episodes may come with latents
        report_skipped(self.source, len(index["item"]), index["skipped"], 0 if is_partial else self.args.min_usable)
        self.names = [self.label(item) for item in index["item"]]
        self.signatures: list[str] = index["signature"]
        self.contents_of_each: list[str] = index["contents"]  # equal for identical episodes
        self.is_blank = np.array(index["is_blank"])
        self.terminated = self.find_ends()
        self.silence_fails = self.source.silence_fails and any(index["success"])
        if not self.only:
            self.report_changes()
        self.lengths = np.array(index["length"])
        widths = {"actions": np.array(index["action_dim"]) * self.action_count, "state": np.array(index["state_dim"])}
        widths["reward"] = np.ones_like(self.lengths)
        self.offsets = {name: np.cumsum([0, *(self.lengths * width).tolist()]) for name, width in widths.items()}
        # A few points a frame take less time to train on than their file takes to open.
        self.fits_in_memory = self.codec is not None and self.lengths.sum() * np.prod(index["shape"]) < 32 << 20
        self.in_memory: dict[int, np.ndarray] = {}
        self.flat = {name: self.table(name) for name in self.tables}
        return self

    def find_ends(self) -> list[bool | None]:
        """For each episode, whether the world ended it."""
        if not self.source.tells_ends:
            return [None] * len(self.names)
        may_be_stops = self.source.end_columns.may_be_stops
        terminated, note = ends.true_ends(self.index["terminated"], self.index["steps"], may_be_stops)
        if note and self.has_ends and not self.only:
            say(f"{self.source.name}: {note}")
        return terminated

    def report_changes(self) -> None:
        name = self.source.name
        for note in self.source.notes + gathered_notes(self.names, self.index["notes"]):
            say(f"{name}: {note}")
        if self.source.unused_columns:
            say(f"{name}: columns that are not used: {', '.join(self.source.unused_columns)}")
        if unused_files := splits.unused_files(self.source):
            say(f"{name}: files that are not used: {some_of(unused_files, 8)}")
        if twins := splits.twins(self.names, self.contents_of_each):
            say(f"{name}: identical episodes, which stay on one side of the split: {some_of(twins, 8)}")
        for note in state_notes(self.names, self.index["state_dim"], self.index["embodiment"]):
            say(f"{name}: {note}")
        if any(self.index["reshaped"]):
            height, width = self.size
            say(f"{name}: frames of another shape become {width} × {height} by --fit {self.args.fit}")

    # ------------------------------------------------------------------------------------------------------- reading

    def originals(self, episode: int, rows: Sequence[int]) -> list[tuple[Frame, ...]]:
        """These rows' frames as the dataset has them, one for each camera. They are decoded again."""
        aligned = align(self.source, self.index["item"][episode], self.max_trim)
        kept = aligned.kept_rows(self.stride, self.by_time)
        return list(aligned.frames([kept[min(row * self.time_factor, len(kept) - 1)] for row in rows]))

    def camera_sizes(self, episode: int) -> list[tuple[int, int]]:
        """Each camera's own height and width."""
        return [size_of(frame) for frame in self.originals(episode, [0])[0]]

    def load_episode(self, episode: int) -> np.ndarray:
        item = self.index["item"][episode]
        frames = self.source.in_place(item) if self.index["in_place"][episode] else None
        return np.asarray(self.load(item)) if frames is None else frames[:: self.stride, None]

    def frames(self, episode: int) -> Any:
        """An array, or with --stream_frames what acts like one, and decodes the rows that it is asked for."""
        if self.streams:
            return StreamedFrames(self, episode, mapped(self.load_episode, episode))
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

    def reward(self, episode: int) -> np.ndarray:
        """(T,): row t has the summed reward of the actions that led to frame t, or NaN if the dataset has none."""
        start, end = self.offsets["reward"][episode : episode + 2]
        return self.flat["reward"][start:end]

    def success(self, episode: int) -> np.ndarray:
        """(T,): 1 where the task is done, 0 where it is not, and NaN where the dataset does not say."""
        start, end = self.offsets["reward"][episode : episode + 2]
        return np.nan_to_num(self.flat["solved"][start:end]) if self.silence_fails else self.flat["solved"][start:end]

    def end(self, episode: int) -> np.ndarray:
        """(T,): 1 in the last frame of an episode that was terminated, else 0. NaN if the dataset does not say."""
        terminated = self.terminated[episode]
        end = np.zeros(self.lengths[episode], np.float32)
        end[-1] = terminated or 0
        return end * np.nan if terminated is None else end

    def held_out(self) -> np.ndarray:
        """As a resumed run had it; else as --held_out or the dataset says; else by each episode's own number."""
        asked = getattr(self.args, "held_out", [])
        held_out, _ = splits.choose(self.source, self.index["item"], self.index["split"], self.contents_of_each, asked)
        return splits.with_kept(held_out, self.kept_split, self.contents_of_each)
