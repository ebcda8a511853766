"""A perceptual distance that blur cannot fool, from a network that none of our losses use."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from support.errors import InputError, first_line, import_extra
from support.frozen.codecs import whole_model
from support.logger import say

DINO = "facebook/dinov2-small"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def is_downloaded(name: str) -> bool:
    """If not, the hub is asked once whether it answers. transformers would keep trying for 23 s."""
    import huggingface_hub

    if Path(name).exists():
        return True
    try:
        if isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
            return True
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_session().head(url, timeout=3)
    except Exception as error:  # those of its HTTP library, which differs by version
        raise InputError(f"--dino {name} is not a folder, and cannot be downloaded: {first_line(error)}") from error
    return False


class Dino:
    """One minus the cosine between two pictures' DINOv2 features, patch by patch."""

    def __init__(self, name: str, device: torch.device) -> None:
        options = {"local_files_only": is_downloaded(name)}
        transformers = import_extra("transformers")
        transformers.logging.disable_progress_bar()
        self.model = whole_model(transformers.Dinov2Model, name, "", "--dino", **options).to(device).eval()
        self.device = device

    def grid(self, pictures: Tensor) -> tuple[int, int]:
        """Small frames are enlarged to 8 patches a side."""
        rows, columns = (max(8, round(side / self.model.config.patch_size)) for side in pictures.shape[2:])
        return rows, columns

    @torch.no_grad()
    def features(self, pictures: Tensor) -> Tensor:
        """(N, 3, H, W) in [0, 1] → (N, patches, D), of unit length."""
        size = [side * self.model.config.patch_size for side in self.grid(pictures)]
        pixels = F.interpolate(pictures.to(self.device).float(), size, mode="bicubic")
        pixels = (pixels - pixels.new_tensor(IMAGENET_MEAN)[:, None, None]) / pixels.new_tensor(IMAGENET_STD)[
            :, None, None
        ]
        return torch.cat([F.normalize(self.model(part).last_hidden_state[:, 1:], dim=-1) for part in pixels.split(16)])

    def distances(self, truth: Tensor, guesses: dict[str, Tensor]) -> dict[str, Tensor]:
        """(N, patches) for each guess at the truth."""
        wanted = self.features(truth)
        return {name: 1 - (self.features(guess) * wanted).sum(-1) for name, guess in guesses.items()}

    def moving(self, truth: Tensor, start: Tensor) -> Tensor:
        """(N, patches): those that have changed since the start. A sharp background can hide a blurred hand."""
        change = (truth - start).abs().amax(1, keepdim=True).cpu()  # MPS pools only sizes that divide evenly
        return F.adaptive_avg_pool2d(change, self.grid(truth)).flatten(1).to(self.device) > 0.1


def find_dino(name: str, device: torch.device) -> Dino | None:
    try:
        return None if name == "none" else Dino(name, device)
    except InputError as error:
        say(f"the DINOv2 score is skipped: {error}")
        return None


def dino_for_training(name: str, size: tuple[int, int], is_smoke: bool, device: torch.device) -> Dino | None:
    """Its patches are 14 px, so it says little about frames under 64."""
    return None if is_smoke or min(size) < 64 else find_dino(name, device)
