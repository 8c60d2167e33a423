"""The dataset, sampler and collate function. A sample depends only on (seed, epoch, index)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from fusedet.data.images import DecodedImage, Jpeg, decode_image, kept_size, read_plain_jpeg
from fusedet.data.loading.augmentation import UNCHANGED_COLOUR, Array, Augmentation, rotate_boxes
from fusedet.data.loading.framing import Frame, Framing
from fusedet.data.loading.large_images import draw_view, part_in_view, views_per_epoch
from fusedet.data.loading.mosaic import aim_at_object, arrange_mosaic, cumulative_odds, draw_others
from fusedet.data.loading.render import Sources
from fusedet.data.loading.worker_memory import ImageCache, PackedRecords
from fusedet.data.records import Record
from fusedet.detection import Targets
from fusedet.detection.structures import PADDING_LABEL, Size

Key = tuple[int, int]
"""(epoch, index)"""


class Tile(NamedTuple):
    """One source image of a sample, with its augmentation and boxes. A mosaic has four."""

    pixels: Array | Jpeg
    window: Array
    colour: Array
    region: Array
    boxes: Array
    labels: Array


class Sample(NamedTuple):
    tiles: list[Tile]
    record_index: int
    size: Size | None = None
    angle: float = 0.0


@dataclass(frozen=True)
class EncodedTiles:
    """A batch's tiles that are still encoded JPEGs. `Sources.pixels` holds only the others."""

    rows: list[int]
    paths: list[Path]
    data: Tensor
    lengths: list[int]


class Batch(NamedTuple):
    sources: Sources
    targets: Targets
    """The padded boxes, in the network's pixels, and their labels."""
    indices: Tensor
    """[N]: each image's record index."""
    undecoded: EncodedTiles | None = None
    size: Size | None = None
    """The size to render at in training. None, without augmentation, means the framing's size."""
    angles: Tensor | None = None
    """[N]: the radians by which the rendered images have yet to be turned, as their boxes are."""

    def with_tables(self, convert: Callable[[Any], Any]) -> "Batch":
        """A copy with `convert` applied to each tensor that a step reads, except the pixels."""
        return self._replace(
            sources=Sources(self.sources.pixels, *map(convert, self.sources[1:])),
            targets=Targets(*map(convert, self.targets)),
            angles=None if self.angles is None else convert(self.angles),
        )


class Samples(Dataset[Sample]):
    """A dataset that decodes images and samples their augmentation parameters, if any.

    With `leave_jpegs`, plain JPEG files stay encoded, for `transfer` to decode.
    With augmentation and a tiled framing, a large image gives several samples, each of one tile.
    """

    def __init__(
        self,
        records: Sequence[Record],
        framing: Framing,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        leave_jpegs: bool = False,
    ) -> None:
        self.records = PackedRecords(records)
        self.tiled = framing.tiled and augmentation is not None
        self._decoded_for = None if self.tiled else framing.size
        sizes = [kept_size((r.height, r.width), self._decoded_for) for r in records]
        self.cache = ImageCache(sizes)
        views = views_per_epoch(records, framing) if self.tiled else 1
        self._record_indices = np.arange(len(records)).repeat(views)
        self.leave_jpegs = leave_jpegs
        self.framing = framing
        self.augmentation = augmentation
        self.seed = seed
        self.first_plain_epoch: int | None = None
        balance = augmentation.balance if augmentation and records else 0
        self._odds = cumulative_odds(records, balance) if balance else None

    def __len__(self) -> int:
        return len(self._record_indices)

    def __getitem__(self, key: Key) -> Sample:
        epoch, index = key[0], int(self._record_indices[key[1]])
        record, augmentation = self.records[index], self.augmentation
        if augmentation is None:
            frame = self.framing.frame((record.height, record.width))
            return Sample([self._tile(index, record, frame, UNCHANGED_COLOUR)], index)
        if self.first_plain_epoch is not None and epoch >= self.first_plain_epoch:
            augmentation = augmentation.plain()
        rng = np.random.default_rng([self.seed, *key])
        frames, colour = self.draw_frames(rng, index, augmentation)
        tiles = [self._tile(i, self.records[i], frame, colour) for i, frame in frames]
        size, angle = frames[0][1].size, 0.0
        if augmentation.rotate:
            angle = math.radians(rng.uniform(-augmentation.rotate, augmentation.rotate))
            tiles = [_rotated(tile, angle, size) for tile in tiles]
        return Sample(tiles, index, size, angle)

    def draw_frames(
        self, rng: np.random.Generator, index: int, augmentation: Augmentation
    ) -> tuple[list[tuple[int, Frame]], Array]:
        """Sample each tile's record index and frame, and their colour jitter."""
        indices, patches = [index], [self._draw_frame(rng, self.records[index], augmentation)]
        colour, frames = augmentation.draw_colour(rng), patches
        if rng.random() < augmentation.mosaic:
            indices += draw_others(rng, len(self.records), self._odds)
            patches += [self._draw_frame(rng, self.records[i], augmentation) for i in indices[1:]]
            frames = arrange_mosaic(rng, patches)
        if augmentation.whole_objects:
            frames = [
                aim_at_object(rng, frame, self.records[i].training_objects()[0], patch.window)
                for i, frame, patch in zip(indices, frames, patches, strict=True)
            ]
        return list(zip(indices, frames, strict=True)), colour

    def _draw_frame(
        self, rng: np.random.Generator, record: Record, augmentation: Augmentation
    ) -> Frame:
        boxes, size = record.training_objects()[0], self.framing.size
        start, end = np.tile(draw_view(rng, record, self.framing).reshape(2, 2), 2)
        window = start + (end - start) * augmentation.draw_window(
            rng, (boxes - start) / (end - start)
        )
        flipped = rng.random() < augmentation.flip
        frame = self.framing.frame((record.height, record.width), window, flipped)
        patch = augmentation.draw_patch(rng, frame.window, boxes, size)
        # Nothing is drawn for it while it is off, so that a resumed run keeps its samples.
        upside_down = augmentation.vertical_flip > 0 and rng.random() < augmentation.vertical_flip
        size = augmentation.patch_size(size)
        return replace(frame, window=patch, size=size, upside_down=upside_down)

    def _tile(self, index: int, record: Record, frame: Frame, colour: Array) -> Tile:
        path, size, scaling = record.path, self.framing.size, self.framing.scaling
        jpeg = read_plain_jpeg(path, size) if self.leave_jpegs and not self.tiled else None
        pixels = jpeg or self.cache.get(
            index, lambda: decode_image(path, self._decoded_for, scaling)
        )
        boxes, labels = record.training_objects()
        boxes, in_view = frame.to_network(boxes)
        window = frame.source_window(pixels.shape[0], pixels.shape[1])
        if self.tiled and not isinstance(pixels, Jpeg):  # or a batch would hold whole photos
            pixels, window = part_in_view(pixels, window, frame.size)
        return Tile(pixels, window, colour, frame.region, boxes[in_view], labels[in_view])


