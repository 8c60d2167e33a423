"""Reading a folder of labelled images, whatever its format and layout."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fusedet.data.formats import (
    coco,
    csv_table,
    cvat,
    label_studio,
    labelme,
    voc,
    yolo,
    yolo_classes,
)
from fusedet.data.formats.raw import RawData, RawImage
from fusedet.data.formats.yolo_classes import find_descriptions
from fusedet.data.reading.ambiguity import settle_rivals
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.joining import read_joined
from fusedet.data.reading.listing import Listing
from fusedet.data.reading.names import IMAGE_SUFFIXES, plain_split, split_named
from fusedet.data.reading.selection import EVERYTHING, Selection
from fusedet.data.reading.validation import checked_data
from fusedet.data.records import DetectionData
from fusedet.errors import UserError
from fusedet.settings import Settings

Reader = Callable[[FileIndex], RawData | None]

# Each format's reader, and its description for messages.
FORMATS: dict[str, tuple[Reader, str]] = {
    "coco": (coco.read, "COCO (a .json file of images and annotations)"),
    "voc": (voc.read, "Pascal VOC (an .xml file for each image)"),
    "yolo": (yolo.read, "YOLO (a .txt file named after each image)"),
    "cvat": (cvat.read, "CVAT (annotations.xml)"),
    "label_studio": (label_studio.read, "Label Studio (its JSON export)"),
    "labelme": (labelme.read, "labelme (a .json file for each image)"),
    "csv": (csv_table.read, "CSV (rows of filename, class, xmin, ymin, xmax and ymax)"),
}
# With a file for each image, a tool may have saved one folder partly in each of these.
_MIXABLE = ("voc", "yolo", "labelme")
# Users may have registered their own reader for these, which then comes first.
_LAST_RESORTS = (labelme.read, csv_table.read)


def register_format(name: str, read: Reader, description: str) -> None:
    """Add a label format to those that this process detects and reads.

    Args:
        name: Its value of `data.format`.
        read: Given a folder's files, it returns their labels, or None if they are not its own.
        description: What its files look like, for the message about a folder without labels.
    """
    FORMATS[name] = (read, description)


class SplitFiles(Settings):
    """The paths of one split's images and labels, absolute or relative to the data's root."""

    images: str | None = None
    """The folder of images. The default is the root."""
    labels: str | None = None
    """The label file or folder. The default is the images' folder."""


def read_folder(
    root: Path | str | Sequence[Path | str],
    format: str = "auto",
    splits: Mapping[str, SplitFiles] | None = None,
    selection: Selection = EVERYTHING,
) -> DetectionData:
    """Read and validate a folder of labelled images.

    Args:
        root: The data set's top folder, or several to join, with classes matched by name.
        format: "coco", "voc", "yolo", "cvat", "label_studio", "labelme" or "csv". "auto"
            takes the format that labels the most images.
        splits: Where each split's images and labels are. If given, no split is inferred from
            the layout, and no others are read.
        selection: The classes to keep or merge, and whether unusable labels are an error.
    """
    if not isinstance(root, Path | str):
        if splits:
            raise UserError(
                f"data.{min(splits)} names a split's files, but data.root has several folders. "
                "Remove it, and put each folder's splits into train/, val/ and test/."
            )
        folders = [existing_folder(each) for each in root]
        data = read_joined(folders, selection, lambda at, own: read_folder(at, format, None, own))
        return _with_boxes(data, ", ".join(map(str, root)))
    folder = existing_folder(root)
    if splits:
        raw = read_named_splits(folder, splits, partial(_read, format))
    else:
        files = FileIndex(folder)
        if format == "auto" and (inner := _unlike_data_sets(files)):
            data = read_folder(inner, selection=selection)
            if rest := [i for i in files.images if not any(map(i.is_relative_to, inner))]:
                data.notes.append(_unused_note(rest))
            return data
        raw = _read(format, files, str(root), "data.root")
    if count := sum(image.label_file == image.path for image in raw.images):
        raw.notes.insert(0, f"{count} images have no label file, and count as background.")
    if any(_names_test(folder, image) for image in raw.images if image.split == "val"):
        raw.notes.append(
            "The validation images are named as test ones, "
            "so the best checkpoint is chosen on those."
        )
    data = checked_data(raw, selection=selection)
    return _with_boxes(data, str(root)) if selection.whole else data


