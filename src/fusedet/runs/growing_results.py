"""Writing a command's results as they come, so that a stop loses none."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from fusedet.runs.run_folder import cannot_write, replaced_atomically, write_json

log = logging.getLogger(__name__)

UNFINISHED_FILE = "unfinished.txt"

_CLOSING = b"]\n"


class GrowingResults:
    """JSON lists in a run's folder, each of which is a whole file after every addition.

    The folder is made when it is first needed. It holds `UNFINISHED_FILE` until the `with` block
    ends well, since a killed command could not say that the lists lack images.
    """

    def __init__(self, make_folder: Callable[[], Path]) -> None:
        self._make_folder = make_folder
        self._folder: Path | None = None
        self._ends: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._folder is not None and kind is None:
            (self._folder / UNFINISHED_FILE).unlink(missing_ok=True)
        elif self._folder is not None and self._ends:
            log.warning("Stopped. %s has the results so far.", self._folder)

    @property
    def folder(self) -> Path:
        if self._folder is None:
            self._folder = self._make_folder()
            with replaced_atomically(self._folder / UNFINISHED_FILE) as file:
                file.write(b"The command is running or was stopped, so results may be missing.\n")
        return self._folder

    def add(self, name: str, entries: Sequence[Any]) -> None:
        """Append to the list in the file of this name."""
        path = self.folder / name
        if name not in self._ends:
            write_json(path, [])
            self._ends[name] = len(b"[")
        if not entries:
            return
        end = self._ends[name]
        text = (b", " if end > len(b"[") else b"") + json.dumps(entries)[1:-1].encode()
        try:
            _replace_end(path, end, text + _CLOSING)
        except OSError as error:
            with suppress(OSError):  # This needs no new space.
                _replace_end(path, end, _CLOSING)
            raise cannot_write(path, error) from error
        self._ends[name] += len(text)

    def add_line(self, name: str, entry: Any) -> None:
        """Append to the JSON Lines file of this name."""
        path, line = self.folder / name, json.dumps(entry).encode() + b"\n"
        end = self._ends.setdefault(name, 0)
        try:
            with path.open("ab", buffering=len(line) + 1) as file:
                file.write(line)
        except OSError as error:
            with suppress(OSError):  # so that no half line stays
                os.truncate(path, end)
            raise cannot_write(path, error) from error
        self._ends[name] += len(line)


def _replace_end(path: Path, start: int, content: bytes) -> None:
    # A buffer that holds it all makes it one system call.
    with path.open("r+b", buffering=len(content) + 1) as file:
        file.seek(start)
        file.write(content)
        file.truncate()
