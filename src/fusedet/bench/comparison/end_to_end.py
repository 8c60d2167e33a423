"""End-to-end training throughput from files, against the bare step on a preloaded batch."""

import copy
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import lightning

from fusedet import ops
from fusedet.bench.comparison.workload import TrainingStep, Workload
from fusedet.bench.measuring import finished_at, seconds_per_call, speedup
from fusedet.data.loading.batches import Batch
from fusedet.data.loading.loader import BATCHES_AHEAD
from fusedet.ops.switch import Backend
from fusedet.training.callbacks.dashboard import Dashboard
from fusedet.training.loaders import Loaders
from fusedet.training.trainer import make_trainer, trainer_errors

_ROUNDS = 7
_SECONDS_PER_ROUND, _MOST_BATCHES_PER_ROUND = 2.0, 200
# Each of the loader's workers prepares this many batches ahead.
_PREFETCHED = 2


def measure(workload: Workload, path: Backend, rounds: int | None) -> dict[str, Any]:
    """Measure images per second when training from files, and for the bare step.

    Lightning, the loader and TensorBoard are included. The image cache, validation and checkpoints
    are not.
    """
    config, data = workload.config, workload.data
    endless = {
        "max_epochs": 2**31,
        "max_steps": -1,
        "limit_val_batches": 0,
        "enable_progress_bar": False,
    }
    trainer = make_trainer(config.trainer.model_copy(update=endless), quiet=True)
    uncached = config.data.model_copy(update={"cache_gb": 0})
    task = workload.task(
        copy.deepcopy(workload.model),
        data,
        uncached,
        config.optim,
        config.seed,
        config.cuda_graph,
    )
    race = _Race(TrainingStep(workload, path), rounds or _ROUNDS)
    with tempfile.TemporaryDirectory() as folder, ops.backend(path), trainer_errors():
        dashboard = Dashboard(Path(folder), {}, {})
        trainer.callbacks += [dashboard, race]  # type: ignore[attr-defined]
        try:
            trainer.fit(task, Loaders(uncached, data.splits["train"], [], config.seed))
        finally:
            dashboard.close()
    return {
        "resident_images_per_second": 1 / statistics.median(race.resident),
        "images_per_second": 1 / statistics.median(race.from_files),
        "share": vars(speedup(race.resident, race.from_files)),
        "rounds_ms_per_image": {
            "resident": [1000 * seconds for seconds in race.resident],
            "from_files": [1000 * seconds for seconds in race.from_files],
        },
    }


class _Race(lightning.Callback):
    """Alternates real training with the bare step, and records each one's seconds per image."""

    def __init__(self, step: TrainingStep, rounds: int) -> None:
        self.step, self.rounds = step, rounds
        self.device, self.batch_size = step.workload.device, len(step.workload.images)
        self.resident: list[float] = []
        self.from_files: list[float] = []
        self._timed = self._batches = self._images = 0
        self._started = 0.0

    def on_train_start(self, trainer: lightning.Trainer, task: Any) -> None:
        # Not sooner: as Lightning starts it frees cuBLAS's workspace, which a graph may point to.
        seconds_per_call(self.step, self.device)
        calls = _SECONDS_PER_ROUND / seconds_per_call(self.step, self.device)
        self._timed = min(math.ceil(calls), _MOST_BATCHES_PER_ROUND)

    def on_train_batch_end(
        self, trainer: lightning.Trainer, task: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        # The workers get ahead while the bare step has its turn, and that lead is used up first.
        loader: Any = trainer.train_dataloader
        untimed = 1 + BATCHES_AHEAD + _PREFETCHED * loader.num_workers
        self._batches += 1
        self._images += len(batch.indices)
        if self._batches == untimed:
            self._started, self._images = finished_at(self.device), 0
        elif self._batches == untimed + self._timed:
            self.from_files.append((finished_at(self.device) - self._started) / self._images)
            self.resident.append(
                seconds_per_call(self.step, self.device, self._timed) / self.batch_size
            )
            self._batches = 0
            trainer.should_stop = len(self.resident) == self.rounds
