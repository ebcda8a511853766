"""Rigid-body scenes as JSON Lines: a header, then a frame a line. Alone, in a tree, or in .tar.gz archives."""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from sources.base import Files, Source, natural
from support.errors import InputError, first_line, raise_if_passing, require
from support.storage.files import json_lines, open_input

ARCHIVES = (".tar.gz", ".tgz")
MAX_SCENE = 1 << 30  # bytes of one scene in an archive
MAX_EXPANSION = 200  # of an archive, past its first 64 MiB; real scenes expand about 10 times
SHAPES = ("circle", "rectangle")
STATICS = ("segment", "circle")
JOINTS = ("PinJoint", "PivotJoint")


@dataclass
class Scene:
    """Units are px, seconds and radians, with y up."""

    kind: str  # the header's scenario_type
    world: np.ndarray  # (3,): gravity x, gravity y, timestep
    objects: np.ndarray  # (N, 6): index in SHAPES, width, height, mass, friction, elasticity
    statics: np.ndarray  # (S, 7): index in STATICS, x1, y1, x2, y2 (a circle's bounding box), friction, elasticity
    joints: np.ndarray  # (J, 7): index in JOINTS or 2, bodies a and b (−1 is the world), anchor a, anchor b
    states: np.ndarray  # (T, N, 6): x, y, vx, vy, angle, angular velocity

    @property
    def gravity(self) -> np.ndarray:
        return self.world[:2]

    @property
    def timestep(self) -> np.float32:
        return self.world[2]


def number(item: Any, *keys: str | int) -> float:
    name = ".".join(map(str, keys))
    try:
        for key in keys:
            item = item[key]
    except (LookupError, TypeError) as error:
        raise InputError(f"{name} is missing") from error
    require(type(item) in (int, float) and abs(item) < 1e30, f"{name} is {item!r}, not a finite number")
    return item


def point(item: Any, key: str) -> tuple[float, float]:
    return number(item, key, "x"), number(item, key, "y")


