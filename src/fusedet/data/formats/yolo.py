"""Reading YOLO labels: a text file per image, with a class and a relative box on each line."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from fusedet.data.formats.parsing import read_text
from fusedet.data.formats.raw import BY_NUMBER, RawBox, RawData, RawImage
from fusedet.data.formats.table_finding import other_texts
from fusedet.data.formats.yolo_classes import NAME_LISTS, find_names
from fusedet.data.formats.yolo_lines import boxes_of, read_lines
from fusedet.data.reading.data_yaml import find_descriptions, label_folder
from fusedet.data.reading.file_index import FileIndex, lies_among_masks
from fusedet.data.reading.listing import Listing
from fusedet.data.reading.names import folded
from fusedet.errors import UserError

_LABEL_LINE = re.compile(r"\s*\d[\d.,]*([ \t;]+[-\d.,eE+]+){4}|\s*\d[\d.]*(,\s*[-\d.eE+]+){4}")
_MASK_ENDING = re.compile(r"[-_.](mask|seg|gt)$", re.IGNORECASE)


def read(
    files: FileIndex, index: type[Listing] = Listing, all_backgrounds: bool = False
) -> RawData | None:
    """With `all_backgrounds`, no image without a label file is suspected of showing objects."""
    candidates: dict[Path, list[Path]] = defaultdict(list)
    orphans = []
    others = other_texts(files)
    for path in (path for path in files.with_suffix(".txt") if path.parent not in others):
        if image := files.image_beside(path):
            candidates[image].append(path)
        elif path.name not in NAME_LISTS and _holds_labels(path):
            orphans.append(path)
    data = RawData("YOLO")
    texts = [path for paths in candidates.values() for path in paths]
    described = find_descriptions(files, texts) if texts else {}
    listing = index(files, described, candidates.keys())
    labels = _own_labels(candidates, listing)
    in_use = {label.parent for label in labels.values()}
    in_use |= set(map(label_folder, {image.parent for image in listing.splits}))
    orphans = [path for path in orphans if path.parent in in_use or not listing.omitted_by(path)]
    data.missing_images = [f"{path}: no image of this name" for path in orphans]
    listing.report(data)
    if not labels:
        return data if orphans else None

    # The classes of an export that the index leaves out do not count.
    above = {parent for folder in in_use for parent in (folder, *folder.parents)}
    described = {path: d for path, d in described.items() if path.parent in above} or described
    source, names = find_names(files, described, data.notes)
    lines = [line for label in labels.values() for line in read_lines(label)]
    if source is None:
        names = {label: str(label) for label in sorted({line.label for line in lines})}
        data.notes.append(BY_NUMBER)
    boxes: dict[Path, list[RawBox]] = defaultdict(list)
    poses = any("kpt_shape" in description for description in described.values())
    for line, corners in zip(lines, boxes_of(lines, poses, data.notes), strict=True):
        if line.label not in names:
            raise UserError(
                f"{line}: class {line.label}, but {source} names {len(names)} classes "
                f"({min(names)} to {max(names)}). Add the name or correct the line."
            )
        boxes[line.path].append(RawBox(f"line {line.number}", names[line.label], corners))
    backgrounds = _backgrounds(files, labels, listing)
    if backgrounds and not all_backgrounds:
        backgrounds = _without_doubtful(backgrounds, files, labels, orphans, data.notes)
    for image, label in sorted(({image: image for image in backgrounds} | labels).items()):
        split = listing.splits.get(image) or files.split_of(image)
        data.images.append(
            RawImage(image, label, split, boxes[label], relative=True, form="centre and size")
        )
    data.classes = list(dict.fromkeys(names.values()))
    data.category_ids["all"] = {name: index for index, name in names.items()}
    return data


def _holds_labels(path: Path) -> bool:
    """Whether a text file holds YOLO labels, rather than an image list or notes."""
    try:
        return bool(_LABEL_LINE.match(read_text(path)))
    except UserError:
        return False


def _own_labels(candidates: Mapping[Path, list[Path]], listing: Listing) -> dict[Path, Path]:
    """Choose among the label files that are named after each image."""
    folders = {path.parent for paths in candidates.values() for path in paths}
    labels = {}
    for image, paths in candidates.items():
        paths = [path for path in paths if folded(path.stem) == folded(image.stem)] or paths
        usual = label_folder(image.parent)
        # An index means the labels in their usual place, and no others that lie about.
        indexed = image in listing.splits and usual in folders
        own = [path for path in paths if path.parent == usual]
        if listing.omitted_by(image) or (indexed and not own):
            continue
        if len(own or paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1]} both label {image}. Move one away.")
        labels[image] = (own or paths)[0]
    return labels


def _backgrounds(files: FileIndex, labels: Mapping[Path, Path], listing: Listing) -> list[Path]:
    """The images that have no label file because they show no object, as YOLO's custom is."""
    if files.unfinished_labels():
        return []
    # A folder or split without any label file is just unlabelled.
    folders = {image.parent for image in labels}
    splits = {listing.splits.get(image) for image in labels} - {None}
    return [
        image
        for image in files.images
        if image not in labels
        and (image.parent in folders or listing.splits.get(image) in splits)
        and not listing.omitted_by(image)
    ]


def _without_doubtful(
    images: list[Path],
    files: FileIndex,
    labels: Mapping[Path, Path],
    orphans: Collection[Path],
    notes: list[str],
) -> list[Path]:
    unmatched = set(map(files.split_of, orphans))
    if doubtful := {image for image in images if unmatched & {None, files.split_of(image)}}:
        notes.append(
            f"{len(doubtful)} images without a label file do not count as background, since "
            f"a label without an image, such as {min(orphans)}, may be theirs."
        )
    # Neither does an image with a label that was not read, or the mask of a labelled one.
    used = set(labels.values())
    unread = [path for path in files.with_suffix(".txt", ".xml", ".json") if path not in used]
    doubtful.update(filter(None, map(files.image_beside, unread)))
    pictured = {(image.parent, image.stem) for image in labels}
    namesakes = {image.stem: image for image in labels}
    for image in images:
        stem = _MASK_ENDING.sub("", image.stem)
        if (image.parent, stem) in pictured or (
            stem in namesakes and lies_among_masks(image, namesakes[stem])
        ):
            doubtful.add(image)
    return [image for image in images if image not in doubtful]
