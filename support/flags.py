"""The flags that every trainer has, and how a value is found: recipe < the resumed run < --config < command line."""

import argparse
import difflib
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from support import checkpoints, ranks, upgrade
from support.errors import InputError, require
from support.files import digest, read_json, slug
from support.logger import say

# These describe one command and not the run, so they are never taken from a checkpoint.
ONE_COMMAND = {"out", "resume", "init", "config", "eval_only", "cache_only", "export", "prompt"}
ONE_COMMAND |= {"device", "precision", "compile", "wandb_project", "accept_data_changes", "worker_processes"}
# These name code to run, which only the command line may do.
CODE = {"script", "gym_policy", "policy_python", "goal_rule"}
ONE_COMMAND |= CODE
# These describe where training takes place. An evaluation takes them from the checkpoint, and a resumed run does not.
ONE_PLACE = {"cache", "vae", "num_workers", "max_wall_hours", "stream_frames", "dino"}
# These say where a run was and what it wrote down, and not what it learned.
INCIDENTAL = {"out", "cache", "config", "resume", "vae", "script", "export", "cache_only", "accept_data_changes"}
INCIDENTAL |= {"num_workers", "worker_processes", "log_every", "save_every", "keep", "viz_every", "video_every"}
INCIDENTAL |= {"wandb_project", "wandb_run_name", "wandb_entity", "wandb_artifacts", "max_wall_hours"}
INCIDENTAL |= {"eval_every", "video_save_local", "stream_frames", "policy_python", "dino"}


# ------------------------------------------------------------------------------------------------------------ values


def path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def source(text: str) -> str:
    return path(text) if is_local(text) else text


def is_local(source: str) -> bool:
    return not source.startswith(("world:", "hf:", "gym:"))


def function(text: str) -> str:
    """FILE.py:NAME, or a folder, from anywhere."""
    file, colon, name = text.rpartition(":")
    return f"{path(file)}:{name}" if colon and not os.path.isdir(text) else path(text)


def folder_or_name(text: str) -> str:
    """A local path if there is one, and otherwise a name on the Hugging Face hub."""
    return path(text) if os.path.exists(path(text)) else text


def model(text: str) -> str:
    return path(str(checkpoints.find(text)))


def codec(text: str) -> str:
    return folder_or_name(checkpoints.find_codec(text))


def imports_a_module(source: str) -> bool:
    return bool(re.match(r"gym:[^:]*:(?![0-9]+$)", source))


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


PRESETS = ("tiny", "small", "full")
NA = "n/a"  # in a table of recipes: this architecture has no use for the flag


def at_preset(cell: Any, preset: str) -> Any:
    """A cell of a table has a value for each preset, or one for all of them."""
    return cell[PRESETS.index(preset)] if isinstance(cell, tuple) else cell


def describe_row(recipes: Sequence[str], cells: Sequence[Any]) -> str:
    texts = []
    for recipe, cell in zip(recipes, cells, strict=True):
        values = ", ".join(f"{preset} {at_preset(cell, preset)}" for preset in PRESETS)
        if cell != NA:
            texts.append(f"{values if isinstance(cell, tuple) else cell} with {recipe}".removesuffix(" with "))
    return "; ".join(texts)


class Args(argparse.Namespace):
    """Flag values. What is known about them sits in slots, so `vars(args)` holds the flags alone."""

    __slots__ = ("given", "recipe", "stored", "trainer", "typed")
    typed: set[str]  # flags from the command line
    given: set[str]  # and those from --config
    stored: dict[str, Any]  # flags taken from a checkpoint, each with the default that it displaced
    recipe: str  # the chosen column in words, with the values that this run has
    trainer: Path  # the script that is running

    def is_default(self, name: str) -> bool:
        return name not in self.given and name not in self.stored


def of_init(args: argparse.Namespace, kind: str, names: Sequence[str]) -> dict[str, Any]:
    """These flags of --init, if it is a checkpoint of this kind."""
    start = checkpoints.peek(Path(args.init)) if args.init else None
    theirs = start.args if start and start.kind == kind else {}
    return {name: theirs[name] for name in names if name in theirs}


