"""The flags that every trainer has, and the order of their sources: preset < --config < command line."""

import argparse
import difflib
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from support import checkpoints, ranks
from support.errors import InputError, require
from support.files import read_json


class Preset(NamedTuple):
    """A default that depends on --preset."""

    tiny: Any
    small: Any
    full: Any


class Args(argparse.Namespace):
    """Flag values. What is known about them sits in slots, so `vars(args)` holds the flags alone."""

    __slots__ = ("given", "typed", "fixed", "network", "script")
    given: set[str]  # flags that have a value from anywhere but a default
    typed: set[str]  # the same, less those that --eval_only took from the checkpoint

    def prefer(self, **values: Any) -> None:
        """Change the defaults of flags that the user has not given."""
        vars(self).update({name: value for name, value in values.items() if name not in self.given})


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "0", "false", "no"):
        raise ValueError(text)
    return text.lower() in ("1", "true", "yes")


def path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def source(text: str) -> str:
    return text if text.startswith("world:") else path(text)


def folder_or_name(text: str) -> str:
    return path(text) if os.path.exists(path(text)) else text


def number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = float(text)  # so that 2.5e9 is a whole number too
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high and (kind is float or value.is_integer())):
            limits = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise argparse.ArgumentTypeError(f"{text} is not a {'whole ' * (kind is int)}number {limits}")
        return kind(value)

    return convert


class Parser(argparse.ArgumentParser):
    """argparse, with one-line refusals, aliases, ranges, and `--a-b` for `--a_b`."""

    def __init__(self, description: str | None, prog: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter)
        self.flags: dict[str, argparse.Action] = {}
        self.values: dict[str, Any] = {}
        self.fixed: set[str] = set()
        self.network: set[str] = set()
        self.section("settings")

    def section(self, title: str) -> None:
        """Start a group in --help. Flags under "network" define the model, so a checkpoint has to match them."""
        self.group = self.add_argument_group(title)

    def flag(
        self,
        names: str,
        default: Any,
        text: str,
        *,
        low: float = 0,
        high: float = math.inf,
        fixed: bool = False,
        **options: Any,
    ) -> None:
        """Declare a flag and its aliases. Its type is its default's. A resumed run cannot change a `fixed` one."""
        name = names.split()[0]
        kind = options.pop("type", type(default.tiny if isinstance(default, Preset) else default))
        if kind is bool:
            kind, options = boolean, {"nargs": "?", "const": True, "metavar": "BOOL"}
        elif kind in (int, float):
            kind, options = number(kind, low, high), {"metavar": "N" if kind is int else "X", **options}
        elif kind in (list, type(None)):
            kind = str
        spellings = [f"--{alias}" for alias in names.split()]
        action = self.group.add_argument(*spellings, type=kind, default=argparse.SUPPRESS, help=text, **options)
        self.flags[name], self.values[name] = action, default
        if self.group.title == "network":
            self.network.add(name)
        if fixed or self.group.title == "network":
            self.fixed.add(name)

    def alias(self, **aliases: str) -> None:
        """More names for flags that are already declared."""
        for name, names in aliases.items():
            for alias in names.split():
                self.flags[name].option_strings = [*self.flags[name].option_strings, f"--{alias}"]
                self._option_string_actions[f"--{alias}"] = self.flags[name]

    def format_help(self) -> str:
        for name, action in self.flags.items():
            value = self.values[name]
            if isinstance(value, Preset):
                value = ", ".join(f"{preset} {item}" for preset, item in value._asdict().items())
            action.help = f"{action.help} [{value}]".replace("%", "%%")
        self.usage = "%(prog)s " + " ".join(a.dest.upper() for a in self._get_positional_actions()) + " [flags]"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """The flags in `argv` alone."""
        words = []
        for word in sys.argv[1:] if argv is None else argv:
            name, equals, value = word.partition("=")
            words.append("--" + name[2:].replace("-", "_") + equals + value if word.startswith("--") else word)
        given, unknown = self.parse_known_args(words)
        if unknown:
            close = difflib.get_close_matches(unknown[0], self._option_string_actions, 1)
            self.error(f"unknown argument {unknown[0]}" + (f" (did you mean {close[0]}?)" if close else ""))
        return vars(given)

    def parse(self, argv: Sequence[str] | None = None) -> Args:
        given = self.read(argv)
        args = Args(**self.values | given)
        args.given = set(given)
        return args


def add_source_flags(parser: Parser) -> None:
    flag = parser.flag
    flag("cameras", [], "views to use, by name or the end of a name; none means all", nargs="+", fixed=True)
    flag("action_keys", [], "columns to concatenate as the action; none means the obvious one", nargs="+", fixed=True)
    flag(
        "frame_stride frameskip", 0, "keep every k-th frame, with all actions between; 0: about 5 a second", fixed=True
    )
    flag("fit", "crop", "for frames of another shape", choices=["crop", "pad", "stretch"], fixed=True)


def add_cache_flags(parser: Parser) -> None:
    flag = parser.flag
    flag("cache cache_dir", "cache", "folder for decoded data; it may be shared storage, or RAM", type=path)
    flag("max_episodes", 0, "use only the first episodes of each dataset; 0 means all", fixed=True)
    flag("min_usable", 0.5, "refuse a dataset unless this share of its episodes can be read", high=1)


