"""What a source is: a numbered list of episodes, read on demand, that knows nothing of models."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from sources.ends import EndColumns
from sources.formats import roles
from sources.order import Names, known_order, order_like
from support.errors import InputError, require
from support.storage.files import digest

HOLD_OUT_EVERY = 10  # episodes, unless a dataset has a split of its own
MOST_CHOICES = 64  # distinct actions, up to which they are taken for discrete unless the user says
USUAL_RATE = 5  # kept frames a second, as in Ctrl-World
Files = dict[str, tuple[int, int, int]]  # path under a root → size, and times of modification and of change
COLOUR_WORDS = ("rgb", "rgba", "color", "colour")
NOT_COLOUR_WORDS = dict.fromkeys(["depth", "depths", "depthmap", "disparity", "pointcloud"], "depth")
NOT_COLOUR_WORDS |= dict.fromkeys(["mask", "masks", "seg", "segmentation", "semantic"], "mask")
Frame = Any  # (H, W, 3) uint8 or uint16, a PIL image, a PyAV frame, or a function from a side in px to a PIL image


@dataclass
class Episode:
    views: Mapping[str, Iterable[Frame]]  # by camera: a View, an array, a list, or a generator
    length: int | None  # the frames that its rows call for; None if it has no rows
    actions: np.ndarray | None = None  # (length − 1 or more, A): row t leads from frame t to frame t + 1
    state: np.ndarray | None = None  # (length, S)
    instruction: str = ""
    task: str = ""
    embodiment: str = ""
    split: str = ""  # "train" or "val", if the dataset has a split of its own
    first_pose: np.ndarray | None = None  # (A,), where actions are poses: the one at frame 0
    estimated: bool = False  # whether `length` is only a guess
    latents: Callable[[], np.ndarray] | None = None  # → (length, V, C, h, w), if the dataset comes with them
    reward: np.ndarray | None = None  # (length − 1 or more,): row t is the reward for action t
    success: bool | None = None
    may_lack: int = 0  # frames that its format is known to leave out at the end
    clock: Callable[[], tuple[np.ndarray, float]] | None = None  # → each frame's second and the usual gap, if its own
    notes: list[str] = field(default_factory=list)
    solved: np.ndarray | None = None  # (length,): whether the task is done in each frame, if the dataset says when
    first_reward: float = 0.0  # of an action that led to frame 0
    terminated: bool | None = None  # whether the world ended it, and not a time limit or the recorder


@dataclass
class Source:
    """A format. It gives `find`, `open`, `names` and `episode`; an InputError from `episode` skips that episode."""

    path: Path
    files: Files
    cameras: list[str] = field(default_factory=list)
    action_keys: list[str] = field(default_factory=list)
    fps: float = 10.0
    columns: list[str] = field(default_factory=list)
    no_actions: str = ""  # why there are none, and the remedy
    notes: list[str] = field(default_factory=list)
    state_keys: list[str] = field(default_factory=list)
    column_names: dict[str, list[str]] = field(default_factory=dict)  # for each vector column, its numbers' names
    title: str = ""  # its name, where the path's last part is none
    discrete_actions: bool | None = None  # if its format says
    actions_lead: str = ""  # "from" their own row's frame, or "to" it. It holds the user's choice, like `cameras`
    bgr: bool = False  # whether red and blue are swapped
    max_trim: int = 0  # frames that the user knows a video to lack at its end
    side: str = ""  # "train" or "val", if it is one side of a split whose other side is another dataset
    same_robot_as: int | None = None  # for such a held-out side, the other's place in --data
    held_out_names: list[str] = field(default_factory=list)  # that its metadata list: names, numbers or ranges
    other_files: list[str] = field(default_factory=list)  # under its root, but without one of its `suffixes`
    outer_files: Files = field(default_factory=dict)  # beside its root in the folder that was given, as ../NAME
    unused_columns: list[str] = field(default_factory=list)
    white_levels: dict[str, int] = field(default_factory=dict)  # of its 16-bit cameras
    known_actions: list[str] = field(default_factory=list)  # the columns that its format takes in any case
    has_rate_from_beside: bool = False  # whether `fps` comes from a video or a note beside its episodes' files
    end_columns: EndColumns = field(default_factory=EndColumns)
    robot: str = ""  # its kind, if all its episodes have one and it says
    orders: dict[str, list[int]] = field(default_factory=dict)  # by role, if `take_order` has changed it
    left_over: dict[int, int] = field(default_factory=dict)  # by episode, its first frames that are the one before's
    footage: dict[int, Any] = field(default_factory=dict)  # by episode, for those that show how its cameras behave

    format = ""
    why_actions_lead = ""  # what decided `actions_lead`, if the format leaves any doubt
    has_clocks = False  # whether each episode has a rate of its own
    code = ""  # a digest of the code that makes it, if it has no files
    holds = "video"  # or "scenes"
    time_limit = 0  # steps after which its world truncates an episode, if it says
    tells_ends = False  # whether its episodes say if they were `terminated`
    silence_fails = False  # whether an episode that never mentions success has failed, if others have succeeded
    has_latents = False  # whether it comes with its own
    is_threadsafe = True  # whether several threads may read its episodes
    survives_fork = True  # whether a forked process may read it
    suffixes: ClassVar[tuple[str, ...]] = ("",)  # of the files that matter, in lower case

    @staticmethod
    def find(files: Files) -> set[str]:
        """The datasets of this format among `files`: folders or files, relative to the root, with "" for the root."""
        raise NotImplementedError

    @staticmethod
    def divide(path: Path, files: Files) -> list[str]:
        """The datasets in a folder that `find` named, where only opening files can tell. By default it is one."""
        return [""]

    def open(self) -> None:
        """Read just enough to set the fields above. `cameras` and `action_keys` hold the user's choice."""

    @cached_property
    def names(self) -> Sequence[str]:
        raise NotImplementedError

    def episode(self, index: int) -> Episode:
        raise NotImplementedError

    def take_order(self, known: Sequence[Names]) -> Names:
        """Take the order of cameras and joints that a model knows, and return the names. A simulator keeps its own."""
        own: Names = {"robot": self.robot, "cameras": list(self.cameras)}
        own |= {"actions": self.names_of(self.action_keys), "state": self.names_of(self.state_keys)}
        for role in ("cameras", "actions", "state") if not self.code else ():
            order = order_like(own[role], known_order(own, role, known))
            if order != sorted(order):
                own[role] = [own[role][place] for place in order]
                self.orders[role] = order
                self.notes.append(f"the order of its {role} is matched by name: {', '.join(own[role])}")
        self.cameras = list(own["cameras"])
        self.left_over = {}  # these were found with the cameras that it had before
        self.footage = {}
        return own

    def ordered_episode(self, index: int) -> Episode:
        """With its actions and its state in their `orders`."""

        def ordered(rows: np.ndarray | None, role: str) -> np.ndarray | None:
            order = self.orders.get(role)
            return rows[..., order] if order and rows is not None and rows.shape[-1] == len(order) else rows

        episode = self.episode(index)
        return replace(
            episode,
            actions=ordered(episode.actions, "actions"),
            first_pose=ordered(episode.first_pose, "actions"),
            state=ordered(episode.state, "state"),
        )

    def in_place(self, index: int) -> np.ndarray | None:
        """An episode's frames (T, 3, H, W), if they can be memory-mapped where they are."""
        return None

    def unused_files(self) -> list[str]:
        return self.other_files

    def outer_stamps(self) -> Files:
        """Those of its `outer_files` that it reads."""
        return {}

    @cached_property
    def numbers(self) -> Sequence[int]:
        """Each episode's own number, which does not change when others come or go. It decides the split."""
        return numbers_in(self.names)

    @property
    def name(self) -> str:
        return self.title or (self.path.stem if self.path.is_file() else self.path.name)

    @property
    def usual_stride(self) -> int:
        """Every how many frames one is kept, unless the user says."""
        return max(1, round(self.fps / USUAL_RATE))

    def label(self, index: int) -> str:
        """An episode's name. A dataset of one file has only its own."""
        return self.names[index] or self.name

    def names_of(self, keys: list[str]) -> list[str]:
        """What each number in these columns is called, as far as the dataset says."""
        names = [name for key in keys for name in self.column_names.get(key, [])]
        order = self.orders.get("actions" if keys == self.action_keys else "state" if keys == self.state_keys else "")
        return [names[place] for place in order] if order else names

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever a file does. Caches are keyed by it."""
        return digest([str(self.path.resolve()), self.all_stamps])

    @cached_property
    def all_stamps(self) -> str:
        """Like the fingerprint, but a move leaves it as it is."""
        return self.hash_files(3)

    @cached_property
    def identity(self) -> str:
        """Survives copying the dataset elsewhere."""
        return f"{self.format} {self.hash_files(1)[:8]}"

    @property
    def about(self) -> dict[str, Any]:
        """What a cache keeps, so that `data.py caches` can tell whether it is still of use."""
        return {"source": str(self.path), "fingerprint": self.fingerprint, "is_generated": bool(self.code)}

    def hash_files(self, fields: int) -> str:
        """Of every file's name, and the first `fields` of its stamp."""
        stamps = np.fromiter(chain.from_iterable(self.files.values()), "<i8").reshape(-1, 3)
        return hashlib.sha256(os.fsencode("\0".join(self.files)) + stamps[:, :fields].tobytes()).hexdigest()

    def file(self, name: str) -> Path:
        """Metadata can name only files that were found under the root."""
        require(name in self.files, f"{name} is missing")
        return self.path / name if name else self.path

    def choose_cameras(self, available: list[str], left_out: Mapping[str, str] | None = None) -> None:
        """The user's choice, or else all but those that are `left_out`, for the reasons given there."""
        require(available, f"{self.path} has no camera with any files")
        if not self.cameras:
            unused = [f"{name} is left out as {reason}" for name, reason in (left_out or {}).items()]
            self.cameras = [name for name in available if name not in (left_out or {})]
            require(self.cameras, f"{self.path} has no colour camera: {'; '.join(unused)}. Name one with --cameras.")
            self.notes += [f"{note}; --cameras can ask for it" for note in unused]
            return
        chosen = []
        for wanted in self.cameras:
            endings = [name for name in available if name.endswith((f".{wanted}", f"/{wanted}"))]
            matches = [wanted] if wanted in available else endings
            require(len(matches) == 1, f"--cameras {wanted}: {self.name} has {', '.join(available)}")
            chosen += matches
        self.cameras = list(dict.fromkeys(chosen))

    def choose_actions(
        self, columns: list[str], read: Callable[[str], np.ndarray] | None = None, known: Sequence[str] = ()
    ) -> None:
        """The user's columns, or else all that hold actions, without those that say the same as another.

        `read` gives a column's rows in one episode. `known` are the columns that a format takes in any case.
        """
        self.columns = columns
        self.known_actions = list(known)
        for key in self.action_keys:
            require(key in columns, f"--action_keys {key}: {self.name} has {', '.join(columns)}")
        if self.action_keys:
            return
        candidates = roles.action_columns(columns)
        self.action_keys = roles.distinct_actions(candidates, list(known), read) if read else candidates
        if not self.action_keys:
            problem = "several columns move the same arm" if candidates else "it has no `action` column"
            self.no_actions = f"{problem}; choose with --action_keys from: {', '.join(candidates or columns) or 'none'}"

    def choose_lead(self, way: str, reason: str) -> None:
        """Whether a row's action leads "from" that row's frame or "to" it, unless the user has said."""
        self.why_actions_lead = "by --actions_lead" if self.actions_lead else reason
        self.actions_lead = self.actions_lead or way
        if self.actions_lead == "to":
            self.notes.append(f"the action in row t was taken before frame t, {self.why_actions_lead}")

    def lacks(self, needs: Sequence[str]) -> str:
        """Why it cannot feed a trainer with these NEEDS, or nothing if it can."""
        if "video" in needs and self.holds != "video":
            return f"{self.name} is {self.format}, and video is needed"
        if "scenes" in needs and self.holds != "scenes":
            return f"{self.name} is {self.format}, and physics scenes are needed"
        if "actions" in needs and self.no_actions:
            return f"{self.name} has no actions to learn from: {self.no_actions}"
        return ""

    def refuse_to_hold(self, folder: Path, flag: str) -> None:
        inside = self.path.is_dir() and folder.resolve().is_relative_to(self.path.resolve())
        problem = f"{folder} is inside the dataset {self.path}, which is never written to"
        require(not inside, f"{problem}: give another {flag}")