# ------------------------------------------------------------------------------------------------------------ parser


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps a docstring's lines, and shows the defaults."""


class ArgumentParser(argparse.ArgumentParser):
    """argparse, with one-line refusals, `--a-b` for `--a_b`, and other names for flags in `aliases`."""

    def __init__(self, description: str | None, prog: str | None = None) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=HelpFormatter)
        self.aliases: dict[str, str] = {}
        self.constants: Sequence[str] = ()  # rows of a trainer's recipes that have no flag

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


# ------------------------------------------------------------------------------------------------------ common flags


def add_run_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("run")
    group.add_argument("--data", nargs="+", type=source, default=[], help="paths, hf:OWNER/NAME, gym:ID or world:NAME")
    group.add_argument("--out", type=path, help="the run's folder; by default out/ and the script's name")
    group.add_argument("--preset", choices=PRESETS, help="by default tiny on CPU and MPS, else small")
    group.add_argument("--config", type=path, help="a JSON file of flag values, such as a run's config.json")
    group.add_argument("--resume", type=auto_or_path, default="auto", help="a checkpoint; auto continues from --out")
    group.add_argument("--accept_data_changes", action=Switch, help="resume though episodes came, went or changed")
    group.add_argument("--init", type=model, help="start from these weights: a checkpoint, a folder or hf:OWNER/NAME")
    group.add_argument("--eval_only", action=Switch, help="evaluate the checkpoint, and write under eval/")
    group.add_argument("--cache_only", action=Switch, help="build the caches that this run needs, and stop")
    group.add_argument("--smoke", action=Switch, help="two steps, a short evaluation and a save, on little data")
    group.add_argument("--max_wall_hours", type=real(), default=0.0, help="evaluate, save and stop after this long")
    group.add_argument("--seed", type=integer(0, 2**32 - 1), default=0, help="decides the weights and every draw")
    group.add_argument("--num_workers", type=integer(), default=1, help="threads or processes that prepare batches")
    group.add_argument(
        "--worker_processes",
        type=boolean,
        nargs="?",
        const=True,
        metavar="BOOL",
        help="whether they are processes; by default they are on a GPU",
    )
    group.add_argument("--device", default="auto", help="cpu, cuda, mps or another accelerator")
    group.add_argument("--precision", choices=ranks.DTYPES, help="by default fp32 on a CPU, else bf16 or fp16")
    group.add_argument("--compile", action=Switch, help="use torch.compile")
    group.add_argument("--grad_checkpoint", action=Switch, help="recompute activations, to save memory")


def add_cache_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("caches")
    group.add_argument("--cache", "--cache_dir", type=path, default="cache", help="folder for decoded data")
    group.add_argument("--max_episodes", type=integer(), default=0, help="use only a dataset's first; 0 uses all")
    group.add_argument("--min_usable", type=real(0, 1), default=0.5, help="least share of episodes that can be read")


def add_video_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("video")
    group.add_argument("--cameras", nargs="+", default=[], help="views, by name or the end of a name; by default all")
    group.add_argument("--action_keys", nargs="+", default=[], help="columns to concatenate as the action")
    group.add_argument(
        "--frame_stride",
        "--frameskip",
        type=integer(),
        default=0,
        help="keep every k-th frame, with all the actions between; 0 keeps about 5 a second",
    )
    group.add_argument("--max_trim", type=integer(), default=0, help="frames that a video may lack, all at its end")
    group.add_argument(
        "--stream_frames", action=Switch, help="decode each window from the dataset, and cache no frames"
    )
    group.add_argument(
        "--discrete_actions",
        type=boolean,
        nargs="?",
        const=True,
        metavar="BOOL",
        help="whether actions are a few distinct choices; by default that is detected",
    )
    group.add_argument(
        "--fit", choices=["stretch", "pad", "crop"], default="stretch", help="for frames of another shape"
    )
    group.add_argument("--bgr", action=Switch, help="swap red and blue, for frames that OpenCV wrote the wrong way")
    group.add_argument(
        "--actions_lead",
        choices=["from", "to"],
        help="whether a row's action leads from that row's frame or to it; by default as the file or its writer says",
    )
    group.add_argument(
        "--held_out",
        nargs="+",
        default=[],
        help="a share such as 0.2, or episodes' numbers, ranges or names; by default the dataset's own split, or 0.1",
    )
    group.add_argument("--reader", type=integer(3, 5), default=5, help="4 reads data as version 0.3.0, and 3 as 0.2.0")
    group.add_argument("--gym_policy", type=function, help="FILE.py:FUNCTION that acts in gym:ID; by default at random")
    group.add_argument("--policy_python", help="the Python to run that policy in, if it needs other packages")


