"""What a run records beside its checkpoints: its command, and a row of figures for each epoch."""

import csv
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from fusedet.checkpoints.migrations import migrated_argument
from fusedet.runs.run_folder import replaced_atomically, write_csv

log = logging.getLogger(__name__)

_FILE = "command.txt"

RESULTS_FILE = "results.csv"


def read_command(run_dir: Path) -> str:
    """The command, or "" if the run has not recorded one."""
    path = run_dir / _FILE
    return path.read_text("utf-8", "surrogateescape").strip() if path.is_file() else ""


def record_command(run_dir: Path, arguments: Sequence[str] | None, resumed: bool) -> None:
    """Record a new run's arguments, or put a resumed run's in place of those for the same keys."""
    if arguments is None:
        return
    words = [argument for argument in arguments if _key(argument) not in ("run_dir", "resume")]
    if resumed:
        changes = {_key(word): word for word in words if _key(word)}
        try:
            words = [*map(migrated_argument, shlex.split(read_command(run_dir)))]
        except ValueError:  # It was edited.
            return
        if not (words and changes):
            return
        # Hydra allows no flag between overrides.
        at = next((i for i, word in enumerate(words) if i > 1 and _key(word)), len(words))
        later = [word for word in words[at:] if _key(word) not in changes]
        count = sum(bool(_key(word)) for word in later)
        words = [*words[:at], *later[:count], *changes.values(), *later[count:]]
    else:
        words = ["cd", str(Path().absolute()), "&&", "fusedet", "train", *words]
    with replaced_atomically(run_dir / _FILE) as file:
        file.write(f"{' '.join(map(_quoted, words))}\n".encode(errors="surrogateescape"))


def _key(argument: str) -> str:
    """An override's key, or "" for any other word."""
    is_override = argument[:1] == "~" or ("=" in argument and argument[0] != "-")
    return argument.partition("=")[0].lstrip("+~") if is_override else ""


def _quoted(word: str) -> str:
    key, equals, value = word.partition("=")
    if equals and value:
        return f"{shlex.quote(key)}={shlex.quote(value)}"
    return word if word == "&&" else shlex.quote(word)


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
