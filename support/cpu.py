"""Many experts' matrix products at once: torch's kernel on CPUs and recent GPUs, and a loop elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from support import ranks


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
