"""Labels as a reader found them, before any check against the images."""

import math
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from fusedet.errors import UserError

Corners = tuple[float, float, float, float]


@dataclass(slots=True)
class RawBox:
    place: str
    """Where in its label file it stands."""
    name: str
    corners: Corners
    area: float | None = None
    crowd: bool = False
    difficult: bool = False


@dataclass(slots=True)
class RawImage:
    path: Path
    label_file: Path
    split: str | None
    boxes: list[RawBox] = field(default_factory=list)
    labelled_size: tuple[float, float] | None = None
    """The (height, width) that the boxes refer to. It is None if the file does not say."""
    relative: bool = False
    """Whether the corners are fractions of the image."""
    image_id: int | str | None = None


@dataclass
class RawData:
    format: str
    classes: list[str] = field(default_factory=list)
    images: list[RawImage] = field(default_factory=list)
    missing_images: list[str] = field(default_factory=list)
    """A message for each label without an image."""
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def number(value: object, place: str) -> float:
    """A finite number, which may be written as text and with a decimal comma."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        found = "nothing" if value is None else repr(value)
        raise UserError(f"{place}: expected a number, found {found}. Correct it.")
    return result


def class_name(value: object, place: str) -> str:
    name = unicodedata.normalize("NFC", "" if value is None else str(value)).strip()
    if not name or any(unicodedata.category(letter) == "Cc" for letter in name):
        raise UserError(f"{place}: expected a class's name, found {name!r}. Correct it.")
    return name


def flag(value: object, place: str) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "false", "no", "none", "unspecified", ""):
        return word in ("true", "yes")
    return number(value, place) != 0


def labelled_size(height: object, width: object, place: str) -> tuple[float, float] | None:
    """The size that a label file states. Tools write 0 or nothing where they do not know it."""
    size = (number(height or 0, f"{place}, height"), number(width or 0, f"{place}, width"))
    return size if min(size) > 0 else None
