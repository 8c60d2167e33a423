"""Error analysis for `fusedet eval`: PR curves, a confusion matrix and the worst images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fusedet.data import Record
from fusedet.detection.breakdown import error_breakdown
from fusedet.detection.confusion import confusion_matrix
from fusedet.detection.curves import curve
from fusedet.detection.matching import ImageMatches
from fusedet.reports import pictures
from fusedet.reports.analysis import judged_threshold, surest_mistakes, worst_images
from fusedet.reports.charts import confusion_chart, curves_chart, errors_chart, save_chart
from fusedet.runs.folder import replaced_atomically

_PICTURE_SIDE = 440
_RIGHT, _FALSE, _MISSED = "#5fe06a", "#ff6b6b", "#ffd84d"
_KEY = "Green: right. Red: false. Yellow: missed."


def report_detections(
    run_dir: Path,
    images: Sequence[ImageMatches],
    metrics: Mapping[str, Any],
    records: Sequence[Record] = (),
) -> None:
    """Write a detector's PR curves, confusion matrix, errors and, given `records`, worst images."""
    classes = list(metrics["per_class"])
    per_class = {
        name: curve(images, label)
        for label, name in enumerate(classes)
        if metrics["per_class"][name]["objects"]
    }
    save_chart(curves_chart(per_class, curve(images), metrics), run_dir / "pr_curves.png")

    threshold = judged_threshold(metrics)
    images = [image.above(threshold) for image in images]
    setting = f"At IoU 0.5 and score_threshold={threshold}"
    matrix = confusion_matrix(images, len(classes))
    chart = confusion_chart(matrix, [*classes, "(no object)"], [*classes, "(missed)"], setting)
    save_chart(chart, run_dir / "confusion_matrix.png")
    save_chart(errors_chart(error_breakdown(images), setting), run_dir / "errors.png")

    if records:
        drawn = [_with_verdicts(records[i], images[i], classes) for i in worst_images(images)]
        _save_worst(run_dir, drawn, f"{setting}.", _KEY)


def report_classifications(
    run_dir: Path,
    guesses: Sequence[tuple[str, float]],
    classes: Sequence[str],
    records: Sequence[Record],
) -> None:
    """Write a classifier's confusion matrix, and its most confident mistakes.

    `classes` are the data set's class names, which can differ from the model's.
    """
    truths = [classes[record.truth.labels[0]] for record in records]
    names = list(dict.fromkeys([*classes, *(name for name, _ in guesses)]))
    matrix = np.zeros((len(names), len(names)), dtype=np.int64)
    for truth, (name, _) in zip(truths, guesses, strict=True):
        matrix[names.index(truth), names.index(name)] += 1
    save_chart(confusion_chart(matrix, names, names, "Images"), run_dir / "confusion_matrix.png")

    drawn = []
    for index in surest_mistakes(truths, guesses):
        (name, score), record = guesses[index], records[index]
        picture = pictures.titled(_picture(record)[0], record.path.name)
        drawn.append(pictures.titled(picture, f"{truths[index]}, taken for {name} {score:.2f}"))
    _save_worst(run_dir, drawn, "The surest mistakes.")


def _picture(record: Record) -> tuple[Image.Image, float]:
    picture, zoom = pictures.zoomed(record.path, (record.height, record.width), _PICTURE_SIDE)
    return pictures.on_square(picture), zoom


def _with_verdicts(record: Record, image: ImageMatches, classes: Sequence[str]) -> Image.Image:
    picture, zoom = _picture(record)
    right = (image.boxes[image.hits] * zoom).tolist()
    pictures.outline(picture, right, [_RIGHT] * len(right))  # Captions would hide the mistakes.
    for colour, chosen, boxes, labels, scores in (
        (_MISSED, image.missed, image.object_boxes, image.object_labels, None),
        (_FALSE, ~image.hits, image.boxes, image.labels, image.scores),
    ):
        corners = torch.tensor(boxes[chosen] * zoom)
        shown = None if scores is None else torch.tensor(scores[chosen])
        # A missed object often lies under a false box, which would cover its name.
        style: dict[str, Any] = {"colour": colour, "captions_below": scores is None}
        pictures.annotated(picture, corners, torch.tensor(labels[chosen]), classes, shown, **style)
    title = f"{(~image.hits).sum()} false, {image.missed.sum()} missed: {record.path.name}"
    return pictures.titled(picture, title)


def _save_worst(run_dir: Path, drawn: Sequence[Image.Image], *titles: str) -> None:
    if drawn:
        sheet = pictures.contact_sheet(drawn)
        for title in reversed(titles):
            sheet = pictures.titled(sheet, title)
        with replaced_atomically(run_dir / "worst_images.png") as file:
            sheet.save(file, "PNG", compress_level=1)
