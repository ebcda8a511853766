"""From a window of a cache to the arrays that the networks take. train_ctrlworld.py lists their shapes."""

import math
from collections.abc import Callable

import numpy as np

import data
from parts.ctrlworld.conditioning import Shape, has_dynamics, scale_actions, scale_state, state_columns
from parts.legacy import kalman, rest
from parts.robots.embodiments import Embodiment, embodiment_of, standardised
from support.flags import Args
from support.frozen import codecs


class Reader:
    def __init__(
        self, args: Args, shape: Shape, embodiments: dict[str, Embodiment], embed_text: Callable[[str], np.ndarray]
    ) -> None:
        self.args = args
        self.shape = shape
        self.embodiments = embodiments
        self.embed_text = embed_text

    def latents(self, window: data.Window, frames: np.ndarray) -> np.ndarray:
        latents = window.cache.frames(window.episode)[frames]
        return data.pad_to(latents, self.shape["views"], *latents.shape[2:])

    def rows(self, window: data.Window, frames: np.ndarray, skip: int = 1) -> data.Sample:
        """These frames, each with all the actions of the `skip` rows up to it. Before the start, the first repeats."""
        embodiment = self.embodiments[embodiment_of(window)]
        frames = np.maximum(frames, window.first)
        action_rows = np.maximum(frames[:, None] + np.arange(1 - skip, 1), window.first)
        actions = window.cache.actions(window.episode)[action_rows]
        actions = actions.reshape(len(frames), -1, window.fact("action_dim"))
        return {
            "latents": self.latents(window, frames),
            "views": np.arange(self.shape["views"]) < len(window.cache.source.cameras),
            "actions": scale_actions(actions, embodiment, self.args, self.shape),
            "state_columns": state_columns(embodiment, self.shape),
            "skip": skip,
            "text": self.embed_text(window.fact("instruction")),
            "embodiment": embodiment["id"],
        }

    def true_states(self, window: data.Window, frames: np.ndarray) -> np.ndarray:
        """Standardised, with NaN for what is unknown, and after the episode's end."""
        embodiment = self.embodiments[embodiment_of(window)]
        raw = window.cache.state(window.episode)[frames.clip(window.first, window.end - 1)]
        return np.where(frames[..., None] < window.end, scale_state(raw, embodiment, self.shape), np.float32(np.nan))

    def states(self, window: data.Window, frames: np.ndarray) -> np.ndarray:
        """As the dynamics take them, which is all unknown if the model predicts none."""
        states = self.true_states(window, frames)
        return states if has_dynamics(self.args, self.shape) else states * np.float32(np.nan)

    def chunk_states(self, window: data.Window, frames: np.ndarray) -> np.ndarray:
        """Likewise, for each training chunk's previous, current and future frames."""
        if "kalman" in self.args.legacy:
            return kalman.start_states(self.true_states(window, frames), frames, self.args)
        return self.states(window, frames)

    def labels(self, window: data.Window, frames: np.ndarray) -> data.Sample:
        """The outcomes in these frames, with NaN for what is unknown, and after the episode's end."""
        embodiment = self.embodiments[embodiment_of(window)]
        rows = frames.clip(window.first, window.end - 1)
        inside = np.where(frames < window.end, np.float32(1), np.float32(np.nan))
        read_states = self.true_states if "kalman" in self.args.legacy else self.states
        mean, deviation = embodiment.get("reward", [math.nan, 1])
        return {
            "state": read_states(window, frames),
            "reward": standardised(window.cache.reward(window.episode)[rows], mean, deviation) * inside,
            "success": window.cache.success(window.episode)[rows] * inside,
            "end": window.cache.end(window.episode)[rows] * inside * (1 if "end" in embodiment else math.nan),
        }

    def rollout(self, frames: int, window: data.Window, rng: np.random.Generator) -> data.Sample:
        """All the past that a chunk can look at, the current frame, and `frames` more."""
        past = self.args.num_history * self.args.history_gap
        sample = self.rows(window, window.start + np.arange(-past, frames + 1))
        if window.cache.time_factor > 1:
            latents = window.cache.frames(window.episode)[codecs.lead_in(window.start + 1)]
            sample["lead_in"] = data.pad_to(latents, codecs.LEAD_IN, *sample["latents"].shape[1:])
            sample["lead_in_length"] = len(latents)
        embodiment = self.embodiments[embodiment_of(window)]
        sample |= {"seed": rng.integers(2**31), "last_states": self.states(window, window.start + np.arange(-1, 1))}
        return sample | rest.entries(embodiment, self.args, self.shape)
