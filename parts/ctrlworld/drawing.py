"""From a codec's paintings to the pictures that are shown, and the training frames that are kept to draw them from."""

import io
from argparse import Namespace
from functools import lru_cache
from typing import TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import data
from parts.ctrlworld.reader import Reader
from sources import Environment
from sources.align import align
from sources.frames import fit, size_of
from support import codecs, metrics
from support.errors import InputError, raise_if_passing, require

NEIGHBOURS = 3  # kept frames that a picture is drawn from, beside the start frame


class Kept(TypedDict):
    """A sample of the training frames, with a row for each camera's picture."""

    jpegs: Tensor  # their bytes, one after another
    ends: Tensor  # of each one's
    latents: Tensor
    actions: Tensor  # the scaled ones that led to it
    cameras: Tensor  # (n, 2): its embodiment's id, and its view


def camera_size(train: data.Windows, codec: codecs.Codec, how: str) -> list[int] | None:
    """Of the part of the first camera's picture that the codec sees. A simulator draws any size, and has none."""
    window = train.window(0)
    if isinstance(window.cache.source, Environment):
        return None
    (frame, *_), *_ = align(window.cache.source, window.fact("item"), window.cache.max_trim).frames([0])
    height, width = size_of(frame)
    if how == "stretch":
        return [height, width]
    scale = (min if how == "crop" else max)(height / codec.size[0], width / codec.size[1])
    return [round(scale * side) for side in codec.size]


def size_for(height: int, camera: list[int] | None, codec: codecs.Codec) -> tuple[int, int]:
    """So many rows, but no more than the camera or the codec has, in the camera's aspect."""
    rows, columns = camera or codec.size
    if camera:
        height = min(height, max(rows, codec.size[0]))
    return height, max(1, round(height * columns / rows))


