"""The GIoU loss and the quality focal loss, given each anchor's assignment."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.detection import boxes
from fusedet.detection.anchor_losses import kernel_operands
from fusedet.detection.assigners import Assignment
from fusedet.detection.coders import SSD_CODER, BoxCoder, SSDBoxCoder
from fusedet.detection.structures import Predictions, Targets
from fusedet.ops.first_order import first_order_only
from fusedet.ops.schemas import kernels
from fusedet.ops.switch import use_kernels
from fusedet.ops.tensors import math_dtype


def summed_losses(
    predictions: Predictions,
    targets: Targets,
    assignment: Assignment,
    focal_power: float,
    coder: BoxCoder = SSD_CODER,
) -> tuple[Tensor, Tensor]:
    """The box loss, weighted by quality, and the class loss, each summed over the whole batch."""
    offsets, logits, anchors = predictions
    if type(coder) is not SSDBoxCoder or not use_kernels(logits.device, "task_aligned_loss"):
        return _reference(predictions, targets, assignment, focal_power, coder)
    dtype = torch.promote_types(logits.dtype, offsets.dtype)
    outputs = (table.to(dtype).contiguous() for table in (logits, offsets))
    wanted = (assignment.box.contiguous(), assignment.quality.to(math_dtype(dtype)).contiguous())
    sums = _Fused.apply(focal_power, *outputs, *kernel_operands(targets, anchors), *wanted)
    return sums[0], sums[1]


def _reference(
    predictions: Predictions,
    targets: Targets,
    assignment: Assignment,
    focal_power: float,
    coder: BoxCoder,
) -> tuple[Tensor, Tensor]:
    dtype = math_dtype(predictions.logits.dtype)
    logits, index, quality = predictions.logits.to(dtype), assignment.box, assignment.quality
    labels = targets.labels.clamp(min=0).gather(1, index)
    wanted = torch.zeros_like(logits).scatter_(2, labels[..., None], quality[..., None].to(dtype))
    # The floor keeps the gradient finite where a power below 1 meets a perfect score.
    gap = (logits.sigmoid() - wanted).abs().clamp(min=1e-12)
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    predicted = coder.decode(predictions.offsets, predictions.anchors.to(dtype))
    truth = targets.boxes.to(dtype).take_along_dim(index[..., None], 1)
    fit = boxes.generalized_iou(predicted, truth)
    return ((1 - fit) * quality).sum(), (entropy * gap**focal_power).sum()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, focal_power: float, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.focal_power = focal_power
        per_anchor: Tensor = kernels.task_aligned_losses(*tensors, focal_power)
        return per_anchor.sum(dim=(1, 2))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dsums: Tensor) -> tuple[Tensor | None, ...]:
        grads = kernels.task_aligned_grad(*ctx.saved_tensors, ctx.focal_power, dsums.contiguous())
        return None, *grads, None, None, None, None, None
