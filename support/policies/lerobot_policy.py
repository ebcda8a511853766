"""A LeRobot policy, given the observations that it was trained on: their names, their shapes and their rate.

It runs in the policy's own Python too, so it imports little.
"""

import copy
import math
import re
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support.errors import InputError, require

EMPTY_CAMERA = re.compile(r"empty_camera_\d+$")  # LeRobot's name for one that is meant to be absent
WEIGHTS = ("model.safetensors", "adapter_model.safetensors")  # a whole policy's, and those of a LoRA on top of one
Observation = dict[str, Any]  # tensors by LeRobot's names, with a batch axis of 1


class Camera(NamedTuple):
    name: str
    size: Sequence[int] = ()  # its own height and width, if a policy is shown frames that were fitted to another
    fit: str = "stretch"  # how they were


def is_lerobot(spec: str) -> bool:
    return Path(spec, "config.json").is_file() and any(Path(spec, name).is_file() for name in WEIGHTS)


def read_folder(folder: str) -> tuple[Any, Any, Any]:
    """The policy in a `pretrained_model` folder, with the processors that normalise its inputs and outputs."""
    try:
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors

        is_adapter = Path(folder, "adapter_config.json").exists()
        if is_adapter:
            from peft import PeftConfig, PeftModel
    except ImportError as error:
        remedy = "give --policy_python, the Python that has it"
        raise InputError(f"{folder} is a LeRobot policy, and {error.name} cannot be imported: {remedy}") from error
    config = PreTrainedConfig.from_pretrained(folder)
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path if is_adapter else folder
    require(base, f"{folder}/adapter_config.json does not name the policy that it adapts, in base_model_name_or_path")
    policy = get_policy_class(config.type).from_pretrained(base, config=config)
    if is_adapter:
        policy = PeftModel.from_pretrained(policy, folder).get_base_model().to(config.device)
    here = {"device_processor": {"device": str(config.device)}}
    return policy, *make_pre_post_processors(config, pretrained_path=folder, preprocessor_overrides=here)


def place_of(name: str, cameras: Sequence[Camera]) -> int | None:
    """The camera that LeRobot's name ends with, or the longest such. Its datasets write a slash as a dot."""
    dotted = [f".{camera.name}".replace("/", ".") for camera in cameras]
    matches = [own for own in dotted if f".{name}".replace("/", ".").endswith(own)]
    return dotted.index(max(matches, key=len)) if matches else None


def resized(picture: Any, size: Sequence[int]) -> Any:
    from torch.nn.functional import interpolate

    return interpolate(picture, tuple(size), mode="bilinear", antialias=True)


