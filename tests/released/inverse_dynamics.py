"""A fifth model, as small as a trainer can be: it sees two frames, and guesses the actions between them.

bash run.sh docs/inverse_dynamics.py
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import evaluating, mlp
from optim import MuonAdamW, NanGuard, cosine, every
from support import checkpoints, flags, hardware, metrics, ranks, resume, summary
from support.checkpoints import Checkpoint, Progress
from support.errors import run_main
from support.folder import RunFolder
from support.logger import Logger
from support.stop import StopRequest

KIND = "inverse_dynamics"
NEEDS = ("video", "actions")

PRESETS = {"d_model": (128, 512, 2048), "max_steps": (1000, 10_000, 100_000), "batch_size": (64, 256, 256)}
NETWORK_FLAGS = ("d_model",)
SIDE = 32  # of a frame, in px


def parse_args(argv: list[str] | None = None) -> flags.Args:
    parser = flags.ArgumentParser(__doc__)
    flags.add_common_flags(parser)
    flags.add_video_flags(parser)
    parser.add_argument("--d_model", type=flags.integer(1), help="width of the hidden layers")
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
    device = hardware.set_up(args)
    sources = data.open_sources(args, args.data, needs=NEEDS)
    folder = RunFolder(args)
    saved = folder.load(device)
    if saved:
        resume.check_flags(saved, args, KIND, NETWORK_FLAGS)
    identity = resume.Identity(saved, args)
    identity.record_sources(sources)
    step = saved.step if saved else 0
    progress = saved.progress if saved else Progress()

    caches = [data.EpisodeCache(source, args, (SIDE, SIDE)).prepare() for source in sources]
    identity.record_caches(caches)
    if args.cache_only:
        ranks.disconnect()
        return 0
    train, val = data.split(caches, span=2)
    batches = data.Batches(lambda rng: read_window(train.draw(rng), rng), args, device, step)
    mean_action = torch.tensor(data.action_rows(train).mean(0), device=device)

    ranks.seed(device, args.seed)
    model = InverseDynamics(args.d_model, len(mean_action)).to(device)
    optimizer = MuonAdamW(model, args, not_hidden=("layers.0", "layers.4"))
    guard = NanGuard(args.precision)
    if saved:
        checkpoints.load_weights(model, saved.model, "the checkpoint")
        optimizer.load_state_dict(saved.optimizer)
        guard.load_state_dict(saved.guard)
    facts = summary.introduce(KIND, model, args, device)
    folder.begin(step, progress.evaluated)
    log = Logger(args, folder.path, progress.id)
    stop = StopRequest(args.max_wall_hours)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    while guard.bad_steps <= args.nan_cap:
        is_last = args.eval_only or step >= args.max_steps or stop.requested
        is_best = False
        if (is_last or every(args.eval_every, step)) and step != progress.evaluated and not stop.signal:
            with evaluating(model):
                scores = evaluate(model, args, val, mean_action)
            log.scores(step, scores, is_last)
            is_best = progress.record(step, scores, -scores["mse"])
        if (is_last or is_best or every(args.save_every, step)) and not args.eval_only:
            state = model.state_dict(), vars(args), optimizer.state_dict(), guard.state_dict()
            folder.save(Checkpoint(KIND, step, *state, folder.script, identity.facts, progress), is_best, is_last)
        if is_last:
            break

        optimizer.set_lr(cosine(step, args))
        stats = metrics.StepStats()
        for batch in next(batches):
            with ranks.autocast(device, args.precision):
                loss = F.mse_loss(net(batch["frames"]), batch["action"])
            (loss * (guard.loss_scale / args.grad_accum)).backward()
            stats.add({"loss": loss})
        stats.add({"grad_norm": guard.grad_norm(model)})
        row = stats.mean_over_ranks(stop.votes())
        stop.count_votes(row)
        if guard.all_finite(row["loss"], row["grad_norm"]):
            guard.unscale_and_clip(model, row["grad_norm"], args.clip)
            optimizer.step()
            guard.count_good_step()
        else:
            guard.undo_bad_step(model, row)
        optimizer.zero_grad()
        step += 1
        if every(args.log_every, step):
            log.row(step, row)

    return summary.finish(log, step, progress, stop, guard.divergence(args.nan_cap), facts)


if __name__ == "__main__":
    run_main(main)
