"""Score policies inside a world model, from the same held-out initial states, and film them.

bash run.sh policy A.py:act B.py:act random recorded [RUN]

A policy is FILE.py:NAME, a LeRobot policy's folder, agent:FOLDER from `run.sh agent`, `random` or `recorded`.
FILE.py:NAME:ARGUMENT is the policy that NAME(ARGUMENT) returns, so that one function can load many checkpoints.
`act(frames, instruction)` gets uint8 frames (V, 3, H, W) and returns raw actions: (n, A), or (A,) to hold for a frame.
It may also ask for `state` and `recorded`, and may be an object with `reset`. See docs/policies.md.
"""

import itertools
import math
import signal
import sys
import traceback
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import data
from parts.robots.embodiments import Embodiment
from parts.trials import lerobot_export
from parts.trials.actor import AgentPolicy
from parts.trials.rollouts import Random, Recorded, Rollout, Trial, film, usual_frames
from parts.trials.scores import agreement, outside_warnings, pairs_of, require_free, row_of, say_scores, write_scores
from parts.trials.self_test import self_test
from parts.trials.starts import (
    add_model_flags,
    later_starts,
    open_for_one_robot,
    open_with_starts_in,
    results_folder,
    training_episodes,
)
from support import flags, policies
from support.errors import InputError, first_line, printable, require, run_main
from support.launch.cluster import stop_signals
from support.logger import say, some_of
from support.policies.lerobot_policy import Camera, is_lerobot
from support.storage.files import make_folder, require_new, slug, to_json, without_paths, write_text
from support.storage.store import read_note
from tools.report.policies import PAGE, Film, film_of, policies_page

BUILT_IN = ("random", "recorded")
FILM_BYTES = 2 << 30  # of a policy's frames, which wait in memory to be filmed
OWNERS = ".policies.json"  # in the videos' folder: which policy each name there belongs to


def is_policy(word: str) -> bool:
    return word in BUILT_IN or word.startswith("agent:") or ".py:" in word or is_lerobot(word)


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__, "run.sh policy")
    parser.add_argument("policies", nargs="+", metavar="POLICY", help="the policies to score")
    add_model_flags(parser)
    parser.add_argument(
        "--starts", type=flags.source, help="take initial states from this dataset, and not held-out episodes"
    )
    parser.add_argument(
        "--episodes", type=flags.integer(1), help="episodes to take initial states from; by default up to 64"
    )
    parser.add_argument(
        "--starts_per_episode",
        type=flags.integer(1),
        default=1,
        help="initial states, spread over an episode's first half",
    )
    parser.add_argument("--frames", type=flags.integer(1), help="frames in a rollout; by default the longest episode's")
    parser.add_argument("--novelty_limit", type=flags.real(), default=1.0, help="has no effect")
    parser.add_argument("--embodiment", help="which robot, if the model has several; by default its first")
    parser.add_argument("--instruction", help="the instruction to use, in place of each episode's own")
    parser.add_argument("--success", help="FILE.py:FUNCTION that judges each frame, in place of the model")
    parser.add_argument(
        "--true_world", action=flags.Switch, default=True, help="also run in the simulator, if the data have one"
    )
    parser.add_argument("--policy_python", help="the Python to run the policies in, if they need other packages")
    parser.add_argument("--batch_size", type=flags.integer(1), default=64, help="episodes at once")
    parser.add_argument("--seed", type=flags.integer(), default=0, help="seeds the model's noise, and `random`")
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write the scores there, or print them")
    parser.add_argument("--videos", type=flags.integer(), help="videos of each policy; by default one for each rollout")
    parser.add_argument(
        "--out", type=flags.path, help="folder for the page and its videos; by default policy/ in the run"
    )
    parser.add_argument(
        "--save_dataset",
        type=flags.path,
        help="a new folder for a LeRobot v3 dataset, imagined from the training episodes' first frames",
    )
    parser.add_argument("--only_successes", action=flags.Switch, help="save only the episodes that succeed")
    args = parser.parse_intermixed_args()
    if len(args.policies) > 1 and not is_policy(args.policies[-1]):
        args.run = args.policies.pop()
    if args.json not in (None, "-"):
        require_free(Path(args.json))
    require(args.frames or not args.starts, "--starts needs --frames: how many frames a policy has to do the task in")
    if args.save_dataset:
        require(not args.starts, "--save_dataset imagines from training episodes: leave out --starts")
        require_new(Path(args.save_dataset))
    return args


