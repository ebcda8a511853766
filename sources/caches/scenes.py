"""Physics scenes as runs of float32, in one cache file for each file of the source."""

import hashlib
import math
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sources import splits
from sources.align import report_skipped
from sources.base import HOLD_OUT_EVERY, Source, numbers_in
from sources.formats.scenes import Scene, Scenes
from support import ranks
from support.errors import names_passing_fault
from support.storage.files import digest, open_input
from support.storage.store import Store, mapped


def checksum(numbers: np.ndarray) -> str:
    return hashlib.sha256(numbers.tobytes()).hexdigest()[:16]


class SceneCache(Store):
    # A row for each scene: its file, its offset there, its type, and its counts of objects, statics, joints and frames.
    tables = ("scenes",)

    def __init__(self, source: Source, args: Namespace) -> None:
        assert isinstance(source, Scenes)
        self.source = source
        self.args = args
        key = {"kind": "scenes", "source": source.fingerprint, "files": args.max_episodes}
        super().__init__(args.cache, source.name, key)
        # The first release took a file that it had no permission to read for a broken one.
        if self.open() and any(names_passing_fault(text) for texts in self.index["broken"] for text in texts):
            super().__init__(args.cache, source.name, key | {"reader": 2})
        self.about = source.about
        self.kept_split: dict[int, bool] = {}  # by scene, whether a resumed run holds it out

    def items(self) -> Sequence[int]:
        return range(len(self.source.names))[: self.args.max_episodes or None]

    def label(self, item: int) -> str:
        return self.source.names[item]

    def estimate(self, items: Sequence[int]) -> float:
        total = 0.0
        for name in map(self.label, items):
            size, _, _ = self.source.files.get(name, (0, 0, 0))
            total += size / 10 if name.lower().endswith(".jsonl") else size  # an archive is about as dense as floats
        return total

    def marks(self, item: int) -> Iterator[str]:
        name = self.label(item)
        if name in self.source.files:  # a built-in world has none
            yield digest([name, self.source.files[name]])
            with open_input(self.source.file(name)) as file:
                hashed = hashlib.sha256()
                while block := file.read(1 << 24):
                    hashed.update(block)
            yield hashed.hexdigest()[:16]

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        rows = []
        broken = []
        kinds: list[str] = []
        checksums = []
        offset = 0
        for scene in self.source.scenes(item):
            if isinstance(scene, str):
                broken.append(scene)
                continue
            if scene.kind not in kinds:
                kinds.append(scene.kind)
            tables = [scene.objects, scene.statics, scene.joints, scene.states]
            flat = np.concatenate([scene.world, *(table.ravel() for table in tables)])
            add(flat)
            checksums.append(checksum(flat))
            rows.append([item, offset, kinds.index(scene.kind), *map(len, tables)])
            offset += len(flat)
        facts = {"scenes": np.array(rows, np.int64).reshape(-1, 7), "kinds": kinds, "broken": broken}
        marks = list(self.marks(item)) if rows else []
        stamp, signature = marks or ("", "")
        return facts | {"stamp": stamp, "signature": signature, "checksums": checksums}

    def prepare(self) -> "SceneCache":
        """Build the cache with all ranks, if it is missing, and open it."""
        self.build(ranks.rank(), ranks.size())
        self.rows = self.table("scenes").copy()
        if len(self.index.get("checksums", [])) == len(self.index["item"]):  # a reused file names its old place
            self.rows[:, 0] = np.repeat(self.index["item"], [len(own) for own in self.index["checksums"]])
        broken = [reason for reasons in self.index["broken"] for reason in reasons]
        report_skipped(self.source, len(self.rows), broken, self.args.min_usable)
        self.kinds = [self.index["kinds"][item][kind] for item, _, kind in self.rows[:, :3].tolist()]
        self.lengths = self.rows[:, 6]
        return self

    @cached_property
    def names(self) -> list[str]:
        """Each scene's file, and its place there if that is an archive."""
        items = self.rows[:, 0]
        places = np.arange(len(items)) - items.searchsorted(items)
        return [self.label(item) + (f"#{place}" if place else "") for item, place in zip(items.tolist(), places)]

    @cached_property
    def signatures(self) -> list[str]:
        if len(self.index.get("checksums", [])) == len(self.index["item"]):
            return [own for file in self.index["checksums"] for own in file]
        # The first release kept none.
        ends = [int(offset) or None for offset in [*self.rows[1:, 1], 0]]
        return [checksum(mapped(self.load, item)[start:end]) for (item, start), end in zip(self.rows[:, :2], ends)]

    def scene(self, index: int) -> Scene:
        item, offset, _, objects, statics, joints, frames = self.rows[index].tolist()
        flat = np.asarray(mapped(self.load, item))
        parts = []
        for shape in [(3,), (objects, 6), (statics, 7), (joints, 7), (frames, objects, 6)]:
            size = math.prod(shape)
            parts.append(flat[offset : offset + size].reshape(shape))
            offset += size
        return Scene(self.kinds[index], *parts)

    def held_out(self) -> np.ndarray:
        """As a resumed run had it; else as the dataset's names say; else by each scene's own number or place."""
        items = self.rows[:, 0].tolist()
        held_out = splits.own_split(self.source, items, [""] * len(items))
        if self.source.side:
            held_out[:] = self.source.side == "val"
        elif not held_out.any():
            held_out = self.held_out_by_number()
        if not splits.with_twins(held_out, self.signatures).all():
            held_out = splits.with_twins(held_out, self.signatures)
        return splits.with_kept(held_out, self.kept_split, self.signatures)

    def held_out_by_number(self) -> np.ndarray:
        """Where a type's files are numbered apart from the others', a scene's own number decides. Else its place."""
        held_out = self.held_out_by_place()
        series = defaultdict(list)  # the scenes whose names differ only in their numbers
        for scene, name in enumerate(self.names):
            series[re.sub("[0-9]+", "", name)].append(scene)
        for scenes in series.values():
            names = [self.names[scene] for scene in scenes]
            are_files = all(name.lower().endswith(".jsonl") for name in names)
            if are_files and len(scenes) > 1 and len({self.kinds[scene] for scene in scenes}) == 1:
                held_out[scenes] = splits.by_number(numbers_in(names), names)
        return held_out

    def held_out_by_place(self) -> np.ndarray:
        """Every tenth scene of each type."""
        seen: Counter[str] = Counter()
        held_out = []
        for kind in self.kinds:
            seen[kind] += 1
            held_out.append(seen[kind] % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2)
        return np.array(held_out)
