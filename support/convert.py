"""Other projects' checkpoints, in and out: nicklashansen/mmbench2's tokenizer, and Ctrl-World's published model."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import Tensor

from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import require
from support.storage import scripts

# Flags that mean the same to mmbench2 as to us, and its defaults for those that a checkpoint may lack.
MMBENCH2_FLAGS = ("patch", "d_model", "n_heads", "depth", "n_latents", "d_bottleneck")
MMBENCH2_DEFAULTS = {"mlp_ratio": 4.0, "time_every": 1, "seq_len": 24, "dropout": 0.0}
CTRLWORLD_TRAINED_PARTS = ("unet.", "action_encoder.action_encode.", "embodiment_embed.", "text_embed.")


def from_mmbench2(saved: Any) -> dict[str, Any] | None:
    """The "model" and "args" of an mmbench2 checkpoint under our names, or None if it is something else."""
    if not (isinstance(saved, dict) and isinstance(saved.get("args"), dict) and "H" in saved["args"]):
        return None
    weights = {}
    for name, tensor in saved.get("model", {}).items():
        name = re.sub(r"\b(module|_orig_mod|transformer|attn|mae)\.", "", name)
        name = re.sub(r"\.scale$", ".weight", name)
        weights[name] = tensor
    theirs = MMBENCH2_DEFAULTS | saved["args"]
    args = {"arch": "mmbench2", "height": theirs["H"], "width": theirs.get("W", theirs["H"])}
    args |= {name: theirs[name] for name in (*MMBENCH2_FLAGS, *MMBENCH2_DEFAULTS) if name in theirs}
    return {"model": weights, "args": args}


def read_mmbench2(path: str) -> dict[str, Any] | None:
    return from_mmbench2(checkpoints.load_any(Path(path), mmap=True))


def mmbench2_weights(path: str) -> dict[str, Tensor] | None:
    converted = read_mmbench2(path)
    return converted["model"] if converted else None


def to_mmbench2(tokenizer: Any, step: int = 0) -> dict[str, Any]:
    weights = {}
    for name, tensor in tokenizer.state_dict().items():
        name = name.replace(".layers.", ".transformer.layers.")
        name = name.replace("mask_token", "mae.mask_token")
        name = re.sub(r"\.(space|time)\.", r".\1.attn.", name)
        name = re.sub(r"(norm\d)\.weight", r"\1.scale", name)
        weights[name] = tensor.cpu()
    config = tokenizer.config
    args = {name: getattr(config, name) for name in (*MMBENCH2_FLAGS, *MMBENCH2_DEFAULTS)}
    args |= {"H": config.height, "W": config.width, "C": 3}
    return {"model": weights, "args": args, "step": step, "epoch": 0, "opt": {}}


def tokenizer_in(saved: Any, where: str) -> Checkpoint:
    """From what was read of a tokenizer's file, ours or mmbench2's, or of a world model's, which holds its own."""
    if isinstance(saved, dict) and "tokenizer" in saved.get("codec", {}):
        saved = saved["codec"]["tokenizer"]
    if isinstance(saved, dict) and "format" in saved:
        return checkpoints.check(saved, where, "tokenizer")
    converted = from_mmbench2(saved) or saved
    has_parts = isinstance(converted, dict) and converted.keys() >= {"model", "args"}
    is_whole = has_parts and set(MMBENCH2_FLAGS) <= set(converted["args"])
    require(is_whole, f"{where} is not a tokenizer's checkpoint, ours or mmbench2's")
    return Checkpoint("tokenizer", 0, converted["model"], converted["args"], path=Path(where))


def load_tokenizer(cls: type, path: str | Path, script: scripts.Choice) -> Any:
    file = checkpoints.find(path, "tokenizer")
    saved = tokenizer_in(checkpoints.load_any(file), str(file))
    with scripts.preferring(script):
        model = scripts.class_for(cls, saved)(Namespace(**saved.args))
    checkpoints.load_weights(model, saved.model, str(path))
    return model.eval()


def read_ctrlworld(path: str) -> dict[str, Tensor] | None:
    """The weights of a published checkpoint, which is a bare state dict, without its frozen parts. None for ours."""
    saved = checkpoints.load_any(Path(path), mmap=True)
    if not isinstance(saved, dict) or "format" in saved:
        return None
    weights = {str(name).removeprefix("module."): weight for name, weight in saved.items()}
    return {name: weight for name, weight in weights.items() if name.startswith(CTRLWORLD_TRAINED_PARTS)} or None
