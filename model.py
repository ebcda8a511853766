"""What the models share: layers, fused cross-entropy, and the Lorentz geometry with its cone losses."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support import ranks

# ------------------------------------------------------------------------------------------------------------ layers


Linear = nn.Linear


class RMSNorm(nn.RMSNorm):
    """torch's layer, in the precision of its input."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), 1e-6)


class BatchNorm(nn.BatchNorm1d):
    """Over the batch of all ranks, on any device: torch's SyncBatchNorm refuses CPUs."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, x: Tensor) -> Tensor:
        rows = x.float().flatten(0, -2)
        if not self.training or ranks.size() == 1:
            rows = F.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias, self.training)
            return rows.view_as(x)
        mean = ranks.mean_with_grad(rows.mean(0))
        variance = ranks.mean_with_grad((rows - mean).square().mean(0))
        count = len(rows) * ranks.size()
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(variance.detach() * count / (count - 1), 0.1)
        rows = (rows - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return rows.view_as(x)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int, bias: bool = False) -> None:
        super().__init__()
        self.fc_in = Linear(width, 2 * hidden, bias)
        self.fc_out = Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.fc_out.in_features % 8 and not x.is_cpu:
            return self.padded(x)
        value, gate = self.fc_in(x).chunk(2, -1)
        return self.fc_out(value * F.silu(gate))

    def padded(self, x: Tensor) -> Tensor:
        """The same numbers, with zeros up to a multiple of 64. A GPU's quick kernels do not take mmbench2's 1,365."""
        extra = -self.fc_out.in_features % 64
        weight = F.pad(self.fc_in.weight.unflatten(0, (2, -1)), (0, 0, 0, extra)).flatten(0, 1)
        bias = None if self.fc_in.bias is None else F.pad(self.fc_in.bias.view(2, -1), (0, extra)).flatten()
        value, gate = F.linear(x, weight, bias).chunk(2, -1)
        return F.linear(value * F.silu(gate), F.pad(self.fc_out.weight, (0, extra)), self.fc_out.bias)


class SwiGLUStack(nn.ModuleList):
    """A residual MLP, with a norm before each block."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(SwiGLU(width, width, bias=True) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = x + block(F.layer_norm(x, x.shape[-1:]))
        return x


class Objective(nn.Module):
    """A model and its loss as one module, for DDP, which must see every layer that a step uses in one forward pass."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(self, *arguments: Any) -> Tensor:
        return self.loss(self.model, *arguments)


def rope_angles(positions: Tensor, width: int) -> Tensor:
    """(positions, width / 2), with base 10,000."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    return positions[:, None] * frequencies


def rope(x: Tensor, angles: Tensor) -> Tensor:
    """Turn channel i and channel i + n by angle i of n. Channels past 2n stay as they are."""
    n = angles.shape[-1]
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    a, b, rest = x.split([n, n, x.shape[-1] - 2 * n], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm (Peebles and Xie, arXiv 2212.09748)."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """(B, T, 3 × heads × width) → queries, keys and values, each (B, heads, T, width)."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).unbind(2)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """(B, heads, T, width) → (B, T, heads × width)."""
    return x.transpose(1, 2).flatten(2)


class KVCache:
    """One layer's keys and values so far, (B, heads, T, head_dim)."""

    def __init__(self) -> None:
        self.length = 0

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.k: Tensor = torch.cat([self.k, k], 2) if self.length else k
        self.v: Tensor = torch.cat([self.v, v], 2) if self.length else v
        self.length = self.k.shape[2]
        return self.k, self.v

    def keep(self, sequences: list[int]) -> None:
        self.k = self.k[sequences]
        self.v = self.v[sequences]


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int = 0, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        inner = heads * head_width if head_width else width
        self.qkv = Linear(width, 3 * inner)
        self.out = Linear(inner, width)

    def forward(self, x: Tensor, causal: bool = False) -> Tensor:
        if x.shape[1] == 1:  # a lone token reads its own value
            _, _, value_weight = self.qkv.weight.chunk(3)
            _, _, value_bias = self.qkv.bias.chunk(3)
            return self.out(F.linear(x, value_weight, value_bias))
        q, k, v = split_heads(self.qkv(x), self.heads)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
        return self.out(merge_heads(y))


def mlp(*widths: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])  # the last layer has no activation


