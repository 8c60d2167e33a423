"""The Lightning modules that train and validate a detector or a classifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fusedet import ops
from fusedet.config.schema import OptimConfig
from fusedet.data import DetectionData
from fusedet.data.config import DataConfig
from fusedet.data.loading.augmentation import rotate_images
from fusedet.data.loading.batches import Batch
from fusedet.data.loading.render import render
from fusedet.data.loading.transfer import to_device
from fusedet.deploy.evaluator import ClassificationEvaluator, DetectionEvaluator, Evaluator
from fusedet.deploy.predictor import Predictor
from fusedet.detection import Targets
from fusedet.detection.structures import PADDING_LABEL, Classification
from fusedet.metrics.intervals import Estimates
from fusedet.models import Detector
from fusedet.ops.tensors import math_dtype
from fusedet.training import optim
from fusedet.training.capture import CapturedStep, Losses, recorder_for, with_total
from fusedet.training.distillation import Teacher
from fusedet.training.lightning_private import restore_counters
from fusedet.training.loss_log import LossLog
from fusedet.training.optim import run_length
from fusedet.training.update import WeightAverage, WeightUpdate, frozen_copy

# A callback with one of these needs Lightning to run backward and the optimiser.
_GRADIENT_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class Task(lightning.LightningModule, ABC):
    """Trains a model, and validates it on `data`'s `val` split.

    It alone writes its attributes. Callbacks may read them.
    """

    model: Any
    score_key: str
    """The entry of `metrics` by which checkpoints are ranked."""
    headline: dict[str, str]
    """The entries of `metrics` that progress lines show, with their titles."""
    evaluator_class: type[Evaluator] = DetectionEvaluator

    def __init__(
        self,
        model: nn.Module,
        data: DetectionData,
        data_config: DataConfig,
        optim_config: OptimConfig,
        seed: int = 0,
        cuda_graph: bool = False,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.average = frozen_copy(model) if optim_config.ema else None
        self.classes = data.classes
        self.data = data
        self.evaluator: Any = self.evaluator_class(self.classes, data_config.framing, data, "val")
        self.data_config = data_config
        self.optim_config = optim_config
        self.learning_rate = 0.0
        self.losses = LossLog(data.training_records)
        self.seed = seed
        self.cuda_graph = cuda_graph
        """Whether to capture the step, if it runs on a GPU."""
        self.teacher = teacher
        if teacher is not None:
            teacher.take_on(self.model, data_config.image_size)
        self.metrics: dict[str, Any] = {}
        """Of the latest validation."""
        self.estimates: Estimates = {}
        self.validated_step: int | None = None
        self.outputs: dict[int, Any] = {}
        """The latest validation's result for each image, by its index."""
        self._validation_losses: list[tuple[float, int]] = []  # each batch's, and its size
        self.step: CapturedStep | None = None
        self._averaging: WeightAverage | None = None
        self._accumulators: list[GradientEdge] = []
        self._fixed_weights = ops.FixedWeights()

    @staticmethod
    @abstractmethod
    def compute_losses(model: Any, images: Tensor, targets: Targets) -> dict[str, Tensor]: ...

    @abstractmethod
    def infer_with_loss(self, images: Tensor, targets: Targets) -> tuple[list[Any], Tensor]:
        """The evaluator's output for each image, and the total loss, from one forward pass."""

    def validation_figures(self) -> dict[str, float]:
        """The latest validation's headline metrics, precision, recall and mean loss."""
        keys = (*self.headline, "precision", "recall")
        figures = {key: self.metrics[key] for key in keys if key in self.metrics}
        if (share := self.metrics["images"] / self.metrics["split_images"]) < 1:
            figures["share_of_split"] = share
        if self._validation_losses:
            losses, sizes = zip(*self._validation_losses, strict=True)
            figures["loss"] = float(np.average(losses, weights=sizes))
        return figures

    @property
    def evaluated_model(self) -> Any:
        return self.model if self.average is None else self.average

    def images_of(self, batch: Batch) -> Tensor:
        batch = to_device(batch, batch.sources.pixels.device)
        images = render(batch.sources, batch.size or self.data_config.image_size)
        return images if batch.angles is None else rotate_images(images, batch.angles)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer.world_size > 1:
            # A gradient accumulator keeps the stream that it was made on, and DDP keeps the
            # accumulators. Lightning builds DDP on a side stream, so they are made here first.
            self.to(self.trainer.strategy.root_device)
            self._accumulators = [
                get_gradient_edge(p) for p in self.parameters() if p.requires_grad
            ]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        fused = optim.can_fuse(self.device, self.trainer.precision)
        return optim.make_optimizer(self.model, self.optim_config, fused)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Under mixed precision Lightning refuses a fused optimiser, though only a scaler minds it.
        plugin, algorithm = self.trainer.precision_plugin, gradient_clip_algorithm or "norm"
        Precision.clip_gradients(
            plugin, optimizer, gradient_clip_val or 0, GradClipAlgorithmType(algorithm)
        )

    def losses_of(self, model: nn.Module, batch: Batch) -> Losses:
        """The training losses of a batch on the device, from its augmentation on."""
        compute: Callable[..., Losses] = (
            self.compute_losses if self.teacher is None else self.teacher.losses
        )
        return compute(model, self.images_of(batch), batch.targets)

    def on_train_start(self) -> None:
        if self.teacher is not None:
            self.teacher.to(self.device)
        if self.average is not None and self.optim_config.ema:
            self._averaging = WeightAverage(self.average, self.model, self.optim_config.ema)

    def _steps_alone(self) -> bool:
        """Whether the graph can hold the whole step, with nothing for Lightning to do in it."""
        trainer = self.trainer
        watched = any(
            is_overridden(hook, callback)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            for hook in _GRADIENT_HOOKS
        )
        plain = trainer.world_size == trainer.accumulate_grad_batches == 1 and not watched
        return plain and trainer.precision != "16-mixed"

    def _make_step(self) -> CapturedStep:
        trainer, update = self.trainer, None
        recorder = recorder_for(self.device) if self.cuda_graph else None
        if recorder is not None and self._steps_alone():
            optimizer = trainer.optimizers[0]
            limits = (trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
            clip = partial(self.configure_gradient_clipping, optimizer, *limits)
            update = WeightUpdate(optimizer, clip, self._averaging)
        objective = partial(self.losses_of, self.model)
        return CapturedStep(self.model, objective, recorder, update, trainer.world_size > 1)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        trainer = self.trainer
        length = run_length(trainer, trainer.num_training_batches, batch_idx)
        images = self.data_config.batch_size * trainer.world_size * length.batches_per_step
        share = optim.rate_factor(self.optim_config, length.steps_done, length.steps)
        self.learning_rate = share * optim.peak_rate(self.optim_config, images)
        optim.set_rate(trainer.optimizers[0], self.learning_rate)
        if self._averaging is not None:
            self._averaging.set_step(self.global_step)

    def on_train_epoch_start(self) -> None:
        # A callback may have turned accumulation on.
        if self.step is None or (self.step.update and not self._steps_alone()):
            self.step = self._make_step()
        self.losses.start_epoch()
        if self.teacher is not None:  # A resumed run would not have seen the earlier batches.
            self.model.feature_matching.forget()
        # So that dropout in someone's own part needs no saved generator either.
        place = np.random.SeedSequence([self.seed, self.current_epoch, self.global_rank])
        torch.manual_seed(int(place.generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert self.step is not None
        losses = self.step(batch, getattr(self.trainer.precision_plugin, "scaler", None))
        self.losses.add(self.global_step + 1, batch.indices, losses)
        return losses["total"]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not (self.step and self.step.update):
            super().backward(loss, *args, **kwargs)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        if self.step and self.step.update:
            optimizer_closure()  # which calls `training_step`, and that does it all
            return
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        if self._averaging is not None:
            self._averaging.update()

    def mean_loss(self) -> float:
        """This epoch's mean loss. It waits for the device, and stops a run that has diverged."""
        self.losses.catch_up()
        return self.losses.mean

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restore_counters(self.trainer, checkpoint)
        # Whether to fuse follows the precision, which may have changed.
        fused = optim.can_fuse(self.trainer.strategy.root_device, self.trainer.precision)
        for state in checkpoint["optimizer_states"]:
            for group in state["param_groups"]:
                group["fused"] = fused or None

    def on_validation_epoch_start(self) -> None:
        self.outputs, self._validation_losses = {}, []

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        # On a CPU the scores are those of float32, in which `eval` and `predict` run there.
        with self._fixed_weights, torch.autocast("cpu", enabled=False):
            images = self.images_of(batch)
            if self.data_config.tile:  # The loss on the shrunk images would say nothing.
                settings = (self.classes, self.data_config.framing, self.device)
                predictor = Predictor(self.evaluated_model, *settings)
                results = self.evaluator.infer_tiled(predictor, batch)
            else:
                results, loss = self.infer_with_loss(images, batch.targets)
                self._validation_losses.append((float(loss), len(images)))
        self.outputs.update(zip(batch.indices.tolist(), results, strict=True))

    def on_validation_epoch_end(self) -> None:
        self._fixed_weights = ops.FixedWeights()
        if self.trainer.world_size > 1:
            shares: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(shares, (self.outputs, self._validation_losses))
            # By index, so that an image that pads a rank's share counts once.
            self.outputs = {index: output for share, _ in shares for index, output in share.items()}
            self._validation_losses = [loss for _, losses in shares for loss in losses]
        self.outputs = dict(sorted(self.outputs.items()))
        self.metrics = self.evaluator.metrics(self.outputs)
        self.estimates = self.evaluator.analyse(self.outputs, self.metrics).estimates
        self.validated_step = self.global_step
        figures = {f"val/{k}": v for k, v in self.validation_figures().items()}  # for callbacks
        self.log_dict(figures | {"score": self.metrics[self.score_key]}, logger=False)


class DetectionTask(Task):
    model: Detector
    score_key = "map"
    headline = DetectionEvaluator.headline

    @staticmethod
    def compute_losses(model: Detector, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return model.losses(images, targets)

    def infer_with_loss(self, images: Tensor, targets: Targets) -> tuple[list[Any], Tensor]:
        model = self.evaluated_model
        maps = model.head_maps(images)
        loss = with_total(model.loss.of_maps(maps, targets))["total"]
        return model.decode(maps.predictions(), tuple(images.shape[2:])), loss


def _class_loss(logits: Tensor, targets: Targets) -> Tensor:
    # A sliver of an image can be too thin to be shown, and then has no label.
    logits, labels = logits.to(math_dtype(logits.dtype)), targets.labels[:, 0]
    return F.cross_entropy(logits, labels, ignore_index=PADDING_LABEL, reduction="none").mean()


class ClassificationTask(Task):
    score_key = "top1"
    headline = ClassificationEvaluator.headline
    evaluator_class = ClassificationEvaluator

    @staticmethod
    def compute_losses(model: Any, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return {"class": _class_loss(model(images), targets)}

    def infer_with_loss(self, images: Tensor, targets: Targets) -> tuple[list[Any], Tensor]:
        logits = self.evaluated_model(images)
        ranked = Classification.ranked(logits.float().softmax(dim=1))
        return self.evaluator.guesses(ranked), _class_loss(logits, targets)


TASKS: dict[str, type[Task]] = {"detect": DetectionTask, "classify": ClassificationTask}
