"""Physics scenes as runs of float32, in one cache file for each file of the source."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sources.align import report_skipped
from sources.base import HOLD_OUT_EVERY, Source
from sources.scenes import Scene, Scenes
from support import ranks
from support.store import Store, mapped


class SceneCache(Store):
    # A row for each scene: its file, its offset there, its type, and its counts of objects, statics, joints and frames.
    tables = ("scenes",)

    def __init__(self, source: Source, args: Namespace) -> None:
        assert isinstance(source, Scenes)
        self.source = source
        self.args = args
        key = {"kind": "scenes", "source": source.fingerprint, "files": args.max_episodes}
        super().__init__(args.cache, source.name, key)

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

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        rows = []
        broken = []
        kinds: list[str] = []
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
            rows.append([item, offset, kinds.index(scene.kind), *map(len, tables)])
            offset += len(flat)
        return {"scenes": np.array(rows, np.int64).reshape(-1, 7), "kinds": kinds, "broken": broken}

    def prepare(self) -> "SceneCache":
        """Build the cache with all ranks, if it is missing, and open it."""
        self.build(ranks.rank(), ranks.size())
        self.rows = self.table("scenes")
        broken = [reason for reasons in self.index["broken"] for reason in reasons]
        report_skipped(self.source, len(self.rows), broken, self.args.min_usable)
        self.kinds = [self.index["kinds"][item][kind] for item, _, kind in self.rows[:, :3].tolist()]
        self.lengths = self.rows[:, 6]
        return self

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
        """Every tenth scene of each type."""
        seen: Counter[str] = Counter()
        held_out = []
        for kind in self.kinds:
            seen[kind] += 1
            held_out.append(seen[kind] % HOLD_OUT_EVERY == HOLD_OUT_EVERY // 2)
        return np.array(held_out)