def open_policy(spec: str, trial: Trial, args: Namespace) -> policies.Policy:
    if spec == "random":
        return Random(trial.model, trial.starts[0].embodiment, args.seed)
    if spec == "recorded":
        return Recorded()
    if spec.startswith("agent:"):
        agent = AgentPolicy.load(Path(spec.removeprefix("agent:")), trial.model.trained)
        require(
            agent.robot.name == trial.starts[0].embodiment, f"{spec} was trained for another robot, {agent.robot.name}"
        )
        return agent
    model = trial.model
    cameras = [
        Camera(name, size, model.trained.args.fit) for name, size in zip(model.cameras, trial.starts[0].camera_sizes)
    ]
    return policies.load(spec, cameras, model.actions_per_latent, args.policy_python)


def video_names(specs: list[str], folder: Path) -> list[str]:
    """A function's name or argument, or more of its path if another policy has that, now or in an earlier command."""
    owners = read_note(folder / OWNERS)
    shorts = [slug(Path(spec.rpartition(":")[2]).stem) for spec in specs]
    names: list[str] = []
    for spec, short in zip(specs, shorts):
        file = spec.partition(":")[0] if ".py:" in spec else spec.rpartition(":")[0]
        owner = spec if spec in BUILT_IN else flags.function(spec.removeprefix("agent:"))
        if ":" in spec.partition(".py:")[2]:  # checkpoints of one name are told apart by their folders
            file = str(Path(spec.rpartition(":")[2]).parent)
        longer = f"{slug(Path(file or spec).stem)}-{short}"
        numbered = (f"{longer}-{number}" for number in itertools.count(2))
        candidates = itertools.chain([short] if shorts.count(short) == 1 else [], [longer], numbered)
        name = next(name for name in candidates if owners.get(name.lower(), owner) == owner and name not in names)
        owners[name.lower()] = owner
        names.append(name)
    write_text(folder / OWNERS, to_json(owners))
    return names


def check_range(spec: str, rollouts: list[Rollout], embodiment: Embodiment) -> dict[str, Any]:
    """Of a policy's actions, those that the model has never seen the like of, as when they are in other units."""
    actions = np.array([action for rollout in rollouts for action in rollout.actions])
    share = data.share_outside(actions, embodiment["low"], embodiment["high"])
    low, high = np.array([embodiment["low"], embodiment["high"]])
    shares = [
        data.share_outside(column[:, None], *ends) for column, *ends in zip(actions.T, low[:, None], high[:, None])
    ]
    worst = int(np.argmax(shares))
    names = embodiment.get("action_names") or [f"action {place}" for place in range(len(low))]
    ranges = f"{printable(names[worst])} ranges from {actions[:, worst].min():.3g} to {actions[:, worst].max():.3g}"
    ranges += f", and in the data from {low[worst]:.3g} to {high[worst]:.3g}"
    if others := [printable(name) for place, name in enumerate(names) if shares[place] > 0.05 and place != worst]:
        ranges += f". Also outside: {some_of(others, 4)}"
    warnings = outside_warnings(spec, share, f"those that the model knows, so its scores mean little. {ranges}")
    return {"share_outside": share, "warnings": warnings}


def score(
    spec: str, policy: policies.Policy, trial: Trial, args: Namespace
) -> tuple[dict[str, Any], list[list[Rollout]]]:
    """One row of the table, and the rollouts of each of its videos."""
    imagined = trial.run(policy, in_true_world=False, filmed=args.videos)
    true = trial.run(policy, in_true_world=True, filmed=args.videos) if args.true_world and trial.has_true_world else []
    row = row_of(spec, trial, imagined, true)
    row |= check_range(spec, imagined, trial.model.robot.embodiment)
    return row, [[*true[index : index + 1], rollout] for index, rollout in enumerate(imagined[: args.videos])]


