"""What earlier versions stored, brought up to date as it is read."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from support.errors import require

# Version 0.1.0 stored the name of the network's class as a checkpoint's kind, and no script's name.
KINDS = {"Tokenizer": "tokenizer", "DiT": "ctrlworld", "SVD": "ctrlworld", "JEPA": "jepa", "PhysicsLM": "moe"}
KINDS_BY_ENTRY = {"embodiments": "ctrlworld", "rms": "tokenizer", "vocabulary": "moe"}  # if a copy renamed its class
STOCK_TRAINERS = ("f2a4aaa3d045b33c", "e97802c60df0da4b", "e1c9f9c259f602aa", "b6824988cb7cadca")  # their texts' hashes

# By a line that only an old trainer has: the last version that it ran in, and what has changed.
OLD_TRAINERS = {
    rb"^from support\.logs import": ("0.2.0", "imports support.logs, which is now support.logger"),
    rb"^ +inputs = Inputs\(args, run, ": ("0.3.0", "lacks the rollout, which is now in train_ctrlworld.py"),
}

# fmt: off
# By a flag that tells the model: what a run did before it had these flags.
ADDED_FLAGS: dict[str, dict[str, Any]] = {
    "backbone": {
        "beta2": 0.95, "redraw": False, "max_epochs": 0, "success_reads_motion": True, "text_moves": True,
        "past_actions": False, "state_dynamics": False, "decay_vectors": False, "keep_first": 0, "noise_skew": 0.0,
        "dropout": 0.0, "shared_noise": False, "miss_rate": 0.0,
    },
    "arch": {"beta2": 0.95, "decay_vectors": False, "small_weight": 0.0, "coverage_weight": 0.0},
    "geometry": {
        "predictor": "adaln", "d_predictor": 0, "head": True, "rollout_starts": 1, "contrast_rollout": False,
        "keep_deadline": False, "whiten_cost": False, "cem_correlation": 0.0, "cnn_activation": "gelu",
        "total_batch": 0, "coverage_weight": 0.0, "past_actions": False, "freeze_norm": 1.0,
    },
}
# fmt: on
# What an old run does that no new one can. It keeps those that are set in one entry of its flags, `legacy`.
RETIRED_FLAGS = ("keep_detail", "success_reads_motion")
REMOVED_FLAGS = {
    "gym_policy": "record the policy with `bash run.sh collect POLICY gym:ID FOLDER`, and give that folder as --data. "
    "A run that was begun with it resumes without it"
}


def flags(stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint, or of a run's config.json."""
    stored = dict(stored)
    if "total_batch" not in stored and stored.get("trm_weight") == (4.0 if stored.get("trm") == "hybrid" else 0.5):
        stored["trm_weight"] = None  # it was that --trm's default
    for sign, added in ADDED_FLAGS.items():
        if sign in stored:
            stored = added | stored
    retired = {name: stored.pop(name, None) for name in RETIRED_FLAGS}
    if "legacy" not in stored:
        if "fit" in stored:
            stored.setdefault("reader", 3)
        stored["legacy"] = {name: value for name, value in retired.items() if value}
        stored["legacy"] = of_reader(stored)
    if "backbone" in stored and "state_weight" not in stored:  # its state is not part of its dynamics
        stored["legacy"] = stored["legacy"] | {"kalman": True}
    return stored


def of_reader(flags: dict[str, Any]) -> dict[str, Any]:
    """A run's `legacy`, with what --reader 3 stands for: actions are scaled with no regard to glitches or angles."""
    legacy = {name: value for name, value in flags.get("legacy", {}).items() if name != "plain_actions"}
    return legacy | ({"plain_actions": True} if flags.get("reader") == 3 else {})


def checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of a checkpoint's dict, with the entries that a checkpoint has today."""
    is_old = "legacy" not in saved["args"]
    saved = saved | {"args": flags(saved["args"])}
    saved.pop("grounds", None)  # training steps that a world model measured novelty by, which must not be shared on
    args = saved["args"]
    if "action_stats" in saved["model"] and not args.get("block_length"):
        args["block_length"] = args["frame_stride"] or block_length(saved["model"]["action_stats"])
    if not is_old:
        return saved
    name_script(saved)
    if args.pop("gym_policy", None):
        args["readings"] = [{"data": name, "has_policy": True} for name in args["data"] if name.startswith("gym:")]
    if "embodiments" in saved:
        complete_world_model(saved)
    return saved


def block_length(action_stats: Any) -> int:
    """A JEPA that let the data choose its stride did not store it. Its statistics repeat for each action of a block."""
    width = action_stats.shape[1]
    periods = [size for size in range(1, width + 1) if width % size == 0]
    return width // next(size for size in periods if action_stats.equal(action_stats.roll(size, 1)))


def name_script(saved: dict[str, Any]) -> None:
    saved.pop("class_name", None)
    if "script" in saved and "script_name" not in saved:
        kinds = [kind for entry, kind in KINDS_BY_ENTRY.items() if entry in saved]
        if "action_stats" in saved["model"]:
            kinds.append("jepa")
        saved["kind"] = KINDS.get(saved["kind"]) or next(iter(kinds), saved["kind"])
    if "script" in saved and not saved.get("script_name"):
        is_stock = hashlib.sha256(json.dumps(saved["script"]).encode()).hexdigest().startswith(STOCK_TRAINERS)
        saved["script_name"] = f"train_{saved['kind']}.py" if is_stock else ""


def complete_world_model(saved: dict[str, Any]) -> None:
    saved.setdefault("held_out_names", [None] * len(saved.get("held_out", [])))
    if "tokenizer" in saved["codec"] and "drawing" not in saved:  # a copy's tokenizer without `draw` did not warp
        saved["args"]["redraw"] = False
    if damping := saved.get("drawing", {}).get("damping"):
        saved["damping"] = damping  # for as long as it is only used. Training or evaluating it again drops this
        scores = saved["run"]["eval"]
        saved["run"] = saved["run"] | {"best": None, "eval": scores | {"psnr": scores.get("undamped/psnr", 0.0)}}
    names = [
        {
            "robot": "" if name.startswith("dataset ") else name.rpartition(", ")[0],
            "cameras": embodiment["cameras"],
            "actions": embodiment.get("action_names", []),
            "state": embodiment.get("state_names", []),
        }
        for name, embodiment in saved["embodiments"].items()
    ]
    saved["identity"] = {"names": json.dumps(names)} | saved.get("identity", {})


def agent(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 read latents, counted one frame's, and kept no critic. Up to format 2, it saw two frames, or a state."""
    if saved["format"] < 2:
        numbers, *sizes = saved["sizes"]
        saved = saved | {"sizes": [2 * numbers, *sizes], "args": saved["args"] | {"reads": "latents"}}
    if saved["format"] < 3:
        saved = saved | {"reads_state": saved["args"]["reads"] == "state", "frames": 2, "change_scale": 1.0}
    return saved


def success(saved: dict[str, Any], today: dict[str, Any]) -> dict[str, Any]:
    """A success.pt, with weights in the shapes of `today`'s. Format 1 read no state, and had one output."""
    if saved["format"] > 1:
        return saved
    weights = {name: tensor.new_zeros(tensor.shape) for name, tensor in today.items()} | saved["model"]
    for name in ("head.weight", "head.bias"):
        weights[name] = weights[name].expand(today[name].shape)
    return saved | {"model": weights, "embodiments": list(saved["failures"]), "held_out": {}}


def refuse_old_trainer(path: Path) -> None:
    """It would otherwise fail in the middle of its imports, or of its run."""
    for line, (version, change) in OLD_TRAINERS.items():
        require(
            not re.search(line, path.read_bytes(), re.MULTILINE),
            f"{path} was written for flatworld {version} or earlier, and {change}. If it is a copy of a trainer, make "
            "its edits in a copy of today's, under the same name, and its runs will load and resume. CHANGELOG.md has "
            "the commands, under `Upgrade a copy of a trainer`.",
        )
