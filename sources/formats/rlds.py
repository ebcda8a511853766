"""RLDS, as TensorFlow Datasets writes it: features.json, and TFRecord files with an episode in each record."""

import io
import math
import posixpath
import re
import struct
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sources.base import Files, natural
from sources.formats.array_files import Columns, reading
from sources.formats.tables import Table, Tables
from sources.splits import side_of
from support.errors import InputError, import_extra, raise_if_passing, require
from support.storage.files import open_input, read_json

SHARD = re.compile(r"-([^-/]+)\.tfrecord-[0-9]+-of-[0-9]+$")
HEADER = struct.Struct("<QI")  # a record's length, and that length's checksum; its own checksum follows it
MAX_RECORD = 2 << 30  # protobuf's own limit
BY_MOVEMENT = [
    "action/world_vector",
    "action/rotation_delta",
    "action/gripper_closedness_action",
    "action/open_gripper",
]


def masked_checksum(raw: bytes) -> int:
    crc = import_extra("google_crc32c").value(raw)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def leaves(feature: dict[str, Any], path: str = "") -> dict[str, dict[str, Any]]:
    """The tensors, images and texts in features.json, by their keys in a record."""
    if "sequence" in feature:
        return leaves(feature["sequence"]["feature"], path)
    if "featuresDict" not in feature:
        return {path: feature}
    found: dict[str, dict[str, Any]] = {}
    for name, inner in sorted(feature["featuresDict"].get("features", {}).items()):
        found |= leaves(inner, f"{path}/{name}".lstrip("/"))
    return found


def as_column(stored: Any, feature: dict[str, Any]) -> np.ndarray:
    """A record's list of values → a row for each step. Images and texts stay bytes."""
    values = getattr(stored, stored.WhichOneof("kind") or "bytes_list").value
    tensor = feature.get("tensor", {})
    if not tensor or tensor.get("dtype") == "string":
        return np.array(list(values), object)
    shape = [int(side) for side in tensor.get("shape", {}).get("dimensions", [])]
    dtype = np.dtype(tensor["dtype"])
    if tensor.get("encoding", "none").lower() == "none":
        return np.array(values).astype(dtype).reshape(-1, *shape)
    rows = list(values)
    if tensor["encoding"].lower() == "zlib":
        size = math.prod(shape) * dtype.itemsize
        rows = [zlib.decompressobj().decompress(row, min(size, MAX_RECORD)) for row in rows]
    return np.frombuffer(b"".join(rows), dtype).reshape(-1, *shape)


class Rlds(Tables):
    format = "rlds"

    @staticmethod
    def find(files: Files) -> set[str]:
        return {posixpath.dirname(name) for name in files if ".tfrecord-" in name and SHARD.search(name)}

    def open(self) -> None:
        self.fps = 5.0  # RLDS does not say, so by default every frame is kept
        if re.fullmatch(r"[0-9.]+", self.path.name):  # a version, in the dataset's own folder
            self.title = self.path.parent.name
        described = read_json(self.file("features.json"))
        with reading(self.file("features.json")):
            features = leaves(described)
            for feature in features.values():  # so that a type that is none is blamed on this file
                if feature.get("tensor", {}).get("dtype", "string") != "string":
                    np.dtype(feature["tensor"]["dtype"])
        # A tensor whose size varies is stored in another way, and is no action or camera.
        self.features = {key: value for key, value in features.items() if "'-1'" not in str(value.get("tensor"))}
        require(any(key.startswith("steps/") for key in features), f"{self.path} has no steps, so it is not RLDS")
        self.example = import_extra("tfrecord.example_pb2").Example
        shards = sorted(filter(SHARD.search, self.files), key=natural)
        self.records = [(shard, *record) for shard in shards for record in self.records_in(shard)]
        table = next(self.first_tables())
        is_rt1 = BY_MOVEMENT[0] in table.columns
        self.choose_columns(table, [key for key in BY_MOVEMENT if key in table.columns and is_rt1])
        self.end_columns.may_be_stops = True  # Open X-Embodiment sets is_terminal in every demonstration
        self.choose_lead("from", "as RLDS has it")

    def unused_files(self) -> list[str]:
        return [name for name in self.files if name != "features.json" and not SHARD.search(name)]

    def records_in(self, shard: str) -> list[tuple[int, int, str]]:
        """For each record its place in the file, where it begins, and what is wrong with it. Only headers are read."""
        records: list[tuple[int, int, str]] = []
        try:
            with open_input(self.file(shard)) as file:
                size = file.seek(0, io.SEEK_END)
                offset = 0
                while offset < size:
                    file.seek(offset)
                    header = file.read(HEADER.size).ljust(HEADER.size)
                    length, checksum = HEADER.unpack(header)
                    is_whole = checksum == masked_checksum(header[:8]) and offset + length + 16 <= size
                    require(is_whole and length < MAX_RECORD, f"{shard} is damaged or cut short from here on")
                    records.append((len(records), offset, ""))
                    offset += length + 16
        except InputError as error:
            raise_if_passing(error)
            records.append((len(records), 0, str(error)))
        return records

    @cached_property
    def names(self) -> list[str]:
        return [f"{shard}/{place}" for shard, place, _, _ in self.records]

    @cached_property
    def numbers(self) -> list[int]:
        return [int(shard.split("-")[-3]) + place for shard, place, _, _ in self.records]

    def parsed(self, path: Path, offset: int) -> Any:
        with open_input(path) as file:
            file.seek(offset)
            length, _ = HEADER.unpack(file.read(HEADER.size))
            raw = file.read(length)
            is_whole = file.read(4) == struct.pack("<I", masked_checksum(raw))
        require(is_whole, f"{path} is damaged: this record's checksum is wrong")
        try:
            return self.example.FromString(raw).features.feature
        except import_extra("google.protobuf.message").DecodeError as error:
            raise InputError(f"{path} has a record that is no tf.Example") from error

    def table(self, index: int) -> Table:
        shard, _, offset, problem = self.records[index]
        require(not problem, problem)
        path = self.file(shard)
        stored = self.parsed(path, offset)
        steps: Columns = {}
        attributes = {}
        with reading(path):
            for key in [key for key in self.features if key in stored]:
                column = as_column(stored[key], self.features[key])
                if key.startswith("steps/"):
                    steps[key.removeprefix("steps/")] = column
                elif column.size == 1:
                    attributes[key.rpartition("/")[2]] = column.ravel()[0]
        split = side_of(SHARD.findall(shard)[0]) or "train"
        version = [shard, *self.files[shard], offset]
        return Table(path, steps, version, attributes=attributes, split=split)
