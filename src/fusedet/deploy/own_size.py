"""Running a detector on each image in its own proportions, as torchvision runs RetinaNet."""

from dataclasses import dataclass

import numpy as np

from fusedet.data.loading.augmentation import Array
from fusedet.data.loading.framing import WHOLE_IMAGE, Frame, Framing
from fusedet.detection.structures import Size

_SIZE_MULTIPLE = 32


@dataclass(frozen=True, kw_only=True)
class PaddedFraming(Framing):
    """One image at the top left of the input, with padding below it and to its right."""

    content: Size
    """The image's size in the input."""

    @property
    def content_size(self) -> Size:
        return self.content

    @classmethod
    def within(cls, side_limits: Size, image_size: Size) -> "PaddedFraming":
        """The largest framing in which an image's shorter and longer sides keep to the limits."""
        scale = min(
            limit / side for limit, side in zip(side_limits, sorted(image_size), strict=True)
        )
        height, width = (max(1, int(side * scale)) for side in image_size)
        padded = (height + -height % _SIZE_MULTIPLE, width + -width % _SIZE_MULTIPLE)
        return cls(padded, content=(height, width))

    def frame(self, image_size: Size, window: Array = WHOLE_IMAGE, flipped: bool = False) -> Frame:
        extent = (window[2:] - window[:2]) * self.size[::-1] / self.content[::-1]
        return Frame(np.concatenate((window[:2], window[:2] + extent)), self.size, flipped)
