"""The tokenizer's held-out scores, each beside its baselines, and its pictures."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from parts.tokenizer.tasks import Episodes, domain_of, task_of
from support import metrics, ranks, video
from support.dino import dino_for_training
from support.errors import require
from support.flags import Args
from support.logger import say

ReadClip = Callable[[data.Window, np.random.Generator], data.Sample]


def open_lpips(args: Args, device: torch.device) -> nn.Module | None:
    """Without a backbone, a preset goes on without the term, and a request for it is refused."""
    side = min(args.height, args.width)
    lpips = metrics.find_lpips(args.lpips_net, args.lpips_weights, side, download=args.lpips_weight > 0)
    if not isinstance(lpips, str):
        return lpips.to(device)
    if args.lpips_weight:
        require("lpips_weight" not in args.given or args.eval_only, f"--lpips_weight cannot be honoured. {lpips}")
        say(f"WARNING: training without LPIPS. {lpips}")
        args.lpips_weight = 0.0
    return None


def mean_image(train: data.Windows) -> Tensor:
    """The mean of up to 2,000 frames from each camera, spread over the training set."""
    total = 0.0
    count = 0
    for window in data.Windows(train.caches, train.stretches, 1).spread(2000):
        views = window.cache.frames(window.episode)[window.start]
        total += views.sum(0, dtype=np.float64)
        count += len(views)
    return torch.tensor(total / count / 255, dtype=torch.float32)


def downsampled(clips: Tensor, args: Args) -> Tensor:
    """Frames shrunk to as many numbers as their latents, and enlarged again."""
    scale = min(1, math.sqrt(args.n_latents * args.d_bottleneck / (3 * args.height * args.width)))
    size = max(1, round(args.height * scale)), max(1, round(args.width * scale))
    small = F.interpolate(clips.flatten(0, 1), size, mode="bilinear", antialias=True)
    return F.interpolate(small, clips.shape[-2:], mode="bicubic").clamp(0, 1).view_as(clips)


def spread_over_tasks(windows: data.Windows, count: int) -> list[data.Window]:
    tasks = np.array([task_of(window) for window in windows.episodes()])
    names = np.unique(tasks)
    chosen = []
    for name in names:
        own = data.Windows(windows.caches, windows.stretches[tasks == name], windows.span)
        chosen += own.spread(max(4, count // len(names)))
    return chosen


class Evaluator:
    def __init__(
        self, args: Args, episodes: Episodes, read: ReadClip, lpips: nn.Module | None, device: torch.device
    ) -> None:
        self.args = args
        self.episodes = episodes
        self.read = read
        self.lpips = lpips
        self.device = device
        self.mean = mean_image(episodes.train).to(device)
        self.dino = dino_for_training(args.dino, (args.height, args.width), args.smoke, device)
        sample = data.Windows(episodes.train.caches, episodes.train.stretches, 1).spread(500)
        self.known = torch.tensor(np.concatenate([w.cache.frames(w.episode)[w.start] for w in sample]))

    def nearest(self, clips: Tensor, count: int) -> Tensor:
        """For each frame, a weighted mean of those with the nearest pixels in a sample of the training frames."""
        distances = torch.cdist(self.thumbnails(255 * clips.flatten(0, 1).cpu()), self.known_thumbnails)
        distances, rows = distances.topk(min(count, len(self.known)), largest=False)
        weights = metrics.nearest_weights(distances)
        means = [torch.tensordot(own, self.known[some].float(), 1) for own, some in zip(weights, rows)]
        return torch.stack(means).to(self.device).view_as(clips) / 255

    @staticmethod
    def thumbnails(frames: Tensor) -> Tensor:
        return torch.cat([F.adaptive_avg_pool2d(part.float(), 32).flatten(1) for part in frames.split(64)])

    @cached_property
    def known_thumbnails(self) -> Tensor:
        return self.thumbnails(self.known)

    @torch.no_grad()
    def scores(self, model: Any) -> dict[str, float]:
        """Unmasked reconstructions of held-out clips, beside the mean image and plain downsampling."""
        args = self.args
        scores = metrics.Averages()
        count = args.eval_batches * args.batch_size
        batches = partial(data.eval_batches, sample=self.read, size=args.batch_size, device=self.device)

        def rebuild(clips: Tensor) -> Tensor:
            with ranks.autocast(self.device, args.precision):
                return model.decode(model.encode(clips)).float()

        for windows, batch in batches(self.episodes.val.spread(count)):
            truth = batch["clip"] / 255
            rebuilt = rebuild(batch["clip"])
            errors = metrics.squared_error(rebuilt, truth)
            guesses = {"": rebuilt, "_mean_image": self.mean, "_downsampled": downsampled(truth, args)}
            guesses["_nearest"] = self.nearest(truth, metrics.NEAREST)
            if self.dino:  # on one frame of a batch, since it is slow
                firsts = {suffix: guesses[suffix][0, :1] for suffix in ("", "_downsampled")}
                firsts["_nearest"] = self.nearest(truth[:1, :1], 1)[0]
                for suffix, distances in self.dino.distances(truth[0, :1], firsts).items():
                    scores.add(f"dino{suffix}", distances, windows[0].key)
            for suffix, guess in guesses.items():
                for window, own in zip(windows, metrics.squared_error(guess, truth)):
                    scores.add_psnr(f"psnr{suffix}", own, window.key)
            scores.add("mse", errors)
            scores.add("ssim", metrics.ssim(rebuilt, truth))
            if self.lpips is not None:
                scores.add("lpips", self.lpips(rebuilt.flatten(0, 1), truth.flatten(0, 1)))
            for window, error in zip(windows, errors):
                scores.add_psnr(f"domain/{domain_of(window)}/psnr", error)

        for windows, batch in batches(spread_over_tasks(self.episodes.unseen, count)):
            errors = metrics.squared_error(rebuild(batch["clip"]), batch["clip"] / 255)
            scores.add_psnr("unseen/psnr", errors)
            for window, error in zip(windows, errors):
                scores.add_psnr(f"unseen/{task_of(window)}/psnr", error)
        return scores.result() | ({"lpips_in_loss": 1.0} if args.lpips_weight else {})

    @torch.no_grad()
    def picture(self, model: Any, windows: data.Windows, masking: bool) -> np.ndarray:
        rng = np.random.default_rng(0)
        samples = [self.read(window, rng) for window in windows.spread(self.args.viz_max_items)]
        batch = data.to_device(data.collate(samples), self.device)
        target = model.patchify(batch["clip"])
        rebuilt, _ = model(target, batch["masked"] if masking else None)
        rows = {"truth": target}
        if masking:
            masked = batch["masked"][..., None]
            rows |= {"masked": target * ~masked, "filled in": torch.where(masked, rebuilt, target)}
        rows["reconstruction"] = rebuilt
        tiles = torch.stack([model.unpatchify(row)[:, : self.args.viz_max_T].flatten(0, 1) for row in rows.values()])
        return video.labelled(video.grid(video.to_uint8(tiles)), [[label] for label in rows])
