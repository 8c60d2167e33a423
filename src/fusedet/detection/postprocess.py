"""Post-processing: from a score for every anchor to a short list of detections.

Of equal scores, the lower class comes first, and then the lower anchor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

import torch
from pydantic import PositiveInt
from torch import Tensor
from torchvision.ops import batched_nms

from fusedet.detection.coders import SSDBoxCoder
from fusedet.detection.loss import Loss
from fusedet.detection.multibox import MultiBoxLoss
from fusedet.detection.structures import PADDING_LABEL, Detections, Predictions, Size
from fusedet.detection.task_aligned import TaskAlignedLoss
from fusedet.ops.schemas import Activation, kernels
from fusedet.ops.switch import use_kernels
from fusedet.settings import Fraction, Settings

NMS = Callable[[Tensor, Tensor, float], Tensor]
"""Greedy NMS in each of G groups: from boxes [N, G, K, 4], scores [N, G, K] and an IoU to the
scores, with 0 for each suppressed box. A score of 0 is no box. Each export format has its own."""

Padded = tuple[Tensor, Tensor, Tensor]
"""Boxes [N, D, 4], scores and labels [N, D], best first. Spare rows have score 0 and label -1."""

LARGEST_TOPK = 3840
"""TensorRT's limit, which exported files keep to."""

_topk_is_stable = ContextVar("topk_is_stable", default=False)


def clipped(boxes: Tensor, scores: Tensor, image_size: Size) -> tuple[Tensor, Tensor]:
    """Clip boxes [N, A, 4] to the image, and zero the scores [N, A, C] of those left empty."""
    height, width = image_size
    sides = zip(boxes.float().unbind(dim=2), [width, height] * 2, strict=True)
    boxes = torch.stack([side.clamp(0, limit) for side, limit in sides], dim=2)
    visible = (boxes[..., 2:] > boxes[..., :2]).all(dim=2, keepdim=True)
    return boxes, scores.float().where(visible, 0)


def unpadded(boxes: Tensor, scores: Tensor, labels: Tensor, above: float = 0) -> list[Detections]:
    """Split `Postprocess.padded`'s result into each image's rows above a score, on their device."""
    counts = (scores > above).sum(dim=1).tolist()
    return [Detections(boxes[i, :n], scores[i, :n], labels[i, :n]) for i, n in enumerate(counts)]


def unpadded_on_cpu(boxes: Tensor, scores: Tensor, labels: Tensor) -> list[Detections]:
    """`unpadded`, after one copy of the whole batch to the CPU."""
    table = torch.cat((boxes, scores[..., None], labels[..., None].float()), dim=2).cpu()
    return unpadded(table[..., :4].contiguous(), table[..., 4].contiguous(), table[..., 5].long())


@contextmanager
def stable_topk() -> Iterator[None]:
    """Leave the order of equal scores to `topk`, while tracing for a format that defines it."""
    token = _topk_is_stable.set(True)
    try:
        yield
    finally:
        _topk_is_stable.reset(token)


def torchvision_nms(boxes: Tensor, scores: Tensor, nms_iou: float) -> Tensor:
    # It moves the groups apart, which in float32 would round their boxes and so change the IoUs.
    result, wide = torch.zeros_like(scores), _widest_float(scores)
    for image, own in enumerate(scores):  # Its cost is quadratic in the boxes of one call.
        groups, ranks = torch.where(own > 0)
        candidates = boxes[image, groups, ranks].to(wide), own[groups, ranks].to(wide)
        kept = batched_nms(*candidates, groups, nms_iou)
        result[image, groups[kept], ranks[kept]] = own[groups[kept], ranks[kept]]
    return result


