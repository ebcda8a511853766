"""The parser, and the flags that it returns. Each flag is declared once, in a group whose title is its role."""

import argparse
import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from support.errors import InputError, require
from support.flags.values import function
from support.legacy import upgrade

# A flag in a group of any other title is kept by a resumed run, which may change it. Its scores then start anew.
ROLES = {
    "network": "These define the network. A checkpoint needs the values that it was trained with; --init copies them.",
    "dataset": "How the data are read and split. A resumed run cannot change these, and an evaluation can.",
    "start": "A resumed run cannot change these.",
    "optimization": "A resumed run keeps these, unless you change them.",
    "logs": "These change nothing that is learned. An interval of 0 means only at the run's end.",
    "locations": "Paths on this machine. An evaluation takes these from the checkpoint, and a resumed run does not.",
    "machine": "These are never taken from a checkpoint.",
    "command": "These are for one command, and are never taken from a checkpoint.",
    "records": "What a run writes down for itself.",
}


def decides_the_model(name: str, roles: Mapping[str, str]) -> bool:
    """Whether a flag can change what is learned or how it scores, and not only where and how a run is recorded."""
    is_incidental = roles.get(name) in ("logs", "locations", "machine", "command", "records")
    return name in ("init", "precision") or not is_incidental


class Args(argparse.Namespace):
    """Flag values. What is known about them sits in slots, so `vars(args)` holds the flags alone."""

    __slots__ = ("given", "new", "recipe", "roles", "stored", "trainer", "typed")
    typed: set[str]  # flags from the command line
    new: set[str]  # those of them that a resumed run did not have already
    given: set[str]  # flags from the command line or from --config
    stored: dict[str, Any]  # flags taken from a checkpoint, each with the default that it displaced
    roles: dict[str, str]  # each flag's
    recipe: str  # the chosen column in words, with the values that this run has
    trainer: Path  # the script that is running

    def is_default(self, name: str) -> bool:
        return name not in self.given and name not in self.stored

    def with_role(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def refuse_unless(self, is_of_use: Any, names: str, reason: str) -> None:
        """Refuse these flags where they would do nothing. Turning one off, with 0 or false, is always accepted."""
        for name in names.split():
            is_asked_for = name in self.new and getattr(self, name) not in (0, "none")
            require(is_of_use or not is_asked_for, f"--{name} would do nothing: {reason}")


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps a docstring's lines, and shows the defaults."""


class ArgumentParser(argparse.ArgumentParser):
    """argparse, with one-line refusals, `--a-b` for `--a_b`, and other names for flags in `aliases`."""

    def __init__(self, description: str | None, prog: str | None = None) -> None:
        self.groups: dict[str, Any] = {}
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=HelpFormatter)
        self.aliases: dict[str, str] = {}
        self.constants: Sequence[str] = ()  # rows of a trainer's recipes that have no flag
        self.constant_roles: dict[str, str] = {}

    def add_argument_group(self, title: Any = None, description: Any = None, **options: Any) -> Any:
        """Groups of one title are one group."""
        if title not in self.groups:
            self.groups[title] = super().add_argument_group(title, description or ROLES.get(title), **options)
        return self.groups[title]

    def add_constants(self, *names: str, role: str = "") -> None:
        """Settings that have no flag. A run stores them, and a --config file may give them."""
        self.constants = [*self.constants, *names]
        self.constant_roles |= dict.fromkeys(names, role)

    def runs_code(self, name: str) -> bool:
        """Only the command line may name a function to run."""
        return any(action.dest == name and action.type is function for action in self._actions)

    def roles(self) -> dict[str, str]:
        roles = {action.dest: title for title, group in self.groups.items() for action in group._group_actions}
        return roles | self.constant_roles | {name: "command" for name in roles if self.runs_code(name)}

    def spellings(self) -> set[str]:
        return set(re.findall(r"--[\w-]+", self.format_usage()))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        known = self.spellings()
        words = []
        for word in sys.argv[1:] if args is None else args:
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and flag not in known:
                name = flag[2:].replace("-", "_")
                flag = f"--{name}" if f"--{name}" in known else f"--{self.aliases.get(name, name)}"
            words.append(flag + equals + value)
        return super().parse_known_args(words, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self.without_unknown(*self.parse_known_args(args, namespace))

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self.without_unknown(*self.parse_known_intermixed_args(args, namespace))

    def without_unknown(self, parsed: Any, unknown: list[str]) -> Any:
        if unknown:
            name = unknown[0].partition("=")[0].removeprefix("--")
            require(name not in upgrade.REMOVED_FLAGS, f"--{name} is gone: {upgrade.REMOVED_FLAGS.get(name)}")
            remedy = f'edit its row in RECIPES, or give it as "{name}" in a --config file'
            require(name not in self.constants, f"--{name} is a constant of the recipe, and no flag: {remedy}")
            close = difflib.get_close_matches(unknown[0].partition("=")[0], self.spellings(), 1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            self.error(f"unknown argument {unknown[0]}{hint}")
        return parsed

    def format_help(self) -> str:
        self.usage = argparse.SUPPRESS  # the description shows the commands, and the flags follow it
        lines = [f"  --{alias} is --{name}\n" for alias, name in self.aliases.items()]
        heading = "\nother names:\n" if lines else ""
        return super().format_help() + heading + "".join(lines)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")
