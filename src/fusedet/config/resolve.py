"""Resolving a run's settings, once: from its job, the runs that it builds on, and its data."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fusedet.checkpoints.locating import TEACHER_FOLDER
from fusedet.checkpoints.reader import Checkpoint, pretrained_run, read_checkpoint
from fusedet.config import recipe
from fusedet.config.job import Job, teacher_entry
from fusedet.config.schema import RunConfig
from fusedet.data import DetectionData
from fusedet.data.dataset import load_data
from fusedet.data.pixel_range import choose_scaling
from fusedet.data.unlabelled import add_unlabelled
from fusedet.deploy.tiling import stored_tiles
from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.settings import checked, value_at, with_overrides

log = logging.getLogger(__name__)

# What `data.batch_size=auto` is, unless a trial on a GPU finds a better one.
_USUAL_BATCH_SIZE = 8
_FIT = "model.anchors.fit"
_VALIDATION_RATE, _FEWEST_VALIDATIONS = "trainer.check_val_every_n_epoch", 5


def resolve(
    job: Job,
    splits: Collection[str] = ("train", "val"),
    *,
    resumed: Checkpoint | None = None,
    scored: Checkpoint | None = None,
    all_problems: bool = False,
) -> tuple[RunConfig, DetectionData]:
    """Checks a job's settings, reads its data, and chooses those that are marked `auto`.

    The other arguments are `load_data`'s. A job on a checkpoint has that checkpoint's values.
    """
    is_new = not (resumed or scored)
    source = pretrained_run(job.values["model"].get("pretrained")) if is_new else None
    inherited = inherited_settings(job, source) if source else {}
    stand_in = {"data.batch_size": _USUAL_BATCH_SIZE} if job.fits_batch_size else {}
    config = checked(RunConfig, with_overrides(job.values, inherited | stand_in))
    is_taught = config.teacher is not None and not scored
    is_trained = is_taught and not teacher_entry(job)
    teacher = _read_teacher(str(config.teacher)) if is_trained else None
    task = task_of(config.model)
    data = load_data(
        config.data.replaced({"fold": (1, config.folds)}) if config.folds else config.data,
        splits,
        task,
        scored=scored,
        resumed=resumed,
        learns_from=[run for run in (source, teacher) if run],
        inherits_fold=bool(teacher and _is_teacher_of_fold(teacher, config)),
        all_problems=all_problems,
    )
    if resumed and resumed.classes != data.classes:
        raise UserError(
            f"{config.data.root} has the classes {data.classes}, but the run was started on "
            f"{resumed.classes}. Point data.root at that data."
        )
    if not scored:
        scaling = choose_scaling(
            config.data.framing.scaling,
            data,
            tuned=source.scaling if source else None,
            teacher=teacher.scaling if teacher else None,
            resumed=resumed is not None,
        )
        config = config.replaced({f"data.{key}": value for key, value in vars(scaling).items()})
    if task == "detect":
        if is_taught and (folder := config.data.unlabelled_folder):
            add_unlabelled(data, folder)
        if config.follow_data:
            config = recipe.follow_data(config, job.auto - inherited.keys(), data, bool(source))
        recipe.warn_of_clashes(config.data, data)
    if _VALIDATION_RATE in job.auto:
        config = config.replaced({_VALIDATION_RATE: _validation_rate(config, data)})
    return config.replaced({"follow_data": False}), data


def _validation_rate(config: RunConfig, data: DetectionData) -> int:
    """The epochs between validations, which are fewer in a short run."""
    trainer, epochs = config.trainer, config.trainer.max_epochs
    if trainer.max_steps > 0:
        images = trainer.max_steps * trainer.accumulate_grad_batches * config.data.batch_size
        epochs = min(epochs, images // len(data.training_records))
    if value_at(trainer, "max_time"):  # Then nobody knows the length.
        return 1
    return max(1, min(trainer.check_val_every_n_epoch, epochs // _FEWEST_VALIDATIONS))


def inherited_settings(job: Job, run: Checkpoint) -> dict[str, Any]:
    """The settings that show a fine-tuned model its images as it knows them, by dotted keys."""
    own, stored = job.values["data"], run.config["data"]
    if task_of(run.config["model"]) != task_of(job.values["model"]):
        return {}
    if own["kind"] == "shapes" != stored["kind"] and "data" not in job.overrides:
        log.warning("Warning: no data is named, so it is tuned on generated shapes. Add data=PATH.")

    def is_open(name: str) -> bool:
        key = f"data.{name}"
        return key in job.auto or (own.get(name) is None and key not in job.overrides)

    names = [
        n for n in ("image_size", "resize", "tile") if is_open(n) and stored.get(n) is not None
    ]
    # Without tiles it was only measured, and tiles at full resolution follow the input's size.
    tiled, tile_size = stored_tiles(stored)
    if tiled and ("tile" in names or own.get("tile")) and tile_size != run.image_size:
        names += ["tile_size"] * is_open("tile_size")
    # The run's offsets mean something only beside the anchors that it had.
    anchors = {_FIT: bool(value_at(run.config, _FIT))} if _FIT in job.auto else {}
    return {f"data.{name}": stored.get(name) for name in names} | anchors


def _is_teacher_of_fold(teacher: Checkpoint, config: RunConfig) -> bool:
    fold = tuple(teacher.config["data"].get("fold") or ())
    return fold == config.data.fold and Path(str(config.teacher)).name == TEACHER_FOLDER


def _read_teacher(source: str) -> Checkpoint:
    try:
        return read_checkpoint(Path(source).expanduser())
    except UserError as error:
        raise UserError(f"teacher: {error}") from error
