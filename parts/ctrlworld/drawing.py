"""From decoded frames to the pictures that are shown, and the reference frames that are warped to make them."""

import io
import math
from argparse import Namespace
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, TypedDict

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

import data
from parts.ctrlworld import warping
from parts.ctrlworld.reader import Reader
from parts.legacy.pictures import finished
from sources import Environment, fit
from support import metrics, ranks
from support.checkpoints import Checkpoint
from support.errors import InputError, raise_if_passing, require
from support.frozen import codecs
from support.logger import say

NEIGHBOURS = 3  # reference frames that are warped for a picture, beside the rollout's first frame
AT_ONCE = 128  # pictures that are warped together
CPU_AT_ONCE = 8  # which then stay in its cache
REMEMBERED_PIXELS = 1 << 25  # of the reference frames that stay decoded: 512 frames of 256 × 256


class Kept(TypedDict):
    """A sample of the training frames, with a row for each camera's picture."""

    jpegs: Tensor  # their bytes, one after another
    ends: Tensor  # of each one's
    latents: Tensor
    actions: Tensor  # the scaled ones that led to it
    cameras: Tensor  # (n, 2): its embodiment's id, and its view


def camera_size(train: data.Windows, codec: codecs.Codec, how: str) -> list[int] | None:
    """Of the part of the first camera's picture that the codec sees. A simulator renders any size, and has none."""
    window = train.window(0)
    if isinstance(window.cache.source, Environment):
        return None
    height, width = window.cache.camera_sizes(window.episode)[0]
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
            frames = cache.originals(own[0].episode, starts.tolist())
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


def decode_views(codec: codecs.Codec, current: Tensor | list[Tensor], future: Tensor | None = None) -> Tensor:
    """Latents (B, T, V, C, h, w) → the frames after the current one, or that one alone, (B, T', V, 3, H, W) in [0, 1].

    For Wan's VAE, `current` is a list with each window's `codecs.lead_in`, since their lengths differ.
    """
    if isinstance(current, list):
        futures = [None] * len(current) if future is None else future.split(1)
        return torch.cat([decode_views(codec, own[None], ahead) for own, ahead in zip(current, futures)])
    clips = rearrange(current.float(), "b t v c h w -> (b v) t c h w")
    if future is None:
        frames = codec.decode_current(clips)
    else:
        frames = codec.decode_after(clips, rearrange(future.float(), "b t v c h w -> (b v) t c h w"))
    return rearrange(frames, "(b v) t c h w -> b t v c h w", b=len(current))


