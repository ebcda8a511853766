"""Episodes → windows → batches. Formats are read in sources/, and decoded once into the caches of sources/caches/.

`python data.py --help` shows the commands that check a dataset, and that build its caches ahead of time.
"""

import itertools
import os
import signal
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import RawValue
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sources import EpisodeCache as EpisodeCache
from sources import Files, Source, find_sides, findings, open_as_asked, walk
from sources import SceneCache as SceneCache
from sources import TextCache as TextCache
from sources import open_source as open_source
from support import ranks
from support.errors import InputError, end_with, require, run_main
from support.launch.cluster import stop_signals
from support.logger import say

check = findings.check
Batch = dict[str, Tensor]
Sample = dict[str, Any]  # arrays and numbers, which `collate` stacks into a Batch

# ---------------------------------------------------------------------------------------------------------- episodes


def walk_once(root: Path) -> Files:
    """One rank lists a dataset's files for all: there can be hundreds of thousands, on shared storage."""
    return ranks.on_first(lambda: walk(root))


def open_sources(args: Namespace, paths: Sequence[str], needs: Sequence[str] = ("video",)) -> list[Source]:
    """Open datasets, and refuse at once those that lack what the trainer `needs`."""
    sources = []
    for path in paths:
        source = open_as_asked(path, args, walk_once)
        reason = source.lacks(needs)
        require(not reason, f"this trainer cannot use {path}: {reason}")
        source.refuse_to_hold(Path(args.cache), "--cache")
        if getattr(args, "stream_frames", False) and not source.survives_fork:
            require(not getattr(args, "worker_processes", None), f"{path} cannot be streamed with --worker_processes")
            args.worker_processes = False
        if "out" in args:
            source.refuse_to_hold(Path(args.out), "--out")
        is_settled = getattr(args, "actions_lead", None) or getattr(args, "stored", None)  # or the run has begun
        if "actions" in needs and not is_settled:
            ranks.on_first(partial(findings.require_agreement, source, args.cache, getattr(args, "max_episodes", 0)))
        sources.append(source)
    find_sides(sources)
    return sources


# ----------------------------------------------------------------------------------------------------------- windows


@dataclass
class Window:
    cache: Any  # an EpisodeCache or a SceneCache
    dataset: int  # the cache's place in --data
    episode: int
    start: int
    first: int  # the frames of the episode that this split may use: first ≤ t < end
    end: int

    @property
    def key(self) -> tuple[int, int]:
        """Its episode, among those of all the datasets."""
        return self.dataset, self.episode

    def fact(self, name: str) -> Any:
        """Something about its episode: "item", "instruction", "task", "embodiment", "action_dim" or "state_dim"."""
        return self.cache.index[name][self.episode]


