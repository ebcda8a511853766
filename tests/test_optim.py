import copy
from argparse import Namespace

import pytest
import torch
from torch import nn

from optim import MuonAdamW, NanGuard, cosine

pytestmark = pytest.mark.quick


def flags(**changes):
    defaults = {"optimizer": "muon", "lr": 0.02, "weight_decay": 0.1, "clip": 0, "grad_accum": 1, "precision": "fp32"}
    return Namespace(**defaults | changes)


def step_both(ours, theirs, optimizers, steps=4):
    for _ in range(steps):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_agrees_with_torch(dtype):
    ours = nn.ParameterList(torch.randn(shape) for shape in [(16, 48), (48, 16), (16, 48), (24, 32)])
    before = copy.deepcopy(ours)
    theirs = copy.deepcopy(ours)
    optimizer = MuonAdamW(ours, flags())
    optimizer.muon_dtype = dtype
    step_both(ours, theirs, [optimizer, torch.optim.Muon(theirs, 0.02, 0.1, adjust_lr_fn="match_rms_adamw")])
    for a, b, start in zip(ours, theirs, before):
        assert (a - b).norm() < 0.03 * (b - start).norm()  # torch's own iteration is in bfloat16


def test_a_stack_of_matrices_moves_as_each_would_alone():
    stack = nn.ParameterList([torch.randn(3, 24, 16)])
    alone = nn.ParameterList(stack[0].detach().clone().unbind())
    stack[0].grad = torch.randn(3, 24, 16)
    for matrix, grad in zip(alone, stack[0].grad):
        matrix.grad = grad.clone()
    for parameters in (stack, alone):
        MuonAdamW(parameters, flags()).step()
    torch.testing.assert_close(stack[0], torch.stack(list(alone)))


def test_adamw_agrees_with_torch():
    ours = nn.ParameterList([torch.randn(5, 7)])
    theirs = copy.deepcopy(ours)
    step_both(
        ours,
        theirs,
        [MuonAdamW(ours, flags(optimizer="adamw")), torch.optim.AdamW(theirs, 0.02, (0.9, 0.95), weight_decay=0.1)],
    )
    torch.testing.assert_close(ours[0], theirs[0])


def test_the_schedule_warms_up_and_then_follows_torchs_cosine():
    args = flags(warmup_steps=4, max_steps=24, min_lr=None, min_lr_ratio=0.1)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.02)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.002)
    assert [cosine(step, args) for step in range(4)] == pytest.approx([0.005, 0.01, 0.015, 0.02])
    for step in range(4, 24):
        assert cosine(step, args) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def take_step(guard, model, loss):
    """A trainer's step, without the optimizer. Returns whether it was good."""
    (loss * guard.loss_scale).backward()
    stats = {"loss": loss.item(), "grad_norm": guard.grad_norm(model).item()}
    is_good = guard.all_finite(*stats.values())
    if is_good:
        guard.count_good_step()
    else:
        guard.undo_bad_step(model, stats)
    model.zero_grad()
    return is_good


def test_the_loss_scale_halves_on_a_bad_gradient_only_and_stays_in_bounds():
    model = nn.Linear(2, 2)
    guard = NanGuard("fp16")

    def scale_after(loss_factor=1.0, gradient_factor=1.0):
        loss = model(torch.ones(2)).sum() * loss_factor
        loss.register_hook(lambda grad: grad * gradient_factor)
        take_step(guard, model, loss)
        return guard.loss_scale

    assert scale_after() == 2**14
    assert scale_after(loss_factor=torch.nan) == 2**14
    assert scale_after(gradient_factor=torch.inf) == 2**13
    scales = [scale_after() for _ in range(1000)]
    assert scales[198:200] == [2**13, 2**14]
    assert scales[-1] == 2**16
    assert [scale_after(gradient_factor=torch.inf) for _ in range(20)][-1] == 1


@pytest.mark.parametrize("clip", [0.01, 1e6, 0])
def test_unscaling_and_clipping_agree_with_torch(clip):
    ours = nn.Linear(4, 4)
    theirs = copy.deepcopy(ours)
    x = torch.randn(8, 4)
    guard = NanGuard("fp16")
    (ours(x).sum() * guard.loss_scale).backward()
    theirs(x).sum().backward()
    norm = guard.grad_norm(ours)
    guard.unscale_and_clip(ours, norm.item(), clip)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), clip or torch.inf))
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


class Stateful(nn.Module):
    """Buffers of any name and type, changed in place or replaced."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("codebook", torch.ones(2))
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, x):
        self.codebook.lerp_(x.mean(0), 0.1)
        self.calls = self.calls + 1
        return self.norm(x).square().sum()


def test_a_bad_step_leaves_every_buffer_as_it_was():
    model = Stateful()
    guard = NanGuard("fp32")
    guard.remember_buffers(model)
    assert take_step(guard, model, model(torch.randn(4, 2)))
    model.codebook += 1  # between steps, as a router's bias moves
    before = copy.deepcopy(dict(model.named_buffers()))
    guard.remember_buffers(model)
    assert not take_step(guard, model, model(torch.full((4, 2), torch.nan)))
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    assert "gradient of norm.weight" in guard.culprits
