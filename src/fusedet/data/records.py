"""A data set's images and ground truth, independent of the label format."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fusedet.detection import GroundTruth

if TYPE_CHECKING:
    from fusedet.data.split_record import SplitRecord

SPLITS = ("train", "val", "test")
DIGEST_LENGTH = 16


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its ground truth. Sizes and boxes are in pixels, after EXIF rotation.

    Args:
        path: The image file.
        height: The image's height.
        width: The image's width.
        truth: Its boxes and labels.
        image_id: The data set's own id for it, if the format has ids.
        digest: A hash of the file's bytes. A benchmark's images are not read for one.
        thumbnail: A few grey pixels, by which alike images are found. Nor for this.
        bands: How many the file has, unless it is 8-bit grey or RGB.
        is_deep: Whether its values have over 8 bits, or a sign.
    """

    path: Path
    height: int
    width: int
    truth: GroundTruth
    image_id: int | str | None = None
    digest: str = ""
    thumbnail: bytes = field(default=b"", repr=False)
    bands: int = 0
    is_deep: bool = False

    def training_objects(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The non-crowd boxes, in fractions of the image, and their labels."""
        single = ~self.truth.crowd
        return self.truth.boxes[single] / ([self.width, self.height] * 2), self.truth.labels[single]


@dataclass
class DetectionData:
    """A validated data set: its classes, its splits and what was found while reading it.

    Args:
        format: The label format's name, such as "COCO".
        classes: The class names. A label is an index into them, in every split.
        splits: The records of each split that has images: "train", "val" or "test".
        category_ids: Per split, the data set's own id for each class name, if it has ids.
        notes: Messages about what was decided for the user.
        problems: Messages about what was skipped or repaired, each with its location.
        tally: The number of problems of each kind.
        unsplit: If it joins folders, the training images of each that has no validation split.
        groups: A number for each image's path, which it shares with its copies and its clip.
        leaked: The images that are of one group with an image that is or was trained on.
        gap: The frames of a clip that lie between its splits, and are not used.
        unlabelled: Further images to train on, whose boxes come from a teacher.
        record: The split of a run on this data, with those of the runs that it learns from.
    """

    format: str
    classes: list[str]
    splits: dict[str, list[Record]]
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    unsplit: list[list[Record]] | None = None
    groups: dict[Path, int] = field(default_factory=dict)
    leaked: set[Path] = field(default_factory=set)
    gap: list[Record] = field(default_factory=list)
    unlabelled: list[Record] = field(default_factory=list)
    record: "SplitRecord | None" = None

    @property
    def labelled_records(self) -> list[Record]:
        """Those of every split, and of the gap between them."""
        return [record for split in (*self.splits.values(), self.gap) for record in split]

    @property
    def truths(self) -> list[GroundTruth]:
        return [record.truth for split in self.splits.values() for record in split]

    @property
    def training_records(self) -> list[Record]:
        return [*self.splits.get("train", []), *self.unlabelled]

    def unsplit_folders(self) -> list[list[Record]]:
        """The training images of each folder that has no validation split."""
        if self.unsplit is not None:
            return self.unsplit
        return [self.splits["train"]] if self.splits.keys() & {"train", "val"} == {"train"} else []

    def digest(self, length: int = DIGEST_LENGTH) -> str:
        """Hash the images' file names, to identify the data set in any folder or split."""
        names = sorted(record.path.name for record in self.labelled_records)
        return hashlib.sha256(repr(names).encode(errors="replace")).hexdigest()[:length]


def short_names(records: Sequence[Record]) -> list[str]:
    """Each file's name, with as many of its folders as tell it from the others of that name."""
    paths = {record.path for record in records}
    names: dict[Path, str] = {}
    depth = 0
    while paths:
        depth += 1
        tails = {path: Path(*path.parts[-depth:]).as_posix() for path in paths}
        counts = Counter(tails.values())
        names |= {path: tail for path, tail in tails.items() if counts[tail] == 1}
        paths -= names.keys()
    return [names[record.path] for record in records]
