"""Scores of pictures, and means that span ranks."""

import math
import os
import socket
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support import margins, ranks
from support.errors import first_line, require
from support.storage.files import load_pt

NEAREST = 10  # training frames whose mean is the baseline for PSNR. A perceptual score gets the nearest one alone
BACKBONES = {  # torchvision's ImageNet weights
    "alex": "alexnet-owt-7be5be79.pth",
    "vgg": "vgg16-397923af.pth",
    "squeeze": "squeezenet1_1-b8a52dc0.pth",
}


class StepStats:
    """A training step's statistics. They stay on the device until `mean_over_ranks`, the step's one wait for it."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()

    def add(self, values: dict[str, Tensor]) -> None:
        """Scalars by name. What is added several times, as by each micro-batch, is averaged."""
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()
            self.counts[name] += 1

    def mean_over_ranks(self, from_host: dict[str, float]) -> dict[str, float]:
        """Every rank gets the same numbers, so every rank takes the same decisions."""
        means = torch.stack([total / self.counts[name] for name, total in self.sums.items()])
        means = torch.cat([means, means.new_tensor(list(from_host.values()))])
        return dict(zip([*self.sums, *from_host], ranks.mean(means).tolist()))


class Averages:
    """An evaluation's means by name, over every value that any rank adds."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self.in_decibels: set[str] = set()
        self.for_medians: dict[str, list[float]] = defaultdict(list)
        self.by_episode: dict[str, margins.Tally] = defaultdict(dict)

    def add(self, name: str, values: Tensor, episode: Hashable = None) -> None:
        """If a score and its baseline both name their episodes, the result has the interval of their margin too."""
        total = values.float().sum().item()
        self.sums[name] += total
        self.counts[name] += values.numel()
        if episode is not None and values.numel():
            tally = self.by_episode[name].setdefault(episode, [0.0, 0])
            tally[0] += total
            tally[1] += values.numel()

    def add_psnr(self, name: str, squared_errors: Tensor, episode: Hashable = None) -> None:
        """The result is the PSNR of their mean."""
        self.add(name, squared_errors, episode)
        self.in_decibels.add(name)

    def add_to_median(self, name: str, value: float) -> None:
        """The result is the median of these."""
        self.for_medians[name].append(value)

    def result(self) -> dict[str, float]:
        parts = ranks.gather(self)
        means = {}
        for name in dict.fromkeys(name for part in parts for name in part.sums):
            count = sum(part.counts[name] for part in parts)
            if count:
                mean = sum(part.sums.get(name, 0.0) for part in parts) / count
                means[name] = psnr(mean) if any(name in part.in_decibels for part in parts) else mean
        for name in dict.fromkeys(name for part in parts for name in part.for_medians):
            means[name] = statistics.median(value for part in parts for value in part.for_medians.get(name, []))
        return means | self.margins(parts)

    @staticmethod
    def margins(parts: list["Averages"]) -> dict[str, float]:
        """margin/BASELINE/low and high bound the score less that baseline, over margin/BASELINE/episodes."""
        tallies: dict[str, margins.Tally] = defaultdict(dict)
        for part in parts:
            for name, tally in part.by_episode.items():
                for episode, (total, count) in tally.items():
                    before = tallies[name].get(episode, [0.0, 0])
                    tallies[name][episode] = [before[0] + total, before[1] + count]
        found: dict[str, float] = {}
        for name, tally in tallies.items():
            scale: Any = psnr if any(name in part.in_decibels for part in parts) else float
            for baseline in (f"{name}_{ending}" for ending in margins.BASELINES):
                bounds = margins.interval(tally, tallies[baseline], scale) if baseline in tallies else {}
                found |= {f"margin/{baseline}/{key}": value for key, value in bounds.items()}
        return found


def nearest_weights(distances: Tensor) -> Tensor:
    """For a mean of neighbours, along the last axis. An exact match takes all of the weight."""
    weights = (distances + 1e-3) ** -2
    return weights / weights.sum(-1, keepdim=True)


def headlines_first(scores: dict[str, float]) -> dict[str, float]:
    """A name with a slash, such as type/ramp/error_px, is a detail."""
    return dict(sorted(scores.items(), key=lambda item: item[0].count("/")))


def psnr(mse: float) -> float:
    """For pixels in [0, 1]; at most 100 dB."""
    return -10 * math.log10(max(mse, 1e-10))


def wilson(share: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a success rate."""
    weight = 1.959964**2 / trials
    middle = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return (middle - half if share > 0 else 0.0), (middle + half if share < 1 else 1.0)


def squared_error(a: Tensor, b: Tensor) -> Tensor:
    """One mean a frame."""
    return (a.float() - b.float()).square().mean((-3, -2, -1))


def gaussian_window(side: int) -> Tensor:
    """(side, side): SSIM's blur, over 11 px with σ = 1.5, as a matrix. The picture is mirrored at its edges."""
    offsets = torch.arange(-5, 6)
    sources = side - 1 - (side - 1 - (torch.arange(side)[:, None] + offsets).abs()).abs()
    weights = (offsets.square().double() / -4.5).softmax(0)
    return weights @ F.one_hot(sources, side).double()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """One score a frame (Wang et al., 2004), as torchmetrics has it, or none if the frames are too small."""
    if min(a.shape[-2:]) <= 5:
        return torch.empty(0)
    scores = []
    # A variance is a small difference, so this is in double precision, which not every accelerator has.
    down, across = map(gaussian_window, a.shape[-2:])
    for x, y in zip(a.flatten(0, -4).cpu(), b.flatten(0, -4).cpu()):
        x = x.double()
        y = y.double()
        mean_x, mean_y, squares, product = down @ torch.stack([x, y, x * x + y * y, x * y]) @ across.T
        squared_means = mean_x**2 + mean_y**2
        luminance = (2 * mean_x * mean_y + 0.01**2) / (squared_means + 0.01**2)
        structure = (2 * (product - mean_x * mean_y) + 0.03**2) / (squares - squared_means + 0.03**2)
        scores.append((luminance * structure).mean())
    return torch.stack(scores).float().to(a.device)


class LPIPS(nn.Module):
    """Perceptual distance (Zhang et al., arXiv 1801.03924) between frames (N, 3, H, W) in [0, 1], of 31 px or more."""

    def __init__(self, net: str, weights: Path) -> None:
        import warnings

        import lpips

        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # lpips calls torchvision by its old argument names
            self.parts = lpips.LPIPS(net=net, pnet_rand=True, verbose=False)
        saved = load_pt(weights)
        backbone = {}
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
            url = f"https://download.pytorch.org/models/{file.name}"
            checksum = file.stem.split("-")[-1]
            torch.hub.download_url_to_file(url, str(file), checksum, progress=ranks.rank() == 0)
        except (OSError, RuntimeError) as error:
            reason = f"its download failed: {first_line(error)}"
        finally:
            socket.setdefaulttimeout(None)
    if all(ranks.gather(file.exists())):
        return LPIPS(net, file)
    return f"LPIPS has no {net} backbone ({reason}): give --lpips_weights FILE"
