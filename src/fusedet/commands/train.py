"""`train`: from a config to a run's folder."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import Logger

from fusedet import ops
from fusedet.checkpoints.locating import (
    TRIAL_FILE,
    best_if_sweep,
    checkpoint_path,
    fold_folder,
    fold_folders,
)
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.config.job import Job
from fusedet.config.resolve import resolve
from fusedet.config.schema import RunConfig
from fusedet.data.config import MIN_IMAGE_SIDE
from fusedet.data.loading.large_images import typical_view
from fusedet.errors import UserError, config_section, faults_explained
from fusedet.metrics.caps import CAP_KEYS, raise_caps
from fusedet.nn import synchronize_norms
from fusedet.reports.page import REPORT_FILE
from fusedet.runs.history import record_command
from fusedet.runs.resuming import ResumePoint, resuming, write_config
from fusedet.runs.run_folder import (
    CONFIG_FILE,
    Run,
    RunLog,
    choose_run_dir,
    claim_run_dir,
    command_line,
    is_follower,
    locked,
)
from fusedet.runs.scores import rank_again, summarise_folds
from fusedet.settings import with_overrides
from fusedet.training import loop
from fusedet.training.assembly import check_operators, make_task, new_model
from fusedet.training.batch_size import choose_batch_size
from fusedet.training.callbacks.dashboard import Dashboard, hyperparameters_of
from fusedet.training.callbacks.progress import ResultsTable
from fusedet.training.callbacks.saving import Checkpoints, WhatRan
from fusedet.training.loaders import Loaders
from fusedet.training.logger_faults import guarded
from fusedet.training.loggers import make_logger, open_logger
from fusedet.training.report import write_report
from fusedet.training.trainer import make_trainer, prepare_operators

log = logging.getLogger(__name__)


def train(
    job: Job, *, callbacks: Sequence[lightning.Callback] = (), loggers: Sequence[Logger] = ()
) -> Run:
    """Trains a model, or continues the run that `resume` names from its last finished epoch.

    Args:
        job: Of configs/train.yaml.
        callbacks: Further ones for Lightning.
        loggers: Further ones beside TensorBoard and the config's.
    """
    run_one = partial(_train, callbacks=callbacks, loggers=loggers)
    if not (folder := job.values.get("resume")):
        if isinstance(asked := job.values.get("run_dir"), str):
            choose_run_dir(asked)  # for its error, before the data is read
        return (run_one if job.values.get("folds") is None else partial(_folds, run_one))(job, None)
    with resuming(best_if_sweep(Path(folder).expanduser()), job.overrides) as (values, point):
        resumed = Job(values, {}, arguments=job.arguments)
        if values.get("folds"):
            run = _folds(run_one, replace(resumed, overrides=job.overrides), point)
        else:
            run = run_one(resumed, point)
    whole, fold = run.dir.resolve().parent, values["data"].get("fold")
    if fold and len(fold_folders(whole)) == fold[1] and (whole / "metrics.json").is_file():
        summarise_folds(whole, fold[1])
    rank_again(run.dir, run.score)
    return run


def _folds(
    run_one: Callable[[Job, ResumePoint | None], Run], job: Job, resumed: ResumePoint | None
) -> Run:
    """Cross-validates: it trains each fold as a run of its own, and all with the same settings."""
    with RunLog() as run_log, ExitStack() as stack:
        values = job.values
        if resumed is None:
            config, data = resolve(job)
            if (trainer := make_trainer(config.trainer)).world_size > 1:
                raise UserError("folds trains on one device. Set trainer.devices=1.")
            backbone = new_model(config, data, auto=job.auto)[1]["backbone"]
            batch_size = job.values["data"]["batch_size"]  # which may be `auto`
            found = {"model.backbone": backbone, "trainer.precision": trainer.precision}
            values = config.stored(found | {"data.batch_size": batch_size})
            run_dir = claim_run_dir(config.run_dir)
            stack.enter_context(locked(run_dir))
        else:
            run_dir = resumed.run_dir
            _check_division(job, run_dir)
        write_config(run_dir, values)
        record_command(run_dir, job.arguments, resumed is not None)
        run_log.write_to(run_dir)
        for number in range(1, (count := values["folds"]) + 1):
            log.info("\nFold %d of %d.", number, count)
            if ((folder := fold_folder(run_dir, number)) / CONFIG_FILE).is_file():
                with resuming(folder, job.overrides) as (stored, point):
                    run_one(Job(stored, {}), point)
            else:
                (folder / RunLog.FILE).unlink(missing_ok=True)  # of a fold that was killed at once
                own = {"folds": None, "data.fold": [number, count], "run_dir": str(folder)}
                run_one(replace(job, values=with_overrides(values, own), arguments=None), None)
        metrics = summarise_folds(run_dir, count)
    return Run(run_dir, metrics, metrics["map" if "map" in metrics else "top1"])


def _check_division(job: Job, run_dir: Path) -> None:
    """Stops if the folds that are yet to start would overlap with the first."""
    count = job.values["folds"]
    first, *others = (checkpoint_path(fold_folder(run_dir, n + 1), "last") for n in range(count))
    if first.is_file() and not all(path.is_file() for path in others):
        record = resolve(job)[1].record
        if record is None or record.labels != read_checkpoint(first).split.labels:
            raise UserError(
                f"The images or labels have changed since the first fold of {run_dir}, so the "
                "others would overlap with it. Restore them, or start a new run."
            )


def _train(
    job: Job,
    resumed: ResumePoint | None,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Logger],
) -> Run:
    last = resumed and resumed.last
    with RunLog() as run_log, faults_explained(), ExitStack() as stack:
        config, data = resolve(job, resumed=last)
        stack.enter_context(ops.backend(config.ops))
        trainer = make_trainer(config.trainer)
        model, model_config, facts = new_model(config, data, last is not None, job.auto)
        truths = [record.truth for split in data.splits.values() for record in split]
        caps = raise_caps(model, truths, CAP_KEYS if resumed else job.overrides)
        if config.trainer.sync_batchnorm:
            with config_section("trainer.sync_batchnorm"):
                synchronize_norms(model)
        backend = prepare_operators(trainer)
        if job.fits_batch_size:
            size = choose_batch_size(config, trainer, data, model)
            config = config.replaced({"data.batch_size": size})
        task = make_task(config, data, model, _captures(config, trainer))
        loaders = Loaders(config.data, data.splits["train"], data.splits["val"], config.seed)
        loop.check_limits(trainer, loaders)
        check_operators(task, loaders.train_samples, trainer.strategy.root_device)
        if config.logger:  # for its errors
            make_logger(config.logger, Path())
        findings: dict[str, Any] = {"model": model_config, "trainer.precision": trainer.precision}
        if model.task == "detect" and config.data.tile_size is None:
            view = typical_view(data.splits["train"], config.data.framing)
            findings["data.tile_size"] = [max(side, MIN_IMAGE_SIDE) for side in view]
        values = config.stored(findings | caps)

        # Only now is anything written.
        run_dir = claim_run_dir(config.run_dir) if resumed is None else resumed.run_dir
        if resumed is None:
            stack.enter_context(locked(run_dir))
        if not is_follower():
            write_config(run_dir, values)
            record_command(run_dir, job.arguments, resumed is not None)
        run_log.write_to(run_dir)
        if config.logger and not is_follower():
            alone = not (resumed or config.data.fold or (run_dir / TRIAL_FILE).exists())
            more, values["logger"] = stack.enter_context(open_logger(config.logger, run_dir, alone))
            loggers = [*loggers, *more]
        trainer.loggers = [stack.enter_context(guarded(logger)) for logger in loggers]

        what_ran = WhatRan(loaders, config.trainer.sync_batchnorm)
        checkpoints = Checkpoints(run_dir, values, backend, lambda t: facts | what_ran.facts(t))
        checkpoints.check_best(task, loaders, trainer)
        reported = (task, loaders, checkpoints, trainer, run_log.warnings)
        if last and checkpoints.best and (unit := _used_up(config, last)):
            log.info("This run has finished its %s. Raise trainer.max_%s to train on.", unit, unit)
            if checkpoints.best_outputs is not None or not (run_dir / REPORT_FILE).is_file():
                write_report(*reported)
            return Run(run_dir, checkpoints.best, checkpoints.best[task.score_key])
        own: list[lightning.Callback] = [what_ran]
        if not is_follower():
            dashboard = Dashboard(
                run_dir, hyperparameters_of(values, job.overrides), checkpoints.best
            )
            own.append(stack.enter_context(closing(dashboard)))
            own.append(ResultsTable(run_dir, last.finished_epochs if last else 0))
        try:
            log.info("Run: %s", run_dir)
            start = last.path if last else None
            loop.fit(
                trainer, task, loaders, checkpoints, [*own, *callbacks], config.patience, start
            )
        except BaseException:
            whole = run_dir.parent if config.data.fold else run_dir
            log.warning("Stopped. To continue: %s", command_line("train", f"resume={whole}"))
            raise
        write_report(*reported)
    return Run(run_dir, checkpoints.best, checkpoints.best[task.score_key])


def _used_up(config: RunConfig, last: Checkpoint) -> str | None:
    if last.finished_epochs >= config.trainer.max_epochs:
        return "epochs"
    return "steps" if 0 < config.trainer.max_steps <= last.finished_steps else None


def _captures(config: RunConfig, trainer: lightning.Trainer) -> bool:
    on_gpus = trainer.world_size > 1 and trainer.strategy.root_device.type == "cuda"
    if config.cuda_graph and config.trainer.sync_batchnorm and on_gpus:
        log.info("No CUDA graph, since synchronised norms wait for the other ranks.")
        return False
    return config.cuda_graph
