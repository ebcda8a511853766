"""Which trainer made a checkpoint: reading what a script declares, finding it among the user's files, importing it.

A checkpoint or a run's folder may come from anyone, so code that is in one runs only if the user names it.
"""

import ast
import importlib
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from support import logger
from support.checkpoints import Checkpoint, Script, is_run_folder
from support.errors import InputError, require
from support.legacy import upgrade
from support.storage.files import ROOT, digest, read_json

STOCK_KINDS = ("tokenizer", "ctrlworld", "jepa", "moe")
COPIED = "copied.json"  # in a copy of flatworld: its `model_digests` when it was laid out
PACKAGE = __name__.removesuffix("support.storage.scripts")  # "flatworld." in the library, and empty in the scripts
Choice = str | Path | Sequence[str | Path] | None
preferred: dict[str, Path] = {}  # by kind, the scripts that the user has named
copies: dict[str, Path] = {}  # by module's name, the scripts that were imported by their path


@dataclass
class Declaration:
    """A trainer's KIND and NEEDS: what its checkpoints hold, and what its data must have."""

    kind: str
    needs: tuple[str, ...]


def text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def model_digests(root: Path) -> dict[str, str]:
    """Of the files that decide what a checkpoint's weights compute."""
    stocks = [root / f"train_{kind}.py" for kind in STOCK_KINDS]
    files = [root / "model.py", *stocks, *sorted(root.glob("parts/**/*.py"))]
    return {str(file.relative_to(root)): digest(text_of(file)) for file in files if file.is_file()}


def edits() -> list[str]:
    """Those of them that were changed, if this is a copy of flatworld."""
    if not (ROOT / COPIED).is_file():
        return []
    before = read_json(ROOT / COPIED)
    return [name for name, now in model_digests(ROOT).items() if before.get(name) != now]


def is_users(checkpoint: Checkpoint) -> bool:
    """Whether its trainer is a copy, under another name or in a copy of flatworld."""
    script = checkpoint.script
    if script is None or Path(script.name).name != script.name or not script.name.endswith(".py"):
        return False
    return script.name != stock(checkpoint.kind).name or script.name in script.edits


def require_edits(checkpoint: Checkpoint, script: Script, path: Path) -> None:
    """Weights that fit may still compute something else with the stock code."""
    others = [name for name in script.edits if name != script.name and not name.startswith("train_")]
    lacks_script = script.name in script.edits and path == stock(checkpoint.kind)
    if (others or lacks_script) and not (ROOT / COPIED).is_file():
        remedy = "Run `bash run.sh` or Python in that copy's folder"
        raise InputError(
            f"the {checkpoint.kind} model in {checkpoint.path} was trained in a copy of flatworld, with edits to "
            f"{', '.join(script.edits)}. {remedy}{'' if others else ', or name its script with --script FILE'}."
        )


def declaration_in(path: Path) -> Declaration | None:
    """What a script declares, read without running it."""
    upgrade.refuse_old_trainer(path)
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from error
    values = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values[name] = value
    match values.get("KIND"), values.get("NEEDS"):
        case ast.Constant(str(kind)), ast.Tuple(items) | ast.List(items):
            return Declaration(kind, tuple(str(item.value) for item in items if isinstance(item, ast.Constant)))
    return None


def is_trainer(path: Path, kind: str) -> bool:
    declaration = declaration_in(path)
    return declaration is not None and declaration.kind == kind


@contextmanager
def preferring(choice: Choice) -> Iterator[None]:
    """Within this block, each of these scripts serves every checkpoint of its kind. This is what --script does."""
    before = dict(preferred)
    try:
        for name in [choice] if isinstance(choice, (str, Path)) else choice or []:
            path = Path(name).resolve()
            require(path.is_file(), f"--script {name} does not exist")
            declaration = declaration_in(path)
            if declaration is None:
                raise InputError(f"--script {name} is not a trainer: it declares no KIND and NEEDS")
            preferred[declaration.kind] = path
        yield
    finally:
        preferred.clear()
        preferred.update(before)


