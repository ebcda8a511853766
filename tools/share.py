"""Write a trained model into a folder that works without its dataset, for a colleague or the Hugging Face hub.

bash run.sh share RUN FOLDER
hf upload OWNER/NAME FOLDER

It has model.safetensors, with no optimizer and no path of yours, and a card, README.md. See docs/sharing.md.
"""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from parts.ctrlworld import success
from parts.robots.embodiments import Embodiment, usual_actions
from parts.trials.replays import Replay, replay, score_table
from parts.trials.starts import Start, held_out_starts, require_recordings
from support import checkpoints, convert, flags, video
from support.checkpoints import Checkpoint, Progress
from support.dino import dino_for_training
from support.errors import InputError, printable, run_main
from support.logger import progress, say
from support.storage import packed, scripts
from support.storage.files import load_pt, make_folder, read_json, require_new, without_paths, write_text
from support.summary import score_lines
from train_ctrlworld import WorldModel

SCORED = 64  # held-out episodes of each dataset, at most
BASELINES = (
    "`psnr` compares pixels, and higher is better. `dino` compares DINOv2 features, and lower is better. A name that "
    "ends in `_copy` is the score of copying the first frame, and `_nearest` that of the nearest training frames."
)
POLICY = """def act(frames, instruction):  # uint8 frames {shape}. It may also ask for `state`
    return {action}  # one action, or a list of them"""
USES = {
    "tokenizer": "from flatworld import Tokenizer\n\ntokenizer = Tokenizer.load(MODEL)",
    "ctrlworld": "from flatworld import WorldModel\n\nworld = WorldModel.load(MODEL)",
    "jepa": "from flatworld import JEPA\n\nmodel = JEPA.load(MODEL)",
}


def portable(saved: Checkpoint) -> Checkpoint:
    """The weights that were scored, with nothing that only resuming needs, and nothing about this machine."""
    private = saved.args.keys() & {
        "config",
        "export",
        "policy_python",
        "wandb_project",
        "wandb_run_name",
        "wandb_entity",
    }
    args = without_paths(saved.args) | dict.fromkeys(private) | {"cache": "cache", "out": "out"}
    extra = {name: value for name, value in saved.extra.items() if name not in ("ema", "outcomes_begun", "starts")}
    if "shape" in extra:
        extra["shape"] = without_paths(extra["shape"])
    if "codec" in extra:
        extra["codec"] = without_paths(extra["codec"])
        if tokenizer := saved.extra["codec"].get("tokenizer"):
            extra["codec"]["tokenizer"] = portable(convert.tokenizer_in(tokenizer, "its codec")).to_dict()
    identity = {name: value for name, value in saved.identity.items() if name != "episodes"}
    kept = Progress("", train_seconds=saved.progress.train_seconds)
    if saved.progress.evaluated == saved.step:  # or else they are the scores of earlier weights
        kept.evaluated = saved.step
        kept.eval = saved.progress.eval
    weights = saved.extra.get("ema") or saved.model
    return Checkpoint(saved.kind, saved.step, weights, args, {}, {}, saved.script, identity, kept, extra)


def pack_starts(starts: list[Start]) -> dict[str, Any]:
    """Those of one dataset, as `FirstFrames` takes them."""
    cache = starts[0].window.cache
    source = cache.source
    rows = []
    for start in starts:
        arrays = {"frames": start.frames(0), "state": start.state, "pose": start.pose, "actions": start.actions()}
        texts = {"name": cache.label(start.window.fact("item")), "instruction": start.instruction}
        rows.append(texts | {"embodiment": start.embodiment} | {k: torch.tensor(v) for k, v in arrays.items()})
    return {
        "name": source.name,
        "cameras": source.cameras,
        "fps": float(source.fps),
        "stride": cache.stride,
        "time_limit": source.time_limit,
        "action_names": source.names_of(source.action_keys),
        "state_names": source.names_of(source.state_keys),
        "starts": rows,
    }


