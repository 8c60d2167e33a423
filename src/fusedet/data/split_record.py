"""The images that a run trained and validated on, as its checkpoints store them."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fusedet.data.records import DetectionData, Record
from fusedet.data.similarity import Sighting, appearance_of


class ImageKey(NamedTuple):
    """Identifies an image in any folder."""

    content: str
    """`Record.digest`, or "" if only the file is known."""
    file: str
    """A hash of the file's name and size, which tells copies apart."""

    @classmethod
    def of(cls, record: Record) -> "ImageKey":
        file = f"{record.path.name}/{record.path.stat().st_size}"
        return cls(record.digest, hashlib.sha256(file.encode(errors="replace")).hexdigest()[:12])


@dataclass(frozen=True)
class SplitRecord:
    """A run's images in each split. It includes those of the runs that it has learned from."""

    images: Mapping[str, Sequence[ImageKey]] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    """For each of the run's own splits, a hash of its images with their boxes and classes."""
    appearances: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Each `appearance_of` by `ImageKey.content`. It finds an image that was encoded again."""

    @classmethod
    def of(cls, data: DetectionData) -> "SplitRecord":
        splits = {split: records for split, records in data.splits.items() if split != "test"}
        splits |= {"gap": data.gap} if data.gap else {}
        known = [record for records in splits.values() for record in records if record.thumbnail]
        images = {
            split: [ImageKey.of(r) for r in records if r.digest or r.path.is_file()]
            for split, records in splits.items()
        }
        labels = {split: labels_digest(records, data.classes) for split, records in splits.items()}
        return cls(images, labels, {record.digest: appearance_of(record) for record in known})

    def after(self, earlier: "SplitRecord") -> "SplitRecord":
        """This record with an earlier run's images. What that trained on stays trained on."""
        own = {key for keys in self.images.values() for key in keys}
        own |= {key._replace(content="") for key in own}
        images = {split: list(keys) for split, keys in self.images.items()}
        for split, keys in earlier.images.items():
            known = set(images.get(split, ())) if split == "train" else own
            images.setdefault(split, []).extend(key for key in keys if key not in known)
        return SplitRecord(images, self.labels, {**earlier.appearances, **self.appearances})

    def absent_from(self, records: Sequence[Record]) -> list[tuple[Sighting, set[str]]]:
        """Its images of which `records` has no exact copy, each with its splits."""
        present = {record.digest for record in records}
        return [
            (Sighting(digest, appearance), self._splits[ImageKey(digest, "")])
            for digest, appearance in self.appearances.items()
            if digest not in present and ImageKey(digest, "") in self._splits
        ]

    def splits_of(self, record: Record) -> set[str]:
        """The splits that had this file or, failing that, a copy of it."""
        if not self._splits:
            return set()
        key = ImageKey.of(record)
        same_file = self._splits.get(key, set()) | self._splits.get(key._replace(content=""), set())
        return same_file or self._splits.get(key._replace(file=""), set())

    def packed(self, with_appearances: bool = True) -> dict[str, Any]:
        """The record for a checkpoint or, as plain values without any pixels, an exported file."""
        images = {split: " ".join(map(":".join, keys)) for split, keys in self.images.items()}
        packed: dict[str, Any] = {"images": images, "labels": dict(self.labels)}
        if with_appearances and self.appearances:
            table = torch.frombuffer(bytearray().join(self.appearances.values()), dtype=torch.uint8)
            packed["appearances"] = (
                " ".join(self.appearances),
                table.view(len(self.appearances), -1),
            )
        return packed

    @classmethod
    def unpacked(cls, stored: Mapping[str, Any]) -> "SplitRecord":
        images = {
            split: [ImageKey(*key.split(":")) for key in text.split()]
            for split, text in stored["images"].items()
        }
        digests, table = stored.get("appearances", ("", torch.empty(0)))
        appearances = dict(zip(digests.split(), map(bytes, table.numpy()), strict=True))
        return cls(images, stored["labels"], appearances)

    @cached_property
    def _splits(self) -> dict[ImageKey, set[str]]:
        splits = defaultdict(set)
        for split, keys in self.images.items():
            for key in keys:
                splits[key].add(split)
                if key.content:
                    splits[key._replace(file="")].add(split)
        return dict(splits)


def labels_digest(records: Sequence[Record], classes: Sequence[str]) -> str:
    """The same for the same images and labels, in any order and under any names."""
    images = []
    for record in records:
        boxes, labels, _, crowd, difficult = (column.tolist() for column in record.truth)
        objects = sorted(zip([classes[i] for i in labels], boxes, crowd, difficult, strict=True))
        images.append(ascii((record.digest or record.path.name, objects)))
    return hashlib.sha256("".join(sorted(images)).encode()).hexdigest()[:16]
