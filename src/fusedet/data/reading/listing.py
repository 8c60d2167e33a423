"""Placing images in splits by the data's own index: a data.yaml, or lists such as train.txt."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Set
from pathlib import Path
from typing import Any

from fusedet.data.formats.parsing import read_text
from fusedet.data.formats.raw import RawData, overlap_notes
from fusedet.data.reading.data_yaml import Entry, entries_of
from fusedet.data.reading.file_index import FileIndex, only_image
from fusedet.data.reading.names import folded, plain_split, shared_tail, written_path
from fusedet.data.reading.namesakes import Namesakes
from fusedet.data.records import SPLITS
from fusedet.errors import UserError

_OTHER_LIST = re.compile(r"(\d|/ImageSets/(Main/[^/]*_|(?!Main/)[^/]+/))[^/]*$")


class Listing:
    """The images that a folder's index names, which are all that its splits hold.

    Args:
        files: The folder.
        descriptions: The content of each data.yaml, those nearer the root first.
        labelled: The images that have labels.
    """

    def __init__(
        self, files: FileIndex, descriptions: Mapping[Path, Mapping[str, Any]], labelled: Set[Path]
    ) -> None:
        self._files, self._labelled = files, labelled
        self._members: dict[str, set[Path]] = {split: set() for split in SPLITS}
        # For each split, the folders that an index speaks for, and that index.
        self._scopes: dict[str, dict[Path, Path]] = defaultdict(dict)
        # For each split, the images that each entry of a data.yaml leads to.
        self._entries: dict[str, dict[Entry, set[Path]]] = defaultdict(dict)
        self._unknown_lines: list[str] = []
        if not files.is_one_split:
            self._read(descriptions)
        # An image that is given for two splits serves the first of train, val and test.
        self.splits = {image: split for split in SPLITS[::-1] for image in self._members[split]}

    def omitted_by(self, path: Path) -> Path | None:
        """The index that gives the split of a file's folder, but does not name the file."""
        if path in self.splits:
            return None
        split = self._files.split_of(path) or "train"
        # If a split's entry leads nowhere, the folder of that name stands in.
        stale = self._entries[split] and not self._members[split]
        if self._files.named_yaml and any(self._entries.values()) and not stale:
            return self._files.named_yaml
        scopes = self._scopes[split]
        return next(filter(None, map(scopes.get, path.parents)), None) if scopes else None

    def report(self, data: RawData) -> None:
        """Tell `data` what the index leaves out or cannot find. Raise if that costs a split."""
        unnamed = self._labelled - self.splits.keys()
        notes = [n for split in SPLITS for n in self._check_entries(split, unnamed)]
        notes += overlap_notes(self._members)
        left_out = []
        if lines := self._unknown_lines:
            left_out.append(f"{len(lines)} listed images do not exist, such as {lines[0]}.")
        if omitted := sorted(filter(self.omitted_by, unnamed)):
            # To name a data.yaml is to choose its images.
            (notes if self._files.named_yaml else left_out).append(
                f"{len(omitted)} labelled images, such as {omitted[0]}, are left out, because "
                f"{self.omitted_by(omitted[0])} does not name them."
            )
        data.omitted.update(omitted)
        data.notes += [note for note in notes if note not in data.notes]
        data.left_out += [message for message in left_out if message not in data.left_out]

    def place(self, raw: RawData) -> None:
        """Apply the index to the labelled images."""
        if self._labelled.isdisjoint(self.splits) and not any(self._entries.values()):
            return
        self.report(raw)
        free = self._labelled
        raw.images = [i for i in raw.images if not (i.path in free and self.omitted_by(i.path))]
        for image in raw.images:
            if image.path in free:
                image.split = self.splits.get(image.path, image.split)

    def _check_entries(self, split: str, unnamed: Set[Path]) -> list[str]:
        """Raise for an entry without images, unless nothing is lost by it, which gives a note."""
        entries = self._entries[split]
        if (
            split == "val"
            and any(entries.values())
            and self._labelled.isdisjoint(self._members[split])
        ):
            raise UserError(
                f"{next(iter(entries))} has images, but none with labels. Add the labels, or "
                "remove the entry to hold out training images."
            )
        notes = []
        counts = Counter((entry.file, entry.key) for entry in entries)
        by_folder = set(map(self._files.split_of, unnamed))
        for entry in (entry for entry, images in entries.items() if not images):
            alone = counts[entry.file, entry.key] == 1
            if alone and split in by_folder:
                notes.append(f"{entry} leads to no images, so the folder named {split} is used.")
            elif entry.is_roboflows or (alone and split != "val" and None not in by_folder):
                notes.append(f"{entry} leads to no images.")
            else:
                hint = f" No entry names {min(unnamed).parent}." if unnamed else ""
                if self._is_unread(entry):
                    hint += f" To follow it out of the folder, write data={entry.file}."
                start = f" below {entry.base}" if entry.base else ""
                raise UserError(
                    f"{entry} leads to no images{start}.{hint} Correct the entry, or remove it."
                )
        return notes

    def _is_unread(self, entry: Entry) -> bool:
        """Whether an entry's place exists, but outside the folder that the user has named."""
        files, place = self._files, entry.located(self._files.root)
        return bool(place and not (files.named_yaml or place.is_relative_to(files.root)))

    def _read(self, descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
        described: dict[Path, set[str]] = defaultdict(set)
        for index, description in descriptions.items():
            # A data.yaml speaks for its folder, whatever other index lies in or below that.
            if not described.keys().isdisjoint(index.parents):
                continue
            splits = self._files.splits_among(description)
            for entry in (e for e in entries_of(index, description) if e.key in splits):
                place, split = self._place(entry), splits[entry.key]
                if images := self._add(index, split, place) if place else set():
                    described[index.parent].add(split)
                if entry.is_binding:
                    self._entries[split][entry] = images
        if not (self._files.named_yaml and described):
            self._read_lists(described)

    def _read_lists(self, described: Mapping[Path, Collection[str]]) -> None:
        """Add the text files' images, except for the splits of a folder that are `described`."""
        # Numbered lists are often folds, and VOC has lists for each class and for other tasks.
        texts = self._files.with_suffix(".txt")
        lists = [path for path in texts if not _OTHER_LIST.search(path.as_posix())]
        named = self._files.splits_among({path.stem for path in lists})
        for index in (path for path in lists if path.stem in named):
            split = named[index.stem]
            outranked = any(split in described.get(folder, ()) for folder in index.parents)
            if not (outranked or self._files.image_beside(index)):
                self._add(index, split, index)

    def _add(self, index: Path, split: str, place: Path) -> set[Path]:
        """Add the images of a folder or a list, and return them."""
        images = set(
            self._files.images_below(place) if place.is_dir() else self._listed(place, split)
        )
        self._members[split] |= images
        if images:
            self._scopes[split][Path(os.path.commonpath([index, *images]))] = index
        return images

    def _listed(self, listing: Path, split: str) -> list[Path]:
        images, unknown = [], []
        for number, line in enumerate(read_text(listing).splitlines(), start=1):
            if not line.strip() or line.startswith("#"):
                continue
            if not (found := self._files.closest_images(line, listing, split)):
                unknown.append(f"{line.strip()} ({listing}, line {number})")
            # KITTI's names recur for its other camera and its test images, which have no labels.
            elif own := [image for image in found if len(found) == 1 or image in self._labelled]:
                images.append(only_image(own, listing))
        # A text without any image is no list, and a split without any may not have been fetched.
        self._unknown_lines += unknown if images else []
        return images

    def _place(self, entry: Entry) -> Path | None:
        """The folder or list that an entry means."""
        exact = entry.located(self._files.root)
        if exact and (self._files.images_below(exact) or exact in self._files):
            return exact
        if exact and exact.is_relative_to(self._files.root):  # It is empty.
            return None
        place = self._closest(entry)
        return place if place and self._is_moved(entry, place) else None

    def _is_moved(self, entry: Entry, place: Path) -> bool:
        """Whether a place is the entry's under another start, and not one that only ends alike."""
        written = written_path(folded(entry.text))
        shared = shared_tail(Path(folded(str(place))), written)
        if shared >= len([part for part in written.parts if part != ".."]):
            return True
        if shared == 1 and written.name == "images" and not re.match(r"/|\w:|~", str(written)):
            return False
        return place.parents[shared - 1] in (entry.file.parent, self._files.root)

    def _nearest(self, index: Path, places: Namesakes) -> dict[Path, int]:
        """Of places whose names fit equally well, those nearest to a data.yaml, and their depth."""
        return {place: len(place.parts) for place in places.starting_like(index.parts).paths}

    def _closest(self, entry: Entry) -> Path | None:
        """The folder or list that ends most like a path, which is often another computer's."""
        files, written = self._files, entry.written
        lower = Path(folded(str(written)))  # Windows and macOS ignore the case.
        alike = files.places_named(written.name).ending_like(written.parts[:-1])
        fits = {
            path: (shared_tail(Path(folded(str(path))), lower), path.name == written.name, -depth)
            for path, depth in self._nearest(entry.file, alike).items()
        }
        closest = max(fits.values(), default=None)
        best = [path for path, fit in fits.items() if fit == closest]
        if len(best) != 1:
            return None
        # If `valid/images` is absent, its end alone would match `test/images`.
        said = plain_split(*written.parts[:-3:-1])
        fitting = not said or best[0].is_file() or files.split_of(best[0] / "image") in (said, None)
        return best[0] if fitting else None
