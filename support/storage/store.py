"""A folder of memory-mapped arrays that any number of processes fill together, and that survives being killed.

Each item is one .npy file, written whole or not at all, with its small arrays and its facts appended to it.
index.json is written last, and says that the folder is complete. An item that an earlier folder has already is linked
from there, and not made again.
"""

import fcntl
import io
import json
import mmap
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from support import ranks
from support.errors import InputError, ReadFailed, first_line, raise_if_passing, require
from support.logger import progress, say
from support.storage.files import atomic, digest, make_folder, slug, write_text

FORMAT = 1
OPEN_FILES = min(os.sysconf("SC_OPEN_MAX") // 2, 8192)  # half of `ulimit -n`
ABOUT = "about.json"  # a folder's key and its source; its time is when the folder was last used
# Folders whose keys differ only in these can share items.
OF_ONE_FOLDER = ("source", "episodes", "files", "code", "reader", "actions_lead", "drawn_by")
in_use: dict[Path, IO[bytes]] = {}


@lru_cache(maxsize=OPEN_FILES)
def mapped(load: Callable[[int], np.ndarray], item: int) -> np.ndarray:
    """The arrays that were used last, of all stores together: each holds a file open."""
    return load(item)


def npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran's order, and the type."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


@lru_cache(maxsize=4096)
def parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy_header(io.BytesIO(header))


def map_array(file: str | Path) -> np.ndarray:
    """As np.load maps it, but it parses each header only once. In a large cache most windows open a file."""
    try:
        with open(file, "rb", buffering=0) as opened:
            memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        start = 10 + int.from_bytes(memory[8:10], "little")  # after the magic, the version and the header's length
        shape, is_fortran, dtype = parse_header(memory[:start])
        return np.ndarray(shape, dtype, memory, start, order="F" if is_fortran else "C")
    except (OSError, ValueError, TypeError) as error:
        problem = f"{file} was removed or cannot be read, while its cache was in use ({first_line(error)})"
        raise ReadFailed(f"{problem}. Running again mends the cache.") from error


def in_threads(
    work: Callable[[int], Any], items: Iterable[int], description: str, total: int, is_threadsafe: bool = True
) -> None:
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
        if not is_threadsafe:
            return worker()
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


def read_trailer(path: str, tables: Sequence[str]) -> dict[str, Any] | None:
    """What follows an item's rows, or None if the file is absent or not whole."""
    try:
        with open(path, "rb") as file:
            shape, _, dtype = npy_header(file)
            file.seek(int(np.prod(shape)) * dtype.itemsize, os.SEEK_CUR)
            arrays = {name: np.lib.format.read_array(file) for name in tables}
            return json.load(file) | arrays | {"shape": shape, "bytes": file.tell()}
    except (FileNotFoundError, ValueError, EOFError):
        return None


def write_trailer(rows: RowWriter, facts: dict[str, Any], tables: Sequence[str]) -> None:
    rows.header()
    for name in tables:
        np.lib.format.write_array(rows.file, facts.get(name, np.empty(0)))
    rows.file.write(json.dumps({name: value for name, value in facts.items() if name not in tables}).encode())


def item_file(folder: Path, item: int) -> str:
    return f"{folder}/{item // 1000:03d}/{item:06d}.npy"


def read_note(path: Path) -> dict[str, Any]:
    """One of a folder's JSON files. What is absent or torn says nothing."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        return {}


def lock_file(folder: Path) -> Path:
    """What a job holds while it uses a folder. The first release's folders have only their index."""
    return folder / (ABOUT if (folder / ABOUT).exists() else "index.json")


def hold(folder: Path) -> None:
    """Mark a folder as used now, and keep `data.py caches --remove` off it until this process ends."""
    with suppress(OSError):  # a cache may be read-only, or on storage without locks
        if folder not in in_use:
            in_use[folder] = open(lock_file(folder), "rb")  # noqa: SIM115
            fcntl.flock(in_use[folder], fcntl.LOCK_SH)
        os.utime(folder / ABOUT)


class Store:
    """A subclass gives `items`, `label`, `write` and `estimate`. After `build`, `index` has its facts as columns."""

    tables: tuple[str, ...] = ()  # small arrays of each item, which are joined into one file for each name
    is_threadsafe = True  # whether items may be written by several threads

    def __init__(self, root: str, name: str, key: dict[str, Any]) -> None:
        self.key = {"format": FORMAT, **key}
        self.folder = Path(root, f"{slug(name)}-{key['kind']}-{digest(self.key)}")
        self.root = Path(root)
        self.index: dict[str, Any] = {}
        self.about: dict[str, Any] = {}  # for `data.py caches`
        self.earlier: dict[str, str] = {}  # by their marks, the files of other folders that are made alike
        self.reused: list[int] = []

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

    def marks(self, item: int) -> Iterator[str]:
        """The "stamp" and then the "signature" that its facts will have, if it has such. The first is the quicker."""
        return iter(())

    def reuse(self, item: int, earlier: str, target: Path) -> bool:
        """Make `target` from an earlier folder's file with the same mark. Returns whether that could be done."""
        try:
            os.link(earlier, target)
        except OSError:  # not every file system has links
            shutil.copyfile(earlier, target)
        return True

    def announce(self, missing: int, total: int, needed: float) -> None:
        reusing = ", reusing what earlier caches have" if self.earlier else ""
        say(f"caching {missing} of {total} items in {self.folder} (about {needed / 1e6:,.0f} MB{reusing})")

    def ways_out(self) -> str:
        """Of a disk that is too small."""
        return "move --cache, or remove old caches with `python data.py caches --remove`"

    def accept(self, facts: dict[str, Any]) -> str:
        """Why an item does not go with the others, if it does not. Called in order, while the index is made."""
        return ""

    def file(self, item: int) -> str:
        return item_file(self.folder, item)

    def load(self, item: int) -> np.ndarray:
        return map_array(self.file(item))

    def trailer(self, item: int) -> dict[str, Any] | None:
        facts = read_trailer(self.file(item), self.tables)
        return None if facts is None else facts | {"item": item}

    def find_earlier(self) -> dict[str, str]:
        def family(key: dict[str, Any]) -> str:
            return digest({name: value for name, value in key.items() if name not in OF_ONE_FOLDER})

        found = {}
        pattern = f"*-{self.key['kind']}-*/{ABOUT}"
        for about in sorted([*self.root.glob(pattern), *self.root.glob(f"*/{pattern}")]):
            if about.parent == self.folder or family(read_note(about).get("key", {})) != family(self.key):
                continue
            index = read_note(about.with_name("index.json"))
            for mark in ("stamp", "signature"):
                for item, value in zip(index.get("item", []), index.get(mark, [])):
                    found[value] = item_file(about.parent, item)
            for file in [] if index else about.parent.glob("[0-9]*/*.npy"):  # its build was interrupted
                facts = read_trailer(str(file), self.tables) or {}
                found |= {facts[mark]: str(file) for mark in ("stamp", "signature") if mark in facts}
        return found

    def is_known(self, item: int) -> bool:
        try:
            return any(mark in self.earlier for mark in self.marks(item))
        except (InputError, OSError):
            return False

    def take_earlier(self, item: int, target: Path) -> bool:
        try:
            for mark in self.marks(item) if self.earlier else ():
                facts = read_trailer(self.earlier[mark], self.tables) if mark in self.earlier else None
                if facts and mark in (facts.get("stamp"), facts.get("signature")):
                    return self.reuse(item, self.earlier[mark], target)
        except (InputError, OSError):
            target.unlink(missing_ok=True)  # making it meets the same fault, and names it
        return False

    def make(self, item: int) -> None:
        """Whoever holds an item's lock writes it. If that process dies, the lock goes and the next one does."""
        path = Path(self.file(item))
        if self.trailer(item):
            return
        path.parent.mkdir(exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            if not self.trailer(item):
                with atomic(path) as temporary:
                    if self.take_earlier(item, temporary):
                        self.reused.append(item)
                    else:
                        with open(temporary, "wb") as file:
                            self.fill(item, file)
            Path(f"{path}.lock").unlink(missing_ok=True)

    def fill(self, item: int, file: IO[bytes]) -> None:
        """An item is marked as skipped only if it fails twice, and by no fault of the storage or the machine."""
        for is_second in (False, True):
            rows = RowWriter(file)
            try:
                facts = self.write(item, rows.add)
                break
            except (InputError, OSError, MemoryError) as error:
                file.seek(0)
                file.truncate()
                rows = RowWriter(file)
                if is_second:
                    raise_if_passing(error, self.label(item))
                    if not isinstance(error, InputError):
                        raise
                facts = {"skipped": str(error)}
        write_trailer(rows, facts, self.tables)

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
        hold(self.folder)
        return True

    def build(self, shard: int = 0, shards: int = 1, alone: bool = False) -> None:
        """Make this shard's items, then whatever the others have not made; with `alone`, only this shard's.

        Nobody waits in a collective or polls, so a slow build trips no timeout and a dead shard hangs nobody.
        """
        if self.open():
            return
        items = self.items()
        make_folder(self.folder, "--cache")
        self.earlier = self.find_earlier()
        missing = [item for item in items if not os.path.exists(self.file(item))]
        needed = self.estimate(missing) if missing else 0
        if self.earlier and missing:  # as far as a sample shows, only a share of them takes new room
            sample = missing[:: len(missing) // 16 + 1]
            needed *= sum(not self.is_known(item) for item in sample) / len(sample)
        free = shutil.disk_usage(self.folder).free
        problem = f"the cache needs {needed / 1e9:.1f} GB, and {self.folder} has {free / 1e9:.1f}"
        require(needed < free, f"{problem}: {self.ways_out()}")
        self.announce(len(missing), len(items), needed)
        mine = items[shard::shards]
        try:
            with filelock.FileLock(self.folder / "index.lock"):
                if not read_note(self.folder / ABOUT):
                    write_text(self.folder / ABOUT, json.dumps({"key": self.key, **self.about}))
            hold(self.folder)
            in_threads(self.make, mine, self.key["kind"], len(mine), self.is_threadsafe)
            if alone and not all(os.path.exists(self.file(item)) for item in items):
                return
            if shards > 1:
                in_threads(self.make, reversed(items), "other shards", len(items), self.is_threadsafe)
            with filelock.FileLock(self.folder / "index.lock"):
                if not self.open():
                    self.write_index(items)
        except (OSError, ReadFailed) as error:
            raise InputError(f"cannot build {self.folder}: {first_line(error)}. Running again continues it.") from error
        if self.reused:
            say(f"{len(self.reused)} items were reused from earlier caches" + (" on this rank" if shards > 1 else ""))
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
        return np.asarray(map_array(self.folder / f"{name}.npy"))
