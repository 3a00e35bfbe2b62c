"""One sample's verification problem, reduced to its unstable ReLUs and the fixed affine maps between them."""

import time
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.graph import Node
from certlight.bounds.linear.coefficients import LinearCoefficients, make_neuron_coefficients, unflatten_values
from certlight.bounds.linear.crown import CrownBounds
from certlight.rounding import compute_relative_error


@dataclass
class ReducedNetwork:
    """The equations `z = input_weights @ v + neuron_weights @ relu(z[:neuron_count]) + offset`, to within `slack`.

    `v` is the normalized input, which ranges over the unit box or the unit L2 ball. The first rows are the unstable
    neurons, layer by layer, and each depends only on earlier layers. The remaining rows are the margins.

    Attributes:
        input_weights: (rows, input size).
        neuron_weights: (rows, neurons).
        offset: (rows,).
        slack: (rows,) bounds on the error of each equation.
        lower: (neurons,) lower bounds on the pre-activations.
        upper: (neurons,) upper bounds on the pre-activations.
        layer_sizes: The number of neurons in each layer.
        is_l2_ball: Whether `v` is bounded in the L2 norm.
    """

    input_weights: Tensor
    neuron_weights: Tensor
    offset: Tensor
    slack: Tensor
    lower: Tensor
    upper: Tensor
    layer_sizes: list[int]
    is_l2_ball: bool

    @property
    def neuron_count(self) -> int:
        return len(self.lower)

    @property
    def input_size(self) -> int:
        return self.input_weights.shape[1]

    @cached_property
    def layers(self) -> list[slice]:
        """The rows of each layer that has at least one neuron."""
        boundaries = accumulate(self.layer_sizes, initial=0)
        return [slice(start, stop) for start, stop in pairwise(boundaries) if stop > start]

    @cached_property
    def _float32_coefficients(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.input_weights.float(), self.neuron_weights.float(), self.offset.float(), self.slack.float()

    def to_float32(self) -> "ReducedNetwork":
        """Return an approximation for heuristics. Bounds that are computed from it are not sound."""
        return ReducedNetwork(
            *self._float32_coefficients, self.lower.float(), self.upper.float(), self.layer_sizes, self.is_l2_ball
        )

    def remove_stable_neurons(self) -> "ReducedNetwork":
        """Return a copy in which active neurons are substituted into later rows, and inactive ones are dropped."""
        matrix = torch.cat([self.neuron_weights, self.input_weights, self.offset[:, None]], 1)
        slack = self.slack.clone()
        for layer in self.layers:
            active_neurons = (self.lower[layer] >= 0).nonzero()[:, 0] + layer.start
            weights = matrix[layer.stop :, active_neurons]
            matrix[layer.stop :] += weights @ matrix[active_neurons]
            slack[layer.stop :] += weights.abs() @ slack[active_neurons]
        is_unstable = _is_unstable(self.lower, self.upper)
        keep_mask = F.pad(is_unstable, (0, len(matrix) - self.neuron_count), value=True)
        neuron_weights, input_weights, offset = matrix[keep_mask].split([self.neuron_count, self.input_size, 1], 1)
        return ReducedNetwork(
            input_weights=input_weights.contiguous(),
            neuron_weights=neuron_weights[:, is_unstable],
            offset=offset[:, 0].clone(),
            slack=slack[keep_mask],
            lower=self.lower[is_unstable],
            upper=self.upper[is_unstable],
            layer_sizes=[int(is_unstable[layer].sum()) for layer in self.layers],
            is_l2_ball=self.is_l2_ball,
        )


def _is_unstable(lower: Tensor, upper: Tensor) -> Tensor:
    # NaN fails every comparison, so it counts as unstable and propagates to every bound that depends on it.
    return ~((lower >= 0) | (upper <= 0))


def _get_input_region(crown: CrownBounds) -> tuple[Tensor, Tensor | float]:
    """Return the flat center and the radius of the input region, by which inputs are normalized."""
    if crown.l2_radius is None:
        return crown.center, crown.radius
    return crown.x, crown.l2_radius


def denormalize_inputs(crown: CrownBounds, normalized_inputs: Tensor) -> Tensor:
    """Convert (count, input size) inputs of a `ReducedNetwork` to inputs of the network that `crown` bounds."""
    center, radius = _get_input_region(crown)
    return unflatten_values(center + radius * normalized_inputs, crown.graph.shapes[0])


def build_reduced_network(
    crown: CrownBounds, label: int, target_classes: Tensor, max_coefficients: int
) -> ReducedNetwork | None:
    """Reduce the network for the one sample of `crown`, with a row for the margin of `label` over each target class.

    Returns:
        None if the result would have more than `max_coefficients` coefficients, or if `crown.deadline` passes.
    """
    graph = crown.graph
    x = crown.x
    relu_nodes = [node for node in crown.backward.propagator.nodes if node.node_id in crown.relu_input_bounds]
    unstable_neurons = {
        node_id: _is_unstable(lower, upper)[0].nonzero()[:, 0]
        for node_id, (lower, upper) in crown.relu_input_bounds.items()
    }
    layer_sizes = [len(unstable_neurons[node.node_id]) for node in relu_nodes]
    first_rows = dict(zip(unstable_neurons, accumulate(layer_sizes, initial=0), strict=False))
    neuron_count = sum(layer_sizes)
    row_count = neuron_count + len(target_classes)
    input_size = x.shape[1]
    if row_count * (neuron_count + input_size) > max_coefficients:
        return None
    input_weights = x.new_zeros(row_count, input_size)
    neuron_weights = x.new_zeros(row_count, neuron_count)
    offset, slack = x.new_zeros(2, row_count)

    def fill_rows(first_row: int, node_id: int, specs: LinearCoefficients) -> None:
        """Write the equations of `specs`, which are linear functions of one node, to consecutive rows."""
        rows = slice(first_row, first_row + len(specs.coefficients))

        def record_relu(node: Node, coefficients: LinearCoefficients) -> tuple[LinearCoefficients, float]:
            """Store the coefficients of the unstable neurons, and propagate those of the active ones."""
            neurons = unstable_neurons[node.node_id]
            columns = slice(first_rows[node.node_id], first_rows[node.node_id] + len(neurons))
            neuron_weights[rows, columns] = coefficients.select_neurons(neurons)[:, 0]
            is_active = (crown.relu_input_bounds[node.node_id][0] >= 0).to(x)
            return coefficients.multiply_elementwise(coefficients.gather_values(is_active)), 0.0

        linear_bound = crown.backward.propagate_backward(node_id, specs, record_relu, crown.boxes, errors=crown.errors)
        offset[rows] = linear_bound.constant[:, 0]
        slack[rows] = linear_bound.slack[:, 0]
        if linear_bound.input_specs is not None:
            input_weights[rows] = linear_bound.input_specs.to_dense().coefficients[:, 0]

    for node in relu_nodes:
        (source_id,) = graph.get_source_ids(node)
        chunk_size = crown.backward.get_chunk_size(source_id)
        for start in range(0, len(unstable_neurons[node.node_id]), chunk_size):
            if time.monotonic() > crown.deadline:
                return None
            neurons = unstable_neurons[node.node_id][start : start + chunk_size]
            specs = make_neuron_coefficients(node.shape, torch.zeros_like(neurons), neurons, x.new_ones(1))
            fill_rows(first_rows[node.node_id] + start, source_id, specs)

    label_index = target_classes.new_tensor([label])
    margin_specs = -F.one_hot(target_classes, graph.class_count).to(x).index_fill(1, label_index, -1)
    chunk_size = crown.backward.get_chunk_size(graph.output_id)
    for start in range(0, len(target_classes), chunk_size):
        specs = LinearCoefficients(margin_specs[start : start + chunk_size, None], (graph.class_count,))
        fill_rows(neuron_count + start, graph.output_id, specs)

    center, radius = _get_input_region(crown)
    offset += input_weights @ center[0]
    input_weights *= radius
    lower_bounds = [crown.relu_input_bounds[node_id][0][0, neurons] for node_id, neurons in unstable_neurons.items()]
    upper_bounds = [crown.relu_input_bounds[node_id][1][0, neurons] for node_id, neurons in unstable_neurons.items()]
    lower = torch.cat([x.new_empty(0), *lower_bounds])
    upper = torch.cat([x.new_empty(0), *upper_bounds])

    # Each row is used in up to three long sums: one in substituting stable neurons, and two in a dual bound.
    max_activations = lower.abs().maximum(upper.abs())
    magnitudes = neuron_weights.abs() @ max_activations + input_weights.abs().sum(1) + offset.abs() + slack
    slack += magnitudes * compute_relative_error(3 * (neuron_count + input_size), x.dtype)
    return ReducedNetwork(
        input_weights, neuron_weights, offset, slack, lower, upper, layer_sizes, is_l2_ball=crown.l2_radius is not None
    )
