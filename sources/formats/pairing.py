"""Which files beside one another belong to one episode, and the notes that such files hold about it."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from sources.formats import roles
from sources.formats.number_files import numbers_in_cell
from support.errors import InputError, raise_if_passing
from support.storage.files import read_json, read_text

Key = tuple[str, ...]  # the words and numbers that name an episode
PLAIN_WORDS = {"video", "videos", "image", "images", "frames", "recordings", "data", "ep", "episode", "episodes"}
NOTES = (".json", ".txt")


def key_of(name: str) -> Key:
    """episode_007/cam1.mp4 has episode, 7 and cam1."""
    words = " ".join(word.lstrip("0") or "0" for word in roles.words_of(name))
    return tuple(re.sub(r"\b(cam|camera|view) (\d+)", r"\1\2", words).split())


def stem_key(name: str) -> Key:
    return key_of(posixpath.splitext(name)[0])


def telling_keys(names: Sequence[str]) -> list[Key]:
    """Each file's key, without the words that all have."""
    keys = [stem_key(name) for name in names]
    shared = {word for word in set.intersection(*map(set, keys)) if not word.isdecimal() or len(keys) == 1}
    return [tuple(word for word in key if word not in shared) for key in keys]


def places_in(words: Key, key: Key) -> list[int] | None:
    """Where the key's words come among these, in their order."""
    remaining = iter(enumerate(words))
    places = [next((place for place, word in remaining if word == wanted), -1) for wanted in key]
    return None if -1 in places else places


def pair(keys: Iterable[Key], files: dict[str, Key]) -> dict[Key, dict[str, str]]:
    """For each key, the files whose paths have it, by what is left of those paths.

    A file goes to the longest key that it has, and then to the earliest, so videos/3/0.mp4 is camera 0 of episode 3.
    """
    keys = list(dict.fromkeys(keys))
    counts = Counter(word for key in keys for word in key)
    by_rarest_word = defaultdict(list)
    for key in keys:
        by_rarest_word[min(key, key=counts.__getitem__, default="")].append(key)
    paired: dict[Key, dict[str, str]] = defaultdict(dict)
    for name, words in files.items():
        candidates = [key for word in {"", *words} for key in by_rarest_word.get(word, [])]
        matches = [(-len(key), places, key) for key in candidates if (places := places_in(words, key)) is not None]
        if matches:
            _, places, key = min(matches)
            rest = "_".join(word for place, word in enumerate(words) if place not in places and word not in PLAIN_WORDS)
            paired[key][name if rest in paired[key] else rest] = name
    return paired


def cameras_by_key(keys: Iterable[Key], media: Iterable[str]) -> dict[Key, dict[str, str]]:
    """`media` are names without an ending. A camera has to be in most episodes, unless each of them has one alone."""
    paired = pair(keys, {name: key_of(name) for name in media})
    counts = Counter(camera for cameras in paired.values() for camera in cameras)
    usual = {camera for camera, count in counts.items() if 2 * count > len(paired)}
    if not usual and all(len(cameras) == 1 for cameras in paired.values()):
        return {key: {"video": name} for key, cameras in paired.items() for name in cameras.values()}
    return {
        key: {camera or "video": own[camera] for camera in sorted(usual & own.keys())} for key, own in paired.items()
    }


def texts_beside(stems: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """For episodes' files without their endings, the text file that is named after each: take7.txt for take7_top."""
    texts = {}
    for name in names:
        if name.lower().endswith(".txt"):
            words = tuple(word for word in stem_key(posixpath.basename(name)) if word not in roles.TEXTS)
            texts[posixpath.dirname(name), words] = name
    found = {}
    for stem in stems:
        words = key_of(posixpath.basename(stem))
        shortest = max([1, *(count for count, word in enumerate(words, 1) if word.isdecimal())])
        for count in range(shortest, len(words) + 1):
            if text := texts.get((posixpath.dirname(stem), words[:count])):
                found[stem] = text
    return found


def instruction_in_text(path: Path) -> str:
    """A text file's first line, unless the file is mostly numbers."""
    try:
        text = read_text(path).replace("\0", "").strip()
    except InputError as error:
        raise_if_passing(error)
        return ""  # as for an empty one
    words = re.split(r"[\s,;|]+", text[:10_000])
    is_table = 2 * sum(numbers_in_cell(word) is not None for word in words if word) > len(words)
    return "" if is_table or not re.search(r"[^\W\d]{2}", text) else " ".join(text.splitlines()[0].split())


class Notes:
    """JSON and text files that give an episode's instruction, rate, success or split, or those of all episodes."""

    def __init__(self, root: Path, names: Collection[str], keys: Sequence[Key], stems: Iterable[str] = ()) -> None:
        """`stems` are the episodes' own files, without their endings."""
        self.root = root
        self.named_after = set(texts_beside(stems, names).values())
        alike = defaultdict(list)
        for name in names:
            if name.lower().endswith(NOTES):
                alike[re.sub("[0-9]+", "#", name)].append(name)
        useful = [name for names in alike.values() if any(map(self.is_useful, names[:3])) for name in names]
        self.paired = pair(keys, {name: stem_key(name) for name in useful})
        own = {name for files in self.paired.values() for name in files.values()}
        self.for_all = [name for name in useful if name not in own and not re.search("[/0-9]", name.lstrip("./"))]
        self.used = {*own, *self.for_all}

    def read(self, name: str) -> dict[str, Any]:
        stem = posixpath.splitext(name)[0]
        path = Path(posixpath.normpath(self.root / name))  # the root may be a file, and the name begin with ..
        if name.lower().endswith(".json"):
            return roles.flattened(read_json(path), f"{stem}/")
        if name in self.named_after:
            return {f"{stem}/instruction": instruction_in_text(path)}
        words = {word for word in key_of(posixpath.basename(stem)) if not word.isdecimal()} - PLAIN_WORDS
        text = read_text(path).strip().partition("\n")[0]
        is_instruction = (not words or words.intersection(roles.TEXTS)) and re.search(r"[^\W\d]{2}", text)
        return {f"{stem}/instruction": text} if is_instruction else {}

    def is_useful(self, name: str) -> bool:
        try:
            attributes = self.read(name)
        except InputError as error:
            raise_if_passing(error)
            return False  # so it is named among the files that are not used
        return bool(roles.instruction_in(attributes) or roles.first_named(attributes, ("fps", "success", "split")))

    def of(self, key: Key) -> dict[str, Any]:
        names = [*self.paired.get(key, {}).values(), *self.for_all]
        attributes: dict[str, Any] = {}
        for name in names:
            said = {posixpath.basename(path) for path in attributes}  # an episode's own notes come first
            attributes |= {
                path: value for path, value in self.read(name).items() if posixpath.basename(path) not in said
            }
        return attributes
