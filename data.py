"""Sources → episodes → caches → windows.

python data.py check SRC [--json]     what a dataset holds, and every episode that is skipped
python data.py frames SRC             decode it once, to memory-mapped arrays
python data.py latents SRC --vae V    encode it with a frozen codec
python data.py text SRC --text_encoder T

The trainers build what they miss, so the last three only do it ahead of time: alone, under torchrun, or in shards.
"""

import json
import re
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sources import Episode, Scenes, Source, open_source
from sources.frames import fit, size_of
from sources.scenes import Scene
from support import flags, ranks
from support.codecs import Codec, load_codec
from support.errors import InputError, require, run_main
from support.files import digest
from support.logs import say
from support.store import Store, in_threads, mapped
from support.text import TextEncoder

Batch = dict[str, Tensor]
Sample = Callable[[np.random.Generator], dict[str, Any]]
HOLD_OUT_EVERY = 10

# ---------------------------------------------------------------------------------------------------------- episodes


def open_sources(args: Namespace, paths: Sequence[str], actions: bool = False, scenes: bool = False) -> list[Source]:
    """Open datasets, and refuse at once those that cannot feed the trainer."""
    sources = [open_source(path, getattr(args, "cameras", ()), getattr(args, "action_keys", ())) for path in paths]
    for path, source in zip(paths, sources):
        needs = "physics scenes" if scenes else "video"
        require(isinstance(source, Scenes) == scenes, f"{path} is {source.format}, and this trainer needs {needs}")
        require(not (actions and source.no_actions), f"{path} has no actions to learn from: {source.no_actions}")
        source.refuse_to_hold(Path(args.cache), "--cache")
    return sources


def stride_of(source: Source, args: Namespace) -> int:
    """By default about 5 frames a second, as in Ctrl-World."""
    return args.frame_stride or max(1, round(source.fps / 5))


