"""Rank flawed replays of people's Push-T demonstrations in a world model, and in gym-pusht.

python -m tools.bench.pusht_ranking RUN

A success is the block within 20 px and 20 degrees of its goal.
"""

import importlib.util
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from parts.trials.rollouts import Trial
from parts.trials.scores import agreement, row_of, say_scores
from parts.trials.starts import add_model_flags, later_starts, open_for_one_robot
from support import flags
from support.errors import run_main
from support.policies import Question, UserPolicy
from tools.bench.environments import environment, peer_python
from tools.pusht import ARENA, PushT

GOAL = np.array([0, 0, 256, 256, math.pi / 4])
Flaw = Callable[[np.ndarray], np.ndarray]  # from the recorded actions (n, 2)


def noise(px: float) -> Flaw:
    return lambda actions: actions + np.random.default_rng(len(actions)).normal(0, px, actions.shape)


def stopping(share: float) -> Flaw:
    return lambda actions: actions[np.minimum(np.arange(len(actions)), int(share * len(actions)))]


FLAWS: dict[str, Flaw] = {
    "recorded": lambda actions: actions,
    "noise of 2 px": noise(2),
    "noise of 6 px": noise(6),
    "noise of 20 px": noise(20),
    "1 s late": lambda actions: np.concatenate([actions[:1].repeat(10, 0), actions]),
    "offset of 4 px": lambda actions: actions + [4, 0],
    "offset of 12 px": lambda actions: actions + [12, 0],
    "offset of 40 px": lambda actions: actions + [40, 0],
    "stops at 85%": stopping(0.85),
    "stops at 50%": stopping(0.5),
    "still": stopping(0),
    "mirrored": lambda actions: ARENA - actions,
}


def replaying(flaw: Flaw, steps: int) -> UserPolicy:
    def act(frames: np.ndarray, instruction: str, recorded: np.ndarray) -> np.ndarray:
        actions = flaw(recorded).clip(0, ARENA)
        return actions[np.minimum(np.arange(steps), len(actions) - 1)]

    return UserPolicy(act, "a replay")


class Unseen(PushT):
    """No replay looks at its pictures, which are slow to draw."""

    def render(self, state: np.ndarray, height: int, width: int, how: str = "crop") -> np.ndarray:
        return np.zeros((1, 3, 1, 1), np.uint8)


def main() -> None:
    parser = flags.ArgumentParser(__doc__)
    add_model_flags(parser)
    parser.add_argument("--starts_per_episode", type=flags.integer(1), default=3, help="spread over its first half")
    parser.add_argument("--peers", type=flags.path, default="cache/peers", help="where gym-pusht goes")
    parser.set_defaults(embodiment=None)
    args = parser.parse_args()
    if not importlib.util.find_spec("gym_pusht"):
        python = peer_python("gym-pusht", Path(args.peers))
        os.execve(python, [python, "-P", "-m", "tools.bench.pusht_ranking", *sys.argv[1:]], environment())
    _, model, starts = open_for_one_robot(args, 64)
    world = Unseen(with_pusher=False)

    def is_done(question: Question) -> bool:
        assert question.state is not None
        return world.reached(question.state, GOAL)

    frames = max(start.window.end for start in starts) + 10
    starts = [later for start in starts for later in later_starts(start, args.starts_per_episode)]
    trial = Trial(model, starts, frames, judge=is_done, true_world=world)
    replays = {name: replaying(flaw, frames * model.actions_per_latent) for name, flaw in FLAWS.items()}
    true = {name: trial.run(policy, in_true_world=True) for name, policy in replays.items()}
    imagined = {name: trial.run(policy, in_true_world=False, is_watched=False) for name, policy in replays.items()}
    rows = [row_of(name, trial, imagined[name], true[name]) for name in replays]
    say_scores({"starts": starts, "frames": frames, "policies": rows} | agreement(rows))


if __name__ == "__main__":
    run_main(main)
