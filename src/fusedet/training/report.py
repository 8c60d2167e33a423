"""Gathering a finished training's report.html."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.data.loading.batches import EpochSampler, collate
from fusedet.data.loading.loader import batches_within, make_loader
from fusedet.data.loading.transfer import to_device
from fusedet.deploy import Predictor
from fusedet.errors import first_line
from fusedet.models.build import restore_model
from fusedet.reports.mistake_sections import mistake_sections
from fusedet.reports.page import REPORT_FILE, training_curves, write_page
from fusedet.reports.photos import BATCH_PHOTOS, batch_photos
from fusedet.runs.history import read_command, read_rows
from fusedet.runs.run_folder import CONFIG_FILE, command_line, is_follower
from fusedet.training.callbacks.saving import Checkpoints
from fusedet.training.loaders import Loaders
from fusedet.training.task import Task

log = logging.getLogger(__name__)


def write_report(
    task: Task,
    loaders: Loaders,
    checkpoints: Checkpoints,
    device: torch.device,
    warnings: Sequence[str],
) -> None:
    """Write the page about the best checkpoint. A failure is only a warning."""
    if is_follower():
        return
    run_dir = checkpoints.run_dir
    try:
        (run_dir / REPORT_FILE).unlink(missing_ok=True)  # It would pass for this run's.
        _write(task, loaders, checkpoints, device, list(warnings))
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
    device: torch.device,
    warnings: list[str],
) -> None:
    run_dir, config, data = checkpoints.run_dir, checkpoints.config, task.data
    outputs, metrics = checkpoints.best_outputs, dict(checkpoints.best)
    if outputs is None:  # The best epoch came before the run was resumed.
        outputs = _validate_best(run_dir, config, task, loaders, device)
        metrics |= task.evaluator.metrics(outputs)
    records = [task.evaluator.records[index] for index in outputs]
    mistakes = mistake_sections(task.evaluator.analyse(outputs, metrics), metrics, records)
    samples, rows = loaders.train_samples, read_rows(run_dir)
    spread = np.linspace(0, len(samples) - 1, min(len(samples), BATCH_PHOTOS), dtype=int)
    batch = to_device(collate([samples[0, index] for index in spread.tolist()]), device)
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


def _validate_best(
    run_dir: Path, config: dict[str, Any], task: Task, loaders: Loaders, device: torch.device
) -> dict[int, Any]:
    log.info("Scoring the best checkpoint for the report.")
    stored, samples = read_checkpoint(run_dir), loaders.val_samples
    model = restore_model(stored, stored.config["model"], stored.image_size)
    predictor = Predictor(model, stored.classes, task.data_config.framing, device)
    loader = make_loader(samples, EpochSampler(samples, 1, 0, False), task.data_config, device)
    limit = config["trainer"].get("limit_val_batches") or 1.0
    batches = itertools.islice(loader, batches_within(limit, len(loader), "limit_val_batches"))
    outputs: dict[int, Any] = task.evaluator.run(predictor, batches)
    return outputs
