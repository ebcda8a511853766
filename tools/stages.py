"""run.sh's first stage: check the flags and the data, and write down which trainers to run, with which flags.

python -m tools.stages PLAN_FOLDER TARGET SCRIPT [flags]

TARGET is what the user named, or empty for every stage. The flags, and the variables for one stage, go to SCRIPT.
"""

import io
import json
import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sources import Source, findings, open_as_asked
from support import aliases, checkpoints, flags, hardware
from support.errors import InputError, require, run_main
from support.flags import PRESETS, as_words
from support.launch import cluster
from support.launch.cluster import variable
from support.logger import NodeLog, say
from support.ranks import find_device
from support.storage import scripts
from support.storage.files import make_folder, read_json
from support.storage.scripts import Declaration

FOR_EVERY_STAGE = {"PRESET": "preset", "WANDB_PROJECT": "wandb_project", "CACHE_DIR": "cache"}
FOR_THE_NAMED_STAGE = {
    "PER_DEVICE_BATCH": "batch_size",
    "LR": "lr",
    "MAX_STEPS": "max_steps",
    "SAVE_STEPS": "save_every",
}
PICTURE_FLAGS = {"tokenizer": "viz_every", "ctrlworld": "video_every"}


@dataclass
class Stage:
    script: Path
    declaration: Declaration
    words: list[str]
    folder: Path
    threads: int = 0  # 0 is all, and then no other stage runs beside it
    in_background: bool = False


def frozen_models() -> dict[str, str]:
    wan = variable("WAN22_CKPT_DIR")
    if wan:
        has_parts = all(Path(wan, part, "config.json").is_file() for part in ("vae", "text_encoder"))
        download = "hf download Wan-AI/Wan2.2-TI2V-5B-Diffusers --include 'vae/*' 'text_encoder/*' 'tokenizer/*'"
        problem = f"WAN22_CKPT_DIR={wan} is not in diffusers' layout (vae/, text_encoder/)"
        require(has_parts, f"{problem}. Get that: {download}")
    return {"vae": variable("VAE") or wan, "text_encoder": variable("TEXT_ENCODER") or wan}


def words_from_variables(kind: str, is_named: bool) -> list[str]:
    values = {flag: variable(name) for name, flag in FOR_EVERY_STAGE.items()}
    values["data"] = variable("DATA_ROOT")
    if run_name := variable("WANDB_RUN_NAME"):
        values["wandb_run_name"] = run_name if is_named else f"{run_name}-{kind}"
    if kind in ("tokenizer", "ctrlworld"):
        values["lpips_weights"] = variable("LPIPS_WEIGHTS")
    if kind == "ctrlworld":
        values["video_save_local"] = variable("VIDEO_SAVE_LOCAL")
        values |= frozen_models()
    if is_named:
        values |= {flag: variable(name) for name, flag in FOR_THE_NAMED_STAGE.items()}
        values["config"] = variable("CONFIG", "FACT_CONFIG")
        if kind in PICTURE_FLAGS:
            values[PICTURE_FLAGS[kind]] = variable("VIDEO_STEPS")
    return as_words(values)


def shared_parser(with_video: bool) -> flags.ArgumentParser:
    """Of the flags that decide what the data are, or where and how large a run is. Every stage gets those."""
    parser = flags.ArgumentParser(None)
    flags.add_job_flags(parser)
    flags.add_cache_flags(parser)
    if with_video:
        flags.add_video_flags(parser)
    return parser


def common_flags_in(words: list[str]) -> dict[str, Any]:
    """Those of the trainers' common flags that the user has given."""
    parser = shared_parser(with_video=True)
    parser.aliases = aliases.LOCATIONS
    flags.add_run_flags(parser)
    given = flags.given_in(parser, words, strict=False)
    if "config" in given:
        config = flags.read_config(parser, given["config"], strict=False)
        about_data = ["data", *(name for name, role in parser.roles().items() if role == "dataset")]
        given = {name: config[name] for name in about_data if config.get(name)} | given
        if flags.run_of(Path(given["config"])) and "out" in config and not variable("OUTPUT_DIR"):
            given.setdefault("out", config["out"])
    return given


