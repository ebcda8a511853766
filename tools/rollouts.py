"""Policies' rollouts from held-out starts, in a world model and in the true world, and the table of their scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats

from sources import Environment, discrete
from support import metrics, policies, video
from support.errors import printable, require
from support.logger import say
from support.margins import student_95
from support.policies import Policy, Question
from tools.starts import Start, reset_to
from train_ctrlworld import WorldModel

Judge = Callable[[Question], Any]  # a user's function: whether a frame shows a success


class Outcome(NamedTuple):
    """What is known in one frame of an episode. NaN stands for a reward or a success that is not."""

    frames: np.ndarray  # (V, 3, H, W) uint8
    state: np.ndarray | None
    reward: float = math.nan
    success: float = math.nan  # a probability


@dataclass
class Rollout:
    instruction: str
    outcomes: list[Outcome]  # from the start on
    actions: list[np.ndarray] = field(default_factory=list)

    @property
    def succeeded(self) -> float:
        """1 if any frame after the start shows a success."""
        chances = np.array([outcome.success for outcome in self.outcomes[1:]])
        return math.nan if np.isnan(chances).all() else float((chances > 0.5).any())

    @property
    def total_reward(self) -> float:
        return float(sum(outcome.reward for outcome in self.outcomes[1:]))


class Imagined:
    """A batch of episodes in the model."""

    def __init__(self, model: WorldModel, starts: list[Start], instructions: list[str], seed: int) -> None:
        self.model = model
        reset_to(model, starts, instructions, seed)
        states = model.state
        rows = [None] * len(starts) if states is None else states.cpu().numpy()
        self.first = [Outcome(start.frames(0), state) for start, state in zip(starts, rows)]

    def step(self, actions: np.ndarray) -> list[list[Outcome]]:
        frames = self.model.step(torch.from_numpy(actions)).cpu().numpy()
        count, length = frames.shape[:2]
        factor = length * self.model.actions_per_latent // actions.shape[1]  # frames in a latent
        known = {name: value.cpu().numpy().repeat(factor, 1) for name, value in self.model.outcomes.items()}
        unknown = np.full((count, length), math.nan)
        states = known.get("state", np.full((count, length), None))
        columns = frames, states, known.get("reward", unknown) / factor, known.get("success", unknown)
        return [[Outcome(*values) for values in zip(*episode)] for episode in zip(*columns)]


class Simulated:
    """The same batch in the true world, which shows it at the model's size and rate."""

    def __init__(self, starts: list[Start], instructions: list[str]) -> None:
        self.cache = starts[0].window.cache
        self.world: Environment = self.cache.source
        self.instructions = instructions
        states = [
            self.world.state_at(s.window.fact("item"), s.window.start * self.cache.stride, s.state) for s in starts
        ]
        self.simulators = [self.world.simulator(state) for state in states]
        self.first = [self.outcome([state], instruction) for state, instruction in zip(states, instructions)]

    def outcome(self, states: list[Any], instruction: str) -> Outcome:
        """Of the frame that these steps lead to."""
        height, width = self.cache.size
        frames = self.world.render(states[-1], height, width, self.cache.args.fit)
        vector = self.world.observe(states[-1])
        reward = sum(map(self.world.reward, states))
        success = np.fmax.reduce([self.world.success(state, instruction) for state in states])
        return Outcome(frames, vector if len(vector) else None, reward, success)

    def step(self, actions: np.ndarray) -> list[list[Outcome]]:
        blocks = actions.reshape(len(actions), -1, self.cache.stride, actions.shape[2])
        return [
            [self.outcome([simulator(action) for action in block], instruction) for block in own]
            for simulator, instruction, own in zip(self.simulators, self.instructions, blocks)
        ]


class Recorded(Policy):
    """The data's own policy: what was done from each start, and after its end the last of that."""

    def begin(self, starts: list[Start]) -> None:
        self.actions = [start.actions() for start in starts]

    def act(self, questions: list[Question]) -> list[Any]:
        answers = [self.actions[question.episode] for question in questions]
        for question, actions in zip(questions, answers):
            self.actions[question.episode] = actions[-1:]
        return answers


class Random(Policy):
    """A new action for each frame, drawn evenly from the range of the training data, or from its choices."""

    def __init__(self, model: WorldModel, embodiment: str, seed: int) -> None:
        self.embodiment = model.embodiments[embodiment]
        self.rng = np.random.default_rng(seed)

    def act(self, questions: list[Question]) -> list[Any]:
        if "choices" in self.embodiment:
            return list(self.rng.choice(self.embodiment["choices"], len(questions)))
        return [self.rng.uniform(self.embodiment["low"], self.embodiment["high"]) for _ in questions]


def whole_frames(answer: Any, model: WorldModel) -> list[np.ndarray]:
    """A policy's actions, with the last one held until a frame is complete."""
    actions = policies.checked(answer, model.action_dim)
    choices = model.action_choices
    is_known = not choices or discrete.are_among([actions], np.array(choices, np.float32))
    require(is_known, f"this model's actions are discrete, so the policy must choose from {choices}")
    missing = -len(actions) % model.actions_per_latent
    return [*actions, *[actions[-1]] * missing]


