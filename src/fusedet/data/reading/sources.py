"""Listing the input images of `fusedet predict`, and naming its output pictures."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fusedet.data import DetectionData
from fusedet.data.coco_export import image_ids
from fusedet.data.reading.files import FileIndex
from fusedet.data.reading.image_names import IMAGE_SUFFIXES, folded
from fusedet.errors import UserError

log = logging.getLogger(__name__)

# A file name may have 255 bytes, and the stem still gets a number and two suffixes.
_MAX_STEM_BYTES = 220


class Source(NamedTuple):
    path: Path
    image_id: int | str
    file_name: str


def find_sources(source: Path) -> list[Source]:
    """List one image file, or the images below a folder sorted by path."""
    if source.is_file():
        return [Source(source, 1, source.name)]
    if not source.is_dir():
        raise UserError(f"source: {source} is not a file or a folder. Check the path.")
    files = FileIndex(source)
    paths = files.images
    if not paths:
        raise UserError(
            f"source: {source} holds no images. Name a folder with {', '.join(IMAGE_SUFFIXES)}."
        )
    others = Counter(path.suffix.lower() or "no suffix" for path in set(files) - set(paths))
    if others:
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(others.items()))
        log.info("Left out, as not in an image format that fusedet reads: %s.", kinds)
    return [
        Source(path, image_id, path.relative_to(source).as_posix())
        for image_id, path in enumerate(paths, start=1)
    ]


def split_sources(data: DetectionData, split: str) -> list[Source]:
    """List a split's images with their COCO ids, named relative to their common folder."""
    paths = [Path(os.path.normpath(record.path.absolute())) for record in data.splits[split]]
    root = os.path.commonpath([path.parent for path in paths])
    return [
        Source(record.path, image_id, path.relative_to(root).as_posix())
        for record, path, image_id in zip(
            data.splits[split], paths, image_ids(data, split), strict=True
        )
    ]


def picture_names(sources: Sequence[Source]) -> list[str]:
    """A unique .jpg name for each source, numbered on a clash, even one that differs in case."""
    files = [PurePosixPath(source.file_name) for source in sources]
    taken = {folded(str(folder)) for file in files for folder in file.parents}
    names = []
    for file in files:
        stem = file.stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        numbers = itertools.chain([""], (f"_{count}" for count in itertools.count(2)))
        candidates = (str(file.parent / f"{stem}{number}.jpg") for number in numbers)
        names.append(next(name for name in candidates if folded(name) not in taken))
        taken.add(folded(names[-1]))
    return names
