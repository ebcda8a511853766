"""Users' policies behind one interface: functions, objects with `reset`, and LeRobot's, here or in another Python.

In another Python this file is run as a module, so it imports little.
"""

import base64
import copy
import inspect
import io
import json
import math
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support.errors import InputError, end_with, require
from support.policies.arrays import as_array
from support.policies.lerobot_policy import Camera, LeRobotPolicy, is_lerobot, read_folder
from support.policies.user_code import named_in_file, neighbours_of


class Question(NamedTuple):
    episode: int  # its place in the batch
    frames: np.ndarray  # (V, 3, H, W) uint8
    instruction: str
    state: np.ndarray | None  # (S,) in raw units
    recorded: np.ndarray | None = None  # (n, A): what was done from this moment on, in the episode of its start
    taken: np.ndarray | None = None  # (n, A): what was done since its last answer, if that may differ from the answer
    stride: int = 1  # steps from these frames to the next


class Policy:
    """It acts in a batch of episodes at once."""

    one_at_a_time = False  # whether a batch may have only one
    sees_every_step = False  # whether it expects the cameras' own pictures at every step, where a world has them

    def reset(self, count: int) -> None:
        """A batch of so many episodes begins."""

    def act(self, questions: list[Question]) -> list[Any]:
        """For each, raw actions (n, A), or (A,)."""
        raise NotImplementedError


def without_extras(answer: Any) -> Any:
    """The actions in a tuple such as (actions, state), or (action, log-probability, value)."""
    if not isinstance(answer, (tuple, list)) or len(answer) < 2:
        return answer
    first, *rest = answer
    if any(extra is None or isinstance(extra, dict) for extra in rest):  # as from Stable-Baselines3's predict
        return first
    if isinstance(answer, list):
        return answer
    shapes = {(len(item),) if isinstance(item, (tuple, list)) else getattr(item, "shape", ()) for item in answer}
    if len(shapes) > 1:
        return first
    (shape,) = shapes
    if not shape or isinstance(first, (tuple, list)):  # the numbers of one action, or the rows of a chunk
        return answer
    remedy = "return the actions alone, as one array or as a list"
    require(math.prod(shape) == 1, f"a tuple of equal arrays may be a chunk, or an action with extras: {remedy}")
    return first


def checked(answer: Any, width: int) -> np.ndarray:
    """A policy's answer as (n, A). It may have a batch axis of 1, be in a dict, or come first in a tuple."""
    wanted = f"the policy must return finite actions (n, {width})"
    answer = without_extras(answer)
    if isinstance(answer, dict):
        keys = [key for key in ("actions", "action") if key in answer]
        require(keys, f"{wanted}, or a dict with `actions`, and not one with {', '.join(map(str, answer))}")
        answer = answer[keys[0]]
    try:
        actions = as_array(answer).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}, not a {type(answer).__name__}") from error
    require(answer is not None, f"{wanted}, not None")
    actions = actions[0] if actions.ndim == 3 and len(actions) == 1 else np.atleast_2d(actions)
    require(actions.ndim == 2 and len(actions) and actions.shape[1] == width, f"{wanted}, not {actions.shape}")
    require(np.isfinite(actions).all(), "the policy returned actions that are not finite")
    return actions


def with_options(function: Callable[..., Any], name: str) -> Callable[[Question], Any]:
    """Calls `function(frames, instruction)`, with `state=` and `recorded=` if it has parameters of those names."""
    require(callable(function), f"{name} is not a function, and has no act or select_action")
    try:
        parameters = dict(inspect.signature(getattr(function, "forward", function)).parameters)
    except ValueError:  # a compiled function does not say
        parameters = {}
    lacks = {"state": "the state, and this model has none", "recorded": "recorded actions, and there are none here"}

    def call(question: Question) -> Any:
        options = {}
        for key in lacks.keys() & parameters.keys():
            if (value := getattr(question, key)) is not None:
                options[key] = value.copy()
            else:
                require(parameters[key].default is not inspect.Parameter.empty, f"{name} asks for {lacks[key]}")
        return function(question.frames.copy(), question.instruction, **options)

    return call


def sharing_weights(policy: Any) -> dict[int, Any]:
    """A memo for `deepcopy`, under which a copy shares the weights of the networks that it is or holds."""
    networks = [
        part for part in (policy, *getattr(policy, "__dict__", {}).values()) if hasattr(part, "named_parameters")
    ]
    return {id(weight): weight for network in networks for _, weight in network.named_parameters()}


