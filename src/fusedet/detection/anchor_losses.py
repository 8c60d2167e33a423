"""Every anchor's smooth L1 and cross-entropy, given its match. Logit 0 is the background."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedet.detection.coders import SSD_CODER, BoxCoder
from fusedet.detection.structures import HeadMaps, Predictions, Targets
from fusedet.ops.first_order import first_order_only
from fusedet.ops.schemas import kernels
from fusedet.ops.tensors import channels_last, math_dtype

UNMATCHED = -1


def reference_losses(
    predictions: Predictions, targets: Targets, matched: Tensor, coder: BoxCoder = SSD_CODER
) -> tuple[Tensor, Tensor]:
    """The per-anchor box loss, which is 0 without a match, and class loss. Both are [N, A]."""
    offsets, logits, anchors = predictions
    dtype = math_dtype(logits.dtype)
    positive, index = matched != UNMATCHED, matched.clamp(min=0)
    truth = targets.boxes.to(dtype).take_along_dim(index[..., None], 1)
    wanted_offsets = coder.encode(truth, anchors.to(dtype))
    wanted_classes = (targets.labels.gather(1, index) + 1).where(positive, 0)
    box_loss = F.smooth_l1_loss(offsets.to(dtype), wanted_offsets, reduction="none").sum(dim=2)
    class_loss = F.cross_entropy(
        logits.to(dtype).flatten(0, 1), wanted_classes.flatten(), reduction="none"
    )
    return box_loss.where(positive, 0), class_loss.view_as(positive)


def fused_losses(outputs: HeadMaps, targets: Targets, matched: Tensor) -> tuple[Tensor, Tensor]:
    """`reference_losses` under SSD's coder, read from the head's maps without gathering them."""
    per_cell = outputs.anchors_per_cell
    counts = [n * x.shape[2] * x.shape[3] for x, n in zip(outputs.maps, per_cell, strict=True)]
    *starts, total = itertools.accumulate(counts, initial=0)
    if total != len(outputs.anchors):
        raise ValueError(f"anchors must have the maps' {total} rows, got {len(outputs.anchors)}")
    layouts = [(start, n, outputs.values) for start, n in zip(starts, per_cell, strict=True)]
    problem = kernel_operands(targets, outputs.anchors)
    maps = map(channels_last, outputs.maps)
    box_loss, class_loss = _Fused.apply(layouts, *problem, matched.contiguous(), *maps)
    return box_loss, class_loss


def kernel_operands(targets: Targets, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    floats = [tensor.detach().float().contiguous() for tensor in (anchors, targets.boxes)]
    return floats[0], floats[1], targets.labels.long().contiguous()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layouts: list[tuple[int, int, int]], *tensors: Tensor) -> Tensor:
        problem, maps = tensors[:4], tensors[4:]
        log_sums = torch.empty_like(problem[-1], dtype=math_dtype(maps[0].dtype))
        losses = log_sums.new_empty(2, *log_sums.shape)
        for x, layout in zip(maps, layouts, strict=True):
            kernels.multibox_losses_(x, layout, *problem, losses, log_sums)
        ctx.save_for_backward(log_sums, *tensors)
        ctx.layouts = layouts
        return losses

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        log_sums, *tensors = ctx.saved_tensors
        problem, maps, dlosses = tensors[:4], tensors[4:], dlosses.contiguous()
        grads = [
            kernels.multibox_grad(x, layout, *problem, dlosses, log_sums)
            for x, layout in zip(maps, ctx.layouts, strict=True)
        ]
        return None, None, None, None, None, *grads
