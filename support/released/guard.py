"""`optim.Guard`, which did the backward pass and the optimizer's step itself."""

from argparse import Namespace
from typing import Any

from torch import Tensor, nn

from optim import MuonAdamW, NanGuard, weight_norm
from support.metrics import StepStats


class Guard(NanGuard):
    def __init__(
        self, model: nn.Module, optimizer: MuonAdamW, args: Namespace, clips: dict[str, float] | None = None
    ) -> None:
        super().__init__(args.precision)
        self.model = model
        self.optimizer = optimizer
        self.grad_accum = args.grad_accum
        self.clips = clips or {"": args.clip}
        self.parts = {name: model.get_submodule(name) for name in self.clips}
        self.stats = StepStats()
        self.remember()

    def remember(self) -> None:
        self.remember_buffers(self.model)

    def backward(self, loss: Tensor, stats: dict[str, Tensor]) -> None:
        (loss * (self.loss_scale / self.grad_accum)).backward()
        self.stats.add({"loss": loss} | stats)

    def step(self, votes: dict[str, float]) -> dict[str, float]:
        keys = {name: f"grad_norm/{name}".rstrip("/") for name in self.parts}
        self.stats.add({keys[name]: self.grad_norm(part) for name, part in self.parts.items()})
        row = self.stats.mean_over_ranks(votes)
        self.stats = StepStats()
        if self.all_finite(row["loss"], *(row[key] for key in keys.values())):
            for name, part in self.parts.items():
                self.unscale_and_clip(part, row[keys[name]], self.clips[name])
            self.optimizer.step()
            self.count_good_step()
            self.remember()
        else:
            self.undo_bad_step(self.model, row)
        self.optimizer.zero_grad()
        return row | {"lr": self.optimizer.param_groups[0]["lr"]} | self.report()

    def weight_norms(self) -> dict[str, Tensor]:
        return {f"weight_norm/{name}".rstrip("/"): weight_norm(part) for name, part in self.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.remember()
