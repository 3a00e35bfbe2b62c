"""Backward propagation of linear functions from a node to the input. Affine operations are transposed exactly."""

import math
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.acceleration.memory_format import select_memory_format
from certlight.bounds.graph import INPUT_ID, Graph, Node
from certlight.bounds.interval import TensorPair
from certlight.bounds.linear.coefficients import (
    LinearCoefficients,
    PatchesWindow,
    Shape,
    flatten_values,
    make_neuron_coefficients,
    unflatten_values,
)
from certlight.bounds.propagation import BoundPropagator
from certlight.bounds.receptive_field import to_pair
from certlight.utils.chunking import get_chunk_size

if TYPE_CHECKING:
    from certlight.bounds.linear.rounding import LinearRoundingErrors

_MIN_SPECS_PER_CHUNK = 8

RelaxationStep = Callable[[Node, LinearCoefficients], tuple[LinearCoefficients, Tensor | float]]
"""Maps coefficients on a relaxed node's output to coefficients on its input, and a term to add to the constant."""


def is_diagonal(graph: Graph, node: Node) -> bool:
    """Return whether `node` is affine, and each output element depends only on the same element of its inputs."""
    if not (node.operator.is_affine and node.operator.is_elementwise):
        return False
    return all(graph.shapes[source_id] == node.shape for source_id in graph.get_source_ids(node))


def count_multiplications(graph: Graph) -> int:
    """Return the number of multiplications in one sample's forward pass, counting at least one for each value."""
    total = 0
    for node in graph.nodes:
        if node.node_id in graph.shapes:
            fan_in = math.prod(graph.get_weight_shape(node)[1:]) if node.operator.is_weight_layer else 1
            total += math.prod(node.shape) * fan_in
    return total


class LinearBound(NamedTuple):
    """The bounded functions are within `slack` of a linear function of the input plus `constant`.

    Attributes:
        input_specs: The coefficients on the input, or None if the backward pass does not reach it.
        constant: (specs, functions), like `slack`.
    """

    input_specs: LinearCoefficients | None
    constant: Tensor
    slack: Tensor


