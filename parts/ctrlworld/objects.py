"""Which keypoints belong to objects, and which to the robot, as the training episodes show it.

Keypoints have positions in ±1, so a picture is 2 wide. States are standardised, and actions are scaled.
"""

from dataclasses import dataclass

import numpy as np

import data
from parts.ctrlworld.conditioning import Roles
from parts.ctrlworld.reader import Reader
from parts.robots.embodiments import has_embodiment
from support.logger import say

FEWEST_EPISODES = 20
MOST_EPISODES = 300
MOST_FRAMES = 2000  # of each
FAR = 0.2  # a keypoint that has gone so far has moved, and not only jittered
LEAST_SPREAD = 0.05  # of an object's positions in the first frames
RESTING = 0.05  # an object moves less than this while the robot sets off, and less than a quarter of its spread
ACTIVE = 0.3  # the least share of a state column's variance that lies within episodes, unless it is an idle joint's


@dataclass
class Clip:
    latents: np.ndarray  # (T, V, C, 1, N)
    states: np.ndarray  # (T, S), with NaN for what is unknown


@dataclass
class Episode(Clip):
    actions: np.ndarray  # (T, A), the first that led to each frame


def read_clip(reader: Reader, window: data.Window, frames: np.ndarray) -> Clip:
    latents = reader.latents(window, frames.clip(window.first, window.end - 1))
    return Clip(latents.astype(np.float32), reader.states(window, frames))


def episodes_of(train: data.Windows, reader: Reader, embodiment: str) -> list[Episode]:
    episodes = []
    for window in data.thinned([own for own in train.episodes() if has_embodiment(embodiment, own)], MOST_EPISODES):
        frames = np.arange(window.first, window.end)[:MOST_FRAMES]
        clip = read_clip(reader, window, frames)
        episodes.append(Episode(clip.latents, clip.states, reader.rows(window, frames)["actions"][:, 0]))
    return episodes


def positions(latents: np.ndarray) -> np.ndarray:
    """(..., V, C, 1, N) → (..., V, N, 2)."""
    return latents[..., :2, 0, :].swapaxes(-1, -2).astype(np.float32)


def travel(points: np.ndarray) -> np.ndarray:
    """(T, ..., D) → (T, ...): how far each is from where it began."""
    return np.linalg.norm(points - points[0], axis=-1)


def spread(values: np.ndarray) -> np.ndarray:
    """(n, ..., D) → (...)."""
    return np.sqrt(values.var(0).sum(-1))


def with_ones(rows: np.ndarray) -> np.ndarray:
    """For a linear regression with an intercept."""
    return np.concatenate([np.nan_to_num(rows), np.ones_like(rows[..., :1])], -1)


def is_object(tracks: list[np.ndarray], episodes: list[Episode], view: int) -> np.ndarray:
    """For each keypoint or number that the `tracks` (T, N, D) follow.

    An object begins each episode in another place, and rests while the robot sets off in this `view`. Later frames
    cannot tell it from the robot, since a demonstrator always goes to the object. An arm that waits for its turn looks
    the same, but its actions tell where it is.
    """
    early = []
    for track, episode in zip(tracks, episodes):
        has_set_off = travel(positions(episode.latents)[:, view]).max(1) > 1.5 * FAR
        early.append(travel(track)[: has_set_off.argmax() + 1 if has_set_off.any() else None].max(0))
    firsts = np.stack([track[0] for track in tracks])
    rests = np.median(early, 0) < np.minimum(RESTING, spread(firsts) / 4)

    actions = with_ones(np.concatenate([episode.actions for episode in episodes]))
    weights, *_ = np.linalg.lstsq(actions, np.nan_to_num(np.concatenate(tracks)).reshape(len(actions), -1))
    told = with_ones(np.stack([episode.actions[0] for episode in episodes])) @ weights
    is_told = spread(firsts - told.reshape(firsts.shape)) < spread(firsts) / 2
    return (spread(firsts) > LEAST_SPREAD) & rests & ~is_told


def find_roles(episodes: list[Episode]) -> Roles | None:
    """None if the robot is not seen to move an object: in a wrist camera, or if it always begins in one place."""
    if len(episodes) < FEWEST_EPISODES:
        return None
    tracks = [positions(episode.latents) for episode in episodes]
    views = range(tracks[0].shape[1])
    objects = np.stack([is_object([track[:, view] for track in tracks], episodes, view) for view in views])
    ways = np.quantile([travel(track).max(0) for track in tracks], 0.75, 0)
    moved = objects & (ways > max(FAR, (ways * objects).max() / 3))  # and not an idle arm that stirs now and then
    robot = (ways > FAR) & ~objects & moved.any(1, keepdims=True)
    if not robot.any():
        return None

    if is_object([episode.states[..., None] for episode in episodes], episodes, moved.sum(1).argmax()).any():
        return None  # a simulator's state holds the objects, and `Dynamics` predicts them better
    within = np.mean([np.nan_to_num(episode.states).var(0) for episode in episodes], 0)
    robot_columns = within > ACTIVE
    if robot_columns.any():  # the state is more exact, and a keypoint that strays to an object would give that away
        robot[:] = False
    return Roles(
        objects=objects.tolist(),
        moved=moved.tolist(),
        robot=robot.tolist(),
        robot_columns=robot_columns.tolist(),
    )


def add_roles(reader: Reader, train: data.Windows) -> None:
    """To a new run's shape, for each embodiment that is seen to move objects."""
    for name, embodiment in reader.embodiments.items():
        episodes = episodes_of(train, reader, name)
        if roles := find_roles(episodes):
            reader.shape.setdefault("roles", [None] * reader.shape["embodiments"])[embodiment["id"]] = roles
            say(f"{name}: {np.sum(roles['moved'])} keypoints follow objects that the robot moves")
        elif episodes:
            say(f"{name}: synthetic misses are off: no keypoint follows an object, or the state holds the objects")
