"""Keeping results.csv up to date."""

import logging
import time
from pathlib import Path
from typing import Any

import lightning

from fusedet.errors import UserError
from fusedet.runs.results_table import read_rows, write_rows

log = logging.getLogger(__name__)

_OF_TRAINING = ("epoch", "step", "seconds", "learning_rate", "train_loss")


class ResultsTable(lightning.Callback):
    """Adds a row after each epoch. Rows from beyond `finished_epochs` are a stopped run's."""

    def __init__(self, run_dir: Path, finished_epochs: int) -> None:
        self._run_dir = run_dir
        self._rows = [row for row in read_rows(run_dir) if row["epoch"] <= finished_epochs]
        self._validation: dict[str, float] = {}
        self._started = 0.0
        self._warned = False

    def on_train_epoch_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._started, self._validation = time.monotonic(), {}

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        figures = task.validation_figures()
        self._validation = {key.replace("loss", "val_loss"): figures[key] for key in figures}
        if trainer.state.fn == "validate" and self._rows:  # The run ended between validations.
            self._rows[-1] |= self._validation
            self._write(task)

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: Any) -> None:
        seconds = round(time.monotonic() - self._started, 2)
        place = (trainer.current_epoch + 1, trainer.global_step, seconds)
        row = dict(zip(_OF_TRAINING, (*place, task.learning_rate, task.mean_loss()), strict=True))
        self._rows.append(row | self._validation)
        self._write(task)

    def _write(self, task: Any) -> None:
        columns = [*_OF_TRAINING, "val_loss", *task.headline, "precision", "recall"]
        try:
            write_rows(self._run_dir, columns, self._rows)
        except UserError as error:  # A spreadsheet may hold it open. The next epoch tries again.
            if not self._warned:
                log.warning("%s Training goes on.", error)
            self._warned = True
