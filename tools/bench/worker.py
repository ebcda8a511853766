"""The measuring loop that both sides run. It needs only torch and NumPy: a peer's environment may have no more."""

import itertools
import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support import hardware

Case = tuple[Callable[[], int], dict[str, Any]]  # work that returns how many units it did, and facts for the other side


def synchronize(args: Namespace) -> None:
    if args.device != "cpu":
        torch.accelerator.synchronize()


def autocast(args: Namespace) -> Any:
    return torch.autocast(torch.device(args.device).type, torch.bfloat16, enabled=args.precision == "bf16")


def size(model: nn.Module, work: Callable[[], Any], args: Namespace) -> dict[str, Any]:
    """What the two sides of a step have to match in. `work` is a forward pass, or an optimizer's step."""
    with autocast(args):
        flops = hardware.forward_flops(work)
    return {"parameters": sum(parameter.numel() for parameter in model.parameters()), "flops": flops}


def peak_megabytes(work: Callable[[], int], args: Namespace) -> float:
    """The most tensor memory that `work` holds at once, beyond its inputs."""
    if args.device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return (torch.accelerator.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    trace = Path(args.out, "memory.json")
    profile.export_chrome_trace(str(trace))
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    trace.unlink()
    changes = [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]
    return max(itertools.accumulate(changes)) / 1e6


def cross_entropy_case(loss: Callable[[Tensor, Tensor, Tensor], Tensor], args: Namespace) -> Case:
    tokens, width, vocab = args.shape
    inputs = [torch.randn(rows, width, device=args.device).mul(0.1).requires_grad_() for rows in (tokens, vocab)]
    targets = torch.randint(vocab, (tokens,), device=args.device)

    def work() -> int:
        with autocast(args):
            total = loss(inputs[0], inputs[1], targets)
        torch.autograd.grad(total, inputs)
        return len(targets)

    return work, {"megabytes": [peak_megabytes(work, args) for _ in range(2)], "version": f"torch {torch.__version__}"}


def muon_matrices(args: Namespace) -> torch.nn.ParameterList:
    return torch.nn.ParameterList(torch.randn(shape, device=args.device) for shape in args.shapes)


def muon_case(matrices: torch.nn.ParameterList, optimizer: torch.optim.Optimizer) -> Callable[[], int]:
    grads = [torch.randn_like(matrix) for matrix in matrices]

    def work() -> int:
        for matrix, grad in zip(matrices, grads):
            matrix.grad = grad
        optimizer.step()
        return 1

    return work


def serve(cases: dict[str, Any]) -> None:
    args = Namespace(**json.loads(sys.argv[2]))
    torch.manual_seed(0)
    work, facts = cases[sys.argv[1]](args)
    for _ in range(2):
        work()
    print("result", json.dumps(facts), flush=True)
    for _ in sys.stdin:
        synchronize(args)
        began = time.perf_counter()
        units = 0
        while not units or time.perf_counter() - began < args.seconds:
            units += work()
        synchronize(args)
        print("result", units / (time.perf_counter() - began), flush=True)
