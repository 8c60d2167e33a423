"""Assigners: which ground-truth box each anchor learns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from fusedet.detection import boxes
from fusedet.detection.anchor_losses import UNMATCHED, kernel_operands
from fusedet.detection.structures import PADDING_LABEL, Targets
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import math_dtype
from fusedet.settings import Fraction, NonNegative, Settings

GetPredictions = Callable[[], tuple[Tensor, Tensor]]
"""Computes the predicted corners [N, A, 4] and each class's log-odds [N, A, C], detached."""


class Assignment(NamedTuple):
    """The box and target score that an assigner gives each anchor."""

    box: Tensor  # [N, A]: the index of each anchor's box
    quality: Tensor  # [N, A]: the score that it should give that box's class; 0 for background


class Assigner(Settings, ABC):
    """The base class of label assigners (`model/assigner`). Its fields are the config's keys."""

    cure_for_poor_fits: ClassVar[str] = "a larger data.image_size, or model.anchors.fit=true"

    @abstractmethod
    def assign(self, anchors: Tensor, targets: Targets, predictions: GetPredictions) -> Assignment:
        """Gives each centre-size anchor [A, 4] a box of its image's `targets`, or none."""

    def fits(self, truth: Tensor, anchors: Tensor) -> Tensor:
        """Mask [M] of the corner boxes [M, 4] that some anchor can learn well."""
        return boxes.iou(truth[:, None], boxes.to_corners(anchors)).amax(dim=1) > 0.5


class MaxIoUAssigner(Assigner):
    """SSD's rule: an anchor takes its best box above `iou_threshold`, and a box its best anchor."""

    iou_threshold: Fraction = 0.5

    def assign(self, anchors: Tensor, targets: Targets, predictions: GetPredictions) -> Assignment:
        matched = match(targets, anchors, self.iou_threshold)
        return Assignment(matched.clamp(min=0), (matched != UNMATCHED).float())


def match(targets: Targets, anchors: Tensor, threshold: float) -> Tensor:
    """Match centre-size anchors to boxes by IoU: each anchor's box index [N, A], or `UNMATCHED`.

    An anchor takes its best box above the IoU threshold, and every box takes its best anchor.
    """
    if use_kernels(anchors.device, "multibox_match"):
        matched: Tensor = kernels.multibox_match(*kernel_operands(targets, anchors), threshold)
        return matched
    real = targets.labels != PADDING_LABEL
    overlap = boxes.iou(targets.boxes[:, :, None], boxes.to_corners(anchors))
    overlap.masked_fill_(~real[:, :, None], -1)
    best_overlap, best_box = overlap.max(dim=1)
    by_threshold = best_box.where(best_overlap > threshold, UNMATCHED)
    # Of two boxes that claim one anchor the later wins, on every device.
    claims = torch.arange(real.shape[1], device=real.device).where(real, UNMATCHED)
    claimed = torch.full_like(best_box, UNMATCHED)
    claimed.scatter_reduce_(1, overlap.argmax(dim=2), claims, "amax")
    return claimed.where(claimed != UNMATCHED, by_threshold)


def centres_inside(truth: Tensor, anchors: Tensor, min_side: float = 0.0) -> Tensor:
    """Mask [..., M, A] of the anchors whose centres lie in corner boxes [..., M, 4].

    For each anchor, a box's sides are first widened to at least `min_side` of that anchor's.
    """

    def spans(axis: int) -> Tensor:
        low, high = truth[..., axis, None], truth[..., axis + 2, None]
        centre, side = anchors[:, axis], anchors[:, axis + 2]
        inside = (centre > low) & (centre < high)
        if min_side:
            inside |= (low + high - 2 * centre).abs() < min_side * side
        return inside

    return spans(0) & spans(1)


class TaskAlignedAssigner(Assigner):
    """Task-aligned assignment: each box takes the `top_k` best-aligned anchors inside it.

    Alignment is `score^score_power * IoU^iou_power`. An anchor's quality tells how well its
    predicted box fits. A box counts as at least `min_side` of an anchor's width and height, so
    that a thin one between two rows of centres has anchors all along it.
    """

    cure_for_poor_fits = (
        "a larger data.image_size, or half the model.neck.first_stride with one more of "
        "model.neck.max_levels"
    )

    top_k: PositiveInt = 10
    score_power: NonNegative = 0.5
    iou_power: NonNegative = 6.0
    min_side: NonNegative = 0.0

    def fits(self, truth: Tensor, anchors: Tensor) -> Tensor:
        return centres_inside(truth, anchors).any(dim=1)

    def assign(self, anchors: Tensor, targets: Targets, predictions: GetPredictions) -> Assignment:
        predicted, logits = predictions()
        dtype = math_dtype(logits.dtype)
        predicted, logits = predicted.to(dtype), logits.to(dtype)
        if not use_kernels(logits.device, "task_aligned_assign"):
            targets = targets._replace(boxes=targets.boxes.to(dtype))
            return self._reference_assignment(predicted, logits, anchors.to(dtype), targets)
        outputs = (table.detach().contiguous() for table in (logits, predicted))
        settings = (self.top_k, self.score_power, self.iou_power, self.min_side)
        return Assignment(
            *kernels.task_aligned_assign(*outputs, *kernel_operands(targets, anchors), *settings)
        )

    def _reference_assignment(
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
        candidate = centres_inside(targets.boxes, anchors, self.min_side)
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
