"""How a flag's value is found: the recipe < the resumed run < --config < the command line."""

import argparse
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from support import checkpoints, ranks
from support.errors import InputError, require
from support.flags.parser import Args, ArgumentParser
from support.flags.values import path, require_asked_for, source
from support.legacy import upgrade
from support.logger import say
from support.storage.files import digest, read_json, slug

PRESETS = ("tiny", "small", "full")
NA = "n/a"  # in a table of recipes: this architecture has no use for the flag


def at_preset(cell: Any, preset: str) -> Any:
    """A cell of a table has a value for each preset, or one for all of them."""
    return cell[PRESETS.index(preset)] if isinstance(cell, tuple) else cell


def describe_row(recipes: Sequence[str], cells: Sequence[Any]) -> str:
    if all(cell == cells[0] for cell in cells):
        recipes = [""]
        cells = cells[:1]
    texts = []
    for recipe, cell in zip(recipes, cells, strict=True):
        values = ", ".join(f"{preset} {at_preset(cell, preset)}" for preset in PRESETS)
        if cell != NA:
            texts.append(f"{values if isinstance(cell, tuple) else cell} with {recipe}".removesuffix(" with "))
    return "; ".join(texts)


def of_init(args: argparse.Namespace, kind: str, names: Sequence[str]) -> dict[str, Any]:
    """These flags of --init, if it is a checkpoint of this kind."""
    start = checkpoints.peek(Path(args.init)) if args.init else None
    theirs = start.args if start and start.kind == kind else {}
    return {name: theirs[name] for name in names if name in theirs}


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
        if value and parser.runs_code(name):
            say(f"{file} has {name}, which counts only on the command line, since it runs code")
        if value is None or parser.runs_code(name) or name in ("config", "script", "accept_data_changes", "readings"):
            continue
        # Not every flag has words for an empty list, or for false.
        if name == "legacy":
            values[name] = dict(value)
        elif name in parser.constants:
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


def stored_flags(parser: ArgumentParser, given: dict[str, Any], kind: str) -> dict[str, Any]:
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
    roles = parser.roles()
    kept = {name: value for name, value in saved.args.items() if roles.get(name) not in ("command", "machine")}
    if evaluating:
        return kept
    other_preset = given.get("preset", saved.args["preset"]) != saved.args["preset"]
    if other_preset or given.get("smoke", False) != saved.args["smoke"]:
        return {}  # the user asks for other defaults, so they are compared with the checkpoint's flags
    return {name: value for name, value in kept.items() if roles.get(name) != "locations"}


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
            chooses_recipe = any(recipe.startswith(f"--{action.dest} ") for recipe in recipes)
            if not chooses_recipe:  # such a flag's help gives its own default
                action.help = f"{action.help or ''} (default: {describe_row(recipes, rows[action.dest])})"
            action.default = argparse.SUPPRESS

    typed = given_in(parser, argv)
    given = with_config(parser, typed) if "config" in typed else typed
    trainer = Path(script).resolve()
    out = given.get("out") or path(f"out/{run_name(trainer, given.get('smoke', False))}")
    plain = vars(parser.parse_args(argv)) | dict.fromkeys(rows)
    stored = stored_flags(parser, given | {"out": out}, kind)
    stored = {name: value for name, value in stored.items() if name in plain and value is not None}
    asked = stored | given | {"out": out}
    if "data" not in typed:
        require_asked_for(asked.get("data", []))
    asked.setdefault("preset", "tiny" if ranks.is_laptop(given.get("device", "auto")) else "small")

    args = Args(**plain | asked)
    args.trainer = trainer
    args.roles = parser.roles()
    args.typed = set(typed)
    # The references' launch scripts spell out their defaults, which asks for nothing.
    args.new = {name for name, value in typed.items() if value != stored.get(name, parser.get_default(name))}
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
    title = f"the recipe for {recipe} --preset {args.preset}, with any flags of yours"
    args.recipe = f"{title}: {values}".replace("  ", " ")

    args.legacy = upgrade.of_reader(vars(args))
    args.refuse_unless(args.min_lr is None, "min_lr_ratio", "--min_lr decides where the rate ends")
    args.refuse_unless(args.init, "new_embodiment", "it is for --init")
    args.refuse_unless(args.num_workers, "worker_processes", "--num_workers is 0")
    weights = getattr(args, "data_weights", None)
    if weights and len(weights) != len(args.data):
        require("data_weights" not in given, f"--data_weights needs a number for each of the {len(args.data)} datasets")
        args.data_weights = []  # they were for the stored datasets
    require((args.min_lr or 0) <= args.lr, f"--min_lr {args.min_lr} is above --lr {args.lr}")
    return args
