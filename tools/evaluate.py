"""Replay every held-out episode in a world model, from its first frame alone, and score each horizon beside copying.

bash run.sh evaluate [RUN] [--videos]

It writes horizons.csv, with a row for each dataset and horizon, and episodes.csv, with a row for each episode.
"""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from parts.trials.replays import Replay, horizon_rows, replay, score_table, summed_up
from parts.trials.scores import say_chosen
from parts.trials.starts import add_model_flags, open_run, require_recordings, results_folder
from support import checkpoints, flags, logger, metrics, video
from support.dino import DINO, find_dino
from support.errors import run_main
from support.storage.files import make_folder, slug, write_csv


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh evaluate")
    add_model_flags(parser)
    parser.add_argument("--out", type=flags.path, help="folder for the results; by default replay/ in the run")
    parser.add_argument("--videos", action=flags.Switch, help="write a video of each episode")
    parser.add_argument("--dino", type=flags.folder_or_name, default=DINO, help="DINOv2 model to score with, or none")
    parser.add_argument("--lpips_weights", type=flags.path, help="AlexNet's ImageNet weights, to score LPIPS")
    args = parser.parse_args()
    checkpoint, model, starts = open_run(args.run, args.device, args.script, 0, args.data, args.cache, args.size)
    require_recordings(starts, "scoring a replay")
    folder = Path(args.out or results_folder(checkpoint, "replay"))
    make_folder(folder, "--out")
    dino = find_dino(args.dino, model.trained.device)
    found = metrics.find_lpips("alex", args.lpips_weights, min(model.size), download=False)
    lpips = None if isinstance(found, str) else found
    if lpips and model.trained.codec.had_lpips:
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
        row = {"dataset": model.trained.args.data[window.dataset], "episode": window.cache.label(window.fact("item"))}
        row |= {"frames": len(result.by_horizon)} | summed_up(result.by_horizon, window.cache.source)
        episode_rows.append(row)
    all_rows = []
    for dataset, replays in by_dataset.items():
        print(f"\n{score_table(model.trained.args.data[dataset], replays)}")
        all_rows += horizon_rows(model.trained.args.data[dataset], replays)
    say_chosen(model.trained.chosen_on_held_out)
    weights = {"step": checkpoints.load(checkpoint, mmap=True).step}
    write_csv(folder / "horizons.csv", [row | weights for row in all_rows])
    write_csv(folder / "episodes.csv", [row | weights for row in episode_rows])
    print(f"\n{len(starts)} held-out episodes: {folder / 'horizons.csv'}")
    if args.videos:
        print(f"their videos are in {folder}")


if __name__ == "__main__":
    run_main(main)
