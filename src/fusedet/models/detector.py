"""The single-shot detector."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedet.detection import Detections, Loss, Postprocess, Predictions, Targets
from fusedet.detection.anchors import AnchorLayout, Shapes, tile_anchors
from fusedet.detection.postprocess import Padded, unpadded_on_cpu
from fusedet.detection.structures import HeadMaps, Size
from fusedet.detection.views import View, over_views
from fusedet.models.backbones.base import BaseBackbone
from fusedet.models.heads import Head
from fusedet.models.necks import Neck
from fusedet.nn.chained import is_replayable
from fusedet.ops._replay import run_or_replay


class Features(NamedTuple):
    """The backbone's maps and the neck's, each finest first."""

    stages: Sequence[Tensor]
    levels: Sequence[Tensor]


class Detector(nn.Module):
    """A backbone, a neck and a head over normalised images [N, 3, H, W]."""

    task = "detect"
    anchor_layout: AnchorLayout = "ssd"
    views: Sequence[View] = ()
    """With test-time augmentation, those that `forward` predicts on."""

    def __init__(
        self,
        backbone: BaseBackbone,
        neck: Neck,
        head: Head,
        loss: Loss,
        anchor_shapes: Sequence[Shapes],
        postprocess: Postprocess,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head
        self.loss = loss
        self.anchor_shapes = anchor_shapes
        self.postprocess = postprocess
        # Not buffers: those would follow .half() and enter checkpoints.
        self._anchors: dict[tuple[Size, torch.device], Tensor] = {}

    def forward(self, images: Tensor) -> Predictions:
        if self.views:
            return over_views(self._predictions, images, self.views, self.loss.offset_coder)
        return self._predictions(images)

    def losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """`self.loss(self(images), targets)`, without gathering the levels if the loss can."""
        return self.loss.of_maps(self.head_maps(images), targets)

    def infer(self, images: Tensor, score_threshold: float | None = None) -> list[Detections]:
        """Each image's detections in its own pixels, on the CPU."""
        return self._detections(self(images), (images.shape[2], images.shape[3]), score_threshold)

    def decode(
        self, predictions: Predictions, image_size: Size, score_threshold: float | None = None
    ) -> list[Detections]:
        """Each image's detections in the pixels of the network's input, on the CPU."""
        return self._detections(predictions, image_size, score_threshold)

    def padded_detections(
        self, predictions: Predictions, image_size: Size, score_threshold: float | None = None
    ) -> Padded:
        """The batch's detections on its device, which the fused backend never waits for."""
        postprocess = self.postprocess.with_threshold(score_threshold)
        if self._decodes_plainly():
            return postprocess.of_predictions(predictions, self.loss, image_size)
        return postprocess.of_boxes(*self.boxes_and_scores(predictions), image_size)

    def boxes_and_scores(self, predictions: Predictions) -> tuple[Tensor, Tensor]:
        """Every anchor's corner box [N, A, 4] and its score for each class [N, A, C]."""
        corners = self.loss.offset_coder.decode(predictions.offsets, predictions.anchors)
        return corners, self.loss.scores(predictions.logits)

    def scores(self, predictions: Predictions) -> Tensor:
        """Those of `boxes_and_scores`."""
        if self._decodes_plainly():
            return self.loss.scores(predictions.logits)
        return self.boxes_and_scores(predictions)[1]

    def features(self, images: Tensor) -> Features:
        stages = self.backbone.renormalized_forward(images)
        return Features(stages, self.neck(stages))

    def head_maps(self, images: Tensor, features: Features | None = None) -> HeadMaps:
        """The head's output for each level, with the anchors."""

        def through_head(images: Tensor) -> list[Tensor]:
            stages, levels = features or self.features(images)
            return list(self.head(levels, stages[-1]))

        parts = (self.backbone, self.neck, self.head)
        # Going through the modules would cost a small model a tenth of its time.
        is_whole = features is None and type(self) is Detector and is_replayable(*parts)
        maps = run_or_replay(parts, through_head, images) if is_whole else through_head(images)
        counts = [len(cell) for cell in self.anchor_shapes]
        values = self.head.values_per_anchor or maps[0].shape[1] // counts[0]
        return HeadMaps(maps, counts, values, self._anchors_for(images, maps))

    def _predictions(self, images: Tensor) -> Predictions:
        return self.head_maps(images).predictions()

    def _decodes_plainly(self) -> bool:
        return getattr(self.boxes_and_scores, "__func__", None) is _PLAIN_BOXES_AND_SCORES

    def _detections(
        self, predictions: Predictions, image_size: Size, score_threshold: float | None
    ) -> list[Detections]:
        if type(self.postprocess).__call__ is Postprocess.__call__:
            padded = self.padded_detections(predictions, image_size, score_threshold)
            return unpadded_on_cpu(*padded)
        postprocess = self.postprocess.with_threshold(score_threshold)
        found = postprocess(*self.boxes_and_scores(predictions), image_size)
        return [Detections(*(column.cpu() for column in own)) for own in found]

    def _anchors_for(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        size = (images.shape[2], images.shape[3])
        if (size, images.device) not in self._anchors:
            map_sizes = [(x.shape[2], x.shape[3]) for x in maps]
            strides = [level.stride for level in self.neck.levels]
            # They may be made during validation and then used in training.
            with torch.inference_mode(False):
                anchors = tile_anchors(
                    self.anchor_shapes, map_sizes, strides, size, self.anchor_layout
                )
                self._anchors[size, images.device] = anchors.to(images.device)
        return self._anchors[size, images.device]


# The kernels do this method's work. Any that replaces it has to run itself.
_PLAIN_BOXES_AND_SCORES = Detector.boxes_and_scores