class Windows:
    """Every run of `span` frames in some stretches of episodes, which are rows of (dataset, episode, first, end)."""

    def __init__(self, caches: Sequence[Any], stretches: np.ndarray, span: int) -> None:
        self.caches = caches
        self.span = span
        lengths = stretches[:, 3] - stretches[:, 2]
        self.stretches = stretches[lengths >= span]
        self.counts = lengths[lengths >= span] - span + 1  # of windows in each stretch
        self.weigh(self.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def weigh(self, weights: np.ndarray) -> None:
        """How often each stretch is drawn. By default every window is as likely as any other."""
        self.cumulative = np.cumsum(weights, dtype=np.float64)

    def weigh_datasets(self, weights: Sequence[float]) -> None:
        """Draw from each dataset in proportion to its weight, whatever its size. With no weights, nothing changes."""
        if weights:
            datasets = self.stretches[:, 0]
            self.weigh(self.counts * np.array(weights)[datasets] / np.bincount(datasets, self.counts)[datasets])

    def of_dataset(self, dataset: int) -> np.ndarray:
        return self.stretches[self.stretches[:, 0] == dataset]

    def window(self, stretch: int, offset: int = 0) -> Window:
        dataset, episode, first, end = self.stretches[stretch].tolist()
        return Window(self.caches[dataset], dataset, episode, first + offset, first, end)

    def episodes(self) -> Iterator[Window]:
        """The first window of each stretch."""
        return map(self.window, range(len(self.stretches)))

    def draw(self, rng: np.random.Generator) -> Window:
        stretch = int(self.cumulative.searchsorted(rng.random() * self.cumulative[-1], side="right"))
        return self.window(stretch, int(rng.random() * self.counts[stretch]))

    def spread(self, number: int) -> list[Window]:
        """At most `number` windows, evenly spaced and always the same."""
        if not len(self):
            return []
        places = np.unique(((np.arange(number) + 0.5) * len(self) / number).astype(int))
        ends = np.cumsum(self.counts)
        stretches = ends.searchsorted(places, side="right")
        offsets = places - (ends - self.counts)[stretches]
        return [self.window(stretch, offset) for stretch, offset in zip(stretches.tolist(), offsets.tolist())]


def whole_episodes(caches: Sequence[Any]) -> np.ndarray:
    """A stretch for each episode of these caches."""
    stretches = [np.empty((0, 4), int)]
    for dataset, cache in enumerate(caches):
        episodes = np.arange(len(cache.lengths))
        stretches.append(np.stack(np.broadcast_arrays(dataset, episodes, 0, cache.lengths), 1))
    return np.concatenate(stretches)


def split_one(cache: Any, stretches: np.ndarray, eligible: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """One dataset's stretches for training, and those that are held out."""
    name = cache.source.name
    too_short = cache.lengths < span
    usable = eligible & ~too_short
    remedy = "use shorter training clips, or lower --frame_stride"
    longest = cache.lengths.max()
    require(usable.any(), f"no episode of {name} has a clip's {span} frames (the longest: {longest}): {remedy}")
    if too_short.any():
        say(f"{name}: {too_short.sum()} episodes are shorter than a clip of {span} frames, and are left out")
    if isinstance(cache, EpisodeCache) and 0 < cache.is_blank[usable].mean() < 0.5:
        say(f"{name}: {cache.is_blank[usable].sum()} episodes are blank in every camera, and are left out")
        usable &= ~cache.is_blank
    stretches = stretches[usable]
    if cache.source.side:
        held_out = cache.held_out()[usable]
        return stretches[~held_out], stretches[held_out]
    if len(stretches) == 1:
        dataset, episode, _, end = stretches[0]
        cut = end - max(span, end // 5)
        require(cut >= span, f"{name}'s one episode is too short to hold out a clip of {span} frames: {remedy}")
        say(f"{name}: there is one episode, so its end is held out")
        return np.array([[dataset, episode, 0, cut]]), np.array([[dataset, episode, cut, end]])
    held_out = cache.held_out()[usable]
    if held_out.all() or not held_out.any():
        say(f"{name}: the split leaves one side empty, so the last episode is held out, and the rest trained on")
        return stretches[:-1], stretches[-1:]
    return stretches[~held_out], stretches[held_out]


def split(caches: Sequence[Any], span: int, eligible: np.ndarray | None = None) -> tuple[Windows, Windows]:
    """Training and held-out windows. `eligible` says which of all the caches' episodes take part."""
    everything = whole_episodes(caches)
    if eligible is None:
        eligible = np.ones(len(everything), bool)
    train = []
    val = []
    for dataset, cache in enumerate(caches):
        own = everything[:, 0] == dataset
        if eligible.any() and not eligible[own].any():
            say(f"{cache.source.name}: none of its episodes is trained on")
            continue
        trained, held_out = split_one(cache, everything[own], eligible[own], span)
        train.append(trained)
        val.append(held_out)
        counts = f"{len(trained)} episodes to train on and {len(held_out)} held out"
        say(f"{cache.source.name}: {counts}, {cache.lengths.sum():,} frames")
    held_out_windows = Windows(caches, np.concatenate(val), span)
    return without_twins(Windows(caches, np.concatenate(train), span), held_out_windows), held_out_windows


def without_twins(train: Windows, val: Windows) -> Windows:
    """Leave out the copies of another dataset's held-out episodes. Within a dataset, its split has seen to them."""
    if not all(isinstance(cache, EpisodeCache) for cache in train.caches):
        return train
    holders = {window.fact("contents"): window.cache for window in val.episodes()}
    is_twin = np.array([holders.get(w.fact("contents"), w.cache) is not w.cache for w in train.episodes()], bool)
    if is_twin.any():
        require(not is_twin.all(), "every training episode is a copy of a held-out one: give one of the datasets")
        say(f"{is_twin.sum()} episodes are copies of those that another dataset holds out, and are left out")
    return Windows(train.caches, train.stretches[~is_twin], train.span)


def with_every_frame(cache: EpisodeCache) -> EpisodeCache:
    """The same dataset at the same size, with no frame skipped."""
    require(not cache.by_time, f"{cache.source.name}'s frames are kept by time, not by steps: give --frame_stride")
    return EpisodeCache(cache.source, Namespace(**vars(cache.args) | {"frame_stride": 1}), cache.size).prepare()


def at_every_step(windows: Windows, dense_caches: Sequence[EpisodeCache]) -> Windows:
    """The same stretches in caches `with_every_frame`, where a window can start at any step, not only at a kept one.

    Its frames are then every `stride`-th row of its span, for the stride that all of the windows' own caches have.
    """
    (stride,) = {cache.stride for cache in windows.caches}
    stretches = []
    for dataset, (cache, dense) in enumerate(zip(windows.caches, dense_caches)):
        place_of = {item: episode for episode, item in enumerate(dense.index["item"])}
        for _, episode, first, end in windows.of_dataset(dataset):
            item = cache.index["item"][episode]
            if item in place_of:  # else one of its other frames is damaged, which the cache has said
                stretches.append((dataset, place_of[item], first * stride, (end - 1) * stride + 1))
    require(bool(stretches), "no training episode can be read at every step")
    return Windows(dense_caches, np.array(stretches), (windows.span - 1) * stride + 1)


def median_image(windows: Windows) -> Tensor:
    """Each pixel's median over up to 300 frames from each camera, in [0, 1]: the scene without what moves."""
    spread = Windows(windows.caches, windows.stretches, 1).spread(300)
    frames = np.concatenate([window.cache.frames(window.episode)[window.start] for window in spread])
    return torch.from_numpy(frames).median(0).values / 255


def camera_medians(windows: Windows) -> dict[int, np.ndarray]:
    """The same for each dataset and camera apart, (V, 3, H, W) uint8."""
    medians = {}
    for dataset in np.unique(windows.stretches[:, 0]).tolist():
        spread = Windows(windows.caches, windows.of_dataset(dataset), 1).spread(300)
        frames = np.stack([window.cache.frames(window.episode)[window.start] for window in spread])
        medians[dataset] = torch.from_numpy(frames).median(0).values.numpy()
    return medians


def thinned(items: Any, most: int) -> Any:
    """Every k-th item of a list or an array, so that at most `most` are left."""
    return items[:: len(items) // most + 1]


def episode_actions(
    caches: Sequence[Any], keep: Callable[[Window], bool] = lambda window: True
) -> Iterator[np.ndarray]:
    """The actions (T, actions a frame, A) of every episode, held out or not."""
    for window in Windows(caches, whole_episodes(caches), 2).episodes():
        if keep(window):
            yield window.cache.actions(window.episode)


def training_actions(windows: Windows, keep: Callable[[Window], bool] = lambda window: True) -> list[np.ndarray]:
    """The actions (steps, A) inside each of these windows' stretches, thinned to about 2,000, for statistics."""
    episodes = []
    for window in thinned([window for window in windows.episodes() if keep(window)], 2000):
        actions = window.cache.actions(window.episode)[window.first + 1 : window.end]
        episodes.append(actions.reshape(-1, actions.shape[-1]))
    return episodes


def action_rows(windows: Windows, keep: Callable[[Window], bool] = lambda window: True) -> np.ndarray:
    return np.concatenate(training_actions(windows, keep))


def share_outside(rows: np.ndarray, low: Any, high: Any) -> float:
    """Of actions (rows, A), those with a number that is well outside its range: by a tenth of that range."""
    margin = (np.asarray(high) - low) / 10 + 1e-6
    return float(((rows < low - margin) | (rows > high + margin)).any(1).mean())


# ----------------------------------------------------------------------------------------------------------- batches


def pad_to(array: np.ndarray, *shape: int) -> np.ndarray:
    """Zeros after the last axes, so that datasets with fewer views or actions share a batch with the others."""
    full_shape = array.shape[: array.ndim - len(shape)] + shape
    if full_shape == array.shape:
        return array
    padded = np.zeros(full_shape, array.dtype)
    padded[tuple(slice(size) for size in array.shape)] = array
    return padded


def collate(samples: list[Sample]) -> Batch:
    return {name: torch.from_numpy(np.array([sample[name] for sample in samples])) for name in samples[0]}


def to_device(batch: Batch, device: torch.device) -> Batch:
    if not ranks.is_laptop(device):  # only from pinned memory is a copy sure not to wait for the device
        batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
    return {name: tensor.to(device, non_blocking=device.type != "mps") for name, tensor in batch.items()}


def start_worker(is_exiting: Any, index: int) -> None:
    """Slurm and a terminal signal every process, and the run needs its workers until it has saved."""
    for number in stop_signals():
        signal.signal(number, lambda number, frame: is_exiting.value and os._exit(0))
    end_with(os.getppid())


class Batches(Dataset):
    """This rank's micro-batches for each step, prepared ahead by threads, or with --worker_processes by processes.

    `sample` gets a generator seeded by (seed, step, place in the total batch), and makes every draw with it. So there
    is no loader state to save, and a step's windows do not depend on how ranks and accumulation divide it.
    """

    def __init__(
        self, sample: Callable[[np.random.Generator], Sample], args: Namespace, device: torch.device, start: int
    ) -> None:
        self.sample = sample
        self.args = args
        self.device = device
        self.waited = 0.0  # seconds that the last step lost to its batches
        wanted = getattr(args, "worker_processes", False)
        self.forks = bool(args.num_workers) and (not ranks.is_laptop(device) if wanted is None else wanted)
        self.ahead = (self.from_processes if self.forks else self.from_threads)(itertools.count(start))

    def make(self, step: int, micro: int = 0) -> Batch:
        first = (micro * ranks.size() + ranks.rank()) * self.args.batch_size
        places = range(first, first + self.args.batch_size)
        return collate([self.sample(np.random.default_rng([self.args.seed, step, place])) for place in places])

    def __getitem__(self, step: int) -> tuple[list[Batch], float] | InputError:
        """With the seconds that it took from the training loop, if it had to share this process's lock and cores."""
        began = time.thread_time()
        try:
            micro_batches = [self.make(step, micro) for micro in range(self.args.grad_accum)]
        except InputError as error:
            return error  # a DataLoader would bury its message in a traceback
        return micro_batches, 0.0 if self.forks else time.thread_time() - began

    def from_processes(self, steps: Iterator[int]) -> Generator[Any, None, None]:
        is_exiting = RawValue(
            "b"
        )  # set just before Python ends its child processes, with a SIGTERM that they must obey
        Finalize(None, setattr, (is_exiting, "value", True), exitpriority=0)
        yield from DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=self.args.num_workers,
            pin_memory=not ranks.is_laptop(self.device),
            worker_init_fn=partial(start_worker, is_exiting),
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )

    def from_threads(self, steps: Iterator[int]) -> Generator[Any, None, None]:
        with ThreadPoolExecutor(max(1, self.args.num_workers)) as pool:
            futures: deque[Future[Any]] = deque()
            for step in steps:
                futures.append(pool.submit(self.__getitem__, step))
                if len(futures) > 2 * self.args.num_workers:
                    yield futures.popleft().result()

    def example(self) -> Batch:
        return to_device(self.make(0), self.device)

    def __next__(self) -> list[Batch]:
        began = time.perf_counter()
        result = next(self.ahead)
        if isinstance(result, InputError):
            raise result
        made, taken = result
        micro_batches = [to_device(batch, self.device) for batch in made]
        self.waited = max(time.perf_counter() - began, taken)
        return micro_batches

    def close(self) -> None:
        self.ahead.close()


def eval_batches(
    windows: list[Window], sample: Callable[[Window, np.random.Generator], Sample], size: int, device: torch.device
) -> Iterator[tuple[list[Window], Batch]]:
    """This rank's share of an evaluation. Windows and draws are fixed, so that two evaluations compare."""
    for start in ranks.share(range(0, len(windows), size)):
        chosen = windows[start : start + size]
        samples = [sample(window, np.random.default_rng(place)) for place, window in enumerate(chosen, start)]
        yield chosen, to_device(collate(samples), device)


if __name__ == "__main__":
    from sources import commands

    run_main(commands.main)
