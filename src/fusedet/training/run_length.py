"""How long a run is, and how far it has come."""

import math
from typing import Any, NamedTuple

import lightning


class RunLength(NamedTuple):
    """It counts the finished epochs at today's size, which resuming may have changed."""

    batches_per_epoch: int
    batches_per_step: int
    steps_done: int
    steps: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self._steps_per_epoch)

    @property
    def batches(self) -> int:
        whole_epochs, further_steps = divmod(self.steps, self._steps_per_epoch)
        return whole_epochs * self.batches_per_epoch + further_steps * self.batches_per_step

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.batches_per_step)


def run_length(trainer: lightning.Trainer, batches_per_epoch: float, batch: int = 0) -> RunLength:
    """As seen before that batch of the current epoch."""
    per_step = trainer.accumulate_grad_batches
    steps_per_epoch = math.ceil(batches_per_epoch / per_step)
    done = trainer.current_epoch * steps_per_epoch + batch // per_step
    steps = (trainer.max_epochs or 1) * steps_per_epoch
    if trainer.max_steps > 0:
        steps = min(steps, done + trainer.max_steps - trainer.global_step)
    return RunLength(int(batches_per_epoch), per_step, done, steps)


def restore_counters(trainer: lightning.Trainer, checkpoint: dict[str, Any]) -> None:
    """Makes a resumed run start a new epoch, and takes the loops' state out of the checkpoint.

    Left to Lightning, the loader's workers would get the first epoch's keys, and under `max_steps`
    the finished epoch would run again without batches.
    """
    saved, loop = checkpoint.pop("loops")["fit_loop"], trainer.fit_loop
    loop.epoch_progress.increment_by(checkpoint["epoch"] + 1)
    loop.epoch_loop.batch_progress.load_state_dict(saved["epoch_loop.batch_progress"])
    steps = saved["epoch_loop.automatic_optimization.optim_progress"]
    loop.epoch_loop.automatic_optimization.optim_progress.load_state_dict(steps)