def stock_stage(kind: str, given: dict[str, Any], parent: Path) -> Stage:
    script = scripts.stock(kind)
    declaration = scripts.declaration_in(script)
    if declaration is None:
        raise InputError(f"{script} declares no KIND and NEEDS")
    names = shared_parser("video" in declaration.needs).roles().keys() - {"frame_stride"}  # each model has its own
    folder = parent / flags.run_name(script, given.get("smoke", False))
    shared = {name: given[name] for name in sorted(names) if name in given}
    return Stage(script, declaration, words_from_variables(kind, False) + as_words(shared | {"out": folder}), folder)


def lacks_codec(stage: Stage) -> bool:
    """Run the trainer's own parser, so that a bad flag does not wait for the stages before its own."""
    with redirect_stdout(io.StringIO()):  # the trainer says it all again
        args = scripts.import_script(stage.script).parse_args(stage.words)
    return not any(getattr(args, name, None) for name in ("vae", "svd_model_path", "stored_latents", "eval_only"))


def holds_codec(stage: Stage) -> bool:
    """Whether a stage resumes with the codec in its checkpoint."""
    saved = checkpoints.peek(stage.folder)
    return bool(saved and "codec" in saved.extra)


def tokenizer_stage(given: dict[str, Any], parent: Path) -> Stage:
    """A tokenizer of a smaller preset than was asked for stays as it is, and another is trained beside it."""
    stage = stock_stage("tokenizer", given, parent)
    saved = checkpoints.peek(stage.folder)
    wanted = given.get("preset")
    if saved and wanted and PRESETS.index(saved.args["preset"]) < PRESETS.index(wanted):
        folder = stage.folder.with_name(f"{stage.folder.name}-{wanted}")
        say(f"{stage.folder} is {saved.args['preset']}, so the codec will be {folder}; --vae chooses another")
        return Stage(stage.script, stage.declaration, [*stage.words, f"--out={folder}"], folder)
    return stage


def choose_stages(target: str, script: Path, words: list[str]) -> tuple[list[Stage], Stage, dict[str, Any]]:
    """The stages in order, the named one among them, and the common flags that were given."""
    declaration = scripts.declaration_in(script) or Declaration("", ())
    words = words_from_variables(declaration.kind, True) + words
    given = common_flags_in(words)
    parent = flags.output_dir(given.get("data", []))
    folder = Path(given.get("out") or parent / flags.run_name(script, given.get("smoke", False)))
    named = Stage(script, declaration, [*words, f"--out={folder}"], folder)
    stages = [named]
    if "codec" in declaration.needs and lacks_codec(named):
        if not holds_codec(named):
            tokenizer = tokenizer_stage(given, parent)
            named.words.append(f"--vae={tokenizer.folder / 'best.pt'}")
            stages.insert(0, tokenizer)
        elif not target:
            stages.insert(0, stock_stage("tokenizer", given, parent))
    if not target:
        stages += [stock_stage("jepa", given, parent), stock_stage("moe", given, parent)]
    return stages, named, given


def runnable_stages(stages: list[Stage], sources: list[Source], wanted: Stage | None) -> list[Stage]:
    """Leave out the stages that the data cannot feed, and refuse if one of them is the `wanted` one."""
    runnable: list[Stage] = []
    for stage in reversed(stages):  # so that a refusal comes before any word about the stages that lead up to it
        name = flags.run_name(stage.script, smoke=False)
        reasons = [reason for source in sources if (reason := source.lacks(stage.declaration.needs))]
        if not reasons:
            runnable.insert(0, stage)
        elif stage is wanted:
            raise InputError(f"{name} cannot train on this: {reasons[0]}")
        else:
            say(f"skipping {name}: {reasons[0]}")
    return runnable


def side_by_side(stages: list[Stage]) -> list[Stage]:
    """A tiny model gains little from a CPU's second thread, so the physics model trains beside two of the others."""
    tokenizer, ctrlworld, jepa, moe = stages
    beside = [replace(stage, threads=torch.get_num_threads() - 1) for stage in (tokenizer, jepa)]
    return [replace(moe, threads=1, in_background=True), *beside, ctrlworld]


def is_done(stage: Stage, data: list[str]) -> bool:
    """Whether a stage has finished on this data. If it finished on other data, it is not run over."""
    try:
        summary = json.loads((stage.folder / "summary.json").read_text())
        theirs = json.loads((stage.folder / "config.json").read_text())["data"]
    except (OSError, ValueError):
        return False
    if summary["status"] != "done" or not (stage.folder / "best.pt").exists():
        return False
    if data:
        return theirs == data  # if not, its trainer finds out whether the dataset has only moved
    remedy = "set DATA_ROOT to that, or give another OUTPUT_DIR"
    require(theirs[0].startswith("world:"), f"{stage.folder} was trained on {theirs[0]}: {remedy}")
    return True


