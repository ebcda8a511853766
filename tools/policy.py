"""Run a policy inside a world model, from held-out starts, and write a video of each rollout.

bash run.sh policy my_policy.py:act [RUN]

`act(frames, instruction)` gets uint8 frames (V, 3, H, W) and returns raw actions: (n, A), or (A,) to hold for a frame.
"""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import flags, video
from support.errors import require, run_main
from support.files import make_folder, slug
from tools.starts import Start, add_model_flags, open_run, results_folder
from train_ctrlworld import WorldModel


def ask(policy: Callable[..., Any], model: WorldModel, frames: Tensor, instruction: str) -> Tensor:
    """The policy's actions (n, A), with the last one held until a frame is complete."""
    actions = torch.as_tensor(np.asarray(policy(frames.numpy().copy(), instruction), dtype=np.float32))
    if actions.ndim == 1:
        actions = actions[None]
    fits = actions.ndim == 2 and len(actions) and actions.shape[1] == model.action_dim and actions.isfinite().all()
    require(fits, f"the policy must return finite actions (n, {model.action_dim}), not {tuple(actions.shape)}")
    missing = -len(actions) % model.actions_per_latent
    return torch.cat([actions, actions[-1:].expand(missing, -1)])


def roll_out(model: WorldModel, start: Start, policy: Callable[..., Any], instruction: str, count: int) -> np.ndarray:
    start.reset(model, instruction)
    frames = [torch.tensor(start.frames(0))]
    while len(frames) <= count:
        actions = ask(policy, model, frames[-1], instruction)
        frames.extend(model.step(actions[None])[0].cpu())
    return video.side_by_side(video.to_uint8(torch.stack(frames[: count + 1])))


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh policy")
    parser.add_argument("policy", help="FILE.py:FUNCTION")
    add_model_flags(parser)
    parser.add_argument("--episodes", type=flags.integer(1), default=4, help="held-out starts")
    parser.add_argument("--frames", type=flags.integer(1), default=32, help="in each rollout")
    parser.add_argument("--instruction", help="in place of each episode's own")
    parser.add_argument("--out", type=flags.path, help="folder for the videos; by default policy/ in the run")
    args = parser.parse_args()

    policy_file, _, name = args.policy.rpartition(":")
    require(Path(policy_file).is_file(), f"{args.policy} is not FILE.py:FUNCTION, with a file that exists")
    sys.path.append(str(Path(policy_file).resolve().parent))
    policy: Any = runpy.run_path(policy_file).get(name)
    require(callable(policy), f"{policy_file} has no function {name}")
    checkpoint, model, starts = open_run(args.run, args.device, args.script, paths=args.data, cache=args.cache)
    folder = Path(args.out or results_folder(checkpoint, "policy"))
    make_folder(folder, "--out")
    for index, start in enumerate(starts[: args.episodes]):
        instruction = start.instruction if args.instruction is None else args.instruction
        frames = roll_out(model, start, policy, instruction, args.frames)
        cache = start.window.cache
        path = folder / f"{slug(name)}_{index}.mp4"
        video.write_mp4(path, frames, cache.source.fps / cache.stride)
        print(path)


if __name__ == "__main__":
    run_main(main)
