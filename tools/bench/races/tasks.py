"""What the sides of a race share: the episodes that they train on, and the code that scores them."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import train_ctrlworld
import train_jepa
import train_tokenizer
from parts.jepa import evaluation
from sources import Environment
from sources.worlds.environment import State
from support import hardware, metrics, video
from support.errors import require, run_main
from support.files import to_json, write_text
from tools.bench import worker
from tools.bench.ours import flags_of
from tools.pusht import PushT

Imagine = Callable[[Tensor, Tensor], Tensor]  # a frame (B, 3, H, W) and actions (B, T, A) → frames (B, T, 3, H, W)
Control = Callable[[Sequence[tuple[State, State]], int], list[list[State]]]  # starts and goals, and a seed → paths


def cache_of(args: Any, size: tuple[int, int]) -> data.EpisodeCache:
    """The dataset's first camera."""
    (source,) = data.open_sources(args, args.data, needs=("video", "actions"))
    source.cameras = source.cameras[:1]
    return data.EpisodeCache(source, args, size).prepare()


class Clips(torch.utils.data.Dataset):
    """Windows for a peer's DataLoader. `read` takes a window, and returns what the peer's trainer expects."""

    def __init__(self, episodes: data.Windows, span: int, read: Callable[[data.Window], Any]) -> None:
        self.windows = data.Windows(episodes.caches, episodes.stretches, span)
        self.read = read
        self.ends = self.windows.counts.cumsum()

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Any:
        stretch = int(self.ends.searchsorted(index, side="right"))
        offset = int(index - self.ends[stretch] + self.windows.counts[stretch])
        return self.read(self.windows.window(stretch, offset))


class Rollouts:
    """From one held-out frame and the recorded actions, the next 16 frames. The score is their PSNR.

    The trivial score is the better of copying the first frame and showing the training set's mean picture.
    """

    frames = 16

    def __init__(self, bench: Namespace) -> None:
        args = flags_of(train_ctrlworld, bench, "--data", bench.data)
        codec = flags_of(train_tokenizer, bench)
        self.size = codec.height, codec.width
        self.cache = cache_of(args, self.size)
        self.count = bench.test_cases
        self.train, val = data.split([self.cache], 2)
        self.val = data.Windows(val.caches, val.stretches, self.frames + 1)
        require(len(self.val), f"no held-out episode of {bench.data} has the {self.frames + 1} frames of a rollout")

    def score(self, imagine: Imagine, picture: Path | None = None) -> dict[str, float]:
        """Frames are uint8 on the way in, and in [0, 1] on the way out. The picture has the truth above each guess."""
        averages = metrics.Averages()
        shown = []
        frames = [window.cache.frames(window.episode)[window.start, 0] for window in self.train.spread(2000)]
        mean_picture = torch.tensor(np.mean(frames, 0) / 255, dtype=torch.float32)

        def read(window: data.Window, rng: np.random.Generator) -> data.Sample:
            return train_jepa.read_window(self.frames + 1, window, rng)

        for _, batch in data.eval_batches(self.val.spread(self.count), read, 20, torch.device("cpu")):
            truth = batch["pixels"] / 255
            imagined = imagine(batch["pixels"][:, 0], batch["actions"]).float().cpu().clamp(0, 1)
            averages.add_psnr("score", metrics.squared_error(imagined, truth[:, 1:]))
            averages.add_psnr("copy", metrics.squared_error(truth[:, :1], truth[:, 1:]))
            averages.add_psnr("mean", metrics.squared_error(mean_picture, truth[:, 1:]))
            shown += [truth[0, ::2], torch.cat([truth[0, :1], imagined[0, 1::2]])]
        if picture:
            video.write_png(picture, video.grid(video.to_uint8(torch.stack(shown))))
        psnr = averages.result()
        return {"score": psnr["score"], "trivial": max(psnr["copy"], psnr["mean"])}


class Goals:
    """From a held-out state to the picture of the one 25 steps later, within 50. The score is the share reached."""

    def __init__(self, bench: Namespace) -> None:
        self.args = flags_of(train_jepa, bench, "--data", bench.data, f"--eval_episodes={bench.test_cases}")
        cache = cache_of(self.args, (self.args.height, self.args.width))
        self.is_pusht = not isinstance(cache.source, Environment)
        self.world = cache.source if isinstance(cache.source, Environment) else PushT(with_pusher=False)
        _, val = data.split([cache], 2)
        self.pairs = evaluation.goal_pairs(val, self.world, self.args, hard=False)
        require(self.pairs, f"no held-out episode of {bench.data} has a goal to plan for")

    def score(self, control: Control) -> dict[str, float]:
        began = time.perf_counter()
        paths = []
        for first in range(0, len(self.pairs), 10):
            paths += control(self.pairs[first : first + 10], first)
        seconds = time.perf_counter() - began
        budget = self.args.budget
        reached = []
        by_chance = []
        for index, (path, (start, goal)) in enumerate(zip(paths, self.pairs)):
            reached.append(self.world.reached(path[-1], goal))
            by_chance.append(evaluation.reaches_by_chance(self.world, start, goal, budget, index))
        return {
            "score": float(np.mean(reached)),
            "trivial": float(np.mean(by_chance)),
            "seconds_a_goal": seconds / len(paths),
        }


def trial_seconds(bench: Namespace) -> float:
    """For each of a peer's rates. A few seconds would favour those that start fast and then collapse."""
    return min(30, bench.seconds / 6)


class Stopwatch:
    """It runs inside `with`, so that set-up and scoring are off the clock."""

    def __init__(self, bench: Namespace) -> None:
        self.bench = bench
        self.seconds = 0.0

    def __enter__(self) -> None:
        worker.synchronize(self.bench)
        self.began = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        worker.synchronize(self.bench)
        self.seconds += time.perf_counter() - self.began


def serve(side: Callable[[Namespace], dict[str, Any]]) -> None:
    """Run a side under the settings on the command line, with our allocator and threads, and write its result."""

    def main() -> None:
        bench = Namespace(**json.loads(sys.argv[1]))
        hardware.set_up(bench)
        write_text(Path(bench.folder, "result.json"), to_json(side(bench), indent=2))

    run_main(main)
