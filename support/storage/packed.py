"""A checkpoint as one safetensors file: its tensors by their paths, and all else as JSON in the file's metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from support.errors import InputError, first_line, require
from support.storage.files import atomic, open_input

FILE = "model.safetensors"


def without_tensors(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Each container is a pair of its type and its contents, since JSON has no tuples, and only texts as keys."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format)
        return ["tensor", path]
    if isinstance(value, dict):
        return ["dict", [[key, without_tensors(item, f"{path}/{key}", tensors)] for key, item in value.items()]]
    if isinstance(value, (list, tuple)):
        items = [without_tensors(item, f"{path}/{place}", tensors) for place, item in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", items]
    return value


def with_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case ["tensor", path]:
            return tensors[path]
        case ["dict", items]:
            return {key: with_tensors(item, tensors) for key, item in items}
        case ["list", items]:
            return [with_tensors(item, tensors) for item in items]
        case ["tuple", items]:
            return tuple(with_tensors(item, tensors) for item in items)
    return value


def checksum(structure: str, tensors: dict[str, Tensor]) -> str:
    """The format has none of its own."""
    hashed = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        hashed.update(ascii([name, tensor.dtype, list(tensor.shape)]).encode())
        if tensor.numel():
            hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def write(path: Path, saved: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    structure = json.dumps(without_tensors(saved, "", tensors))
    metadata = {"format": "pt", "flatworld": structure, "sha256": checksum(structure, tensors)}
    with atomic(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: Path) -> Any:
    open_input(path).close()
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            require("flatworld" in metadata, f"{path} is another project's model: ours come from `run.sh share`")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or cut short: {first_line(error)}") from error
    is_whole = metadata.get("sha256") == checksum(metadata["flatworld"], tensors)
    require(is_whole, f"{path} is damaged or was edited: its checksum is wrong")
    return with_tensors(json.loads(metadata["flatworld"]), tensors)
