"""What a run's folder says, whether the run has finished, stopped, diverged or crashed."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock

from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import InputError, require
from support.flags import decides_the_model, roles_of
from support.legacy import upgrade
from support.legacy.upgrade import KINDS
from support.logger import read_metrics
from support.storage import scripts
from support.storage.files import digest, read_json, without_paths
from tools.report.glossary import Model, model_of


def read_if_whole(file: Path) -> dict[str, Any]:
    try:
        return read_json(file)
    except InputError:
        return {}


def is_locked(file: Path) -> bool:
    try:
        with filelock.FileLock(file, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:
        return False


def deciding(kind: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's flags that can change its scores."""
    roles = roles_of(kind)
    flags = upgrade.flags(stored)
    return {name: value for name, value in flags.items() if decides_the_model(name, roles)}


@dataclass
class Run:
    folder: Path
    name: str

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Without absolute paths, since the report is passed on."""
        summary = read_if_whole(self.folder / "summary.json")
        shown = without_paths(summary)
        if "command" in summary:
            shown["command"] = shlex.join(without_paths(shlex.split(summary["command"])))
        return shown

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_if_whole(self.folder / "config.json")

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return [row for row in read_metrics(self.folder / "metrics.jsonl") if isinstance(row, dict) and "step" in row]

    @cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if any(key.startswith("eval/") for key in row)]

    @cached_property
    def script(self) -> Path | None:
        """The copy that it keeps. It is read, and never run."""
        return max(self.folder.glob("*.py"), key=os.path.getmtime, default=None)

    @cached_property
    def kind(self) -> str:
        kind = str(self.summary.get("kind", ""))
        try:
            declaration = scripts.declaration_in(self.script) if self.script and not kind else None
        except InputError:
            return ""
        return declaration.kind if declaration else KINDS.get(kind, kind)

    @property
    def model(self) -> Model:
        return model_of(self.kind)

    @cached_property
    def status(self) -> str:
        if "status" in self.summary:
            return str(self.summary["status"])
        return "running" if (self.folder / ".lock").exists() and is_locked(self.folder / ".lock") else "crashed"

    @property
    def step(self) -> int:
        return self.summary.get("step", max((row["step"] for row in self.rows), default=0))

    @cached_property
    def scores(self) -> dict[str, float | None]:
        last = self.evaluations[-1] if self.evaluations else {}
        return self.summary.get("eval") or {key[5:]: value for key, value in last.items() if key.startswith("eval/")}

    @property
    def scored_step(self) -> int:
        return self.evaluations[-1]["step"] if self.evaluations else self.step

    @property
    def headline(self) -> str:
        """The key of its main score, or nothing if it has none."""
        return next((key for key in self.model.headlines if key in self.scores), next(iter(self.scores), ""))

    @cached_property
    def best(self) -> Checkpoint | None:
        return checkpoints.peek(self.folder / "best.pt")

    @property
    def data(self) -> str:
        return ", ".join(without_paths(self.config.get("data", [])))

    @cached_property
    def code(self) -> dict[str, str]:
        """Digests of the modules that it had imported."""
        return read_if_whole(self.folder / "code.json")

    @cached_property
    def flags(self) -> dict[str, Any]:
        """What decides its scores, with its script's text, and its tokenizer's flags in place of that file's path."""
        flags = deciding(self.kind, self.config) | {"eval_only": self.config.get("eval_only", False)}
        if self.config.get("eval_only") and self.saved and not flags.get("init"):
            flags["init"] = self.saved.args.get("init")
        if self.script:
            flags["the script's text"] = digest(scripts.text_of(self.script))[:6]
        if self.summary.get("changes"):
            flags["on the way"] = "; ".join(self.summary["changes"])
        if "tokenizer" in self.codec:
            theirs = self.codec["tokenizer"]["args"]
            flags |= {
                f"{name} of its tokenizer": value
                for name, value in deciding("tokenizer", theirs).items()
                if name != "seed"
            }
            flags["steps of its tokenizer"] = self.codec["tokenizer"].get("step")
        elif self.config.get("vae"):
            flags["vae"] = self.config["vae"]
        return flags

    @cached_property
    def saved(self) -> Checkpoint | None:
        """One of its checkpoints. --eval_only writes none, and has scored the one that it names, or its run's."""
        if not self.config.get("eval_only"):
            return self.best or checkpoints.peek(self.folder)
        named = [Path(self.config.get(name) or "") for name in ("init", "resume")]
        return checkpoints.peek(next((file for file in named if file.is_file()), self.folder.parent))

    @property
    def codec(self) -> dict[str, Any]:
        return self.saved.extra.get("codec", {}) if self.saved else {}

    @property
    def is_finished(self) -> bool:
        return self.status == "done"

    def samples(self) -> dict[str, Path]:
        """The newest of each kind, by its name without the step."""
        files = sorted(file for file in self.folder.glob("samples/[!.]*") if file.suffix in (".png", ".mp4"))
        newest = {file.stem.rpartition("_")[0] + file.suffix: file for file in files}
        return {name: newest[name] for name in [*self.model.pictures, *newest] if name in newest}


def main_key(runs: list[Run]) -> str:
    """The first headline that all the scored runs have."""
    scored = [run for run in runs if run.scores]
    shared = [key for key in runs[0].model.headlines if scored and all(key in run.scores for run in scored)]
    return next(iter(shared), next((run.headline for run in scored), ""))


def is_run(folder: Path) -> bool:
    """One that crashed before its first step has only these."""
    return (folder / "summary.json").exists() or ((folder / "samples").is_dir() and (folder / "train.log").exists())


def short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """For each, as few of its last parts as tell it from the others."""
    parts = {path: path.relative_to(path.anchor).parts for path in paths}
    names = {}
    for path, own in parts.items():
        count = 2 if path.name == "eval" else 1
        while count < len(own) and [other[-count:] for other in parts.values()].count(own[-count:]) > 1:
            count += 1
        names[path] = "/".join(own[-count:])
    return names


def find_runs(paths: list[str]) -> list[Run]:
    """These runs, or those in these folders, each followed by its --eval_only results."""
    folders: list[Path] = []
    for text in paths:
        path = Path(os.path.abspath(text))
        found = [path] if is_run(path) or is_run(path / "eval") else sorted(path.glob("*/"))
        found = [folder for own in found for folder in (own, own / "eval") if is_run(folder)]
        require(found, f"{path} holds no run: there is no summary.json or train.log in or under it")
        folders += found
    return [Run(folder, name) for folder, name in short_names(folders).items()]
