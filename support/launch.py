"""What run.sh does once Python is set up: it turns the environment into stages, and runs them on every node."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support.errors import InputError, require, run_main
from support.files import digest, make_folder, slug
from support.nodes import Node

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("tokenizer", "ctrlworld", "jepa", "moe")
TOOLS = ("play", "policy", "report", "bench")
FOR_ONE_STAGE = {"PER_DEVICE_BATCH": "batch_size", "LR": "lr", "MAX_STEPS": "max_steps", "SAVE_STEPS": "save_every"}
FOR_ALL_STAGES = {"PRESET": "preset", "WANDB_PROJECT": "wandb_project", "CACHE_DIR": "cache"}
ALIASES = {"data_dirs": "data", "dataset_root": "data", "cache_dir": "cache", "output_dir": "out", "ckpt_dir": "out"}
# These decide what the data are or where they go, so the tokenizer needs them too when it is trained for ctrlworld.
SHARED = ("data", "cache", "cameras", "action_keys", "fit", "min_usable", "max_episodes", "preset", "smoke", "device")
USAGE = """usage: bash run.sh                      every stage, on built-in worlds or on DATA_ROOT, then a report
       bash run.sh STAGE [flags]        tokenizer, ctrlworld, jepa or moe; the flags go to the trainer
       bash run.sh my_idea.py [flags]   a copy of a trainer
       bash run.sh setup | test | play | policy | report | bench | copy DIR
docs/clusters.md lists the variables; `bash run.sh STAGE --help` lists the flags."""

Options = dict[str, list[str]]


def env(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def parse_options(words: list[str]) -> Options:
    """Flags by name, with their values. The trainer checks them."""
    options: Options = {}
    for word in words:
        if word.startswith("--") or word == "-h":
            name, equals, value = word.removeprefix("--").partition("=")
            name = "help" if word == "-h" else name.replace("-", "_")
            values = options[ALIASES.get(name, name)] = [value] * bool(equals)
        else:
            require(options, f"{word} is not a stage, a script or a flag\n{USAGE}")
            values.append(word)
    return options


def as_words(options: Options) -> list[str]:
    words = [[f"--{k}={v[0]}"] if len(v) == 1 else [f"--{k}", *v] for k, v in options.items()]
    return [word for group in words for word in group]


def absolute(path: str) -> str:
    return path if path.startswith("world:") else os.path.abspath(os.path.expanduser(path))


def output_dir(data: list[str]) -> Path:
    """Two datasets never share a default, even if their folders have one name."""
    if env("OUTPUT_DIR") or not data:
        return Path(absolute(env("OUTPUT_DIR") or "out"))
    paths = [absolute(path) for path in data]
    return Path(absolute("out"), f"{slug(Path(paths[0]).name)}-{digest(paths)[:6]}")


def frozen_models() -> Options:
    models = {"vae": env("VAE"), "text_encoder": env("TEXT_ENCODER")}
    if wan := env("WAN22_CKPT_DIR"):
        parts = all(Path(wan, part, "config.json").is_file() for part in ("vae", "text_encoder"))
        download = "hf download Wan-AI/Wan2.2-TI2V-5B-Diffusers --include 'vae/*' 'text_encoder/*' 'tokenizer/*'"
        require(parts, f"WAN22_CKPT_DIR={wan} is not in diffusers' layout (vae/, text_encoder/). Get that: {download}")
        models = {name: value or wan for name, value in models.items()}
    return {name: [value] for name, value in models.items() if value}


def stage_options(stage: str, named: bool, given: Options, shared: Options) -> Options:
    """Variables, then the command line, which wins. `named` is the stage that the user's settings are for."""
    options = {flag: [env(name)] for name, flag in FOR_ALL_STAGES.items() if env(name)}
    if env("WANDB_RUN_NAME"):
        options["wandb_run_name"] = [env("WANDB_RUN_NAME") + f"-{stage}" * (not named)]
    if stage in ("tokenizer", "ctrlworld") and env("LPIPS_WEIGHTS"):
        options["lpips_weights"] = [env("LPIPS_WEIGHTS")]
    if stage == "ctrlworld":
        options |= frozen_models() | (
            {"video_save_local": [env("VIDEO_SAVE_LOCAL")]} if env("VIDEO_SAVE_LOCAL") else {}
        )
    if named:
        pictures = {"tokenizer": "viz_every", "ctrlworld": "video_every"}
        variables = FOR_ONE_STAGE | ({"VIDEO_STEPS": pictures[stage]} if stage in pictures else {})
        options |= {flag: [env(name)] for name, flag in variables.items() if env(name)}
        options |= {"config": [env("CONFIG", "FACT_CONFIG")]} if env("CONFIG", "FACT_CONFIG") else {}
    video_only = ("cameras", "action_keys", "fit") if stage == "moe" else ()
    return (
        options | {name: value for name, value in shared.items() if name not in video_only} | (given if named else {})
    )


