"""Joining the labels of a folder that a tool has saved partly in each of two formats."""

from pathlib import Path

from fusedet.data.formats.raw import RawData
from fusedet.data.formats.yolo_classes import find_descriptions
from fusedet.data.reading.ambiguity import settle_rivals
from fusedet.data.reading.files import FileIndex
from fusedet.data.reading.listing import Listing


def lacking_boxes(raw: RawData, files: FileIndex) -> set[Path]:
    """The images without boxes, in the folders that `raw` has labels for."""
    folders = {image.path.parent for image in raw.images}
    boxed = {image.path for image in raw.images if image.boxes}
    return {image for image in files.images if image.parent in folders} - boxed


def fill_in(raw: RawData, other: RawData, files: FileIndex) -> bool:
    """Give the images that lack boxes in `raw` those of `other`. Returns whether any got some."""
    settle_rivals(other, files)
    lacking = lacking_boxes(raw, files)
    added = {image.path: image for image in other.images if image.boxes and image.path in lacking}
    raw.images = [image for image in raw.images if image.path not in added]
    # YOLO's numbers cannot join names, unless a list says which is which.
    if not added or len({all(map(str.isdigit, data.classes)) for data in (raw, other)}) > 1:
        return False
    raw.images = sorted([*raw.images, *added.values()], key=lambda image: image.path)
    raw.classes = list(dict.fromkeys(raw.classes + raw.used_classes()))
    raw.notes.append(f"{len(added)} images, such as {min(added)}, have {other.format} labels.")
    labels = [image.label_file for image in raw.images]
    Listing(files, find_descriptions(files, labels)).place(raw)
    return True
