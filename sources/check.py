"""What a dataset holds. It reads every frame, as building a cache would, and keeps nothing but the findings."""

import re
from dataclasses import dataclass, field
from typing import Any

from sources.align import actions_into_frames, align, gathered_notes, require_enough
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
    notes: list[str] = field(default_factory=list)
    has_reward: bool = False
    success: bool | None = None


def read_scenes(source: Any, index: int) -> Item:
    item = Item()
    for scene in source.scenes(index):
        if isinstance(scene, str):
            item.skipped.append(scene)
        else:
            item.lengths.append(len(scene.states))
    return item


def read_episode(source: Source, index: int, max_trim: int) -> Item:
    aligned = align(source, index, max_trim)
    episode = aligned.episode
    return Item(
        lengths=[aligned.length],
        sizes={size_of(frame) for frames in aligned.frames(range(aligned.length)) for frame in frames},
        embodiment=episode.embodiment,
        action_dim=actions_into_frames(episode, aligned.length, 1).shape[2],
        instruction=episode.instruction,
        notes=aligned.notes,
        has_reward=episode.reward is not None,
        success=episode.success,
    )


def check(source: Source, limit: int = 0, max_trim: int = 0) -> dict[str, Any]:
    indices = range(len(source.names))[: limit or None]
    found: dict[int, Item] = {}

    def read(index: int) -> None:
        try:
            is_scenes = isinstance(source, Scenes)
            found[index] = read_scenes(source, index) if is_scenes else read_episode(source, index, max_trim)
        except (InputError, OSError, MemoryError) as error:
            found[index] = Item(skipped=[f"{source.label(index)}: {error}"])

    in_threads(read, indices, "check", len(indices), source.is_threadsafe)
    items = [found[index] for index in indices]
    action_dims: dict[str, int] = {}  # by embodiment, of its first episode
    for name, item in zip(source.names, items):
        if item.lengths:
            usual = action_dims.setdefault(item.embodiment, item.action_dim)
            if item.action_dim != usual:
                item.lengths = []
                item.skipped = [f"{name}: it has {item.action_dim} action columns, not {usual}"]
    notes = source.notes + gathered_notes([source.label(index) for index in indices], [item.notes for item in items])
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
        "action_names": source.names_of(source.action_keys),
        "state_names": source.names_of(source.state_keys),
        "with_reward": sum(item.has_reward for item in items),
        "successes": sum(item.success is True for item in items),
        "failures": sum(item.success is False for item in items),
        "instructions": sorted({item.instruction for item in items if item.instruction})[:10],
        "notes": notes,
        "skipped": [reason for item in items for reason in item.skipped],
    }


def print_findings(source: Source, findings: dict[str, Any]) -> None:
    say(str(source.path))
    for name, value in findings.items():
        separator = "\n" + " " * 16 if name in ("instructions", "notes", "skipped") else ", "
        text = separator.join(part.replace("\n", "\\n") for part in value) if isinstance(value, list) else str(value)
        say(f"  {name:<14}{text or 'none'}")


def require_usable(source: Source, findings: dict[str, Any], min_usable: float) -> None:
    require_enough(source, findings["episodes"], findings["skipped"], min_usable)


def require_force(source: Source) -> None:
    has_force = any(re.search("force|tactile|wrench", name.lower()) for name in source.columns + source.cameras)
    columns = ", ".join(source.columns)
    require(has_force, f"{source.path} has no force or tactile column, and one is required: {columns}")
