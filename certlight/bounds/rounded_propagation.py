"""Interval propagation that includes rounding error, for certificates. Training uses the plain `BoundPropagator`.

Each interval contains the values of the network in exact arithmetic and in its own floating-point type, for any order
of summation, despite the rounding errors of the propagation itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.dense_products import apply_dense_layer
from certlight.bounds.graph import INPUT_ID, Graph, Node, map_leaves
from certlight.bounds.interval import (
    CenterRadiusInterval,
    Ends,
    Interval,
    LazyAffineInterval,
    TensorPair,
    WeightRadius,
    compute_magnitude,
)
from certlight.bounds.operation_errors import OperationError, get_operation_error
from certlight.bounds.propagation import BoundPropagator, NodeValues
from certlight.rounding import RoundingModel
from certlight.utils.batch_norm import compute_scale_and_shift, reshape_per_channel


def _get_sample_max(magnitude: Tensor) -> Tensor:
    """Return each sample's largest value, shaped to broadcast over `magnitude`."""
    if magnitude.dim() == 1:
        return magnitude
    dims = tuple(range(1, magnitude.dim()))
    if magnitude.numel() == 0:  # An empty slice has no maximum, and its sum is 0.
        return magnitude.sum(dims, keepdim=True)
    return magnitude.amax(dims, keepdim=True)


@dataclass(frozen=True)
class _LayerError:
    """The part of a dense or convolutional layer's error that depends only on its weights.

    Attributes:
        relative: The relative error of each term of a sum.
        bias: (output channels,) the error of the constant terms.
        gain: An upper bound on the ratio of any partial sum to the largest input.
        amplification: The largest factor by which a folded BatchNorm multiplies the layer's underflow error.
    """

    relative: float
    bias: Tensor | None
    gain: Tensor
    amplification: Tensor | float = 1.0


class RoundedAffineInterval(LazyAffineInterval):
    """An affine interval whose radius grows by `relative * (|W| (|c| + r) + |b|)`, with no third product."""

    def __init__(self, affine: LazyAffineInterval, error: _LayerError, rounding: RoundingModel) -> None:
        super().__init__(affine.source, affine.layer, affine.parameters, affine.can_fold_batch_norm, affine.groups)
        self.apply_layer = apply_dense_layer if affine.layer is F.linear else affine.layer
        self.error = error
        self.rounding = rounding

    def to_center_radius(self) -> TensorPair:
        if self._center_radius is None:
            center, radius = self.source.to_center_radius()
            magnitude = compute_magnitude(CenterRadiusInterval(center, radius))
            sample_max = _get_sample_max(magnitude)
            radius = magnitude.mul_(self.error.relative).add_(radius)
            output_radius = self._bound_deviation(center, radius, radius, sample_max, 1.0)
            output_center = self.apply_layer(center, self.parameters.weight, self.parameters.bias)
            self._center_radius = (output_center, output_radius)
        return self._center_radius

    @torch.no_grad()
    def compute_rounding_error(self) -> Tensor:
        center, radius = self.source.to_center_radius()
        magnitude = compute_magnitude(CenterRadiusInterval(center, radius))
        deviation = magnitude * self.error.relative
        return self._bound_deviation(center, radius, deviation, _get_sample_max(magnitude), self.error.relative)

    def _bound_deviation(
        self, center: Tensor, radius: Tensor, deviation: Tensor, sample_max: Tensor, weight_radius_factor: float
    ) -> Tensor:
        """Bound the output's deviation when the inputs deviate by `deviation`, with the bias and underflow errors."""
        output = self.apply_layer(deviation, self.parameters.get_absolute_weight(), self.error.bias)
        if self.parameters.radius is not None:
            output = output.add_(self.bound_weight_perturbation(center, radius), alpha=weight_radius_factor)
        absolute_error = self.rounding.compute_absolute_error(sample_max, self.error.gain)
        return output.add_(absolute_error * self.error.amplification)


