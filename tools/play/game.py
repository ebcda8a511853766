"""One player's episode in a world model, beside what really happens under the same actions."""

import base64
import inspect
import math
import re
from typing import Any

import numpy as np

from parts.ctrlworld import Simulator
from parts.robots import discrete
from parts.trials.starts import Start
from sources import Environment, World, push
from support import video
from support.errors import require


def as_url(picture: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(video.as_png(picture)).decode()


def pictures(name: str, views: np.ndarray) -> dict[str, Any]:
    """Views (V, 3, H, W), side by side in one picture, and each in its own."""
    apart = np.moveaxis(views, 1, -1)
    [together] = video.side_by_side(apart[None])
    return {name: as_url(together), f"{name}_views": [as_url(view) for view in apart]}


def finite(values: Any) -> list[float | None]:
    return [float(value) if math.isfinite(value) else None for value in values]


def named(names: list[str], count: int, noun: str) -> list[str]:
    return names if len(names) == count else [f"{noun} {index}" for index in range(count)]


class Game:
    """The truth is a simulator's next state if the data came from one, and otherwise the recording."""

    def __init__(self, model: Simulator, starts: list[Start]) -> None:
        self.model = type(model)(model.trained)  # an episode of its own, with the same weights
        self.starts = starts

    def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        index = request.get("start")
        require(type(index) is int and 0 <= index < len(self.starts), f"start must be 0 to {len(self.starts) - 1}")
        start = self.starts[request["start"]]
        instruction = request.get("instruction", start.instruction)
        require(isinstance(instruction, str), "instruction must be text")
        start.reset(self.model, instruction)
        self.start = start
        self.instruction = instruction
        self.steps = 0
        self.follows_recording = instruction == start.instruction and start.has_recording
        self.cache = start.window.cache
        self.source = self.cache.source
        self.world = self.source if isinstance(self.source, Environment) else None
        if self.world:
            step = start.window.start * self.cache.stride
            self.state = self.world.state_at(start.window.fact("item"), step, np.array(start.state))
            self.simulate = self.world.simulator(self.state)
        return self.describe() | self.show(start.frames(0), start.frames(0), start.actions()[0])

    def describe(self) -> dict[str, Any]:
        """All that stays the same until the next reset."""
        model = self.model
        ranges = model.trained.embodiments[self.start.embodiment]
        return {
            "starts": [other.name for other in self.starts],
            "instruction": self.instruction,
            "reads_instruction": model.trained.args.text_cond
            and (model.trained.args.text_moves or bool(model.robot.predicts)),
            "dataset": self.source.name,
            "cameras": model.cameras,
            "size": self.cache.size,
            "world": isinstance(self.world, World),  # whose two actions are a velocity in the picture
            "has_recording": self.start.has_recording,
            "simulated": bool(self.world),
            "seconds_a_step": 1 / self.source.fps,
            "seconds_a_frame": model.actions_per_latent / self.source.fps,
            "goal": self.goal(),
            "recorded_steps": len(self.start.actions()) // model.actions_per_latent * model.actions_per_latent,
            "low": ranges["low"],
            "high": ranges["high"],
            "ranges_are_whole": "usual" in ranges,  # or else, as for svd, the 1st to the 99th percentile
            "choices": model.action_choices,
            "action_names": named(self.source.names_of(self.source.action_keys), model.action_dim, "action"),
            "state_names": named(self.source.names_of(self.source.state_keys), model.robot.state_dim, "state"),
        }

    def goal(self) -> dict[str, float] | None:
        """In world:push, the circle that the block's centre has to reach, from 0 to 1 in the overhead camera."""
        sides = push.TARGETS.keys() & re.findall("[a-z]+", self.instruction.lower())
        if not isinstance(self.world, push.Push) or len(sides) != 1:
            return None
        x, y = push.TARGETS[sides.pop()]
        return {"x": x / push.ARENA, "y": y / push.ARENA, "radius": push.NEAR / push.ARENA}

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """`action` is held for one frame. If it is null, the recorded actions are replayed, but for any `override`."""
        count = self.model.actions_per_latent
        require("action" in request, "action is missing")
        if request["action"] is None:
            actions = self.start.actions()[self.steps : self.steps + count]
            if len(actions) < count:
                return {"ended": True}
            actions = self.overridden(actions, request.get("override"))
        else:
            actions = np.tile(self.checked(request["action"]), (count, 1))
            self.follows_recording = False
        frames = self.model.step(actions[None])[0, -1].cpu().numpy()
        self.steps += count
        if not self.world:
            return self.show(frames, self.start.frames(self.steps // self.cache.stride), actions[-1])
        reward = 0.0
        for action in actions:
            self.state = self.simulate(action)
            reward += self.world.reward(self.state)
        height, width = self.cache.size
        return self.show(frames, self.world.render(self.state, height, width, self.cache.args.fit), actions[-1], reward)

    def overridden(self, actions: np.ndarray, override: Any) -> np.ndarray:
        """`override` has a number for each action that is held, and null for each that is replayed."""
        if override is None:
            return actions
        width = self.model.action_dim
        require(isinstance(override, list) and len(override) == width, f"override must be {width} numbers or nulls")
        self.follows_recording &= all(value is None for value in override)
        mixed = [[own if value is None else value for own, value in zip(row, override)] for row in actions.tolist()]
        return np.concatenate([self.checked(row) for row in mixed])

    def checked(self, action: Any) -> np.ndarray:
        width = self.model.action_dim
        numbers = isinstance(action, list) and all(type(x) in (int, float) and abs(x) < 1e30 for x in action)
        require(numbers and len(action) == width, f"action must be {width} finite numbers, or null")
        rows = np.array([action], np.float32)
        if choices := self.model.action_choices:
            rows = np.array(choices, np.float32)[discrete.nearest(rows, np.array(choices))]
        return rows

    def show(self, frames: np.ndarray, truth: np.ndarray, action: np.ndarray, reward: float = math.nan) -> Any:
        answer = pictures("model", frames) | pictures("truth", truth)
        answer |= {"action": action.tolist(), "steps": self.steps, "follows_recording": self.follows_recording}
        answer |= {"novelty": None, "guesses_from": None}
        answer["outcomes"] = {"model": self.predicted_outcomes(), "truth": self.true_outcomes(reward)}
        return answer | {"handles": self.handles(answer["outcomes"])}

    def predicted_outcomes(self) -> dict[str, list[float | None]]:
        values = {name: getattr(self.model, name) for name in self.model.robot.predicts}
        return {name: [] if value is None else finite(value.flatten().tolist()) for name, value in values.items()}

    def true_outcomes(self, reward: float) -> dict[str, list[float | None]]:
        if self.world:
            success = self.world.success(self.state, self.instruction)
            outcomes = {"state": self.world.observe(self.state), "reward": [reward], "success": [success]}
            outcomes["end"] = [self.world.ends(self.state)[0]]
        else:
            window = self.start.window
            row = min(window.start + self.steps // self.cache.action_count, window.end - 1)
            names = ("state", "reward", "success") if self.follows_recording else ()
            outcomes = {name: np.ravel(getattr(self.cache, name)(window.episode)[row]) for name in names}
        return {name: finite(values) for name, values in outcomes.items()}

    def handles(self, outcomes: dict[str, Any]) -> dict[str, Any] | None:
        """Where the steered thing is, from 0 to 1, in the camera that shows a built-in world's whole arena."""
        arena = getattr(inspect.getmodule(self.world), "ARENA", 0) if isinstance(self.world, World) else 0
        height, width = self.cache.size
        if not arena or height != width or self.source.views[0] not in self.model.cameras:
            return None
        true_place = outcomes["truth"]["state"][:2]
        places = {"model": outcomes["model"].get("state", true_place)[:2], "truth": true_place}
        shares = {name: [(value or 0) / arena for value in place] for name, place in places.items()}
        return shares | {"camera": self.model.cameras.index(self.source.views[0])}
