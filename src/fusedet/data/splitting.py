"""Holding out a validation split, and finding the images that two splits share."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fusedet.data.records import DetectionData, Record
from fusedet.data.split_record import SplitRecord

# Roboflow exports a photo's augmented copies as NAME.rf.HASH.jpg.
_COPY_MARK = re.compile(r"\.rf\.[0-9a-f]{32}")
_FEWEST_NAMES = 5
_ANY_CLASS = -1


def keep_recorded_splits(data: DetectionData, record: SplitRecord) -> None:
    """Moves images between the data's own train and val splits, to where a run had them."""
    if "val" not in data.splits or "train" not in data.splits:
        return
    pooled = {image.path for pool in data.unsplit_folders() for image in pool}
    placed: dict[str, list[Record]] = {"train": [], "val": []}
    moved = []
    for split, other in (("train", "val"), ("val", "train")):
        for image in data.splits[split]:
            moves = image.path not in pooled and record.splits_of(image) == {other}
            placed[other if moves else split].append(image)
            moved += [image.path] * moves
    if moved and all(placed.values()):
        data.splits |= placed
        data.notes.append(
            f"{len(moved)} images, such as {moved[0]}, stay in the split that the run had them in."
        )


def hold_out_validation(data: DetectionData, fraction: float, earlier: SplitRecord) -> None:
    """Moves a share of the training images to `val`, in each folder that has no such split.

    A photo goes by the hash of its name, so it stays put as others come and go, and on every
    machine. Copies of one photo stay together, or the score would be too good.

    Args:
        data: The data to change.
        fraction: The chance that a photo is held out.
        earlier: The images that have to stay in their splits.
    """
    train, pools = data.splits.get("train", []), data.unsplit_folders()
    held_out = {path for pool in pools for path in _held_out(pool, fraction, earlier)}
    if seen := [r for r in data.splits.get("val", []) if earlier.splits_of(r) == {"train"}]:
        data.notes.append(
            f"The weights were trained on {len(seen)} of the validation images, such as "
            f"{seen[0].path}, which flatters the scores."
        )
    if not held_out:
        return
    val = [*data.splits.get("val", []), *(r for r in train if r.path in held_out)]
    data.splits |= {"train": [r for r in train if r.path not in held_out], "val": val}
    where = "" if data.unsplit is None else f" in {len(pools)} of the folders"
    data.notes.append(
        f"There is no validation split{where}, so {len(held_out)} of the {sum(map(len, pools))} "
        "training images are held out for it (data.val_fraction)."
    )
    data.unsplit = None
    if unscored := sorted(_labels(train) - _labels(val)):
        names = ", ".join(data.classes[label] for label in unscored)
        data.notes.append(f"No validation image shows {names}. Label more, to get a score.")


def _held_out(records: Sequence[Record], fraction: float, earlier: SplitRecord) -> set[Path]:
    photos = _photos(records)
    # Where the folders tell the photos apart, as in SCENE/left.jpg, the names alone cannot.
    names = {photo.name for photo in photos}
    depth = 2 if len(names) < min(_FEWEST_NAMES, len(photos)) else 1
    draws = {p: int.from_bytes(_hash("/".join(p.parts[-depth:])), "big") / 2**256 for p in photos}
    before = {p: {s for r in own for s in earlier.splits_of(r)} for p, own in photos.items()}
    val = {p for p in photos if (before[p] == {"val"} if before[p] else draws[p] < fraction)}

    shown = {photo: _labels(own) | {_ANY_CLASS} for photo, own in photos.items()}
    showing: dict[int, set[Path]] = defaultdict(set)
    for photo, labels in shown.items():
        for label in labels:
            showing[label].add(photo)

    def movable(label: int) -> list[Path]:
        return sorted((p for p in showing[label] if not before[p]), key=lambda p: (draws[p], p))

    # Each class takes its own lowest draw, which only a new photo can undercut.
    lacking = [label for label in sorted(showing) if val.isdisjoint(showing[label])]
    for label in sorted(showing, reverse=True):
        if showing[label] <= val:
            val.difference_update(movable(label)[-1:])
    for label in lacking:
        for photo in movable(label):
            last_of_a_class = any(showing[own] - val == {photo} for own in shown[photo])
            if photo in val or (len(val) < len(photos) // 2 and not last_of_a_class):
                val.add(photo)
                break
    if not val and len(photos) > 1:  # Training needs a score, even at the cost of a class.
        val.update(movable(_ANY_CLASS)[:1])
    return {record.path for photo in val for record in photos[photo]}


def _photos(records: Sequence[Record]) -> dict[Path, list[Record]]:
    """Each photo's copies."""
    photos = defaultdict(list)
    for record in records:
        photos[record.path.with_name(_COPY_MARK.sub("", record.path.name))].append(record)
    # If there is only one, they all had one name before the export.
    return photos if len(photos) > 1 else {record.path: [record] for record in records}


def _labels(records: Sequence[Record]) -> set[int]:
    return {label for record in records for label in record.truth.labels.tolist()}


def _hash(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()


class SharedImage(NamedTuple):
    """An image in two splits: two files with the same bytes, or one file twice."""

    split: str
    path: Path
    other_split: str
    other_path: Path

    def __str__(self) -> str:
        copy = "" if self.path == self.other_path else f", as {self.other_path}"
        return f"{self.path} is in {self.split}, and also in {self.other_split}{copy}."


def shared_images(splits: Mapping[str, Sequence[Record]]) -> list[SharedImage]:
    first_seen: dict[str, tuple[str, Path]] = {}
    found = []
    for split, records in splits.items():
        for record in records:
            if (first := first_seen.setdefault(record.digest, (split, record.path)))[0] != split:
                found.append(SharedImage(*first, split, record.path))
    return found