class Flags(Parser):
    """A trainer's parser. It starts with the common flags, whose defaults the trainer passes by name."""

    def __init__(self, script: str, description: str | None, **defaults: Any) -> None:
        super().__init__(description)
        self.script, flag = Path(script).resolve(), self.flag
        self.section("run")
        flag("data", [], "dataset paths, or world:NAME", nargs="+", type=source)
        flag("out", None, "the run's folder; by default out/ and the script's name", type=path)
        flag("preset", None, "by default tiny on CPU and MPS, else small", choices=Preset._fields)
        flag("config", None, "a JSON file of flag values, such as a run's config.json", type=path)
        flag("resume", "auto", "a checkpoint; auto continues from --out", type=lambda s: s if s == "auto" else path(s))
        flag("init", None, "start from this checkpoint's weights", type=path)
        flag("eval_only", False, "evaluate the checkpoint, with its own flags, and write under eval/")
        flag("smoke", False, "two steps, a short evaluation and a save, on little data")
        flag("max_wall_hours", 0.0, "evaluate, save and stop after this long")
        flag("seed", 0, "decides the initial weights and every draw", high=2**32 - 1, fixed=True)
        flag("num_workers", 1, "threads that prepare batches ahead")
        flag("device", "auto", "cpu, cuda, mps or another accelerator")
        flag("precision", None, "by default bf16 on a GPU that has it, else fp16; fp32 on CPU", choices=ranks.DTYPES)
        flag("compile", False, "use torch.compile")
        flag("grad_checkpoint", False, "recompute activations in the backward pass, to save memory")
        add_cache_flags(self)
        self.section("optimization (0 turns off a clip)")
        flag("max_steps", 1000, "optimizer steps")
        flag("batch_size", 8, "windows a rank in a micro-batch", low=1)
        flag("grad_accum", 1, "micro-batches a step", low=1)
        flag("optimizer", "muon", "muon uses AdamW too, outside hidden matrices", choices=["muon", "adamw"], fixed=True)
        flag("lr", 1e-3, "peak learning rate")
        flag("min_lr", None, "the rate where the cosine ends; by default --min_lr_ratio of --lr", type=float)
        flag("min_lr_ratio", 0.1, "1 gives a constant rate", high=1)
        flag("warmup_steps", 0, "steps of linear warm-up")
        flag("weight_decay", 0.01, "decoupled decay, on matrices")
        flag("clip", 1.0, "largest gradient norm")
        flag("nan_cap", 50, "non-finite steps in a row that the run survives")
        self.section("logs and checkpoints (0 turns off an interval)")
        flag("log_every", 20, "steps between rows of metrics.jsonl")
        flag("eval_every", Preset(0, 2000, 5000), "steps between evaluations; a run also ends with one")
        flag("eval_batches", 16, "batches in an evaluation, on all ranks together", low=1)
        flag("save_every", Preset(500, 2000, 10000), "steps between checkpoints; a run also ends with one")
        flag("keep", 3, "numbered checkpoints to keep; 0 keeps all")
        flag("wandb_project", None, "log to this Weights & Biases project; offline without credentials")
        flag("wandb_run_name", None, "the run's name there")
        flag("wandb_entity", None, "the team there")
        flag("wandb_artifacts", False, "upload checkpoints there too")
        self.values |= defaults

    def read_config(self, file: str) -> dict[str, Any]:
        """Values from a file pass through the command line's checks."""
        values: dict[str, Any] = {}
        for name, value in read_json(Path(file)).items():
            items = value if isinstance(value, list) else [value]
            words = [item if isinstance(item, str) else json.dumps(item) for item in items]
            if value is None or not words or name == "config":
                continue
            try:
                values |= self.read([f"--{name}", *words] if len(words) > 1 else [f"--{name}={words[0]}"])
            except InputError as error:
                raise InputError(f"{file}: {error}") from error
        return values

    def parse(self, argv: Sequence[str] | None = None) -> Args:
        given = self.read(argv)
        if "config" in given:
            given = self.read_config(given["config"]) | given
        name = self.script.stem.removeprefix("train_") + "-smoke" * given.get("smoke", False)
        given.setdefault("out", path(f"out/{name}"))
        inherited: dict[str, Any] = {}
        if given.get("eval_only"):
            inherited = self.flags_of_checkpoint(given)
        typed, given = set(given), inherited | given
        device = ranks.pick_device(given.get("device", "auto"))
        laptop = device.type in ("cpu", "mps")
        preset = given.get("preset", "tiny" if laptop else "small")
        args = Args(**{k: getattr(v, preset) if isinstance(v, Preset) else v for k, v in self.values.items()} | given)
        args.given, args.fixed, args.network, args.script = set(given), self.fixed, self.network, self.script
        args.typed = typed
        args.prefer(preset=preset, cache=path(args.cache))
        args.prefer(precision="fp32" if laptop else "bf16" if ranks.has_bf16(device) else "fp16")
        if args.smoke:
            args.prefer(max_steps=2, batch_size=min(args.batch_size, 2), eval_batches=1, max_episodes=6, log_every=1)
        require((args.min_lr or 0) <= args.lr, f"--min_lr {args.min_lr} is above --lr {args.lr}")
        return args

    def flags_of_checkpoint(self, given: dict[str, Any]) -> dict[str, Any]:
        """An evaluation starts from the flags that the model was trained with, less those about that machine."""
        file = Path(given["out"], "latest.pt") if given.get("resume", "auto") == "auto" else Path(given["resume"])
        if not file.exists():
            require("init" in given, f"--eval_only needs a checkpoint, and {file} is missing: give --out or --resume")
            return {}
        try:
            saved = checkpoints.read(file, mmap=True)
        except InputError:  # the run says so, when it falls back to the same one
            newest = checkpoints.newest_whole(file.parent, lambda warning: None) if "resume" not in given else None
            saved = checkpoints.read(newest[0] if newest else file, mmap=True)
        local = {"resume", "init", "config", "device", "precision", "compile", "wandb_project", "export", "prompt"}
        return {k: v for k, v in saved["args"].items() if k in self.values and k not in local and v is not None}
