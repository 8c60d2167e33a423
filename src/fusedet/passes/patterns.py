"""The passes that replace patterns with fused operators: blocks, norms, convolutions and SPP."""

import operator
from typing import Any, NamedTuple

from torch import fx, nn

from fusedet.ops._norm.norm import MAX_EPS
from fusedet.ops.spp import MAX_PYRAMID_HEIGHT
from fusedet.passes import alias_analysis, fused_calls
from fusedet.passes.canonical_ops import Op, name_of
from fusedet.passes.rewrite import OTHER_READER, Rewrite

_ACTIVATIONS = ("relu", "relu6")
_STEM_POOL = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1}
_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")

_ConvNorm = tuple[fx.Node, fx.Node]


def fuse_blocks(rewrite: Rewrite) -> None:
    """Fuse ResNet's basic block, with or without a shortcut convolution."""
    for conv in rewrite.nodes("conv2d"):
        _fuse_block(rewrite, conv)


def _fuse_block(rewrite: Rewrite, conv: fx.Node) -> None:
    x, first = rewrite.op(conv).x, _conv_norm(rewrite, conv)
    if not (first and (hidden := rewrite.only_reader(first[1], "relu"))):
        return
    second = _conv_norm(rewrite, rewrite.only_reader(hidden, "conv2d"))
    if not (second and rewrite.op(second[0]).x is hidden):
        return
    addition = _addition_after(rewrite, second[1])
    if not (addition and (end := rewrite.only_reader(addition.node, "relu"))):
        return
    layers = [first, second]
    if addition.residual is not x:
        around = rewrite.op(addition.residual)
        shortcut = _conv_norm(rewrite, around.x) if around.kind == "batch_norm" else None
        if not (shortcut and rewrite.op(shortcut[0]).x is x and len(shortcut[1].users) == 1):
            return
        layers.append(shortcut)
    nodes = [*(node for layer in layers for node in layer), hidden, addition.node, end]
    if reason := _why_block_unsupported(rewrite, layers) or rewrite.why_not_together(nodes):
        rewrite.note(conv, "basic_block", reason)
        return

    def arguments() -> tuple[Any, ...]:
        return x, [(rewrite.layer(c), rewrite.layer(n)) for c, n in layers], addition.into

    rewrite.replace(nodes, fused_calls.basic_block, arguments)


def _conv_norm(rewrite: Rewrite, conv: Any) -> _ConvNorm | None:
    if rewrite.op(conv).kind != "conv2d":
        return None
    norm = rewrite.only_reader(conv, "batch_norm")
    return (conv, norm) if norm is not None and rewrite.op(norm).x is conv else None


def _why_block_unsupported(rewrite: Rewrite, layers: list[_ConvNorm]) -> str | None:
    convs, layer_norms = ([rewrite.op(layer[index]) for layer in layers] for index in (0, 1))
    reasons = [*map(why_conv_unsupported, convs), *map(_why_norm_unsupported, layer_norms)]
    if any(conv.args["bias"] is not None for conv in convs):
        reasons.append("a convolution has a bias")
    if any(conv.args["groups"] != 1 for conv in convs):
        reasons.append("a convolution has groups")
    if len({(n.args["training"], n.args["momentum"], n.args["eps"]) for n in layer_norms}) > 1:
        reasons.append("its norms differ in mode, momentum or eps")
    statistics = [id(rewrite.value(n.args["running_mean"])) for n in layer_norms]
    if any(statistics.count(own) > 1 for own in statistics if own != id(None)):
        reasons.append("its norms share their statistics")
    return next(filter(None, reasons), None)


class _Addition(NamedTuple):
    node: fx.Node
    residual: fx.Node
    into: str | None
    """Which operand an in-place add writes to: "norm" or "residual"."""


def fuse_norms(rewrite: Rewrite) -> None:
    """Fuse a batch norm with the add, activation or stem's max-pool that follow it."""
    rewrite.note_unfusable("batch_norm")
    for node in rewrite.graph.find_nodes(op="call_module"):
        if isinstance(rewrite.root.get_submodule(str(node.target)), nn.SyncBatchNorm):
            rewrite.note(node, "batch_norm", "it is a SyncBatchNorm")
    for norm in rewrite.nodes("batch_norm"):
        if reason := _why_norm_unsupported(rewrite.op(norm)):
            rewrite.note(norm, "batch_norm", reason)
        else:
            _fuse_norm(rewrite, norm)


