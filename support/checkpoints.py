"""The checkpoints in a run's folder: writing them, finding the newest whole one, and loading weights by name."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support.errors import InputError, require
from support.files import atomic, load_pt

FORMAT = 1
Checkpoint = dict[str, Any]


def read(path: str | Path, kind: str | None = None, verify: bool = False, mmap: bool = False) -> Checkpoint:
    """One of our checkpoints. `kind` is the name of the network class that it has to hold."""
    saved = load_pt(Path(path), mmap, verify)
    require(isinstance(saved, dict) and "format" in saved, f"{path} is not a flatworld checkpoint")
    require(saved["format"] == FORMAT, f"{path} has format {saved['format']}: it needs a newer flatworld")
    require(kind in (None, saved["kind"]), f"{path} holds a {saved['kind']}, and a {kind} is needed here")
    return saved


def numbered(folder: Path) -> list[Path]:
    return sorted((file for file in folder.glob("step_*.pt") if file.stem[5:].isdigit()), key=step_of)


def step_of(file: Path) -> int:
    return int(file.stem[5:])


def newest_whole(folder: Path, say: Callable[[str], None]) -> tuple[Path, int] | None:
    """The checkpoint to continue from, with its step."""
    files = [folder / "latest.pt", *reversed(numbered(folder)), folder / "best.pt"]
    files = [file for file in files if file.exists()]
    found: tuple[Path, int] | None = None
    damaged = False
    for file in files:
        if found and (file.name == "best.pt" or step_of(file) <= found[1]):
            break
        try:
            step = read(file, verify=True, mmap=True)["step"]
        except InputError as error:
            damaged = True
            say(f"WARNING: {error}")
            continue
        found = file, step
    require(found or not files, f"no checkpoint in {folder} can be read: move them away, or give another --out")
    if found and damaged:
        say(f"WARNING: falling back to {found[0]}, the newest whole checkpoint (step {found[1]})")
    return found


def write(path: Path, value: Any) -> None:
    try:
        with atomic(path) as temporary, open(temporary, "wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch hides a failed write behind an error of its own
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def copy(source: Path, target: Path) -> None:
    with atomic(target) as temporary:  # not a link: damage to one name must spare the other
        shutil.copyfile(source, temporary)


def save(folder: Path, checkpoint: Checkpoint, best: bool, keep: int) -> Path:
    """Old checkpoints go only once the new one is whole. best.pt comes first, so no checkpoint claims a lost best."""
    file = folder / f"step_{checkpoint['step']:07d}.pt"
    if best:
        write(folder / "best.pt", checkpoint)
    write(file, checkpoint)
    copy(file, folder / "latest.pt")
    for old in [other for other in numbered(folder) if step_of(other) <= checkpoint["step"]][:-keep]:
        old.unlink()
    return file


def check_export(path: str | None, out: str) -> None:
    if path:
        file = Path(path)
        require(file.parent.is_dir() or file.parent == Path(out), f"--export {path}: its folder does not exist")
        ours = file.name in ("latest.pt", "best.pt") or file.name.startswith("step_")
        require(not file.is_dir() and not (ours and file.parent == Path(out)), f"--export {path}: that name is taken")


def load_weights(
    model: nn.Module, weights: dict[str, Tensor], where: str, may_differ: tuple[str, ...] = ()
) -> list[str]:
    """Load `weights`. Tensors whose names start with `may_differ` are skipped, and returned, if they do not fit."""
    own = model.state_dict()
    shapes = [{name: tuple(tensor.shape) for name, tensor in state.items()} for state in (weights, own)]
    unfit = [name for name in {**own, **weights} if shapes[0].get(name) != shapes[1].get(name)]
    if wrong := [name for name in unfit if not name.startswith(may_differ)]:
        theirs, ours = (shape.get(wrong[0], "absent") for shape in shapes)
        raise InputError(
            f"{where} does not fit this model: {wrong[0]} is {theirs} there and {ours} here "
            f"({len(wrong)} tensors differ). Give the flags that it was made with."
        )
    model.load_state_dict({name: tensor for name, tensor in weights.items() if name not in unfit}, strict=False)
    return unfit
