"""The passes of `fuse(inference=True)`: folding norms, merging biases and removing dropout."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fusedet.passes import torch_private
from fusedet.passes.alias_analysis import is_metadata_query
from fusedet.passes.canonical_ops import layer_kind
from fusedet.passes.patterns import why_conv_unsupported
from fusedet.passes.rewrite import OTHER_READER, Rewrite
from fusedet.passes.trace_guards import under_autocast
from fusedet.passes.tracing import has_optional_arguments

_VECTORS = ("running_mean", "running_var", "weight", "bias")
_GEOMETRY = ("stride", "padding", "dilation", "groups")


class FoldedNorm(nn.Identity):
    """An identity in place of a folded norm. It keeps `num_features` and `eps` readable."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: getattr(norm, name) for name in ("num_features", "eps")})
        self.eval()


def shared_tensors(model: nn.Module) -> set[int]:
    """The addresses of the parameters and buffers that the model holds in several places."""
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    counts = Counter(_address(tensor) for _, tensor in named)
    return {address for address, count in counts.items() if count > 1}


def store_folded_filters(rewrite: Rewrite, shared: set[int], is_whole_model: bool) -> None:
    """Fold norms into their convolutions in the modules themselves, so that later traces see it.

    A pair of layers becomes a convolution with a bias and a `FoldedNorm`. If the model's `forward`
    may still need the originals, the folded filter is stored beside them for `use_folded_filters`.
    """
    for node in rewrite.nodes("identity"):
        rewrite.bypass(node)
    replace_layers = is_whole_model and _shows_every_use(rewrite)
    for conv, norm in _conv_norm_pairs(rewrite):
        filter_ = rewrite.filter_of(conv)
        if filter_ is None or _address(filter_) in shared or _why_not_foldable(rewrite, conv, norm):
            continue
        conv_op, norm_op = rewrite.op(conv), rewrite.op(norm)
        mean, var, gain, shift = (rewrite.value(norm_op.args[name]) for name in _VECTORS)
        with torch.no_grad():
            own_bias = rewrite.value(conv_op.args["bias"])
            scale = (var.double() + norm_op.args["eps"]).rsqrt() * (1 if gain is None else gain)
            bias = ((0 if own_bias is None else own_bias.double()) - mean.double()) * scale
            bias = (bias if shift is None else bias + shift).to(filter_.dtype)
            folded = torch.empty_like(filter_).copy_(filter_ * scale.view(-1, 1, 1, 1))
        alone = _address(mean) not in shared and _uses(rewrite, str(norm.target)) == 1
        if conv_op.module and norm_op.module and alone and replace_layers:
            conv_op.module.weight = nn.Parameter(folded, filter_.requires_grad)
            conv_op.module.bias = nn.Parameter(bias, filter_.requires_grad)
            rewrite.root.set_submodule(str(norm.target), FoldedNorm(norm_op.module))
        else:
            path, name = _home_of(rewrite, conv, "weight")
            owner = rewrite.root.get_submodule(path)
            owner.register_buffer(f"{name}_folded", folded)
            owner.register_buffer(f"{name}_folded_bias", bias)
            setattr(owner, f"{name}_folded_with", _norm_identity(rewrite, norm))


def use_folded_filters(rewrite: Rewrite) -> None:
    """Replace each convolution and norm with the folded filter that is stored for them."""
    for conv, norm in _conv_norm_pairs(rewrite):
        if reason := _why_not_foldable(rewrite, conv, norm):
            rewrite.note(norm, "folding", reason)
            continue
        owner, name = _home_of(rewrite, conv, "weight")
        folded_with = getattr(rewrite.root.get_submodule(owner), f"{name}_folded_with", None)
        if folded_with != _norm_identity(rewrite, norm):
            rewrite.note(norm, "folding", "the filter is shared, or was not folded with this norm")
            continue
        op, path = rewrite.op(conv), f"{owner}.{name}_folded"

        def arguments(op: Any = op, path: str = path) -> tuple[Any, ...]:
            stored = (rewrite.graph.create_node("get_attr", p) for p in (path, f"{path}_bias"))
            return op.x, *stored, *(op.args[key] for key in _GEOMETRY)

        rewrite.bypass(norm)
        rewrite.replace([conv], F.conv2d, arguments, "folded norm")


def _shows_every_use(rewrite: Rewrite) -> bool:
    """Whether the trace covers all of forward: no optional argument, and no uncalled norm."""
    model = rewrite.root.model
    called = {rewrite.op(node).module for node in rewrite.nodes("batch_norm")}
    norms = {module for module in model.modules() if layer_kind(module) == "batch_norm"}
    return norms <= called and not has_optional_arguments(model)


