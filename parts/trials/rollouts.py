"""Policies' rollouts from held-out starts, in a world model and in the true world."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parts.ctrlworld import Simulator
from parts.robots import discrete
from parts.trials.starts import Start, reset_to
from sources import MOST_STEPS, Environment
from support import policies, video
from support.errors import require
from support.policies import Policy, Question
from support.policies.arrays import as_array

Judge = Callable[[Question], Any]  # a user's function: whether a frame shows a success
LATENTS_AT_ONCE = 16  # which bounds the memory of a long chunk of actions
UNKEPT = np.empty(0, np.uint8)  # the frames of an episode that is not filmed


class Outcome(NamedTuple):
    """What is known in one frame of an episode. NaN stands for a reward or a success that is not."""

    frames: np.ndarray  # (V, 3, H, W) uint8
    state: np.ndarray | None
    reward: float = math.nan
    success: float = math.nan  # a probability
    is_end: bool = False  # whether the episode ends with this frame. Those that follow are left out


@dataclass
class Rollout:
    start: Start
    instruction: str
    outcomes: list[Outcome]  # from the start on
    longest: int  # outcomes after the start, at most
    is_filmed: bool = True  # if not, only its last outcome keeps its frames
    outcomes_a_frame: int = 1  # more, if the true world has shown every step
    actions: list[np.ndarray] = field(default_factory=list)
    verdicts: list[float] = field(default_factory=list)  # a judge's, of each outcome after the start

    @property
    def is_over(self) -> bool:
        return self.outcomes[-1].is_end or len(self.outcomes) > self.longest

    def add(self, outcome: Outcome, actions: np.ndarray) -> None:
        if not self.is_filmed:
            self.outcomes[-1] = self.outcomes[-1]._replace(frames=UNKEPT)
        self.outcomes.append(outcome._replace(frames=outcome.frames.copy()))  # or it would keep its whole batch's
        self.actions += list(actions)

    @property
    def succeeded(self) -> float:
        """1 if any frame after the start shows a success."""
        chances = np.array([outcome.success for outcome in self.outcomes[1:]])
        return math.nan if np.isnan(chances).all() else float((chances > 0.5).any())

    @property
    def seconds_an_outcome(self) -> float:
        cache = self.start.window.cache
        return cache.stride / cache.source.fps / self.outcomes_a_frame

    @property
    def seconds(self) -> float:
        """Until its first success, or else until its end."""
        successes = (place for place, outcome in enumerate(self.outcomes[1:], 1) if outcome.success > 0.5)
        return next(successes, len(self.outcomes) - 1) * self.seconds_an_outcome

    @property
    def total_reward(self) -> float:
        return float(sum(outcome.reward for outcome in self.outcomes[1:]))


class Imagined:
    """A batch of episodes in the model."""

    def __init__(self, model: Simulator, starts: list[Start], draws: bool) -> None:
        """The model has been reset to these starts."""
        self.model = model
        self.stride = model.actions_per_latent  # steps between a policy's looks
        self.draws = draws
        states = model.state
        rows = [None] * len(starts) if states is None else states.cpu().numpy()
        self.first = [Outcome(start.frames(0), state) for start, state in zip(starts, rows)]

    def shown(self, episode: int, now: Outcome) -> np.ndarray:
        return now.frames

    def step(self, actions: np.ndarray) -> list[list[Outcome]]:
        factor = self.model.trained.codec.time_factor  # frames in a latent
        count = len(actions)
        length = factor * actions.shape[1] // self.model.actions_per_latent
        if self.draws:
            frames: Any = self.model.step(actions).cpu().numpy()
        else:
            self.model.step(actions, decode=False)
            frames = [[first.frames] * length for first in self.first]
        known = {name: value.cpu().numpy().repeat(factor, 1) for name, value in self.model.outcomes.items()}
        unknown = np.full((count, length), math.nan)
        states = known.get("state", np.full((count, length), None))
        is_end = known.get("end", unknown) > 0.5
        columns = frames, states, known.get("reward", unknown) / factor, known.get("success", unknown), is_end.tolist()
        return [[Outcome(*values) for values in zip(*episode)] for episode in zip(*columns)]


class Simulated:
    """The same batch in the true world, which shows it at the model's size, and every `stride` steps."""

    def __init__(
        self, world: Environment, starts: list[Start], instructions: list[str], stride: int, side: int = 0
    ) -> None:
        """With a `side`, the policy is shown the cameras' own pictures, which are that long."""
        self.cache = starts[0].window.cache
        self.world = world
        self.instructions = instructions
        self.stride = stride
        self.side = side
        self.states = [
            self.world.state_at(s.window.fact("item"), s.window.start * self.cache.stride, s.state) for s in starts
        ]
        self.simulators = [self.world.simulator(state) for state in self.states]
        self.first = [self.outcome(episode, [state]) for episode, state in enumerate(self.states)]

    def outcome(self, episode: int, states: list[Any]) -> Outcome:
        """Of the frame that these steps lead to. There are none once the episode has ended."""
        now = self.states[episode]
        height, width = self.cache.size
        frames = self.world.render(now, height, width, self.cache.args.fit)
        vector = self.world.observe(now)
        reward = sum(map(self.world.reward, states))
        successes = [self.world.success(state, self.instructions[episode]) for state in states]
        success = np.fmax.reduce(successes, initial=math.nan)
        return Outcome(frames, vector if len(vector) else None, reward, success, is_end=any(self.world.ends(now)))

    def shown(self, episode: int, now: Outcome) -> np.ndarray:
        if not self.side:
            return now.frames
        return self.world.pictures(self.states[episode], self.side).transpose(0, 3, 1, 2)

    def carry_out(self, episode: int, actions: np.ndarray) -> Outcome:
        states = []
        for action in actions:
            if not any(self.world.ends(self.states[episode])):
                self.states[episode] = self.simulators[episode](action)
                states.append(self.states[episode])
        return self.outcome(episode, states)

    def step(self, actions: np.ndarray) -> list[list[Outcome]]:
        blocks = actions.reshape(len(actions), -1, min(self.stride, self.cache.stride), actions.shape[2])
        return [[self.carry_out(episode, block) for block in own] for episode, own in enumerate(blocks)]


