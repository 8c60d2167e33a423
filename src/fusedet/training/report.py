"""Gathering a finished training's report.html."""

import logging
from collections.abc import Sequence

import lightning
import numpy as np

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.loading.batches import collate
from fusedet.data.loading.transfer import to_device
from fusedet.errors import first_line
from fusedet.reports.mistake_sections import mistake_sections
from fusedet.reports.page import REPORT_FILE, training_curves, write_page
from fusedet.reports.photos import BATCH_PHOTOS, batch_photos
from fusedet.runs.history import read_command, read_rows
from fusedet.runs.run_folder import CONFIG_FILE, command_line, is_follower
from fusedet.training.callbacks.saving import Checkpoints, validate_checkpoint
from fusedet.training.loaders import Loaders
from fusedet.training.task import Task

log = logging.getLogger(__name__)


def write_report(
    task: Task,
    loaders: Loaders,
    checkpoints: Checkpoints,
    trainer: lightning.Trainer,
    warnings: Sequence[str],
) -> None:
    """Write the page about the best checkpoint. A failure is only a warning."""
    if is_follower():
        return
    run_dir = checkpoints.run_dir
    try:
        (run_dir / REPORT_FILE).unlink(missing_ok=True)  # It would pass for this run's.
        _write(task, loaders, checkpoints, trainer, list(warnings))
    except Exception as error:  # Whatever it is, the training's results stand.
        log.debug("The cause:", exc_info=True)
        log.warning(
            "%s was not written: %s. The checkpoints are whole. To try again: %s",
            run_dir / REPORT_FILE,
            first_line(error).rstrip(".") or type(error).__name__,
            command_line("train", f"resume={run_dir}"),
        )


def _write(
    task: Task,
    loaders: Loaders,
    checkpoints: Checkpoints,
    trainer: lightning.Trainer,
    warnings: list[str],
) -> None:
    run_dir, config, data = checkpoints.run_dir, checkpoints.config, task.data
    outputs, metrics = checkpoints.best_outputs, dict(checkpoints.best)
    if outputs is None:  # The best epoch came before the run was resumed.
        log.info("Scoring the best checkpoint for the report.")
        outputs = validate_checkpoint(read_checkpoint(run_dir), task, loaders, trainer)
        metrics |= task.evaluator.metrics(outputs)
    records = [task.evaluator.records[index] for index in outputs]
    results = task.evaluator.analyse(outputs, metrics).results
    mistakes = mistake_sections(results, metrics, records, scaling=task.evaluator.framing.scaling)
    samples, rows = loaders.train_samples, read_rows(run_dir)
    spread = np.linspace(0, len(samples) - 1, min(len(samples), BATCH_PHOTOS), dtype=int)
    batch = to_device(
        collate([samples[0, index] for index in spread.tolist()]), trainer.strategy.root_device
    )
    counts = ", ".join(f"{len(records):,} {split}" for split, records in data.splits.items())
    height, width = task.data_config.image_size
    write_page(
        run_dir,
        metrics,
        summary=f"{config['model']['name']} at {height}x{width} px. The figures are those of the "
        f"best epoch, {metrics['epoch']}, on {len(outputs):,} validation images.",
        notes=[f"{config['data']['root'] or 'shapes'} ({data.format}): {counts}.", *data.notes],
        warnings=warnings,
        problems=data.problems,
        curves=training_curves(rows),
        first_epoch=rows[0]["epoch"] if rows else None,
        batch=batch_photos(task.images_of(batch), batch.targets, task.classes, task.model.task),
        command=read_command(run_dir),
        config=(run_dir / CONFIG_FILE).read_text("utf-8"),
        **mistakes,
    )
