"""Around train_moe.py: the encodings of scenes, and its scores."""

from parts.moe.evaluation import Evaluator, variation
from parts.moe.inputs import Encoding, choose_windows, open_encoding
from parts.moe.relative import BINS, SENTENCE, RelativeEncoding, gather_frame, joined, median_bin
from parts.moe.sequences import VALUES, NumericEncoding, SceneEncoding, TextEncoding, Writer, send

__all__ = [
    "BINS",
    "Encoding",
    "Evaluator",
    "NumericEncoding",
    "RelativeEncoding",
    "SENTENCE",
    "SceneEncoding",
    "TextEncoding",
    "VALUES",
    "Writer",
    "choose_windows",
    "gather_frame",
    "joined",
    "median_bin",
    "open_encoding",
    "send",
    "variation",
]
