"""Write a trained model into a folder that works without its dataset, for a colleague or the Hugging Face hub.

bash run.sh share RUN FOLDER
hf upload OWNER/NAME FOLDER

It has model.safetensors, with no optimizer and no path of yours, and a card, README.md. See docs/sharing.md.
"""

import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from parts.ctrlworld import success
from support import checkpoints, flags, packed, scripts, video
from support.checkpoints import Checkpoint, Progress
from support.errors import InputError, printable, run_main
from support.files import load_pt, make_folder, read_json, require_new, write_text
from support.logger import say
from support.summary import score_lines
from tools.starts import Start, held_out_starts
from train_ctrlworld import WorldModel

LONGEST = 200  # frames whose recorded actions a start keeps
PRIVATE = ("config", "export", "policy_python", "wandb_project", "wandb_run_name", "wandb_entity")
USES = {
    "tokenizer": "from flatworld import Tokenizer\n\ntokenizer = Tokenizer.load(MODEL)",
    "ctrlworld": "from flatworld import WorldModel\n\nworld = WorldModel.load(MODEL)",
    "jepa": "from flatworld import JEPA\n\nmodel = JEPA.load(MODEL)",
}


def without_paths(value: Any) -> Any:
    """Of each absolute path in these flags, only the last part."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    return Path(value).name if isinstance(value, str) and os.path.isabs(value) else value


def portable(saved: Checkpoint) -> Checkpoint:
    """The weights that were scored, with nothing that only resuming needs, and nothing about this machine."""
    args = (
        without_paths(saved.args)
        | {name: None for name in PRIVATE if name in saved.args}
        | {"cache": "cache", "out": "out"}
    )
    extra = {name: value for name, value in saved.extra.items() if name not in ("ema", "outcomes_begun")}
    if "shape" in extra:
        extra["shape"] = without_paths(extra["shape"])
    if "codec" in extra:
        extra["codec"] = without_paths(extra["codec"])
        if tokenizer := saved.extra["codec"].get("tokenizer"):
            extra["codec"]["tokenizer"] = portable(Checkpoint.from_dict(tokenizer)).to_dict()
    identity = {name: value for name, value in saved.identity.items() if name != "episodes"}
    progress = Progress("", saved.progress.evaluated, saved.progress.eval, train_seconds=saved.progress.train_seconds)
    weights = saved.extra.get("ema") or saved.model
    return Checkpoint(saved.kind, saved.step, weights, args, {}, {}, saved.script, identity, progress, extra)


def pack_starts(starts: list[Start]) -> dict[str, Any]:
    """Those of one dataset, as `FirstFrames` takes them."""
    cache = starts[0].window.cache
    source = cache.source
    rows = []
    for start in starts:
        arrays = {"frames": start.frames(0), "state": start.state, "pose": start.pose}
        arrays["actions"] = start.actions()[: LONGEST * cache.stride]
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
    model = WorldModel.load(file, script=args.script, size=args.size)
    groups: dict[tuple[int, str], list[Start]] = {}
    for robot in dict.fromkeys(row[3] for row in shared.extra["held_out"]):
        for start in held_out_starts(file, model.size, args.starts, args.data, args.cache, robot):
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
    names = ["data", "preset", *sorted(given - flags.INCIDENTAL - flags.ONE_COMMAND | given & {"vae", "init"})]
    values = {name: shared.args[name] for name in names if shared.args.get(name) is not None}
    if "tokenizer" in shared.extra.get("codec", {}):
        values.pop("vae", None)
    texts = {
        name: [str(item) for item in value] if isinstance(value, list) else value for name, value in values.items()
    }
    target = shared.script.name if shared.script and shared.script.name != f"train_{shared.kind}.py" else shared.kind
    return shlex.join(["bash", "run.sh", target, *flags.as_words(texts)])


def pictures_in(shared: Checkpoint) -> list[str]:
    found = []
    if starts := [start for dataset in shared.extra.get("starts", []) for start in dataset["starts"]]:
        found.append(
            f"The first frames of {len(starts)} held-out episodes, which are all in [starts.png](starts.png), with "
            "their names, instructions, first states and recorded actions."
        )
    if kept := shared.extra.get("drawing", {}).get("kept"):
        found.append(f"{len(kept['ends'])} training pictures, as JPEG, which it draws from.")
    tokenizer = shared.extra.get("codec", {}).get("tokenizer", {"model": shared.model})
    if "encoder.background" in tokenizer["model"]:
        found.append("The median of the training frames, which shows the scene without what moves.")
    return found or ["None."]


def needs_of(shared: Checkpoint, own_scripts: list[str]) -> list[str]:
    needs = [f"{name}, which is here: read it, and then name it with --script" for name in own_scripts]
    if shared.script and shared.script.edits:
        needs.append(f"its author's copy of flatworld, with edits to {', '.join(shared.script.edits)}")
    frozen = {"VAE": shared.extra.get("codec", {}).get("name"), "text encoder": shared.args.get("text_encoder")}
    return needs + [f"the {kind} {name}, on the hub or in the current folder" for kind, name in frozen.items() if name]


def card(shared: Checkpoint, command: str, own_scripts: list[str], lacks_frames: bool) -> str:
    scores = printable("\n".join(score_lines(shared.progress.eval)))
    data = [printable(name) for name in shared.args.get("data", [])]
    for name, robot in shared.extra.get("embodiments", {}).items():
        data.append(printable(f"{name}, seen through {', '.join(robot['cameras'])}"))
    parts = [
        "---\nlibrary_name: flatworld\ntags: [world-model, robotics]\n---",
        f"# A flatworld {printable(shared.kind)} model",
        "`MODEL` is this folder, or `hf:OWNER/NAME`. Trainers take it as `--init MODEL`.",
    ]
    if shared.kind in USES:
        parts.append(code(USES[shared.kind], "python"))
    if shared.kind == "ctrlworld":
        parts.append(code("flatworld play MODEL", "bash"))
    if needs := needs_of(shared, own_scripts):
        parts += ["It also needs:", code("\n".join(map(printable, needs)))]
    parts += ["## Data", code("\n".join(data)), "## Training"]
    seconds = f", in {shared.progress.train_seconds:,.0f} s" if shared.progress.train_seconds else ""
    parts += [f"{shared.step:,} steps{seconds}.", code(command, "bash"), "## Scores"]
    if scores:
        remark = " They were drawn from training pictures that are left out here." if lacks_frames else ""
        parts.append(
            f"On held-out data, at step {shared.progress.evaluated:,}. A name with a further ending, such as `_copy` "
            f"or `_mean`, is a baseline of the one without. best.pt is chosen by these same data.{remark}"
        )
    parts.append(code(scores) if scores else "Its checkpoint holds none.")
    parts += ["## Pictures that it contains", "\n".join(f"- {line}" for line in pictures_in(shared))]
    return "\n\n".join([*parts, "Any model can also draw, or give away, what it was trained on.\n"])


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh share")
    parser.add_argument("run", help="a run's folder or a checkpoint, of any trainer")
    parser.add_argument("folder", type=flags.path, help="one that is empty or does not exist yet")
    parser.add_argument("--starts", type=flags.integer(1), default=8, help="held-out first frames of each dataset")
    parser.add_argument("--kept_frames", action=flags.Switch, default=True, help="the training pictures it draws from")
    parser.add_argument("--size", type=flags.integer(), default=0, help="height of the starts; by default as it draws")
    parser.add_argument("--data", nargs="+", type=flags.source, help="where the run's datasets are, if they have moved")
    parser.add_argument("--cache", type=flags.path, help="folder for decoded data; by default the run's own")
    parser.add_argument("--script", action="append", help="the model's script or its tokenizer's, if it is not found")
    args = parser.parse_args()
    folder = Path(args.folder)
    require_new(folder)
    file = checkpoints.find(args.run, "ctrlworld")
    saved = checkpoints.load(file, verify=True)
    shared = portable(saved)
    starts = []
    if saved.kind == "ctrlworld":
        starts = add_starts(shared, file, args)
        if file.with_name(success.FILE).is_file() and "success" not in shared.extra:
            shared.extra["success"] = load_pt(file.with_name(success.FILE))
    lacks_frames = not args.kept_frames and bool(shared.extra.get("drawing", {}).get("kept"))
    if lacks_frames:
        shared.extra["drawing"] = shared.extra["drawing"] | {"kept": None}
    inner = shared.extra.get("codec", {}).get("tokenizer")
    trained = [shared, *([Checkpoint.from_dict(inner)] if inner else [])]
    own = {each.script.name: each.script.text for each in trained if each.script and scripts.is_users(each)}

    make_folder(folder, "FOLDER")
    try:
        for name, text in own.items():
            write_text(folder / name, text)
        if starts:
            write_preview(folder / "starts.png", starts)
        write_text(folder / "README.md", card(shared, command_of(shared, file), list(own), lacks_frames))
        packed.write(folder / packed.FILE, shared.to_dict())
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Empty it, and run this again.") from error
    say("\n".join([f"{folder} has the model and its card. Pictures that it contains:", *pictures_in(shared)]))


if __name__ == "__main__":
    run_main(main)
