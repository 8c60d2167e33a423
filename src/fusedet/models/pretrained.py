"""Starting a model from pretrained weights or from another run's checkpoint."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fusedet.checkpoints.reader import checkpoint_from, is_checkpoint, read_tensor_file
from fusedet.detection.structures import BOX_OFFSETS
from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.models.classifier import Classifier
from fusedet.models.detector import Detector
from fusedet.models.torchvision_weights import DETECTORS, TorchvisionDetector
from fusedet.models.twin_heads import TwinPredictor
from fusedet.models.weights import (
    WeightsRecord,
    hub_record,
    is_hub_name,
    locate_weights,
    warn_if_non_commercial,
)

log = logging.getLogger(__name__)

PREDICTORS = "head.predictors"

# What new classes score together at most, so that the others' scores and ranks stay.
_NEW_SCORE = 0.01
_MAX_NAMED = 10


def load_pretrained(
    model: Detector | Classifier,
    source: object,
    classes: Sequence[str] = (),
    partial: bool = False,
    stated: WeightsRecord | None = None,
) -> WeightsRecord:
    """Loads pretrained weights and their normalisation into a model, and returns their record.

    Args:
        model: The model to change.
        source: A hub name, a file, a checkpoint or a run's folder. A file has a backbone in
            torchvision's or timm's keys, any parts under the model's own, or one of torchvision's
            COCO detectors, which also go by their weights' names. True stands for the backbone's
            `imagenet_weights`, and False loads nothing.
        classes: The model's. Of a checkpoint's predictors, the boxes' are kept, with the
            anchors that were fitted for them, and each class's by its name.
        partial: Whether stages that do not fit may start at random, instead of raising.
        stated: What overrides the source's own licence, mean and deviation.
    """
    if source is False or source is None:
        log.info("Weights: random.")
        model.backbone.use_record(model.backbone.weights_record.model_copy(update={"parts": ()}))
        return model.backbone.weights_record
    if source is True and (source := model.backbone.imagenet_weights) is None:
        raise UserError(
            "model.pretrained=true, but this backbone names no ImageNet weights. "
            "Give a hub name or a file, or set model.pretrained=false."
        )
    if not isinstance(source, str):
        raise UserError(
            f"model.pretrained={source!r}: it must be true, false, a hub name or a file."
        )
    try:
        weights, record, task = _read_weights(model, source, classes)
        inherited = record.parts
        record = (stated or WeightsRecord()).over(record).model_copy(update={"source": source})
        loaded = _load_parts(model, weights, record, task, partial)
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from error
    if inherited is not None:  # What a run has learned by itself goes on learning at the full rate.
        loaded = [part for part in loaded if _is_within(part, ["backbone", *inherited])]
    model.backbone.use_record(record.model_copy(update={"parts": _shortened(model, loaded)}))
    return model.backbone.weights_record


def started_at_random(model: Detector | Classifier, parameter: str) -> bool:
    """Whether the parameter of this name had no pretrained weights."""
    return not _is_within(_part_of(model, parameter), model.backbone.weights_record.parts or ())


def _is_within(part: str, parts: Collection[str]) -> bool:
    return f"{part}.".startswith(tuple(f"{outer}." for outer in parts))


def _shortened(model: Detector | Classifier, parts: Sequence[str]) -> tuple[str, ...]:
    """The parts, with "backbone" in place of all of its stages, and so on."""
    lacking = {part.partition(".")[0] for part in _parts(model) if part not in parts}
    owners = (part.partition(".")[0] for part in parts)
    return tuple(
        dict.fromkeys(p if o in lacking else o for p, o in zip(parts, owners, strict=True))
    )


def _load_parts(
    model: Detector | Classifier,
    weights: dict[str, Tensor],
    record: WeightsRecord,
    task: str | None,
    partial: bool,
) -> list[str]:
    """Loads the parts that fit, and returns their names."""
    # ImageNet weights have no neck or head, and nobody expects them to.
    owners = {key.partition(".")[0] for key in weights} or {"backbone"}
    parts = {n: own for n, own in _parts(model).items() if task or _is_within(n, owners)}
    fitting = [
        name
        for name, own in parts.items()
        if all(key in weights and weights[key].shape == tensor.shape for key, tensor in own.items())
    ]
    if "backbone" in owners and not any(name.startswith("backbone.") for name in fitting):
        raise UserError(
            f"{record.source} does not fit the backbone in its stem or any stage. "
            "Use weights of the same architecture."
        )
    taken = {key: weights[key] for name in fitting for key in parts[name]}
    stages = tuple(f"{name}." for name in fitting if name.startswith("backbone."))
    offered = {_block_of(key) for key in weights if key.startswith(stages) and not _is_count(key)}
    surplus = sorted(offered - {_block_of(key) for key in taken} - {""})
    fresh = [name for name in parts if name not in fitting]
    wanted = [name for name in fresh if task in (None, model.task) or name.startswith("backbone.")]
    misfits = [name for name in wanted if not _is_expected_gap(model, name, weights, fitting)]
    if (misfits or surplus) and not partial:
        raise UserError(
            f"{record.source} fits only in part: {', '.join(misfits + surplus)} differ. Use "
            "weights of the same architecture, or take what fits with model.partial_weights=true."
        )
    model.load_state_dict(taken, strict=False)
    log.info("Weights: %s (licence: %s).", record.source, record.licence or "not stated")
    warn_if_non_commercial(record.source, record.licence)
    if surplus:
        log.warning("  Its stages are deeper than the model's. Left out: %s.", ", ".join(surplus))
    if fresh:
        log.warning("  It has nothing that fits %s, which start at random.", ", ".join(fresh))
    return fitting


def _is_expected_gap(
    model: Detector | Classifier, part: str, weights: Mapping[str, Tensor], fitting: Sequence[str]
) -> bool:
    """Predictors for other classes, a larger image's further levels, or a stage without weights."""
    if part.startswith("backbone."):
        return part.removeprefix("backbone.") in model.backbone.never_pretrained
    absent = not any(key.startswith(f"{part}.") for key in weights)
    return absent and (part.startswith(PREDICTORS) or f"{part.rpartition('.')[0]}.0" in fitting)


