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

from optim import NanGuard
from support import hardware
from support.errors import require, run_main
from tools.stages import STAGES


class Measured(Exception):
    """Ends a trainer at its first backward pass."""


def kept_bytes(trainer: Any, words: list[str]) -> tuple[int, int]:
    """What autograd keeps for a trainer's first backward pass, and the model's parameters."""
    storages: dict[int, Any] = {}

    def keep(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(sys, "argv", ["", *words, "--out", out]),
        mock.patch.object(torch.Tensor, "backward", side_effect=Measured),
        mock.patch.object(NanGuard, "remember_buffers") as sees_model,
        mock.patch.object(hardware, "seconds_at_peak", return_value=0.0),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        try:
            trainer.main()
        except Measured:
            [model] = sees_model.call_args.args
            parameters = sum(parameter.numel() for parameter in model.parameters())
            return sum(storage.nbytes() for storage in storages.values()), parameters
    raise AssertionError("the trainer took no step")


def main() -> None:
    require(sys.argv[1:] and sys.argv[1] in STAGES, str(__doc__))
    trainer = importlib.import_module(f"train_{sys.argv[1]}")
    words = ["--preset=full", *sys.argv[2:]]
    full = trainer.parse_args(words)
    words += ["--smoke", "--device=cpu", "--precision=bf16"]
    batch_size = full.batch_size
    if "seq_len" in full:  # --smoke shortens clips, so it takes more of them to make the same frames
        batch_size *= full.seq_len / trainer.parse_args(words).seq_len
    at_two, parameters = kept_bytes(trainer, [*words, "--batch_size=2"])
    at_three, _ = kept_bytes(trainer, [*words, "--batch_size=3"])
    activations = at_two + (at_three - at_two) * (batch_size - 2)
    print(f"{parameters:,} parameters, {20 * parameters / 1e9:.1f} GB; activations {activations / 1e9:.1f} GB")


if __name__ == "__main__":
    run_main(main)
