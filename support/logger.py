"""What a run says and writes down: the terminal, train.log, metrics.jsonl, samples/, W&B, and a node's log."""

import json
import netrc
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from tqdm import tqdm

from support import ranks, video
from support.errors import InputError, first_line, printable
from support.storage.files import to_json, write_text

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


# ------------------------------------------------------------------------------------------------ numbers and pictures


def has_wandb_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").split("//")[-1].strip("/")
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def start_wandb(args: Namespace, folder: Path, run_id: str) -> Any:
    """In the mode that W&B's own settings choose, and offline if it cannot be reached."""
    import wandb

    def start(mode: str) -> Any:
        run = wandb.init(
            project=args.wandb_project,
            name=args.wandb_run_name,
            entity=args.wandb_entity,
            id=run_id,
            resume="allow",
            dir=folder,
            config=vars(args),
            mode=mode,
            settings=wandb.Settings(init_timeout=int(os.environ.get("WANDB_INIT_TIMEOUT") or 60), console="off"),
        )
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, and a resumed run may
        return run

    mode = wandb.setup().settings.mode  # from WANDB_MODE, `wandb offline` or `wandb disabled`
    if mode not in ("online", "shared"):
        return start(mode)
    if not has_wandb_credentials():
        return start("offline")
    try:
        return start(mode)
    except Exception as error:
        say(f"WARNING: W&B is offline, for `wandb sync` to upload later: {first_line(error)}")
        wandb.teardown()
        return start("offline")


def wandb_media(file: Path) -> Any:
    import wandb

    return wandb.Video(str(file), format="mp4") if file.suffix == ".mp4" else wandb.Image(str(file))


class Logger:
    """Only the first rank writes. A sample or W&B that fails is reported, and training goes on."""

    def __init__(self, args: Namespace, folder: Path, run_id: str) -> None:
        self.args = args
        self.folder = folder
        self.wandb: Any = None
        if args.wandb_project and ranks.rank() == 0:
            try:
                self.wandb = start_wandb(args, folder, run_id)
            except Exception as error:
                self.turn_wandb_off(error)

    def turn_wandb_off(self, error: Exception) -> None:
        self.wandb = None
        say(f"WARNING: W&B failed, and training goes on without it: {first_line(error)}")

    def to_wandb(self, send: Callable[[Any], Any]) -> None:
        if self.wandb is not None:
            try:
                send(self.wandb)
            except Exception as error:
                self.turn_wandb_off(error)

    def row(self, step: int, values: dict[str, Any]) -> None:
        if ranks.rank() == 0:
            row = {"step": step, **values}
            append(self.folder / "metrics.jsonl", to_json(row))
            self.to_wandb(lambda run: run.log(row))

    def scores(self, step: int, scores: dict[str, float], is_last: bool) -> None:
        self.row(step, {f"eval/{name}": value for name, value in scores.items()})
        if not is_last:  # the last ones are printed as a table
            headlines = [f"{name} {value:.4g}" for name, value in scores.items() if "/" not in name]
            say(f"step {step}: {', '.join(headlines)}")

    def sample(
        self, step: int, name: str, make: Callable[[], np.ndarray], fps: float = 0, keep_old: bool = True
    ) -> None:
        """Write the picture that `make` returns, or with `fps` the video. Old ones go only if W&B has them."""
        if ranks.rank() > 0:
            return
        file = self.folder / "samples" / f"{name}_{step:07d}.{'mp4' if fps else 'png'}"
        try:
            if fps:
                video.write_mp4(file, make(), fps)
            else:
                video.write_png(file, make())
            self.to_wandb(lambda run: run.log({name: wandb_media(file), "step": step}))
            if self.wandb is not None and not keep_old:
                for old in set(file.parent.glob(f"{name}_*{file.suffix}")) - {file}:
                    old.unlink()
        except Exception as error:
            say(f"WARNING: the sample {file.name} failed: {type(error).__name__}: {first_line(error)}")

    def checkpoint(self, file: Path | None) -> None:
        if file and self.args.wandb_artifacts:
            self.to_wandb(lambda run: run.log_artifact(str(file), name=f"checkpoint-{run.id}", type="model"))

    def close(self) -> None:
        self.to_wandb(lambda run: run.finish())


# -------------------------------------------------------------------------------------------------------- a node's log


class NodeLog:
    """From its creation until `close`, stdout and stderr also go to the file. `last_error` is stderr's last word."""

    def __init__(self, path: Path) -> None:
        try:
            self.file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Give another OUTPUT_DIR.") from error
        if sys.stderr.isatty():
            os.environ["FLATWORLD_TERMINAL"] = "1"  # so that the bar still moves
        self.last_error = ""
        self.originals = {stream: os.dup(stream) for stream in (1, 2)}
        self.threads = []
        for stream in self.originals:
            reading, writing = os.pipe()
            os.dup2(writing, stream)
            os.close(writing)
            thread = threading.Thread(target=self.copy, args=(reading, stream), daemon=True)
            thread.start()
            self.threads.append(thread)

    def copy(self, pipe: int, stream: int) -> None:
        pending = b""
        while block := os.read(pipe, 65536):
            write_all(self.originals[stream], block)
            *lines, pending = (pending + block).split(b"\n")
            pending = pending.rpartition(b"\r")[2]
            for line in lines:
                line = line.rpartition(b"\r")[2]
                write_all(self.file, line + b"\n")
                # One of our own messages, or else a traceback's last line, which is not indented.
                if stream == 2 and line[:1].strip() and not self.last_error.startswith("error:"):
                    self.last_error = line.decode(errors="replace")[:1000]

    def close(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for stream, original in self.originals.items():
            os.dup2(original, stream)
        for thread in self.threads:
            thread.join(2)


def write_all(file: int, raw: bytes) -> None:
    try:
        while raw:
            raw = raw[os.write(file, raw) :]
    except OSError:
        return  # a closed terminal or a full disk must not end a run, and the trainer reports the disk