class Recorded(Policy):
    """The data's own policy: what was done from each start, and after its end the last of that."""

    def act(self, questions: list[Question]) -> list[Any]:
        return [question.recorded for question in questions]


class Random(Policy):
    """A new action for each frame, drawn evenly from the range of the training data, or from its choices."""

    def __init__(self, model: Simulator, embodiment: str, seed: int) -> None:
        self.embodiment = model.trained.embodiments[embodiment]
        self.rng = np.random.default_rng(seed)

    def act(self, questions: list[Question]) -> list[Any]:
        if "choices" in self.embodiment:
            return list(self.rng.choice(self.embodiment["choices"], len(questions)))
        return [self.rng.uniform(self.embodiment["low"], self.embodiment["high"]) for _ in questions]


def whole_frames(answer: Any, model: Simulator, stride: int) -> list[np.ndarray]:
    """A policy's actions, with the last one held until a frame is complete."""
    actions = policies.checked(answer, model.action_dim)
    choices = model.action_choices
    is_known = not choices or discrete.are_among([actions], np.array(choices, np.float32))
    require(is_known, f"this model's actions are discrete, so the policy must choose from {choices}")
    missing = -len(actions) % stride
    return [*actions, *[actions[-1]] * missing]


@dataclass
class Trial:
    """What every policy is given alike."""

    model: Simulator
    starts: list[Start]
    frames: int  # of an episode, at most
    batch_size: int = 64
    seed: int = 0
    instruction: str | None = None  # in place of each episode's own
    judge: Judge | None = None
    true_world: Environment | None = None  # for data that do not come with theirs
    true_until_end: bool = False  # whether a true episode goes on past `frames`, in a world that will end it

    @property
    def has_true_world(self) -> bool:
        return bool(self.true_world) or all(isinstance(start.window.cache.source, Environment) for start in self.starts)

    @cached_property
    def world_tells_success(self) -> bool:
        """Whether any of its recorded episodes had one."""
        source = self.starts[0].window.cache.source
        return (
            isinstance(source, Environment) and "success" in self.model.trained.embodiments[self.starts[0].embodiment]
        )

    def longest(self, start: Start, true_world: Environment | None) -> int:
        """The frames that an episode may last. The model does not know of a time limit, so it is kept here."""
        cache = start.window.cache
        if true_world and self.true_until_end and true_world.ever_ends:
            return math.ceil(max(true_world.time_limit, MOST_STEPS) / cache.stride)
        if true_world or not cache.source.time_limit:
            return self.frames
        return min(self.frames, max(1, math.ceil(cache.source.time_limit / cache.stride) - start.window.start))

    def run(self, policy: Policy, in_true_world: bool, is_watched: bool = True, filmed: int = -1) -> list[Rollout]:
        """Frames are not drawn unless the policy, the judge or the caller watches them.

        Only the first `filmed` rollouts keep theirs, or by default all.
        """
        rollouts: list[Rollout] = []
        while len(rollouts) < len(self.starts):
            cache = self.starts[len(rollouts)].window.cache
            true_world = (self.true_world or cache.source) if in_true_world else None
            is_alone = policy.one_at_a_time or (true_world and not true_world.can_interleave)
            starts = self.starts[len(rollouts) :][: 1 if is_alone else self.batch_size]
            starts = list(itertools.takewhile(lambda start: start.window.cache is cache, starts))  # noqa: B023
            words = [start.instruction if self.instruction is None else self.instruction for start in starts]
            world: Imagined | Simulated
            outcomes_a_frame = 1
            if not true_world:
                reset_to(self.model, starts, words, self.seed * len(self.starts) + len(rollouts))
                world = Imagined(self.model, starts, is_watched)
            elif policy.sees_every_step:
                world = Simulated(true_world, starts, words, 1, max(starts[0].camera_sizes[0]))
                outcomes_a_frame = cache.stride
            else:
                world = Simulated(true_world, starts, words, self.model.actions_per_latent)
            begun = []
            for place, (start, own, first) in enumerate(zip(starts, words, world.first), len(rollouts)):
                longest = outcomes_a_frame * self.longest(start, true_world)
                begun.append(Rollout(start, own, [first], longest, not 0 <= filmed <= place, outcomes_a_frame))
            rollouts += self.roll_out(policy, world, begun)

        has_own_word = in_true_world and (
            self.world_tells_success or any(math.isfinite(rollout.succeeded) for rollout in rollouts)
        )
        for rollout in rollouts if self.judge and not has_own_word else []:
            judged = zip(rollout.outcomes[1:], rollout.verdicts)
            rollout.outcomes[1:] = [outcome._replace(success=verdict) for outcome, verdict in judged]
        return rollouts

    def roll_out(self, policy: Policy, world: Imagined | Simulated, rollouts: list[Rollout]) -> list[Rollout]:
        """Each episode has its queue of actions, and the policy is asked when that is empty."""
        queues: list[list[np.ndarray]] = [[] for _ in rollouts]
        recordings = [rollout.start.actions() for rollout in rollouts]
        policy.reset(len(rollouts))
        while not all(rollout.is_over for rollout in rollouts):
            questions = []
            for episode, (rollout, recording) in enumerate(zip(rollouts, recordings)):
                if not queues[episode]:
                    now = rollout.outcomes[-1]
                    frames = world.shown(episode, now)
                    recorded = recording[min(len(rollout.actions), len(recording) - 1) :]
                    question = Question(episode, frames, rollout.instruction, now.state, recorded, stride=world.stride)
                    questions.append(question)
            for question, answer in zip(questions, policy.act(questions) if questions else []):
                queues[question.episode] = whole_frames(answer, self.model, world.stride)

            missing = max(rollout.longest + 1 - len(rollout.outcomes) for rollout in rollouts if not rollout.is_over)
            count = min(min(missing, LATENTS_AT_ONCE) * world.stride, *map(len, queues))
            actions = np.array([queue[:count] for queue in queues], np.float32)
            queues = [queue[count:] for queue in queues]
            for rollout, own_actions, outcomes in zip(rollouts, actions, world.step(actions)):
                for outcome, some in zip(outcomes, np.array_split(own_actions, len(outcomes))):
                    if not rollout.is_over:
                        rollout.add(outcome, some)
                        if self.judge:
                            rollout.verdicts.append(verdict_of(self.judge, outcome, rollout.instruction))
        return rollouts


