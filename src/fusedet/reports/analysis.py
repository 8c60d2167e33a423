"""Precision, recall and the worst images, for validation and `eval` alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusedet.deploy.predictor import SCORE_THRESHOLD
from fusedet.detection import Detections, GroundTruth
from fusedet.detection.curves import best_f1, curve
from fusedet.detection.matching import ImageMatches, match_detections

Guess = tuple[str, float]
"""A classifier's likeliest class, and its probability."""

_WORST_IMAGES = 12


def analyse_detections(
    metrics: dict[str, Any],
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    score_threshold: float | None = None,
) -> list[ImageMatches]:
    """Match each image's boxes, and add precision and recall to COCO's `metrics`.

    They count the scores above `score_threshold`, which by default is that of the best F1.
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


def judged_threshold(metrics: Mapping[str, Any]) -> float:
    """The score above which mistakes are counted."""
    counted = metrics if "score_threshold" in metrics else metrics["best_f1"]
    return counted["score_threshold"] if counted else SCORE_THRESHOLD


def worst_images(images: Sequence[ImageMatches]) -> list[int]:
    """The indices of the images with the most false positives and missed objects."""
    mistakes = np.array([image.mistakes for image in images])
    return [int(i) for i in np.argsort(-mistakes, kind="stable")[:_WORST_IMAGES] if mistakes[i]]


def surest_mistakes(truths: Sequence[str], guesses: Sequence[Guess]) -> list[int]:
    """The indices of a classifier's wrong guesses with the highest probabilities."""
    wrong = [index for index, (name, _) in enumerate(guesses) if name != truths[index]]
    return sorted(wrong, key=lambda index: -guesses[index][1])[:_WORST_IMAGES]