@dataclass
class Trial:
    """What every policy is given alike."""

    model: WorldModel
    starts: list[Start]
    frames: int
    batch_size: int = 64
    seed: int = 0
    instruction: str | None = None  # in place of each episode's own
    judge: Judge | None = None

    @property
    def has_true_world(self) -> bool:
        return all(isinstance(start.window.cache.source, Environment) for start in self.starts)

    def run(self, policy: Policy, in_true_world: bool) -> list[Rollout]:
        size = 1 if policy.one_at_a_time else self.batch_size
        rollouts: list[Rollout] = []
        while len(rollouts) < len(self.starts):
            starts = self.starts[len(rollouts) :][:size]
            starts = [start for start in starts if start.window.cache is starts[0].window.cache]
            words = [start.instruction if self.instruction is None else self.instruction for start in starts]
            seed = self.seed * len(self.starts) + len(rollouts)
            world = Simulated(starts, words) if in_true_world else Imagined(self.model, starts, words, seed)
            if isinstance(policy, Recorded):
                policy.begin(starts)
            rollouts += self.roll_out(policy, world, words)
        if self.judge:
            for rollout in rollouts:
                if not in_true_world or math.isnan(rollout.succeeded):  # the true world's own word comes first
                    rollout.outcomes = [self.judged(self.judge, each, rollout.instruction) for each in rollout.outcomes]
        return rollouts

    def roll_out(self, policy: Policy, world: Imagined | Simulated, instructions: list[str]) -> list[Rollout]:
        """Each episode has its queue of actions, and the policy is asked when that is empty."""
        rollouts = [Rollout(words, [first]) for words, first in zip(instructions, world.first)]
        queues: list[list[np.ndarray]] = [[] for _ in rollouts]
        policy.reset(len(rollouts))
        while (missing := self.frames + 1 - len(rollouts[0].outcomes)) > 0:
            questions = []
            for episode, rollout in enumerate(rollouts):
                if not queues[episode]:
                    now = rollout.outcomes[-1]
                    questions.append(Question(episode, now.frames, rollout.instruction, now.state))
            for question, answer in zip(questions, policy.act(questions) if questions else []):
                queues[question.episode] = whole_frames(answer, self.model)

            count = min(missing * self.model.actions_per_latent, *map(len, queues))
            actions = np.array([queue[:count] for queue in queues], np.float32)
            queues = [queue[count:] for queue in queues]
            for rollout, own_actions, outcomes in zip(rollouts, actions, world.step(actions)):
                rollout.outcomes += outcomes[:missing]
                rollout.actions += list(own_actions[: count * min(missing, len(outcomes)) // len(outcomes)])
        return rollouts

    @staticmethod
    def judged(judge: Judge, outcome: Outcome, instruction: str) -> Outcome:
        answer = judge(Question(0, outcome.frames, instruction, outcome.state))
        verdict = np.asarray(answer)
        is_chance = verdict.size == 1 and verdict.dtype.kind in "biuf" and 0 <= verdict.item() <= 1
        require(is_chance, f"--success must return a bool or a probability, not {answer!r:.80}")
        return outcome._replace(success=float(verdict.item()))


def film(path: Path, rollouts: list[Rollout], fps: float) -> None:
    """A rollout in the model, perhaps below the same in the true world."""
    clips = [np.stack([outcome.frames for outcome in rollout.outcomes]) for rollout in rollouts]
    frames = np.concatenate([video.side_by_side(np.moveaxis(clip, 2, -1)) for clip in clips], 1)
    video.write_mp4(path, video.labelled(frames, [["the true world"], ["the model"]][-len(clips) :]), fps)
    say(str(path))


# ------------------------------------------------------------------------------------------------------------ scores


def scores_of(rollouts: list[Rollout], prefix: str = "") -> dict[str, Any]:
    """Success and return, as far as they are known: each one's mean, its 95% interval, and its value by episode."""
    scores: dict[str, Any] = {}
    columns = {"success": [each.succeeded for each in rollouts], "return": [each.total_reward for each in rollouts]}
    for name, column in columns.items():
        values = np.array(column)[np.isfinite(column)]
        if len(values):
            mean = float(values.mean())
            half = student_95(len(values) - 1) * float(stats.sem(values)) if len(values) > 1 else math.nan
            interval = metrics.wilson(mean, len(values)) if name == "success" else (mean - half, mean + half)
            scores[prefix + name] = mean
            scores[f"{prefix}{name}_interval"] = list(interval)
            scores[f"{prefix}{name}_by_episode"] = column
    return scores


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, with ties sharing their mean rank. NaN if either side is all one value."""
    return float(stats.spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else math.nan


def agreement(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the model with the true world, over these policies: by success, or else by return."""
    for name in ("success", "return"):
        if len(rows) > 1 and all(name in row and f"true_{name}" in row for row in rows):
            imagined = np.array([row[name] for row in rows])
            true = np.array([row[f"true_{name}"] for row in rows])
            gap = float(np.abs(imagined - true).mean())
            return {"compared": name, "rank_correlation": rank_correlation(imagined, true), "mean_gap": gap}
    return {}


def table(rows: list[dict[str, Any]]) -> str:
    titles = {"success": "imagined success", "true_success": "true success"}
    titles |= {"return": "imagined return", "true_return": "true return"}
    titles = {name: title for name, title in titles.items() if any(name in row for row in rows)}

    def cell(row: dict[str, Any], name: str) -> str:
        if name not in row:
            return "failed" if "error" in row else ""
        low, high = row[f"{name}_interval"]
        if name.endswith("success"):
            return f"{row[name]:4.0%} ({abs(low):.0%} to {high:.0%})"
        return f"{row[name]:.3g} ({low:.3g} to {high:.3g})"

    lines = [["policy", *titles.values()]]
    lines += [[printable(row["policy"]), *(cell(row, name) for name in titles)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