def _block_of(key: str) -> str:
    """A key up to its last index, which timm writes after a dot or an underscore."""
    numbered = re.match(r".*\.\d+(?=\.)", key.replace("_", "."))
    return numbered[0] if numbered else ""


def _is_count(key: str) -> bool:
    return key.endswith("num_batches_tracked")  # which not every file has


def _parts(model: Detector | Classifier) -> dict[str, dict[str, Tensor]]:
    """The tensors that load together or not at all: the stem's, a stage's, and so on."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in model.state_dict().items():
        if not _is_count(key):
            parts.setdefault(_part_of(model, key), {})[key] = tensor
    return parts


def _part_of(model: Detector | Classifier, key: str) -> str:
    owner, child, *rest = key.split(".")
    if owner == "backbone":
        child = model.backbone.part_of(key.removeprefix("backbone."))
    # Necks and heads go level by level, since another image size has other levels.
    elif isinstance(getattr(getattr(model, owner), child), nn.ModuleList):
        child += f".{rest[0]}"
    return f"{owner}.{child}"


def _take_anchors(model: Detector, fitted: Sequence[Sequence[Sequence[float]]]) -> None:
    """Offsets mean something only beside the anchors that they were learned for."""
    shapes = list(model.anchor_shapes)
    for level, cell in enumerate(fitted[: len(shapes)]):
        if len(cell) != len(shapes[level]):
            log.warning("  Its predictors learned fitted anchors, and have to adapt to this run's.")
            return
        shapes[level] = [(width, height) for width, height in cell]
    if fitted:
        log.info("Anchors: those that were fitted for the weights.")
        model.anchor_shapes = shapes


def _read_weights(
    model: Detector | Classifier, source: str, classes: Sequence[str]
) -> tuple[dict[str, Tensor], WeightsRecord, str | None]:
    """The source's tensors under the model's keys, its record, and a checkpoint's task."""
    if detector := DETECTORS.get(source):
        weights = _from_torchvision(model, detector, detector.state_dict(), classes)
        return weights, detector.record(source), None
    content = read_tensor_file(path := locate_weights(source))
    if is_checkpoint(content):
        run = checkpoint_from(path, content)
        config, weights = (
            run.config["model"],
            for_classes(model, run.weights, run.classes, [*classes]),
        )
        if isinstance(model, Detector) and any(key.startswith(PREDICTORS) for key in weights):
            _take_anchors(model, config.get("anchors", {}).get("fitted") or ())
        record = WeightsRecord(**config.get("weights", {})).over(WeightsRecord(parts=()))
        return weights, record, task_of(config)
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}. It must be a state_dict.")
    tensors = {
        str(k).removeprefix("module."): t for k, t in content.items() if isinstance(t, Tensor)
    }
    if detector := next((d for d in DETECTORS.values() if d.marker in tensors), None):
        return _from_torchvision(model, detector, tensors, classes), detector.record(source), None
    if model.state_dict().keys().isdisjoint(tensors):  # The file has another library's keys.
        tensors = {
            f"{name}.{key}": tensor
            for name, part in model.named_children()
            if hasattr(part, "convert_weights")
            for key, tensor in cast(Any, part).convert_weights(tensors).items()
        }
    return tensors, hub_record(source) if is_hub_name(source) else WeightsRecord(), None


