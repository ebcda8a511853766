"""A trained world model as a Gymnasium environment, which starts from its run's held-out episodes.

env = WorldEnv("out/ctrlworld")
envs = WorldVectorEnv("out/ctrlworld", num_envs=16)  # one batch in the model

An observation is the cameras side by side, (H, V × W, 3) uint8. An action lasts one frame. See docs/library.md.
"""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from parts.trials.starts import Start, open_for_one_robot, reset_to
from support import video
from support.errors import require


class Episodes:
    """What both kinds of environment share: a batch of episodes in the model, each of which can start anew alone."""

    def __init__(
        self,
        run: str | Path | None,
        count: int,
        max_frames: int = 100,
        starts: int = 64,
        novelty_limit: float = 1.0,
        **options: Any,
    ) -> None:
        """The `options` are those of `run.sh policy`. No model measures novelty, so its limit is never reached."""
        defaults = {"device": "auto", "embodiment": None, "data": None, "cache": None, "script": None, "size": 0}
        require(
            options.keys() <= defaults.keys(),
            f"the options are max_frames, starts, novelty_limit, {', '.join(defaults)}",
        )
        args = Namespace(run=None if run is None else str(run), **defaults | options)
        _, self.model, self.starts = open_for_one_robot(args, starts)
        self.count = count
        self.max_frames = max_frames
        cache = self.starts[0].window.cache
        self.fps = cache.source.fps / self.model.actions_per_latent
        embodiment = self.model.trained.embodiments[self.starts[0].embodiment]
        self.choices = np.array(embodiment["choices"], np.float32) if "choices" in embodiment else None
        low, high = np.array([embodiment["low"], embodiment["high"]], np.float32)
        self.action_space = spaces.Box(low, high) if self.choices is None else spaces.Discrete(len(self.choices))
        height, width = self.model.size
        self.observation_space = spaces.Box(0, 255, (height, len(self.model.cameras) * width, 3), np.uint8)
        self.frames = np.empty(0)

    def draw(self, rng: np.random.Generator, count: int, options: dict[str, Any]) -> list[Start]:
        if "start" in options:
            require(0 <= options["start"] < len(self.starts), f"start must be 0 to {len(self.starts) - 1}")
            return [self.starts[options["start"]]] * count
        return [self.starts[index] for index in rng.integers(len(self.starts), size=count)]

    def reset(self, rng: np.random.Generator, options: dict[str, Any] | None) -> None:
        """The options may name the `start`, by its place, and another `instruction`."""
        options = options or {}
        starts = self.draw(rng, self.count, options)
        self.instruction = options.get("instruction")
        self.instructions = self.instructions_for(starts)
        reset_to(self.model, starts, self.instructions, int(rng.integers(2**31)))
        self.frames = np.stack([start.frames(0) for start in starts])
        self.ages = np.zeros(self.count, int)

    def instructions_for(self, starts: list[Start]) -> list[str]:
        return [start.instruction if self.instruction is None else self.instruction for start in starts]

    def restart(self, rows: np.ndarray, rng: np.random.Generator, options: dict[str, Any]) -> None:
        require(len(self.frames), "the first reset must be of every environment")
        starts = self.draw(rng, len(rows), options)
        instructions = [options.get("instruction", own) for own in self.instructions_for(starts)]
        reset_to(self.model, starts, instructions, int(rng.integers(2**31)), rows.tolist())
        for row, start, instruction in zip(rows, starts, instructions):
            self.frames[row] = start.frames(0)
            self.instructions[row] = instruction
        self.ages[rows] = 0

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rewards, and which episodes are terminated, by a success or an end, and which truncated."""
        require(len(self.frames), "call reset before step")
        raw = np.asarray(actions)
        if self.choices is not None:
            fits = raw.shape == (self.count,) and np.isin(raw, range(len(self.choices))).all()
            require(fits, f"an action is a whole number below {len(self.choices)}")
            raw = self.choices[raw.astype(int)]
        require(raw.shape == (self.count, self.model.action_dim), f"an action has {self.model.action_dim} numbers")
        self.frames = self.model.step(raw[:, None].repeat(self.model.actions_per_latent, 1))[:, -1].cpu().numpy()
        self.ages += 1
        zeros = np.zeros(self.count)
        rewards = zeros if self.model.reward is None else self.model.reward.cpu().double().numpy()
        chances = [chance.cpu().numpy() for chance in (self.model.success, self.model.end) if chance is not None]
        return rewards, np.max([zeros, *chances], 0) > 0.5, self.ages >= self.max_frames

    def observations(self) -> np.ndarray:
        return np.array(video.side_by_side(np.moveaxis(self.frames, 2, -1)))

    def infos(self) -> dict[str, np.ndarray]:
        infos = {"instruction": np.array(self.instructions, object)}
        infos |= {"novelty": np.full(self.count, None), "is_guessing": np.zeros(self.count, bool)}
        if self.model.state is not None:
            infos["state"] = self.model.state.cpu().numpy().copy()
        return infos


class WorldEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, run: str | Path | None = None, render_mode: str | None = None, **options: Any) -> None:
        require(render_mode in (None, "rgb_array"), "the only render_mode is rgb_array")
        self.episodes = Episodes(run, 1, **options)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.episodes.fps}
        self.action_space = self.episodes.action_space
        self.observation_space = self.episodes.observation_space

    def info(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.episodes.infos().items()} | {"is_guessing": False}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.episodes.reset(self.np_random, options)
        return self.episodes.observations()[0], self.info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (reward,), (terminated,), (truncated,) = self.episodes.step(np.asarray(action)[None])
        return self.episodes.observations()[0], float(reward), bool(terminated), bool(truncated), self.info()

    def render(self) -> Any:
        return self.episodes.observations()[0] if self.render_mode else None


class WorldVectorEnv(VectorEnv):
    """An episode that has ended starts anew at the next step, whose action it ignores."""

    metadata = WorldEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        run: str | Path | None = None,
        num_envs: int = 1,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        disable_env_checker: bool | None = None,
        **options: Any,
    ) -> None:
        """`gymnasium.make` takes the last two arguments for itself, and `make_vec` passes them on."""
        require(render_mode in (None, "rgb_array"), "the only render_mode is rgb_array")
        require(num_envs > 0, "num_envs must be at least 1")
        self.episodes = Episodes(run, num_envs, **options)
        if max_episode_steps and max_episode_steps > 0:  # a limit beside `max_frames`, as under `make`
            self.episodes.max_frames = min(max_episode_steps, self.episodes.max_frames)
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.episodes.fps}
        self.single_action_space = self.episodes.action_space
        self.single_observation_space = self.episodes.observation_space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.ended = np.zeros(num_envs, bool)

    def infos(self) -> dict[str, Any]:
        infos = self.episodes.infos()
        return infos | {f"_{name}": np.ones(self.num_envs, bool) for name in infos}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """With options["reset_mask"], only those episodes start anew, as in Gymnasium's own vector environments."""
        super().reset(seed=seed)
        options = options or {}
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        require(mask.shape == (self.num_envs,) and mask.dtype == bool, f"reset_mask must be {self.num_envs} bools")
        if mask.all():
            self.episodes.reset(self.np_random, options)
        elif mask.any():
            self.episodes.restart(np.flatnonzero(mask), self.np_random, options)
        self.ended[mask] = False
        return self.episodes.observations(), self.infos()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        rewards, terminated, truncated = self.episodes.step(actions)
        if self.ended.any():
            self.episodes.restart(np.flatnonzero(self.ended), self.np_random, {})
        rewards = np.where(self.ended, 0.0, rewards)
        terminated = terminated & ~self.ended
        truncated = truncated & ~self.ended
        self.ended = terminated | truncated
        return self.episodes.observations(), rewards, terminated, truncated, self.infos()

    def render(self) -> Any:
        return tuple(self.episodes.observations()) if self.render_mode else None


def let_text_pass_array_wrappers() -> None:
    """NumpyToTorch and its like convert all of an `info`. They garble a str, and fail on an array of objects."""
    from gymnasium.wrappers.array_conversion import array_conversion

    convert = array_conversion.dispatch(np.ndarray)
    array_conversion.register(str, lambda text, *_, **__: text)
    array_conversion.register(
        np.ndarray, lambda array, *args, **kwargs: array if array.dtype == object else convert(array, *args, **kwargs)
    )


with suppress(ImportError, gymnasium.error.DependencyNotInstalled):  # then those wrappers cannot be used either
    let_text_pass_array_wrappers()
if "flatworld/World-v0" not in gymnasium.registry:  # importing flatworld registers it too
    gymnasium.register("flatworld/World-v0", "tools.env:WorldEnv", vector_entry_point="tools.env:WorldVectorEnv")
