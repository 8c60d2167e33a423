"""Samples and batches. Both are functions of (seed, epoch, index), and of nothing else."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from fusedet.data.augmentation import UNCHANGED_COLOUR, Array, Augmentation
from fusedet.data.framing import Framing
from fusedet.data.images import decode_image
from fusedet.data.records import Record
from fusedet.data.render import Sources
from fusedet.detection import Targets
from fusedet.detection.structures import PADDING_LABEL

Key = tuple[int, int]
"""(epoch, index)"""


class Sample(NamedTuple):
    pixels: Array
    window: Array
    colour: Array
    boxes: Array
    labels: Array
    record_index: int


class Batch(NamedTuple):
    sources: Sources
    targets: Targets
    """In the network's pixels."""
    indices: Tensor
    """[N]: each image's place among the records."""


class Samples(Dataset[Sample]):
    """Decodes images and draws their augmentation, if there is any."""

    def __init__(
        self,
        records: Sequence[Record],
        framing: Framing,
        augmentation: Augmentation | None = None,
        seed: int = 0,
    ) -> None:
        self.records = records
        self.framing = framing
        self.augmentation = augmentation
        self.seed = seed

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, key: Key) -> Sample:
        epoch, index = key
        record = self.records[index]
        single = ~record.truth.crowd
        boxes = record.truth.boxes[single] / ([record.width, record.height] * 2)
        image_size = (record.height, record.width)
        if self.augmentation is None:
            frame, colour = self.framing.frame(image_size), UNCHANGED_COLOUR
        else:
            rng = np.random.default_rng([self.seed, epoch, index])
            window = self.augmentation.draw_window(rng, boxes)
            frame = self.framing.frame(image_size, window, rng.random() < self.augmentation.flip)
            colour = self.augmentation.draw_colour(rng)
        pixels = decode_image(record.path, self.framing.size)
        boxes, in_view = frame.to_network(boxes)
        labels = record.truth.labels[single]
        window = frame.source_window(pixels.shape[0], pixels.shape[1])
        return Sample(pixels, window, colour, boxes[in_view], labels[in_view], index)


class EpochSampler(DistributedSampler[Key]):
    """Gives this rank's keys. They carry the epoch, so that workers need not be told of it."""

    def __iter__(self) -> Iterator[Key]:
        return ((self.epoch, index) for index in super().__iter__())  # type: ignore[misc]


def collate(samples: Sequence[Sample]) -> Batch:
    sizes = np.array([sample.pixels.shape[:2] for sample in samples])
    pixels = np.zeros((len(samples), *sizes.max(axis=0), 3), dtype=np.uint8)
    longest = max(1, *(len(sample.labels) for sample in samples))
    boxes = np.zeros((len(samples), longest, 4), dtype=np.float32)
    labels = np.full((len(samples), longest), PADDING_LABEL, dtype=np.int64)
    for row, sample in enumerate(samples):
        pixels[row, : sizes[row, 0], : sizes[row, 1]] = sample.pixels
        boxes[row, : len(sample.labels)] = sample.boxes
        labels[row, : len(sample.labels)] = sample.labels
    sources = Sources(
        torch.from_numpy(pixels),
        torch.from_numpy(sizes),
        torch.from_numpy(np.array([sample.window for sample in samples], dtype=np.float32)),
        torch.from_numpy(np.array([sample.colour for sample in samples], dtype=np.float32)),
    )
    targets = Targets(torch.from_numpy(boxes), torch.from_numpy(labels))
    return Batch(sources, targets, torch.tensor([sample.record_index for sample in samples]))
