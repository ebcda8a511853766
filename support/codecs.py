"""Frozen codecs between frames and latents: our tokenizer, and diffusers' SVD, image and Wan VAEs."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from model import Tokenizer, latent_grid
from support.errors import InputError, first_line, import_extra, require
from support.files import load_pt

VAES = ("AutoencoderKLTemporalDecoder", "AutoencoderKL", "AutoencoderKLWan")


def weights_digest(model: nn.Module, settings: Any) -> str:
    hashed = hashlib.sha256(repr(settings).encode())
    for _, tensor in sorted(model.state_dict().items()):
        hashed.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def pretrained(load: Callable[..., Any], name: str, subfolder: str, flag: str, **options: Any) -> tuple[Any, str]:
    """Load by hub name or folder: from a pipeline's subfolder, else from the top. Returns where it was, too."""
    local = Path(name).exists()
    require(local or (name.count("/") <= 1 and name[:1].isalnum()), f"{flag} {name} does not exist")
    places = [subfolder if Path(name, subfolder).is_dir() else ""] if local else list(dict.fromkeys([subfolder, ""]))
    for place in places:
        try:
            return load(name, subfolder=place, **options), place
        except (OSError, ValueError) as error:
            problem = first_line(error)
    raise InputError(f"{flag} {name} cannot be loaded, by hub name or as a folder in diffusers' layout: {problem}")