def kind_of(script: Path) -> str:
    """Which trainer a script is a copy of, by the defaults and the flags that it still has."""
    text = script.read_text(encoding="utf-8")
    marks = {"ctrlworld": '"video_every', "tokenizer": '"viz_every', "moe": '"token_budget'}
    return next((stage for stage, mark in marks.items() if mark in text), "jepa")


def finished_on(folder: Path) -> list[str]:
    """The data on which the run in a folder has finished, if it has."""
    try:
        summary, config = (json.loads((folder / name).read_text()) for name in ("summary.json", "config.json"))
    except (OSError, ValueError):
        return []
    return config["data"] if summary["status"] == "done" and (folder / "best.pt").exists() else []


def is_done(folder: Path, data: list[str]) -> bool:
    """If it finished on other data, its trainer runs after all, and refuses by name."""
    theirs = finished_on(folder)
    return theirs == list(map(absolute, data)) if data else bool(theirs) and theirs[0].startswith("world:")


def feedable(stages: list[str], shared: Options, node: Node, only: str | None) -> list[str]:
    """Open the data, which refuses what is no dataset before any long work, and leave out the stages it cannot feed."""
    from sources import Scenes, open_source

    sources = [
        open_source(absolute(p), shared.get("cameras", ()), shared.get("action_keys", ())) for p in shared["data"]
    ]
    kept = []
    for stage in stages:
        reasons = [
            f"{source.name} is {source.format}, and it needs {'physics scenes' if stage == 'moe' else 'video'}"
            if isinstance(source, Scenes) != (stage == "moe")
            else f"{source.name} has no actions: {source.no_actions}" * bool(source.no_actions and stage in STAGES[1:3])
            for source in sources
        ]
        reason = next(filter(None, reasons), "")
        require(not reason or stage != only, f"{stage} cannot train on this: {reason}")
        if reason:
            node.say(f"skipping {stage}: {reason}")
        else:
            kept.append(stage)
    return kept