class RoundedPropagator(BoundPropagator):
    """A `BoundPropagator` that widens every interval by the rounding error of the operation that produces it."""

    rounding: RoundingModel

    def __init__(
        self, graph: Graph, reference_tensor: Tensor, weight_radii: Mapping[int, WeightRadius] | None = None
    ) -> None:
        super().__init__(graph, reference_tensor, weight_radii=weight_radii)
        self.rounding = RoundingModel(graph.dtype, reference_tensor.dtype)
        self._operation_errors = {node.node_id: get_operation_error(graph, node) for node in self.nodes}
        self._layer_errors: dict[int, _LayerError] = {}

    def apply_rule(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        error = self._operation_errors[node.node_id]
        if error is None:
            return super().apply_rule(node, args, kwargs)
        if node.operator.is_weight_product:
            affine = super().apply_rule(node, args, kwargs)
            return RoundedAffineInterval(affine, self._get_layer_error(node, affine), self.rounding)
        if node.operator.is_batch_norm and isinstance(args[0], RoundedAffineInterval) and args[0].can_fold_batch_norm:
            folded = super().apply_rule(node, args, kwargs)
            return RoundedAffineInterval(folded, self._get_folded_error(node, args[0].error), self.rounding)
        return self._apply_rule_with_error(node, error, args, kwargs)

    def get_operation_error(self, node: Node) -> OperationError | None:
        return self._operation_errors[node.node_id]

    def compute_rounding_error(self, node: Node, magnitudes: Mapping[int, Tensor]) -> Tensor | None:
        error = self._operation_errors[node.node_id]
        if error is None:
            return None
        points = {
            node_id: CenterRadiusInterval(magnitude, torch.zeros_like(magnitude))
            for node_id, magnitude in magnitudes.items()
        }
        if error.input_count is None:
            # The magnitudes may cancel in a difference where the values add up, so the error is taken at the inputs.
            error = error._replace(input_count=0)
            return self._apply_rule_with_error(node, error, *self.resolve_arguments(node, points)).radius
        result = self.propagate_node(node, points)
        return (
            result.compute_rounding_error()
            if isinstance(result, RoundedAffineInterval)
            else result.to_center_radius()[1]
        )

    def propagate_point(self, x: Tensor, nodes: list[Node] | None = None) -> NodeValues:
        values: NodeValues = {INPUT_ID: CenterRadiusInterval(x, torch.zeros_like(x))}
        for node in self.nodes if nodes is None else nodes:
            values[node.node_id] = self.propagate_node(node, values)
        return values

    def widen_layer_input(self, node: Node, interval: Interval) -> Interval:
        error = self._layer_errors[node.node_id]
        center, radius = interval.to_center_radius()
        magnitude = compute_magnitude(CenterRadiusInterval(center, radius))
        absolute_error = self.rounding.compute_absolute_error(_get_sample_max(magnitude), error.gain)
        return CenterRadiusInterval(center, radius.add(magnitude, alpha=error.relative).add_(absolute_error))

    def widen_for_conversion(self, interval: Interval) -> Interval:
        return self._widen_interval(interval, 0)[0] if isinstance(interval, Ends) else interval

    def _widen_interval(
        self, interval: Interval, operation_count: int, is_normwise: bool = False, offset: float = 0.0
    ) -> tuple[CenterRadiusInterval, Tensor]:
        """Return `interval` widened by a relative error, and (batch,) the largest magnitude of each sample."""
        center, radius = interval.to_center_radius()
        magnitude = compute_magnitude(CenterRadiusInterval(center, radius))
        sample_max = _get_sample_max(magnitude)
        if is_normwise:
            magnitude = sample_max
        if offset:
            magnitude = magnitude + offset
        relative_error = self.rounding.compute_relative_error(operation_count)
        return CenterRadiusInterval(center, radius.add(magnitude, alpha=relative_error)), sample_max.flatten()

    def _apply_rule_with_error(
        self, node: Node, error: OperationError, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        sample_maxima = []

        def widen_input(argument: Any) -> Any:
            if not isinstance(argument, Interval):
                return argument
            if error.input_count is None:
                return self.widen_for_conversion(argument)
            widened, sample_max = self._widen_interval(argument, error.input_count, error.is_normwise)
            sample_maxima.append(sample_max)
            return widened

        result = super().apply_rule(node, *map_leaves(widen_input, (args, kwargs)))
        if error.output_count is None:
            return result
        result, sample_max = self._widen_interval(result, error.output_count, offset=error.output_offset)
        absolute_error = self.rounding.compute_absolute_error(sum(sample_maxima, sample_max))
        result.radius.add_(absolute_error.view(-1, *[1] * (result.radius.dim() - 1)))
        if node.operator.is_batch_norm:
            _, shift_error = self._get_batch_norm_terms(node)
            result.radius.add_(reshape_per_channel(shift_error, result.radius.dim()))
        return result

    @torch.no_grad()
    def _get_batch_norm_terms(self, node: Node) -> TensorPair:
        """Return the absolute scale of a BatchNorm and the error of its shift, each of shape (channels,)."""
        mean = self.get_constant(node, "running_mean")
        variance = self.get_constant(node, "running_var")
        weight = self.get_constant(node, "weight")
        bias = self.get_constant(node, "bias")
        scale = compute_scale_and_shift((mean, variance), weight, None, node.arguments["eps"])[0].abs()
        # The two terms of the shift may cancel, so the error is relative to each of them.
        shift_terms = scale * mean.abs()
        if bias is not None:
            shift_terms = shift_terms + bias.abs()
        shift_error = shift_terms * self.rounding.compute_relative_error(0)
        return scale, shift_error + self.rounding.compute_absolute_error(mean.abs() + shift_terms)

    def _get_layer_error(self, node: Node, affine: LazyAffineInterval) -> _LayerError:
        if node.node_id not in self._layer_errors:
            operation_error = self._operation_errors[node.node_id]
            assert operation_error is not None
            relative = self.rounding.compute_relative_error(operation_error.input_count or 0)
            parameters = affine.parameters
            gain = parameters.get_absolute_weight().detach().sum()
            bias = None if parameters.bias is None else parameters.bias.detach().abs()
            if parameters.radius is not None:
                gain = gain + parameters.radius.weight.detach() * parameters.weight.numel()
            if bias is not None:
                if parameters.radius is not None:
                    bias = bias + parameters.radius.bias.detach()
                gain = gain + bias.sum()
                bias = bias * relative
            self._layer_errors[node.node_id] = _LayerError(relative, bias, gain)
        return self._layer_errors[node.node_id]

    def _get_folded_error(self, node: Node, convolution: _LayerError) -> _LayerError:
        """Return the error of a convolution, whose own error is `convolution`, followed by the BatchNorm `node`."""
        if node.node_id not in self._layer_errors:
            scale, bias_error = self._get_batch_norm_terms(node)
            batch_norm_error = self.rounding.compute_relative_error(0)
            if convolution.bias is not None:
                bias_error = bias_error + scale * convolution.bias * (1 + batch_norm_error / convolution.relative)
            amplification = scale.amax().clamp(min=1)
            self._layer_errors[node.node_id] = _LayerError(
                convolution.relative + batch_norm_error, bias_error, convolution.gain * amplification, amplification
            )
        return self._layer_errors[node.node_id]
