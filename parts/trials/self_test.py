"""Before policies are ranked: can the model tell a success from a failure, in the user's own held-out episodes?"""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from parts.ctrlworld import success
from parts.ctrlworld.conditioning import roles_of
from parts.ctrlworld.objects import FAR, positions
from parts.trials.rollouts import Outcome, Random, Recorded, Trial, usual_frames, verdict_of
from parts.trials.starts import Start, held_out_starts, require_recordings, spread
from support.errors import InputError, first_line

EPISODES = 64
MOST_WRONG = 0.25  # of the episodes in a check, before it warns
# What is wrong if more are, and what to record
ADVICE = {
    "successes": "the model fails to replay successes, so it will underrate good policies. Record more demonstrations",
    "failures": "the model replays failures as successes. Record and label more episodes in which the task fails",
    "swapped": "actions that were meant for another scene succeed, so a policy that does not look may score well. "
    "Record episodes in which the robot misses, and vary the objects' initial positions",
}


@dataclass
class Swapped(Start):
    """A first frame, whose recording is another episode's."""

    lender: Start

    def actions(self) -> np.ndarray:
        return self.lender.actions()


def label_of(start: Start, trial: Trial) -> bool | None:
    """Whether the recorded episode succeeded, if that is known."""
    window = start.window
    rows = range(window.start + 1, window.end)
    if trial.judge:
        states = window.cache.state(window.episode)
        has_state = trial.model.robot.state_dim
        outcomes = (Outcome(start.frames(row - window.start), states[row] if has_state else None) for row in rows)
        return any(verdict_of(trial.judge, outcome, start.instruction) > 0.5 for outcome in outcomes)
    if labels := trial.model.robot.labels:
        return labels.held_out.get(success.key_of(window))
    recorded = window.cache.success(window.episode)[rows]
    return bool((recorded > 0.5).any()) if np.isfinite(recorded).any() else None


def frames_to_success(trial: Trial, starts: list[Start]) -> np.ndarray:
    """In the model, under each start's recorded actions. It is infinite if they end first."""
    trial = replace(trial, starts=starts)
    stride = starts[0].window.cache.stride if starts else 1
    times = []
    for rollout in trial.run(Recorded(), in_true_world=False, is_watched=bool(trial.judge), filmed=0):
        outcomes = rollout.outcomes[1 : 1 + len(rollout.start.actions()) // stride]
        times.append(next((time for time, each in enumerate(outcomes, 1) if each.success > 0.5), math.inf))
    return np.array(times)


def swaps(trial: Trial, starts: list[Start]) -> list[Start]:
    """Each start, with the actions of the episode whose objects, or else whose latents, differ from its own most."""
    robot = trial.model.robot
    latents = robot.encode(np.stack([start.frames(0) for start in starts]))[:, 0].float().cpu().numpy()
    least = 0.0
    places = latents.reshape(len(latents), -1)
    if roles := roles_of(robot.embodiment, robot.trained.shape):
        places = positions(latents)[:, np.array(roles["moved"])[: len(robot.cameras)]].mean(1)
        least = FAR / 2
    swapped: list[Start] = []
    for start, place in zip(starts, places):
        gaps = np.linalg.norm(places - place, axis=1)
        if gaps.max() > least:
            swapped.append(Swapped(start.window, start.embodiment, starts[gaps.argmax()]))
    return swapped


def check_successes(trial: Trial, frames: int) -> dict[str, Any]:
    """The trial starts from held-out episodes. Policies will be given so many `frames`."""
    labels = [label_of(start, trial) for start in trial.starts]
    times = frames_to_success(trial, trial.starts)
    is_failure = np.array([label is False for label in labels])
    successes = [start for start, label in zip(trial.starts, labels) if label is not False]
    swapped = frames_to_success(trial, swaps(trial, successes) if successes else [])
    is_right = {
        "successes": np.isfinite(times[~is_failure]),
        "failures": np.isinf(times[is_failure]),
        "swapped": np.isinf(swapped),
    }
    counts = {name: [int(own.sum()), len(own)] for name, own in is_right.items()}
    names = {
        "successes": "held-out successes succeed when replayed",
        "failures": "failures fail",
        "swapped": "fail, as they should, with another episode's actions",
    }
    if None in labels:
        names["successes"] = "held-out episodes that are not labelled as failures succeed when replayed"
    text = ", ".join(f"{right} of {count} {names[name]}" for name, (right, count) in counts.items() if count)
    if not is_failure.any():
        text += ". There is no recorded failure to test"
    warnings = [ADVICE[name] for name, (right, count) in counts.items() if count - right > MOST_WRONG * count]
    if np.isfinite(times).any() and (usual := np.median(times[np.isfinite(times)])) > frames:
        warnings.append(f"a success takes about {usual:.0f} frames, and policies have {frames}: raise --frames")
    return {"self_test": counts | {"text": f"self-test: {text}"}, "warnings": warnings}


def check_rewards(trial: Trial) -> dict[str, Any]:
    """Where there are rewards, and no successes."""
    returns = []
    for policy in Recorded(), Random(trial.model, trial.starts[0].embodiment, trial.seed):
        rollouts = trial.run(policy, in_true_world=False, is_watched=False, filmed=0)
        returns.append(np.mean([rollout.total_reward for rollout in rollouts]))
    recorded, random = returns
    text = f"self-test: held-out episodes return {recorded:.3g} when replayed, and {random:.3g} with random actions"
    warnings = ["random actions do as well as recorded ones, so a ranking may mean nothing"]
    return {"self_test": {"text": text}, "warnings": warnings if random >= recorded else []}


def self_test(trial: Trial, checkpoint: Path, args: Namespace) -> dict[str, Any]:
    """The "self_test", and "warnings" against believing a ranking. It is the same for all policies and starts."""
    model = trial.model
    result: dict[str, Any] = {"warnings": []}
    has_success = trial.judge or "success" in model.robot.predicts
    if has_success or "reward" in model.robot.predicts:
        try:
            starts = held_out_starts(checkpoint, model.size, EPISODES, args.data, args.cache, model.robot.name)
            require_recordings(starts, "it")
        except InputError as error:
            result["warnings"].append(f"the model has not been tested, since {first_line(error)}")
        else:
            own = replace(trial, starts=spread(starts, EPISODES), frames=usual_frames(starts), instruction=None)
            result = check_successes(own, trial.frames) if has_success else check_rewards(own)
    if model.trained.loses_to_copying:
        result["warnings"].append("this model predicts worse than copying the last frame: train it on more episodes")
    return result
