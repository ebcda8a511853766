"""Sharp pictures from blurred ones, by warping real frames. It has no weights, and training never uses it.

A frame that is decoded from a few latents says where objects are, and is blurred. Real frames are sharp, and have them
elsewhere. So each real frame is reconstructed too, and the flow between the two blurred pictures moves its pixels into
place. The idea is the first-order motion model's (Siarohin et al., arXiv 2003.00196). Decoded frames are alike enough
to need no learned flow.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

START_FIRST = 0.01  # error that is added to every frame's but the start frame's
FAR_WORSE = 2  # times another frame's reconstruction error, from which the start frame is of another scene
OTHER_SCENE = 4  # weight of that excess in the other frame's error


def resized(pictures: Tensor, size: int | tuple[int, ...]) -> Tensor:
    return F.interpolate(pictures.contiguous(), size, mode="bilinear")


def local_mean(x: Tensor, radius: int) -> Tensor:
    """Over a square around each pixel, as two small matrix products, which are far quicker than pooling."""
    places = torch.arange(x.shape[-1], device=x.device)
    band = ((places[:, None] - places).abs() <= radius).float()
    band = band / band.sum(1, keepdim=True)
    return band @ x @ band.T


def warp(pictures: Tensor, flow: Tensor) -> Tensor:
    """Each pixel comes from where the flow points. It may be coarser than the pictures, which span ±1."""
    height, width = pictures.shape[2:]
    ys, xs = ((2 * torch.arange(side, device=flow.device) + 1) / side - 1 for side in (height, width))
    grid = resized(flow, (height, width)) + torch.stack(torch.meshgrid(xs, ys, indexing="xy"))
    return F.grid_sample(pictures, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def flow_between(target: Tensor, source: Tensor, sides: tuple[int, ...] = (16, 16, 32, 32)) -> Tensor:
    """The flow that warps `source` to `target`, from coarse to fine, by Lucas and Kanade's least squares."""
    flow = target.new_zeros(len(target), 2, 1, 1)
    for side in sides:
        wanted = resized(target, side)
        moved = warp(resized(source, side), flow)
        dy, dx = torch.gradient((wanted + moved) / 2, dim=(2, 3))
        gap = wanted - moved
        products = torch.stack([dx * dx, dx * dy, dy * dy, dx * gap, dy * gap], 1).sum(2)
        xx, xy, yy, x_gap, y_gap = local_mean(local_mean(products, 2), 1).unbind(1)
        xx = xx + 0.02  # so that what has no edges stays still
        yy = yy + 0.02
        pixels = torch.stack([yy * x_gap - xy * y_gap, xx * y_gap - xy * x_gap], 1) / (xx * yy - xy**2)[:, None]
        flow = resized(flow, side) + pixels * 2 / side
    return flow


def draw(decoded: Tensor, frames: Tensor, reconstructions: Tensor) -> Tensor:
    """A decoded frame (B, 3, h, w), remade from real frames (B, K, 3, H, W) at their size. The first is the start.

    Each pixel takes the frames whose warped `reconstructions` match there, and stays as decoded where none does.
    """
    count = frames.shape[1]
    size = frames.shape[3:]
    is_large = size[0] > 200  # and so shows finer errors
    wanted = resized(decoded, 64).repeat_interleave(count, 0)
    unmoved = resized(reconstructions.flatten(0, 1), 64)
    sides = (16, 16, 32, 32, 64, 64, 64) if is_large else (16, 16, 32, 32)
    flow = flow_between(resized(wanted, sides[-1]), resized(unmoved, sides[-1]), sides)
    moved = warp(frames.flatten(0, 1), flow)
    moved_reconstructions = warp(unmoved, flow)

    def difference(a: Tensor, b: Tensor, radius: int) -> Tensor:
        return local_mean((a - b).abs().amax(1), radius).unflatten(0, (-1, count))  # (B, K, 64, 64)

    mismatch = difference(wanted, moved_reconstructions, 2)
    lost = difference(resized(moved, 64), moved_reconstructions, 4)  # by the codec
    # The start frame is of this very scene, so it comes first. If it is reconstructed far worse than the others are,
    # they are of other scenes.
    overall = lost.mean((2, 3), keepdim=True)
    other_scene = F.relu(overall[:, :1] - FAR_WORSE * overall[:, 1:])
    handicap = START_FIRST + OTHER_SCENE * other_scene
    decoded_error = 0.02 + 1.5 * torch.maximum(lost[:, :1], lost.mean(1, keepdim=True))
    pictures = [resized(decoded, size), *moved.unflatten(0, (-1, count)).unbind(1)]
    errors = [decoded_error, mismatch[:, :1], mismatch[:, 1:] + handicap]
    if is_large:  # a flow drags along what lies beside a moving object, so the start frame also takes part as it is
        pictures.append(frames[:, 0])
        errors.append(difference(wanted, unmoved, 2)[:, :1])
    weights = (torch.cat(errors, 1) + 0.002) ** -3
    weights = resized(weights / weights.sum(1, keepdim=True), size)
    blend = torch.zeros_like(pictures[0])
    for weight, picture in zip(weights.split(1, 1), pictures):
        blend.addcmul_(weight, picture)
    return blend
