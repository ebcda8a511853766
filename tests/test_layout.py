"""The layout that docs/architecture.md describes."""

import ast

from helpers import ROOT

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
