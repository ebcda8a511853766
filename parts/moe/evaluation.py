"""The physics model's held-out scores, each beside its baselines, its video, and the scenes of --prompt."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
from model import IGNORE
from parts.moe.inputs import Encoding
from parts.moe.relative import SENTENCE, RelativeEncoding
from sources import Scene, draw_scene, frame_lines, geometry, parse_scene
from support import metrics, ranks, video
from support.errors import InputError, require
from support.flags import Args
from support.logger import say
from support.run import Run
from support.storage.files import open_input, slug, write_text


def variation(load: Tensor) -> Tensor:
    """The coefficient of variation of the experts' load, as a mean over layers."""
    return (load.std(1, correction=0) / load.mean(1)).mean()


def draw_frames(scene: Scene, generated: np.ndarray, truth: np.ndarray | None = None) -> np.ndarray:
    truths: Any = itertools.repeat(None) if truth is None else truth
    return np.stack([draw_scene(scene, state, true_state) for state, true_state in zip(generated, truths)])


def start_and_future(window: data.Window, count: int) -> tuple[Scene, np.ndarray]:
    """A scene up to the window's first frame, and its `count` true states after that."""
    scene = window.cache.scene(window.episode)
    known = window.start + 1
    return dataclasses.replace(scene, states=scene.states[:known]), scene.states[known : known + count]


def baselines(scene: Scene, count: int) -> dict[str, np.ndarray]:
    """Positions (count, objects, 2). Ballistic steps as pymunk does, so it is exact in free flight."""
    position = scene.states[-1, :, :2]
    velocity = scene.states[-1, :, 2:4]
    k = np.arange(1, count + 1)[:, None, None]
    linear = position + velocity * k * scene.timestep
    return {
        "_copy": np.broadcast_to(position, linear.shape).astype(linear.dtype),
        "_linear": linear,
        "_ballistic": linear + scene.gravity * scene.timestep**2 * k * (k - 1) / 2,
    }


def longest_runs(windows: data.Windows, count: int) -> data.Windows:
    """Windows of a start and `count` frames more, or as many as the longest scene has."""
    count = min(count, int(windows.counts.max(initial=1)))
    return data.Windows(windows.caches, windows.stretches, count + 1)


def errors_px(guess: np.ndarray, future: np.ndarray) -> Tensor:
    """For each frame, the mean over the objects."""
    return torch.tensor(np.linalg.norm(guess[..., :2] - future[..., :2], axis=-1).mean(1))


