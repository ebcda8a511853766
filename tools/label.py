"""Teach a world model what success is, on data that do not say.

bash run.sh label [RUN]                 writes labels/success.csv, blank, beside a video of each episode
bash run.sh label [RUN] --fit           once its column success_at has, for each, the seconds, `end` or `failed`
bash run.sh label [RUN] --all_succeed   in place of both, if every episode ends in success

Fitting writes success.pt beside the checkpoints, which every tool then uses. The dataset is not written to.
"""

import math
import shutil
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import data
from parts.ctrlworld import success
from parts.ctrlworld.outcomes import Outcomes
from parts.ctrlworld.trained import Robot, Trained
from parts.robots.embodiments import embodiment_of
from parts.trials.starts import (
    HeldOut,
    add_model_flags,
    datasets_of,
    find_checkpoint,
    open_dataset,
    spread,
    stored_args,
)
from sources import cells_by_line, numbers_in_cell
from support import checkpoints, flags, ranks, video
from support.errors import printable, require, run_main
from support.logger import progress, say, some_of
from support.storage.files import make_folder, slug, write_csv
from train_ctrlworld import WorldModel

END = -1.0  # in place of a time: it is done by its end
FAILED = math.inf
MOST_FRAMES = 50_000  # that are fitted on
FRAMES_AT_ONCE = 64  # of a video, which bounds the memory of a long episode


@dataclass
class Episode:
    name: str
    window: data.Window  # in the cache of latents
    is_held_out: bool

    @property
    def times(self) -> np.ndarray:
        cache = self.window.cache
        return np.arange(self.window.end) * cache.action_count / cache.source.fps

    def labels(self, success_at: float) -> np.ndarray:
        """For each frame. If only the end is known, its last tenth counts, and the two before that are left out."""
        times = self.times
        if success_at == END:
            return np.select([times >= 0.9 * times[-1], times < 0.7 * times[-1]], [1, 0], np.nan)
        return (times >= min(success_at - 0.05, times[-1])) * float(success_at != FAILED)


def episodes_of(checkpoint: Path, trained: Trained, options: Namespace) -> list[Episode]:
    saved = checkpoints.load(checkpoint, mmap=True)
    args = stored_args(saved, checkpoint, options.cache)
    episodes = []
    names: Counter[str] = Counter()
    for dataset, path in enumerate(datasets_of(saved, options.data)):
        source = open_dataset(path, args, saved)
        held_out = HeldOut(saved, dataset, source)
        source.refuse_to_hold(Path(options.out), "--out")
        names[source.name] += 1
        prefix = source.name + (f" {names[source.name]}" if names[source.name] > 1 else "")
        cache = data.EpisodeCache(source, args, trained.codec.size, trained.codec).prepare()
        for episode, length in enumerate(cache.lengths.tolist()):
            window = data.Window(cache, dataset, episode, 0, 0, length)
            if embodiment_of(window) in trained.embodiments and length > 1:
                is_held_out = not held_out.trained_frames(cache, episode)
                episodes.append(Episode(f"{prefix} / {cache.names[episode]}", window, is_held_out))
    return episodes


def timed_pictures(frames: np.ndarray, name: str, fps: float) -> Iterator[np.ndarray]:
    """Frames (T, V, 3, H, W), read a few at a time, each with the video's name and its time."""
    for first in range(0, len(frames), FRAMES_AT_ONCE):
        some = np.moveaxis(frames[first : first + FRAMES_AT_ONCE], 2, -1)
        for index, picture in enumerate(video.side_by_side(some), first):
            yield video.labelled(picture, [[f"{index / fps:.1f} s  {name}"]], font_size=24)


def video_names(episodes: list[Episode]) -> list[str]:
    """Each episode's own name, with a number in front if those are not all different."""
    names = [slug(episode.window.cache.names[episode.window.episode]) for episode in episodes]
    if len({name.lower() for name in names}) == len(names):
        return names
    return [f"{number:03d}-{name}" for number, name in enumerate(names, 1)]


