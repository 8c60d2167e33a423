"""Data sets of a fixed layout: the archives of COCO and Pascal VOC, and a folder for each class."""

from collections.abc import Collection, Sequence
from pathlib import Path

from fusedet.data.formats import coco, parsing, voc
from fusedet.data.formats.parsing import load_json
from fusedet.data.formats.raw import RawBox, RawData, RawImage
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.folder import existing_folder, existing_root
from fusedet.data.reading.joining import read_joined
from fusedet.data.reading.selection import EVERYTHING, Selection
from fusedet.data.reading.validation import checked_data
from fusedet.data.records import DetectionData
from fusedet.errors import UserError

# The SSD paper's protocol. VOC 2012's test labels are not public, so VOC 2007's test set serves
# as both val and test.
_VOC_LISTS = {
    "train": (("VOC2007", "trainval"), ("VOC2012", "trainval")),
    "val": (("VOC2007", "test"),),
    "test": (("VOC2007", "test"),),
}

_NO_CLASSES = {"images", "jpegimages"}
_LAYOUT = (
    "Arrange the images as CLASS/*.jpg, or as train/CLASS/*.jpg and val/CLASS/*.jpg. "
    "For boxes, choose a detector with model=."
)


def read_coco(
    root: Path | str, splits: Collection[str], selection: Selection = EVERYTHING
) -> DetectionData:
    """Read `annotations/instances_<split>2017.json`, with the images in `<split>2017/`."""
    root = existing_folder(root)
    raw = RawData("COCO 2017")
    for split in splits:
        if split == "test":
            raise UserError("COCO's test labels are not public. Use split=val.")
        labels = root / "annotations" / f"instances_{split}2017.json"
        _require(labels, "annotations_trainval2017.zip")
        nested = root / "images" / f"{split}2017"
        folder = nested if nested.is_dir() else root / f"{split}2017"
        _require(folder, f"{split}2017.zip")
        images = {path.name: path for path in folder.iterdir()}
        coco.add_document(raw, labels, load_json(labels), split, images.get)
    return checked_data(raw, open_images=False, selection=selection)


def read_voc(
    root: Path | str, splits: Collection[str], selection: Selection = EVERYTHING
) -> DetectionData:
    """Read `VOC2007/` and `VOC2012/`, in `root` or in its `VOCdevkit/`."""
    root = existing_folder(root)
    if (root / "VOCdevkit").is_dir():
        root /= "VOCdevkit"
    raw = RawData("Pascal VOC")
    for split in splits:
        for year, name in _VOC_LISTS[split]:
            listing = root / year / "ImageSets" / "Main" / f"{name}.txt"
            if year == "VOC2012" and not listing.exists():
                raw.notes.append(f"There is no {listing}, so VOC2007 trains alone.")
                continue
            _require(listing, f"the {name} archive of {year}")
            for stem in voc.read_list(listing):
                _add_voc_image(raw, root / year, stem, split)
    raw.classes = sorted(raw.used_classes())
    if "val" in splits:
        raw.notes.append("val is VOC2007's test set, so the best checkpoint is chosen on it.")
    return checked_data(raw, open_images=False, selection=selection)


def _add_voc_image(raw: RawData, folder: Path, stem: str, split: str) -> None:
    label, path = folder / "Annotations" / f"{stem}.xml", folder / "JPEGImages" / f"{stem}.jpg"
    if not path.is_file():
        raw.missing_images.append(f"{label}: no image {path}")
        return
    image = voc.annotated_image(parsing.parse_xml(label), label, path, split)
    for box in image.boxes:  # The official files count pixels from 1 and include both ends.
        x0, y0, x1, y1 = box.corners
        box.corners = (x0 - 1, y0 - 1, x1, y1)
    raw.images.append(image)


def _require(path: Path, archive: str) -> None:
    if not path.exists():
        raise UserError(f"{path} is missing. Unpack {archive} in data.root, or use data=folder.")


def read_class_folders(
    root: Path | str | Sequence[Path | str],
    selection: Selection = EVERYTHING,
    index: type[FileIndex] = FileIndex,
) -> DetectionData:
    """Read a folder of images per class, as in torchvision's `ImageFolder`.

    Each image gets one box that covers it, so that detection's checks and batches can be reused.
    """
    if not isinstance(root, Path | str):
        return read_joined([*map(existing_root, root)], selection, read_class_folders)
    files = index(existing_folder(root))
    folders = {image: image.parent.relative_to(files.root).parts for image in files.images}
    # A class may well be called "train", but then it holds images and not only folders.
    direct = {parts[0] for parts in folders.values() if len(parts) == 1}
    tops = {parts[0] for parts in folders.values() if parts}
    splits = files.splits_among(tops)
    has_splits = bool(splits.keys() - direct) or splits.keys() == tops
    raw = RawData("class folders", labels_whole_images=True)
    unplaced = 0
    for image, parts in folders.items():
        if len(parts) <= has_splits or (has_splits and parts[0] not in splits):
            unplaced += 1
            continue
        whole = RawBox("its folder", parts[has_splits], (0, 0, 1, 1))
        split = splits[parts[0]] if has_splits else None
        raw.images.append(RawImage(image, image, split, [whole], relative=True))
    raw.classes = sorted(raw.used_classes())
    if {name.lower() for name in [*tops, *raw.classes]} & _NO_CLASSES or len(
        raw.classes
    ) <= selection.whole:
        raise UserError(f"{root} has no folders of classes (it has {raw.classes}). {_LAYOUT}")
    if unplaced:
        raw.notes.append(
            f"{unplaced} images are in no split's or class's folder, so they are left out."
        )
    return checked_data(raw, selection=selection)
