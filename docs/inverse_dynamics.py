"""A fifth model, as small as a trainer can be: it sees two frames, and guesses the actions between them.

bash run.sh docs/inverse_dynamics.py
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import evaluating, mlp
from optim import MuonAdamW, NanGuard, cosine, every
from support import flags, metrics, ranks
from support.errors import run_main
from support.run import Run

KIND = "inverse_dynamics"
NEEDS = ("video", "actions")

PRESETS = {"d_model": (128, 512, 2048), "max_steps": (1000, 10_000, 100_000), "batch_size": (64, 256, 256)}
SIDE = 32  # of a frame, in px


def parse_args(argv: list[str] | None = None) -> flags.Args:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    group = parser.add_argument_group("network")  # a checkpoint must match these
    group.add_argument("--d_model", type=flags.integer(1), help="width of the hidden layers")
    parser.set_defaults(data=["world:push"])
    return flags.parse(parser, argv, __file__, KIND, PRESETS)


class InverseDynamics(nn.Module):
    def __init__(self, width: int, action_dim: int) -> None:
        super().__init__()
        self.layers = mlp(2 * 3 * SIDE * SIDE, width, width, action_dim)

    def forward(self, frames: Tensor) -> Tensor:  # (B, 2, 3, H, W) uint8 → (B, A)
        before, after = (frames / 255).unbind(1)
        return self.layers(torch.cat([before - 0.5, after - before], 1).flatten(1)).float()


def read_window(window: data.Window, rng: np.random.Generator) -> data.Sample:
    return {
        "frames": window.cache.frames(window.episode)[window.start : window.start + 2, 0],
        "action": window.cache.actions(window.episode)[window.start + 1].mean(0),
    }


@torch.no_grad()
def evaluate(model: nn.Module, args: flags.Args, val: data.Windows, mean: Tensor) -> dict[str, float]:
    scores = metrics.Averages()
    windows = val.spread(args.eval_batches * args.batch_size)
    for _, batch in data.eval_batches(windows, read_window, args.batch_size, mean.device):
        scores.add("mse", (model(batch["frames"]) - batch["action"]).square())
        scores.add("mse_mean_action", (mean - batch["action"]).square())  # the trivial baseline
    return scores.result()


def main() -> int:
    args = parse_args()
    run = Run(args, KIND)
    device = run.device
    sources = data.open_sources(args, args.data, needs=NEEDS)
    run.open(sources)

    caches = [data.EpisodeCache(source, args, (SIDE, SIDE)).prepare() for source in sources]
    run.caches_are_ready(caches)
    train, val = data.split(caches, span=2)
    batches = data.Batches(lambda rng: read_window(train.draw(rng), rng), args, device, run.step)
    mean_action = torch.tensor(data.action_rows(train).mean(0), device=device)

    ranks.seed(device, args.seed)
    model = InverseDynamics(args.d_model, len(mean_action)).to(device)
    optimizer = MuonAdamW(model, args, not_hidden=("layers.0", "layers.4"))
    guard = NanGuard(args.precision)
    run.restore(model, optimizer, guard)  # from the checkpoint, or from --init

    run.begin(model)
    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model
    checkpoint = partial(run.checkpoint, model, optimizer)

    try:
        while guard.bad_steps <= args.nan_cap:
            if run.is_due(args.eval_every) and not run.is_evaluated:
                with evaluating(model):
                    scores = evaluate(model, args, val, mean_action)
                run.record(scores, -scores["mse"])
            if run.is_due(args.save_every) or run.is_best or run.is_over:
                run.save(checkpoint())
            if run.is_over:
                break

            # Forward and backward, one micro-batch at a time
            stats = run.start_step()
            guard.remember_buffers(model)
            lr = cosine(run.step, args)
            optimizer.set_lr(lr)
            for micro, batch in enumerate(next(batches)):
                ranks.seed(device, args.seed, run.step, micro, ranks.rank())
                with ranks.sync_if(net, micro == args.grad_accum - 1):
                    with ranks.autocast(device, args.precision):
                        loss = F.mse_loss(net(batch["frames"]), batch["action"])
                    (loss * (guard.loss_scale / args.grad_accum)).backward()
                stats.add({"loss": loss})

            # The update. Every rank sees the same numbers, so all of them take it or skip it together.
            stats.add({"grad_norm": guard.grad_norm(model)})
            row = run.mean_over_ranks(stats)
            if guard.all_finite(row["loss"], row["grad_norm"]):
                guard.unscale_and_clip(model, row["grad_norm"], args.clip)
                optimizer.step()
                guard.count_good_step()
            else:
                guard.undo_bad_step(model, row)
            optimizer.zero_grad()

            run.end_step(row["loss"], batches.waited)
            if every(args.log_every, run.step) or run.step == args.max_steps:
                run.log(row | {"lr": lr})
    except Exception:
        if guard.abandon_step(model):
            run.rescue(checkpoint())
        raise

    return run.finish()


if __name__ == "__main__":
    run_main(main)
