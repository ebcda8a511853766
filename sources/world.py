"""What the built-in worlds share: episodes from a seed, a simulator to carry plans out in, and a canvas."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sources.base import Episode, Source
from sources.frames import fit
from support.files import digest

Colour = tuple[int, int, int]
Simulator = Callable[[np.ndarray], np.ndarray]  # takes an action, and returns the state after it


class Generated(Source):
    """Data that a seed decides. Editing a world's file changes its fingerprint, and so its cache."""

    count = 0

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.count, self.code])

    @cached_property
    def code(self) -> str:  # type: ignore[override]
        return digest([type(self).__name__, Path(inspect.getfile(type(self))).read_text(), Path(__file__).read_text()])

    @cached_property
    def identity(self) -> str:
        return f"{self.path.name} of {self.count}"


class World(Generated):
    """Actions are two numbers in [−1, 1]."""

    format = "world"
    views: tuple[str, ...] = ()
    action_dim = 2
    medians: tuple[str, ...] = ()  # those of its measures that are summed up by their median, not their mean

    @property
    def has_measures(self) -> bool:
        return False

    def open(self) -> None:
        self.choose_cameras(list(self.views))
        self.choose_actions(["action"])
        self.column_names = {"action": ["x", "y"]}

    @cached_property
    def names(self) -> list[str]:
        return [f"episode_{index:06d}" for index in range(self.count)]

    def episode(self, index: int) -> Episode:
        states, actions, instruction = self.trajectory(index)
        views: dict[str, Iterable] = {c: [partial(self.draw, state, c) for state in states] for c in self.cameras}
        return Episode(views, len(states), np.array(actions), np.array(states), instruction, instruction)

    def trajectory(self, index: int) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        return self.play(np.random.default_rng(index))

    def render(self, state: np.ndarray, height: int, width: int, how: str = "crop") -> np.ndarray:
        """(V, 3, height, width) uint8, just as a cache holds it."""
        return np.stack([fit(partial(self.draw, state, camera), height, width, how) for camera in self.cameras])

    def play(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray], str]:
        """One episode of a scripted, noisy policy: its states, the actions between them, and its instruction."""
        raise NotImplementedError

    def simulator(self, state: np.ndarray) -> Simulator:
        raise NotImplementedError

    def draw(self, state: np.ndarray, camera: str, side: int) -> Image.Image:
        raise NotImplementedError

    def steer(self, state: np.ndarray, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The actions of a person at the arrow keys, from this state on, and the state after each."""
        raise NotImplementedError

    def measure(self, views: np.ndarray, state: np.ndarray) -> dict[str, float]:
        """A world's own scores for predicted views (V, 3, H, W) uint8 of a true state, if it `has_measures`."""
        raise NotImplementedError

    def reached(self, state: np.ndarray, goal: np.ndarray) -> bool:
        raise NotImplementedError

    def is_task(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """Whether this pair counts in the planning score."""
        return True

    def is_hard(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """Whether heading straight for the goal fails."""
        return False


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
