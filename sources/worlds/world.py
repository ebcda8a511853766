"""What the built-in worlds share: episodes from a seed, a simulator to carry plans out in, and a canvas."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

from sources.base import Episode
from sources.worlds.environment import Environment
from sources.worlds.environment import Generated as Generated
from sources.worlds.environment import Simulator as Simulator

Colour = tuple[int, int, int]


class World(Environment):
    """Actions are numbers in [−1, 1]. A world gives `play`, `simulator`, `draw` and `reached`."""

    format = "world"
    views: tuple[str, ...] = ()
    action_dim = 2
    state_names: tuple[str, ...] = ()
    medians: tuple[str, ...] = ()  # those of its measures that are summed up by their median, not their mean

    @property
    def has_measures(self) -> bool:
        return False

    def open(self) -> None:
        self.choose_cameras(list(self.views))
        self.choose_actions(["action"])
        self.state_keys = ["state"]
        self.column_names = {"action": ["x", "y"] if self.action_dim == 2 else [], "state": list(self.state_names)}

    def episode(self, index: int) -> Episode:
        states, actions, instruction = self.trajectory(index)
        views: dict[str, Iterable] = {c: [partial(self.draw, state, c) for state in states] for c in self.cameras}
        episode = Episode(views, len(states), np.array(actions), np.array(states), instruction, instruction)
        successes = np.array([self.success(state, instruction) for state in states])
        if not np.isnan(successes).any():
            episode.solved = successes > 0
            episode.success = bool(successes.any())
        return episode

    def trajectory(self, index: int) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        return self.play(np.random.default_rng(index))

    def random_actions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, (count, self.action_dim))

    def play(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        """One episode of a scripted, noisy policy: its states, the actions between them, and its instruction."""
        raise NotImplementedError

    def steer(self, state: np.ndarray, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The actions of a person at the arrow keys, from this state on, and the state after each."""
        raise NotImplementedError

    def measure(self, views: np.ndarray, state: np.ndarray) -> dict[str, float]:
        """A world's own scores for predicted views (V, 3, H, W) uint8 of a true state, if it `has_measures`."""
        raise NotImplementedError


class Canvas:
    """Smooth drawing in a world's own units: `span` of them cross the picture, starting from `corner`."""

    def __init__(self, width: int, height: int, corner: Sequence[float], span: float, background: Colour) -> None:
        self.oversample = 4 if width <= 128 else 2
        self.corner = corner
        self.scale = self.oversample * width / span
        self.image = Image.new("RGB", (width * self.oversample, height * self.oversample), background)
        self.pen = ImageDraw.Draw(self.image)

    def pixels(self, points: Iterable[Sequence[float]]) -> list[tuple[float, float]]:
        return [((x - self.corner[0]) * self.scale, (y - self.corner[1]) * self.scale) for x, y in points]

    def polygon(self, points: Iterable[Sequence[float]], colour: Colour | None, outline: Colour | None = None) -> None:
        self.pen.polygon(self.pixels(points), colour, outline, 2 * self.oversample if outline else 0)

    def disc(self, x: float, y: float, radius: float, colour: Colour | None, outline: Colour | None = None) -> None:
        box = self.pixels([(x - radius, y - radius), (x + radius, y + radius)])
        self.pen.ellipse(box, colour, outline, 2 * self.oversample if outline else 0)

    def line(self, points: Iterable[Sequence[float]], colour: Colour, width: int = 1) -> None:
        self.pen.line(self.pixels(points), colour, width * self.oversample)

    def finish(self) -> Image.Image:
        return self.image.reduce(self.oversample)


def place(points: Iterable[Sequence[float]], x: float, y: float, angle: float) -> list[tuple[float, float]]:
    """A body's points in the world."""
    cos = float(np.cos(angle))
    sin = float(np.sin(angle))
    return [(x + cos * px - sin * py, y + sin * px + cos * py) for px, py in points]
