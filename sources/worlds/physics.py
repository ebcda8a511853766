"""world:physics. Rigid-body scenes in the form of the published set: pymunk, 800 × 600 px, 60 frames a second."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from sources.formats.scenes import Scene, Scenes, corners
from sources.worlds.world import Canvas, Generated, place

KINDS = ("projectile", "bounce", "billiards", "head_on", "ramp", "stack", "pendulum", "wind", "pong", "bowling")
FRAMES = 100
PER_FILE = 100  # scenes
LEFT, RIGHT = 10, 790
FLOOR, CEILING = 50, 590
BOX = [(LEFT, FLOOR), (RIGHT, FLOOR), (RIGHT, CEILING), (LEFT, CEILING)]


class Builder:
    """A pymunk space that keeps a scene's header as it is filled."""

    def __init__(self, rng: np.random.Generator, gravity: tuple[float, float]) -> None:
        import pymunk

        self.pymunk = pymunk
        self.rng = rng
        self.space = pymunk.Space()
        self.space.gravity = gravity
        self.bodies: list[Any] = []
        self.rows: dict[str, list[list[float]]] = {"objects": [], "statics": [], "joints": []}
        for index in range(4):
            self.segment(*BOX[index - 1], *BOX[index])

    def segment(self, x1: float, y1: float, x2: float, y2: float) -> None:
        shape = self.pymunk.Segment(self.space.static_body, (x1, y1), (x2, y2), 2)
        shape.friction = 0.5
        shape.elasticity = 0.95
        self.space.add(shape)
        self.rows["statics"].append([0, x1, y1, x2, y2, shape.friction, shape.elasticity])

    def body(self, x: float, y: float, vx: float = 0, vy: float = 0, box: tuple[float, float] | None = None) -> None:
        """A ball, or a box of the given size. It moves up until it is clear of the others."""
        uniform = self.rng.uniform
        body = self.pymunk.Body()
        width, height = box or [uniform(36, 64)] * 2
        while not box and any(math.dist((x, y), other.position) < 66 for other in self.bodies):
            y = y + 70 if y < 480 else y - 330
        shape = self.pymunk.Poly.create_box(body, box) if box else self.pymunk.Circle(body, width / 2)
        shape.mass = uniform(1, 4)
        shape.friction = uniform(0.1, 0.6)
        shape.elasticity = uniform(0.1, 0.3) if box else uniform(0.6, 0.95)
        body.position = (x, y)
        body.velocity = (vx, vy)
        self.space.add(body, shape)
        self.bodies.append(body)
        self.rows["objects"].append([bool(box), width, height, shape.mass, shape.friction, shape.elasticity])

    def scatter(self, count: int, speed: float) -> None:
        for _ in range(count):
            self.body(*self.rng.uniform((60, 100, -speed, -speed), (740, 540, speed, speed)))

    def pin(self, x: float, y: float) -> None:
        self.space.add(self.pymunk.PinJoint(self.space.static_body, self.bodies[-1], (x, y)))
        self.rows["joints"].append([0, -1, len(self.bodies) - 1, x, y, 0, 0])

    def run(self, kind: str) -> Scene:
        states = []
        for _ in range(FRAMES):
            self.space.step(1 / 60)
            states.append([(*b.position, *b.velocity, b.angle, b.angular_velocity) for b in self.bodies])
        objects, statics, joints = (np.array(rows, dtype=np.float32) for rows in self.rows.values())
        world = np.array([*self.space.gravity, 1 / 60], dtype=np.float32)
        return Scene(kind, world, objects, statics, joints.reshape(-1, 7), np.array(states, dtype=np.float32))


def make_scene(seed: int) -> Scene:
    kind = KINDS[seed % len(KINDS)]
    rng = np.random.default_rng(seed)
    uniform = rng.uniform
    side = rng.choice([-1, 1])
    wind = uniform(-500, 500)
    if kind != "wind":
        wind = math.copysign(0, wind)  # as text this zero has a sign, and stored tokenizers have learned it
    weightless = kind in ("billiards", "pong")
    scene = Builder(rng, gravity=(wind, 0 if weightless else -981))
    if kind == "projectile":
        scene.body(400 - side * uniform(200, 330), uniform(100, 250), side * uniform(200, 700), uniform(300, 850))
    elif kind in ("bounce", "wind", "billiards", "pong"):
        count = rng.integers(2, 5) if kind == "billiards" else rng.integers(1, 4)
        scene.scatter(int(count), speed=600 if weightless else 400)
    elif kind == "head_on":
        height = uniform(200, 450)
        for direction in (-1, 1):
            x = 400 - direction * uniform(100, 250)
            scene.body(x, height + uniform(-15, 15), direction * uniform(200, 500), 200)
    elif kind == "ramp":
        top = uniform(200, 320)
        scene.segment(400 - side * 390, top, 400 + side * uniform(-50, 100), FLOOR)
        scene.body(400 - side * uniform(200, 340), top + uniform(50, 200))
    elif kind == "stack":
        x = uniform(300, 500)
        size = uniform(50, 80), uniform(40, 60)
        for level in range(int(rng.integers(2, 4))):
            scene.body(x + uniform(-6, 6), FLOOR + 2 + size[1] * (level + 0.5), box=size)
        scene.body(x - side * uniform(180, 250), uniform(200, 450), side * uniform(150, 500), uniform(-100, 300))
    elif kind == "pendulum":
        x = uniform(330, 470)
        length = uniform(150, 280)
        angle = side * uniform(0.5, 1.5)
        scene.body(x + length * math.sin(angle), 500 - length * math.cos(angle))
        scene.pin(x, 500)
    else:
        scene.body(400 - side * 320, 86, side * uniform(400, 800))
        for pin in range(3):
            scene.body(400 + side * (50 + 70 * pin), FLOOR + 42, box=(30, 80))
    return scene.run(kind)


class Physics(Generated, Scenes):
    count = 10000

    @cached_property
    def names(self) -> list[str]:
        return [f"scenes_{index:04d}" for index in range(math.ceil(self.count / PER_FILE))]

    def scenes(self, index: int) -> Iterator[Scene]:
        return map(make_scene, range(index * PER_FILE, min((index + 1) * PER_FILE, self.count)))


def draw_scene(scene: Scene, generated: np.ndarray, truth: np.ndarray | None) -> np.ndarray:
    """One frame: the generated objects in outline, over the true ones in grey."""
    canvas = Canvas(400, 300, (0, 0), 800, (250, 250, 247))
    for is_circle, x1, y1, x2, y2, *_ in scene.statics.tolist():
        if is_circle:
            canvas.disc((x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (60, 60, 60))
        else:
            canvas.line([(x1, y1), (x2, y2)], (60, 60, 60), 2)
    for state, fill, outline in ((truth, (190, 190, 190), None), (generated, None, (222, 90, 40))):
        rows = [] if state is None else state.clip(-1e4, 1e4).tolist()
        for (is_box, width, height, *_), (x, y, _, _, angle, _) in zip(scene.objects.tolist(), rows):
            if is_box:
                canvas.polygon(place(corners(width, height), x, y, angle), fill, outline)
            else:
                canvas.disc(x, y, width / 2, fill, outline)
    for _, a, b, x, y, *_ in scene.joints.tolist():
        if b >= 0 and (a >= 0 or x or y):  # the published set leaves out where a joint holds on to the world
            ends = generated[int(a), :2] if a >= 0 else (x, y), generated[int(b), :2]
            canvas.line(np.clip(ends, -1e4, 1e4).tolist(), (222, 90, 40))
    return np.asarray(canvas.finish())[::-1]  # y is up