def _why_norm_unsupported(norm: Op) -> str | None:
    eps = norm.args["eps"]
    return f"its eps is above {MAX_EPS}" if isinstance(eps, float) and eps > MAX_EPS else None


def _addition_after(rewrite: Rewrite, norm: fx.Node) -> _Addition | None:
    if (add := rewrite.only_reader(norm, "add")) is None:
        return None
    op = rewrite.op(add)
    residual = op.args["other"] if op.x is norm else op.x
    if residual is norm or not isinstance(residual, fx.Node):
        return None
    if not op.in_place:
        return _Addition(add, residual, None)
    if op.x is not norm and not _is_private(rewrite, residual, add):
        rewrite.note(norm, "the add after it", "it writes to a tensor that others can see")
        return None
    return _Addition(add, residual, "norm" if op.x is norm else "residual")


def _is_private(rewrite: Rewrite, value: fx.Node, writer: fx.Node) -> bool:
    """Whether `writer`'s in-place write to `value` is visible to no other node."""
    root = rewrite.root

    def is_done_with_it(reader: fx.Node) -> bool:
        leads_to_value = reader <= value and alias_analysis.is_elementwise_or_pool(reader, root)
        return reader < writer and (leads_to_value or alias_analysis.is_fresh(reader, root))

    return all(
        isinstance(owner, fx.Node)
        and (owner.target in fused_calls.ALL or alias_analysis.is_elementwise_or_pool(owner, root))
        and all(map(is_done_with_it, owner.users.keys() - {writer}))
        for owner in alias_analysis.alias_set([value], root)
    )


def _fuse_norm(rewrite: Rewrite, norm: fx.Node) -> None:
    nodes = [norm]

    def take(node: fx.Node | None, what: str) -> bool:
        if node is not None and (reason := rewrite.why_not_together([*nodes, node])):
            rewrite.note(norm, f"the {what} after it", reason)
        elif node is not None:
            nodes.append(node)
        return node in nodes

    addition = _addition_after(rewrite, norm)
    added: tuple[Any, ...] = ()
    if addition and take(addition.node, "add"):
        added = (addition.residual, addition.into)
    activated = take(rewrite.only_reader(nodes[-1], *_ACTIVATIONS), "activation")
    act = rewrite.op(nodes[-1]).kind if activated else "identity"
    readers = [rewrite.op(reader).kind for reader in nodes[-1].users]
    if not activated and len(readers) > 1 and any(kind in _ACTIVATIONS for kind in readers):
        rewrite.note(norm, "the activation after it", OTHER_READER)
    x, pool = rewrite.op(norm).x, rewrite.only_reader(nodes[-1], "max_pool")
    is_stem = act == "relu" and not added and pool and _ends_a_stem(rewrite.op(pool))
    if is_stem and take(pool, "pool"):
        rewrite.replace(nodes, fused_calls.batch_norm_relu_pool, lambda: (x, rewrite.layer(norm)))
    else:
        rewrite.replace(
            nodes, fused_calls.batch_norm_act, lambda: (x, rewrite.layer(norm), act, *added)
        )


def _ends_a_stem(pool: Op) -> bool:
    fits = all(pool.args[k] in (n, (n, n), [n, n]) for k, n in _STEM_POOL.items())
    return fits and pool.args["ceil_mode"] is False and pool.args["return_indices"] is False


def fuse_convolutions(rewrite: Rewrite) -> None:
    """Replace a convolution with `depthwise_conv2d`, or with `conv2d` and its activation."""
    rewrite.note_unfusable("conv2d")
    for conv in rewrite.nodes("conv2d"):
        if reason := why_conv_unsupported(rewrite.op(conv)):
            rewrite.note(conv, "conv2d", reason)
        else:
            _fuse_convolution(rewrite, conv)


def why_conv_unsupported(conv: Op) -> str | None:
    mode = getattr(conv.module, "padding_mode", "zeros")
    return None if mode == "zeros" else f"it pads by {mode}"


def _fuse_convolution(rewrite: Rewrite, conv: fx.Node) -> None:
    op, filter_ = rewrite.op(conv), rewrite.filter_of(conv)
    if op.args["groups"] != 1 and (filter_ is None or filter_.shape[1] == 1):
        rewrite.replace([conv], fused_calls.depthwise_conv2d, lambda: (op.x, rewrite.layer(conv)))
        return
    nodes, act = [conv], "identity"
    after = rewrite.only_reader(conv, *_ACTIVATIONS)
    if after is not None and not rewrite.why_not_together([conv, after]):
        nodes, act = [conv, after], rewrite.op(after).kind
    rewrite.replace(nodes, fused_calls.conv2d, lambda: (op.x, rewrite.layer(conv), act))


