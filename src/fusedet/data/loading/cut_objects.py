"""Measuring how often augmentation shows only a part of an object."""

from collections.abc import Sequence

import numpy as np

from fusedet.data.loading.augmentation import Augmentation
from fusedet.data.loading.batches import Samples
from fusedet.data.loading.framing import Framing
from fusedet.data.records import Record

_DRAWS = 200
_LEAST_SHOWN = 0.8


def share_cut(records: Sequence[Record], framing: Framing, augmentation: Augmentation) -> float:
    """The share of training's boxes that show under 80% of their object. No image is decoded."""
    chosen = records[:: max(1, len(records) // _DRAWS)]
    samples, rng = Samples(chosen, framing, augmentation), np.random.default_rng(0)
    shown = [np.empty(0)]
    for draw in range(_DRAWS):
        for index, frame in samples.draw_frames(rng, draw % len(chosen), augmentation)[0]:
            shown.append(frame.shares_shown(chosen[index].training_objects()[0]))
    shares = np.concatenate(shown)
    return float((shares < _LEAST_SHOWN).sum() / max(1, len(shares)))