def usable_length(episode: Episode, counts: dict[str, int]) -> int:
    """A few frames too many or too few at the end are trimmed. More than that means that they do not line up."""
    expected = max(counts.values()) if episode.estimated else episode.length
    for camera, frames in counts.items():
        require(abs(frames - expected) <= max(2, expected // 100), f"{camera} has {frames} frames, not {expected}")
    length = min(expected, *counts.values())
    require(length > 0, "it has no frames")
    return length


def aligned_frames(episode: Episode, counts: dict[str, int]) -> Iterator[tuple[Any, ...]]:
    """All cameras' frames, in step and by order alone. It fills `counts` with what each camera really has."""
    counts |= dict.fromkeys(episode.views, 0)
    for t, frames in enumerate(zip_longest(*episode.views.values())):
        for camera, frame in zip(episode.views, frames):
            counts[camera] += frame is not None
        if all(frame is not None for frame in frames) and (episode.estimated or t < episode.length):
            yield frames


def actions_into_frames(episode: Episode, length: int, stride: int) -> np.ndarray:
    """(kept frames, stride, A): row t has the actions that led *to* kept frame t. Row 0 repeats the first there is."""
    kept = (length - 1) // stride + 1
    if episode.actions is None:
        return np.empty((kept, stride, 0), np.float32)
    require(len(episode.actions) >= max(length - 1, 1), f"it has {len(episode.actions)} actions for {length} frames")
    first = episode.actions[0] if episode.first_pose is None else episode.first_pose
    rows = np.concatenate([first[None], episode.actions[: length - 1]]).astype(np.float32)
    bad = np.flatnonzero(~np.isfinite(rows).all(1))
    require(not len(bad), f"its action at row {max(bad[0] - 1, 0) if len(bad) else 0} is not finite")
    return np.concatenate([rows[:1].repeat(stride - 1, 0), rows])[: kept * stride].reshape(kept, stride, -1)


def report_skipped(source: Source, usable: int, skipped: list[str], min_usable: float) -> None:
    if not usable or usable < min_usable * (usable + len(skipped)):
        problems = "; ".join((skipped + source.notes)[:3]) or "it has no episodes"
        remedy = " `python data.py check` lists them all; --min_usable 0 goes on with the rest." * bool(usable)
        raise InputError(
            f"only {usable} of {usable + len(skipped)} episodes of {source.path} are usable: {problems}.{remedy}"
        )
    for line in skipped[:20] + [f"{len(skipped) - 20} more, which `python data.py check` lists"] * (len(skipped) > 20):
        say(f"skipped {line}")


# ------------------------------------------------------------------------------------------------------------ caches


class EpisodeCache(Store):
    """One source's episodes as frames (T, V, 3, H, W) uint8, or with a `codec` as latents (T, V, C, h, w) float16."""

    tables = ("actions", "state")

    def __init__(
        self,
        source: Source,
        args: Namespace,
        size: tuple[int, int],
        codec: Codec | None = None,
        only: list[int] | None = None,
    ) -> None:
        self.source, self.args, self.size, self.codec, self.only = source, args, size, codec, only
        self.stride = stride_of(source, args)
        self.time_factor = codec.time_factor if codec else 1  # kept frames in one row of the cache
        self.widths: dict[str, Any] = {}
        key = {"kind": "latents" if codec else "frames", "source": source.fingerprint, "size": size, "fit": args.fit}
        key |= {"stride": self.stride, "cameras": source.cameras, "actions": source.action_keys}
        key |= {"codec": codec.cache_key if codec else None, "episodes": digest(only) if only else args.max_episodes}
        super().__init__(args.cache, source.name, key)

    def items(self) -> Sequence[int]:
        everything = range(len(self.source.names))
        return self.only or everything[: self.args.max_episodes or None]

    def label(self, item: int) -> str:
        return self.source.names[item] or self.source.name

    def is_in_place(self, item: int) -> bool:
        frames = None if self.codec else self.source.in_place(item)
        return frames is not None and frames.shape[2:] == self.size

    def estimate(self, items: Sequence[int]) -> float:
        lengths = []
        for item in items[:: max(1, len(items) // 8)]:
            try:
                lengths.append(0 if self.is_in_place(item) else self.source.episode(item).length)
            except InputError:
                continue  # it is skipped by name when its turn comes
        frame = 2 * int(np.prod(self.codec.latent_shape)) if self.codec else 3 * self.size[0] * self.size[1]
        frames = sum(lengths) / max(len(lengths), 1) * len(items) / self.stride / self.time_factor
        return frames * len(self.source.cameras) * frame

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        episode, in_place = self.source.episode(item), self.is_in_place(item)
        counts = dict.fromkeys(episode.views, episode.length)
        shapes: set[tuple[int, int]] = set()

        def pictures() -> Iterator[np.ndarray]:
            for frames in islice(aligned_frames(episode, counts), 0, None, self.stride):
                shapes.update(map(size_of, frames))
                yield np.stack([fit(frame, *self.size, self.args.fit) for frame in frames])

        if self.codec and self.codec.stored:
            latents = self.codec.check_stored(episode.latents() if episode.latents else None)
            counts = {"its latents": len(latents)}
            add(latents[: episode.length : self.stride].astype(np.float16))
        elif self.codec:
            for latents in self.codec.encode_stream(pictures()):
                add(latents)
        elif in_place:
            add(np.empty((0, 1, 3, *self.size), np.uint8))
        else:
            for picture in pictures():
                add(picture[None])
        length, stride = usable_length(episode, counts), self.stride * self.time_factor
        actions = actions_into_frames(episode, length, stride)
        state = np.empty((length, 0)) if episode.state is None else episode.state[:length]
        reshaped = any(abs(h * self.size[1] / (w * self.size[0]) - 1) > 0.02 for h, w in shapes)
        facts = {name: getattr(episode, name) for name in ("instruction", "task", "embodiment", "split")}
        facts |= {"length": len(actions), "in_place": in_place, "reshaped": reshaped}
        facts |= {"trimmed": not episode.estimated and any(frames != episode.length for frames in counts.values())}
        # Embodiments in one dataset differ in width, so the tables are flat.
        facts |= {"action_dim": actions.shape[2], "state_dim": state.shape[1]}
        return facts | {"actions": actions.ravel(), "state": state[::stride].astype(np.float32).ravel()}

    def accept(self, facts: dict[str, Any]) -> str:
        width = self.widths.setdefault(f"actions of {facts['embodiment']}", facts["action_dim"])
        if facts["action_dim"] != width:
            return f"it has {facts['action_dim']} action columns, and earlier episodes have {width}"
        shape = self.widths.setdefault("shape", facts["shape"][1:])
        return "" if facts["shape"][1:] == shape else f"its frames are {facts['shape'][1:]}, and earlier ones {shape}"

    def prepare(self) -> "EpisodeCache":
        """Build the cache with all ranks, if it is missing, and open it."""
        self.build(ranks.rank(), ranks.size())
        index, name = self.index, self.source.name
        partial = self.only or (self.codec and self.codec.stored)  # few of a dataset's episodes may come with latents
        report_skipped(self.source, len(index["item"]), index["skipped"], 0 if partial else self.args.min_usable)
        for note in () if self.only else self.source.notes:
            say(f"{name}: {note}")
        if not self.only and any(index["trimmed"]):
            say(f"{name}: {sum(index['trimmed'])} episodes lose a few frames or rows at the end, where these differ")
        if not self.only and any(index["reshaped"]):
            say(f"{name}: frames of another shape become {self.size[1]} × {self.size[0]} by --fit {self.args.fit}")
        self.lengths = np.array(index["length"])
        self.action_count = self.stride * self.time_factor  # actions that lead to one row
        widths = {"actions": np.array(index["action_dim"]) * self.action_count, "state": np.array(index["state_dim"])}
        self.offsets = {name: np.cumsum([0, *(self.lengths * width).tolist()]) for name, width in widths.items()}
        self.flat = {name: self.table(name) for name in self.tables}
        return self

    def load_episode(self, episode: int) -> np.ndarray:
        item = self.index["item"][episode]
        frames = self.source.in_place(item) if self.index["in_place"][episode] else None
        return np.asarray(self.load(item)) if frames is None else frames[:: self.stride, None]

    def frames(self, episode: int) -> np.ndarray:
        return mapped(self.load_episode, episode)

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
        own = np.array(self.index["split"]) == "val"
        return own if own.any() else np.array(self.index["item"]) % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2 - 1

    @property
    def contents(self) -> str:
        """Unlike the fingerprint, this does not depend on where the dataset is."""
        actions = self.flat["actions"]
        return digest([self.index["item"], self.index["length"], actions[:: len(actions) // 1000 + 1].tolist()])


class SceneCache(Store):
    """Physics scenes, each as one run of float32 in the file of the source file that it came from."""

    tables = ("scenes",)

    def __init__(self, source: Source, args: Namespace) -> None:
        assert isinstance(source, Scenes)
        self.source, self.args = source, args
        super().__init__(
            args.cache, source.name, {"kind": "scenes", "source": source.fingerprint, "files": args.max_episodes}
        )

    def items(self) -> Sequence[int]:
        return range(len(self.source.names))[: self.args.max_episodes or None]

    def label(self, item: int) -> str:
        return self.source.names[item]

    def estimate(self, items: Sequence[int]) -> float:
        sizes = [(name, self.source.files.get(name, (0,))[0]) for name in map(self.label, items)]
        return sum(size / 10 if name.lower().endswith(".jsonl") else size for name, size in sizes)

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        rows, broken, offset = [], [], 0
        kinds: dict[str, int] = {}
        for scene in self.source.scenes(item):
            if isinstance(scene, str):
                broken.append(scene)
                continue
            parts = scene.world, scene.objects, scene.statics, scene.joints, scene.states
            add(flat := np.concatenate([part.ravel() for part in parts]))
            rows.append([item, offset, kinds.setdefault(scene.kind, len(kinds)), *map(len, parts[1:])])
            offset += len(flat)
        return {"scenes": np.array(rows, np.int64).reshape(-1, 7), "kinds": list(kinds), "broken": broken}

    def prepare(self) -> "SceneCache":
        self.build(ranks.rank(), ranks.size())
        self.rows = self.table("scenes")
        broken = [reason for reasons in self.index["broken"] for reason in reasons]
        report_skipped(self.source, len(self.rows), broken, self.args.min_usable)
        self.kinds = [self.index["kinds"][item][kind] for item, _, kind in self.rows[:, :3].tolist()]
        self.lengths = self.rows[:, 6]
        return self

    def scene(self, index: int) -> Scene:
        item, offset, _, objects, statics, joints, frames = self.rows[index].tolist()
        flat, parts = np.asarray(mapped(self.load, item)), []
        for shape, size in (
            ((3,), 3),
            ((objects, 6), 6 * objects),
            ((statics, 7), 7 * statics),
            ((joints, 7), 7 * joints),
        ):
            parts.append(flat[offset : offset + size].reshape(shape))
            offset += size
        states = flat[offset : offset + frames * objects * 6].reshape(frames, objects, 6)
        return Scene(self.kinds[index], parts[0], parts[1], parts[2], parts[3], states)

    def held_out(self) -> np.ndarray:
        """Every tenth scene of each type."""
        seen: Counter[str] = Counter()
        places = [seen.update([kind]) or seen[kind] for kind in self.kinds]  # type: ignore[func-returns-value]
        return np.array(places) % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2


class TextCache(Store):
    """A frozen encoder's vector for each distinct instruction."""

    CHUNK = 256

    def __init__(self, texts: Sequence[str], identity: str, args: Namespace, encoder: TextEncoder | None) -> None:
        self.texts, self.encoder = sorted(set(texts)), encoder
        self.places = {text: divmod(place, self.CHUNK) for place, text in enumerate(self.texts)}
        super().__init__(args.cache, "instructions", {"kind": "text", "texts": digest(self.texts), "encoder": identity})

    def items(self) -> Sequence[int]:
        return range((len(self.texts) - 1) // self.CHUNK + 1)

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        assert self.encoder
        add(self.encoder(self.texts[item * self.CHUNK : (item + 1) * self.CHUNK]))
        return {}

    def prepare(self) -> "TextCache":
        """Only the first rank has the encoder."""
        ranks.on_first(self.build)
        require(self.open(), f"{self.folder} is missing on rank {ranks.rank()}: --cache must be on shared storage")
        self.encoder = None
        return self

    def __call__(self, text: str) -> np.ndarray:
        item, row = self.places[text]
        return mapped(self.load, item)[row]


# ----------------------------------------------------------------------------------------------------------- windows


@dataclass
class Window:
    cache: Any  # an EpisodeCache or a SceneCache
    dataset: int  # the cache's place in --data
    episode: int
    start: int
    first: int  # the frames of the episode that this split may use: first ≤ t < end
    end: int

    def fact(self, name: str) -> Any:
        return self.cache.index[name][self.episode]


class Windows:
    """Every run of `span` frames in some stretches of episodes: rows of (dataset, episode, first, end)."""

    def __init__(self, caches: Sequence[Any], stretches: np.ndarray, span: int) -> None:
        self.caches, self.span = caches, span
        self.stretches = stretches[stretches[:, 3] - stretches[:, 2] >= span]
        self.counts = self.stretches[:, 3] - self.stretches[:, 2] - span + 1
        self.weigh(self.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def weigh(self, weights: np.ndarray) -> None:
        """How often each stretch is drawn. By default every window is as likely as any other."""
        self.cumulative = np.cumsum(weights, dtype=np.float64)

    def window(self, stretch: int, offset: int = 0) -> Window:
        dataset, episode, first, end = self.stretches[stretch].tolist()
        return Window(self.caches[dataset], dataset, episode, first + offset, first, end)

    def episodes(self) -> Iterator[Window]:
        return map(self.window, range(len(self.stretches)))

    def draw(self, rng: np.random.Generator) -> Window:
        stretch = int(self.cumulative.searchsorted(rng.random() * self.cumulative[-1], side="right"))
        return self.window(stretch, int(rng.random() * self.counts[stretch]))

    def spread(self, number: int) -> list[Window]:
        """At most `number` windows, evenly spaced and always the same."""
        ends = np.cumsum(self.counts)
        places = np.unique(((np.arange(number) + 0.5) * len(self) / number).astype(int)) if len(self) else ends[:0]
        stretches = ends.searchsorted(places, side="right")
        return [self.window(s, int(place - ends[s] + self.counts[s])) for s, place in zip(stretches, places)]


def whole_episodes(caches: Sequence[Any]) -> np.ndarray:
    rows = [np.stack(np.broadcast_arrays(d, np.arange(len(c.lengths)), 0, c.lengths), 1) for d, c in enumerate(caches)]
    return np.concatenate([np.empty((0, 4), int), *rows])


def split(caches: Sequence[Any], span: int, eligible: np.ndarray | None = None) -> tuple[Windows, Windows]:
    """Training and held-out windows. `eligible` says which of all the caches' episodes take part."""
    train, val, everything = [], [], whole_episodes(caches)
    for dataset, cache in enumerate(caches):
        own = everything[:, 0] == dataset
        usable = (cache.lengths >= span) & (True if eligible is None else eligible[own])
        rows, held, name = everything[own][usable], cache.held_out()[usable], cache.source.name
        remedy = "lower the window's length or --frame_stride"
        require(
            len(rows),
            f"no episode of {name} has a window's {span} frames (the longest: {cache.lengths.max()}): {remedy}",
        )
        if short := int((cache.lengths < span).sum()):
            say(f"{name}: {short} episodes are shorter than a window of {span} frames, and are left out")
        if len(rows) == 1:
            cut = rows[0, 3] - max(span, rows[0, 3] // 5)
            require(cut >= span, f"{name}'s one episode is too short to hold a window of {span} frames out: {remedy}")
            say(f"{name}: there is one episode, so its end is held out")
            rows, held = rows.repeat(2, 0), np.array([False, True])
            rows[0, 3] = rows[1, 2] = cut
        elif held.all() or not held.any():
            held = np.arange(len(rows)) == len(rows) - 1
        train.append(rows[~held])
        val.append(rows[held])
        say(
            f"{name}: {len(train[-1])} episodes to train on and {len(val[-1])} held out, {cache.lengths.sum():,} frames"
        )
    return Windows(caches, np.concatenate(train), span), Windows(caches, np.concatenate(val), span)


def action_rows(windows: Windows, keep: Callable[[Window], bool] = lambda window: True) -> np.ndarray:
    """(rows, A): the actions inside these windows' stretches, thinned to about 2,000 episodes, for statistics."""
    stretches = [window for window in windows.episodes() if keep(window)]
    parts = [w.cache.actions(w.episode)[w.first + 1 : w.end] for w in stretches[:: len(stretches) // 2000 + 1]]
    return np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])


def pad_to(array: np.ndarray, *shape: int) -> np.ndarray:
    """Zeros after the last axes, so that datasets with fewer views or actions share a batch with the others."""
    full = array.shape[: array.ndim - len(shape)] + shape
    if full == array.shape:
        return array
    padded = np.zeros(full, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def collate(samples: list[dict[str, Any]]) -> Batch:
    return {name: torch.from_numpy(np.array([sample[name] for sample in samples])) for name in samples[0]}


def pinned(batch: Batch, device: torch.device) -> Batch:
    """Only from pinned memory is a copy to the device sure not to wait for it."""
    if device.type in ("cpu", "mps"):
        return batch
    torch.accelerator.set_device_index(device.index)  # a new thread starts on device 0, and would claim it
    return {name: tensor.pin_memory() for name, tensor in batch.items()}


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {
        name: tensor.to(device, non_blocking=device.type != "mps") for name, tensor in pinned(batch, device).items()
    }


class Batches:
    """This rank's micro-batches for each step, prepared ahead by threads.

    `sample` gets a generator seeded by (seed, step, place in the total batch), and makes every draw with it. So there
    is no loader state to save, and a step's windows do not depend on how ranks and accumulation divide it.
    """

    def __init__(self, sample: Sample, args: Namespace, device: torch.device, start: int) -> None:
        self.sample, self.args, self.device, self.steps = sample, args, device, count(start)
        self.pool = ThreadPoolExecutor(max(1, args.num_workers))
        self.ahead: deque[Future[list[Batch]]] = deque()
        self.waited = 0.0  # seconds, for the last step

    def make(self, step: int, micro: int = 0) -> Batch:
        size, seed = self.args.batch_size, self.args.seed
        first = (micro * ranks.size() + ranks.rank()) * size
        batch = collate(
            [self.sample(np.random.default_rng([seed, step, place])) for place in range(first, first + size)]
        )
        return pinned(batch, self.device)

    def make_step(self, step: int) -> list[Batch]:
        return [self.make(step, micro) for micro in range(self.args.grad_accum)]

    def example(self) -> Batch:
        return to_device(self.make(0), self.device)

    def __next__(self) -> list[Batch]:
        began = time.perf_counter()
        while len(self.ahead) <= 2 * self.args.num_workers:
            self.ahead.append(self.pool.submit(self.make_step, next(self.steps)))
        micros = [to_device(batch, self.device) for batch in self.ahead.popleft().result()]
        self.waited = time.perf_counter() - began
        return micros


def eval_batches(
    windows: list[Window],
    sample: Callable[[Window, np.random.Generator], dict[str, Any]],
    size: int,
    device: torch.device,
) -> Iterator[tuple[list[Window], Batch]]:
    """This rank's share of an evaluation. Windows and draws are fixed, so that two evaluations compare."""
    for start in ranks.share(range(0, len(windows), size)):
        chosen = windows[start : start + size]
        samples = [sample(window, np.random.default_rng(place)) for place, window in enumerate(chosen, start)]
        yield chosen, to_device(collate(samples), device)


# ------------------------------------------------------------------------------------------------------ command line


def check(source: Source, limit: int = 0) -> dict[str, Any]:
    """Read every frame, as the cache step would, and keep nothing but the findings."""
    items = range(len(source.names))[: limit or None]
    lengths: dict[int, list[int]] = {}
    skipped: dict[int, list[str]] = {}
    widths, texts, sizes, trimmed = {}, set(), set(), []

    def read(item: int) -> None:
        name = source.names[item] or source.name
        if isinstance(source, Scenes):
            found = [scene if isinstance(scene, str) else len(scene.states) for scene in source.scenes(item)]
            lengths[item], skipped[item] = (
                [n for n in found if isinstance(n, int)],
                [s for s in found if isinstance(s, str)],
            )
            return
        try:
            episode = source.episode(item)
            counts: dict[str, int] = {}
            shapes = {size_of(frame) for frames in aligned_frames(episode, counts) for frame in frames}
            length = usable_length(episode, counts)
            widths[item] = episode.embodiment, actions_into_frames(episode, length, 1).shape[2]
        except InputError as error:
            skipped[item] = [f"{name}: {error}"]
            return
        lengths[item] = [length]
        sizes.update(shapes)
        texts.add(episode.instruction)
        if not episode.estimated and any(frames != episode.length for frames in counts.values()):
            trimmed.append(f"{name} is trimmed to {length} frames: it has {episode.length} rows and frames {counts}")

    in_threads(read, items, "check", len(items))
    usual: dict[str, int] = {}
    for item, (embodiment, width) in sorted(widths.items()):
        if usual.setdefault(embodiment, width) != width:
            skipped[item] = [f"{source.names[item]}: it has {width} action columns, not {usual[embodiment]}"]
            del lengths[item]
    return {
        "format": source.format,
        "episodes": sum(map(len, lengths.values())),
        "frames": sum(map(sum, lengths.values())),
        "fps": source.fps,
        "cameras": source.cameras,
        "sizes": [f"{width}x{height}" for height, width in sorted(sizes)],
        "action_keys": source.action_keys,
        "action_dim": max(usual.values(), default=0),
        "instructions": sorted(texts - {""})[:10],
        "notes": source.notes + sorted(trimmed) + [f"no actions: {source.no_actions}"] * bool(source.no_actions),
        "skipped": [reason for item in sorted(skipped) for reason in skipped[item]],
    }


def print_check(source: Source, args: Namespace) -> None:
    found = check(source, args.max_episodes)
    if args.json:
        print(json.dumps(found))
    else:
        say(str(source.path))
        for name, value in found.items():
            one_a_line = name in ("instructions", "notes", "skipped")
            text = ("\n" + " " * 16 if one_a_line else ", ").join(value) if isinstance(value, list) else str(value)
            say(f"  {name:<14}{text or 'none'}")
    if not found["episodes"] or found["episodes"] < args.min_usable * (found["episodes"] + len(found["skipped"])):
        report_skipped(source, found["episodes"], found["skipped"], args.min_usable)
    if args.require_force:
        felt = [name for name in source.columns + source.cameras if re.search("force|tactile|wrench", name.lower())]
        require(felt, f"{source.path} has no force or tactile column, and one is required: {', '.join(source.columns)}")


def instructions(source: Source, limit: int) -> list[str]:
    texts = []
    for item in range(len(source.names))[: limit or None]:
        try:
            texts.append(source.episode(item).instruction)
        except InputError:
            continue  # the frames or latents step names it
    return texts


def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("command", choices=["check", "frames", "latents", "text"])
    parser.add_argument("sources", nargs="+", type=flags.source, help="dataset paths, or world:NAME")
    flags.add_source_flags(parser)
    flags.add_cache_flags(parser)
    parser.flag("json", False, "check: print one JSON object for each source")
    parser.flag("require_force", False, "check: fail unless there is a force or tactile column")
    parser.flag("height H", 64, "frames, and latents of a pretrained VAE", low=1, high=8192)
    parser.flag("width W", 64, "likewise", low=1, high=8192)
    parser.flag(
        "vae", "out/tokenizer/best.pt", "latents: the codec, as for train_ctrlworld.py", type=flags.folder_or_name
    )
    parser.flag("text_encoder", None, "text: CLIP, T5 or umT5, by hub name or folder", type=flags.folder_or_name)
    parser.flag("device", "auto", "where frozen models run")
    parser.flag("shard", ranks.rank(), "build only this shard of the episodes")
    parser.flag("num_shards", ranks.size(), "of this many; the last shard to finish completes the cache", low=1)
    args = parser.parse()
    require(args.shard < args.num_shards, f"--shard {args.shard} needs --num_shards above it")
    require(args.command != "text" or args.text_encoder, "`text` needs --text_encoder; hashed words need no cache")
    ranks.follow_launcher()
    for source in [open_source(path, args.cameras, args.action_keys) for path in args.sources]:
        if args.command == "check":
            print_check(source, args)
            continue
        source.refuse_to_hold(Path(args.cache), "--cache")
        cache: SceneCache | EpisodeCache | TextCache
        if isinstance(source, Scenes):
            require(args.command == "frames", f"{source.path} holds physics scenes, which have no {args.command}")
            cache = SceneCache(source, args)
        elif args.command == "text":
            encoder = TextEncoder(args.text_encoder, ranks.pick_device(args.device))
            cache = TextCache(instructions(source, args.max_episodes), encoder.identity, args, encoder)
        elif args.command == "latents":
            codec = load_codec(args.vae, (args.height, args.width), ranks.pick_device(args.device))
            cache = EpisodeCache(source, args, codec.size, codec)
        else:
            cache = EpisodeCache(source, args, (args.height, args.width))
        cache.build(args.shard, args.num_shards, alone="shard" in args.given)
        if cache.index and not isinstance(cache, TextCache):
            cache.prepare()
        say(f"{cache.folder} is {'complete' if cache.index else 'waiting for its other shards'}")


if __name__ == "__main__":
    run_main(main)
