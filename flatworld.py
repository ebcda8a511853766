"""flatworld as a library. In a wheel, this file is the package's __init__.py.

from flatworld import JEPA, Tokenizer, WorldModel, episodes
env = gymnasium.make("flatworld:flatworld/World-v0", run="demo")

The scripts import each other by bare names, such as `data` and `model`, which users have files of too. Here each of
ours is loaded as flatworld.NAME, and so is whatever it imports of ours.
"""

import builtins
import importlib
import sys
import tomllib
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

__all__ = ["JEPA", "Episode", "Tokenizer", "WorldModel", "episodes"]  # noqa: F822
__path__ = [str(Path(__file__).resolve().parent)]
__version__ = tomllib.loads(Path(__path__[0], "pyproject.toml").read_text())["project"]["version"]

MODULES = {"JEPA": "train_jepa", "Tokenizer": "train_tokenizer", "WorldModel": "train_ctrlworld"}
MODULES |= {"Episode": "parts.episodes", "episodes": "parts.episodes"}
OURS = {"data", "model", "optim", "parts", "sources", "support", "tools"}
OURS |= {"train_ctrlworld", "train_jepa", "train_moe", "train_tokenizer"}


def import_ours_first(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    """What an import statement calls in our modules, and in no others."""
    top = name.partition(".")[0]
    if level or top not in OURS:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"flatworld.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"flatworld.{top}"]


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_ours_first}
        super().exec_module(module)


class Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("flatworld.") else None
        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so that waits until a name is asked for."""
    if name not in MODULES:
        raise AttributeError(f"module 'flatworld' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flatworld.{MODULES[name]}"), name)


sys.meta_path.insert(0, Finder())
if "flatworld/World-v0" not in gymnasium.registry:
    gymnasium.register(
        "flatworld/World-v0", "flatworld.tools.env:WorldEnv", vector_entry_point="flatworld.tools.env:WorldVectorEnv"
    )
