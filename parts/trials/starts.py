"""A trained world model, with the held-out episodes that play, policies and agents start from."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import data
from parts.ctrlworld import Simulator
from parts.ctrlworld.trained import Robot
from parts.robots.embodiments import embodiment_of
from sources import FirstFrames, Source, open_as_asked
from support import checkpoints, flags
from support.checkpoints import DEMO, Checkpoint
from support.errors import require
from support.folder import last_output_dir
from support.frozen.codecs import Codec
from support.launch.cluster import variable
from support.legacy.datasets import is_read_anew
from support.logger import note, say
from support.resume import known_names
from support.storage.files import digest


@dataclass
class Start:
    window: data.Window
    embodiment: str

    @property
    def instruction(self) -> str:
        return self.window.fact("instruction")

    @property
    def name(self) -> str:
        cache = self.window.cache
        name = f"{cache.source.name} / {cache.label(self.window.fact('item'))}"
        later = self.window.start - self.window.first
        return f"{name}, from frame {later}" if later else name

    @property
    def has_recording(self) -> bool:
        return not isinstance(self.window.cache.source, FirstFrames)

    def frames(self, row: int) -> np.ndarray:
        """(V, 3, H, W), this many cached frames after the start."""
        return self.window.cache.frames(self.window.episode)[min(self.window.start + row, self.window.end - 1)]

    @property
    def camera_sizes(self) -> list[tuple[int, int]]:
        """Each camera's own height and width."""
        return self.window.cache.camera_sizes(self.window.episode)

    def actions(self) -> np.ndarray:
        """(steps, A): what the robot did from the start on. An episode of one frame has that frame's own."""
        window = self.window
        first = min(window.start + 1, window.end - 1)
        return np.concatenate(window.cache.actions(window.episode)[first : window.end])

    @property
    def pose(self) -> np.ndarray:
        return self.window.cache.actions(self.window.episode)[self.window.start, -1]

    @property
    def state(self) -> np.ndarray:
        return self.window.cache.state(self.window.episode)[self.window.start]

    def reset(self, model: Simulator, instruction: str) -> None:
        """From its frame and its state, with nothing of what came before."""
        state = None if model.trained.kalman else states_of(model, [self])
        model.reset(self.frames(0)[None], instruction, self.embodiment, self.pose[None], state=state)


def states_of(model: Simulator, starts: list[Start]) -> np.ndarray | None:
    """As `reset` takes them, or None if the model takes none."""
    width = Robot(model.trained, starts[0].embodiment).state_dim
    states = np.array([start.state if len(start.state) == width else [np.nan] * width for start in starts])
    return np.where(np.isfinite(states), states, np.nan) if width else None


def reset_to(
    model: Simulator, starts: list[Start], instructions: list[str], seed: int, rows: list[int] | None = None
) -> None:
    """A batch of one embodiment, or these `rows` of it, with the states if the model takes them."""
    frames = np.stack([start.frames(0) for start in starts])
    arguments = frames, instructions, starts[0].embodiment, np.stack([start.pose for start in starts]), seed
    if rows is None:
        model.reset(*arguments, states_of(model, starts))
    else:
        model.restart(rows, *arguments, states_of(model, starts))


