"""The default encoding of scenes, in which an object sees only what it touches.

sources/formats/scenes.py lists the columns of a scene's tables. A state is x, y, vx, vy, angle and spin.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from sources import Scene, Shapes, geometry

BINS = 401
SENTENCE = 4  # tokens in a sequence of the relative encoding


def median_bin(logits: Tensor) -> Tensor:
    """A bounce spreads its chance over many bins, so the likeliest one is often no bounce."""
    return (logits[:, :BINS].softmax(-1).cumsum(-1) < 0.5).sum(-1)


class Basis(NamedTuple):
    """The axes and units in which each of N objects sees and is seen. Vectors are (2, N)."""

    normal: Tensor  # away from the neighbour that approaches fastest, or up if it has none
    side: Tensor  # ±1: it is mirrored, so that it always moves along its tangent
    speed: Tensor  # in px/s
    size: Tensor  # in px

    @property
    def tangent(self) -> Tensor:
        return self.side * geometry.left_of(self.normal)

    def parts(self, vector: Tensor) -> list[Tensor]:
        return [geometry.dot(vector, self.normal), geometry.dot(vector, self.tangent)]

    def squashed(self, *speeds: Tensor) -> list[Tensor]:
        return [(4 * speed / self.speed).asinh() / 2 for speed in speeds]


class RelativeEncoding:
    """A sentence is one object in one frame. Its tokens carry what it touches, and say how its motion changes.

    As in a graph simulator (Sanchez-Gonzalez et al., arXiv 2002.09405), an object sees no absolute place. It also has
    its own Basis, so that a bounce is the same sentence at any place, angle and speed. The four tokens are μ-law bins
    of the changes in velocity along the normal and the tangent and in spin, and of a shift along the normal.

    `gather` picks rows of the scene on the host. All the rest works on whole batches, on the model's device.
    """

    identity = "relative"
    START = BINS  # the id that begins a sentence
    CANDIDATES = 10  # shapes that are gathered for an object
    NEIGHBOURS = 4  # of which it sees this many
    NEAR = 6.0  # px: if they are this close, or were a frame ago
    SLOW = 16.0  # px/s: the unit of speed when nothing approaches
    RANGE = 100.0  # the largest change, in its units
    MU = 2000.0
    features = 22 + 25 * NEIGHBOURS + SENTENCE

    def gather(
        self, scene: Scene, shapes: Shapes, states: np.ndarray, now: np.ndarray, before: np.ndarray, objects: np.ndarray
    ) -> data.Sample:
        """N objects, each with its candidates after it, in its two frames of `states` (T, shapes, 6).

        Where `before` is `now`, the past is unknown.
        """
        columns = np.moveaxis(states, 2, 0)
        places = np.add(columns[:2], scene.timestep * columns[2:4], order="C")
        candidates, joints = shapes.nearest(places, now, objects, self.CANDIDATES)
        chosen = np.column_stack([objects, candidates])
        rows = states.reshape(-1, 6)
        return {
            "states": rows.take(now[:, None] * states.shape[1] + chosen, 0),  # (N, 1 + CANDIDATES, 6)
            "before": rows.take(before[:, None] * states.shape[1] + chosen, 0),
            "shapes": shapes.table.take(chosen, 0),
            "joints": joints,  # (N, CANDIDATES)
            "world": np.tile(scene.world, (len(objects), 1)),  # (N, 3)
            "has_past": before < now,
        }

    def moved(self, states: Tensor, timestep: Tensor) -> Tensor:
        """(6, ..., N) a frame later, at the same velocities. This sum is all that decoding knows of physics."""
        return torch.cat(
            [states[:2] + timestep * states[2:4], states[2:4], states[4:5] + timestep * states[5], states[5:]]
        )

    def describe(self, found: data.Batch) -> tuple[Tensor, Basis]:
        """The values (N, SENTENCE, features) that each object's tokens carry, and its basis."""
        states, before, shapes = (found[name].permute(2, 1, 0) for name in ("states", "before", "shapes"))
        timestep = found["world"][:, 2]
        change = states - before
        rows = torch.cat([self.moved(states, timestep), shapes, change[2:4], change[5:]]).contiguous()
        own = geometry.Bodies.of(rows[:, :1])

        # The neighbours, (NEIGHBOURS, N): first those that approach fastest or overlap most
        joints = found["joints"].T
        contacts = geometry.Contacts.of(own, geometry.Bodies.of(rows[:, 1:]), joints > 0)
        is_near = contacts.gap + timestep * contacts.closing.clamp_max(0) < self.NEAR
        is_placed = is_near & (rows[0, 1:] < geometry.FAR / 2)  # a joint may hold on to the world at an unknown place
        approach = contacts.closing.clamp_min(0) * (is_placed & (contacts.gap < self.NEAR))
        urgency = torch.where(
            is_placed, approach - contacts.gap, torch.where(is_near, -geometry.FAR, -2 * geometry.FAR)
        )
        order = urgency.topk(self.NEIGHBOURS, 0).indices

        def first(tensor: Tensor) -> Tensor:
            return tensor.gather(-2, order.expand(*tensor.shape[:-2], -1, -1))

        others = geometry.Bodies.of(first(rows[:, 1:]))
        contacts = geometry.Contacts(*map(first, contacts))
        is_placed = first(is_placed)
        own = geometry.Bodies.of(rows[:, 0])

        up = torch.stack([torch.zeros_like(timestep), torch.ones_like(timestep)])
        normal = torch.where(is_placed[0], contacts.normal[:, 0], up)
        passing = geometry.dot(own.velocity - others.velocity[:, 0] * is_placed[0], geometry.left_of(normal))
        basis = Basis(normal, torch.where(passing < 0, -1.0, 1.0), self.SLOW + approach.amax(0), own.box.size)

        about_itself = self.own_values(own, basis, found["world"][:, :2].T * timestep, found["has_past"])
        where_they_touch = self.contact_values(own, others, contacts, basis, first(joints)) * is_placed
        what_they_are = self.neighbour_values(own, others, basis, first(joints)) * first(is_near)
        values = torch.cat([about_itself, where_they_touch.flatten(0, 1), what_they_are.flatten(0, 1)]).T
        which_token = torch.eye(SENTENCE, device=values.device).expand(len(values), -1, -1)
        return torch.cat([values[:, None].expand(-1, SENTENCE, -1), which_token], -1), basis

    def own_values(self, own: geometry.Bodies, basis: Basis, fall: Tensor, has_past: Tensor) -> Tensor:
        """(22, N). `fall` is gravity times the timestep."""
        rim = basis.side * basis.size  # from a spin to a speed
        is_box = own.box.radius == 0
        cos, sin = basis.parts(own.box.along)
        cos_twice = cos.square() - sin.square()
        sin_twice = 2 * cos * sin
        elongation = (own.box.half_width - own.box.half_height) / basis.size
        values = [
            *basis.squashed(*basis.parts(own.velocity), rim * own.spin),
            *basis.squashed(*basis.parts(own.velocity_change), rim * own.spin_change),
            *basis.squashed(*basis.parts(fall)),
            *basis.parts(fall / basis.speed),
            (torch.hypot(*own.velocity) / 4).asinh() / 2,
            (torch.hypot(*own.velocity_change) / 4).asinh() / 2,
            (basis.speed / self.SLOW).log() / 2,
            has_past,
            is_box,
            elongation.abs(),
            elongation * cos_twice,  # its tilt, in terms that a half turn leaves alone
            elongation * sin_twice,
            is_box * 2 * cos_twice * sin_twice,  # and a quarter turn
            (basis.size / 16).log(),
            2 * own.friction - 1,
            2 * own.elasticity - 1,
        ]
        return torch.stack(values)

    def contact_values(
        self, own: geometry.Bodies, others: geometry.Bodies, contacts: geometry.Contacts, basis: Basis, joints: Tensor
    ) -> Tensor:
        """(15, NEIGHBOURS, N)."""
        gap = contacts.gap
        length = torch.hypot(*own.box.centre[:, None] - others.box.centre) * (joints > 0)
        values = [
            torch.ones_like(gap),
            (gap / 8).clamp(-3, 3),  # a pixel decides whether they touch, so the gap comes at several scales
            (gap / 2).tanh(),
            (2 * gap).tanh(),
            (2 * gap - 4).tanh(),
            *basis.parts(contacts.normal),
            (contacts.closing / basis.speed).clamp(-2, 2),
            *basis.squashed(contacts.closing, basis.side * contacts.sliding),
            basis.side * contacts.lever / basis.size,
            (basis.side * contacts.other_lever / others.box.size.clamp_min(1)).clamp(-2, 2),
            contacts.spread / basis.size,
            contacts.depth / basis.size,
            (length / 32).asinh() / 2,
        ]
        return torch.stack(values)

    def neighbour_values(self, own: geometry.Bodies, others: geometry.Bodies, basis: Basis, joints: Tensor) -> Tensor:
        """(10, NEIGHBOURS, N)."""
        values = [
            torch.ones_like(others.spin),
            joints == 1,
            joints > 1,
            others.box.radius == 0,
            others.inverse_mass == 0,
            (own.inverse_mass - others.inverse_mass) / (own.inverse_mass + others.inverse_mass),
            2 * own.friction * others.friction,
            2 * own.elasticity * others.elasticity,
            *basis.squashed(*basis.parts(others.velocity_change)),
        ]
        return torch.stack(values)

    def units(self, basis: Basis) -> Tensor:
        """(SENTENCE, N): what the last bin of each token stands for."""
        spin = basis.side * basis.speed / basis.size
        return self.RANGE * torch.stack([basis.speed, basis.speed, spin, torch.ones_like(spin)])

    def tokens(self, found: data.Batch) -> data.Batch:
        """Sentences (N, SENTENCE), from what `gather` gave and each object's `next` state."""
        values, basis = self.describe(found)
        change = found["next"].T - self.moved(found["states"][:, 0].T, found["world"][:, 2])
        numbers = torch.stack([*basis.parts(change[2:4]), change[5], geometry.dot(change[:2], basis.normal)])
        shares = (numbers / self.units(basis)).clamp(-1, 1).T
        squeezed = shares.sign() * (self.MU * shares.abs()).log1p() / math.log1p(self.MU)
        bins = (squeezed * (BINS // 2)).round().long().contiguous() + BINS // 2
        ids = F.pad(bins[:, :-1], (1, 0), value=self.START)
        return {"ids": ids, "values": values, "targets": bins, "real": torch.ones_like(ids, dtype=torch.bool)}

    def decode(self, found: data.Batch, basis: Basis, bins: Tensor) -> Tensor:
        """The next states (N, 6)."""
        squeezed = bins.T / (BINS // 2) - 1
        shares = squeezed.sign() * (squeezed.abs() * math.log1p(self.MU)).expm1() / self.MU
        along_normal, along_tangent, spin, shift = shares * self.units(basis)
        states = self.moved(found["states"][:, 0].T, found["world"][:, 2])
        states[:2] += shift * basis.normal
        states[2:4] += along_normal * basis.normal + along_tangent * basis.tangent
        states[5] += spin
        return states.T


def joined(samples: list[data.Sample]) -> data.Sample:
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def gather_frame(encoding: RelativeEncoding, scene: Scene, shapes: Shapes, frames: np.ndarray) -> data.Sample:
    """Every object in the last of one or two frames. They are taken in strips, so that each has few candidates."""
    states = shapes.states(frames)
    order = frames[-1, :, 0].argsort()
    strips = []
    for objects in np.array_split(order, math.ceil(len(order) / 128)):
        before = np.zeros_like(objects)
        strips.append(encoding.gather(scene, shapes, states, before + len(frames) - 1, before, objects))
    back = order.argsort()
    return {name: rows[back] for name, rows in joined(strips).items()}
