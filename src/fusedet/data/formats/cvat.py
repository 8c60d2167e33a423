"""Reading CVAT's own labels, for images or for a video: one XML file for many images."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from fusedet.data.formats.parsing import line_of, parse_xml
from fusedet.data.formats.raw import (
    Corners,
    RawData,
    RawImage,
    box_around,
    class_name,
    flag,
    labelled_size,
    number,
    turned,
)
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import check_splits, split_named
from fusedet.errors import UserError

_SHAPES = ("box", "polygon", "ellipse", "mask")
_FRAME = re.compile(r"frame_(\d+)", re.IGNORECASE)


class _Picture(NamedTuple):
    """An image or a video's frame, and each of its shapes with its label."""

    name: str
    place: str
    subset: str
    size: tuple[float, float] | None
    shapes: list[tuple[Element, str | None]]


def read(files: FileIndex) -> RawData | None:
    data = RawData("CVAT")
    # Pascal VOC's files are named after their images, and there can be very many.
    roots = {
        path: parse_xml(path) for path in files.with_suffix(".xml") if not files.image_beside(path)
    }
    exports = [path for path, root in roots.items() if root.tag == "annotations"]
    for path, file_split in files.splits_of(exports).items():
        root = roots[path]
        data.classes += [
            class_name(name.text, f"{path}, {line_of(name)}")
            for name in root.iterfind("meta//label/name")
        ]
        pictures = [*_images(path, root), *_frames(files, path, root)]
        subsets = {p.subset: p.place for p in pictures[::-1] if p.subset not in ("", "default")}
        if any(map(split_named, subsets)):  # Otherwise they only sort the tasks.
            check_splits(subsets)
        for name, place, subset, size, shapes in pictures:
            split = files.split_in(subset) or file_split
            if (found := files.find_image(name, path, split)) is None:
                data.missing_images.append(f"{place}: no image {name}")
                continue
            image = RawImage(found, path, split or files.split_of(found), [], size, written=name)
            data.images.append(image)
            for shape, label in shapes:
                if shape.tag in _SHAPES:
                    image.add_box(line_of(shape), label, _corners(path, shape))
                elif shape.tag != "tag":
                    image.other_shapes.append(shape.tag)
    data.classes = list(dict.fromkeys(data.classes + data.used_classes()))
    return data if data.images or data.missing_images else None


def _images(path: Path, root: Element) -> Iterator[_Picture]:
    for image in root.iterfind("image"):
        place = f"{path}, {line_of(image)}"
        size = labelled_size(image.get("height"), image.get("width"), place)
        shapes = [(shape, shape.get("label")) for shape in image]
        yield _Picture(image.get("name", ""), place, image.get("subset", ""), size, shapes)


def _frames(files: FileIndex, path: Path, root: Element) -> Iterator[_Picture]:
    """The frames of a video's tracks. CVAT writes a track's shape on every frame that it spans."""
    if not (tracks := root.findall("track")):
        return
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise UserError(
            f"{path} has the tracks of several videos, and does not say which image each frame is. "
            'Export the project as "CVAT for images", or each task by itself.'
        )
    shapes: dict[int, list[tuple[Element, str | None]]] = defaultdict(list)
    for track in tracks:
        for shape in track.iterfind("*[@frame]"):
            place = f"{path}, {line_of(shape)}"
            if not flag(shape.get("outside"), place):
                shapes[int(number(shape.get("frame"), place))].append((shape, track.get("label")))
    first, last = (
        number(root.findtext(f"meta//{tag}") or default, f"{path}, <{tag}>")
        for tag, default in (("start_frame", 0), ("stop_frame", max(shapes, default=0)))
    )
    named = (_FRAME.fullmatch(i.stem) for i in files.images_below(path.parent))
    empty = {int(match[1]) for match in named if match and first <= int(match[1]) <= last}
    height, width = (root.findtext(f"meta//original_size/{side}") for side in ("height", "width"))
    size = labelled_size(height, width, str(path))
    for frame in sorted(empty | shapes.keys()):
        name, subset = f"frame_{frame:06d}.png", tracks[0].get("subset", "")
        yield _Picture(name, str(path), subset, size, shapes[frame])


def _corners(path: Path, shape: Element) -> Corners:
    place = f"{path}, {line_of(shape)}"

    def numbers(*keys: str) -> list[float]:
        return [number(shape.get(key), f"{place}, {key}") for key in keys]

    degrees = number(shape.get("rotation", 0), f"{place}, rotation")
    if shape.tag == "polygon":
        points = shape.get("points", "").replace(";", ",").split(",")
        return box_around([number(value, f"{place}, points") for value in points], place)
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
        return x - across, y - down, x + across, y + down
    x0, y0, x1, y1 = numbers("xtl", "ytl", "xbr", "ybr")
    return turned((x0, y0, x1, y1), degrees)
