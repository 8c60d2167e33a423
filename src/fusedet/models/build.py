"""From a model config of plain values to a model."""

from collections.abc import Mapping
from typing import Any

import torch

from fusedet.detection import AnchorSpec, Loss, Postprocess
from fusedet.detection.structures import Size
from fusedet.errors import config_section
from fusedet.models.backbone import Backbone
from fusedet.models.detector import Detector
from fusedet.models.heads import Head, HeadShape
from fusedet.models.necks import Neck
from fusedet.models.parts import build_part
from fusedet.settings import NonNegative, Settings


class DetectorSettings(Settings):
    """The keys under `model`. Each part checks its own."""

    name: str
    pretrained: Any = False
    backbone: dict[str, Any]
    neck: dict[str, Any]
    head: dict[str, Any]
    loss: dict[str, Any]
    predictor_gain: NonNegative = 1.0
    anchors: AnchorSpec = AnchorSpec()
    postprocess: Postprocess = Postprocess()


def build_detector(config: Mapping[str, Any], num_classes: int, image_size: Size) -> Detector:
    """A detector with fresh weights, in channels-last memory."""
    with config_section("model"):
        settings = DetectorSettings(**config)
    backbone = build_part("model.backbone", settings.backbone, Backbone)
    neck = build_part("model.neck", settings.neck, Neck, inputs=backbone.feature_maps(image_size))
    loss = build_part("model.loss", settings.loss, Loss)  # type: ignore[type-abstract]
    with config_section("model.anchors"):
        shapes = settings.anchors.shapes(len(neck.levels), image_size)
    shape = HeadShape(
        neck.levels,
        [len(cell) for cell in shapes],
        loss.initial_logits(num_classes),
        settings.predictor_gain,
    )
    head = build_part("model.head", settings.head, Head, shape=shape)
    detector = Detector(backbone, neck, head, loss, shapes, settings.postprocess)
    return detector.to(memory_format=torch.channels_last)