class Drawer:
    def __init__(
        self,
        args: Namespace,
        codec: codecs.Codec,
        kept: Kept | None,
        size: tuple[int, int],
        camera: list[int] | None = None,
    ) -> None:
        self.camera = camera
        self.args = args
        self.codec = codec
        self.kept = kept
        self.size = size
        self.redraws = args.redraw and codec.can_be_warped
        self.draw = codec.draw or warping.draw
        require(
            self.redraws or size == codec.size, f"this model's codec decodes only at {codec.size}: leave the size out"
        )

    @cached_property
    def picture(self) -> Callable[[int], Tensor]:
        return lru_cache(REMEMBERED_PIXELS // math.prod(self.size))(self.decode)

    @cached_property
    def reconstructed(self) -> dict[int, Tensor]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("picture", "reconstructed")}

    def decode(self, row: int) -> Tensor:
        assert self.kept
        ends = self.kept["ends"]
        raw = self.kept["jpegs"][ends[row - 1] if row else 0 : ends[row]].numpy().tobytes()
        picture = Image.open(io.BytesIO(raw), formats=["JPEG"])
        return torch.tensor(fit(picture, *self.size, "stretch"), device=self.codec.device)

    def reconstructions(self, rows: list[int]) -> Tensor:
        """The codec's reconstructions of these reference frames."""
        assert self.kept
        known = self.reconstructed
        if len(known) * math.prod(self.codec.size) > REMEMBERED_PIXELS // 4:  # these are floats
            known.clear()
        if missing := sorted(set(rows) - known.keys()):
            latents = self.kept["latents"][missing].to(self.codec.device).float()
            # A batch changes the last bits, and on a CPU those must not depend on what happens to be remembered.
            batches = latents[:, None].split(1 if latents.is_cpu else len(missing))
            known.update(zip(missing, torch.cat([self.codec.decode(batch) for batch in batches])[:, 0]))
        return torch.stack([known[row] for row in rows])

    def neighbours(self, by: str, wanted: Tensor, cameras: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each of these latents or actions, the distances and rows of the `count` nearest reference frames.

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

        It is the reference frame nearest in actions. PSNR prefers a mean: given the rollout's `first_actions`, it is
        that of the nearest few and of the start frame, weighted by how near their actions are.
        """
        count, frames = actions.shape[:2]
        views = start.shape[2]
        wanted = actions.flatten(0, 1).repeat_interleave(views, 0)
        cameras = self.cameras_of(embodiments, frames, views)
        distances, rows = self.neighbours("actions", wanted, cameras, 1 if first_actions is None else metrics.NEAREST)
        if first_actions is None:  # then the start stands in only for a camera with no reference frames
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
        self, decoded: Tensor, latents: Tensor, start: Tensor, decoded_start: Tensor, embodiments: Tensor
    ) -> Tensor:
        """The pictures (B, T, V, 3, H, W) of these latents, which the codec has `decoded`. `start` has T = 1."""
        decoded = finished(decoded, start, decoded_start, self.args.legacy)
        if not self.redraws:
            return decoded
        count, frames, views = decoded.shape[:3]
        places = torch.arange(count * frames * views)
        nearest = places.new_zeros(len(places), 0)
        is_found = nearest.bool()
        if self.kept and self.args.kept_frames:
            cameras = self.cameras_of(embodiments, frames, views)
            distances, nearest = self.neighbours("latents", latents.flatten(0, 2), cameras, NEIGHBOURS)
            most = int(distances.isfinite().sum(1).max())
            nearest = nearest[:, :most]
            is_found = distances[:, :most].isfinite()

        def after_start(starts: Tensor, kept: Tensor, part: Tensor) -> Tensor:
            """(n, 1 + K, 3, H, W). The start frame also stands in for those that a camera lacks."""
            found = is_found[part, :, None, None, None].to(kept.device)
            return torch.cat([starts, torch.where(found, kept.unflatten(0, (len(part), -1)), starts)], 1)

        pictures = []
        for part in places.split(CPU_AT_ONCE if decoded.is_cpu else AT_ONCE):
            episodes = part // (frames * views)
            real = start[episodes, 0, part % views][:, None]
            reconstructed = decoded_start[episodes, 0, part % views][:, None]
            if rows := nearest[part].flatten().tolist():
                real = after_start(real, torch.stack([self.picture(row) for row in rows]) / 255, part)
                reconstructed = after_start(reconstructed, self.reconstructions(rows), part)
            pictures.append(self.draw(decoded.flatten(0, 2)[part], real, reconstructed))
        return torch.cat(pictures).clamp(0, 1).unflatten(0, (count, frames, views))


def open_drawer(
    args: Namespace, train: data.Windows, reader: Reader, codec: codecs.Codec, saved: Checkpoint | None
) -> Drawer:
    """Every run has a sample of its training frames for a baseline. Only one that warps them stores them."""
    camera = None
    size = codec.size
    stored_size = codec.size
    if args.redraw and codec.can_be_warped:
        camera = camera_size(train, codec, args.fit)
        usual = 2 * codec.size[0] if camera else codec.size[0]
        size = size_for(args.size or usual, camera, codec)
        stored_size = size_for(max(size[0], 2 * usual), camera, codec)
    kept = None
    if saved and saved.args.get("kept_frames") == args.kept_frames:
        kept = saved.extra.get("drawing", {}).get("kept")
    if codec.decodes and not kept:
        count = 8 if args.smoke else args.kept_frames or 1000
        kept = ranks.on_first(partial(keep_frames, train, reader, count, stored_size))
    drawer = Drawer(args, codec, kept, size, camera)
    if drawer.redraws and kept and args.kept_frames and not saved:
        say(f"checkpoints will hold {len(kept['ends'])} training frames to warp; --kept_frames 0 stores none")
    return drawer
