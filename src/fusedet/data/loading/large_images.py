"""Training on tiles of large images: when it is needed, and which tiles are shown."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusedet.data.loading.augmentation import Array
from fusedet.data.loading.framing import WHOLE_IMAGE, Framing
from fusedet.data.records import Record
from fusedet.detection.structures import Size

SMALL_SIDE = 10
"""In the network's pixels. Thinner objects are often missed."""

# The shrinking of a side that tiles would spare. Less counts in an image that no input could hold.
_MUCH_SHRUNK, _SHRUNK, _LARGE_AREA = 2.5, 1.5, 1_200_000
# The other tiles lie anywhere, since most of what tiled inference sees is background.
_AIMED_SHARE = 0.75
# A tile's sides as multiples of the input's, and a side that holds any image.
_ZOOMS, _ENDLESS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8), 2**30
_SLACK = 0.05


def share_shrunk_away(records: Sequence[Record], framing: Framing) -> float:
    """The share of the objects that are small in the input, and far larger in their images."""
    lost = [np.empty(0, dtype=bool)]
    for record in records:
        window = framing.frame((record.height, record.width)).window
        zoom = framing.size[::-1] / ((window[2:] - window[:2]) * [record.width, record.height])
        least = _SHRUNK if record.height * record.width > _LARGE_AREA else _MUCH_SHRUNK
        if zoom.prod() * least**2 < 1:
            boxes = record.truth.boxes[~record.truth.crowd]
            lost.append(((boxes[:, 2:] - boxes[:, :2]) * zoom).min(axis=1) < SMALL_SIDE)
    objects = sum(int((~record.truth.crowd).sum()) for record in records)
    return int(np.concatenate(lost).sum()) / max(1, objects)


def share_larger_than_tiles(records: Sequence[Record], framing: Framing) -> float:
    """The share of the objects that no tile shows whole."""
    sides, views = _tiled_sides(records, framing, framing.tile_size or framing.size)
    return _mean(sides > views)


def best_tile(records: Sequence[Record], framing: Framing) -> Size | None:
    """The tile at which the fewest objects are too large or too thin, or None if no tile helps."""

    def lost(tile: Size) -> float:
        sides, views = _tiled_sides(records, framing, tile)
        return _mean((sides > views) | (sides / views * framing.size[::-1] < SMALL_SIDE))

    tiles = [(round(zoom * framing.size[0]), round(zoom * framing.size[1])) for zoom in _ZOOMS]
    losses = [lost(tile) for tile in tiles]
    # The finest that is nearly as good as any.
    tile = next(t for t, loss in zip(tiles, losses, strict=True) if loss <= min(losses) + _SLACK)
    return tile if lost(tile) < lost((_ENDLESS, _ENDLESS)) else None


def _tiled_sides(records: Sequence[Record], framing: Framing, tile: Size) -> tuple[Array, Array]:
    """Each object's width and height, and those of the view that it is seen in."""
    framing, sides, views = replace(framing, tiled=True, tile_size=tile), [], []
    for record in records:
        size = (record.height, record.width)
        boxes = record.training_objects()[0]
        sides.append((boxes[:, 2:] - boxes[:, :2]) * size[::-1])
        views.append(np.broadcast_to(framing.view_of(size)[::-1], sides[-1].shape))
    return np.concatenate(sides), np.concatenate(views)


def _mean(either_side: Array) -> float:
    return float(either_side.any(axis=1).sum() / max(1, len(either_side)))


def typical_view(records: Sequence[Record], framing: Framing) -> Size:
    """How many pixels of an image fill the input in training: the scale that tiles keep."""
    if framing.tiled:
        return framing.tile_size or framing.size
    sizes = np.array([(record.height, record.width) for record in records], dtype=float)
    if framing.resize == "letterbox":
        sizes = (sizes / framing.size).max(axis=1, keepdims=True) * framing.size
    # By area and by shape, so that upright and lying photos of one camera give a square.
    logs = np.log(sizes)
    shape = (logs - logs.mean(axis=1, keepdims=True)).mean(axis=0)
    height, width = np.exp(np.median(logs.mean(axis=1)) + shape).round().astype(int).tolist()
    return height, width


def views_per_epoch(records: Sequence[Record], framing: Framing) -> list[int]:
    """How often an epoch shows each image: once for each tile, and at most once for each object."""
    counts = []
    for record in records:
        size = (record.height, record.width)
        tiles = round(math.prod(size) / math.prod(framing.view_of(size)))
        counts.append(max(1, min(tiles, len(record.truth.labels))))
    return counts


def draw_view(rng: np.random.Generator, record: Record, framing: Framing) -> Array:
    """Sample a tile's window, in fractions of the image. Most hold an object's centre."""
    size = (record.height, record.width)
    if (view := framing.view_of(size)) == size:
        return WHOLE_IMAGE
    extent, boxes = np.divide(view, size)[::-1], record.training_objects()[0]
    point = rng.random(2)
    if len(boxes) and rng.random() < _AIMED_SHARE:
        point = rng.choice(boxes).reshape(2, 2).mean(axis=0)
    corner = (point - rng.random(2) * extent).clip(*np.sort([(0, 0), 1 - extent], axis=0))
    return np.concatenate((corner, corner + extent))


def part_in_view(pixels: Array, window: Array, size: Size) -> tuple[Array, Array]:
    """Crop to the pixels that render `window` at `size`, and give the window among them."""
    corners, whole = window.reshape(2, 2), np.array(pixels.shape[1::-1])
    low, high = np.sort(corners, axis=0)
    reach = np.maximum((high - low) / size[::-1], 1) + 1  # of the resampling filter
    start = np.floor(low - reach).clip(0, whole - 1).astype(int)
    end = np.ceil(high + reach).clip(start + 1, whole).astype(int)
    return pixels[start[1] : end[1], start[0] : end[0]].copy(), (corners - start).ravel()