def verdict_of(judge: Judge, outcome: Outcome, instruction: str) -> float:
    answer = judge(Question(0, outcome.frames, instruction, outcome.state))
    verdict = as_array(answer)
    is_chance = verdict.size == 1 and verdict.dtype.kind in "biuf" and 0 <= verdict.item() <= 1
    require(is_chance, f"--success must return a bool or a probability, not {answer!r:.80}")
    return float(verdict.item())


def usual_frames(starts: list[Start]) -> int:
    """As many as the longest of these episodes has, or as their world's time limit allows."""
    cache = starts[0].window.cache
    recorded = max(start.window.end - start.window.start - 1 for start in starts)
    return int(max(recorded, math.ceil(cache.source.time_limit / cache.stride)))


def film(path: Path, rollouts: list[Rollout], fps: float) -> None:
    """A rollout in the model, perhaps below the same in the true world."""
    shown = [rollout.outcomes[:: rollout.outcomes_a_frame] for rollout in rollouts]
    longest = max(map(len, shown))
    shown = [outcomes + outcomes[-1:] * (longest - len(outcomes)) for outcomes in shown]
    clips = [np.stack([outcome.frames for outcome in outcomes]) for outcomes in shown]
    frames = np.concatenate([video.side_by_side(np.moveaxis(clip, 2, -1)) for clip in clips], 1)
    frames = video.labelled(frames, [["the true world"], ["the model"]][-len(clips) :])
    video.write_mp4(path, frames, fps)
