"""Where a run's words and numbers go: the terminal, train.log, metrics.jsonl and Weights & Biases."""

import json
import netrc
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from support import ranks
from support.errors import first_line
from support.files import to_json, write_text

log_file: Path | None = None  # set by the run that owns this process
unwritable: set[Path] = set()


def on_terminal() -> bool:
    return sys.stderr.isatty() or "FLATWORLD_TERMINAL" in os.environ


def say(message: str) -> None:
    """Print once, whatever the number of ranks."""
    if ranks.rank() == 0:
        # On a terminal the bar makes way. In a file, that would draw it again after every line.
        (tqdm.write if on_terminal() else print)(message.encode(errors="backslashreplace").decode())
        sys.stdout.flush()
        if log_file:
            append(log_file, message)


def append(path: Path, line: str) -> None:
    """A full disk costs a line of the log, and never the run or half a line."""
    try:
        with open(path, "ab", buffering=0) as file:
            size, raw = file.tell(), line.encode(errors="backslashreplace") + b"\n"
            if file.write(raw) != len(raw):
                file.truncate(size)
                raise OSError(0, "No space left on device")
    except OSError as error:
        if path not in unwritable:
            unwritable.add(path)
            tqdm.write(f"WARNING: cannot write {path}: {error.strerror}")


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    pace = {"mininterval": 0.2} if on_terminal() else {"mininterval": 30, "maxinterval": 60, "delay": 30}
    return tqdm(items, disable=ranks.rank() > 0, leave=False, **pace, **options)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl. A line that a crash tore is no row."""
    rows = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def rewind_metrics(path: Path, step: int, evaluated: int) -> None:
    """Drop the rows that a run which resumes at `step` is going to write again."""
    rows = [row for row in read_metrics(path) if row["step"] <= (step if "loss" in row else evaluated)]
    write_text(path, "".join(to_json(row) + "\n" for row in rows))


def score_table(scores: dict[str, Any]) -> str:
    width = max(map(len, scores), default=0)
    shown = {name: "n/a" if value is None else f"{value:.4g}" for name, value in scores.items()}
    return "\n".join(f"  {name:<{width}}  {value}" for name, value in shown.items())


def has_wandb_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").split("//")[-1].strip("/")
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class Wandb:
    """Weights & Biases, whose first failure turns it off and never stops training."""

    def __init__(self, config: dict[str, Any], folder: Path, run_id: str) -> None:
        self.on = bool(config["wandb_project"]) and ranks.rank() == 0

        def start() -> None:
            import wandb

            self.api = wandb
            self.run = wandb.init(
                project=config["wandb_project"],
                name=config["wandb_run_name"],
                entity=config["wandb_entity"],
                id=run_id,
                resume="allow",
                dir=folder,
                config=config,
                mode=os.environ.get("WANDB_MODE") or ("online" if has_wandb_credentials() else "offline"),
                settings=wandb.Settings(init_timeout=60, console="off"),
            )
            self.run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, and a resumed run may

        self.attempt(start)

    def attempt(self, call: Callable[[], Any]) -> None:
        try:
            if self.on:
                call()
        except Exception as error:
            self.on = False
            say(f"WARNING: W&B failed, and training goes on without it: {first_line(error)}")

    def log(self, row: dict[str, Any]) -> None:
        self.attempt(lambda: self.run.log(row))

    def media(self, name: str, path: Path, step: int) -> None:
        def send() -> None:
            item = self.api.Video(str(path), format="mp4") if path.suffix == ".mp4" else self.api.Image(str(path))
            self.run.log({name: item, "step": step})

        self.attempt(send)

    def artifact(self, path: Path) -> None:
        self.attempt(lambda: self.run.log_artifact(str(path), name=f"checkpoint-{self.run.id}", type="model"))

    def finish(self) -> None:
        self.attempt(lambda: self.run.finish())
