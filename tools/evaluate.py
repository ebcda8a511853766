"""Replay every held-out episode in a world model, from its first frame alone, and score each horizon beside copying.

bash run.sh evaluate [RUN] [--videos]

It writes horizons.csv, with a row for each dataset and horizon, and episodes.csv, with a row for each episode.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sources import World
from support import checkpoints, flags, logger, metrics, video
from support.codecs import whole_model
from support.errors import InputError, import_extra, run_main
from support.files import make_folder, slug, write_csv
from tools.starts import Start, add_model_flags, open_run, results_folder
from train_ctrlworld import WorldModel

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
LATENTS_AT_ONCE = 16  # which bounds the memory of a long episode
Scores = dict[str, float]


class Dino:
    """A perceptual distance: one minus the cosine between two pictures' DINOv2 features, as a mean over patches."""

    def __init__(self, name: str, device: torch.device) -> None:
        transformers = import_extra("transformers")
        transformers.logging.disable_progress_bar()
        model = whole_model(transformers.Dinov2Model, name, "", "--dino")
        self.model = model.to(device).eval()
        self.device = device

    @torch.no_grad()
    def features(self, views: Tensor) -> Tensor:
        """(V, 3, H, W) uint8 → (V, patches, D), of unit length. Small frames are enlarged to 8 patches a side."""
        patch = self.model.config.patch_size
        size = [max(8, round(side / patch)) * patch for side in views.shape[2:]]
        pixels = F.interpolate(views.to(self.device) / 255, size, mode="bicubic")
        mean = pixels.new_tensor(IMAGENET_MEAN)[:, None, None]
        std = pixels.new_tensor(IMAGENET_STD)[:, None, None]
        return F.normalize(self.model((pixels - mean) / std).last_hidden_state[:, 1:], dim=-1)

    @staticmethod
    def distance(a: Tensor, b: Tensor) -> float:
        return 1 - (a * b).sum(-1).mean().item()


@dataclass
class Replay:
    start: Start
    by_horizon: list[Scores]  # from one frame ahead to the episode's end


def predicted_frames(model: WorldModel, start: Start) -> Iterator[Tensor]:
    """(V, 3, H, W) uint8 for each frame after the first, under the recorded actions."""
    start.reset(model, start.instruction)
    actions = start.actions()
    actions = actions[: len(actions) - len(actions) % model.actions_per_latent]
    at_once = LATENTS_AT_ONCE * model.actions_per_latent
    for first in range(0, len(actions), at_once):
        yield from model.step(actions[None, first : first + at_once])[0].cpu()


def replay(model: WorldModel, start: Start, dino: Dino | None, video_file: Path | None) -> Replay:
    window = start.window
    source = window.cache.source
    first = torch.tensor(start.frames(0))
    first_features = dino.features(first) if dino else None
    by_horizon = []
    pictures = [torch.stack([first, first])]
    for horizon, predicted in enumerate(predicted_frames(model, start), 1):
        truth = torch.tensor(start.frames(horizon))
        scores = {
            "mse": metrics.squared_error(predicted / 255, truth / 255).mean().item(),
            "mse_copy": metrics.squared_error(first / 255, truth / 255).mean().item(),
        }
        if dino and first_features is not None and horizon.bit_count() == 1:  # at 1, 2, 4 and so on: it is slow
            true_features = dino.features(truth)
            scores["dino"] = dino.distance(dino.features(predicted), true_features)
            scores["dino_copy"] = dino.distance(first_features, true_features)
        if isinstance(source, World) and source.has_measures:
            scores |= source.measure(predicted.numpy(), window.cache.state(window.episode)[window.start + horizon])
        by_horizon.append(scores)
        if video_file:
            pictures.append(torch.stack([truth, predicted]))
    if video_file:
        frames = video.labelled(video.grid(video.to_uint8(torch.stack(pictures))), [["truth"], ["prediction"]])
        video.write_mp4(video_file, frames, source.fps / window.cache.stride)
    return Replay(start, by_horizon)


def summed_up(scores: list[Scores], source: Any) -> Scores:
    """PSNR is that of the mean squared error. The rest are means, except what a world wants the median of."""
    result = {}
    for name in dict.fromkeys(name for item in scores for name in item):
        values = [item[name] for item in scores if name in item]
        if name in ("mse", "mse_copy"):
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


def print_horizons(rows: list[dict[str, Any]]) -> None:
    """The powers of two, and the last."""
    keys = [key for key in rows[0] if key != "dataset"]
    print(f"\n{rows[0]['dataset']}\n" + "  ".join(f"{key:>9}" for key in keys))
    for row in rows:
        if row["frames"].bit_count() == 1 or row is rows[-1]:
            cells = [f"{row[key]:.4g}" if key in row else "" for key in keys]
            print("  ".join(cell.rjust(max(9, len(key))) for cell, key in zip(cells, keys)))


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh evaluate")
    add_model_flags(parser)
    parser.add_argument("--out", type=flags.path, help="folder for the results; by default replay/ in the run")
    parser.add_argument("--videos", action=flags.Switch, help="write a video of each episode")
    parser.add_argument("--dino", type=flags.folder_or_name, default="facebook/dinov2-small", help="or none")
    args = parser.parse_args()
    checkpoint, model, starts = open_run(args.run, args.device, args.script, 0, args.data, args.cache)
    folder = Path(args.out or results_folder(checkpoint, "replay"))
    make_folder(folder, "--out")
    dino = None
    if args.dino != "none":
        try:
            dino = Dino(args.dino, model.device)
        except InputError as error:
            logger.say(f"the DINOv2 score is skipped: {error}")

    by_dataset: dict[int, list[Replay]] = defaultdict(list)
    episode_rows = []
    for start in logger.progress(starts, desc="episodes"):
        window = start.window
        video_file = folder / f"{window.dataset}-{slug(window.cache.source.name)}-{window.fact('item'):06d}.mp4"
        result = replay(model, start, dino, video_file if args.videos else None)
        by_dataset[window.dataset].append(result)
        row = {"dataset": model.args.data[window.dataset], "episode": window.cache.label(window.fact("item"))}
        episode_rows.append(
            row | {"frames": len(result.by_horizon)} | summed_up(result.by_horizon, window.cache.source)
        )
    all_rows = []
    for dataset, replays in by_dataset.items():
        rows = horizon_rows(model.args.data[dataset], replays)
        print_horizons(rows)
        all_rows += rows
    weights = {"step": checkpoints.load(checkpoint, mmap=True).step}
    write_csv(folder / "horizons.csv", [row | weights for row in all_rows])
    write_csv(folder / "episodes.csv", [row | weights for row in episode_rows])
    print(f"\n{len(starts)} held-out episodes: {folder / 'horizons.csv'}")


if __name__ == "__main__":
    run_main(main)
