"""From a config and its data to a task with its model."""

import copy
import logging
import math
from collections.abc import Collection
from typing import Any

import torch

from fusedet.config.schema import RunConfig
from fusedet.data import DetectionData
from fusedet.data.loading.batches import Samples, collate
from fusedet.data.loading.render import render
from fusedet.data.loading.transfer import to_device
from fusedet.data.survey import sample_boxes
from fusedet.deploy.tiling import check_tiling
from fusedet.detection.anchors import fit_shapes
from fusedet.detection.structures import Size
from fusedet.errors import UserError
from fusedet.models import Classifier, Detector, load_pretrained
from fusedet.models.build import ModelSettings, build_model, parameter_count, takes_size, task_of
from fusedet.models.factoring import fit_to_dense, unfitted
from fusedet.models.pretrained import started_at_random
from fusedet.ops.switch import failed_operators, may_fall_back
from fusedet.reports.anchor_coverage import report_poor_fits
from fusedet.settings import with_overrides
from fusedet.training.distillation import load_teacher
from fusedet.training.task import TASKS, Task

log = logging.getLogger(__name__)

_FITTED_PIXELS = 24 * 288**2
_FREEZING = ("frozen_stages", "frozen_norms")


def fit_anchors(model: Detector, config: dict[str, Any], boxes: torch.Tensor) -> dict[str, Any]:
    """Fits the anchors to corner boxes if `anchors.fit` is set, and returns the updated config."""
    anchors = config.get("anchors", {})
    if not anchors.get("fit") or anchors.get("fitted") is not None:
        return config
    # Fitting keeps the number of shapes, so the head stays as it is.
    model.anchor_shapes = fit_shapes(model.anchor_shapes, boxes[:, 2:] - boxes[:, :2])
    return _with_anchors(config, model)


def _with_anchors(config: dict[str, Any], model: Detector) -> dict[str, Any]:
    fitted = [[list(shape) for shape in cell] for cell in model.anchor_shapes]
    return with_overrides(config, {"anchors.fitted": fitted})


def new_model(
    config: RunConfig, data: DetectionData, resuming: bool = False, auto: Collection[str] = ()
) -> tuple[Detector | Classifier, dict[str, Any], dict[str, Any]]:
    """Builds the model that a run starts from.

    It also gives the model's config with the fitted anchors and the weights' record, and what
    metrics.json says about the anchors. A run that is `resuming` loads no pretrained weights.
    If `auto` has the keys that freeze layers, no layer that starts at random is frozen.
    """
    model_config, size = config.model, config.data.image_size
    torch.manual_seed(config.seed)
    model = build_model(model_config, data.classes, size)
    parameters = parameter_count(model)
    log.info(
        "Model: %s, %.1f M parameters, at %dx%d px.", model_config["name"], parameters / 1e6, *size
    )
    if isinstance(model, Classifier) and config.data.augment.mosaic:
        raise UserError("A classifier has one label per image. Set data.augment.mosaic=0.")
    check_tiling(model, config.data.framing, "data.tile")
    if not resuming:
        model_config = _load_weights(model, model_config, data.classes)
        _fit_factored(model, config, data)
        model, model_config = _thawed(model, model_config, data.classes, size, auto)
    facts = {}
    if isinstance(model, Detector):
        boxes = sample_boxes(data.splits["train"], config.data.framing)
        model_config = fit_anchors(model, model_config, boxes)
        facts["poorly_fitted_boxes"] = report_poor_fits(model, boxes, size)
    # Only now, since a model keeps the anchors of each size that it has run at.
    if (patch := config.data.training_size) != size:
        if not takes_size(model, patch):
            raise UserError(
                f"data.augment.patch gives {patch[0]}x{patch[1]} px, too few for the neck's last "
                "layers, or its backbone takes one size only. Raise it, or lower "
                "model.neck.max_levels."
            )
        log.info("  It trains on patches of %dx%d px.", *patch)
    return model, model_config, facts


