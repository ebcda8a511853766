"""How earlier versions read and split datasets, as far as their runs depend on it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.storage.files import digest, read_json

READER = "5"  # in a run's identity. It rises whenever the same files may be read as other episodes
# A built-in world's key is a hash of its files. These make the same episodes as the keys that users have stored.
SAME_EPISODES = {
    "e95ede763f37d466": "c5ad9d8c54b4442d",  # push
    "775150d329fc171a": "effeee96a9d79372",  # push_keys
    "54ae9dcd878db53c": "64317d42d41138b7",  # push_demos
    "2a794500c6c5e5dc": "ac7d54f4e3635146",  # tworoom
    "98eef93c279727f9": "ed1eae900b6106a9",  # maze
    "aa8a7937a89899ca": "fcba1b591d65b76c",  # physics
}


def reading_of_reader_3(source: Any) -> dict[str, Any]:
    """What version 0.2.0 decided about a dataset, which has been opened by today's rules.

    Its actions were the columns whose names begin with the word. Files beside the episodes gave no actions and no rate.
    """
    parts = [name for name in source.columns if re.match(r"actions?($|[._/])", name, re.IGNORECASE)]
    whole = [name for name in parts if name.lower() in ("action", "actions")]
    keys = source.known_actions or whole[:1] or parts
    return {"is_plain_video": True, "action_keys": keys} | ({"fps": 10.0} if source.has_rate_from_beside else {})


def is_read_anew(identity: dict[str, str], source: Any) -> bool:
    """Whether a run knows these very files, but as an earlier version read them."""
    return identity.get("reader") != READER and not source.code and source.identity in identity.get("dataset", "")


def keep_own_split(identity: dict[str, str], caches: Sequence[Any]) -> None:
    """A dataset that a run has split in two is no side of a split, though its name may now make it one."""
    if identity.get("reader") != READER:
        for record, cache in zip(json.loads(identity["episodes"]), caches):
            if len({is_held_out for _, _, is_held_out in record}) == 2:
                cache.source.side = ""
                cache.source.same_robot_as = None


def first_contents(cache: Any) -> str:
    """The digest by which a run of version 0.1.0 knew a dataset."""
    actions = cache.flat["actions"]
    return digest([cache.index["item"], cache.index["length"], actions[:: len(actions) // 1000 + 1].tolist()])


def first_split(cache: Any) -> list[bool]:
    """Version 0.1.0 held out what the dataset said, or else every tenth episode by its place, or else the last."""
    if hasattr(cache, "held_out_by_place"):
        return cache.held_out_by_place().tolist()
    items = cache.index["item"]
    stated = [split == "val" for split in cache.index["split"]]
    by_place = [item % 10 == 4 for item in items]
    return next((split for split in (stated, by_place) if any(split)), [item == items[-1] for item in items])


def actions_of_gym_policy(cache: str | None, name: str) -> Path | None:
    """The folder in which --gym_policy left its actions, a file for each episode."""
    folders = Path(cache).glob(f"{name}-policy-*") if cache else []
    return max(folders, key=lambda folder: folder.stat().st_mtime, default=None)


def earlier_tapes(cache: Path, name: str, code: str) -> Path | None:
    """The episodes that version 0.3.0 recorded in an environment, under a key that cannot be computed any more.

    Once they are used, their settings name the `code` that they belong to.
    """
    settings = sorted(cache.glob(f"{name}-episodes-*/settings.json"), key=lambda file: -file.stat().st_mtime)
    owners = {file.parent: read_json(file).get("code") for file in settings}
    return next((folder for wanted in (code, None) for folder, owner in owners.items() if owner == wanted), None)
