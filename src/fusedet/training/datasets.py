"""The loaders of a run."""

import gc
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader

from fusedet.data import Record
from fusedet.data.batches import Batch, EpochSampler, Samples, collate
from fusedet.data.transfer import has_device_decoder, to_device
from fusedet.errors import UserError
from fusedet.training.config import DataConfig
from fusedet.training.run_length import run_length

log = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 16


class Loaders(lightning.LightningDataModule):
    def __init__(
        self, config: DataConfig, train: Sequence[Record], val: Sequence[Record], seed: int = 0
    ) -> None:
        super().__init__()
        self.config = config
        self.seed = seed
        self.train_samples = Samples(train, config.framing, config.augment, seed)
        self.val_samples = Samples(val, config.framing)

    def setup(self, stage: str) -> None:
        if stage != "fit":  # One pass gains nothing from a cache.
            return
        assert self.trainer is not None
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        wanted = self.config.decode == "device" or (self.config.decode == "auto" and on_gpu)
        self.train_samples.leave_jpegs = wanted and has_device_decoder()
        if wanted and not has_device_decoder():
            log.warning("This torchvision cannot decode JPEG files, so the workers do it.")
        self._open_caches(processes=self.trainer.num_devices)

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return to_device(batch, device)

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        self._plan_plain_epochs(self.trainer)  # Only now has a resumed run got its counters back.
        return self._loader(self.train_samples, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_samples, shuffle=False)

    def check_validation_interval(self, trainer: lightning.Trainer) -> None:
        interval, limited = trainer.val_check_interval, self._batches_per_epoch(trainer)
        if isinstance(interval, int) and interval > limited:
            raise UserError(
                f"trainer.val_check_interval={interval}, but an epoch has {limited} batches. "
                "Lower it."
            )

    def check_limit(self, name: str, trainer: lightning.Trainer, samples: Samples) -> None:
        """Refuses a `limit_*_batches` share that is less than one batch."""
        limit, batches = getattr(trainer, name), self._batch_count(trainer, samples)
        if isinstance(limit, float) and 0 < limit * batches < 1:
            raise UserError(
                f"trainer.{name}={limit} leaves none of the {batches} batches. "
                "Raise it, or give a number of batches."
            )

    def _open_caches(self, processes: int) -> None:
        """Each process comes to see every training image, so they share the budget."""
        needed = 0.0
        for split, samples in (("training", self.train_samples), ("validation", self.val_samples)):
            needed += processes * samples.cache.bytes_needed / 1e9
            if needed <= self.config.cache_gb:
                samples.cache.open()
            elif self.config.cache_gb and not samples.leave_jpegs:
                enough = math.ceil(10 * needed) / 10
                log.info(
                    "The %s images are not cached. That takes data.cache_gb=%s.", split, enough
                )

    def _plan_plain_epochs(self, trainer: lightning.Trainer) -> None:
        epochs = run_length(trainer, self._batches_per_epoch(trainer)).epochs
        if plain := round(self.config.augment.plain_share * epochs):
            self.train_samples.first_plain_epoch = epochs - plain
            log.info("From epoch %d it trains on whole images.", epochs - plain + 1)

    def _batches_per_epoch(self, trainer: lightning.Trainer) -> int:
        limit, batches = trainer.limit_train_batches, self._batch_count(trainer, self.train_samples)
        return min(limit, batches) if isinstance(limit, int) else int(limit * batches)

    def _batch_count(self, trainer: lightning.Trainer, samples: Samples) -> int:
        return math.ceil(len(samples) / trainer.world_size / self.config.batch_size)

    def _loader(self, samples: Samples, shuffle: bool) -> DataLoader[Any]:
        assert self.trainer is not None
        trainer = self.trainer
        device = trainer.strategy.root_device.type
        workers = self.config.workers
        if workers is None:
            # On the CPU, workers would only take cores from the model.
            spare_cores = 0 if device == "cpu" else _usable_cores() // trainer.num_devices - 1
            workers = max(
                0, min(spare_cores, _MAX_AUTO_WORKERS, len(samples) // self.config.batch_size)
            )
        return DataLoader(
            samples,
            self.config.batch_size,
            sampler=EpochSampler(
                samples, trainer.world_size, trainer.global_rank, shuffle, self.seed
            ),
            num_workers=workers,
            collate_fn=collate,
            pin_memory=device == "cuda",
            persistent_workers=workers > 0,
            worker_init_fn=_freeze_inherited_objects,
        )


def _freeze_inherited_objects(worker: int) -> None:
    """A collection writes to every object that it visits, which would copy the parent's pages."""
    gc.freeze()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
