"""Running Lightning's loop with fusedet's callbacks."""

import logging
import math
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.profilers import PassThroughProfiler

from fusedet.errors import UserError
from fusedet.runs.run_folder import is_follower
from fusedet.training.callbacks.saving import Checkpoints
from fusedet.training.loaders import Loaders
from fusedet.training.task import Task
from fusedet.training.trainer import trainer_errors

log = logging.getLogger(__name__)


def check_limits(trainer: lightning.Trainer, loaders: Loaders) -> None:
    """Refuses limits on steps and batches that leave nothing to train or validate on."""
    if trainer.max_steps == 0:
        raise UserError("trainer.max_steps=0 trains nothing. Raise it, or set -1 for no limit.")
    if trainer.limit_train_batches == 0:
        raise UserError("trainer.limit_train_batches=0 trains nothing. Raise it.")
    loaders.check_validation_interval(trainer)
    loaders.check_limit("limit_val_batches", trainer, loaders.val_samples)


def fit(
    trainer: lightning.Trainer,
    task: Task,
    loaders: Loaders,
    checkpoints: Checkpoints,
    callbacks: Sequence[lightning.Callback],
    patience: int | None,
    resume_from: Path | None,
) -> None:
    """Trains, and makes sure that the last weights are validated."""
    interruptions = Interruptions(trainer)
    stopping = [_Patience(patience, checkpoints.best.get(task.score_key))] if patience else []
    trainer.callbacks += [_ValidateLastEpoch(), interruptions, *callbacks, *stopping, checkpoints]  # type: ignore[attr-defined]
    profiler = trainer.profiler  # type: ignore[attr-defined]
    if not (isinstance(profiler, PassThroughProfiler) or is_follower()):
        profiler.dirpath, profiler.filename = checkpoints.run_dir, "profile"
    with interruptions, trainer_errors():
        trainer.fit(task, loaders, ckpt_path=resume_from)
        # A limit on steps or on validation can end the run between two validations.
        if task.validated_step != trainer.global_step:
            trainer.limit_val_batches = trainer.limit_val_batches or 1.0
            trainer.validate(task, loaders, verbose=False)


class _ValidateLastEpoch(lightning.Callback):
    def on_train_epoch_start(self, trainer: lightning.Trainer, task: Any) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1


class _Patience(EarlyStopping):  # Checkpoints hold its state under this name.
    def __init__(self, patience: int, best: float | None) -> None:
        super().__init__("score", patience=patience, mode="max", check_on_train_epoch_end=False)
        self._best = best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A resumed run may have been given another patience, and its best may have been rescored.
        super().load_state_dict(state_dict | {"patience": self.patience})
        if self._best is not None and not math.isclose(self.best_score, self._best, abs_tol=1e-6):
            self.best_score, self.wait_count = torch.tensor(self._best), 0

    def on_train_start(self, trainer: lightning.Trainer, task: Any) -> None:
        trainer.should_stop |= self.wait_count >= self.patience  # if it was stopped before

    def on_train_end(self, trainer: lightning.Trainer, task: Any) -> None:
        if self.wait_count >= self.patience:
            log.info("Stopped early: no better score in %d validations.", self.wait_count)


class Interruptions(lightning.Callback):
    """While it is entered, SIGTERM stops the run at once, as Ctrl-C does.

    Nothing has to be saved, since last.ckpt is always whole. Lightning's own handler would
    broadcast in the middle of another collective, and exit as if all were well.
    """

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer = trainer
        self._by_keyboard = False

    def __enter__(self) -> None:
        self._previous = self._install(self._terminate)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._install(self._previous)
        if self._by_keyboard:  # which Lightning turns into exit status 1
            raise KeyboardInterrupt from error

    def on_train_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._install(self._terminate)

    def on_validation_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self._install(self._terminate)

    def on_exception(self, trainer: lightning.Trainer, task: Any, exception: BaseException) -> None:
        self._by_keyboard = isinstance(exception, KeyboardInterrupt)

    def _terminate(self, number: int, frame: Any) -> None:
        signal.signal(number, signal.SIG_IGN)  # A scheduler and a launcher may each send one.
        # The loader's workers may have got it too, and torch would report their end as a fault.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if (launcher := self._trainer.strategy.launcher) is not None:
            launcher.kill(number)
        raise SystemExit(128 + number)

    @staticmethod
    def _install(handler: Any) -> Any:
        in_main_thread = threading.current_thread() is threading.main_thread()
        return signal.signal(signal.SIGTERM, handler or signal.SIG_DFL) if in_main_thread else None
