"""Validating raw labels against their images, and converting them to records."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusedet.data.formats.raw import RawBox, RawData, RawImage, brief
from fusedet.data.images import ImageInfo, MissingDecoderError, inspect_image
from fusedet.data.limits import LimitError, check_box_count
from fusedet.data.reading.ambiguity import check_conventions
from fusedet.data.reading.selection import EVERYTHING, Selection
from fusedet.data.records import SPLITS, DetectionData, Record
from fusedet.detection import GroundTruth
from fusedet.errors import UserError

log = logging.getLogger(__name__)

# Resizing rounds each side, which moves the aspect ratio a little.
_ASPECT_TOLERANCE = 0.02
# Boxes this far outside are clipped without a word: tools differ by one in where pixels start.
_EDGE_TOLERANCE = 1.5
_STRICT_LISTED = 10


_MISSING, _UNDECODABLE, _MISLABELLED, _NO_AREA, _UNNAMED, _EMPTIED, _LEFT_OUT = SKIPPED = (
    "labels without an image", "undecodable images", "mislabelled images", "boxes without area",
    "boxes without a class", "images without a usable box", "parts left out",
)  # fmt: skip
_CLIPPED, _SCALED, _LEAKED = "boxes clipped", "images with scaled boxes", "splits that overlap"
_BACKWARDS, _REPEATED = "boxes drawn backwards", "repeated labels"
_PAGED = "images with further pages"

Problems = list[tuple[str, str]]
"""The (kind, message) of each problem with the labels."""


def checked_data(
    raw: RawData,
    open_images: bool = True,
    selection: Selection = EVERYTHING,
    keep_emptied: bool = False,
) -> DetectionData:
    """Validate labels against their images, skipping and listing the unusable ones.

    Without `open_images`, the labels are a benchmark's: their sizes and repeated boxes stand.
    Then, and with `keep_emptied`, an image stays even if none of its labels does.
    """
    for image in raw.images:
        check_box_count(image.label_file, image.path.name, len(image.boxes))
    keep_emptied |= not open_images
    _leave_out_other_shapes(raw, keep_emptied)
    selection.apply(raw, keep_emptied_images=not raw.labels_whole_images)
    problems: Problems = [(_MISSING, f"{message}. Skipped.") for message in raw.missing_images]
    if open_images:
        _drop_repeats(raw, problems)
    labels = {name: label for label, name in enumerate(raw.classes)}
    splits: dict[str, dict[Path, Record]] = {split: {} for split in SPLITS}
    labelled = list(zip(raw.images, _image_infos(raw.images, open_images), strict=True))
    check_conventions((image, info) for image, info in labelled if isinstance(info, ImageInfo))
    for image, info in labelled:
        records = splits[image.split or "train"]
        if isinstance(info, UserError):
            problems.append((_UNDECODABLE, f"{info} Skipped."))
            continue
        try:
            if image.path in records:
                raise UserError(f"{image.label_file} labels {image.path} a second time.")
            truth = _checked_truth(image, info, labels, problems)
        except UserError as error:
            problems.append((_MISLABELLED, f"{error} Skipped."))
            continue
        if len(truth.labels) or keep_emptied or not (image.boxes or image.unnamed):
            records[image.path] = Record(
                image.path,
                info.height,
                info.width,
                truth,
                image.image_id,
                info.digest,
                info.thumbnail,
                info.bands,
                info.is_deep,
            )
            if info.pages > 1:
                message = f"{image.path} has {info.pages} pages or frames. Only the first is used."
                problems.append((_PAGED, f"{message} Save the others as files of their own."))
        else:  # As background it would teach the model to miss its objects.
            problems.append((_EMPTIED, f"{image.path} has no usable box left. Skipped."))

    if leaked := splits["train"].keys() & (splits["val"].keys() | splits["test"].keys()):
        message = f"{len(leaked)} images, such as {min(leaked)}, are both trained on and held out."
        problems.insert(0, (_LEAKED, message))
    filled = {split: list(records.values()) for split, records in splits.items() if records}
    messages, tally = [message for _, message in problems], Counter(kind for kind, _ in problems)
    data = DetectionData(
        raw.format, raw.classes, filled, raw.category_ids, raw.notes, messages, tally
    )
    skipped = [message.removesuffix(" Skipped.") for kind, message in problems if kind in SKIPPED]
    _refuse_mostly_unusable(raw, data, skipped)
    report_left_out(data, raw.left_out, selection)
    if selection.strict and skipped:
        listed = "\n".join(skipped[:_STRICT_LISTED])
        raise UserError(
            f"data.strict=true, and {len(skipped)} labels cannot be used:\n{listed}\nMend them, "
            "or set data.strict=false to skip them. `fusedet check-data` then lists all."
        )
    return data


def report_left_out(data: DetectionData, messages: Sequence[str], selection: Selection) -> None:
    """Put the labelled images that are not used first among the problems."""
    if messages and selection.strict:
        listed = " ".join(messages[:_STRICT_LISTED])
        raise UserError(f"data.strict=true, and {listed} Set data.strict=false to do without them.")
    data.problems[:0] = messages
    data.tally.update([_LEFT_OUT] * len(messages))


def _leave_out_other_shapes(raw: RawData, keep_emptied: bool) -> None:
    kinds = Counter(kind for image in raw.images for kind in image.other_shapes)
    raw.notes += [
        f"{count} shapes of the type {brief(kind)} give no box, so they are left out."
        for kind, count in kinds.items()
    ]
    only = [image.path for image in raw.images if image.other_shapes and not image.boxes]
    if only and not keep_emptied:
        raw.images = [image for image in raw.images if image.boxes or not image.other_shapes]
        raw.notes.append(f"So are {len(only)} images with only such shapes, such as {min(only)}.")


def _drop_repeats(raw: RawData, problems: Problems) -> None:
    """Keep one of equal boxes, since only one can be detected, and one of equal images."""
    images: dict[object, RawImage] = {}
    for image in raw.images:
        boxes: dict[object, RawBox] = {}
        for box in image.boxes:
            if (first := boxes.setdefault((box.name, box.corners, box.crowd), box)) is not box:
                message = f"{image.label_file}, {box.place} repeats {first.place}. Dropped."
                problems.append((_REPEATED, message))
        image.boxes = list(boxes.values())
        key = (image.path, image.split or "train", frozenset(boxes))
        if images.setdefault(key, image) is not image:
            message = f"{image.label_file} repeats the labels of {image.path}. Dropped."
            problems.append((_REPEATED, message))
    raw.images = list(images.values())


def _refuse_mostly_unusable(raw: RawData, data: DetectionData, skipped: Sequence[str]) -> None:
    usable = [record for records in data.splits.values() for record in records]
    all_images = len(raw.images) + len(raw.missing_images)
    all_boxes = sum(len(image.boxes) + len(image.unnamed) for image in raw.images)
    for what, kept, total in (
        ("images", len(usable), all_images),
        ("boxes", sum(len(record.truth.labels) for record in usable), all_boxes),
    ):
        if kept < total / 2:
            raise UserError(
                f"{total - kept} of {total} labelled {what} cannot be used. Check that the labels "
                f"belong to these images. The first problem: {skipped[0]}"
            )


def truth_of(boxes: Sequence[RawBox], labels: dict[str, int]) -> GroundTruth:
    """Convert raw boxes to `GroundTruth` arrays, without scaling or clipping them."""
    corners = np.array([box.corners for box in boxes], dtype=np.float64).reshape(-1, 4)
    stated = np.array([box.area or np.nan for box in boxes], dtype=np.float64)
    return GroundTruth(
        corners,
        np.array([labels[box.name] for box in boxes], dtype=np.int64),
        np.where(np.isnan(stated), (corners[:, 2:] - corners[:, :2]).prod(axis=1), stated),
        np.array([box.crowd for box in boxes], dtype=bool),
        np.array([box.difficult for box in boxes], dtype=bool),
    )


def unlabelled_records(paths: Sequence[Path]) -> list[Record]:
    """A record without boxes for each image that can be read."""
    records, nothing = [], truth_of([], {})
    infos = _image_infos([RawImage(path, path, None) for path in paths], open_images=True)
    for path, info in zip(paths, infos, strict=True):
        if isinstance(info, UserError):
            log.warning("  %s Skipped.", info)
        else:
            size = info.height, info.width
            records.append(Record(path, *size, nothing, None, info.digest, info.thumbnail))
    return records


def _image_infos(images: Sequence[RawImage], open_images: bool) -> list[ImageInfo | UserError]:
    def info_of(image: RawImage) -> ImageInfo | UserError:
        if not open_images and image.labelled_size:
            return ImageInfo(round(image.labelled_size[0]), round(image.labelled_size[1]))
        try:
            return inspect_image(image.path)
        except (LimitError, MissingDecoderError):
            raise
        except UserError as error:
            return error

    with ThreadPoolExecutor() as pool:
        return list(pool.map(info_of, images))


def _checked_truth(
    image: RawImage, info: ImageInfo, labels: dict[str, int], problems: Problems
) -> GroundTruth:
    for place in image.unnamed:
        problems.append((_UNNAMED, f"{image.label_file}, {place}: the box has no class. Skipped."))
    truth = truth_of(image.boxes, labels)
    written, area_scale = _in_upright_pixels(truth.boxes, image, info, problems)
    corners = np.sort(written.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    clipped = corners.clip(0, [info.width, info.height] * 2)
    usable = (clipped[:, 2:] - clipped[:, :2]).min(axis=1) > 0
    pokes_out = np.abs(clipped - corners).max(axis=1, initial=0) > _EDGE_TOLERANCE
    for index in np.flatnonzero(~usable | pokes_out | (written != corners).any(axis=1)):
        x0, y0, x1, y1 = written[index]
        if not usable[index]:
            kind, verdict = _NO_AREA, "has no area inside the image. Skipped."
        elif pokes_out[index]:
            kind, verdict = _CLIPPED, "pokes out of the image. Clipped."
        else:
            kind, verdict = _BACKWARDS, "ends before it starts. Its ends were swapped."
        message = (
            f"{image.label_file}, {image.boxes[index].place}: the box from ({x0:.0f}, {y0:.0f}) "
            f"to ({x1:.0f}, {y1:.0f}) {verdict}"
        )
        problems.append((kind, message))
    truth = truth._replace(boxes=clipped, areas=np.abs(truth.areas) * area_scale)
    return GroundTruth(*(column[usable] for column in truth))


def _in_upright_pixels(
    corners: NDArray[Any], image: RawImage, info: ImageInfo, problems: Problems
) -> tuple[NDArray[Any], float]:
    """Convert boxes to the upright image's pixels. Also returns their areas' scale factor."""
    upright = (info.height, info.width)
    if image.relative:
        return corners * ([info.width, info.height] * 2), info.width * info.height
    if image.labelled_size is None or image.labelled_size == upright:
        return corners, 1
    if info.sideways and image.labelled_size == upright[::-1]:
        # The labelling tool ignored the EXIF rotation.
        corners = corners[:, [1, 0, 3, 2]]
        if info.orientation in (6, 7):
            corners[:, [0, 2]] = info.width - corners[:, [2, 0]]
        if info.orientation in (7, 8):
            corners[:, [1, 3]] = info.height - corners[:, [3, 1]]
        return corners, 1
    height, width = image.labelled_size
    mismatch = (
        f"{image.label_file} gives {image.path.name} as {width:g}x{height:g}, "
        f"but it is {info.width}x{info.height}."
    )
    across, down = info.width / width, info.height / height
    if not math.isclose(across, down, rel_tol=_ASPECT_TOLERANCE):
        raise UserError(f"{mismatch} Correct the size or label it again.")
    problems.append((_SCALED, f"{mismatch} Its boxes were scaled to fit."))
    return corners * ([across, down] * 2), across * down
