"""Image scores, and averages that span ranks."""

import math
import os
import socket
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn

from support import ranks
from support.errors import first_line, require
from support.files import load_pt

BACKBONES = {  # torchvision's ImageNet weights
    "alex": "alexnet-owt-7be5be79.pth",
    "vgg": "vgg16-397923af.pth",
    "squeeze": "squeezenet1_1-b8a52dc0.pth",
}


class Means:
    """Means by name, over every value that any rank adds."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, name: str, values: Tensor) -> None:
        self.sums[name][0] += values.float().sum().item()
        self.sums[name][1] += values.numel()

    def result(self) -> dict[str, float]:
        """Squared errors that were added under a name with "psnr" in its last part come back in dB."""
        parts, means = ranks.gather(dict(self.sums)), {}
        for name in dict.fromkeys(name for part in parts for name in part):
            total, count = map(sum, zip(*(part[name] for part in parts if name in part)))
            if count:
                means[name] = psnr(total / count) if "psnr" in name.split("/")[-1] else total / count
        return means


def psnr(mse: float) -> float:
    """For pixels in [0, 1]; at most 100 dB."""
    return -10 * math.log10(max(mse, 1e-10))


def wilson(share: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a success rate."""
    k = 1.96**2 / trials
    half = math.sqrt(k * share * (1 - share) + k**2 / 4)
    return (share + k / 2 - half) / (1 + k), (share + k / 2 + half) / (1 + k)


def squared_error(a: Tensor, b: Tensor) -> Tensor:
    """One mean a frame."""
    return (a.float() - b.float()).square().mean((-3, -2, -1))


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """One score a frame."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    pairs = zip(a.float().flatten(0, -4).split(16), b.float().flatten(0, -4).split(16))
    return torch.cat([structural_similarity_index_measure(x, y, data_range=1.0, reduction="none") for x, y in pairs])


class LPIPS(nn.Module):
    """Perceptual distance (Zhang et al., arXiv 1801.03924) between frames (N, 3, H, W) in [0, 1], of 31 px or more."""

    def __init__(self, net: str, weights: Path) -> None:
        import warnings

        import lpips

        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # lpips calls torchvision by its old argument names
            self.parts = lpips.LPIPS(net=net, pnet_rand=True, verbose=False)
        saved, backbone = load_pt(weights), {}
        for name, tensor in self.parts.net.state_dict().items():
            key = "features." + name.split(".", 1)[1]
            fits = isinstance(saved, dict) and key in saved and saved[key].shape == tensor.shape
            require(fits, f"{weights} is not torchvision's {net} backbone: {key} is missing or has another shape")
            backbone[name] = saved[key]
        self.parts.net.load_state_dict(backbone)
        self.requires_grad_(False).eval()

    def features(self, frames: Tensor) -> list[Tensor]:
        # The epsilon goes under the root. Outside it, as in the lpips package, all-zero features give a NaN gradient.
        maps = [x.float() for x in self.parts.net(self.parts.scaling_layer(2 * frames - 1))]
        return [x * (x.square().sum(1, keepdim=True) + 1e-12).rsqrt() for x in maps]

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        layers = zip(self.parts.lins, self.features(a), self.features(b))
        return torch.stack([weigh((x - y).square()).float().mean((1, 2, 3)) for weigh, x, y in layers]).sum(0)


def find_lpips(net: str, weights: str | None, side: int, download: bool) -> LPIPS | str:
    """LPIPS with a real ImageNet backbone, or the reason why there is none. Every rank gets the same answer."""
    if side < 31:
        return f"LPIPS needs frames of at least 31 px, and these have {side}"
    if weights:
        return LPIPS(net, Path(weights))
    file = Path(torch.hub.get_dir(), "checkpoints", BACKBONES[net])
    reason = "it has not been downloaded"
    if download and not file.exists() and os.environ.get("HF_HUB_OFFLINE", "0") == "0":
        socket.setdefaulttimeout(20)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            url, checksum = f"https://download.pytorch.org/models/{file.name}", file.stem.split("-")[-1]
            torch.hub.download_url_to_file(url, str(file), checksum, progress=ranks.rank() == 0)
        except (OSError, RuntimeError) as error:
            reason = f"its download failed: {first_line(error)}"
        finally:
            socket.setdefaulttimeout(None)
    if all(ranks.gather(file.exists())):
        return LPIPS(net, file)
    return f"LPIPS has no {net} backbone ({reason}): give --lpips_weights FILE"
