"""Carry out a JEPA's plans in gym-pusht, between held-out frames of the Push-T data that it was trained on.

python -m tools.pusht [RUN]

gym-pusht needs an older pymunk than ours, so it gets an environment of its own, where this script then runs.
"""

import importlib.util
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import data
import train_jepa
from parts.jepa import evaluation, planner
from sources import Environment, Simulator, fit
from support import flags, metrics, video
from support.errors import require, run_main
from support.folder import last_output_dir
from support.storage.files import make_folder, to_json, write_text
from tools.bench.environments import environment, peer_python
from train_jepa import JEPA

ARENA = 512  # px
TOLERANCE = 20  # px, and degrees


class PushT(Environment):
    """The state is the pusher's x and y, then the block's x, y and angle. An action is where the pusher should go."""

    action_dim = 2

    def __init__(self, with_pusher: bool) -> None:
        super().__init__(Path("gym-pusht"), {})
        self.with_pusher = with_pusher  # whether it has to reach its place in the goal too
        self.cameras = ["pixels"]

    @staticmethod
    def at_rest_in(state: np.ndarray, obs_type: str) -> Any:
        from gym_pusht.envs import PushTEnv

        env = PushTEnv(obs_type=obs_type)
        env.reset(seed=0)
        # Its own reset_to_state turns the block after placing it, which moves it.
        env.block.angle = float(state[4])
        env.block.position = state[2:4].tolist()
        env.agent.position = state[:2].tolist()
        env.space.reindex_shapes_for_body(env.block)
        env.space.reindex_shapes_for_body(env.agent)
        return env

    def simulator(self, state: np.ndarray) -> Simulator:
        env = self.at_rest_in(state, "state")
        return lambda action: env.step(action.astype(np.float64))[0]

    def random_actions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(0, ARENA, (count, 2))

    def picture(self, state: np.ndarray) -> np.ndarray:
        """(96, 96, 3), as in the data. Its `render` would add a cross at the last action."""
        return self.at_rest_in(state, "pixels").get_obs()

    def draw(self, state: np.ndarray, camera: str, side: int) -> Image.Image:
        return Image.fromarray(self.picture(state)).resize((side, side))

    def render(self, state: np.ndarray, height: int, width: int, how: str = "crop") -> np.ndarray:
        return fit(self.picture(state), height, width, how)[None]

    def reached(self, state: np.ndarray, goal: np.ndarray) -> bool:
        places = slice(0 if self.with_pusher else 2, 4)
        turn = abs(math.remainder(state[4] - goal[4], math.tau))
        return math.dist(state[places], goal[places]) < TOLERANCE and turn < math.radians(TOLERANCE)

    def is_task(self, start: np.ndarray, goal: np.ndarray) -> bool:
        return not self.reached(start, goal)


def held_out(args: Any) -> data.Windows:
    (source,) = data.open_sources(args, args.data[:1], needs=train_jepa.NEEDS)
    cache = data.EpisodeCache(source, args, (args.height, args.width)).prepare()
    widths = set(cache.index["state_dim"]), set(cache.index["action_dim"])
    require(widths == ({5}, {2}), f"{source.name} is not Push-T, which has a state of 5 numbers and actions of 2")
    _, val = data.split([cache], train_jepa.window_length(args))
    return val


def recorded_success(val: data.Windows, world: PushT, args: Any) -> float:
    """How often the recorded actions reach their own goal here: a check of the simulator against the data."""
    cache = val.caches[0]
    gap = max(1, round(args.goal_steps / cache.stride))
    results = []
    for window in data.Windows(val.caches, val.stretches, gap + 1).spread(args.eval_episodes):
        start, goal = cache.state(window.episode)[[window.start, window.start + gap]]
        if world.is_task(start, goal):
            path = [start]
            actions = np.concatenate(cache.actions(window.episode)[window.start + 1 : window.start + gap + 1])
            planner.walk(world, world.simulator(start), path, actions, goal)
            results.append(world.reached(path[-1], goal))
    return float(np.mean(results))


@torch.no_grad()
def main() -> None:
    parser = flags.ArgumentParser(__doc__)
    parser.add_argument("run", nargs="?", default=str(last_output_dir("jepa") / "jepa"), help="a run's folder")
    parser.add_argument("--eval_episodes", type=flags.integer(1), default=100, help="goals under each rule")
    parser.add_argument("--cem_correlation", type=flags.real(0, 1), help="by default the run's, or if that is 0, 0.98")
    parser.add_argument("--device", default="cpu", help="where the model runs")
    parser.add_argument("--peers", type=flags.path, help="where gym-pusht goes; by default peers/ in the run's cache")
    options = parser.parse_args()
    model = JEPA.load(Path(options.run, "best.pt"), options.device)
    args: Any = model.args
    args.eval_episodes = options.eval_episodes
    args.cem_correlation = (
        (args.cem_correlation or 0.98) if options.cem_correlation is None else options.cem_correlation
    )
    if not importlib.util.find_spec("gym_pusht"):
        python = peer_python("gym-pusht", options.peers or Path(args.cache, "peers"))
        os.execve(python, [python, "-P", "-m", "tools.pusht", *sys.argv[1:]], environment())
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    val = held_out(args)
    out = Path(options.run, "pusht")
    make_folder(out, "the run's folder")
    results = {}
    for rule, world in {"block": PushT(with_pusher=False), "block and pusher": PushT(with_pusher=True)}.items():
        require(evaluation.goal_pairs(val, world, args, hard=False), "no held-out episode has a goal to plan for")
        scores = evaluation.planning_scores(model, val, world, args)
        scores["success_recorded"] = recorded_success(val, world, args)
        results[rule] = metrics.headlines_first(scores)
        interval = f"{scores['interval/success_low']:.0%} to {scores['interval/success_high']:.0%}"
        baselines = f"random actions {scores['success_random']:.0%}, the recorded ones {scores['success_recorded']:.0%}"
        print(f"{rule}: plans reach {scores['success']:.0%} ({interval}) of {scores['episodes']} goals; {baselines}")
    write_text(out / "scores.json", to_json(results, indent=2))
    video.write_mp4(out / "plan.mp4", evaluation.plan_video(model, val, PushT(with_pusher=False), args), 10)
    print(f"wrote {out / 'scores.json'} and {out / 'plan.mp4'}")


if __name__ == "__main__":
    run_main(main)