def add_mixing_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("mixing and fine-tuning")
    group.add_argument("--data_weights", nargs="+", type=real(1e-9), default=[], help="one for each of --data")
    group.add_argument("--new_embodiment", action=Switch, help="keep none of --init's action statistics")


def add_optimizer_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("optimization")
    group.add_argument("--max_steps", type=integer(), default=1000, help="optimizer steps")
    group.add_argument("--batch_size", type=integer(1), default=8, help="windows in one rank's micro-batch")
    group.add_argument("--grad_accum", type=integer(1), default=1, help="micro-batches in a step")
    group.add_argument("--optimizer", choices=["muon", "adamw"], default="muon", help="muon leaves vectors to AdamW")
    group.add_argument("--lr", type=real(), default=1e-3, help="peak learning rate")
    group.add_argument("--min_lr", type=real(), help="where the cosine ends; by default --min_lr_ratio of --lr")
    group.add_argument("--min_lr_ratio", type=real(0, 1), default=0.1, help="1 gives a constant rate")
    group.add_argument("--warmup_steps", type=integer(), default=0, help="steps of linear warm-up")
    group.add_argument("--weight_decay", type=real(), default=0.01, help="decoupled decay, on matrices")
    group.add_argument("--clip", type=real(), default=1.0, help="largest gradient norm; 0 does not clip")
    group.add_argument("--nan_cap", type=integer(), default=50, help="non-finite steps in a row that a run survives")


def add_logging_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("logs and checkpoints", "An interval of 0 is off, except at the run's end.")
    group.add_argument("--log_every", type=integer(), default=20, help="steps between rows of metrics.jsonl")
    group.add_argument("--eval_every", type=integer(), default=0, help="steps between evaluations")
    group.add_argument("--eval_batches", type=integer(1), default=16, help="in an evaluation, on all ranks together")
    group.add_argument("--save_every", type=integer(), default=500, help="steps between checkpoints")
    group.add_argument("--keep", type=integer(), default=3, help="numbered checkpoints to keep; 0 keeps all")
    group.add_argument("--wandb_project", help="log to this Weights & Biases project; offline without credentials")
    group.add_argument("--wandb_run_name", help="the run's name there")
    group.add_argument("--wandb_entity", help="the team there")
    group.add_argument("--wandb_artifacts", action=Switch, help="upload checkpoints there too")


def add_common_flags(parser: ArgumentParser) -> None:
    add_run_flags(parser)
    add_cache_flags(parser)
    add_optimizer_flags(parser)
    add_logging_flags(parser)


# ------------------------------------------------------------------------------------------------- resolving a value


def given_in(parser: ArgumentParser, words: Sequence[str] | None, strict: bool = True) -> dict[str, Any]:
    """The flags that `words` set, without defaults. Unless `strict`, flags that the parser lacks are passed over."""
    everything = parser.parse_args(words) if strict else parser.parse_known_args(words)[0]
    blank = argparse.Namespace(**dict.fromkeys(vars(everything)))  # argparse gives no default to what is already set
    parsed, _ = parser.parse_known_args(words, blank)
    return {name: value for name, value in vars(parsed).items() if value is not None}


def is_whole_config(values: dict[str, Any]) -> bool:
    """Whether a run wrote these, and not a person."""
    return values.keys() >= {"out", "preset", "nan_cap", "wandb_entity"}


