"""The columns of exported episodes. LeRobot merges only datasets with the same features, so they are the source's."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from parts.trials.rollouts import Rollout
from sources import LeRobot, Source

BOOKKEEPING = {"timestamp": "float32"} | dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")
PICTURES = ("video", "image")


@dataclass
class Layout:
    features: dict[str, Any]  # as in info.json
    cameras: list[str]  # the key of each view
    sizes: dict[str, tuple[int, int]]  # the height and width under each key of pictures
    roles: dict[str, list[str]]  # the keys that hold the "actions", "state", "reward", "success", "end" and "text"
    widths: dict[str, int] = field(default_factory=dict)  # of the columns whose declared shape is of no use
    videos: dict[str, Path] = field(default_factory=dict)  # one of the source's files for each key

    def view(self, key: str) -> int | None:
        return self.cameras.index(key) if key in self.cameras else None

    def width(self, key: str) -> int:
        return self.widths.get(key) or math.prod(self.features[key].get("shape", []))

    def keys(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature["dtype"] in dtypes]


def numeric(dtype: str, width: int = 1, names: list[str] | None = None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": [width], "names": names if len(names or []) == width else None}


def camera_key(camera: str) -> str:
    return camera if camera.startswith("observation.image") else f"observation.images.{camera.replace('/', '.')}"


def usual_layout(source: Source, like: Rollout) -> Layout:
    """For a dataset in another format. Its pictures are PNG files inside the parquet files."""
    first = like.outcomes[0]
    cameras = [camera_key(camera) for camera in source.cameras]
    picture = {"dtype": "image", "shape": [*first.frames.shape[2:], 3], "names": ["height", "width", "channels"]}
    features = dict.fromkeys(cameras, picture)
    features["action"] = numeric("float32", len(like.actions[0]), source.names_of(source.action_keys))
    if first.state is not None:
        features["observation.state"] = numeric("float32", len(first.state), source.names_of(source.state_keys))
    if not math.isnan(like.total_reward):
        features["next.reward"] = numeric("float32")
    if not math.isnan(like.succeeded):
        features["next.success"] = numeric("bool")
    features |= {key: numeric(dtype) for key, dtype in BOOKKEEPING.items()}
    keys = {"actions": "action", "state": "observation.state", "reward": "next.reward", "success": "next.success"}
    return Layout(
        features,
        cameras,
        dict.fromkeys(cameras, first.frames.shape[2:]),
        {role: [key] for role, key in keys.items() if key in features} | {"text": []},
    )


def source_layout(source: LeRobot, like: Rollout) -> Layout:
    features = dict(source.info["features"])
    if not source.v3:  # as LeRobot's converter leaves them
        rate = {"fps": int(source.fps)}
        features = {key: own if own["dtype"] == "video" else own | rate for key, own in features.items()}
    features |= {key: numeric(dtype) for key, dtype in BOOKKEEPING.items() if key not in features}
    roles = {"actions": source.action_keys, "state": source.state_keys, "reward": source.reward_keys}
    roles |= {"success": source.success_keys, "end": list(source.end_columns.end), "text": source.text_keys}
    widths = {key: source.first_rows(key).shape[1] for key in source.action_keys + source.state_keys}
    videos = {}
    for key in [key for key, feature in features.items() if feature["dtype"] == "video"]:
        files = [name for place, name in source.located.items() if place[0] == key]
        files += [name for name in source.files if key in name.split("/")]  # of a camera that is not read
        if files:
            videos[key] = source.file(files[0])
        else:
            del features[key]
    sizes = dict(zip(source.cameras, like.start.camera_sizes))
    for key in [key for key, feature in features.items() if feature["dtype"] in PICTURES and key not in sizes]:
        shape = features[key].get("shape") or sizes[source.cameras[0]]
        height, width = [side for side in shape if side > 4]  # whether its channels come first or last
        sizes[key] = (height, width)
    return Layout(features, source.cameras, sizes, roles, widths, videos)


def layout_of(source: Source, like: Rollout) -> Layout:
    return source_layout(source, like) if isinstance(source, LeRobot) else usual_layout(source, like)


def values_by_role(rollout: Rollout, source: Source) -> dict[str, np.ndarray]:
    """Each is (rows, width). A frame's reward and success go with the last action that led to it. Success lasts."""
    outcomes = rollout.outcomes
    stride = rollout.start.window.cache.stride
    rows = np.arange(len(rollout.actions) + 1)
    values = {"actions": np.array([*rollout.actions, rollout.actions[-1]])}
    values["end"] = (rows[:, None] == rows[-1]) & (outcomes[-1].is_end or source.end_columns.may_be_stops)
    if outcomes[0].state is not None:
        values["state"] = np.array([outcomes[row // stride].state for row in rows])
    if not math.isnan(rollout.total_reward):
        values["reward"] = np.zeros((len(rows), 1))
        values["reward"][stride - 1 : -1 : stride, 0] = [outcome.reward for outcome in outcomes[1:]]
    if not math.isnan(rollout.succeeded):
        is_success = np.zeros((len(rows), 1), bool)
        is_success[stride - 1 : -1 : stride, 0] = [outcome.success > 0.5 for outcome in outcomes[1:]]
        values["success"] = np.logical_or.accumulate(is_success)
    if isinstance(source, LeRobot):  # back to the dataset's own conventions
        for role in source.orders.keys() & values.keys():
            values[role] = values[role][:, np.argsort(source.orders[role])]
        if source.actions_lead == "to":
            for role in {"actions", "reward", "success"} & values.keys():
                values[role] = np.concatenate([values[role][:1] * (role == "actions"), values[role][:-1]])
    return values


def numeric_columns(rollout: Rollout, layout: Layout, source: Source) -> dict[str, np.ndarray]:
    """Those that the model predicts."""
    columns = {}
    for role, values in values_by_role(rollout, source).items():
        first = 0
        for key in layout.roles.get(role, []):
            columns[key] = values[:, first : first + layout.width(key)] if role != "end" else values
            first += layout.width(key)
    return columns
