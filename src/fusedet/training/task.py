"""The training loop's part that does not depend on what is learned."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import lightning
import torch
from PIL import Image
from torch import Tensor, nn

from fusedet.data import DetectionData
from fusedet.data.batches import Batch
from fusedet.data.render import render
from fusedet.errors import UserError
from fusedet.training import optim
from fusedet.training.averaging import frozen_copy, update_average
from fusedet.training.config import DataConfig, OptimConfig

PICTURED_IMAGES = 8


class Task(lightning.LightningModule, ABC):
    """A model with its loss and its metrics. Callbacks read the attributes below.

    It is scored on `data`'s `split`, whose classes are matched with the model's by name.
    """

    score_key: str
    """The entry of `metrics` by which checkpoints are ranked."""
    headline: dict[str, str]
    """The entries of `metrics` that progress lines show, with their titles."""

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        data: DetectionData,
        split: str,
        data_config: DataConfig,
        optim_config: OptimConfig | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.average = frozen_copy(model) if optim_config and optim_config.ema else None
        self.classes = list(classes)
        self.data = data
        self.records = data.splits[split]
        self.data_config = data_config
        self.optim_config = optim_config
        self.learning_rate = 0.0
        self.losses: dict[str, Tensor] = {}
        """Of the latest training step."""
        self.metrics: dict[str, Any] = {}
        """Of the latest validation."""
        self.validated_step: int | None = None
        self.outputs: dict[int, Any] = {}
        """The latest validation's result for each image, by its index."""
        self.facts: dict[str, Any] = {}
        """What metrics.json says besides the metrics."""
        self.checkpoint_entries: dict[str, Any] = {}
        self._loss_sum: Tensor | float = 0.0
        self._batches = 0

    @abstractmethod
    def compute_losses(self, images: Tensor, batch: Batch) -> dict[str, Tensor]: ...

    @abstractmethod
    def infer(self, images: Tensor) -> list[Any]:
        """A result for each image, on the CPU."""

    @abstractmethod
    def compute_metrics(self) -> dict[str, Any]:
        """The metrics of `outputs`."""

    @abstractmethod
    def results(self, split: str) -> list[dict[str, Any]]:
        """`outputs` as they go into predictions.json."""

    @abstractmethod
    def draw_targets(self, batch: Batch) -> list[Image.Image]:
        """The batch's first images as the network sees them, with their labels."""

    @abstractmethod
    def draw_predictions(self, batch: Batch) -> list[Image.Image]:
        """The first images of the batch just validated, with truth and prediction."""

    @property
    def evaluated_model(self) -> Any:
        return self.model if self.average is None else self.average

    def images_of(self, batch: Batch) -> Tensor:
        return render(batch.sources, self.data_config.image_size)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.optim_config is not None
        # Lightning refuses to clip gradients for a fused optimiser under mixed precision.
        fused = self.trainer.precision == "32-true" and self.device.type in ("cpu", "cuda")
        return optim.make_optimizer(self.model, self.optim_config, fused)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        assert self.optim_config is not None
        trainer = self.trainer
        accumulated = trainer.accumulate_grad_batches
        steps_per_epoch = math.ceil(trainer.num_training_batches / accumulated)
        # Counted by epochs, so that it stays right if a resumed run has another batch size.
        step = self.current_epoch * steps_per_epoch + batch_idx // accumulated
        total = (trainer.max_epochs or 1) * steps_per_epoch
        if trainer.max_steps > 0:
            total = min(total, trainer.max_steps - self.global_step + step)
        images = self.data_config.batch_size * trainer.world_size * accumulated
        peak = optim.peak_rate(self.optim_config, images)
        self.learning_rate = peak * optim.rate_factor(self.optim_config, step, total)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.learning_rate

    def on_train_epoch_start(self) -> None:
        self._loss_sum, self._batches = 0.0, 0

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = self.compute_losses(self.images_of(batch), batch)
        total = torch.stack(list(losses.values())).sum()
        self.losses = {name: loss.detach() for name, loss in (losses | {"total": total}).items()}
        self._loss_sum = self._loss_sum + total.detach()
        self._batches += 1
        return total

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.average is not None and self.optim_config and self.optim_config.ema:
            update_average(self.average, self.model, self.optim_config.ema, self.global_step)

    def mean_loss(self) -> float:
        """Over this epoch so far. It waits for the device, and stops a run that has diverged."""
        mean = float(self._loss_sum) / max(1, self._batches)
        if not math.isfinite(mean):
            raise UserError(
                f"The loss is {mean} by step {self.global_step}. Lower optim.lr or raise "
                "optim.warmup_steps; under 16-mixed, try trainer.precision=32-true."
            )
        return mean

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A callback's hook of this name is skipped when only the weights are saved.
        checkpoint.update(self.checkpoint_entries)

    def on_validation_epoch_start(self) -> None:
        self.outputs = {}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.outputs.update(
            zip(batch.indices.tolist(), self.infer(self.images_of(batch)), strict=True)
        )

    def on_validation_epoch_end(self) -> None:
        if self.trainer.world_size > 1:
            shares: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(shares, self.outputs)
            # By index, so that an image that pads a rank's share counts once.
            self.outputs = {index: output for share in shares for index, output in share.items()}
        self.outputs = dict(sorted(self.outputs.items()))
        self.metrics = self.compute_metrics()
        self.validated_step = self.global_step
        self.log("score", self.metrics[self.score_key], logger=False)
