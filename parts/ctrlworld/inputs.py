"""All that the world model trains on: frozen models, cached latents, robots, and what --init knows of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from parts.ctrlworld import novelty
from parts.ctrlworld.conditioning import Shape
from parts.ctrlworld.drawing import Drawer, camera_size, keep_frames, size_for
from parts.ctrlworld.frozen import open_codec, open_text_encoder
from parts.ctrlworld.reader import Reader
from parts.ctrlworld.rest import find_rest
from sources.base import Source
from sources.embodiments import (
    Embodiment,
    check_known,
    embodiment_of,
    find_embodiments,
    has_embodiment,
    inherit_embodiments,
    scaled_width,
    state_width,
)
from support import checkpoints, codecs, convert, ranks, resume, text
from support.checkpoints import Checkpoint
from support.errors import require
from support.flags import Args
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
    args: Args, train: data.Windows, codec: codecs.Codec, text_width: int, start: Checkpoint | None
) -> tuple[dict[str, Embodiment], Shape]:
    """For a new run, which may `start` from another's weights."""
    clips = args.backbone == "svd" or args.reader < 4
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
    for name, embodiment in embodiments.items():
        if episodes := [window for window in train.episodes() if has_embodiment(name, window)]:
            embodiment["rest"] = find_rest(episodes, embodiment, args, shape)
            if embodiment["rest"]:
                say(f"{name}: in these data the world rests when the robot does, and so it will in the model")
    return embodiments, shape


def example_pairs(train: data.Windows, views: int) -> tuple[Tensor, Tensor]:
    """Up to 2,000 pairs of neighbouring latents, (B, 2, V, C, h, w), and which of their views are real, (B, V)."""
    samples = []
    for window in train.spread(2000):
        pair = window.cache.frames(window.episode)[window.start : window.start + 2]
        samples.append({"pair": data.pad_to(pair, views, *pair.shape[2:]), "views": np.arange(views) < pair.shape[1]})
    batch = data.collate(samples)
    return batch["pair"].float(), batch["views"]


def widen_actions(weights: dict[str, Tensor], model: nn.Module, before: int, now: int) -> dict[str, Tensor]:
    """A wider robot has joined a known one. Each action's new columns get zeros, so the known robot's stay right."""
    widened = dict(weights)
    for name, ours in model.state_dict().items():
        if name in ("action_embed.weight", "action_encoder.action_encode.0.weight") and name in weights:
            columns = weights[name].shape[1] - (name == "action_embed.weight")  # its last one is for the skip
            actions = F.pad(weights[name][:, :columns].unflatten(1, (-1, before)), (0, now - before))
            weight = torch.cat([actions.flatten(1), weights[name][:, columns:]], 1)
            widened[name] = weight if weight.shape == ours.shape else weights[name]
    return widened


