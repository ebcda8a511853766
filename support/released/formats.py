"""Reading what the first release wrote: its checkpoints, and trainers that declare no KIND and NEEDS."""

import ast
from typing import Any

# It stored the name of the network's class as a checkpoint's kind.
KINDS = {"Tokenizer": "tokenizer", "DiT": "ctrlworld", "SVD": "ctrlworld", "JEPA": "jepa", "PhysicsLM": "moe"}
# The digests of its four trainers' texts.
STOCK_TRAINERS = {"f2a4aaa3d045b33c", "e97802c60df0da4b", "e1c9f9c259f602aa", "b6824988cb7cadca"}


def kind_of(class_name: str, extra: dict[str, Any], weights: dict[str, Any]) -> str:
    """A copy may have renamed its class. Then the entries that each trainer adds to a checkpoint tell."""
    if class_name in KINDS:
        return KINDS[class_name]
    for entry, kind in (("embodiments", "ctrlworld"), ("rms", "tokenizer"), ("vocabulary", "moe")):
        if entry in extra:
            return kind
    return "jepa" if "action_stats" in weights else class_name


def upgrade_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """A copy of a checkpoint's dict, with the entries that a checkpoint has today."""
    saved = dict(saved)
    if "fit" in saved["args"]:
        saved["args"] = {"reader": 3} | saved["args"]
    if "sigreg_weight" in saved["args"]:
        saved["args"] = {"total_batch": 0} | saved["args"]
    if "script" not in saved or "script_name" in saved:
        return saved
    kind = kind_of(saved["kind"], saved, saved["model"])
    return saved | {"kind": kind, "script_name": "", "class_name": saved["kind"]}


def declaration_of_trainer(tree: ast.Module) -> tuple[str, tuple[str, ...]] | None:
    """Such a trainer builds a `Run`, and says what it needs in its calls to `open_sources`."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = [ast.unparse(call.func).rpartition(".")[2] for call in calls]
    if "Run" not in names or "open_sources" not in names:
        return None
    options = {item.arg for call, name in zip(calls, names) if name == "open_sources" for item in call.keywords}
    if "scenes" in options:
        return "moe", ("scenes",)
    if "load_codec" in names:
        return "ctrlworld", ("video", "actions", "codec")
    if "actions" in options:
        return "jepa", ("video", "actions")
    return "tokenizer", ("video",)
