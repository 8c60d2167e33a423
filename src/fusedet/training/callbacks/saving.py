"""Writing checkpoints and metrics.json. docs/architecture.md describes them."""

import io
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from fusedet import ops
from fusedet.checkpoints.locating import checkpoint_path
from fusedet.checkpoints.migrations import FORMAT_VERSION
from fusedet.checkpoints.reader import (
    CHECKPOINT_SECTION,
    Checkpoint,
    checkpoint_from,
    read_tensor_file,
)
from fusedet.data.coco_json import category_ids
from fusedet.data.loading.loader import make_loader
from fusedet.data.split_record import SplitRecord, labels_digest
from fusedet.deploy import Predictor
from fusedet.errors import UserError
from fusedet.metrics.intervals import Estimates
from fusedet.models.build import restore_model
from fusedet.runs.resuming import best_metrics
from fusedet.runs.run_folder import is_follower, replaced_atomically
from fusedet.runs.scores import write_metrics
from fusedet.training.loaders import Loaders
from fusedet.training.loss_log import DIVERGENCE_CURE
from fusedet.training.task import Task

log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all, with the entries in `storage_options` added.

    Lightning's own writer goes through the temporary folder, which may be on another file system.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        # By way of memory, since torch.save hides a full disk behind an error of its own.
        content = io.BytesIO()
        torch.save(checkpoint | (storage_options or {}), content)
        with replaced_atomically(Path(path)) as file:
            file.write(content.getbuffer())

    def load_checkpoint(
        self, path: Any, map_location: Callable[..., Any] | None = None, weights_only: Any = None
    ) -> dict[str, Any]:
        content: dict[str, Any] = read_tensor_file(Path(path))
        return content


