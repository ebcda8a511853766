"""What earlier versions stored, brought up to date as it is read. Nothing else knows of their formats."""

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

# fmt: off
# By a flag that tells the model: what a run did before it had these flags.
ADDED_FLAGS: dict[str, dict[str, Any]] = {
    "backbone": {
        "keep_detail": 0.0, "beta2": 0.95, "redraw": False, "max_epochs": 0, "success_reads_motion": True,
        "text_moves": True, "past_actions": False, "state_dynamics": False, "decay_vectors": False, "keep_first": 0,
        "noise_skew": 0.0, "dropout": 0.0,
    },
    "arch": {"beta2": 0.95, "decay_vectors": False},
    "geometry": {
        "predictor": "adaln", "d_predictor": 0, "head": True, "rollout_starts": 1, "contrast_rollout": False,
        "keep_deadline": False, "whiten_cost": False, "cem_correlation": 0.0, "cnn_activation": "gelu",
        "total_batch": 0, "coverage_weight": 0.0, "past_actions": False,
    },
}
# fmt: on


def flags(stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint, or of a run's config.json."""
    stored = dict(stored)
    if "total_batch" not in stored and stored.get("trm_weight") == (4.0 if stored.get("trm") == "hybrid" else 0.5):
        stored["trm_weight"] = None  # it was that --trm's default
    for sign, added in ADDED_FLAGS.items():
        if sign in stored:
            stored = added | stored
    return stored


def checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of a checkpoint's dict, with the entries that a checkpoint has today."""
    saved = saved | {"args": flags(saved["args"])}
    if "fit" in saved["args"]:
        saved["args"].setdefault("reader", 3)
    saved.pop("class_name", None)
    if "script" in saved and "script_name" not in saved:
        kinds = [kind for entry, kind in KINDS_BY_ENTRY.items() if entry in saved]
        if "action_stats" in saved["model"]:
            kinds.append("jepa")
        saved["kind"] = KINDS.get(saved["kind"]) or next(iter(kinds), saved["kind"])
    if "script" in saved and not saved.get("script_name"):
        is_stock = hashlib.sha256(json.dumps(saved["script"]).encode()).hexdigest().startswith(STOCK_TRAINERS)
        saved["script_name"] = f"train_{saved['kind']}.py" if is_stock else ""
    return saved


def names(extra: dict[str, Any]) -> list[dict[str, Any]]:
    """Up to version 0.3.0, only a world model kept the names of its cameras and joints, with each embodiment."""
    return [
        {
            "robot": "" if name.startswith("dataset ") else name.rpartition(", ")[0],
            "cameras": embodiment["cameras"],
            "actions": embodiment.get("action_names", []),
            "state": embodiment.get("state_names", []),
        }
        for name, embodiment in extra.get("embodiments", {}).items()
    ]


def agent(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 read latents, counted one frame's, and kept no critic."""
    if saved["format"] > 1:
        return saved
    numbers, *sizes = saved["sizes"]
    return saved | {"sizes": [2 * numbers, *sizes], "args": saved["args"] | {"reads": "latents"}}


def refuse_old_trainer(path: Path) -> None:
    """It would otherwise fail in the middle of its imports."""
    is_old = re.search(rb"^from support\.logs import", path.read_bytes(), re.MULTILINE)
    require(
        not is_old,
        f"{path} was written for flatworld 0.2.0 or earlier, and imports support.logs, which is now support.logger. If "
        "it is a copy of a trainer, make its edits in a copy of today's, under the same name, and its runs will load "
        "and resume. CHANGELOG.md has the commands, under `Upgrade a copy of a trainer`.",
    )
