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
    shared_tail,
    split_named,
    without_prefix,
    written_path,
)
from fusedet.data.reading.namesakes import Namesakes
from fusedet.data.records import SPLITS
from fusedet.errors import UserError

DRAWN_FOLDER, LABELS_FOLDER = "drawn", "labels"
UNFINISHED_LABELS = "UNFINISHED"
"""The file that lies among pre-labels until every image has them."""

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

    Args:
        root: The folder.
        only: If given, it holds just these files and folders, and infers no splits from names.
        outside: Further files and folders, which a data.yaml names.
        with_root: Whether it holds the root's files, and not only those outside.
        named_yaml: The data.yaml that the user has named, which outranks any other.
    """

    def __init__(
        self,
        root: Path,
        only: Sequence[Path] | None = None,
        outside: Sequence[Path] = (),
        with_root: bool = True,
        named_yaml: Path | None = None,
    ) -> None:
        self.root, self.is_one_split = root, only is not None
        self.outside, self.named_yaml = outside, named_yaml
        self.prelabelled: list[Path] = []
        """The folders of `predict labels=` below the root, whose files it does not hold."""
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        self._namesakes: dict[int, Namesakes] = {}
        found = (
            filter(self._holds, self._walk(place, frozenset())) if place.is_dir() else [place]
            for place in ([*[root] * with_root, *outside] if only is None else only)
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

    def __contains__(self, path: Path) -> bool:
        return path in self._paths

    def has_image_named(self, stem: str) -> bool:
        return folded(stem) in self._images_by_stem or bool(self._respelled(stem, self.root))

    def images_below(self, folder: Path) -> Sequence[Path]:
        return self._images_by_ancestor.get(folder, [])

    def places_named(self, name: str) -> Namesakes:
        """The text files and the folders with images, below the root, of this name in any case."""
        return self._places_by_name.get(folded(name), Namesakes([]))

    def unfinished_labels(self) -> list[Path]:
        """The marks of pre-labellings that were stopped."""
        return [path for path in self.with_suffix("") if path.name == UNFINISHED_LABELS]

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
        """Find the image that a label file refers to as `written`."""
        found = self.closest_images(written, label, split, exact)
        return only_image(found, label) if found else None

    def closest_images(
        self, written: str, label: Path, split: str | None, exact: bool = True
    ) -> Sequence[Path]:
        """The images that fit `written` best.

        Written paths are often stale, so only the name has to match. Among images of one name the
        written folders decide, then which is no mask, the split, and the label file's folders.
        """
        wanted = written_path(written)
        candidates = self._images_by_stem.get(folded(wanted.stem))
        if not candidates:
            wanted = address_path(written)
            candidates = self._respelled(wanted.stem, label) or self._respelled(wanted.name, label)
        if not candidates:
            return []
        namesakes = Namesakes(candidates)
        if len(candidates) > 1:
            namesakes = self._namesakes.setdefault(id(candidates), namesakes)
        folders, label_folders = wanted.parts[:-1], label.parts[:-1]
        best = namesakes.ending_like(folders)
        # An image in another split's folder than the path says is only a namesake.
        place = plain_split(*folders[:-3:-1]) if exact else split
        if place and shared_tail(best.paths[0].parent, wanted.parent) < 2:
            fitting = namesakes.divided(self._is_in, place, split, None)
            if True not in fitting:
                return []
            best = fitting[True].ending_like(folders)
        if len(best.paths) == 1:
            return best.paths
        best = best.preferring(_is_photo, _mask_folders(label)).preferring(self._is_in, split)
        best = best.starting_like(label_folders).ending_like(label_folders)
        if numbers := _folder_numbers(label):  # as from label_2 to image_2
            best = best.divided(_folder_numbers).get(numbers, best)

        def closeness(image: Path) -> tuple[bool, ...]:
            return (
                image.suffix.lower() == wanted.suffix.lower(),
                image.name == wanted.name,
                image.stem == without_prefix(wanted.stem),
                "images" in image.parent.name.lower(),
            )

        closest = max(map(closeness, best.paths))
        found = [image for image in best.paths if closeness(image) == closest]
        if len(found) > 1:
            return [image for image in found if not is_single_channel(image)] or found
        return found

    def _is_in(self, image: Path, *splits: str | None) -> bool:
        return self.split_of(image) in splits

    def _walk(self, folder: Path, ancestors: frozenset[Path]) -> Iterable[Path]:
        real = folder.resolve()
        if real in ancestors:  # a loop of links
            return
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise UserError(f"{folder} cannot be listed: {error.strerror}. Check it.") from error
        report = is_report(names := {entry.name for entry in entries})
        prelabelled = report and LABELS_FOLDER in names
        if report and ancestors:
            self.prelabelled += [folder] * prelabelled
            return
        for entry in entries:
            drawn = prelabelled and entry.name == DRAWN_FOLDER
            if drawn or entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if entry.is_dir():
                yield from self._walk(Path(entry.path), ancestors | {real})
            elif entry.is_file():  # Reading a pipe would wait for ever.
                yield Path(entry.path)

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
    def _paths(self) -> set[Path]:
        return set(self)

    @cached_property
    def _images_by_ancestor(self) -> dict[Path, list[Path]]:
        below: dict[Path, list[Path]] = defaultdict(list)
        for folder, images in itertools.groupby(self.images, lambda image: image.parent):
            own = list(images)
            for ancestor in (folder, *folder.parents):
                below[ancestor] += own
        return below

    @cached_property
    def _places_by_name(self) -> dict[str, Namesakes]:
        places = defaultdict(list)
        for place in (*self._images_by_ancestor, *self.with_suffix(".txt")):
            if place != self.root and place.is_relative_to(self.root):
                places[folded(place.name)].append(place)
        return {name: Namesakes(own) for name, own in places.items()}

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
            while folder != self.root and folder.is_relative_to(self.root):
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


def only_image(images: Sequence[Path], label: Path) -> Path:
    if len(images) > 1:
        raise UserError(
            f"{label} could describe {images[0]} or {images[1]}. Rename or remove one of the two."
        )
    return images[0]


def lies_among_masks(image: Path, label: Path) -> bool:
    """Whether an image's folders are named as those of masks."""
    return not _is_photo(image, _mask_folders(label))


def _mask_folders(path: Path) -> frozenset[str]:
    return frozenset(filter(_MASK_FOLDER.search, path.parts[:-1]))


def _is_photo(image: Path, labels_own: frozenset[str]) -> bool:
    # A folder that the label file is in too may be named after its objects: `with_mask`.
    among_labels = image.parent.name.lower() in ("annotations", "labels")
    return not among_labels and _mask_folders(image) <= labels_own


def _folder_numbers(path: Path) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", path.parent.name))


def is_report(names: set[str]) -> bool:
    """Whether a folder with these entries is the output of a fusedet command.

    Its pictures are not data, and check-data's copy of the labels would hide later corrections.
    """
    checked = ({f"{split}.coco.json", f"{split}.png"} for split in SPLITS)
    return "log.txt" in names and any(files <= names for files in (*checked, *_OTHER_REPORTS))