class Checkpoints(lightning.pytorch.callbacks.Checkpoint):
    """Writes last.ckpt after every epoch, and best.ckpt with metrics.json after a better score.

    `facts` gives what metrics.json says besides the task's metrics.
    """

    def __init__(
        self,
        run_dir: Path,
        config: dict[str, Any],
        ops_path: str,
        facts: Callable[[Task], dict[str, Any]] | None = None,
    ) -> None:
        self.run_dir = run_dir
        self.config = config
        self.ops_path = ops_path
        self._facts = facts or (lambda task: {})
        self.best = best_metrics(run_dir)
        self.best_outputs: dict[int, Any] | None = None
        """The validation behind `best`, unless that came before the run was resumed."""
        self._about_data: dict[str, Any] = {}

    def check_best(self, task: Task, loaders: Loaders, trainer: lightning.Trainer) -> None:
        """Scores a resumed run's best weights again, if the validation data has changed."""
        if not self.best:
            return
        path, estimates = checkpoint_path(self.run_dir, "best"), Estimates()
        content = read_tensor_file(path)
        stored, records = checkpoint_from(path, content), loaders.validated_records(trainer)
        postprocess = self.config["model"].get("postprocess")
        scored_on = (self.best.get("labels_digest"), stored.config["model"].get("postprocess"))
        if scored_on != (labels_digest(records, task.classes), postprocess):
            outputs = self.best_outputs = validate_checkpoint(stored, task, loaders, trainer)
            metrics, before = task.evaluator.metrics(outputs), self.best[task.score_key]
            estimates = task.evaluator.analyse(outputs, metrics).estimates
            self.best = {k: v for k, v in self.best.items() if k != "clean"} | metrics
            section = content[CHECKPOINT_SECTION]
            section |= self._data_entries(task) | {"metrics": self.best, "config": self.config}
            section.pop("early_digest", None)
            if not is_follower():
                AtomicCheckpointIO().save_checkpoint(content, path)
            log.info(
                "On the present validation data, the best epoch so far scores %.3f. It had %.3f.",
                *(self.best[task.score_key], before),
            )
        if not is_follower():  # also in case the run died between the two files
            write_metrics(self.run_dir, self.best, estimates)

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        key = task.score_key
        if not self.best or task.metrics[key] >= self.best[key]:
            self.best, self.best_outputs = self._save(trainer, task, "best"), task.outputs
            if trainer.is_global_zero:
                write_metrics(self.run_dir, self.best, task.estimates)

    def on_train_epoch_end(self, trainer: lightning.Trainer, task: Any) -> None:
        self._save(trainer, task, "last")

    def _save(self, trainer: lightning.Trainer, task: Task, name: str) -> dict[str, Any]:
        task.mean_loss()  # A run that has diverged stops here, and its good checkpoints stay.
        if not torch.stack([t.isfinite().all() for t in task.model.state_dict().values()]).all():
            raise UserError(
                f"The weights are not finite after step {task.global_step}. {DIVERGENCE_CURE}"
            )
        section, path = self._section(trainer, task), checkpoint_path(self.run_dir, name)
        # Lightning skips `on_save_checkpoint` when it saves only the weights.
        trainer.save_checkpoint(path, name == "best", storage_options={CHECKPOINT_SECTION: section})
        return section["metrics"]

    def on_save_checkpoint(
        self, trainer: lightning.Trainer, task: Any, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[CHECKPOINT_SECTION] = self._section(trainer, task)  # also in a user's own

    def _section(self, trainer: lightning.Trainer, task: Task) -> dict[str, Any]:
        # Within a fit, Lightning counts an epoch only after its hooks.
        epoch = trainer.current_epoch + (trainer.state.fn == TrainerFn.FITTING)
        metrics = task.metrics | {"ops": self.ops_path, "split": "val", "epoch": epoch}
        return self._data_entries(task) | {
            "format_version": FORMAT_VERSION,
            "config": self.config,
            "classes": task.classes,
            "metrics": metrics | self._facts(task)
            if task.validated_step == task.global_step
            else {},
            "finished_epochs": epoch,
        }

    def _data_entries(self, task: Task) -> dict[str, Any]:
        self._about_data = self._about_data or {
            "category_ids": category_ids(task.data, "val"),
            "data_digest": task.data.digest(),
            "split": (task.data.record or SplitRecord()).packed(),
        }
        return self._about_data


def validate_checkpoint(
    stored: Checkpoint, task: Task, loaders: Loaders, trainer: lightning.Trainer
) -> dict[int, Any]:
    """A checkpoint's outputs on the images that the trainer validates on, in this process."""
    model = restore_model(stored, stored.config["model"], stored.image_size)
    if task.model.task == "detect":
        model.postprocess = task.model.postprocess
    device, samples = trainer.strategy.root_device, loaders.val_samples
    predictor = Predictor(model, stored.classes, task.data_config.framing, device)
    keys: Any = [(0, index) for index in range(len(loaders.validated_records(trainer)))]
    batches = make_loader(samples, keys, task.data_config, device)
    with trainer.precision_plugin.forward_context(), torch.autocast("cpu", enabled=False):
        outputs: dict[int, Any] = task.evaluator.run(predictor, batches)
    return outputs


class WhatRan(lightning.Callback):
    """Finds out which backend, step and decoder the ranks really use."""

    def __init__(self, loaders: Loaders, synchronized_norms: bool) -> None:
        self._loaders, self._synchronized_norms = loaders, synchronized_norms
        self._backend = ""
        self._fallbacks: dict[str, str] = {}

    def on_fit_start(self, trainer: lightning.Trainer, task: Any) -> None:
        device = trainer.strategy.root_device
        own = (ops.resolve_backend(device), ops.fallbacks(device))
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, own)
        self._backend = own[0]
        self._fallbacks = {name: why for _, failed in ranks for name, why in failed.items()}
        if all(other == own for other in ranks):
            return
        # The two backends' norms exchange different sums, and so cannot work together.
        self._backend = "reference" if self._synchronized_norms else "mixed"
        if self._synchronized_norms:
            ops.set_backend("reference")
        log.warning(
            "Not every rank has the same fused kernels, so %s plain PyTorch. Run `fusedet doctor` "
            "on each machine.",
            "with synchronised norms all run" if self._synchronized_norms else "some run more",
        )

    def facts(self, task: Any) -> dict[str, Any]:
        """The entries `ops`, `cuda_graph`, `decode` and `fallbacks`."""
        step, loaders = task.step, self._loaders
        others = {"cuda_graph": step and step.problem, "decode": loaders.decoder_problem}
        return {
            "ops": self._backend,
            "cuda_graph": step is not None and step.is_captured,
            "decode": "device" if loaders.train_samples.leave_jpegs else "workers",
            "fallbacks": self._fallbacks | {name: why for name, why in others.items() if why},
        }
