"""Measuring a training set: its boxes in the network's input, what augmentation cuts off, and
the classes that it can turn into each other.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusedet.data.loading.augmentation import Array, Augmentation
from fusedet.data.loading.batches import Samples
from fusedet.data.loading.framing import Framing
from fusedet.data.records import Record

_DRAWS = 200
_LEAST_SHOWN = 0.8

_MAX_BOXES = 4000

_SIDES = (
    "l r left right east west cw ccw clockwise anticlockwise counterclockwise links rechts "
    "gauche droite izquierda derecha esquerda direita sinistra destra 左 右"
)
_ENDS = "up down upward downward upper lower top bottom north south oben unten haut bas 上 下"
_HUES = (
    "red orange amber yellow green cyan blue purple violet pink ripe unripe rot gelb grün blau "
    "rouge jaune vert bleu rojo amarillo verde azul 红 赤 黄 绿 緑 蓝 青"
)
_TELLING_WORDS = {"flip": _SIDES.split(), "vertical_flip": _ENDS.split(), "hue": _HUES.split()}
# A word ends where the case rises, and each Chinese character is one.
_WORD = re.compile(r"[\u4e00-\u9fff]|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z\u4e00-\u9fff]+|\d+")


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


def sample_boxes(records: Sequence[Record], framing: Framing) -> Tensor:
    """Sample xyxy boxes [M, 4] in the network's pixels, evenly across the data set."""
    total = sum(len(record.truth.labels) for record in records)
    found = [np.zeros((0, 4))]
    for record in records[:: max(1, math.ceil(total / _MAX_BOXES))]:
        boxes, in_view = input_boxes(record, framing)
        found.append(boxes[in_view])
    return torch.from_numpy(np.concatenate(found)).float()


def input_boxes(record: Record, framing: Framing) -> tuple[Array, Array]:
    """An image's training boxes in the network's pixels, with a mask of those that show."""
    size, fractions = (record.height, record.width), record.training_objects()[0]
    if (view := framing.view_of(size)) != size:  # Each goes to the middle of a tile.
        half = (fractions[:, 2:] - fractions[:, :2]) * np.divide(size, view)[::-1] / 2
        fractions = np.hstack((0.5 - half, 0.5 + half))
    return framing.frame(view).to_network(fractions)


def look_alikes(classes: Sequence[str]) -> dict[str, list[list[str]]]:
    """The groups of classes that differ only in what a key of `data.augment` changes, by key."""
    found = {}
    for key, telling in _TELLING_WORDS.items():
        groups = defaultdict(list)
        for name in classes:
            words = [word.casefold() for word in _WORD.findall(name)]
            if (rest := tuple(word for word in words if word not in telling)) != tuple(words):
                groups[rest].append(name)
        # Among the letters of an alphabet, L and R are no sides.
        if alike := [g for g in groups.values() if len(g) > 1 and not _are_letters(g, classes)]:
            found[key] = alike
    return found


def _are_letters(group: Sequence[str], classes: Sequence[str]) -> bool:
    letters = {name for name in classes if len(name) == 1 and name.isascii()}
    return letters > set(group)
