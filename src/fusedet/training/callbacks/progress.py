"""A run's progress: the bar, a line in the log for each epoch, and results.csv."""

import logging
import time
from pathlib import Path
from typing import Any

import lightning

from fusedet.errors import UserError
from fusedet.metrics.caps import report_max_dets
from fusedet.reports.console import progress_bar
from fusedet.runs.history import read_rows, write_rows
from fusedet.training.optim import run_length

log = logging.getLogger(__name__)

_OF_TRAINING = ("epoch", "step", "seconds", "learning_rate", "train_loss")


class Reporter(lightning.Callback):
    """Shows the progress bar, and logs a line for each epoch."""

    def __init__(self, show_bar: bool) -> None:
        self._bar = progress_bar(show_bar)
        self._training = self._bar.add_task("", note="", visible=False)
        self._validation = self._bar.add_task("Validating", note="", visible=False)
        self._epochs, self._epoch_started = 0, 0.0
        self._validated = False

    def setup(self, trainer: lightning.Trainer, task: Any, stage: str) -> None:
        self._bar.start()

    def teardown(self, trainer: lightning.Trainer, task: Any, stage: str) -> None:
        self._bar.update(self._training, visible=False)
        if not self._bar.disable:
            self._bar.stop()

    def on_exception(self, trainer: lightning.Trainer, task: Any, exception: BaseException) -> None:
        self.teardown(trainer, task, "")

    def on_train_start(self, trainer: lightning.Trainer, task: Any) -> None:
        length = run_length(trainer, trainer.num_training_batches)
        self._epochs, done = length.epochs, length.batches_per_epoch * trainer.current_epoch
        self._bar.reset(self._training, total=length.batches, completed=done, visible=True, note="")

    def on_train_epoch_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._epoch_started = time.monotonic()
        self._bar.update(self._training, description=self._epoch_title(trainer))

    def on_train_batch_end(
        self, trainer: lightning.Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._bar.advance(self._training)
        if (batch_idx + 1) % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._bar.update(self._training, note=f"loss {task.losses.mean:.3f}")

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: Any) -> None:
        parts = [self._epoch_title(trainer), f"loss {task.mean_loss():.3f}"]
        if task.validated_step == task.global_step:
            parts += [f"{title} {task.metrics[key]:.3f}" for key, title in task.headline.items()]
            if task.metrics["images"] < task.metrics["split_images"]:
                parts.append("(on {images} of {split_images} images)".format(**task.metrics))
        log.info("  ".join([*parts, f"{time.monotonic() - self._epoch_started:.0f} s"]))

    def on_validation_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._bar.reset(self._validation, total=sum(trainer.num_val_batches), visible=True, note="")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._bar.advance(self._validation)

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        self._bar.update(self._validation, visible=False)
        if not self._validated:
            report_max_dets(task.metrics)
        self._validated = True

    def _epoch_title(self, trainer: lightning.Trainer) -> str:
        return f"Epoch {trainer.current_epoch + 1:{len(str(self._epochs))}}/{self._epochs}"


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