def _rotated(tile: Tile, angle: float, size: Size) -> Tile:
    boxes, in_view = rotate_boxes(tile.boxes, angle, size)
    return tile._replace(boxes=boxes[in_view], labels=tile.labels[in_view])


class EpochSampler(DistributedSampler[Key]):
    """Yields this rank's (epoch, index) keys, so that workers need not be told the epoch."""

    def __iter__(self) -> Iterator[Key]:
        return ((self.epoch, index) for index in super().__iter__())  # type: ignore[misc]


def collate(samples: Sequence[Sample]) -> Batch:
    indices = torch.tensor([sample.record_index for sample in samples])
    tiles = [sample.tiles[0] for sample in samples]
    tiles += [tile for sample in samples for tile in sample.tiles[1:]]
    owners = [row for row, sample in enumerate(samples) for _ in sample.tiles[1:]]
    sources, targets = _padded_sources(tiles, owners), _padded_targets(samples)
    angles = [sample.angle for sample in samples]
    turns = torch.tensor(angles) if any(angles) else None
    return Batch(sources, targets, indices, _undecoded(tiles), samples[0].size, turns)


def plain_sources(
    images: Sequence[DecodedImage], framing: Framing, pixels: torch.device | Tensor
) -> Sources:
    """Batch unlabelled images for `render`, framed as `Samples` does without augmentation.

    `pixels` is the tensor to copy them into, or the device for one. The tables are on the CPU.
    """
    sizes = [image.pixels.shape[:2] for image in images]
    if not isinstance(pixels, Tensor):
        shape = (len(images), *np.max(sizes, axis=0), 3)
        pixels = torch.empty(shape, dtype=torch.uint8, device=pixels)
    rows = []
    for padded, (own, size), (height, width) in zip(pixels, images, sizes, strict=True):
        padded[:height, :width] = own if isinstance(own, Tensor) else torch.tensor(own)
        frame = framing.frame(size)
        rows.append((frame.source_window(height, width), UNCHANGED_COLOUR, frame.region))
    windows, colours, regions = (
        torch.from_numpy(np.array(column, np.float32)) for column in zip(*rows, strict=True)
    )
    owners = torch.empty(0, dtype=torch.int64)
    return Sources(pixels, torch.tensor(sizes), windows, colours, regions, owners)


def _undecoded(tiles: Sequence[Tile]) -> EncodedTiles | None:
    files = {row: tile.pixels for row, tile in enumerate(tiles) if isinstance(tile.pixels, Jpeg)}
    if not files:
        return None
    paths, contents, _ = zip(*files.values(), strict=True)
    # One tensor, since each takes a piece of shared memory on its way from a worker.
    data = torch.frombuffer(bytearray().join(contents), dtype=torch.uint8)
    return EncodedTiles(list(files), list(paths), data, [len(content) for content in contents])


def _padded_sources(tiles: Sequence[Tile], owners: Sequence[int]) -> Sources:
    sizes = np.array([tile.pixels.shape[:2] for tile in tiles])
    decoded = [tile.pixels for tile in tiles if not isinstance(tile.pixels, Jpeg)]
    pixels = np.zeros((len(decoded), *sizes.max(axis=0), 3), dtype=np.uint8)
    for padded, image in zip(pixels, decoded, strict=True):
        padded[: image.shape[0], : image.shape[1]] = image

    def stacked(field: str) -> Tensor:
        return torch.from_numpy(np.array([getattr(t, field) for t in tiles], dtype=np.float32))

    return Sources(
        torch.from_numpy(pixels),
        torch.from_numpy(sizes),
        stacked("window"),
        stacked("colour"),
        stacked("region"),
        torch.tensor(owners, dtype=torch.int64),
    )


def _padded_targets(samples: Sequence[Sample]) -> Targets:
    counts = [sum(len(tile.labels) for tile in sample.tiles) for sample in samples]
    boxes = np.zeros((len(samples), max(1, *counts), 4), dtype=np.float32)
    labels = np.full(boxes.shape[:2], PADDING_LABEL, dtype=np.int64)
    for row, (sample, count) in enumerate(zip(samples, counts, strict=True)):
        boxes[row, :count] = np.concatenate([tile.boxes for tile in sample.tiles])
        labels[row, :count] = np.concatenate([tile.labels for tile in sample.tiles])
    return Targets(torch.from_numpy(boxes), torch.from_numpy(labels))
