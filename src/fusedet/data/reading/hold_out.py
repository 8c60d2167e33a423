"""Holding out a validation split from data that has none."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fusedet.data.records import DetectionData, Record

# Roboflow exports a photo's augmented copies as NAME.rf.HASH.jpg.
_COPY_MARK = re.compile(r"\.rf\.[0-9a-f]{32}")
_FEWEST_NAMES = 5
_ANY_CLASS = -1


def hold_out_validation(
    data: DetectionData, fraction: float, history: Mapping[str, str] | None = None
) -> None:
    """Moves a share of the training images to `val`, in each folder that has no such split.

    A photo goes by the hash of its name, so it stays put as others come and go, and on every
    machine. Copies of one photo stay together, or the score would be too good.

    Args:
        data: The data to change. Its `history` is filled in.
        fraction: The chance that a photo is held out.
        history: "train" or "val" for the `fingerprint` of each image that has to stay there.
    """
    train, history = data.splits.get("train", []), history or {}
    pools = data.unsplit_folders()
    held_out: set[Path] = set()
    for pool in pools:
        held_out |= (
            held_out_early(pool, fraction) if data.early else _held_out(pool, fraction, history)
        )
    if seen := [r for r in data.splits.get("val", []) if history.get(fingerprint(r)) == "train"]:
        data.notes.append(
            f"The weights were trained on {len(seen)} of the validation images, such as "
            f"{seen[0].path}, which flatters the scores."
        )
    data.history = {**history} | {
        fingerprint(record): "val" if record.path in held_out else "train" for record in train
    }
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


def fingerprint(record: Record) -> str:
    """Identifies an image in any folder. The size tells it from a namesake."""
    return _hash(f"{record.path.name}/{record.path.stat().st_size}").hex()[:12]


def held_out_early(records: Sequence[Record], fraction: float) -> set[Path]:
    """What fusedet 0.2 held out: an exact share, which therefore moved as the data grew."""
    photos = _photos(records)
    ranked = sorted(photos.values(), key=lambda own: min(_hash(r.path.name) for r in own))
    count = min(max(1, round(fraction * len(ranked))), len(ranked) - 1)
    return {record.path for own in ranked[:count] for record in own}


def _held_out(records: Sequence[Record], fraction: float, history: Mapping[str, str]) -> set[Path]:
    photos = _photos(records)
    # Where the folders tell the photos apart, as in SCENE/left.jpg, the names alone cannot.
    names = {photo.name for photo in photos}
    depth = 2 if len(names) < min(_FEWEST_NAMES, len(photos)) else 1
    draws = {p: int.from_bytes(_hash("/".join(p.parts[-depth:])), "big") / 2**256 for p in photos}
    before = {p: {history.get(fingerprint(r)) for r in own} - {None} for p, own in photos.items()}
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
