"""A held-out episode, replayed in a world model from its first frame alone, and scored at each horizon."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parts.ctrlworld import Simulator
from parts.trials.starts import Start
from sources import World
from support import metrics, video
from support.dino import Dino

LATENTS_AT_ONCE = 16  # which bounds the memory of a long episode
Scores = dict[str, float]
Guesses = dict[str, Tensor]  # frames (V, 3, H, W) in [0, 1], by their scores' suffixes


@dataclass
class Replay:
    start: Start
    by_horizon: list[Scores]  # from one frame ahead to the episode's end


def nearest_frames(model: Simulator, start: Tensor, actions: np.ndarray, first_actions: Any = None) -> Tensor | None:
    """The baseline of `Drawer.nearest_by_action`, for one episode's raw actions. It needs the reference frames."""
    drawer = model.trained.drawer
    if not drawer.kept:
        return None
    robot = model.robot
    first = None if first_actions is None else robot.scaled(first_actions)
    embodiments = torch.tensor([robot.embodiment["id"]])
    return drawer.nearest_by_action(
        robot.scaled(actions), start[None, None].to(drawer.codec.device), embodiments, first
    )


def guessed_frames(model: Simulator, start: Start) -> Iterator[tuple[Guesses, Guesses]]:
    """For each frame after the first: the guesses for PSNR, and those for perceptual scores."""
    start.reset(model, start.instruction)
    actions = start.actions()
    actions = actions[: len(actions) - len(actions) % model.actions_per_latent]
    at_once = LATENTS_AT_ONCE * model.actions_per_latent
    first = torch.tensor(start.frames(0)) / 255
    for begin in range(0, len(actions), at_once):
        some = actions[None, begin : begin + at_once]
        mean = nearest_frames(model, first, some, actions[None, : model.actions_per_latent])
        nearest = nearest_frames(model, first, some)
        for index, predicted in enumerate(model.step(some)[0].cpu()):
            latent = index // model.trained.codec.time_factor
            guesses = {"": predicted / 255, "_copy": first}
            sharp_guesses = dict(guesses)
            if mean is not None and nearest is not None:
                guesses["_nearest"] = mean[0, latent].cpu()
                sharp_guesses["_nearest"] = nearest[0, latent].cpu()
            yield guesses, sharp_guesses


@torch.no_grad()
def looks(truth: Tensor, guesses: Guesses, dino: Dino | None, lpips: metrics.LPIPS | None) -> Scores:
    scores: Scores = {}
    if dino:
        moving = dino.moving(truth, guesses["_copy"])
        distances = dino.distances(truth, guesses)
        scores |= {f"dino{suffix}": own.mean().item() for suffix, own in distances.items()}
        scores |= {
            f"dino_moving{suffix}": own[moving].mean().item() for suffix, own in distances.items() if moving.any()
        }
    if lpips:
        scores |= {f"lpips{suffix}": lpips(guess, truth).mean().item() for suffix, guess in guesses.items()}
    return scores


def picture(truth: Tensor, predicted: Tensor) -> np.ndarray:
    """One frame of a video: the true views (V, 3, H, W) above the predicted ones."""
    tiles = video.to_uint8(torch.stack([truth, predicted]))
    return video.labelled(video.grid(tiles), [["truth"], ["prediction"]])


def replay(
    model: Simulator,
    start: Start,
    dino: Dino | None = None,
    lpips: metrics.LPIPS | None = None,
    add_frame: Callable[[np.ndarray], None] | None = None,
) -> Replay:
    """`add_frame` gets each frame of its video as it is made."""
    window = start.window
    source = window.cache.source
    by_horizon = []
    if add_frame:
        first = torch.tensor(start.frames(0))
        add_frame(picture(first, first))
    for horizon, (guesses, sharp_guesses) in enumerate(guessed_frames(model, start), 1):
        truth = torch.tensor(start.frames(horizon)) / 255
        scores = {
            f"mse{suffix}": metrics.squared_error(guess, truth).mean().item() for suffix, guess in guesses.items()
        }
        if horizon % 4 == 0:  # these are slow
            scores |= looks(truth, sharp_guesses, dino, lpips)
        if isinstance(source, World) and source.has_measures:
            views = guesses[""].mul(255).round().byte().numpy()
            scores |= source.measure(views, window.cache.state(window.episode)[window.start + horizon])
        by_horizon.append(scores)
        if add_frame:
            add_frame(picture(truth, guesses[""]))
    return Replay(start, by_horizon)


def summed_up(scores: list[Scores], source: Any) -> Scores:
    """PSNR is that of the mean squared error. The rest are means, except what a world wants the median of."""
    result = {}
    for name in dict.fromkeys(name for item in scores for name in item):
        values = [item[name] for item in scores if name in item]
        if name.startswith("mse"):
            result[name.replace("mse", "psnr")] = metrics.psnr(statistics.fmean(values))
        elif name in getattr(source, "medians", ()):
            result[name] = statistics.median(values)
        else:
            result[name] = statistics.fmean(values)
    return result


def horizon_rows(name: str, replays: list[Replay]) -> list[dict[str, Any]]:
    """A horizon counts every episode that lasts so long, and its row says how many those are."""
    cache = replays[0].start.window.cache
    rows = []
    for index in range(max(len(item.by_horizon) for item in replays)):
        scores = [item.by_horizon[index] for item in replays if index < len(item.by_horizon)]
        seconds = (index + 1) * cache.stride / cache.source.fps
        row = {"dataset": name, "frames": index + 1, "seconds": seconds, "episodes": len(scores)}
        rows.append(row | summed_up(scores, cache.source))
    return rows


def score_table(name: str, replays: list[Replay]) -> str:
    """A line for each score: at the powers of four, at the last horizon, and over whole episodes."""
    rows = horizon_rows(name, replays)
    every_frame = [scores for item in replays for scores in item.by_horizon]
    whole = summed_up(every_frame, replays[0].start.window.cache.source)
    shown = [row for row in rows if row["frames"] in (1, 4, 16, 64, 256) or row is rows[-1]]
    lines = [name]
    for key in ["frames", "seconds", "episodes", *whole]:
        cells = [f"{row[key]:.4g}" if key in row else "" for row in [*shown, whole]]
        if key == "frames":
            cells[-1] = "all"
        lines.append(f"{key:<20}" + "".join(cell.rjust(9) for cell in cells).rstrip())
    return "\n".join(lines)