def keep_frames(train: data.Windows, reader: Reader, count: int, size: tuple[int, int]) -> Kept | None:
    """At most every third frame. Their episodes are decoded again at this size, so there are few of those."""
    windows = data.Windows(train.caches, data.thinned(train.stretches, max(200, count // 5)), 1)
    by_episode: dict[tuple[int, int], list[data.Window]] = {}
    for window in windows.spread(min(count, len(windows) // 3 + 1)):
        by_episode.setdefault(window.key, []).append(window)
    jpegs = []
    rows = []
    for own in by_episode.values():
        cache = own[0].cache
        starts = np.array([window.start for window in own])
        try:
            aligned = align(cache.source, own[0].fact("item"), cache.max_trim)
            kept = aligned.kept_rows(cache.stride, cache.by_time)
            frames = list(aligned.frames([kept[min(start * cache.time_factor, len(kept) - 1)] for start in starts]))
        except InputError as error:  # an episode that comes with latents may have no video
            raise_if_passing(error)
            continue
        sample = reader.rows(own[0], starts)
        for views, latents, actions in zip(frames, sample["latents"], sample["actions"]):
            for view, frame in enumerate(views):
                file = io.BytesIO()
                picture = Image.fromarray(fit(frame, *size, reader.args.fit).transpose(1, 2, 0))
                picture.save(file, "jpeg", quality=90, subsampling=0)
                jpegs.append(np.frombuffer(file.getvalue(), np.uint8))
                rows.append({"latents": latents[view], "actions": actions, "cameras": [sample["embodiment"], view]})
    if not rows:
        return None
    table = data.collate(rows)
    ends = torch.tensor([len(jpeg) for jpeg in jpegs]).cumsum(0)
    return Kept(
        jpegs=torch.from_numpy(np.concatenate(jpegs)),
        ends=ends,
        latents=table["latents"],
        actions=table["actions"],
        cameras=table["cameras"],
    )


def with_detail(frames: Tensor, start: Tensor, decoded_start: Tensor, tolerance: float) -> Tensor:
    """How models of version 0.2.0 are drawn: with what the codec lost of the start, wherever nothing has changed."""
    radius = max(1, min(frames.shape[-2:]) // 32)
    change = (frames - decoded_start).abs().amax(3, keepdim=True)
    nearby = F.avg_pool2d(change.flatten(0, 2), 2 * radius + 1, 1, radius, count_include_pad=False).view_as(change)
    return (frames + (start - decoded_start) * (-nearby / tolerance).exp()).clamp(0, 1)


class Drawer:
    def __init__(
        self, args: Namespace, codec: codecs.Codec, kept: Kept | None, size: tuple[int, int], damping: float = 0.0
    ) -> None:
        self.args = args
        self.damping = damping  # the share of each change that some stored models of version 0.3.0 leave out
        self.codec = codec
        self.kept = kept
        self.size = size
        self.redraws = bool(args.redraw and codec.draw)
        require(
            self.redraws or size == codec.size, f"this model's codec paints only at {codec.size}: leave the size out"
        )
        self.picture = lru_cache(512)(self.decode)
        self.painting = lru_cache(512)(self.paint)

    def decode(self, row: int) -> Tensor:
        assert self.kept
        ends = self.kept["ends"]
        raw = self.kept["jpegs"][ends[row - 1] if row else 0 : ends[row]].numpy().tobytes()
        picture = Image.open(io.BytesIO(raw), formats=["JPEG"])
        return torch.tensor(fit(picture, *self.size, "stretch"), device=self.codec.device)

    def paint(self, row: int) -> Tensor:
        assert self.kept
        return self.codec.decode(self.kept["latents"][row][None, None].to(self.codec.device).float())[0, 0]

    def neighbours(self, by: str, wanted: Tensor, cameras: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each of these latents or actions, the distances and rows of the `count` kept frames nearest in them.

        Those of another camera are infinitely far.
        """
        assert self.kept
        known = self.kept["latents"] if by == "latents" else self.kept["actions"]
        distances = torch.cdist(wanted.flatten(1).float().cpu(), known.flatten(1).float())
        distances[(cameras[:, None] != self.kept["cameras"]).any(-1)] = torch.inf
        return distances.topk(min(count, len(known)), largest=False)

    @staticmethod
    def cameras_of(embodiments: Tensor, frames: int, views: int) -> Tensor:
        """(B × T × V, 2), as in Kept."""
        return torch.cartesian_prod(embodiments.cpu().repeat_interleave(frames), torch.arange(views))

    def nearest_by_action(
        self, actions: Tensor, start: Tensor, embodiments: Tensor, first_actions: Tensor | None = None
    ) -> Tensor:
        """The baseline that has memorised the data: (B, T, V, 3, H, W) for actions (B, T, ...).

        It is the kept frame with the nearest actions. PSNR prefers a mean: given the rollout's `first_actions`, it is
        that of the nearest few and of the start frame, weighted by how near their actions are.
        """
        count, frames = actions.shape[:2]
        views = start.shape[2]
        wanted = actions.flatten(0, 1).repeat_interleave(views, 0)
        cameras = self.cameras_of(embodiments, frames, views)
        distances, rows = self.neighbours("actions", wanted, cameras, 1 if first_actions is None else metrics.NEAREST)
        if first_actions is None:  # then the start stands in only for a camera with no kept frames
            to_start = torch.where(distances.isfinite(), torch.inf, 0)
        else:
            to_start = (actions - first_actions).flatten(2).norm(dim=2).cpu().repeat_interleave(views)[:, None]
        weights = metrics.nearest_weights(torch.cat([to_start, distances], 1)).tolist()
        starts = start.expand(-1, frames, -1, -1, -1, -1).flatten(0, 2)
        pictures = []
        for own_start, own_rows, own_weights in zip(starts, rows, weights):
            picture = own_weights[0] * own_start
            for row, weight in zip(own_rows.tolist(), own_weights[1:]):
                picture.add_(self.picture(row), alpha=weight / 255)
            pictures.append(picture)
        return torch.stack(pictures).unflatten(0, (count, frames, views))

    def __call__(
        self, paintings: Tensor, latents: Tensor, start: Tensor, painted_start: Tensor, embodiments: Tensor
    ) -> Tensor:
        """The pictures (B, T, V, 3, H, W) of these latents, which the codec has painted. The start has T = 1."""
        if self.args.keep_detail and not self.redraws:
            return with_detail(paintings, start, painted_start, self.args.keep_detail)
        if not (self.redraws and self.codec.draw):
            return paintings
        if self.damping:
            paintings = torch.lerp(paintings, painted_start, self.damping)
        count, frames, views = paintings.shape[:3]
        places = [(episode, 0, view) for episode in range(count) for _ in range(frames) for view in range(views)]
        found: list[list[int]] = [[] for _ in places]
        if self.kept and self.args.kept_frames:
            cameras = self.cameras_of(embodiments, frames, views)
            distances, nearest = self.neighbours("latents", latents.flatten(0, 2), cameras, NEIGHBOURS)
            found = [rows[own.isfinite()].tolist() for own, rows in zip(distances, nearest)]
        most = max(map(len, found))
        pictures = []
        for first in range(0, len(places), 8):  # few at once, which then stay in a CPU's cache
            real = []
            painted = []
            for place, rows in zip(places[first : first + 8], found[first : first + 8]):
                starts = 1 + most - len(rows)  # the start frame stands in for those that a camera lacks
                real.append(torch.stack([start[place]] * starts + [self.picture(row) / 255 for row in rows]))
                painted.append(torch.stack([painted_start[place]] * starts + [self.painting(row) for row in rows]))
            own = paintings.flatten(0, 2)[first : first + 8]
            pictures.append(self.codec.draw(own, torch.stack(real), torch.stack(painted)))
        return torch.cat(pictures).clamp(0, 1).unflatten(0, (count, frames, views))