def own_folders(checkpoint: Checkpoint) -> list[Path]:
    """Where the user keeps scripts: where they stand, beside the program that is running, and in flatworld itself."""
    folders = [Path.cwd()]
    if os.path.isfile(sys.argv[0]):
        folders.append(Path(sys.argv[0]).resolve().parent)
    came_with = checkpoint.path.absolute().parent.resolve() if checkpoint.path else None
    own = [folder for folder in folders if folder != came_with and not is_run_folder(folder)]
    return list(dict.fromkeys([*own, ROOT]))


def stock(kind: str) -> Path:
    return ROOT / f"train_{kind}.py"


def find_by_name(checkpoint: Checkpoint, script: Script) -> Path:
    is_bare = Path(script.name).name == script.name and script.name.endswith(".py")
    files = [folder / script.name for folder in own_folders(checkpoint)] if is_bare else []
    trainers = [file for file in files if file.is_file() and is_trainer(file, checkpoint.kind)]
    where = checkpoint.path or "the checkpoint"
    name = script.name or "an edited script"
    require(
        trainers,
        f"the {checkpoint.kind} model in {where} was trained by {name}, and no such trainer is among "
        f"your files in {Path.cwd()}. Name it with --script FILE. Its run's folder keeps a copy: read that, and "
        "name it if you trust it.",
    )
    unchanged = [file for file in trainers if text_of(file) == script.text]
    return (unchanged or trainers)[0]


def find(checkpoint: Checkpoint) -> Path:
    """The script that has a checkpoint's network. It says so if that is a copy, or has changed."""
    script = checkpoint.script
    if checkpoint.kind in preferred:
        path = preferred[checkpoint.kind]
    elif script is None:
        return stock(checkpoint.kind)
    else:
        path = find_by_name(checkpoint, script)
    if script:
        require_edits(checkpoint, script, path)
    unchanged = script is not None and text_of(path) == script.text
    state = "is as it was in training" if unchanged else "has changed since training"
    if not unchanged or path.name != stock(checkpoint.kind).name:
        logger.note(f"{checkpoint.kind}: using the code in {path}, which {state}")
    return path


def import_script(path: Path) -> ModuleType:
    """Import a script by its path, which does not run its `main`."""
    if PACKAGE and path.parent == ROOT:
        return importlib.import_module(PACKAGE + path.stem)
    name = path.stem if path.parent == ROOT else f"{path.stem}_{digest([str(path), text_of(path)])}"
    for module in (sys.modules.get(name), sys.modules["__main__"]):
        if module and Path(getattr(module, "__file__", None) or "").resolve() == path:
            return module
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules.setdefault(name, module)  # dataclasses look their module up
    vars(module)["__builtins__"] = globals()["__builtins__"]  # so that it imports our modules as this one does
    before = list(sys.path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the user's helpers beside it
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # from the text: a .pyc could be stale
    except BaseException:
        if sys.modules[name] is module:
            del sys.modules[name]
        raise
    finally:
        if PACKAGE:  # a library leaves it as it was
            sys.path[:] = before
    copies[name] = path
    return module


def pickled(value: Any) -> tuple[Any, ...]:
    """For `__reduce__`. Another process cannot import a copy's classes by their name, so it runs their script first."""
    raw = pickle.dumps((type(value), vars(value)))
    return unpickled, ([path for name, path in copies.items() if name.encode() in raw], raw)


def unpickled(paths: list[Path], raw: bytes) -> Any:
    for path in paths:
        import_script(path)
    kind, attributes = pickle.loads(raw)
    value = kind.__new__(kind)
    vars(value).update(attributes)
    return value


def find_class(checkpoint: Checkpoint, name: str) -> Any:
    """The class that loads a checkpoint, in the script that made it: the one called `name`, or its one with `load`."""
    path = find(checkpoint)
    module = import_script(path)
    classes = [item for item in vars(module).values() if isinstance(item, type) and hasattr(item, "load")]
    own = [item for item in classes if item.__module__ == module.__name__]
    for item in classes:
        if item.__name__ == name:
            return item
    require(len(own) == 1, f"{path} has no class {name}, which {checkpoint.path} needs")
    return own[0]


def class_for(cls: type, checkpoint: Checkpoint) -> Any:
    """The class that `cls.load` should build. A stock class makes way for a copy's; a user's own class is a choice."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and Path(file).resolve() == stock(checkpoint.kind):
        return find_class(checkpoint, cls.__name__)
    return cls
