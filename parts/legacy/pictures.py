"""How stored world models of earlier versions finish their pictures."""

import torch
import torch.nn.functional as F
from torch import Tensor


def with_detail(frames: Tensor, start: Tensor, decoded_start: Tensor, tolerance: float) -> Tensor:
    """Version 0.2.0 added what the codec lost of the start frame, wherever nothing has changed."""
    radius = max(1, min(frames.shape[-2:]) // 32)
    change = (frames - decoded_start).abs().amax(3, keepdim=True)
    nearby = F.avg_pool2d(change.flatten(0, 2), 2 * radius + 1, 1, radius, count_include_pad=False).view_as(change)
    return (frames + (start - decoded_start) * (-nearby / tolerance).exp()).clamp(0, 1)


def finished(frames: Tensor, start: Tensor, decoded_start: Tensor, legacy: dict[str, float]) -> Tensor:
    """Decoded frames (B, T, V, 3, H, W). Version 0.3.0 damped the changes of a model that lost to copying."""
    if "damping" in legacy:
        return torch.lerp(frames, decoded_start, legacy["damping"])
    if "keep_detail" in legacy and start.shape[-2:] == frames.shape[-2:]:
        return with_detail(frames, start, decoded_start, legacy["keep_detail"])
    return frames
