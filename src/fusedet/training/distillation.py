"""Learning from a trained detector's scores and boxes, beside the labels."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet import ops
from fusedet.checkpoints.reader import read_checkpoint
from fusedet.detection import Targets, boxes
from fusedet.detection.structures import Size
from fusedet.errors import UserError
from fusedet.models import Detector
from fusedet.models.build import restore_model, takes_size

# Below this score the teacher's box is that of no object.
_LEAST_BOX_SCORE = 0.1
_BOX_WEIGHT = 2.0
_ANCHORS_AT_ONCE = 512


class Teacher:
    """A frozen detector. It is no module, so that it stays out of checkpoints and of DDP.

    Args:
        model: Any detector. A student's anchor learns from the one that overlaps it most.
        labels: The teacher's label for each of the student's classes.
    """

    def __init__(self, model: Detector, labels: Sequence[int]) -> None:
        self.model = model.requires_grad_(False).eval()
        self.labels = torch.tensor(labels)
        self._nearest: dict[tuple[int, ...], Tensor] = {}
        self._fixed_weights = ops.FixedWeights()

    def to(self, device: torch.device) -> None:
        self.model, self.labels = self.model.to(device), self.labels.to(device)

    def losses(self, student: Detector, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """The student's own losses, and one more for its distance from the teacher."""
        predictions = student(images)
        corners, scores = student.boxes_and_scores(predictions)
        wanted_corners, wanted = self._answers(images, predictions.anchors)
        with torch.autocast(images.device.type, enabled=False):
            # Unlike binary_cross_entropy, this lets a diverged model's NaN reach the loss's check.
            logits = scores.logit(eps=1e-6)
            entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
            weights = F.threshold(wanted.amax(dim=2), _LEAST_BOX_SCORE, 0)
            misfit = 1 - boxes.generalized_iou(corners, wanted_corners)
            total = (entropy * (scores - wanted) ** 2).sum() + _BOX_WEIGHT * (
                misfit * weights
            ).sum()
        own: dict[str, Tensor] = student.loss(predictions, targets)
        return own | {"teacher": total / weights.sum().clamp(min=1)}

    @torch.no_grad()
    def _answers(self, images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        with self._fixed_weights:
            predictions = self.model(images)
        if (size := tuple(images.shape[2:])) not in self._nearest:
            own, parts = boxes.to_corners(predictions.anchors), anchors.split(_ANCHORS_AT_ONCE)
            best = [boxes.iou(boxes.to_corners(some)[:, None], own).argmax(1) for some in parts]
            self._nearest[size] = torch.cat(best)
        corners, scores = (
            t[:, self._nearest[size]] for t in self.model.boxes_and_scores(predictions)
        )
        return corners, scores[..., self.labels]


def load_teacher(source: str, classes: Sequence[str], sizes: Sequence[Size]) -> Teacher:
    """The detector in a checkpoint or a run's folder, to teach `classes` on images of `sizes`."""
    try:
        stored = read_checkpoint(Path(source).expanduser())
        model = restore_model(stored, stored.config["model"], stored.image_size)
        if not isinstance(model, Detector):
            raise UserError(f"{stored.path} is a classifier. Give a detector's checkpoint.")
        if unknown := [name for name in classes if name not in stored.classes]:
            raise UserError(f"{stored.path} lacks the classes {unknown}. Train it on this data.")
        for size in sizes:
            if not takes_size(model, size):
                raise UserError(
                    f"{stored.path} cannot run at {size[0]}x{size[1]} px. Change data.image_size "
                    "or data.augment.patch."
                )
    except UserError as error:
        raise UserError(f"teacher: {error}") from error
    return Teacher(model, [stored.classes.index(name) for name in classes])
