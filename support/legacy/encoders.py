"""The identities that earlier versions gave to text encoders."""

from collections.abc import Iterator

import torch
from torch import nn

from support.frozen.codecs import weights_digest


def text_identities(model: nn.Module, vocabulary: dict[str, int]) -> Iterator[str]:
    """As version 0.3.0 gave them. transformers 4 loaded in float32, and 5 loads in the precision of the files."""
    for dtype in (None, torch.float32, torch.bfloat16, torch.float16):
        yield f"{type(model).__name__} {weights_digest(model, sorted(vocabulary.items()), dtype)}"
