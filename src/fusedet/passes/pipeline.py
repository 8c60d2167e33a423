"""The passes, in their order."""

from torch import nn

from fusedet.passes import blocks, convolutions, folding, layout, linear, norms, pyramids, tidying
from fusedet.passes.rewrite import Rewrite
from fusedet.passes.tracing import Call, trace

_FOR_INFERENCE = (tidying.remove_dropout, folding.use_folded_filters, linear.merge_bias)
# Larger patterns first, since the smaller ones are parts of them.
_ALWAYS = (
    pyramids.fuse_pyramids,
    blocks.fuse_blocks,
    norms.fuse_norms,
    convolutions.fuse_convolutions,
    layout.restore_layouts,
)


def rewritten(module: nn.Module, call: Call, inference: bool) -> Rewrite:
    rewrite = Rewrite(module, trace(module, call))
    for step in (tidying.straighten, *(_FOR_INFERENCE if inference else ()), *_ALWAYS):
        step(rewrite)
    rewrite.graph.lint()
    return rewrite