def count_ranks(device: str) -> int:
    every_device = torch.accelerator.is_available() and device != "cpu" and ":" not in device
    visible = torch.accelerator.device_count() if every_device else 1
    return cluster.whole_variable("NUM_GPUS", default=visible, low=1)


def write_variables(file: Path, values: dict[str, Any]) -> None:
    """As a file for bash to source. Every value is quoted, so it stays text."""
    lines = []
    for name, value in values.items():
        if isinstance(value, list):
            lines.append(f"{name}=({shlex.join(map(str, value))})\n")
        else:
            lines.append(f"{name}={shlex.quote(str(value))}\n")
    file.write_text("".join(lines), encoding=sys.getfilesystemencoding(), errors="surrogateescape")


def check_sources(sources: list[Source], max_trim: int) -> None:
    say("== check: the first episodes here, and the rest as they are cached")
    for source in sources:
        found = findings.check(source, 8, max_trim)
        for name in ("split", "held_out"):  # these depend on all the episodes, and each trainer gives them
            found.pop(name, None)
        findings.print_findings(source, found)
        findings.require_usable(source, found, min_usable=0)
        if variable("REQUIRE_FORCE") == "1":
            findings.require_force(source)


def check_pictures(stages: list[Stage], sources: list[Source], given: dict[str, Any]) -> None:
    """A new run that takes actions would refuse pictures that contradict them, but only after the stages before it."""
    is_new = ["actions" in stage.declaration.needs and not checkpoints.peek(stage.folder) for stage in stages]
    if any(is_new[1:]) and not given.get("actions_lead") and given.get("resume", "auto") == "auto":
        cache = given.get("cache", flags.path("cache"))
        limit = given.get("max_episodes", flags.SMOKE["max_episodes"] if given.get("smoke") else 0)
        for source in sources:
            source.refuse_to_hold(Path(cache), "--cache")
            findings.require_agreement(source, cache, limit)


def main() -> None:
    plan, target, script, *words = sys.argv[1:]
    stages, named, given = choose_stages(target, Path(script).resolve(), words)
    place = cluster.find_place(str(named.folder))
    hardware.require_usable_gpus(given.get("device", "auto"))
    ranks = count_ranks(given.get("device", "auto"))
    data = given.get("data", [])
    sources = [open_as_asked(path, Namespace(**given | {"cache": None})) for path in data]
    stages = runnable_stages(stages, sources, named if target else None)
    folders = [stage.folder for stage in stages]
    is_alone = place.nodes * ranks == 1
    is_cpu = find_device(given.get("device", "auto")).type == "cpu"
    is_tiny = given.get("preset", "tiny") == "tiny"
    if len(stages) == 4 and is_alone and is_cpu and is_tiny and torch.get_num_threads() > 1:
        stages = side_by_side(stages)

    parent = flags.output_dir(data)
    make_folder(parent, "OUTPUT_DIR")
    log = NodeLog(parent / f"train_node{place.node_rank}.log")
    try:
        if sources and (not target or variable("REQUIRE_FORCE") == "1"):
            check_sources(sources, given.get("max_trim", 0))
        check_pictures(stages, sources, given)
        for number, stage in enumerate(stages):
            if stage is not named and is_done(stage, data):
                preset = read_json(stage.folder / "config.json")["preset"]
                say(f"{stage.declaration.kind} is done, at --preset {preset}: {stage.folder}")
                continue
            # A lone rank, or a brief run, builds its caches on the way, which saves the start of another launch.
            is_brief = given.get("smoke") or (stage is named and given.get("eval_only"))
            has_cache_step = stage.declaration.kind and not (is_alone or is_brief)  # only a trainer has --cache_only
            values = {
                "name": stage.folder.name,
                "script": stage.script,
                "flags": stage.words,
                "has_cache_step": "yes" if has_cache_step else "",
                "threads": stage.threads or "",
                "in_background": "yes" if stage.in_background else "",
            }
            write_variables(Path(plan, f"stage_{number}.sh"), values)
    finally:
        log.close()
    job = {"output_dir": parent, "ranks": ranks, "folders": folders}
    write_variables(Path(plan, "job.sh"), job | vars(place))


if __name__ == "__main__":
    run_main(main)
