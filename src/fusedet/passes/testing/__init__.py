"""For testing a pass: building graphs, reading them, and counting their ops."""

from fusedet.passes.testing.graph_builder import GraphBuilder, Spelling, random_graph
from fusedet.passes.testing.inspection import count_ops, dump, dump_node, dump_op, graph_of

__all__ = [
    "GraphBuilder",
    "Spelling",
    "count_ops",
    "dump",
    "dump_node",
    "dump_op",
    "graph_of",
    "random_graph",
]
