"""Muon and AdamW as one optimizer, the learning-rate schedule, and the loss scale with its guard against NaNs."""

import math
from argparse import Namespace
from collections import defaultdict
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


def every(interval: int, step: int) -> bool:
    """Whether something that happens every `interval` steps is due after `step` of them. 0 means never."""
    return interval > 0 and step > 0 and step % interval == 0


# --------------------------------------------------------------------------------------------------------- optimizer


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of matrices (N, rows, columns) toward 1, by five Newton–Schulz steps.

    The quintic's coefficients are Keller Jordan's (kellerjordan.github.io/posts/muon).
    """
    if x.shape[1] > x.shape[2]:  # the Gram matrix is taken on the shorter side
        return orthogonalize(x.mT).mT
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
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
        decay_vectors: bool = False,
    ) -> None:
        groups: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_matrix = parameter.ndim >= 2
                is_hidden = is_matrix and not any(part in name for part in not_hidden)
                groups[is_hidden and args.optimizer == "muon", is_matrix or decay_vectors].append(parameter)
        settings = [{"params": group, "muon": muon, "decays": decays} for (muon, decays), group in groups.items()]
        super().__init__(settings, {"lr": args.lr, "fused": True})
        # These are not in the state, so that a resumed run may change them.
        self.weight_decay = args.weight_decay
        self.betas = betas
        device = next(model.parameters()).device
        self.muon_dtype = torch.bfloat16 if ranks.has_bf16(device) else torch.float32
        self.muon_batch = 1 << 20 if device.type == "cpu" else 1 << 26  # numbers at once: a CPU's cache, a GPU's memory

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = [parameter for parameter in group["params"] if parameter.grad is not None]
            decay = self.weight_decay if group["decays"] else 0.0
            if params and group["muon"]:
                self.muon(params, group["lr"], decay)
            elif params:
                self.adamw(params, group["lr"], decay)

    def buffers(self, params: list[Any], name: str, scalar: bool = False) -> list[Tensor]:
        """Each parameter's state of this name, which starts at zero."""
        for parameter in params:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(()) if scalar else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in params]

    def adamw(self, params: list[Any], lr: float, decay: float) -> None:
        adamw(
            params,
            grads=[parameter.grad for parameter in params],
            exp_avgs=self.buffers(params, "exp_avg"),
            exp_avg_sqs=self.buffers(params, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self.buffers(params, "step", scalar=True),
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )

    def muon(self, params: list[Any], lr: float, decay: float) -> None:
        """Matrices of one shape are orthogonalized together."""
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in params:
            by_shape[as_matrices(parameter).shape].append(parameter)
        for shape, alike in by_shape.items():
            at_once = max(1, self.muon_batch // shape.numel())
            for start in range(0, len(alike), at_once):
                self.muon_on_alike(alike[start : start + at_once], lr, decay)

    def muon_on_alike(self, params: list[Any], lr: float, decay: float) -> None:
        count, rows, columns = as_matrices(params[0]).shape
        grads = [parameter.grad for parameter in params]
        momenta = self.buffers(params, "momentum")
        torch._foreach_lerp_(momenta, grads, 0.05)
        torch._foreach_lerp_(grads, momenta, 0.95)  # Nesterov, in place: the gradients are spent
        stacked = torch.cat([as_matrices(grad) for grad in grads]).to(self.muon_dtype)
        stacked = orthogonalize(stacked).to(params[0].dtype, memory_format=torch.contiguous_format)
        updates = [update.reshape(parameter.shape) for update, parameter in zip(stacked.split(count), params)]
        torch._foreach_mul_(params, 1 - lr * decay)
        torch._foreach_add_(params, updates, alpha=-lr * 0.2 * math.sqrt(max(rows, columns)))


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move an exponential moving average toward the model. Early on it follows faster, to forget the random start."""
    decay = min(decay, (step + 1) / (step + 10))
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 1 - decay)
    for averaged, buffer in zip(average.buffers(), model.buffers()):
        averaged.copy_(buffer)


# ------------------------------------------------------------------------------------------------------------- guard


def gradients(module: nn.Module) -> list[Tensor]:
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


@torch.no_grad()
def weight_norm(module: nn.Module) -> Tensor:
    return nn.utils.get_total_norm(module.parameters())


class NanGuard:
    """The loss scale that fp16 needs, and what it takes to leave no trace of a step with a NaN in it.

    The scale starts at 2¹⁴, halves on a non-finite gradient, doubles after 200 good steps, and stays within 1 to 2¹⁶.
    In other precisions it is 1.
    """

    def __init__(self, precision: str) -> None:
        self.fp16 = precision == "fp16"
        self.loss_scale = 2.0**14 if self.fp16 else 1.0
        self.good_steps = 0  # in a row
        self.bad_steps = 0  # in a row
        self.culprits = ""  # of the last bad step
        self.buffers: dict[str, Tensor] = {}  # as they were before the step that is under way
        self.is_updating = False

    def remember_buffers(self, model: nn.Module) -> None:
        """Call this before a step. Running statistics move in its forward pass, before anyone knows if it is good."""
        self.buffers = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}

    def grad_norm(self, module: nn.Module) -> Tensor:
        """The norm that the gradients have without the loss scale."""
        device = next(module.parameters()).device
        return nn.utils.get_total_norm(gradients(module)).to(device) / self.loss_scale

    @staticmethod
    def all_finite(*values: float) -> bool:
        return all(math.isfinite(value) for value in values)

    def unscale_and_clip(self, module: nn.Module, grad_norm: float, clip: float) -> None:
        """Divide the gradients by the loss scale and bring their norm down to `clip`, in one pass. 0 does not clip."""
        self.is_updating = True
        factor = min(1.0, clip / (grad_norm + 1e-6)) if clip else 1.0
        grads = gradients(module)
        if grads and factor != self.loss_scale:
            torch._foreach_mul_(grads, factor / self.loss_scale)

    def count_good_step(self) -> None:
        self.good_steps += 1
        self.bad_steps = 0
        self.buffers = {}
        self.is_updating = False
        if self.fp16 and self.good_steps % 200 == 0:
            self.loss_scale = min(2 * self.loss_scale, 2.0**16)

    @torch.no_grad()
    def restore_buffers(self, model: nn.Module) -> None:
        for name, before in self.buffers.items():
            model.get_buffer(name).copy_(before)

    def abandon_step(self, model: nn.Module) -> bool:
        """After an error, go back to before the step. Returns whether the model is then fit to be saved."""
        self.restore_buffers(model)
        return not (self.is_updating or self.bad_steps)

    @torch.no_grad()
    def undo_bad_step(self, model: nn.Module, stats: dict[str, float]) -> None:
        """Put every buffer back, and name the first statistics and gradients that are not finite."""
        self.good_steps = 0
        self.bad_steps += 1
        if math.isfinite(stats["loss"]):  # a smaller scale cannot mend the forward pass
            self.loss_scale = max(self.loss_scale / 2, 1.0)
        self.restore_buffers(model)
        bad_stats = [name for name, value in stats.items() if not math.isfinite(value)]
        bad_grads = [
            f"gradient of {name}"
            for name, parameter in model.named_parameters()
            if parameter.grad is not None and not parameter.grad.isfinite().all()
        ]
        self.culprits = "non-finite " + ", ".join(bad_stats[:3] + bad_grads[:3])

    def divergence(self, nan_cap: int) -> str:
        """Why the run has to end, if it has had more than `nan_cap` bad steps in a row."""
        return f"the last {self.bad_steps} all bad: {self.culprits}" if self.bad_steps > nan_cap else ""

    def report(self) -> dict[str, float]:
        report = {"skipped": float(self.bad_steps > 0)}
        if self.fp16:
            report["loss_scale"] = self.loss_scale
        return report

    def state_dict(self) -> dict[str, float]:
        return {"loss_scale": self.loss_scale, "good_steps": self.good_steps, "fp16": self.fp16}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fp16"] == self.fp16:
            self.loss_scale = state["loss_scale"]
            self.good_steps = state["good_steps"]