def zeroed(layer: Linear) -> Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def run_layer(layer: Callable[..., Any], recompute: bool, *inputs: Any) -> Any:
    """With `recompute`, a layer keeps no activations, and runs again in the backward pass."""
    if recompute and torch.is_grad_enabled():
        return checkpoint(layer, *inputs, use_reentrant=False)
    return layer(*inputs)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In evaluation mode, and never compiled: other shapes would only cause recompilation."""
    model.eval()
    with torch.compiler.set_stance("force_eager"):
        yield
    model.train()


# ----------------------------------------------------------------------------------------------- fused cross-entropy

IGNORE = -100


class _FusedCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so each chunk's gradients can be made at once, and its logits dropped."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int, with_grad: bool) -> Tensor:
        ctx.hidden_dtype = hidden.dtype
        ctx.weight_dtype = weight.dtype
        if with_grad:  # kept in float32, and for a sum: fp16 neither underflows here nor meets the loss scale
            hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        weight = weight.to(hidden.dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            x = hidden[rows]
            counted = targets[rows, None] != IGNORE
            target = targets[rows, None].clamp_min(0)
            log_probs = F.linear(x, weight).log_softmax(-1, dtype=torch.float32)
            total -= (log_probs.gather(1, target) * counted).sum()
            if with_grad:
                logits_grad = log_probs.exp_().scatter_add_(1, target, -counted.float())  # softmax − one-hot
                logits_grad = logits_grad.to(x.dtype)
                hidden_grad[rows] = (logits_grad @ weight) * counted
                weight_grad += logits_grad.T @ (x * counted)
        if with_grad:
            ctx.save_for_backward(hidden_grad, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        hidden_grad = (hidden_grad * upstream).to(ctx.hidden_dtype)
        weight_grad = (weight_grad * upstream).to(ctx.weight_dtype)
        return hidden_grad, weight_grad, None, None, None


@ranks.never_compiled
def fused_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int = 0) -> Tensor:
    """The *sum* over targets that are not IGNORE, for logits `hidden @ weight.T`, of which it holds `chunk` rows."""
    device = hidden.device.type
    hidden = hidden.flatten(0, -2)
    targets = targets.flatten()
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    # Liger keeps its gradients in the input's type, where fp16 would overflow under the loss scale.
    if hidden.is_cuda and hidden.dtype != torch.float16 and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(ignore_index=IGNORE, reduction="sum")
        return liger(weight.to(hidden.dtype), hidden, targets)
    logits_at_once = 1 << 22 if hidden.is_cpu else 1 << 26
    chunk = chunk or max(128, logits_at_once // len(weight))
    with torch.autocast(device, enabled=False):
        return _FusedCrossEntropy.apply(hidden, weight, targets, chunk, torch.is_grad_enabled())


# -------------------------------------------------------------------------------------------------- Lorentz geometry
# A point is kept as its tangent vector u at the origin; `exp_map` puts it on the hyperboloid ⟨x, x⟩ = −1/c. Distances
# come from the tangent vectors, because acosh(−c⟨x, y⟩) cancels: at norm 5 in float32 it can give d(x, x) = 0.03.
# There is no matrix product here, so autocast leaves all of it in float32.


def wide(x: Tensor) -> Tensor:
    """At least float32."""
    return x if x.dtype == torch.float64 else x.float()


def safe_norm(x: Tensor) -> Tensor:
    """(..., 1), with a finite gradient at zero."""
    return (wide(x).square().sum(-1, keepdim=True) + 1e-20).sqrt()


def cap_norm(u: Tensor, largest: float) -> Tensor:
    return wide(u) * (largest / safe_norm(u).clamp_min(largest))


def exp_map(u: Tensor, c: Tensor) -> Tensor:
    """(..., D) → (..., 1 + D), with the time coordinate first."""
    reach = c.sqrt() * safe_norm(u)
    return project(wide(u) * (reach.sinh() / reach), c)


def project(space: Tensor, c: Tensor) -> Tensor:
    """The point of the hyperboloid that has these space coordinates."""
    return torch.cat([(1 / c + space.square().sum(-1, keepdim=True)).sqrt(), space], -1)


def to_poincare(x: Tensor, c: Tensor) -> Tensor:
    """From the hyperboloid to the unit ball."""
    return x[..., 1:] / (x[..., :1] + c.rsqrt())


def squared_gaps(u: Tensor, v: Tensor) -> Tensor:
    return (u - v).square().sum(-1)


def pairwise_squared_gaps(u: Tensor, v: Tensor) -> Tensor:
    """The same for (..., N, 1, D) and (..., 1, M, D), but with no tensor of N × M × D.

    The expanded square cancels for near points, so it is taken in float64, where there is that.
    """
    exact = torch.float32 if u.is_mps else torch.float64
    rows = u[..., 0, :].to(exact)
    columns = v[..., 0, :, :].to(exact).mT
    squares = rows.square().sum(-1, keepdim=True) + columns.square().sum(-2, keepdim=True)
    return (squares - 2 * rows @ columns).clamp_min(0).to(u.dtype)


def lorentz_distance(u: Tensor, v: Tensor, c: Tensor, gaps: Callable[..., Tensor] = squared_gaps) -> Tensor:
    """Between exp_map(u) and exp_map(v). With norms a and b, scaled by √c, and directions p and q:

    sinh²(√c d / 2) = sinh²((a − b) / 2) + sinh a · sinh b · |p − q|² / 4
    """
    u = wide(u)
    v = wide(v)
    norm_u = safe_norm(u)
    norm_v = safe_norm(v)
    a = c.sqrt() * norm_u[..., 0]
    b = c.sqrt() * norm_v[..., 0]
    # The origin has no direction. There the flat term takes over, which has the right slope.
    near_origin = torch.minimum(a, b) < 1e-6
    curved = ((a - b) / 2).sinh().square() + a.sinh() * b.sinh() * gaps(u / norm_u, v / norm_v) / 4
    flat = (c.sqrt() * (gaps(u, v) + 1e-20).sqrt() / 2).sinh().square()
    return 2 * (torch.where(near_origin, flat, curved) + 1e-20).sqrt().asinh() / c.sqrt()


def pairwise_distance(u: Tensor, v: Tensor, c: Tensor | None) -> Tensor:
    """(..., N, D), (..., M, D) → (..., N, M). With no curvature it is Euclidean."""
    u = wide(u)[..., None, :]
    v = wide(v)[..., None, :, :]
    if c is None:
        return (pairwise_squared_gaps(u, v) + 1e-20).sqrt()
    return lorentz_distance(u, v, c, pairwise_squared_gaps)


def cone_violations(
    parent: Tensor, child: Tensor, apertures: tuple[float, float] = (0.1, 1.1), margin: float = 0.02
) -> tuple[Tensor, Tensor, Tensor]:
    """For points in the Poincaré ball: how far the child is outside its parent's cone in angle, and short in radius.

    The cone narrows from the larger aperture at the origin to the smaller at the rim. It is returned third.
    """
    smallest, largest = apertures
    r_parent = safe_norm(parent)
    r_child = safe_norm(child)
    p = parent / r_parent
    q = child / r_child
    angle = 2 * torch.atan2(safe_norm(p - q), safe_norm(p + q))  # acos has an infinite slope at 0 and π
    aperture = smallest + (largest - smallest) * (1 - r_parent)
    has_direction = torch.minimum(r_parent, r_child) > 1e-6
    outside = F.relu(angle - aperture) * has_direction
    short = F.relu(r_parent + margin - r_child)
    return outside[..., 0], short[..., 0], aperture[..., 0]
