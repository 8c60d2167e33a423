"""Comparing the paths in label files with those on disk, which tools and systems spell apart."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from fusedet.data.formats.text_files import UNDECODED

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
    ".jp2", ".heic", ".heif", ".avif",
)  # fmt: skip

# What Label Studio puts in front of a file's name: eight hex digits, or a whole UUID.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?(-|__)")


def written_path(text: str) -> PurePosixPath:
    """Parse a path from a label file, which may have been written on Windows."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def address_path(address: str) -> PurePosixPath:
    """The path in a URL. A local file's is in its query, and a signed one has a query after it."""
    path = address.split("?d=")[-1].partition("?")[0]
    return written_path(unquote(path, errors="surrogateescape"))  # as Python lists such a name


def folded(name: str) -> str:
    """Normalise a name's case and Unicode form. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).lower()


def bare(name: str) -> str:
    """A name without its image suffix, if it has one."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def cleaned(stem: str) -> str:
    """A name's letters and digits, which is what survives a tool's cleaning or encoding."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", unquote(stem).lower()))
    # Numbers stay apart, so that 1_11 is not 11_1.
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(rf"(?:[^\w{UNDECODED}]|_)+", " ", letters))


def without_prefix(stem: str) -> str:
    return _UPLOAD_PREFIX.sub("", stem)


def shared_tail(a: Path | PurePosixPath, b: Path | PurePosixPath) -> int:
    """The number of trailing components that two paths share."""
    return shared_start(a.parts[::-1], b.parts[::-1])


def shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
