"""Indexing a data folder, matching labels to images, and inferring splits from paths."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from fusedet.data.records import SPLITS
from fusedet.errors import UserError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
    ".jp2", ".heic", ".heif", ".avif",
)  # fmt: skip

DRAWN_FOLDER = "drawn"

# What predict, eval and ab leave beside their log.
_OTHER_REPORTS = ({DRAWN_FOLDER}, {"metrics.json", "confusion_matrix.png"}, {"ab.json", "ab.png"})
_SPLIT_WORD = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:set|data|images|imgs|labels)?")


def split_named(*names: str) -> str | None:
    """The split in the first of `names` that names just one, like `ValidSet` or `x_train2017`."""
    for name in names:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        splits = {match[1] for word in words if (match := _SPLIT_WORD.fullmatch(word.lower()))}
        if len(splits) == 1:
            return splits.pop()
    return None


def written_path(text: str) -> PurePosixPath:
    """Parse a path from a label file, which may have been written on Windows."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def shared_tail(a: Path | PurePosixPath, b: Path | PurePosixPath) -> int:
    """The number of trailing components that two paths share."""
    return _shared_start(a.parts[::-1], b.parts[::-1])


def _shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class FileIndex:
    """An index of the non-hidden files below a folder, by suffix and by image name.

    Given `only`, it holds just those files and folders, and infers no splits from their names.
    """

    def __init__(self, root: Path, only: Sequence[Path] | None = None) -> None:
        self.root, self.is_one_split = root, only is not None
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        found = (
            _walk(place, frozenset()) if place.is_dir() else [place]
            for place in ([root] if only is None else only)
        )
        for path in dict.fromkeys(itertools.chain.from_iterable(found)):
            self._by_suffix[path.suffix.lower()].append(path)
        self.images = self.with_suffix(*IMAGE_SUFFIXES)
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._images_by_stem[folded(image.stem)].append(image)

    def __iter__(self) -> Iterator[Path]:
        return itertools.chain.from_iterable(self._by_suffix.values())

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, []))

    def split_of(self, path: Path) -> str | None:
        """The split that a file's folders name."""
        if self.is_one_split:
            return None
        return split_named(*reversed(path.parent.relative_to(self.root).parts))

    def image_beside(self, label: Path) -> Path | None:
        """The image that a label file is named after."""
        return self.find_image(f"{label.stem}.jpg", label, self.split_of(label), exact=False)

    def find_image(
        self, written: str, label: Path, split: str | None, exact: bool = True
    ) -> Path | None:
        """Find the image that a label file refers to as `written`.

        Written paths are often stale, so only the name has to match. Among images of one name the
        written folders decide, then the split, then the folders shared with the label file.
        """
        wanted = written_path(written)
        candidates = self._images_by_stem.get(folded(wanted.stem), [])
        # An image in another split's folder than the path says is only a namesake.
        if place := split_named(*wanted.parent.parts[:-3:-1]) if exact else split:
            candidates = [c for c in candidates if self.split_of(c) in (place, split, None)]
        if len(candidates) <= 1:
            return next(iter(candidates), None)

        def closeness(image: Path) -> tuple[int, ...]:
            return (
                shared_tail(image.parent, wanted.parent),
                self.split_of(image) == split,
                _shared_start(image.parent.parts, label.parent.parts),
                shared_tail(image.parent, label.parent),
                exact and image.name == wanted.name,
                image.stem == wanted.stem,
                "images" in image.parent.name.lower(),
            )

        best, second = sorted(candidates, key=closeness, reverse=True)[:2]
        if closeness(best) == closeness(second):
            raise UserError(
                f"{label} could describe {best} or {second}. Rename or remove one of the two."
            )
        return best


def folded(name: str) -> str:
    """Normalise a name's case and Unicode form. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).lower()


def _is_report(names: set[str]) -> bool:
    """Whether a folder with these entries is the output of a fusedet command.

    Its pictures are not data, and check-data's copy of the labels would hide later corrections.
    """
    checked = ({f"{split}.coco.json", f"{split}.png"} for split in SPLITS)
    return "log.txt" in names and any(files <= names for files in (*checked, *_OTHER_REPORTS))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterable[Path]:
    real = folder.resolve()
    if real in ancestors:  # a loop of links
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}. Check it.") from error
    if ancestors and _is_report({entry.name for entry in entries}):
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), ancestors | {real})
        elif entry.is_file():  # Reading a pipe would wait for ever.
            yield Path(entry.path)
