"""From what a user names as --data to a source: finding its format, and opening it as a run has it."""

import posixpath
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sources
from sources.base import Files, Source, stamp, walk
from sources.formats.arrays import Arrays
from sources.formats.number_files import NUMBER_FILES
from sources.formats.pairing import stem_key
from sources.formats.recordings import ROLE_WORDS, Recordings
from sources.formats.scenes import Scenes
from sources.formats.videos import Videos
from sources.worlds.environment import Environment
from sources.worlds.gym import Gym
from sources.worlds.gym_tapes import Tapes
from sources.worlds.maze import Maze
from sources.worlds.physics import Physics
from sources.worlds.push import Push, PushKeys
from sources.worlds.push_demos import PushDemos
from sources.worlds.tworoom import TwoRoom
from support.errors import InputError, raise_if_passing, require
from support.legacy import datasets as legacy
from support.logger import say
from support.storage import hub

Reading = dict[str, Any]  # what was decided as a dataset was opened, so that a run always reads it the same way
WORLDS: dict[str, type[Push | TwoRoom | Maze | Physics]] = {
    "push": Push,
    "push_keys": PushKeys,
    "push_demos": PushDemos,
    "tworoom": TwoRoom,
    "maze": Maze,
    "physics": Physics,
}


def open_source(
    text: str,
    cameras: Sequence[str] = (),
    action_keys: Sequence[str] = (),
    list_files: Callable[[Path], Files] = walk,
    *,
    actions_lead: str | None = None,
    bgr: bool = False,
    max_trim: int = 0,
    cache: str | None = None,
    reading: Reading | None = None,
) -> Source:
    """A dataset's path, a folder above it, `hf:OWNER/NAME`, `world:NAME[:EPISODES]` or `gym:ID[:EPISODES]`.

    What a `reading` has is not detected again, though the user's own choices outrank it.
    """
    decided = reading or {}

    def opened(source: Source) -> Source:
        source.cameras = list(cameras)
        source.action_keys = list(action_keys or decided.get("action_keys", []))
        source.actions_lead = actions_lead or ""
        source.bgr = bgr and not isinstance(source, Environment)
        source.max_trim = max_trim
        source.open()
        source.actions_lead = actions_lead or decided.get("actions_lead", source.actions_lead)
        source.fps = decided.get("fps", source.fps)
        return source

    if text.startswith("world:"):
        return opened(open_world(text))
    if text.startswith("gym:"):
        gym = Gym(text)
        if decided.get("has_policy"):
            gym.stored_actions = legacy.actions_of_gym_policy(cache, gym.name)
            if not gym.stored_actions:
                say(f"{gym.name}: what its policy did is not in the cache, so the recorded actions are random")
        opened(gym)
        return gym if gym.repeats else Tapes(gym, cache)
    path, title = hub.download(text) if text.startswith("hf:") else (Path(text).absolute(), "")
    source = detect(path, list_files)
    source.title = title
    may_have_actions = not decided.get("is_plain_video")
    if isinstance(source, Videos) and may_have_actions and (recordings := with_files_of_numbers(source, list_files)):
        try:
            return opened(recordings)
        except InputError as error:
            raise_if_passing(error)
            source.no_actions = f"the files beside its videos are not read as actions: {error}"
    return opened(source)


def open_as_asked(text: str, args: Namespace, list_files: Callable[[Path], Files] = walk) -> Source:
    """By a command's flags, or those that a run has stored. What was decided joins `args.readings`, for the run."""
    names = ("cameras", "action_keys", "actions_lead", "bgr", "max_trim", "cache")
    options: dict[str, Any] = {name: getattr(args, name) for name in names if name in args}
    options["list_files"] = list_files
    readings = {reading["data"]: reading for reading in getattr(args, "readings", [])}
    has_files = not text.startswith(("world:", "gym:"))
    if has_files and text not in readings and getattr(args, "reader", 4) == 3:
        readings[text] = legacy.reading_of_reader_3(open_source(text, **options, reading={"is_plain_video": True}))
    source = open_source(text, **options, reading=readings.get(text))
    if has_files:
        readings[text] = {"data": text, "is_plain_video": isinstance(source, Videos), "fps": float(source.fps)}
        readings[text] |= {"action_keys": list(source.action_keys), "actions_lead": source.actions_lead}
        args.readings = list(readings.values())
    return source


