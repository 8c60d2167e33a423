"""The DataLoader of a split, which decodes and sends images off the training thread."""

import gc
import os
import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.data import DataLoader

from fusedet.data.config import DataConfig
from fusedet.data.loading.batches import Batch, EpochSampler, Sample, Samples, collate
from fusedet.data.loading.transfer import pixels_to_device
from fusedet.errors import UserError

_MAX_AUTO_WORKERS = 16
BATCHES_AHEAD = 2
_SECONDS_TO_STOP = 2


class DeviceLoader(DataLoader[Any]):
    """Gives batches whose pixels are on `device`, from a thread that works a few batches ahead."""

    device: torch.device
    _reader: "_Reader | None" = None

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        if self._reader is not None:  # An epoch that was cut short still reads from the workers.
            self._reader.stop(patience=None)
        self._reader = _Reader(super().__iter__(), self.device)
        return self._reader.batches()


class _Reader(threading.Thread):
    """Takes batches from the workers, and sends their pixels to the device.

    It is a daemon, since after Ctrl-C it may wait for ever for a worker that has ended.
    """

    def __init__(self, source: Iterator[Batch], device: torch.device) -> None:
        super().__init__(name="fusedet-loader", daemon=True)
        self._source, self._device, self._stopping = source, device, False
        self._ready: SimpleQueue[Batch | BaseException | None] = SimpleQueue()
        self._room = threading.Semaphore(BATCHES_AHEAD)
        self.start()

    def run(self) -> None:
        try:
            if self._device.type == "cuda" and self._device.index is not None:
                torch.cuda.set_device(self._device)  # A new thread would take memory on GPU 0.
            while self._room.acquire() and not self._stopping:
                if (batch := next(self._source, None)) is None:
                    break
                indices = torch.as_tensor(batch.indices)
                batch = batch.with_tables(torch.from_numpy)._replace(indices=indices)
                self._ready.put(pixels_to_device(batch, self._device))
        except BaseException as error:
            self._ready.put(error)
        self._ready.put(None)

    def batches(self) -> Iterator[Batch]:
        try:
            while (batch := self._ready.get()) is not None:
                if isinstance(batch, BaseException):
                    raise batch
                self._room.release()
                yield batch
        finally:
            self.stop(_SECONDS_TO_STOP)

    def stop(self, patience: float | None) -> None:
        self._stopping = True
        self._room.release()
        if threading.current_thread() is not self:  # Garbage is collected on any thread.
            self.join(patience)


def _collate_for_sending(samples: Sequence[Sample]) -> Batch:
    """A batch with arrays for its tables. Each tensor would cost a round trip to the worker."""
    batch = collate(samples)
    indices: Any = batch.indices.numpy()
    return batch.with_tables(torch.Tensor.numpy)._replace(indices=indices)


def make_loader(
    samples: Samples,
    sampler: EpochSampler,
    config: DataConfig,
    device: torch.device,
    processes: int = 1,
) -> DataLoader[Any]:
    """Build a DataLoader for one of the machine's `processes`, which share its cores."""
    workers = config.workers
    if workers is None:
        # On the CPU, workers would only take cores from the model.
        spare_cores = 0 if device.type == "cpu" else _usable_cores() // processes - 1
        workers = max(0, min(spare_cores, _MAX_AUTO_WORKERS, len(samples) // config.batch_size))
    loader = DeviceLoader(
        samples,
        config.batch_size,
        sampler=sampler,
        num_workers=workers,
        collate_fn=_collate_for_sending,
        pin_memory=device.type == "cuda",
        persistent_workers=workers > 0,
        worker_init_fn=_freeze_inherited_objects,
    )
    loader.device = device
    return loader


def batches_within(limit: float, batches: int, key: str) -> int:
    """The number of batches left by `trainer.<key>=limit`, which is a count or a fraction."""
    if isinstance(limit, float) and 0 < limit * batches < 1:
        raise UserError(
            f"trainer.{key}={limit} leaves none of the {batches} batches. "
            "Raise it, or give a number of batches."
        )
    return int(min(limit, batches) if isinstance(limit, int) or limit > 1 else limit * batches)


def _freeze_inherited_objects(worker: int) -> None:
    """Keep garbage collection from writing to, and so copying, the parent's memory pages."""
    gc.freeze()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