def unfitted(picture: Any, camera: Camera) -> Any:
    """(1, 3, H, W) in the camera's own shape again. Padding is cut off, and what was cropped is black."""
    from torch.nn.functional import pad

    if not camera.size or camera.fit == "stretch":
        return resized(picture, camera.size or picture.shape[2:])
    scale = (max if camera.fit == "pad" else min)(own / side for own, side in zip(camera.size, picture.shape[2:]))
    picture = resized(picture, [round(scale * side) for side in picture.shape[2:]])
    rows, columns = (own - side for own, side in zip(camera.size, picture.shape[2:]))  # negative ones cut
    return pad(picture, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


class LeRobotPolicy:
    """It expects an observation at every step, and plans a chunk of actions from the last `n_obs_steps` of them.

    A world model shows a frame only every `stride` steps. So chunks are cut to whole strides, each is planned on a
    frame, and the observations just before that frame are interpolated between it and the one before.
    """

    def __init__(self, policy: Any, cameras: Sequence[Camera], before: Any = None, after: Any = None) -> None:
        self.policy = policy.eval()
        self.cameras = cameras
        self.before = before
        self.after = after
        config = policy.config
        self.chunk = getattr(config, "n_action_steps", None) or getattr(config, "action_chunk_size", 1)
        self.history = getattr(config, "n_obs_steps", 1) - 1  # steps
        anchors = [getattr(step, "relative_step", None) for step in getattr(after, "steps", [])]
        self.is_relative = any(anchor and anchor.enabled for anchor in anchors)
        # A fine-tuned policy keeps its base's names, and its preprocessor renames the dataset's to those.
        renames = [getattr(step, "rename_map", {}) for step in getattr(before, "steps", [])]
        old_names = {new: old for rename_map in renames for old, new in rename_map.items()}
        shapes = {key: tuple(feature.shape) for key, feature in config.input_features.items()}
        self.state_keys = {old_names.get(key, key): shape[0] for key, shape in shapes.items() if len(shape) == 1}
        # One that pads its state or its pictures may have its base's shapes in its features.
        self.pads_state = hasattr(config, "max_state_dim")
        self.pads_pictures = any(getattr(config, key, None) for key in ("resize_imgs_with_padding", "image_resolution"))
        pictures = [key for key, shape in shapes.items() if len(shape) == 3 and not EMPTY_CAMERA.search(key)]
        self.views = {}  # by the name that it takes for a camera: its place among ours, and its size
        for key in pictures:
            name = old_names.get(key, key)
            place = place_of(name, cameras)
            if place is None and key not in old_names and old_names.keys() & pictures:
                continue  # its base had more cameras than the dataset
            ours = ", ".join(camera.name for camera in cameras)
            is_the_only = len(cameras) == len(pictures) == 1
            require(place is not None or is_the_only, f"the policy wants {name}, and the cameras are {ours}")
            self.views[name] = (place or 0, shapes[key][1:])
        self.reset()

    def reset(self) -> None:
        for part in (self.policy, self.before, self.after):
            if hasattr(part, "reset"):
                part.reset()
        self.seen: deque[Observation] = deque(maxlen=self.history + 2)  # one for each frame
        self.actions: list[np.ndarray] = []  # planned, and not yet handed out
        self.calls = 0  # of select_action. It plans when these are a whole number of chunks
        self.anchored = self.after

    def observe(self, frames: np.ndarray, state: np.ndarray | None) -> Observation:
        import torch

        observation = {}
        for key, (place, size) in self.views.items():
            picture = torch.tensor(frames[place])[None] / 255
            camera = self.cameras[place]
            if picture.shape[2:] not in (size, tuple(camera.size)):  # the first, if it learned from our own export
                picture = unfitted(picture, camera)
            observation[key] = picture if self.pads_pictures else resized(picture, size)
        for key, width in self.state_keys.items():
            ours = 0 if state is None else len(state)
            fits = ours == width or (ours and self.pads_state)
            require(fits, f"the policy wants {width} numbers as {key}, and the state has {ours}")
            observation[key] = torch.tensor(state, dtype=torch.float32)[None]
        return observation

    def observation_at(self, frames: float) -> Observation:
        """So many frames after the last one. Ahead of it, the state keeps its velocity and the pictures stay."""
        place = max(0.0, len(self.seen) - 1 + frames)
        later = min(math.ceil(place), len(self.seen) - 1)
        earlier = self.seen[max(0, later - 1)]
        blended = self.state_keys if frames > 0 else earlier
        return self.seen[later] | {key: self.seen[later][key].lerp(earlier[key], later - place) for key in blended}

    def select(self, observation: Observation, instruction: str) -> np.ndarray:
        import torch

        device = next(self.policy.parameters()).device
        batch = {key: value.to(device) for key, value in observation.items()} | {"task": [instruction]}
        batch = self.before(batch) if self.before else batch
        if self.is_relative and self.calls % self.chunk == 0:
            # Relative actions are added to the state that the preprocessor saw last. A copy keeps the chunk's own.
            self.anchored = copy.deepcopy(self.after, {id(self.policy): self.policy})
        self.calls += 1
        with torch.no_grad():
            action = self.policy.select_action(batch)
        return (self.anchored(action) if self.anchored else action)[0].float().cpu().numpy()

    def usable(self, stride: int) -> int:
        """Actions of a chunk, in whole strides. Its last calls are kept back, to show the history of the next."""
        return max(0, self.chunk - self.history) // stride * stride if stride > 1 else 0

    def warn_of(self, stride: int) -> None:
        if stride > 1 and not self.usable(stride):
            print(
                f"WARNING: the policy plans every {self.chunk} steps, and the model shows a frame every {stride}, so "
                "some plans start from an old picture and an extrapolated state. Raise its n_action_steps to "
                f"{stride + self.history}, or train the model with a lower --frame_stride",
                file=sys.stderr,
            )

    def answer(self, frames: np.ndarray, instruction: str, state: np.ndarray | None, stride: int) -> np.ndarray:
        """The `stride` actions that lead to the next frame."""
        self.seen.append(self.observe(frames, state))
        if not self.actions:
            usable = self.usable(stride)
            for back in range(-self.calls % self.chunk if usable else 0, 0, -1):  # the rest of the last chunk
                self.select(self.observation_at(-back / stride), instruction)
            observations = (self.observation_at(ahead / stride) for ahead in range(usable or stride))
            self.actions = [self.select(observation, instruction) for observation in observations]
        actions = self.actions[:stride]
        self.actions = self.actions[stride:]
        return np.stack(actions)
