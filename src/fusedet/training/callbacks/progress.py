"""The progress bar, and a line in the log for each epoch."""

import logging
import time
from typing import Any

import lightning

from fusedet.detection.caps import report_max_dets
from fusedet.reports.console import progress_bar
from fusedet.training.run_length import run_length

log = logging.getLogger(__name__)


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
