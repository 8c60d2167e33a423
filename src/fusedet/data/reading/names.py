"""What the names of files and folders say: which image is meant, and which split."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from fusedet.data.formats.parsing import UNDECODED
from fusedet.errors import UserError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
    ".jp2", ".heic", ".heif", ".avif",
)  # fmt: skip

# What Label Studio puts in front of a file's name: eight hex digits, or a whole UUID.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?(-|__)")

_SPLIT_WORD = re.compile(r"e?(val)(?:id|idation|uation)?|(train|test)(?:ing)?")
_JOINED_FILLER = re.compile(r"(?<=...)(set|data|images|imgs|labels)$")
# Words that say nothing about a folder's subject.
_FILLERS = {
    "set", "data", "dataset", "split", "list", "image", "images", "img", "imgs", "label", "labels",
    "annotation", "annotations", "instances", "obj", "coco", "voc", "yolo", "v",
}  # fmt: skip
# These mean a split only beside `train`.
_OTHER_NAMES = {"dev": "val", "holdout": "val", "heldout": "val"}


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


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _parsed(name: str) -> tuple[str | None, set[str]]:
    """The split that a name mentions, if it is just one, and its words about anything else."""
    splits, subject = set(), set()
    for word in words_of(name):
        if match := _SPLIT_WORD.fullmatch(_JOINED_FILLER.sub("", word)):
            splits.add(match[1] or match[2])
        elif word not in _FILLERS:
            subject.add(word)
    return splits.pop() if len(splits) == 1 else _OTHER_NAMES.get(cleaned(name)), subject


def split_named(*names: str) -> str | None:
    """The split in the first of `names` that mentions just one, like `ValidSet` or `crash_test`."""
    return next((split for split, _ in map(_parsed, names) if split), None)


def plain_split(*names: str) -> str | None:
    """The split in the first of `names` that says nothing else, like `val2017` or `test_images`."""
    return next((split for split, subject in map(_parsed, names) if split and not subject), None)


def paired_splits(names: Collection[str]) -> dict[str, str]:
    """The split of each name that has a counterpart among `names`.

    `pets_val` has one in `pets_train` or in `train`, but `test_tubes` has none in `train_station`.
    """
    parsed = {name: _parsed(name) for name in names}
    splits_about: dict[frozenset[str], set[str]] = defaultdict(set)
    for split, subject in parsed.values():
        splits_about[frozenset(subject)].update(filter(None, [split]))
    plain = splits_about[frozenset()]
    return {
        name: split
        for name, (split, subject) in parsed.items()
        if split
        and (
            len(splits_about[frozenset(subject)]) > 1
            or any(other != split and "train" in (split, other) for other in plain)
        )
    }


def check_splits(places: Mapping[str, str]) -> None:
    """Raise if a label file gives a split an unknown name. `places` says where each name stands."""
    for name, place in places.items():
        # Beside a validation split, a hold-out may be meant as the test split.
        doubtful = cleaned(name) in _OTHER_NAMES and "val" in map(plain_split, places)
        if doubtful or not (split_named(name) or cleaned(name) == "trainval"):
            raise UserError(
                f"{place}: the split {name!r} is none of train, val and test. Write one of them."
            )
