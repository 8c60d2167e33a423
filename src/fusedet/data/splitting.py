"""Holding out validation images that share no scene with the training images."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusedet.data.records import DetectionData, Record
from fusedet.data.similarity import ALIKE, Sighting, Similarity, original_name
from fusedet.data.split_record import SplitRecord
from fusedet.errors import UserError

_FEWEST_NAMES = 5
_ANY_CLASS = -1
# With a group of this share, chance alone could give a split of quite another size.
_LARGE_SHARE = 0.02
# Clips with more of the images than this have to be cut, since the others are too few.
_DOMINANT_SHARE, _FEWEST_FRAMES = 0.8, 3
# The gap beside a stretch, in shares of its clip, and the likeness that widens it.
_LEAST_GAP, _MOST_GAP, _GAP_LIKENESS = 0.03, 0.15, 0.4
# A new run keeps an earlier one's validation images, unless they are most of its data.
_MOST_INHERITED = 0.6

Fold = tuple[int, int]
"""Which fold, from 1, and of how many."""


@dataclass(frozen=True)
class _Group:
    """Images that go into one split together."""

    members: tuple[int, ...]
    labels: frozenset[int]
    draw: float
    """From 0 to 1, by the hash of its first name. It so stays put as other images come and go."""


class Splitter:
    """Splits data by groups of alike images, in agreement with earlier runs.

    Args:
        data: The data to change.
        earlier: The record of the runs whose weights matter.
        same_run: Whether it is that of the run itself, whose images then stay where they were. A
            new run only keeps out of validation whatever is like an image that they trained on.
    """

    def __init__(self, data: DetectionData, earlier: SplitRecord, same_run: bool) -> None:
        self._data, self._same_run = data, same_run
        self._records = list({r.path: r for own in data.splits.values() for r in own}.values())
        self._index = {record.path: index for index, record in enumerate(self._records)}
        absent = earlier.absent_from(self._records)
        self._recorded = [*map(earlier.splits_of, self._records), *(splits for _, splits in absent)]
        sightings = [*map(Sighting.of, self._records), *(sighting for sighting, _ in absent)]
        self._similarity = Similarity(sightings)
        self._groups = self._similarity.groups
        self._trained = np.array(["train" in splits for splits in self._recorded], dtype=bool)
        gap = {record.digest for record in data.gap}
        beside = [
            sighting.digest in gap or (same_run and splits == {"gap"})
            for sighting, splits in zip(sightings, self._recorded, strict=True)
        ]
        self._cut_clips = set(self._groups[np.array(beside, dtype=bool)].tolist())
        data.groups = dict(zip(self._index, self._groups.tolist(), strict=False))

    def hold_out(self, fraction: float, fold: Fold | None = None) -> None:
        """Moves `fraction` of the images to `val` in each folder that has none, or one `fold`."""
        data = self._data
        if not (pools := data.unsplit_folders()):
            return
        train, given_val = data.splits["train"], data.splits.get("val", [])
        pooled = self._mask(record for pool in pools for record in pool)
        sides = {
            "train": self._trained | (self._mask(train) & ~pooled),
            "val": self._mask(given_val),
        }
        sides["val"] |= [splits == {"val"} for splits in self._recorded]
        sides["gap"] = np.array([splits == {"gap"} for splits in self._recorded], dtype=bool)
        masks = [*map(self._mask, pools)]
        # A folder that is one clip need not be cut, if there are others to hold out.
        for mask in [pooled] if any(map(self._clips_to_cut, masks)) else masks:
            self._split_pool(mask, sides, fraction, fold)
        placed = defaultdict(list)
        for record in train:
            index = self._index[record.path]
            side = next((s for s in ("val", "gap") if pooled[index] and sides[s][index]), "train")
            placed[side].append(record)
        if not (placed["val"] and (placed["train"] or self._same_run)):
            return
        splits = data.splits | {"train": placed["train"], "val": [*given_val, *placed["val"]]}
        data.splits = {split: records for split, records in splits.items() if records}
        data.gap = placed["gap"]
        self._describe(pools, placed["val"], fold)
        data.unsplit = None

    def mark_leaks(self, trains: bool) -> None:
        """Fills in the data's `leaked`. If it `trains`, its own training split counts as seen."""
        seen = self._trained | self._mask(self._data.splits.get("train", []) if trains else [])
        leaked = np.isin(self._groups, self._groups[seen])
        for clip in self._cut_clips.union(self._clips_to_cut(self._mask(self._records))):
            # The scene is the same throughout, so only the likeness of single images can count.
            inside = self._groups == clip
            leaked[inside] = self._similarity.nearness(clip, seen)[inside] >= ALIKE
        self._data.leaked = {record.path for record in self._records_in(leaked)}

    def _split_pool(
        self, pool: np.ndarray, sides: dict[str, np.ndarray], fraction: float, fold: Fold | None
    ) -> None:
        """Gives each image of the pool its side."""
        if self._same_run and (pool & sides["val"]).any():
            fold = None
        trained, held = (np.isin(self._groups, self._groups[sides[s]]) for s in ("train", "val"))
        rest, val = pool.copy(), np.zeros_like(pool)
        if not self._same_run and (held & ~trained)[pool].mean() > _MOST_INHERITED:
            held[:] = False
        for clip in (clips := self._clips_to_cut(pool)):
            self._cut_clips.add(clip)
            rest &= self._groups != clip
            stretch, gap = self._stretch(pool & (self._groups == clip), sides, fraction, fold)
            val, sides["gap"] = val | stretch, sides["gap"] | gap
        val |= rest & ((held & ~trained) | (sides["val"] & self._same_run))
        free = self._groups_in(rest & ~trained & ~held)
        if fold is None:
            taken, others = (self._records_in(rest & mask) for mask in (val, trained & ~val))
            chosen = _drawn(free, taken, others, fraction, needed=not val.any())
        else:
            val &= ~rest
            free = self._groups_in(rest & ~trained)
            chosen = _fold_of(free, fold, every_fold=not clips)
        val[[index for group in chosen for index in group.members]] = True
        sides["val"] = (sides["val"] & ~pool) | val
        sides["gap"] &= ~val
        sides["train"] |= pool & ~val & ~sides["gap"]

    def _stretch(
        self, clip: np.ndarray, sides: dict[str, np.ndarray], fraction: float, fold: Fold | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Masks of a clip's validation frames, and of the gap between them and the others."""
        similarity, group = self._similarity, self._groups[clip][0]
        frames, val = similarity.in_sequence(clip), clip & sides["val"]
        if fold or not (self._same_run and val.any()):
            unseen = ~sides["train"] & (similarity.nearness(group, sides["train"]) < ALIKE)
            if fold or not (val := val & unseen).any():
                open_frames, count = frames[unseen[frames]], max(1, round(fraction * len(frames)))
                val = np.zeros_like(clip)
                if fold:
                    val[np.array_split(open_frames, fold[1])[fold[0] - 1]] = True
                else:
                    val[self._harmless_stretch(open_frames, count)] = True
                val = clip & np.isin(similarity.photos, similarity.photos[val])
        if not val.any():
            return val, val.copy()
        # Each frame's distance, in frames, from the nearest one that is held out.
        places, ends = np.arange(len(frames)), np.flatnonzero(val[frames])
        after = np.searchsorted(ends, places)
        distance = abs(ends[np.clip([after - 1, after], 0, len(ends) - 1)] - places).min(axis=0)
        beside = distance <= _LEAST_GAP * len(frames) + 1
        likeness = np.where(beside, 2, similarity.nearness(group, val)[frames])
        ranked = frames[np.lexsort((distance, -likeness))][: (likeness >= _GAP_LIKENESS).sum()]
        gap = clip & sides["gap"]
        droppable = ranked[~(val | (sides["train"] & self._same_run))[ranked]]
        gap[droppable[: int(_MOST_GAP * len(frames))]] = True
        return val, gap

    def _harmless_stretch(self, frames: np.ndarray, count: int) -> np.ndarray:
        """The last `count` frames, or others if that leaves more classes to train on."""
        last, margin = max(0, len(frames) - count), int(_MOST_GAP * len(frames))

        def classes_left(start: int) -> int:
            left = self._mask(self._data.splits["train"])
            left[frames[max(0, start - margin) : start + count + margin]] = False
            return len(_labels(self._records_in(left)))

        start = max([last, 0, *(last * part // 4 for part in (3, 2, 1))], key=classes_left)
        return frames[start : start + count]

    def _clips_to_cut(self, images: np.ndarray) -> list[int]:
        """The groups that cannot be held out whole, if they have nearly all of these images.

        That is so of the largest one alone, or of those that each are all that shows some class.
        """
        sizes, showing = np.bincount(self._groups[images], minlength=1), defaultdict(set)
        for index in np.flatnonzero(images):
            for label in self._records[index].truth.labels.tolist():
                showing[label].add(int(self._groups[index]))
        sole = {min(groups) for groups in showing.values() if len(groups) == 1}
        for groups in ({int(sizes.argmax())}, sole):
            photos = {g: set(self._similarity.photos[images & (self._groups == g)]) for g in groups}
            least = 2 if len(groups) == 1 else _FEWEST_FRAMES
            clips = sorted(group for group in groups if len(photos[group]) >= least)
            if sizes[clips].sum() > _DOMINANT_SHARE * images.sum():
                return clips
        return []

    def _groups_in(self, images: np.ndarray) -> list[_Group]:
        members = defaultdict(list)
        for index in np.flatnonzero(images).tolist():
            members[self._groups[index]].append(index)
        paths = [min(self._records[index].path for index in own) for own in members.values()]
        # Where the folders tell the photos apart, as in SCENE/left.jpg, the names alone cannot.
        by_folder = len({*map(original_name, paths)}) < min(_FEWEST_NAMES, len(paths))
        names = [f"{path.parent.name}/" * by_folder + original_name(path) for path in paths]
        if len(set(names)) == 1:  # They all had one name before an export.
            names = [path.name for path in paths]
        return [
            _Group(tuple(own), _labels(self._records[index] for index in own), _draw(name))
            for own, name in zip(members.values(), names, strict=True)
        ]

    def _mask(self, records: Iterable[Record]) -> np.ndarray:
        mask = np.zeros(len(self._groups), dtype=bool)
        mask[[self._index[record.path] for record in records]] = True
        return mask

    def _records_in(self, mask: np.ndarray) -> list[Record]:
        return [record for record, chosen in zip(self._records, mask, strict=False) if chosen]

    def _describe(
        self, pools: Sequence[Sequence[Record]], val: Sequence[Record], fold: Fold | None
    ) -> None:
        data, pooled = self._data, [record for pool in pools for record in pool]
        where = "" if data.unsplit is None else f" in {len(pools)} of the folders"
        data.notes.append(
            f"Fold {fold[0]} of {fold[1]} holds out {len(val)} of the {len(pooled)} images."
            if fold
            else f"There is no validation split{where}, so {len(val)} of the {len(pooled)} "
            "training images are held out for it (data.val_fraction)."
        )
        groups = len({data.groups[record.path] for record in pooled})
        if self._cut_clips:
            data.notes.append(
                "They look like one clip, or one for each class. So a stretch is held out, and the "
                f"{len(data.gap)} images beside it are not used. The score holds only for these "
                "scenes."
            )
        elif groups < len(pooled):
            data.notes.append(f"Copies and frames of a clip stay together, in {groups} groups.")
        if unlearned := sorted(_labels(pooled) - _labels(data.splits.get("train", []))):
            names = ", ".join(data.classes[label] for label in unlearned if label != _ANY_CLASS)
            data.notes.append(f"No training image shows {names}. Label more, to learn it.")
        if unscored := sorted(_labels(pooled) - _labels(data.splits["val"])):
            names = ", ".join(data.classes[label] for label in unscored)
            data.notes.append(f"No validation image shows {names}. Label more, to get a score.")


def _drawn(
    free: Sequence[_Group],
    held_out: Collection[Record],
    trained: Collection[Record],
    fraction: float,
    needed: bool,
) -> Collection[_Group]:
    """The free groups to hold out. A class gets one on each side if it has two."""
    ranked = sorted(free, key=lambda group: group.draw)
    val = {group for group in ranked if group.draw < fraction}
    total = len(held_out) + len(trained) + sum(len(group.members) for group in ranked)

    def size(groups: Iterable[_Group]) -> int:
        return len(held_out) + sum(len(group.members) for group in groups)

    large = any(len(group.members) > max(3, _LARGE_SHARE * total) for group in ranked)
    # The images may also have been chosen by their draws, as another run's validation split was.
    chosen_before = size(val) > (1 + fraction) / 2 * total
    if chosen_before or (large and not 0.75 <= size(val) / (fraction * total) <= 1.25):
        val, missing = set(), fraction * total - len(held_out)
        for group in ranked:
            if len(group.members) < 2 * missing:  # which brings the size closer
                val.add(group)
                missing -= len(group.members)

    showing = defaultdict(list)
    for group in ranked:
        for label in group.labels:
            showing[label].append(group)
    in_val, in_train = _labels(held_out), _labels(trained)
    lacking = [c for c in sorted(showing.keys() - in_val) if val.isdisjoint(showing[c])]
    for label in sorted(showing.keys() - in_train, reverse=True):
        if val.issuperset(showing[label]):
            val.remove(showing[label][-1])
    # Each class takes its own lowest draw, which only a new photo can undercut.
    for label in lacking:
        for group in showing[label]:
            needs_it = any({*showing[c]} - val == {group} for c in group.labels - in_train)
            if group in val or (size([*val, group]) <= total // 2 and not needs_it):
                val.add(group)
                break
    if needed and not val and len(ranked) + bool(trained) > 1:  # even at the cost of a class
        val.update(sorted(ranked, key=lambda group: len(group.members) > total // 2)[:1])
    return val


def _fold_of(free: Sequence[_Group], fold: Fold, every_fold: bool) -> Collection[_Group]:
    """One of the folds. They are of like size, and each has its share of the rare classes."""
    if every_fold and 0 < len(free) < fold[1]:
        raise UserError(
            f"folds={fold[1]}, but the images that can be held out show only {len(free)} different "
            "scenes. Lower it, or add images."
        )
    counts = Counter(label for group in free for label in group.labels)
    folds: list[list[_Group]] = [[] for _ in range(fold[1])]
    sizes, shown = [0] * fold[1], [Counter[int]() for _ in folds]
    total = sum(len(group.members) for group in free)

    def rarest(group: _Group) -> int:
        return min(sorted(group.labels), key=counts.__getitem__)

    for group in sorted(free, key=lambda g: (-len(g.members), counts[rarest(g)], g.draw)):
        label, size = rarest(group), len(group.members)
        *_, index = min(
            (bool(sizes[i]), sizes[i] + size > total / fold[1] + 1, shown[i][label], sizes[i], i)
            for i in range(fold[1])
        )
        folds[index].append(group)
        sizes[index] += size
        shown[index].update(group.labels)
    return folds[fold[0] - 1]


def _labels(records: Iterable[Record]) -> frozenset[int]:
    shown = [[_ANY_CLASS, *record.truth.labels.tolist()] for record in records]
    return frozenset().union(*shown)


def _draw(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest(), "big") / 2**256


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