class Postprocess(Settings):
    """NMS within each class, and the base class of `model/postprocess`.

    A subclass overrides `suppress`, which then serves validation, prediction and export alike.
    It then runs as plain PyTorch, as does one that overrides `candidates` or `padded`.
    """

    score_threshold: Fraction = 0.01
    candidates_per_class: PositiveInt = 400
    nms_iou: Fraction = 0.5
    max_detections: PositiveInt = 200

    def __call__(self, boxes: Tensor, scores: Tensor, image_size: Size) -> list[Detections]:
        """Each image's detections, from corner boxes [N, A, 4] and scores [N, A, C]."""
        return unpadded(*self.of_boxes(boxes, scores, image_size))

    def of_boxes(self, boxes: Tensor, scores: Tensor, image_size: Size) -> Padded:
        """A batch's padded detections, from corner boxes [N, A, 4] and scores [N, A, C]."""
        if self._has_kernels(scores.device):
            return self._fused(scores.float(), boxes, None, Activation.NONE, image_size)
        return self.padded(*clipped(boxes, scores, image_size), torchvision_nms)

    def of_predictions(self, predictions: Predictions, loss: Loss, image_size: Size) -> Padded:
        """A batch's padded detections, from a head's output and the loss that gives it meaning."""
        offsets, logits, anchors = predictions
        coder = loss.offset_coder
        if not self._has_kernels(logits.device):
            return self.of_boxes(coder.decode(offsets, anchors), loss.scores(logits), image_size)
        activation = _ACTIVATIONS.get(getattr(loss.scores, "__func__", None), Activation.NONE)
        if activation == Activation.NONE:
            logits = loss.scores(logits)
        if type(coder) is SSDBoxCoder and offsets.dtype == logits.dtype:
            return self._fused(logits, offsets, anchors, activation, image_size)
        return self._fused(logits, coder.decode(offsets, anchors), None, activation, image_size)

    def with_threshold(self, score_threshold: float | None) -> Self:
        """A copy with another `score_threshold`, unless that is None."""
        changes = {} if score_threshold is None else {"score_threshold": score_threshold}
        return self.model_copy(update=changes)

    def padded(self, boxes: Tensor, scores: Tensor, nms: NMS) -> Padded:
        """Select and suppress clipped boxes in plain PyTorch, as the reference and exports do."""
        scores, anchors = (table.mT for table in self.candidates(scores))
        boxes, per_class = _rows(boxes, anchors.flatten(1)), scores.shape[2]
        scores = scores.where(scores > self.score_threshold, 0)
        scores = self.suppress(boxes.unflatten(1, (-1, per_class)), scores, nms).flatten(1)
        count = min(self.max_detections, scores.shape[1])
        scores, places = (table[..., 0] for table in best_rows(scores[..., None], count))
        real = scores > self.score_threshold
        labels = places.div(per_class, rounding_mode="trunc").where(real, PADDING_LABEL)
        return _rows(boxes, places).where(real[..., None], 0), scores.where(real, 0), labels

    def candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's best scores [N, K, C], best first, and their anchors."""
        return best_rows(scores, min(self.candidates_per_class, scores.shape[1]))

    def suppress(self, boxes: Tensor, scores: Tensor, nms: NMS) -> Tensor:
        """The new scores [N, C, K] of each class's candidates [N, C, K, 4]. 0 drops one."""
        return nms(boxes, scores, self.nms_iou)

    def _has_kernels(self, device: torch.device) -> bool:
        kind = type(self)
        plain = {kind.padded, kind.candidates} == _SELECTION and kind.suppress in _ACROSS_CLASSES
        return plain and use_kernels(device, "batched_nms")

    def _fused(
        self,
        logits: Tensor,
        boxes: Tensor,
        anchors: Tensor | None,
        activation: Activation,
        image_size: Size,
    ) -> Padded:
        """`boxes` are SSD's offsets from the anchors or, without those, corners."""
        found: Padded = kernels.batched_nms(
            _dense_rows(logits),
            _dense_rows(boxes.float() if anchors is None else boxes),
            None if anchors is None else anchors.detach().float().contiguous(),
            activation,
            *image_size,
            self.score_threshold,
            self.candidates_per_class,
            self.nms_iou,
            self.max_detections,
            _ACROSS_CLASSES[type(self).suppress],
        )
        return found


class ClassAgnosticNMS(Postprocess):
    """NMS across all classes, so that an object gets one label."""

    def suppress(self, boxes: Tensor, scores: Tensor, nms: NMS) -> Tensor:
        one_group = boxes.flatten(1, 2)[:, None], scores.flatten(1)[:, None]
        return nms(*one_group, self.nms_iou).reshape(scores.shape)


# The methods whose work the kernels do. Any that replaces one of them has to run itself.
_SELECTION = {Postprocess.padded, Postprocess.candidates}
_ACROSS_CLASSES = {Postprocess.suppress: False, ClassAgnosticNMS.suppress: True}
_ACTIVATIONS: dict[object, Activation] = {
    TaskAlignedLoss.scores: Activation.SIGMOID,
    MultiBoxLoss.scores: Activation.SOFTMAX,
}


def best_rows(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along dimension 1 of scores [N, A, C], with the first of equal scores first."""
    size = scores.shape[1]
    if _topk_is_stable.get():
        parts = [scores.topk(min(count, LARGEST_TOPK), dim=1)]
        for done in range(LARGEST_TOPK, count, LARGEST_TOPK):
            scores = scores.scatter(1, parts[-1].indices, -1.0)
            parts.append(scores.topk(min(count - done, LARGEST_TOPK), dim=1))
        best, places = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
        return best, places
    # The places go into bits that float32 lacks. A stable sort would cost several times more.
    wide = _widest_float(scores)
    factors = 1 - torch.arange(size, dtype=wide, device=scores.device) * 2**-51
    keys = (  # A few classes at a time, so that the wider copy stays small.
        part.to(wide, copy=True, memory_format=torch.contiguous_format).mul_(factors)
        for part in scores.mT.split(16, dim=1)
    )
    places = torch.cat([part.topk(count).indices for part in keys], dim=1).mT
    return scores.gather(1, places), places


def _widest_float(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64


def _dense_rows(table: Tensor) -> Tensor:
    return (table if table.stride(-1) == 1 else table.contiguous()).detach()


def _rows(boxes: Tensor, indices: Tensor) -> Tensor:
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))
