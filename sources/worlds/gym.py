"""gym:ID. Episodes that are recorded in a Gymnasium environment, with random actions.

An environment's state cannot be saved. So a state here is a seed with the actions since, and playing them restores it.
"""

import ast
import importlib.util
import inspect
import math
import os
import re
import statistics
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sources.base import MOST_CHOICES, Episode, Frame
from sources.formats.collected import episode_of
from sources.frames import fit
from sources.views import View
from sources.worlds.environment import MOST_STEPS, Environment, Simulator
from support.errors import InputError, first_line, require
from support.policies.arrays import as_array
from support.storage.files import digest

VERSION = "13103913699eedc1"  # in the keys of caches. Change it if the same seed now gives another episode
LONGEST = 500  # steps of an episode that is recorded to train on
TRIALS = 8  # episodes, whose lengths decide the stride and the number of episodes
WANTED_FRAMES = 20_000  # that are kept, in all
GOAL_SIDE = 32  # px, of the pictures that the goal rule compares
GOAL_SHARE = 1 / 3  # of the usual difference between two pictures
NEW_API = (
    "It must be a gymnasium.Env that takes render_mode, whose reset(seed=None, options=None) returns (observation, "
    "info), and whose step returns (observation, reward, terminated, truncated, info)"
)


@dataclass(eq=False)
class Moment:
    seed: int
    actions: tuple[np.ndarray, ...]
    observation: np.ndarray
    reward: float = 0.0
    success: float = math.nan
    terminated: bool = False
    truncated: bool = False
    thumbnail: np.ndarray | None = field(default=None, repr=False)
    looks_like: "Moment | None" = field(default=None, repr=False)  # the one before, if it can no longer be drawn

    def leads_to(self, other: "Moment") -> bool:
        is_earlier = self.seed == other.seed and len(self.actions) <= len(other.actions)
        return is_earlier and all(ours is theirs for ours, theirs in zip(self.actions, other.actions))


def rows_of(moments: list[Moment]) -> dict[str, np.ndarray]:
    return {
        "actions": np.stack(moments[-1].actions),
        "state": np.stack([moment.observation for moment in moments]),
        "reward": np.array([moment.reward for moment in moments[1:]], np.float32),
        "success": np.array([moment.success for moment in moments], np.float32),
        "terminated": np.array(moments[-1].terminated),
    }


class Rendered(View):
    """Only the frames that are asked for are drawn."""

    def __init__(self, gym: "Gym", moments: list[Moment]) -> None:
        self.gym = gym
        self.moments = moments

    def __len__(self) -> int:
        return len(self.moments)

    def pick(self, rows: Sequence[int]) -> Iterator[Frame]:
        return (self.gym.picture(self.moments[row]) for row in rows)

    def version(self) -> Any:
        return self.moments[0].seed

    def stored(self) -> Iterator[Any]:
        yield str(self.version()).encode()


def literal(text: str) -> Any:
    try:
        return {"true": True, "false": False}[text] if text in ("true", "false") else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def load_triton() -> None:
    """Call this before a simulator draws. torch imports triton later, which crashes once Mesa has loaded its LLVM."""
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton")


def make(text: str) -> Any:
    """ID, perhaps with ,NAME=VALUE for each of its keywords."""
    name, *pairs = re.split(r",(\w+)=", text)
    keywords = dict(zip(pairs[::2], map(literal, pairs[1::2])))
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")  # pygame needs no screen to draw
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if ":" in name and os.getcwd() not in sys.path:  # for module:Name-v0
        sys.path.append(os.getcwd())
    load_triton()
    import gymnasium

    try:
        with warnings.catch_warnings(action="ignore"):  # of a missing render mode, which is refused below
            env = gymnasium.make(name, render_mode="rgb_array", disable_env_checker=True, **keywords)
    except gymnasium.error.UnregisteredEnv as error:
        remedy = f"If importing a module registers it, name that module: gym:MODULE:{name.rpartition(':')[2]}"
        raise InputError(f"gym:{name} is not registered: {first_line(error)} {remedy}") from error
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        problem = f"gym:{name} cannot be made with render_mode='rgb_array': {first_line(error)}"
        if isinstance(error, TypeError) and "keyword argument 'render_mode'" in str(error):
            problem += f". {NEW_API}"
        elif isinstance(error, (TypeError, ValueError)):
            problem += f". Its keywords are given as gym:{name},NAME=VALUE"
        raise InputError(problem) from error
    require(has_todays_api(env.unwrapped), f"gym:{name} has gym's old API. {NEW_API}")
    return env


