"""Precision and recall: their curves, the threshold with the best F1, and their values there."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedet.detection import Detections, GroundTruth
from fusedet.metrics.matching import ImageMatches, match_detections

SCORE_THRESHOLD = 0.25
"""For a model whose validation has chosen none."""

Guess = tuple[str, float]
"""A classifier's likeliest class, and its probability."""


def analyse_detections(
    metrics: dict[str, Any],
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    score_threshold: float | None = None,
) -> list[ImageMatches]:
    """Match each image's boxes, and add precision and recall to COCO's `metrics`.

    They count the scores above `score_threshold`. Without one, they are at the best F1.
    """
    pairs = zip(truths, detections, strict=True)
    images = [match_detections(*pair, metrics["max_dets"]) for pair in pairs]
    best = metrics["best_f1"] = best_f1(curve(images))
    if score_threshold is None:
        score_threshold = best["score_threshold"] if best else SCORE_THRESHOLD
    kept, rows = [image.above(score_threshold) for image in images], metrics["per_class"].values()
    hits, boxes, objects = (
        np.bincount(np.concatenate(labels), minlength=len(rows)).tolist()
        for labels in (
            [image.labels[image.hits] for image in kept],
            [image.labels for image in kept],
            [image.object_labels for image in kept],
        )
    )
    for row, *counts in zip(rows, hits, boxes, objects, strict=True):
        row |= _precision_and_recall(*counts)
    overall = _precision_and_recall(sum(hits), sum(boxes), sum(objects))
    metrics |= {key: value or 0.0 for key, value in overall.items()}
    metrics["score_threshold"] = score_threshold
    return images


def analyse_guesses(
    metrics: dict[str, Any], truths: Sequence[str], guesses: Sequence[Guess]
) -> None:
    """Add each class's precision and recall to `metrics`, and their means over those present."""
    names = [name for name, _ in guesses]
    hits = Counter(truth for truth, name in zip(truths, names, strict=True) if truth == name)
    guessed, rows = Counter(names), metrics["per_class"]
    for name, row in rows.items():
        row |= _precision_and_recall(hits[name], guessed[name], row["images"])
    for key in ("precision", "recall"):
        metrics[key] = float(np.mean([row[key] or 0 for row in rows.values() if row["images"]]))


def _precision_and_recall(hits: int, answers: int, truths: int) -> dict[str, float | None]:
    return {
        "precision": hits / answers if answers else None,
        "recall": hits / truths if truths else None,
    }


class Curve(NamedTuple):
    """A precision-recall curve, with a point for each distinct score cut-off, highest first."""

    scores: NDArray[Any]
    precision: NDArray[Any]
    recall: NDArray[Any]
    f1: NDArray[Any]


def curve(images: Sequence[ImageMatches], label: int | None = None) -> Curve:
    """Compute the precision-recall curve of class `label`, or of all detections together."""
    scores, labels, hits, objects = (
        np.concatenate([getattr(image, column) for image in images])
        for column in ("scores", "labels", "hits", "object_labels")
    )
    if label is not None:
        scores, hits = scores[labels == label], hits[labels == label]
        objects = objects[objects == label]
    order = np.argsort(-scores)
    # No threshold can part equal scores.
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    found, kept = np.cumsum(hits[order])[ends], ends + 1
    recall, f1 = found / max(1, len(objects)), 2 * found / (kept + len(objects))
    return Curve(scores[order][ends], found / kept, recall, f1)


def best_f1(points: Curve) -> dict[str, float] | None:
    """The point with the best F1, and a threshold that its scores exceed. None without any hit."""
    if not points.f1.any():
        return None
    best = int(points.f1.argmax())
    dropped = points.scores[best + 1 :].max(initial=-np.inf)
    return {
        "score_threshold": _round_number_between(dropped, points.scores[best]),
        "f1": float(points.f1[best]),
        "precision": float(points.precision[best]),
        "recall": float(points.recall[best]),
    }


def _round_number_between(dropped: Any, kept: Any) -> float:
    """A round threshold just below `kept`, also when compared in the scores' own precision."""
    for digits in range(3, 12):
        nearest = math.floor(float(kept) * 10**digits)
        for threshold in (nearest / 10**digits, (nearest - 1) / 10**digits):
            if dropped <= kept.dtype.type(threshold) < kept:
                return threshold
    return float(dropped)
