"""The geometry of a scene's shapes: which are near each other, where they touch, and which pass through another.

Every shape is a box with rounded corners. A circle is all corner, a rectangle has none, and a segment has no height.
Nothing here knows of forces.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sources.formats.scenes import Scene

FAR = 1e6  # px: where the shape is that fills an empty place among the neighbours
REACH = 64  # px: shapes whose bounds are further apart need not be found as neighbours
FLAT = 1.0  # px: a side counts as touching wherever it is this close to the nearest point


class Shapes:
    """A scene's objects, then its static shapes, then a point for each joint's hold on the world, and one far away.

    `table` has each one's half width, half height, radius, inverse mass, friction and elasticity.
    """

    def __init__(self, scene: Scene) -> None:
        objects = scene.objects
        statics = scene.statics
        count = len(objects)
        points = count + len(statics)  # the index of the first
        self.table = np.zeros((points + len(scene.joints) + 1, 6), np.float32)
        self.fixed = np.zeros((len(self.table) - count, 6), np.float32)  # the states of all but the objects

        is_box = objects[:, 0]
        self.table[:count, :2] = objects[:, 1:3] / 2 * is_box[:, None]
        self.table[:count, 2] = objects[:, 1] / 2 * (1 - is_box)
        self.table[:count, 3] = 1 / objects[:, 3]
        self.table[:count, 4:] = objects[:, 4:]

        is_circle = statics[:, 0]
        half = (statics[:, 3:5] - statics[:, 1:3]) / 2
        self.table[count:points, 0] = np.hypot(*half.T) * (1 - is_circle)
        self.table[count:points, 2] = half[:, 0] * is_circle
        self.table[count:points, 4:] = statics[:, 5:]
        self.fixed[: len(statics), :2] = statics[:, 1:3] + half
        self.fixed[: len(statics), 4] = np.arctan2(half[:, 1], half[:, 0])
        self.fixed[-1, :2] = FAR

        # The half sizes of upright boxes that hold the shapes however they turn
        self.bounds = np.empty((2, points), np.float32)
        self.bounds[:, :count] = np.hypot(*self.table[:count, :2].T) + self.table[:count, 2]
        self.bounds[:, count:] = np.abs(half).T

        links = []  # a joint from each of its ends: the object, what it is joined to, and the joint's kind from 1 on
        for index, (kind, a, b, *anchors) in enumerate(scene.joints.tolist()):
            for own, other, anchor in ((a, b, anchors[2:]), (b, a, anchors[:2])):
                if own >= 0 and other < 0:  # the published set leaves out where a joint holds on to the world
                    self.fixed[len(statics) + index, :2] = anchor if any(anchor) else FAR
                if own >= 0:
                    links.append((own, points + index if other < 0 else other, 1 + kind))
        self.links = np.array(links, np.int64).reshape(-1, 3)

    def states(self, of_objects: np.ndarray) -> np.ndarray:
        """(T, objects, 6) → (T, shapes, 6)."""
        fixed = np.broadcast_to(self.fixed, (len(of_objects), *self.fixed.shape))
        return np.concatenate([of_objects, fixed], 1)

    def nearest(
        self, places: np.ndarray, frames: np.ndarray, objects: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """For M objects, each in its frame of `places` (2, T, shapes): `count` neighbours, and their joints' kinds.

        They are what it is joined to, and the shapes whose bounds are closest. Objects that are close together cost
        the same in a scene of any size.
        """
        places = places[..., : self.bounds.shape[1]]
        low = places.min(1) - self.bounds
        high = places.max(1) + self.bounds
        in_reach = (low < high[:, objects].max(1)[:, None] + REACH) & (high > low[:, objects].min(1)[:, None] - REACH)
        solid = np.flatnonzero(in_reach.all(0))
        links = self.links[np.isin(self.links[:, 0], objects)] if len(self.links) else self.links
        own, partners, kinds = links.T

        apart = places.take(solid, 2).take(frames, 1) - places[:, frames, objects, None]  # (2, M, solid)
        gaps = np.maximum(*(np.abs(apart) - self.bounds[:, None, solid]))
        to_solid = np.where(solid == objects[:, None], np.inf, gaps)
        to_partners = np.where(own == objects[:, None], np.float32(-FAR), np.inf)
        to_nothing = np.full((len(objects), count), FAR, np.float32)
        chosen = np.hstack([to_solid, to_partners, to_nothing]).argpartition(count - 1)[:, :count]
        shapes = np.concatenate([solid, partners, np.full(count, len(self.table) - 1)])
        joints = np.zeros(len(shapes), np.int8)
        joints[len(solid) : -count] = kinds
        return shapes[chosen], joints[chosen]


# ---------------------------------------------------------------------------------------------------------- contacts
# A vector is a tensor (2, ...).


def dot(a: Tensor, b: Tensor) -> Tensor:
    return a[0] * b[0] + a[1] * b[1]


def left_of(a: Tensor) -> Tensor:
    """Turned by a quarter, anticlockwise."""
    return torch.stack([-a[1], a[0]])


def direction(a: Tensor) -> Tensor:
    return a * (dot(a, a) + 1e-12).rsqrt()


class Box(NamedTuple):
    centre: Tensor
    along: Tensor  # the direction of its width
    across: Tensor  # and of its height
    half_width: Tensor
    half_height: Tensor
    radius: Tensor

    @classmethod
    def of(cls, centre: Tensor, angle: Tensor, sizes: Tensor) -> "Box":
        along = torch.stack([angle.cos(), angle.sin()])
        return cls(centre, along, left_of(along), *sizes)

    @property
    def size(self) -> Tensor:
        return torch.hypot(self.half_width, self.half_height) + self.radius

    def reach(self, way: Tensor) -> Tensor:
        """How far it extends from its centre in a direction."""
        sides = dot(way, self.along).abs() * self.half_width + dot(way, self.across).abs() * self.half_height
        return sides + self.radius

    def way_to(self, point: Tensor) -> Tensor:
        """The direction to a point from the nearest part of the box. Zero if the point is inside."""
        offset = point - self.centre
        x = dot(offset, self.along)
        y = dot(offset, self.across)
        x = x - x.clamp(-self.half_width, self.half_width)
        y = y - y.clamp(-self.half_height, self.half_height)
        return direction(x * self.along + y * self.across)

    def face(self, way: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        """Its outermost part in a direction: where that has its middle along `tangent`, and half its length."""
        middles = []
        halves = []
        for axis, half in ((self.along, self.half_width), (self.across, self.half_height)):
            slope = dot(axis, way)
            flat = torch.minimum(half, FLAT / (2 * slope.abs() + 1e-9))
            middles.append(slope.sign() * (half - flat) * dot(axis, tangent))
            halves.append(flat * dot(axis, tangent).abs())
        return middles[0] + middles[1], halves[0] + halves[1]


def separation(own: Box, other: Box) -> tuple[Tensor, Tensor]:
    """The gap between two shapes, negative where they overlap, and the normal from `other` to `own`.

    By separating axes: the widest gap along their sides' normals, and along the ways from each to the other's centre.
    """
    apart = own.centre - other.centre
    axes = [other.way_to(own.centre), own.way_to(other.centre), other.along, other.across, own.along, own.across]
    ways = torch.stack(torch.broadcast_tensors(*axes), 1)  # (2, 6, ...)
    distances = dot(ways, apart)
    gaps = distances.abs() - own.reach(ways) - other.reach(ways)
    gap, widest = gaps.masked_fill(dot(ways, ways) < 0.5, -FAR).max(0)
    ways = torch.where(distances < 0, -ways, ways)
    return gap, ways.take_along_dim(widest[None, None], 1)[:, 0]


def touching_part(own: Box, other: Box, normal: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
    """Where two shapes face each other: the middle, along `tangent` from the centre of `own`, and half the length."""
    own_middle, own_half = own.face(-normal, tangent)
    other_middle, other_half = other.face(normal, tangent)
    other_middle = other_middle + dot(other.centre - own.centre, tangent)
    low = torch.maximum(own_middle - own_half, other_middle - other_half)
    high = torch.minimum(own_middle + own_half, other_middle + other_half)
    return (low + high) / 2, (high - low).clamp_min(0) / 2


class Bodies(NamedTuple):
    """Shapes in motion."""

    box: Box
    velocity: Tensor
    spin: Tensor
    inverse_mass: Tensor
    friction: Tensor
    elasticity: Tensor
    velocity_change: Tensor  # since the frame before
    spin_change: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Bodies":
        """From (15, ...): a state, a row of `Shapes.table`, and the changes in vx, vy and spin."""
        box = Box.of(rows[:2], rows[4], rows[6:9])
        return cls(box, rows[2:4], rows[5], rows[9], rows[10], rows[11], rows[12:14], rows[14])


class Contacts(NamedTuple):
    """How bodies face others. Across a joint, both count as points."""

    gap: Tensor
    normal: Tensor
    closing: Tensor  # the speed at which their surfaces approach
    sliding: Tensor  # and pass each other, to the left of the normal
    lever: Tensor  # how far to the left of the body's centre they touch
    other_lever: Tensor  # and of the other's
    spread: Tensor  # half the length along which they touch
    depth: Tensor  # how far below the body's centre

    @classmethod
    def of(cls, own: Bodies, other: Bodies, is_joint: Tensor) -> "Contacts":
        is_solid = ~is_joint
        apart = own.box.centre - other.box.centre
        gap, normal = separation(own.box, other.box)
        normal = torch.where(is_joint, direction(apart), normal)
        tangent = left_of(normal)
        lever, spread = touching_part(own.box, other.box, normal, tangent)
        lever = lever * is_solid
        other_lever = (lever + dot(apart, tangent)) * is_solid
        depth = own.box.reach(normal) * is_solid
        other_depth = other.box.reach(normal) * is_solid
        velocity = own.velocity - other.velocity
        closing = own.spin * lever - other.spin * other_lever - dot(velocity, normal)
        sliding = dot(velocity, tangent) - own.spin * depth - other.spin * other_depth
        return cls(gap * is_solid, normal, closing, sliding, lever, other_lever, spread * is_solid, depth)


# ---------------------------------------------------------------------------------------------------- passing through


def passes_through(scene: Scene, states: np.ndarray) -> np.ndarray:
    """For each object, whether in states (T, objects, 6) its centre ever crosses a wall or enters another shape."""
    shapes = Shapes(scene)
    solid = shapes.bounds.shape[1]
    states = shapes.states(states)[:, :solid].astype(float)
    centres = states[..., 0] + 1j * states[..., 1]
    turned_back = np.exp(-1j * states[..., 4])
    half_width, half_height, radius = shapes.table[:solid, :3].T
    passes = []
    for index in range(len(scene.objects)):
        path = (centres[:, index, None] - centres) * turned_back  # (T, shapes): as each of the shapes sees it
        start = path[:-1]
        move = np.diff(path, axis=0) + (1e-9 + 1e-9j)
        # The shares of a move at which it crosses the lines of a box's sides
        across = (np.stack([-half_width, half_width])[:, None] - start.real) / move.real
        upward = (np.stack([-half_height, half_height])[:, None] - start.imag) / move.imag
        enters = np.maximum(across.min(0), upward.min(0))
        leaves = np.minimum(across.max(0), upward.max(0))
        into_box = (enters > 0) & (enters <= np.minimum(leaves, 1))
        closest = start + move * (-start / move).real.clip(0, 1)
        into_circle = (np.abs(closest) < radius) & (np.abs(start) >= radius)
        passes.append(np.where(radius > 0, into_circle, into_box).any())
    return np.array(passes)
