"""Alias and mutation analysis: which values may share memory, and which nodes may write to it."""

import operator
from collections.abc import Hashable, Iterable

from torch import fx, nn

from fusedet.passes import fused_calls, torch_private
from fusedet.passes.canonical_ops import name_of, op_of, why_not_fusable
from fusedet.passes.tracing import augmented_assignment, is_layer

# Ops whose values do not depend on the input's memory layout, and whose result keeps that layout.
_LAYOUT_FREE_KINDS = ("conv2d", "batch_norm", "relu", "relu6", "hardtanh", "add")
_LAYOUT_FREE_LAYERS = (
    nn.SiLU,
    nn.GELU,
    nn.Hardswish,
    nn.Hardsigmoid,
    nn.Sigmoid,
    nn.LeakyReLU,
    nn.Tanh,
)
_LAYOUT_FREE_NAMES = (
    "mul", "sub", "truediv", "silu", "gelu", "hardswish", "hardsigmoid", "sigmoid", "leaky_relu",
    "tanh",
)  # fmt: skip
_ARGUMENTS = "the arguments, which may be one tensor"


def is_elementwise_or_pool(node: fx.Node, root: nn.Module) -> bool:
    """Whether the node computes the same in any layout, and returns a new tensor or its input."""
    op = op_of(node, root)
    if op.kind:
        pools = op.kind.endswith("pool") and not op.args.get("return_indices")
        return pools or op.kind in _LAYOUT_FREE_KINDS
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        return type(module) in _LAYOUT_FREE_LAYERS and not why_not_fusable(module)
    return _is_builtin(node) and name_of(node) in _LAYOUT_FREE_NAMES and "out" not in node.kwargs


def is_metadata_query(node: fx.Node) -> bool:
    """Whether the node only reads a tensor's shape, rank, dtype or device."""
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim")


def mutated_inputs(node: fx.Node, root: nn.Module) -> list[fx.Node]:
    """The inputs that the node may modify in place."""
    inputs = node.all_input_nodes
    if (op := op_of(node, root)).kind:
        return _nodes([op.x]) if op.in_place else []
    if node.target is augmented_assignment:
        return _nodes([node.args[1]])
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        trusted = is_layer(module) and not why_not_fusable(module) and not [*module.children()]
        return [] if trusted and not getattr(module, "inplace", False) else inputs
    if node.op not in ("call_function", "call_method") or node.target in fused_calls.ALL:
        return []
    if not _is_builtin(node) or "out" in node.kwargs:
        return inputs
    named = name_of(node).endswith("_") and getattr(operator, name_of(node), None) is None
    return inputs[:1] if named or node.kwargs.get("inplace", False) is not False else []


def is_fresh(node: fx.Node, root: nn.Module) -> bool:
    """Whether the node's result shares no memory with its inputs."""
    if node.target in fused_calls.ALL or is_metadata_query(node):
        return True
    makes = is_elementwise_or_pool(node, root) or op_of(node, root).kind in ("concat", "linear")
    return makes and not mutated_inputs(node, root)


def alias_set(nodes: Iterable[fx.Node], root: nn.Module) -> set[Hashable]:
    """The alias set of these nodes: identifiers of all the memory that their values may occupy."""
    memory: set[Hashable] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node in memory:
            continue
        memory.add(node)
        if node.op == "placeholder":
            memory.add(_ARGUMENTS)
        elif node.op == "get_attr":
            memory.add(node.target)
        elif not is_fresh(node, root):
            in_place = is_elementwise_or_pool(node, root)
            waiting += mutated_inputs(node, root) if in_place else node.all_input_nodes
    return memory


def state_of(node: fx.Node, root: nn.Module) -> set[Hashable]:
    """Identifiers of the running statistics that the node may read or update."""
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        return {f"{node.target}.{name}" for name, _ in module.named_buffers()}
    if (op := op_of(node, root)).kind == "batch_norm":
        return alias_set(_nodes([op.args["running_mean"], op.args["running_var"]]), root)
    return set(node.meta.get("state", ()))


def _is_builtin(node: fx.Node) -> bool:
    """Whether the node calls a tensor method, or a function of torch or Python itself."""
    if node.op == "call_method":
        return True
    home = getattr(node.target, "__module__", None) or ""
    operators = torch_private.is_operator(node.target)
    return not operators and home.partition(".")[0] in ("torch", "_operator", "builtins", "math")


def _nodes(values: Iterable[object]) -> list[fx.Node]:
    return [value for value in values if isinstance(value, fx.Node)]
