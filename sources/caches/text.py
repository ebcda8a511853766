"""A frozen encoder's vector for each distinct instruction."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import filelock
import numpy as np

from support.frozen.text import TextEncoder
from support.storage.files import digest, make_folder
from support.storage.store import Store, mapped

TEXTS_A_FILE = 256


class TextCache(Store):
    is_threadsafe = False  # several threads would each load the encoder

    def __init__(
        self, texts: Sequence[str], identity: str, args: Namespace, encoder: Callable[[], TextEncoder]
    ) -> None:
        self.texts = sorted(set(texts))
        self.encoder = encoder
        self.places = {text: divmod(place, TEXTS_A_FILE) for place, text in enumerate(self.texts)}
        key = {"kind": "text", "texts": digest(self.texts), "encoder": identity}
        super().__init__(args.cache, "instructions", key)

    def items(self) -> Sequence[int]:
        return range(math.ceil(len(self.texts) / TEXTS_A_FILE))

    def write(self, item: int, add: Callable[[np.ndarray], None]) -> dict[str, Any]:
        add(self.encoder()(self.texts[item * TEXTS_A_FILE : (item + 1) * TEXTS_A_FILE]))
        return {}

    def prepare(self) -> "TextCache":
        """One rank builds it. The others wait for a lock, since a collective would time out."""
        if not self.open():
            make_folder(self.folder, "--cache")
            with filelock.FileLock(self.folder / "build.lock"):
                self.build()
        del self.encoder  # which frees its memory
        return self

    def __call__(self, text: str) -> np.ndarray:
        item, row = self.places[text]
        return mapped(self.load, item)[row]
