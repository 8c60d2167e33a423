"""Drawing images with their boxes."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor

from fusedet.data.images import decode_image
from fusedet.deploy.drawing import annotated as annotated
from fusedet.deploy.drawing import one_line as one_line
from fusedet.deploy.drawing import outline as outline
from fusedet.deploy.drawing import titled as titled
from fusedet.detection.structures import Size

_MIN_SIDE = 320
_GAP = 4


def enlarged(pixels: Tensor) -> Image.Image:
    """Convert uint8 pixels [H, W, 3] to a picture that is large enough for captions."""
    height, width, _ = pixels.shape
    zoom = max(1.0, _MIN_SIDE / max(height, width))
    return Image.fromarray(pixels.numpy()).resize((round(width * zoom), round(height * zoom)))


def with_boxes(
    pixels: Tensor,
    boxes: Tensor,
    labels: Tensor,
    classes: Sequence[str],
    scores: Tensor | None = None,
) -> Image.Image:
    picture = enlarged(pixels)
    return annotated(picture, boxes * picture.width / pixels.shape[1], labels, classes, scores)


def zoomed(path: Path, size: Size, side: int) -> tuple[Image.Image, float]:
    """Load an image of upright `size` scaled to a longer side of `side`, with the scale factor."""
    zoom = side / max(size)
    height, width = (max(1, round(zoom * length)) for length in size)
    return Image.fromarray(decode_image(path, (height, width))).resize((width, height)), zoom


def on_square(picture: Image.Image) -> Image.Image:
    square = Image.new("RGB", (max(picture.size),) * 2, "white")
    square.paste(picture)
    return square


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    """Arrange pictures of one size in a grid."""
    columns = min(columns, len(pictures))
    width, height = (side + _GAP for side in pictures[0].size)
    size = (columns * width - _GAP, math.ceil(len(pictures) / columns) * height - _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet
