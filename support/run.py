"""A training run's bookkeeping: its folder, checkpoints, logs, clock and reasons to stop. It never holds the model."""

import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from support import checkpoints, folder, hardware, ranks, resume, summary
from support.checkpoints import Checkpoint, Progress
from support.flags import Args
from support.logger import Logger, say
from support.meter import Meter
from support.metrics import StepStats
from support.stop import StopRequest


class Run:
    """Its methods are in the order in which a trainer calls them."""

    def __init__(self, args: Args, kind: str) -> None:
        """Take a device, and join the other ranks."""
        self.args = args
        self.kind = kind
        self.device = hardware.set_up(args)
        self.is_best = False  # whether the weights have just had the best score so far

    def open(
        self, sources: Sequence[Any], network_flags: Collection[str] = (), data_flags: Collection[str] = ()
    ) -> None:
        """Claim --out, and find the checkpoint to continue from. What does not fit is refused before any long work.

        `network_flags` and `data_flags` are any that were declared outside the groups "network" and "dataset".
        """
        checkpoints.check_export(getattr(self.args, "export", None), self.args.out)
        self.folder = folder.RunFolder(self.args)
        self.saved = self.folder.load(self.device)
        if self.saved:
            resume.check_flags(self.saved, self.args, self.kind, network_flags, data_flags)
        self.network_flags = network_flags
        self.identity = resume.Identity(self.saved, self.args)
        self.identity.record_sources(sources)
        self.step = self.saved.step if self.saved else 0
        self.progress = self.saved.progress if self.saved else Progress()
        self.was_done = not self.args.eval_only and self.step >= self.args.max_steps and self.is_evaluated

    def caches_are_ready(self, caches: Sequence[Any]) -> None:
        """Refuse changed episodes, and give the caches the split that the run began with. --cache_only ends here."""
        self.identity.record_caches(caches)
        if self.args.cache_only:
            ranks.disconnect()
            raise SystemExit(0)

    def restore(
        self,
        model: nn.Module,
        optimizer: Any,
        guard: Any,
        data_shaped: tuple[str, ...] = (),
        initial: dict[str, Tensor] | None = None,
    ) -> None:
        """Load the checkpoint, or else the weights of --init, or the `initial` ones that were made of those.

        From --init, tensors whose names start with `data_shaped` are skipped if the data give them another shape.
        """
        self.guard = guard
        if self.saved:
            checkpoints.load_weights(model, self.saved.model, "the checkpoint")
            optimizer.load_state_dict(self.saved.optimizer)
            guard.load_state_dict(self.saved.guard)
        elif self.args.init:
            weights = initial or resume.initial_weights(self.args, self.kind, self.network_flags, self.identity)
            skipped = checkpoints.load_weights(model, weights, self.args.init, data_shaped)
            say(f"weights from {self.args.init}")
            if skipped:
                say(f"skipped, as the data differ: {', '.join(skipped)}")

    def begin(self, model: nn.Module, unit: str = "windows", per_window: int = 1, **facts: int) -> None:
        """Say and record what is about to train, with these `facts`. From here on, a signal asks for a save."""
        self.saved = None  # it is as large as the model and the optimizer together
        say(textwrap.fill(self.args.recipe, 120, subsequent_indent="  "))
        self.facts = summary.introduce(self.kind, model, self.args, self.device) | facts  # for summary.json
        for name, value in facts.items():
            say(f"{value:,} {name.replace('_', ' ')}")
        self.folder.begin(self.step, self.progress.evaluated)
        self.logger = Logger(self.args, self.folder.path, self.progress.id)
        self.meter = Meter(self.args, self.step, self.progress, unit, per_window)
        self.stop = StopRequest(self.args.max_wall_hours)

    def count_flops(self, forward: Callable[[], Any]) -> None:
        """For flops_share in the log. `forward` runs one micro-batch."""
        self.meter.seconds_at_peak = hardware.seconds_at_peak(forward, self.args, self.device)

    @property
    def is_over(self) -> bool:
        return self.args.eval_only or self.step >= self.args.max_steps or self.stop.requested

    @property
    def is_evaluated(self) -> bool:
        return self.progress.evaluated == self.step

    def is_due(self, interval: int) -> bool:
        """At this interval and at the end, but not amid bad steps. After a signal, the time left is the save's."""
        is_time = interval > 0 and self.step > 0 and self.step % interval == 0 and not self.guard.bad_steps
        return (is_time or self.is_over) and not (self.stop.signal or self.was_done)

    def checkpoint(self, model: nn.Module, optimizer: Any, **extra: Any) -> Checkpoint:
        """`extra` is whatever else the model needs."""
        return Checkpoint(
            kind=self.kind,
            step=self.step,
            model=model.state_dict(),
            args=vars(self.args),
            optimizer=optimizer.state_dict(),
            guard=self.guard.state_dict(),
            script=self.folder.script,
            identity=self.identity.facts,
            progress=self.progress,
            extra=extra,
        )

    def save_if_stale(self, checkpoint: Callable[[], Checkpoint]) -> None:
        """Call this before an evaluation, which may outlast the job."""
        if self.folder.is_stale(self.step):
            self.save(checkpoint(), is_last=False)

    def record(self, scores: dict[str, float], score: float) -> None:
        """Log an evaluation. The highest `score` chooses best.pt."""
        self.logger.scores(self.step, scores, self.is_over)
        self.is_best = self.progress.record(self.step, scores, score)

    def sample(self, name: str, make: Callable[[], np.ndarray], fps: float = 0, keep_old: bool = True) -> None:
        """Write the picture that `make` returns, or with `fps` the video."""
        self.logger.sample(self.step, name, make, fps, keep_old)

    def save(self, checkpoint: Checkpoint, is_last: bool | None = None) -> None:
        if not self.args.eval_only:
            file = self.folder.save(checkpoint, self.is_best, self.is_over if is_last is None else is_last)
            self.logger.checkpoint(file)
        self.is_best = False

    def start_step(self) -> StepStats:
        self.meter.start_step()
        return StepStats()

    def mean_over_ranks(self, stats: StepStats) -> dict[str, float]:
        """The step's one wait for the device. Each rank's wish to stop travels with the statistics."""
        row = stats.mean_over_ranks(self.stop.votes())
        self.stop.count_votes(row)
        return row

    def end_step(self, loss: float, waited: float, real_share: float = 1.0) -> None:
        self.step += 1
        self.meter.end_step(loss, waited, real_share)
        if self.guard.bad_steps:
            say(f"step {self.step} skipped: {self.guard.culprits}")

    def log(self, row: dict[str, float]) -> None:
        self.logger.row(self.step, row | self.guard.report() | self.meter.rates())

    def rescue(self, checkpoint: Checkpoint) -> None:
        """Save on the way out of an error."""
        self.folder.rescue(checkpoint)

    def export(self, make: Callable[[], Any]) -> None:
        """Write --export, unless the run was cut short."""
        if "export" in self.args.given and not self.stop.signal and not self.guard.divergence(self.args.nan_cap):
            folder.export(self.args.export, make)

    def finish(self, **facts: Any) -> int:
        """Write summary.json, with these facts, and print the scores. Returns the exit status."""
        self.meter.close()
        divergence = self.guard.divergence(self.args.nan_cap)
        return summary.finish(self.logger, self.step, self.progress, self.stop, divergence, self.facts | facts)
