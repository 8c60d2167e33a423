"""What TensorBoard and the other loggers show."""

import io
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams

from fusedet.data.loading.batches import Batch
from fusedet.reports.photos import Photo, batch_photos, contact_sheet, drawn, with_predictions
from fusedet.training.loggers import log_scalars

log = logging.getLogger(__name__)

_NOT_HYPERPARAMETERS = ("run_dir", "resume", "logger")


class Dashboard(lightning.Callback):
    """Writes curves and pictures to TensorBoard, and the curves to the trainer's loggers too.

    Every curve's x axis is the optimiser's step.
    """

    def __init__(
        self, run_dir: Path, hyperparameters: Mapping[str, Any], best: Mapping[str, Any]
    ) -> None:
        self.run_dir = run_dir
        self.hyperparameters = dict(hyperparameters)
        self.best = dict(best)
        self._writer: EventFile | None = None
        self._loggers: list[Logger] = []
        self._images, self._busy, self._waiting = 0, 0.0, 0.0
        self._idle_since = self._batch_started = 0.0

    def on_fit_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._loggers = trainer.loggers
        # What a killed run logged after its last checkpoint is dropped.
        purge_step = trainer.global_step + 1 if trainer.global_step else None
        self._writer = EventFile(self.run_dir, purge_step)
        # Not SummaryWriter.add_hparams, which files the score under a second run.
        # Without the experiment's own summary, TensorBoard puts the keys that differ first.
        if trainer.global_step == 0:
            for summary in hparams(self.hyperparameters, {})[1:]:
                self._add(summary)
        for logger in self._loggers:
            logger.log_hyperparams(dict(self.hyperparameters))

    def on_train_epoch_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._idle_since = time.perf_counter()

    def on_train_batch_start(
        self, trainer: lightning.Trainer, task: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._waiting += time.perf_counter() - self._idle_since
        if batch_idx == 0:
            self._picture("train/augmented_images", _photos(task, batch), trainer.global_step)
        self._batch_started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, task: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._images += len(batch.indices) * trainer.world_size
        due = (batch_idx + 1) % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]
        if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            task.losses.catch_up()
            due = True
        self._busy += time.perf_counter() - self._batch_started
        if due:
            seconds = self._busy + self._waiting
            losses = {f"loss/{name}": loss for name, loss in task.losses.latest.items()}
            self._scalars(losses, task.losses.latest_step)
            scalars = {"train/learning_rate": task.learning_rate}
            scalars["speed/images_per_second"] = self._images / seconds
            scalars["speed/percent_waiting_for_data"] = 100 * self._waiting / seconds
            self._scalars(scalars, trainer.global_step)
            self._images, self._busy, self._waiting = 0, 0.0, 0.0
        self._idle_since = time.perf_counter()

    def on_validation_batch_end(
        self,
        trainer: lightning.Trainer,
        task: Any,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx == 0:
            found = [task.outputs[index] for index in batch.indices.tolist()]
            photos = with_predictions(_photos(task, batch), found, task.classes)
            self._picture("val/predictions", photos, trainer.global_step)

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        metrics, key = task.metrics, task.score_key
        if not self.best or metrics[key] >= self.best[key]:
            self.best = metrics
        scalars = {f"val/{name}": value for name, value in task.validation_figures().items()}
        for figure in task.headline:
            scalars[f"best/{figure}"] = self.best[figure]
            for name, row in metrics["per_class"].items():
                if row[figure] is not None:
                    scalars[f"val_{figure}_per_class/{name}"] = row[figure]
        self._scalars(scalars, trainer.global_step)
        self._idle_since = time.perf_counter()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _scalars(self, scalars: Mapping[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._add(Summary(value=values), step)
        for logger in self._loggers:
            log_scalars(logger, scalars, step)

    def _picture(self, tag: str, photos: list[Photo], step: int) -> None:
        # add_image would write a PNG, which is several times as large and slow.
        sheet, file = contact_sheet([*map(drawn, photos)]), io.BytesIO()
        sheet.save(file, "JPEG", quality=90, subsampling=0)
        image: dict[str, Any] = {"height": sheet.height, "width": sheet.width, "colorspace": 3}
        image["encoded_image_string"] = file.getvalue()
        self._add(Summary(value=[{"tag": tag, "image": image}]), step)

    def _add(self, summary: Any, step: int = 0) -> None:
        assert self._writer is not None
        self._writer.add_summary(summary, step)


def _photos(task: Any, batch: Batch) -> list[Photo]:
    return batch_photos(task.images_of(batch), batch.targets, task.classes, task.model.task)


def hyperparameters_of(config: Mapping[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """The config by dotted keys. Of the model's many, it has the name and the `overridden` ones."""
    chosen = tuple(f"{key.replace('/', '.')}." for key in overridden if key != "model")
    return {"model": config["model"]["name"]} | {
        key: value
        for key, value in _flattened(config)
        if not key.startswith("model.") or f"{key}.".startswith(chosen)
    }


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NOT_HYPERPARAMETERS:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, int | float | str) else str(value)


class EventFile:
    """Writes summaries in the background. A failed write ends the file, with one warning.

    `SummaryWriter`'s thread would print a traceback, and its next call would end the run.
    TensorBoard drops what earlier files have from `purge_step` on.
    """

    def __init__(self, run_dir: Path, purge_step: int | None) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = run_dir / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._thread = ThreadPoolExecutor(max_workers=1)  # A picture's checksum is slow.
        self._failed = False
        self._add(file_version="brain.Event:2")
        if purge_step is not None:
            self._add(step=purge_step, session_log=SessionLog(status=SessionLog.START))

    def add_summary(self, summary: Any, step: int = 0) -> None:
        self._add(step=step, summary=summary)

    def close(self) -> None:
        self._thread.shutdown()

    def _add(self, **fields: Any) -> None:
        self._thread.submit(self._write, Event(wall_time=time.time(), **fields).SerializeToString())

    def _write(self, event: bytes) -> None:
        if self._failed:  # Nothing after half a record can be read.
            return
        try:
            with self._path.open("ab") as file:
                RecordWriter(file).write(event)
        except OSError as error:
            self._failed = True
            log.warning(
                "%s cannot be written: %s. Training goes on without TensorBoard's curves. "
                "Check the disk, which the checkpoints need too.",
                self._path,
                error.strerror,
            )
