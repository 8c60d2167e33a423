"""results.csv: a training's figures, with a row for each epoch."""

import csv
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from fusedet.runs.folder import write_csv

log = logging.getLogger(__name__)

RESULTS_FILE = "results.csv"


def read_rows(run_dir: Path) -> list[dict[str, float]]:
    """The rows without their empty cells. A file that is no such table is set aside."""
    path = run_dir / RESULTS_FILE
    if not path.is_file():
        return []
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            return [
                {key: float(cell) for key, cell in row.items() if cell}
                | {"epoch": int(row["epoch"])}
                for row in csv.DictReader(file)
            ]
    except (ValueError, KeyError, TypeError, csv.Error):
        aside = path.replace(path.with_name(f"{path.name}.damaged"))
        log.warning("%s cannot be read, and is kept as %s. A new one starts.", path, aside.name)
        return []


def write_rows(run_dir: Path, columns: Sequence[str], rows: Sequence[Mapping[str, float]]) -> None:
    """Write the rows. `columns` come first, and a figure that a row lacks stays empty."""
    keys = dict.fromkeys([*columns, *(key for row in rows for key in row)])
    cells = [{key: f"{row[key]:.10g}" if key in row else "" for key in keys} for row in rows]
    write_csv(run_dir / RESULTS_FILE, cells)
