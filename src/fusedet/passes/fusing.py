"""`fusedet.fuse`"""

import copy
import warnings
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from fusedet.passes import folding
from fusedet.passes.forward import FusedForward
from fusedet.passes.notes import Note, Report
from fusedet.passes.pipeline import rewritten
from fusedet.passes.rewrite import Rewrite
from fusedet.passes.spellings import layer_kind
from fusedet.passes.tracing import (
    UntraceableError,
    has_foreign_forward,
    has_optional_arguments,
    is_layer,
    trace,
    usual_call,
)

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, inference: bool = False) -> Model:
    """Makes `model` run on the fused operators, in place as `model.to()` works, and returns it.

    Its class, attributes, parameters and `state_dict` stay. With `inference` it returns a copy
    whose norms are folded into their convolutions, so call `model.eval()` first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes an nn.Module, got {type(model).__name__}")
    if inference:
        if model.training:
            warnings.warn(
                "fuse(inference=True) leaves norms and dropout that are in training mode. "
                "Call model.eval() first.",
                stacklevel=2,
            )
        model = copy.deepcopy(model)
        shared = folding.shared_tensors(model)
        for _, module, region in _regions(model, inference=None):
            if isinstance(region, Rewrite):
                folding.store_folded_filters(region, shared, has_optional_arguments(module))
    for module in model.modules():
        if _can_gain(module):
            module.forward = FusedForward(module, inference or _is_for_inference(module))
    return model


def report(model: nn.Module) -> Report:
    """What `fuse` does with the model in its present mode, when it is called with tensors alone."""
    result = Report()
    for path, _, region in _regions(model, _is_for_inference(model)):
        notes = region.report if isinstance(region, Rewrite) else Report(left=[region])
        for own, found in ((result.fused, notes.fused), (result.left, notes.left)):
            own += [n._replace(place=".".join(filter(None, (path, n.place)))) for n in found]
    return result


def _regions(
    module: nn.Module, inference: bool | None, path: str = ""
) -> Iterator[tuple[str, nn.Module, Rewrite | Note]]:
    """The largest modules that can be traced, and a note on each above them that cannot.

    Their graphs are rewritten, unless `inference` is None.
    """
    inner = dict(module.named_children())
    if has_foreign_forward(module):
        yield path, module, Note("", "its forward", "it has been replaced")
    elif _can_gain(module):
        call = usual_call(module)
        try:
            if inference is None:
                region = Rewrite(module, trace(module, call))
            else:
                region = rewritten(module, call, inference)
        except UntraceableError as error:
            yield path, module, Note("", "its forward", str(error))
        else:
            inner = region.called_whole()
            yield path, module, region
    for name, child in inner.items():
        yield from _regions(child, inference, f"{path}.{name}".lstrip("."))


def _can_gain(module: nn.Module) -> bool:
    if has_foreign_forward(module):
        return False
    return not is_layer(module) or layer_kind(module) in ("conv2d", "batch_norm")


def _is_for_inference(module: nn.Module) -> bool:
    forwards = (vars(inner).get("forward") for inner in module.modules())
    return any(isinstance(forward, FusedForward) and forward.inference for forward in forwards)