class Inputs:
    def __init__(self, args: Args, run: Run, sources: list[Source]) -> None:
        saved = run.saved
        self.run = run
        self.resumes = bool(saved)
        self.published = convert.read_ctrlworld(args.init) if args.init and not saved else None
        if self.published:
            require(args.backbone == "svd", f"{args.init} is a published checkpoint, so it needs --svd_model_path")
            if not args.action_stats:
                say("WARNING: published weights hold no action statistics, so they need --action_stats")
        self.start = (
            checkpoints.load(args.init, run.kind, mmap=True) if args.init and not (saved or self.published) else None
        )
        before = saved or self.start
        self.outcomes = (
            {name: value for name, value in before.extra.items() if name.startswith("outcome")} if before else {}
        )

        self.codec = open_codec(args, saved, run.device)
        run.identity.record("codec", self.codec.identity, "leave out --vae")
        if saved:
            self.codec.check_against(saved.extra["codec"])
        encoder, encoder_identity, text_width = open_text_encoder(args, before, run.device)
        run.identity.record("text encoder", encoder_identity)

        caches = [data.EpisodeCache(source, args, self.codec.size, self.codec).prepare() for source in sources]
        embed_text: Callable[[str], np.ndarray] = text.hashed_words
        if text_width:
            instructions = [instruction for cache in caches for instruction in cache.index["instruction"]]
            embed_text = data.TextCache(instructions, encoder_identity, args, encoder).prepare()
        run.caches_are_ready(caches)

        self.train, val = data.split(caches, args.num_frames)
        self.train.weigh_datasets(args.data_weights)
        if saved:
            embodiments, self.shape = saved.extra["embodiments"], saved.extra["shape"]
        else:
            embodiments, self.shape = describe_data(args, self.train, self.codec, text_width, self.start)
        check_known(self.train, embodiments)
        known = np.array([embodiment_of(window) in embodiments for window in val.episodes()])
        require(known.any(), f"no held-out episode has an embodiment that is trained on: {list(embodiments)}")
        self.val = data.Windows(caches, val.stretches[known], args.num_frames)
        self.reader = Reader(args, self.shape, embodiments, embed_text)

        self.drawer = self.open_drawer(args, saved)
        self.grounds = self.open_grounds(saved)

        # What a checkpoint needs beside the weights. play, policy and evaluate begin at the held-out starts.
        held_out = list(self.val.episodes())
        self.extra: dict[str, Any] = {
            "shape": self.shape,
            "embodiments": embodiments,
            "grounds": {name: ground.stored() for name, ground in self.grounds.items()},
            "codec": self.codec.description(),
            "held_out": [
                [w.dataset, w.fact("item"), w.first * self.codec.time_factor, embodiment_of(w)] for w in held_out
            ],
            "held_out_names": [[w.cache.names[w.episode], w.cache.signatures[w.episode]] for w in held_out],
        }
        if self.drawer.redraws:
            kept = self.drawer.kept if args.kept_frames else None
            self.extra["drawing"] = {"size": list(self.drawer.size), "camera": self.camera, "kept": kept}
            if kept and not saved:
                say(f"its checkpoints hold {len(kept['ends'])} training pictures; --kept_frames 0 keeps none")

    def open_grounds(self, saved: Checkpoint | None) -> dict[str, novelty.Ground]:
        """A robot of --init that these data lack keeps its own, if its actions and cameras are padded as they were."""
        before = saved or self.start
        stored = before.extra.get("grounds", {}) if before and before.extra["shape"] == self.shape else {}
        grounds = {name: novelty.Ground.restored(stored[name], "cpu") for name in stored}
        for name, embodiment in self.reader.embodiments.items():
            episodes = novelty.episodes_of(self.train, name)
            if len(episodes) > 1 and not (saved and name in grounds):
                grounds[name] = ranks.on_first(
                    partial(novelty.find_ground, episodes, self.reader, len(embodiment["cameras"]))
                )
        return grounds

    def open_drawer(self, args: Args, saved: Checkpoint | None) -> Drawer:
        """Every run has a sample of its training frames for a baseline. Only one that draws from them stores them."""
        codec = self.codec
        self.camera = None
        size = codec.size
        stored_size = codec.size
        if args.redraw and codec.draw:
            self.camera = camera_size(self.train, codec, args.fit)
            usual = 2 * codec.size[0] if self.camera else codec.size[0]
            size = size_for(args.size or usual, self.camera, codec)
            stored_size = size_for(max(size[0], 2 * usual), self.camera, codec)
        kept = None
        if saved and saved.args.get("kept_frames") == args.kept_frames:
            kept = saved.extra.get("drawing", {}).get("kept")
        if codec.decodes and not kept:
            count = 8 if args.smoke else args.kept_frames or 1000
            kept = ranks.on_first(partial(keep_frames, self.train, self.reader, count, stored_size))
        if saved and saved.extra.get("drawing", {}).get("damping"):
            saved.progress.best = None  # that was the score of damped pictures
        return Drawer(args, codec, kept, size)

    def initial_weights(self, model: nn.Module) -> dict[str, Tensor] | None:
        """Those of --init that were evaluated, if there is one. They are handed over once, since they may be large."""
        run, start, published = self.run, self.start, self.published
        self.start = None
        self.published = None
        if not start:
            return published
        raw = resume.initial_weights(run.args, run.kind, run.network_flags, run.identity)
        weights = start.extra.get("ema") or raw
        before = start.extra["shape"]["action_dim"]
        known_ids = {embodiment["id"] for embodiment in start.extra["embodiments"].values()}
        knows_any = any(embodiment["id"] in known_ids for embodiment in self.reader.embodiments.values())
        if knows_any and self.shape["action_dim"] > before:
            return widen_actions(weights, model, before, self.shape["action_dim"])
        return weights
