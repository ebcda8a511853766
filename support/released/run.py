"""`support.run.Run`, which held a run's folder, logs, clock and stop requests, and decided what was due."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from model import evaluating
from support import checkpoints, folder, hardware, ranks, resume, summary
from support.checkpoints import Checkpoint, Progress
from support.logger import Logger
from support.logs import say
from support.meter import Meter
from support.released import formats
from support.released.flags import Args
from support.released.guard import Guard
from support.stop import StopRequest


class Run:
    def __init__(self, args: Args, sources: Sequence[Any]) -> None:
        self.args = args
        self.device = hardware.set_up(args)
        self.run_folder = folder.RunFolder(args)
        self.folder = self.run_folder.path
        saved = self.run_folder.load(self.device)
        self.saved = saved.to_dict() if saved else {}
        self.step = saved.step if saved else 0
        self.first_step = self.step
        self.progress = saved.progress if saved else Progress()
        self.state = vars(self.progress)
        self.is_best = False
        self.depends_on = resume.Identity(saved, args)
        self.depends_on.record("dataset", ", ".join(source.identity for source in sources))
        for source in sources:  # these runs keep no record of their split, so it stays as it was: by place
            source.numbers = range(len(source.names))
        self.identity = self.depends_on.facts
        self.same = self.depends_on.record
        if saved:
            resume.check_flags(saved, args, None, args.network, args.fixed)
        ranks.seed(self.device, args.seed)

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
        args = self.args
        self.model = model
        self.guard = guard
        self.best = best
        self.extra = extra or {}
        self.run_folder.script.class_name = type(model).__name__
        self.kind = formats.kind_of(type(model).__name__, self.extra, model.state_dict())
        if self.saved:
            saved = Checkpoint.from_dict(self.saved)
            checkpoints.load_weights(model, saved.model, "the checkpoint")
            guard.optimizer.load_state_dict(saved.optimizer)
            guard.load_state_dict(saved.guard)
        elif args.init:
            resume.initialize(model, args, self.kind, args.network, self.depends_on, data_shaped, convert(args.init))
        self.saved = {}
        self.facts = summary.introduce(self.kind, model, args, self.device)
        self.run_folder.begin(self.step, self.progress.evaluated)
        self.logger = Logger(args, self.folder, self.progress.id)
        self.meter = Meter(args, self.step, self.progress, *unit)
        self.stop = StopRequest(args.max_wall_hours)

    def count_flops(self, forward: Callable[[], Any]) -> None:
        if not self.over:
            with self.evaluating():
                self.meter.seconds_at_peak = hardware.seconds_at_peak(forward, self.args, self.device)

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self.model)

    def autocast(self) -> Any:
        return ranks.autocast(self.device, self.args.precision)

    def every(self, interval: int) -> bool:
        return interval > 0 and self.step > 0 and self.step % interval == 0

    @property
    def is_last(self) -> bool:
        return self.args.eval_only or self.step >= self.args.max_steps or self.stop.requested

    @property
    def over(self) -> bool:
        """These loops ask this just before each step, and give no other sign that one begins."""
        self.guard.remember()
        self.meter.start_step()
        return self.is_last

    def due(self, interval: int) -> bool:
        return not self.stop.signal and (self.is_last or (self.every(interval) and not self.guard.bad_steps))

    @property
    def eval_due(self) -> bool:
        return self.progress.evaluated != self.step and self.due(self.args.eval_every)

    def picture_due(self, interval: int) -> bool:
        return self.step > self.first_step and self.due(interval)

    @property
    def log_due(self) -> bool:
        every = self.args.log_every
        return (every > 0 and (self.step + 1) % every == 0) or self.step + 1 == self.args.max_steps

    @property
    def save_due(self) -> bool:
        return not self.args.eval_only and (self.is_best or self.is_last or self.due(self.args.save_every))

    def stop_votes(self) -> dict[str, float]:
        return self.stop.votes()

    def log_step(self, stats: dict[str, float], waited: float) -> None:
        is_logged = self.log_due
        self.step += 1
        self.stop.count_votes(stats)
        self.meter.end_step(stats["loss"], waited)
        if self.guard.bad_steps:
            say(f"step {self.step} skipped: {self.guard.culprits}")
        if self.guard.divergence(self.args.nan_cap):
            self.finish()
        if is_logged:
            self.log(stats | self.meter.rates())

    def log(self, row: dict[str, Any]) -> None:
        self.logger.row(self.step, row)

    def log_eval(self, scores: dict[str, float]) -> None:
        self.logger.scores(self.step, scores, self.is_last)
        score = scores.get(self.best.lstrip("-"), math.nan)
        self.is_best = self.progress.record(self.step, scores, -score if self.best.startswith("-") else score)

    def sample(self, name: str, make: Callable[[], np.ndarray], fps: float = 0, keep_old: bool = True) -> None:
        self.logger.sample(self.step, name, make, fps, keep_old)

    def save(self) -> None:
        checkpoint = Checkpoint(
            kind=self.kind,
            step=self.step,
            model=self.model.state_dict(),
            args=vars(self.args),
            optimizer=self.guard.optimizer.state_dict(),
            guard=self.guard.state_dict(),
            script=self.run_folder.script,
            identity=self.identity,
            progress=self.progress,
            extra=self.extra,
        )
        self.logger.checkpoint(self.run_folder.save(checkpoint, self.is_best, self.is_last))
        self.is_best = False

    def export(self, path: str | Path, value: Any) -> None:
        if not self.stop.signal:
            folder.export(str(path), value)

    def finish(self, **facts: Any) -> int:
        self.meter.close()
        divergence = self.guard.divergence(self.args.nan_cap)
        return summary.finish(self.logger, self.step, self.progress, self.stop, divergence, self.facts | facts)
