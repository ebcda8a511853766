"""Score policies inside a world model, from the same held-out starts, and film them.

bash run.sh policy A.py:act B.py:act random recorded [RUN]

A policy is FILE.py:NAME, a LeRobot policy's folder, agent:FILE from `run.sh agent`, `random` or `recorded`.
`act(frames, instruction)` gets uint8 frames (V, 3, H, W) and returns raw actions: (n, A), or (A,) to hold for a frame.
It may also ask for `state` and `recorded`, and may be an object with `reset`. See docs/policies.md.
"""

import itertools
import sys
import traceback
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import data
from sources.embodiments import Embodiment
from support import flags, policies
from support.errors import InputError, first_line, require, run_main
from support.files import make_folder, require_new, slug, to_json, write_text
from support.logger import say
from support.store import read_note
from tools import lerobot_export
from tools.agent import AgentPolicy
from tools.rollouts import Random, Recorded, Rollout, Trial, film
from tools.scores import agreement, doubts, row_of, say_scores
from tools.starts import add_model_flags, later_starts, open_for_one_robot, results_folder, training_episodes

BUILT_IN = ("random", "recorded")
OWNERS = ".policies.json"  # in the videos' folder: which policy each name there belongs to


def is_policy(word: str) -> bool:
    return word in BUILT_IN or word.startswith("agent:") or ".py:" in word or policies.is_lerobot(word)


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__, "run.sh policy")
    parser.add_argument("policies", nargs="+", metavar="POLICY", help="one or more")
    add_model_flags(parser)
    parser.add_argument("--episodes", type=flags.integer(1), help="held-out ones; by default up to 64")
    parser.add_argument("--starts_per_episode", type=flags.integer(1), default=1, help="spread over its first half")
    parser.add_argument("--frames", type=flags.integer(1), help="by default the longest episode's, from 32 to 200")
    parser.add_argument("--novelty_limit", type=flags.real(), default=1.0, help="past it, all is unknown; 0 has none")
    parser.add_argument("--embodiment", help="of a model that has several; by default its first")
    parser.add_argument("--instruction", help="in place of each episode's own")
    parser.add_argument("--success", help="FILE.py:FUNCTION that judges each frame, in place of the model")
    parser.add_argument("--true_world", action=flags.Switch, default=True, help="also run in it, if it can be stepped")
    parser.add_argument("--policy_python", help="the Python to run the policies in, if they need other packages")
    parser.add_argument("--batch_size", type=flags.integer(1), default=64, help="episodes at once")
    parser.add_argument("--seed", type=flags.integer(), default=0, help="of the model's noise, and of `random`")
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write the scores there, or print them")
    parser.add_argument("--videos", type=flags.integer(), help="for each policy; by default --episodes, or else 4")
    parser.add_argument("--out", type=flags.path, help="folder for the videos; by default policy/ in the run")
    parser.add_argument(
        "--save_dataset",
        type=flags.path,
        help="a new folder for episodes that are imagined from training starts, as LeRobot v3",
    )
    parser.add_argument("--only_successes", action=flags.Switch, help="save only the episodes that succeed")
    args = parser.parse_intermixed_args()
    if len(args.policies) > 1 and not is_policy(args.policies[-1]):
        args.run = args.policies.pop()
    if args.videos is None:
        args.videos = args.episodes or 4
    if args.json not in (None, "-"):
        is_free = Path(args.json).parent.is_dir() and not (Path(args.json).is_dir() or args.json.endswith(".pt"))
        require(is_free, f"--json {args.json} cannot be written: give a .json file in a folder that exists")
    if args.save_dataset:
        require_new(Path(args.save_dataset))
    return args


def open_policy(spec: str, trial: Trial, args: Namespace) -> policies.Policy:
    if spec == "random":
        return Random(trial.model, trial.starts[0].embodiment, args.seed)
    if spec == "recorded":
        return Recorded()
    if spec.startswith("agent:"):
        agent = AgentPolicy.load(Path(spec.removeprefix("agent:")), trial.model)
        require(agent.name == trial.starts[0].embodiment, f"{spec} was trained for another robot, {agent.name}")
        return agent
    return policies.load(spec, trial.model.cameras, trial.model.actions_per_latent, args.policy_python)


def video_names(specs: list[str], folder: Path) -> list[str]:
    """A function's name, or more of its path if another policy has that, in this command or an earlier one."""
    owners = read_note(folder / OWNERS)
    shorts = [slug(Path(spec.rpartition(":")[2]).stem) for spec in specs]
    names: list[str] = []
    for spec, short in zip(specs, shorts):
        file = spec.rpartition(":")[0]
        owner = spec if spec in BUILT_IN else flags.function(spec.removeprefix("agent:"))
        longer = f"{slug(Path(file or spec).stem)}-{short}"
        numbered = (f"{longer}-{number}" for number in itertools.count(2))
        candidates = itertools.chain([short] if shorts.count(short) == 1 else [], [longer], numbered)
        name = next(name for name in candidates if owners.get(name.lower(), owner) == owner and name not in names)
        owners[name.lower()] = owner
        names.append(name)
    write_text(folder / OWNERS, to_json(owners))
    return names