def add_starts(shared: Checkpoint, file: Path, args: Namespace) -> list[Start]:
    """So many of each dataset's held-out episodes, for each robot in it."""
    size = WorldModel.load(file, script=args.script, size=args.size).size
    groups: dict[tuple[int, str], list[Start]] = {}
    for robot in dict.fromkeys(row[3] for row in shared.extra["held_out"]):
        try:
            starts = held_out_starts(file, size, args.starts, args.data, args.cache, robot)
        except InputError as error:
            raise InputError(f"{error}. To share it with no first frames, give --starts 0.") from error
        for start in starts:
            groups.setdefault((start.window.dataset, robot), []).append(start)
    shared.extra["starts"] = [pack_starts(group) for group in groups.values()]
    return [start for group in groups.values() for start in group]


def write_preview(file: Path, starts: list[Start]) -> None:
    pictures = [np.moveaxis(view, 0, -1) for start in starts for view in start.frames(0)]
    columns = min(8, len(pictures))
    pictures += [np.zeros_like(pictures[0])] * (-len(pictures) % columns)
    Image.fromarray(video.grid(np.reshape(pictures, (1, -1, columns, *pictures[0].shape)))[0]).save(file)


# ---------------------------------------------------------------------------------------------------------- the card


def code(text: str, language: str = "text") -> str:
    """Users' text stays text: no line of it can close the fence."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text}\n{fence}"


def command_of(shared: Checkpoint, file: Path) -> str:
    """The flags that its run was given, with the values that the checkpoint has."""
    summary = file.with_name("summary.json")
    words = shlex.split(read_json(summary).get("command", "")) if summary.is_file() else []
    given = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    roles = flags.roles_of(shared.kind)
    shown = [name for name in given if flags.decides_the_model(name, roles) or name in ("vae", "dino")]
    names = ["data", "preset", *sorted(shown)]
    values = {name: shared.args[name] for name in names if shared.args.get(name) is not None}
    if "tokenizer" in shared.extra.get("codec", {}) and "vae" in values:
        values["vae"] = "MODEL"  # which holds the very tokenizer
    texts = {
        name: [str(item) for item in value] if isinstance(value, list) else value for name, value in values.items()
    }
    target = shared.script.name if shared.script and shared.script.name != f"train_{shared.kind}.py" else shared.kind
    return shlex.join(["bash", "run.sh", target, *flags.as_words(texts)])


def stored_scores(shared: Checkpoint) -> str:
    if not shared.progress.eval:
        return "Its checkpoint holds no scores of these weights."
    lines = printable("\n".join(score_lines(shared.progress.eval)))
    return f"On held-out data, at step {shared.step:,}. {BASELINES}\n\n{code(lines)}"


def scores_without_frames(model: WorldModel, file: Path, args: Namespace) -> str:
    """The run's own scores are of pictures that were warped from training frames, and so are not this model's."""
    try:
        starts = held_out_starts(file, model.size, SCORED, args.data, args.cache)
        require_recordings(starts, "scoring")
    except InputError as error:
        say(f"WARNING: the card has no scores: {error}")
        return "It has none. Its run was scored with training frames that are left out here, and its data were gone."
    model.trained.args.kept_frames = 0  # it no longer warps them, and they still serve as a baseline
    dino = dino_for_training(
        getattr(model.trained.args, "dino", "none"), model.size, model.trained.args.smoke, model.trained.device
    )
    by_dataset: dict[int, list[Replay]] = {}
    for start in progress(starts, desc="scoring it as it is shared"):
        by_dataset.setdefault(start.window.dataset, []).append(replay(model, start, dino))
    names = without_paths(model.trained.args.data)
    tables = printable("\n\n".join(score_table(names[dataset], own) for dataset, own in by_dataset.items()))
    say(f"its scores as it is shared, with no training frames to warp:\n{tables}")
    return (
        f"These are the shared model's, on {len(starts)} held-out episodes. Each is predicted from its first frame and "
        f"its actions, as `flatworld evaluate MODEL --data DATASET` does. The `_nearest` baseline was measured with "
        f"the training frames, so that command leaves it out. {BASELINES}\n\n{code(tables)}"
    )


def names_of_starts(shared: Checkpoint) -> list[str]:
    datasets = shared.extra.get("starts", [])
    return [printable(f"{dataset['name']} / {start['name']}") for dataset in datasets for start in dataset["starts"]]


def pictures_in(shared: Checkpoint) -> list[str]:
    found = []
    if starts := names_of_starts(shared):
        found.append(
            f"The first frames of {len(starts)} held-out episodes, which are all in starts.png, with "
            "their names, instructions, first states and recorded actions."
        )
    if kept := shared.extra.get("drawing", {}).get("kept"):
        found.append(f"{len(kept['ends'])} reference frames from the training data, as JPEG, which it warps.")
    tokenizer = shared.extra.get("codec", {}).get("tokenizer", {"model": shared.model})
    if "encoder.background" in tokenizer["model"]:
        origin = printable(", ".join(tokenizer.get("args", shared.args)["data"]))
        found.append(f"Among the tokenizer's weights, the median frame of {origin}: the scene without what moves.")
    return found or ["None."]


def needs_of(shared: Checkpoint, own_scripts: list[str]) -> list[str]:
    needs = [f"{name}, which is here: read it, and then name it with --script" for name in own_scripts]
    if shared.script and shared.script.edits:
        needs.append(f"its author's copy of flatworld, with edits to {', '.join(shared.script.edits)}")
    frozen = {"VAE": shared.extra.get("codec", {}).get("name"), "text encoder": shared.args.get("text_encoder")}
    return needs + [f"the {kind} {name}, on the hub or in the current folder" for kind, name in frozen.items() if name]


def robot_lines(name: str, robot: Embodiment, shared: Checkpoint, labels: success.Labels | None) -> list[str]:
    """What a policy's author has to know."""
    names = robot.get("action_names") or [f"action {place}" for place in range(len(robot["low"]))]
    rates = [own["fps"] for own in shared.extra.get("starts", []) if own["starts"][0]["embodiment"] == name]
    rates += [own["fps"] for own in shared.args.get("readings", []) if "fps" in own and len(shared.args["data"]) == 1]
    rate = f"{rates[0]:g} a second, and " if rates else ""
    lines = [f"{name}, with the cameras {', '.join(robot['cameras'])}"]
    lines.append(f"actions: {rate}{robot['action_count']} for each predicted frame, with these ranges in the data")
    lines += [f"  {own}: {low:.3g} to {high:.3g}" for own, low, high in zip(names, robot["low"], robot["high"])]
    if robot.get("state_names"):
        lines.append(f"state: {', '.join(robot['state_names'])}")
    if labels and name in labels.embodiments:
        lines.append("success: a frame looks like those that were labelled as done, with `flatworld label`")
    elif "success" in robot and "outcomes" in shared.extra:
        lines.append("success: a frame looks like those that the dataset itself marks as done")
    else:
        lines.append("success: not predicted. Give `policy` a function of your own, as --success FILE.py:FUNCTION")
    tasks = [
        start["instruction"]
        for own in shared.extra.get("starts", [])
        for start in own["starts"]
        if start["embodiment"] == name and start["instruction"]
    ]
    return lines + [f"task: {task}" for task in dict.fromkeys(tasks)]


