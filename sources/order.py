"""One order for a robot's cameras, actions and state, in whichever order each of its datasets has their names."""

from collections.abc import Sequence
from typing import Any

from sources.formats.roles import words_of

Names = dict[str, Any]  # a dataset's "robot", and its "cameras", "actions" and "state" in the order that a model has


def telling(names: Sequence[str]) -> list[str]:
    """Without the words that all have, so that main_elbow_flex and elbow_flex.pos are one joint."""
    words = [words_of(name) for name in names]
    shared = set.intersection(*map(set, words)) if words else set()
    short = [" ".join(word for word in own if word not in shared) for own in words]
    return [name if not own or own.isdecimal() else own for name, own in zip(names, short)]


def order_like(names: list[str], known: list[str]) -> list[int]:
    """The places of `names`, sorted so that each of the `known` comes where it is there. The others fill the gaps."""
    if sorted(telling(names)) == sorted(telling(known)):
        names = telling(names)
        known = telling(known)
    is_shared = [names.count(name) == known.count(name) == 1 for name in known[: len(names)]]
    fixed = {place: names.index(known[place]) for place, shared in enumerate(is_shared) if shared}
    others = (place for place in range(len(names)) if place not in fixed.values())
    return [fixed[place] if place in fixed else next(others) for place in range(len(names))]


def known_order(own: Names, role: str, known: Sequence[Names]) -> list[str]:
    """The first list with the same names, or else that of the same robot which has the most of them."""
    names = own[role]
    lists = [other.get(role, []) for other in sorted(known, key=lambda other: other["robot"] != own["robot"])]
    same = [other for other in lists if sorted(telling(other)) == sorted(telling(names))]
    of_robot = [other.get(role, []) for other in known if other["robot"] == own["robot"]]
    alike = [other for other in of_robot if role == "cameras" or len(other) == len(names)]
    return same[0] if same else max(alike, key=lambda other: len(set(other) & set(names)), default=names)
