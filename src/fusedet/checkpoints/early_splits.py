"""Working out the split of a run that did not record it, by the rules of fusedet 0.1 and 0.2.

Under today's rules such a model could be validated on images that it was trained on.
"""

import hashlib
import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusedet.data import DetectionData, RawData, Record
from fusedet.data.config import DataConfig
from fusedet.data.formats import yolo
from fusedet.data.images import lacks_end_marker
from fusedet.data.reading import folder
from fusedet.data.reading.ambiguity import settle_rivals
from fusedet.data.reading.data_yaml import Entry
from fusedet.data.reading.file_index import FileIndex
from fusedet.data.reading.fixed_layouts import read_class_folders
from fusedet.data.reading.listing import Listing
from fusedet.data.reading.names import folded, without_prefix, words_of
from fusedet.data.reading.namesakes import Namesakes
from fusedet.data.reading.validation import checked_data
from fusedet.data.split_record import SplitRecord
from fusedet.errors import UserError

log = logging.getLogger(__name__)

_SPLIT_WORD = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:set|data|images|imgs|labels)?")
_COPY_MARK = re.compile(r"\.rf\.[0-9a-f]{32}")
# Of the hash of the images' names, under those rules and under the later ones of format 2.
_EARLY_DIGITS, _LATER_DIGITS = 16, 20


@dataclass(frozen=True)
class EarlySplit:
    """What a checkpoint of format 1 or 2 says about its split."""

    path: Path
    digest: str
    data: Mapping[str, Any]
    """Its config's section."""
    record: SplitRecord
    """Empty, unless fusedet 0.3 or later wrote it."""

    def own_data(
        self, config: DataConfig, task: str, read: Callable[[], DetectionData]
    ) -> tuple[DetectionData, SplitRecord]:
        """The data by the early rules if those gave the run its images, and else by today's."""
        data = None
        with suppress(UserError):  # If the early rules fail too, it is raised below.
            data = read()
        if len(config.roots) == 1 and not (data and data.digest(_LATER_DIGITS) == self.digest):
            with suppress(UserError):  # Then it is other data.
                early = _read_by_early_rules(config, task)
                same_folder = config.absolute_root == self.data["root"] and not self.record.images
                if same_folder or early.digest(_EARLY_DIGITS) == self.digest:
                    early.notes.append(
                        "It is split by the rules of fusedet 0.2, as for this model."
                    )
                    return (split := self._held_out(early)), SplitRecord.of(split)
        data = data or read()
        return data, self.split_record(data, config)

    def split_record(self, data: DetectionData, config: DataConfig) -> SplitRecord:
        """The run's split, if its images can be told among these.

        They may be one of the folders, or the files that are older than the checkpoint.
        """
        if self.record.images:
            return self.record
        then = self.path.stat().st_mtime
        for root, newest in itertools.product([*config.roots, None], [math.inf, then]):
            splits = {
                split: own
                for split, records in data.splits.items()
                if (own := [r for r in records if _existed(r, root, newest)])
            }
            if (part := replace(data, splits=splits)).digest(_EARLY_DIGITS) == self.digest:
                return SplitRecord.of(self._held_out(part))
        if self.data["root"] in map(str, config.roots) and data.unsplit_folders():
            log.warning(
                "%s does not record its split, and its folder has changed, so it may have been "
                "trained on a few of the held-out images.",
                self.path,
            )
        return SplitRecord()

    def _held_out(self, data: DetectionData) -> DetectionData:
        """The data with an exact share held out, unless it has a validation split."""
        if "val" in data.splits or "train" not in data.splits:
            return data
        train = data.splits["train"]
        ranked = sorted(_photos(train), key=lambda own: min(map(_hashed_name, own)))
        count = min(max(1, round(self.data["val_fraction"] * len(ranked))), len(ranked) - 1)
        val = {record.path for own in ranked[:count] for record in own}
        splits = {
            "train": [record for record in train if record.path not in val],
            "val": [record for record in train if record.path in val],
        }
        return replace(data, splits=data.splits | splits) if val else data


