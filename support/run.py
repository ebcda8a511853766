"""A run's folder and its life: claiming it, resuming, logging, saving and stopping. The loop stays in the trainer."""

import math
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from torch import Tensor, nn

from optim import Guard
from sources import Source
from support import checkpoints, cpu, hardware, logs, ranks, video
from support.errors import Diverged, InputError, first_line, require
from support.files import make_folder, to_json, write_text
from support.flags import Args
from support.logs import say

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
DEADLINE = 0  # a reason to stop that is no signal, and so gives exit status 0
UNREMARKABLE = {"out", "resume", "config", "eval_only"}


class Run:
    def __init__(self, args: Args, sources: Sequence[Source]) -> None:
        """Claim --out and check that the flags fit what is there, before any long work."""
        self.args, self.began, self.device = args, time.monotonic(), ranks.pick_device(args.device)
        self.folder = Path(args.out, "eval") if args.eval_only else Path(args.out)
        for source in sources:
            source.refuse_to_hold(self.folder, "--out")
        ranks.follow_launcher()
        ranks.connect(self.device)
        cpu.keep_freed_memory()
        file = ranks.on_first(self.claim)
        self.saved = checkpoints.read(file, mmap=self.device.type != "cpu") if file else {}  # ranks share the pages
        self.step: int = self.saved.get("step", 0)
        self.identity: dict[str, str] = {}
        self.state: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "evaluated": -1, "eval": {}}
        self.state |= {"best": None, "train_seconds": 0.0, "units": 0}
        self.state |= self.saved.get("run", {})
        if not ranks.on_first((self.folder / "best.pt").exists):  # as after --resume from another folder
            self.state["best"] = None
        self.evaluated = -1 if args.eval_only else self.state["evaluated"]
        self.saved_at = self.step if file == str(self.folder / "latest.pt") else -1
        self.received: set[int] = set()
        self.stop_reason: int | None = None
        self.is_best, self.sample_file = False, self.state.get("sample")
        self.same("dataset", ", ".join(source.identity for source in sources))
        if file:
            self.compare_flags()
            say(f"{'evaluating' if args.eval_only else 'resuming from'} {file}, step {self.step}")
        ranks.seed(self.device, args.seed)

    def claim(self) -> str | None:
        """Lock the folder. Returns the checkpoint to continue from."""
        args = self.args
        require(args.resume == "auto" or Path(args.resume).is_file(), f"--resume {args.resume} does not exist")
        fresh = args.init and not (self.folder / "latest.pt").exists()
        require(not fresh or Path(args.init).is_file(), f"--init {args.init} does not exist")
        make_folder(self.folder / "samples", "--out")
        self.lock = filelock.FileLock(self.folder / ".lock")
        try:
            self.lock.acquire(timeout=2)  # the ranks of a killed launcher take a moment to go
        except filelock.Timeout as error:
            raise InputError(f"another run is using {self.folder}: wait for it, or give another --out") from error
        except OSError as error:
            raise InputError(f"cannot write in {self.folder}: {error.strerror}. Give another --out.") from error
        for leftover in [*self.folder.glob(".*.tmp"), *self.folder.glob("samples/.*.tmp")]:
            leftover.unlink()
        logs.log_file = self.folder / "train.log"
        if args.eval_only and (args.resume != "auto" or args.init):
            return None if args.init else args.resume
        newest = checkpoints.newest_whole(Path(args.out), say)
        if args.resume == "auto":
            return str(newest[0]) if newest else None
        if newest:
            same = Path(args.resume).parent == self.folder and checkpoints.read(args.resume)["step"] == newest[1]
            require(same, f"--resume would overwrite the run in {args.out}: give another --out, or --resume auto")
        return args.resume

    def refuse(self, change: str) -> None:
        raise InputError(
            f"the checkpoint does not fit this run: {change}. To start a new run, give another --out than "
            f"{self.args.out}; to continue the old one, give --config with its config.json."
        )

    def compare_flags(self) -> None:
        before, now = self.saved["args"], vars(self.args)
        changes = {name: f"--{name} was {before[name]}, now {now[name]}" for name in now if name in before}
        changes = {name: text for name, text in changes.items() if before[name] != now[name]}
        fixed = self.args.network if self.args.eval_only else self.args.fixed | ({"init"} if self.args.init else set())
        if refused := [text for name, text in changes.items() if name in fixed]:
            self.refuse("; ".join(refused))
        for name in sorted(changes.keys() - UNREMARKABLE):
            if now[name] is not None and (now[name] or name in self.args.given):
                say(f"changed: {changes[name]}")
        if self.saved["script"] != self.args.script.read_text(encoding="utf-8"):
            say(f"changed: the text of {self.args.script.name}")

    def same(self, name: str, value: str) -> None:
        """Record what the run depends on, and refuse to resume with another. An evaluation may change the data."""
        before = self.saved.get("identity", {}).get(name, value)
        if before != value and not (self.args.eval_only and name.startswith("dataset")):
            self.refuse(f"the {name} was {before}, now {value}")
        self.identity[name] = value

    def start(
        self,
        model: nn.Module,
        guard: Guard,
        *,
        best: str,
        unit: tuple[str, int],
        extra: dict[str, Any] | None = None,
        data_shaped: tuple[str, ...] = (),
        convert: Callable[[str], dict[str, Tensor] | None] = lambda path: None,
    ) -> None:
        """Load --resume or --init, and begin to log.

        `best` is the score that best.pt maximises ("-loss" minimises), `unit` what a window counts as, and `extra`
        goes into each checkpoint. `data_shaped` tensors may differ under --init, and `convert` reads foreign files.
        """
        args, self.model, self.guard, self.best, self.extra = self.args, model, guard, best, extra or {}
        if self.saved:
            checkpoints.load_weights(model, self.saved["model"], "the checkpoint")
            guard.optimizer.load_state_dict(self.saved["optimizer"])
            guard.load_state_dict(self.saved["guard"])
        elif args.init:
            skipped = checkpoints.load_weights(model, convert(args.init) or self.own_weights(), args.init, data_shaped)
            say(f"weights from {args.init}" + (f"; skipped, as the data differ: {', '.join(skipped)}" * bool(skipped)))
        self.saved = {}
        self.script, self.environment = args.script.read_text(encoding="utf-8"), hardware.environment(self.device)
        total = args.batch_size * args.grad_accum * ranks.size()
        self.unit, self.per_step, self.flops_share = unit[0], unit[1] * total, 0.0
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        say(f"preset {args.preset}: {self.parameters:,} parameters, {args.precision} on {self.environment['hardware']}")
        say(f"total batch {total} = {args.batch_size} × {args.grad_accum} micro-batches × {ranks.size()} ranks")
        ranks.on_first(self.begin_files)
        self.wandb = logs.Wandb(vars(args), self.folder, self.state["id"])
        self.bar = logs.progress(total=args.max_steps, initial=self.step, desc=Path(args.out).name, unit="step")
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self.received.add(number))
        self.tick, self.first_step = time.perf_counter(), self.step
        self.window = np.zeros(3)  # steps, seconds, and seconds of waiting for data, since the last row

    def own_weights(self) -> dict[str, Tensor]:
        saved = checkpoints.read(self.args.init, type(self.model).__name__)
        for name in sorted(self.args.network & set(saved["args"])):
            theirs, ours = saved["args"][name], getattr(self.args, name)
            require(theirs == ours, f"{self.args.init} does not fit: --{name} is {theirs} there and {ours} here")
        for name, ours in self.identity.items():
            theirs = saved["identity"].get(name, ours)
            fits = theirs == ours or name.startswith("dataset")
            require(fits, f"{self.args.init} does not fit: the {name} is {theirs} there and {ours} here")
        return saved["model"]

    def begin_files(self) -> None:
        try:
            write_text(self.folder / "config.json", to_json(vars(self.args), indent=2))
            if self.folder / self.args.script.name != self.args.script:
                write_text(self.folder / self.args.script.name, self.script)
            logs.rewind_metrics(self.folder / "metrics.jsonl", self.step, self.evaluated)
            if not self.over:
                (self.folder / "summary.json").unlink(missing_ok=True)  # it would claim that the run is done
        except OSError as error:
            raise InputError(f"cannot write in {self.folder}: {error.strerror}. Free some space.") from error

    def count_flops(self, forward: Callable[[], Any]) -> None:
        """Measure one micro-batch's forward pass, so that the logs can give a share of the device's matmul peak."""
        if not self.over:
            with self.evaluating(), self.autocast():
                flops = 3 * self.args.grad_accum * hardware.forward_flops(forward)
                self.flops_share = flops / hardware.matmul_peak(self.device, self.args.precision)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Off the training clock, and never compiled: other shapes would only cause recompilation."""
        self.model.eval()
        with torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()
        self.tick = time.perf_counter()

    def autocast(self) -> Any:
        return ranks.autocast(self.device, self.args.precision)

    def every(self, interval: int) -> bool:
        return interval > 0 and self.step > 0 and self.step % interval == 0

    @property
    def over(self) -> bool:
        return self.args.eval_only or self.step >= self.args.max_steps or self.stop_reason is not None

    def due(self, interval: int) -> bool:
        """At the interval and at the end, but not after a signal: the time that is left then belongs to the save."""
        return not self.stop_reason and (self.over or (self.every(interval) and not self.guard.bad_steps))

    @property
    def eval_due(self) -> bool:
        return self.evaluated != self.step and self.due(self.args.eval_every)

    def picture_due(self, interval: int) -> bool:
        return self.step > self.first_step and self.due(interval)

    @property
    def log_due(self) -> bool:
        """Whether the step that is under way will get a row."""
        every = self.args.log_every
        return (every > 0 and (self.step + 1) % every == 0) or self.step + 1 == self.args.max_steps

    @property
    def save_due(self) -> bool:
        wanted = self.is_best or self.stop_reason or self.due(self.args.save_every)
        return bool(wanted) and self.saved_at != self.step and not self.args.eval_only

    def stop_votes(self) -> dict[str, float]:
        """This rank's reasons to stop. They ride on the guard's reduction, so that all ranks decide together."""
        hours = self.args.max_wall_hours
        late = 0 < hours * 3600 < time.monotonic() - self.began
        return {f"stop/{DEADLINE}": float(late)} | {f"stop/{int(n)}": float(n in self.received) for n in SIGNALS}

    def log_step(self, stats: dict[str, float], waited: float) -> None:
        """Count a step. Raises Diverged after --nan_cap bad ones in a row."""
        logged, self.step = self.log_due, self.step + 1
        for reason in (DEADLINE, *map(int, SIGNALS)):
            if stats.pop(f"stop/{reason}"):
                self.stop_reason = reason
        now = time.perf_counter()
        self.window += (1, now - self.tick, waited)
        self.state["train_seconds"] += now - self.tick
        self.state["units"] += self.per_step
        self.tick = now
        self.bar.set_postfix(loss=f"{stats['loss']:.4g}", refresh=False)
        self.bar.update()
        if self.guard.bad_steps:
            say(f"step {self.step} skipped: {self.guard.culprits}")
        if self.guard.bad_steps > self.args.nan_cap:
            self.summarize("diverged")
            raise Diverged(
                f"diverged at step {self.step}, the last {self.guard.bad_steps} all bad: {self.guard.culprits}. "
                f"The checkpoints in {self.folder} are as they were; try a lower --lr."
            )
        steps, seconds, waiting = self.window
        if self.step == self.first_step + 10:  # the first steps are slow, so the estimate comes from the next ten
            self.warmed_up = self.state["train_seconds"]
        if self.step == self.first_step + 20:
            pace = (self.state["train_seconds"] - self.warmed_up) / 10
            say(f"about {(self.args.max_steps - self.step) * pace / 60:.1f} minutes of training to go")
        if logged:
            speed = {f"{self.unit}_per_second": self.per_step * steps / seconds, "data_wait": waiting / seconds}
            self.log(stats | speed | {"flops_share": self.flops_share * steps / seconds})
            self.window[:] = 0

    def log(self, row: dict[str, Any]) -> None:
        if ranks.rank() == 0:
            logs.append(self.folder / "metrics.jsonl", to_json({"step": self.step, **row}))
            self.wandb.log({"step": self.step, **row})

    def log_eval(self, scores: dict[str, float]) -> None:
        self.log({f"eval/{name}": value for name, value in scores.items()})
        score = scores.get(self.best.lstrip("-"), math.nan) * (-1 if self.best.startswith("-") else 1)
        score = score if math.isfinite(score) else -math.inf
        self.is_best = self.state["best"] is None or score >= self.state["best"]
        self.state |= {"evaluated": self.step, "eval": scores, "best": score if self.is_best else self.state["best"]}
        self.evaluated, self.saved_at = self.step, -1
        if not self.over:
            say(f"step {self.step}: " + ", ".join(f"{k} {v:.4g}" for k, v in scores.items() if "/" not in k))

    def sample(self, name: str, make: Callable[[], np.ndarray], fps: float = 0, keep_old: bool = True) -> None:
        """Write a picture, or with `fps` a video, on rank 0. A failure is reported, and training goes on."""
        if ranks.rank() == 0:
            file = self.folder / "samples" / f"{name}_{self.step:07d}.{'mp4' if fps else 'png'}"
            try:
                video.write_mp4(file, make(), fps) if fps else video.write_png(file, make())
                self.wandb.media(name, file, self.step)
                if self.wandb.on and not keep_old:
                    for old in set(file.parent.glob(f"{name}_*{file.suffix}")) - {file}:
                        old.unlink()
                self.sample_file = self.state["sample"] = file.name
            except Exception as error:
                say(f"WARNING: the sample {file.name} failed: {type(error).__name__}: {first_line(error)}")

    def save(self) -> None:
        ranks.on_first(self.write_checkpoint)
        self.saved_at, self.is_best, self.tick = self.step, False, time.perf_counter()

    def write_checkpoint(self) -> None:
        checkpoint = {
            "format": checkpoints.FORMAT,
            "kind": type(self.model).__name__,
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.guard.optimizer.state_dict(),
            "guard": self.guard.state_dict(),
            "args": vars(self.args),
            "script": self.script,
            "identity": self.identity,
            "run": self.state,
        }
        try:
            file = checkpoints.save(self.folder, checkpoint | self.extra, self.is_best, self.args.keep)
        except OSError as error:
            problem = (
                f"step {self.step} was not saved in {self.folder}: {error.strerror}. Earlier checkpoints are whole."
            )
            require(not self.over, f"{problem} Free some space, and run the same command again.")
            if self.is_best:
                self.state["best"] = None  # so that the next evaluation writes best.pt
            say(f"WARNING: {problem} Training goes on; free some space before the next save.")
        else:
            if self.args.wandb_artifacts:
                self.wandb.artifact(file)

    def export(self, path: str, value: Any) -> None:
        def write() -> None:
            try:
                checkpoints.write(Path(path), value)
            except OSError as error:
                raise InputError(f"cannot write --export {path}: {error.strerror}. The run itself is saved.") from error

        if not self.stop_reason:
            ranks.on_first(write)
            say(f"exported {path}")

    def summarize(self, status: str, **facts: Any) -> None:
        self.bar.close()
        summary = {"status": status, "step": self.step, "train_seconds": round(self.state["train_seconds"], 1)}
        summary |= {
            "eval": self.state["eval"],
            "kind": type(self.model).__name__,
            "parameters": self.parameters,
            **facts,
        }
        summary |= {"peak_memory_gb": round(hardware.peak_memory_gb(self.device), 2), **self.environment}
        if ranks.rank() == 0:
            try:
                write_text(self.folder / "summary.json", to_json(summary, indent=2))
            except OSError as error:
                say(f"WARNING: cannot write summary.json: {error.strerror}")
        self.wandb.finish()

    def finish(self, **facts: Any) -> int:
        """Write summary.json, with `facts`, and print the scores. Returns the exit status."""
        done = self.args.eval_only or (self.step >= self.args.max_steps and self.evaluated == self.step)
        self.summarize("done" if done else "stopped", **facts)
        if self.evaluated == self.step:
            say(f"held-out scores at step {self.step}:\n{logs.score_table(self.state['eval'])}")
        if self.sample_file:
            say(f"look at {os.path.join(self.folder, 'samples', self.sample_file)}")
        if not done:
            cause = signal.Signals(self.stop_reason).name if self.stop_reason else "--max_wall_hours"
            say(f"stopped by {cause} and saved at step {self.step}: the same command continues")
        ranks.disconnect()
        return 128 + self.stop_reason if self.stop_reason else 0
