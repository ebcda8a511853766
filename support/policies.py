"""Users' policies behind one interface: functions, objects with `reset`, and LeRobot's, here or in another Python.

In another Python this file is run as a module, so it imports little.
"""

import base64
import copy
import hashlib
import inspect
import io
import json
import os
import re
import runpy
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support.arrays import as_array
from support.errors import InputError, end_with, require

EMPTY_CAMERA = re.compile(r"empty_camera_\d+$")  # LeRobot's name for one that is meant to be absent


class Question(NamedTuple):
    episode: int  # its place in the batch
    frames: np.ndarray  # (V, 3, H, W) uint8
    instruction: str
    state: np.ndarray | None  # (S,) in raw units
    recorded: np.ndarray | None = None  # (n, A): what was done from this moment on, in the episode of its start
    taken: np.ndarray | None = None  # (n, A): what was done since its last answer, if that may differ from the answer


class Policy:
    """It acts in a batch of episodes at once."""

    one_at_a_time = False  # whether a batch may have only one

    def reset(self, count: int) -> None:
        """A batch of so many episodes begins."""

    def act(self, questions: list[Question]) -> list[Any]:
        """For each, raw actions (n, A), or (A,)."""
        raise NotImplementedError


def checked(answer: Any, width: int) -> np.ndarray:
    """A policy's answer as (n, A). It may have a batch axis of 1, be in a dict, or come paired with a state."""
    wanted = f"the policy must return finite actions (n, {width})"
    if isinstance(answer, dict):
        keys = [key for key in ("actions", "action") if key in answer]
        require(keys, f"{wanted}, or a dict with `actions`, and not one with {', '.join(map(str, answer))}")
        answer = answer[keys[0]]
    if isinstance(answer, (tuple, list)) and len(answer) == 2 and isinstance(answer[1], (type(None), dict)):
        answer = answer[0]  # as from Stable-Baselines3's predict
    try:
        actions = as_array(answer).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}, not a {type(answer).__name__}") from error
    require(answer is not None, f"{wanted}, not None")
    actions = actions[0] if actions.ndim == 3 and len(actions) == 1 else np.atleast_2d(actions)
    require(actions.ndim == 2 and len(actions) and actions.shape[1] == width, f"{wanted}, not {actions.shape}")
    require(np.isfinite(actions).all(), "the policy returned actions that are not finite")
    return actions


def named_in_file(spec: str) -> Any:
    """What FILE.py:NAME names. The file is run, and may import its neighbours."""
    file, _, name = spec.rpartition(":")
    require(Path(file).is_file(), f"{spec} is not FILE.py:FUNCTION, with a file that exists")
    sys.path.append(str(Path(file).resolve().parent))
    found = runpy.run_path(file).get(name)
    require(found is not None, f"{file} has no function {name}")
    return found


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

    def __init__(self, policy: Any, name: str) -> None:
        self.name = name
        self.remembers = hasattr(policy, "reset")
        self.copies = [policy]
        self.calls = [self.call_of(policy)]
        if self.remembers:
            try:
                self.one_at_a_time = inspect.isfunction(policy) or self.another() is policy
            except (TypeError, RuntimeError, copy.Error):  # it holds a socket, a lock or the like
                self.one_at_a_time = True

    def call_of(self, policy: Any) -> Callable[[Question], Any]:
        return with_options(getattr(policy, "act", policy), self.name)

    def another(self) -> Any:
        return copy.deepcopy(self.copies[0], sharing_weights(self.copies[0]))

    def reset(self, count: int) -> None:
        if self.remembers:
            while len(self.copies) < count:
                self.copies.append(self.another())
                self.calls.append(self.call_of(self.copies[-1]))
            for policy in self.copies[:count]:
                policy.reset()

    def act(self, questions: list[Question]) -> list[Any]:
        return [self.calls[question.episode if self.remembers else 0](question) for question in questions]


