"""Caches of version 0.1.0, which do not say how they were made. Their episodes are copied into today's, once."""

from typing import Any

import numpy as np

from support.storage.store import Store

FIRST_KEY = ("kind", "source", "size", "fit", "stride", "cameras", "actions", "codec", "episodes")


def first_cache(root: str, name: str, key: dict[str, Any]) -> Store | None:
    """The one that was made for the same purpose as today's `key`."""
    store = Store(root, name, {field: key[field] for field in FIRST_KEY})
    store.tables = ("actions", "state")
    return store if store.open() else None


def first_rows(store: Store | None, item: int) -> tuple[np.ndarray, dict[str, Any]] | None:
    """An episode's frames or latents there, which may be a misreading, and its facts."""
    facts = store.trailer(item) if store else None
    if not (store and facts) or "skipped" in facts:
        return None
    return store.load(item), facts
