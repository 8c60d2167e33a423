"""The batched operator that crops, resizes, flips, recolours and normalises decoded images."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.detection.structures import Size

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Sources(NamedTuple):
    """Decoded images, padded to one size, and how to show each."""

    pixels: Tensor  # [N, H, W, 3] uint8
    sizes: Tensor  # [N, 2]: height and width without the padding
    windows: Tensor  # [N, 4]: x0, y0, x1, y1 in pixels. x0 > x1 flips.
    colours: Tensor  # [N, 3, 4]: an affine map of RGB from 0 to 1


def render(sources: Sources, size: Size) -> Tensor:
    """Normalised float32 images [N, 3, *size], channels-last. Beyond its source an image is 0."""
    pixels, sizes, windows, colours = sources
    with torch.autocast(pixels.device.type, enabled=False):
        rows, rows_inside = _resampling(windows[:, 1::2], sizes[:, 0], pixels.shape[1], size[0])
        columns, columns_inside = _resampling(
            windows[:, ::2], sizes[:, 1], pixels.shape[2], size[1]
        )
        planes = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        resized = (rows[:, None] @ planes @ columns[:, None].mT).flatten(2).mT
        images = torch.baddbmm(colours[:, None, :, 3], resized, colours[:, :, :3].mT, alpha=1 / 255)
        images = images.clamp_(0, 1).unflatten(1, size)
        for channel, (mean, std) in enumerate(zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)):
            images[..., channel].sub_(mean).div_(std)
        images *= (rows_inside[:, :, None] & columns_inside[:, None])[..., None]
    return images.permute(0, 3, 1, 2)


def to_pictures(images: Tensor) -> Tensor:
    """Rendered images as uint8 [N, H, W, 3] on the CPU, for people to look at."""
    rgb = images.float().cpu().permute(0, 2, 3, 1) * torch.tensor(IMAGENET_STD)
    return ((rgb + torch.tensor(IMAGENET_MEAN)) * 255).round().clamp(0, 255).to(torch.uint8)


def _resampling(span: Tensor, length: Tensor, padded: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Weights [N, outputs, padded] along one axis, and which outputs [N, outputs] show the image.

    The filter is a triangle that widens as the image shrinks, so nothing aliases.
    """
    step = (span[:, 1:] - span[:, :1]) / outputs
    centres = span[:, :1] + (torch.arange(outputs, device=span.device) + 0.5) * step
    positions = torch.arange(padded, device=span.device) + 0.5
    distance = (positions - centres[..., None]).abs_() / step.abs().clamp(min=1)[..., None]
    weights = (1 - distance).clamp_(min=0) * (positions < length[:, None, None])
    weights /= weights.sum(dim=2, keepdim=True).clamp(min=1e-6)
    return weights, (centres >= 0) & (centres < length[:, None])