def read_config(parser: ArgumentParser, file: str, strict: bool = True) -> dict[str, Any]:
    """The flags in a JSON file. They pass through the command line's checks."""
    values: dict[str, Any] = {}
    words = []
    written = read_json(Path(file))
    for key, value in (upgrade.flags(written) if is_whole_config(written) else written).items():
        name = key.replace("-", "_")
        name = parser.aliases.get(name, name)
        default = parser.get_default(name)
        if value and name in CODE - {"script"}:
            say(f"{file} has {name}, which counts only on the command line, since it runs code")
        if value is None or name in CODE or name in ("config", "accept_data_changes"):
            continue
        # Not every flag has words for an empty list, or for false.
        if name in parser.constants:
            require(isinstance(value, (int, float)) and value >= 0, f"{file}: {name} must be a number of at least 0")
            values[name] = value
        elif value == []:
            if isinstance(default, list):
                values[name] = value
        elif isinstance(value, bool) and isinstance(default, bool):
            values[name] = value
        else:
            items = value if isinstance(value, list) else [value]
            texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
            words += [f"--{key}={texts[0]}"] if len(texts) == 1 else [f"--{key}", *texts]
    try:
        return where_it_is_now(values | given_in(parser, words, strict), Path(file))
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def run_of(config: Path) -> Path | None:
    """The run whose own config.json this is, or its evaluation's."""
    if config.name != "config.json" or not checkpoints.is_run_folder(config.parent):
        return None
    return config.parent.parent if read_json(config).get("eval_only") else config.parent


def where_it_is_now(values: dict[str, Any], config: Path) -> dict[str, Any]:
    """A run's own flags go with its folder, which may have been copied or moved."""
    folder = run_of(config)
    if folder is None or "out" not in values:
        return values
    for name in ("resume", "export"):
        if name in values and Path(values[name]).is_relative_to(values["out"]):
            values[name] = str(folder / Path(values[name]).relative_to(values["out"]))
    return values | {"out": str(folder)}


def with_config(parser: ArgumentParser, given: dict[str, Any]) -> dict[str, Any]:
    values = read_config(parser, given["config"])
    out = given.get("out") or values.get("out")
    if out and checkpoints.newest_first(Path(out)) and not values.get("eval_only"):
        values.pop("resume", None)  # these say how the run began, and it has begun
        values.pop("init", None)
    return values | given


def as_words(values: dict[str, Any]) -> list[str]:
    """Flags for a command line. What is empty is left out."""
    words = []
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        if len(items) > 1:
            words += [f"--{name}", *items]
        elif items and items[0] != "":
            words.append(f"--{name}={items[0]}")
    return words


def output_dir(data: Sequence[str] | None = None) -> Path:
    """The folder above run.sh's runs on `data`, or on DATA_ROOT. Two datasets never share a default one."""
    if data is None:
        data = [source(os.environ["DATA_ROOT"])] if os.environ.get("DATA_ROOT") else []
    if os.environ.get("OUTPUT_DIR"):
        return Path(path(os.environ["OUTPUT_DIR"]))
    if not data:
        return Path(path("out"))
    return Path(path("out"), f"{slug(Path(data[0]).name)}-{digest(data)[:6]}")


def run_name(script: Path, smoke: bool) -> str:
    name = script.stem.removeprefix("train_")
    return f"{name}-smoke" if smoke else name


def stored_flags(given: dict[str, Any], kind: str) -> dict[str, Any]:
    """The flags of the checkpoint that this command evaluates or continues."""
    evaluating = given.get("eval_only", False)
    resume = given.get("resume", "auto")
    saved = checkpoints.peek(Path(given["out"] if resume == "auto" else resume))
    if saved is None:
        file = Path(given["out"], "latest.pt") if resume == "auto" else Path(resume)
        has_weights = not evaluating or "init" in given or file.exists()
        require(has_weights, f"--eval_only needs a checkpoint, and {file} is missing: give --out or --resume")
        return {}
    if kind != saved.kind:
        return {}  # the run's folder refuses it, by name
    if evaluating:
        return {name: value for name, value in saved.args.items() if name not in ONE_COMMAND}
    other_preset = given.get("preset", saved.args["preset"]) != saved.args["preset"]
    if other_preset or given.get("smoke", False) != saved.args["smoke"]:
        return {}  # the user asks for other defaults, so they are compared with the checkpoint's flags
    return {name: value for name, value in saved.args.items() if name not in ONE_COMMAND | ONE_PLACE}


