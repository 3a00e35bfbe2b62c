"""Rewriting of piecewise-linear operations as ReLUs, so that linear bounds and branching need no other case."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from certlight.bounds.graph import INPUT_ID, Graph, Node, NodeRef
from certlight.bounds.operators import Operator, get_operator


class NodeBuilder:
    """Collects the nodes that replace `original`. They have its shape, and the last one computes its result."""

    def __init__(self, original: Node, unused_ids: Iterator[int]) -> None:
        self.original = original
        self.unused_ids = unused_ids
        self.nodes: list[Node] = []

    def add_node(self, function: Callable[..., Any], *args: Any, operator: Operator | None = None) -> NodeRef:
        """Append the call `function(*args)`. `operator` defaults to the record that is registered for `function`."""
        operator = operator or get_operator(function)
        assert operator is not None
        node = Node(next(self.unused_ids), function, args, {}, operator, self.original.shape)
        node.layer_description = self.original.layer_description
        node.bind_arguments()
        self.nodes.append(node)
        return NodeRef(node.node_id)


def lower_to_relus(graph: Graph) -> Graph:
    """Return an equivalent graph in which each operator's `lowering` has been applied, as for clamps and max pools."""
    nodes: list[Node] = []
    unused_ids = itertools.count(max(graph.shapes.keys() | graph.constant_shapes.keys()) + 1)
    for node in graph.nodes:
        builder = NodeBuilder(node, unused_ids)
        if node.operator.lowering is not None:
            node.operator.lowering(graph, node, builder)
        nodes += builder.nodes or [replace(node)]
        nodes[-1].node_id = node.node_id
    return Graph(
        nodes, graph.output_id, graph.class_count, graph.shapes[INPUT_ID], graph.dtype, graph.ends_in_log_softmax
    )
