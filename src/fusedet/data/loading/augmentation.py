"""Sampling an image's random crop, zoom, flip and colour jitter. `render` applies them."""

import math
from typing import Annotated, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from torch import Tensor

from fusedet.detection.structures import Size
from fusedet.settings import Fraction, Settings

Array = NDArray[Any]

_CROP_TRIALS = 50
# SSD picks one of these for each image. None leaves it whole, and 0 takes any crop.
_CROP_MIN_IOUS = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
# A patch's sides fit the coarsest stride, and its object lies at least this far inside.
_PATCH_MULTIPLE, _MIN_PATCH_SIDE, _PATCH_MARGIN = 32, 64, 0.1
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)

UNCHANGED_COLOUR = np.eye(3, 4)

_Zoom = Annotated[float, Field(ge=1 / 16, le=16)]


def _as_range(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError("it must be [lowest, highest]")
    return value


class Augmentation(Settings):
    """SSD's augmentation. `mosaic`, `crop`, `zoom_out` and the flips are probabilities."""

    mosaic: Fraction = 0.0
    balance: Fraction = 0.0
    """How strongly a mosaic's further images are drawn from those with rare classes."""
    crop: Fraction = 1.0
    min_crop_side: Annotated[float, Field(gt=0, le=1)] = 0.3
    zoom_out: Fraction = 0.2
    max_zoom_out: Annotated[float, Field(ge=1, le=16)] = 2.0
    patch: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the input's sides that training shows. Objects keep their size in pixels."""
    scale: Annotated[tuple[_Zoom, _Zoom], BeforeValidator(_as_range)] = (1.0, 1.0)
    max_aspect: Annotated[float, Field(ge=1, le=4)] = 1.0
    whole_objects: bool = False
    """Moves each patch or mosaic tile so that it shows an object whole, and cuts few others."""
    plain_share: Fraction = 0.0
    """The share of a run's epochs, at its end, that train without mosaics and patches."""
    flip: Fraction = 0.5
    vertical_flip: Fraction = 0.0
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The largest angle either way, in degrees."""
    brightness: Fraction = 0.125
    contrast: Fraction = 0.5
    saturation: Fraction = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.05

    def plain(self) -> Self:
        """A copy without mosaics and patches, so that a model also learns from whole images."""
        whole = {"mosaic": 0.0, "patch": 1.0, "scale": (1.0, 1.0), "max_aspect": 1.0}
        return self.model_copy(update=whole | {"whole_objects": False})

    def draw_window(self, rng: np.random.Generator, boxes: Array) -> Array:
        """Sample SSD's zoom-out and IoU crop, as a window (x0, y0, x1, y1) on the image.

        The window and `boxes` are in fractions of the image. A zoomed-out window extends beyond it.
        """
        window = np.array([0.0, 0.0, 1.0, 1.0])
        if rng.random() < self.zoom_out:
            side = rng.uniform(1, self.max_zoom_out)
            corner = rng.uniform(1 - side, 0, 2)
            window = np.concatenate((corner, corner + side))
        min_iou = _CROP_MIN_IOUS[rng.integers(len(_CROP_MIN_IOUS))]
        if rng.random() < self.crop and min_iou is not None:
            return self._crop(rng, window, boxes, min_iou)
        return window

    def patch_size(self, size: Size) -> Size:
        """The training input's size, for a network that is evaluated at `size`."""
        if self.patch == 1:
            return size
        rounded = (round(side * self.patch / _PATCH_MULTIPLE) * _PATCH_MULTIPLE for side in size)
        height, width = (max(side, _MIN_PATCH_SIDE) for side in rounded)
        return min(height, size[0]), min(width, size[1])

    def draw_patch(
        self, rng: np.random.Generator, window: Array, boxes: Array, size: Size
    ) -> Array:
        """Sample a training patch from `window`, which as a whole would fill `size`.

        The patch is scaled at random, and holds the centre of one of the boxes if there are any.
        """
        if (self.patch, self.scale, self.max_aspect) == (1, (1, 1), 1):
            return window
        scale = math.exp(rng.uniform(*sorted(np.log(self.scale))))
        aspect = self.max_aspect ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
        whole = window[2:] - window[:2]
        extent = whole * np.divide(self.patch_size(size), size)[::-1] * aspect / scale
        # A patch lies within the image, or else around it.
        shown = np.concatenate((window[:2].clip(min=0), window[2:].clip(max=1)))
        low, high = np.sort([shown[:2], shown[2:] - extent], axis=0)
        corner = rng.uniform(low, high)
        if len(held := boxes[centres_inside(boxes, window)]):
            centre = rng.choice(held).reshape(2, 2).mean(axis=0)
            aimed = centre - rng.uniform(_PATCH_MARGIN, 1 - _PATCH_MARGIN, 2) * extent
            corner = aimed.clip(low, high)
        return np.concatenate((corner, corner + extent))

    def draw_colour(self, rng: np.random.Generator) -> Array:
        """Sample colour jitter, as an affine map [3, 4] of RGB values from 0 to 1."""
        brightness, contrast, saturation = (
            1 + rng.uniform(-spread, spread)
            for spread in (self.brightness, self.contrast, self.saturation)
        )
        angle = 2 * math.pi * rng.uniform(-self.hue, self.hue)
        cos, sin = saturation * math.cos(angle), saturation * math.sin(angle)
        chroma = _YIQ_TO_RGB @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _RGB_TO_YIQ
        # Contrast pivots on mid-grey, so that the map does not depend on the pixels.
        return brightness * np.hstack((contrast * chroma, np.full((3, 1), (1 - contrast) / 2)))

    def _crop(self, rng: np.random.Generator, window: Array, boxes: Array, min_iou: float) -> Array:
        """Sample a crop of `window` that holds a box's centre and has `min_iou` with that box."""
        shares = rng.uniform(self.min_crop_side, 1, (_CROP_TRIALS, 2))
        extent = window[2:] - window[:2]
        corners = window[:2] + rng.random((_CROP_TRIALS, 2)) * (1 - shares) * extent
        crops = np.hstack((corners, corners + shares * extent))
        fits = shares.max(axis=1) <= 2 * shares.min(axis=1)
        if len(boxes):
            trials = crops[:, None]
            shared = shared_area(boxes, trials)
            overlap = shared / (area(trials) + area(boxes) - shared)
            fits &= (centres_inside(boxes, trials) & (overlap >= min_iou)).any(axis=1)
        return crops[fits.argmax()] if fits.any() else window


def centres_inside(boxes: Array, window: Array) -> Array:
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    return ((centres > window[..., :2]) & (centres < window[..., 2:])).all(axis=-1)


def shared_area(boxes: Array, window: Array) -> Array:
    starts = np.maximum(window[..., :2], boxes[..., :2])
    ends = np.minimum(window[..., 2:], boxes[..., 2:])
    return (ends - starts).clip(min=0).prod(axis=-1)


def area(boxes: Array) -> Array:
    return (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)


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
