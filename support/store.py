"""A folder of memory-mapped arrays that any number of processes fill together, and that survives being killed.

Each item is one .npy file, written whole or not at all, with its small arrays and its facts appended to it.
index.json is written last, and says that the folder is complete.
"""

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from support import ranks
from support.errors import InputError, first_line, require
from support.files import atomic, digest, make_folder, slug, write_text
from support.logs import progress, say

FORMAT = 1
OPEN_FILES = 128


@lru_cache(maxsize=OPEN_FILES)
def mapped(load: Callable[[int], np.ndarray], item: int) -> np.ndarray:
    """The arrays that were used last, of all stores together: each holds a file open."""
    return load(item)


def in_threads(work: Callable[[int], Any], items: Iterable[int], description: str, total: int) -> None:
    """Use all cores: decoders release the GIL. Items are taken one at a time, so memory stays flat."""
    queue = iter(items)
    taking = threading.Lock()
    stop = threading.Event()

    def worker() -> None:
        try:
            while not stop.is_set():
                with taking:
                    item = next(queue, None)
                if item is None:
                    return
                work(item)
                bar.update()
        except BaseException:
            stop.set()
            raise

    with progress(total=total, desc=description) as bar, ThreadPoolExecutor(ranks.cores()) as pool:
        try:
            for future in [pool.submit(worker) for _ in range(ranks.cores())]:
                future.result()
        finally:
            stop.set()


