"""Printing tables. Brackets in a name are never markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import rich
from rich.table import Column, Table
from rich.text import Text

from fusedet.cli.console import say
from fusedet.detection.breakdown import SIZES
from fusedet.errors import printable

TITLES = {"map": "mAP", "map50": "mAP50", "voc07": "VOC07 AP", "top1": "Top-1"}
TITLES |= {"precision": "Precision", "recall": "Recall"}


def print_per_class(metrics: Mapping[str, Any]) -> None:
    figures = [key for key in TITLES if key in metrics]
    counted = "images" if "top1" in metrics else "objects"
    table = Table("Class", box=None, pad_edge=False)
    for title in (counted.title(), *(TITLES[key] for key in figures)):
        table.add_column(title, justify="right")
    for name, row in metrics["per_class"].items():
        table.add_row(Text(name), str(row[counted]), *(_figure(row[key]) for key in figures))
    total = sum(row[counted] for row in metrics["per_class"].values())
    table.add_row("all", str(total), *(_figure(metrics[key]) for key in figures), style="bold")
    rich.get_console().print(table)


def print_coco_figures(figures: Mapping[str, float | None]) -> None:
    entries = [f"{name:6}{_figure(value):>5}" for name, value in figures.items()]
    for start in range(0, len(entries), 3):
        say("    ".join(entries[start : start + 3]))


def print_errors(errors: Mapping[str, Mapping[str, int]]) -> None:
    rows = (
        [kind.replace("_", " "), *(f"{count:,}" for count in (*row.values(), sum(row.values())))]
        for kind, row in errors.items()
    )
    print_table(["Outcome", *map(str.title, SIZES), "All"], rows)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """Print a table, with the first `names` columns aligned left and the figures right."""
    columns = [
        Column(Text(title), justify="left" if index < names else "right", overflow="fold")
        for index, title in enumerate(titles)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say()
    console = rich.get_console()
    if not console.is_terminal:  # A file has no width to keep to.
        console.width = max(console.width, 140)
    console.print(table)
