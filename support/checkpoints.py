"""What a checkpoint holds, how it is written and read, and which one in a folder is the newest whole one."""

import math
import shutil
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support.errors import InputError, require
from support.legacy import upgrade
from support.storage import hub, packed
from support.storage.files import ROOT, atomic, load_pt, refuse_unzipped

FORMAT = 1
DEMO = ROOT / "tools/demo.pt"  # a trained model of world:push, which tools/demo.py makes


@dataclass
class Script:
    """The trainer that wrote a checkpoint. Its text is kept to compare with, and is never run."""

    name: str  # the bare file name, if it is known
    text: str
    edits: list[str] = field(default_factory=list)  # in a copy of flatworld, the files of models that were changed
    code: dict[str, str] = field(default_factory=dict)  # digests of the modules that it had imported, by their files


@dataclass
class Progress:
    """What a run has done so far, beside moving its weights."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # of its W&B run
    evaluated: int = -1  # the step of the last evaluation
    eval: dict[str, float] = field(default_factory=dict)  # that evaluation's scores
    best: float | None = None  # the score of best.pt
    best_step: int = -1
    train_seconds: float = 0.0
    units: int = 0  # frames, windows or tokens trained on
    changes: list[str] = field(default_factory=list)  # of flags on the way, which config.json cannot show

    def record(self, step: int, scores: dict[str, float], score: float) -> bool:
        """Keep an evaluation. Returns whether `score`, of which more is better, is the best so far."""
        names = [name for name, value in scores.items() if score in (value, -value)]
        if names and self.eval.keys().isdisjoint(names):
            self.best = None  # it was of another score
        self.evaluated = step
        self.eval = scores
        if not math.isfinite(score):
            score = -math.inf
        if self.best is not None and score < self.best:
            return False
        self.best = score
        self.best_step = step
        return True


@dataclass
class Checkpoint:
    """On disk it is a dict of tensors and plain values, whose keys only `to_dict` and `from_dict` know."""

    kind: str  # the trainer's KIND
    step: int
    model: dict[str, Tensor]
    args: dict[str, Any]
    optimizer: dict[str, Any] = field(default_factory=dict)
    guard: dict[str, Any] = field(default_factory=dict)
    script: Script | None = None  # None for another project's weights
    identity: dict[str, str] = field(default_factory=dict)  # of the datasets and frozen models that it depends on
    progress: Progress = field(default_factory=Progress)
    extra: dict[str, Any] = field(default_factory=dict)  # what else the model needs, such as action statistics
    path: Path | None = None  # where it was read from

    def to_dict(self) -> dict[str, Any]:
        saved = {
            "format": FORMAT,
            "kind": self.kind,
            "step": self.step,
            "model": self.model,
            "args": self.args,
            "optimizer": self.optimizer,
            "guard": self.guard,
            "identity": self.identity,
            "run": asdict(self.progress),
        }
        if self.script:
            saved["script"] = self.script.text
            saved["script_name"] = self.script.name
            if self.script.edits:
                saved["script_edits"] = self.script.edits
            if self.script.code:
                saved["script_code"] = self.script.code
        taken = sorted(saved.keys() & self.extra.keys())
        require(not taken, f"a checkpoint already has {', '.join(taken)}: give the trainer's own entry another name")
        return saved | self.extra

    @classmethod
    def from_dict(cls, saved: dict[str, Any], path: Path | None = None) -> "Checkpoint":
        rest = upgrade.checkpoint(saved)
        rest.pop("format", None)
        script = None
        if "script" in rest:
            script = Script(rest.pop("script_name"), rest.pop("script"), rest.pop("script_edits", []))
            script.code = rest.pop("script_code", {})
        run = rest.pop("run", {})
        return cls(
            kind=rest.pop("kind"),
            step=rest.pop("step", 0),
            model=rest.pop("model"),
            args=rest.pop("args"),
            optimizer=rest.pop("optimizer", {}),
            guard=rest.pop("guard", {}),
            script=script,
            identity=rest.pop("identity", {}),
            progress=Progress(**{item.name: run[item.name] for item in fields(Progress) if item.name in run}),
            extra=rest,
            path=path,
        )


# ----------------------------------------------------------------------------------------------------------- reading


def files_in(path: Path, kind: str = "") -> list[Path]:
    """`path` is a checkpoint, a shared model's folder, a run's, or the one above a run of this `kind`."""
    places = [path, path / packed.FILE, path / "best.pt", path / "latest.pt"]
    places += [path / kind / "best.pt", path / kind / "latest.pt"]
    for place in takewhile(lambda place: not place.is_file(), places):
        refuse_unzipped(place)
    return [place for place in places if place.is_file()]


def find(name: str | Path, kind: str = "") -> Path:
    """The file of a model that is named by one of those, as hf:OWNER/NAME, or as `demo`."""
    if str(name).startswith("hf:"):
        return hub.download(str(name), "model", packed.FILE)[0]
    path = Path(name).expanduser()
    if found := files_in(path, kind):
        return found[0]
    if str(name) == "demo":
        return DEMO
    require(not path.is_dir(), f"{path} holds no flatworld model: it has no {packed.FILE}, best.pt or latest.pt")
    return path


def find_codec(name: str) -> str:
    """As `find` does, but any other folder or name is left to diffusers."""
    folder = Path(name).expanduser()
    is_theirs = (folder / "vae").is_dir() or any(folder.glob("diffusion_pytorch_model*"))
    is_ours = name.startswith("hf:") or name == "demo" or (files_in(folder) and not is_theirs)
    return str(find(name)) if is_ours else name


def is_shared(file: Path) -> bool:
    return file.suffix == ".safetensors"


def load_any(file: Path, mmap: bool = False, verify: bool = False) -> Any:
    """What a model's file holds, whether it is ours or another project's. One that is read whole is always verified."""
    return packed.read(file) if is_shared(file) else load_pt(file, mmap, verify or not mmap)


def check(saved: Any, path: str | Path, kind: str | None = None) -> Checkpoint:
    """Refuse what is not one of our checkpoints, or not of this `kind`."""
    ours = isinstance(saved, dict) and saved.keys() >= {"format", "kind", "model", "args"}
    require(ours, f"{path} is not a flatworld checkpoint")
    require(saved["format"] == FORMAT, f"{path} has format {saved['format']}: it needs a newer flatworld")
    checkpoint = Checkpoint.from_dict(saved, Path(path))
    fits = kind in (None, checkpoint.kind)
    require(fits, f"{path} holds a {checkpoint.kind} model, and a {kind} model is needed here")
    return checkpoint


def load(path: str | Path, kind: str | None = None, verify: bool = False, mmap: bool = False) -> Checkpoint:
    file = find(path, kind or "")
    return check(load_any(file, mmap, verify), file, kind)


def read(path: str | Path, kind: str | None = None, verify: bool = False, mmap: bool = False) -> dict[str, Any]:
    """Like `load`, but the dict as it is on disk."""
    saved = load_any(Path(path), mmap, verify)
    check(saved, path, kind)
    return saved


def step_of(file: Path) -> int:
    return int(file.stem.removeprefix("step_"))


def numbered(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("step_*.pt") if file.stem.removeprefix("step_").isdigit()]
    return sorted(files, key=step_of)


def newest_first(folder: Path) -> list[Path]:
    files = [folder / "latest.pt", *reversed(numbered(folder)), folder / "best.pt"]
    return [file for file in files if file.exists()]


def is_run_folder(folder: Path) -> bool:
    logs_or_weights = [folder / name for name in ("metrics.jsonl", "summary.json", "latest.pt", "best.pt")]
    return (folder / "config.json").exists() and any(file.exists() for file in logs_or_weights)


def peek(path: Path) -> Checkpoint | None:
    """A checkpoint, or a folder's newest that opens, with its tensors left on disk."""
    files = newest_first(path) if path.is_dir() else [path]
    for file in files:
        try:
            return load(file, mmap=True)
        except InputError:  # the run names the damage when it comes to load it
            if is_shared(file):
                raise
    return None


