"""Frozen codecs between frames and latents: a trained tokenizer, and diffusers' SVD, image and Wan VAEs."""

import hashlib
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from support import checkpoints, convert
from support.checkpoints import Checkpoint, Script
from support.errors import InputError, first_line, import_extra, require
from support.logger import some_of
from support.storage import scripts

VAES = ("AutoencoderKLTemporalDecoder", "AutoencoderKL", "AutoencoderKLWan")
LEAD_IN = 9  # latents, at most
# With its weights, these identify a tokenizer. Caches and runs store that identity, so the list never changes.
IDENTIFYING_FLAGS = ("arch", "height", "width", *convert.MMBENCH2_FLAGS, *convert.MMBENCH2_DEFAULTS)


def lead_in(count: int) -> list[int]:
    """Which of an episode's first `count` latents Wan's decoder is shown before it goes on.

    It takes its first for a lone frame, as only an episode's first is. The last few give it its causal state.
    """
    return [0, *range(max(1, count + 1 - LEAD_IN), count)]


def weights_digest(model: nn.Module, settings: Any, dtype: torch.dtype | None = None) -> str:
    hashed = hashlib.sha256(repr(settings).encode())
    for _, tensor in sorted(model.state_dict().items()):
        hashed.update(tensor.to("cpu", dtype).reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def pretrained(load: Callable[..., Any], name: str, subfolder: str, flag: str, **options: Any) -> tuple[Any, str]:
    """Load by hub name or folder: from a pipeline's subfolder, else from the top. Returns where it was, too."""
    if Path(name).exists():
        places = [subfolder if Path(name, subfolder).is_dir() else ""]
    else:
        is_hub_name = name.count("/") <= 1 and name[:1].isalnum()
        require(is_hub_name, f"{flag} {name} does not exist")
        places = [subfolder, ""] if subfolder else [""]
    for place in places:
        try:
            return load(name, subfolder=place, **options), place
        except (OSError, ValueError, RuntimeError) as error:
            problem = first_line(error)
    raise InputError(f"{flag} {name} cannot be loaded, by hub name or as a folder in diffusers' layout: {problem}")


def whole_model(kind: Any, name: str, subfolder: str, flag: str, **options: Any) -> Any:
    """transformers and diffusers give random weights in place of those that a folder lacks."""
    (model, report), _ = pretrained(kind.from_pretrained, name, subfolder, flag, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])
    require(not missing, f"{flag} {name} is not a whole {kind.__name__}: it has no weights for {some_of(missing)}")
    return model


