"""The episodes that a run knows, and its split of them, so that a resumed run can tell how its data have changed.

A record has a list for each dataset, with a [name, signature, is held out] for each episode.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from support.logger import some_of

Record = list[list[Any]]


@dataclass
class Changes:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # in their pixels, actions or anything else
    kept_split: dict[int, bool] = field(default_factory=dict)  # by place now, for the episodes that were there before

    def __str__(self) -> str:
        kinds = {"added": self.added, "removed or now skipped": self.removed, "changed": self.changed}
        return "; ".join(f"{len(names)} {kind} ({some_of(names)})" for kind, names in kinds.items() if names)


def record_of(cache: Any) -> Record:
    return [list(row) for row in zip(cache.names, cache.signatures, cache.held_out().tolist())]


def compare(before: Record, cache: Any) -> Changes:
    """An episode is known by what it holds, since tools renumber what is left of a dataset, and else by its name."""
    changes = Changes()
    unmatched = {name: (signature, is_held_out) for name, signature, is_held_out in before}
    strangers = {}
    for place, (name, signature) in enumerate(zip(cache.names, cache.signatures)):
        if unmatched.get(name, [None])[0] == signature:
            changes.kept_split[place] = unmatched.pop(name)[1]
        else:
            strangers[place] = name

    former_names = defaultdict(list)
    for name, (signature, _) in unmatched.items():
        former_names[signature].append(name)
    for place in list(strangers):
        if names := former_names.get(cache.signatures[place]):
            changes.kept_split[place] = unmatched.pop(names.pop(0))[1]
            del strangers[place]

    for place, name in strangers.items():
        if name in unmatched:
            changes.kept_split[place] = unmatched.pop(name)[1]
            changes.changed.append(name)
        else:
            changes.added.append(name)
    changes.removed = list(unmatched)
    return changes
