"""Parsed labels before validation against the images, and the readers' shared helpers."""

import cmath
import itertools
import math
import re
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fusedet.data.formats.parsing import UNDECODED
from fusedet.data.limits import check_box_count
from fusedet.errors import UserError

Corners = tuple[float, float, float, float]

BY_NUMBER = "No data.yaml or classes.txt names the classes, so they go by number."

_THOUSANDS_OR_DECIMAL = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")


@dataclass(slots=True)
class RawBox:
    """One labelled object, with its corners (x0, y0, x1, y1) as the label file has them."""

    place: str
    """The location in the label file, such as "line 3"."""
    name: str
    corners: Corners
    area: float | None = None
    crowd: bool = False
    difficult: bool = False


@dataclass(slots=True)
class RawImage:
    """One image file with its labels. A `split` of None stands for training."""

    path: Path
    label_file: Path
    split: str | None
    boxes: list[RawBox] = field(default_factory=list)
    labelled_size: tuple[float, float] | None = None
    """The (height, width) that the boxes refer to. It is None if the file does not say."""
    relative: bool = False
    """Whether the corners are fractions of the image."""
    image_id: int | str | None = None
    form: Literal["corners", "corner and size", "centre and size"] = "corners"
    """The box format that the label file was read as: xyxy, xywh or cxcywh."""
    written: str = ""
    """The image's path as its label file gives it."""
    unnamed: list[str] = field(default_factory=list)
    """The place of each box that has no class."""
    other_shapes: list[str] = field(default_factory=list)
    """The type of each shape that gives no box, such as "points"."""

    def add_box(
        self,
        place: str,
        name: object,
        corners: Corners,
        difficult: bool = False,
        crowd: bool = False,
    ) -> None:
        """Add a box, or remember its place if it was drawn without a class."""
        check_box_count(self.label_file, self.path.name, len(self.boxes) + 1)
        if name is None or not str(name).strip():
            self.unnamed.append(place)
        else:
            checked = class_name(name, f"{self.label_file}, {place}")
            self.boxes.append(RawBox(place, checked, corners, None, crowd, difficult))


@dataclass
class RawData:
    """What a format's reader returns. `classes` has to name every box's class."""

    format: str
    classes: list[str] = field(default_factory=list)
    images: list[RawImage] = field(default_factory=list)
    missing_images: list[str] = field(default_factory=list)
    """A message for each label without an image."""
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    labels_whole_images: bool = False
    left_out: list[str] = field(default_factory=list)
    """A message for each group of labelled images that is not used, which `data.strict` refuses."""
    omitted: set[Path] = field(default_factory=set)
    """The labelled images that are not used, and that a message already counts."""

    def used_classes(self) -> list[str]:
        """The class names that have boxes, in order of first appearance."""
        return list(dict.fromkeys(box.name for image in self.images for box in image.boxes))


def brief(value: object) -> str:
    """A truncated repr for messages. With YAML aliases, a few lines can be billions of values."""
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    return shortener.repr(value)


def number(value: object, place: str) -> float:
    """Parse a finite number, which may be written as text and with a decimal comma."""
    if isinstance(value, str) and _THOUSANDS_OR_DECIMAL.fullmatch(value):
        raise UserError(
            f"{place}: {value!r} is ambiguous, as its comma may mark thousands or decimals. "
            f"Write {value.strip().replace(',', '')} or {value.strip().replace(',', '.')}."
        )
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        found = "nothing" if value is None else brief(value)
        raise UserError(f"{place}: expected a number, found {found}. Correct it.")
    return result


def box_around(points: Sequence[float], place: str) -> Corners:
    """The bounding box of a polygon given as x, y, x, y, ..."""
    if len(points) < 6 or len(points) % 2:
        raise UserError(f"{place}: a polygon needs three or more points of x and y. Correct it.")
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def overlap_notes(places: Mapping[str, Set[Any]]) -> list[str]:
    """Report images that are listed for two splits. The earlier split in `places` gets them."""
    return [
        f"{len(both)} images, such as {min(both)}, are listed for both {first} and {second}, "
        f"and serve only as {first}."
        for first, second in itertools.combinations(places, 2)
        if (both := places[first] & places[second])
    ]


def turned(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """The upright box around one that is rotated clockwise about `pivot`, or else its centre."""
    if degrees == 0:
        return corners
    pivot = pivot or (sum(corners[::2]) / 2, sum(corners[1::2]) / 2)
    turn, centre = cmath.rect(1, math.radians(degrees)), complex(*pivot)
    points = [centre + (complex(x, y) - centre) * turn for x in corners[::2] for y in corners[1::2]]
    return box_around([part for point in points for part in (point.real, point.imag)], "")


def class_name(value: object, place: str) -> str:
    name = unicodedata.normalize("NFC", "" if value is None else str(value)).strip()
    name = name.replace("\N{NO-BREAK SPACE}", " ")  # Two names that look alike are one class.
    if UNDECODED in name:
        raise UserError(
            f"{place}: the class {name!r} is in an unknown encoding. Save the file as UTF-8."
        )
    if not name or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise UserError(f"{place}: expected a class's name, found {name!r}. Correct it.")
    return name


def flag(value: object, place: str) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "false", "no", "none", "unspecified", ""):
        return word in ("true", "yes")
    return number(value, place) != 0


def labelled_size(height: object, width: object, place: str) -> tuple[float, float] | None:
    """Parse a label file's image size. None if it is 0 or absent, as tools write if unknown."""
    size = (number(height or 0, f"{place}, height"), number(width or 0, f"{place}, width"))
    return size if min(size) > 0 else None
