"""Starting a model from ImageNet weights or from another run's checkpoint."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from fusedet.errors import UserError
from fusedet.models.classifier import Classifier
from fusedet.models.detector import Detector
from fusedet.models.weight_files import (
    CHECKPOINT_SECTION,
    checkpoint_weights,
    locate_weights,
    read_tensor_file,
)

log = logging.getLogger(__name__)

_PREDICTORS = "head.predictors"


def load_pretrained(
    model: Detector | Classifier, source: object, classes: Sequence[str] = ()
) -> None:
    """Loads each part whose tensors are all in `source`, and logs the parts that are not.

    `source` is a hub name, a path, True for the backbone's own `imagenet_weights`, or False. A file
    has torchvision's or timm's keys, or is a fusedet checkpoint, whose predictors are taken only
    if it was trained on `classes`.
    """
    if source is False or source is None:
        log.info("Weights: random.")
        _warn_if_frozen(model, model.state_dict())
        return
    if source is True:
        source = model.backbone.imagenet_weights
        if source is None:
            raise UserError(
                "model.pretrained=true, but this backbone names no ImageNet weights. "
                "Give a hub name or a file, or set model.pretrained=false."
            )
    if not isinstance(source, str):
        raise UserError(
            f"model.pretrained={source!r}: it must be true, false, a hub name or a file."
        )
    try:
        weights = _read_weights(source, classes)
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from error

    # ImageNet weights have no neck or head, and nobody expects them to.
    whole_model = any(not key.startswith("backbone.") for key in weights)
    parts = {
        name: own
        for name, own in _parts(model).items()
        if whole_model or name.startswith("backbone.")
    }
    fitting = [
        name
        for name, own in parts.items()
        if all(key in weights and weights[key].shape == tensor.shape for key, tensor in own.items())
    ]
    if not fitting:
        raise UserError(
            f"model.pretrained: {source} does not fit the backbone in its stem or any stage. "
            "Use weights of the same architecture."
        )
    model.load_state_dict(
        {key: weights[key] for name in fitting for key in parts[name]}, strict=False
    )
    log.info("Weights: %s.", source)
    own_blocks = {_block_of(key) for name in fitting for key in parts[name]}
    in_loaded_stages = (key for key in weights if key.startswith(tuple(f"{n}." for n in fitting)))
    blocks = {_block_of(key) for key in in_loaded_stages if key.startswith("backbone.")}
    if surplus := sorted(blocks - own_blocks):
        log.warning("  Its stages are deeper than the model's. Left out: %s.", ", ".join(surplus))
    if fresh := [name for name in parts if name not in fitting]:
        log.warning("  It has nothing that fits %s, which start at random.", ", ".join(fresh))
        _warn_if_frozen(model, [key for name in fresh for key in parts[name]])


def _warn_if_frozen(model: nn.Module, random_keys: Iterable[str]) -> None:
    frozen = {key for key, parameter in model.named_parameters() if not parameter.requires_grad}
    if frozen.intersection(random_keys):
        log.warning("  Some frozen layers will stay random. Freeze less, or use other weights.")


def _block_of(key: str) -> str:
    return ".".join(key.split(".")[:3])


def _parts(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """The tensors that load together or not at all: the stem's, a stage's, and so on."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in model.state_dict().items():
        if key.endswith("num_batches_tracked"):  # which not every file has
            continue
        if key.startswith(("backbone.conv1.", "backbone.bn1.")):
            name = "backbone.stem"
        else:  # Necks and heads go level by level, since another image size has other levels.
            owner, child, *rest = key.split(".")
            by_level = isinstance(getattr(getattr(model, owner), child), nn.ModuleList)
            name = f"{owner}.{child}.{rest[0]}" if by_level else f"{owner}.{child}"
        parts.setdefault(name, {})[key] = tensor
    return parts


def _read_weights(source: str, classes: Sequence[str]) -> dict[str, Tensor]:
    """The file's tensors, under the keys that they would have in a model."""
    content = read_tensor_file(locate_weights(source))
    if isinstance(content, Mapping) and CHECKPOINT_SECTION in content:
        section = content[CHECKPOINT_SECTION]
        same_classes = section.get("classes") == list(classes)
        if same_classes and section["config"]["model"].get("anchors", {}).get("fitted"):
            log.warning("  Its predictors learned fitted anchors, and have to adapt to this run's.")
        weights = checkpoint_weights(content).items()
        return {key: t for key, t in weights if same_classes or not key.startswith(_PREDICTORS)}
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}. It must be a state_dict.")
    return {
        f"backbone.{str(key).removeprefix('module.')}": value
        for key, value in content.items()
        if isinstance(value, Tensor)
    }
