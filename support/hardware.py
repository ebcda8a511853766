"""The machine that a run is on: taking a device, describing it, and measuring how much of it is used."""

import math
import os
import platform
import resource
import shlex
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from support import logger, ranks
from support.errors import InputError, first_line
from support.launch import gpus
from support.storage.files import ROOT

CPUINFO = Path("/proc/cpuinfo")


def runs_on(build: str, capability: int) -> bool:
    """Whether code for sm_90, sm_90a or compute_90 runs on a GPU of this capability, such as 86."""
    kind, _, name = build.partition("_")
    built_for = int(name.rstrip("af"))
    if name.endswith("a"):
        return capability == built_for
    return capability >= built_for and (kind == "compute" or capability // 10 == built_for // 10)


def lacks_kernels() -> bool:
    """Whether a GPU is too old or too new for this torch, as a V100 is for CUDA 13, and a B200 for CUDA 12.6."""
    builds = [name for name in torch.cuda.get_arch_list() if name.startswith(("sm_", "compute_"))]  # ROCm has none
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return any(
        builds and not any(runs_on(name, 10 * major + minor) for name in builds) for major, minor in capabilities
    )


def require_usable_gpus(device: str) -> None:
    """Refuse to train on the CPU while GPUs stand idle, unless that was asked for."""
    if not device.startswith(("auto", "cuda")) or gpus.are_hidden():
        return
    if torch.cuda.is_available() and not lacks_kernels():
        return
    listed = gpus.listed()
    if not (listed or torch.cuda.is_available() or os.path.exists("/dev/nvidia0")):
        return
    remedy = f"Install a build that suits it: {shlex.join([sys.executable, *gpus.pip_words(gpus.index_for(listed))])}"
    found = f"{len(listed)} × {listed[0].name}, with driver {listed[0].driver}" if listed else "an NVIDIA GPU"
    if not listed:
        remedy = "nvidia-smi does not list it either: mend the driver, or give this job a GPU"
    elif listed[0].driver < gpus.LEAST_DRIVER[12]:
        remedy = f"No supported torch can: update the driver to {gpus.LEAST_DRIVER[12]} or later"
    problem = f"this machine has {found}, and torch {torch.__version__} cannot use that"
    raise InputError(f"{problem}. To train on the CPU, give --device cpu. {remedy}")


def set_up(args: Namespace) -> torch.device:
    """Bind this rank's device, join the other ranks, and settle --precision if it was not given."""
    logger.forgive_streams()
    require_usable_gpus(args.device)
    device = ranks.pick_device(args.device)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which convolutions use already
    torch.set_flush_denormal(True)  # a sharp softmax gives such tiny numbers, and a CPU is very slow on them
    args.precision = args.precision or ranks.default_precision(device)
    ranks.follow_launcher()
    ranks.connect(device)
    return device


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.get_device_name(device) if hasattr(module, "get_device_name") else str(device)
    lines = CPUINFO.read_text().splitlines() if CPUINFO.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def commit() -> str:
    described = ""
    if (ROOT / ".git").exists():
        try:
            command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
            described = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        except FileNotFoundError:
            return "unknown: git is not installed"
    return described or "unknown: not a git checkout"


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "command": shlex.join(["python", Path(sys.argv[0]).name, *sys.argv[1:]]),
        "commit": commit(),
        "hardware": f"{ranks.size()} × {describe(device)}",
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}",
    }


def peak_memory_gb(device: torch.device) -> float:
    if not ranks.is_laptop(device):
        return torch.accelerator.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024  # bytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def matmul_peak(device: torch.device, precision: str) -> float:
    """FLOPs a second in a large matrix product, by the quickest route that the trainers have."""
    if device.type != "cpu":
        side = 4096
    elif precision == "fp32" or (precision == "bf16" and ranks.has_bf16(device)):
        side = 1024
    else:
        side = 256  # emulated, and so very slow
    x = torch.ones(side, side, device=device, dtype=ranks.DTYPES[precision])
    quickest = math.inf
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        x @ x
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
    for kernel in ("flash", "efficient", "cudnn"):  # torch 2.11's own formula asserts on grouped queries
        formulas[getattr(aten, f"_scaled_dot_product_{kernel}_attention")] = attention
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        forward()
    return counter.get_total_flops()


def seconds_at_peak(forward: Callable[[], Any], args: Namespace, device: torch.device) -> float:
    """How long a step would take at the matmul peak, or 0 if that cannot be told.

    `forward` runs one micro-batch, and its backward pass costs twice as much.
    """
    try:
        with ranks.autocast(device, args.precision):
            flops = 3 * args.grad_accum * forward_flops(forward)
            return flops / matmul_peak(device, args.precision)
    except Exception as error:  # a statistic never ends a run. If the fault is the model's, its first step shows it
        logger.say(f"WARNING: flops_share is left out: {type(error).__name__}: {first_line(error)}")
        return 0.0
