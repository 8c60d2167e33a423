"""`train`: from a config to a run's folder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import Logger

from fusedet import ops
from fusedet.checkpoints.locating import (
    TEACHER_FOLDER,
    TRIAL_FILE,
    best_if_sweep,
    checkpoint_path,
    fold_folder,
    fold_folders,
)
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.config.job import Job, teacher_entry, teacher_job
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
from fusedet.settings import value_at, with_overrides
from fusedet.training import loop
from fusedet.training.assembly import check_operators, check_student, make_task, new_model
from fusedet.training.batch_size import choose_batch_size
from fusedet.training.callbacks.dashboard import Dashboard, hyperparameters_of
from fusedet.training.callbacks.progress import ResultsTable
from fusedet.training.callbacks.saving import Checkpoints, WhatRan
from fusedet.training.distillation import labelled_by
from fusedet.training.loaders import Loaders
from fusedet.training.logger_faults import guarded
from fusedet.training.loggers import make_logger, open_logger
from fusedet.training.report import write_report
from fusedet.training.trainer import make_trainer, prepare_operators

log = logging.getLogger(__name__)

_SHARED_ON_RESUMING = ("data.root", "data.batch_size", "data.workers", "ops", "trainer.accelerator")

Training = Callable[[Job, ResumePoint | None], Run]


def train(
    job: Job, *, callbacks: Sequence[lightning.Callback] = (), loggers: Sequence[Logger] = ()
) -> Run:
    """Trains a model, or continues the run that `resume` names from its last finished epoch.

    Args:
        job: Of configs/train.yaml.
        callbacks: Further ones for Lightning.
        loggers: Further ones beside TensorBoard and the config's.
    """
    run_one = partial(_after_teacher, partial(_train, callbacks=callbacks, loggers=loggers))
    if not (folder := job.values.get("resume")):
        if isinstance(asked := job.values.get("run_dir"), str):
            choose_run_dir(asked)  # for its error, before the data is read
        if job.values["data"].get("unlabelled") and not job.values.get("teacher"):
            raise UserError(
                "data.unlabelled needs a teacher. Add teacher=ssd_resnet_max, or a run."
            )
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


def _settled(job: Job, needed_by: str) -> dict[str, Any]:
    """Checks a job whose run starts with others, and gives the values to store for it."""
    entry = teacher_entry(job)
    config, data = resolve(job)
    if (trainer := make_trainer(config.trainer)).world_size > 1:
        raise UserError(f"{needed_by} trains on one device. Set trainer.devices=1.")
    model, model_config, _ = new_model(config, data, auto=job.auto)
    found = raise_caps(model, data.truths, job.overrides) | {
        "model.backbone": model_config["backbone"],
        "trainer.precision": trainer.precision,
        "data.batch_size": job.values["data"]["batch_size"],  # which may be `auto`
    }
    values = config.stored(found | ({"teacher": entry} if entry else {}))
    if entry:  # for its errors
        check_student(model)
        teacher_job(entry, values)
    return values


def _after_teacher(run_one: Training, job: Job, resumed: ResumePoint | None) -> Run:
    """Trains the zoo entry that `teacher` may name, in the run's folder, and then the run."""
    if (entry := teacher_entry(job)) is None:
        return run_one(job, resumed)
    with ExitStack() as stack:
        values = job.values
        if resumed is None:
            values = _settled(job, f"teacher={entry}")
            resumed = ResumePoint(claim_run_dir(values["run_dir"]), None)
            stack.enter_context(locked(resumed.run_dir))
            write_config(resumed.run_dir, values)
            record_command(resumed.run_dir, job.arguments, resumed=False)
        log.info("\nThe teacher, %s.", entry)
        folder = resumed.run_dir / TEACHER_FOLDER
        changes = {key: value_at(values, key) for key in _SHARED_ON_RESUMING}
        # Callbacks and loggers are the student's alone.
        _inner_run(_train, teacher_job(entry, values), folder, changes)
        log.info("\nThe student.")
        return run_one(replace(job, values=values | {"teacher": str(folder)}), resumed)


def _inner_run(run_one: Training, job: Job, folder: Path, changes: Mapping[str, Any]) -> None:
    """Starts a run inside of another's folder, or resumes it with `changes`."""
    if (folder / CONFIG_FILE).is_file():
        with resuming(folder, changes) as (stored, point):
            if (name := stored["model"]["name"]) != job.values["model"]["name"]:
                raise UserError(f"{folder} holds a run of {name}. Name that, or move it away.")
            run_one(Job(stored, {}), point)
    else:
        (folder / RunLog.FILE).unlink(missing_ok=True)  # of a run that was killed at once
        run_one(replace(job, values=job.values | {"run_dir": str(folder)}, arguments=None), None)


def _outermost(run_dir: Path) -> Path:
    """The run that has this one as its teacher or as a fold, or else itself."""
    outer = run_dir.parent
    is_inner = run_dir in (outer / TEACHER_FOLDER, *fold_folders(outer))
    return _outermost(outer) if is_inner and (outer / CONFIG_FILE).is_file() else run_dir


def _folds(run_one: Training, job: Job, resumed: ResumePoint | None) -> Run:
    """Cross-validates: it trains each fold as a run of its own, and all with the same settings."""
    with RunLog() as run_log, ExitStack() as stack:
        values = job.values
        if resumed is None:
            values = _settled(job, "folds")
            run_dir = claim_run_dir(values["run_dir"])
            stack.enter_context(locked(run_dir))
        else:
            run_dir = resumed.run_dir
            _check_division(job, run_dir)
        write_config(run_dir, values)
        record_command(run_dir, job.arguments, resumed is not None)
        run_log.write_to(run_dir)
        for number in range(1, (count := values["folds"]) + 1):
            log.info("\nFold %d of %d.", number, count)
            own = with_overrides(values, {"folds": None, "data.fold": [number, count]})
            _inner_run(
                run_one, replace(job, values=own), fold_folder(run_dir, number), job.overrides
            )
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
    callbacks: Sequence[lightning.Callback] = (),
    loggers: Sequence[Logger] = (),
) -> Run:
    last = resumed and resumed.last
    with RunLog() as run_log, faults_explained(), ExitStack() as stack:
        config, data = resolve(job, resumed=last)
        stack.enter_context(ops.backend(config.ops))
        trainer = make_trainer(config.trainer)
        model, model_config, facts = new_model(config, data, last is not None, job.auto)
        caps = raise_caps(model, data.truths, CAP_KEYS if resumed else job.overrides)
        if config.trainer.sync_batchnorm:
            with config_section("trainer.sync_batchnorm"):
                synchronize_norms(model)
        backend = prepare_operators(trainer)
        if job.fits_batch_size:
            size = choose_batch_size(config, trainer, data, model)
            config = config.replaced({"data.batch_size": size})
        task = make_task(config, data, model, _captures(config, trainer))
        if config.teacher and data.unlabelled:
            device = trainer.strategy.root_device
            data.unlabelled = labelled_by(config.teacher, data.unlabelled, data.classes, device)
        loaders = Loaders(config.data, data.training_records, data.splits["val"], config.seed)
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
            whole = _outermost(run_dir)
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