def _load_weights(
    model: Detector | Classifier, config: dict[str, Any], classes: list[str]
) -> dict[str, Any]:
    """Loads the pretrained weights, and returns the config with their record and their anchors."""
    settings = ModelSettings(**{k: v for k, v in config.items() if k in ModelSettings.model_fields})
    built = model.anchor_shapes if isinstance(model, Detector) else []
    asked = (settings.pretrained, classes, settings.partial_weights, settings.weights)
    config = config | {"weights": load_pretrained(model, *asked).model_dump(mode="json")}
    if isinstance(model, Detector) and model.anchor_shapes is not built:
        if config.get("anchors", {}).get("fitted") is None:
            return _with_anchors(config, model)
        model.anchor_shapes = built  # The user has stated them.
    return config


def _fit_factored(model: Detector | Classifier, config: RunConfig, data: DetectionData) -> None:
    """Fits depthwise stages that were derived from dense weights, on some training images."""
    if not (convolutions := unfitted(model)):
        return
    records, size = data.splits["train"], config.data.training_size
    samples = Samples(records, config.data.framing, config.data.augment, config.seed)
    count = math.ceil(_FITTED_PIXELS / math.prod(size))
    keys = [(draw, draw * len(samples) // count) for draw in range(count)]
    log.info("  Its depthwise stages are fitted to the dense ones on %d views.", count)
    with model.backbone.probing():
        images = render(collate([samples[key] for key in keys]).sources, size)
        fit_to_dense(convolutions, lambda: model.backbone.renormalized_forward(images))


def _thawed(
    model: Detector | Classifier,
    config: dict[str, Any],
    classes: list[str],
    size: Size,
    auto: Collection[str],
) -> tuple[Detector | Classifier, dict[str, Any]]:
    """The model and its config, with as few stages frozen as leaves no random weight frozen."""
    while any(
        started_at_random(model, n) for n, p in model.named_parameters() if not p.requires_grad
    ):
        backbone = config["backbone"]
        names = [name for name in _FREEZING if f"model.backbone.{name}" in auto and backbone[name]]
        if not names:
            log.warning("  Some frozen layers will stay random. Freeze less, or use other weights.")
            break
        less = False if backbone[names[0]] is True else backbone[names[0]] - 1
        log.info("  Random weights are not frozen: model.backbone.%s=%s.", names[0], less)
        config, frozen = with_overrides(config, {f"backbone.{names[0]}": less}), model
        with torch.random.fork_rng(devices=[]):
            model = build_model(config, classes, size)
        model.load_state_dict(frozen.state_dict())
    return model, config


def check_student(model: torch.nn.Module) -> None:
    if not isinstance(model, Detector):
        raise UserError("teacher is for detectors, but this model is a classifier. Remove it.")


def make_task(
    config: RunConfig, data: DetectionData, model: torch.nn.Module, capture: bool
) -> Task:
    """The Lightning module that trains `model` as the config says."""
    teacher = None
    if config.teacher is not None:
        check_student(model)
        sizes = (config.data.training_size, config.data.image_size)
        teacher = load_teacher(config.teacher, data.classes, sizes, config.teacher_share)
    settings = (config.data, config.optim, config.seed, capture, teacher)
    return TASKS[task_of(config.model)](model, data, *settings)


def check_operators(task: Task, samples: Samples, device: torch.device) -> None:
    """Under ops=fused, stops now if a step or a validation would meet a failed operator."""
    if may_fall_back() or not failed_operators(device):
        return
    model = copy.deepcopy(task.model).to(device)
    batch = to_device(collate([samples[0, 0]] * 2), device)
    if task.teacher is not None:
        task.teacher.to(device)
    task.losses_of(model, batch)
    with torch.no_grad():
        task.evaluator.infer(model.eval(), task.images_of(batch))