class Codec:
    """Clips (B, T, 3, H, W) ↔ latents (B, T', C, h, w). The base is a dataset's own latents, with no decoder."""

    identity = "the dataset's own latents"
    size, latent_shape = (192, 320), (4, 24, 40)
    scale = 0.18215  # by which a VAE's latents were multiplied
    time_factor = 1  # frames in each latent after the first
    chunk = 16  # frames at once, to bound memory
    stored = True  # whether to train on the latents that come with the dataset
    decodes = False
    device = torch.device("cpu")
    lock = threading.Lock()

    @property
    def cache_key(self) -> str:
        return Codec.identity if self.stored else self.identity

    def description(self) -> dict[str, Any]:
        """What a checkpoint keeps, to load this codec again."""
        return {"identity": self.identity, "size": list(self.size)}

    def encode(self, clips: Tensor) -> Tensor:
        """From uint8."""
        raise InputError("this model was trained on a dataset's own latents, with no codec: train it with --vae")

    def decode(self, latents: Tensor) -> Tensor:
        """To [0, 1]."""
        return self.encode(latents)

    def decode_after(self, current: Tensor, future: Tensor) -> Tensor:
        """The frames that follow the current one. A video decoder has to see that one too."""
        return self.decode(torch.cat([current, future], 1))[:, 1:]

    def check_stored(self, latents: np.ndarray | None) -> np.ndarray:
        if latents is None:
            raise InputError("it comes with no latents")
        require(np.isfinite(latents).all(), "its latents are not finite")
        fits = not self.decodes or latents.shape[2:] == self.latent_shape
        require(fits, f"its latents are {latents.shape[2:]}, and the codec's are {self.latent_shape} at {self.size}")
        return latents

    def encode_stream(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Frames (V, 3, H, W), one by one → blocks of latents (T', V, C, h, w) float16."""
        overlap: list[np.ndarray] = []
        step, temporal = self.chunk * self.time_factor, self.time_factor > 1
        while len(block := overlap + list(islice(frames, step + temporal - len(overlap)))) > len(overlap):
            with self.lock:
                latents = self.encode(torch.from_numpy(np.stack(block, 1)).to(self.device))
            yield latents[:, len(overlap) :].transpose(0, 1).half().cpu().numpy()
            overlap = block[-1:] if temporal else []  # such a codec needs a lone first frame, whose latent is dropped


class TokenizerCodec(Codec):
    """Each frame is a clip of its own, so that a latent means the same in a cache, a sparse window and a rollout."""

    stored, decodes, chunk, scale = False, True, 64, 1.0

    def __init__(self, tokenizer: Tokenizer, device: torch.device) -> None:
        self.model, self.device, config = tokenizer.to(device).eval().requires_grad_(False), device, tokenizer.config
        self.identity = f"tokenizer {weights_digest(tokenizer, sorted(vars(config).items()))}"
        self.size, self.latent_shape = (config.height, config.width), (config.d_bottleneck, *latent_grid(config))

    def description(self) -> dict[str, Any]:
        # The weights travel with the world model: training the tokenizer further would otherwise orphan it.
        return super().description() | {
            "tokenizer": {"args": vars(self.model.config), "model": self.model.state_dict()}
        }

    def encode(self, clips: Tensor) -> Tensor:
        latents = self.model.encode(clips.flatten(0, 1)[:, None])
        return rearrange(latents, "(b t) 1 (h w) c -> b t c h w", b=len(clips), h=self.latent_shape[1])

    def decode(self, latents: Tensor) -> Tensor:
        frames = self.model.decode(rearrange(latents, "b t c h w -> (b t) 1 (h w) c").clamp(-1, 1))
        return frames[:, 0].unflatten(0, latents.shape[:2])

    def decode_after(self, current: Tensor, future: Tensor) -> Tensor:
        return self.decode(future)


class VaeCodec(Codec):
    stored, decodes = False, True
    mean: Tensor | float
    std: Tensor | float

    def __init__(self, name: str, size: tuple[int, int], device: torch.device) -> None:
        diffusers = import_extra("diffusers")
        config, subfolder = pretrained(diffusers.AutoencoderKL.load_config, name, "vae", "--vae")
        self.kind = config.get("_class_name")
        require(self.kind in VAES, f"--vae {name} is a {self.kind}, and we read {', '.join(VAES)}")
        model, _ = pretrained(getattr(diffusers, self.kind).from_pretrained, name, subfolder, "--vae")
        settings = sorted((key, value) for key, value in config.items() if not key.startswith("_"))
        self.identity = f"{self.kind} {weights_digest(model, settings)}"
        self.model, self.name, self.size, self.device = (
            model.to(device).eval().requires_grad_(False),
            name,
            size,
            device,
        )
        self.is_wan, config = self.kind == "AutoencoderKLWan", model.config
        if self.is_wan:
            self.time_factor, self.chunk, self.scale = 4, 8, 1.0
            shrink = 2 ** (len(config.dim_mult) - 1) * (config.get("patch_size") or 1)
            channels = config.z_dim
            self.mean, self.std = (
                torch.tensor(v, device=device)[:, None, None] for v in (config.latents_mean, config.latents_std)
            )
        else:
            shrink, channels = 2 ** (len(config.block_out_channels) - 1), config.latent_channels
            self.mean, self.std = config.get("shift_factor") or 0.0, 1 / config.scaling_factor
            self.scale = config.scaling_factor
        require(
            size[0] % shrink == size[1] % shrink == 0, f"--height and --width must be multiples of {shrink} for {name}"
        )
        self.latent_shape = (channels, size[0] // shrink, size[1] // shrink)

    def description(self) -> dict[str, Any]:
        return super().description() | {"name": self.name}

    @torch.no_grad()
    def encode(self, clips: Tensor) -> Tensor:
        clips = clips / 127.5 - 1
        if self.is_wan:  # it takes 4k + 1 frames
            clips = clips[:, : (clips.shape[1] - 1) // 4 * 4 + 1].transpose(1, 2)
            latents = torch.cat([self.model.encode(clip[None]).latent_dist.mode() for clip in clips]).transpose(1, 2)
        else:
            blocks = clips.flatten(0, 1).split(self.chunk)
            latents = torch.cat([self.model.encode(x).latent_dist.mode() for x in blocks]).unflatten(0, clips.shape[:2])
        return (latents - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """One clip at a time: these decoders mix neighbouring frames, which must not come from two views."""
        clips = [self.decode_clip(clip) for clip in latents.float() * self.std + self.mean]
        return (torch.stack(clips) / 2 + 0.5).clamp(0, 1)

    def decode_clip(self, clip: Tensor) -> Tensor:
        if self.is_wan:
            return self.model.decode(clip.transpose(0, 1)[None]).sample[0].transpose(0, 1)
        temporal = self.kind == "AutoencoderKLTemporalDecoder"
        parts = [
            self.model.decode(x, num_frames=len(x)) if temporal else self.model.decode(x)
            for x in clip.split(self.chunk)
        ]
        return torch.cat([part.sample for part in parts])


def load_codec(name: str, size: tuple[int, int], device: torch.device) -> Codec:
    """A tokenizer's checkpoint, a world model's (for the codec in it), or a VAE by hub name or folder."""
    if not (Path(name).is_file() or name.lower().endswith(".pt")):
        return VaeCodec(name, size, device)
    saved = load_pt(Path(name))
    if isinstance(saved, dict) and "codec" in saved:
        return codec_from(saved["codec"], device)
    return TokenizerCodec(Tokenizer.from_checkpoint(saved, name), device)


def codec_from(description: dict[str, Any], device: torch.device, name: str | None = None) -> Codec:
    """The codec that a checkpoint describes. `name` says where it is now, if it has moved."""
    if name or "name" in description:
        codec = load_codec(name or description["name"], tuple(description["size"]), device)
    elif "tokenizer" in description:
        codec = TokenizerCodec(Tokenizer.from_checkpoint(description["tokenizer"], "the stored codec"), device)
    else:
        codec = Codec()
    require(codec.identity == description["identity"], f"the codec was {description['identity']}, now {codec.identity}")
    return codec