class Codec:
    """Clips (B, T, 3, H, W) ↔ latents (B, T', C, h, w). The base is a dataset's own latents, with no decoder."""

    identity = "the dataset's own latents"
    size = (192, 320)
    latent_shape = (4, 24, 40)
    scale = 0.18215  # by which a VAE's latents were multiplied
    time_factor = 1  # frames in each latent after the first
    chunk = 16  # frames at once, to bound memory
    reach = 0  # with a `time_factor`, how many latents back the frames can be that a latent depends on
    stored = True  # whether to train on the latents that come with the dataset
    decodes = False
    editable = False  # whether its code is a user's, and so can change while its weights stay
    has_keypoints = False  # whether its latents are (C, 1, N), with a position in the first two channels
    had_lpips = False  # in its loss
    can_be_warped = False  # whether it decodes each frame alone, so that real frames can be warped to match
    draw: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # a tokenizer's own way of doing that
    device = torch.device("cpu")
    lock = threading.Lock()

    @property
    def cache_key(self) -> str:
        """The first release's caches of causal latents are wrong from the tenth on, and so have another key."""
        return Codec.identity if self.stored else self.identity + " causal" * bool(self.reach)

    def description(self) -> dict[str, Any]:
        """What a checkpoint keeps, to load this codec again."""
        return {"identity": self.identity, "size": list(self.size)}

    def check_against(self, description: dict[str, Any]) -> None:
        """Refuse if this is not the codec that a checkpoint describes."""
        before = description["identity"]
        require(self.identity == before, f"the codec was {before}, now {self.identity}: give that one as --vae")

    def encode(self, clips: Tensor) -> Tensor:
        """Takes uint8 frames."""
        raise InputError("this model was trained on a dataset's own latents, with no codec: train it with --vae")

    def decode(self, latents: Tensor) -> Tensor:
        """Gives frames in [0, 1]."""
        raise InputError("this model was trained on a dataset's own latents, with no codec: train it with --vae")

    def decode_after(self, current: Tensor, future: Tensor) -> Tensor:
        """The frames that follow the current one. A video decoder has to see that one too, and Wan's its `lead_in`."""
        known = 1 + (current.shape[1] - 1) * self.time_factor
        return self.decode(torch.cat([current, future], 1))[:, known:]

    def decode_current(self, current: Tensor) -> Tensor:
        """The current frame itself, (B, 1, 3, H, W)."""
        return self.decode(current)[:, -1:] if self.time_factor > 1 else self.decode_after(current, current)

    def check_stored(self, latents: np.ndarray | None) -> np.ndarray:
        if latents is None:
            raise InputError("it comes with no latents")
        require(np.isfinite(latents).all(), "its latents are not finite")
        fits = not self.decodes or latents.shape[2:] == self.latent_shape
        require(fits, f"its latents are {latents.shape[2:]}, and the codec's are {self.latent_shape} at {self.size}")
        return latents

    def encode_stream(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Frames (V, 3, H, W), one by one → blocks of latents (T', V, C, h, w) float16."""
        # A causal codec starts each block from scratch, so it is first shown again all that its latents can depend on.
        block_length = 3 * self.reach * self.time_factor + 1 if self.reach else self.chunk
        overlap: list[np.ndarray] = []
        while fresh := list(islice(frames, block_length - len(overlap))):
            clips = torch.from_numpy(np.stack(overlap + fresh, 1))
            with self.lock:
                latents = self.encode(clips.to(self.device))
            repeated = self.reach + 1 if overlap else 0
            yield latents[:, repeated:].transpose(0, 1).half().cpu().numpy()
            if self.reach:
                overlap = fresh[-1 - self.reach * self.time_factor :]


class TokenizerCodec(Codec):
    """Each frame is a clip of its own, so that a latent means the same in a cache, a sparse window and a rollout."""

    scale = 1.0
    chunk = 64
    stored = False
    decodes = True
    editable = True

    def __init__(self, tokenizer: Any, device: torch.device, script: Script | None = None) -> None:
        self.model = tokenizer.to(device).eval().requires_grad_(False)
        self.device = device
        self.script = script
        config = tokenizer.config
        settings = sorted(item for item in vars(config).items() if item[0] in IDENTIFYING_FLAGS)
        self.identity = f"tokenizer {weights_digest(tokenizer, settings)}"
        self.size = (config.height, config.width)
        self.latent_shape = tokenizer.latent_shape
        self.has_keypoints = getattr(config, "arch", "") == "points"
        self.had_lpips = bool(getattr(config, "lpips_weight", 0))
        self.draw = getattr(tokenizer, "draw", None)
        self.can_be_warped = bool(getattr(tokenizer, "draw", True))

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint, device: torch.device) -> "TokenizerCodec":
        tokenizer = scripts.find_class(saved, "Tokenizer")(Namespace(**saved.args))
        checkpoints.load_weights(tokenizer, saved.model, f"the tokenizer in {saved.path}")
        return cls(tokenizer, device, saved.script)

    def probe(self) -> Tensor:
        """The latents of a fixed pattern. They show whether an edit to the script has changed what latents mean."""
        height, width = self.size
        ramps = torch.arange(height)[:, None] * torch.tensor([3, 5, 7])[:, None, None] + 4 * torch.arange(width)
        return self.encode(ramps.byte()[None, None].to(self.device)).float().cpu()

    def description(self) -> dict[str, Any]:
        # The weights travel with the world model: training the tokenizer further would otherwise orphan it.
        tokenizer = Checkpoint("tokenizer", 0, self.model.state_dict(), vars(self.model.config), script=self.script)
        return super().description() | {"tokenizer": tokenizer.to_dict(), "probe": self.probe()}

    def check_against(self, description: dict[str, Any]) -> None:
        super().check_against(description)
        if "probe" in description:
            before = description["probe"]
            now = self.probe()
            require(
                now.shape == before.shape and torch.allclose(now, before, rtol=0, atol=0.02),
                "the tokenizer's code has changed, and gives other latents than this world model was trained on. "
                "Train a new one in another --out, or give the old code as --script FILE: its run's folder keeps it.",
            )

    def encode(self, clips: Tensor) -> Tensor:
        latents = self.model.encode(clips.flatten(0, 1)[:, None])
        return rearrange(latents, "(b t) 1 (h w) c -> b t c h w", b=len(clips), h=self.latent_shape[1])

    def decode(self, latents: Tensor) -> Tensor:
        frames = self.model.decode(rearrange(latents, "b t c h w -> (b t) 1 (h w) c").clamp(-1, 1))
        return frames[:, 0].unflatten(0, latents.shape[:2])

    def decode_after(self, current: Tensor, future: Tensor) -> Tensor:
        return self.decode(future)


class VaeCodec(Codec):
    stored = False
    decodes = True
    mean: Tensor | float
    std: Tensor | float

    def __init__(self, name: str, size: tuple[int, int], device: torch.device) -> None:
        diffusers = import_extra("diffusers")
        config, subfolder = pretrained(diffusers.AutoencoderKL.load_config, name, "vae", "--vae")
        self.kind = config.get("_class_name")
        require(self.kind in VAES, f"--vae {name} is a {self.kind}, and we read {', '.join(VAES)}")
        model = whole_model(getattr(diffusers, self.kind), name, subfolder, "--vae", low_cpu_mem_usage=False)
        settings = sorted((key, value) for key, value in config.items() if not key.startswith("_"))
        self.identity = f"{self.kind} {weights_digest(model, settings)}"
        self.model = model.to(device).eval().requires_grad_(False)
        self.name = name
        self.size = size
        self.device = device
        self.is_wan = self.kind == "AutoencoderKLWan"
        config = model.config
        if self.is_wan:
            self.time_factor = 4
            convolutions = [module for module in model.encoder.modules() if isinstance(module, nn.Conv3d)]
            self.reach = sum(convolution.kernel_size[0] - 1 for convolution in convolutions)
            self.scale = 1.0
            self.mean = torch.tensor(config.latents_mean, device=device)[:, None, None]
            self.std = torch.tensor(config.latents_std, device=device)[:, None, None]
            channels = config.z_dim
            shrink = 2 ** (len(config.dim_mult) - 1) * (config.get("patch_size") or 1)
        else:
            self.scale = config.scaling_factor
            self.mean = config.get("shift_factor") or 0.0
            self.std = 1 / config.scaling_factor
            channels = config.latent_channels
            shrink = 2 ** (len(config.block_out_channels) - 1)
        height, width = size
        divides = height % shrink == 0 and width % shrink == 0
        require(divides, f"--height and --width must be multiples of {shrink} for {name}")
        self.latent_shape = (channels, height // shrink, width // shrink)

    def description(self) -> dict[str, Any]:
        return super().description() | {"name": self.name}

    @torch.no_grad()
    def encode(self, clips: Tensor) -> Tensor:
        if self.is_wan:
            usable = (clips.shape[1] - 1) // 4 * 4 + 1  # it takes 4k + 1 frames
            clips = clips[:, :usable].transpose(1, 2)
            parts = [self.model.encode(clip[None] / 127.5 - 1).latent_dist.mode() for clip in clips]
            latents = torch.cat(parts).transpose(1, 2)
        else:
            clips = clips / 127.5 - 1
            parts = [self.model.encode(frames).latent_dist.mode() for frames in clips.flatten(0, 1).split(self.chunk)]
            latents = torch.cat(parts).unflatten(0, clips.shape[:2])
        return (latents - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """One clip at a time: these decoders mix neighbouring frames, which must not come from two views."""
        clips = [self.decode_clip(clip) for clip in latents.float() * self.std + self.mean]
        return (torch.stack(clips) / 2 + 0.5).clamp(0, 1)

    def decode_clip(self, clip: Tensor) -> Tensor:
        if self.is_wan:
            return self.model.decode(clip.transpose(0, 1)[None]).sample[0].transpose(0, 1)
        parts = []
        for latents in clip.split(self.chunk):
            options = {"num_frames": len(latents)} if self.kind == "AutoencoderKLTemporalDecoder" else {}
            parts.append(self.model.decode(latents, **options).sample)
        return torch.cat(parts)


def peek_at_tokenizer(file: Path) -> Checkpoint | None:
    """With its tensors left on disk, if the file holds one."""
    try:
        return convert.tokenizer_in(checkpoints.load_any(file, mmap=True), str(file))
    except InputError:  # whoever loads it names the cause
        return None


def tokenizer_flags(file: Path) -> dict[str, Any]:
    saved = peek_at_tokenizer(file)
    return saved.args if saved else {}


def has_moved_on(description: dict[str, Any], name: str | None) -> bool:
    """Whether the tokenizer that a world model took from this file has been trained further, or anew."""
    now = peek_at_tokenizer(Path(name)) if name and "tokenizer" in description else None
    if now is None:
        return False
    before = description["tokenizer"]["model"]
    return now.model.keys() != before.keys() or not all(torch.equal(now.model[key], before[key]) for key in before)


def load_codec(name: str, size: tuple[int, int], device: torch.device) -> Codec:
    """A tokenizer's checkpoint, a world model's (for the codec in it), or a VAE by hub name or folder."""
    name = checkpoints.find_codec(name)
    if not (Path(name).is_file() or name.lower().endswith(".pt")):
        return VaeCodec(name, size, device)
    saved = checkpoints.load_any(Path(name))
    if isinstance(saved, dict) and "codec" in saved:
        return codec_from(saved["codec"], device, came_in=Path(name))
    return TokenizerCodec.from_checkpoint(convert.tokenizer_in(saved, name), device)


def codec_from(
    description: dict[str, Any], device: torch.device, name: str | None = None, came_in: Path | None = None
) -> Codec:
    """The codec that a checkpoint, the file `came_in`, describes. `name` says where it is now, if it has moved."""
    codec = Codec()
    if name or "name" in description:
        codec = load_codec(name or description["name"], tuple(description["size"]), device)
    elif "tokenizer" in description:
        saved = convert.tokenizer_in(description["tokenizer"], "the stored codec")
        saved.path = came_in
        codec = TokenizerCodec.from_checkpoint(saved, device)
    codec.check_against(description)
    return codec
