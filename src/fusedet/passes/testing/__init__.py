"""For testing a pass: building graphs, reading them, and counting their ops."""

from fusedet.passes.testing.builder import GraphBuilder, Spelling
from fusedet.passes.testing.inspection import count_ops, dump, dump_node, dump_op, graph_of
from fusedet.passes.testing.random_graphs import random_graph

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