def _with_boxes(data: DetectionData, place: str) -> DetectionData:
    if not any(len(record.truth.labels) for split in data.splits.values() for record in split):
        cause = " ".join([f"The {data.format} labels in {place} hold no boxes.", *data.notes])
        raise UserError(f"{cause} Check the labels, or export them again.")
    return data


def _unlike_data_sets(files: FileIndex) -> list[Path]:
    """The folders in the root, if each holds its own labels and they cannot be read as one.

    That is so if their formats differ, or if only some have a validation split.
    """
    depth = len(files.root.parts)
    names = {image.parts[depth] for image in files.images if len(image.parts) > depth + 1}
    if len(names) < 2 or any(
        path.parts[depth] not in names and _may_label(path, files.root) for path in files
    ):
        return []
    folders, kinds = [], set()
    for folder in sorted(files.root / name for name in names):
        try:
            found, main, _ = _read_formats(FileIndex(folder), FORMATS)
        except UserError:  # If they are joined, reading it says so.
            folders.append(folder)
            continue
        if found:
            raw = found[main or next(iter(found))]
            folders.append(folder)
            kinds.add((raw.format, any(image.split == "val" for image in raw.images)))
    return folders if len(kinds) > 1 else []


def _may_label(path: Path, root: Path) -> bool:
    """Whether a file may hold labels, classes or a split's list, unlike a README or notes."""
    if path.suffix.lower() == ".txt" and path.parent == root:
        return path.name in yolo_classes.NAME_LISTS or bool(split_named(path.stem))
    return path.suffix.lower() in (".txt", ".xml", ".json", ".csv", ".yaml", ".yml", ".names")


def _unused_note(images: Collection[Path]) -> str:
    return f"{len(images)} images without labels are left out, such as {min(images)}."


def _read(format: str, files: FileIndex, place: str, key: str) -> RawData:
    if not files.images:
        raise UserError(f"{place} holds no images. Point {key} at the data set's top folder.")
    if format not in ("auto", *FORMATS):
        raise UserError(f"data.format={format!r}: it must be one of auto, {', '.join(FORMATS)}.")
    formats = FORMATS if format == "auto" else {format: FORMATS[format]}
    found, main, notes = _read_formats(files, formats)
    if not found:
        raise UserError(
            f"{place} holds {len(files.images)} images, but no labels in the format "
            f"{' or '.join(description for _, description in formats.values())}. "
            f"Point {key} at the folder that holds both images and labels, "
            "or name them with data.train.images and data.train.labels."
        )
    rivals = list(found)[: list(found).index(main) + 1 if main else None]
    chosen = max(rivals, key=lambda name: labelled_images(found[name]))
    raw = found.pop(chosen)
    settle_rivals(raw, files)
    if chosen != "yolo":  # YOLO's reader knows data.yaml too.
        Listing(files, {}).place(raw)
    for name, other in found.items():
        mixable = chosen in _MIXABLE and name in _MIXABLE
        if not (mixable and _fill_in(raw, other, files)):
            notes.append(
                f"It has {other.format} labels too, for fewer images. data.format chooses, "
                "and data.root=[A,B] joins folders."
            )
    raw.notes += notes
    if not files.is_one_split:
        raw.notes += _layout_notes(raw, files)
    return raw


def _read_formats(
    files: FileIndex, formats: Mapping[str, tuple[Reader, str]]
) -> tuple[dict[str, RawData], str | None, list[str]]:
    """The labels in each format that may matter, the one that covers most images, and notes."""
    found: dict[str, RawData] = {}
    notes = []
    # A stray file of one format must not hide the labels of the next.
    main: str | None = None
    for name, (read, _) in sorted(formats.items(), key=lambda item: item[1][0] in _LAST_RESORTS):
        fills_gaps = main in _MIXABLE and name in _MIXABLE and _lacking_boxes(found[main], files)
        if main and not fills_gaps:
            continue
        try:
            raw = read(files)
        except UserError as error:
            if not (main or (found and read in _LAST_RESORTS)):
                raise
            notes.append(f"Labels in another format are left out: {error}")
            continue
        if raw:
            found[name] = raw
            if 2 * sum(image.label_file != image.path for image in raw.images) > len(files.images):
                main = main or name
    return found, main, notes


