"""Placing source images in an input: four as a mosaic, each aimed at whole objects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusedet.data.loading.augmentation import Array, area, centres_inside, shared_area
from fusedet.data.loading.framing import Frame
from fusedet.data.records import Record

TILES = 4
_CENTRE_RANGE = (0.3, 0.7)
_SCALE_RANGE = (0.5, 1.0)

_TRIALS = 16
# The object fills at most this share of the view, unless that takes more than this much zoom.
_MOST_FILLED, _MOST_ZOOM_OUT = 0.9, 2.5
# An object is cut if the share of its area that shows is between these.
_HIDDEN, _WHOLE = 0.1, 0.9


def cumulative_odds(records: Sequence[Record], balance: float) -> Array:
    """The cumulative distribution over records for class-balanced sampling.

    A record's weight is its rarest class's inverse frequency, to the power `balance`.
    """
    present = [np.unique(record.truth.labels) for record in records]
    images = np.bincount(np.concatenate(present).astype(int))
    rarest = np.array([images[own].min() if len(own) else len(records) for own in present])
    totals = np.cumsum((len(records) / rarest) ** balance)
    return totals / totals[-1]


def draw_others(rng: np.random.Generator, count: int, odds: Array | None) -> list[int]:
    """Sample the record indices of a mosaic's other tiles, uniformly if `odds` is None."""
    drawn = (
        rng.integers(count, size=TILES - 1)
        if odds is None
        else odds.searchsorted(rng.random(TILES - 1))
    )
    return [int(index) for index in drawn]


def arrange_mosaic(rng: np.random.Generator, frames: Sequence[Frame]) -> list[Frame]:
    """Shrinks four frames and lays them around a random point, each cut to its quarter."""
    centre = rng.uniform(*_CENTRE_RANGE, 2)
    tiles = []
    for frame, corner in zip(frames, np.array([[0, 0], [1, 0], [0, 1], [1, 1]]), strict=True):
        scale = rng.uniform(*_SCALE_RANGE)
        start = centre - scale * (1 - corner)
        region = np.concatenate((np.maximum(start, 0), np.minimum(start + scale, 1)))
        start = np.where(frame.mirrored, 1 - start - scale, start)  # A window precedes its flips.
        extent = (frame.window[2:] - frame.window[:2]) / scale
        origin = frame.window[:2] - start * extent
        tiles.append(
            replace(frame, window=np.concatenate((origin, origin + extent)), region=region)
        )
    return tiles


def aim_at_object(rng: np.random.Generator, frame: Frame, boxes: Array, within: Array) -> Frame:
    """Moves a frame until its region shows an object `within` a window whole, and cuts few others.

    A cut object's box is loose around the part that shows, which teaches sloppy edges.
    """
    near = boxes[centres_inside(boxes, within)]
    if not len(near):
        return frame
    box_start, box_end = rng.choice(near).reshape(2, 2)
    start, end = frame.region.reshape(2, 2)
    extent = frame.window[2:] - frame.window[:2]
    filled = (box_end - box_start) / (extent * (end - start))
    extent = extent * np.clip(filled.max() / _MOST_FILLED, 1, _MOST_ZOOM_OUT)
    view = extent * (end - start)
    corners = box_start + rng.random((_TRIALS, 2)) * (box_end - box_start - view)
    # A view lies within the image, or else around it.
    corners = corners.clip(np.minimum(0, 1 - view), np.maximum(0, 1 - view))
    shown = shared_area(boxes, np.hstack((corners, corners + view))[:, None]) / area(boxes)
    whole, cut = (shown >= _WHOLE).sum(axis=1), ((shown > _HIDDEN) & (shown < _WHOLE)).sum(axis=1)
    origin = corners[(whole - 2 * cut).argmax()] - np.where(frame.mirrored, 1 - end, start) * extent
    return replace(frame, window=np.concatenate((origin, origin + extent)))
