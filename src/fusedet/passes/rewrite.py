"""A graph that is being run_passes, the edits that passes make to it, and their report."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fusedet.passes import alias_analysis, fused_calls, torch_private
from fusedet.passes.canonical_ops import Op, layer_kind, op_of, why_not_fusable
from fusedet.passes.tracing import ROOT, Holder, is_layer

OTHER_READER = "its result has another reader"


class Note(NamedTuple):
    """One line of a `Report`: a pattern that was fused or left.

    Args:
        place: The submodule's path in the model.
        what: The operator or pattern.
        why_not: Why it was left, or None if it was fused.
    """

    place: str
    what: str
    why_not: str | None = None


@dataclass
class Report:
    """The result of `report`. `str()` formats it as a table.

    Args:
        fused: A note for each pattern that was fused.
        left: A note, with the reason, for each that was not.
    """

    fused: list[Note] = field(default_factory=list)
    left: list[Note] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        return Counter(note.what for note in self.fused)

    def __str__(self) -> str:
        notes = [*self.fused, *self.left]
        width = max((len(note.place or "(model)") for note in notes), default=0)

        def line(note: Note) -> str:
            reason = f": {note.why_not}" if note.why_not else ""
            return f"  {note.place or '(model)':{width}}  {note.what}{reason}"

        counts = ", ".join(f"{count} {what}" for what, count in self.counts.most_common())
        lines = [f"Fused: {counts or 'nothing'}", *map(line, self.fused)]
        if self.left:
            lines += ["Left as it is:", *map(line, self.left)]
        return "\n".join(lines)


class Rewrite:
    """A traced graph with the queries and edits that passes share, and the report so far."""

    def __init__(self, module: nn.Module, graph: fx.Graph) -> None:
        self.root, self.graph, self.report = Holder(module), graph, Report()

    def op(self, node: Any) -> Op:
        return op_of(node, self.root)

    def nodes(self, *kinds: str) -> Iterator[fx.Node]:
        """Iterate over the nodes of these kinds in graph order, skipping any erased meanwhile."""
        return (
            n
            for n in list(self.graph.nodes)
            if not torch_private.is_erased(n) and self.op(n).kind in kinds
        )

    def value(self, argument: Any) -> Any:
        """Resolve a `get_attr` node to its attribute. Any other argument is returned as it is."""
        if isinstance(argument, fx.Node) and argument.op == "get_attr":
            return operator.attrgetter(str(argument.target))(self.root)
        return argument

    def only_reader(self, node: fx.Node, *kinds: str) -> fx.Node | None:
        """The only user of `node`, if there is just one and it is of one of these kinds."""
        readers = list(node.users)
        return readers[0] if len(readers) == 1 and self.op(readers[0]).kind in kinds else None

    def why_not_together(self, nodes: Sequence[fx.Node]) -> str | None:
        """Why these nodes cannot be merged at the position of the last of them, or None."""
        first, last = min(nodes), max(nodes)
        state = set().union(*(alias_analysis.state_of(node, self.root) for node in nodes))
        inputs = {source for node in nodes for source in node.all_input_nodes} - set(nodes)
        memory = alias_analysis.alias_set(inputs, self.root) | state
        between = first
        while (between := between.next) is not last and first is not last:
            if between in nodes:
                continue
            if (
                alias_analysis.alias_set(
                    alias_analysis.mutated_inputs(between, self.root), self.root
                )
                & memory
            ):
                return "an input is overwritten meanwhile"
            read = alias_analysis.alias_set(between.all_input_nodes, self.root)
            if (alias_analysis.state_of(between, self.root) | read) & state:
                return "its running statistics are used meanwhile"
        return None

    def replace(
        self,
        nodes: Sequence[fx.Node],
        function: Callable[..., Any],
        arguments: Callable[[], tuple[Any, ...]],
        what: str | None = None,
    ) -> None:
        """Replace `nodes` with one call of `function`. `arguments` may add nodes that it needs."""
        last = max(nodes)
        state = set().union(*(alias_analysis.state_of(node, self.root) for node in nodes))
        with self.graph.inserting_before(last):
            fused = self.graph.call_function(function, arguments())
        fused.meta = {"place": nodes[0].meta.get("place"), "state": state}
        last.replace_all_uses_with(fused)
        for node in sorted(nodes, reverse=True):
            self.graph.erase_node(node)
        self.note(fused, what or function.__name__)

    def layer(self, node: fx.Node) -> fx.Node:
        """Add a node that fetches the layer which `node` calls, or a stand-in for a function."""
        op = self.op(node)
        if op.module is not None:
            return self.graph.create_node("get_attr", node.target)
        stand_in = fused_calls.Conv if op.kind == "conv2d" else fused_calls.Norm
        return self.graph.call_function(stand_in, tuple(op.args.values())[1:])

    def filter_of(self, conv: fx.Node) -> Tensor | None:
        """The convolution's weight, or None if the graph computes it."""
        weight = self.value(self.op(conv).args["weight"])
        return weight if isinstance(weight, Tensor) else None

    def bypass(self, node: fx.Node) -> None:
        """Remove a node, and connect its users to its input."""
        node.replace_all_uses_with(self.op(node).x)
        self.graph.erase_node(node)

    def note(self, node: fx.Node, what: str, why_not: str | None = None) -> None:
        """Report `what` at the node's place: as fused, or as left with the reason `why_not`."""
        place = str(node.meta.get("place") or "").removeprefix(ROOT).lstrip(".")
        notes, note = self.report.left if why_not else self.report.fused, Note(place, what, why_not)
        if not (why_not and note in notes):
            notes.append(note)

    def note_unfusable(self, kind: str) -> None:
        """Report the layers of this kind that no pass may replace, each with its reason."""
        for node in self.graph.find_nodes(op="call_module"):
            module = self.root.get_submodule(str(node.target))
            if layer_kind(module) == kind and (reason := why_not_fusable(module)):
                self.note(node, kind, reason)

    def opaque_submodules(self) -> dict[str, nn.Module]:
        """The submodules that the graph calls without tracing into them, by their paths."""
        paths = (str(node.target) for node in self.graph.find_nodes(op="call_module"))
        called = {path.removeprefix(f"{ROOT}."): self.root.get_submodule(path) for path in paths}
        return {
            path: module
            for path, module in called.items()
            if path != ROOT and ([*module.children()] or not is_layer(module))
        }
