"""Stretching or letterboxing images to the network's input, and mapping boxes both ways."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from fusedet.data.loading.augmentation import Array, centres_inside
from fusedet.data.scaling import DEFAULT_SCALING, Scaling
from fusedet.detection.structures import Detections, Size

Resize = Literal["stretch", "letterbox"]

WHOLE_IMAGE = np.array([0.0, 0.0, 1.0, 1.0])
# In the network's pixels. A thinner box has nothing to show.
_MIN_BOX_SIDE = 0.5
# An image of up to this many tiles a side is near enough to the scale of training.
MAX_UNTILED = 1.25


@dataclass(frozen=True)
class Frame:
    """A window on an image that fills the network's input.

    The window is (x0, y0, x1, y1) in fractions of the image, and may reach beyond it.
    """

    window: Array
    size: Size
    flipped: bool = False
    region: Array = field(default_factory=WHOLE_IMAGE.copy)
    """The part of the input that the window is drawn in, in fractions. A mosaic has four."""
    upside_down: bool = False

    def to_network(self, boxes: Array) -> tuple[Array, Array]:
        """Map fractional boxes to clipped network pixels, with a mask of those in view."""
        inside = self._in_input(boxes)
        low, high = np.tile(self.region[:2], 2), np.tile(self.region[2:], 2)
        pixels = inside.clip(low, high) * np.tile(self.size[::-1], 2)
        thick = (pixels[:, 2:] - pixels[:, :2] >= _MIN_BOX_SIDE).all(axis=1)
        return pixels, centres_inside(inside, self.region) & thick

    def shares_shown(self, boxes: Array) -> Array:
        """For each of the fractional boxes that is in view, the share of its area that shows."""
        clipped, in_view = self.to_network(boxes)
        whole = self._in_input(boxes[in_view]) * np.tile(self.size[::-1], 2)
        shown = clipped[in_view]
        return ((shown[:, 2:] - shown[:, :2]) / (whole[:, 2:] - whole[:, :2])).prod(axis=1)

    def from_network(self, boxes: Array) -> Array:
        """Map boxes from an unflipped frame's pixels to clipped fractions of the image."""
        scale = np.tile(self._extent / self.size[::-1], 2)
        return (boxes * scale + np.tile(self.window[:2], 2)).clip(0, 1)

    def source_window(self, height: int, width: int) -> Array:
        """The window in the pixels of a decoded image. A flip swaps the ends of its axis."""
        low, high = (self.window * [width, height, width, height]).reshape(2, 2)
        return np.where(np.tile(self.mirrored, 2), [*high, *low], [*low, *high])

    @property
    def mirrored(self) -> Array:
        """Whether x is reversed, and whether y is."""
        return np.array([self.flipped, self.upside_down])

    def _in_input(self, boxes: Array) -> Array:
        inside = (boxes - np.tile(self.window[:2], 2)) / np.tile(self._extent, 2)
        return np.where(np.tile(self.mirrored, 2), 1 - inside[:, [2, 3, 0, 1]], inside)

    @property
    def _extent(self) -> Array:
        return self.window[2:] - self.window[:2]


@dataclass(frozen=True)
class Framing:
    """The network's input size, and how images are resized or tiled and their values scaled."""

    size: Size
    resize: Resize = "stretch"
    tiled: bool = False
    tile_size: Size | None = None
    """In an image's pixels. None is the input's size, and so the full resolution."""
    scaling: Scaling = DEFAULT_SCALING

    @property
    def decoded_for(self) -> Size | None:
        """The `network_size` to decode an image with. Tiles need all of its pixels."""
        return None if self.tiled else self.size

    @property
    def content_size(self) -> Size:
        """The part of the input that boxes are clipped to."""
        return self.size

    def view_of(self, image_size: Size) -> Size:
        """The size of the part of an image that fills one input: a tile, or all of it."""
        tile = self.tile_size or self.size
        is_large = max(np.divide(image_size, tile)) > MAX_UNTILED
        return tile if self.tiled and is_large else image_size

    def frame(self, image_size: Size, window: Array = WHOLE_IMAGE, flipped: bool = False) -> Frame:
        """Fit `window` to the input. Letterboxing widens it about its centre to that shape."""
        if self.resize == "letterbox":
            pixels_per_input_pixel = (window[2:] - window[:2]) * image_size[::-1] / self.size[::-1]
            growth = pixels_per_input_pixel.max() / pixels_per_input_pixel
            centre, half = (window[:2] + window[2:]) / 2, (window[2:] - window[:2]) / 2 * growth
            window = np.concatenate((centre - half, centre + half))
        return Frame(window, self.size, flipped)

    def to_image(self, found: Detections, image_size: Size) -> Detections:
        """Map detections from the network's pixels to those of the original image."""
        fractions = self.frame(image_size).from_network(found.boxes.numpy())
        boxes = torch.from_numpy(fractions * np.tile(image_size[::-1], 2))
        # A box on the letterbox's border has nothing left of it.
        kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        return Detections(boxes[kept], found.scores[kept], found.labels[kept])
