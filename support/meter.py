"""How fast training goes: the progress bar, the time that is left, and the throughput in the logs."""

import time
from pathlib import Path

from support import logger, ranks
from support.checkpoints import Progress
from support.flags import Args


class Meter:
    """Only the time from `start_step` to `end_step` counts, so evaluations and saves are off the clock."""

    def __init__(self, args: Args, step: int, progress: Progress, unit: str, per_window: int = 1) -> None:
        self.progress = progress
        self.unit = unit
        self.per_step = per_window * args.batch_size * args.grad_accum * ranks.size()
        self.steps_left = args.max_steps - step
        self.seconds_at_peak = 0.0  # that a step's FLOPs would take at the device's matmul peak
        self.bar = logger.progress(total=args.max_steps, initial=step, desc=Path(args.out).name, unit="step")
        self.first_steps: list[float] = []
        self.began = time.perf_counter()
        self.reset()

    def reset(self) -> None:
        self.steps = 0
        self.units = 0
        self.seconds = 0.0
        self.waited = 0.0

    def start_step(self) -> None:
        if not self.first_steps:
            self.bar.unpause()  # what came before is no part of its estimate
        self.began = time.perf_counter()

    def end_step(self, loss: float, waited: float, real_share: float = 1.0) -> None:
        """Only the `real_share` of the step's units counts: the rest is padding."""
        units = round(self.per_step * real_share)
        seconds = time.perf_counter() - self.began
        self.steps += 1
        self.seconds += seconds
        self.waited += waited
        self.steps_left -= 1
        self.progress.train_seconds += seconds
        self.units += units
        self.progress.units += units
        self.bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        self.bar.update()
        if len(self.first_steps) < 20:
            self.first_steps.append(seconds)
            if len(self.first_steps) == 20:
                pace = sum(self.first_steps[10:]) / 10  # the first ten are slow
                logger.say(f"about {self.steps_left * pace / 60:.1f} minutes of training to go")

    def rates(self) -> dict[str, float]:
        """Since the last call."""
        rates = {
            f"{self.unit}_per_second": self.units / self.seconds,
            "data_wait": min(1.0, self.waited / self.seconds),
        }
        if self.seconds_at_peak:
            rates["flops_share"] = self.seconds_at_peak * self.steps / self.seconds
        self.reset()
        return rates

    def close(self) -> None:
        self.bar.close()
