"""A GPU's memory for one step in bf16, without a GPU. The real trainer takes the step on tensors that hold no data."""

import importlib
import sys
import time
import weakref
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import data
from optim import MuonAdamW, NanGuard
from support import hardware, metrics
from tools.doctor.trials import Enough


class Footprint(TorchDispatchMode):
    """The most bytes that the tensors made within it held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, int] = {}
        self.now = 0
        self.peak = 0

    def release(self, key: int) -> None:
        self.now -= self.held.pop(key)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_new = all(value.alias_info is None for value in function._schema.returns)
        for tensor in tree_leaves(result) if is_new else []:
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in self.held:
                self.held[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.release, id(storage))
        self.peak = max(self.peak, self.now)
        return result


def lasting_bytes(model: torch.nn.Module, optimizer: MuonAdamW, copies: int) -> int:
    """The weights, and the optimizer's state: one number for each of Muon's parameters, and two for AdamW's."""
    state = sum(p.nbytes * (1 if group["muon"] else 2) for group in optimizer.param_groups for p in group["params"])
    return state + copies * sum(tensor.nbytes for tensor in model.state_dict().values())


def seconds_a_batch(batches: data.Batches) -> float:
    """Of one core. The first batch opens files, so it does not count."""
    batches.make(0)
    began = time.thread_time()
    for step in range(1, 6):
        batches.make(step)
    return (time.thread_time() - began) / 5


def estimate(stage: str, words: list[str]) -> dict[str, Any]:
    """A step's bytes and FLOPs, and the time that one core takes to make its batches."""
    trainer = importlib.import_module(f"train_{stage}")
    words = [*words, "--device=cpu", "--precision=bf16", "--compile=false", "--log_every=0"]
    if stage == "ctrlworld":
        words.append("--outcome_steps=0")
    facts: dict[str, Any] = {}
    footprint = Footprint()
    fakes = FakeTensorMode(allow_non_fake_inputs=True)
    attention = F.scaled_dot_product_attention

    def count_flops(forward: Any, args: Any, device: torch.device) -> float:
        with fakes, torch.autocast("cpu"):
            facts["flops"] = 3 * args.grad_accum * hardware.forward_flops(forward)
        return 0.0

    def real_batches(batches: data.Batches) -> list[data.Batch]:
        """The step begins here."""
        args = batches.args
        facts["batch_seconds"] = args.grad_accum * seconds_a_batch(batches)
        facts["copies"] = 2 if getattr(args, "ema", 0) else 1
        made, _ = batches.make_step(0)
        stack.enter_context(fakes)
        stack.enter_context(footprint)
        return [{name: fakes.from_tensor(tensor).clone() for name, tensor in batch.items()} for batch in made]

    def fused_attention(*inputs: Any, dropout_p: float = 0.0, **options: Any) -> Tensor:
        return attention(*inputs, **options)  # with dropout a CPU keeps whole attention matrices, and a GPU does not

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", ["", *words]))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", fused_attention))
        stack.enter_context(mock.patch.object(hardware, "seconds_at_peak", count_flops))
        stack.enter_context(mock.patch.object(data.Batches, "__next__", real_batches))
        stack.enter_context(mock.patch.object(metrics.StepStats, "mean_over_ranks", side_effect=Enough))
        sees_model = stack.enter_context(mock.patch.object(NanGuard, "remember_buffers"))
        sees_optimizer = stack.enter_context(mock.patch.object(MuonAdamW, "set_lr", autospec=True))
        try:
            trainer.main()
        except Enough:
            [model] = sees_model.call_args.args
            optimizer, _ = sees_optimizer.call_args.args
    facts["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    facts["lasting_bytes"] = lasting_bytes(model, optimizer, facts.pop("copies"))
    facts["step_bytes"] = footprint.peak
    return facts
