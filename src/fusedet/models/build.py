"""From a model config of plain values to a model."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast, get_args

import torch
from pydantic import NonNegativeInt
from torch import nn

from fusedet import ops
from fusedet.checkpoints.reader import Checkpoint
from fusedet.detection import AnchorSpec, Assigner, BoxCoder, FeatureMap, Loss, Postprocess
from fusedet.detection.structures import Size
from fusedet.detection.views import View
from fusedet.errors import UserError, config_section
from fusedet.models.backbones.base import BaseBackbone
from fusedet.models.classifier import Classifier, ClassifierHead
from fusedet.models.detector import Detector
from fusedet.models.heads import Head, HeadShape
from fusedet.models.necks import Neck
from fusedet.models.parts import build_part, find_class
from fusedet.models.weights import WeightsRecord, warn_if_non_commercial
from fusedet.settings import NonNegative, Settings, checked

log = logging.getLogger(__name__)

TaskName = Literal["detect", "classify"]

_VIEW_SCALES = (0.75, 1.25)


class ModelSettings(Settings):
    """The keys under `model`. Each part checks its own."""

    name: str
    task: TaskName = "detect"
    pretrained: Any = False
    partial_weights: bool = False
    weights: WeightsRecord = WeightsRecord()
    recipe: str | None = None
    """Filled in by a run if it is not `name`, so that fine-tuning finds it."""
    backbone: dict[str, Any]
    head: dict[str, Any]


class DetectorSettings(ModelSettings):
    neck: dict[str, Any]
    loss: dict[str, Any]
    coder: dict[str, Any] | None = None
    assigner: dict[str, Any] | None = None
    predictor_gain: NonNegative = 1.0
    anchors: AnchorSpec = AnchorSpec()
    postprocess: dict[str, Any] | Postprocess = Postprocess()


class _Freezing(Settings):
    """The keys that work for every backbone, also for one whose class does not take them."""

    frozen_stages: NonNegativeInt = 0
    frozen_norms: bool = False


def task_of(config: Mapping[str, Any]) -> TaskName:
    task = config.get("task", "detect")
    if task not in get_args(TaskName):
        raise UserError(f"model.task={task!r}: it must be 'detect' or 'classify'.")
    return cast(TaskName, task)


def build_model(
    config: Mapping[str, Any], classes: Sequence[str], image_size: Size
) -> Detector | Classifier:
    """`build_detector` or `build_classifier`, as the config's `task` says."""
    build = build_classifier if task_of(config) == "classify" else build_detector
    return build(config, len(classes), image_size)


def build_detector(config: Mapping[str, Any], num_classes: int, image_size: Size) -> Detector:
    """Builds a detector with random weights, in channels-last memory.

    Args:
        config: The keys under `model`, as plain containers.
        num_classes: Without the background.
        image_size: The (height, width) that its levels and anchors are chosen for.
    """
    settings = checked(DetectorSettings, config, "model")
    backbone, stages = _build_backbone(settings, image_size)
    neck = build_part("model.neck", settings.neck, Neck, inputs=stages)
    backbone.first_read = min(getattr(neck, "taken", [0]))
    loss = build_part("model.loss", settings.loss, Loss)  # type: ignore[type-abstract]
    if settings.coder is not None:
        loss.offset_coder = build_part("model.coder", settings.coder, BoxCoder)  # type: ignore[type-abstract]
    if settings.assigner is not None:
        loss.anchor_assigner = build_part("model.assigner", settings.assigner, Assigner)  # type: ignore[type-abstract]
    with config_section("model.anchors"):
        strides = [level.stride for level in neck.levels]
        shapes = settings.anchors.shapes(len(strides), image_size, strides)
    counts, logits = [len(cell) for cell in shapes], loss.initial_logits(num_classes)
    shape = HeadShape(neck.levels, stages[-1], counts, logits, settings.predictor_gain)
    head = build_part("model.head", settings.head, Head, shape=shape)
    detector = Detector(backbone, neck, head, loss, shapes, build_postprocess(settings.postprocess))
    detector.anchor_layout = settings.anchors.layout
    return detector.to(memory_format=torch.channels_last)