class UserPolicy(Policy):
    """A function, or an object that is called or has `act`. One with `reset` remembers, so each episode gets a copy."""

    def __init__(self, policy: Any, name: str, imports: Callable[[], Any] = nullcontext) -> None:
        """The policy's own code runs in the context that `imports` gives."""
        self.name = name
        self.imports = imports
        self.sees_every_step = isinstance(policy, LeRobotPolicy)
        self.remembers = hasattr(policy, "reset")
        self.copies = [policy]
        self.calls = [self.call_of(policy)]
        if self.remembers:
            try:
                self.one_at_a_time = inspect.isfunction(policy) or self.another() is policy
            except (TypeError, RuntimeError, copy.Error):  # it holds a socket, a lock or the like
                self.one_at_a_time = True

    def call_of(self, policy: Any) -> Callable[[Question], Any]:
        if isinstance(policy, LeRobotPolicy):
            return lambda asked: policy.answer(asked.frames, asked.instruction, asked.state, asked.stride)
        return with_options(getattr(policy, "act", policy), self.name)

    def another(self) -> Any:
        return copy.deepcopy(self.copies[0], sharing_weights(self.copies[0]))

    def reset(self, count: int) -> None:
        if self.remembers:
            while len(self.copies) < count:
                self.copies.append(self.another())
                self.calls.append(self.call_of(self.copies[-1]))
            with self.imports():
                for policy in self.copies[:count]:
                    policy.reset()

    def act(self, questions: list[Question]) -> list[Any]:
        with self.imports():
            return [self.calls[question.episode if self.remembers else 0](question) for question in questions]


def load(spec: str, cameras: Sequence[Camera], stride: int = 1, python: str | None = None) -> Policy:
    """FILE.py:NAME, or a LeRobot policy's folder. It will be shown a frame at least every `stride` steps."""
    if python:
        return Elsewhere(python, spec, cameras, stride)
    imports: Callable[[], Any] = nullcontext
    if is_lerobot(spec):
        policy: Any = read_folder(spec)
    else:
        imports = neighbours_of(spec).first
        policy = named_in_file(spec)
    if inspect.isclass(policy):
        with imports():
            policy = policy()
    parts = policy if isinstance(policy, tuple) else (policy,)  # a LeRobot policy may come with its two processors
    if parts and hasattr(parts[0], "select_action"):
        policy = LeRobotPolicy(parts[0], cameras, *parts[1:3])
        policy.warn_of(stride)
    return UserPolicy(policy, spec, imports)


# ------------------------------------------------------------------------------------------------- in another Python
# The two sides exchange lines of JSON, and arrays as .npy files, which every version of numpy reads.


def to_line(message: Any) -> str:
    def packed(value: Any) -> dict[str, str]:
        file = io.BytesIO()
        np.save(file, as_array(value), False)
        return {"npy": base64.b64encode(file.getvalue()).decode()}

    return json.dumps(message, default=packed)


def from_line(line: str) -> Any:
    def unpacked(value: dict[str, Any]) -> Any:
        return np.load(io.BytesIO(base64.b64decode(value["npy"]))) if "npy" in value else value

    return json.loads(line, object_hook=unpacked)


class Elsewhere(Policy):
    """A policy in a process of another Python, whose packages need not go with ours."""

    def __init__(self, python: str, spec: str, cameras: Sequence[Camera], stride: int) -> None:
        self.spec = spec
        serve = "import sys; sys.path.insert(0, sys.argv[1]); from support import policies; policies.serve()"
        command = [python, "-c", serve, str(Path(__file__).resolve().parents[2])]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        try:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        except OSError as error:
            raise InputError(f"--policy_python {python} cannot be run: {error.strerror}") from error
        weakref.finalize(self, self.process.kill)
        self.one_at_a_time, self.sees_every_step = self.ask("load", spec, list(cameras), stride)

    def ask(self, *message: Any) -> Any:
        assert self.process.stdout
        try:
            print(to_line(message), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        except BrokenPipeError:
            line = ""
        require(line, f"the process of {self.spec} has ended; its error is above")
        refusal, answer = from_line(line)
        require(not refusal, refusal)
        return answer

    def reset(self, count: int) -> None:
        self.ask("reset", count)

    def act(self, questions: list[Question]) -> list[Any]:
        return self.ask("act", *questions)


def serve() -> None:
    """The other side of `Elsewhere`."""
    end_with(os.getppid())  # a policy that hangs would never see that its input has ended
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the policy prints is not an answer
    sys.path.pop(0)  # our folder, whose data.py and model.py would hide the user's
    policy = Policy()
    for line in sys.stdin:
        command, *values = from_line(line)
        refusal = ""
        answer: Any = None
        try:
            if command == "load":
                spec, cameras, stride = values
                policy = load(spec, [Camera(*camera) for camera in cameras], stride)
                answer = policy.one_at_a_time, policy.sees_every_step
            elif command == "reset":
                policy.reset(*values)
            else:
                answer = list(map(without_extras, policy.act([Question(*question) for question in values])))
        except InputError as error:
            refusal = str(error)
        print(to_line([refusal, answer]), file=answers, flush=True)
