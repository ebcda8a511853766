"""The two encodings that write a whole scene as one sequence: of numbers, or of text.

`encode` gives a scene's header and frames as ids, the values that each id carries, and where the loss begins. `write`
is the same sequence as a coroutine: it yields what the model reads, and is sent the model's next token.
"""

import itertools
import math
import re
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from parts.moe.relative import BINS, median_bin
from sources import Scene
from support.errors import import_extra
from support.storage.files import digest

VALUES = 16  # numbers that a token of the numeric encoding carries beside its id
Tokens = tuple[np.ndarray, np.ndarray]  # ids (T,) and values (T, VALUES)
Writer = Generator[Tokens, int, None]
MU = 1000.0


class NumericEncoding:
    """Three tokens an object a frame: the changes in vx, vy and spin, in μ-law bins. Positions are their running sums.

    Each input also carries the numbers of the object that is written next, all computed from what came before.
    """

    # The ids after the bins
    GRAVITY = BINS
    STATIC = BINS + 1  # one for each of the two shapes
    JOINT = BINS + 3  # three kinds
    OBJECT = BINS + 6  # two shapes
    PAD = BINS + 8
    size = BINS + 9
    identity = "numeric"

    RANGE = np.array([2500, 2500, 100], np.float32)  # largest changes: px/s, px/s, rad/s
    PLACE = [0, 1, 4]  # columns of a state
    VELOCITY = [2, 3, 5]

    def to_bins(self, change: np.ndarray) -> np.ndarray:
        squeezed = np.sign(change) * np.log1p(MU * np.minimum(np.abs(change) / self.RANGE, 1)) / math.log1p(MU)
        return np.rint(squeezed * (BINS // 2)).astype(np.int64) + BINS // 2

    def to_change(self, token: int, part: int) -> float:
        squeezed = token / (BINS // 2) - 1
        return math.copysign(self.RANGE[part] * math.expm1(abs(squeezed) * math.log1p(MU)) / MU, squeezed)

    def moved(self, scene: Scene, states: np.ndarray) -> np.ndarray:
        """A frame later, at the same velocities. This sum is all that decoding knows of physics."""
        states = states.copy()
        states[..., self.PLACE] += scene.timestep * states[..., self.VELOCITY]
        return states

    def describe(self, scene: Scene, states: np.ndarray, part: Any = 0) -> np.ndarray:
        """States (..., objects, 6) → the values that a token carries about each object, scaled to about ±1."""
        is_box = scene.objects[:, 0]
        half_size = scene.objects[:, 1:3] / 2
        centre = states[..., :2] - np.array([400, 300], np.float32)
        values = np.empty((*states.shape[:-1], VALUES), np.float32)
        values[..., 0:2] = (centre - half_size) / 400  # its bounding box, unrotated
        values[..., 2:4] = (centre + half_size) / 400
        values[..., 4:7] = states[..., self.VELOCITY] / np.array([800, 800, 40], np.float32)
        values[..., 7] = np.sin(2 * states[..., 4]) * is_box / 4  # tilt
        values[..., 8] = is_box / 2
        values[..., 9] = np.log(scene.objects[:, 3]) / 16  # mass
        values[..., 10:12] = scene.objects[:, 4:] / 2  # friction and elasticity
        values[..., 12:14] = scene.gravity / 2000
        values[..., 14] = np.arange(len(is_box)) / 16  # which object
        values[..., 15] = part  # which of its three tokens comes next
        return values.clip(-4, 4)

    def header(self, scene: Scene, state: np.ndarray) -> Tokens:
        """A token for gravity, and one for each static shape, joint and object."""
        world = np.zeros((1, VALUES), np.float32)
        world[0, 11] = scene.timestep * 10
        world[0, 12:14] = scene.gravity / 2000
        statics = np.zeros((len(scene.statics), VALUES), np.float32)
        statics[:, :4] = scene.statics[:, 1:5] / 400 - (1, 0.75, 1, 0.75)  # its ends, from the centre of the screen
        statics[:, 10:12] = scene.statics[:, 5:] / 2  # friction and elasticity
        joints = np.zeros((len(scene.joints), VALUES), np.float32)
        joints[:, :4] = scene.joints[:, 3:] / 400 - (1, 0.75, 0, 0)  # its anchors
        joints[:, 13:15] = scene.joints[:, 1:3] / 16  # its bodies
        objects = self.describe(scene, self.moved(scene, state), part=-1)
        ids = [
            [self.GRAVITY],
            self.STATIC + scene.statics[:, 0],
            self.JOINT + scene.joints[:, 0],
            self.OBJECT + scene.objects[:, 0],
        ]
        return np.concatenate(ids).astype(np.int64), np.concatenate([world, statics, joints, objects])

    def cost(self, scene: Scene) -> tuple[int, int]:
        """Tokens before the first generated one, and in a frame."""
        return 2 + len(scene.statics) + len(scene.joints) + len(scene.objects), 3 * len(scene.objects)

    def encode(self, scene: Scene, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        bins = self.to_bins(np.diff(states[..., self.VELOCITY], axis=0))  # (frames − 1, objects, 3)
        # What is known before each of an object's three tokens: its new vx after the first, and vy after the second.
        known = np.stack([self.moved(scene, states[:-1])] * 3)
        known[1:, ..., 2] = states[1:, :, 2]
        known[2:, ..., 3] = states[1:, :, 3]
        values = self.describe(scene, known, part=np.arange(3)[:, None, None])
        values = np.moveaxis(values, 0, 2).reshape(-1, VALUES)  # in the order of the bins
        header_ids, header_values = self.header(scene, states[0])
        ids = np.concatenate([header_ids, [self.PAD], bins.ravel()])
        return ids, np.concatenate([header_values, values]), len(header_ids) + 1

    def write(self, scene: Scene, frames: list[np.ndarray], count: int, room: int) -> Writer:
        """Appends `count` states to `frames`."""
        unread_ids, unread_values = self.header(scene, frames[-1])
        token = self.PAD
        for _ in range(count):
            state = self.moved(scene, frames[-1])
            for index, part in itertools.product(range(len(state)), range(3)):
                values = self.describe(scene, state, part)[index]
                token = yield np.append(unread_ids, token), np.vstack([unread_values, values])
                state[index, self.VELOCITY[part]] += self.to_change(token, part)
                unread_ids = unread_ids[:0]  # the header is read once
                unread_values = unread_values[:0]
            frames.append(state)

    def choose(self, logits: Tensor) -> Tensor:
        return median_bin(logits)


class TextEncoding:
    """The reference's way: decimal text through BPE. Unlike the reference's, the header has sizes and materials."""

    NUMBER = r"(-?\d{1,6}\.\d+)"
    LINE = re.compile(rf"obj_(\d+): pos=\({NUMBER}, {NUMBER}\), vel=\({NUMBER}, {NUMBER}\), a={NUMBER}, av={NUMBER}\n")

    def __init__(self, definition: str) -> None:
        self.bpe = import_extra("tokenizers").Tokenizer.from_str(definition)
        self.identity = f"text {digest(definition)}"
        self.size = self.bpe.get_vocab_size()

    @classmethod
    def train(cls, scenes: Sequence[Scene], size: int) -> str:
        """A tokenizer's definition, in which no token spans two lines or mixes digits with letters."""
        tokenizers = import_extra("tokenizers")
        splitters = tokenizers.pre_tokenizers
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
        lines = splitters.Split("\n", "merged_with_previous")
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        bpe.pre_tokenizer = splitters.Sequence([lines, splitters.Digits(), as_bytes])
        bpe.decoder = tokenizers.decoders.ByteLevel()
        texts = [cls.header(scene) + "".join(map(cls.frame, scene.states[::20])) for scene in scenes]
        alphabet = splitters.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        bpe.train_from_iterator(texts, trainer)
        return bpe.to_str()

    @staticmethod
    def header(scene: Scene) -> str:
        tables = {"World": scene.world[None], "Static": scene.statics, "Joint": scene.joints, "Object": scene.objects}
        lines = []
        for name, rows in tables.items():
            for row in rows.tolist():
                numbers = " ".join(f"{number:.3g}" for number in row)
                lines.append(f"{name}: {numbers}\n")
        return "".join(lines)

    @staticmethod
    def frame(state: np.ndarray) -> str:
        line = "obj_{}: pos=({:.1f}, {:.1f}), vel=({:.1f}, {:.1f}), a={:.2f}, av={:.2f}\n"
        return "Frame:\n" + "".join(line.format(index, *row) for index, row in enumerate(state.tolist()))

    @staticmethod
    def no_values(ids: np.ndarray) -> np.ndarray:
        return np.zeros((len(ids), 0), np.float32)

    def ids(self, text: str) -> np.ndarray:
        return np.array(self.bpe.encode(text, add_special_tokens=False).ids, dtype=np.int64)

    def cost(self, scene: Scene) -> tuple[int, int]:
        frame = len(self.ids(self.frame(scene.states[-1]))) + 4 * len(scene.objects)  # numbers can grow
        return len(self.ids(self.header(scene))) + frame, frame

    def encode(self, scene: Scene, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        given = self.ids(self.header(scene) + self.frame(states[0]))
        ids = np.concatenate([given, self.ids("".join(map(self.frame, states[1:])))])
        return ids, self.no_values(ids), len(given)

    def write(self, scene: Scene, frames: list[np.ndarray], count: int, room: int) -> Writer:
        """Text is not constrained. An object whose line does not parse stays as it was."""
        unread, _, _ = self.encode(scene, frames[-1][None])
        written: list[int] = []
        lines = 0
        while len(written) < max(room, 1) and lines < count * (1 + len(scene.objects)):
            token = yield unread, self.no_values(unread)
            written.append(token)
            lines += self.bpe.decode([token]).count("\n")
            unread = np.array([token])
        texts = self.bpe.decode(written).split("Frame:")[1:]
        texts += [""] * count  # for frames that it never began
        for text in texts[:count]:
            state = frames[-1].copy()
            for digits, *numbers in self.LINE.findall(text):
                index = int(digits[:6])
                if index < len(state):
                    state[index] = np.array(numbers, np.float32)
            frames.append(state)

    def choose(self, logits: Tensor) -> Tensor:
        return logits[:, : self.size].argmax(-1)


SceneEncoding = NumericEncoding | TextEncoding


def send(writer: Writer, token: int) -> Tokens | None:
    """What the model reads next, or None if the writer has finished."""
    try:
        return writer.send(token)
    except StopIteration:
        return None