def world_model_parts(shared: Checkpoint, model: WorldModel) -> list[str]:
    height, width = model.size
    middle = np.round(usual_actions(model.robot.embodiment).mean(0).tolist(), 3).tolist()
    example = POLICY.format(shape=(len(model.cameras), 3, height, width), action=(model.action_choices or [middle])[0])
    lines = []
    for name, robot in model.trained.embodiments.items():
        lines += robot_lines(name, robot, shared, model.trained.labels)
    parts = ["To steer it, and to score a policy of yours, `mine.py`, beside the recorded actions:"]
    parts.append(code("flatworld play MODEL\nflatworld policy mine.py:act recorded MODEL", "bash"))
    return [*parts, code(example, "python"), "## The robot", code("\n".join(map(printable, lines)))]


def card(shared: Checkpoint, command: str, own_scripts: list[str], scores: str, about_robots: list[str]) -> str:
    data = [printable(name) for name in shared.args.get("data", [])]
    parts = [
        "---\nlibrary_name: flatworld\ntags: [world-model, robotics]\n---",
        f"# A flatworld {printable(shared.kind)} model",
        "Install flatworld, from its repository or its wheel, with Python 3.11 or later:",
        code("pip install PATH_OR_GIT_URL_OF_FLATWORLD", "bash"),
        "`MODEL` is this folder, or `hf:OWNER/NAME`. Trainers take it as `--init MODEL`.",
    ]
    if shared.kind in USES:
        parts.append(code(USES[shared.kind], "python"))
    if needs := needs_of(shared, own_scripts):
        parts += ["It also needs:", code("\n".join(map(printable, needs)))]
    parts += about_robots
    held = "It holds the statistics of their actions, states and rewards, and the names of the held-out episodes."
    parts += ["## Data", code("\n".join(data)), *([held] if shared.kind == "ctrlworld" else []), "## Training"]
    seconds = f", in {shared.progress.train_seconds:,.0f} s" if shared.progress.train_seconds else ""
    parts += [f"{shared.step:,} steps{seconds}.", code(command, "bash"), "## Scores"]
    parts += [scores, "## Pictures that it contains", "\n".join(f"- {line}" for line in pictures_in(shared))]
    if names := names_of_starts(shared):
        parts += ["The first frames, in the order of starts.png:", code("\n".join(names)), "![](starts.png)"]
    return "\n\n".join([*parts, "Like any model, it may also reproduce what it was trained on.\n"])


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh share")
    parser.add_argument("run", help="a run's folder or a checkpoint, of any trainer")
    parser.add_argument("folder", type=flags.path, help="a folder that is empty or does not exist yet")
    parser.add_argument(
        "--starts", type=flags.integer(), default=8, help="held-out first frames to include, for each dataset"
    )
    parser.add_argument(
        "--kept_frames", action=flags.Switch, help="include the reference frames, which are training data"
    )
    parser.add_argument(
        "--size", type=flags.integer(), default=0, help="height of the first frames; by default the model's"
    )
    parser.add_argument("--data", nargs="+", type=flags.source, help="where the run's datasets are, if they have moved")
    parser.add_argument("--cache", type=flags.path, help="folder for decoded data; by default the run's own")
    parser.add_argument("--script", action="append", help="the model's script or its tokenizer's, if it is not found")
    args = parser.parse_args()
    folder = Path(args.folder)
    require_new(folder)
    file = checkpoints.find(args.run, "ctrlworld")
    saved = checkpoints.load(file)
    shared = portable(saved)
    starts = []
    about_robots = []
    scores = stored_scores(shared)
    if saved.kind == "ctrlworld":
        model = WorldModel.load(file, "auto", script=args.script)
        if args.starts:
            starts = add_starts(shared, file, args)
        about_robots = world_model_parts(shared, model)
        if model.trained.labels and "success" not in shared.extra:
            shared.extra["success"] = load_pt(file.with_name(success.FILE))
        if shared.extra.get("drawing", {}).get("kept") and not args.kept_frames:
            shared.extra["drawing"] = shared.extra["drawing"] | {"kept": None}
            shared.progress.eval = {}
            scores = scores_without_frames(model, file, args)
    if file.name == "best.pt":
        scores += "\n\nThese weights were chosen among their run's by their score on the same held-out episodes."
    inner = shared.extra.get("codec", {}).get("tokenizer")
    trained = [shared, *([Checkpoint.from_dict(inner)] if inner else [])]
    own = {each.script.name: each.script.text for each in trained if each.script and scripts.is_users(each)}

    make_folder(folder, "FOLDER")
    try:
        for name, text in own.items():
            write_text(folder / name, text)
        if starts:
            write_preview(folder / "starts.png", starts)
        write_text(folder / "README.md", card(shared, command_of(shared, file), list(own), scores, about_robots))
        packed.write(folder / packed.FILE, shared.to_dict())
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Empty it, and run this again.") from error
    say("\n".join([f"{folder} has the model and its card. Pictures that it contains:", *pictures_in(shared)]))
    for name in names_of_starts(shared):
        say(f"  first frame: {name}")


if __name__ == "__main__":
    run_main(main)
