"""`fuse` and `report`: applying the passes to a model, and listing what they do."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from torch import fx, nn

from fusedet.passes.canonical_ops import layer_kind
from fusedet.passes.fused_forward import FusedForward, keep_in_copies
from fusedet.passes.inference import shared_tensors, store_folded_filters
from fusedet.passes.pipeline import run_passes
from fusedet.passes.rewrite import Note, Report, Rewrite
from fusedet.passes.trace_guards import UntraceableError
from fusedet.passes.tracing import Call, default_call, has_foreign_forward, is_layer, trace

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, inference: bool = False) -> Model:
    """Make a model run on the fused operators, in place as `model.to()` works, and return it.

    Args:
        model: Any module. Its class, attributes, parameters and `state_dict` stay.
        inference: Return a copy instead, whose batch norms are folded into their convolutions.
            Call `model.eval()` first.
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
        model = _copy_of(model)
        shared = shared_tensors(model)
        for path, region in list(_regions(model, _as_written)):
            if isinstance(region, Rewrite):
                store_folded_filters(region, shared, is_whole_model=not path)
    for module in model.modules():
        if _is_fusable(module):
            module.forward = FusedForward(module, inference or _is_for_inference(module))
            if isinstance(module, fx.GraphModule):
                keep_in_copies(module)
    return model


def report(model: nn.Module) -> Report:
    """List what `fuse` fuses in a model, what it leaves, and why.

    Args:
        model: Fused or not. It is traced in its present mode, as if called with tensors alone.
    """
    result = Report()
    for path, region in _regions(model, partial(run_passes, inference=_is_for_inference(model))):
        notes = region.report if isinstance(region, Rewrite) else Report(left=[region])
        for own, found in ((result.fused, notes.fused), (result.left, notes.left)):
            own += [n._replace(place=".".join(filter(None, (path, n.place)))) for n in found]
    return result


def _copy_of(model: Model) -> Model:
    """Deep-copy a model with its train/eval modes, which a copied `GraphModule` would lose."""
    twin = copy.deepcopy(model).train(model.training)
    training = {path: module.training for path, module in model.named_modules()}
    for path, module in twin.named_modules():
        module.training = training.get(path, module.training)
    return twin


def _as_written(module: nn.Module, call: Call) -> Rewrite:
    return Rewrite(module, trace(module, call))


def _regions(
    module: nn.Module, graph_of: Callable[[nn.Module, Call], Rewrite], path: str = ""
) -> Iterator[tuple[str, Rewrite | Note]]:
    """Yield the largest traceable submodules, and a note for each ancestor that is untraceable."""
    inner = dict(module.named_children())
    if has_foreign_forward(module):
        yield path, Note("", "its forward", "it has been replaced")
    elif _is_fusable(module):
        try:
            region = graph_of(module, default_call(module))
        except UntraceableError as error:
            yield path, Note("", "its forward", str(error))
        else:
            inner = region.opaque_submodules()
            yield path, region
    for name, child in inner.items():
        yield from _regions(child, graph_of, f"{path}.{name}".lstrip("."))


def _is_fusable(module: nn.Module) -> bool:
    if has_foreign_forward(module):
        return False
    return not is_layer(module) or layer_kind(module) in ("conv2d", "batch_norm")


def _is_for_inference(module: nn.Module) -> bool:
    forwards = (vars(inner).get("forward") for inner in module.modules())
    return any(isinstance(forward, FusedForward) and forward.inference for forward in forwards)
