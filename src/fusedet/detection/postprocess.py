"""From a score for every anchor to a short list of detections."""

import torch
from pydantic import PositiveInt
from torch import Tensor
from torchvision.ops import batched_nms

from fusedet.detection.structures import Detections, Size
from fusedet.settings import Fraction, Settings


def clipped(boxes: Tensor, scores: Tensor, image_size: Size) -> tuple[Tensor, Tensor]:
    """Boxes [N, A, 4] cut to the image, and scores [N, A, C] that are 0 where nothing is left."""
    height, width = image_size
    boxes = boxes.float().clamp(min=0).minimum(boxes.new_tensor([width, height] * 2).float())
    visible = (boxes[..., 2:] > boxes[..., :2]).all(dim=2, keepdim=True)
    return boxes, scores.float().where(visible, 0)


class Postprocess(Settings):
    score_threshold: Fraction = 0.01
    candidates_per_class: PositiveInt = 400
    nms_iou: Fraction = 0.5
    max_detections: PositiveInt = 200

    def __call__(self, boxes: Tensor, scores: Tensor, image_size: Size) -> list[Detections]:
        """Each image's detections, from corner boxes [N, A, 4] and scores [N, A, C]."""
        boxes, scores = clipped(boxes, scores, image_size)
        scores, anchors = self.candidates(scores)
        # Only suppression goes image by image: its cost is quadratic in the boxes of one call.
        return [self._suppress(*image) for image in zip(boxes, scores, anchors, strict=True)]

    def candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's best scores [N, K, C], best first, and their anchors."""
        best, anchors = scores.topk(min(self.candidates_per_class, scores.shape[1]), dim=1)
        return best, anchors

    def _suppress(self, boxes: Tensor, scores: Tensor, anchors: Tensor) -> Detections:
        ranks, labels = torch.where(scores > self.score_threshold)
        boxes, scores = boxes[anchors[ranks, labels]], scores[ranks, labels]
        kept = batched_nms(boxes, scores, labels, self.nms_iou)[: self.max_detections]
        return Detections(boxes[kept], scores[kept], labels[kept])