def _norm_identity(rewrite: Rewrite, norm: fx.Node) -> tuple[nn.Module, str]:
    """Identify a norm by its running mean's module and name, valid in any graph and in a copy."""
    owner, name = _home_of(rewrite, norm, "running_mean")
    return rewrite.root.get_submodule(owner), name


def _conv_norm_pairs(rewrite: Rewrite) -> list[tuple[fx.Node, fx.Node]]:
    pairs = [(rewrite.op(norm).x, norm) for norm in rewrite.nodes("batch_norm")]
    return [(conv, norm) for conv, norm in pairs if rewrite.op(conv).kind == "conv2d"]


def _why_not_foldable(rewrite: Rewrite, conv: fx.Node, norm: fx.Node) -> str | None:
    conv_op, norm_op = rewrite.op(conv), rewrite.op(norm)
    if norm_op.args["training"] is not False or norm_op.args["running_mean"] is None:
        return "the norm uses the batch's statistics"
    if any(reader is not norm and not is_metadata_query(reader) for reader in conv.users):
        return "the convolution's result has another reader"
    parts = [conv_op.args["weight"], conv_op.args["bias"], *list(norm_op.args.values())[1:]]
    if any(isinstance(rewrite.value(part), fx.Node) for part in parts):
        return "the forward computes its weights"
    owner, name = _home_of(rewrite, conv, "weight")
    if _uses(rewrite, owner if conv_op.module else f"{owner}.{name}") > 1:
        return "the filter is shared"
    return why_conv_unsupported(conv_op)


def _home_of(rewrite: Rewrite, layer: fx.Node, argument: str) -> tuple[str, str]:
    """The path of the module that holds one of a layer's tensors, and its name there."""
    op = rewrite.op(layer)
    if op.module is not None:
        return str(layer.target), argument
    owner, _, name = op.args[argument].target.rpartition(".")
    return owner, name


def _uses(rewrite: Rewrite, path: str) -> int:
    """How often the graph calls or reads the attribute at `path`, its children or its parents."""
    count = 0
    for node in rewrite.graph.nodes:
        if node.op in ("call_module", "get_attr"):
            own, wanted = f"{node.target}.", f"{path}."
            if own.startswith(wanted) or wanted.startswith(own):
                count += 1 if node.op == "call_module" else len(node.users)
    return count


def _address(tensor: Tensor) -> int:
    return id(tensor) if nn.parameter.is_lazy(tensor) else tensor.data_ptr() or id(tensor)


def merge_bias(rewrite: Rewrite) -> None:
    """Merge a matrix product and the bias that is added to it into one `F.linear`."""
    if under_autocast():  # There, a separate bias add promotes the result to float32.
        return
    for add in rewrite.nodes("add"):
        op = rewrite.op(add)
        _merge(rewrite, add, op.x, op.args["other"])
        if not (torch_private.is_erased(add) or op.in_place):
            _merge(rewrite, add, op.args["other"], op.x)


def _merge(rewrite: Rewrite, add: fx.Node, product: Any, bias: Any) -> None:
    op = rewrite.op(product)
    if op.kind not in ("matmul", "linear") or op.args.get("bias") is not None:
        return
    source = op.args["weight" if op.kind == "linear" else "other"]
    transposed = op.kind == "matmul"
    if _is_transposition(source):
        source, transposed = source.args[0], not transposed
    weight, vector = rewrite.value(source), rewrite.value(bias)
    if not (isinstance(weight, Tensor) and isinstance(vector, Tensor) and weight.dim() == 2):
        return
    if vector.shape != (weight.shape[transposed],) or vector.dtype != weight.dtype:
        rewrite.note(product, "linear", "what is added is not a bias for each output")
    elif reason := (
        OTHER_READER if len(product.users) > 1 else rewrite.why_not_together([product, add])
    ):
        rewrite.note(product, "linear", reason)
    else:

        def arguments() -> tuple[Any, ...]:
            graph = rewrite.graph
            own = graph.create_node("get_attr", f"{product.target}.weight") if op.module else source
            return op.x, graph.call_method("t", (own,)) if transposed else own, bias

        rewrite.replace([product, add], F.linear, arguments, "linear")


def _is_transposition(node: Any) -> bool:
    if not isinstance(node, fx.Node):
        return False
    by_method = node.op == "call_method" and node.target == "t"
    return by_method or (node.target is getattr and node.args[1] in ("T", "mT"))


def remove_dropout(rewrite: Rewrite) -> None:
    """Remove dropout that is not in training mode."""
    for node in rewrite.nodes("dropout"):
        if rewrite.op(node).args["training"] is not False:
            rewrite.note(node, "dropout", "it is in training mode")
            continue
        rewrite.note(node, "dropout removed")
        rewrite.bypass(node)
