"""Rotating rendered images about their centres, with their boxes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.data.loading.augmentation import Array, centres_inside
from fusedet.detection.structures import Size


def rotate_boxes(boxes: Array, angle: float, size: Size) -> tuple[Array, Array]:
    """Turn corner boxes clockwise by radians, and clip them. Also gives a mask of those in view.

    A box becomes that of its turned inner ellipse, since that of its corners would be too loose.
    """
    cos, sin = math.cos(angle), math.sin(angle)
    turn, sides = np.array([[cos, sin], [-sin, cos]]), np.array(size[::-1])
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2 - sides / 2) @ turn + sides / 2
    halves = np.sqrt(((boxes[:, 2:] - boxes[:, :2]) / 2) ** 2 @ turn**2)
    turned = np.hstack((centres - halves, centres + halves))
    return turned.clip(0, np.tile(sides, 2)), centres_inside(turned, np.array([0, 0, *sides]))


def rotate_images(images: Tensor, angles: Tensor) -> Tensor:
    """Turn images [N, 3, H, W] clockwise by radians [N]. The corners that open are 0."""
    aspect, zero = images.shape[3] / images.shape[2], torch.zeros_like(angles)
    cos, sin = angles.cos(), angles.sin()
    to_source = torch.stack((cos, sin / aspect, zero, -sin * aspect, cos, zero), dim=1)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(to_source.view(-1, 2, 3), list(images.shape), align_corners=False)
        turned = F.grid_sample(images, grid, align_corners=False)
    return turned.contiguous(memory_format=torch.channels_last)