def fuse_pyramids(rewrite: Rewrite) -> None:
    """Replace flattened, concatenated pools into 1, 4, 16, ... windows with `spp`."""
    for concat in rewrite.nodes("concat"):
        op = rewrite.op(concat)
        if isinstance(op.x, list | tuple) and op.args["dim"] in (1, -1):
            _fuse_pyramid(rewrite, concat, list(op.x))


def _fuse_pyramid(rewrite: Rewrite, concat: fx.Node, flat: list[fx.Node]) -> None:
    pools = [_flatten_input(rewrite, node) for node in flat]
    ops = [rewrite.op(pool) for pool in pools]
    if not 1 <= len(ops) <= MAX_PYRAMID_HEIGHT or any(op.kind not in _POOLS for op in ops):
        return
    x, kind = ops[0].x, ops[0].kind
    if any((op.x, op.kind) != (x, kind) or op.args.get("return_indices") for op in ops):
        return
    levels = [{k: v for k, v in op.args.items() if k != "input"} for op in ops]
    # A node that only reads a pool's batch size can read it from the pool's input instead.
    asking = [(r, pool) for pool in pools for r in pool.users if _asks_for_batch_size(r)]
    nodes = [concat, *flat, *pools]
    readers = {r for node in nodes[1:] for r in node.users} - {r for r, _ in asking}
    if not _can_be_a_pyramid(kind, levels):
        rewrite.note(concat, "spp", "the windows are not SPP's")
    elif reason := OTHER_READER if readers - set(nodes) else rewrite.why_not_together(nodes):
        rewrite.note(concat, "spp", reason)
    else:
        for reader, pool in asking:
            reader.replace_input_with(pool, x)
        rewrite.replace(nodes, fused_calls.spp, lambda: (x, kind, levels))


def _flatten_input(rewrite: Rewrite, node: fx.Node) -> Any:
    """The input of `node` if it flattens all but the batch dimension, otherwise None."""
    op = rewrite.op(node)
    if op.kind == "flatten":
        return op.x if op.args["start_dim"] == 1 and op.args["end_dim"] in (-1, 3) else None
    if node.op == "call_module" or name_of(node) not in ("view", "reshape") or node.kwargs:
        return None
    pool, *shape = node.args
    if len(shape) == 1 and isinstance(shape[0], list | tuple):
        shape = list(shape[0])
    if len(shape) != 2 or shape[1] != -1 or rewrite.op(pool).kind not in _POOLS:
        return None
    return pool if _batch_size_of(shape[0]) in (pool, rewrite.op(pool).x) else None


def _batch_size_of(node: Any) -> Any:
    """The tensor, if `node` is `tensor.size(0)` or `tensor.shape[0]`."""
    if not isinstance(node, fx.Node) or not (node.args[1:] == (0,) or node.kwargs == {"dim": 0}):
        return None
    source = node.args[0]
    if node.target is operator.getitem and isinstance(source, fx.Node):
        return source.args[0] if _asks_for_shape(source) else None
    return source if node.op == "call_method" and node.target == "size" else None


def _asks_for_shape(node: fx.Node) -> bool:
    whole = node.args[1:] == ("shape",) or (node.target == "size" and len(node.args) == 1)
    return alias_analysis.is_metadata_query(node) and whole and not node.kwargs


def _asks_for_batch_size(node: fx.Node) -> bool:
    if _asks_for_shape(node):
        return all(_batch_size_of(reader) is not None for reader in node.users)
    return _batch_size_of(node) is not None


def _can_be_a_pyramid(kind: str, levels: list[dict[str, Any]]) -> bool:
    """Whether the pools' windows may be SPP's. Computed windows are checked at run time."""
    computed: list[fx.Node] = []
    fx.node.map_arg(levels, lambda node: computed.append(node) or node)  # type: ignore[func-returns-value]
    if computed:
        return True
    # The first level's one window is the whole map.
    size = fused_calls.pair(levels[0].get("kernel_size", 2 ** len(levels)))
    return fused_calls.is_pyramid(size, kind, levels)
