"""What the command line prints with: its console, its warnings and its tables."""

import io
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import rich
from rich.table import Column, Table
from rich.text import Text

from fusedet.errors import printable
from fusedet.metrics.mistakes import SIZES
from fusedet.reports.console import TITLES, print_messages, remarks, say

log = logging.getLogger("fusedet")


def set_up_console() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that no name can crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    print_messages()
    warnings.showwarning = _show_warning


def quiet_libraries(follower: bool) -> None:
    """Silence the Hugging Face Hub's warnings, and the console of a `follower` (rank above 0).

    Call it after the imports, since each library sets its own log level when imported.
    """
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if follower:
        rich.get_console().quiet = True


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    log.warning("Warning: %s", message)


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
    for line in remarks(metrics):
        say(line)


def print_comparison(comparison: Mapping[str, Any]) -> None:
    first, second = comparison["models"]
    figures = [key for key in TITLES if f"{key}_difference" in comparison]

    def cells(row: Mapping[str, Any], a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[str]:
        for key in figures:
            low, high = row[f"{key}_interval"] or (0, 0)
            yield from (_figure(a[key]), _figure(b[key]))
            yield f"{row[f'{key}_difference']:+.3f} ({low:+.3f}, {high:+.3f})"

    rows = [
        [name, *cells(row, first["per_class"][name], second["per_class"][name])]
        for name, row in comparison["per_class"].items()
    ]
    titles = (text for key in figures for text in (f"A: {TITLES[key]}", "B", "B - A (95%)"))
    print_table(["Class", *titles], [*rows, ["all", *cells(comparison, first, second)]])
    for letter, path, metrics in zip("AB", comparison["ckpt"], (first, second), strict=True):
        say(" ".join([f"{letter} is {path}.", *remarks(metrics)]))
    low, high = comparison[f"{figures[0]}_interval"] or (0, 0)
    verdict = (
        "B is better" if low > 0 else "A is better" if high < 0 else "Neither is clearly better"
    )
    say(f"{verdict} in {TITLES[figures[0]]}, on these {comparison['images']:,} images.", "bold")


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
