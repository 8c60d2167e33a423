"""Quality focal loss and a GIoU box loss, by default under task-aligned assignment."""

import math

import torch
from pydantic import PositiveInt, validate_call
from torch import Tensor

from fusedet.detection.assigners import Assignment, TaskAlignedAssigner, centres_inside
from fusedet.detection.loss import Loss, assigner_setting
from fusedet.detection.quality_losses import summed_losses
from fusedet.detection.structures import Predictions, Targets
from fusedet.ops.tensors import math_dtype
from fusedet.settings import NonNegative

__all__ = ["TaskAlignedLoss", "centres_inside"]

# A new head calls few anchors objects, or the background's loss would swamp the first steps.
_INITIAL_SCORE = 0.01


class TaskAlignedLoss(Loss):
    """Quality focal loss plus GIoU loss: each anchor learns a box and a score for its fit.

    Each class has a sigmoid of its own.

    Args:
        top_k: The anchors that the default assigner, a `TaskAlignedAssigner`, picks for each box.
        score_power, iou_power: It ranks anchors by `score^score_power * IoU^iou_power`.
        focal_power: The exponent of the focal weight, `|score - target|`.
        box_weight: The box loss's weight, relative to the class loss.
        min_side: To the default assigner, a box is at least this share of an anchor's sides.
    """

    top_k = assigner_setting("top_k")
    score_power = assigner_setting("score_power")
    iou_power = assigner_setting("iou_power")
    min_side = assigner_setting("min_side")

    @validate_call
    def __init__(
        self,
        top_k: PositiveInt = 10,
        score_power: NonNegative = 0.5,
        iou_power: NonNegative = 6.0,
        focal_power: NonNegative = 2.0,
        box_weight: NonNegative = 2.0,
        min_side: NonNegative = 0.0,
    ) -> None:
        super().__init__()
        self.anchor_assigner = TaskAlignedAssigner(
            top_k=top_k, score_power=score_power, iou_power=iou_power, min_side=min_side
        )
        self.focal_power = focal_power
        self.box_weight = box_weight

    def initial_logits(self, num_classes: int) -> Tensor:
        return torch.full((num_classes,), math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid()

    def forward(self, predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
        offsets, logits, anchors = predictions
        predicted = self.offset_coder.decode(offsets.detach(), anchors.to(math_dtype(logits.dtype)))
        scored = logits.detach().to(predicted.dtype)
        assignment = Assignment(*self.assign(predicted, scored, anchors, targets))
        box_loss, class_loss = summed_losses(
            predictions, targets, assignment, self.focal_power, self.offset_coder
        )
        total_quality = assignment.quality.sum().clamp(min=1)
        return {
            "box": self.box_weight * box_loss / total_quality,
            "class": class_loss / total_quality,
        }

    def assign(
        self, predicted: Tensor, logits: Tensor, anchors: Tensor, targets: Targets
    ) -> Assignment:
        """Assign boxes to anchors, given predicted corners [N, A, 4] and logits [N, A, K]."""
        return self.anchor_assigner.assign(anchors, targets, lambda: (predicted, logits))