def build_classifier(config: Mapping[str, Any], num_classes: int, image_size: Size) -> Classifier:
    """Builds a classifier with random weights. The arguments are `build_detector`'s."""
    settings = checked(ModelSettings, config, "model")
    backbone, stages = _build_backbone(settings, image_size)
    given = {"channels": stages[-1].channels, "num_classes": num_classes}
    head = build_part("model.head", settings.head, ClassifierHead, **given)
    return Classifier(backbone, head).to(memory_format=torch.channels_last)


def build_postprocess(config: Mapping[str, Any] | Postprocess) -> Postprocess:
    """The part that `model.postprocess` describes. Without a `_target_` it is NMS by class."""
    if isinstance(config, Postprocess):
        return config
    default = {"_target_": "fusedet.detection.Postprocess"}
    return build_part("model.postprocess", {**default, **config}, Postprocess)


def _build_backbone(settings: ModelSettings, size: Size) -> tuple[BaseBackbone, list[FeatureMap]]:
    key, config = "model.backbone", dict(settings.backbone)
    with config_section(key):
        takes = inspect.signature(find_class(config.get("_target_"), BaseBackbone)).parameters
        general = [name for name in _Freezing.model_fields if name in config and name not in takes]
        freezing = _Freezing(**{name: config.pop(name) for name in general})
        given = {"image_size": size} if "image_size" in takes else {}
        backbone = build_part(key, config, BaseBackbone, **given)
        backbone.use_record(settings.weights)
        if freezing.frozen_stages:
            backbone.freeze_stages(freezing.frozen_stages, size)
        if freezing.frozen_norms:
            backbone.freeze_norms()
        return backbone, backbone.feature_maps(size)


def parameter_count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def takes_size(model: torch.nn.Module, size: Size) -> bool:
    """Whether a model that was built for another image size runs at `size`."""
    training = model.training
    batch = getattr(getattr(model, "backbone", None), "trial_batch_size", 1)
    try:
        with ops.backend("reference"), torch.no_grad():
            model.eval()(torch.zeros(batch, 3, *size))
    except (RuntimeError, ValueError, AssertionError):  # from PyTorch's layers, ours and timm's
        return False
    finally:
        model.train(training)
    return True


def restore_model(stored: Checkpoint, config: Mapping[str, Any], size: Size) -> nn.Module:
    """The checkpoint's model under `config`, for images of `size`, in evaluation mode."""
    # The layers and the anchors' shapes are those of the size that it was trained at.
    with torch.random.fork_rng(devices=[]):  # Building draws weights from the caller's generator.
        model = build_model(config, stored.classes, stored.image_size)
    stored.load_into(model)
    if size != stored.image_size and not takes_size(model, size):
        raise UserError(
            f"data.image_size={list(size)} is too small for the layers of a model that was "
            f"trained at {list(stored.image_size)}, or its backbone takes no other size. Change it."
        )
    log.info("Model: %s from %s, at %dx%d px.", config["name"], stored.path, *size)
    warn_if_non_commercial(stored.path, config.get("weights", {}).get("licence"))
    return model.eval()


def add_views(model: nn.Module, stored: Checkpoint, size: Size) -> None:
    """Turns on test-time augmentation, with a smaller and a larger view of images of `size`."""
    if not isinstance(model, Detector):
        raise UserError(f"tta needs a detector's checkpoint, and {stored.path} is none. Remove it.")
    # Without flips in training, a mirrored object may be of another class.
    mirrored = stored.config["data"].get("augment", {}).get("flip") != 0
    scales = [scale if takes_size(model, View(scale).size(size)) else 1 for scale in _VIEW_SCALES]
    model.views = list(dict.fromkeys([View(), *(View(scale, mirrored) for scale in scales)]))
    sizes = ("{}x{}".format(*view.size(size)) + " mirrored" * view.mirrored for view in model.views)
    log.info("Views: %s.", ", ".join(sizes))
