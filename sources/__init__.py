"""Where episodes come from. `open_source` detects the format; a new one needs only a line in FORMATS."""

from collections.abc import Callable, Sequence
from pathlib import Path

from sources import hub
from sources.arrays import Arrays
from sources.base import Episode, Files, Source, walk
from sources.ctrlworld import CtrlWorld
from sources.environment import Environment
from sources.gym import Gym, Recorder
from sources.lance_tables import Lance
from sources.lerobot import LeRobot
from sources.maze import Maze
from sources.physics import Physics
from sources.push import Push, PushKeys
from sources.rlds import Rlds
from sources.scenes import Scenes
from sources.shards import Shards
from sources.tworoom import TwoRoom
from sources.videos import Videos
from sources.world import World
from support.errors import InputError, require

__all__ = ["Environment", "Episode", "Recorder", "Scenes", "Source", "World", "open_source"]

FORMATS: list[type[Source]] = [LeRobot, CtrlWorld, Rlds, Lance, Shards, Arrays, Scenes, Videos]
Hdf5 = Arrays  # its name in version 0.1.0
WORLDS: dict[str, type[Push | TwoRoom | Maze | Physics]] = {
    "push": Push,
    "push_keys": PushKeys,
    "tworoom": TwoRoom,
    "maze": Maze,
    "physics": Physics,
}


def open_source(
    text: str,
    cameras: Sequence[str] = (),
    action_keys: Sequence[str] = (),
    list_files: Callable[[Path], Files] = walk,
    recorder: Recorder | None = None,
) -> Source:
    """A dataset's path, a folder above it, `hf:OWNER/NAME`, `world:NAME[:EPISODES]` or `gym:ID[:EPISODES]`."""
    if text.startswith("world:"):
        source = open_world(text)
    elif text.startswith("gym:"):
        source = Gym(text, recorder)
    elif text.startswith("hf:"):
        folder, title = hub.download(text)
        source = detect(folder, list_files)
        source.title = title
    else:
        source = detect(Path(text).absolute(), list_files)
    source.cameras = list(cameras)
    source.action_keys = list(action_keys)
    source.open()
    return source


def open_world(text: str) -> Source:
    name, _, count = text.removeprefix("world:").partition(":")
    require(name in WORLDS, f"{text} is not a built-in world: they are {', '.join('world:' + w for w in WORLDS)}")
    require(not count or (count.isdecimal() and int(count) > 0), f"{text}: {count} is not a number of episodes")
    world = WORLDS[name](Path(f"world-{name}"), {})
    world.count = int(count or world.count)
    return world


def files_under(root: str, files: Files) -> Files:
    if not root:
        return files
    return {name.removeprefix(f"{root}/"): stamp for name, stamp in files.items() if name.startswith(f"{root}/")}


def find_datasets(path: Path, files: Files) -> list[tuple[type[Source], str]]:
    """Each dataset among `files`, as its format and its root. One that is inside another does not count."""
    folder = path if path.is_dir() else path.parent
    found: list[tuple[type[Source], str]] = []
    for kind in sorted(FORMATS, key=lambda kind: kind in (Arrays, Scenes, Videos)):  # these take whatever is left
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
        return kind(folder / name, {"": files[name]})
    inside = files_under(root, files)
    return kind(path / root, {name: stamp for name, stamp in inside.items() if name.lower().endswith(kind.suffixes)})
