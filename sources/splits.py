"""Which episodes are held out. It depends on the episode, and not on its neighbours, so that a dataset can change."""

import math
import posixpath
import re
from collections.abc import Collection, Sequence
from fractions import Fraction
from itertools import chain, compress
from pathlib import Path

import numpy as np

from sources.base import HOLD_OUT_EVERY, Source, grouped, name_checksum
from sources.formats.roles import flattened, words_of
from support.errors import require
from support.storage.files import read_json, read_text

SIDES = dict.fromkeys(["train", "training"], "train")
SIDES |= dict.fromkeys(["val", "valid", "validation", "test", "testing", "eval", "evaluation"], "val")
SIDES |= dict.fromkeys(["heldout", "holdout"], "val")
TASK_WORDS = {"test", "testing", "eval", "evaluation"}  # which the name of a task may have too
FILLERS = {"data", "dataset", "set", "split", "episode", "episodes", "ep", "demo", "demos", "part", "shard"}
SUFFIX = re.compile(r"(\.zarr)?\.[a-z]\w{1,4}$", re.IGNORECASE)
USUAL_SHARE = Fraction(1, HOLD_OUT_EVERY)

# --------------------------------------------------------------------------------------------- a dataset's own split


def side_of(name: str) -> str:
    """What a split's name says: "train", "val", or nothing."""
    return next((SIDES[word] for word in words_of(name) if word in SIDES), "")


def sides_in(paths: Sequence[str]) -> list[str]:
    """Each path's side, by the outermost folder, or else the file's name, that tells the paths apart.

    test_tube/ is a task. So such a word counts only as a whole name, or where another path says train.
    """
    parts = [posixpath.splitext(path)[0].split("/") for path in paths]
    for depth in range(max(map(len, parts), default=0)):
        names = [own[depth] if depth < len(own) else "" for own in parts]
        sides = {name: side_of(name) for name in set(names)}
        if "train" not in sides.values():
            sides = {name: SIDES.get(name.lower(), "") for name in sides}
        if "val" in sides.values() and set(sides.values()) != {"val"}:
            return [sides[name] or "train" for name in names]
    return [""] * len(paths)


def is_held_out_name(name: str, neighbours: Collection[tuple[str, ...]]) -> bool:
    """As val_arm/, arm_test.h5 and test_data/ are, or eval_arm/ beside arm/. test_tube.h5 and drop_test.mp4 are tasks.

    `neighbours` has the `name_words` of the other files and folders.
    """
    words = name_words(name)
    rest = tuple(word for word in words if word not in SIDES)
    if rest == words:
        return False
    is_store = name.lower().endswith((".h5", ".hdf5", ".npz", ".zarr", ".zarr.zip", ".lance"))
    may_be_a_task = TASK_WORDS.issuperset(set(words) - set(rest))
    return not may_be_a_task or not rest or rest in neighbours or (is_store and words[-1] in SIDES)


def name_words(name: str) -> tuple[str, ...]:
    stem = re.sub("(?i)(held|hold)[ _-]out", "heldout", SUFFIX.sub("", name))
    return tuple(word for word in words_of(stem) if not word.isdecimal() and word not in FILLERS)


def named_held_out(paths: Sequence[str]) -> list[bool]:
    """For each path, whether its name or a folder's holds it out. A name that all the paths have says nothing."""
    parts = [path.split("/") for path in paths]
    names = set(chain.from_iterable(parts))
    shared = names.intersection(*parts)
    neighbours = set(map(name_words, names))
    sides = {name: "val" for name in names - shared if is_held_out_name(name, neighbours)}
    sides |= {name: "train" for name in names - shared if side_of(name) == "train"}
    found = [next((sides[name] for name in own if name in sides), "") == "val" for own in parts]
    return [False] * len(paths) if all(found) else found


def find_sides(sources: Sequence[Source]) -> None:
    """Datasets such as a/train and a/val are the two sides of one split, and so of one robot.

    So are one whose name holds it out, such as val.h5, and the one with its columns whose path is most like its own.
    """
    on_disk = [place for place, source in enumerate(sources) if not source.code]
    paths = [str(sources[place].path) for place in on_disk]
    unmarked = [[word for word in words_of(path) if word not in SIDES] for path in paths]
    for place, path, words in zip(on_disk, paths, unmarked):
        for other, other_path, other_words in zip(on_disk, paths, unmarked):
            if words == other_words and sides_in([path, other_path]) == ["val", "train"]:
                sources[place].side = "val"
                sources[place].same_robot_as = other
                sources[other].side = "train"

    named = compress(on_disk, named_held_out([sources[place].path.name for place in on_disk]))
    held_out = [sources[place] for place in named if not sources[place].side]
    for source in held_out:
        source.side = "val"
    for source in held_out:
        shared_words = {
            place: len(set(words) & set(words_of(str(source.path))))
            for place, words in zip(on_disk, unmarked)
            if sources[place].side != "val" and columns_of(sources[place]) == columns_of(source)
        }
        if shared_words:
            source.same_robot_as = max(shared_words, key=shared_words.__getitem__)
            sources[source.same_robot_as].side = "train"


def columns_of(source: Source) -> tuple[set[str], set[str]]:
    return set(source.cameras), set(source.names_of(source.action_keys))


def lists_of_episodes(source: Source) -> dict[str, list[str]]:
    """By file, the held-out episodes that it lists: val.txt and its like, or the val entry of splits.json."""
    found = {}
    for name in [*source.files, *source.other_files, *source.outer_files]:
        if not name.endswith((".txt", ".json")):
            continue
        stem, suffix = posixpath.splitext(name.lower().lstrip("./").removeprefix("meta/").removeprefix("splits/"))
        path = Path(posixpath.normpath(source.path / name))
        if suffix == ".txt" and SIDES.get(re.sub("_?(list|split|episodes)$", "", stem)) == "val":
            found[name] = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        elif suffix == ".json" and stem in ("split", "splits"):
            entries = flattened(read_json(path)).items()
            lists = [value for key, value in entries if side_of(key) == "val" and isinstance(value, list)]
            found[name] = [str(entry) for entries in lists for entry in entries]
    return found


