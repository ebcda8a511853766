"""A run's folder: locking it, choosing the checkpoint to continue from, and saving into it."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch

from support import checkpoints, logger, ranks
from support.checkpoints import Checkpoint, Progress, Script
from support.errors import InputError, first_line, require
from support.flags import Args, output_dir
from support.launch.cluster import variable
from support.logger import say, some_of
from support.storage import scripts
from support.storage.files import ROOT, claim, digest, make_folder, to_json, write_text

STALE = 60  # seconds of work that are worth a save of their own


def code_digests(trainer: Path) -> dict[str, str]:
    """Of the modules and packages that this run has imported from flatworld, and from beside its script."""
    digests = {}
    for name, module in list(sys.modules.items()):
        file = Path(str(vars(module).get("__file__"))) if module else trainer
        package = name.partition(".")[0]
        for folder in (ROOT, trainer.parent):
            is_inside = file.parent == folder or file.is_relative_to(folder / package)
            if is_inside and file.suffix == ".py" and file != trainer and file.is_file():
                digests[str(file.relative_to(folder))] = digest(scripts.text_of(file))[:6]
    return dict(sorted(digests.items()))


def changed_files(before: Script, now: Script) -> list[str]:
    """A module that only one of them has imported says nothing: whatever imports it would have changed too."""
    names = [name for name, text in now.code.items() if before.code.get(name, text) != text]
    return names if before.text == now.text else [now.name, *names]


def last_output_dir(run: str = "*") -> Path:
    """Where a tool looks when no run is named: as OUTPUT_DIR or DATA_ROOT says, or else where `run` was trained last.

    That is out/, or the folder under it that run.sh has made for a dataset.
    """
    root = output_dir()
    if variable("OUTPUT_DIR") or variable("DATA_ROOT"):
        return root
    folders = [root, *root.glob("*-" + "[0-9a-f]" * 6)]
    logs = [log for folder in folders for log in folder.glob(f"{run}/train.log")]
    return max(logs, key=os.path.getmtime).parents[1] if logs else root


class RunFolder:
    def __init__(self, args: Args) -> None:
        """Claim --out, before any long work."""
        self.args = args
        self.path = Path(args.out, "eval") if args.eval_only else Path(args.out)
        self.script = Script(args.trainer.name, args.trainer.read_text(encoding="utf-8"), scripts.edits())
        self.on_disk: tuple[int, int] | None = None  # latest.pt's step, and the step of its last evaluation
        self.saved_step = 0  # up to which no work would be lost
        self.saved_at = time.monotonic()
        self.script_before: Script | None = None  # of the checkpoint that this run continues
        self.changes: list[str] = []  # that checkpoint's own list, which later ones carry on
        ranks.on_first(self.lock)
        self.resume_from = ranks.on_first(self.choose_checkpoint)

    def lock(self) -> None:
        args = self.args
        require(args.resume == "auto" or Path(args.resume).is_file(), f"--resume {args.resume} does not exist")
        if args.init and not (self.path / "latest.pt").exists():
            require(Path(args.init).is_file(), f"--init {args.init} does not exist")
        make_folder(self.path / "samples", "--out")
        self.file_lock = claim(self.path, "another run is using")
        for leftover in [*self.path.glob(".*.tmp"), *self.path.glob("samples/.*.tmp")]:
            leftover.unlink()
        logger.log_file = self.path / "train.log"

    def choose_checkpoint(self) -> Path | None:
        args = self.args
        if args.eval_only and args.init:
            return None
        if args.eval_only and args.resume != "auto":
            return Path(args.resume)
        newest = checkpoints.newest_whole(Path(args.out), say)
        if args.resume == "auto":
            return newest.path if newest else None
        if newest:
            is_ours = Path(args.resume).parent == self.path
            is_newest = is_ours and checkpoints.load(args.resume, mmap=True).step == newest.step
            require(is_newest, f"--resume would overwrite the run in {args.out}: give another --out, or --resume auto")
        return Path(args.resume)

    def load(self, device: torch.device) -> Checkpoint | None:
        """The checkpoint to continue from or to evaluate, if there is one."""
        if self.resume_from is None:
            return None
        saved = checkpoints.load(self.resume_from, mmap=device.type != "cpu")  # a node's ranks then share its pages
        require(saved.optimizer, f"{self.resume_from} has only weights, so it cannot be resumed: give it as --init")
        if self.resume_from == self.path / "latest.pt":
            self.on_disk = saved.step, saved.progress.evaluated
        if not ranks.on_first((self.path / "best.pt").exists):  # as after --resume from another folder
            saved.progress.best = None
        if self.args.eval_only:
            saved.progress.evaluated = -1
            return saved
        if self.is_fork_of(saved):
            saved.progress.id = Progress().id
        self.script_before = saved.script
        self.changes = saved.progress.changes
        return saved

    def is_fork_of(self, saved: Checkpoint) -> bool:
        """Whether the checkpoint's own run is elsewhere, and still there. One that was moved is the same run."""
        theirs = Path(saved.args["out"])
        was_copied = theirs.resolve() != self.path.resolve() and (theirs / "latest.pt").exists()
        return was_copied or (saved.path is not None and saved.path.parent != self.path)

    def begin(self, step: int, evaluated: int) -> None:
        """Record what is running, and drop from the logs what a run that starts at `step` will write again."""
        self.script.code = code_digests(self.args.trainer)
        if step and self.script_before and (changed := changed_files(self.script_before, self.script)):
            self.changes.append(f"after step {step}, the text of {some_of(changed)}")

        def write() -> None:
            is_finished = self.on_disk == (step, step) and step >= self.args.max_steps
            if is_finished and (self.path / "summary.json").exists():
                return  # its records describe the command that trained it
            try:
                write_text(self.path / "config.json", to_json(vars(self.args), indent=2))
                write_text(self.path / "code.json", to_json(self.script.code, indent=2))
                if self.path / self.script.name != self.args.trainer:
                    write_text(self.path / self.script.name, self.script.text)
                logger.rewind_metrics(self.path / "metrics.jsonl", step, evaluated)
                (self.path / "summary.json").unlink(missing_ok=True)  # it would claim that the run is done
            except OSError as error:
                raise InputError(f"cannot write in {self.path}: {error.strerror}. Free some space.") from error

        ranks.on_first(write)
        self.saved_step = step
        self.saved_at = time.monotonic()

    def save(self, checkpoint: Checkpoint, is_best: bool, is_last: bool) -> Path | None:
        """Returns the new file, if one was written. A full disk is a warning, unless this is the last save."""

        def write() -> Path | None:
            try:
                return checkpoints.save(self.path, checkpoint, is_best, self.args.keep)
            except OSError as error:
                problem = f"step {checkpoint.step} was not saved in {self.path}: {error.strerror}."
            problem += " Earlier checkpoints are whole."
            require(not is_last, f"{problem} Free some space, and run the same command again.")
            say(f"WARNING: {problem} Training goes on; free some space before the next save.")
            return None

        state = checkpoint.step, checkpoint.progress.evaluated
        if state == self.on_disk:
            return None
        file = ranks.on_first(write)
        if file:
            self.on_disk = state
            self.saved_step = checkpoint.step
            self.saved_at = time.monotonic()
        elif is_best:
            checkpoint.progress.best = None  # so that the next evaluation writes best.pt
        return file

    def is_stale(self, step: int) -> bool:
        return step > self.saved_step and ranks.on_first(lambda: time.monotonic() - self.saved_at > STALE)

    def rescue(self, checkpoint: Checkpoint) -> None:
        """Save on the way out of an error. It takes no collective, since the other ranks may be waiting in one."""
        if checkpoint.step <= self.saved_step:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / ".rescue.lock"):  # all ranks hold the same, so the first to fail writes
                if not (self.path / f"step_{checkpoint.step:07d}.pt").exists():
                    checkpoints.save(self.path, checkpoint, False, self.args.keep)
                    logger.say_from_any_rank(f"saved step {checkpoint.step} on the way out: the same command continues")
        except Exception as error:  # the first error is the one to report
            logger.say_from_any_rank(f"WARNING: step {checkpoint.step} could not be saved: {first_line(error)}")


def export(path: str, make: Callable[[], Any]) -> None:
    """Write weights in another project's format."""

    def write() -> None:
        try:
            checkpoints.write(Path(path), make())
        except OSError as error:
            raise InputError(f"cannot write --export {path}: {error.strerror}. The run itself is saved.") from error

    ranks.on_first(write)
    say(f"exported {path}")
