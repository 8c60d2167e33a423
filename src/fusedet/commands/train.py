"""`train`: from a config to a run's folder."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import Logger

from fusedet import ops
from fusedet.data import DetectionData
from fusedet.data.config import MIN_IMAGE_SIDE
from fusedet.data.loading.large_images import typical_view
from fusedet.data.reading.dataset import load_data
from fusedet.detection.caps import CAP_KEYS, raise_caps
from fusedet.errors import UserError, config_section
from fusedet.models.build import task_of
from fusedet.models.weights.checkpoint import Checkpoint, pretrained_run
from fusedet.models.weights.trials import best_if_sweep
from fusedet.nn import synchronize_norms
from fusedet.reports.page import REPORT_FILE
from fusedet.runs.command_file import record_command
from fusedet.runs.faults import faults_explained
from fusedet.runs.folder import (
    Run,
    RunLog,
    choose_run_dir,
    claim_run_dir,
    command_line,
    is_follower,
    locked,
    write_json,
)
from fusedet.runs.ranking import rank_again
from fusedet.runs.resuming import ResumePoint, resuming, write_config
from fusedet.settings import with_overrides
from fusedet.training import batch_size, loop, recipe
from fusedet.training.assembly import check_operators, make_task, new_model
from fusedet.training.callbacks.checkpoints import Checkpoints
from fusedet.training.callbacks.dashboard import Dashboard, hyperparameters_of
from fusedet.training.callbacks.results import ResultsTable
from fusedet.training.callbacks.what_ran import WhatRan
from fusedet.training.config import TrainConfig
from fusedet.training.datasets import Loaders
from fusedet.training.loggers import make_logger, open_logger
from fusedet.training.report import write_report
from fusedet.training.trainer import make_trainer, prepare_operators

log = logging.getLogger(__name__)


def resume(run_dir: Path, overrides: Mapping[str, Any], **extras: Any) -> Run:
    """Continues a run from its last finished epoch, with `overrides` by dotted keys."""
    with resuming(best_if_sweep(run_dir), overrides) as (values, point):
        run = train(values, resumed=point, **extras)
    rank_again(run.dir, run.score)
    return run


def train(
    values: Mapping[str, Any],
    overridden: Collection[str] = (),
    *,
    callbacks: Sequence[lightning.Callback] = (),
    loggers: Sequence[Logger] = (),
    resumed: ResumePoint | None = None,
    arguments: Sequence[str] | None = None,
) -> Run:
    """Trains a model.

    Args:
        values: A composed configs/train.yaml, as plain containers.
        overridden: The dotted keys that the user set. They do not follow the data, and of the
            model's keys TensorBoard lists only these.
        callbacks: Further ones for Lightning.
        loggers: Further ones beside TensorBoard and the config's.
        resumed: The run to continue.
        arguments: The command line that gives `values`, for the report.
    """
    config, automatic = batch_size.checked_config(values)
    last = resumed and resumed.last
    if resumed is None:
        choose_run_dir(config.run_dir)
    with RunLog() as run_log, ops.backend(config.ops), faults_explained(), ExitStack() as stack:
        cpu_precision = resumed.cpu_precision if resumed else None
        trainer = make_trainer(config.trainer, cpu_precision=cpu_precision)
        data = _training_data(config, last)
        if task_of(config.model) == "detect":
            values = recipe.follow_data(values, data, overridden)
            config = batch_size.checked_config(values)[0]
            trainer.fit_loop.max_epochs = config.trainer.max_epochs
            recipe.warn_of_clashes(config.data, data)
        model, model_config, facts = new_model(config, data, resuming=last is not None)
        truths = [record.truth for split in data.splits.values() for record in split]
        caps = raise_caps(model, truths, CAP_KEYS if resumed else overridden)
        if config.trainer.sync_batchnorm:
            config = _synchronized(config, trainer, model)
        backend = prepare_operators(trainer)
        if automatic:
            config = batch_size.with_chosen_size(config, trainer, data, model)
        task = make_task(config, data, model)
        loaders = Loaders(config.data, data.splits["train"], data.splits["val"], config.seed)
        loop.check_limits(trainer, loaders)
        check_operators(task, loaders.train_samples, trainer.strategy.root_device)
        if config.logger:  # for its errors
            make_logger(config.logger, Path())

        # Only now is anything written. The root is stored so that it is found from anywhere.
        settled: dict[str, Any] = {
            "model": model_config,
            "data.root": config.data.absolute_root,
            "data.batch_size": config.data.batch_size,
            "trainer.precision": trainer.precision,
            "teacher": config.teacher and str(Path(config.teacher).expanduser().absolute()),
        }
        if model.task == "detect" and config.data.tile_size is None:
            view = typical_view(data.splits["train"], config.data.framing)
            settled["data.tile_size"] = [max(side, MIN_IMAGE_SIDE) for side in view]
        values = with_overrides(values, settled | caps)
        run_dir = claim_run_dir(config.run_dir) if resumed is None else resumed.run_dir
        if resumed is None:
            stack.enter_context(locked(run_dir))
        if not is_follower():
            write_config(run_dir, values)
            record_command(run_dir, arguments, resumed is not None)
        run_log.write_to(run_dir)
        if config.logger and not is_follower():
            logger, values["logger"] = stack.enter_context(open_logger(config.logger, run_dir))
            loggers = [*loggers, logger]
        trainer.loggers = list(loggers)

        what_ran = WhatRan(loaders, config.trainer.sync_batchnorm)
        checkpoints = Checkpoints(run_dir, values, backend, lambda t: facts | what_ran.facts(t))
        if checkpoints.best and not is_follower():  # in case the run died between the two files
            write_json(run_dir / "metrics.json", checkpoints.best)
        reported = (task, loaders, checkpoints, trainer.strategy.root_device, run_log.warnings)
        if last and checkpoints.best and (unit := _used_up(config, last)):
            log.info("This run has finished its %s. Raise trainer.max_%s to train on.", unit, unit)
            if not (run_dir / REPORT_FILE).is_file():
                write_report(*reported)
            return Run(run_dir, checkpoints.best, checkpoints.best[task.score_key])
        own: list[lightning.Callback] = [what_ran]
        if not is_follower():
            dashboard = Dashboard(run_dir, hyperparameters_of(values, overridden), checkpoints.best)
            own.append(stack.enter_context(closing(dashboard)))
            own.append(ResultsTable(run_dir, last.finished_epochs if last else 0))
        try:
            log.info("Run: %s", run_dir)
            start = last.path if last else None
            loop.fit(
                trainer, task, loaders, checkpoints, [*own, *callbacks], config.patience, start
            )
        except BaseException:
            log.warning("Stopped. To continue: %s", command_line("train", f"resume={run_dir}"))
            raise
        write_report(*reported)
    return Run(run_dir, checkpoints.best, checkpoints.best[task.score_key])


def _used_up(config: TrainConfig, last: Checkpoint) -> str | None:
    if last.finished_epochs >= config.trainer.max_epochs:
        return "epochs"
    return "steps" if 0 < config.trainer.max_steps <= last.finished_steps else None


def _synchronized(config: TrainConfig, trainer: lightning.Trainer, model: Any) -> TrainConfig:
    with config_section("trainer.sync_batchnorm"):
        synchronize_norms(model)
    if config.cuda_graph and trainer.world_size > 1 and trainer.strategy.root_device.type == "cuda":
        log.info("No CUDA graph, since synchronised norms wait for the other ranks.")
        return config.model_copy(update={"cuda_graph": False})
    return config


def _training_data(config: TrainConfig, last: Checkpoint | None) -> DetectionData:
    source = None if last else pretrained_run(config.model.get("pretrained"))
    task = task_of(config.model)
    data = load_data(config.data, ("train", "val"), task, resumed=last, pretrained=source)
    if last is not None and last.classes != data.classes:
        raise UserError(
            f"{config.data.root} has the classes {data.classes}, but the run was started on "
            f"{last.classes}. Point data.root at that data."
        )
    return data
