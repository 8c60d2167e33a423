"""Classification data: a folder of images for each class."""

from collections.abc import Sequence
from pathlib import Path

from fusedet.data.formats.raw import RawBox, RawData, RawImage
from fusedet.data.reading.checks import checked_data
from fusedet.data.reading.files import FileIndex
from fusedet.data.reading.folder import existing_folder
from fusedet.data.reading.joining import read_joined
from fusedet.data.reading.selection import EVERYTHING, Selection
from fusedet.data.records import DetectionData
from fusedet.errors import UserError

_NO_CLASSES = {"images", "jpegimages"}
_LAYOUT = (
    "Arrange the images as CLASS/*.jpg, or as train/CLASS/*.jpg and val/CLASS/*.jpg. "
    "For boxes, choose a detector with model=."
)


def read_class_folders(
    root: Path | str | Sequence[Path | str],
    selection: Selection = EVERYTHING,
    index: type[FileIndex] = FileIndex,
) -> DetectionData:
    """Read a folder of images per class, as in torchvision's `ImageFolder`.

    Each image gets one box that covers it, so that detection's checks and batches can be reused.
    """
    if not isinstance(root, Path | str):
        return read_joined([*map(existing_folder, root)], selection, read_class_folders)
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
    return checked_data(raw, selection=selection, early=index.early)
