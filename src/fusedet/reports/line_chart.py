"""Laying out a line chart, which report.html draws as SVG so that its text stays text."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

Points = Sequence[tuple[float, float]]

_CELLS_PER_AXIS = 150


class LineChart(NamedTuple):
    """Every place is a share of its axis, from 0 to 1."""

    title: str
    x_label: str
    lines: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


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
