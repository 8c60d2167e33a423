"""A model's graph as text, and the number of each of its ops."""

from collections import Counter

from torch import fx, nn

from fusedet.passes import fused_calls
from fusedet.passes.canonical_ops import layer_kind, name_of, op_of
from fusedet.passes.fused_forward import FusedForward, as_graph_module
from fusedet.passes.pipeline import run_passes
from fusedet.passes.tracing import ROOT, default_call, trace


def graph_of(model: nn.Module) -> fx.GraphModule:
    """The graph that the model runs in its present mode: the rewritten one, if it is fused."""
    forward, call = vars(model).get("forward"), default_call(model)
    if isinstance(forward, FusedForward):
        return as_graph_module(model, run_passes(model, call, forward.inference).graph)
    return as_graph_module(model, trace(model, call))


def count_ops(model: nn.Module) -> Counter[str]:
    """Count the graph's ops by kind, in any spelling. Fused kinds start with `fusedet.`."""
    return Counter(_kind(node) for node in graph_of(model).graph.nodes if _is_op(node))


def dump_op(node: fx.Node) -> str:
    """Format a node as a call, such as `fusedet.conv2d(x, model.conv, 'relu') -> conv2d_1`."""
    layer = [str(node.target).removeprefix(f"{ROOT}.")] if node.op == "call_module" else []
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: _Name(_name(source)))
    named = (f"{key}={value!r}" for key, value in kwargs.items())
    return f"{_kind(node)}({', '.join([*layer, *map(repr, args), *named])}) -> {node.name}"


def dump_node(node: fx.Node) -> str:
    """Format a node with its inputs and its users."""
    inputs, readers = (", ".join(map(_name, ns)) for ns in (node.all_input_nodes, node.users))
    return f"{_name(node)}: {_kind(node)}, inputs [{inputs}], readers [{readers}]"


def dump(model: nn.Module) -> str:
    """Format the model's graph, with a line for each input and op, and one for the result."""
    lines = []
    for node in graph_of(model).graph.nodes:
        if node.op == "placeholder":
            lines.append(f"data -> {node.name}")
        elif node.op == "output":
            lines.append(f"return {node.args[0]}")
        elif node.op != "get_attr":
            lines.append(dump_op(node))
    return "\n".join(lines)


class _Name(str):
    __repr__ = str.__str__


def _name(node: fx.Node) -> str:
    return str(node.target).removeprefix(f"{ROOT}.") if node.op == "get_attr" else node.name


def _is_op(node: fx.Node) -> bool:
    """Whether the node computes something, rather than packing settings or restoring a layout."""
    plumbing = (
        fused_calls.Conv,
        fused_calls.Norm,
        fused_calls.is_channels_last,
        fused_calls.restore_layout,
    )
    return node.op.startswith("call_") and node.target not in plumbing


def _kind(node: fx.Node) -> str:
    root = node.graph.owning_module
    assert root is not None
    if node.target in fused_calls.ALL:
        return f"fusedet.{name_of(node)}"
    if node.op == "call_module":
        layer = root.get_submodule(str(node.target))
        return op_of(node, root).kind or layer_kind(layer) or type(layer).__name__
    if node.op.startswith("call_"):
        return op_of(node, root).kind or name_of(node)
    return {"placeholder": "data", "get_attr": "attribute"}.get(node.op, node.op)
