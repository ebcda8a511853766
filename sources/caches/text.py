"""A frozen encoder's vector for each distinct instruction."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from support import ranks
from support.errors import require
from support.files import digest
from support.store import Store, mapped
from support.text import TextEncoder

TEXTS_A_FILE = 256


class TextCache(Store):
    def __init__(self, texts: Sequence[str], identity: str, args: Namespace, encoder: TextEncoder | None) -> None:
        self.texts = sorted(set(texts))
        self.encoder = encoder
        self.places = {text: divmod(place, TEXTS_A_FILE) for place, text in enumerate(self.texts)}
        key = {"kind": "text", "texts": digest(self.texts), "encoder": identity}
        super().__init__(args.cache, "instructions", key)

    def items(self) -> Sequence[int]:
        return range(math.ceil(len(self.texts) / TEXTS_A_FILE))

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        assert self.encoder
        add(self.encoder(self.texts[item * TEXTS_A_FILE : (item + 1) * TEXTS_A_FILE]))
        return {}

    def prepare(self) -> "TextCache":
        """Build the cache on the first rank, which alone has the encoder, and open it on all."""
        ranks.on_first(self.build)
        require(self.open(), f"{self.folder} is missing on rank {ranks.rank()}: --cache must be on shared storage")
        self.encoder = None
        return self

    def __call__(self, text: str) -> np.ndarray:
        item, row = self.places[text]
        return mapped(self.load, item)[row]
