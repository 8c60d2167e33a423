"""Starting a model from ImageNet weights or from another run's checkpoint."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from fusedet.errors import UserError
from fusedet.models.build import task_of
from fusedet.models.classifier import Classifier
from fusedet.models.detector import Detector
from fusedet.models.weights import files
from fusedet.models.weights.predictors import PREDICTORS, for_classes
from fusedet.models.weights.record import WeightsRecord

log = logging.getLogger(__name__)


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
        source: A hub name, a file in torchvision's or timm's keys, a checkpoint or a run's folder.
            True stands for the backbone's `imagenet_weights`, and False loads nothing.
        classes: The model's. Of a checkpoint's predictors, the boxes' are kept, with the
            anchors that were fitted for them, and each class's by its name.
        partial: Whether stages that do not fit may start at random, instead of raising.
        stated: What overrides the source's own licence, mean and deviation.
    """
    if source is False or source is None:
        log.info("Weights: random.")
        _warn_if_frozen(model, model.state_dict())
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
        record = (stated or WeightsRecord()).over(record).model_copy(update={"source": source})
        _load_parts(model, weights, record, task, partial)
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from error
    model.backbone.use_record(record)
    return model.backbone.weights_record


def _load_parts(
    model: Detector | Classifier,
    weights: dict[str, Tensor],
    record: WeightsRecord,
    task: str | None,
    partial: bool,
) -> None:
    # ImageNet weights have no neck or head, and nobody expects them to.
    parts = {n: own for n, own in _parts(model).items() if task or n.startswith("backbone.")}
    fitting = [
        name
        for name, own in parts.items()
        if all(key in weights and weights[key].shape == tensor.shape for key, tensor in own.items())
    ]
    if not any(name.startswith("backbone.") for name in fitting):
        raise UserError(
            f"{record.source} does not fit the backbone in its stem or any stage. "
            "Use weights of the same architecture."
        )
    taken = {key: weights[key] for name in fitting for key in parts[name]}
    stages = tuple(f"{name}." for name in fitting if name.startswith("backbone."))
    offered = {_block_of(key) for key in weights if key.startswith(stages) and not _is_count(key)}
    surplus = sorted(offered - {_block_of(key) for key in taken} - {""})
    fresh = [name for name in parts if name not in fitting]
    wanted = [name for name in fresh if task == model.task or name.startswith("backbone.")]
    misfits = [name for name in wanted if not _is_expected_gap(model, name, weights, fitting)]
    if (misfits or surplus) and not partial:
        raise UserError(
            f"{record.source} fits only in part: {', '.join(misfits + surplus)} differ. Use "
            "weights of the same architecture, or take what fits with model.partial_weights=true."
        )
    model.load_state_dict(taken, strict=False)
    log.info("Weights: %s (licence: %s).", record.source, record.licence or "not stated")
    if surplus:
        log.warning("  Its stages are deeper than the model's. Left out: %s.", ", ".join(surplus))
    if fresh:
        log.warning("  It has nothing that fits %s, which start at random.", ", ".join(fresh))
        _warn_if_frozen(model, [key for name in fresh for key in parts[name]])


def _is_expected_gap(
    model: Detector | Classifier, part: str, weights: Mapping[str, Tensor], fitting: Sequence[str]
) -> bool:
    """Predictors for other classes, a larger image's further levels, or a stage without weights."""
    if part.startswith("backbone."):
        return part.removeprefix("backbone.") in model.backbone.never_pretrained
    absent = not any(key.startswith(f"{part}.") for key in weights)
    return absent and (part.startswith(PREDICTORS) or f"{part.rpartition('.')[0]}.0" in fitting)


def _warn_if_frozen(model: nn.Module, random_keys: Iterable[str]) -> None:
    frozen = {key for key, parameter in model.named_parameters() if not parameter.requires_grad}
    if frozen.intersection(random_keys):
        log.warning("  Some frozen layers will stay random. Freeze less, or use other weights.")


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
        owner, child, *rest = key.split(".")
        if owner == "backbone":
            child = model.backbone.part_of(key.removeprefix("backbone."))
        # Necks and heads go level by level, since another image size has other levels.
        elif isinstance(getattr(getattr(model, owner), child), nn.ModuleList):
            child += f".{rest[0]}"
        if not _is_count(key):
            parts.setdefault(f"{owner}.{child}", {})[key] = tensor
    return parts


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
    content = files.read_tensor_file(files.locate_weights(source))
    if isinstance(content, Mapping) and files.CHECKPOINT_SECTION in content:
        section = content[files.CHECKPOINT_SECTION]
        config, stored = section["config"]["model"], files.checkpoint_weights(content)
        weights = for_classes(model, stored, list(section.get("classes", ())), list(classes))
        if isinstance(model, Detector) and any(key.startswith(PREDICTORS) for key in weights):
            _take_anchors(model, config.get("anchors", {}).get("fitted") or ())
        return weights, WeightsRecord(**config.get("weights", {})), task_of(config)
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}. It must be a state_dict.")
    tensors = {
        str(k).removeprefix("module."): t for k, t in content.items() if isinstance(t, Tensor)
    }
    weights = {f"backbone.{k}": t for k, t in model.backbone.convert_weights(tensors).items()}
    return weights, files.hub_record(source) if files.is_hub_name(source) else WeightsRecord(), None
