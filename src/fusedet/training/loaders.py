"""The Lightning data module of a run."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader

from fusedet.data import Record
from fusedet.data.config import DataConfig
from fusedet.data.loading.batches import Batch, EpochSampler, Samples
from fusedet.data.loading.loader import batches_within, make_loader
from fusedet.data.loading.transfer import (
    decoder_problem,
    first_jpegs,
    has_device_decoder,
    to_device,
)
from fusedet.errors import UserError
from fusedet.ops.switch import may_fall_back
from fusedet.training.optim import run_length

log = logging.getLogger(__name__)


class Loaders(lightning.LightningDataModule):
    def __init__(
        self, config: DataConfig, train: Sequence[Record], val: Sequence[Record], seed: int = 0
    ) -> None:
        super().__init__()
        self.config = config
        self.seed, self._val = seed, val
        self.train_samples = Samples(train, config.framing, config.augment, seed)
        self.val_samples = Samples(val, config.framing)
        self.decoder_problem: str | None = None
        """Why the device was not left to decode, though that was wanted."""

    def setup(self, stage: str) -> None:
        if stage != "fit":  # One pass gains nothing from a cache.
            return
        assert self.trainer is not None
        device, processes = self.trainer.strategy.root_device, self.trainer.num_devices
        cached = processes * self.train_samples.cache.bytes_needed / 1e9 <= self.config.cache_gb
        # nvJPEG does much of its work on the host, in this process, and again in every epoch.
        by_itself = self.config.decode == "auto" and device.type == "cuda" and not cached
        wanted = (by_itself or self.config.decode == "device") and not self.config.tile
        self.train_samples.leave_jpegs = wanted and self._decodes_right(device)
        self._open_caches(processes)

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        assert self.trainer is not None
        # The loader has moved the pixels, and a captured step takes the rest from the host.
        return batch if self.trainer.training else to_device(batch, device)

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        self._plan_plain_epochs(self.trainer)  # Only now has a resumed run got its counters back.
        return self._loader(self.train_samples, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_samples, shuffle=False)

    def validated_records(self, trainer: lightning.Trainer) -> Sequence[Record]:
        """The validation images that `trainer.limit_val_batches` leaves."""
        batches = self._batch_count(trainer, self.val_samples)
        count = batches_within(trainer.limit_val_batches or 1.0, batches, "limit_val_batches")
        return self._val[: count * self.config.batch_size * trainer.world_size]

    def check_validation_interval(self, trainer: lightning.Trainer) -> None:
        interval, limited = trainer.val_check_interval, self._batches_per_epoch(trainer)
        if isinstance(interval, int) and interval > limited:
            raise UserError(
                f"trainer.val_check_interval={interval}, but an epoch has {limited} batches. "
                "Lower it."
            )

    def check_limit(self, name: str, trainer: lightning.Trainer, samples: Samples) -> None:
        """Refuses a `limit_*_batches` share that is less than one batch."""
        batches_within(getattr(trainer, name), self._batch_count(trainer, samples), name)

    def _decodes_right(self, device: torch.device) -> bool:
        """Whether the device decodes a batch of JPEG files as Pillow does."""
        framing = self.config.framing
        if not (jpegs := first_jpegs(self.train_samples.records, framing, self.config.batch_size)):
            return False
        self.decoder_problem = decoder_problem(jpegs, framing, device)
        if self.decoder_problem is None:
            return True
        failed = f"Decoding JPEG files on {device.type} {self.decoder_problem}"
        if has_device_decoder() and not may_fall_back():
            raise UserError(f"{failed}. Add data.decode=workers, or use ops=auto.")
        log.warning("%s, so Pillow does it. data.decode=workers turns this warning off.", failed)
        return False

    def _open_caches(self, processes: int) -> None:
        """Opens the image caches that fit in `data.cache_gb`, which the processes share."""
        needed = 0.0
        for split, samples in (("training", self.train_samples), ("validation", self.val_samples)):
            needed += processes * samples.cache.bytes_needed / 1e9
            if needed <= self.config.cache_gb:
                samples.cache.open()
            elif self.config.cache_gb and not (
                samples.leave_jpegs and self.config.decode == "device"
            ):
                enough = math.ceil(10 * needed) / 10
                log.info(
                    "The %s images are not cached. That takes data.cache_gb=%s.", split, enough
                )

    def _plan_plain_epochs(self, trainer: lightning.Trainer) -> None:
        epochs = run_length(trainer, self._batches_per_epoch(trainer)).epochs
        if plain := round(self.config.augment.plain_share * epochs):
            self.train_samples.first_plain_epoch = epochs - plain
            shown = "tiles" if self.config.tile else "images"
            log.info("From epoch %d it trains on whole %s.", epochs - plain + 1, shown)

    def _batches_per_epoch(self, trainer: lightning.Trainer) -> int:
        limit, batches = trainer.limit_train_batches, self._batch_count(trainer, self.train_samples)
        return batches_within(limit, batches, "limit_train_batches")

    def _batch_count(self, trainer: lightning.Trainer, samples: Samples) -> int:
        return math.ceil(len(samples) / trainer.world_size / self.config.batch_size)

    def _loader(self, samples: Samples, shuffle: bool) -> DataLoader[Any]:
        assert self.trainer is not None
        trainer, device = self.trainer, self.trainer.strategy.root_device
        sampler = EpochSampler(samples, trainer.world_size, trainer.global_rank, shuffle, self.seed)
        return make_loader(samples, sampler, self.config, device, trainer.num_devices)
