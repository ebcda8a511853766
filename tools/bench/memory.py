"""Estimate a `full` preset's training memory on a GPU in bf16, without one.

python -m tools.bench.memory STAGE [the trainer's flags]

It runs forward passes on the CPU at two small batches, adds up what autograd keeps, and extrapolates to the preset's
batch. To that it adds 20 bytes a parameter: weights, gradients, two moments, and DDP's buckets or a save's copy.
"""

import importlib
import sys
import tempfile
from typing import Any
from unittest import mock

import torch

from optim import Guard
from support.errors import require, run_main
from support.launch import STAGES
from support.run import Run


class Measured(Exception):
    """Carries the parameter count out of a trainer, at its first backward pass."""


def kept_bytes(trainer: Any, words: list[str]) -> tuple[int, int]:
    storages: dict[int, Any] = {}

    def keep(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def stop(guard: Guard, *_: Any) -> None:
        raise Measured(sum(parameter.numel() for parameter in guard.model.parameters()))

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(sys, "argv", ["", *words, "--out", out]),
        mock.patch.object(Guard, "backward", stop),
        mock.patch.object(Run, "count_flops"),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        try:
            trainer.main()
        except Measured as measured:
            return sum(storage.nbytes() for storage in storages.values()), measured.args[0]
    raise AssertionError("the trainer took no step")


def main() -> None:
    require(sys.argv[1:] and sys.argv[1] in STAGES, str(__doc__))
    trainer, words = importlib.import_module(f"train_{sys.argv[1]}"), ["--preset=full", *sys.argv[2:]]
    full = trainer.parse_args(words)
    words += ["--smoke", "--device=cpu", "--precision=bf16"]
    clip = trainer.parse_args(words).seq_len / full.seq_len if "seq_len" in full else 1  # --smoke shortens clips
    (two, _), (three, parameters) = (kept_bytes(trainer, [*words, f"--batch_size={size}"]) for size in (2, 3))
    activations = two + (three - two) * (full.batch_size / clip - 2)
    print(f"{parameters:,} parameters, {20 * parameters / 1e9:.1f} GB; activations {activations / 1e9:.1f} GB")


if __name__ == "__main__":
    run_main(main)
