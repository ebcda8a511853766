"""Gymnasium's spaces as flat vectors. A discrete value is its own number, and not one-hot."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sources.formats.roles import WIDEST_STATE
from support.errors import InputError
from support.policies.arrays import as_array

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    """A Dict's or a Tuple's, by key or place."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The spaces that have no parts, each under the keys that lead to it."""
    parts = parts_of(space)
    if parts is None:
        return {path: space}
    return {inner: leaf for key, part in parts.items() for inner, leaf in leaves(part, (*path, key)).items()}


def width_of(leaf: Any) -> int:
    return int(np.prod(leaf.shape))


class Layout:
    """Where each part of a space lies in a vector. Of an observation, pictures and text are left out."""

    def __init__(self, space: spaces.Space, name: str) -> None:
        self.space = space
        self.leaves = {}
        self.names: list[str] = []  # of the vector's numbers
        for path, leaf in leaves(space).items():
            if not isinstance(leaf, NUMERIC) and name == "action":
                raise InputError(f"its actions hold a {type(leaf).__name__}, which is no fixed row of numbers")
            if isinstance(leaf, NUMERIC) and (name == "action" or width_of(leaf) <= WIDEST_STATE):
                self.leaves[path] = leaf
                label = ".".join(map(str, (name, *path)))
                self.names += [label] if width_of(leaf) == 1 else [f"{label}[{i}]" for i in range(width_of(leaf))]

    @property
    def is_whole(self) -> bool:
        """Whether nothing is left out."""
        return len(self.leaves) == len(leaves(self.space))

    def count_values(self) -> float:
        """How many different vectors there are."""
        count = 1.0
        for leaf in self.leaves.values():
            if isinstance(leaf, spaces.Discrete):
                count *= float(leaf.n)
            elif isinstance(leaf, spaces.MultiDiscrete):
                count *= leaf.nvec.prod(dtype=np.float64)
            else:
                count *= 2.0 ** min(width_of(leaf), 64) if isinstance(leaf, spaces.MultiBinary) else np.inf
        return count

    def to_vector(self, value: Any) -> np.ndarray:
        pieces = [np.empty(0, np.float32)]
        for path in self.leaves:
            part = value
            for key in path:
                part = part[key]
            pieces.append(as_array(part).astype(np.float32).ravel())
        return np.concatenate(pieces)

    def from_vector(self, vector: np.ndarray) -> Any:
        """The nearest value that the space holds."""
        ends = np.cumsum([width_of(leaf) for leaf in self.leaves.values()])
        pieces = iter(np.split(vector, ends[:-1]))

        def assemble(space: spaces.Space) -> Any:
            parts = parts_of(space)
            if parts is None:
                return nearest_value(space, next(pieces))
            values = {key: assemble(part) for key, part in parts.items()}
            return values if isinstance(space, spaces.Dict) else tuple(values.values())

        return assemble(self.space)


def nearest_value(leaf: Any, numbers: np.ndarray) -> Any:
    numbers = numbers.reshape(leaf.shape)
    if not np.issubdtype(leaf.dtype, np.floating):
        numbers = numbers.round()
    if isinstance(leaf, spaces.Discrete):
        return int(np.clip(numbers, leaf.start, leaf.start + leaf.n - 1))
    if isinstance(leaf, spaces.MultiDiscrete):
        return np.clip(numbers, leaf.start, leaf.start + leaf.nvec - 1).astype(leaf.dtype)
    low, high = (0, 1) if isinstance(leaf, spaces.MultiBinary) else (leaf.low, leaf.high)
    return np.asarray(np.clip(numbers, low, high), leaf.dtype)
