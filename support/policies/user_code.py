"""Running a user's Python file, whose neighbours may be named as our modules are: model.py, data.py or tools/."""

import functools
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from support.errors import require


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


def neighbours_of(spec: str) -> Neighbours:
    """Of the file in FILE.py:NAME."""
    file = Path(spec.rpartition(":")[0])
    require(file.is_file(), f"{spec} is not FILE.py:FUNCTION, with a file that exists")
    return neighbours_in(file.resolve().parent)


def named_in_file(spec: str) -> Any:
    """What FILE.py:NAME names. The file is run, and may import its neighbours."""
    file, _, name = spec.rpartition(":")
    with neighbours_of(spec).first():
        found = runpy.run_path(file).get(name)
    require(found is not None, f"{file} has no function {name}")
    return found