def with_files_of_numbers(videos: Videos, list_files: Callable[[Path], Files]) -> Recordings | None:
    """The same videos with the files beside them, if there are any. A lone video gets those that are named after it."""
    if videos.path.is_dir():
        if not any(name.lower().endswith(NUMBER_FILES) for name in videos.other_files):
            return None
        return Recordings(videos.path, list_files(videos.path), title=videos.title)
    key = set(stem_key(videos.path.name))
    numbers = {word for word in key if word.isdecimal()}
    files = {videos.path.name: stamp(videos.path)}
    for path in sorted(videos.path.parent.iterdir()):
        own = set(stem_key(path.name))
        is_its_own = own & key and numbers <= own <= key | ROLE_WORDS
        if path.name.lower().endswith(NUMBER_FILES) and is_its_own:
            files[path.name] = stamp(path)
    return Recordings(videos.path.parent, files, title=videos.name) if len(files) > 1 else None


def open_world(text: str) -> Source:
    name, _, count = text.removeprefix("world:").partition(":")
    require(name in WORLDS, f"{text} is not a built-in world: they are {', '.join('world:' + w for w in WORLDS)}")
    require(not count or (count.isdecimal() and int(count) > 0), f"{text}: {count} is not a number of episodes")
    world = WORLDS[name](Path(f"world-{name}"), {})
    world.count = int(count or world.count)
    return world


def open_environment(text: str) -> Environment:
    """One to step, whether or not it repeats its episodes."""
    require(text.startswith(("gym:", "world:")), f"{text} is not gym:ID or world:NAME")
    world = Gym(text) if text.startswith("gym:") else open_world(text)
    require(isinstance(world, Environment), f"{text} takes no actions")
    assert isinstance(world, Environment)
    world.open()
    return world


def files_under(root: str, files: Files) -> Files:
    if not root:
        return files
    return {name.removeprefix(f"{root}/"): stamp for name, stamp in files.items() if name.startswith(f"{root}/")}


def find_datasets(path: Path, files: Files) -> list[tuple[type[Source], str]]:
    """Each dataset among `files`, as its format and its root. One that is inside another does not count."""
    folder = path if path.is_dir() else path.parent
    found: list[tuple[type[Source], str]] = []
    for kind in sorted(
        sources.FORMATS, key=lambda kind: kind in (Arrays, Scenes, Videos)
    ):  # these take whatever is left
        # Loose scenes and videos count only where there is nothing else: other formats hold such files too.
        if found and kind in (Scenes, Videos):
            continue
        outer = tuple(f"{root}/" if root else "" for _, root in found)
        free = {name: stamp for name, stamp in files.items() if not name.startswith(outer)} if outer else files
        for root in sorted(kind.find(free)):
            parts = kind.divide(folder / root, files_under(root, free))
            found += [(kind, f"{root}/{part}".strip("/")) for part in parts]
        if kind is Arrays and not found and any(name.lower().endswith(".parquet") for name in files):
            raise InputError(f"{path} has parquet files but no meta/info.json: give the LeRobot dataset's own folder")
    return found


def detect(path: Path, list_files: Callable[[Path], Files] = walk) -> Source:
    require(path.exists(), f"{path} does not exist: give a dataset's path, or world:push")
    files = list_files(path)
    found = find_datasets(path, files)
    require(
        found,
        f"{path} is not a dataset: it has no LeRobot meta/info.json, Ctrl-World annotation/, HDF5, zarr or npz "
        "store, RLDS records, Lance table, frame shards, scene files, videos or numbered images",
    )
    folder = path if path.is_dir() else path.parent
    candidates = ", ".join(str(folder / root) for _, root in found[:20])
    require(len(found) == 1, f"{path} holds {len(found)} datasets. Give one or more to --data: {candidates}")
    kind, root = found[0]
    is_one_file = not path.is_dir() or root in files
    if is_one_file:
        name = root or path.name
        source = kind(folder / name, {"": files[name]})
    else:
        inside = files_under(root, files)
        source = kind(path / root, {name: own for name, own in inside.items() if name.lower().endswith(kind.suffixes)})
        source.other_files = [name for name in inside if name not in source.files]
    if root:
        near = [name for name in files if name.count("/") <= 1 and not f"{name}/".startswith(f"{root}/")]
        source.outer_files = {posixpath.relpath(name, root): files[name] for name in near}
    return source