def write_blank(file: Path, episodes: list[Episode], size: tuple[int, int]) -> None:
    require(not file.exists(), f"{file} exists, and is never written over: add --fit, or give another --out")
    make_folder(file.parent, "--out")
    pixels = {}
    for dataset, cache in {episode.window.dataset: episode.window.cache for episode in episodes}.items():
        items = [episode.window.fact("item") for episode in episodes if episode.window.dataset == dataset]
        pixels[dataset] = data.EpisodeCache(cache.source, cache.args, size, only=items).prepare()
    rows = []
    for name, episode in zip(video_names(episodes), progress(episodes, desc="videos")):
        cache = pixels[episode.window.dataset]
        require(episode.window.fact("item") in cache.index["item"], f"{episode.name} has no video")
        frames = cache.frames(cache.index["item"].index(episode.window.fact("item")))
        fps = cache.source.fps / cache.stride
        video.write_mp4(file.with_name(f"{name}.mp4"), timed_pictures(frames, name, fps), fps)
        rows.append({"video": f"{name}.mp4", "episode": episode.name, "success_at": ""})
    write_csv(file, rows)
    say(f"in {file}, give each of {len(rows)} videos its success_at: seconds, `end` or `failed`. Then add --fit")


def time_in(cell: str, episode: Episode, where: str) -> float:
    if cell.lower() in ("end", "failed"):
        return END if cell.lower() == "end" else FAILED
    numbers = numbers_in_cell(cell.removesuffix("s").strip()) if cell[0] in "0123456789." else None
    require(numbers, f"{where}: success_at is {cell[:40]!r}, and must be seconds, `end`, `failed` or blank")
    assert numbers
    last = episode.times[-1]
    require(numbers[0] > 0, f"{where}: nothing succeeds at 0 s. For a failure, write `failed`")
    require(numbers[0] <= last + episode.times[1], f"{where}: {cell} is after the end of its video, at {last:.1f} s")
    return numbers[0]


def read_times(file: Path, episodes: dict[str, Episode]) -> dict[str, float]:
    """When each labelled episode succeeded."""
    require(file.is_file(), f"{file} does not exist: `bash run.sh label` writes it")
    lines = {number: row for number, row in cells_by_line(file).items() if not row[0].startswith("#")}
    columns = {"episode", "success_at"}
    headers = [number for number, row in lines.items() if columns <= {cell.lower() for cell in row}]
    require(headers, f"{file} needs a line that names the columns episode and success_at")
    header = [cell.lower() for cell in lines[headers[0]]]
    times = {}
    for number, row in lines.items():
        if number <= headers[0]:
            continue
        where = f"{file} line {number}"
        require(not any(row[len(header) :]), f"{where} has more values than the header: write 7.5, and not 7,5")
        cells = dict.fromkeys(header, "") | dict(zip(header, row))
        name = cells["episode"] if cells["episode"] in episodes else cells["episode"].removeprefix("'")
        require(name in episodes, f"{where}: this run has no episode {name[:80]!r}")
        if cells["success_at"]:
            require(name not in times, f"{where}: {name} is labelled twice")
            times[name] = time_in(cells["success_at"], episodes[name], where)
    return times


def frames_of(trained: Trained, episode: Episode, success_at: float, every: int = 1) -> data.Batch:
    """Its standardised "latents" and "state", and its labels of "success", with their conditions."""
    window = episode.window
    robot = Robot(trained, embodiment_of(window))
    batch = robot.conditions([window.fact("instruction")])
    rows = np.arange(window.end)[::-every][::-1]
    batch = {name: value.expand(len(rows), *value.shape[1:]) for name, value in batch.items()}
    latents = robot.standardised(window.cache.frames(window.episode)[rows, None])[:, 0]
    batch |= {"latents": latents, "state": robot.recorded_states(window, rows)}
    first = robot.standardised(window.cache.frames(window.episode)[[0], None])
    batch["first_latents"] = first.expand(len(rows), *first.shape[1:])
    return batch | {"success": latents.new_tensor(episode.labels(success_at)[rows])}


