"""Creating a run's output folder, and writing its log and files."""

import csv
import io
import itertools
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock

from fusedet.checkpoints.locating import TRIAL_FILE, best_if_run, checkpoint_path, fold_folder
from fusedet.errors import UserError

log = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"

_LOCK_FILE = ".lock"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


class Run(NamedTuple):
    """A finished training or evaluation."""

    run_dir: Path
    metrics: dict[str, Any]
    """The content of metrics.json."""
    score: float
    """The main metric: mAP, or a classifier's top-1 accuracy."""

    @property
    def dir(self) -> Path:
        """The run's folder."""
        return self.run_dir

    @property
    def best(self) -> Path:
        """A training's best checkpoint. After `folds=K` it is the first fold's."""
        run_dir = fold_folder(self.run_dir, 1) if "folds" in self.metrics else self.run_dir
        return checkpoint_path(run_dir, "best")


def choose_run_dir(asked: str | None, default: Path | None = None) -> Path:
    """Choose a new run's folder without making it, so that a mistake leaves nothing behind.

    Unless one is `asked` for, it is `default` or a dated one, numbered if that is taken.
    """
    if is_follower():  # It writes nothing, and rank 0 may have made the folder already.
        return Path(asked or "runs")
    if asked is None:
        stem = str(default or f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}")
        names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        return next(Path(name) for name in names if not os.path.lexists(name))
    folder = Path(asked).expanduser()
    is_empty = folder.is_dir() and all(path.name == TRIAL_FILE for path in folder.iterdir())
    if folder.exists() and not is_empty:
        resumable = (folder / CONFIG_FILE).is_file()
        raise UserError(
            f"run_dir: {folder} exists and is not an empty folder. Name a new one"
            + (f", or continue that run with resume={folder}." if resumable else ".")
        )
    return folder


def beside_model(ckpt: str | None, name: str) -> Path | None:
    """The folder `name` in the run that a model came from, if there is one and it is writable."""
    if not ckpt or not (file := best_if_run(Path(ckpt).expanduser())).is_file():
        return None
    # A checkpoint, or an exported file, lies one folder below its run.
    for run_dir in (file.parent.parent, file.resolve().parent.parent):
        is_run = (run_dir / CONFIG_FILE).is_file() and checkpoint_path(run_dir, "").parent.is_dir()
        if is_run and os.access(run_dir, os.W_OK | os.X_OK):
            return run_dir / name
    return None


def claim_run_dir(asked: str | None, default: Path | None = None) -> Path:
    """Makes the folder for a new run. Of two runs that want the same one, only one gets it."""
    while True:
        folder = choose_run_dir(asked, default)
        if is_follower():
            return folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / RunLog.FILE).touch(exist_ok=False)
        except OSError as error:
            if isinstance(error, FileExistsError) and folder.is_dir():
                continue
            if asked is None and default is not None:
                return claim_run_dir(None)
            raise UserError(
                f"run_dir: {folder} cannot be made: {error.strerror}. Name another folder."
            ) from error
        return folder


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Keep other trainings out of a run's folder. The system frees a dead holder's lock."""
    lock = filelock.FileLock(run_dir / _LOCK_FILE, timeout=0)
    try:
        if not is_follower():
            lock.acquire()
    except filelock.Timeout as error:
        raise UserError(
            f"{run_dir} is in use: another process is training there. Wait for it or stop it, or "
            "resume a copy of the folder."
        ) from error
    except (OSError, NotImplementedError) as error:  # Some clusters mount without locks.
        log.warning("%s cannot be locked (%s). Start no second training there.", run_dir, error)
    try:
        yield
    finally:
        lock.release()


def command_line(verb: str, *arguments: str) -> str:
    """Format a command to suggest, as `fusedet VERB` or `python VERB.py` like the current one."""
    as_script = Path(sys.argv[0]).name in ("train.py", "eval.py") and verb in ("train", "eval")
    start = f"python {verb}.py" if as_script else f"fusedet {verb}"
    pairs = (argument.partition("=") for argument in arguments)
    return " ".join([start, *(f"{key}={shlex.quote(value)}" for key, _, value in pairs)])


def is_follower() -> bool:
    """Whether this process is a rank other than the first."""
    return any(os.environ.get(name, "0") != "0" for name in _RANK_VARIABLES)


class RunLog:
    """Copies fusedet's messages to the run's log, with those from before its folder existed."""

    FILE = "log.txt"

    def __enter__(self) -> "RunLog":
        self._memory = MemoryHandler(capacity=1)
        self.warnings: list[str] = []
        self._memory.addFilter(self._note)
        logging.getLogger("fusedet").addHandler(self._memory)
        return self

    def _note(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            self.warnings.append(record.getMessage().strip())
        return True

    def write_to(self, folder: Path) -> None:
        if not is_follower():
            handler = logging.FileHandler(folder / self.FILE, encoding="utf-8", errors="replace")
            handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            self._memory.setTarget(handler)
            self._memory.flush()

    def __exit__(self, *_: object) -> None:
        logging.getLogger("fusedet").removeHandler(self._memory)
        if self._memory.target is not None:
            with suppress(OSError):
                self._memory.target.close()


@contextmanager
def new_run(asked: str | None, default: Path | None = None) -> Iterator[Callable[[], Path]]:
    """Check a new run's folder, and yield a function that makes it and starts its log.

    A command calls that only when it has something to write, so a mistake leaves nothing behind.
    """
    choose_run_dir(asked)
    with RunLog() as run_log:

        def make_folder() -> Path:
            run_log.write_to(folder := claim_run_dir(asked, default))
            return folder

        yield make_folder


@contextmanager
def replaced_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once complete, so a crash keeps the old one."""
    partial = path.with_name(f"{path.name[-60:]}.partial")  # The name may be the longest allowed.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"{path} cannot be written: {error.strerror}. Check the disk.")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write rows that have the same keys. No text among them is a formula to a spreadsheet."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+@-](?![\d.e+-]*$)", cell)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in [rows[0], *(r.values() for r in rows)])
    with replaced_atomically(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with replaced_atomically(path) as file:
        file.write(json.dumps(content, indent=indent).encode() + b"\n")
