"""Ctrl-World (arXiv 2510.10125): latent video diffusion over all of a robot's cameras, given its actions.

python train_ctrlworld.py --data /my/episodes --vae out/tokenizer/best.pt
torchrun --nproc_per_node=8 train_ctrlworld.py --data /my/episodes --svd_model_path /models/svd

`WorldModel` runs a trained one, in pixels and raw action units. See docs/ctrlworld.md.
"""

import itertools
import math
import os
import shlex
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
from model import Linear, SelfAttention, learned, mlp, modulate, run_layer, zeroed
from optim import Guard, MuonAdamW, cosine
from sources.base import as_matrix
from sources.frames import fit_all
from support import checkpoints, codecs, flags, metrics, ranks, text, video
from support.errors import import_extra, require, run_main
from support.files import load_pt, read_json
from support.flags import Args, Preset
from support.logs import say
from support.run import Run

# ------------------------------------------------------------------------------------------------------------- flags

PUBLISHED: dict[str, Any] = {"num_history": 6, "history_gap": 4, "max_skip": 2, "history_repeat": 0.15}
PUBLISHED |= {"current_noise": 0.2, "history_noise": 0.3, "sigma_mean": 0.7, "cond_dropout": 0.05}
PUBLISHED |= {"sample_steps": 50, "sigma_max": 700.0, "sigma_min": 0.002, "guidance": 2.0, "height": 192, "width": 320}
PUBLISHED |= {"optimizer": "adamw", "lr": 1e-5, "min_lr_ratio": 1.0, "warmup_steps": 0, "grad_checkpoint": True}


def parse_args(argv: list[str] | None = None) -> Args:
    parser = flags.Flags(
        __file__,
        __doc__,
        data=["world:push"],
        max_steps=Preset(3000, 30_000, 100_000),
        batch_size=Preset(12, 32, 8),
        lr=Preset(6e-3, 1e-3, 3e-4),
        min_lr_ratio=Preset(0.02, 0.1, 0.1),
        warmup_steps=Preset(30, 500, 2000),
        eval_batches=Preset(16, 8, 16),
        keep=Preset(3, 3, 10),
        grad_checkpoint=Preset(False, False, True),
        num_workers=Preset(1, 4, 4),
    )
    flag, frozen = parser.flag, flags.folder_or_name
    parser.section("data")
    flags.add_source_flags(parser)
    flag("vae", None, "a tokenizer's checkpoint, or a VAE; by default tokenizer/best.pt beside --out", type=frozen)
    flag(
        "stored_latents", False, "train on the latents that come with the dataset; --vae then only decodes", fixed=True
    )
    flag("height", Preset(64, 128, 192), "of a frame for a VAE; a tokenizer has its own", low=1, high=8192, fixed=True)
    flag("width", Preset(64, 128, 320), "likewise", low=1, high=8192, fixed=True)
    flag("text_encoder clip_model_path", None, "CLIP, T5 or umT5; by default hashed words are learned", type=frozen)
    flag("action_stats", None, "the published stat.json, in place of the data's own percentiles", type=flags.path)
    flag("svd_model_path", None, "Stable Video Diffusion: selects svd, with the published settings", type=frozen)
    parser.section("network")
    flag("backbone", "dit", "a transformer from scratch, or SVD's UNet", choices=["dit", "svd"])
    flag("d_model", Preset(96, 384, 1024), "width of a token; for svd from scratch, of its first level", low=1)
    flag("n_heads", Preset(2, 6, 16), "attention heads", low=1)
    flag("depth blocks", Preset(3, 8, 16), "blocks; for svd from scratch, levels", low=1)
    flag("latent_patch", 0, "side of a token in latents; 0 gives about 16 tokens a view at tiny, else 128")
    flag("text_cond", True, "condition on the instruction")
    flag("num_history", Preset(1, 3, 6), "past frames")
    flag("num_frames", 5, "frames from the current one on", low=2)
    flag("history_gap", Preset(1, 2, 4), "past frames are this many times as far apart as future ones", low=1)
    flag("max_skip", Preset(1, 1, 2), "in training, future frames are 1 to this many apart", low=1)
    parser.section("diffusion")
    flag("history_repeat", Preset(0.05, 0.15, 0.15), "share of windows whose past is the current frame", high=1)
    flag("current_noise", Preset(0.05, 0.2, 0.2), "the current frame gets noise of σ ~ U(0, this)")
    flag("history_noise", 0.3, "past frames get noise of σ ~ N(0, this²)")
    flag("cond_dropout", Preset(0.0, 0.05, 0.05), "share of windows with no conditioning, for guidance", high=1)
    flag("sigma_mean", Preset(2.5, 0.7, 0.7), "ln σ ~ N(this, 1.6²)", low=-10, high=10)
    flag("sample_steps", Preset(1, 4, 8), "Euler steps", low=1)
    flag("sigma_max", 80.0, "the first step's σ", low=1e-6)
    flag("sigma_min", Preset(2.0, 0.3, 0.1), "the last step's σ", low=1e-6)
    flag("guidance", 1.0, "classifier-free guidance rises from 1 to this across the frames")
    parser.section("outputs")
    flag("video_every video_steps", Preset(0, 1000, 1000), "steps between videos; each evaluation writes one too")
    flag("video_episode", 0, "which held-out episode")
    flag("video_num_chunks", 4, "chunks in a rollout", low=1)
    flag("no_sample_video", False, "write no videos")
    flag("video_save_local", True, "if false, with W&B on, keep only the newest video")
    flag("decode_chunk_size", 0, "frames that a VAE decodes at once; 0 leaves it to the codec")
    flag("lpips_weights", None, "AlexNet's ImageNet weights, to score LPIPS", type=flags.path)
    flag("export", None, "write the final weights here, as a published checkpoint", type=flags.path)
    flag("bf16", False, "the same as --precision bf16")
    flag("mixed_precision", None, "the same as --precision", choices=["no", "fp16", "bf16"])
    flag("report_to", None, "wandb logs to the project ctrlworld, if none is named", choices=["wandb", "none"])
    parser.alias(data="dataset_root", out="output_dir", init="init_ckpt_path ckpt_path", num_workers="workers")
    parser.alias(batch_size="train_batch_size per_device_batch", grad_accum="gradient_accumulation_steps")
    parser.alias(lr="learning_rate", max_steps="max_train_steps", clip="max_grad_norm", keep="save_total_limit")
    parser.alias(save_every="checkpointing_steps save_steps", eval_every="validation_steps", log_every="log_steps")
    args = parser.parse(argv)

    if args.svd_model_path:
        no_vae = os.path.isdir(args.svd_model_path) and not os.path.isdir(f"{args.svd_model_path}/vae")
        args.prefer(backbone="svd", vae=None if no_vae else args.svd_model_path, **PUBLISHED)
        args.prefer(text_encoder="openai/clip-vit-base-patch32" if args.text_cond else None)
        args.prefer(batch_size=min(args.batch_size, 4), precision="fp32" if args.precision == "fp32" else "fp16")
    if args.bf16 or args.mixed_precision:
        args.prefer(precision="bf16" if args.bf16 else args.mixed_precision.replace("no", "fp32"))
    if args.report_to:
        args.wandb_project = (args.wandb_project or "ctrlworld") if args.report_to == "wandb" else None
    if args.smoke:
        args.prefer(sample_steps=2, video_num_chunks=2)
    if args.stored_latents:
        args.prefer(height=192, width=320)
    require(args.d_model % args.n_heads == 0, "--d_model must be a multiple of --n_heads")
    require(args.backbone == "dit" or args.svd_model_path or args.d_model % 32 == 0, "svd needs a --d_model of 32 × n")
    require(args.backbone == "svd" or not args.svd_model_path, "--svd_model_path needs --backbone svd")
    require(args.sigma_min <= args.sigma_max, "--sigma_min is above --sigma_max")
    require(args.backbone == "svd" or not args.export, "--export writes the published format, so it needs svd")
    checkpoints.check_export(args.export, args.out)
    return args


