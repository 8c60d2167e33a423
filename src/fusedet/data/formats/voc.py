"""Reading Pascal VOC labels: an XML file for each image."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from fusedet.data.formats.parsing import line_of, parse_xml, read_text
from fusedet.data.formats.raw import (
    RawData,
    RawImage,
    flag,
    labelled_size,
    number,
    overlap_notes,
    turned,
)
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import bare, folded, written_path

_PRECEDENCE = ("val", "test", "train")


def read(files: FileIndex) -> RawData | None:
    data = RawData("Pascal VOC")
    listed = _listed_splits(files, data.notes)
    unlisted = []
    for path in files.with_suffix(".xml"):
        root = parse_xml(path)
        if root.tag != "annotation":
            continue
        split = files.split_of(path)
        if folder := next((parent for parent in path.parents if parent in listed), None):
            # CVAT keeps the images' subfolders, below Annotations and in the lists.
            within = Path(*path.relative_to(folder).parts[1:-1], path.stem).as_posix()
            split = listed[folder].get(folded(within)) or listed[folder].get(folded(path.stem))
            if split is None:
                unlisted.append(path)
                data.omitted.update(files.closest_images(f"{path.stem}.*", path, None))
                continue
        # The XML's own name comes first, because <filename> goes stale when files are renamed.
        written = root.findtext("filename") or ""
        image = files.image_beside(path, written) or files.find_image(
            written, path, split, exact=False
        )
        if image is None:
            data.missing_images.append(f"{path}: no image {written or path.stem}")
        else:
            data.images.append(annotated_image(root, path, image, split))
    if not (data.images or data.missing_images or unlisted):
        return None
    data.classes = sorted(data.used_classes())
    if unlisted:
        data.left_out.append(
            f"{len(unlisted)} labelled images, such as that of {unlisted[0]}, are left out, "
            "because no list in ImageSets names them."
        )
    return data


def annotated_image(root: Element, path: Path, image: Path, split: str | None) -> RawImage:
    """Parse the boxes and image size of the annotation `root`, read from `path`."""
    size = labelled_size(root.findtext("size/height"), root.findtext("size/width"), str(path))
    labelled = RawImage(image, path, split, labelled_size=size)
    for count, element in enumerate(root.findall("object"), start=1):
        within = f"{line_of(element)}, object {count}"
        place = f"{path}, {within}"
        x0, y0, x1, y1 = (
            number(element.findtext(f"bndbox/{tag}"), f"{place}, <{tag}>")
            for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT's
        corners = turned((x0, y0, x1, y1), number(rotation or 0, f"{place}, rotation"))
        difficult = flag(element.findtext("difficult"), f"{place}, <difficult>")
        labelled.add_box(within, element.findtext("name"), corners, difficult)
    return labelled


def read_list(path: Path) -> list[str]:
    """Read the image names in an ImageSets list, without their suffixes."""
    return [bare(str(written_path(line))) for line in read_text(path).splitlines() if line.strip()]


def _listed_folder(listing: Path) -> Path | None:
    sets = listing.parents[1] if listing.parent.name == "Main" else listing.parent
    return sets.parent if sets.name == "ImageSets" else None


def _listed_splits(files: FileIndex, notes: list[str]) -> dict[Path, dict[str, str]]:
    """For each folder with an ImageSets/Main, the split of every image that is listed there."""
    lists: dict[Path, dict[str, Path]] = {}
    for path in files.with_suffix(".txt"):
        # Names such as car_train.txt are VOC's lists for classification.
        if (folder := _listed_folder(path)) and path.stem.isalpha():
            name = "trainval" if path.stem == "trainval" else files.split_in(path.stem)
            if name:
                lists.setdefault(folder, {})[name] = path
    stems: dict[Path, set[str]] = defaultdict(set)
    for path in files.with_suffix(".xml") if lists else ():
        for folder in filter(lists.__contains__, path.parents):
            stems[folder].add(folded(path.stem))
    listed: dict[Path, dict[str, str]] = {}
    for folder, paths in lists.items():
        names = {split: set(map(folded, read_list(path))) for split, path in paths.items()}
        # Earlier lists win, so that nothing held out is trained on.
        notes += overlap_notes({split: names.get(split, set()) for split in _PRECEDENCE})
        if "train" not in names:
            names["train"] = names.get("trainval", stems[folder])
        entries = [(name, split) for split in _PRECEDENCE[::-1] for name in names.get(split, ())]
        # A list's folders may be stale, so the bare name counts too.
        listed[folder] = {name.rpartition("/")[2]: split for name, split in entries} | dict(entries)
    return listed