def unused_files(source: Source) -> list[str]:
    lists = lists_of_episodes(source)
    return grouped(name for name in source.unused_files() if name not in lists)


def own_split(source: Source, items: Sequence[int], stated: Sequence[str]) -> np.ndarray:
    """Which of these episodes the dataset holds out, by what each has `stated`, by a list, or by their names."""
    listed = [entry for entries in lists_of_episodes(source).values() for entry in entries]
    by_name = np.array(sides_in(source.names))[list(items)] == "val"
    splits = np.array(stated) == "val", is_named(source, listed + source.held_out_names)[list(items)], by_name
    held_out = next((held_out for held_out in splits if held_out.any()), by_name)
    return held_out | np.array(named_held_out(source.names))[list(items)]


def is_named(source: Source, entries: Sequence[str]) -> np.ndarray:
    """For each episode, whether an entry gives its number, a range such as 8:10 that has it, its name or its folder."""
    named = np.zeros(len(source.names), bool)
    if not entries:
        return named
    wanted = {posixpath.splitext(entry.replace("\\", "/").strip("/"))[0] for entry in entries} | set(entries)
    numbers = {int(entry) for entry in entries if entry.isdecimal()}
    bounds = [match for entry in entries if (match := re.fullmatch(r"(\d*):(\d*)", entry))]
    for item, (name, number) in enumerate(zip(source.names, source.numbers)):
        parts = posixpath.splitext(name)[0].split("/")
        runs = ("/".join(parts[first:stop]) for stop in range(1, len(parts) + 1) for first in range(stop))
        in_range = any(int(match[1] or 0) <= number < float(match[2] or math.inf) for match in bounds)
        named[item] = in_range or number in numbers or not wanted.isdisjoint(runs)
    return named


# --------------------------------------------------------------------------------------------------------- the split


def is_chosen(numbers: Sequence[int], share: Fraction = USUAL_SHARE) -> np.ndarray:
    """That share of all numbers, evenly spaced. A tenth of them are 4, 14, 24 and so on."""
    return np.array([(number * share + Fraction(1, 2)) % 1 + share >= 1 for number in numbers], bool)


def by_number(numbers: Sequence[int], names: Sequence[str], share: Fraction = USUAL_SHARE) -> np.ndarray:
    """If many episodes have no such number or little else, their names decide."""
    held_out = is_chosen(numbers, share)
    if len(names) >= 2 * HOLD_OUT_EVERY and not 0 < held_out.mean() < share + Fraction(2, 5):
        return is_chosen([name_checksum(name) for name in names], share)
    return held_out


def first_choice(*splits: np.ndarray) -> np.ndarray:
    """The first of these that holds any episode out, or else the last episode."""
    last_alone = np.arange(len(splits[0])) == len(splits[0]) - 1
    return next((held_out for held_out in splits if held_out.any()), last_alone)


def with_twins(held_out: np.ndarray, contents: Sequence[str]) -> np.ndarray:
    return np.isin(contents, np.array(contents)[held_out])


def twins(names: Sequence[str], contents: Sequence[str]) -> list[str]:
    first: dict[str, str] = {}
    return [f"{name} = {first[own]}" for name, own in zip(names, contents) if first.setdefault(own, name) != name]


def choose(
    source: Source, items: Sequence[int], stated: Sequence[str], contents: Sequence[str], asked: Sequence[str]
) -> tuple[np.ndarray, str]:
    """Which of these episodes are held out, and why. `asked` is --held_out. Equal `contents` stay on one side."""
    share = USUAL_SHARE
    reason = "by their numbers"
    if len(asked) == 1 and re.fullmatch(r"0?\.\d*[1-9]\d*", asked[0]):
        share = Fraction(asked[0])
        reason = "by --held_out"
    elif asked:
        for entry in asked:
            problem = f"--held_out {entry} is no share between 0 and 1, and no episode's name or number"
            require(is_named(source, [entry]).any(), f"{problem}: {source.name} begins with {source.label(0)}")
        held_out = with_twins(is_named(source, asked)[list(items)], contents)
        require(held_out.any(), f"--held_out names none of the episodes of {source.name} that are used")
        require(not held_out.all(), f"--held_out leaves no episode of {source.name} to train on")
        return held_out, "by --held_out"
    elif source.side:
        return np.full(len(items), source.side == "val"), "by the datasets' names"
    elif (own := own_split(source, items, stated)).any():
        if not with_twins(own, contents).all():
            return with_twins(own, contents), "by the dataset's own split"
        reason += ", since its own split has no training episode that is not also held out"
    # An episode's twins go by its number, or the held-out share would grow with each copy.
    _, firsts, groups = np.unique(contents, return_index=True, return_inverse=True)
    numbered = by_number([source.numbers[item] for item in items], [source.label(item) for item in items], share)
    if len(firsts) == 1:  # they are all the same, so no split can be clean
        return first_choice(numbered), reason
    return with_twins(first_choice(numbered[firsts[groups]]), contents), reason


def with_kept(held_out: np.ndarray, kept: dict[int, bool], contents: Sequence[str]) -> np.ndarray:
    """The episodes that a resumed run knows stay on the side that they were on, and new twins of theirs join them."""
    sides = {contents[episode]: is_held_out for episode, is_held_out in kept.items()}
    return np.array([kept.get(episode, sides.get(own, held_out[episode])) for episode, own in enumerate(contents)])
