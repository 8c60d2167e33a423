"""Task-aligned assignment, with quality focal loss and a GIoU box loss."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, validate_call
from torch import Tensor

from fusedet.detection import boxes
from fusedet.detection.loss import Loss
from fusedet.detection.structures import PADDING_LABEL, Predictions, Targets
from fusedet.settings import NonNegative

# A new head calls few anchors objects, or the background's loss would swamp the first steps.
_INITIAL_SCORE = 0.01


class Assignment(NamedTuple):
    box: Tensor  # [N, A]: the index of each anchor's box
    quality: Tensor  # [N, A]: the score that it should give that box's class; 0 for background


def centres_inside(truth: Tensor, anchors: Tensor) -> Tensor:
    """Mask [..., M, A] of the anchors whose centres lie in corner boxes [..., M, 4]."""
    x0, y0, x1, y1 = truth[..., None].unbind(dim=-2)
    x, y = anchors[:, 0], anchors[:, 1]
    return (x > x0) & (x < x1) & (y > y0) & (y < y1)


class TaskAlignedLoss(Loss):
    """Each box takes the `top_k` anchors inside it that both score and fit it best.

    They are ranked by `score^score_power * IoU^iou_power`, and learn a score that tells how well
    their box fits. Each class has a sigmoid of its own.
    """

    cure_for_poor_fits = "a larger data.image_size, or a lower model.neck.first_stride"

    @validate_call
    def __init__(
        self,
        top_k: PositiveInt = 10,
        score_power: NonNegative = 0.5,
        iou_power: NonNegative = 6.0,
        focal_power: NonNegative = 2.0,
        box_weight: NonNegative = 2.0,
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.score_power = score_power
        self.iou_power = iou_power
        self.focal_power = focal_power
        self.box_weight = box_weight

    def initial_logits(self, num_classes: int) -> Tensor:
        return torch.full((num_classes,), math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid()

    def fits(self, truth: Tensor, anchors: Tensor) -> Tensor:
        return centres_inside(truth, anchors).any(dim=1)

    def forward(self, predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
        logits, anchors = predictions.logits.float(), predictions.anchors
        predicted = boxes.decode(predictions.offsets, anchors)
        index, quality = self.assign(predicted.detach(), logits.detach(), anchors, targets)

        labels = targets.labels.clamp(min=0).gather(1, index)
        wanted = torch.zeros_like(logits).scatter_(2, labels[..., None], quality[..., None])
        # The floor keeps the gradient finite where a power below 1 meets a perfect score.
        gap = (logits.sigmoid() - wanted).abs().clamp(min=1e-12)
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        fit = boxes.generalized_iou(predicted, targets.boxes.take_along_dim(index[..., None], 1))
        total_quality = quality.sum().clamp(min=1)
        return {
            "box": self.box_weight * ((1 - fit) * quality).sum() / total_quality,
            "class": (entropy * gap**self.focal_power).sum() / total_quality,
        }

    def assign(
        self, predicted: Tensor, logits: Tensor, anchors: Tensor, targets: Targets
    ) -> Assignment:
        real = (targets.labels != PADDING_LABEL)[..., None]
        overlap = boxes.iou(targets.boxes[:, :, None], predicted[:, None])  # [N, M, A]
        log_scores = F.logsigmoid(logits).mT.take_along_dim(
            targets.labels.clamp(min=0)[..., None], 1
        )
        # In logarithms, because a small IoU's sixth power underflows.
        alignment = self.score_power * log_scores + self.iou_power * overlap.clamp(min=1e-9).log()

        # A box too small to hold a centre still gets the nearest of the anchors that fit it best.
        candidate = centres_inside(targets.boxes, anchors)
        fit = boxes.iou(targets.boxes[:, :, None], boxes.to_corners(anchors))
        centres = (targets.boxes[..., None, :2] + targets.boxes[..., None, 2:]) / 2
        distance = (centres - anchors[:, :2]).abs().sum(dim=3)
        closest = distance.where(fit >= 0.99 * fit.amax(2, True), torch.inf).argmin(2, True)
        candidate |= torch.zeros_like(candidate).scatter_(2, closest, ~candidate.any(2, True))
        best = alignment.where(candidate, -torch.inf).topk(min(self.top_k, len(anchors))).indices
        chosen = torch.zeros_like(candidate).scatter_(2, best, True) & candidate & real

        # An anchor that several boxes chose goes to the one that it overlaps most.
        index = overlap.where(chosen, -1).argmax(dim=1, keepdim=True)
        chosen &= torch.zeros_like(chosen).scatter_(1, index, True)

        # A box's best anchor learns the best IoU, and the others less, by their alignment.
        alignment = alignment.where(chosen, -torch.inf)
        share = (alignment - alignment.amax(dim=2, keepdim=True)).exp()
        quality = (share * overlap.where(chosen, 0).amax(dim=2, keepdim=True)).where(chosen, 0)
        return Assignment(index.squeeze(1), quality.sum(dim=1))
