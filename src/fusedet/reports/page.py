"""report.html: a run on one page that needs no other file.

Boxes, captions and charts are HTML and SVG over bare photos, so the reader's fonts draw the names.
"""

import base64
import functools
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.ticker import MaxNLocator
from PIL import Image

from fusedet.errors import printable
from fusedet.reports.console import TITLES, remarks
from fusedet.reports.photos import PHOTO_SIDE, Photo
from fusedet.runs.run_folder import replaced_atomically

REPORT_FILE = "report.html"


Points = Sequence[tuple[float, float]]

_CELLS_PER_AXIS = 150


class LineChart(NamedTuple):
    """Every place is a share of its axis, from 0 to 1."""

    title: str
    x_label: str
    lines: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write_page(folder: Path, metrics: Mapping[str, Any], **sections: Any) -> None:
    """Write the page. `sections` are the variables of report.html.jinja, and all are optional."""
    _write(folder, "report.html.jinja", metrics=metrics, **sections)


def write_comparison(folder: Path, comparison: Mapping[str, Any], photos: Sequence[Photo]) -> None:
    """Write the page that compares two models."""
    metrics = comparison["models"][0]
    _write(
        folder,
        "compare.html.jinja",
        **comparison,
        metrics=metrics,
        overall=comparison,
        differing=photos,
    )


def _write(folder: Path, template: str, **variables: Any) -> None:
    page = _environment().get_template(template).render(title=folder.resolve().name, **variables)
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


def _data_url(image: Image.Image) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
    image.save(file, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fusedet.reports", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # A file's name may hold bytes that are no UTF-8. A macro's result is escaped already.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["data_url"] = _data_url
    environment.globals |= {"titles": TITLES, "remarks_on": remarks}
    return environment


def line_chart(
    title: str, x_label: str, lines: Mapping[str, Points], shares: str = ""
) -> LineChart | None:
    """Lay out named lines, or give None if all are empty.

    `shares` names the axes, "x" or "y", that run from 0 to 1. Otherwise x is a count.
    """
    finite = {name: [p for p in line if math.isfinite(p[1])] for name, line in lines.items()}
    if not (points := [point for line in finite.values() for point in line]):
        return None
    xs, ys = zip(*points, strict=True)
    x_ticks = _ticks(0, 1) if "x" in shares else _ticks(min(xs) - 1, max(xs), integer=True)
    y_ticks = _ticks(0, 1) if "y" in shares else _ticks(min(0, *ys), max(ys))
    placed: dict[str, Points] = {
        name: _thinned([(_share(x, x_ticks), _share(y, y_ticks)) for x, y in line])
        for name, line in finite.items()
        if line
    }
    labels = ([(_share(t, ticks), f"{t:.4g}") for t in ticks] for ticks in (x_ticks, y_ticks))
    return LineChart(title, x_label, placed, *labels)


def _ticks(low: float, high: float, integer: bool = False) -> list[float]:
    locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=integer)
    return [float(tick) for tick in locator.tick_values(low, high if high > low else low + 1)]


def _share(value: float, ticks: Sequence[float]) -> float:
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _thinned(line: Points) -> Points:
    """Keep one of the points in a row that are too close to tell apart."""
    cells = itertools.groupby(
        line, lambda point: (int(point[0] * _CELLS_PER_AXIS), int(point[1] * _CELLS_PER_AXIS))
    )
    return [next(points) for _, points in cells]
