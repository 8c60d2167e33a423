"""report.html: a run on one page that needs no other file.

Boxes, captions and charts are HTML and SVG over bare photos, so the reader's fonts draw the names.
"""

import base64
import functools
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from fusedet.data import Record
from fusedet.detection.breakdown import error_breakdown
from fusedet.detection.confusion import confusion_matrix
from fusedet.detection.curves import curve
from fusedet.detection.matching import ImageMatches
from fusedet.errors import UserError, printable
from fusedet.reports import pictures
from fusedet.reports.analysis import Guess, surest_mistakes, worst_images
from fusedet.reports.line_chart import LineChart, Points, line_chart
from fusedet.runs.folder import replaced_atomically

REPORT_FILE = "report.html"

_PHOTO_SIDE = 560
# An untrained model's false boxes would hide the photo.
_MAX_FALSE_BOXES = 25
_MAX_CURVES, _MAX_CONFUSIONS = 8, 10


class Box(NamedTuple):
    corners: Sequence[float]
    """In fractions of the photo."""
    caption: str
    kind: str
    """"right", "false", "missed" or "label"."""


class Photo(NamedTuple):
    image: Image.Image | None
    """None if its file can no longer be read."""
    caption: str = ""
    boxes: Sequence[Box] = ()


def write_page(folder: Path, metrics: Mapping[str, Any], **sections: Any) -> None:
    """Write the page. `sections` are the variables of report.html.jinja, and all are optional."""
    page = _template().render(title=folder.resolve().name, metrics=metrics, **sections)
    with replaced_atomically(folder / REPORT_FILE) as file:
        file.write(page.encode())


def training_curves(rows: Sequence[Mapping[str, float]]) -> list[LineChart | None]:
    """Chart the rows of results.csv."""

    def chart(title: str, columns: Mapping[str, str], shares: str = "") -> LineChart | None:
        lines = {
            name: [(row["epoch"], row[key]) for row in rows if key in row]
            for key, name in columns.items()
        }
        return line_chart(title, "Epoch", lines, shares)

    return [
        chart("Loss", {"train_loss": "training", "val_loss": "validation"}),
        chart("Validation score", {"map": "mAP", "map50": "mAP50", "top1": "top-1"}),
        chart("Precision and recall", {"precision": "precision", "recall": "recall"}, "y"),
        chart("Learning rate", {"learning_rate": "at the epoch's end"}),
    ]


def detection_sections(
    images: Sequence[ImageMatches], metrics: Mapping[str, Any], records: Sequence[Record] = ()
) -> dict[str, Any]:
    """A detector's mistakes, with the worst images if there are `records`."""
    classes = list(metrics["per_class"])
    kept = [image.above(metrics["score_threshold"]) for image in images]
    matrix = confusion_matrix(kept, len(classes))[:-1, :-1]
    pairs = {(classes[a], classes[b]): int(matrix[a, b]) for a, b in np.argwhere(matrix) if a != b}
    worst = worst_images(kept) if records else []
    return {
        "threshold_charts": _threshold_charts(images, metrics["per_class"]),
        "errors": error_breakdown(kept),
        "confusions": Counter(pairs).most_common(_MAX_CONFUSIONS),
        "worst": [_with_verdicts(records[index], kept[index], classes) for index in worst],
    }


def classification_sections(
    truths: Sequence[str], guesses: Sequence[Guess], records: Sequence[Record]
) -> dict[str, Any]:
    """A classifier's mistakes."""
    pairs = Counter((a, b) for a, (b, _) in zip(truths, guesses, strict=True) if a != b)
    worst = []
    for index in surest_mistakes(truths, guesses):
        (name, score), record = guesses[index], records[index]
        caption = f"{truths[index]}, taken for {name} {score:.2f}: {record.path.name}"
        worst.append(Photo(_image_of(record), caption))
    return {"confusions": pairs.most_common(_MAX_CONFUSIONS), "worst": worst}


def _threshold_charts(
    images: Sequence[ImageMatches], rows: Mapping[str, Mapping[str, Any]]
) -> list[LineChart | None]:
    ranked = sorted(
        (row["map50"] or 0, label, name)
        for label, (name, row) in enumerate(rows.items())
        if row["objects"]
    )
    by_recall: dict[str, Points] = {}
    for _, label, name in ranked[:_MAX_CURVES]:
        own = curve(images, label)
        by_recall[name] = list(zip(own.recall.tolist(), own.precision.tolist(), strict=True))
    overall = curve(images)
    by_score = {
        name: list(zip(overall.scores.tolist(), values.tolist(), strict=True))
        for name, values in zip(("precision", "recall", "F1"), overall[1:], strict=True)
    }
    which = f"the {_MAX_CURVES} worst classes" if len(ranked) > _MAX_CURVES else "each class"
    return [
        line_chart(f"Precision of {which}", "Recall", by_recall, "xy"),
        line_chart("All boxes together", "Score threshold", by_score, "xy"),
    ]


def _with_verdicts(record: Record, image: ImageMatches, classes: Sequence[str]) -> Photo:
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
    return Photo(_image_of(record), caption, boxes)


def _image_of(record: Record) -> Image.Image | None:
    size = (record.height, record.width)
    try:
        return pictures.zoomed(record.path, size, min(max(size), _PHOTO_SIDE))[0]
    except UserError:
        return None


def _data_url(image: Image.Image) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    image.save(file, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fusedet.reports", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # A file's name may hold bytes that are no UTF-8. A macro's result is escaped already.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["data_url"] = _data_url
    return environment.get_template(f"{REPORT_FILE}.jinja")
