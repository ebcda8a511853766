"""What more than one script needs: layers and the video tokenizer. Fused cross-entropy and the Lorentz geometry too."""

import importlib.util
import math
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support import checkpoints, cpu
from support.errors import require
from support.files import load_pt

# ------------------------------------------------------------------------------------------------------------ layers


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return cpu.linear(x, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return cpu.rms_norm(x, self.weight, 1e-6)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int, bias: bool = False) -> None:
        super().__init__()
        self.fc_in, self.fc_out = Linear(width, 2 * hidden, bias), Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc_in(x).chunk(2, -1)
        return self.fc_out(value * F.silu(gate))


def rope_angles(positions: Tensor, width: int) -> Tensor:
    """(positions, width / 2), with base 10,000."""
    return positions[:, None] * 10000 ** (-torch.arange(0, width, 2, device=positions.device) / width)


def rope(x: Tensor, angles: Tensor) -> Tensor:
    """Turn channel i and channel i + n by angle i of n. Channels past 2n stay as they are."""
    n, cos, sin = angles.shape[-1], angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b, rest = x.split([n, n, x.shape[-1] - 2 * n], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm (Peebles and Xie, arXiv 2212.09748)."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int = 0, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout, inner = heads, dropout, heads * head_width or width
        self.qkv, self.out = Linear(width, 3 * inner), Linear(inner, width)

    def forward(self, x: Tensor, causal: bool = False) -> Tensor:
        if x.shape[1] == 1:  # a lone token reads its own value
            return self.out(cpu.linear(x, self.qkv.weight.chunk(3)[2], self.qkv.bias.chunk(3)[2]))
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=causal)
        return self.out(y.transpose(1, 2).flatten(2))


