"""Run a policy in the true world from seeds that are new, and add its episodes to a dataset.

bash run.sh collect random gym:CartPole-v1 episodes --steps 5000
bash run.sh collect agent:out/ctrlworld/agent-0 gym:CartPole-v1 --episodes 20      only scores it

A policy is `random`, agent:FOLDER, FILE.py:NAME or a LeRobot policy's folder. See docs/gym.md.
"""

import itertools
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parts.trials.actor import AgentPolicy
from parts.trials.scores import outside_warnings, require_free, write_scores
from sources import Environment, collected, open_environment
from support import flags, policies, video
from support.errors import require, run_main
from support.logger import progress, say
from support.policies import Policy, Question
from support.policies.lerobot_policy import Camera
from support.storage.files import claim, read_json, to_json, write_text

FAR = 1e9  # beyond any action's range
HELD = 4  # answers that an exploring action replaces, on average


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__, "run.sh collect")
    parser.add_argument("policy", help="the policy to run")
    parser.add_argument("world", help="gym:ID or world:NAME")
    parser.add_argument("dataset", nargs="?", type=flags.path, help="a new folder, or one that it has filled before")
    parser.add_argument(
        "--episodes", type=flags.integer(1), help="episodes to add; by default 20, or enough for --steps"
    )
    parser.add_argument("--steps", type=flags.integer(1), help="steps to add; the last episode is finished")
    parser.add_argument("--until", type=flags.integer(1), help="add episodes until the dataset has so many steps")
    parser.add_argument("--max_steps", type=flags.integer(1), help="steps after which an unfinished episode is cut")
    parser.add_argument(
        "--explore", type=flags.real(0, 1), default=0.0, help="share of actions that are replaced by random ones"
    )
    parser.add_argument("--no_state", action="store_true", help="store no state, and show the policy none")
    parser.add_argument(
        "--size", type=flags.integer(16), default=collected.LONGEST_SIDE, help="a frame's longer side, in px"
    )
    parser.add_argument("--seed", type=flags.integer(), default=0, help="with an episode's number, it decides its seed")
    parser.add_argument("--run", help="an agent's world model; by default the one that it was trained in")
    parser.add_argument("--policy_python", help="the Python to run the policy in, if it needs other packages")
    parser.add_argument("--json", type=flags.path, help="write the steps and the returns there")
    args = parser.parse_intermixed_args()
    if not (args.episodes or args.steps or args.until):
        args.episodes = 20
    require(args.dataset or not args.until, "--until needs a dataset")
    if args.json:
        require_free(Path(args.json))
    return args


def open_policy(world: Environment, args: Namespace) -> Policy | None:
    """None acts at random."""
    if args.policy == "random":
        return None
    if not args.policy.startswith("agent:"):
        return policies.load(args.policy, list(map(Camera, world.cameras)), python=args.policy_python)
    torch.set_num_threads(1)  # so few frames are too little to share
    agent = AgentPolicy.load(Path(args.policy.removeprefix("agent:")), run=args.run)
    fits = (agent.robot.action_dim, len(agent.robot.cameras)) == (world.action_dim, len(world.cameras))
    require(fits, f"{args.policy} has other actions or cameras than {args.world}")
    return agent


class Recording:
    """One episode in the true world. A policy sees the very pictures that are stored."""

    def __init__(self, world: Environment, seed: int, args: Namespace) -> None:
        self.world = world
        self.seed = seed
        self.args = args
        self.rng = np.random.default_rng(seed)
        self.state, self.instruction, longest = world.start(seed)
        self.longest = args.max_steps or longest
        self.simulator = world.simulator(self.state)
        self.asked: list[np.ndarray] = []  # the actions, before the world took the nearest that it has
        self.actions: list[np.ndarray] = []
        self.observations: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.successes: list[float] = []
        self.pngs: list[list[bytes]] = []
        self.taken: np.ndarray | None = None
        self.exploring: np.ndarray | None = None  # the random action that is being held
        self.note()

    @property
    def has_ended(self) -> bool:
        return any(self.world.ends(self.state))

    @property
    def is_over(self) -> bool:
        return self.has_ended or len(self.actions) == self.longest

    def note(self) -> None:
        self.observations.append(np.empty(0) if self.args.no_state else self.world.observe(self.state))
        self.successes.append(self.world.success(self.state, self.instruction))
        if self.args.dataset:
            self.pngs.append([video.as_png(picture) for picture in self.world.pictures(self.state, self.args.size)])

    def question(self) -> Question:
        state = self.observations[-1]
        frames = self.world.pictures(self.state, self.args.size).transpose(0, 3, 1, 2)
        return Question(0, frames, self.instruction, state if len(state) else None, taken=self.taken)

    def random_actions(self) -> np.ndarray:
        """Held, or else those between two frames would mostly cancel out."""
        return self.world.random_actions(1, self.rng).repeat(self.rng.integers(1, 2 * self.world.usual_stride), 0)

    def explore(self) -> None:
        """A policy undoes a single random action at once, so each is held (Dabney et al., arXiv 2006.01782)."""
        if not self.actions or self.rng.random() < 1 / HELD:
            is_random = self.rng.random() < self.args.explore
            self.exploring = self.world.random_actions(1, self.rng) if is_random else None

    def carry_out(self, answer: Any) -> None:
        self.taken = policies.checked(answer, self.world.action_dim)
        if self.args.explore:
            self.explore()
        if self.exploring is not None:
            self.taken = self.exploring.repeat(len(self.taken), 0)
        for action in self.taken:
            if self.is_over:
                break
            self.asked.append(action)
            self.actions.append(self.world.carried_out(action))
            self.state = self.simulator(self.actions[-1])
            self.rewards.append(self.world.reward(self.state))
            self.note()

    def play(self, policy: Policy | None) -> None:
        if policy:
            policy.reset(1)
        while not self.is_over:
            self.carry_out(policy.act([self.question()])[0] if policy else self.random_actions())

    def count_outside(self) -> int:
        """Of the actions, those that the world changed: a discrete one at all, and others by a tenth of their range."""
        low, high = (self.world.carried_out(np.full(self.world.action_dim, end)) for end in (-FAR, FAR))
        margin = 0 if self.world.discrete_actions else (high - low) / 10
        return int((np.abs(np.array(self.asked) - self.actions) > margin + 1e-6).any(1).sum())

    def tape(self) -> collected.Tape:
        return dict(zip(self.world.cameras, map(np.array, zip(*self.pngs)))) | {
            "actions": np.array(self.actions, np.float32),
            "state": np.array(self.observations, np.float32),
            "reward": np.array(self.rewards, np.float32),
            "success": np.array(self.successes, np.float32),
            "terminated": self.world.ends(self.state)[0],
            "instruction": self.instruction,
            "seed": self.seed,
        }


