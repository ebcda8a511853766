"""What a dataset holds. It reads every frame, as building a cache would, and keeps nothing but the findings."""

import re
from dataclasses import dataclass, field
from typing import Any

from sources.align import actions_into_frames, aligned_frames, is_trimmed, require_enough, usable_length
from sources.base import Source
from sources.frames import size_of
from sources.scenes import Scenes
from support.errors import InputError, require
from support.logs import say
from support.store import in_threads


@dataclass(slots=True)
class Item:
    """The findings on one episode, or on one file of scenes."""

    lengths: list[int] = field(default_factory=list)  # of what is usable in it
    skipped: list[str] = field(default_factory=list)
    sizes: set[tuple[int, int]] = field(default_factory=set)
    embodiment: str = ""
    action_dim: int = 0
    instruction: str = ""
    note: str = ""


def read_scenes(source: Scenes, index: int) -> Item:
    item = Item()
    for scene in source.scenes(index):
        if isinstance(scene, str):
            item.skipped.append(scene)
        else:
            item.lengths.append(len(scene.states))
    return item


def read_episode(source: Source, index: int) -> Item:
    name = source.names[index] or source.name
    counts: dict[str, int] = {}
    try:
        episode = source.episode(index)
        sizes = {size_of(frame) for frames in aligned_frames(episode, counts) for frame in frames}
        length = usable_length(episode, counts)
        action_dim = actions_into_frames(episode, length, 1).shape[2]
    except InputError as error:
        return Item(skipped=[f"{name}: {error}"])
    item = Item([length], [], sizes, episode.embodiment, action_dim, episode.instruction)
    if is_trimmed(episode, counts):
        item.note = f"{name} is trimmed to {length} frames: it has {episode.length} rows and frames {counts}"
    return item


def check(source: Source, limit: int = 0) -> dict[str, Any]:
    indices = range(len(source.names))[: limit or None]
    found: dict[int, Item] = {}

    def read(index: int) -> None:
        found[index] = read_scenes(source, index) if isinstance(source, Scenes) else read_episode(source, index)

    in_threads(read, indices, "check", len(indices))
    items = [found[index] for index in indices]
    action_dims: dict[str, int] = {}  # by embodiment, of its first episode
    for name, item in zip(source.names, items):
        if item.lengths:
            usual = action_dims.setdefault(item.embodiment, item.action_dim)
            if item.action_dim != usual:
                item.lengths = []
                item.skipped = [f"{name}: it has {item.action_dim} action columns, not {usual}"]
    notes = source.notes + sorted(item.note for item in items if item.note)
    if source.no_actions:
        notes.append(f"no actions: {source.no_actions}")
    sizes = sorted({size for item in items for size in item.sizes})
    return {
        "format": source.format,
        "episodes": sum(len(item.lengths) for item in items),
        "frames": sum(sum(item.lengths) for item in items),
        "fps": source.fps,
        "cameras": source.cameras,
        "sizes": [f"{width}x{height}" for height, width in sizes],
        "action_keys": source.action_keys,
        "action_dim": max(action_dims.values(), default=0),
        "instructions": sorted({item.instruction for item in items if item.instruction})[:10],
        "notes": notes,
        "skipped": [reason for item in items for reason in item.skipped],
    }


def print_findings(source: Source, findings: dict[str, Any]) -> None:
    say(str(source.path))
    for name, value in findings.items():
        separator = "\n" + " " * 16 if name in ("instructions", "notes", "skipped") else ", "
        text = separator.join(value) if isinstance(value, list) else str(value)
        say(f"  {name:<14}{text or 'none'}")


def require_usable(source: Source, findings: dict[str, Any], min_usable: float) -> None:
    require_enough(source, findings["episodes"], findings["skipped"], min_usable)


def require_force(source: Source) -> None:
    has_force = any(re.search("force|tactile|wrench", name.lower()) for name in source.columns + source.cameras)
    columns = ", ".join(source.columns)
    require(has_force, f"{source.path} has no force or tactile column, and one is required: {columns}")