def later_starts(start: Start, count: int) -> list[Start]:
    """It and `count` − 1 more, over the first half of its episode, or of the time until a recorded success."""
    if count > 1:
        require_recordings([start], "--starts_per_episode")
    window = start.window
    is_done = window.cache.success(window.episode)[window.start : window.end] > 0.5
    length = int(is_done.argmax()) if is_done.any() else len(is_done) - 1
    offsets = sorted({place * length // (2 * count) for place in range(count)})
    return [Start(replace(window, start=window.start + offset), start.embodiment) for offset in offsets]


def add_model_flags(parser: flags.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", help="a folder, checkpoint, hf:OWNER/NAME or demo; else the one trained last")
    parser.add_argument(
        "--size", type=flags.integer(), default=0, help="height of the predicted frames; 0 is the run's own"
    )
    parser.add_argument("--device", default="auto", help="where the model runs: cpu, cuda or mps")
    parser.add_argument("--data", nargs="+", type=flags.source, help="where the run's datasets are, if they have moved")
    parser.add_argument("--cache", type=flags.path, help="folder for decoded data; by default $CACHE_DIR, or the run's")
    parser.add_argument("--script", action="append", help="the model's script or its tokenizer's, if it is not found")


def find_checkpoint(run: str | None) -> Path:
    path = Path(run) if run else last_output_dir("ctrlworld")
    is_there = run == "demo" or str(run).startswith("hf:") or checkpoints.files_in(path.expanduser(), "ctrlworld")
    remedy = "train one with `bash run.sh ctrlworld`, name its folder, or name `demo`"
    require(is_there, f"there is no world model in {path}: {remedy}")
    file = checkpoints.find(run or path, "ctrlworld")
    if not run:
        note(f"using the model {file}")
    return file


def results_folder(checkpoint: Path, name: str) -> Path:
    """Where a tool writes by default: in the run's folder. The demo model has none, and nor has a shared one."""
    if checkpoints.is_shared(checkpoint):
        return flags.output_dir() / f"shared-{digest(str(checkpoint.absolute()))[:6]}" / name
    return (flags.output_dir() / "demo" if checkpoint == DEMO else checkpoint.parent) / name


def datasets_of(saved: Checkpoint, paths: list[str] | None) -> list[str]:
    """`paths` are the user's word for them, as DATA_ROOT may be."""
    known = saved.args["data"]
    require(not paths or len(paths) == len(known), f"--data needs a path for each of the run's: {', '.join(known)}")
    if not paths and known != [variable("DATA_ROOT")]:
        flags.require_asked_for(known)
    return paths or known


def open_dataset(path: str, args: Namespace, saved: Checkpoint) -> Source:
    """As the run has read it."""
    source = open_as_asked(path, args)
    source.take_order(known_names(saved))
    return source


class HeldOut:
    """A run's held-out episodes in one of its datasets."""

    def __init__(self, saved: Checkpoint, dataset: int, source: Source) -> None:
        rows = [pair for pair in zip(saved.extra["held_out"], saved.extra["held_out_names"]) if pair[0][0] == dataset]
        self.first_frames = {known[0] if known else source.label(row[1]): row[2] for row, known in rows}  # by name
        self.signatures = {known[1] for row, known in rows if known and row[2] == 0}  # they may be renamed since

    def trained_frames(self, cache: data.EpisodeCache, episode: int) -> int:
        """How many of an episode's first rows were trained on: all, none, or those before its held-out end."""
        if cache.signatures[episode] in self.signatures:
            return 0
        first = self.first_frames.get(cache.names[episode])
        return int(cache.lengths[episode]) if first is None else first // cache.time_factor


def spread(items: list[Any], count: int) -> list[Any]:
    """So many, evenly spaced from the first on. 0 gives them all."""
    count = min(count or len(items), len(items))
    return [items[place * len(items) // count] for place in range(count)]


def stored_args(saved: Checkpoint, file: Path, cache: str | None) -> Namespace:
    """A run's flags. The demo model and a shared one have no say in where we write."""
    is_ours = not (file == DEMO or checkpoints.is_shared(file))
    usual = saved.args["cache"] if is_ours else "cache"
    return Namespace(**saved.args | {"cache": cache or variable("CACHE_DIR") or usual})


def held_out_starts(
    file: Path,
    size: tuple[int, int],
    limit: int = 64,
    paths: list[str] | None = None,
    cache: str | None = None,
    robot: str | None = None,
) -> list[Start]:
    """At most `limit` from each dataset, evenly spread, since each needs its frames decoded. 0 gives them all."""
    saved = checkpoints.load(file, mmap=True)
    args = stored_args(saved, file, cache)
    is_built_in = all(name.startswith("world:") for name in args.data)
    if "starts" in saved.extra and not (paths or is_built_in):
        carried = [carried_starts(own, place, args, size) for place, own in enumerate(saved.extra["starts"])]
        return [start for own in carried for start in spread(own, limit) if robot in (None, start.embodiment)]
    paths = datasets_of(saved, paths)
    names = saved.extra["held_out_names"]
    starts = []
    for dataset, path in enumerate(paths):
        rows = [(*row[1:], name) for row, name in zip(saved.extra["held_out"], names) if row[0] == dataset]
        rows = [row for row in rows if robot in (None, row[2])]
        if rows:
            has_moved = flags.is_local(path) and not Path(path).exists()
            cause = f"{path} does not exist: if the dataset has moved, give --data"
            if checkpoints.is_shared(file) and "starts" not in saved.extra:
                cause = f"this model was shared with no first frames: give its dataset, {path}, as --data"
            require(not has_moved, cause)
            starts += starts_in(open_dataset(path, args, saved), dataset, spread(rows, limit), args, saved, size)
    require(starts, f"none of the run's held-out episodes is in {', '.join(paths)}")
    return starts


def carried_starts(stored: dict[str, Any], dataset: int, args: Namespace, size: tuple[int, int]) -> list[Start]:
    source = FirstFrames(stored)
    own = {"cache": source.scratch.name, "frame_stride": stored["stride"], "fit": "stretch", "stream_frames": False}
    cache = data.EpisodeCache(source, Namespace(**vars(args) | own), size, only=list(range(len(source.names))))
    windows = data.Windows([cache.prepare()], data.whole_episodes([cache]), 1).episodes()
    return [Start(replace(window, dataset=dataset), window.fact("embodiment")) for window in windows]


def require_recordings(starts: list[Start], purpose: str) -> None:
    remedy = "a shared model carries only first frames, so give its dataset as --data"
    require(all(start.has_recording for start in starts), f"{purpose} needs whole episodes: {remedy}")


def starts_in(
    source: Source, dataset: int, rows: list[Any], args: Namespace, saved: Checkpoint, size: tuple[int, int]
) -> list[Start]:
    """Episodes are found by name, or in an older checkpoint by place. One that is no longer the same is left out."""
    places = {source.label(place): place for place in range(len(source.names))}
    wanted = {places.get(known[0], -1) if known else item: (first, robot, known) for item, first, robot, known in rows}
    items = [item for item in wanted if 0 <= item < len(source.names)]
    starts = []
    if items:
        cache = data.EpisodeCache(source, args, size, only=items).prepare()
        for episode, item in enumerate(cache.index["item"]):
            first, embodiment, known = wanted[item]
            can_compare = known and not (args.stored_latents or source.code or is_read_anew(saved.identity, source))
            if not can_compare or known[1] == cache.signatures[episode]:
                window = data.Window(cache, dataset, episode, start=first, first=first, end=cache.lengths[episode])
                starts.append(Start(window, embodiment))
    if len(starts) < len(rows):
        say(f"{source.name}: {len(rows) - len(starts)} held-out episodes have gone or changed, and are left out")
    return starts


def open_run(
    run: str | None,
    device: str,
    script: list[str] | None = None,
    limit: int = 64,
    paths: list[str] | None = None,
    cache: str | None = None,
    size: int = 0,
) -> tuple[Path, Simulator, list[Start]]:
    file = find_checkpoint(run)
    model = Simulator.load(file, device, script=script, size=size)
    return file, model, held_out_starts(file, model.size, limit, paths, cache)


def open_for_one_robot(args: Namespace, count: int) -> tuple[Path, Simulator, list[Start]]:
    """A run by `add_model_flags`, with up to `count` starts of --embodiment, which the model is set to."""
    file = find_checkpoint(args.run)
    model = Simulator.load(file, args.device, script=args.script, size=args.size)
    robots = list(dict.fromkeys(row[3] for row in checkpoints.load(file, mmap=True).extra["held_out"]))
    robot = args.embodiment or robots[0]
    require(robot in robots, f"--embodiment {robot}: the held-out episodes have {'; '.join(robots)}")
    starts = spread(held_out_starts(file, model.size, count, args.data, args.cache, robot), count)
    starts[0].reset(model, "")
    return file, model, starts


def open_with_starts_in(path: str, args: Namespace, count: int) -> tuple[Path, Simulator, list[Start]]:
    """The same, with the first frames of another dataset, such as the scenes in which the robot will be tested."""
    file = find_checkpoint(args.run)
    model = Simulator.load(file, args.device, script=args.script, size=args.size)
    robot = Robot(model.trained, args.embodiment)
    saved = checkpoints.load(file, mmap=True)
    stored = stored_args(saved, file, args.cache)
    source = open_dataset(path, stored, saved)
    cache = data.EpisodeCache(source, stored, model.size, only=spread(list(range(len(source.names))), count)).prepare()
    windows = list(data.Windows([cache], data.whole_episodes([cache]), 1).episodes())
    facts = {
        "cameras": (list(source.cameras), robot.cameras),
        "numbers in an action": (windows[0].fact("action_dim"), robot.action_dim),
        "steps between frames": (cache.stride * model.trained.codec.time_factor, robot.actions_per_latent),
    }
    gaps = [f"{name}: {theirs}, and not {ours}" for name, (theirs, ours) in facts.items() if theirs != ours]
    remedy = "Record it as the training data were recorded, with the same camera names and frame rate"
    require(not gaps, f"--starts {path} differs from the model in its {'; '.join(gaps)}. {remedy}")
    if robot.state_dim and windows[0].fact("state_dim") != robot.state_dim:
        say(f"WARNING: {path} has no state of {robot.state_dim} numbers, so the model estimates it, which is inexact")
    starts = [Start(window, robot.name) for window in windows]
    starts[0].reset(model, "")
    return file, model, starts


def training_episodes(file: Path, held_out: list[Start], count: int, codec: Codec | None = None) -> list[Start]:
    """Up to `count` from the datasets of these starts, with their embodiment. With a `codec`, frames are latents."""
    require_recordings(held_out, "starting from training frames")
    examples = {start.window.dataset: start for start in held_out}.values()
    each = math.ceil(count / len(examples))
    episodes = [start for like in examples for start in training_episodes_like(file, like, each, codec)]
    require(episodes, f"no training episode has {held_out[0].embodiment}")
    return episodes


def training_episodes_like(file: Path, like: Start, count: int, codec: Codec | None) -> list[Start]:
    saved = checkpoints.load(file, mmap=True)
    window = like.window
    source = window.cache.source
    held_out = HeldOut(saved, window.dataset, source)
    items = range(len(source.names))[: window.cache.args.max_episodes or None]
    chosen = spread([item for item in items if held_out.first_frames.get(source.label(item)) != 0], count)
    cache = data.EpisodeCache(
        source, window.cache.args, codec.size if codec else window.cache.size, codec, chosen
    ).prepare()
    episodes = []
    for episode in range(len(cache.names)):
        own = data.Window(cache, window.dataset, episode, 0, 0, held_out.trained_frames(cache, episode))
        if embodiment_of(own) == like.embodiment and own.end > 1:
            episodes.append(Start(own, like.embodiment))
    return episodes
