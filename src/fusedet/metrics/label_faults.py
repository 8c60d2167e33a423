"""Ranking likely faults in labels, by where a model's detections contradict them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedet.detection.structures import Detections, GroundTruth
from fusedet.metrics.matching import MIN_IOU, match_detections, overlaps

Kind = Literal["missing", "class", "position"]

# IoUs: of a box that is surely misplaced, of one that is right, and below which two are unrelated.
_MISPLACED, _WELL_PLACED, _UNRELATED = 0.45, 0.7, 0.15
# A class with few detections borrows this many from all the classes.
_BORROWED = 5
_SCORE_BANDWIDTH = 0.05
_SCORES = np.linspace(0, 1, 51)
_LEAST_SCORE = 0.1
# What speaks for a label that no detection backs. Models misplace boxes more than they misname.
_BENEFIT_OF_DOUBT: dict[Kind, float] = {"class": 0.1, "position": 0.3}
# A wrong label has two witnesses, the label and the detection. A missing one has only one.
_MISSING_POWER = 3
_HABITUAL_RATE = 0.1


class Fault(NamedTuple):
    """A label that seems wrong or absent, and what the model sees there."""

    image: int
    """An index into the images."""
    kind: Kind
    score: float
    """From 0 to 1. Higher is likelier."""
    box: list[float]
    """The label's box, or the model's if the label is missing."""
    label: int | None
    """The label's class, or None if it is missing."""
    suggested_box: list[float]
    suggested_label: int


def find_faults(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], classes: int
) -> list[Fault]:
    """The likely faults in the labels of a set of images, the likeliest first."""
    trust = _trust_by_score(truths, detections, classes)
    faults = [
        fault
        for image, (truth, found) in enumerate(zip(truths, detections, strict=True))
        for fault in _image_faults(image, truth, found, trust)
    ]
    return sorted(_without_habits(faults, truths), key=lambda fault: -fault.score)


def _without_habits(faults: Sequence[Fault], truths: Sequence[GroundTruth]) -> Iterator[Fault]:
    """Lower the wrong classes of a pair that is confused so often that the model is to blame."""
    objects = Counter(label for truth in truths for label in truth.labels.tolist())
    confused: defaultdict[object, float] = defaultdict(float)
    for fault in faults:
        confused[fault.kind, fault.label, fault.suggested_label] += fault.score
    for fault in faults:
        others = confused[fault.kind, fault.label, fault.suggested_label] - fault.score
        rate = others / max(1, objects[fault.suggested_label]) if fault.kind == "class" else 0
        yield fault._replace(score=fault.score / (1 + (rate / _HABITUAL_RATE) ** 2))


def _trust_by_score(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], classes: int
) -> NDArray[Any]:
    """For each class and each of `_SCORES`, the share of such detections that have a label.

    Scores do not compare between classes, nor between models. And where labellers leave out many
    objects of a class, one more is no news.
    """
    hits, counts = np.zeros((2, classes, len(_SCORES)))
    for image in map(match_detections, truths, detections):
        place = image.labels, np.rint(image.scores * (len(_SCORES) - 1)).astype(int)
        np.add.at(hits, place, image.hits)
        np.add.at(counts, place, 1)
    kernel = np.exp(-0.5 * ((_SCORES[:, None] - _SCORES) / _SCORE_BANDWIDTH) ** 2)
    hits, counts = hits @ kernel, counts @ kernel
    pooled = (hits.sum(axis=0) + _SCORES) / (counts.sum(axis=0) + 1)
    return np.maximum.accumulate((hits + _BORROWED * pooled) / (counts + _BORROWED), axis=1)


def _image_faults(
    image: int, truth: GroundTruth, found: Detections, trust: NDArray[Any]
) -> Iterator[Fault]:
    boxes, scores, labels = (column.numpy() for column in found)
    belief = np.array(
        [np.interp(score, _SCORES, own) for score, own in zip(scores, trust[labels], strict=True)]
    )
    overlap, same = overlaps(boxes, truth.boxes, truth.crowd), labels[:, None] == truth.labels
    placed, matched = _ramp(overlap, _MISPLACED, _WELL_PLACED), overlap >= MIN_IOU
    # A detection that another label accounts for says nothing against this one.
    other_class = _unclaimed(placed * same)[:, None] * ~same * matched
    other_place = _unclaimed(placed)[:, None] * same * (overlap >= _UNRELATED)
    alone = _unclaimed(_ramp(overlap, _UNRELATED, MIN_IOU))
    candidates: list[tuple[float, Kind, int, int | None]] = [
        (score, "missing", row, None)
        for row, score in enumerate((belief * alone) ** _MISSING_POWER)
    ]
    evidence: dict[Kind, tuple[NDArray[Any], NDArray[Any]]] = {
        "class": (other_class, same * matched),
        "position": (other_place, same * placed),
    }
    for kind, (against, backing) in evidence.items():
        doubt = belief[:, None] * against * ~truth.crowd
        support = (belief[:, None] * backing).max(axis=0, initial=0)
        table = (1 - support) * doubt / (doubt + support + _BENEFIT_OF_DOUBT[kind])
        candidates += [(table[d, m], kind, d, m) for d, m in np.argwhere(table >= _LEAST_SCORE)]

    # An object and a label each get one finding, the strongest.
    reported, blamed = np.zeros(len(boxes), dtype=bool), set()
    for score, kind, row, column in sorted(candidates, key=lambda entry: -entry[0]):
        if score < _LEAST_SCORE or reported[row] or column in blamed:
            continue
        reported |= overlaps(boxes[[row]], boxes)[0] > MIN_IOU
        box, label = boxes[row], None
        if column is not None:
            box, label = truth.boxes[column], int(truth.labels[column])
            blamed.add(column)
        suggestion = boxes[row].tolist(), int(labels[row])
        yield Fault(image, kind, float(score), box.tolist(), label, *suggestion)


def _ramp(values: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    return ((values - low) / (high - low)).clip(0, 1)


def _unclaimed(claims: NDArray[Any]) -> NDArray[Any]:
    """For each detection, what the strongest label's claim [D, M] leaves of it."""
    return 1 - claims.max(axis=1, initial=0)
