"""Joining folders of any formats into one data set, with their classes matched by name."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fusedet.data.formats.raw import BY_NUMBER, RawData
from fusedet.data.reading.names import paired_splits, plain_split
from fusedet.data.reading.selection import Selection
from fusedet.data.records import SPLITS, DetectionData, Record
from fusedet.errors import UserError


class _FolderSelection(Selection):
    """A selection for one of several folders, each of which may lack some of its classes."""

    whole: ClassVar[bool] = False
    outer: Selection
    """The selection for all of the folders."""
    found: list[str]
    """The classes of the folders that it has been applied to."""

    def check(self, classes: Sequence[str]) -> None:
        self.found.extend(classes)

    def chosen_of_all(self) -> list[str]:
        everything = RawData("", list(dict.fromkeys(self.found)))
        self.outer.apply(everything)
        return everything.classes


def read_joined(
    folders: Sequence[Path], selection: Selection, read: Callable[[Path, Selection], DetectionData]
) -> DetectionData:
    """Calls `read` on each folder by itself, and joins the results."""
    real: dict[Path, Path] = {}
    for one in sorted(folders, key=lambda folder: len(folder.resolve().parts)):
        place = one.resolve()
        if other := next(filter(None, map(real.get, (place, *place.parents))), None):
            raise UserError(f"data.root: {other} already holds {one}. Name only one of them.")
        real[place] = one
    keys = {key: getattr(selection, key) for key in Selection.model_fields}
    each = _FolderSelection(**keys, outer=selection, found=[])
    parts = {folder: read(folder, each) for folder in folders}
    classes = each.chosen_of_all()
    _refuse_numbers_among_names(parts, classes)
    formats = " and ".join(dict.fromkeys(part.format for part in parts.values()))
    whole = DetectionData(formats, classes, {split: [] for split in SPLITS})
    whole.unsplit = []
    named = _splits_by_name(parts)
    for folder, part in parts.items():
        labels = np.array([classes.index(name) for name in part.classes], dtype=np.int64)
        for split, records in part.splits.items():
            whole.splits[named.get(folder, split)] += _relabelled(records, labels)
        if folder not in named:
            whole.unsplit += [_relabelled(pool, labels) for pool in part.unsplit_folders()]
        count = sum(map(len, part.splits.values()))
        role = f", taken for {named[folder]} by its name" if folder in named else ""
        whole.notes.append(f"{folder}: {count} images ({part.format}){role}.")
        whole.notes += [f"  {note}" for note in part.notes]
        whole.problems += part.problems
        whole.tally += part.tally
    whole.splits = {split: records for split, records in whole.splits.items() if records}
    whole.notes += spelling_notes(classes)
    return whole


def _relabelled(records: Sequence[Record], labels: NDArray[np.int64]) -> list[Record]:
    return [replace(r, truth=r.truth._replace(labels=labels[r.truth.labels])) for r in records]


def _splits_by_name(parts: Mapping[Path, DetectionData]) -> dict[Path, str]:
    """The folders that are each one split, as in [train,val]."""
    paired = paired_splits({folder.name for folder in parts})
    named = {
        folder: split
        for folder, part in parts.items()
        if list(part.splits) == ["train"]
        and (split := paired.get(folder.name) or plain_split(folder.name))
    }
    has_val = "val" in named.values()
    return {folder: split for folder, split in named.items() if split != "train" or has_val}


def _refuse_numbers_among_names(parts: Mapping[Path, DetectionData], classes: list[str]) -> None:
    for folder, part in parts.items():
        numbers = [name for name in part.classes if name.isdigit() and BY_NUMBER in part.notes]
        if numbers and (names := [name for name in classes if not name.isdigit()]):
            raise UserError(
                f"data.root: the classes in {folder} have only numbers, which cannot be matched "
                f"with names such as {names[0]}. Add a classes.txt there, with a name on each line."
            )


def spelling_notes(classes: Sequence[str]) -> list[str]:
    """Name the classes that differ only in case or punctuation."""
    spellings = defaultdict(list)
    for name in classes:
        spellings["".join(filter(str.isalnum, name.casefold())) or name].append(name)
    return [
        f"{' and '.join(names)} are separate classes. data.merge makes one of them."
        for names in spellings.values()
        if len(names) > 1
    ]
