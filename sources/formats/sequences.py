"""Numbered images: which of them make one sequence, and in what order."""

import re
from collections import defaultdict
from collections.abc import Iterable

from sources.base import natural
from sources.frames import IMAGES

# A number after one of these words tells sequences apart. Any other is time.
SEQUENCE_NUMBER = re.compile(
    r"(?<![a-z])(ep|episode|seq|sequence|take|cam|camera|view|traj|demo|clip|video|run|trial)[_ -]?[0-9]+",
    re.IGNORECASE,
)


def pattern_of(stem: str) -> str:
    """What the images of one sequence share: their name, with # for the numbers that count time."""
    kept = {match.end() for match in SEQUENCE_NUMBER.finditer(stem)}
    if len(kept) == len(re.findall("[0-9]+", stem)):  # one of them has to be time, as in cam_0001
        kept.discard(max(kept))
    return re.sub(r"[0-9]+(\.[0-9]+)?", lambda match: match[0] if match.end() in kept else "#", stem)


def stem_of(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def in_time_order(names: list[str]) -> list[str]:
    """2 comes before 10, and among seconds, 1.25 before 1.5."""
    numbers = [re.findall(r"[0-9]+(?:\.[0-9]+)?", stem_of(name)) for name in names]
    if len({tuple(map(float, own)) for own in numbers}) < len(names):  # as with 1.1 and 1.10, which are no seconds
        return sorted(names, key=natural)
    return [name for _, name in sorted(zip(([float(text) for text in own] for own in numbers), names))]


def split_by_counter(names: list[str]) -> dict[str, list[str]]:
    """In 0_0, 0_1, 1_0, 1_1 the last number starts again, so the one before it tells two sequences apart."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"[0-9]+(?=[^0-9]*$)", "#", stem_of(name))].append(name)
    counters = [[int(re.findall("[0-9]+", stem_of(name))[-1]) for name in group] for group in groups.values()]
    restarts = {own[0] for own in counters} in ({0}, {1}) and min(map(len, counters)) > 1
    is_counted = all(own == list(range(own[0], own[0] + len(own))) for own in counters)
    return groups if restarts and is_counted else {}


def sequences(names: Iterable[str]) -> dict[str, list[str]]:
    """Each sequence of two or more, by its name: "folder/", and then its pattern if the folder has several."""
    folders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if name.lower().endswith(IMAGES) and re.search("[0-9]", stem_of(name)):
            folders[name.rpartition("/")[0] + "/"][pattern_of(stem_of(name))].append(name)
    found: dict[str, list[str]] = {}
    for folder, patterns in folders.items():
        own: dict[str, list[str]] = defaultdict(list)
        for pattern, images in patterns.items():
            images = in_time_order(images)
            if len(set(map(stem_of, images))) < len(images):  # as with colour in 1.jpg, and depth in 1.png
                for image in images:
                    own[f"{pattern}.{image.rpartition('.')[2].lower()}"].append(image)
            else:
                own |= split_by_counter(images) or {pattern: images}
        own = {pattern: images for pattern, images in own.items() if len(images) > 1}
        found |= {folder + (pattern if len(own) > 1 else ""): images for pattern, images in own.items()}
    return found