class LeRobotPolicy:
    """Gives a LeRobot policy its inputs by their names. It is asked once for each of a frame's `steps` actions."""

    def __init__(self, policy: Any, cameras: Sequence[str], steps: int, before: Any = None, after: Any = None) -> None:
        self.policy = policy.eval()
        self.before = before
        self.after = after
        self.steps = steps
        config = policy.config
        # A fine-tuned policy keeps its base's names, and its preprocessor renames the dataset's to those.
        renames = [getattr(step, "rename_map", {}) for step in getattr(before, "steps", [])]
        old_names = {new: old for rename_map in renames for old, new in rename_map.items()}
        shapes = {key: tuple(feature.shape) for key, feature in config.input_features.items()}
        self.state_keys = {old_names.get(key, key): shape[0] for key, shape in shapes.items() if len(shape) == 1}
        self.pads_state = hasattr(config, "max_state_dim")  # then the width in its features is its base's
        resizes = getattr(config, "resize_imgs_with_padding", None) or getattr(config, "image_resolution", None)
        pictures = [key for key, shape in shapes.items() if len(shape) == 3 and not EMPTY_CAMERA.search(key)]
        self.views = {}  # by the name that it takes for a camera: its place among ours, and its size
        for key in pictures:
            name = old_names.get(key, key)
            places = [place for place, camera in enumerate(cameras) if f".{name}".endswith(f".{camera}")]
            if not places and key not in old_names and old_names.keys() & pictures:
                continue  # its base had more cameras than the dataset
            is_the_only = len(cameras) == len(pictures) == 1
            require(places or is_the_only, f"the policy wants {name}, and the cameras are {', '.join(cameras)}")
            self.views[name] = (places[0] if places else 0, None if resizes else shapes[key][1:])

    @classmethod
    def from_folder(cls, folder: str, cameras: Sequence[str], steps: int) -> "LeRobotPolicy":
        """A `pretrained_model` folder, with the processors that normalise its inputs and outputs."""
        try:
            from lerobot.configs.policies import PreTrainedConfig
            from lerobot.policies.factory import get_policy_class, make_pre_post_processors
        except ImportError as error:
            remedy = "give --policy_python, the Python that has it"
            raise InputError(f"{folder} is a LeRobot policy, and lerobot cannot be imported: {remedy}") from error
        config = PreTrainedConfig.from_pretrained(folder)
        policy = get_policy_class(config.type).from_pretrained(folder, config=config)
        here = {"device_processor": {"device": str(config.device)}}
        before, after = make_pre_post_processors(config, pretrained_path=folder, preprocessor_overrides=here)
        return cls(policy, cameras, steps, before, after)

    def reset(self) -> None:
        for part in (self.policy, self.before, self.after):
            if hasattr(part, "reset"):
                part.reset()

    def act(self, frames: np.ndarray, instruction: str, state: np.ndarray | None = None) -> np.ndarray:
        import torch

        batch: dict[str, Any] = {}
        for key, (place, size) in self.views.items():
            picture = torch.from_numpy(frames[place])[None] / 255
            size = size or picture.shape[2:]
            batch[key] = torch.nn.functional.interpolate(picture, size, mode="bilinear", antialias=True)
        for key, width in self.state_keys.items():
            ours = 0 if state is None else len(state)
            fits = ours == width or (ours and self.pads_state)
            require(fits, f"the policy wants {width} numbers as {key}, and the state has {ours}")
            batch[key] = torch.tensor(state, dtype=torch.float32)[None]
        device = next(self.policy.parameters()).device
        batch = {key: value.to(device) for key, value in batch.items()} | {"task": [instruction]}
        batch = self.before(batch) if self.before else batch
        with torch.no_grad():
            actions = [self.policy.select_action(dict(batch)) for _ in range(self.steps)]
        actions = [self.after(action) if self.after else action for action in actions]
        return torch.cat(actions).float().cpu().numpy()


def is_lerobot(spec: str) -> bool:
    return os.path.isfile(f"{spec}/config.json") and os.path.isfile(f"{spec}/model.safetensors")


def load(spec: str, cameras: Sequence[str], steps: int, python: str | None = None) -> Policy:
    """FILE.py:NAME, or a LeRobot policy's folder. `steps` actions lead from one frame to the next."""
    if python:
        return Elsewhere(python, spec, cameras, steps)
    if is_lerobot(spec):
        return UserPolicy(LeRobotPolicy.from_folder(spec, cameras, steps), spec)
    policy = named_in_file(spec)
    if inspect.isclass(policy):
        policy = policy()
    parts = policy if isinstance(policy, tuple) else (policy,)  # a LeRobot policy may come with its two processors
    if parts and hasattr(parts[0], "select_action"):
        policy = LeRobotPolicy(parts[0], cameras, steps, *parts[1:3])
    return UserPolicy(policy, spec)


def version_of(spec: str) -> str:
    """It changes when the policy's file does. Nothing is run."""
    file, _, name = spec.rpartition(":")
    if Path(spec).is_dir():
        files = sorted(path for path in Path(spec).iterdir() if path.is_file())
        return repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    return name + hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else ""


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

    def __init__(self, python: str, spec: str, cameras: Sequence[str], steps: int) -> None:
        self.spec = spec
        serve = "import sys; sys.path.insert(0, sys.argv[1]); from support import policies; policies.serve()"
        command = [python, "-c", serve, str(Path(__file__).resolve().parents[1])]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        try:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        except OSError as error:
            raise InputError(f"--policy_python {python} cannot be run: {error.strerror}") from error
        weakref.finalize(self, self.process.kill)
        self.one_at_a_time = self.ask("load", spec, list(cameras), steps)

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
                policy = load(*values)
                answer = policy.one_at_a_time
            elif command == "reset":
                policy.reset(*values)
            else:
                answer = policy.act([Question(*question) for question in values])
        except InputError as error:
            refusal = str(error)
        print(to_line([refusal, answer]), file=answers, flush=True)
