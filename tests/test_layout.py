"""The layout that docs/architecture.md describes."""

import ast
import re

import pytest
from helpers import ROOT

from train_ctrlworld import WorldModel

pytestmark = pytest.mark.quick

LEVELS = {"support": 0, "data": 1, "model": 1, "optim": 1, "sources": 1, "parts": 2, "tools": 4}
LEVELS |= {f"train_{stage}": 3 for stage in ("tokenizer", "ctrlworld", "jepa", "moe")}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_imports_point_down_and_no_trainer_imports_another():
    wrong = []
    for name, level in LEVELS.items():
        for file in (ROOT / name).rglob("*.py") if (ROOT / name).is_dir() else [ROOT / f"{name}.py"]:
            for module in imports_of(file):
                theirs = LEVELS.get(module.partition(".")[0], -1)
                is_wrong = theirs > level or (theirs == level == 3)
                if is_wrong:
                    wrong.append((file.name, module))
    assert not wrong


def test_the_manual_lists_every_name_of_ours_that_a_trainer_imports():
    page = (ROOT / "docs/architecture.md").read_text()
    for file in ROOT.glob("train_*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in LEVELS:
                assert not [name.name for name in node.names if f"`{name.name}`" not in page], file.name


def test_the_dataset_reader_has_one_door_and_needs_only_support():
    for file in [*ROOT.glob("*.py"), *(file for name in ("parts", "tools") for file in (ROOT / name).rglob("*.py"))]:
        assert not [module for module in imports_of(file) if module.startswith("sources.")], file
    for file in (ROOT / "sources").rglob("*.py"):
        assert {module.partition(".")[0] for module in imports_of(file)} & LEVELS.keys() <= {"sources", "support"}, file


def test_each_tool_is_a_command_or_the_environment():
    for entry in (ROOT / "tools").glob("[!_]*"):
        if entry.name not in ("env.py", "demo.pt"):
            assert '__name__ == "__main__"' in (entry / "__main__.py" if entry.is_dir() else entry).read_text()


def test_the_manual_shows_every_public_member_of_a_world_model():
    page = (ROOT / "docs/library.md").read_text()
    members = [name for name in dir(WorldModel.load("demo")) if not name.startswith("_")]
    assert not [name for name in members if not re.search(rf"[`.]{name}\b", page)]
