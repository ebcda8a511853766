"""Our side of the races: a trainer's defaults, for a share of their steps."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import train_ctrlworld
import train_jepa
import train_tokenizer
from parts.jepa import planner
from sources.frames import fit_all
from support import codecs
from tools.bench.ours import flags_of
from tools.bench.races.tasks import Goals, Rollouts, Stopwatch, serve
from tools.bench.runs import train


def train_for_share(trainer: Any, bench: Namespace, *words: str) -> tuple[str, float]:
    """The checkpoint, and the seconds of training. Each length has a schedule of its own."""
    defaults = flags_of(trainer, bench, "--data", bench.data, *words)
    steps = max(1, round(bench.share * defaults.max_steps))
    more = [f"--max_steps={steps}", f"--seed={bench.seed}", f"--precision={bench.precision}"]
    more += ["--eval_every=0", "--eval_batches=1"]
    if trainer is train_jepa:
        more.append(f"--rollout_warmup={round(bench.share * defaults.rollout_warmup)}")
    out = Path(bench.folder, trainer.KIND)
    summary = train(trainer.KIND, out, bench, *words, *more)
    return str(out / "best.pt"), summary["train_seconds"]


def seconds_to_encode(tokenizer: str, task: Rollouts, bench: Namespace) -> float:
    """What making the latents adds to decoding the dataset, which is off the clock for both sides."""
    codec = codecs.load_codec(tokenizer, task.size, torch.device(bench.device))
    watch = Stopwatch(bench)
    with watch:
        for window in task.train.episodes():
            list(codec.encode_stream(iter(task.cache.frames(window.episode))))
    return watch.seconds


def time_to_rollout(bench: Namespace) -> dict[str, Any]:
    task = Rollouts(bench)
    camera = f"--cameras={task.cache.source.cameras[0]}"
    tokenizer, first_seconds = train_for_share(train_tokenizer, bench, camera)
    words = [
        camera,
        f"--vae={tokenizer}",
        "--outcome_steps=0",
        f"--size={task.size[0]}",
        "--dino=none",
        "--no_sample_video",
    ]
    checkpoint, second_seconds = train_for_share(train_ctrlworld, bench, *words)
    world = train_ctrlworld.WorldModel.load(checkpoint, bench.device)

    def imagine(start: Tensor, actions: Tensor) -> Tensor:
        world.reset(start[:, None])
        frames = world.step(actions.view(len(start), -1, world.action_dim))[:, :, 0]
        return fit_all(frames, *task.size, "stretch").to(start.device) / 255

    seconds = first_seconds + seconds_to_encode(tokenizer, task, bench) + second_seconds
    return task.score(imagine, Path(bench.folder, "rollouts.png")) | {"seconds": seconds}


@torch.no_grad()
def time_to_plan(bench: Namespace) -> dict[str, Any]:
    task = Goals(bench)
    words = ["--encoder=points", "--eval_episodes=0"]
    checkpoint, seconds = train_for_share(train_jepa, bench, *words)
    model = train_jepa.JEPA.load(checkpoint, bench.device)
    result = task.score(lambda pairs, seed: planner.act(model, task.world, pairs, task.args.budget, "none", seed))
    return result | {"seconds": seconds}


def race(bench: Namespace) -> dict[str, Any]:
    return time_to_plan(bench) if bench.key == "time_to_plan" else time_to_rollout(bench)


if __name__ == "__main__":
    serve(race)
