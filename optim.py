"""Muon and AdamW as one optimizer, the learning-rate schedule, and the guard against non-finite steps."""

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from support import ranks


def cosine(step: int, args: Namespace) -> float:
    """Linear warm-up to --lr, then half a cosine down to --min_lr."""
    if step < args.warmup_steps:
        return args.lr * (step + 1) / args.warmup_steps
    floor = args.lr * args.min_lr_ratio if args.min_lr is None else args.min_lr
    progress = (step - args.warmup_steps) / max(1, args.max_steps - args.warmup_steps)
    return floor + (args.lr - floor) * (1 + math.cos(math.pi * progress)) / 2


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of matrices (N, rows ≤ columns) toward 1, by five Newton–Schulz steps.

    The quintic's coefficients are Keller Jordan's (kellerjordan.github.io/posts/muon).
    """
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def as_matrices(tensor: Tensor) -> Tensor:
    """(N, rows, columns): stacked experts are N matrices, and a convolution's filters are the rows of one."""
    return tensor if tensor.ndim == 3 else tensor.reshape(1, len(tensor), -1)


class MuonAdamW(torch.optim.Optimizer):
    """Muon on hidden matrices, AdamW on the rest: vectors, and what has one of `not_hidden` in its name.

    Muon's update is scaled by 0.2 √max(rows, columns), which matches AdamW's size, so one rate serves both
    (Liu et al., arXiv 2502.16982).
    """

    def __init__(
        self,
        model: nn.Module,
        args: Namespace,
        not_hidden: tuple[str, ...] = (),
        betas: tuple[float, float] = (0.9, 0.95),
    ) -> None:
        groups: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                matrix = parameter.ndim >= 2
                muon = matrix and args.optimizer == "muon" and not any(part in name for part in not_hidden)
                groups[muon, matrix].append(parameter)
        self.weight_decay, self.betas = args.weight_decay, betas  # not in the state, so that a resume may change them
        settings = [{"params": group, "muon": muon, "decays": matrix} for (muon, matrix), group in groups.items()]
        super().__init__(settings, {"lr": args.lr, "fused": True})
        device = next(model.parameters()).device
        self.muon_dtype = torch.bfloat16 if ranks.has_bf16(device) else torch.float32
        self.muon_batch = 1 << 20 if device.type == "cpu" else 1 << 26  # numbers at once: a CPU's cache, a GPU's memory

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := [parameter for parameter in group["params"] if parameter.grad is not None]:
                update = self.muon if group["muon"] else self.adamw
                update(params, group["lr"], self.weight_decay * group["decays"])

    def buffers(self, params: list[Any], name: str, scalar: bool = False) -> list[Tensor]:
        for p in params:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if scalar else torch.zeros_like(p)
        return [self.state[p][name] for p in params]

    def adamw(self, params: list[Any], lr: float, decay: float) -> None:
        moments = self.buffers(params, "exp_avg"), self.buffers(params, "exp_avg_sq")
        steps, grads = self.buffers(params, "step", scalar=True), [p.grad for p in params]
        settings: dict[str, Any] = {"beta1": self.betas[0], "beta2": self.betas[1], "lr": lr, "weight_decay": decay}
        adamw(params, grads, *moments, [], steps, fused=True, amsgrad=False, eps=1e-8, maximize=False, **settings)

    def muon(self, params: list[Any], lr: float, decay: float) -> None:
        by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for p in params:
            by_shape[as_matrices(p).shape].append(p)
        for (count, rows, columns), alike in by_shape.items():
            at_once = max(1, self.muon_batch // (count * rows * columns))
            for start in range(0, len(alike), at_once):
                batch: list[Any] = alike[start : start + at_once]
                grads, momenta = [p.grad for p in batch], self.buffers(batch, "momentum")
                torch._foreach_lerp_(momenta, grads, 0.05)
                torch._foreach_lerp_(grads, momenta, 0.95)  # Nesterov, in place: the gradients are spent
                x = torch.cat([as_matrices(grad) for grad in grads]).to(self.muon_dtype)
                x = orthogonalize(x.mT).mT if rows > columns else orthogonalize(x)
                x = x.to(batch[0].dtype, memory_format=torch.contiguous_format)
                torch._foreach_mul_(batch, 1 - lr * decay)
                updates = [update.reshape(p.shape) for update, p in zip(x.split(count), batch)]
                torch._foreach_add_(batch, updates, alpha=-lr * 0.2 * math.sqrt(max(rows, columns)))


class Guard:
    """Scales the loss for fp16, clips, and steps the optimizer only if every rank's loss and gradient are finite.

    `clips` maps the name of a submodule to its largest gradient norm; by default --clip covers the whole model.
    """

    def __init__(
        self, model: nn.Module, optimizer: MuonAdamW, args: Namespace, clips: dict[str, float] | None = None
    ) -> None:
        self.model, self.optimizer, self.grad_accum = model, optimizer, args.grad_accum
        self.clips = clips or {"": args.clip}
        self.params = {name: list(model.get_submodule(name).parameters()) for name in self.clips}
        self.device = next(model.parameters()).device
        self.fp16 = args.precision == "fp16"
        self.loss_scale = 2.0**14 if self.fp16 else 1.0
        self.good_steps = self.bad_steps = 0  # in a row
        self.culprits = ""
        self.sums: dict[str, Tensor] = {}
        # Running statistics move in the forward pass, before anyone knows whether the step is good.
        self.statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name]
        self.backup = [buffer.clone() for buffer in self.statistics]

    def backward(self, loss: Tensor, stats: dict[str, Tensor]) -> None:
        """One micro-batch's backward pass. Its loss and its scalar `stats` are averaged over the step."""
        (loss * (self.loss_scale / self.grad_accum)).backward()
        for name, value in ({"loss": loss} | stats).items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()

    def step(self, votes: dict[str, float]) -> dict[str, float]:
        """Returns the means over ranks of the stats and of `votes`. This is a step's one wait for the device."""
        grads = {name: [p.grad for p in params if p.grad is not None] for name, params in self.params.items()}
        norms = {name: f"grad_norm/{name}".rstrip("/") for name in grads}
        values = {name: total / self.grad_accum for name, total in self.sums.items()}
        values |= {norms[name]: self.norm(grads[name]) / self.loss_scale for name in grads}
        on_host = torch.tensor(list(votes.values()), device=self.device)
        means = ranks.mean(torch.cat([torch.stack(list(values.values())), on_host])).tolist()
        stats = dict(zip([*values, *votes], means))
        finite_loss = math.isfinite(stats["loss"])
        if finite_loss and all(math.isfinite(stats[key]) for key in norms.values()):
            for name, clip in self.clips.items():
                factor = min(1.0, clip / (stats[norms[name]] + 1e-6)) if clip else 1.0
                if factor != self.loss_scale:
                    torch._foreach_mul_(grads[name], factor / self.loss_scale)
            self.optimizer.step()
            self.good_steps, self.bad_steps = self.good_steps + 1, 0
            if self.fp16 and self.good_steps % 200 == 0:
                self.loss_scale = min(2 * self.loss_scale, 2.0**16)
            self.remember()
        else:
            self.good_steps, self.bad_steps = 0, self.bad_steps + 1
            self.culprits = self.name_culprits(stats)
            if finite_loss:  # a smaller scale cannot mend the forward pass
                self.loss_scale = max(self.loss_scale / 2, 1.0)
            for buffer, backup in zip(self.statistics, self.backup):
                buffer.copy_(backup)
        self.optimizer.zero_grad()
        self.sums = {}
        stats |= {"lr": self.optimizer.param_groups[0]["lr"], "skipped": float(self.bad_steps > 0)}
        return stats | ({"loss_scale": self.loss_scale} if self.fp16 else {})

    def norm(self, tensors: Iterable[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(tensors).to(self.device)

    @torch.no_grad()
    def weight_norms(self) -> dict[str, Tensor]:
        return {f"weight_norm/{name}".rstrip("/"): self.norm(params) for name, params in self.params.items()}

    def remember(self) -> None:
        if self.statistics:
            torch._foreach_copy_(self.backup, self.statistics)

    def name_culprits(self, stats: dict[str, float]) -> str:
        terms = [name for name in self.sums if not math.isfinite(stats[name])]
        grads = [
            name for name, p in self.model.named_parameters() if p.grad is not None and not p.grad.isfinite().all()
        ]
        return "non-finite " + (", ".join(terms[:3] + [f"gradient of {name}" for name in grads[:3]]) or "gradient norm")

    def state_dict(self) -> dict[str, float]:
        return {"loss_scale": self.loss_scale, "good_steps": self.good_steps, "fp16": self.fp16}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fp16"] == self.fp16:
            self.loss_scale, self.good_steps = state["loss_scale"], state["good_steps"]
        self.remember()
