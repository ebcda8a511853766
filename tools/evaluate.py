"""Replay every held-out episode in a world model, from its first frame alone, and score each horizon beside copying.

bash run.sh evaluate [RUN] [--videos]

It writes horizons.csv, with a row for each dataset and horizon, and episodes.csv, with a row for each episode.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sources import World
from support import checkpoints, flags, logger, metrics, video
from support.dino import DINO, Dino, find_dino
from support.errors import run_main
from support.files import make_folder, slug, write_csv
from tools.scores import say_chosen
from tools.starts import Start, add_model_flags, open_run, require_recordings, results_folder
from train_ctrlworld import WorldModel

LATENTS_AT_ONCE = 16  # which bounds the memory of a long episode
Scores = dict[str, float]
Guesses = dict[str, Tensor]  # frames (V, 3, H, W) in [0, 1], by their scores' suffixes


@dataclass
class Replay:
    start: Start
    by_horizon: list[Scores]  # from one frame ahead to the episode's end
    novelty: float  # at its worst frame. NaN for a model that has none


def guessed_frames(model: WorldModel, start: Start) -> Iterator[tuple[Guesses, Guesses, float]]:
    """For each frame after the first: the guesses for PSNR, those for perceptual scores, and the novelty."""
    start.reset(model, start.instruction)
    actions = start.actions()
    actions = actions[: len(actions) - len(actions) % model.actions_per_latent]
    at_once = LATENTS_AT_ONCE * model.actions_per_latent
    first = torch.tensor(start.frames(0)) / 255
    for begin in range(0, len(actions), at_once):
        some = actions[None, begin : begin + at_once]
        mean = model.nearest_frames(some, actions[None, : model.actions_per_latent])
        nearest = model.nearest_frames(some)
        for index, predicted in enumerate(model.step(some)[0].cpu()):
            latent = index // model.codec.time_factor
            novelty = float(model.outcomes["novelty"][0, latent]) if model.knows_its_ground else nan
            guesses = {"": predicted / 255, "_copy": first}
            sharp_guesses = dict(guesses)
            if mean is not None and nearest is not None:
                guesses["_nearest"] = mean[0, latent].cpu()
                sharp_guesses["_nearest"] = nearest[0, latent].cpu()
            yield guesses, sharp_guesses, novelty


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


def picture(truth: Tensor, predicted: Tensor, is_guess: bool) -> np.ndarray:
    """One frame of a video: the true views (V, 3, H, W) above the predicted ones."""
    tiles = video.to_uint8(torch.stack([truth, predicted]))
    labelled = video.labelled(video.grid(tiles), [["truth"], ["prediction"]])
    return video.with_guesses_marked(labelled[None], [True], rows=2)[0] if is_guess else labelled


def replay(
    model: WorldModel,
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
        add_frame(picture(first, first, is_guess=False))
    worst = 0.0 if model.knows_its_ground else nan  # novelty, so far
    for horizon, (guesses, sharp_guesses, novelty) in enumerate(guessed_frames(model, start), 1):
        worst = max(worst, novelty)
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
            add_frame(picture(truth, guesses[""], is_guess=worst > 1))
    return Replay(start, by_horizon, worst)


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


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh evaluate")
    add_model_flags(parser)
    parser.add_argument("--out", type=flags.path, help="folder for the results; by default replay/ in the run")
    parser.add_argument("--videos", action=flags.Switch, help="write a video of each episode")
    parser.add_argument("--dino", type=flags.folder_or_name, default=DINO, help="or none")
    parser.add_argument("--lpips_weights", type=flags.path, help="AlexNet's ImageNet weights, to score LPIPS")
    args = parser.parse_args()
    checkpoint, model, starts = open_run(args.run, args.device, args.script, 0, args.data, args.cache, args.size)
    require_recordings(starts, "scoring a replay")
    folder = Path(args.out or results_folder(checkpoint, "replay"))
    make_folder(folder, "--out")
    dino = find_dino(args.dino, model.device)
    found = metrics.find_lpips("alex", args.lpips_weights, min(model.size), download=False)
    lpips = None if isinstance(found, str) else found
    if lpips and model.had_lpips:
        logger.say("LPIPS was in the tokenizer's loss, so it is no fair judge")

    by_dataset: dict[int, list[Replay]] = defaultdict(list)
    episode_rows = []
    for start in logger.progress(starts, desc="episodes"):
        window = start.window
        video_file = folder / f"{window.dataset}-{slug(window.cache.source.name)}-{window.fact('item'):06d}.mp4"
        fps = window.cache.source.fps / window.cache.stride
        with video.mp4_writer(video_file, fps) if args.videos else nullcontext() as add_frame:
            result = replay(model, start, dino, lpips, add_frame)
        by_dataset[window.dataset].append(result)
        row = {"dataset": model.args.data[window.dataset], "episode": window.cache.label(window.fact("item"))}
        row |= {"frames": len(result.by_horizon)} | summed_up(result.by_horizon, window.cache.source)
        episode_rows.append(row | ({"novelty": result.novelty} if model.knows_its_ground else {}))
    all_rows = []
    for dataset, replays in by_dataset.items():
        print(f"\n{score_table(model.args.data[dataset], replays)}")
        if model.knows_its_ground:
            print(f"{sum(item.novelty <= 1 for item in replays)} of {len(replays)} stay on known ground throughout")
        all_rows += horizon_rows(model.args.data[dataset], replays)
    say_chosen(model.chosen_on_held_out)
    weights = {"step": checkpoints.load(checkpoint, mmap=True).step}
    write_csv(folder / "horizons.csv", [row | weights for row in all_rows])
    write_csv(folder / "episodes.csv", [row | weights for row in episode_rows])
    print(f"\n{len(starts)} held-out episodes: {folder / 'horizons.csv'}")
    if args.videos:
        print(f"their videos are in {folder}")


if __name__ == "__main__":
    run_main(main)
