"""From a model config of plain values to a model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast, get_args

import torch

from fusedet import ops
from fusedet.detection import AnchorSpec, Loss, Postprocess
from fusedet.detection.structures import Size
from fusedet.errors import UserError, config_section
from fusedet.models.backbone import Backbone
from fusedet.models.classifier import Classifier, ClassifierHead
from fusedet.models.detector import Detector
from fusedet.models.heads import Head, HeadShape
from fusedet.models.necks import Neck
from fusedet.models.parts import build_part
from fusedet.settings import NonNegative, Settings

Task = Literal["detect", "classify"]


class ModelSettings(Settings):
    """The keys under `model`. Each part checks its own."""

    name: str
    task: Task = "detect"
    pretrained: Any = False
    backbone: dict[str, Any]
    head: dict[str, Any]


class DetectorSettings(ModelSettings):
    neck: dict[str, Any]
    loss: dict[str, Any]
    predictor_gain: NonNegative = 1.0
    anchors: AnchorSpec = AnchorSpec()
    postprocess: Postprocess = Postprocess()


def task_of(config: Mapping[str, Any]) -> Task:
    task = config.get("task", "detect")
    if task not in get_args(Task):
        raise UserError(f"model.task={task!r}: it must be 'detect' or 'classify'.")
    return cast(Task, task)


def build_model(
    config: Mapping[str, Any], classes: Sequence[str], image_size: Size
) -> Detector | Classifier:
    build = build_classifier if task_of(config) == "classify" else build_detector
    return build(config, len(classes), image_size)


def build_detector(config: Mapping[str, Any], num_classes: int, image_size: Size) -> Detector:
    """A detector with fresh weights, in channels-last memory."""
    with config_section("model"):
        settings = DetectorSettings(**config)
    backbone = build_part("model.backbone", settings.backbone, Backbone)
    stages = backbone.feature_maps(image_size)
    neck = build_part("model.neck", settings.neck, Neck, inputs=stages)
    loss = build_part("model.loss", settings.loss, Loss)  # type: ignore[type-abstract]
    with config_section("model.anchors"):
        shapes = settings.anchors.shapes(len(neck.levels), image_size)
    counts, logits = [len(cell) for cell in shapes], loss.initial_logits(num_classes)
    shape = HeadShape(neck.levels, stages[-1], counts, logits, settings.predictor_gain)
    head = build_part("model.head", settings.head, Head, shape=shape)
    detector = Detector(backbone, neck, head, loss, shapes, settings.postprocess)
    return detector.to(memory_format=torch.channels_last)


def build_classifier(config: Mapping[str, Any], num_classes: int, image_size: Size) -> Classifier:
    """A classifier with fresh weights, in channels-last memory."""
    with config_section("model"):
        settings = ModelSettings(**config)
    backbone = build_part("model.backbone", settings.backbone, Backbone)
    given = {"channels": backbone.feature_maps(image_size)[-1].channels, "num_classes": num_classes}
    head = build_part("model.head", settings.head, ClassifierHead, **given)
    return Classifier(backbone, head).to(memory_format=torch.channels_last)


def parameter_count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def takes_size(model: torch.nn.Module, size: Size) -> bool:
    """Whether images of `size` are large enough for layers that were built for another."""
    training = model.training
    try:
        with ops.backend("reference"), torch.no_grad():
            model.eval()(torch.empty(0, 3, *size))
    except (RuntimeError, ValueError):  # from PyTorch's layers, and from ours
        return False
    finally:
        model.train(training)
    return True
