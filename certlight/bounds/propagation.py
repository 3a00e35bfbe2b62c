"""Interval bound propagation over a graph (Gowal et al. 2018, arXiv 1810.12715)."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Graph, Node, NodeRef, map_leaves
from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval, WeightRadius
from certlight.bounds.operation_errors import OperationError
from certlight.bounds.operators import Call
from certlight.rounding import RoundingModel
from certlight.utils.batch_norm import BatchStatistics

NodeValues = dict[int, Any]
"""Tensors or intervals by node ID."""


class BoundPropagator:
    """Propagates intervals through a graph with its current weights.

    Values that depend on the weights alone are computed once, for any number of passes. This class ignores rounding
    errors; its hooks let `RoundedPropagator` add them.

    Args:
        reference_tensor: The weights are converted to this tensor's dtype and device.
        statistics: The clean batch's BatchNorm moments, in training. If None, the running statistics are used.
        relu_inputs: If not None, each ReLU appends its input interval to this list.
        weight_radii: The perturbation radius of each layer's parameters, by node ID.

    Attributes:
        nodes: The nodes that depend on the input.
        rounding: The floating-point error model that the intervals include, or None.
    """

    rounding: RoundingModel | None = None

    def __init__(
        self,
        graph: Graph,
        reference_tensor: Tensor,
        statistics: BatchStatistics | None = None,
        relu_inputs: list[Interval] | None = None,
        weight_radii: Mapping[int, WeightRadius] | None = None,
    ) -> None:
        self.graph = graph
        self.nodes = [node for node in graph.nodes if node.node_id in graph.shapes]
        self.calls: dict[int, Call] = {}
        self._arguments: dict[int, Any] = {}
        constants: NodeValues = {}
        get_moments = None if statistics is None else statistics.make_moment_lookup()

        def resolve_constant(argument: Any) -> Any:
            value = constants.get(argument.node_id, argument) if isinstance(argument, NodeRef) else argument
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(reference_tensor.device) if is_float else value

        def convert_dtype(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(reference_tensor.dtype) if is_float else value

        for node in graph.nodes:
            args, kwargs = map_leaves(resolve_constant, (node.args, node.kwargs))
            if node.node_id not in graph.shapes:
                # Derived weights keep the network's own dtype, so that they have the values that it computes.
                constants[node.node_id] = node.function(*args, **kwargs)
                continue
            self._arguments[node.node_id] = map_leaves(convert_dtype, (args, kwargs))
            moments = None
            if get_moments is not None and node.operator.is_batch_norm:
                moments = get_moments(self.get_constant(node, "running_mean"))
            weight_radius = None if weight_radii is None else weight_radii.get(node.node_id)
            self.calls[node.node_id] = Call(node.function, node.shape, moments, weight_radius, relu_inputs)

    def resolve_arguments(self, node: Node, values: NodeValues) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments of `node`, with its inputs taken from `values`."""
        return map_leaves(
            lambda leaf: values[leaf.node_id] if isinstance(leaf, NodeRef) else leaf, self._arguments[node.node_id]
        )

    def get_constant(self, node: Node, name: str) -> Any:
        """Return the current value of the argument `name` of `node`, which must not depend on the input."""
        args, kwargs = self._arguments[node.node_id]
        return args[node.positions[name]] if name in node.positions else kwargs.get(name, node.arguments[name])

    def propagate_node(self, node: Node, values: NodeValues) -> Any:
        """Return the interval of `node`, given the intervals of its inputs in `values`."""
        return self.apply_rule(node, *self.resolve_arguments(node, values))

    def propagate_unpadded(self, node: Node, values: NodeValues) -> Interval:
        """Return the interval of `node` with its argument `padding` set to 0."""
        args, kwargs = self.resolve_arguments(node, values)
        position = node.positions.get("padding")
        if position is None:
            return self.apply_rule(node, args, kwargs | {"padding": 0})
        return self.apply_rule(node, (*args[:position], 0, *args[position + 1 :]), kwargs)

    def apply_rule(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Apply the interval rule of `node` to resolved arguments."""
        interval_rule = node.operator.interval_rule
        if interval_rule is None:
            return node.function(*args)
        return interval_rule(self.calls[node.node_id], *args, **kwargs)

    def propagate_nodes(
        self, values: NodeValues, nodes: Iterable[Node] | None = None, output_id: int | None = None
    ) -> Interval:
        """Propagate through `nodes` (default: all), and return the interval of `output_id` (default: the logits).

        `values` must contain every interval that `nodes` read. Each entry is removed after its last use.
        """
        for node in self.nodes if nodes is None else nodes:
            values[node.node_id] = self.propagate_node(node, values)
            for node_id in node.last_uses:
                values.pop(node_id, None)
        return values[self.graph.output_id if output_id is None else output_id]

    def propagate_bounds(self, lower: Tensor, upper: Tensor) -> Interval:
        """Return an interval that contains the logits of every input between `lower` and `upper`."""
        return self.propagate_nodes({INPUT_ID: Ends(lower, upper)})

    def evaluate_node(self, node: Node, values: NodeValues) -> Any:
        """Return the result of `node`, given the tensors of its inputs in `values`."""
        args, kwargs = self.resolve_arguments(node, values)
        evaluate = node.operator.evaluate
        if evaluate is None:
            return node.function(*args, **kwargs)
        return evaluate(self.calls[node.node_id], *args, **kwargs)

    def compute_activations(
        self, x: Tensor, nodes: Iterable[Node] | None = None, input_id: int = INPUT_ID
    ) -> NodeValues:
        """Return the results of `nodes` (default: all) when the value of `input_id` is `x`."""
        values: NodeValues = {input_id: x}
        for node in self.nodes if nodes is None else nodes:
            values[node.node_id] = self.evaluate_node(node, values)
        return values

    # Hooks for rounding errors

    def propagate_point(self, x: Tensor, nodes: list[Node] | None = None) -> NodeValues:
        """Return the interval of each of `nodes` for the single input `x`. Its radius is the rounding error."""
        return {
            node_id: CenterRadiusInterval(value, value.new_zeros(()).expand_as(value))
            for node_id, value in self.compute_activations(x, nodes).items()
            if isinstance(value, Tensor)
        }

    def widen_layer_input(self, node: Node, interval: Interval) -> Interval:
        """Widen `interval` by the error of its product with the weight of `node`, which the caller computes.

        `propagate_point` must have been called first.
        """
        return interval

    def widen_for_conversion(self, interval: Interval) -> Interval:
        """Widen `interval` by the error of its conversion to center and radius, which the caller performs."""
        return interval

    def get_operation_error(self, node: Node) -> OperationError | None:
        """Return the error model that this propagator applies to `node`, or None if it treats `node` as exact."""
        return None

    def compute_rounding_error(self, node: Node, magnitudes: Mapping[int, Tensor]) -> Tensor | None:
        """Bound the error of an affine operation or a bounded activation, given the magnitudes of its inputs by ID.

        Returns None if this propagator treats `node` as exact.
        """
        return None


def propagate(graph: Graph, lower: Tensor, upper: Tensor, statistics: BatchStatistics | None = None) -> Interval:
    """Return an interval that contains the logits of every input between `lower` and `upper`, in their dtype."""
    return BoundPropagator(graph, lower, statistics).propagate_bounds(lower, upper)
