"""The tokenizer's episodes by task and domain, as mmbench2 weighs and reports them."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

import data
from support import metrics
from support.errors import require
from support.flags import Args
from support.logger import say, some_of
from support.run import Run

# mmbench2's tasks are named PREFIX-TASK, and it reports scores by domain.
DOMAINS = {
    "mw": "metaworld",
    "ms": "maniskill",
    "mujoco": "mujoco",
    "bipedal": "box2d",
    "lunarlander": "box2d",
    "rd": "robodesk",
    "og": "ogbench",
    "pygame": "pygame",
    "atari": "atari",
}


def task_of(window: data.Window) -> str:
    return window.fact("task") or window.cache.source.name


def domain_of(window: data.Window) -> str:
    prefix, dash, _ = task_of(window).partition("-")
    return DOMAINS[prefix] if dash and prefix in DOMAINS else window.cache.source.name


def task_shares(tasks: set[str], args: Args) -> dict[str, float]:
    shares = dict.fromkeys(tasks, 1.0)
    if args.task_weighting != "targeted":
        return shares
    wanted: set[str] = set()
    for text in args.targeted_tasks:
        wanted.update([text] if text in tasks else text.split(","))
    require(wanted & tasks, f"none of --targeted_tasks is in the training data, which has {some_of(sorted(tasks))}")
    if wanted - tasks:
        say(f"--targeted_tasks that are not in the training data: {', '.join(sorted(wanted - tasks))}")
    targeted = wanted & tasks
    others = tasks - wanted
    if others:
        shares.update(dict.fromkeys(targeted, args.targeted_alpha / len(targeted)))
        shares.update(dict.fromkeys(others, (1 - args.targeted_alpha) / len(others)))
    return shares


def weigh_tasks(windows: data.Windows, args: Args) -> None:
    """Give each task its share of the draws. Within a task, every window is as likely as any other."""
    tasks = [task_of(window) for window in windows.episodes()]
    sizes: Counter[str] = Counter()
    for task, count in zip(tasks, windows.counts):
        sizes[task] += count
    shares = task_shares(set(tasks), args)
    windows.weigh(windows.counts * np.array([shares[task] / sizes[task] for task in tasks]))


class Episodes:
    """The windows to train on, the held-out ones, and those of unseen tasks."""

    def __init__(self, args: Args, run: Run, sources: list[Any]) -> None:
        def cached(sources: list[Any]) -> list[Any]:
            return [data.EpisodeCache(source, args, (args.height, args.width)).prepare() for source in sources]

        def whole(caches: list[Any]) -> data.Windows:
            return data.Windows(caches, data.whole_episodes(caches), args.seq_len)

        val_sources = data.open_sources(args, args.val_data_dir)
        self.unseen = whole(cached(data.open_sources(args, args.val_unseen_data_dir)))
        self.val = whole(cached(val_sources))
        caches = cached(sources)
        run.caches_are_ready(caches)
        if val_sources:
            self.train = data.without_twins(whole(caches), self.val)
        else:
            self.train, self.val = data.split(caches, args.seq_len)
        problem = f"no episode to train on, or to validate on, has --seq_len {args.seq_len} frames"
        require(len(self.train) and len(self.val), problem)
        if args.task_weighting != "valid_starts":
            weigh_tasks(self.train, args)
        self.domains = sorted({domain_of(window) for window in self.train.episodes()})

    def domain_number(self, window: data.Window) -> int:
        return self.domains.index(domain_of(window))

    def errors_by_domain(self, errors: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        """Statistics of each clip's error, whose means over ranks `with_psnr` turns into dB."""
        stats = {}
        for number in range(len(self.domains)):
            stats[f"error/{number}"] = (errors * (numbers == number)).mean()
            stats[f"share/{number}"] = (numbers == number).float().mean()
        return stats

    def with_psnr(self, row: dict[str, float]) -> dict[str, float]:
        row = dict(row)
        total = 0.0
        for number, name in enumerate(self.domains):
            error = row.pop(f"error/{number}")
            share = row.pop(f"share/{number}")
            total += error
            if share:
                row[f"domain/{name}/psnr"] = metrics.psnr(error / share)
        return row | {"psnr": metrics.psnr(total)}