def note_of(spec: str, rollout: Rollout, embodiment: Embodiment) -> dict[str, Any]:
    """Where a saved episode came from, and in which of its rows the model is not to be trusted."""
    stride = rollout.start.window.cache.stride
    unsure = []
    for row, action in enumerate(rollout.actions):
        is_undecided = 0.1 < rollout.outcomes[row // stride + 1].success < 0.9
        if is_undecided or data.share_outside(action[None], embodiment["low"], embodiment["high"]):
            unsure.append(row)
    success = None if math.isnan(rollout.succeeded) else bool(rollout.succeeded)
    return {"start": rollout.start.name, "policy": without_paths(spec), "success": success, "unsure_rows": unsure}


def save_dataset(opened: dict[str, policies.Policy], trial: Trial, checkpoint: Path, args: Namespace) -> None:
    """From training starts: a policy that learned from held-out ones could never be ranked on them."""
    first = trial.starts[0]
    trial = replace(trial, starts=training_episodes(checkpoint, [first], args.episodes or 64))
    kept = []
    notes = []
    for spec, policy in opened.items():
        for rollout in trial.run(policy, in_true_world=False):
            if rollout.succeeded == 1 or not args.only_successes:
                kept.append(rollout)
                notes.append(note_of(spec, rollout, trial.model.robot.embodiment))
    if kept:
        source = first.window.cache.source
        lerobot_export.write(Path(args.save_dataset), kept, notes, source, first.window.fact("embodiment"))
    tried = len(opened) * len(trial.starts)
    where = f" in {args.save_dataset}" if kept else ""
    say(f"of {tried} episodes imagined from the training episodes' first frames, {len(kept)} are saved{where}")


class Stopped(KeyboardInterrupt):
    """By a signal, whose number it holds."""


def stop(number: int, frame: Any) -> None:
    raise Stopped(number)


def score_all(args: Namespace, result: dict[str, Any]) -> list[str]:
    """`result` and --json get each policy's scores as soon as it has them. Returns what has failed."""
    judge = policies.with_options(policies.named_in_file(args.success), "--success") if args.success else None
    open_starts = partial(open_with_starts_in, args.starts) if args.starts else open_for_one_robot
    checkpoint, model, starts = open_starts(args, args.episodes or 64)
    frames = args.frames or usual_frames(starts)
    starts = [later for start in starts for later in later_starts(start, args.starts_per_episode)]
    trial = Trial(model, starts, frames, args.batch_size, args.seed, args.instruction, judge)
    trial.true_until_end = not args.frames
    opened = [open_policy(spec, trial, args) for spec in args.policies]
    has_success = judge or "success" in model.robot.predicts
    require(has_success or not args.only_successes, "--only_successes needs --success: this model predicts none")
    folder = Path(args.out or results_folder(checkpoint, "policy"))
    make_folder(folder, "--out")
    names = video_names(args.policies, folder)
    cache = starts[0].window.cache
    height, width = model.size
    frame_rate = cache.source.fps / cache.stride
    rate = f"at {frame_rate:.3g} Hz, and act at {cache.source.fps:.3g} Hz"
    say(f"policies see {height} × {width} px frames {rate}. Cameras: {printable(', '.join(model.cameras))}")
    if args.videos is None:
        args.videos = max(1, FILM_BYTES // (2 * frames * starts[0].frames(0).nbytes))

    about = {"model": str(checkpoint), "frames": frames, "starts": [start.name for start in starts]}
    about |= {"novelty_limit": args.novelty_limit, "starts_from": args.starts}
    about["chosen_on_held_out"] = [] if args.starts else model.trained.chosen_on_held_out
    about |= self_test(trial, checkpoint, args)
    rows: list[dict[str, Any]] = []
    films: dict[str, list[Film]] = {}
    failures = []
    for spec, name, policy in zip(args.policies, names, opened):
        try:
            row, videos = score(spec, policy, trial, args)
        except (Exception, SystemExit) as error:  # the other policies' scores still count
            if not isinstance(error, InputError):
                traceback.print_exc()
            row = {"policy": spec, "error": first_line(error)}
            videos = []
            failures.append(f"{spec} failed: {row['error']}")
        about["warnings"] += row.pop("warnings", [])
        rows.append(row)
        result |= about | {"policies": rows} | agreement(scored_in(rows))
        result["pairs"] = pairs_of(scored_in(rows), [start.window.key for start in starts])
        try:
            if args.json not in (None, "-") and scored_in(rows):
                write_scores(Path(args.json), result)
            for index, rollouts in enumerate(videos):
                file = folder / f"{name}_{index}.mp4"
                film(file, rollouts, frame_rate)
                films.setdefault(spec, []).append(film_of(file, rollouts[-1].outcomes[-1].frames))
            if scored_in(rows):
                write_text(folder / PAGE, policies_page(result, films))
                result["page"] = str(folder / PAGE)
        except (InputError, OSError) as error:
            failures.append(f"the files of {spec} were not all written: {first_line(error)}")
    if args.save_dataset and scored_in(rows):
        try:
            working = {row["policy"]: policy for policy, row in zip(opened, rows) if "error" not in row}
            save_dataset(working, trial, checkpoint, args)
        except OSError as error:
            failures.append(f"--save_dataset {args.save_dataset} was not written: {first_line(error)}")
    return failures


def scored_in(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in rows if "error" not in row]


def main() -> int:
    args = parse_args()
    for number in stop_signals():
        signal.signal(number, stop)
    result: dict[str, Any] = {}
    output = sys.stdout
    with redirect_stdout(sys.stderr) if args.json == "-" else nullcontext():
        try:
            failures = score_all(args, result)
        except Stopped as stopped:
            return 128 + stopped.args[0]
        finally:  # however it ends, as when a policy hangs
            if scored_in(result.get("policies", [])):
                say_scores(result)
            if "page" in result:
                say(f"to see where each policy fails, open {result['page']}")
            if args.json == "-" and result:
                print(to_json(result), file=output)
    require(not failures, "; ".join(failures))
    return 0


if __name__ == "__main__":
    run_main(main)
