"""What a dataset holds. It reads every frame, as building a cache would, and keeps nothing but the findings."""

import json
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sources import agreement, splits
from sources.align import (
    actions_into_frames,
    align,
    blank_notes,
    gathered_notes,
    require_enough,
    state_notes,
    thumbnails,
)
from sources.base import Source
from sources.formats.scenes import Scenes
from sources.frames import size_of
from sources.views import checksums, stored_pixels
from support.errors import InputError, require
from support.legacy.datasets import READER
from support.logger import say, some_of
from support.storage.files import write_text
from support.storage.store import ABOUT, Store, hold, in_threads, read_note

COMPARED = 32  # episodes, whose pictures are compared with their actions
ON_OWN_LINES = ("instructions", "action_ranges", "notes", "skipped")


@dataclass(slots=True)
class Item:
    """The findings on one episode, or on one file of scenes."""

    lengths: list[int] = field(default_factory=list)  # of what is usable in it
    skipped: list[str] = field(default_factory=list)
    sizes: set[tuple[int, int]] = field(default_factory=set)
    embodiment: str = ""
    extremes: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))  # the least and the greatest actions
    state_dim: int = 0
    instruction: str = ""
    notes: list[str] = field(default_factory=list)
    has_reward: bool = False
    success: bool | None = None
    split: str = ""
    contents: str = ""
    motion: tuple[np.ndarray, np.ndarray] | None = None  # its pictures' changes, and its actions

    @property
    def action_dim(self) -> int:
        return self.extremes.shape[1]


def read_scenes(source: Any, index: int) -> Item:
    item = Item()
    for scene in source.scenes(index):
        if isinstance(scene, str):
            item.skipped.append(scene)
        else:
            item.lengths.append(len(scene.states))
    return item


def read_episode(source: Source, index: int, max_trim: int, compares: bool) -> Item:
    aligned = align(source, index, max_trim)
    episode = aligned.episode
    actions = actions_into_frames(episode, aligned.length, 1)[:, 0]
    sizes: set[tuple[int, int]] = set()
    small: list[list[np.ndarray]] = []
    for frames in aligned.live_frames(range(aligned.length)):
        sizes.update(map(size_of, frames))
        if compares and actions.size and len(small) < 2000:
            small.append([picture.mean(0) for picture in thumbnails(frames)])
    motion = None
    if len(small) > 1:
        by_camera = np.swapaxes(small, 0, 1)
        motion = np.concatenate([agreement.changes(own) for own in by_camera], 1), actions[1 : len(small)]
    _, contents = checksums(aligned.whole, stored_pixels(episode, aligned.views.values()))
    return Item(
        lengths=[aligned.length],
        sizes=sizes,
        embodiment=episode.embodiment,
        extremes=np.stack([actions.min(0), actions.max(0)]),
        state_dim=0 if episode.state is None else episode.state.shape[1],
        instruction=episode.instruction,
        notes=aligned.notes + blank_notes(aligned.blank_cameras()),
        has_reward=episode.reward is not None,
        success=episode.success,
        split=episode.split,
        contents=contents,
        motion=motion,
    )


def about_episodes(source: Source, usable: dict[int, Item], asked: Sequence[str]) -> dict[str, Any]:
    """The findings that take all the usable episodes together: their actions and their split."""
    first = next(iter(usable.values()))
    alike = [item for item in usable.values() if item.embodiment == first.embodiment]
    findings: dict[str, Any] = {}
    if first.action_dim:
        names = source.names_of(source.action_keys)
        names = names if len(names) == first.action_dim else [f"action[{place}]" for place in range(first.action_dim)]
        extremes = np.concatenate([item.extremes for item in alike])
        findings["action_ranges"] = [
            list(row) for row in zip(names, extremes.min(0).tolist(), extremes.max(0).tolist())
        ]
    if first.action_dim and source.why_actions_lead:
        when = f"the action in row t was taken {'before' if source.actions_lead == 'to' else 'after'} frame t"
        findings["actions_lead"] = f"{source.actions_lead} ({when}), {source.why_actions_lead}"
        findings["pictures"] = verdict_of_pictures(source, alike)
    labels = [source.label(index) for index in usable]
    contents = [item.contents for item in usable.values()]
    held_out, reason = splits.choose(source, list(usable), [item.split for item in usable.values()], contents, asked)
    findings["split"] = f"{held_out.sum()} held out, {reason}" if len(usable) > 1 else "the episode's end is held out"
    findings["held_out"] = np.array(labels)[held_out].tolist() if len(usable) > 1 else []
    findings["duplicates"] = splits.twins(labels, contents)
    return findings


