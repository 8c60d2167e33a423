"""Indexing a data folder, matching labels to images, and inferring splits from paths."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from fusedet.data.images import is_single_channel
from fusedet.data.reading.names import (
    IMAGE_SUFFIXES,
    address_path,
    bare,
    cleaned,
    folded,
    paired_splits,
    plain_split,
    shared_start,
    shared_tail,
    split_named,
    without_prefix,
    written_path,
)
from fusedet.data.records import SPLITS
from fusedet.errors import UserError

DRAWN_FOLDER = "drawn"

# What predict, eval, ab and audit leave beside their log.
_OTHER_REPORTS = (
    {DRAWN_FOLDER},
    {"images.json", "predictions.json"},
    {"frames.jsonl"},
    {"metrics.json", "confusion_matrix.png"},
    {"ab.json", "ab.png"},
    {"audit.json"},
)
_ULTRALYTICS_RUN = re.compile(
    r"/runs/(detect|segment|pose|obb|classify|(train|val|test|predict)(-\w+)?/exp\d*)/"
)
_MASK_FOLDER = re.compile(r"mask|^seg(mentation|s?$|_)|panoptic|pixelmaps|trimap|depth", re.I)


class FileIndex:
    """An index of the non-hidden files below a folder, by suffix and by image name.

    Given `only`, it holds just those files and folders, and infers no splits from their names.
    """

    def __init__(self, root: Path, only: Sequence[Path] | None = None) -> None:
        self.root, self.is_one_split = root, only is not None
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        found = (
            filter(self._holds, _walk(place, frozenset())) if place.is_dir() else [place]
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

    def split_in(self, *names: str) -> str | None:
        """The split in the first of `names` that has one, where these are meant as splits."""
        return split_named(*names)

    def splits_among(self, names: Collection[str]) -> dict[str, str]:
        """The split of each of these neighbours whose name stands for one."""
        plain = {name: split for name in names if (split := plain_split(name))}
        return plain | paired_splits(names)

    def split_of(self, path: Path) -> str | None:
        """The split that a file's folders name."""
        return None if self.is_one_split else self._folder_splits.get(path.parent)

    def splits_of(self, labels: Collection[Path]) -> dict[Path, str | None]:
        """The split of each file that labels many images, by its name or else its folders."""
        if self.is_one_split:
            return dict.fromkeys(labels)
        named = self.splits_among({path.stem for path in labels})
        return {
            path: named.get(path.stem)
            or self.split_of(path)
            or (self.split_in(path.stem) if len(labels) > 1 else None)
            for path in labels
        }

    def image_beside(self, label: Path, written: str = "") -> Path | None:
        """The image that a label file is named after. `written` is its name inside that file."""
        name = label.stem + (written_path(written).suffix or ".*")
        return self.find_image(name, label, self.split_of(label), exact=False)

    def find_image(
        self, written: str, label: Path, split: str | None, exact: bool = True
    ) -> Path | None:
        """Find the image that a label file refers to as `written`.

        Written paths are often stale, so only the name has to match. Among images of one name the
        written folders decide, then which is no mask, the split, and the label file's folders.
        """
        wanted = written_path(written)
        candidates = self._images_by_stem.get(folded(wanted.stem))
        if not candidates:
            wanted = address_path(written)
            candidates = self._respelled(wanted.stem, label) or self._respelled(wanted.name, label)
        # An image in another split's folder than the path says is only a namesake.
        if place := plain_split(*wanted.parent.parts[:-3:-1]) if exact else split:
            candidates = [
                image
                for image in candidates
                if self.split_of(image) in (place, split, None)
                or shared_tail(image.parent, wanted.parent) > 1
            ]
        if len(candidates) <= 1:
            return next(iter(candidates), None)

        def closeness(image: Path) -> tuple[int, ...]:
            return (
                shared_tail(image.parent, wanted.parent),
                not lies_among_masks(image, label),
                self.split_of(image) == split,
                shared_start(image.parent.parts, label.parent.parts),
                shared_tail(image.parent, label.parent),
                image.suffix.lower() == wanted.suffix.lower(),
                image.name == wanted.name,
                image.stem == without_prefix(wanted.stem),
                "images" in image.parent.name.lower(),
            )

        closest = max(map(closeness, candidates))
        best = [image for image in candidates if closeness(image) == closest]
        if len(best) > 1:
            best = [image for image in best if not is_single_channel(image)] or best
        if len(best) > 1:
            raise UserError(
                f"{label} could describe {best[0]} or {best[1]}. Rename or remove one of the two."
            )
        return best[0]

    def _holds(self, path: Path) -> bool:
        """Whether a file can be data. What an Ultralytics run has drawn and predicted is not."""
        return self.is_one_split or not _ULTRALYTICS_RUN.search(str(path), len(str(self.root)))

    def _respelled(self, name: str, label: Path) -> list[Path]:
        """The images that a name fits once a tool's encoding, cleaning or prefix is undone."""
        stem, (whole, unprefixed) = bare(name), self._images_by_cleaned_stem
        if without_prefix(stem) == stem:
            return whole.get(cleaned(stem)) or unprefixed.get(cleaned(stem), [])
        # A date looks like a prefix too, so only one of two names may lose it.
        return whole.get(cleaned(stem)) or whole.get(cleaned(without_prefix(stem)), [])

    @cached_property
    def _images_by_cleaned_stem(self) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
        whole, unprefixed = defaultdict(list), defaultdict(list)
        for image in self.images:
            # Label Studio drops brackets, where other tools replace them.
            for key in {cleaned(image.stem), cleaned(re.sub(r"[^-\w. ]", "", image.stem))} - {""}:
                whole[key].append(image)
            if key := cleaned(without_prefix(image.stem)):
                unprefixed[key].append(image)
        return whole, unprefixed

    @cached_property
    def _folder_splits(self) -> dict[Path, str | None]:
        children: dict[Path, set[str]] = defaultdict(set)
        for folder in {path.parent for path in self}:
            while folder != self.root:
                children[folder.parent].add(folder.name)
                folder = folder.parent
        splits: dict[Path, str | None] = {}
        for parent, names in sorted(children.items()):
            outer, paired = splits.get(parent), paired_splits(names)
            for name in names:
                own = plain_split(name)
                # Within a split, a lone `train` is a kind of object.
                splits[parent / name] = paired.get(name) or (
                    outer or own if own == "train" else own or outer
                )
        return splits


def lies_among_masks(image: Path, label: Path) -> bool:
    """Whether an image's folders are named as those of masks."""
    # A folder that the label file is in too may be named after its objects: `with_mask`.
    folders = set(image.parent.parts) - set(label.parts)
    among_labels = image.parent.name.lower() in ("annotations", "labels")
    return among_labels or any(map(_MASK_FOLDER.search, folders))


def is_report(names: set[str]) -> bool:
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
    if ancestors and is_report({entry.name for entry in entries}):
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), ancestors | {real})
        elif entry.is_file():  # Reading a pipe would wait for ever.
            yield Path(entry.path)
