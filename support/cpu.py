"""Faster routes to the same numbers on a CPU. On any other device these are torch's own functions."""

import ctypes
import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from support import ranks

CPUINFO = Path("/proc/cpuinfo")
M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the kernel, to fault them in again on the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 20)


def is_plain(x: Tensor) -> bool:
    """Eager float32 on a CPU, with enough rows to repay a Python call."""
    eager = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return eager and x.is_cpu and x.dtype == torch.float32 and x.numel() >= 8192


class _RMSNorm(torch.autograd.Function):
    """torch has no fused RMSNorm for CPUs, but LayerNorm's fused backward pass differs from it by one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rstd = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        grad = grad.contiguous()
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(rstd), rstd.contiguous(), weight, None, [True, True, False]
        )
        return dx.add_((grad @ weight)[..., None] * rstd / len(weight)), dweight, None  # undo the centring


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps) if is_plain(x) else F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """The first counts[0] rows of x through weights[0] (out, in), the next through weights[1], and so on."""
    if torch.is_autocast_enabled(x.device.type):  # which grouped_mm ignores
        x = x.to(torch.get_autocast_dtype(x.device.type))
    weights = weights.to(x.dtype)
    # Asking the device would break a compiled graph, and torch compiles no bf16 for a GPU that lacks it.
    is_bf16 = x.is_cuda and x.dtype == torch.bfloat16
    if x.is_cpu or (is_bf16 and (torch.compiler.is_compiling() or ranks.has_bf16(x.device))):
        grouped_mm = F.grouped_mm if x.dtype == torch.bfloat16 else torch.compiler.disable(F.grouped_mm)
        return grouped_mm(x, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _one_by_one(x, weights, counts)


@ranks.never_compiled
def _one_by_one(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Where there is no grouped kernel. Reading the counts waits for the device, as grouped_mm's own fallback does."""
    return torch.cat([F.linear(rows, weight) for rows, weight in zip(x.split(counts.tolist()), weights)])