def natural(name: str) -> list[Any]:
    """A sort key under which 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def numbers_in(names: Sequence[str]) -> list[int]:
    """The sum of the numbers in each name, without those that all names share. A name with none gets its checksum."""
    fields = [re.findall(r"[0-9]{1,18}", re.sub(r"\.\w+$", "", name)) for name in names]
    shared = set()
    if len({len(own) for own in fields}) == 1:
        shared = {place for place, values in enumerate(zip(*fields)) if len(set(values)) == 1}
    return [
        sum(int(digits) for place, digits in enumerate(own) if place not in shared) if own else name_checksum(name)
        for name, own in zip(names, fields)
    ]


def name_checksum(name: str) -> int:
    return zlib.crc32(os.fsencode(name))


def other_than_colour(name: str) -> str:
    """What a camera's name says that it holds, "depth" or "mask", unless that is colour."""
    words = roles.words_of(name)
    if "to" in words:  # as in aligned_depth_to_color
        words = words[: words.index("to")]
    for word in reversed(words):  # the last counts, as in depth_camera_rgb
        if word in COLOUR_WORDS:
            return ""
        if word in NOT_COLOUR_WORDS or word.endswith("depth"):
            return NOT_COLOUR_WORDS.get(word, "depth")
    return ""


def stamp(path: Path | os.DirEntry[str]) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except FileNotFoundError:  # a broken link: whoever opens it names it
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def walk(root: Path) -> Files:
    """Every file under `root`, through links, without hidden ones such as .DS_Store, but for zarr's."""
    if not root.is_dir():
        return {root.name: stamp(root)}
    files = {}
    seen = set()
    folders = [(str(root), "")]
    while folders:
        folder, prefix = folders.pop()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            entries = list(os.scandir(folder))
        except PermissionError as error:
            if prefix == "lost+found/":
                continue
            raise InputError(f"cannot read {folder}: {error.strerror}") from error
        for entry in entries:
            if (entry.name.startswith(".") and entry.name != ".zgroup") or entry.name == "__MACOSX":
                continue
            if entry.is_dir():
                folders.append((entry.path, f"{prefix}{entry.name}/"))
            else:
                files[prefix + entry.name] = stamp(entry)
    return {name: files[name] for name in sorted(files)}


