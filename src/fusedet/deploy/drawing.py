"""Drawing boxes, captions and titles on a picture."""

import colorsys
import functools
import math
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fusedet.detection.structures import Classification, Detections, Size
from fusedet.errors import printable

_FONT_SIZE = 12
_TITLE_MARGIN = 8
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def with_result(
    picture: Image.Image,
    size: Size,
    found: Detections | Classification,
    classes: Sequence[str],
    ids: Tensor | None = None,
) -> Image.Image:
    """Draw what was found in an image of `size` on its `picture`, which may be resized."""
    if isinstance(found, Classification):
        return titled(picture, f"{classes[int(found.labels[0])]} {found.scores[0]:.2f}")
    zoom = found.boxes.new_tensor([picture.width / size[1], picture.height / size[0]] * 2)
    labels = found.labels.tolist()
    texts = [f"{classes[i]} {s:.2f}" for i, s in zip(labels, found.scores.tolist(), strict=True)]
    for row, identity in enumerate([] if ids is None else ids.tolist()):
        if identity >= 0:  # Without the score, which would flicker.
            texts[row] = f"{classes[labels[row]]} #{identity}"
    boxes, inks = (found.boxes * zoom).tolist(), [*map(class_colour, labels)]
    outline(picture, boxes, inks)  # First, so that no line runs through a caption.
    add_captions(picture, boxes, texts, inks)
    return picture


def add_captions(
    picture: Image.Image,
    boxes: Sequence[list[float]],
    texts: Sequence[str],
    inks: Sequence[Any],
    below: bool = False,
) -> None:
    """Write a text above or `below` each box, in place. The first ends up on top."""
    size = _font_size(picture)
    for (x0, y0, _, y1), text, ink in reversed(list(zip(boxes, texts, inks, strict=True))):
        caption = _caption(text, ink, size)
        left = max(0, min(x0, picture.width - caption.width))
        top = max(0, min(y1, picture.height - size - 2) if below else y0 - size - 2)
        picture.paste(caption, (int(left), int(top)))


def outline(picture: Image.Image, boxes: Sequence[list[float]], inks: Sequence[Any]) -> None:
    pen, width = ImageDraw.Draw(picture), _font_size(picture) // 6
    # Backward, so that the best detections end up on top.
    for box, ink in zip(reversed(boxes), reversed(inks), strict=True):
        pen.rectangle(box, outline=ink, width=width)


def one_line(name: str) -> str:
    return printable(name).replace("\n", " ")


def titled(picture: Image.Image, title: str) -> Image.Image:
    size = _font_size(picture)
    result = Image.new("RGB", (picture.width, picture.height + size + _TITLE_MARGIN), "white")
    result.paste(picture, (0, size + _TITLE_MARGIN))
    ImageDraw.Draw(result).text((2, 1), one_line(title), fill="black", font=_font(size + 1))
    return result


@functools.lru_cache(1024)  # Setting text is slow, and a video repeats its captions.
def _caption(text: str, ink: Any, size: int) -> Image.Image:
    text, font = one_line(text), _font(size)
    caption = Image.new("RGB", (int(font.getlength(text)) + 5, size + 4))
    pen = ImageDraw.Draw(caption)
    # With an edge, so that one that covers another does not read as a longer number.
    pen.rectangle((0, 0, caption.width - 1, caption.height - 1), fill=ink, outline="#333")
    pen.text((2, 0), text, fill="black", font=font)
    return caption


def _font_size(picture: Image.Image) -> int:
    """The caption size. It grows with a large picture, which a screen will show shrunk."""
    return max(_FONT_SIZE, max(picture.size) // 64)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans, since Pillow's default font has little more than ASCII."""
    import matplotlib  # A program that only predicts need not wait for it.

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


def class_colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep any number of hues apart.
    rgb = colorsys.hsv_to_rgb((0.15 + label * _GOLDEN_RATIO) % 1, 0.65, 1)
    return tuple(round(255 * channel) for channel in rgb)