def has_todays_api(env: Any) -> bool:
    """Asked of the bare environment, since its wrappers would fail first, and in words of their own."""
    try:
        inspect.signature(env.reset).bind(seed=0, options=None)
    except TypeError:
        return False
    answer = env.reset(seed=0)
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
        return False
    env.action_space.seed(0)
    return len(env.step(env.action_space.sample())) == 5


def as_number(value: Any, what: str) -> float:
    numbers = as_array(value)
    require(numbers.size == 1 and numbers.dtype.kind in "biuf", f"its {what} is {value!r:.60}, and must be one number")
    return float(numbers.item())


def usual_count(length: float, stride: int) -> int:
    """Of episodes of this mean length."""
    return int(np.clip(WANTED_FRAMES * stride / length, 100, 2000))


class Gym(Environment):
    format = "Gymnasium"
    is_threadsafe = False  # an OpenGL context belongs to one thread
    tells_ends = True
    silence_fails = True
    can_interleave = False  # going back to an episode takes a replay from its start
    # Copies of an environment may share one simulator, as with PyBullet. So only the last to step knows where it is.
    lock: ClassVar[threading.RLock] = threading.RLock()
    moved_last: ClassVar["Gym | None"] = None

    def __init__(self, text: str) -> None:
        found = re.fullmatch(r"gym:([^,]+?)(?::([0-9]+))?(,\w+=.*)?", text)
        if not found or int(found[2] or 1) == 0:
            raise InputError(f"{text} is not gym:ID or gym:ID:EPISODES, perhaps with ,NAME=VALUE after it")
        self.id = found[1] + (found[3] or "")
        self.count = int(found[2] or 0)
        super().__init__(Path("gym-" + re.sub(r"[^\w-]", "-", self.id)[:100]), {})
        self.stored_actions: Path | None = None  # a folder with each episode's, in place of random ones
        self.has_seed_method = False
        self.now: Moment | None = None  # where the environment is
        self.recorded: list[Moment] = []  # the episode that was asked for last
        self.drawn: tuple[Moment, np.ndarray] | None = None  # the picture that was

    def open(self) -> None:
        from sources.worlds.gym_spaces import Layout

        self.env = make(self.id)
        self.actions = Layout(self.env.action_space, "action")
        self.observations = Layout(self.env.observation_space, "observation")
        self.action_dim = len(self.actions.names)
        self.discrete_actions = self.actions.count_values() <= MOST_CHOICES
        self.fps = float(self.env.metadata.get("render_fps") or 10)
        mode = self.env.metadata.get("autoreset_mode")
        self.resets_itself = getattr(mode, "value", mode) == "SameStep"
        self.choose_cameras(["pixels"])
        self.choose_actions(["action"])
        self.state_keys = ["observation"] if self.observations.names else []
        self.column_names = {"action": self.actions.names, "observation": self.observations.names}
        self.repeats = self.check_repeats()
        if not self.repeats and hasattr(self.env.unwrapped, "seed"):  # some take their seed only in the old way
            self.has_seed_method = True
            self.repeats = self.check_repeats()
        trials = [self.follow(self.begin(index), self.held_random_actions(index, 1)) for index in range(TRIALS)]
        if self.resets_itself:
            self.notes.append("it resets in the step that ends an episode (SAME_STEP), so the last picture is held")

        self.stride = int(np.clip(statistics.median(map(len, trials)) // 20, 1, 5))
        self.repeats = self.repeats and self.replays(trials[0][-1])
        if not self.count and self.repeats:
            length = statistics.mean(len(self.record(index)) for index in range(TRIALS))
            self.count = usual_count(length, self.stride)

    @property
    def usual_stride(self) -> int:
        return self.stride

    @cached_property
    def code(self) -> str:  # type: ignore[override]
        import gymnasium

        try:
            text = Path(inspect.getfile(type(self.env.unwrapped))).read_text(errors="replace")
        except (TypeError, OSError):  # a compiled class has no text
            text = ""
        policy = self.stored_actions and self.stored_actions.name
        made_by = [gymnasium.__version__, self.id, text, self.repeats and self.trial, policy]
        if self.resets_itself:
            made_by.append("SAME_STEP")
        return digest([VERSION, *made_by])

    @cached_property
    def random_ends(self) -> list[Moment]:
        """The last moments of a few episodes of random actions, up to the first one that does not end."""
        ends = []
        for seed in range(4):
            (last,) = deque(self.passing(self.begin(seed), self.held_random_actions(seed, 1, MOST_STEPS)), maxlen=1)
            if not any(self.ends(last)):
                break
            ends.append(last)
        return ends

    @property
    def ever_ends(self) -> bool:  # type: ignore[override]
        return bool(self.env.spec.max_episode_steps or self.random_ends)

    @cached_property
    def time_limit(self) -> int:  # type: ignore[override]
        """The one that it declares, or else the step at which its own clock ends all episodes that last so long."""
        if self.env.spec.max_episode_steps:
            return self.env.spec.max_episode_steps
        lengths = [len(last.actions) for last in self.random_ends]
        late = [len(last.actions) for last in self.random_ends if last.truncated]
        for steps, fewest in ((late, 2), (lengths, 4)):  # some report their limit as terminated
            if steps and steps.count(max(lengths)) >= fewest:
                return max(lengths)
        return 0

    def check_repeats(self) -> bool:
        """Whether a seed and actions decide an episode. Only then can its frames be drawn in a second pass."""
        actions = self.random_actions(10, np.random.default_rng(0))
        trials = []
        for _ in range(2):
            moments = self.follow(self.begin(0), actions)
            observations = [moment.observation.tolist() for moment in moments]
            trials.append(digest([observations, self.thumbnail(moments[-1]).tolist()]))
        self.trial = trials[0]
        return trials[0] == trials[1]

    def replays(self, last: Moment) -> bool:
        """Whether a whole episode comes out the same after others, since small differences take time to show."""
        again = self.follow(self.begin(last.seed), last.actions)[-1]
        return np.array_equal(again.observation, last.observation, equal_nan=True)

    # ----------------------------------------------------------------------------------------------- the environment

    def begin(self, seed: int) -> Moment:
        with self.lock:
            if self.has_seed_method:
                self.env.unwrapped.seed(seed)
            observation, info = self.env.reset(seed=seed)
            Gym.moved_last = self
            self.now = Moment(seed, (), self.observations.to_vector(observation), success=success_in(info))
            return self.now

    def go_to(self, moment: Moment) -> None:
        if Gym.moved_last is not self:
            self.now = None
        if self.now is moment:
            return
        now = self.now if self.now and self.now.leads_to(moment) else self.begin(moment.seed)
        for action in moment.actions[len(now.actions) :]:
            now = self.after(now, action)
        is_same = np.array_equal(now.observation, moment.observation, equal_nan=True)
        require(is_same, f"gym:{self.id} gave other observations when seed {moment.seed} and its actions were repeated")
        self.now = moment

    def after(self, moment: Moment, action: np.ndarray) -> Moment:
        """An episode that is terminated or reset stays as it is, with no reward. One only out of time can go on."""
        if moment.terminated or moment.looks_like:
            return replace(moment, reward=0.0)
        with self.lock:
            self.go_to(moment)
            observation, reward, terminated, truncated, info = self.env.step(self.actions.from_vector(action))
            ends = bool(as_number(terminated, "terminated")), bool(as_number(truncated, "truncated"))
            finals = [info[key] for key in ("final_obs", "final_observation") if info.get(key) is not None]
            self.resets_itself |= any(ends) and bool(finals)
            was_reset = any(ends) and self.resets_itself  # then what it returns and draws is the next episode's start
            vector = self.observations.to_vector(observation)
            if was_reset:
                vector = self.observations.to_vector(finals[0]) if finals else moment.observation
                info = info | (info.get("final_info") or {})
            outcome = as_number(reward, "reward"), success_in(info), *ends
            self.now = Moment(moment.seed, (*moment.actions, action), vector, *outcome)
            self.now.looks_like = moment if was_reset else None
            return self.now

    def picture(self, moment: Moment) -> np.ndarray:
        import gymnasium

        moment = moment.looks_like or moment
        if (drawn := self.drawn) and drawn[0] is moment:
            return drawn[1].copy()
        with self.lock:
            self.go_to(moment)
            try:
                frame = as_array(self.env.render())
            except (gymnasium.error.Error, NotImplementedError) as error:
                raise InputError(f"gym:{self.id} cannot render: {first_line(error) or 'it has no render()'}") from error
        frame = frame[0] if frame.ndim == 4 and len(frame) == 1 else frame
        is_picture = frame.ndim == 3 and frame.shape[2] in (3, 4) and frame.dtype.kind in "iu"
        require(is_picture, f"gym:{self.id} renders {frame.dtype} {frame.shape}, and rgb_array is uint8 (H, W, 3)")
        picture = np.array(frame[..., :3], np.uint8, order="C")  # a copy: it may draw the next frame in the same array
        self.drawn = moment, picture
        return picture.copy()

    # ------------------------------------------------------------------------------------------------------ episodes

    def passing(self, moment: Moment, actions: Iterable[np.ndarray]) -> Iterator[Moment]:
        """Each moment of an episode, while the environment is in it."""
        yield moment
        for action in actions:
            moment = self.after(moment, action)
            yield moment
            if moment.terminated or moment.truncated:
                break

    def follow(self, start: Moment, actions: Iterable[np.ndarray]) -> list[Moment]:
        return list(self.passing(start, actions))

    def record(self, index: int) -> list[Moment]:
        with self.lock:
            if not self.recorded or self.recorded[0].seed != index:
                file = self.stored_actions and self.stored_actions / f"{index:06d}.npy"
                actions = np.load(file) if file and file.exists() else self.usual_random_actions(index)
                self.recorded = self.follow(self.begin(index), actions)
            return self.recorded

    def random_actions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        with self.lock:
            self.env.action_space.seed(int(rng.integers(2**31)))
            return np.stack([self.actions.to_vector(self.env.action_space.sample()) for _ in range(count)])

    def usual_random_actions(self, index: int) -> Iterator[np.ndarray]:
        """Held, or else those between two frames would mostly cancel out."""
        return self.held_random_actions(index, 2 * self.stride - 1)

    def held_random_actions(self, index: int, hold: int, count: int = LONGEST) -> Iterator[np.ndarray]:
        """Each is repeated for 1 to `hold` steps."""
        rng = np.random.default_rng(index)
        steps = 0
        while steps < count:
            actions = self.random_actions(16, rng).repeat(rng.integers(1, hold, 16, endpoint=True), 0)
            yield from actions[: count - steps]
            steps += len(actions)

    def episode(self, index: int) -> Episode:
        moments = self.record(index)
        return episode_of(rows_of(moments), {"pixels": Rendered(self, moments)}, self.id)

    # ---------------------------------------------------------------------------------------- plans and policies in it

    def state_at(self, index: int, step: int, recorded: np.ndarray) -> Moment:
        return self.record(index)[step]

    def start(self, seed: int) -> tuple[Moment, str, int]:
        return self.begin(seed), "", self.env.spec.max_episode_steps or MOST_STEPS

    def ends(self, state: Moment) -> tuple[bool, bool]:
        return state.terminated, state.truncated

    def carried_out(self, action: np.ndarray) -> np.ndarray:
        return self.actions.to_vector(self.actions.from_vector(action))

    def pictures(self, state: Moment, side: int) -> np.ndarray:
        image = Image.fromarray(self.picture(state))
        image.thumbnail((side, side))
        return np.asarray(image)[None]

    def simulator(self, state: Moment) -> Simulator:
        def step(action: np.ndarray) -> Moment:
            nonlocal state
            state = self.after(state, np.array(action, np.float32))
            return state

        return step

    def draw(self, state: Moment, camera: str, side: int) -> Image.Image:
        return Image.fromarray(fit(self.picture(state), side, side, "pad").transpose(1, 2, 0))

    def render(self, state: Moment, height: int, width: int, how: str = "crop") -> np.ndarray:
        return fit(self.picture(state), height, width, how)[None]

    def observe(self, state: Moment) -> np.ndarray:
        return state.observation

    def reward(self, state: Moment) -> float:
        return state.reward

    def success(self, state: Moment, instruction: str) -> float:
        return state.success

    def thumbnail(self, moment: Moment) -> np.ndarray:
        if moment.thumbnail is None:
            moment.thumbnail = fit(self.picture(moment), GOAL_SIDE, GOAL_SIDE, "stretch").astype(np.float32)
        return moment.thumbnail

    def difference(self, first: Moment, second: Moment) -> float:
        return float(np.abs(self.thumbnail(first) - self.thumbnail(second)).mean())

    @cached_property
    def tolerance(self) -> float:
        rng = np.random.default_rng(0)
        episodes = [self.record(index) for index in range(min(self.count, 64))]
        moments = [episode[rng.integers(len(episode))] for episode in episodes]
        differences = [self.difference(first, second) for first in moments for second in moments]
        return GOAL_SHARE * statistics.median([value for value in differences if value] or [0])

    def reached(self, state: Moment, goal: Moment) -> bool:
        """Wholly discrete observations must be equal. Else the pictures decide, since a goal shows no velocities."""
        if self.observations.is_whole and self.observations.count_values() < math.inf:
            return np.array_equal(state.observation, goal.observation)
        return self.difference(state, goal) <= self.tolerance

    def is_task(self, start: Moment, goal: Moment) -> bool:
        return not self.reached(start, goal)


def success_in(info: dict[str, Any]) -> float:
    values = [info[key] for key in ("is_success", "success") if key in info]
    return float(as_array(values[0]).all()) if values else math.nan
