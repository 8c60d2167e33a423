"""Resuming a run: its config, its last checkpoint and its best one."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fusedet.checkpoints.locating import checkpoint_path
from fusedet.checkpoints.migrations import migrated_config
from fusedet.checkpoints.reader import Checkpoint, read_checkpoint
from fusedet.errors import UserError
from fusedet.metrics.caps import CAP_KEYS
from fusedet.runs.run_folder import CONFIG_FILE, is_follower, locked, replaced_atomically
from fusedet.settings import with_overrides

log = logging.getLogger(__name__)

_CHANGEABLE = (
    "resume", "trainer", "ops", "cuda_graph", "patience", "logger", "teacher",
    "data.root", "data.batch_size", "data.workers", "data.cache_gb", "data.decode",
    "data.unlabelled", "data.train", "data.val", "data.test", *CAP_KEYS,
)  # fmt: skip


class ResumePoint(NamedTuple):
    run_dir: Path
    last: Checkpoint | None
    """The last checkpoint. None if the run stopped in its first epoch, which then starts again."""


def _resumed_config(
    run_dir: Path, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], ResumePoint]:
    """Load a run's config with `overrides` (by dotted key), and the point to resume from."""
    for key in overrides:
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in _CHANGEABLE)):
            raise UserError(
                f"{key} cannot change when a run is resumed. Remove it, or start a new run. "
                f"What can change: {', '.join(_CHANGEABLE[1:])}."
            )
    last = _read_last(run_dir)
    config = last.config if last else _read_config(run_dir)
    if "trainer" in overrides:  # A trainer group changes the devices, but not the run's length.
        placement = ("strategy", "devices", "num_nodes")
        chosen = {f"trainer.{key}": overrides["trainer"][key] for key in placement}
        overrides = chosen | {key: value for key, value in overrides.items() if key != "trainer"}
    return with_overrides(config, overrides), ResumePoint(run_dir, last)


@contextmanager
def resuming(
    run_dir: Path, overrides: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], ResumePoint]]:
    """`_resumed_config`, with the folder locked from before it is read."""
    # Any other folder gets `_resumed_config`'s error, and no lock file.
    is_run = (run_dir / CONFIG_FILE).is_file() or checkpoint_path(run_dir, "last").is_file()
    with locked(run_dir) if is_run else nullcontext():
        yield _resumed_config(run_dir, overrides)


def best_metrics(run_dir: Path) -> dict[str, Any]:
    """The best checkpoint's metrics, or {}. A validated last.ckpt replaces one that is lost.

    Every rank gets the same answer, however far the first has come with the files.
    """
    best, last = (checkpoint_path(run_dir, name) for name in ("best", "last"))
    try:
        return read_checkpoint(best).metrics
    except UserError:
        if best.is_file() and not is_follower():
            aside = best.replace(best.with_name(f"{best.name}.damaged"))
            log.warning(
                "%s cannot be read, and is kept as %s. The best weights are now chosen from "
                "last.ckpt's and those after them.",
                best,
                aside.name,
            )
    metrics = read_checkpoint(last).metrics if last.is_file() else {}
    if metrics and not is_follower():
        with replaced_atomically(best) as file:
            file.write(last.read_bytes())
    return metrics


def write_config(run_dir: Path, config: Mapping[str, Any]) -> None:
    with replaced_atomically(run_dir / CONFIG_FILE) as file:
        yaml.safe_dump(config, file, sort_keys=False, encoding="utf-8", allow_unicode=True)


def _read_last(run_dir: Path) -> Checkpoint | None:
    last, best = (checkpoint_path(run_dir, name) for name in ("last", "best"))
    try:
        return read_checkpoint(last) if last.is_file() else None
    except UserError as error:
        if not best.is_file():
            raise
        raise UserError(
            f"{error} Or start a new run from the best weights with model.pretrained={best}."
        ) from error


def _read_config(run_dir: Path) -> dict[str, Any]:
    missing = checkpoint_path(run_dir, "last")
    try:
        config = yaml.safe_load((run_dir / CONFIG_FILE).read_bytes())
    except (OSError, yaml.YAMLError):
        config = None
    if not (isinstance(config, dict) and {"model", "data", "optim"} <= config.keys()):
        raise UserError(
            f"resume: there is no {missing}, and no run's {CONFIG_FILE} beside it. "
            "Give the folder of a training run."
        )
    # Starting again would replace the weights of a run whose last.ckpt was only deleted.
    best = checkpoint_path(run_dir, "best")
    if best.is_file() and read_checkpoint(best).finished_epochs > 1:
        raise UserError(
            f"resume: {missing} is gone. Restore it, or start a new run from the best weights "
            f"with model.pretrained={best}."
        )
    return migrated_config(config)
