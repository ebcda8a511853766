import copy
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from optim import Guard, MuonAdamW, cosine
from support import cpu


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
    before, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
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


def test_the_loss_scale_halves_on_a_bad_gradient_only_and_stays_in_bounds():
    model, args = nn.Linear(2, 2), flags(precision="fp16", optimizer="adamw", lr=0)
    guard = Guard(model, MuonAdamW(model, args), args)

    def step(bad_loss=False, bad_gradient=False):
        guard.backward(model(torch.ones(2)).sum() * (torch.nan if bad_loss else 1), {})
        model.weight.grad *= torch.inf if bad_gradient else 1
        return guard.step({})["loss_scale"]

    assert [step(), step(bad_loss=True), step(bad_gradient=True)] == [2**14, 2**14, 2**13]
    scales = [step() for _ in range(1000)]
    assert scales[198:200] == [2**13, 2**14] and scales[-1] == 2**16
    assert [step(bad_gradient=True) for _ in range(20)][-1] == 1


def test_submodules_are_clipped_separately_after_unscaling():
    model, args = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), flags(precision="fp16")
    guard, seen = Guard(model, MuonAdamW(model, args), args, {"0": 0.01, "1": 0}), []
    guard.optimizer.step = lambda: seen.extend(nn.utils.get_total_norm([p.grad for p in m.parameters()]) for m in model)
    guard.backward(model(torch.randn(8, 4)).sum(), {})
    stats = guard.step({})
    assert seen == pytest.approx([0.01, stats["grad_norm/1"]], rel=1e-3) and stats["grad_norm/0"] > 1


@pytest.mark.parametrize("name", ["linear", "wide linear", "rms_norm"])
def test_the_quick_cpu_routes_equal_torchs(name):
    x, outputs = torch.randn(4, 64, 96)[..., :48].requires_grad_(), 24 if name == "linear" else 80
    inputs = [x, torch.randn(48)] if name == "rms_norm" else [x, torch.randn(outputs, 48), torch.randn(outputs)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    if name == "rms_norm":
        ours, theirs = cpu.rms_norm(*inputs, 1e-6), F.rms_norm(x, (48,), inputs[1], 1e-6)
    else:
        ours, theirs = cpu.linear(*inputs), F.linear(*inputs)
    upstream = torch.randn_like(theirs)
    results = [(y, *torch.autograd.grad(y, inputs, upstream)) for y in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
