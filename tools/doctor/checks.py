"""What is asked of each trainer. Every check gives a dict of figures, or of an "error", or of why it is "not_run"."""

import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import checkpoints
from support.logger import note
from tools.doctor.plans import Plan
from tools.doctor.trials import attempt, train

Result = dict[str, Any]
STEPS = 6  # in a trial, of which the first half warm up
TOLERANCES = {"fp32": 0.01, "bf16": 0.05, "fp16": 0.05}  # of a loss, against the CPU's. fp32 on a GPU is TF32
USABLE = 0.9  # of a GPU's memory; the rest goes to its context and to fragments
MOST_GROWTH = 16  # the largest batch that is tried, in real ones


def went_well(result: Result) -> bool:
    return not result.keys() & {"error", "not_run"}


class Examination:
    """One trainer's. Its trials share a run, so each resumes what the one before has evaluated and saved."""

    def __init__(self, plan: Plan, machine: Result, deadline: float, log: Path) -> None:
        self.plan = plan
        self.machine = machine
        self.deadline = deadline
        self.log = log
        self.batch_size = plan.args.batch_size  # that the trials take: the real one, if it can be done
        if not machine["is_gpu"] and plan.args.preset != "tiny":
            self.batch_size = 2
        self.saved_step = 0
        self.trials: dict[str, Result] = {}
        self.report: Result = {"batch_size": self.batch_size, "max_steps": plan.args.max_steps, "notes": plan.notes}
        self.report["trials"] = self.trials

    def attempt(self, what: str, work: Callable[..., Result], *inputs: Any) -> Result:
        """It may take half of the time that is left, so that one hang does not starve the other trainers."""
        note(f"{self.plan.stage}: {what}")
        seconds = (self.deadline - time.monotonic()) / 2
        return attempt(work, self.plan.stage, *inputs, seconds=seconds, log=self.log)

    def take_steps(self, name: str, precision: str, compiled: bool = False) -> None:
        last = self.saved_step + STEPS
        words = [f"--precision={precision}", f"--compile={compiled}", f"--batch_size={self.batch_size}"]
        result = self.attempt(name, train, self.plan.words("run", *words, f"--max_steps={last}", "--keep=1"))
        if result.get("out_of_memory") and not self.trials and self.batch_size > 3:
            self.plan.notes.append(f"a batch of {self.batch_size} does not fit: lower it, and raise --grad_accum")
            self.batch_size //= 2
            return self.take_steps(name, precision, compiled)
        self.trials[name] = self.figures(result) if went_well(result) else result
        self.saved_step = max(map(checkpoints.step_of, checkpoints.numbered(self.plan.folder / "run")), default=0)

    def figures(self, result: Result) -> Result:
        rows = result["rows"]
        if all(row["skipped"] for row in rows) or not all(math.isfinite(row["loss"]) for row in rows):
            return {"error": "its loss or its gradients are not finite"}
        if rows[0]["step"] != self.saved_step + 1 or not result["scores"]:
            return {"error": f"it did not go on from step {self.saved_step} to an evaluation"}

        def usual(ending: str) -> float | None:
            values = [value for row in rows[STEPS // 2 :] for name, value in row.items() if name.endswith(ending)]
            return statistics.median(values) if values else None

        seconds = self.plan.units_a_step(self.batch_size) / (usual("_per_second") or math.nan)
        real_seconds = seconds * self.plan.args.batch_size / self.batch_size
        return {
            "batch_size": self.batch_size,
            "resumed": self.saved_step > 0,
            "peak_memory_gb": result["peak_memory_gb"],
            "step_seconds": seconds,
            "flops_share": usual("flops_share"),
            "data_wait": usual("data_wait"),
            "hours": real_seconds * self.plan.args.max_steps / 3600,
        }

    def compare_with_cpu(self) -> None:
        """The same weights and the same few windows. Dropout is off, since each device draws its own."""
        windows = 16 if self.plan.stage == "jepa" else 2  # over two windows, its BatchNorm magnifies rounding errors
        words = [f"--init={self.plan.folder / 'run/latest.pt'}"] if self.saved_step else []
        words += [
            f"--batch_size={windows}",
            *(f"--{name}=0" for name in ("dropout", "outcome_steps") if getattr(self.plan.args, name, 0)),
        ]
        words += ["--seq_len=2"] if self.plan.stage == "tokenizer" else []

        def first_step(name: str, *more: str) -> Result:
            return self.attempt(f"a loss, {name}", train, self.plan.words(f"loss-{name}", *words, *more), 1)

        on_cpu = first_step("cpu", "--device=cpu", "--precision=fp32")
        for precision in self.machine["precisions"]:
            result = first_step(precision, f"--precision={precision}") if went_well(on_cpu) else on_cpu
            if went_well(result):
                loss, expected = result["rows"][0]["loss"], on_cpu["rows"][0]["loss"]
                result = {"loss": loss, "loss_on_cpu": expected, "gap": abs(loss - expected) / abs(expected)}
                if not result["gap"] <= TOLERANCES[precision]:
                    result["error"] = f"its loss is {loss:.5g}, and in fp32 on the CPU {expected:.5g}"
            self.report.setdefault("against_cpu", {})[precision] = result

    def find_largest_batch(self) -> None:
        """As if memory grew in proportion to the batch. It grows less, so the guess improves with each that fits."""
        known = next(iter(self.trials.values()))
        if not went_well(known):
            return
        largest = self.batch_size
        peak = known["peak_memory_gb"]
        too_large = MOST_GROWTH * self.plan.args.batch_size + 1
        for _ in range(3):
            guess = int(largest * USABLE * self.machine["memory_gb"] / max(peak, 1e-3))
            size = min(guess, too_large - 1)
            if size < 1.1 * largest:
                break
            words = self.plan.words(f"batch-{size}", f"--batch_size={size}", "--max_steps=3")
            result = self.attempt(f"a batch of {size}", train, words, 2)  # the second step has the optimizer's state
            if "not_run" in result:
                self.plan.notes.append(f"a batch of {size} was not tried: {result['not_run']}")
                break
            if went_well(result):
                largest = size
                peak = result["peak_memory_gb"]
            else:
                too_large = (largest + size) // 2
        self.report["largest_batch"] = largest

    def failures(self) -> list[str]:
        parts = dict(self.trials)
        parts |= {f"{name} against the CPU": result for name, result in self.report.get("against_cpu", {}).items()}
        return [f"{self.plan.stage}, {name}: {result['error']}" for name, result in parts.items() if "error" in result]