def newest_whole(folder: Path, say: Callable[[str], None]) -> Checkpoint | None:
    """The checkpoint to continue from, with its checksums verified and its tensors left on disk."""
    files = newest_first(folder)
    found = None
    damaged = False
    for file in files:
        # latest.pt is written last, so after a crash a numbered checkpoint can be newer.
        if found and (file.name == "best.pt" or step_of(file) <= found.step):
            break
        try:
            found = load(file, verify=True, mmap=True)
        except InputError as error:
            damaged = True
            say(f"WARNING: {error}")
    require(found or not files, f"no checkpoint in {folder} can be read: move them away, or give another --out")
    if found and damaged:
        say(f"WARNING: falling back to {found.path}, the newest whole checkpoint (step {found.step})")
    return found


def load_weights(
    model: nn.Module, weights: dict[str, Tensor], where: str, may_differ: tuple[str, ...] = ()
) -> list[str]:
    """Load `weights`. Tensors whose names start with `may_differ` are skipped, and returned, if they do not fit."""
    theirs = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    ours = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    unfit = [name for name in ours | theirs if theirs.get(name) != ours.get(name)]
    wrong = [name for name in unfit if not name.startswith(may_differ)]
    if wrong:
        name = wrong[0]
        raise InputError(
            f"{where} does not fit this model: {name} is {theirs.get(name, 'absent')} there and "
            f"{ours.get(name, 'absent')} here ({len(wrong)} tensors differ). "
            "Use the script and the flags that it was made with."
        )
    fitting = {name: tensor.to_dense() for name, tensor in weights.items() if name not in unfit}  # the demo has sparse
    model.load_state_dict(fitting, strict=False)
    return unfit


# ----------------------------------------------------------------------------------------------------------- writing


def write(path: Path, value: Any) -> None:
    try:
        with atomic(path) as temporary, open(temporary, "wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch hides a failed write behind an error of its own
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def save(folder: Path, checkpoint: Checkpoint, is_best: bool, keep: int) -> Path:
    """Old checkpoints go only once the new one is whole. best.pt comes first, so no checkpoint claims a lost best."""
    file = folder / f"step_{checkpoint.step:07d}.pt"
    saved = checkpoint.to_dict()
    if is_best:
        write(folder / "best.pt", saved)
    write(file, saved)
    with atomic(folder / "latest.pt") as temporary:
        shutil.copyfile(file, temporary)  # not a link: damage to one name must spare the other
    if keep:
        so_far = [other for other in numbered(folder) if step_of(other) <= checkpoint.step]
        for old in so_far[:-keep]:
            old.unlink()
    return file


def check_export(path: str | None, out: str) -> None:
    if not path:
        return
    file = Path(path)
    in_run = file.parent == Path(out)
    require(file.parent.is_dir() or in_run, f"--export {path}: its folder does not exist")
    is_checkpoint = in_run and (file.name in ("latest.pt", "best.pt") or file.name.startswith("step_"))
    require(not file.is_dir() and not is_checkpoint, f"--export {path}: that name is taken")