def choose_codec(args: Args, sources: list[Any]) -> None:
    if args.vae or args.stored_latents:
        return
    beside = [Path(args.out).parent / name / "best.pt" for name in ["tokenizer-smoke"] * args.smoke + ["tokenizer"]]
    args.vae = next((str(file) for file in beside if file.is_file()), None)
    if not args.vae and all(any("latent" in name for name in source.files) for source in sources):
        say(f"there is no {beside[0]} and no --vae, so this trains on the dataset's own latents, and makes no video")
        args.stored_latents = True
    make = shlex.join(["python", "train_tokenizer.py", "--data", *args.data, "--out", str(beside[0].parent)])
    make += " --smoke" * args.smoke
    require(args.vae or args.stored_latents, f"there is no codec at {beside[0]}. Give --vae, or make it: {make}")


# ----------------------------------------------------------------------------------------------------------- network
# `shape` comes from find_shape, below.


class Denoiser(nn.Module):
    """EDM's preconditioning (Karras et al., arXiv 2206.00364) round a backbone. Latents are (B, T, V, C, h, w)."""

    redraws_current = False  # whether the current frame is among the denoised ones
    mean: Tensor
    std: Tensor

    def __init__(self, args: Namespace, shape: dict[str, Any], cond_width: int) -> None:
        super().__init__()
        self.embodiment_embed = nn.Embedding(max(16, shape["embodiments"]), cond_width)
        nn.init.zeros_(self.embodiment_embed.weight)
        self.text_cond, width = args.text_cond, shape["text_width"]
        if self.text_cond and not width:
            self.text_embed: nn.Module = nn.Embedding(text.BUCKETS, cond_width, padding_idx=0)
            nn.init.zeros_(self.text_embed.weight)  # so that an unseen word means nothing
        elif self.text_cond and (args.backbone == "dit" or cond_width % width):
            self.text_embed = zeroed(Linear(width, cond_width))

    def standardise(self, latents: Tensor, views: Tensor) -> Tensor:
        """Views that only pad a batch become zeros."""
        return (latents.float() - self.mean) / self.std * views[:, None, :, None, None, None]

    def context(self, batch: data.Batch) -> Tensor:
        """(B, 1, D): what all the frames of a window share."""
        vector, words = self.embodiment_embed(batch["embodiment"]), batch["text"]
        if self.text_cond and not words.is_floating_point():
            vector = vector + self.text_embed(words).sum(1) / (words > 0).sum(1, keepdim=True).clamp_min(1)
        elif self.text_cond:
            vector = vector + (
                self.text_embed(words) if hasattr(self, "text_embed") else words.tile(vector.shape[1] // words.shape[1])
            )
        return vector[:, None]

    def forward(self, noisy: Tensor, sigma: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        """The clean frames. `current` is (B, 1, ...). Of `batch` it reads actions, skip, text, embodiment and keep."""
        s = sigma.view(-1, 1, 1, 1, 1, 1)
        c_in = (s**2 + 1).rsqrt()
        # dit denoises the change since the current frame, so that a still scene costs it nothing.
        origin = 0 if self.redraws_current else current
        output = self.backbone(c_in * (noisy - origin), sigma.log() / 4, history - origin, current, batch)
        return origin + c_in**2 * (noisy - origin) - s * c_in * output.float()

    def backbone(self, x: Tensor, c_noise: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        raise NotImplementedError


class Block(nn.Module):
    """Attention over all views of a frame, causal attention over time, and an MLP, each under the frame's AdaLN."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.space, self.time = SelfAttention(width, heads), SelfAttention(width, heads)
        self.mlp, self.adaln = mlp(width, 4 * width, width), zeroed(Linear(width, 9 * width))

    def forward(self, x: Tensor, cond: Tensor) -> Tensor:  # (B, T, N, D), (B, T, D)
        m = self.adaln(cond)[:, :, None].chunk(9, -1)
        x = x.addcmul(1 + m[2], self.space(modulate(x, m[0], m[1]).flatten(0, 1)).view_as(x))
        moved = self.time(rearrange(modulate(x, m[3], m[4]), "b t n d -> (b n) t d"), causal=True)
        x = x.addcmul(1 + m[5], rearrange(moved, "(b n) t d -> b t n d", b=len(x)))
        return x.addcmul(1 + m[8], self.mlp(modulate(x, m[6], m[7])))


class DiT(Denoiser):
    def __init__(self, args: Namespace, shape: dict[str, Any]) -> None:
        super().__init__(args, shape, args.d_model)
        (channels, h, w), width = shape["latent"], args.d_model
        sides = [side for side in range(1, h + 1) if h % side == w % side == 0]
        wanted = 16 if args.preset == "tiny" else 128
        self.patch = args.latent_patch or min(sides, key=lambda side: abs(math.log(h * w / side**2 / wanted)))
        require(self.patch in sides, f"--latent_patch {self.patch} does not divide latents of {h} × {w}")
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.patch_embed = Linear(channels * self.patch**2, width)
        # Each token starts from the current frame in and around its cell, which is where things will move in from.
        self.current_embed = nn.Conv2d(channels, width, 3 * self.patch, self.patch, self.patch)
        self.place_embed = nn.Parameter(0.5 * torch.randn(h * w // self.patch**2, width))
        self.view_embed = nn.Parameter(0.5 * torch.randn(shape["views"], 1, width))
        self.frame_embed = learned(args.num_history + args.num_frames - 1, width)
        self.action_embed = Linear((args.max_skip * shape["action_count"] + 1) * shape["action_dim"] + 1, width)
        self.noise_embed, self.cond_mlp = Linear(16, width), mlp(width, width, width)
        self.blocks = nn.ModuleList(Block(width, args.n_heads) for _ in range(args.depth))
        self.final_adaln, self.head = zeroed(Linear(width, 2 * width)), zeroed(Linear(width, channels * self.patch**2))
        self.recompute = args.grad_checkpoint

    def backbone(self, x: Tensor, c_noise: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        past, frames = history.shape[1], history.shape[1] + x.shape[1]
        actions = batch["actions"][:, past + 1 :]  # (B, future, actions a frame, A)
        so_far = actions.sum(2).cumsum(1) / (2 * actions.shape[2])  # for velocities, the way since the current frame
        skip = (batch["skip"] - 1.0)[:, None, None].expand(-1, x.shape[1], 1)
        cond = F.pad(self.action_embed(torch.cat([actions.flatten(2), so_far, skip], -1)), (0, 0, past, 0))
        angles = c_noise[:, None, None] * torch.arange(1, 9, device=x.device) / 2
        level = self.noise_embed(torch.cat([angles.cos(), angles.sin()], -1) / 2)
        cond = (cond + self.context(batch)) * batch["keep"][:, None, None] + level + self.frame_embed[:frames]
        cond = F.silu(self.cond_mlp(F.silu(cond)) + cond)

        x = torch.cat([history, x], 1)
        around = rearrange(self.current_embed(current.flatten(0, 2)), "(b v) d h w -> b 1 v (h w) d", b=len(x))
        sizes = {"i": self.patch, "j": self.patch, "v": x.shape[2], "h": x.shape[4] // self.patch}
        x = self.patch_embed(rearrange(x, "b t v c (h i) (w j) -> b t v (h w) (c i j)", **sizes))
        x = (x + (2 * around + self.place_embed + self.view_embed)).flatten(2, 3)
        for block in self.blocks:
            x = run_layer(block, self.recompute, x, cond)
        x = self.head(modulate(x[:, past:], *self.final_adaln(cond[:, past:, None]).chunk(2, -1)))
        return rearrange(x, "b t (v h w) (c i j) -> b t v c (h i) (w j)", **sizes)


def own_frame_only(module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """diffusers hands every frame all the frames' vectors, (B × T, T, D). Each is to get its own, (B × T, 1, D)."""
    vectors = named["encoder_hidden_states"]
    return inputs, named | {"encoder_hidden_states": vectors[:: vectors.shape[1]].flatten(0, 1)[:, None]}


class SVD(Denoiser):
    """The published model, under the names that its checkpoints use. Views are stacked along the height."""

    redraws_current = True

    def __init__(self, args: Namespace, shape: dict[str, Any], pretrained: bool) -> None:
        kind, channels = import_extra("diffusers").UNetSpatioTemporalConditionModel, shape["latent"][0]
        if pretrained:
            unet, _ = codecs.pretrained(kind.from_pretrained, args.svd_model_path, "unet", "--svd_model_path")
        else:
            unet = kind.from_config(shape.get("unet") or self.layout(args, channels))
        shape["unet"] = {key: value for key, value in unet.config.items() if not key.startswith("_")}
        width, (h, w), multiple = unet.config.cross_attention_dim, shape["latent"][1:], 2 ** (len(unet.down_blocks) - 1)
        theirs = unet.config.out_channels
        require(theirs == channels, f"the UNet makes latents of {theirs} channels, and the codec's have {channels}")
        require(
            h * shape["views"] % multiple == w % multiple == 0,
            f"the UNet needs latents of {multiple} × n, not {h} × {w}",
        )
        super().__init__(args, shape, width)
        self.unet, self.scale = unet.train(), shape["latent_scale"]
        self.action_encoder = nn.ModuleDict({"action_encode": mlp(shape["action_dim"], width, width, width)})
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("std", torch.ones(()), persistent=False)
        self.register_buffer("added_ids", torch.tensor([[7.0, 127.0, 0.0]]), persistent=False)  # fps, motion, noise
        for module in unet.modules():
            if type(module).__name__ == "TransformerSpatioTemporalModel":
                module.register_forward_pre_hook(own_frame_only, with_kwargs=True)
        if args.grad_checkpoint:
            unet.enable_gradient_checkpointing()

    @staticmethod
    def layout(args: Namespace, channels: int) -> dict[str, Any]:
        """SVD's UNet at any size. --d_model 320 --depth 4 --n_heads 5 is the published one."""
        growth, attending = [2 ** min(level, 2) for level in range(args.depth)], max(1, args.depth - 1)
        kinds = ["CrossAttn"] * attending + [""] * (args.depth - attending)
        return {
            "in_channels": 2 * channels,
            "out_channels": channels,
            "down_block_types": [f"{kind}DownBlockSpatioTemporal" for kind in kinds],
            "up_block_types": [f"{kind}UpBlockSpatioTemporal" for kind in reversed(kinds)],
            "block_out_channels": [args.d_model * factor for factor in growth],
            "num_attention_heads": [args.n_heads * factor for factor in growth],
        }

    def backbone(self, x: Tensor, c_noise: Tensor, history: Tensor, current: Tensor, batch: data.Batch) -> Tensor:
        cond = self.action_encoder["action_encode"](batch["actions"][:, :, 0]) + self.context(batch)
        x = torch.cat([history, x], 1)
        x = rearrange(torch.cat([x, current.expand_as(x) / self.scale], 3), "b t v c h w -> b t c (v h) w")
        x = self.unet(x, c_noise, cond * batch["keep"][:, None, None], self.added_ids.expand(len(x), -1)).sample  # type: ignore[operator]
        return rearrange(x[:, history.shape[1] :], "b t c (v h) w -> b t v c h w", v=current.shape[2])


def make_denoiser(args: Namespace, shape: dict[str, Any], pretrained: bool = False) -> Denoiser:
    return DiT(args, shape) if args.backbone == "dit" else SVD(args, shape, pretrained)


def published_weights(path: str) -> dict[str, Tensor] | None:
    """A published checkpoint is a bare state dict, with frozen parts that we leave out."""
    saved = load_pt(Path(path), mmap=True)
    if isinstance(saved, dict) and "format" in saved:
        return None
    weights = {str(name).removeprefix("module."): w for name, w in saved.items()} if isinstance(saved, dict) else {}
    trained = ("unet.", "action_encoder.action_encode.", "embodiment_embed.", "text_embed.")
    return {name: weight for name, weight in weights.items() if name.startswith(trained)} or None


# -------------------------------------------------------------------------------------------------------------- data


def embodiment_of(window: data.Window) -> str:
    return f"{window.fact('embodiment') or f'dataset {window.dataset}'}, {window.fact('action_dim')} actions"


def find_embodiments(train: data.Windows, stats_file: str | None) -> dict[str, dict[str, Any]]:
    """Each embodiment's embedding, and the raw actions that become −1 and 1: the training split's percentiles."""
    firsts = {embodiment_of(window): window for window in reversed(list(train.episodes()))}
    found: dict[str, dict[str, Any]] = {}
    numbered = {
        name: int(own) for name, w in firsts.items() if (own := w.fact("embodiment")).isdecimal() and int(own) < 16
    }
    free = (number for number in itertools.count() if number not in numbered.values())
    for name, window in sorted(firsts.items(), key=lambda item: (item[1].dataset, item[1].episode)):
        rows = data.action_rows(train, lambda other: embodiment_of(other) == name)  # noqa: B023
        low, high = np.percentile(rows, [1, 99], axis=0)
        rare = high - low < 1e-8  # a column that seldom moves, such as a gripper, would be lost
        low, high = np.where(rare, rows.min(0), low), np.where(rare, rows.max(0), high)
        if stats_file:
            stats = read_json(Path(stats_file))
            fits = [
                isinstance(row := stats.get(key), list) and len(row) == len(low) for key in ("state_01", "state_99")
            ]
            require(all(fits), f"{stats_file} needs state_01 and state_99, of {len(low)} numbers each, for {name}")
            low, high = as_matrix([stats["state_01"], stats["state_99"]], stats_file)
        found[name] = {
            "id": numbered[name] if name in numbered else next(free),
            "low": low.tolist(),
            "high": high.tolist(),
        }
        found[name] |= {"action_count": window.cache.action_count, "cameras": window.cache.source.cameras}
    return found


def find_shape(caches: list[Any], embodiments: dict[str, Any], scale: float, text_width: int) -> dict[str, Any]:
    """What the data decide about the network. Datasets with fewer views or actions are padded to it."""
    require(len({tuple(cache.index["shape"][1:]) for cache in caches}) == 1, "the datasets' latents differ in shape")
    return {
        "views": max(len(cache.source.cameras) for cache in caches),
        "latent": caches[0].index["shape"][1:],  # (C, h, w)
        "latent_scale": scale,
        "action_count": max(cache.action_count for cache in caches),  # that lead to one latent
        "action_dim": max(len(embodiment["low"]) for embodiment in embodiments.values()),
        "text_width": text_width,  # 0 for hashed words
        "embodiments": len(embodiments),
    }


def scale_actions(
    actions: np.ndarray, embodiment: dict[str, Any], args: Namespace, shape: dict[str, Any]
) -> np.ndarray:
    """Raw (..., actions that led to the frame, A) → what the backbone takes: all of them, or for svd the last pose."""
    low, high = np.float32(embodiment["low"]), np.float32(embodiment["high"])
    scaled = np.clip((2 * actions - low - high) / np.maximum(high - low, 1e-8), -1, 1).astype(np.float32)
    if args.backbone == "svd":
        return data.pad_to(scaled[..., -1:, :], shape["action_dim"])
    return data.pad_to(scaled, args.max_skip * shape["action_count"], shape["action_dim"])


def latent_stats(train: data.Windows) -> Tensor:
    """(2, C, 1, 1): each channel's mean and deviation."""
    latents = np.concatenate([w.cache.frames(w.episode)[w.start] for w in train.spread(2000)]).astype(np.float32)
    return torch.tensor(np.stack([latents.mean((0, 2, 3)), latents.std((0, 2, 3)) + 1e-4]))[..., None, None]


class Reader:
    """Windows → arrays."""

    def __init__(self, args: Args, shape: dict[str, Any], embodiments: dict[str, Any], embed_text: Any) -> None:
        self.args, self.shape, self.embodiments, self.embed_text = args, shape, embodiments, embed_text

    def rows(self, window: data.Window, frames: np.ndarray, skip: int = 1) -> dict[str, Any]:
        """These frames, each with all the actions of the `skip` rows up to it. Before the start, the first repeats."""
        embodiment, frames = self.embodiments[embodiment_of(window)], np.maximum(frames, window.first)
        latents = window.cache.frames(window.episode)[frames]
        since = np.maximum(frames[:, None] + np.arange(1 - skip, 1), window.first)
        actions = window.cache.actions(window.episode)[since].reshape(len(frames), -1, window.fact("action_dim"))
        return {
            "latents": data.pad_to(latents, self.shape["views"], *latents.shape[2:]),
            "views": np.arange(self.shape["views"]) < latents.shape[1],
            "actions": scale_actions(actions, embodiment, self.args, self.shape),
            "skip": skip,
            "text": self.embed_text(window.fact("instruction")),
            "embodiment": embodiment["id"],
        }

    def training(self, window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
        args, now = self.args, window.start
        skip = min(int(rng.integers(1, args.max_skip + 1)), (window.end - 1 - now) // (args.num_frames - 1))
        skip = 1 if window.cache.time_factor > 1 else skip  # such a latent cannot skip the frames inside it
        gap = 0 if rng.random() < args.history_repeat else args.history_gap * skip
        frames = now + np.concatenate([gap * np.arange(-args.num_history, 0), skip * np.arange(args.num_frames)])
        sample = self.rows(window, frames, skip)
        context_sigmas = [*rng.normal(0, args.history_noise, args.num_history), rng.uniform(0, args.current_noise)]
        return sample | {
            "noise": rng.standard_normal((len(frames) + 1, *sample["latents"].shape[1:]), np.float32),
            "sigma": np.float32(np.exp(rng.normal(args.sigma_mean, 1.6))),
            "context_sigmas": np.array(context_sigmas, np.float32),
            "keep": rng.random() >= args.cond_dropout,
        }

    def rollout(self, frames: int, window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
        """All the past that a chunk can look at, the current frame, and `frames` more."""
        past = self.args.num_history * self.args.history_gap
        sample = self.rows(window, window.start + np.arange(-past, frames + 1))
        return sample | {"seed": rng.integers(2**31)}


# -------------------------------------------------------------------------------------------------------------- loss


def diffusion_loss(net: nn.Module, model: Denoiser, batch: data.Batch, args: Args) -> Tensor:
    """One loss for each window."""
    latents, noise, past = model.standardise(batch["latents"], batch["views"]), batch["noise"], args.num_history
    # The past is seen through noise, so that a rollout copes with its own errors.
    s = batch["context_sigmas"][..., None, None, None, None]
    context = (latents[:, : past + 1] + s * noise[:, : past + 1]) * (s**2 + 1).rsqrt()
    target, sigma = latents[:, past + (not model.redraws_current) :], batch["sigma"]
    noisy = target + sigma.view(-1, 1, 1, 1, 1, 1) * noise[:, -target.shape[1] :]
    errors = (net(noisy, sigma, context[:, :past], context[:, past:], batch) - target).square().mean((1, 3, 4, 5))
    return (1 + sigma**-2) * (errors * batch["views"]).sum(1) / batch["views"].sum(1)


# ---------------------------------------------------------------------------------------------------------- sampling


def karras_sigmas(args: Namespace) -> list[float]:
    return [*(np.linspace(args.sigma_max ** (1 / 7), args.sigma_min ** (1 / 7), args.sample_steps) ** 7).tolist(), 0.0]


def sample_chunk(model: Denoiser, context: Tensor, noise: Tensor, batch: data.Batch, args: Namespace) -> Tensor:
    """Euler steps from noise to the frames after `context`, which is the past frames and then the current one."""
    history, current, sigmas = context[:, :-1], context[:, -1:], karras_sigmas(args)
    ramp = torch.linspace(1, args.guidance, args.num_frames, device=noise.device).view(-1, 1, 1, 1, 1)
    ramp = ramp[int(not model.redraws_current) :][: noise.shape[1]]
    ones, x = noise.new_ones(len(noise)), current + sigmas[0] * noise
    for sigma, following in itertools.pairwise(sigmas):
        clean = model(x, sigma * ones, history, current, batch | {"keep": ones})
        if args.guidance != 1:
            clean = torch.lerp(model(x, sigma * ones, history, current, batch | {"keep": 0 * ones}), clean, ramp)
        clean = clean * batch["views"][:, None, :, None, None, None]
        x = torch.lerp(clean, x, following / sigma)
    return x[:, int(model.redraws_current) :]


@torch.no_grad()
def imagine(model: Denoiser, past: Tensor, batch: data.Batch, args: Namespace) -> Tensor:
    """The latents that follow `past`, one for each further row of actions. Later chunks see the model's own frames."""
    timeline, total = model.standardise(past, batch["views"]), batch["actions"].shape[1]
    size, seeds = (args.num_frames, *timeline.shape[2:]), batch["seed"].tolist()
    while (now := timeline.shape[1] - 1) < total - 1:
        context = [now - args.history_gap * back for back in range(args.num_history, -1, -1)]
        # dit is causal, so it can stop short. svd always makes a whole chunk, and holds the last pose.
        count = args.num_frames - 1 if model.redraws_current else min(args.num_frames - 1, total - 1 - now)
        rows = context + [min(now + ahead, total - 1) for ahead in range(1, count + 1)]
        draws = [
            np.random.default_rng(seed + now - past.shape[1] + 1).standard_normal(size, np.float32) for seed in seeds
        ]
        noise = torch.from_numpy(np.stack(draws)[:, : count + model.redraws_current]).to(past.device)
        chunk = sample_chunk(model, timeline[:, context], noise, batch | {"actions": batch["actions"][:, rows]}, args)
        timeline = torch.cat([timeline, chunk], 1)
    return timeline[:, past.shape[1] : total] * model.std + model.mean


def decode_views(codec: codecs.Codec, current: Tensor, future: Tensor) -> Tensor:
    """Latents (B, T, V, C, h, w) → the frames after the current one, (B, T', V, 3, H, W) in [0, 1]."""
    clips = codec.decode_after(*(rearrange(x.float(), "b t v c h w -> (b v) t c h w") for x in (current, future)))
    return rearrange(clips, "(b v) t c h w -> b t v c h w", b=len(future))


class WorldModel:
    """A trained model as a batch of simulators, in pixels and raw action units.

    >>> world = WorldModel.load("out/ctrlworld/best.pt")
    >>> world.reset(frames, "push the block to the left")  # (B, V, 3, H, W) uint8
    >>> frames = world.step(actions)  # (B, n × world.actions_per_latent, A) → (B, n, V, 3, H, W) uint8
    """

    def __init__(self, saved: dict[str, Any], device: torch.device, vae: str | None, text_encoder: str | None) -> None:
        self.args, self.device = Namespace(**saved["args"]), device
        self._shape, self.embodiments = saved["shape"], saved["embodiments"]
        self._codec = codecs.codec_from(saved["codec"], device, vae)
        require(self._codec.decodes, "this model was trained on a dataset's own latents, so it has no pixels")
        self._model = make_denoiser(self.args, self._shape).to(device).eval()
        checkpoints.load_weights(self._model, saved["model"], "the checkpoint")
        self._text = (
            text.TextEncoder(text_encoder or self.args.text_encoder, device) if self._shape["text_width"] else None
        )
        before, now = saved["identity"]["text encoder"], self._text.identity if self._text else "none"
        require(before == now, f"the text encoder was {before}, now {now}")
        self._choose(next(iter(self.embodiments)))
        self._batch: data.Batch = {}

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | torch.device = "cpu",
        vae: str | None = None,
        text_encoder: str | None = None,
    ) -> "WorldModel":
        """`vae` and `text_encoder` say where those frozen models are, if they have moved."""
        saved = checkpoints.read(path)
        require("embodiments" in saved, f"{path} holds a {saved['kind']}, not a world model of train_ctrlworld.py")
        return cls(saved, ranks.pick_device(str(device)), vae, text_encoder)

    def _choose(self, name: str) -> None:
        require(name in self.embodiments, f"{name} is not one of this model's embodiments: {list(self.embodiments)}")
        self._embodiment = self.embodiments[name]
        self.cameras, self.action_dim = self._embodiment["cameras"], len(self._embodiment["low"])
        self.actions_per_latent = self._embodiment["action_count"]

    def _scaled(self, actions: np.ndarray) -> Tensor:
        return torch.from_numpy(scale_actions(actions, self._embodiment, self.args, self._shape)).to(self.device)

    def reset(
        self,
        frames: Any,
        instruction: str | list[str] = "",
        embodiment: str | None = None,
        pose: Any = None,
        seed: int = 0,
    ) -> None:
        """Start from frames of any size, channels first or last. svd wants the robot's `pose` (B, A) in them too."""
        self._choose(embodiment or next(iter(self.embodiments)))
        views = len(self.cameras)
        require(np.ndim(frames) == 5 and frames.shape[1] == views, f"reset takes frames (B, {views}, 3, H, W)")
        pixels, count = fit_all(frames, *self._codec.size, self.args.fit).to(self.device), len(frames)
        texts = [instruction] * count if isinstance(instruction, str) else instruction
        require(len(texts) == count, f"there are {len(texts)} instructions for {count} starts")
        latents = self._codec.encode(pixels.flatten(0, 1)[:, None]).unflatten(0, (count, views))[:, :, 0]
        latents = F.pad(latents, (0, 0, 0, 0, 0, 0, 0, self._shape["views"] - views))
        self._past = repeat(latents, "b ... -> b t ...", t=self.args.num_history * self.args.history_gap + 1)
        self._rows: Tensor | None = None  # the actions of the past frames, and of an unfinished chunk
        if pose is not None:
            require(np.shape(pose) == (count, self.action_dim), f"pose must be ({count}, {self.action_dim})")
            self._rows = self._scaled(np.tile(np.asarray(pose)[:, None, None], (1, self._past.shape[1], 1, 1)))
        shared = {"views": np.arange(self._shape["views"]) < views, "skip": 1, "embodiment": self._embodiment["id"]}
        vectors = self._text(texts) if self._text else map(text.hashed_words, texts)
        seeds = np.random.default_rng(seed).integers(2**31, size=count)
        samples = [shared | {"text": vector, "seed": own} for vector, own in zip(vectors, seeds)]
        self._batch = data.to_device(data.collate(samples), self.device)

    def step(self, actions: Any) -> Tensor:
        """The frames that these actions lead to: one for each `actions_per_latent` of them (Wan's VAE gives four)."""
        require(self._batch, "call reset before step")
        raw, (count, length) = torch.as_tensor(actions).detach().float().cpu().numpy(), self._past.shape[:2]
        per, width = self.actions_per_latent, self.action_dim
        fits = raw.ndim == 3 and raw.shape[::2] == (count, width) and raw.shape[1] > 0 and raw.shape[1] % per == 0
        require(
            fits and np.isfinite(raw).all(), f"step takes finite actions ({count}, n × {per}, {width}), not {raw.shape}"
        )
        new = self._scaled(raw.reshape(count, -1, per, width))
        known = self._rows if self._rows is not None else new[:, :1].expand(-1, length, -1, -1)
        rows = torch.cat([known, new], 1)
        with ranks.autocast(self.device, "fp32" if self.device.type in ("cpu", "mps") else self.args.precision):
            future = imagine(self._model, self._past, self._batch | {"actions": rows}, self.args)
        timeline = torch.cat([self._past, future], 1)
        shown = timeline[:, -1 - new.shape[1] :, : len(self.cameras)]
        frames = decode_views(self._codec, shown[:, :1], shown[:, 1:])
        # dit makes an unfinished chunk again next time, so that many short steps give the frames of one long one.
        done = future.shape[1] - (0 if self._model.redraws_current else future.shape[1] % (self.args.num_frames - 1))
        self._past, self._rows = timeline[:, done : done + length], rows[:, done:]
        self._batch["seed"] += done
        return frames.mul(255).round().byte()


# -------------------------------------------------------------------------------------------------------- evaluation


class Judge:
    """Held-out scores, each beside its baselines, against the true pixels; with no decoder, against the latents."""

    def __init__(self, model: Denoiser, run: Run, val: data.Windows, reader: Reader, codec: codecs.Codec) -> None:
        self.model, self.run, self.args, self.reader, self.codec = model, run, run.args, reader, codec
        args, chunk = run.args, run.args.num_frames - 1
        # Only the episodes that are scored need their pixels.
        own = [val.stretches[val.stretches[:, 0] == dataset] for dataset in range(len(val.caches))]
        own = [rows[:: len(rows) // 64 + 1] for rows in own]
        self.val, self.truth = data.Windows(val.caches, np.concatenate(own), args.num_frames), {}
        for dataset, (cache, rows) in enumerate(zip(val.caches, own)):
            if codec.decodes and len(rows):
                items = [cache.index["item"][episode] for episode in rows[:, 1]]
                self.truth[dataset] = data.EpisodeCache(cache.source, args, codec.size, only=items).prepare()
                require(
                    self.truth[dataset].index["item"] == items, f"held-out episodes of {cache.source.name} lack video"
                )
        chunks = min(args.video_num_chunks, (self.val.counts.max() + chunk - 1) // chunk)
        if chunks < args.video_num_chunks:
            say(f"rollouts have {chunks} chunks: no held-out episode is long enough for {args.video_num_chunks}")
        self.long = data.Windows(val.caches, self.val.stretches, 1 + int(chunks) * chunk)
        count = len(self.long.stretches)
        require(args.video_episode < count, f"--video_episode {args.video_episode}: there are {count}, from 0")
        filmed = self.long.window(args.video_episode).cache
        self.fps = filmed.source.fps / filmed.stride
        lpips = metrics.find_lpips("alex", args.lpips_weights, min(codec.size), download=False)
        self.lpips = None if isinstance(lpips, str) else lpips.to(run.device)
        self.now = args.num_history * args.history_gap  # the current frame's place in a sample

    def starts(self) -> list[list[Any]]:
        """Where play and policy may begin: a dataset, its episode, a frame, and the embodiment."""
        factor = self.codec.time_factor
        return [[w.dataset, w.fact("item"), w.first * factor, embodiment_of(w)] for w in self.val.episodes()]

    def sample(self, windows: data.Windows, window: data.Window, rng: np.random.Generator) -> dict[str, Any]:
        sample, other = self.reader.rollout(windows.span - 1, window, rng), window
        for _ in range(100):
            drawn = windows.draw(rng)
            if embodiment_of(drawn) == embodiment_of(window) and drawn != window:
                other = drawn
                break
        theirs = self.reader.rollout(windows.span - 1, other, rng)["actions"]
        sample["shuffled"] = np.concatenate([sample["actions"][: self.now + 1], theirs[self.now + 1 :]])
        if self.codec.decodes:
            cache, factor = self.truth[window.dataset], self.codec.time_factor
            frames = cache.frames(cache.index["item"].index(window.fact("item")))
            pixels = frames[window.start * factor : (window.start + windows.span - 1) * factor + 1]
            sample["pixels"] = data.pad_to(pixels, len(sample["views"]), *pixels.shape[2:])
        return sample

    def show(self, batch: data.Batch, future: Tensor) -> Tensor:
        current = batch["latents"][:, self.now : self.now + 1]
        return decode_views(self.codec, current, future) if self.codec.decodes else future.float()

    def predict(self, batch: data.Batch, actions: str = "actions") -> Tensor:
        with self.run.autocast():
            past = batch["latents"][:, : self.now + 1]
            future = imagine(self.model, past, batch | {"actions": batch[actions]}, self.args)
        return self.show(batch, future)

    @torch.no_grad()
    def scores(self) -> dict[str, float]:
        args, device, means = self.args, self.run.device, metrics.Means()
        name, count = "psnr" if self.codec.decodes else "latent_mse", args.eval_batches * args.batch_size
        for prefix, windows, number in (("", self.val, count), ("rollout/", self.long, max(1, count // 4))):
            for chosen, batch in data.eval_batches(
                windows.spread(number), partial(self.sample, windows), args.batch_size, device
            ):
                latents = batch["latents"][:, self.now :]
                truth = batch["pixels"] / 255 if self.codec.decodes else latents.float()
                guesses = {"": self.predict(batch), "_copy": truth[:, :1]}
                if not prefix:
                    guesses["_shuffled_actions"] = self.predict(batch, "shuffled")
                if not prefix and self.codec.decodes:
                    guesses["_copy_codec"] = self.show(batch, latents[:, :1])[:, :1]
                    guesses["_codec"] = self.show(batch, latents[:, 1:])
                real = batch["views"][:, None].expand(-1, truth.shape[1] - 1, -1)
                errors = {suffix: metrics.squared_error(guess, truth[:, 1:]) for suffix, guess in guesses.items()}
                for suffix, error in errors.items():
                    means.add(prefix + name + suffix, error[real])
                if not prefix and self.codec.decodes:
                    means.add("ssim", metrics.ssim(guesses[""][real], truth[:, 1:][real]))
                    if self.lpips is not None:
                        means.add("lpips", self.lpips(guesses[""][real], truth[:, 1:][real]))
                for window, error in zip(chosen, errors[""]) if not prefix else ():
                    for view, camera in enumerate(window.cache.source.cameras):
                        means.add(f"view/{camera}/{name}", error[:, view])
        for _, batch in data.eval_batches(self.val.spread(count), self.reader.training, args.batch_size, device):
            with self.run.autocast():
                means.add("loss", diffusion_loss(self.model, self.model, batch, args))
        return means.result()

    @torch.no_grad()
    def video(self) -> np.ndarray:
        """Truth above prediction, over the stretch of the episode in which most changes."""
        first, span = self.long.window(self.args.video_episode), self.long.span
        latents = first.cache.frames(first.episode)[first.first : first.end].astype(np.float32)
        change = np.square(latents[span - 1 :] - latents[: len(latents) - span + 1]).mean((1, 2, 3, 4))
        window = self.long.window(self.args.video_episode, int(change.argmax()))
        batch = data.to_device(
            data.collate([self.sample(self.long, window, np.random.default_rng(0))]), self.run.device
        )
        truth = batch["pixels"][0] / 255
        rows = truth, torch.cat([truth[:1], self.predict(batch)[0]])
        return np.concatenate([video.side_by_side(video.to_uint8(row[:, batch["views"][0]])) for row in rows], 1)


# -------------------------------------------------------------------------------------------------------------- loop

NOT_HIDDEN = ("embed", "head", "adaln", "conv_in", "conv_out")  # these get AdamW, not Muon


def open_frozen(args: Args, run: Run) -> tuple[codecs.Codec, text.TextEncoder | None, int]:
    """The codec, the text encoder (on the first rank alone), and the width of its vectors."""
    if run.saved and args.eval_only and args.vae == run.saved["args"]["vae"]:
        codec = codecs.codec_from(run.saved["codec"], run.device)
    else:
        codec = codecs.load_codec(args.vae, (args.height, args.width), run.device) if args.vae else codecs.Codec()
    sized = {"height", "width"} & args.typed and "config" not in args.typed and codec.decodes
    fits = not sized or codec.size == (args.height, args.width)
    require(fits, f"--height and --width must be the codec's {codec.size}")
    codec.stored, codec.chunk = args.stored_latents, args.decode_chunk_size or codec.chunk
    run.same("codec", codec.identity)
    encoder = None

    def load_encoder() -> tuple[str, int]:
        nonlocal encoder
        encoder = text.TextEncoder(args.text_encoder, run.device)
        return encoder.identity, encoder.width

    identity, width = ranks.on_first(load_encoder) if args.text_encoder and args.text_cond else ("none", 0)
    run.same("text encoder", identity)
    if args.init and not run.saved and published_weights(args.init):
        require(args.backbone == "svd", f"{args.init} is a published checkpoint, so it needs --svd_model_path")
        if not args.action_stats:
            say("WARNING: published weights hold no action statistics. Give --action_stats, or actions change meaning.")
    return codec, encoder, width


def main() -> int:
    args = parse_args()
    sources = data.open_sources(args, args.data, actions=True)
    choose_codec(args, sources)
    run = Run(args, sources)
    device = run.device

    codec, encoder, text_width = open_frozen(args, run)
    caches = [data.EpisodeCache(source, args, codec.size, codec).prepare() for source in sources]
    run.same("dataset's contents", " ".join(cache.contents for cache in caches))
    train, val = data.split(caches, args.num_frames)
    embodiments = run.saved.get("embodiments") or find_embodiments(train, args.action_stats)
    known = np.array([embodiment_of(window) in embodiments for window in val.episodes()])
    require(known.any(), f"no held-out episode has an embodiment that is trained on: {list(embodiments)}")
    val = data.Windows(caches, val.stretches[known], args.num_frames)
    shape = run.saved.get("shape") or find_shape(caches, embodiments, codec.scale, text_width)
    embed_text: Any = text.hashed_words
    if text_width:
        instructions = [instruction for cache in caches for instruction in cache.index["instruction"]]
        embed_text = data.TextCache(instructions, run.identity["text encoder"], args, encoder).prepare()
    del encoder  # umT5 takes 11 GB, and its work is done
    reader = Reader(args, shape, embodiments, embed_text)
    batches = data.Batches(lambda rng: reader.training(train.draw(rng), rng), args, device, run.step)

    ranks.seed(device, args.seed)
    model = make_denoiser(args, shape, pretrained=bool(args.svd_model_path) and not run.saved).to(device)
    if isinstance(model, DiT):
        model.mean[:], model.std[:] = latent_stats(train)
    optimizer = MuonAdamW(model, args, NOT_HIDDEN)
    guard = Guard(model, optimizer, args)
    judge = Judge(model, run, val, reader, codec)
    run.start(
        model,
        guard,
        best="psnr" if codec.decodes else "-latent_mse",
        unit=("windows", 1),
        extra={"shape": shape, "embodiments": embodiments, "codec": codec.description(), "held_out": judge.starts()},
        data_shaped=("action_embed", "action_encoder.action_encode.0", "embodiment_embed", "view_embed", "text_embed"),
        convert=published_weights,
    )
    run.count_flops(lambda: diffusion_loss(model, model, batches.example(), args))
    if args.compile:
        model.compile(dynamic=False)
    net = DistributedDataParallel(model, **ranks.ddp_options(device)) if ranks.size() > 1 else model

    for step in itertools.count(run.step):
        if run.eval_due or run.picture_due(args.video_every):
            with run.evaluating():
                if run.eval_due:
                    run.log_eval(judge.scores())
                if codec.decodes and not args.no_sample_video:
                    run.sample("rollout", judge.video, judge.fps, keep_old=args.video_save_local)
        if run.save_due:
            run.save()
        if run.over:
            break

        optimizer.set_lr(cosine(step, args))
        for micro, batch in enumerate(next(batches)):
            ranks.seed(device, args.seed, step, micro, ranks.rank())
            with ranks.sync_if(net, micro == args.grad_accum - 1):
                with run.autocast():
                    loss = diffusion_loss(net, model, batch, args).mean()
                guard.backward(loss, {})
        run.log_step(guard.step(run.stop_votes()), batches.waited)

    if args.export:
        run.export(args.export, {name: tensor.cpu() for name, tensor in model.state_dict().items()})
    return run.finish()


if __name__ == "__main__":
    run_main(main)
