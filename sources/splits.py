"""Which episodes are held out. It depends on the episode, and not on its neighbours, so that a dataset can change."""

import math
import posixpath
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from sources.base import HOLD_OUT_EVERY, Source, grouped, name_checksum
from sources.formats.roles import flattened, words_of
from support.errors import require
from support.files import read_json, read_text

SIDES = dict.fromkeys(["train", "training"], "train")
SIDES |= dict.fromkeys(["val", "valid", "validation", "test", "testing", "eval", "evaluation"], "val")
SIDES |= dict.fromkeys(["heldout", "holdout"], "val")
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


def find_sides(sources: Sequence[Source]) -> None:
    """Datasets such as a/train and a/val are the two sides of one split, and so of one robot."""
    on_disk = [place for place, source in enumerate(sources) if not source.code and source.reader > 3]
    paths = [str(sources[place].path) for place in on_disk]
    unmarked = [[word for word in words_of(path) if word not in SIDES] for path in paths]
    for place, path, words in zip(on_disk, paths, unmarked):
        for other, other_path, other_words in zip(on_disk, paths, unmarked):
            if words == other_words and sides_in([path, other_path]) == ["val", "train"]:
                sources[place].side = "val"
                sources[place].same_robot_as = other
                sources[other].side = "train"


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
    return next((held_out for held_out in splits if held_out.any()), by_name)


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
