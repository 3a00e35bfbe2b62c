"""The rounding error of linear bounds.

Each node gets an additive error for each of its values. A backward pass multiplies it by the absolute coefficients that
reach the node, so an error counts only as far as it can affect the bounded function.
"""

import math

import torch
from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Node
from certlight.bounds.interval import Interval, compute_magnitude
from certlight.bounds.linear.backward import is_diagonal
from certlight.bounds.linear.coefficients import LinearCoefficients, flatten_values
from certlight.bounds.propagation import BoundPropagator
from certlight.rounding import compute_relative_error


class LinearRoundingErrors:
    """The errors of one batch, collected node by node during its interval pass. Each has shape (batch, values).

    Args:
        propagator: One that models rounding.
    """

    def __init__(self, propagator: BoundPropagator, input_interval: Interval, l2_radius: float | Tensor) -> None:
        assert propagator.rounding is not None
        x = input_interval.ends()[0]
        self.propagator = propagator
        self.rounding = propagator.rounding
        self.graph = propagator.graph
        self.dtype = x.dtype
        self._magnitudes: dict[int, Tensor] = {}
        self._node_errors: dict[int, Tensor] = {}
        self._total_magnitude = x.new_ones(len(x))
        self.record_interval(INPUT_ID, input_interval)
        self._node_errors[INPUT_ID] = (self._get_flat_magnitude(INPUT_ID) + l2_radius) * self._get_dot_error(INPUT_ID)
        # The squares of small coefficients underflow in an L2 norm.
        self._norm_underflow = l2_radius * math.sqrt(torch.finfo(self.dtype).tiny * x[0].numel())

    def record_interval(self, node_id: int, interval: Interval) -> None:
        """Store the magnitudes of a node's values."""
        self._magnitudes[node_id] = compute_magnitude(interval)
        self._total_magnitude += self._get_flat_magnitude(node_id).sum(1)

    @torch.no_grad()
    def record_affine_node(self, node: Node, offset: Tensor | None) -> None:
        """Store the error of running `node`, of transposing it, and of adding its flat `offset` to the constant."""
        fan_out = self._get_fan_out(node)
        transposition_relative = compute_relative_error(fan_out, self.dtype)
        operation_error = self.propagator.get_operation_error(node)
        if operation_error is None:
            if fan_out > 1:  # The operation repeats values, so its transpose contains sums.
                self._node_errors[node.node_id] = self._get_flat_magnitude(node.node_id) * transposition_relative
            return
        magnitudes = {source_id: self._magnitudes[source_id] for source_id in self.graph.get_source_ids(node)}
        forward_error = self.propagator.compute_rounding_error(node, magnitudes)
        assert forward_error is not None
        # The transposition sums the same products as the forward pass, in other groups.
        forward_relative = self.rounding.compute_relative_error(operation_error.input_count or 0)
        dot_relative = self._get_dot_error(node.node_id)
        error = flatten_values(forward_error) * ((1 + transposition_relative / forward_relative) * (1 + dot_relative))
        if offset is not None:
            error += offset.abs() * dot_relative
        self._node_errors[node.node_id] = error

    def record_box(self, node_id: int) -> None:
        """Store the error of minimizing a linear function over the interval of the node `node_id`."""
        error = self._get_flat_magnitude(node_id) * self._get_dot_error(node_id)
        self._node_errors[node_id] = error + self._node_errors.get(node_id, 0.0)

    def widen_intercept(self, node_id: int, intercept: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """Raise a ReLU's upper relaxation by the error of its slope, and of summing the intercepts."""
        width = (upper - lower).detach().where((lower < 0) & (upper > 0), 0.0)
        return intercept * (1 + self._get_dot_error(node_id)) + width * compute_relative_error(0, self.dtype)

    def bound_node_error(self, node_id: int, specs: LinearCoefficients) -> Tensor | float:
        """Return the (specs, functions) effect of the error of the node `node_id` on `specs`."""
        if node_id not in self._node_errors:
            return 0.0
        return specs.dot(self._node_errors[node_id], specs.coefficients.detach().abs())

    def bound_accumulation_error(self, node_id: int, specs: LinearCoefficients) -> Tensor:
        """Return the (specs, functions) effect of rounding `specs`, a sum of coefficients on the node `node_id`."""
        magnitude = specs.dot(self._get_flat_magnitude(node_id), specs.coefficients.detach().abs())
        return magnitude * compute_relative_error(0, self.dtype)

    def bound_underflow_error(self, specs: LinearCoefficients) -> Tensor:
        """Return the (specs or batch, 1) effect of coefficients that underflow to 0."""
        total = self._total_magnitude if specs.sample_indices is None else self._total_magnitude[specs.sample_indices]
        return total[:, None] * (torch.finfo(self.dtype).tiny * self.graph.max_activation_size) + self._norm_underflow

    def _get_flat_magnitude(self, node_id: int) -> Tensor:
        return flatten_values(self._magnitudes[node_id])

    def _get_dot_error(self, node_id: int) -> float:
        """Return the relative error of a dot product over a node that is then accumulated over the graph."""
        return compute_relative_error(math.prod(self.graph.shapes[node_id]) + len(self.propagator.nodes), self.dtype)

    def _get_fan_out(self, node: Node) -> int:
        """Bound the number of outputs of `node` that read one input element."""
        if is_diagonal(self.graph, node):
            return 1
        return math.prod(node.shape) if node.operator.fan_out is None else node.operator.fan_out
