"""Reading a folder of labelled images, whatever its format and layout."""

import hashlib
from pathlib import Path
from typing import Literal

from fusedet.data.checks import checked_data
from fusedet.data.files import FileIndex
from fusedet.data.formats import coco, voc, yolo
from fusedet.data.formats.raw import RawData
from fusedet.data.records import DetectionData
from fusedet.errors import UserError

Format = Literal["auto", "coco", "voc", "yolo"]

_READERS = {"coco": coco.read, "voc": voc.read, "yolo": yolo.read}
_LABEL_FILES = {
    "coco": "COCO (a .json file of images and annotations)",
    "voc": "Pascal VOC (an .xml file for each image)",
    "yolo": "YOLO (a .txt file named after each image)",
}


def read_folder(root: Path | str, format: Format = "auto") -> DetectionData:
    """The data set below `root`. `"auto"` takes the format that labels the most images."""
    files = FileIndex(existing_folder(root))
    if not files.images:
        raise UserError(f"{root} holds no images. Point data.root at the data set's top folder.")
    formats = list(_READERS) if format == "auto" else [format]
    found: list[RawData] = []
    for name in formats:
        # A stray file of one format must not hide the labels of the next.
        if all(2 * len(raw.images) <= len(files.images) for raw in found):
            found += filter(None, [_READERS[name](files)])
    if not found:
        raise UserError(
            f"{root} holds {len(files.images)} images, but no labels in the format "
            f"{' or '.join(_LABEL_FILES[name] for name in formats)}. "
            "Point data.root at the folder that holds both images and labels."
        )
    raw, *others = sorted(found, key=_labelled_images, reverse=True)
    for other in others:
        raw.notes.append(
            f"It has {other.format} labels too, for fewer images. data.format chooses."
        )
    if unused := set(files.images) - {image.path for image in raw.images}:
        raw.notes.append(
            f"{len(unused)} images without labels are left out, such as {min(unused)}."
        )
    data = checked_data(raw)
    if not any(len(record.truth.labels) for split in data.splits.values() for record in split):
        raise UserError(f"The {raw.format} labels in {root} hold no boxes. Export them again.")
    return data


def _labelled_images(raw: RawData) -> int:
    return sum(bool(image.boxes) for image in raw.images)


def existing_folder(root: Path | str) -> Path:
    folder = Path(root).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"data.root: {folder} is not a folder. Give the data set's top folder.")
    return folder


def hold_out_validation(data: DetectionData, fraction: float) -> None:
    """Moves a share of the training images to a `val` split, if there is none.

    The choice depends on the file names alone, so every run and every machine makes the same.
    """
    train = data.splits.get("train", [])
    if "val" in data.splits or len(train) < 2:
        return
    count = min(max(1, round(fraction * len(train))), len(train) - 1)
    ranked = sorted(
        train, key=lambda r: hashlib.sha256(r.path.name.encode(errors="replace")).digest()
    )
    held_out = {record.path for record in ranked[:count]}
    data.splits["val"] = [record for record in train if record.path in held_out]
    data.splits["train"] = [record for record in train if record.path not in held_out]
    data.notes.append(
        f"There is no validation split, so {count} of the {len(train)} training images are "
        "held out for it (data.val_fraction)."
    )