def items(line: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = line.get(key) or []
    are_objects = isinstance(found, list) and all(isinstance(item, dict) for item in found)
    require(are_objects, f"{key} is not a list of objects")
    return found


def ids_of(line: dict[str, Any]) -> list[str]:
    return [str(item.get("id", index)).removesuffix(".0") for index, item in enumerate(items(line, "objects"))]


def object_row(item: dict[str, Any]) -> list[float]:
    require(item.get("type") in SHAPES, f"an object's type is {item.get('type')!r}, not circle or rectangle")
    if item["type"] == "circle":
        width = height = 2 * number(item, "radius")
    else:
        width, height = number(item, "width"), number(item, "height")
    mass, friction, elasticity = (number(item, "material", key) for key in ("mass", "friction", "elasticity"))
    require(min(width, height, mass) > 0, "an object's size or mass is not above 0")
    return [SHAPES.index(item["type"]), width, height, mass, friction, elasticity]


def static_row(item: dict[str, Any]) -> list[float]:
    require(item.get("type") in STATICS, f"a static shape's type is {item.get('type')!r}, not segment or circle")
    if item["type"] == "segment":
        ends = [*point(item, "p1"), *point(item, "p2")]
    else:
        x, y = point(item, "center")
        radius = abs(number(item, "radius"))
        ends = [x - radius, y - radius, x + radius, y + radius]
    return [STATICS.index(item["type"]), *ends, number(item, "friction"), number(item, "elasticity")]


def joint_row(item: dict[str, Any], ids: list[str]) -> list[float]:
    row: list[float] = [JOINTS.index(item["type"]) if item.get("type") in JOINTS else len(JOINTS)]
    for key in ("body_a", "body_b"):
        body = str(item.get(key)).removesuffix(".0")
        row.append(ids.index(body) if body in ids else -1)
    for key in ("anchor_a", "anchor_b"):
        row += [number(item, key, 0), number(item, key, 1)] if key in item else [0, 0]
    return row


def parse_header(header: dict[str, Any]) -> Scene:
    """A scene with no states yet."""
    ids = ids_of(header)
    require(ids and len(set(ids)) == len(ids), "objects is missing or empty, or repeats an id")
    objects = np.array([object_row(item) for item in items(header, "objects")], np.float32)
    statics = np.array([static_row(item) for item in items(header, "static_geometry")], np.float32).reshape(-1, 7)
    joints = np.array([joint_row(item, ids) for item in items(header, "constraints")], np.float32).reshape(-1, 7)
    world = np.array([*point(header, "gravity"), number(header, "timestep")], dtype=np.float32)
    require(world[2] > 0, "timestep is not above 0")
    require(isinstance(header.get("scenario_type"), str), "scenario_type is missing")
    return Scene(header["scenario_type"], world, objects, statics, joints, states=np.empty(0))


def parse_state(line: dict[str, Any], ids: list[str]) -> np.ndarray:
    """(objects, 6), in the header's order."""
    objects = items(line, "objects")
    by_id = dict(zip(ids_of(line), objects))
    require(len(objects) == len(ids) and by_id.keys() == set(ids), "its objects are not the header's")
    rows = []
    for key in ids:
        item = by_id[key]
        motion = [*point(item, "position"), *point(item, "velocity")]
        rows.append([*motion, number(item, "angle"), number(item, "angular_velocity")])
    return np.array(rows, dtype=np.float32)


def parse_scene(file: IO[bytes], name: str) -> tuple[Scene, dict[str, Any], int]:
    """The scene, its header as written, and its last frame's number. An error names the line."""
    scene = None
    states = []
    last_frame = None
    for line_number, line in json_lines(file, name):
        try:
            if scene is None:
                header = line
                scene = parse_header(header)
                ids = ids_of(header)
                continue
            states.append(parse_state(line, ids))
            frame = int(number(line, "frame")) if "frame" in line else (last_frame or 0) + 1
            require(last_frame is None or frame == last_frame + 1, f"frame {frame} follows frame {last_frame}")
            last_frame = frame
        except InputError as error:
            raise InputError(f"{name} line {line_number}: {error}") from error
    if scene is None or last_frame is None:
        raise InputError(f"{name} has no frames")
    scene.states = np.stack(states)
    return scene, header, last_frame


def frame_lines(header: dict[str, Any], states: np.ndarray, first: int) -> Iterator[str]:
    """States as the lines that follow `header` in a scene file."""
    for frame, state in enumerate(states.astype(float).round(4).tolist(), first):
        objects = [
            {
                "id": item.get("id", index),
                "type": item["type"],
                "position": {"x": x, "y": y},
                "velocity": {"x": vx, "y": vy},
                "angle": angle,
                "angular_velocity": spin,
                "material": item["material"],
            }
            for index, (item, (x, y, vx, vy, angle, spin)) in enumerate(zip(header["objects"], state))
        ]
        yield json.dumps({"frame": frame, "objects": objects})


class Bounded(io.RawIOBase):
    """A decompressing stream that refuses to grow out of proportion."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.stream = gzip.GzipFile(fileobj=file)

    def read(self, size: int = -1) -> bytes:
        modest = self.stream.tell() <= (64 << 20) + MAX_EXPANSION * self.file.tell()
        require(modest, f"it expands past the limit of {MAX_EXPANSION} times its size")
        return self.stream.read(size)


class Scenes(Source):
    format = "scenes"
    holds = "scenes"
    suffixes = (".jsonl", *ARCHIVES)

    @staticmethod
    def find(files: Files) -> set[str]:
        names = [name.lower() for name in files]
        # A .jsonl beside videos is their captions or labels.
        videos = any(name.endswith((".mp4", ".webm", ".mov", ".mkv", ".avi")) for name in names)
        return {""} if not videos and any(name.endswith(Scenes.suffixes) for name in names) else set()

    def open(self) -> None:
        self.fps = 60.0
        self.no_actions = "physics scenes hold none"

    @cached_property
    def names(self) -> list[str]:
        return sorted(self.files, key=natural)

    def scenes(self, index: int) -> Iterator[Scene | str]:
        """The scenes of one file, and for each broken one the reason. An archive is never unpacked."""
        path = self.file(self.names[index])
        name = self.names[index] or path.name
        try:
            with open_input(path) as file:
                if not name.lower().endswith(ARCHIVES):
                    yield parse_scene(file, name)[0]
                    return
                try:
                    yield from self.members(file, name)
                except (InputError, tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
                    raise_if_passing(error, name)
                    yield f"{name} is not read to its end: {first_line(error)}"
        except InputError as error:
            raise_if_passing(error, name)
            yield str(error)

    def members(self, file: IO[bytes], name: str) -> Iterator[Scene | str]:
        with tarfile.open(fileobj=Bounded(file), mode="r|") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                require(member.size <= MAX_SCENE, f"{member.name} is past the limit of 1 GiB")
                hidden = member.name.rpartition("/")[2].startswith(".")
                if member.isfile() and member.name.lower().endswith(".jsonl") and not hidden:
                    try:
                        yield parse_scene(archive.extractfile(member) or io.BytesIO(), f"{name}/{member.name}")[0]
                    except InputError as error:
                        yield str(error)


def corners(width: float, height: float) -> list[tuple[float, float]]:
    return [(x * width / 2, y * height / 2) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