class BackwardPropagator:
    """Applies the transposes of a propagator's operations, in the dtype and on the device of `reference_tensor`."""

    def __init__(self, propagator: BoundPropagator, reference_tensor: Tensor) -> None:
        self.propagator = propagator
        self.graph = propagator.graph
        self.reference_tensor = reference_tensor
        self._offsets: dict[int, Tensor | None] = {}
        self._max_coefficient_counts: dict[int, int] = {}
        self._diagonals: dict[int, list[Tensor]] = {}

    def propagate_backward(
        self,
        start_id: int,
        specs: LinearCoefficients,
        relax: RelaxationStep,
        boxes: Mapping[int, TensorPair],
        stop_ids: Container[int] = (),
        errors: "LinearRoundingErrors | None" = None,
    ) -> LinearBound:
        """Propagate `specs` from the node `start_id` to the input.

        An operation that is not affine and has no relaxation is concretized at its output interval.

        Args:
            boxes: The flat center and radius of the result of each such operation.
            stop_ids: Affine nodes that are also concretized at their entry in `boxes`.
            errors: If not None, the slack includes these rounding errors.
        """
        pending = {start_id: specs}
        constant = specs.coefficients.new_zeros(specs.coefficients.shape[:2])
        slack = constant
        if errors is not None:
            slack = slack + errors.bound_underflow_error(specs)
        for node in reversed(self.propagator.nodes):
            if node.node_id not in pending:
                continue
            specs = pending.pop(node.node_id)
            if 0 in node.shape:  # An empty slice has no coefficients.
                continue
            if errors is not None:
                slack = slack + errors.bound_node_error(node.node_id, specs)
            if node.operator.relaxation is not None:
                specs, intercept = relax(node, specs)
                constant = constant + intercept
                specs_by_source = [specs]
            elif node.operator.is_affine and node.node_id not in stop_ids:
                offset = self.get_offset(node)
                if offset is not None:
                    constant = constant + specs.dot(offset)
                specs_by_source = self._apply_transpose(node, specs)
            else:
                center, radius = boxes[node.node_id]
                constant = constant + specs.dot(center)
                slack = slack + specs.dot(radius, specs.coefficients.abs())
                continue
            for source_id, source_specs in zip(
                dict.fromkeys(self.graph.get_source_ids(node)), specs_by_source, strict=True
            ):
                if source_id in pending:
                    source_specs = source_specs + pending[source_id]
                    if errors is not None:
                        slack = slack + errors.bound_accumulation_error(source_id, source_specs)
                pending[source_id] = source_specs
        if errors is not None and INPUT_ID in pending:
            slack = slack + errors.bound_node_error(INPUT_ID, pending[INPUT_ID])
        return LinearBound(pending.get(INPUT_ID), constant, slack)

    def get_chunk_size(self, node_id: int) -> int:
        """Return the number of specs on the node `node_id` to propagate at a time."""
        if node_id not in self._max_coefficient_counts:
            self._max_coefficient_counts[node_id] = self._measure_max_coefficient_count(node_id)
        # The chunks are larger than those of a forward pass, because a backward pass is many small operations.
        return get_chunk_size(self._max_coefficient_counts[node_id] // 3, self.reference_tensor, _MIN_SPECS_PER_CHUNK)

    def _measure_max_coefficient_count(self, node_id: int) -> int:
        """Propagate the spec of one neuron, and return its largest size at a relaxed node or at either end."""
        shape = self.graph.shapes[node_id]
        if 0 in shape:
            return 0
        index = self.reference_tensor.new_zeros(1, dtype=torch.long)
        specs = make_neuron_coefficients(shape, index, index, self.reference_tensor.new_ones(1))
        counts = [specs.coefficients.shape[2]]

        def record_count(node: Node, specs: LinearCoefficients) -> tuple[LinearCoefficients, float]:
            counts.append(specs.coefficients.shape[2])
            return specs, 0.0

        boxes = {}
        for box_id, box_shape in self.graph.shapes.items():
            zeros = self.reference_tensor.new_zeros(1, math.prod(box_shape))
            boxes[box_id] = (zeros, zeros)
        input_specs = self.propagate_backward(node_id, specs, record_count, boxes).input_specs
        if input_specs is not None:
            counts.append(input_specs.coefficients.shape[2])
        return max(counts)

    def get_offset(self, node: Node) -> Tensor | None:
        """Return the flat (1, size) result of the affine `node` at zero inputs, or None if the node is linear."""
        if node.operator.is_linear:
            return None
        if node.node_id not in self._offsets:
            self._offsets[node.node_id] = flatten_values(
                self.propagator.evaluate_node(node, self._make_zero_inputs(node, 1))
            )
        return self._offsets[node.node_id]

    def _make_zero_inputs(self, node: Node, batch_size: int) -> dict[int, Tensor]:
        return {
            source_id: self.reference_tensor.new_zeros(batch_size, *self.graph.shapes[source_id])
            for source_id in self.graph.get_source_ids(node)
        }

    def _apply_transpose(self, node: Node, specs: LinearCoefficients) -> list[LinearCoefficients]:
        """Return the coefficients on each distinct input of the affine `node`."""
        shapes = [self.graph.shapes[source_id] for source_id in dict.fromkeys(self.graph.get_source_ids(node))]
        if is_diagonal(self.graph, node):
            if node.operator.has_unit_jacobian:
                return [specs] * len(shapes)
            if node.node_id not in self._diagonals:
                ones = self.reference_tensor.new_ones(1, math.prod(node.shape))
                self._diagonals[node.node_id] = self._transpose_with_autograd(node, ones)
            return [
                specs.multiply_elementwise(specs.gather_values(diagonal)) for diagonal in self._diagonals[node.node_id]
            ]
        if node.operator.is_conv2d and not isinstance(node.arguments["padding"], str):
            return [self._transpose_convolution(node, specs, shapes[0])]
        specs = specs.to_dense()
        if node.operator.is_dense and len(node.shape) == 1:
            results = [specs.coefficients @ self.propagator.get_constant(node, "weight")]
        elif node.operator.is_reshape:
            results = [flatten_values(unflatten_values(specs.coefficients, node.shape).reshape(-1, *shapes[0]))]
        else:
            results = self._transpose_with_autograd(node, specs.coefficients)
        return [
            LinearCoefficients(result.reshape(*specs.coefficients.shape[:2], -1), shape, specs.sample_indices)
            for result, shape in zip(results, shapes, strict=True)
        ]

    def _transpose_with_autograd(self, node: Node, coefficients: Tensor) -> list[Tensor]:
        """Return flat coefficients on each distinct input of any affine `node`."""
        cotangent = unflatten_values(coefficients, node.shape)
        zero_inputs = self._make_zero_inputs(node, len(cotangent))
        apply_vjp = torch.func.vjp(lambda values: self.propagator.evaluate_node(node, values), zero_inputs)[1]
        (gradients,) = apply_vjp(cotangent)
        return [flatten_values(gradient) for gradient in gradients.values()]

    def _transpose_convolution(self, node: Node, specs: LinearCoefficients, input_shape: Shape) -> LinearCoefficients:
        """Transpose a 2D convolution. A window is kept as long as it is smaller than the feature map."""
        assert node.operator.geometry is not None
        extents, strides, padding = zip(*node.operator.geometry.windows, strict=True)

        def compute_receptive_size(output_size: Shape) -> Shape:
            return tuple((output_size[axis] - 1) * strides[axis] + extents[axis] for axis in (0, 1))

        if specs.window is not None:
            window_area = math.prod(compute_receptive_size(specs.window.size))
            if window_area >= math.prod(input_shape[1:]):
                specs = specs.to_dense()
        if specs.window is None:
            input_window = None
            output_size = node.shape[1:]
            receptive_size = compute_receptive_size(output_size)
            output_padding = [input_shape[1 + axis] + 2 * padding[axis] - receptive_size[axis] for axis in (0, 1)]
        else:
            window = specs.window
            input_window = PatchesWindow(
                window.anchors,
                stride=tuple(window.stride[axis] * strides[axis] for axis in (0, 1)),
                offset=tuple(window.offset[axis] * strides[axis] - padding[axis] for axis in (0, 1)),
                size=compute_receptive_size(window.size),
            )
            output_size = window.size
            padding = (0, 0)
            output_padding = [0, 0]
            # Zero the coefficients outside the feature map: those positions are padding, which depends on no input.
            specs = specs.multiply_elementwise(
                specs.gather_values(self.reference_tensor.new_ones(1, math.prod(node.shape)))
            )
        weight = self.propagator.get_constant(node, "weight")
        memory_format = select_memory_format(weight)
        coefficients = F.conv_transpose2d(
            unflatten_values(specs.coefficients, (node.shape[0], *output_size)).to(memory_format=memory_format),
            weight.to(memory_format=memory_format),
            None,
            strides,
            padding,
            output_padding,
            node.arguments["groups"],
            to_pair(node.arguments["dilation"]),
        )
        coefficients = flatten_values(coefficients).view(*specs.coefficients.shape[:2], -1)
        return LinearCoefficients(coefficients, input_shape, specs.sample_indices, input_window)
