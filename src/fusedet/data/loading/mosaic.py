"""Mosaic augmentation: four images tiled into one input."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusedet.data.loading.augmentation import Array
from fusedet.data.loading.framing import Frame
from fusedet.data.records import Record

TILES = 4
_CENTRE_RANGE = (0.3, 0.7)
_SCALE_RANGE = (0.5, 1.0)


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
