"""Listing the images and videos to predict on, and naming their drawn copies."""

import functools
import glob
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fusedet.data import DetectionData
from fusedet.data.coco_json import image_ids
from fusedet.data.images import count_pages
from fusedet.data.reading.file_index import FileIndex, is_report
from fusedet.data.reading.names import IMAGE_SUFFIXES, folded
from fusedet.errors import UserError

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = (
    ".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts",
    ".wmv", ".flv", ".3gp", ".ogv", ".h264", ".hevc", ".mjpeg",
)  # fmt: skip

# A file name may have 255 bytes, and the stem still gets a number and two suffixes.
_MAX_STEM_BYTES = 220


class Source(NamedTuple):
    path: Path
    image_id: int | str
    file_name: str
    page: int | None = None
    """It counts from 1, in a file of several pages or frames."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_address(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"[A-Za-z][A-Za-z\d+.-]+://", source))


def is_camera(source: object) -> bool:
    """Whether it is a camera's number or device. A file or folder of such a name goes first."""
    if isinstance(source, str) and re.fullmatch(r"[0-9]{1,3}", source):
        return not os.path.lexists(source)
    return isinstance(source, int) or bool(re.match(r"/dev/(video\d|v4l/)", str(source)))


def is_glob(path: Path) -> bool:
    """Whether a path is a pattern. One that exists is not, whatever brackets it has."""
    return bool(re.search(r"[*?[]", str(path))) and not os.path.lexists(path)


def find_sources(source: Path, key: str = "source", videos: bool = False) -> list[Source]:
    """List one file, or the images below a folder or matching a glob, sorted by path.

    With `videos`, a glob gives those too, and so does a folder without images. Errors name `key`.
    """
    if pattern := is_glob(source):
        root, files = _matches(source)
    elif source.is_file():
        return [Source(source, 1, source.name)]
    elif source.is_dir():
        root, files = source, set(FileIndex(source))
    else:
        raise UserError(f"{key}: {source} is not a file or a folder. Check the path.")
    paths = {path for path in files if path.suffix.lower() in IMAGE_SUFFIXES}
    if videos and (pattern or not paths):
        paths |= set(filter(is_video, files))
    if not paths:
        cause = (
            "matches no images. Check the pattern" if pattern else "holds no images. Name a folder"
        )
        raise UserError(f"{key}: {source} {cause} with {', '.join(IMAGE_SUFFIXES)}.")
    if others := Counter(path.suffix.lower() or "no suffix" for path in files - paths):
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(others.items()))
        log.info("Left out, as not in an image format that fusedet reads: %s.", kinds)
    if videos and any(map(is_video, files - paths)):
        log.info("For the videos too, write 'source=%s'.", source / "**")
    return [
        Source(path, image_id, path.relative_to(root).as_posix())
        for image_id, path in enumerate(sorted(paths), start=1)
    ]


def with_pages(files: Sequence[Source]) -> list[Source]:
    """The sources with one for each page of a TIFF file or frame of an animation, renumbered."""
    sources: list[Source] = []
    for file in files:
        count = 1 if is_video(file.path) else count_pages(file.path)
        for page in range(1, count + 1) if count > 1 else [None]:
            sources.append(file._replace(image_id=len(sources) + 1, page=page))
    return sources


def _matches(pattern: Path) -> tuple[Path, set[Path]]:
    """The folder that a glob starts in, and the files that it matches, but for fusedet's output."""
    root = next(folder for folder in pattern.parents if os.path.isdir(folder))  # noqa: PTH112
    rest = pattern.relative_to(root)
    if ".." in rest.parts:
        raise UserError(f"{pattern} has .. after a wildcard or a missing folder. Write it without.")

    @functools.cache
    def is_output(folder: Path) -> bool:
        if folder == root:
            return False
        return is_output(folder.parent) or is_report({path.name for path in folder.iterdir()})

    # Unlike Path's, this glob leaves out hidden files.
    found = [root / name for name in glob.glob(str(rest), root_dir=root, recursive=True)]  # noqa: PTH207
    return root, {path for path in found if path.is_file() and not is_output(path.parent)}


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


def picture_names(sources: Sequence[Source], suffix: str = ".jpg") -> list[str]:
    """A unique name for each source, numbered on a clash, even one that differs in case."""
    files = [PurePosixPath(source.file_name) for source in sources]
    taken = {folded(str(folder)) for file in files for folder in file.parents}
    names = []
    for file, source in zip(files, sources, strict=True):
        stem = file.stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem += f"_{source.page:04}" if source.page else ""
        numbers = itertools.chain([""], (f"_{count}" for count in itertools.count(2)))
        candidates = (str(file.parent / f"{stem}{number}{suffix}") for number in numbers)
        names.append(next(name for name in candidates if folded(name) not in taken))
        taken.add(folded(names[-1]))
    return names
