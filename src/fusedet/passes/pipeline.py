"""The order of the passes, with the first (canonicalising) and the last (restoring layouts)."""

from typing import Any

from torch import fx, nn

from fusedet.passes import alias_analysis, fused_calls, patterns
from fusedet.passes.inference import FoldedNorm, merge_bias, remove_dropout, use_folded_filters
from fusedet.passes.rewrite import Rewrite
from fusedet.passes.tracing import Call, trace

_TENSOR_KINDS = ("conv2d", "batch_norm", "relu", "relu6", "hardtanh", "linear")


def run_passes(module: nn.Module, call: Call, inference: bool) -> Rewrite:
    """Trace one call of `module`, and rewrite its graph onto the fused operators."""
    rewrite = Rewrite(module, trace(module, call))
    canonicalize(rewrite)
    if inference:
        remove_dropout(rewrite)
        use_folded_filters(rewrite)
        merge_bias(rewrite)
    # Larger patterns come first, since they contain the smaller ones.
    patterns.fuse_pyramids(rewrite)
    patterns.fuse_blocks(rewrite)
    patterns.fuse_norms(rewrite)
    patterns.fuse_convolutions(rewrite)
    restore_layouts(rewrite)
    rewrite.graph.lint()
    return rewrite


def canonicalize(rewrite: Rewrite) -> None:
    """Remove identities, and make later users of an in-place op's input read its result instead.

    A pattern then has the same graph whether or not it is written in place.
    """
    for node in rewrite.nodes("identity"):
        if isinstance(rewrite.op(node).module, FoldedNorm):
            rewrite.note(node, "folded norm")
        rewrite.bypass(node)
    tensors = set()
    for node in rewrite.graph.nodes:
        op, written = rewrite.op(node), alias_analysis.mutated_inputs(node, rewrite.root)
        # `+=` on a number is not in place, so an add counts only if its target is a tensor.
        if op.kind in _TENSOR_KINDS or (op.kind == "add" and op.x in tensors):
            tensors.add(node)
        returns_input = alias_analysis.is_elementwise_or_pool(node, rewrite.root)
        if written and returns_input and (op.kind != "add" or node in tensors):
            for reader in [reader for reader in written[0].users if reader > node]:
                reader.replace_input_with(written[0], node)


def restore_layouts(rewrite: Rewrite) -> None:
    """Keep channels-last between fused operators, and restore the layout before other nodes."""
    graph, root = rewrite.graph, rewrite.root
    # For each value that may now be channels-last: the nodes that decide its original layout.
    origins: dict[fx.Node, list[fx.Node]] = {}

    def ignores_layout(node: fx.Node) -> bool:
        return node.target in fused_calls.ALL or alias_analysis.is_elementwise_or_pool(node, root)

    for node in list(graph.nodes):
        changed = [source for source in node.all_input_nodes if source in origins]
        if (
            node.target is fused_calls.spp
            or not (node.target in fused_calls.ALL or changed)
            or not ignores_layout(node)
        ):
            continue
        first = node.all_input_nodes[0]
        if first in origins:
            deciding = list(origins[first])
        else:
            with graph.inserting_before(node):
                deciding = [graph.call_function(fused_calls.is_channels_last, (first,))]
        deciding += _convolutions_of(node)
        if all(
            ignores_layout(reader) or alias_analysis.is_metadata_query(reader)
            for reader in node.users
        ):
            origins[node] = deciding
        else:
            # All readers get the restored tensor, since one of them may write to it.
            readers = list(node.users)
            with graph.inserting_after(node):
                restored = graph.call_function(fused_calls.restore_layout, (node, *deciding))
            for reader in readers:
                reader.replace_input_with(node, restored)
    for node in graph.find_nodes(op="call_function", target=fused_calls.is_channels_last):
        if not node.users:
            graph.erase_node(node)


def _convolutions_of(node: fx.Node) -> list[Any]:
    if node.target is fused_calls.basic_block:
        return [node.args[1][0][0]]  # type: ignore[index]
    return (
        [node.args[1]] if node.target in (fused_calls.conv2d, fused_calls.depthwise_conv2d) else []
    )
