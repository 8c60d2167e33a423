"""Placing images in splits by the data's own index: a data.yaml, or lists such as train.txt."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fusedet.data.formats.parsing import read_text
from fusedet.data.formats.raw import RawData, overlap_notes
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.names import plain_split, shared_start, shared_tail, written_path
from fusedet.data.records import SPLITS

_OTHER_LIST = re.compile(r"(\d|/ImageSets/(Main/[^/]*_|(?!Main/)[^/]+/))[^/]*$")


class Listing:
    """The images that a folder's index names, which are all that its splits hold.

    Args:
        files: The folder.
        descriptions: The content of each data.yaml, those nearer the root first.
    """

    def __init__(self, files: FileIndex, descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
        self._files = files
        self._members: dict[str, set[Path]] = {split: set() for split in SPLITS}
        # For each split, the folders that an index speaks for, and that index.
        self._scopes: dict[str, dict[Path, Path]] = defaultdict(dict)
        if not files.is_one_split:
            self._read(descriptions)
        # An image that is given for two splits serves the first of train, val and test.
        self.splits = {image: split for split in SPLITS[::-1] for image in self._members[split]}

    def omitted_by(self, path: Path) -> Path | None:
        """The index that gives the split of a file's folder, but does not name the file."""
        scopes = {} if path in self.splits else self._scopes[self._files.split_of(path) or "train"]
        return next((index for folder, index in scopes.items() if folder in path.parents), None)

    def notes(self, labelled: Iterable[Path]) -> list[str]:
        """Report the images that are in two splits, and those of `labelled` that are in none."""
        notes = overlap_notes(self._members)
        if omitted := sorted(filter(self.omitted_by, labelled)):
            notes.append(
                f"{len(omitted)} labelled images, such as {omitted[0]}, are left out, because "
                f"{self.omitted_by(omitted[0])} does not name them."
            )
        return notes

    def place(self, raw: RawData) -> None:
        """Apply the index to the images of `raw` that nothing but their folders has placed."""
        free = {i.path for i in raw.images if i.split == self._files.split_of(i.path)}
        if free.isdisjoint(self.splits):
            return
        raw.notes += [note for note in self.notes(free) if note not in raw.notes]
        raw.images = [i for i in raw.images if not (i.path in free and self.omitted_by(i.path))]
        for image in raw.images:
            if image.path in free:
                image.split = self.splits.get(image.path, image.split)

    def _read(self, descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
        described: set[tuple[Path, str]] = set()
        for index, description in descriptions.items():
            # A data.yaml speaks for its folder, whatever other index lies in or below that.
            if not any(folder in index.parents for folder, _ in described):
                places = self._places(index, description)
                described |= {(index.parent, s) for s, at in places if self._add(index, s, at)}
        self._read_lists(described)

    def _read_lists(self, described: Collection[tuple[Path, str]]) -> None:
        """Add the text files' images, except for the (folder, split) pairs that are `described`."""
        # Numbered lists are often folds, and VOC has lists for each class and for other tasks.
        texts = self._files.with_suffix(".txt")
        lists = [path for path in texts if not _OTHER_LIST.search(path.as_posix())]
        named = self._files.splits_among({path.stem for path in lists})
        for index in lists:
            split = named.get(index.stem)
            outranked = any(s == split and folder in index.parents for folder, s in described)
            if split and not (outranked or self._files.image_beside(index)):
                self._add(index, split, index)

    def _add(self, index: Path, split: str, place: Path) -> bool:
        """Add the images of a folder or a list, and return whether it has any."""
        if place.is_dir():
            images = {image for image in self._files.images if place in image.parents}
        else:
            lines = filter(str.strip, read_text(place).splitlines())
            images = set(filter(None, (self._files.find_image(n, place, split) for n in lines)))
        self._members[split] |= images
        if images:
            self._scopes[split][Path(os.path.commonpath([index, *images]))] = index
        return bool(images)

    def _places(self, index: Path, description: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
        """Each split of a data.yaml, with a folder or list that it gives for it."""
        base = description.get("path")
        start = written_path(base if isinstance(base, str) else "")
        for key, split in self._files.splits_among(description).items():
            value = description[key]
            for written in value if isinstance(value, list) else [value]:
                is_path = isinstance(written, str) and written
                if is_path and (place := self._closest(index, start / written_path(written))):
                    yield split, place

    def _nearness(self, index: Path, path: Path) -> tuple[int, ...]:
        """Decides between places whose names fit equally well."""
        return shared_start(path.parts, index.parts), -len(path.parts)

    def _closest(self, index: Path, written: PurePosixPath) -> Path | None:
        """The folder or list that a path means. It is often another computer's, so ends count."""
        files = self._files
        folders = {f for own in {i.parent for i in files.images} for f in (own, *own.parents)}
        fits = {
            path: (tail, *self._nearness(index, path))
            for path in (*folders, *files.with_suffix(".txt"))
            if (tail := shared_tail(path, written)) and files.root in path.parents
        }
        closest = max(fits.values(), default=None)
        best = [path for path, fit in fits.items() if fit == closest]
        if len(best) != 1:
            return None
        # If `valid/images` is absent, its end alone would match `test/images`.
        said = plain_split(*written.parts[:-3:-1])
        fitting = not said or best[0].is_file() or files.split_of(best[0] / "image") in (said, None)
        return best[0] if fitting else None
