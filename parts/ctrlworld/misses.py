"""What `ObjectDynamics` trains on: recorded clips, and synthetic misses, in which the objects stay where they are.

A demonstrator always goes to the object and closes the gripper, so demonstrations alone teach that the object is
wherever the hand goes. A miss keeps the robot of a recorded clip, and takes the objects from another episode, or
holds the gripper open. This is counterfactual data augmentation, after CoDA (Pitis et al., arXiv 2007.02863).
"""

from dataclasses import dataclass

import numpy as np

import data
from parts.ctrlworld.conditioning import Roles, roles_of
from parts.ctrlworld.objects import FAR, Clip, Episode, episodes_of, positions, read_clip, travel, with_ones
from parts.ctrlworld.reader import Reader
from parts.robots.embodiments import embodiment_of

CLIPS = 2  # for each training window
STEPS = 12  # in a clip. With 4, the model often lets go of an object that it has just grasped
NO_PAST = 0.1  # share of the clips that begin as a rollout does, with no frame before
SWAPPED = 0.25  # share of the training windows that get another episode's objects
OPEN_SHARE = 0.35  # of the misses, in which the gripper stays open
SLOW = 0.8  # of the robot's mean speed
LEAST_REACH = 0.04
CLEARANCE = 1.4  # reaches, from which the robot has surely missed
JITTER = 0.27  # reaches, by which each keypoint of a grasped object is shifted
LOOK_NOISE = 0.2  # on a keypoint's other numbers
STATE_NOISE = 0.1


@dataclass
class Carry:
    """An episode in which the robot moves an object, and three of its frames."""

    episode: Clip
    touches: int  # the last before the object stirs
    sets_off: int
    arrives: int


def find_carries(episodes: list[Episode], moved: np.ndarray) -> list[Carry]:
    carries = []
    for episode in episodes:
        distances = travel(positions(episode.latents))[:, moved].max(1)
        if distances.max() > FAR:
            sets_off = int((distances > FAR).argmax())
            touches = int(np.flatnonzero(distances[:sets_off] < FAR / 2)[-1])
            arrives = int((distances > 0.9 * distances.max()).argmax())
            carries.append(Carry(episode, touches, sets_off, arrives))
    return carries


