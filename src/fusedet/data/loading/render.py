"""The batched operator that crops, resizes, flips, recolours and normalises decoded images."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.detection.structures import Size
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Sources(NamedTuple):
    """The input of `render`: T decoded images, padded to one size, and their transforms.

    The first N fill one network input each. Any others are further tiles of mosaics.
    """

    pixels: Tensor  # [T, H, W, 3] uint8
    sizes: Tensor  # [T, 2]: height and width without the padding
    windows: Tensor  # [T, 4]: x0, y0, x1, y1 in pixels. x0 > x1 or y0 > y1 flips.
    colours: Tensor  # [T, 3, 4]: an affine map of RGB from 0 to 1
    regions: Tensor  # [T, 4]: the part of its input that it is drawn in, in fractions
    owners: Tensor  # [T - N]: the input that each further tile belongs to


def render(sources: Sources, size: Size) -> Tensor:
    """Render normalised float32 images [N, 3, *size], channels-last, and 0 outside the source."""
    if not use_kernels(sources.pixels.device, "render"):
        return _reference(sources, size)
    tables = (table.contiguous() for table in sources)
    images: Tensor = kernels.render(*tables, size, IMAGENET_MEAN, IMAGENET_STD)
    return images


def _reference(sources: Sources, size: Size) -> Tensor:
    pixels, sizes, windows, colours, regions, owners = sources
    with torch.autocast(pixels.device.type, enabled=False):
        (rows, rows_shown), (columns, columns_shown) = (
            _resampling(
                windows[:, xy::2],
                regions[:, xy::2],
                sizes[:, axis],
                pixels.shape[1 + axis],
                size[axis],
            )
            for axis, xy in ((0, 1), (1, 0))
        )
        planes = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        resized = (rows[:, None] @ planes @ columns[:, None].mT).flatten(2).mT
        tiles = torch.baddbmm(colours[:, None, :, 3], resized, colours[:, :, :3].mT, alpha=1 / 255)
        tiles = tiles.clamp_(0, 1).unflatten(1, size)
        for channel, (mean, std) in enumerate(zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)):
            tiles[..., channel].sub_(mean).div_(std)
        tiles *= (rows_shown[:, :, None] & columns_shown[:, None])[..., None]
        images, further = tiles.split([len(tiles) - len(owners), len(owners)])
        if len(owners):  # Regions do not overlap, so the order of these additions cannot matter.
            images = images.index_add(0, owners, further)
    return images.permute(0, 3, 1, 2)


def denormalized(images: Tensor) -> Tensor:
    """Undo the normalisation of images [N, 3, H, W], giving RGB from 0 to 1 on the CPU."""
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return images.float().cpu() * std + mean


def to_pictures(images: Tensor) -> Tensor:
    """Convert rendered images to uint8 [N, H, W, 3] on the CPU, for display."""
    return (denormalized(images).permute(0, 2, 3, 1) * 255).round().clamp(0, 255).to(torch.uint8)


def _resampling(
    span: Tensor, region: Tensor, length: Tensor, padded: int, outputs: int
) -> tuple[Tensor, Tensor]:
    """Resize weights [N, outputs, padded] for one axis, and the mask [N, outputs] of the image.

    The filter is a triangle that widens as the image shrinks, so nothing aliases.
    """
    step = (span[:, 1:] - span[:, :1]) / outputs
    places = torch.arange(outputs, device=span.device) + 0.5
    centres = span[:, :1] + places * step
    positions = torch.arange(padded, device=span.device) + 0.5
    distance = (positions - centres[..., None]).abs_() / step.abs().clamp(min=1)[..., None]
    weights = (1 - distance).clamp_(min=0) * (positions < length[:, None, None])
    weights /= weights.sum(dim=2, keepdim=True).clamp(min=1e-6)
    in_region = (places >= region[:, :1] * outputs) & (places < region[:, 1:] * outputs)
    return weights, in_region & (centres >= 0) & (centres < length[:, None])
