"""Faster routes to the same numbers on a CPU. On any other device these are torch's own functions."""

import ctypes
import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from support import ranks

# MKL, which torch uses for float32, has half of oneDNN's speed on AMD processors with AVX-512. On others it is quicker.
CPUINFO = Path("/proc/cpuinfo")
IS_AMD = CPUINFO.exists() and "AuthenticAMD" in CPUINFO.read_text()
ONEDNN = (
    IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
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


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    # The left operand is copied to transpose it, so the narrower one goes there.
    return _product(grad.T, x.T) if grad.shape[1] <= x.shape[1] else _product(x.T, grad.T).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1]).contiguous()
        x_grad = _product(rows, weight.T).view_as(x) if needs_x else None
        weight_grad = _weight_grad(rows, x.view(-1, x.shape[-1])) if needs_weight else None
        bias_grad = rows.sum(0) if needs_bias else None
        return x_grad, weight_grad, bias_grad


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (ONEDNN and is_plain(x) and x.numel() * len(weight) > 1 << 21):  # a small product is all overhead
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _product(x, weight, bias)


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


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.counts = counts
        return torch.cat([_product(rows, weight) for rows, weight in zip(x.split(counts), weights) if len(rows)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        x_grads = []
        weight_grads = []
        for group_grad, rows, weight in zip(grad.contiguous().split(ctx.counts), x.split(ctx.counts), weights):
            if len(rows):
                x_grads.append(_product(group_grad, weight.T))
                weight_grads.append(_weight_grad(group_grad, rows))
            else:
                weight_grads.append(torch.zeros_like(weight))
        return torch.cat(x_grads), torch.stack(weight_grads), None


def group_multiple(x: Tensor) -> int:
    """What to pad groups to. oneDNN compiles a kernel for every new shape, so it has to see few."""
    return 32 if ONEDNN and is_plain(x) else 1


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """The first counts[0] rows of x through weights[0] (out, in), the next through weights[1], and so on."""
    if ONEDNN and is_plain(x):
        return _GroupedLinear.apply(x, weights, counts.tolist())
    if torch.is_autocast_enabled(x.device.type):  # which grouped_mm ignores
        x = x.to(torch.get_autocast_dtype(x.device.type))
    weights = weights.to(x.dtype)
    if x.is_cpu or (x.is_cuda and x.dtype == torch.bfloat16 and ranks.has_bf16(x.device)):
        grouped_mm = F.grouped_mm if x.dtype == torch.bfloat16 else torch.compiler.disable(F.grouped_mm)
        return grouped_mm(x, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return _one_by_one(x, weights, counts)


@ranks.never_compiled
def _one_by_one(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Where there is no grouped kernel. Reading the counts waits for the device, as grouped_mm's own fallback does."""
    return torch.cat([F.linear(rows, weight) for rows, weight in zip(x.split(counts.tolist()), weights)])
