"""Policies' rollouts from held-out starts, in a world model and in the true world."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sources import Environment, discrete
from support import policies, video
from support.errors import require
from support.logger import say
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
    is_guess: bool = False  # whether this frame, or one before it, was too novel for the model
    is_end: bool = False  # whether the episode ends with this frame. Those that follow are left out

    @property
    def is_success(self) -> bool:
        return self.success > 0.5 and not self.is_guess


@dataclass
class Rollout:
    start: Start
    instruction: str
    outcomes: list[Outcome]  # from the start on
    actions: list[np.ndarray] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        return self.outcomes[-1].is_end

    @property
    def seems_to_succeed(self) -> float:
        """1 if any frame after the start shows a success, even one that is a guess."""
        chances = np.array([outcome.success for outcome in self.outcomes[1:]])
        return math.nan if np.isnan(chances).all() else float((chances > 0.5).any())

    @property
    def succeeded(self) -> float:
        """1 if one does before the model starts to guess."""
        return self.seems_to_succeed * any(each.is_success for each in self.outcomes[1:])

    @property
    def is_unknown(self) -> bool:
        return self.outcomes[-1].is_guess and self.succeeded != 1

    @property
    def total_reward(self) -> float:
        return float(sum(outcome.reward for outcome in self.outcomes[1:]))


class Imagined:
    """A batch of episodes in the model. Once one's novelty has passed `limit`, its frames earn the worst reward."""

    def __init__(self, model: WorldModel, starts: list[Start], limit: float, draws: bool, is_blind: bool) -> None:
        """The model has been reset to these starts."""
        self.model = model
        self.limit = limit or math.inf
        self.draws = draws and not is_blind
        self.advance = model.advance_blind if is_blind else model.advance
        self.is_guessing = np.zeros((len(starts), 1), bool)
        states = model.state
        rows = [None] * len(starts) if states is None else states.cpu().numpy()
        self.first = [Outcome(start.frames(0), state) for start, state in zip(starts, rows)]

    def step(self, actions: np.ndarray) -> list[list[Outcome]]:
        factor = self.model.codec.time_factor  # frames in a latent
        count = len(actions)
        length = factor * actions.shape[1] // self.model.actions_per_latent
        if self.draws:
            frames: Any = self.model.step(actions).cpu().numpy()
        else:
            self.advance(actions)
            frames = [[first.frames] * length for first in self.first]
        known = {name: value.cpu().numpy().repeat(factor, 1) for name, value in self.model.outcomes.items()}
        unknown = np.full((count, length), math.nan)
        is_guess = self.is_guessing | np.logical_or.accumulate(known.get("novelty", unknown) > self.limit, 1)
        self.is_guessing = is_guess[:, -1:]
        states = known.get("state", np.full((count, length), None))
        rewards = np.where(is_guess, self.model.worst_reward, known["reward"]) if "reward" in known else unknown
        is_end = (known.get("end", unknown) > 0.5) & ~is_guess
        columns = frames, states, rewards / factor, known.get("success", unknown), is_guess.tolist(), is_end.tolist()
        return [[Outcome(*values) for values in zip(*episode)] for episode in zip(*columns)]


class Simulated:
    """The same batch in the true world, which shows it at the model's size and rate."""

    def __init__(self, world: Environment, starts: list[Start], instructions: list[str]) -> None:
        self.cache = starts[0].window.cache
        self.world = world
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
        return Outcome(frames, vector if len(vector) else None, reward, success, is_end=self.world.ends(states[-1])[0])

    def step(self, actions: np.ndarray) -> list[list[Outcome]]:
        blocks = actions.reshape(len(actions), -1, self.cache.stride, actions.shape[2])
        return [
            [self.outcome([simulator(action) for action in block], instruction) for block in own]
            for simulator, instruction, own in zip(self.simulators, self.instructions, blocks)
        ]


class Recorded(Policy):
    """The data's own policy: what was done from each start, and after its end the last of that."""

    def act(self, questions: list[Question]) -> list[Any]:
        return [question.recorded for question in questions]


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
    novelty_limit: float = 1.0  # 0 believes the model everywhere
    true_world: Environment | None = None  # for data that do not come with theirs
    is_blind: bool = False  # whether the model moves only the state on

    @property
    def has_true_world(self) -> bool:
        return bool(self.true_world) or all(isinstance(start.window.cache.source, Environment) for start in self.starts)

    def run(self, policy: Policy, in_true_world: bool, is_watched: bool = True) -> list[Rollout]:
        """Frames are not drawn unless the policy, the judge or the caller watches them."""
        size = 1 if policy.one_at_a_time else self.batch_size
        rollouts: list[Rollout] = []
        while len(rollouts) < len(self.starts):
            starts = self.starts[len(rollouts) :][:size]
            starts = [start for start in starts if start.window.cache is starts[0].window.cache]
            words = [start.instruction if self.instruction is None else self.instruction for start in starts]
            world: Imagined | Simulated
            if in_true_world:
                world = Simulated(self.true_world or starts[0].window.cache.source, starts, words)
            else:
                reset_to(self.model, starts, words, self.seed * len(self.starts) + len(rollouts))
                world = Imagined(self.model, starts, self.novelty_limit, is_watched, self.is_blind)
            begun = [Rollout(start, own, [first]) for start, own, first in zip(starts, words, world.first)]
            rollouts += self.roll_out(policy, world, begun)
        if self.judge:
            for rollout in rollouts:
                if not in_true_world or math.isnan(rollout.succeeded):  # the true world's own word comes first
                    rollout.outcomes = [self.judged(self.judge, each, rollout.instruction) for each in rollout.outcomes]
        return rollouts

    def roll_out(self, policy: Policy, world: Imagined | Simulated, rollouts: list[Rollout]) -> list[Rollout]:
        """Each episode has its queue of actions, and the policy is asked when that is empty."""
        queues: list[list[np.ndarray]] = [[] for _ in rollouts]
        recordings = [rollout.start.actions() for rollout in rollouts]
        policy.reset(len(rollouts))
        missing = self.frames
        while missing > 0 and not all(rollout.is_over for rollout in rollouts):
            questions = []
            for episode, (rollout, recording) in enumerate(zip(rollouts, recordings)):
                if not queues[episode]:
                    now = rollout.outcomes[-1]
                    recorded = recording[min(len(rollout.actions), len(recording) - 1) :]
                    questions.append(Question(episode, now.frames, rollout.instruction, now.state, recorded))
            for question, answer in zip(questions, policy.act(questions) if questions else []):
                queues[question.episode] = whole_frames(answer, self.model)

            count = min(missing * self.model.actions_per_latent, *map(len, queues))
            actions = np.array([queue[:count] for queue in queues], np.float32)
            queues = [queue[count:] for queue in queues]
            for rollout, own_actions, outcomes in zip(rollouts, actions, world.step(actions)):
                for outcome, some in zip(outcomes[:missing], np.array_split(own_actions, len(outcomes))):
                    if not rollout.is_over:
                        rollout.outcomes.append(outcome)
                        rollout.actions += list(some)
            missing -= len(outcomes)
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
    longest = max(len(rollout.outcomes) for rollout in rollouts)
    shown = [rollout.outcomes + rollout.outcomes[-1:] * (longest - len(rollout.outcomes)) for rollout in rollouts]
    clips = [np.stack([outcome.frames for outcome in outcomes]) for outcomes in shown]
    frames = np.concatenate([video.side_by_side(np.moveaxis(clip, 2, -1)) for clip in clips], 1)
    frames = video.labelled(frames, [["the true world"], ["the model"]][-len(clips) :])
    video.write_mp4(path, video.with_guesses_marked(frames, [each.is_guess for each in shown[-1]], len(clips)), fps)
    say(str(path))
