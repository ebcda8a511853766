"""Words and progress bars on the terminal, and the lines of train.log and metrics.jsonl."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from support import ranks
from support.errors import printable
from support.files import to_json, write_text

log_file: Path | None = None  # set by the run that owns this process
unwritable: set[Path] = set()


def silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Forgiving:
    """A stream that falls silent when it fails, as after a hang-up, on a full disk, or into a closed pipe."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
        except OSError:
            silence(self.stream)
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:
            silence(self.stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def forgive_streams() -> None:
    """From here on, nothing that is printed can end the run: not a progress bar, a warning or a user's own line."""
    for name in ("stdout", "stderr"):
        stream: Any = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        if not isinstance(stream, Forgiving):
            setattr(sys, name, Forgiving(stream))


def on_terminal() -> bool:
    return (sys.stderr is not None and sys.stderr.isatty()) or "FLATWORLD_TERMINAL" in os.environ


def say(message: str, stream: TextIO | None = None) -> None:
    """Print once, whatever the number of ranks."""
    if ranks.rank() == 0:
        say_from_any_rank(message, stream)


def say_from_any_rank(message: str, stream: TextIO | None = None) -> None:
    message = printable(message)
    if log_file:
        append(log_file, message)
    stream = stream or sys.stdout
    if stream is None:  # it was closed before Python started
        return
    try:
        if on_terminal():
            tqdm.write(message, stream)  # the bar makes way; in a file, that would draw it again after every line
        else:
            print(message, file=stream)
        stream.flush()
    except OSError:
        silence(stream)


def note(message: str) -> None:
    """Like `say`, but on stderr: for library calls, whose caller owns stdout."""
    say(message, sys.stderr)


def some_of(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def append(path: Path, line: str) -> None:
    """A full disk costs a line of the log, and never the run or half a line."""
    raw = line.encode(errors="backslashreplace") + b"\n"
    try:
        with open(path, "ab", buffering=0) as file:
            size = file.tell()
            if file.write(raw) != len(raw):
                file.truncate(size)
                raise OSError(0, "No space left on device")
    except OSError as error:
        if path not in unwritable:
            unwritable.add(path)
            note(f"WARNING: cannot write {path}: {error.strerror}")


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    pace = {"mininterval": 0.2} if on_terminal() else {"mininterval": 30, "maxinterval": 60, "delay": 30}
    return tqdm(items, disable=ranks.rank() > 0, leave=False, **pace, **options)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl. A line that a crash tore is no row."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_text(errors="replace").splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def rewind_metrics(path: Path, step: int, evaluated: int) -> None:
    """Drop the training rows after `step`, and the evaluations after `evaluated`."""
    rows = [row for row in read_metrics(path) if row["step"] <= (step if "loss" in row else evaluated)]
    write_text(path, "".join(to_json(row) + "\n" for row in rows))
