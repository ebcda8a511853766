"""Running a user's Python file, whose neighbours may be named as our modules are: model.py, data.py or tools/."""

import functools
import inspect
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from support.errors import InputError, require


def is_elsewhere(name: str, folder: Path) -> bool:
    """Whether `import name` would find something outside this folder."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    if not (spec and spec.origin):
        return False
    return Path(spec.origin).resolve() not in (folder / f"{name}.py", folder / name / "__init__.py")


class Neighbours:
    """The modules in a user's folder whose names are already taken, by us or by another policy's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        names = {file.stem for file in folder.glob("*.py")} | {file.parent.name for file in folder.glob("*/*.py")}
        names = {name for name in names - sys.stdlib_module_names if name.isidentifier() and name != "__main__"}
        self.names = {name for name in names if is_elsewhere(name, folder) and not self.is_only_a_folder(name)}
        self.loaded: dict[str, ModuleType] = {}
        sys.path.append(str(folder))

    def is_only_a_folder(self, name: str) -> bool:
        """A folder of scripts that is named after an installed package, such as wandb/, does not hide that package."""
        is_module = (self.folder / f"{name}.py").exists() or (self.folder / name / "__init__.py").exists()
        return not is_module and name not in ("data", "model", "optim", "parts", "sources", "support", "tools")

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.folder)]) if name in self.names else None

    def swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Put these under the contested names, and return those that were there."""
        contested = [name for name in sys.modules if name.partition(".")[0] in self.names] if self.names else []
        before = {name: sys.modules.pop(name) for name in contested}
        sys.modules.update(modules)
        return before

    @contextmanager
    def first(self) -> Iterator[None]:
        """Meanwhile, an import finds the user's module, as it would if their file were the script."""
        others = self.swap(self.loaded)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.loaded = self.swap(others)


neighbours_in = functools.cache(Neighbours)


def parts_of(spec: str) -> tuple[str, str, str | None]:
    """Of FILE.py:NAME, or FILE.py:NAME:ARGUMENT."""
    match = re.fullmatch(r"(.*?\.py):([^:]*)(?::(.*))?", spec, re.DOTALL)
    require(match and Path(match[1]).is_file(), f"{spec} is not FILE.py:FUNCTION, with a file that exists")
    assert match
    return match[1], match[2], match[3]


def neighbours_of(spec: str) -> Neighbours:
    file, _, _ = parts_of(spec)
    return neighbours_in(Path(file).resolve().parent)


def takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind("")
    except (TypeError, ValueError):
        return False
    return True


def named_in_file(spec: str) -> Any:
    """What NAME is, or what it returns for the ARGUMENT. The file is run, and may import its neighbours."""
    file, name, argument = parts_of(spec)
    with neighbours_of(spec).first():
        found: Any = runpy.run_path(file).get(name)
        require(found is not None, f"{file} has no function {name}")
        if argument is not None:
            wanted = f"{name} must take one argument, and return the policy"
            require(takes_one_argument(found), f"{spec}: {wanted}")
            try:
                found = found(argument)
            except OSError as error:
                raise InputError(f"{spec} cannot be loaded: {error}") from error
            require(found is not None, f"{spec}: {wanted}, and not None")
    return found
