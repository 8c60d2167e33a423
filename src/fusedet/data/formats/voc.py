"""Pascal VOC: an XML file for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from fusedet.data.files import IMAGE_SUFFIXES, FileIndex, read_text, split_named, written_path
from fusedet.data.formats.raw import (
    RawBox,
    RawData,
    RawImage,
    class_name,
    flag,
    labelled_size,
    number,
)
from fusedet.errors import UserError


def read(files: FileIndex) -> RawData | None:
    data = RawData("Pascal VOC")
    listed = _listed_splits(files)
    unlisted = 0
    for path in files.with_suffix(".xml"):
        root = parse(path)
        if root.tag != "annotation":
            continue
        split = files.split_of(path)
        if (splits := listed.get(path.parent.parent)) is not None:
            split = splits.get(path.stem)
            if split is None:
                unlisted += 1
                continue
        # The XML's own name comes first, because <filename> goes stale when files are renamed.
        written = root.findtext("filename") or ""
        image = files.image_beside(path) or files.find_image(written, path, split, exact=False)
        if image is None:
            data.missing_images.append(f"{path}: no image {written or path.stem}")
        else:
            data.images.append(annotated_image(root, path, image, split))
    if not (data.images or data.missing_images or unlisted):
        return None
    data.classes = sorted({box.name for image in data.images for box in image.boxes})
    if unlisted:
        data.notes.append(f"{unlisted} labelled images are in no list of ImageSets/Main: left out.")
    return data


def parse(path: Path) -> Element:
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise UserError(
            f"{path}: not valid XML ({error}). Correct the file or export it again."
        ) from error
    except DefusedXmlException as error:
        raise UserError(f"{path} declares XML entities. Write their text out.") from error


def annotated_image(root: Element, path: Path, image: Path, split: str | None) -> RawImage:
    boxes = []
    for count, element in enumerate(root.findall("object"), start=1):
        place = f"{path}, object {count}"
        name = class_name(element.findtext("name"), f"{place}, <name>")
        x0, y0, x1, y1 = (
            number(element.findtext(f"bndbox/{tag}"), f"{place}, <{tag}>")
            for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = flag(element.findtext("difficult"), f"{place}, <difficult>")
        boxes.append(RawBox(f"object {count}", name, (x0, y0, x1, y1), difficult=difficult))
    size = labelled_size(root.findtext("size/height"), root.findtext("size/width"), str(path))
    return RawImage(image, path, split, boxes, size)


def read_list(path: Path) -> list[str]:
    """The image stems in a file of ImageSets."""
    names = [written_path(line) for line in read_text(path).splitlines() if line.strip()]
    return [name.stem if name.suffix.lower() in IMAGE_SUFFIXES else name.name for name in names]


def _listed_folder(listing: Path) -> Path | None:
    sets = listing.parents[1] if listing.parent.name == "Main" else listing.parent
    return sets.parent if sets.name == "ImageSets" else None


def _listed_splits(files: FileIndex) -> dict[Path, dict[str, str]]:
    """For each folder with an ImageSets/Main, the split of every stem that is listed there."""
    lists: dict[Path, dict[str, Path]] = {}
    for path in files.with_suffix(".txt"):
        # Names such as car_train.txt are VOC's lists for classification.
        if (folder := _listed_folder(path)) and path.stem.isalpha():
            name = "trainval" if path.stem == "trainval" else split_named(path.stem)
            if name:
                lists.setdefault(folder, {})[name] = path
    listed: dict[Path, dict[str, str]] = {}
    for folder, paths in lists.items():
        training = paths.get("train") or paths.get("trainval")
        if training is None:
            listed[folder] = {path.stem: "train" for path in files.with_suffix(".xml")}
        # Later lists win, so that nothing held out is trained on.
        for split, source in (
            ("train", training),
            ("test", paths.get("test")),
            ("val", paths.get("val")),
        ):
            if source is not None:
                listed.setdefault(folder, {}).update(dict.fromkeys(read_list(source), split))
    return listed