def fit(trained: Trained, labelled: list[tuple[Episode, float]]) -> Outcomes:
    require(any(time != FAILED for _, time in labelled), "no training episode is labelled as a success")
    every = sum(episode.window.end for episode, _ in labelled) // MOST_FRAMES + 1
    parts = [frames_of(trained, episode, time, every) for episode, time in labelled]
    batch = {name: torch.cat([part[name][part["success"].isfinite()] for part in parts]) for name in parts[0]}
    network = success.fit(trained.args, trained.shape, batch)
    say(f"fitted on {len(labelled)} training episodes, of which {sum(time == FAILED for _, time in labelled)} failed")
    return network


def check(trained: Trained, network: Outcomes, labelled: list[tuple[Episode, float]], side: str) -> None:
    """On the episodes' true frames."""
    wrong: dict[str, list[str]] = {"a success": [], "a failure": []}  # by verdict
    errors = []
    for episode, time in labelled:
        batch = frames_of(trained, episode, time)
        logits = network.events(batch["latents"][:, None], batch["state"][:, None], batch)["success"][:, 0]
        seen_at = episode.times[(logits > 0).cpu().numpy()]
        if bool(len(seen_at)) != (time != FAILED):
            wrong["a success" if len(seen_at) else "a failure"].append(printable(episode.name))
        if len(seen_at) and time != FAILED:
            errors.append(abs(seen_at[0] - (episode.times[-1] if time == END else time)))
    timing = f", and the time of a success is off by a median of {np.median(errors):.1f} s" if errors else ""
    right = len(labelled) - sum(map(len, wrong.values()))
    say(f"on their true frames, {right} of {len(labelled)} {side} episodes are classified correctly{timing}")
    for verdict, names in wrong.items():
        if names:
            say(f"  judged {verdict}, against its label: {some_of(names, 20)}")


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh label")
    add_model_flags(parser)
    parser.add_argument("--out", type=flags.path, help="folder of success.csv; by default labels/ in the run")
    parser.add_argument(
        "--episodes", type=flags.integer(), default=100, help="episodes to write videos of; 0 takes all"
    )
    parser.add_argument("--fit", action=flags.Switch, help="learn from success.csv, whose blank rows are left out")
    parser.add_argument("--all_succeed", action=flags.Switch, help="take every unlabelled episode to end in success")
    args = parser.parse_args()
    checkpoint = find_checkpoint(args.run)
    require(checkpoint != checkpoints.DEMO, "the demo model knows its success already")
    require(not checkpoints.is_shared(checkpoint), "labels are kept in a run: make one with `ctrlworld --init`")
    args.out = args.out or checkpoint.parent / "labels"
    file = Path(args.out, "success.csv")
    trained = WorldModel.load(checkpoint, args.device, script=args.script, size=args.size).trained
    episodes = {episode.name: episode for episode in episodes_of(checkpoint, trained, args)}
    if not (args.fit or args.all_succeed):
        return write_blank(file, spread(list(episodes.values()), args.episodes), trained.drawer.size)

    times = dict.fromkeys(episodes, END) if args.all_succeed else {}
    if args.fit or file.exists():
        times |= read_times(file, episodes)
    ranks.seed(trained.device, 0)
    training = [(episodes[name], time) for name, time in times.items() if not episodes[name].is_held_out]
    held_out = [(episodes[name], time) for name, time in times.items() if episodes[name].is_held_out]
    network = fit(trained, training)
    embodiments = sorted({embodiment_of(episode.window) for episode, _ in training})
    verdicts = {success.key_of(episode.window): time != FAILED for episode, time in held_out}
    written = checkpoint.parent / success.FILE
    if written.exists():
        say(f"the earlier fit is kept as {shutil.copy(written, written.with_suffix('.previous'))}")
    success.save(checkpoint.parent, success.Labels(network, embodiments, verdicts), trained.latent_identity)
    say(f"wrote {written}")
    check(trained, network, training, "training")
    if held_out:
        check(trained, network, held_out, "held-out")


if __name__ == "__main__":
    run_main(main)
