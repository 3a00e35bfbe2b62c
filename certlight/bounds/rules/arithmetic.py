"""Element-wise arithmetic."""

from dataclasses import replace
from typing import Any

import torch

from certlight.bounds.graph import Graph, Node
from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval
from certlight.bounds.operation_errors import ARITHMETIC_ERROR, CONVERSION_ERROR, OperationError
from certlight.bounds.operators import Call, Operator, rule
from certlight.bounds.rules.checks import require_constants
from certlight.errors import UnsupportedNetwork

_ADDITION = {"is_addition": True, "is_affine": True, "is_elementwise": True, "rounding_error": ARITHMETIC_ERROR}


def _specialize_difference(graph: Graph, node: Node) -> Operator:
    if len(graph.get_source_ids(node)) == 1:
        return node.operator
    # With no constant to convert, only the result is rounded.
    return replace(node.operator, is_linear=True, rounding_error=OperationError(input_count=None))


def _specialize_sum(graph: Graph, node: Node) -> Operator:
    source_ids = graph.get_source_ids(node)
    return replace(_specialize_difference(graph, node), has_unit_jacobian=len(set(source_ids)) == len(source_ids))


@rule("add", **_ADDITION, specialize=_specialize_sum)
@rule("sub", "subtract", "rsub", "__rsub__", **_ADDITION, specialize=_specialize_difference)
def bound_addition(call: Call, input: Any, other: Any, *, alpha: float = 1) -> Interval:
    """Bound a sum or a difference: apply the operation to the centers, and add the radii."""
    if alpha != 1:
        raise UnsupportedNetwork(f"alpha must be 1; got {alpha}")
    if isinstance(input, Interval) and isinstance(other, Interval):
        input_center, input_radius = input.to_center_radius()
        other_center, other_radius = other.to_center_radius()
        return CenterRadiusInterval(call.function(input_center, other_center), input_radius + other_radius)
    if isinstance(input, Interval):
        center, radius = input.to_center_radius()
        center = call.function(center, other)
    else:
        center, radius = other.to_center_radius()
        center = call.function(input, center)
    return CenterRadiusInterval(center, radius.expand_as(center))


@rule("neg", "negative", is_affine=True, is_linear=True, is_elementwise=True, rounding_error=CONVERSION_ERROR)
def bound_negation(call: Call, input: Interval) -> Interval:
    center, radius = input.to_center_radius()
    return CenterRadiusInterval(-center, radius)


def _specialize_product(graph: Graph, node: Node) -> Operator:
    return replace(node.operator, is_affine=len(graph.get_source_ids(node)) == 1)


@rule("mul", "multiply", is_elementwise=True, rounding_error=ARITHMETIC_ERROR, specialize=_specialize_product)
def bound_product(call: Call, input: Any, other: Any) -> Interval:
    if isinstance(input, Interval) and isinstance(other, Interval):
        input_bounds = input.ends()
        other_bounds = other.ends()
        corners = torch.stack([first * second for first in input_bounds for second in other_bounds])
        return Ends(corners.amin(0), corners.amax(0))
    interval, factor = (input, other) if isinstance(input, Interval) else (other, input)
    center, radius = interval.to_center_radius()
    return CenterRadiusInterval(center * factor, radius * abs(factor))


@rule("div", "divide", "true_divide", is_affine=True, is_elementwise=True, rounding_error=ARITHMETIC_ERROR)
def bound_quotient(call: Call, input: Interval, other: Any, *, rounding_mode: str | None = None) -> Interval:
    require_constants(other)
    if rounding_mode is not None:
        raise UnsupportedNetwork(f"rounding_mode must be None; got {rounding_mode!r}")
    center, radius = input.to_center_radius()
    return CenterRadiusInterval(center / other, radius / abs(other))
