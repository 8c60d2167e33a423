"""A model's mistakes, as the sections of report.html and as `eval`'s pictures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusedet.data import Record
from fusedet.data.scaling import DEFAULT_SCALING, Scaling
from fusedet.metrics.matching import ImageMatches
from fusedet.metrics.mistakes import (
    confusion_matrix,
    error_breakdown,
    surest_mistakes,
    worst_images,
)
from fusedet.metrics.precision_recall import Curve, Guess, curve
from fusedet.reports.charts import confusion_chart, curves_chart, errors_chart, save_chart
from fusedet.reports.page import LineChart, Points, line_chart
from fusedet.reports.photos import Box, Photo, image_of, save_sheet

# An untrained model's false boxes would hide the photo.
_MAX_FALSE_BOXES = 25
_MAX_CURVES, _MAX_CONFUSIONS, _MAX_DIFFERING = 8, 10, 12
_KEY = "Green: right. Red: false. Yellow: missed."


def mistake_sections(
    results: Sequence[Any],
    metrics: Mapping[str, Any],
    records: Sequence[Record] = (),
    pictures: Path | None = None,
    scaling: Scaling = DEFAULT_SCALING,
) -> dict[str, Any]:
    """The variables of report.html's template that show the mistakes.

    Args:
        results: Each image's matches, or a classifier's guess, as `Evaluator.analyse` gives them.
        metrics: Their figures.
        records: The images. Without them the worst ones are not shown.
        pictures: A folder in which to write the same as PNG files.
        scaling: The model's, so that the images are shown as it saw them.
    """
    sections = _of_detector if "map" in metrics else _of_classifier
    return sections(results, metrics, records, pictures, scaling)


def differing_photos(
    results: Sequence[Sequence[Any]],
    comparison: Mapping[str, Any],
    records: Sequence[Record],
    scalings: Sequence[Scaling],
) -> list[Photo]:
    """The images on which two models differ most, each as the first and as the second sees it."""
    classes, judged = list(comparison["models"][0]["per_class"]), []
    for own, metrics in zip(results, comparison["models"], strict=True):
        judged.append(
            [r.above(metrics["score_threshold"]) for r in own] if "map" in metrics else own
        )

    def difference(index: int) -> float:
        a, b = (own[index] for own in judged)
        if not isinstance(a, ImageMatches):
            return float(a[0] != b[0]) * (a[1] + b[1])
        return int((a.missed != b.missed).sum() + abs((~a.hits).sum() - (~b.hits).sum()))

    photos = []
    ranked = sorted(filter(difference, range(len(results[0]))), key=difference, reverse=True)
    for index in ranked[:_MAX_DIFFERING]:
        for letter, own, scaling in zip("AB", judged, scalings, strict=True):
            record, result = records[index], own[index]
            if isinstance(result, ImageMatches):
                photo = with_verdicts(record, result, classes, scaling)
            else:
                photo = _with_guess(record, result, classes, scaling)
            photos.append(photo._replace(caption=f"{letter}: {photo.caption}"))
    return photos


def _with_guess(record: Record, guess: Guess, classes: Sequence[str], scaling: Scaling) -> Photo:
    truth = classes[record.truth.labels[0]]
    return Photo(
        image_of(record, scaling),
        f"{truth}, taken for {guess[0]} {guess[1]:.2f}: {record.path.name}",
    )


def _of_detector(
    images: Sequence[ImageMatches],
    metrics: Mapping[str, Any],
    records: Sequence[Record],
    pictures: Path | None,
    scaling: Scaling,
) -> dict[str, Any]:
    rows, threshold = metrics["per_class"], metrics["score_threshold"]
    classes, kept = list(rows), [image.above(threshold) for image in images]
    curves = {n: curve(images, label) for label, n in enumerate(classes) if rows[n]["objects"]}
    overall, errors = curve(images), error_breakdown(kept)
    matrix = confusion_matrix(kept, len(classes))
    worst = [
        with_verdicts(records[i], kept[i], classes, scaling) for i in worst_images(kept) if records
    ]
    if pictures:
        setting = f"At IoU 0.5 and score_threshold={threshold}"
        chart = confusion_chart(matrix, [*classes, "(no object)"], [*classes, "(missed)"], setting)
        save_chart(chart, pictures / "confusion_matrix.png")
        save_chart(curves_chart(curves, overall, metrics), pictures / "pr_curves.png")
        save_chart(errors_chart(errors, setting), pictures / "errors.png")
        if worst:
            save_sheet(worst, pictures / "worst_images.png", f"{setting}.", _KEY)
    return {
        "threshold_charts": _threshold_charts(curves, overall, rows),
        "errors": errors,
        "confusions": _commonest(matrix[:-1, :-1], classes),
        "worst": worst,
    }


def _of_classifier(
    guesses: Sequence[Guess],
    metrics: Mapping[str, Any],
    records: Sequence[Record],
    pictures: Path | None,
    scaling: Scaling,
) -> dict[str, Any]:
    classes = list(metrics["per_class"])
    truths = [classes[record.truth.labels[0]] for record in records]
    names = list(dict.fromkeys([*classes, *(name for name, _ in guesses)]))  # The model has others.
    matrix = np.zeros((len(names), len(names)), dtype=np.int64)
    for truth, (name, _) in zip(truths, guesses, strict=True):
        matrix[names.index(truth), names.index(name)] += 1
    worst = [
        _with_guess(records[i], guesses[i], classes, scaling)
        for i in surest_mistakes(truths, guesses)
    ]
    if pictures:
        chart = confusion_chart(matrix, names, names, "Images")
        save_chart(chart, pictures / "confusion_matrix.png")
        if worst:
            save_sheet(worst, pictures / "worst_images.png", "The surest mistakes.")
    return {"confusions": _commonest(matrix, names), "worst": worst}


def _commonest(matrix: np.ndarray, names: Sequence[str]) -> list[tuple[tuple[str, str], int]]:
    pairs = {(names[a], names[b]): int(matrix[a, b]) for a, b in np.argwhere(matrix) if a != b}
    return Counter(pairs).most_common(_MAX_CONFUSIONS)


def _threshold_charts(
    curves: Mapping[str, Curve], overall: Curve, rows: Mapping[str, Mapping[str, Any]]
) -> list[LineChart | None]:
    def points(across: np.ndarray, up: np.ndarray) -> Points:
        return list(zip(across.tolist(), up.tolist(), strict=True))

    worst = sorted(curves, key=lambda name: rows[name]["map50"] or 0)[:_MAX_CURVES]
    by_recall = {name: points(curves[name].recall, curves[name].precision) for name in worst}
    figures = zip(("precision", "recall", "F1"), overall[1:], strict=True)
    by_score = {name: points(overall.scores, values) for name, values in figures}
    which = f"the {_MAX_CURVES} worst classes" if len(curves) > _MAX_CURVES else "each class"
    return [
        line_chart(f"Precision of {which}", "Recall", by_recall, "xy"),
        line_chart("All boxes together", "Score threshold", by_score, "xy"),
    ]


def with_verdicts(
    record: Record, image: ImageMatches, classes: Sequence[str], scaling: Scaling
) -> Photo:
    """An image with its right and false boxes and its missed objects."""
    sides = [record.width, record.height] * 2
    false = np.flatnonzero(~image.hits)
    boxes = [
        Box(image.boxes[i] / sides, f"{classes[image.labels[i]]} {image.scores[i]:.2f}", kind)
        for kind, chosen in (
            ("right", np.flatnonzero(image.hits)),
            ("false", false[:_MAX_FALSE_BOXES]),
        )
        for i in chosen
    ]
    missed = zip(image.object_boxes[image.missed], image.object_labels[image.missed], strict=True)
    boxes += [Box(box / sides, classes[label], "missed") for box, label in missed]
    drawn = f" (the {_MAX_FALSE_BOXES} surest are drawn)" * (len(false) > _MAX_FALSE_BOXES)
    caption = f"{len(false)} false{drawn}, {image.missed.sum()} missed: {record.path.name}"
    return Photo(image_of(record, scaling), caption, boxes)