SMOKE = {"max_steps": 2, "batch_size": 2, "eval_batches": 1, "max_episodes": 6, "log_every": 1}


def parse(
    parser: ArgumentParser,
    argv: Sequence[str] | None,
    script: str | Path,
    kind: str,
    table: Mapping[str, Any],
    choose: Callable[[Args], str] = lambda args: "",
    inherit: Callable[[Args], dict[str, Any]] = lambda args: {},
    smoke: Mapping[str, Any] | None = None,
) -> Args:
    """Read a trainer's command line. Each of these outranks those before it:

    1. The recipe: the column of the `table` whose name, in the row "recipe", `choose` returns. A table without that
       row has one column. With --smoke, SMOKE and `smoke` shrink it.
    2. What `inherit` returns: the facts about frozen models and --init that this run has to fit.
    3. The stored flags of a run that resumes, so that a changed default breaks no run.
    4. --config, and then the command line.

    `choose` and `inherit` see the last two, and None for the rest of the table.
    """
    rows = {name: row if "recipe" in table else [tuple(row)] for name, row in table.items()}
    recipes: Any = rows.pop("recipe", [""])
    undeclared = sorted(name for name in rows if f"--{name}" not in parser.spellings() and name not in parser.constants)
    require(not undeclared, f"the table of defaults has {', '.join(undeclared)}, but there is no such flag")
    for action in parser._actions:
        if action.dest in rows:
            action.help = f"{action.help or ''} (default: {describe_row(recipes, rows[action.dest])})"
            action.default = argparse.SUPPRESS

    typed = given_in(parser, argv)
    given = with_config(parser, typed) if "config" in typed else typed
    trainer = Path(script).resolve()
    out = given.get("out") or path(f"out/{run_name(trainer, given.get('smoke', False))}")
    plain = vars(parser.parse_args(argv)) | dict.fromkeys(rows)
    stored = stored_flags(given | {"out": out}, kind)
    stored = {name: value for name, value in stored.items() if name in plain and value is not None}
    asked = stored | given | {"out": out}
    if "data" not in typed:
        require_asked_for(asked.get("data", []))
    asked.setdefault("preset", "tiny" if ranks.is_laptop(given.get("device", "auto")) else "small")

    args = Args(**plain | asked)
    args.trainer = trainer
    args.typed = set(typed)
    args.given = set(given)
    args.stored = dict.fromkeys(stored.keys() - given.keys())
    inherited = inherit(args)
    vars(args).update(inherited | asked)
    recipe = choose(args)
    column = {name: at_preset(cells[recipes.index(recipe)], args.preset) for name, cells in rows.items()}
    unused = [name for name, value in column.items() if value == NA]
    for name in unused:
        if name in given and given[name] != stored.get(name):
            other = next(other for other, cell in zip(recipes, rows[name]) if cell != NA)
            require(name not in typed, f"--{name} has no use with {recipe}: leave it out, or add {other}")
            if not is_whole_config(read_json(Path(given["config"]))):
                say(f"WARNING: {given['config']} has {name}, which has no use with {recipe}: add {other}")

    defaults = plain | column | dict.fromkeys(unused)
    if args.smoke:
        defaults |= SMOKE | dict(smoke or {})
    defaults |= inherited
    vars(args).update(defaults | asked)
    args.stored = {name: stored[name] if name in unused else defaults[name] for name in sorted(args.stored)}
    values = ", ".join(f"{name} {getattr(args, name)}" for name in rows if name not in unused)
    args.recipe = f"the recipe for {recipe} --preset {args.preset}, as this run has it: {values}".replace("  ", " ")

    weights = getattr(args, "data_weights", None)
    if weights and len(weights) != len(args.data):
        require("data_weights" not in given, f"--data_weights needs a number for each of the {len(args.data)} datasets")
        args.data_weights = []  # they were for the stored datasets
    require((args.min_lr or 0) <= args.lr, f"--min_lr {args.min_lr} is above --lr {args.lr}")
    return args
