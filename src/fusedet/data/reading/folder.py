"""Reading a folder of labelled images, whatever its format and layout."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fusedet.data.formats import coco, cvat, label_studio, labelme, tables, voc, yolo, yolo_classes
from fusedet.data.formats.raw import RawData, RawImage
from fusedet.data.formats.table_layouts import DOTA, KITTI, VISDRONE
from fusedet.data.reading.ambiguity import settle_rivals
from fusedet.data.reading.archives import unpacked
from fusedet.data.reading.data_yaml import (
    YAML_SUFFIXES,
    find_descriptions,
    index_of_folder,
    index_of_yaml,
)
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.joining import read_joined, spelling_notes
from fusedet.data.reading.listing import Listing
from fusedet.data.reading.names import IMAGE_SUFFIXES, plain_split, split_named
from fusedet.data.reading.selection import EVERYTHING, Selection
from fusedet.data.reading.validation import checked_data, report_left_out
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
    "csv": (tables.read_csv, "CSV (rows of filename, class, xmin, ymin, xmax and ymax)"),
    "huggingface": (tables.read_jsonl, "Hugging Face (metadata.jsonl with objects)"),
    "dota": (partial(tables.read_texts, DOTA), "DOTA"),
    "kitti": (partial(tables.read_texts, KITTI), "KITTI"),
    "visdrone": (partial(tables.read_texts, VISDRONE), "VisDrone"),
}
_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".csv", ".names", *YAML_SUFFIXES)
# With a file for each image, a tool may have saved one folder partly in each of these.
_MIXABLE = ("voc", "yolo", "labelme")
# Users may have registered their own reader for these, which then comes first.
LAST_RESORTS = [
    FORMATS[name][0] for name in ("labelme", "csv", "huggingface", "dota", "kitti", "visdrone")
]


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
        root: The data set's top folder, data.yaml or zip file, or several to join, with classes
            matched by name.
        format: A value of `data.format`, such as "coco", "voc" or "yolo". "auto" takes the
            format that labels the most images.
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
        folders = [existing_root(each) for each in root]
        data = read_joined(folders, selection, lambda at, own: read_folder(at, format, None, own))
        return _with_boxes(data, ", ".join(map(str, root)))
    folder, given = existing_folder(root), existing_root(root)
    named_yaml = given if _is_yaml(given) else None
    if splits:
        raw = read_named_splits(folder, splits, partial(_read, format), named_yaml=named_yaml)
    else:
        files = index_of_yaml(named_yaml) if named_yaml else index_of_folder(folder)
        if format == "auto" and (inner := _unlike_data_sets(files)):
            data = read_folder(inner, selection=selection)
            names, depth = {each.name for each in inner}, len(folder.parts)
            if rest := [image for image in files.images if image.parts[depth] not in names]:
                data.notes.append(_unused_note(rest))
            # A pre-labelled folder inside one of them is already named.
            aside = [each for each in files.prelabelled if each.parts[depth] not in names]
            report_left_out(data, [*map(_prelabelled_message, aside)], selection)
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
    if not selection.whole:
        return data
    data.notes += spelling_notes(data.classes)
    return _with_boxes(data, str(root))


def _with_boxes(data: DetectionData, place: str) -> DetectionData:
    if not any(len(truth.labels) for truth in data.truths):
        cause = " ".join([f"The {data.format} labels in {place} hold no boxes.", *data.notes])
        raise UserError(f"{cause} Check the labels, or export them again.")
    return data


def _unlike_data_sets(files: FileIndex) -> list[Path]:
    """The folders in the root, if each holds its own labels and they cannot be read as one.

    That is so if their formats differ, or if only some have a validation split.
    """
    depth = len(files.root.parts)
    names = {image.parts[depth] for image in files.images if len(image.parts) > depth + 1}
    if files.named_yaml or files.outside:
        return []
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
    return path.suffix.lower() in _LABEL_SUFFIXES


def _unused_note(images: Collection[Path]) -> str:
    return f"{len(images)} images without labels are left out, such as {min(images)}."


def _prelabelled_message(folder: Path) -> str:
    return (
        f"{folder} is left out, because a model has labelled it. If you have corrected it, move it "
        "beside the data's folder, and join the two with data=[A,B]."
    )


def _passed_over(files: FileIndex) -> RawData:
    """Messages about the labels under the root that no reader is given, or that are not whole."""
    raw = RawData("")
    raw.left_out += map(_prelabelled_message, files.prelabelled)
    raw.left_out += [
        f"The pre-labelling in {mark.parent} is unfinished, so the images that it did not reach "
        f"are left out. Delete {mark.name} there once every image is labelled."
        for mark in files.unfinished_labels()
    ]
    if archives := files.with_suffix(".zip"):
        raw.notes.append(f"{archives[0]} is not opened. To read a zip file, give it as data=.")
    return raw


def _read(format: str, files: FileIndex, place: str, key: str) -> RawData:
    aside = _passed_over(files)
    hints = "".join(f" {message}" for message in aside.left_out + aside.notes)
    if not files.images:
        if files.named_yaml:  # which names the entry that is wrong
            Listing(files, find_descriptions(files, []), set()).report(aside)
        raise UserError(
            f"{place} holds no images. Point {key} at the data set's top folder.{hints}"
        )
    if format not in ("auto", *FORMATS):
        raise UserError(f"data.format={format!r}: it must be one of auto, {', '.join(FORMATS)}.")
    formats = FORMATS if format == "auto" else {format: FORMATS[format]}
    found, main, notes = _read_formats(files, formats)
    if not found:
        raise UserError(
            f"{place} holds {len(files.images)} images, but no labels in the format "
            f"{' or '.join(description for _, description in formats.values())}. "
            f"Point {key} at the folder that holds both images and labels, "
            f"or name them with data.train.images and data.train.labels.{hints}"
        )
    rivals = list(found)[: list(found).index(main) + 1 if main else None]
    chosen = max(rivals, key=lambda name: labelled_images(found[name]))
    raw = found.pop(chosen)
    settle_rivals(raw, files)
    covered = {image.path for image in raw.images if image.label_file != image.path}
    if chosen != "yolo":  # YOLO's reader knows data.yaml too.
        _place(raw, files, find_descriptions(files, []) if files.named_yaml else {})
    for name, other in found.items():
        if mixed := chosen in _MIXABLE and name in _MIXABLE and _fill_in(raw, other, files):
            covered.update(image.path for image in raw.images if image.boxes)
        if lost := {i.path for i in other.images if i.boxes} - covered - raw.omitted:
            raw.left_out.append(
                f"{len(lost)} images, such as {min(lost)}, are left out, because their labels are "
                f"{other.format} and not {raw.format}. data.format chooses, and data.root=[A,B] "
                "joins folders."
            )
            raw.images = [image for image in raw.images if image.path not in lost]
            raw.omitted |= lost
        elif not mixed:
            notes.append(f"It has {other.format} labels too. data.format chooses.")
    raw.notes += notes + aside.notes
    raw.left_out += aside.left_out
    if not files.is_one_split:
        raw.notes += _layout_notes(raw, files)
    return raw


def _place(raw: RawData, files: FileIndex, described: Mapping[Path, Mapping[str, Any]]) -> None:
    """Apply the index to the images that nothing but their folders has placed."""
    free = {image.path for image in raw.images if image.split == files.split_of(image.path)}
    if free:
        Listing(files, described, free).place(raw)


def _read_formats(
    files: FileIndex, formats: Mapping[str, tuple[Reader, str]]
) -> tuple[dict[str, RawData], str | None, list[str]]:
    """The labels in each format that may matter, the one that covers most images, and notes."""
    found: dict[str, RawData] = {}
    notes = []
    # A stray file of one format must not hide the labels of the next.
    main: str | None = None
    unlabelled = set(files.images)
    first = "yolo" if files.named_yaml else None
    for name in sorted(formats, key=lambda name: (name != first, formats[name][0] in LAST_RESORTS)):
        read = formats[name][0]
        fills_gaps = main in _MIXABLE and name in _MIXABLE and _lacking_boxes(found[main], files)
        if main and (main == first or not (fills_gaps or unlabelled)):
            continue
        try:
            raw = read(files)
        except UserError as error:
            if not (main or (found and read in LAST_RESORTS)):
                raise
            notes.append(f"Labels in another format are left out: {error}")
            continue
        if raw:
            found[name] = raw
            own = [image.path for image in raw.images if image.label_file != image.path]
            unlabelled.difference_update(own)
            if name == first or 2 * len(own) > len(files.images):
                main = main or name
    return found, main, notes


def _layout_notes(raw: RawData, files: FileIndex) -> Iterator[str]:
    """Name the folders whose split is in doubt, and count the images that are not used."""
    for folder, split in dict.fromkeys((image.path.parent, image.split) for image in raw.images):
        names = folder.relative_to(files.root).parts if folder.is_relative_to(files.root) else ()
        if (hinted := split_named(*names)) in ("val", "test"):
            if split is None:
                yield f"{folder} is trained on. If it is the {hinted} split, name it {hinted}."
            elif split == hinted and not plain_split(*names):
                yield f"{folder} is taken for {split}, by its name. If it is not, rename it."
    if unused := set(files.images) - {image.path for image in raw.images} - raw.omitted:
        yield _unused_note(unused)


def read_named_splits(
    root: Path,
    splits: Mapping[str, SplitFiles],
    read: Callable[[FileIndex, str, str], RawData],
    index: type[FileIndex] = FileIndex,
    named_yaml: Path | None = None,
) -> RawData:
    """Read each split by itself. `read` gets its files, and their place and key for messages."""
    parts = {
        split: read(*_split_files(root, split, at, index, named_yaml))
        for split, at in splits.items()
    }
    return _joined(parts, {split: at.labels or at.images for split, at in splits.items()})


def _split_files(
    root: Path, split: str, where: SplitFiles, index: type[FileIndex], named_yaml: Path | None
) -> tuple[FileIndex, str, str]:
    images = root / Path(where.images or "").expanduser()
    labels = root / Path(where.labels).expanduser() if where.labels else images
    if not images.is_dir():
        raise UserError(f"data.{split}.images: {images} is not a folder. Correct the path.")
    if not labels.exists():
        raise UserError(f"data.{split}.labels: {labels} does not exist. Correct the path.")
    pictures = index(images)
    # Images that lie among the labels may be another split's.
    texts = [p for p in FileIndex(root, only=[labels]) if p.suffix.lower() not in IMAGE_SUFFIXES]
    files = index(
        root,
        only=[*pictures.images, *texts, *yolo_classes.class_lists(root)],
        named_yaml=named_yaml,
    )
    files.prelabelled = pictures.prelabelled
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
        whole.left_out += [message for message in part.left_out if message not in whole.left_out]
    whole.missing_images = list(dict.fromkeys(whole.missing_images))
    return whole


def _names_test(root: Path, image: RawImage) -> bool:
    path, label_file = image.path, image.label_file
    folders = path.parent.relative_to(root).parts if root in path.parents else path.parts[-3:-1]
    shared_file = "" if label_file.stem == path.stem else label_file.stem
    return "test" in (split_named(shared_file), plain_split(*reversed(folders)))


def labelled_images(raw: RawData) -> int:
    return sum(bool(image.boxes) for image in raw.images)


def existing_root(root: Path | str) -> Path:
    """The absolute path of a data set's folder, data.yaml or zip file."""
    path = Path(root).expanduser().absolute()
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() in (".zip", *YAML_SUFFIXES))):
        raise UserError(
            f"data.root: {path} is not a folder, a data.yaml or a zip file. Give the data set's "
            "top folder" + (", and unpack any other archive first." if path.is_file() else ".")
        )
    return path


def existing_folder(root: Path | str) -> Path:
    """The folder that a root stands for."""
    path = existing_root(root)
    return path if path.is_dir() else path.parent if _is_yaml(path) else unpacked(path)


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in YAML_SUFFIXES and path.is_file()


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
    _place(raw, files, find_descriptions(files, labels))
    return True
