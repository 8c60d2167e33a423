"""Drawing images with their boxes."""

import colorsys
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fusedet.errors import printable

_MIN_SIDE = 320
_FONT_SIZE = 12
_TITLE_HEIGHT = 20
_GAP = 4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def enlarged(pixels: Tensor) -> Image.Image:
    """uint8 pixels [H, W, 3] as a picture that is large enough for its captions."""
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
    pen, font = ImageDraw.Draw(picture), _font(_FONT_SIZE)
    corners = (boxes * picture.width / pixels.shape[1]).tolist()
    # Backward, so that the best detections end up on top.
    for index, label in reversed(list(enumerate(labels.tolist()))):
        x0, y0, _, _ = box = corners[index]
        caption = classes[label] if scores is None else f"{classes[label]} {scores[index]:.2f}"
        width = pen.textlength(caption.partition("\n")[0], font) + 4
        left, top = min(x0, picture.width - width), max(0, y0 - _FONT_SIZE - 2)
        pen.rectangle(box, outline=_class_colour(label), width=2)
        pen.rectangle((left, top, left + width, top + _FONT_SIZE + 2), fill=_class_colour(label))
        pen.text((left + 2, top), caption, fill="black", font=font)
    return picture


def titled(picture: Image.Image, title: str) -> Image.Image:
    result = Image.new("RGB", (picture.width, picture.height + _TITLE_HEIGHT), "white")
    result.paste(picture, (0, _TITLE_HEIGHT))
    font = _font(_FONT_SIZE + 1)
    ImageDraw.Draw(result).text(
        (2, 1), printable(title).replace("\n", " "), fill="black", font=font
    )
    return result


def contact_sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    """Pictures of one size, in rows."""
    columns = min(columns, len(pictures))
    width, height = (side + _GAP for side in pictures[0].size)
    size = (columns * width - _GAP, math.ceil(len(pictures) / columns) * height - _GAP)
    sheet = Image.new("RGB", size, "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own has little more than ASCII."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _class_colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep any number of hues apart.
    rgb = colorsys.hsv_to_rgb((0.15 + label * _GOLDEN_RATIO) % 1, 0.65, 1)
    return tuple(round(255 * channel) for channel in rgb)
