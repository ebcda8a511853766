"""What machine and code a run had, and how much of the machine it used."""

import math
import platform
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from support import cpu, ranks


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        return getattr(torch.get_device_module(device), "get_device_name", str)(device)
    lines = cpu.CPUINFO.read_text().splitlines() if cpu.CPUINFO.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def environment(device: torch.device) -> dict[str, Any]:
    root, commit = Path(__file__).parents[1], ""
    if (root / ".git").exists():
        try:
            command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
            commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        except FileNotFoundError:
            commit = "unknown: git is not installed"
    return {
        "command": shlex.join(["python", Path(sys.argv[0]).name, *sys.argv[1:]]),
        "commit": commit or "unknown: not a git checkout",
        "hardware": f"{ranks.size()} × {describe(device)}",
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}",
    }


def peak_memory_gb(device: torch.device) -> float:
    if device.type not in ("cpu", "mps"):
        return torch.accelerator.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def matmul_peak(device: torch.device, precision: str) -> float:
    """FLOPs a second in a large matrix product, by the quickest route that the trainers have."""
    slow = device.type == "cpu" and precision != "fp32" and not (precision == "bf16" and ranks.has_bf16(device))
    side = 256 if slow else 1024 if device.type == "cpu" else 4096
    x = torch.ones(side, side, device=device, dtype=ranks.DTYPES[precision])
    quickest = math.inf
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        cpu.linear(x, x)
        synchronize(device)
        quickest = min(quickest, time.perf_counter() - start)
    return 2 * side**3 / quickest


def forward_flops(forward: Callable[[], Any]) -> int:
    """FLOPs in the matrix products, convolutions and attention of one call."""
    from torch.utils.flop_counter import FlopCounterMode

    def product(x: torch.Size, weight: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
        return 2 * math.prod(out_shape) * x[-1]

    def attention(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    aten = torch.ops.aten
    formulas = {aten._grouped_mm: product, aten._scaled_dot_product_flash_attention_for_cpu: attention}
    if cpu.ONEDNN:
        formulas[torch.ops.mkldnn._linear_pointwise] = product
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        forward()
    return counter.get_total_flops()
