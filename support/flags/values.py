"""What a flag's value may be: argparse's `type` for paths, datasets, models and numbers, and a switch."""

import argparse
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from support import checkpoints
from support.errors import InputError


def path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def source(text: str) -> str:
    return path(text) if is_local(text) else text


def is_local(source: str) -> bool:
    return not source.startswith(("world:", "hf:", "gym:"))


def function(text: str) -> str:
    """FILE.py:NAME, perhaps with an argument, or a folder, from anywhere."""
    file, ending, name = text.partition(".py:")
    return f"{path(file + '.py')}:{name}" if ending and not os.path.isdir(text) else path(text)


def folder_or_name(text: str) -> str:
    """A local path if there is one, and otherwise a name on the Hugging Face hub."""
    return path(text) if os.path.exists(path(text)) else text


def model(text: str) -> str:
    return path(str(checkpoints.find(text)))


def codec(text: str) -> str:
    return folder_or_name(checkpoints.find_codec(text))


def imports_a_module(source: str) -> bool:
    return bool(re.match(r"gym:.*:(?![0-9]+(,|$))", source, re.DOTALL))


def require_asked_for(sources: Sequence[str]) -> None:
    """Of datasets that a checkpoint or a config names, and not the user."""
    for name in filter(imports_a_module, sources):
        remedy = f"If you trust it, add --data {shlex.join(sources)}"
        raise InputError(f"this model's data are {name}, and opening them would run that module. {remedy}")


def auto_or_path(text: str) -> str:
    return text if text == "auto" else path(text)


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "0", "false", "no"):
        raise ValueError(text)
    return text.lower() in ("1", "true", "yes")


def number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    noun = "whole number" if kind is int else "number"
    limits = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"

    def convert(text: str) -> Any:
        try:
            value = float(text)  # so that 2.5e9 is a whole number too
        except ValueError:
            value = math.nan
        in_range = math.isfinite(value) and low <= value <= high
        if not in_range or (kind is int and not value.is_integer()):
            raise argparse.ArgumentTypeError(f"{text} is not a {noun} {limits}")
        return kind(value)

    return convert


def integer(low: float = 0, high: float = math.inf) -> Callable[[str], int]:
    return number(int, low, high)


def real(low: float = 0, high: float = math.inf) -> Callable[[str], float]:
    return number(float, low, high)


class Switch(argparse.Action):
    """Like "store_true", but it also takes a value, so that `--flag false` can undo a preset or a config."""

    def __init__(self, option_strings: list[str], dest: str, default: bool = False, help: str | None = None) -> None:
        super().__init__(option_strings, dest, "?", True, default, boolean, help=help, metavar="BOOL")

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, value)