def solved_frames(successes: np.ndarray | None, length: int, follow_their_row: bool) -> np.ndarray | None:
    """`Episode.solved`, from a success column. One that is true throughout labels the episode, and says no more."""
    if successes is None or successes.ndim != 2 or len(successes) < length - 1 or (successes > 0).all():
        return None
    solved = successes.max(1) > 0
    if follow_their_row or len(solved) < length:
        solved = np.concatenate([[False], solved])
    solved[length - 1] = solved[length - 1 :].any()  # the last action's frame is not recorded
    return solved[:length]


def leaving(rows: np.ndarray | None, length: int, are_for_arriving: bool) -> np.ndarray | None:
    """Actions or rewards of `length` frames, so that row t leaves frame t. With a row fewer than frames, they do."""
    return rows[1:] if rows is not None and are_for_arriving and len(rows) >= length else rows


def first_reward(rewards: np.ndarray | None, length: int, are_for_arriving: bool) -> float:
    """What `leaving` cuts off."""
    if rewards is None or not are_for_arriving or len(rewards) < length:
        return 0.0
    return float(np.nan_to_num(rewards[0, 0], posinf=0, neginf=0))


def grouped(names: Iterable[str]) -> list[str]:
    """Files that differ only in their numbers are named once."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub("[0-9]+", "#", name), []).append(name)
    return [first + (f" and {len(rest)} like it" if rest else "") for first, *rest in groups.values()]


def numbered_names(column: str, width: int) -> list[str]:
    return [column] if width == 1 else [f"{column}[{place}]" for place in range(width)]


def as_matrix(values: Any, what: str) -> np.ndarray:
    """Rows of numbers of any type and shape → (rows, columns) float32."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(values, dtype=np.float32)
        return array.reshape(len(array), -1)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{what} is not a table of numbers with rows of one length") from error
