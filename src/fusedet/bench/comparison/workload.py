"""The model and batch of a comparison, and their training and inference steps on each backend."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from fusedet import ops
from fusedet.bench.measuring import Step, has_bfloat16
from fusedet.config.schema import RunConfig, autocast_dtype
from fusedet.data import DetectionData
from fusedet.data.loading.batches import Batch, Samples, collate
from fusedet.data.loading.render import render
from fusedet.data.loading.transfer import to_device
from fusedet.detection import Targets
from fusedet.models.build import task_of
from fusedet.ops.switch import Backend
from fusedet.training import optim
from fusedet.training.allocator import keep_freed_memory
from fusedet.training.capture import CapturedStep, Losses, recorder_for
from fusedet.training.task import TASKS, Task
from fusedet.training.trainer import prepare_operators
from fusedet.training.update import WeightAverage, WeightUpdate, frozen_copy

BACKENDS: tuple[Backend, ...] = ("reference", "fused")

# So that hundreds of steps on one batch leave the weights, and with them the work, as they are.
_IDLE_RATE = 1e-9

ComputeLosses = Callable[[Any, Tensor, Targets], Losses]


@dataclass
class Workload:
    config: RunConfig
    data: DetectionData
    model: nn.Module
    batch: Batch
    images: Tensor
    precision: str

    @classmethod
    def prepared(
        cls,
        config: RunConfig,
        data: DetectionData,
        model: nn.Module,
        classes: Sequence[str],
        trainer: lightning.Trainer,
    ) -> "Workload":
        """Make a workload in the trainer's precision, with a training batch on its device."""
        prepare_operators(trainer)
        device, precision = trainer.strategy.root_device, trainer.precision
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            keep_freed_memory()  # as `fusedet train` does
        samples = training_samples(config, data)
        batch = collate([samples[key] for key in batch_keys(samples, config.data.batch_size)])
        batch.targets.labels.clamp_(max=len(classes) - 1)
        batch = to_device(batch, device)
        images = render(batch.sources, config.data.training_size)
        workload = cls(config, data, model.to(device).eval(), batch, images, precision)
        with torch.no_grad():  # so that every copy has its anchors, and is compiled only once
            model(images[:1])
            model(workload.whole_images(1))
        return workload

    @property
    def device(self) -> torch.device:
        return self.images.device

    @property
    def dtype(self) -> torch.dtype:
        return autocast_dtype(self.precision) or torch.float32

    @property
    def task(self) -> type[Task]:
        return TASKS[task_of(self.config.model)]

    def in_each_precision(self) -> dict[str, "Workload"]:
        """This workload, and on a CPU the same in its other precision, by their names' suffixes."""
        if self.device.type != "cpu" or (self.precision == "32-true" and not has_bfloat16()):
            return {"": self}
        if self.precision == "32-true":
            return {"": self, " bfloat16": replace(self, precision="bf16-mixed")}
        return {"": self, " float32": replace(self, precision="32-true")}

    def whole_images(self, count: int) -> Tensor:
        """Render `count` images at the evaluation size, which may exceed the training size."""
        return render(self.batch.sources, self.config.data.image_size)[:count]

    def autocast(self) -> torch.autocast:
        dtype = autocast_dtype(self.precision)
        return torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False)

    def inference(self, path: Backend, images: int, compiled: bool = False) -> Step:
        """Return a step that runs the network alone, without decoding and NMS."""
        model: Any = copy.deepcopy(self.model).eval()
        network = torch.compile(model, dynamic=False) if compiled else model
        batch, fixed = self.whole_images(images), ops.FixedWeights()

        def step() -> object:
            with ops.backend(path), torch.no_grad(), self.autocast(), fixed:
                return network(batch)

        return step


class TrainingStep:
    """Forward, loss, backward, clipping and the optimiser, as `train` does them.

    On a GPU it also has the rest of what `train` captures: the augmentation and the weight average.
    The augmentation is fused on every backend, so that it adds nothing to a speed-up.
    """

    def __init__(
        self,
        workload: Workload,
        path: Backend,
        compute: ComputeLosses | None = None,
        capture: bool = True,
    ) -> None:
        self.workload, self.path = workload, path
        config, device = workload.config, workload.device
        self.model = copy.deepcopy(workload.model).train()
        self._compute = compute or workload.task.compute_losses
        idle = config.optim.model_copy(update={"lr": _IDLE_RATE})
        self.optimizer = optim.make_optimizer(
            self.model, idle, optim.can_fuse(device, workload.precision)
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=workload.precision == "16-mixed")
        self._average = None
        if device.type == "cuda" and config.optim.ema:
            self._average = WeightAverage(frozen_copy(self.model), self.model, config.optim.ema)
        update = WeightUpdate(self.optimizer, self._clip, self._average)
        recorder = recorder_for(device) if capture and config.cuda_graph else None
        self._batch = workload.batch.with_tables(Tensor.cpu) if recorder else workload.batch
        self.step = CapturedStep(
            self.model, self._losses, recorder, None if self.scaler.is_enabled() else update
        )

    def __call__(self) -> None:
        scaler = self.scaler if self.scaler.is_enabled() else None
        with ops.backend(self.path), self.workload.autocast():
            losses = self.step(self._batch, scaler)
        if scaler is not None:
            scaler.scale(losses["total"]).backward()
            scaler.unscale_(self.optimizer)
            self._clip()
            scaler.step(self.optimizer)
            scaler.update()
            self.optimizer.zero_grad()
            if self._average is not None:
                self._average.update()

    def _losses(self, batch: Batch) -> Losses:
        images = self.workload.images
        if images.is_cuda:
            with ops.backend("fused"):
                images = render(batch.sources, self.workload.config.data.training_size)
        return self._compute(self.model, images, batch.targets)

    def _clip(self) -> None:
        if limit := self.workload.config.trainer.gradient_clip_val:
            nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def resident_bytes(self) -> int:
        """The bytes that stay allocated between steps: weights, optimiser state and images."""
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        tensors = [*self.model.state_dict().values(), *state, self.workload.images]
        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def training_samples(config: RunConfig, data: DetectionData) -> Samples:
    return Samples(data.splits["train"], config.data.framing, config.data.augment, config.seed)


def batch_keys(samples: Samples, size: int, first: int = 0) -> list[tuple[int, int]]:
    """The (epoch, index) keys of one batch. A small data set is repeated to fill it."""
    return [divmod(index, len(samples)) for index in range(first, first + size)]