def find_closing(carries: list[Carry], others: np.ndarray) -> np.ndarray:
    """(S,): how the state changes when the gripper closes. It is 0 for the other columns, or if the robot only pushes.

    A gripper changes in one direction before the object sets off, and is then held while the object travels. So does
    the height of a hand that comes down to push. But while a gripper closes, the robot's keypoints (`others`) are slow.
    """
    lags = np.arange(1, np.median([carry.sets_off for carry in carries]) // 2 + 2, dtype=int)
    before = []
    during = []
    for carry in carries:
        states = np.nan_to_num(carry.episode.states)
        before.append(states[carry.sets_off] - states[(carry.sets_off - lags).clip(0)])
        during.append(np.abs(states[carry.arrives] - states[carry.sets_off]))
    changes = np.median(before, 0)  # (lags, S)
    largest = np.take_along_axis(changes, np.abs(changes).argmax(0)[None], 0)[0]
    is_held = np.abs(largest) > np.maximum(3 * np.median(during, 0), 0.5)

    speeds = []
    weights = []
    for carry in carries:
        path = positions(carry.episode.latents[: carry.arrives + 1])[:, others]
        speeds.append(np.linalg.norm(np.diff(path, axis=0), axis=-1).mean(1))
        steps = np.diff(np.nan_to_num(carry.episode.states[: carry.arrives + 1]), axis=0)
        steps[carry.sets_off :] = 0
        weights.append((steps * np.sign(largest)).clip(0) ** 2)
    speed = np.concatenate(speeds)
    weight = np.concatenate(weights)
    is_slow = speed @ weight < SLOW * speed.mean() * weight.sum(0)
    return largest * (is_held & is_slow)


class Misses:
    """Of one embodiment."""

    def __init__(self, roles: Roles, episodes: list[Episode], carries: list[Carry]) -> None:
        self.objects = np.array(roles["objects"])[:, None, None]
        self.moved = np.array(roles["moved"])
        self.robot = np.array(roles["robot"])
        self.robot_columns = np.array(roles["robot_columns"])
        # Objects are at rest in an episode's first and last frames.
        self.resting_latents = np.concatenate([episode.latents[[0, -1]] for episode in episodes])

        others = ~np.array(roles["objects"]) & self.moved.any(1, keepdims=True)
        closing = find_closing(carries, others) * self.robot_columns
        self.gripper = closing != 0
        approaches = [carry.episode.states[: carry.sets_off] for carry in carries]
        self.open_states = np.stack([states[(np.nan_to_num(states) @ closing).argmin()] for states in approaches])

        # Where the robot finds an object, as a linear function of its pose. Nine in ten are within `reach` of there.
        poses = np.stack([self.poses(carry.episode)[carry.touches] for carry in carries])
        rows = [0 if self.gripper.any() else carry.touches for carry in carries]  # a pusher has shifted it by then
        places = np.stack([self.places(carry.episode.latents[row]) for carry, row in zip(carries, rows)])
        self.weights, *_ = np.linalg.lstsq(poses, places)
        self.reach = max(LEAST_REACH, np.quantile(np.linalg.norm(poses @ self.weights - places, axis=1), 0.9))

    def places(self, latents: np.ndarray) -> np.ndarray:
        """(..., 2): the middle of the objects that the robot moves."""
        return positions(latents)[..., self.moved, :].mean(-2)

    def poses(self, clip: Clip) -> np.ndarray:
        keypoints = positions(clip.latents)[:, self.robot].reshape(len(clip.latents), -1)
        return with_ones(np.concatenate([keypoints, clip.states[:, self.robot_columns]], 1))

    def make(self, clip: Clip, first: np.ndarray, rng: np.random.Generator) -> None:
        """Turn a clip into a miss, unless the robot would meet the objects that are drawn for it.

        `first` is the first frame of the clip's episode.
        """
        if self.gripper.any() and rng.random() < OPEN_SHARE:
            np.copyto(clip.states, rng.choice(self.open_states), where=self.gripper)
            np.copyto(clip.latents, first, where=self.objects)
            return
        # A gripper has closed in one place. A robot that pushes must stay clear throughout, or it would pass through.
        reached = self.places(first[None]) if self.gripper.any() else self.poses(clip) @ self.weights
        other = rng.choice(self.resting_latents)
        if np.linalg.norm(reached - self.places(other), axis=1).min() > CLEARANCE * self.reach:
            np.copyto(clip.latents, other, where=self.objects)

    def swap_objects(self, sample: data.Sample, rng: np.random.Generator) -> None:
        """In a window for the other networks, which would else steer the robot toward the objects.

        A camera that shows no objects, as on a wrist, now contradicts the others, so it is not scored.
        """
        np.copyto(sample["latents"], rng.choice(self.resting_latents), where=self.objects)
        sample["scored"] = self.moved.any(1)

    def jitter(self, clip: Clip, rng: np.random.Generator) -> None:
        """A grasp works within a tolerance. Without this, the network memorises the few recorded ones."""
        if self.gripper.any():
            noise = self.moved[:, None, None] * rng.standard_normal(clip.latents.shape[1:])
            clip.latents[:, :, :2] += JITTER * self.reach * noise[:, :2]
            clip.latents[:, :, 2:] += LOOK_NOISE * noise[:, 2:]
            clip.states += self.robot_columns * rng.normal(0, STATE_NOISE, len(self.gripper))


class ObjectClips:
    """It adds clips of its episode to a training window, if the model has a network for objects."""

    def __init__(self, train: data.Windows, reader: Reader) -> None:
        self.reader = reader
        self.misses = {}
        for name, embodiment in reader.embodiments.items():
            if roles := roles_of(embodiment, reader.shape):
                episodes = episodes_of(train, reader, name)
                if carries := find_carries(episodes, np.array(roles["moved"])):
                    self.misses[name] = Misses(roles, episodes, carries)

    def __call__(self, sample: data.Sample, window: data.Window, rng: np.random.Generator) -> data.Sample:
        if "roles" not in self.reader.shape:
            return sample
        rows = rng.integers(window.first, window.end - 1, (CLIPS, 1)) + np.arange(-1, STEPS + 1)
        rows[:, 0] += rng.random(CLIPS) < NO_PAST
        clips = [read_clip(self.reader, window, own) for own in rows]
        if misses := self.misses.get(embodiment_of(window)):
            first = self.reader.latents(window, np.array([window.first]))[0]
            for clip in clips:
                if rng.random() < self.reader.args.miss_rate:
                    misses.make(clip, first, rng)
                misses.jitter(clip, rng)
            if rng.random() < SWAPPED:
                misses.swap_objects(sample, rng)
        return sample | {
            "clip_latents": np.stack([clip.latents for clip in clips]),
            "clip_states": np.stack([clip.states for clip in clips]),
            "clip_inside": rows[:, 2:] < window.end,
        }
