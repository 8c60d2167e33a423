"""Parsing the lines of YOLO's label files: a class, a box or a polygon, and perhaps more."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusedet.data.formats.parsing import read_text, split_fields
from fusedet.data.formats.raw import Corners, box_around, number
from fusedet.data.limits import check_box_count
from fusedet.errors import UserError

# A coordinate this far outside the image is no rounding error.
_MAX_COORDINATE = 2
_MARGIN = 0.02
# A spreadsheet's, if it has YOLO's own order.
_HEADER = re.compile(r"(class|label|category)\w* \w*x\w* \w*y\w* w(idth)? h(eight)?", re.IGNORECASE)


class Line(NamedTuple):
    path: Path
    number: int
    label: int
    values: list[float]

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"


def read_lines(path: Path) -> list[Line]:
    lines: list[Line] = []
    for count, text in enumerate(read_text(path).splitlines(), start=1):
        words = split_fields(text.partition("#")[0])
        if not words or (not lines and _HEADER.fullmatch(" ".join(words))):
            continue
        check_box_count(path, "its image", len(lines) + 1)
        place = f"{path}, line {count}"
        # Fractions have no thousands, so a comma is a decimal one.
        label, *values = (number(word.replace(",", "."), place) for word in words)
        if label < 0 or not label.is_integer():
            raise UserError(
                f"{place}: the class must be 0, 1, 2, ..., found {words[0]}. Correct it."
            )
        if len(values) < 4:
            raise UserError(
                f"{place}: expected `class x y width height` or a polygon, "
                f"found {len(words)} numbers. Correct the line."
            )
        lines.append(Line(path, count, int(label), values))
    return lines


def boxes_of(lines: Sequence[Line], poses: bool, notes: list[str]) -> list[Corners]:
    """Each line's box, without the confidence, track id or keypoints that may follow it.

    One long line may be a polygon or a box with such numbers, so all of them decide together.
    Among boxes, lines of another length may still be polygons.
    """
    long = [line for line in lines if len(line.values) > 5]
    tracked = any(line.values[-1] > 1 and line.values[-1].is_integer() for line in long)

    def untracked(values: list[float]) -> list[float]:
        return values[:-1] if tracked and values[-1] >= 1 and values[-1].is_integer() else values

    # By the lines' length, how many more of them look like boxes than like polygons.
    lead: Counter[int] = Counter()
    for line in long:
        lead[len(line.values)] += {True: 1, None: 0, False: -1}[
            _starts_with_box(untracked(line.values))
        ]
    if long and not poses and lead.total() == 0:
        notes.append(
            f"Lines such as {long[0]} could be polygons, or boxes with keypoints. They are read as "
            "polygons. For keypoints, add kpt_shape to data.yaml."
        )
    mostly_polygons = lead.total() <= 0
    _check_column_order([line for line in lines if len(line.values) == 5])
    boxes, longer = [], []
    for line in lines:
        polygon = not poses and (mostly_polygons or lead[len(line.values)] < 0)
        count = len(untracked(line.values)) // 2 * 2 if polygon else 4
        boxes.append(_corners(line.values[: max(count, 4)], str(line)))
        longer += [line] if len(line.values) > max(count, 4) else []
    if longer and not poses:
        notes.append(
            f"{len(longer)} lines, such as {longer[0]}, have numbers after their shape. "
            "These are taken for a confidence, a track id or keypoints, and ignored."
        )
    return boxes


def _check_column_order(lines: Sequence[Line]) -> None:
    """Raise if the fifth number of these lines seems to stand before the box."""
    misfits = [line for line in lines if not _fits(line.values[:4])]
    if len(misfits) > len(lines) / 10 and all(_fits(line.values[1:]) for line in lines):
        raise UserError(
            f"{misfits[0]}: the box fits its image only if the number after the class is a "
            "confidence or an id. Write each line as `class x y width height`."
        )


def _fits(box: list[float]) -> bool:
    x, y, width, height = box
    reach = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2)
    return min(width, height) > 0 and reach <= 0.5 + _MARGIN


def _starts_with_box(values: list[float]) -> bool | None:
    """Whether a line is a box with more numbers, rather than a polygon. None if it fits both."""
    x, y, width, height, *rest = values

    def inside(point: tuple[float, float]) -> bool:
        return max(abs(point[0] - x) - width / 2, abs(point[1] - y) - height / 2) <= _MARGIN

    if len(rest) < 2:
        return True
    if not _fits(values[:4]):
        return False
    has_id = len(rest) == 2 and any(value.is_integer() for value in rest)
    if has_id or (any(rest[2::3]) and set(rest[2::3]) <= {0, 1, 2}):  # keypoints' visibility
        return True
    for step in (2, 3):
        keypoints = zip(rest[::step], rest[1::step], strict=False)
        if all(inside(point) or point == (0, 0) for point in keypoints):
            # A polygon's second point would lie with its others.
            return None if inside((width, height)) else True
    return False


def _corners(values: list[float], place: str) -> Corners:
    if max(values) > _MAX_COORDINATE:
        raise UserError(
            f"{place}: {max(values):g} looks like pixels, but YOLO's coordinates run from 0 to 1. "
            "Divide them by the image's width and height."
        )
    if len(values) > 4:
        return box_around(values, place)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