def _from_torchvision(
    model: Detector | Classifier,
    detector: TorchvisionDetector,
    state: Mapping[str, Tensor],
    classes: Sequence[str],
) -> dict[str, Tensor]:
    """The detector's backbone, then its neck and its head as far as the model has the same."""
    tensors, known = detector.converted(state)
    owners = ["backbone"]
    if isinstance(model, Detector) and isinstance(model.neck, detector.neck):
        owners += ["neck", "head"] if isinstance(model.head, detector.head) else ["neck"]
    tensors = {key: tensor for key, tensor in tensors.items() if _is_within(key, owners)}
    if "head" not in owners:
        log.info("The model has other parts, so it takes only the %s.", " and the ".join(owners))
        return tensors
    return for_classes(model, tensors, [*known], [*classes])


def for_classes(
    model: Detector | Classifier,
    weights: Mapping[str, Tensor],
    old: Sequence[str],
    new: Sequence[str],
) -> dict[str, Tensor]:
    """A checkpoint's `weights`, with the predictors for its classes made into those for `new`.

    Predictors whose layout is unknown, or that have other anchors, are left out.
    """
    result = {k: t for k, t in weights.items() if old == new or not k.startswith(PREDICTORS)}
    if not new:
        return result
    detects = isinstance(model, Detector)
    logits, counts, kind = len(new), {1}, nn.Conv2d if detects else nn.Linear
    if isinstance(model, Detector):
        logits = len(model.loss.initial_logits(len(new)))
        counts = {len(cell) for cell in model.anchor_shapes}
    twins = [module for module in model.modules() if isinstance(module, TwinPredictor)]
    for name, layer in model.named_modules():
        keys = f"{name}.weight", f"{name}.bias"
        if not (name.startswith(PREDICTORS) and isinstance(layer, kind) and {*keys} <= {*weights}):
            continue
        weight, bias = (weights[key] for key in keys)
        shape = model.get_parameter(keys[0]).shape
        if any(layer is twin.offsets for twin in twins):  # It is the same for any classes.
            result |= {key: weights[key] for key in keys if weight.shape == shape}
            continue
        offsets = BOX_OFFSETS if detects and all(layer is not t.logits for t in twins) else 0
        anchors, rest = divmod(shape[0], offsets + logits)
        if rest or anchors not in counts or len(bias) % anchors or weight.shape[1:] != shape[1:]:
            continue
        # [anchors, offsets and logits, inputs and bias]
        rows = torch.cat((weight.flatten(1), bias[:, None]), 1).unflatten(0, (anchors, -1))
        backgrounds = rows.shape[1] - offsets - len(old), logits - len(new)
        unchanged = old == new and weight.shape == shape
        if unchanged or not {*backgrounds} <= {0, detects} or not (detects or {*old} & {*new}):
            continue
        own = _class_rows(rows[:, offsets:], old, new, backgrounds[1] == 1, detects)
        rows = torch.cat((rows[:, :offsets], own), 1).flatten(0, 1)
        result |= {keys[0]: rows[:, :-1].reshape(shape), keys[1]: rows[:, -1]}
    if old != new and any(key.startswith(PREDICTORS) for key in result):
        kept, added = [n for n in new if n in old], [n for n in new if n not in old]
        groups = {"kept": kept, "new": added, "dropped": [n for n in old if n not in new]}
        log.info("Classes %s.", "; ".join(f"{k}: {_brief(v)}" for k, v in groups.items() if v))
    return result


def _class_rows(
    rows: Tensor, old: Sequence[str], new: Sequence[str], with_background: bool, detects: bool
) -> Tensor:
    """From rows [anchors, logits, inputs and bias] for `old` to those for `new`.

    A softmax's background comes first. Sigmoids behave as if each had one of zeros.
    """
    had_background = rows.shape[1] > len(old)
    background = rows[:, 0] if had_background else torch.zeros_like(rows[:, 0])
    known = dict(zip(old, rows[:, int(had_background) :].unbind(1), strict=True))
    kept = [known[name] for name in new if name in known]
    # A new class lies a fixed way below a logit that never exceeds the largest, in any image.
    low = background.clone() if detects else torch.stack(kept).mean(0)
    low[:, -1] += math.log(_NEW_SCORE / max(1, len(new) - len(kept)))
    own = torch.stack([known.get(name, low) for name in new], 1)
    if with_background:
        return torch.cat((background[:, None], own), 1)
    return own - background[:, None]


def _brief(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
