"""Writing checkpoints. docs/architecture.md describes the format."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from fusedet.data.coco_export import category_ids
from fusedet.errors import UserError
from fusedet.models.weights.checkpoint import FORMAT_VERSION, packed_history
from fusedet.models.weights.files import CHECKPOINT_SECTION, checkpoint_path, read_tensor_file
from fusedet.runs.folder import replaced_atomically, write_json
from fusedet.runs.resuming import best_metrics
from fusedet.training.tasks.base import Task
from fusedet.training.tasks.loss_log import DIVERGENCE_CURE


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
        self._digest = ""

    def on_validation_end(self, trainer: lightning.Trainer, task: Any) -> None:
        key = task.score_key
        if not self.best or task.metrics[key] >= self.best[key]:
            self.best, self.best_outputs = self._save(trainer, task, "best"), task.outputs
            if trainer.is_global_zero:
                write_json(self.run_dir / "metrics.json", self.best)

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
        self._digest = self._digest or task.data.digest()
        return {
            "format_version": FORMAT_VERSION,
            "config": self.config,
            "classes": task.classes,
            "category_ids": category_ids(task.data, "val"),
            "data_digest": self._digest,
            "split_history": packed_history(task.data.history),
            "metrics": metrics | self._facts(task)
            if task.validated_step == task.global_step
            else {},
            "finished_epochs": epoch,
        }
