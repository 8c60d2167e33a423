"""Plotting precision-recall curves, confusion matrices and kinds of mistakes."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fusedet.deploy.drawing import one_line
from fusedet.metrics.mistakes import SIZES
from fusedet.metrics.precision_recall import Curve
from fusedet.runs.run_folder import replaced_atomically

_NAMED_CURVES = 10
_MAX_NAME = 24
_MAX_MATRIX_CLASSES = 100


def curves_chart(
    per_class: Mapping[str, Curve], overall: Curve, metrics: Mapping[str, Any]
) -> Figure:
    """Plot precision against recall, and precision, recall and F1 against the score threshold.

    `per_class` holds only the classes that have objects.
    """
    figure = Figure(figsize=(12.5, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _precision_by_recall(left, per_class, overall, metrics)
    _by_threshold(right, overall, metrics.get("best_f1"))
    for axes in (left, right):
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        if not len(overall.scores):
            axes.text(0.5, 0.5, "No detections", ha="center", color="grey", fontsize=14)
    return figure


def _precision_by_recall(
    axes: Axes, per_class: Mapping[str, Curve], overall: Curve, metrics: Mapping[str, Any]
) -> None:
    ap = {name: metrics["per_class"][name]["map50"] or 0 for name in per_class}
    named = ranked = sorted(per_class, key=lambda name: -ap[name])
    title, half = "AP50", _NAMED_CURVES // 2
    if len(ranked) > _NAMED_CURVES:
        named, title = ranked[:half] + ranked[-half:], f"AP50: the {half} best and worst"
    for name in ranked:
        style: dict[str, Any] = {"color": "0.82", "linewidth": 0.6, "zorder": 1}
        if name in named:
            style = {"label": f"{ap[name]:.3f}  {_short(name)}", "linewidth": 1.3}
        axes.plot(*_from_the_axis(per_class[name]), **style)
    if len(ranked) > 1:
        axes.plot(*_from_the_axis(overall), "k", linewidth=2.2, label="all boxes together")
    axes.set(xlabel="Recall", ylabel="Precision", title=f"At IoU 0.5: mAP50 {metrics['map50']:.3f}")
    if ranked:
        legend = axes.legend(title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text in legend.get_texts():
            text.set(parse_math=False, fontsize=9)


def _from_the_axis(points: Curve) -> tuple[NDArray[Any], NDArray[Any]]:
    """A curve's recall and precision, extended to recall 0 so that a single point shows too."""
    precision = np.append(points.precision[:1], points.precision)
    return np.append(0, points.recall)[: len(precision)], precision


def _by_threshold(axes: Axes, overall: Curve, best: Mapping[str, float] | None) -> None:
    for name in ("precision", "recall", "f1"):
        # Between two scores, a threshold keeps what the higher one does.
        values = getattr(overall, name)
        thresholds = np.append(overall.scores, 0 * overall.scores[-1:])
        axes.step(thresholds, np.append(values, values[-1:]), where="post", label=name.capitalize())
    title = "By threshold" if overall.f1.any() else "No object was found"
    if best is not None:
        axes.axvline(best["score_threshold"], color="black", linestyle=":")
        title = f"Best F1: {best['f1']:.3f} at score_threshold={best['score_threshold']}"
    axes.set(xlabel="Score threshold", title=title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def confusion_chart(
    matrix: NDArray[Any], rows: Sequence[str], columns: Sequence[str], title: str
) -> Figure:
    """Plot a square confusion matrix [true, predicted]: counts, shaded by share of the row."""
    shares = matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
    shown = np.arange(len(matrix))
    if len(matrix) > _MAX_MATRIX_CLASSES + 1:
        mistakes = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
        shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MAX_MATRIX_CLASSES])
        title += f"\nThe {_MAX_MATRIX_CLASSES} rows and columns with the most mistakes"
    matrix, shares = (table[np.ix_(shown, shown)] for table in (matrix, shares))
    many = len(shown) > 20
    side = max(6.0, 2.5 + len(shown) * (0.22 if many else 0.42))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="Share of the row", shrink=min(0.7, 4 / side))
    for row, column in zip(*matrix.nonzero(), strict=True):
        count, ink = str(matrix[row, column]), "white" if shares[row, column] > 0.55 else "black"
        size = min(7, 21 / len(count)) if many else min(10, 40 / len(count))
        style: dict[str, Any] = {"ha": "center", "va": "center", "color": ink, "size": size}
        axes.text(column, row, count, **style, in_layout=False)
    places = range(len(shown))
    plain: dict[str, Any] = {"parse_math": False, "fontsize": 9}
    slanted: dict[str, Any] = {"rotation": 90} if many else {"rotation": 45, "ha": "right"}
    axes.set_xticks(places, [_short(columns[i]) for i in shown.tolist()], **plain, **slanted)
    axes.set_yticks(places, [_short(rows[i]) for i in shown.tolist()], **plain)
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    return figure


def errors_chart(errors: Mapping[str, Mapping[str, int]], title: str) -> Figure:
    """Plot an `error_breakdown`: a bar for each kind, split by size."""
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, ends = figure.subplots(), np.zeros(len(errors))
    kinds = [kind.replace("_", " ").capitalize() for kind in errors]
    for size, colour in zip(SIZES, ("#9ecae1", "#4292c6", "#08306b"), strict=True):
        counts = [row[size] for row in errors.values()]
        bars = axes.barh(kinds, counts, left=ends, color=colour, label=size.capitalize())
        ends = ends + counts
    axes.bar_label(bars, [f"{total:,.0f}" for total in ends], padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="Objects, or further false boxes", xlim=(0, 1.1 * ends.max() + 1), title=title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def save_chart(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings(), replaced_atomically(path) as file:
        # A script that the font lacks shows as boxes, and would warn for each of its letters.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=100)


def _short(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}…{name[-8:]}"