def share_outside(spec: str, rollouts: list[Rollout], embodiment: Embodiment) -> float:
    """Of a policy's actions, those that the model has never seen the like of, as when they are in other units."""
    actions = np.array([action for rollout in rollouts for action in rollout.actions])
    share = data.share_outside(actions, embodiment["low"], embodiment["high"])
    if share > 0.05:
        low, high = (np.round(embodiment[end], 3).tolist() for end in ("low", "high"))
        say(
            f"WARNING: {share:.0%} of the actions of {spec} are far outside those that the model knows, so its scores "
            f"mean little. They reach {np.abs(actions).max():.3g}, and the data lie in {low} to {high}: check the units"
        )
    return share


def score(spec: str, policy: policies.Policy, trial: Trial, videos: Path, args: Namespace) -> dict[str, Any]:
    """One row of the table. The names of its videos begin with `videos`."""
    imagined = trial.run(policy, in_true_world=False)
    true = trial.run(policy, in_true_world=True) if args.true_world and trial.has_true_world else []
    row = row_of(spec, trial, imagined, true)
    row["share_outside"] = share_outside(spec, imagined, trial.model.embodiments[trial.starts[0].embodiment])
    cache = trial.starts[0].window.cache
    for index, rollout in enumerate(imagined[: args.videos]):
        film(Path(f"{videos}_{index}.mp4"), [*true[index : index + 1], rollout], cache.source.fps / cache.stride)
    return row


def save_dataset(opened: list[policies.Policy], trial: Trial, checkpoint: Path, args: Namespace) -> None:
    """From training starts: a policy that learned from held-out ones could never be ranked on them."""
    first = trial.starts[0]
    trial = replace(trial, starts=training_episodes(checkpoint, [first], args.episodes or 64))
    rollouts = [rollout for policy in opened for rollout in trial.run(policy, in_true_world=False)]
    kept = [rollout for rollout in rollouts if rollout.succeeded == 1 or not args.only_successes]
    cache = first.window.cache
    if kept:
        lerobot_export.write(Path(args.save_dataset), kept, cache.source, cache.stride, first.window.fact("embodiment"))
    say(
        f"{len(kept)} episodes, imagined from training starts, are saved" + (f" in {args.save_dataset}" if kept else "")
    )


def score_all(args: Namespace) -> dict[str, Any]:
    judge = policies.with_options(policies.named_in_file(args.success), "--success") if args.success else None
    checkpoint, model, starts = open_for_one_robot(args, args.episodes or 64)
    frames = args.frames or min(max(32, *(start.window.end - start.window.start - 1 for start in starts)), 200)
    starts = [later for start in starts for later in later_starts(start, args.starts_per_episode)]
    trial = Trial(model, starts, frames, args.batch_size, args.seed, args.instruction, judge, args.novelty_limit)
    opened = [open_policy(spec, trial, args) for spec in args.policies]
    has_success = judge or "success" in model.predicts
    require(has_success or not args.only_successes, "--only_successes needs --success: this model predicts none")
    folder = Path(args.out or results_folder(checkpoint, "policy"))
    make_folder(folder, "--out")

    rows: list[dict[str, Any]] = []
    result: dict[str, Any] = {
        "model": str(checkpoint),
        "frames": frames,
        "starts": [start.name for start in starts],
        "novelty_limit": args.novelty_limit,
        "warnings": doubts(trial),
    }
    try:
        for spec, name, policy in zip(args.policies, video_names(args.policies, folder), opened):
            try:
                rows.append(score(spec, policy, trial, folder / name, args))
            except (Exception, SystemExit) as error:  # the other policies' scores still count
                if not isinstance(error, InputError):
                    traceback.print_exc()
                rows.append({"policy": spec, "error": first_line(error)})
    finally:  # after Ctrl-C too, as when a policy hangs
        scored = [row for row in rows if "error" not in row]
        result |= {"policies": rows} | agreement(scored)
        if scored:
            say_scores(result)
        if args.json not in (None, "-") and scored:
            write_text(Path(args.json), to_json(result, indent=2))
    if args.save_dataset and scored:
        save_dataset([policy for policy, row in zip(opened, rows) if "error" not in row], trial, checkpoint, args)
    return result


def main() -> None:
    args = parse_args()
    with redirect_stdout(sys.stderr) if args.json == "-" else nullcontext():
        result = score_all(args)
    if args.json == "-":
        print(to_json(result))
    failures = [f"{row['policy']} failed: {row['error']}" for row in result["policies"] if "error" in row]
    require(not failures, "; ".join(failures))


if __name__ == "__main__":
    run_main(main)
