"""What the world model trains on: its robots, the shape that they give the network, and what --init knows of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from parts.ctrlworld.conditioning import Shape
from parts.ctrlworld.drawing import Drawer
from parts.ctrlworld.reader import Reader
from parts.robots.embodiments import (
    Embodiment,
    check_known,
    embodiment_of,
    find_embodiments,
    inherit_embodiments,
    scaled_width,
    state_width,
)
from support import checkpoints, convert, resume
from support.checkpoints import Checkpoint
from support.errors import require
from support.flags import Args
from support.frozen import codecs
from support.logger import say
from support.run import Run


def find_shape(caches: list[Any], embodiments: dict[str, Embodiment], scale: float, text_width: int) -> Shape:
    latent_shapes = {tuple(cache.index["shape"][1:]) for cache in caches}
    require(len(latent_shapes) == 1, "the datasets' latents differ in shape")
    return Shape(
        views=max(len(cache.source.cameras) for cache in caches),
        latent=list(latent_shapes.pop()),
        latent_scale=scale,
        action_count=max(cache.action_count for cache in caches),
        action_dim=max(map(scaled_width, embodiments.values())),
        text_width=text_width,
        embodiments=max(len(embodiments), *(embodiment["id"] + 1 for embodiment in embodiments.values())),
        state_dim=max(map(state_width, embodiments.values())),
    )


def describe_data(
    args: Args,
    train: data.Windows,
    codec: codecs.Codec,
    text_width: int,
    saved: Checkpoint | None,
    start: Checkpoint | None,
) -> tuple[dict[str, Embodiment], Shape]:
    """A run that resumes has its own. A new one may `start` from another's weights."""
    if saved:
        check_known(train, saved.extra["embodiments"])
        return saved.extra["embodiments"], saved.extra["shape"]
    clips = args.backbone == "svd" or "plain_actions" in args.legacy
    embodiments = find_embodiments(train, args.action_stats, args.discrete_actions, clips)
    knows_any = False
    if start:
        embodiments, knows_any = inherit_embodiments(embodiments, start.extra["embodiments"], train, args)
    shape: Any = find_shape(list(train.caches), embodiments, codec.scale, text_width)
    if any("end" in embodiment for embodiment in embodiments.values()):
        shape["ends"] = True
    if start:
        before = start.extra["shape"]
        sizes = ["embodiments", "views", "action_count", "action_dim"] if knows_any else ["embodiments"]
        shape |= {name: max(shape[name], before[name]) for name in sizes}
        if "unet" in before:
            shape["unet"] = before["unet"]
    for embodiment in embodiments.values():
        embodiment.pop("rest", None)  # --init's, from an earlier version
    check_known(train, embodiments)
    return embodiments, shape


def of_known_robots(val: data.Windows, embodiments: dict[str, Embodiment]) -> data.Windows:
    known = np.array([embodiment_of(window) in embodiments for window in val.episodes()])
    require(known.any(), f"no held-out episode has an embodiment that is trained on: {list(embodiments)}")
    return data.Windows(val.caches, val.stretches[known], val.span)


def example_pairs(train: data.Windows, views: int) -> tuple[Tensor, Tensor]:
    """Up to 2,000 pairs of neighbouring latents, (B, 2, V, C, h, w), and which of their views are real, (B, V)."""
    samples = []
    for window in train.spread(2000):
        pair = window.cache.frames(window.episode)[window.start : window.start + 2]
        samples.append({"pair": data.pad_to(pair, views, *pair.shape[2:]), "views": np.arange(views) < pair.shape[1]})
    batch = data.collate(samples)
    return batch["pair"].float(), batch["views"]


def state_changes(train: data.Windows, reader: Reader) -> Tensor:
    """Up to 2,000 changes of the state from one frame to the next, (B, S), with NaN where it is unknown."""
    pairs = np.stack([reader.states(window, window.start + np.arange(2)) for window in train.spread(2000)])
    return torch.from_numpy(pairs[:, 1] - pairs[:, 0])


def widen_actions(weights: dict[str, Tensor], model: nn.Module, before: int, now: int) -> dict[str, Tensor]:
    """A wider robot has joined a known one. Each action's new columns get zeros, so the known robot's stay right."""
    widened = dict(weights)
    for name, ours in model.state_dict().items():
        has_skip = name.endswith("action_embed.weight")  # in its last column
        if (has_skip or name == "action_encoder.action_encode.0.weight") and name in weights:
            columns = weights[name].shape[1] - has_skip
            actions = F.pad(weights[name][:, :columns].unflatten(1, (-1, before)), (0, now - before))
            weight = torch.cat([actions.flatten(1), weights[name][:, columns:]], 1)
            widened[name] = weight if weight.shape == ours.shape else weights[name]
    return widened


@dataclass
class Init:
    """What --init names, for a run that has not begun: one of our checkpoints, or the published weights."""

    checkpoint: Checkpoint | None = None
    published: dict[str, Tensor] | None = None

    def weights_for(self, model: nn.Module, reader: Reader, run: Run) -> dict[str, Tensor] | None:
        """Of our checkpoint, those that were evaluated."""
        start = self.checkpoint
        if not start:
            return self.published
        raw = resume.initial_weights(run.args, run.kind, run.network_flags, run.identity)
        weights = start.extra.get("ema") or raw
        before = start.extra["shape"]["action_dim"]
        known_ids = {embodiment["id"] for embodiment in start.extra["embodiments"].values()}
        knows_any = any(embodiment["id"] in known_ids for embodiment in reader.embodiments.values())
        if knows_any and reader.shape["action_dim"] > before:
            return widen_actions(weights, model, before, reader.shape["action_dim"])
        return weights


def open_init(args: Args, run: Run) -> Init:
    if run.saved or not args.init:
        return Init()
    published = convert.read_ctrlworld(args.init)
    if not published:
        return Init(checkpoints.load(args.init, run.kind, mmap=True))
    require(args.backbone == "svd", f"{args.init} is a published checkpoint, so it needs --svd_model_path")
    if not args.action_stats:
        say("WARNING: published weights hold no action statistics, so they need --action_stats")
    return Init(published=published)


@dataclass
class Inputs:
    codec: codecs.Codec
    reader: Reader
    train: data.Windows
    val: data.Windows
    drawer: Drawer

    def for_checkpoint(self) -> dict[str, Any]:
        """What a trained model needs beside its weights. play, policy and evaluate begin at the held-out starts."""
        held_out = list(self.val.episodes())
        factor = self.codec.time_factor
        extra: dict[str, Any] = {
            "shape": self.reader.shape,
            "embodiments": self.reader.embodiments,
            "codec": self.codec.description(),
            "held_out": [[w.dataset, w.fact("item"), w.first * factor, embodiment_of(w)] for w in held_out],
            "held_out_names": [[w.cache.names[w.episode], w.cache.signatures[w.episode]] for w in held_out],
        }
        if self.drawer.redraws:
            kept = self.drawer.kept if self.reader.args.kept_frames else None
            extra["drawing"] = {"size": list(self.drawer.size), "camera": self.drawer.camera, "kept": kept}
        return extra
