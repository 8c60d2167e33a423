"""SSD's hard-negative mining and loss, for a whole batch at once."""

from collections.abc import Callable

import torch
from pydantic import PositiveInt, validate_call
from torch import Tensor

from fusedet.detection.anchor_losses import UNMATCHED, fused_losses, reference_losses
from fusedet.detection.assigners import MaxIoUAssigner, match
from fusedet.detection.coders import SSDBoxCoder
from fusedet.detection.loss import Loss, assigner_setting
from fusedet.detection.structures import HeadMaps, Predictions, Targets
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.settings import Fraction, NonNegative

__all__ = ["MultiBoxLoss", "hardest_negatives", "match"]


def hardest_negatives(loss: Tensor, positive: Tensor, ratio: int) -> Tensor:
    """Mask [N, A] of each image's costliest background anchors."""
    loss = loss.float()
    if use_kernels(loss.device, "multibox_mine"):
        mined: Tensor = kernels.multibox_mine(loss.contiguous(), positive.contiguous(), ratio)
        return mined
    # An image without objects counts as having one, so that it teaches too.
    wanted = ratio * positive.sum(dim=1, keepdim=True).clamp(min=1)
    order = loss.masked_fill(positive, -torch.inf).argsort(dim=1, descending=True, stable=True)
    among_first = torch.arange(loss.shape[1], device=loss.device) < wanted
    return torch.zeros_like(positive).scatter_(1, order, among_first) & ~positive


class MultiBoxLoss(Loss):
    """SSD's loss: smooth L1 on matched anchors, cross-entropy on those and the hardest negatives.

    Each image's sums are divided by its own matches, as in MLPerf. Logit 0 is the background.

    Args:
        iou_threshold: The IoU above which the default assigner, a `MaxIoUAssigner`, matches.
        negative_ratio: The hard negatives that are mined for each matched anchor.
        box_weight: The box loss's weight, relative to the class loss.
    """

    iou_threshold = assigner_setting("iou_threshold")

    @validate_call
    def __init__(
        self,
        iou_threshold: Fraction = 0.5,
        negative_ratio: PositiveInt = 3,
        box_weight: NonNegative = 1.0,
    ) -> None:
        super().__init__()
        self.anchor_assigner = MaxIoUAssigner(iou_threshold=iou_threshold)
        self.negative_ratio = negative_ratio
        self.box_weight = box_weight

    def initial_logits(self, num_classes: int) -> Tensor:
        return torch.zeros(num_classes + 1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().softmax(dim=-1)[..., 1:]

    def forward(self, predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
        matched = self._matched(predictions.anchors, targets, lambda: predictions)
        return self._reduced(
            *reference_losses(predictions, targets, matched, self.offset_coder), matched
        )

    def of_maps(self, outputs: HeadMaps, targets: Targets) -> dict[str, Tensor]:
        # The kernels would skip a subclass's forward, and know only SSD's offsets.
        plain = (
            type(self).forward is MultiBoxLoss.forward and type(self.offset_coder) is SSDBoxCoder
        )
        if not (plain and use_kernels(outputs.anchors.device, "multibox_loss")):
            return super().of_maps(outputs, targets)
        matched = self._matched(outputs.anchors, targets, outputs.predictions)
        return self._reduced(*fused_losses(outputs, targets, matched), matched)

    def _matched(
        self, anchors: Tensor, targets: Targets, predictions: Callable[[], Predictions]
    ) -> Tensor:
        def boxes_and_log_odds() -> tuple[Tensor, Tensor]:
            offsets, logits, _ = (table.detach() for table in predictions())
            return self.offset_coder.decode(offsets, anchors), self.scores(logits).logit(eps=1e-7)

        box, quality = self.anchor_assigner.assign(anchors, targets, boxes_and_log_odds)
        return box.where(quality > 0, UNMATCHED)

    def _reduced(self, box_loss: Tensor, class_loss: Tensor, matched: Tensor) -> dict[str, Tensor]:
        positive = matched != UNMATCHED
        counted = positive | hardest_negatives(class_loss.detach(), positive, self.negative_ratio)
        matches = positive.sum(dim=1).clamp(min=1)
        return {
            "box": self.box_weight * (box_loss.sum(dim=1) / matches).mean(),
            "class": (class_loss.where(counted, 0).sum(dim=1) / matches).mean(),
        }
