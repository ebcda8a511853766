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

from support import flags, video
from support.errors import require, run_main
from support.files import make_folder, slug
from tools.starts import Start, open_run
from train_ctrlworld import WorldModel


def roll_out(model: WorldModel, start: Start, policy: Callable[..., Any], instruction: str, count: int) -> np.ndarray:
    start.reset(model, instruction)
    frames, per = [torch.tensor(start.frames(0))], model.actions_per_latent
    while len(frames) <= count:
        actions = torch.as_tensor(np.asarray(policy(frames[-1].numpy().copy(), instruction), dtype=np.float32))
        actions = actions[None] if actions.ndim == 1 else actions
        fits = actions.ndim == 2 and len(actions) and actions.shape[1] == model.action_dim and actions.isfinite().all()
        require(fits, f"the policy must return finite actions (n, {model.action_dim}), not {tuple(actions.shape)}")
        held = actions[-1:].expand(-len(actions) % per, -1)  # the last action lasts until the frame is complete
        frames += model.step(torch.cat([actions, held])[None])[0].cpu()
    return video.side_by_side(video.to_uint8(torch.stack(frames[: count + 1])))


def main() -> None:
    parser = flags.Parser(__doc__, "run.sh policy")
    parser.add_argument("policy", help="FILE.py:FUNCTION")
    parser.add_argument("run", nargs="?", help="a run's folder or a checkpoint; by default $OUTPUT_DIR/ctrlworld")
    parser.flag("episodes", 4, "held-out starts", low=1)
    parser.flag("frames", 32, "in each rollout", low=1)
    parser.flag("instruction", None, "in place of each episode's own")
    parser.flag("out", None, "folder for the videos; by default policy/ in the run", type=flags.path)
    parser.flag("device", "auto", "where the model runs")
    args = parser.parse()
    script, _, name = args.policy.rpartition(":")
    require(Path(script).is_file(), f"{args.policy} is not FILE.py:FUNCTION, with a file that exists")
    sys.path.append(str(Path(script).resolve().parent))
    policy: Any = runpy.run_path(script).get(name)
    require(callable(policy), f"{script} has no function {name}")
    file, model, starts = open_run(args.run, args.device)
    folder = Path(args.out or file.parent / "policy")
    make_folder(folder, "--out")
    for index, start in enumerate(starts[: args.episodes]):
        frames = roll_out(
            model, start, policy, start.instruction if args.instruction is None else args.instruction, args.frames
        )
        cache, path = start.window.cache, folder / f"{slug(name)}_{index}.mp4"
        video.write_mp4(path, frames, cache.source.fps / cache.stride)
        print(path)


if __name__ == "__main__":
    run_main(main)