class RowWriter:
    """A .npy file that grows along its first axis."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.rows = 0
        self.like = np.empty(0, np.float32)  # no rows, of the type and shape of all

    def add(self, rows: np.ndarray) -> None:
        if not self.file.tell():
            self.like = rows[:0].copy()
            self.header()
        require(rows.shape[1:] == self.like.shape[1:], f"rows of {rows.shape[1:]} follow rows of {self.like.shape[1:]}")
        self.file.write(rows.astype(self.like.dtype, copy=False).tobytes())
        self.rows += len(rows)

    def header(self) -> None:
        # numpy pads a header so that its length does not depend on the number of rows.
        self.file.seek(0)
        header = {"descr": self.like.dtype.str, "fortran_order": False, "shape": (self.rows, *self.like.shape[1:])}
        np.lib.format.write_array_header_1_0(self.file, header)
        self.file.seek(0, os.SEEK_END)


class Store:
    """A subclass gives `items`, `label`, `write` and `estimate`. After `build`, `index` has its facts as columns."""

    tables: tuple[str, ...] = ()  # small arrays of each item, which are joined into one file for each name

    def __init__(self, root: str, name: str, key: dict[str, Any]) -> None:
        self.key = {"format": FORMAT, **key}
        self.folder = Path(root, f"{slug(name)}-{key['kind']}-{digest(self.key)}")
        self.index: dict[str, Any] = {}

    def items(self) -> Sequence[int]:
        raise NotImplementedError

    def label(self, item: int) -> str:
        raise NotImplementedError

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        """Pass the item's rows to `add`, and return its facts and tables. An InputError marks it as skipped."""
        raise NotImplementedError

    def estimate(self, items: Sequence[int]) -> float:
        """The bytes that `items` will take."""
        return 0

    def accept(self, facts: dict[str, Any]) -> str:
        """Why an item does not go with the others, if it does not. Called in order, while the index is made."""
        return ""

    def file(self, item: int) -> str:
        return f"{self.folder}/{item // 1000:03d}/{item:06d}.npy"

    def load(self, item: int) -> np.ndarray:
        return np.load(self.file(item), mmap_mode="r")

    def trailer(self, item: int) -> dict[str, Any] | None:
        """What follows an item's rows, or None if the file is absent or not whole."""
        try:
            with open(self.file(item), "rb") as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                file.seek(int(np.prod(shape)) * dtype.itemsize, os.SEEK_CUR)
                tables = {name: np.lib.format.read_array(file) for name in self.tables}
                return json.load(file) | tables | {"item": item, "shape": shape, "bytes": file.tell()}
        except (FileNotFoundError, ValueError, EOFError):
            return None

    def make(self, item: int) -> None:
        """Whoever holds an item's lock writes it. If that process dies, the lock goes and the next one does."""
        path = Path(self.file(item))
        if self.trailer(item):
            return
        path.parent.mkdir(exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            if not self.trailer(item):
                with atomic(path) as temporary, open(temporary, "wb") as file:
                    self.fill(item, file)
            Path(f"{path}.lock").unlink(missing_ok=True)

    def fill(self, item: int, file: IO[bytes]) -> None:
        rows = RowWriter(file)
        try:
            facts = self.write(item, rows.add)
        except InputError as error:
            file.seek(0)
            file.truncate()
            rows = RowWriter(file)
            facts = {"skipped": str(error)}
        rows.header()
        for name in self.tables:
            np.lib.format.write_array(file, facts.pop(name, np.empty(0)))
        file.write(json.dumps(facts).encode())

    def open(self) -> bool:
        """Read the index, if there is one and every file has the size that it had then."""
        try:
            index = json.loads((self.folder / "index.json").read_bytes())
            files = [*map(self.file, index["item"]), *(f"{self.folder}/{name}.npy" for name in self.tables)]
            if [os.stat(file).st_size for file in files] != index["bytes"] + index["table_bytes"]:
                return False
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return False
        self.index = index
        return True

    def build(self, shard: int = 0, shards: int = 1, alone: bool = False) -> None:
        """Make this shard's items, then whatever the others have not made; with `alone`, only this shard's.

        Nobody waits in a collective or polls, so a slow build trips no timeout and a dead shard hangs nobody.
        """
        if self.open():
            return
        items = self.items()
        make_folder(self.folder, "--cache")
        missing = [item for item in items if not os.path.exists(self.file(item))]
        needed = self.estimate(missing) if missing else 0
        free = shutil.disk_usage(self.folder).free
        problem = f"the cache needs {needed / 1e9:.1f} GB, and {self.folder} has {free / 1e9:.1f}"
        require(needed < free, f"{problem}: move --cache")
        say(f"caching {len(missing)} of {len(items)} items in {self.folder} (about {needed / 1e6:,.0f} MB)")
        mine = items[shard::shards]
        try:
            in_threads(self.make, mine, self.key["kind"], len(mine))
            if alone and not all(os.path.exists(self.file(item)) for item in items):
                return
            if shards > 1:
                in_threads(self.make, reversed(items), "other shards", len(items))
            with filelock.FileLock(self.folder / "index.lock"):
                if not self.open():
                    self.write_index(items)
        except OSError as error:
            raise InputError(f"cannot build {self.folder}: {first_line(error)}. Running again continues it.") from error
        require(self.open(), f"{self.folder} changed while it was being built: run again")

    def write_index(self, items: Sequence[int]) -> None:
        index: dict[str, Any] = {"key": self.key, "item": [], "bytes": [], "skipped": []}
        with ExitStack() as stack:
            paths = {name: stack.enter_context(atomic(self.folder / f"{name}.npy")) for name in self.tables}
            tables = {name: RowWriter(stack.enter_context(open(path, "wb"))) for name, path in paths.items()}
            for item in items:
                facts = self.trailer(item) or {"skipped": "its cache file vanished"}
                reason = facts.get("skipped") or self.accept(facts)
                if reason:
                    index["skipped"].append(f"{self.label(item)}: {reason}")
                    continue
                for name, table in tables.items():
                    table.add(facts.pop(name))
                index["shape"] = facts["shape"][1:]
                for name in facts.keys() - {"shape"}:
                    index.setdefault(name, []).append(facts[name])
            for table in tables.values():
                table.header()
        index["table_bytes"] = [(self.folder / f"{name}.npy").stat().st_size for name in self.tables]
        for leftover in [*self.folder.glob("*/.*.tmp"), *self.folder.glob(".*.tmp")]:
            leftover.unlink(missing_ok=True)
        write_text(self.folder / "index.json", json.dumps(index))

    def table(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))
