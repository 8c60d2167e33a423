"""Reading the steps' losses without making the GPU wait for the host."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.data import Record
from fusedet.errors import UserError

DIVERGENCE_CURE = (
    "Lower optim.lr or raise optim.warmup_steps in a new run. Under 16-mixed, try "
    "trainer.precision=bf16-mixed or 32-true. The checkpoints are from before this."
)
# Each step that waits in the device's queue holds its batch's memory.
_MAX_STEPS_AHEAD = 4


class _Entry(NamedTuple):
    step: int
    indices: Tensor
    names: list[str]
    values: Tensor
    copied: torch.cuda.Event | None


class LossLog:
    """Collects the steps' losses. On a GPU it reads those that have arrived.

    Reading a total that is not finite stops the run.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self.latest: dict[str, float] = {}
        self.latest_step = 0
        self._unread: deque[_Entry] = deque()
        self._sum, self._count = 0.0, 0

    @property
    def mean(self) -> float:
        """The mean of the total losses that were read in this epoch."""
        return self._sum / max(1, self._count)

    def start_epoch(self) -> None:
        self._sum, self._count = 0.0, 0

    def add(self, step: int, indices: Tensor, losses: Mapping[str, Tensor]) -> None:
        """Records a step's losses. `indices` are the batch's places among the records."""
        values, copied = torch.stack(list(losses.values())).detach(), None
        if values.is_cuda:
            stream = torch.cuda.current_stream(values.device)
            values, copied = values.to("cpu", non_blocking=True), stream.record_event()
        self._unread.append(_Entry(step, indices, list(losses), values, copied))
        self.catch_up(leave=_MAX_STEPS_AHEAD)

    def catch_up(self, leave: int = 0) -> None:
        """Reads the losses, except for up to `leave` that the device has yet to compute."""
        while self._unread:
            step, indices, names, values, copied = self._unread[0]
            if copied is not None and not copied.query():
                if len(self._unread) <= leave:
                    return
                copied.synchronize()
            self._unread.popleft()
            self.latest = dict(zip(names, values.tolist(), strict=True))
            self.latest_step, total = step, self.latest["total"]
            if not math.isfinite(total):
                images = ", ".join(str(self._records[index].path) for index in indices.tolist())
                raise UserError(
                    f"The loss is {total} at step {step}. {DIVERGENCE_CURE}\nIts images: {images}"
                )
            self._sum, self._count = self._sum + total, self._count + 1