def _existed(record: Record, root: Path | None, time: float) -> bool:
    return (root is None or root in record.path.parents) and record.path.stat().st_mtime <= time


def _photos(records: Sequence[Record]) -> list[list[Record]]:
    copies = defaultdict(list)
    for record in records:
        copies[record.path.with_name(_COPY_MARK.sub("", record.path.name))].append(record)
    return list(copies.values()) if len(copies) > 1 else [[record] for record in records]


def _hashed_name(record: Record) -> bytes:
    return hashlib.sha256(record.path.name.encode(errors="replace")).digest()


def _read_by_early_rules(config: DataConfig, task: str) -> DetectionData:
    root = folder.existing_folder(config.roots[0])
    if task == "classify":
        return read_class_folders(root, config, _EarlyFileIndex)
    read = partial(_read_labels, config.format)
    if config.named_splits:
        raw = folder.read_named_splits(root, config.named_splits, read, _EarlyFileIndex)
    else:
        raw = read(_EarlyFileIndex(root))
    return checked_data(raw, selection=config, keep_emptied=True)


def _read_labels(format: str, files: FileIndex, *_: str) -> RawData:
    """The labels of the one format that covers the most images."""
    readers = {name: read for name, (read, _) in folder.FORMATS.items()}
    readers["yolo"] = partial(yolo.read, index=_EarlyListing, all_backgrounds=True)
    found = []
    for name, read in readers.items():
        if format in ("auto", name) and read not in folder.LAST_RESORTS and (raw := read(files)):
            found.append(raw)
            if 2 * sum(image.label_file != image.path for image in raw.images) > len(files.images):
                break
    if not found:
        raise UserError(f"{files.root} has no labels.")
    settle_rivals(best := max(found, key=folder.labelled_images), files)
    return best


class _EarlyListing(Listing):
    """Only the first data.yaml counts, every list does, and no image is left out."""

    def omitted_by(self, path: Path) -> None:
        return None

    def _check_entries(self, split: str, unnamed: Set[Path]) -> list[str]:
        return []

    def _place(self, entry: Entry) -> Path | None:
        return self._closest(entry)

    def _read(self, descriptions: Mapping[Path, Mapping[str, Any]]) -> None:
        named = ((path, content) for path, content in descriptions.items() if "names" in content)
        super()._read(dict(itertools.islice(named, 1)))

    def _read_lists(self, described: Mapping[Path, Collection[str]]) -> None:
        super()._read_lists({})

    def _nearest(self, index: Path, places: Namesakes) -> dict[Path, int]:
        return dict.fromkeys(places.paths, 0)


class _EarlyFileIndex(FileIndex):
    """A split's word decides wherever it stands, and names have to match as they are."""

    def split_in(self, *names: str) -> str | None:
        found = ({m[1] for m in map(_SPLIT_WORD.fullmatch, words_of(name)) if m} for name in names)
        return next((splits.pop() for splits in found if len(splits) == 1), None)

    def splits_among(self, names: Collection[str]) -> dict[str, str]:
        return {name: split for name in names if (split := self.split_in(name))}

    def split_of(self, path: Path) -> str | None:
        if self.is_one_split:
            return None
        return self.split_in(*reversed(path.parent.relative_to(self.root).parts))

    def _respelled(self, name: str, label: Path) -> list[Path]:
        from_label_studio = label.suffix.lower() == ".json"
        stem = without_prefix(name) if from_label_studio else name
        return self._images_by_stem.get(folded(stem), [])

    def _holds(self, path: Path) -> bool:
        suffix = path.suffix.lower()
        cut = suffix in (".jpg", ".jpeg", ".jfif") and lacks_end_marker(path)
        return not cut and suffix not in (".heic", ".heif", ".avif")
