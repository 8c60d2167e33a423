"""YOLO: a text file for each image, with a class and a relative box on each line."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fusedet.data.files import FileIndex, read_text, shared_tail, split_named, written_path
from fusedet.data.formats.raw import Corners, RawBox, RawData, RawImage, class_name, number
from fusedet.errors import UserError

_NAME_LISTS = ("classes.txt", "labels.txt")
# A coordinate this far outside the image is no rounding error.
_MAX_COORDINATE = 2


def read(files: FileIndex) -> RawData | None:
    candidates: dict[Path, list[Path]] = defaultdict(list)
    orphans = []
    for path in files.with_suffix(".txt"):
        if image := files.image_beside(path):
            candidates[image].append(path)
        elif path.name not in _NAME_LISTS:
            orphans.append(path)
    labels = {image: _own_label(image, paths) for image, paths in candidates.items()}
    if not labels:
        return None
    data = RawData("YOLO")
    label_folders = {path.parent for path in labels.values()} - {files.root}
    data.missing_images = [
        f"{p}: no image of this name" for p in orphans if p.parent in label_folders
    ]

    names_file, description = _find_description(files)
    names = None if names_file is None else _names(names_file, description["names"])
    poses = "kpt_shape" in description
    declared = _declared_splits(files, names_file, description)
    # By YOLO's convention an image without a label file shows only background. But a split
    # without any label file is just unlabelled.
    image_folders = {image.parent for image in labels}
    labelled_splits = {declared.get(image) for image in labels} - {None}
    for image in files.images:
        if image.parent not in image_folders and declared.get(image) not in labelled_splits:
            continue
        split = declared.get(image) or files.split_of(image)
        label = labels.get(image)
        boxes = [] if label is None else _read_boxes(label, names, names_file, poses)
        data.images.append(RawImage(image, label or image, split, boxes, relative=True))
    if unlabelled := len(data.images) - len(labels):
        data.notes.append(f"{unlabelled} images have no label file, and count as background.")
    if names is None:
        used = {int(box.name) for image in data.images for box in image.boxes}
        names = {index: str(index) for index in sorted(used)}
        data.notes.append("No data.yaml or classes.txt names the classes, so they go by number.")
    data.classes = list(dict.fromkeys(names.values()))
    data.category_ids["all"] = {name: index for index, name in names.items()}
    return data


def _own_label(image: Path, labels: list[Path]) -> Path:
    """Of several files named after an image, the one where YOLO itself would look."""
    twin = Path(*("labels" if name == "images" else name for name in image.parent.parts))
    usual = labels if len(labels) == 1 else [path for path in labels if path.parent == twin]
    if len(usual) != 1:
        raise UserError(f"{labels[0]} and {labels[1]} both label {image}. Move one away.")
    return usual[0]


def _find_description(files: FileIndex) -> tuple[Path | None, dict[str, Any]]:
    """The file that names the classes, and its content in the form of a data.yaml."""

    def by_depth(paths: list[Path]) -> list[Path]:
        return sorted(paths, key=lambda path: (len(path.parts), path.stem != "data"))

    for path in by_depth(files.with_suffix(".yaml", ".yml")):
        try:
            # Every value stays text, so that a class called "no" is not read as False.
            content = yaml.load(read_text(path), Loader=yaml.BaseLoader)
        except yaml.YAMLError as error:
            cause = " ".join(str(error).replace('in "<unicode string>", ', "").split())
            raise UserError(f"{path}: not valid YAML ({cause}). Correct it.") from error
        if isinstance(content, dict) and "names" in content:
            return path, content
    lists = [path for path in files.with_suffix(".txt") if path.name in _NAME_LISTS]
    named = {
        path: [line.strip() for line in read_text(path).splitlines() if line.strip()]
        for path in by_depth(lists + files.with_suffix(".names", ".labels"))
    }
    if not named:
        return None, {}
    longest = max(named, key=lambda path: len(named[path]))
    for path, names in named.items():
        if names != named[longest][: len(names)]:
            raise UserError(
                f"{path} and {longest} number the classes differently. "
                "Renumber the labels to one list, and keep only that."
            )
    return longest, {"names": named[longest]}


def _names(path: Path, names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (isinstance(names, dict) and names and all(isinstance(n, str) for n in names.values())):
        raise UserError(f"{path}: names must list the classes, found {names!r}. Correct it.")
    place = f"{path}, names"
    return dict(sorted((int(number(k, place)), class_name(v, place)) for k, v in names.items()))


def _declared_splits(
    files: FileIndex, source: Path | None, description: Mapping[str, Any]
) -> dict[Path, str]:
    """The split of each image that data.yaml, or a list such as Darknet's train.txt, places."""
    lists = [path for path in files.with_suffix(".txt") if path.stem.isalpha()]
    lists = [path for path in lists if split_named(path.stem) and not files.image_beside(path)]
    places: list[tuple[str, Path]] = [(split_named(path.stem) or "", path) for path in lists]
    folders = {
        folder for image in {i.parent for i in files.images} for folder in (image, *image.parents)
    }
    candidates = [f for f in folders if files.root in f.parents] + files.with_suffix(".txt")
    for key, value in description.items():
        for written in value if isinstance(value, list) else [value]:
            if (split := split_named(key)) and isinstance(written, str):
                # Its paths are often another computer's, so their ends are compared.
                fits = {path: shared_tail(path, written_path(written)) for path in candidates}
                longest = max(fits.values(), default=0)
                best = [path for path, fit in fits.items() if fit == longest > 0]
                if len(best) == 1:
                    places.append((split, best[0]))
    splits: dict[Path, str] = {}
    # A place that is given for two splits serves the first of train, val and test.
    for split, place in sorted(places, key=lambda entry: ("test", "val", "train").index(entry[0])):
        if place.is_dir():
            images: list[Path | None] = [image for image in files.images if place in image.parents]
        else:
            lines = filter(str.strip, read_text(place).splitlines())
            images = [files.find_image(line, source or place, split) for line in lines]
        splits.update({image: split for image in images if image})
    return splits


def _read_boxes(
    path: Path, names: Mapping[int, str] | None, source: Path | None, poses: bool
) -> list[RawBox]:
    boxes = []
    for count, line in enumerate(read_text(path).splitlines(), start=1):
        if not (words := line.partition("#")[0].split()):
            continue
        place = f"{path}, line {count}"
        index, *values = (number(word, place) for word in words)
        if index < 0 or index != int(index):
            raise UserError(
                f"{place}: the class must be 0, 1, 2, ..., found {words[0]}. Correct it."
            )
        if names is not None and index not in names:
            raise UserError(
                f"{place}: class {int(index)}, but {source} names {len(names)} classes "
                f"({min(names)} to {max(names)}). Add the name or correct the line."
            )
        name = str(int(index)) if names is None else names[int(index)]
        boxes.append(
            RawBox(f"line {count}", name, _corners(values[:4] if poses else values, place))
        )
    return boxes


def _corners(values: list[float], place: str) -> Corners:
    if len(values) < 4 or len(values) % 2:
        raise UserError(
            f"{place}: expected `class x y width height` or a polygon, "
            f"found {len(values) + 1} numbers. Correct the line."
        )
    if max(values) > _MAX_COORDINATE:
        raise UserError(
            f"{place}: {max(values):g} looks like pixels, but YOLO's coordinates run from 0 to 1. "
            "Divide them by the image's width and height."
        )
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