def compared_among(source: Source, indices: range) -> range:
    return indices[:: len(indices) // COMPARED + 1] if source.why_actions_lead else range(0)


def read_items(source: Source, indices: range, compared: range, max_trim: int) -> list[Item]:
    found: dict[int, Item] = {}

    def read(index: int) -> None:
        try:
            if isinstance(source, Scenes):
                found[index] = read_scenes(source, index)
            else:
                found[index] = read_episode(source, index, max_trim, index in compared)
        except (InputError, OSError, MemoryError) as error:
            found[index] = Item(skipped=[f"{source.label(index)}: {error}"])

    in_threads(read, indices, "check", len(indices), source.is_threadsafe)
    items = [found[index] for index in indices]
    action_dims: dict[str, int] = {}  # by embodiment, of its first episode
    for index, item in zip(indices, items):
        if item.lengths:
            usual = action_dims.setdefault(item.embodiment, item.action_dim)
            if item.action_dim != usual:
                item.lengths = []
                item.skipped = [f"{source.label(index)}: it has {item.action_dim} action columns, not {usual}"]
    return items


def verdict_of_pictures(source: Source, items: Sequence[Item]) -> str:
    usable = [item for item in items if item.lengths]
    motions = [item.motion for item in usable if item.motion and item.embodiment == usable[0].embodiment]
    return agreement.verdict(motions, source.actions_lead)


def require_agreement(source: Source, cache: str, limit: int = 0) -> None:
    """Refuse a dataset of which `check` says DISAGREE. The verdict is kept in the cache, since it takes decoding."""
    compared = compared_among(source, range(len(source.names))[: limit or None])
    if not compared:
        return
    key = {"kind": "verdict", "source": source.fingerprint, "reader": READER, "episodes": limit}
    key |= {"cameras": source.cameras, "actions": source.action_keys, "max_trim": source.max_trim}
    folder = Store(cache, source.name, key).folder
    verdict = read_note(folder / ABOUT).get("verdict")
    if verdict is None:
        verdict = verdict_of_pictures(source, read_items(source, compared, compared, source.max_trim))
        with suppress(OSError):  # a cache may be read-only
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / ABOUT, json.dumps(source.about | {"verdict": verdict}))
    hold(folder)
    problem = f"the pictures of {source.path} contradict the way that its actions were read"
    remedy = f"or --actions_lead {source.actions_lead} if you know that they were read correctly"
    require(not verdict.startswith("DISAGREE"), f"{problem}: {verdict.removeprefix('DISAGREE: ')}, {remedy}")


def check(source: Source, limit: int = 0, max_trim: int = 0, held_out: Sequence[str] = ()) -> dict[str, Any]:
    indices = range(len(source.names))[: limit or None]
    items = read_items(source, indices, compared_among(source, indices), max_trim)
    labels = [source.label(index) for index in indices]
    notes = source.notes + gathered_notes(labels, [item.notes for item in items])
    notes += state_notes(labels, [item.state_dim for item in items], [item.embodiment for item in items])
    usable = {index: item for index, item in zip(indices, items) if item.lengths and item.contents}
    if source.no_actions:
        notes.append(f"no actions: {source.no_actions}")
    sizes = sorted({size for item in items for size in item.sizes})
    return {
        "format": source.format,
        "episodes": sum(len(item.lengths) for item in items),
        "frames": sum(sum(item.lengths) for item in items),
        "lengths": [length for item in items for length in item.lengths],
        "fps": source.fps,
        "cameras": source.cameras,
        "sizes": [f"{width}x{height}" for height, width in sizes],
        "action_keys": source.action_keys,
        "action_dim": max((item.action_dim for item in items if item.lengths), default=0),
        "action_names": source.names_of(source.action_keys),
        **(about_episodes(source, usable, held_out) if usable else {}),
        "state_names": source.names_of(source.state_keys),
        "with_reward": sum(item.has_reward for item in items),
        "successes": sum(item.success is True for item in items),
        "failures": sum(item.success is False for item in items),
        "instructions": sorted({item.instruction for item in items if item.instruction})[:10],
        "unused_columns": source.unused_columns,
        "unused_files": splits.unused_files(source),
        "notes": notes,
        "skipped": [reason for item in items for reason in item.skipped],
    }


def describe_lengths(lengths: list[int]) -> str:
    return f"{min(lengths)} to {max(lengths)}, with a median of {statistics.median(lengths):g}" if lengths else ""


def print_findings(source: Source, findings: dict[str, Any]) -> None:
    say(str(source.path))
    shown = findings | {"lengths": describe_lengths(findings["lengths"])}
    if "held_out" in findings:
        shown["held_out"] = some_of(findings["held_out"], 10)
    if "action_ranges" in findings:
        shown["action_ranges"] = [f"{name}: {low:.4g} to {high:.4g}" for name, low, high in findings["action_ranges"]]
        del shown["action_names"]
    for name, value in shown.items():
        separator = "\n" + " " * 18 if name in ON_OWN_LINES else ", "
        text = separator.join(part.replace("\n", "\\n") for part in value) if isinstance(value, list) else str(value)
        say(f"  {name:<16}{text or 'none'}")


def require_usable(source: Source, findings: dict[str, Any], min_usable: float) -> None:
    require_enough(source, findings["episodes"], findings["skipped"], min_usable)


def require_force(source: Source) -> None:
    has_force = any(re.search("force|tactile|wrench", name.lower()) for name in source.columns + source.cameras)
    columns = ", ".join(source.columns)
    require(has_force, f"{source.path} has no force or tactile column, and one is required: {columns}")
