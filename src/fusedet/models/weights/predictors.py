"""Carrying a trained model's predictors over to other classes, by name."""

import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fusedet.detection.head_maps import BOX_OFFSETS
from fusedet.models.classifier import Classifier
from fusedet.models.detector import Detector

log = logging.getLogger(__name__)

PREDICTORS = "head.predictors"

# What new classes score together at most, so that the others' scores and ranks stay.
_NEW_SCORE = 0.01
_MAX_NAMED = 10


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
    offsets, logits, counts, kind = 0, len(new), {1}, nn.Conv2d if detects else nn.Linear
    if isinstance(model, Detector):
        offsets, logits = BOX_OFFSETS, len(model.loss.initial_logits(len(new)))
        counts = {len(cell) for cell in model.anchor_shapes}
    for name, layer in model.named_modules():
        keys = f"{name}.weight", f"{name}.bias"
        if not (name.startswith(PREDICTORS) and isinstance(layer, kind) and {*keys} <= {*weights}):
            continue
        weight, bias = (weights[key] for key in keys)
        shape = model.get_parameter(keys[0]).shape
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