def mlp(*widths: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    layers = [layer for a, b in zip(widths, widths[1:]) for layer in (Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def zeroed(layer: Linear) -> Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def run_layer(layer: Callable[..., Any], recompute: bool, *inputs: Any) -> Any:
    """With `recompute`, a layer keeps no activations, and runs again in the backward pass."""
    return checkpoint(layer, *inputs, use_reentrant=False) if recompute and torch.is_grad_enabled() else layer(*inputs)


# --------------------------------------------------------------------------------------------------- video tokenizer

TOKENIZER_FLAGS = (
    "arch height width patch d_model n_heads depth n_latents d_bottleneck mlp_ratio time_every seq_len dropout"
)


def latent_grid(config: Namespace) -> tuple[int, int]:
    """Rows and columns of latents, each over a block of patches that is as square as can be. One row if none fits."""
    rows, columns, count = config.height // config.patch, config.width // config.patch, config.n_latents
    grids = [(h, count // h) for h in range(1, count + 1) if count % h == rows % h == 0 and columns % (count // h) == 0]
    return min(grids, key=lambda grid: abs(rows // grid[0] - columns // grid[1]), default=(1, count))


def mmbench2_rope(x: Tensor) -> Tensor:
    """Adjacent channels are mixed, by a table laid out for halves. It is no rotation, but the weights expect it."""
    angles = rope_angles(torch.arange(x.shape[-2], device=x.device), x.shape[-1]).repeat(1, 2)
    swapped = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * angles.cos().to(x.dtype) + swapped * angles.sin().to(x.dtype)


class TokenizerAttention(nn.Module):
    """Unit-length queries and keys, with a learned temperature for each head."""

    def __init__(self, config: Namespace) -> None:
        super().__init__()
        width, self.heads, self.dropout = config.d_model, config.n_heads, config.dropout
        self.published = config.arch == "mmbench2"
        self.qkv, self.out = Linear(width, 3 * width, self.published), Linear(width, width, self.published)
        self.log_qk_scale = nn.Parameter(torch.full((self.heads,), math.log(width // self.heads) / 2))

    def project(self, x: Tensor, over_time: bool) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        if self.published:
            q, k = mmbench2_rope(q), mmbench2_rope(k)
        elif over_time:  # in space, our tokens have learned positions
            angles = rope_angles(torch.arange(x.shape[1], device=x.device), q.shape[-1])
            q, k = rope(q, angles), rope(k, angles)
        temperature = self.log_qk_scale.exp().clamp(max=100)[:, None, None]
        q_scale, k_scale = (y.float().square().sum(-1, keepdim=True).add(1e-12).rsqrt() for y in (q, k))
        return q * (q_scale * temperature).to(q.dtype), k * k_scale.to(k.dtype), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=causal, scale=1)
        return y.transpose(1, 2).flatten(2)

    def over_time(self, x: Tensor) -> Tensor:
        return self.out(self.attend(*self.project(x, True), causal=True))

    def over_space(self, x: Tensor, latents: int, readers: int, last: bool) -> Tensor:
        """Group `readers` (0: latents, 1: patches) sees everything, and the other itself. Two calls beat one mask."""
        q, k, v = self.project(x, False)
        queries, own = q.split([latents, x.shape[1] - latents], 2), slice(latents) if readers else slice(latents, None)
        read = self.attend(queries[readers], k, v)
        if last:  # nothing reads the other group again
            return self.out(read)
        rest = self.attend(queries[1 - readers], k[:, :, own], v[:, :, own])
        return self.out(torch.cat([rest, read] if readers else [read, rest], 1))


class TokenizerLayer(nn.Module):
    def __init__(self, config: Namespace, index: int, readers: int) -> None:
        super().__init__()
        width, self.published = config.d_model, config.arch == "mmbench2"
        self.latents, self.readers, self.last = config.n_latents, readers, index == config.depth - 1
        self.norm1, self.space = RMSNorm(width), TokenizerAttention(config)
        # The decoder's last time attention moves only latents, which nothing reads. mmbench2 has it all the same.
        unread = self.last and readers == 1
        self.timed = config.time_every > 0 and (index + 1) % config.time_every == 0 and (self.published or not unread)
        if self.timed:
            self.norm2, self.time = RMSNorm(width), TokenizerAttention(config).requires_grad_(not unread)
        self.norm3, self.mlp = RMSNorm(width), SwiGLU(width, int(2 * config.mlp_ratio * width / 3), self.published)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, frames: int) -> Tensor:
        """(B × T, latents + patches, D). The last layer returns the readers alone."""
        attended = self.space.over_space(self.norm1(x), self.latents, self.readers, self.last)
        if self.last:
            x = x[:, self.latents :] if self.readers else x[:, : self.latents]
        x = x + self.drop(attended)
        if self.timed:
            count = 0 if self.last and self.readers else self.latents
            latents, patches = x.split([count, x.shape[1] - count], 1)
            if count:
                moved = self.time.over_time(rearrange(self.norm2(latents), "(b t) n d -> (b n) t d", t=frames))
                latents = latents + self.drop(rearrange(moved, "(b n) t d -> (b t) n d", n=count))
            x = torch.cat([latents, patches + self.drop(self.norm2(patches)) if self.published else patches], 1)
        return x + self.drop(self.mlp(self.norm3(x)))


def learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class TokenizerHalf(nn.Module):
    """What the encoder and the decoder have in common."""

    def __init__(self, config: Namespace, readers: int) -> None:
        super().__init__()
        self.anchored, self.recompute = config.arch != "mmbench2", False
        rows, columns = config.height // config.patch, config.width // config.patch
        h, w = latent_grid(config)
        self.patches, self.block = rows * columns, rows * columns // config.n_latents
        self.blocks = {"h": h, "w": w, "i": rows // h, "j": columns // w}
        self.layers = nn.ModuleList(TokenizerLayer(config, index, readers) for index in range(config.depth))
        self.norm = RMSNorm(config.d_model) if self.anchored else nn.Identity()

    def transform(self, latents: Tensor, patches: Tensor) -> Tensor:
        x = torch.cat([latents, patches], 2).flatten(0, 1)
        for layer in self.layers:
            x = run_layer(layer, self.recompute, x, latents.shape[1])
        return self.norm(x).unflatten(0, latents.shape[:2])


class Encoder(TokenizerHalf):
    def __init__(self, config: Namespace) -> None:
        super().__init__(config, readers=0)
        width = config.d_model
        self.patch_proj, self.bottleneck_proj = Linear(3 * config.patch**2, width), Linear(width, config.d_bottleneck)
        self.latents, self.mask_token = learned(config.n_latents, width), learned(width)
        if self.anchored:
            self.positions, self.anchor = learned(self.patches, width), Linear(self.block * width, width)

    def forward(self, patches: Tensor, masked: Tensor | None = None) -> Tensor:
        x = self.patch_proj(4 * patches - 2 if self.anchored else patches)  # (B, T, P, D)
        if masked is not None:
            x = torch.where(masked[..., None], self.mask_token, x)
        latents = self.latents.expand(*x.shape[:2], -1, -1)
        if self.anchored:  # each latent starts from its own block of patches, and need not learn where to look
            x = x + self.positions
            latents = latents + self.anchor(rearrange(x, "b t (h i w j) d -> b t (h w) (i j d)", **self.blocks))
        return self.bottleneck_proj(self.transform(latents, x)).tanh()


class Decoder(TokenizerHalf):
    def __init__(self, config: Namespace) -> None:
        super().__init__(config, readers=1)
        width = config.d_model
        self.up_proj, self.patch_head = Linear(config.d_bottleneck, width), Linear(width, 3 * config.patch**2)
        self.patch_queries = learned(self.patches, width)
        if self.anchored:
            self.positions, self.anchor = learned(config.n_latents, width), Linear(width, self.block * width)

    def forward(self, latents: Tensor) -> Tensor:
        x = self.up_proj(latents)
        queries = self.patch_queries.expand(*x.shape[:2], -1, -1)
        if self.anchored:
            x = x + self.positions
            queries = queries + rearrange(self.anchor(x), "b t (h w) (i j d) -> b t (h i w j) d", **self.blocks)
        return self.patch_head(self.transform(x, queries)).sigmoid()


class Tokenizer(nn.Module):
    """Dreamer 4's causal video autoencoder (arXiv 2509.24527): clips (B, T, 3, H, W) ↔ latents (B, T, N, C) in ±1."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.config = Namespace(**{name: getattr(args, name) for name in TOKENIZER_FLAGS.split()})
        self.encoder, self.decoder = Encoder(self.config), Decoder(self.config)

    def patchify(self, clips: Tensor) -> Tensor:
        """From uint8 or [0, 1]."""
        size = self.config.patch
        patches = rearrange(clips, "b t c (h i) (w j) -> b t (h w) (c i j)", i=size, j=size)
        return patches if patches.is_floating_point() else patches / 255

    def unpatchify(self, patches: Tensor) -> Tensor:
        size = self.config.patch
        return rearrange(patches, "b t (h w) (c i j) -> b t c (h i) (w j)", c=3, i=size, h=self.config.height // size)

    def forward(self, patches: Tensor, masked: Tensor | None = None, noise: Any = 0) -> tuple[Tensor, Tensor]:
        latents = self.encoder(patches, masked)
        return self.decoder(latents + noise), latents

    def in_chunks(self, function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
        """Time is cut into clips of the trained length, which bounds memory and keeps the result causal."""
        length, device = self.config.seq_len, self.encoder.latents.device
        rows = clips.split(max(1, 64 // min(length, clips.shape[1])))
        results = [[function(part.to(device)).to(clips.device) for part in row.split(length, 1)] for row in rows]
        return torch.cat([torch.cat(row, 1) for row in results])

    @torch.no_grad()
    def encode(self, clips: Tensor) -> Tensor:
        """Clips of any length, uint8 or in [0, 1]."""
        shape = (3, self.config.height, self.config.width)
        require(clips.shape[2:] == shape, f"this tokenizer takes clips (B, T, *{shape}), not {tuple(clips.shape)}")
        return self.in_chunks(lambda part: self.encoder(self.patchify(part)), clips)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return self.in_chunks(lambda part: self.unpatchify(self.decoder(part)), latents)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> "Tokenizer":
        """From one of our checkpoints, or one of mmbench2's."""
        return cls.from_checkpoint(load_pt(Path(path)), str(path)).to(device)

    @classmethod
    def from_checkpoint(cls, saved: Any, where: str) -> "Tokenizer":
        saved = from_mmbench2(saved) or saved
        ours = isinstance(saved, dict) and set(TOKENIZER_FLAGS.split()) <= set(saved.get("args", ()))
        require(ours, f"{where} is not a tokenizer's checkpoint, ours or mmbench2's")
        require(saved.get("format", 1) == checkpoints.FORMAT, f"{where} needs a newer flatworld")
        model = cls(Namespace(**saved["args"]))
        checkpoints.load_weights(model, saved["model"], where)
        return model.eval()


def from_mmbench2(saved: Any) -> dict[str, Any] | None:
    """A checkpoint of nicklashansen/mmbench2 under our names, or None if it is something else."""
    if not (isinstance(saved, dict) and isinstance(saved.get("args"), dict) and "H" in saved["args"]):
        return None
    weights = {}
    for name, tensor in saved.get("model", {}).items():
        name = re.sub(r"\b(module|_orig_mod|transformer|attn|mae)\.", "", name)
        weights[re.sub(r"\.scale$", ".weight", name)] = tensor
    args = {"dropout": 0.0, "mlp_ratio": 4.0, "time_every": 1, "seq_len": 24} | saved["args"]
    args |= {"arch": "mmbench2", "height": args["H"], "width": args.get("W", args["H"])}
    return {"model": weights, "args": {name: args[name] for name in TOKENIZER_FLAGS.split() if name in args}}


def to_mmbench2(model: Tokenizer) -> dict[str, Any]:
    weights = {}
    for name, tensor in model.state_dict().items():
        name = name.replace(".layers.", ".transformer.layers.").replace("mask_token", "mae.mask_token")
        name = re.sub(r"\.(space|time)\.", r".\1.attn.", name)
        weights[re.sub(r"(norm\d)\.weight", r"\1.scale", name)] = tensor.cpu()
    args = {name: value for name, value in vars(model.config).items() if name not in ("arch", "height", "width")}
    return {"model": weights, "args": args | {"H": model.config.height, "W": model.config.width, "C": 3}}


# ---------------------------------------------------------------------------------------------- fused cross-entropy

IGNORE = -100


class _FusedCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so each chunk's gradients can be made at once, and its logits dropped."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, rows: int, with_grad: bool) -> Tensor:
        total, matrix = hidden.new_zeros((), dtype=torch.float32), weight.to(hidden.dtype)
        # Gradients are kept in float32 and for a sum: fp16 neither underflows here nor meets the loss scale.
        grads = [torch.zeros_like(x, dtype=torch.float32) for x in (hidden, weight)] if with_grad else []
        for start in range(0, len(hidden), rows):
            x, target = hidden[start : start + rows], targets[start : start + rows, None]
            counted, target = target != IGNORE, target.clamp_min(0)
            log_p = cpu.linear(x, matrix).log_softmax(-1, dtype=torch.float32)
            total -= (log_p.gather(1, target) * counted).sum()
            if with_grad:
                slope = log_p.exp_().scatter_add_(1, target, -counted.float()).to(x.dtype)  # softmax − one-hot
                grads[0][start : start + rows] = cpu.linear(slope, matrix.T) * counted
                grads[1] += cpu.linear((x * counted).T, slope.T).T
        ctx.save_for_backward(*grads)
        ctx.dtypes = hidden.dtype, weight.dtype
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *((grad * upstream).to(dtype) for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes)), None, None, None


@torch.compiler.disable
def fused_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int = 0) -> Tensor:
    """The *sum* over targets that are not IGNORE, for logits `hidden @ weight.T`, of which it holds `chunk` rows."""
    device, hidden, targets = hidden.device.type, hidden.flatten(0, -2), targets.flatten()
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    # Liger keeps its gradients in the input's type, where fp16 would overflow under the loss scale.
    if hidden.is_cuda and hidden.dtype != torch.float16 and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss(ignore_index=IGNORE, reduction="sum")(
            weight.to(hidden.dtype), hidden, targets
        )
    rows = chunk or max(128, (1 << 22 if hidden.is_cpu else 1 << 26) // len(weight))
    with torch.autocast(device, enabled=False):
        return _FusedCrossEntropy.apply(hidden, weight, targets, rows, torch.is_grad_enabled())


# -------------------------------------------------------------------------------------------------- Lorentz geometry
# A point is kept as its tangent vector u at the origin; `exp_map` puts it on the hyperboloid ⟨x, x⟩ = −1/c. Distances
# come from the tangent vectors, because acosh(−c⟨x, y⟩) cancels: at norm 5 in float32 it can give d(x, x) = 0.03.
# There is no matrix product here, so autocast leaves all of it in float32.


def wide(x: Tensor) -> Tensor:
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


def minkowski(x: Tensor, y: Tensor) -> Tensor:
    return (x[..., 1:] * y[..., 1:]).sum(-1) - x[..., 0] * y[..., 0]


def to_poincare(x: Tensor, c: Tensor) -> Tensor:
    """From the hyperboloid to the unit ball."""
    return x[..., 1:] / (x[..., :1] + c.rsqrt())


def lorentz_distance(u: Tensor, v: Tensor, c: Tensor) -> Tensor:
    """Between exp_map(u) and exp_map(v). With norms a and b, scaled by √c, and directions p and q:

    sinh²(√c d / 2) = sinh²((a − b) / 2) + sinh a · sinh b · |p − q|² / 4
    """
    u, v = wide(u), wide(v)
    norm_u, norm_v = safe_norm(u), safe_norm(v)
    a, b = c.sqrt() * norm_u[..., 0], c.sqrt() * norm_v[..., 0]
    apart = (u / norm_u - v / norm_v).square().sum(-1)
    # The origin has no direction. There the flat term takes over, which has the right slope.
    near_origin = torch.minimum(a, b) < 1e-6
    curved = ((a - b) / 2).sinh().square() + a.sinh() * b.sinh() * apart / 4
    flat = (c.sqrt() * safe_norm(u - v)[..., 0] / 2).sinh().square()
    return 2 * (torch.where(near_origin, flat, curved) + 1e-20).sqrt().asinh() / c.sqrt()


def pairwise_lorentz_distance(u: Tensor, v: Tensor, c: Tensor) -> Tensor:
    """(N, D), (M, D) → (N, M)."""
    return lorentz_distance(u[:, None], v[None], c)


def cone_violations(
    parent: Tensor, child: Tensor, apertures: tuple[float, float] = (0.1, 1.1), margin: float = 0.02
) -> tuple[Tensor, Tensor, Tensor]:
    """For points in the Poincaré ball: how far the child is outside its parent's cone in angle, and short in radius.

    The cone narrows from the larger aperture at the origin to the smaller at the rim. It is returned third.
    """
    r_parent, r_child = safe_norm(parent), safe_norm(child)
    p, q = parent / r_parent, child / r_child
    angle = 2 * torch.atan2(safe_norm(p - q), safe_norm(p + q))  # acos has an infinite slope at 0 and π
    aperture = apertures[0] + (apertures[1] - apertures[0]) * (1 - r_parent)
    outside = F.relu(angle - aperture) * (torch.minimum(r_parent, r_child) > 1e-6)
    return outside[..., 0], F.relu(r_parent + margin - r_child)[..., 0], aperture[..., 0]