def open_dataset(folder: Path, world: Environment, name: str, has_state: bool) -> dict[int, int]:
    """The steps of each episode that is there already, by its number."""
    about = collected.about(world, name, getattr(world, "id", ""))
    if not has_state:
        about["state_names"] = []
    file = folder / collected.ABOUT
    if not file.exists():
        is_empty = not any(folder.glob("[!.]*"))
        require(is_empty, f"{folder} is not empty, and is not from `run.sh collect`: give a new folder")
        write_text(file, to_json(about, indent=2))
    before = read_json(file)
    for key in ("world", "cameras", "action_names", "state_names"):
        require(before.get(key) == about[key], f"{folder} has the {key} {before.get(key)}, not {about[key]}")
    steps = {}
    for tape in folder.glob("episode_*.npz"):
        if match := re.fullmatch(r"episode_([0-9]+)", tape.stem):
            steps[int(match[1])] = collected.count_steps(tape)
    return steps


def seed_of(number: int, args: Namespace) -> int:
    """None is one of gym:ID's own, and those of episodes that are only scored are no dataset's."""
    drawn = int(np.random.default_rng([args.seed, number]).integers(2**29))
    return drawn + 2**29 * (1 if args.dataset else 2)


def main() -> None:
    args = parse_args()
    world = open_environment(args.world)
    policy = open_policy(world, args)
    known: dict[int, int] = {}
    if args.dataset:
        lock = claim(Path(args.dataset), "another command is collecting into")  # noqa: F841 (held until the end)
        known = open_dataset(Path(args.dataset), world, re.sub(":[0-9]+$", "", args.world), not args.no_state)
    before = sum(known.values())
    most_steps = min(args.steps or np.inf, args.until - before if args.until else np.inf)

    numbers = itertools.count(max(known, default=-1) + 1)
    steps = 0
    outside = 0
    cut = 0
    returns: list[float] = []
    successes: list[float] = []
    with progress(desc="episodes", total=args.episodes) as bar:
        while steps < most_steps and len(returns) != args.episodes:
            number = next(numbers)
            recording = Recording(world, seed_of(number, args), args)
            recording.play(policy)
            tape = recording.tape()
            if args.dataset:
                collected.write_tape(Path(args.dataset, f"episode_{number:06d}.npz"), tape)
            steps += len(tape["actions"])
            outside += recording.count_outside()
            cut += not recording.has_ended
            returns.append(float(tape["reward"].sum()))
            successes.append(float(np.fmax.reduce(tape["success"])))
            bar.update()

    if np.isfinite(successes).any():  # some environments mention success only when there is one
        successes = np.nan_to_num(successes).tolist()
    scores = {"return": returns, "success": successes}
    result = {name: float(np.mean(own)) for name, own in scores.items() if np.isfinite(own).any()}
    say(f"{len(returns)} episodes, {steps:,} steps" + "".join(f", mean {k} {v:.4g}" for k, v in result.items()))
    if cut and not args.max_steps:
        say(f"{cut} episodes had not ended after {recording.longest:,} steps, and were cut there; see --max_steps")
    share_outside = outside / max(steps, 1)
    known_range = f"those of {args.world}, which took the nearest that it has"
    for warning in outside_warnings(args.policy, share_outside, known_range):
        say(f"WARNING: {warning}")
    if args.dataset:
        say(f"{args.dataset} has {len(known) + len(returns)} episodes, {before + steps:,} steps")
    if args.json:
        counts = {"episodes": len(returns), "steps": steps, "dataset_steps": before + steps if args.dataset else None}
        by_episode = {f"{name}_by_episode": scores[name] for name in result}
        write_scores(Path(args.json), result | counts | {"cut": cut, "share_outside": share_outside} | by_episode)


if __name__ == "__main__":
    run_main(main)
