"""Size limits for images and label files. Each is far above what labelling tools export."""

from pathlib import Path

from fusedet.errors import UserError

MAX_PIXELS = 2**28
MAX_IMAGE_BYTES = 4 * 10**9
MAX_BOXES_PER_IMAGE = 20_000
# One JSON file holds a whole split: COCO's is 0.45 GB.
MAX_JSON_BYTES = 2 * 10**9
MAX_TEXT_BYTES = 250 * 10**6
MAX_UNPACKED_BYTES, MAX_ZIP_ENTRIES = 100 * 10**9, 10**6
# Images hardly shrink in a zip file. One that unpacks to little may shrink by any factor.
MAX_ZIP_RATIO, SMALL_ZIP_BYTES = 100, 10**9


class LimitError(UserError):
    """An input exceeds a size limit. Unlike a damaged image, it is never skipped."""


def too_many_pixels(path: object) -> LimitError:
    return LimitError(
        f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."
    )


def too_many_bytes(path: object) -> LimitError:
    return LimitError(
        f"{path} has more than {MAX_IMAGE_BYTES / 1e9:.0f} GB of values in all of its bands. "
        "Save only the bands that you need, or cut it into tiles."
    )


def check_box_count(label_file: Path, image: Path | str, count: int) -> None:
    if count > MAX_BOXES_PER_IMAGE:
        raise LimitError(
            f"{label_file} gives {image} more than {MAX_BOXES_PER_IMAGE:,} boxes. "
            "Cut the image into tiles."
        )


def check_unpacked_size(path: Path, size: int, entries: int) -> None:
    limit = min(max(MAX_ZIP_RATIO * path.stat().st_size, SMALL_ZIP_BYTES), MAX_UNPACKED_BYTES)
    if size > limit or entries > MAX_ZIP_ENTRIES:
        raise LimitError(
            f"{path} would unpack to {size / 1e6:,.0f} MB in {entries:,} files, and the limit for "
            f"it is {limit / 1e6:,.0f} MB in {MAX_ZIP_ENTRIES:,}. If you trust it, unpack it "
            "yourself and give the folder."
        )


def check_file_size(path: Path) -> None:
    size = path.stat().st_size
    limit = MAX_JSON_BYTES if path.suffix.lower() in (".json", ".jsonl") else MAX_TEXT_BYTES
    if size > limit:
        raise LimitError(
            f"{path} has {size / 1e6:,.0f} MB, and the limit for such a label file is "
            f"{limit / 1e6:,.0f}. Split it, or move it out of the data's folder."
        )
