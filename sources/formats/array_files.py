"""HDF5, zarr and npz files, each opened as a tree of columns. A column has `shape`, `dtype` and slices of rows."""

import math
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import stamp
from support.errors import InputError, first_line, import_extra, require
from support.storage.files import open_input
from support.storage.store import npy_header

Columns = dict[str, Any]  # by path, such as "obs/front"
HDF5 = (".h5", ".hdf5")
ZARR_MARKERS = (".zgroup", "zarr.json")
MAX_DEPTH = 8  # of groups within groups
IN_MEMORY = 1 << 26  # bytes of a compressed npz column; a larger one is unpacked to a temporary file
unpacking = threading.Lock()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """These libraries have no error of their own for a damaged file."""
    try:
        yield
    except (
        OSError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is damaged or cut short: {first_line(error)}") from error


class Tree:
    """`group` is a path inside the file, and "" its top."""

    path: Path

    def groups(self, group: str) -> list[str]:
        """The names of the groups directly in it."""
        return []

    def columns(self, group: str) -> Columns:
        """Every array in or below it, by its path from there."""
        raise NotImplementedError

    def attributes(self, group: str) -> dict[str, Any]:
        return {}


class Hdf5Tree(Tree):
    """Links to other files are not followed: a dataset may name only its own."""

    def __init__(self, path: Path) -> None:
        import h5py
        import hdf5plugin  # noqa: F401 (registers Blosc)

        open_input(path).close()
        self.path = path
        self.file = h5py.File(path, "r", locking=False)

    def members(self, group: str) -> dict[str, Any]:
        import h5py

        node = self.file[group or "/"]
        return {key: node[key] for key in node if isinstance(node.get(key, getlink=True), h5py.HardLink)}

    def groups(self, group: str) -> list[str]:
        return [key for key, member in self.members(group).items() if hasattr(member, "keys")]

    def columns(self, group: str) -> Columns:
        found: Columns = {}
        for key, member in self.members(group).items():
            if hasattr(member, "keys") and group.count("/") < MAX_DEPTH:
                found |= {f"{key}/{name}": column for name, column in self.columns(f"{group}/{key}").items()}
            elif getattr(member, "shape", None) is not None and not member.external:
                found[key] = member
        return found

    def attributes(self, group: str) -> dict[str, Any]:
        return dict(self.file[group or "/"].attrs)


class ZarrColumn:
    """zarr fills in a missing chunk without a word, so the chunks of rows that are all filler are looked for."""

    def __init__(self, tree: "ZarrTree", array: Any) -> None:
        self.tree = tree
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        values = np.asarray(self.array[rows])
        if not isinstance(rows, slice) or not values.size or self.array.shards:
            return values
        is_filler = (values == self.array.fill_value).reshape(len(values), -1).all(1)
        for chunk in np.unique(((rows.start or 0) + np.flatnonzero(is_filler)) // self.array.chunks[0]).tolist():
            key = f"{self.array.path}/{self.array.metadata.encode_chunk_key((chunk,) + (0,) * (len(self.shape) - 1))}"
            # zarr does not write a blank chunk, and rewards and flags are mostly blank.
            may_be_blank = len(self.shape) < 3 and "action" not in self.array.path.lower()
            require(may_be_blank or self.tree.has(key), f"{key} is missing, or was all blank")
        return values


class ZarrTree(Tree):
    """Version 2 or 3, as a folder or a zip file."""

    def __init__(self, path: Path) -> None:
        import zarr

        self.path = path
        self.zipped: set[str] = set()
        store: Any = path
        top = ""
        if not path.is_dir():
            self.zipped = set(zipfile.ZipFile(path).namelist())
            store = zarr.storage.ZipStore(path, mode="r")
            top = min((name for name in self.zipped if name.endswith(ZARR_MARKERS)), key=len).rpartition("/")[0]
        self.top = zarr.open_group(store, mode="r", path=top)

    def has(self, key: str) -> bool:
        return key in self.zipped if self.zipped else (self.path / key).exists()

    def members(self, group: str) -> dict[str, Any]:
        node: Any = self.top[group] if group else self.top
        try:
            return dict(sorted(node.members()))
        except ValueError as error:
            if "imagecodecs" not in str(error):
                raise
        import_extra("imagecodecs.numcodecs").register_codecs(verbose=False)  # UMI's frames are JPEG XL
        return dict(sorted(node.members()))

    def groups(self, group: str) -> list[str]:
        return [key for key, member in self.members(group).items() if hasattr(member, "members")]

    def columns(self, group: str) -> Columns:
        found: Columns = {}
        for key, member in self.members(group).items():
            if not hasattr(member, "members"):
                found[key] = ZarrColumn(self, member)
            elif group.count("/") < MAX_DEPTH:
                below = self.columns(f"{group}/{key}".lstrip("/"))
                found |= {f"{key}/{name}": column for name, column in below.items()}
        return found

    def attributes(self, group: str) -> dict[str, Any]:
        return dict((self.top[group] if group else self.top).attrs)


@lru_cache(maxsize=16)
def unpacked(path: Path, version: tuple[int, ...], member: str) -> np.ndarray:
    """A member of a zip file can be read only from its start."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, is_fortran, dtype = npy_header(file)
        order: Any = "F" if is_fortran else "C"
        size = math.prod(shape) * dtype.itemsize
        if size <= IN_MEMORY:
            return np.frombuffer(file.read(size), dtype).reshape(shape, order=order)
        room = shutil.disk_usage(tempfile.gettempdir()).free
        if size > room:
            raise MemoryError(f"{member} in {path} unpacks to {size / 1e9:.1f} GB: set TMPDIR to a disk with room")
        with tempfile.TemporaryFile() as spool:
            while spool.tell() < size and (block := file.read(1 << 24)):
                spool.write(block)
            spool.flush()
            return np.memmap(spool, dtype, "r", shape=shape, order=order)


class NpzColumn:
    def __init__(self, path: Path, member: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path = path
        self.member = member
        self.shape = shape
        self.dtype = dtype

    def __getitem__(self, rows: Any) -> np.ndarray:
        with unpacking:
            return unpacked(self.path, stamp(self.path), self.member)[rows]


class NpzTree(Tree):
    """Arrays of Python objects are passed over: reading one would run code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.found: Columns = {}
        with open_input(path) as file, zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                if member.endswith(".npy"):
                    with archive.open(member) as array:
                        shape, _, dtype = npy_header(array)
                    if not dtype.hasobject:
                        self.found[member.removesuffix(".npy")] = NpzColumn(path, member, shape, dtype)

    def groups(self, group: str) -> list[str]:
        return list(dict.fromkeys(key.partition("/")[0] for key in self.columns(group) if "/" in key))

    def columns(self, group: str) -> Columns:
        prefix = f"{group}/" if group else ""
        return {key.removeprefix(prefix): column for key, column in self.found.items() if key.startswith(prefix)}


class ColumnFiles(Tree):
    """A folder with an npz file for each column, as stable-worldmodel writes it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.found: Columns = {}
        for file in sorted(path.glob("[!.]*.npz")):
            for column in NpzTree(file).found.values():
                self.found.setdefault(file.stem, column)

    def columns(self, group: str) -> Columns:
        return self.found


def open_tree(path: Path) -> Tree:
    with reading(path):
        if path.name.lower().endswith(HDF5):
            return Hdf5Tree(path)
        if path.name.lower().endswith(".npz"):
            return NpzTree(path)
        return ColumnFiles(path) if (path / "ep_len.npz").exists() else ZarrTree(path)