def _layout_notes(raw: RawData, files: FileIndex) -> Iterator[str]:
    """Name the folders whose split is in doubt, and count the images that are not used."""
    for folder, split in dict.fromkeys((image.path.parent, image.split) for image in raw.images):
        names = folder.relative_to(files.root).parts
        if (hinted := split_named(*names)) in ("val", "test"):
            if split is None:
                yield f"{folder} is trained on. If it is the {hinted} split, name it {hinted}."
            elif split == hinted and not plain_split(*names):
                yield f"{folder} is taken for {split}, by its name. If it is not, rename it."
    if unused := set(files.images) - {image.path for image in raw.images}:
        yield _unused_note(unused)


def read_named_splits(
    root: Path,
    splits: Mapping[str, SplitFiles],
    read: Callable[[FileIndex, str, str], RawData],
    index: type[FileIndex] = FileIndex,
) -> RawData:
    """Read each split by itself. `read` gets its files, and their place and key for messages."""
    parts = {split: read(*_split_files(root, split, at, index)) for split, at in splits.items()}
    return _joined(parts, {split: at.labels or at.images for split, at in splits.items()})


def _split_files(
    root: Path, split: str, where: SplitFiles, index: type[FileIndex]
) -> tuple[FileIndex, str, str]:
    images = root / Path(where.images or "").expanduser()
    labels = root / Path(where.labels).expanduser() if where.labels else images
    if not images.is_dir():
        raise UserError(f"data.{split}.images: {images} is not a folder. Correct the path.")
    if not labels.exists():
        raise UserError(f"data.{split}.labels: {labels} does not exist. Correct the path.")
    pictures = index(images).images
    # Images that lie among the labels may be another split's.
    texts = [p for p in FileIndex(root, only=[labels]) if p.suffix.lower() not in IMAGE_SUFFIXES]
    files = index(root, only=[*pictures, *texts, *yolo_classes.class_lists(root)])
    return files, f"data.{split} ({images}, {labels})", f"data.{split}.images"


def _joined(parts: Mapping[str, RawData], sources: Mapping[str, str | None]) -> RawData:
    """Merge separately read splits, which may share images or the labels in `sources`."""
    whole = RawData(" and ".join(dict.fromkeys(part.format for part in parts.values())))
    labelled = {i.path for part in parts.values() for i in part.images if i.label_file != i.path}
    missing = {split: set(part.missing_images) for split, part in parts.items()}
    for split, part in parts.items():
        whole.classes = list(dict.fromkeys(whole.classes + part.classes))
        whole.images += [
            replace(image, split=split)
            for image in part.images
            if image.label_file != image.path or image.path not in labelled
        ]
        sharing = [missing[other] for other in parts if sources[other] == sources[split]]
        whole.missing_images += [m for m in part.missing_images if all(m in s for s in sharing)]
        whole.category_ids[split] = part.category_ids.get("all", {})
        whole.notes += [f"{split}: {note}" for note in part.notes]
    whole.missing_images = list(dict.fromkeys(whole.missing_images))
    return whole


def _names_test(root: Path, image: RawImage) -> bool:
    path, label_file = image.path, image.label_file
    folders = path.parent.relative_to(root).parts if root in path.parents else path.parts[-3:-1]
    shared_file = "" if label_file.stem == path.stem else label_file.stem
    return "test" in (split_named(shared_file), plain_split(*reversed(folders)))


def labelled_images(raw: RawData) -> int:
    return sum(bool(image.boxes) for image in raw.images)


def existing_folder(root: Path | str) -> Path:
    folder = Path(root).expanduser().absolute()
    if folder.suffix.lower() in (".yaml", ".yml") and folder.is_file():  # YOLO's data.yaml
        return folder.parent
    if not folder.is_dir():
        raise UserError(f"data.root: {folder} is not a folder. Give the data set's top folder.")
    return folder


def _lacking_boxes(raw: RawData, files: FileIndex) -> set[Path]:
    """The images without boxes, in the folders that `raw` has labels for."""
    folders = {image.path.parent for image in raw.images}
    boxed = {image.path for image in raw.images if image.boxes}
    return {image for image in files.images if image.parent in folders} - boxed


def _fill_in(raw: RawData, other: RawData, files: FileIndex) -> bool:
    """Give the images that lack boxes in `raw` those of `other`. Returns whether any got some."""
    settle_rivals(other, files)
    lacking = _lacking_boxes(raw, files)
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
