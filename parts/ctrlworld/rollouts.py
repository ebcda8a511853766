"""From a sampler of one chunk to a rollout of any length, and from its latents to pictures."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

import data
from parts.ctrlworld import rest
from support import codecs

Sampler = Callable[[Any, Tensor, Tensor, data.Batch, Namespace], Tensor]  # the trainer's `sample_chunk`


@torch.no_grad()
def imagine(sample_chunk: Sampler, model: Any, past: Tensor, batch: data.Batch, args: Namespace) -> Tensor:
    """The latents that follow `past`, one for each further row of actions. Later chunks see the model's own frames."""
    timeline = model.standardise(past, batch["views"])
    known = past.shape[1]
    total = batch["actions"].shape[1]
    noise_shape = (args.num_frames, *timeline.shape[2:])
    paces = rest.motions(batch["actions"][:, known - 1 :], batch).clamp_max(1)
    while timeline.shape[1] < total:
        now = timeline.shape[1] - 1
        context_rows = [now - args.history_gap * back for back in range(args.num_history, -1, -1)]
        context_rows[: args.keep_first] = [0] * args.keep_first  # the first frame anchors the scene
        # dit is causal, so it can stop short. svd always makes a whole chunk, and holds the last pose.
        count = args.num_frames - 1 if model.redraws_current else min(args.num_frames - 1, total - 1 - now)
        future_rows = [min(now + ahead, total - 1) for ahead in range(1, count + 1)]
        actions = batch["actions"][:, context_rows + future_rows]

        # Each window has its own noise, which depends on its seed and on how far it has come.
        generators = [np.random.default_rng(seed + now + 1 - known) for seed in batch["seed"].tolist()]
        noise = torch.from_numpy(np.stack([rng.standard_normal(noise_shape, np.float32) for rng in generators]))
        noise = (noise if model.redraws_current else noise[:, :count]).to(past.device)
        chunk = sample_chunk(model, timeline[:, context_rows], noise, batch | {"actions": actions}, args)
        frames = [timeline[:, -1]]
        for frame, pace in zip(chunk.unbind(1), paces[:, now + 1 - known :].unbind(1)):
            frames.append(torch.lerp(frames[-1], frame.float(), pace.view(-1, 1, 1, 1, 1)))
        timeline = torch.cat([timeline, torch.stack(frames[1:], 1)], 1)
        batch = {name: value for name, value in batch.items() if name != "start_state"}
    return timeline[:, known:total] * model.std + model.mean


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
