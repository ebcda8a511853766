"""Numbers that users' code returns. This runs in their Python too, so it does not import torch."""

from typing import Any

import numpy as np


def as_array(value: Any) -> np.ndarray:
    """An array, a tensor of any type on any device, or a list of such."""
    if isinstance(value, (list, tuple)):
        return np.array([as_array(item) for item in value])
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.asarray(value)