def train(target: str | None, given: Options) -> int:
    named = target or "ctrlworld"
    script = Path(named).resolve() if named.endswith(".py") else ROOT / f"train_{named}.py"
    require(script.is_file(), f"{named} does not exist")
    if "help" in given:
        return subprocess.call([sys.executable, str(script), "--help"], env=Node.environment())
    kind = kind_of(script) if named.endswith(".py") else named
    shared = {"data": [env("DATA_ROOT")]} if env("DATA_ROOT") else {}
    if config := (given.get("config") or [env("CONFIG", "FACT_CONFIG")])[0]:
        from support.files import read_json

        values = {ALIASES.get(name, name): value for name, value in read_json(Path(config)).items()}
        for name in ("data", "cameras", "action_keys"):
            if values.get(name):
                shared.setdefault(
                    name, [str(v) for v in values[name]] if isinstance(values[name], list) else [values[name]]
                )
    shared |= {name: given[name] for name in SHARED if name in given}
    suffix = "-smoke" * (shared.get("smoke", ["false"])[:1] not in (["false"], ["0"], ["no"]))
    out = output_dir(shared.get("data", []))
    options = stage_options(kind, True, given, shared)
    options.setdefault("out", [str(out / (script.stem.removeprefix("train_") + suffix))])
    require(options["out"], "--out needs a folder")

    has_codec = {"vae", "svd_model_path", "stored_latents", "eval_only"} & set(options) or (
        config and values.get("vae")
    )
    stages = [kind] if target else list(STAGES)
    if kind == "ctrlworld":
        stages = ["tokenizer"] * (not has_codec) + [stage for stage in stages if stage != "tokenizer"]
    node = Node()
    if "data" in shared:
        stages = feedable(stages, shared, node, kind if target else None)
    if kind in stages and stages[0] != kind:  # a bad flag must not wait for the stages before its own
        node.check_flags(script, as_words(options))
    make_folder(out, "OUTPUT_DIR")
    node.start(out, options.get("device", ["auto"])[0] if options.get("device") else "auto")
    if "data" in shared and (not target or env("REQUIRE_FORCE") == "1"):
        # The cache step reads every episode anyway, so here the first few are enough.
        chosen: Options = {name: shared[name] for name in ("cameras", "action_keys") if name in shared}
        flags = [
            *as_words(chosen),
            "--max_episodes=8",
            "--min_usable=0",
            *["--require_force"] * (env("REQUIRE_FORCE") == "1"),
        ]
        node.say("checking the first episodes; the cache step checks the rest")
        node.run_on_first([str(ROOT / "data.py"), "check", *map(absolute, shared["data"]), *flags])

    folders = []
    for stage in stages:
        own = (
            options
            if stage == kind
            else stage_options(stage, False, given, shared) | {"out": [str(out / (stage + suffix))]}
        )
        if stage == kind == "ctrlworld" and not has_codec:
            own["vae"] = [str(out / f"tokenizer{suffix}" / "best.pt")]
        folders.append(folder := Path(absolute(own["out"][0])))
        if stage != kind and node.agree(is_done(folder, own.get("data", []))):
            node.say(f"{stage} is done: {folder}")
            continue
        node.say(f"== {folder.name}")
        node.run_on_all([str(script if stage == kind else ROOT / f"train_{stage}.py"), *as_words(own)])
        if "eval_only" not in own and not node.agree(bool(finished_on(folder))):
            break  # it stopped for --max_wall_hours
    if not target:
        node.run_on_first(["-m", "tools.report", *map(str, folders), "--to", str(out / "report.html")])
    node.finish()
    return 0


def copy(words: list[str]) -> int:
    import shutil

    require(len(words) == 1, "usage: copy DIR")
    target = Path(absolute(words[0]))
    require(not target.exists() or (target.is_dir() and not any(target.iterdir())), f"{target} exists and is not empty")
    make_folder(target, "DIR")
    for name in ("run.sh", "pyproject.toml", "LICENSE", "data.py", "model.py", "optim.py"):
        shutil.copy(ROOT / name, target)
    for stage in STAGES:
        shutil.copy(ROOT / f"train_{stage}.py", target)
    for name in ("sources", "support", "tools"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    print(f"The scripts are in {target}. Edit them there, and run `bash run.sh`.")
    return 0


def main() -> int:
    words = sys.argv[1:]
    command = words.pop(0) if words and not words[0].startswith("-") else None
    if command == "help" or (command is None and {"-h", "--help"} & set(words)):
        print(USAGE)
        return 0
    if command == "copy":
        return copy(words)
    if command in TOOLS:
        defaults = {"OUTPUT_DIR": str(output_dir([env("DATA_ROOT")] if env("DATA_ROOT") else []))}
        os.execve(
            sys.executable, [sys.executable, "-P", "-m", f"tools.{command}", *words], Node.environment() | defaults
        )
    if command and not (command in STAGES or re.search(r"\.py$", command)):
        raise InputError(f"{command} is not a stage, a script or a tool\n{USAGE}")
    return train(command, parse_options(words))


if __name__ == "__main__":
    run_main(main)