@dataclasses.dataclass
class Evaluator:
    args: Args
    encoding: Encoding
    read: Callable[[data.Window, np.random.Generator], data.Sample]
    as_tokens: Callable[[data.Batch], data.Batch]
    generate: Callable[..., list[np.ndarray]]
    device: torch.device

    def continued(self, model: Any, scenes: list[Scene], count: int) -> list[np.ndarray]:
        with ranks.autocast(self.device, self.args.precision):
            return self.generate(model, self.encoding, scenes, count, self.args.seq_len)

    def rollouts(
        self, model: Any, windows: data.Windows, count: int, number: int
    ) -> Iterator[tuple[data.Window, Scene, np.ndarray, dict[str, np.ndarray]]]:
        """For this rank's share of `number` starts: the true future, and by their suffixes the guesses at it."""
        starts = longest_runs(windows, count)
        count = starts.span - 1
        mine = ranks.share(starts.spread(2 if self.args.smoke else number))
        for first in range(0, len(mine), 256):
            some = mine[first : first + 256]
            pairs = [start_and_future(window, count) for window in some]
            generated = self.continued(model, [scene for scene, _ in pairs], count)
            for window, (scene, future), states in zip(some, pairs, generated):
                guesses = {"": states}
                for suffix, positions in baselines(scene, count).items():
                    unchanged = np.broadcast_to(scene.states[-1, :, 2:], future[..., 2:].shape)
                    guesses[suffix] = np.concatenate([positions, unchanged], -1)
                yield window, scene, future, guesses

    def score_rollouts(self, scores: metrics.Averages, prefix: str, model: Any, windows: data.Windows) -> None:
        number = 32 * self.args.eval_batches  # not by --batch_size, so that all encodings meet the same starts
        for window, scene, future, guesses in self.rollouts(model, windows, self.args.horizon, number):
            for suffix, guess in guesses.items():
                errors = errors_px(guess, future)
                scores.add(f"{prefix}error_px{suffix}", errors.mean(), window.key)
                scores.add(f"type/{scene.kind}/error_px{suffix}", errors.mean())
                for ahead, error in enumerate([] if prefix else errors, 1):
                    scores.add(f"horizon/{ahead}/error_px{suffix}", error)

    def score_long_rollouts(self, scores: metrics.Averages, prefix: str, model: Any, windows: data.Windows) -> None:
        """Four times the frames, from a quarter of the starts."""
        number = 8 * self.args.eval_batches
        for window, scene, future, guesses in self.rollouts(model, windows, 4 * self.args.horizon, number):
            for suffix, guess in guesses.items():
                errors = errors_px(guess, future)
                scores.add(f"{prefix}error_px{suffix}", errors.mean(), window.key)
                scores.add(f"{prefix}last_error_px{suffix}", errors[-1], window.key)
            del guesses["_copy"]  # what does not move passes through nothing
            for suffix, guess in (guesses | {"_truth": future}).items():
                passes = geometry.passes_through(scene, np.concatenate([scene.states[-1:], guess]))
                scores.add(f"{prefix}pass_through{suffix}", torch.tensor(passes.mean()), window.key)

    def score_loss(self, scores: metrics.Averages, prefix: str, model: Any, windows: data.Windows) -> Tensor:
        """Returns the experts' load on this rank, (layers, E)."""
        args = self.args
        load = torch.zeros(len(model.experts), args.n_experts)
        chosen = windows.spread(args.eval_batches * args.batch_size)
        for _, batch in data.eval_batches(chosen, self.read, args.batch_size, self.device):
            batch = self.as_tokens(batch)
            with ranks.autocast(self.device, args.precision):
                total, _, picked = model(batch["ids"], batch["values"], batch["targets"])
            targets = int((batch["targets"] != IGNORE).sum())
            scores.add(f"{prefix}loss", (total / targets).expand(targets))
            load += (picked * batch["real"].view(1, -1, 1)).sum(1).cpu()
        return load

    @torch.no_grad()
    def scores(self, model: Any, val: data.Windows, unseen: data.Windows) -> dict[str, float]:
        averages = metrics.Averages()
        loads = []
        for prefix, windows in {"": val, "unseen/": unseen}.items():
            self.score_rollouts(averages, prefix, model, windows)
            self.score_long_rollouts(averages, f"{prefix}long/", model, windows)
            loads.append(self.score_loss(averages, prefix, model, windows))
        scores = averages.result()
        load = torch.stack(ranks.gather(loads[0])).sum(0)
        scores["router_cv"] = variation(load).item()
        scores["least_expert_share"] = (load / load.sum(1, keepdim=True)).min().item()
        return metrics.headlines_first(scores)

    def video(self, model: Any, val: data.Windows) -> np.ndarray:
        """Four held-out scenes from their starts."""
        starts = longest_runs(val, 3 * self.args.horizon)
        count = starts.span - 1
        pairs = [start_and_future(window, count) for window in itertools.islice(itertools.cycle(starts.episodes()), 4)]
        generated = self.continued(model, [scene for scene, _ in pairs], count)
        clips = [draw_frames(scene, states, future) for (scene, future), states in zip(pairs, generated)]
        return video.labelled(video.side_by_side(np.stack(clips, 1)), [["filled: the truth; outlines: the model"]])

    def continue_prompts(self, model: Any, run: Run) -> None:
        """Write each scene of --prompt with its next frames, as JSON Lines and as a video."""
        args = self.args
        files = []
        for path in map(Path, args.prompt):
            files += sorted(path.rglob("[!.]*.[jJ][sS][oO][nN][lL]")) if path.is_dir() else [path]
        names = [slug(file.stem) for file in files]
        problems = []
        for index, (file, name) in enumerate(zip(files, names)):
            try:
                with open_input(file) as opened:
                    scene, header, last_frame = parse_scene(opened, str(file))
                needed = SENTENCE if isinstance(self.encoding, RelativeEncoding) else sum(self.encoding.cost(scene))
                require(
                    needed <= args.seq_len, f"{file} has {len(scene.objects)} objects, and needs --seq_len {needed}"
                )
            except InputError as error:
                problems.append(str(error))
                continue
            [states] = self.continued(model, [scene], args.prompt_frames)
            if names.count(name) > 1:
                name = f"{name}-{index}"
            first_frame = last_frame + 1 - len(scene.states)
            lines = [json.dumps(header), *frame_lines(header, np.concatenate([scene.states, states]), first_frame)]
            written = run.folder.path / "samples" / f"{name}.jsonl"
            write_text(written, "\n".join(lines) + "\n")
            run.sample(name, partial(draw_frames, scene, states), fps=30)
            say(f"continued {file}: {written}")
        require(len(problems) < len(files), "; ".join(problems) or f"--prompt {args.prompt[0]} has no .jsonl files")
        for problem in problems:
            say(f"skipped: {problem}")
