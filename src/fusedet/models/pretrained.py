"""Starting a backbone from ImageNet weights."""

import logging
from collections.abc import Mapping

from torch import Tensor

from fusedet.errors import UserError
from fusedet.models.backbone import Backbone
from fusedet.models.weight_files import locate_weights, read_tensor_file

log = logging.getLogger(__name__)


def load_pretrained(backbone: Backbone, source: object) -> None:
    """Loads weights in torchvision's or timm's keys.

    `source` is a hub name, a path, True for the backbone's own `imagenet_weights`, or False.
    """
    if source is False or source is None:
        log.info("Weights: random.")
        return
    if source is True:
        source = backbone.imagenet_weights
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
        weights = _state_dict(source)
    except UserError as error:
        raise UserError(f"model.pretrained: {error}") from error
    own = {k: v for k, v in backbone.state_dict().items() if not k.endswith("num_batches_tracked")}
    for key, tensor in own.items():
        if key not in weights or weights[key].shape != tensor.shape:
            found = list(weights[key].shape) if key in weights else "no such key"
            raise UserError(
                f"model.pretrained: {source} does not fit the backbone, whose {key} has shape "
                f"{list(tensor.shape)} (there: {found}). Use weights of the same architecture."
            )
    backbone.load_state_dict({key: weights[key] for key in own}, strict=False)
    log.info("Weights: %s.", source)


def _state_dict(source: str) -> dict[str, Tensor]:
    content = read_tensor_file(locate_weights(source))
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}. It must be a state_dict.")
    return {
        str(key).removeprefix("module."): value
        for key, value in content.items()
        if isinstance(value, Tensor)
    }
