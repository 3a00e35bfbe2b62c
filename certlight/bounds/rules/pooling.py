"""Pooling, reductions and resizing."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certlight.bounds.graph import Graph, Node
from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval
from certlight.bounds.linear.lowering import NodeBuilder
from certlight.bounds.operation_errors import OperationError
from certlight.bounds.operators import Call, Operator, rule
from certlight.bounds.receptive_field import LocalOpGeometry, make_windows, to_pair
from certlight.bounds.resizing import NEAREST_MODES, find_source_indices, resize_by_index, select_positions
from certlight.bounds.rules.activations import bound_monotone
from certlight.bounds.rules.checks import require_non_batch_dims
from certlight.errors import UnsupportedNetwork

# The largest max-pooling window that is lowered to ReLUs.
_MAX_WINDOW_SIZE = 64
_NON_NEGATIVE_MODES = (*NEAREST_MODES, "area", "linear", "bilinear")
_LINEAR = {"is_affine": True, "is_linear": True}


def get_spatial_fan_out(node: Node) -> int | None:
    """Return the `fan_out` of an operation that mixes values only along the last two dimensions."""
    return math.prod(node.shape[-2:]) if len(node.shape) <= 3 else None


def _get_reduction_factor(graph: Graph, node: Node) -> int:
    """Return the number of input elements per output element, rounded down."""
    return math.prod(graph.get_source_shape(node)) // max(1, math.prod(node.shape))


# Max pooling


def _bound_selection(call: Call, input: Interval) -> Interval:
    lower, upper = input.ends()
    return Ends(call.function(lower), call.function(upper))


def _add_excess(first: Tensor, excess: Tensor, second: Tensor) -> Tensor:
    return first + excess


def _bound_pairwise_max(call: Call, first: Interval, excess: Interval, second: Interval) -> Interval:
    """Bound first + excess, where the excess is relu(second - first)."""
    return Ends(*map(torch.maximum, first.ends(), second.ends()))


# A padded window repeats an element, so several outputs of a selection may read it.
_SELECTION = Operator(_bound_selection, is_affine=True, is_linear=True, is_exact=True, fan_out=_MAX_WINDOW_SIZE)
_PAIRWISE_MAX = Operator(_bound_pairwise_max, is_affine=True, is_linear=True, is_exact=True, fan_out=1)


def _iterate_window_positions(node: Node, input_shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Yield, for each element of the window, its flat input position for every output position.

    An element in the padding is replaced by another element of the same window.
    """
    kernel_size = to_pair(node.arguments["kernel_size"])
    stride = to_pair(node.arguments["stride"] or kernel_size)
    padding = to_pair(node.arguments["padding"])
    dilation = to_pair(node.arguments["dilation"])
    positions_by_axis = []
    for axis, input_size in enumerate(input_shape[1:]):
        starts = torch.arange(node.shape[1 + axis]) * stride[axis] - padding[axis]
        positions = starts + torch.arange(kernel_size[axis])[:, None] * dilation[axis]
        is_inside = (positions >= 0) & (positions < input_size)
        positions_by_axis.append(positions.where(is_inside, positions.where(is_inside, 0).amax(0)))
    for element in itertools.product(*positions_by_axis):
        yield element[0] if len(element) == 1 else element[0][:, None] * input_shape[2] + element[1]


def _lower_max_pool(graph: Graph, node: Node, builder: NodeBuilder, axis_count: int) -> None:
    """Lower max pooling to a tree of pairwise maxima, with max(a, b) = a + relu(b - a)."""
    if len(node.shape) != 1 + axis_count:  # Torch also accepts a batch without a channel dimension.
        return
    if math.prod(to_pair(node.arguments["kernel_size"])[:axis_count]) > _MAX_WINDOW_SIZE:
        return
    operands = [
        builder.add_node(partial(select_positions, positions=positions), node.arguments["input"], operator=_SELECTION)
        for positions in _iterate_window_positions(node, graph.get_source_shape(node))
    ]
    while len(operands) > 1:
        first, second, *operands = operands
        excess = builder.add_node(torch.relu, builder.add_node(torch.sub, second, first))
        operands.append(builder.add_node(_add_excess, first, excess, second, operator=_PAIRWISE_MAX))


def _specialize_max_pool2d(graph: Graph, node: Node) -> Operator:
    arguments = node.arguments
    windows = make_windows(arguments["kernel_size"], arguments["stride"], arguments["padding"], arguments["dilation"])
    return replace(node.operator, geometry=LocalOpGeometry(windows, -torch.inf, has_padding_argument=True))


@rule("max_pool1d", is_exact=True, lowering=partial(_lower_max_pool, axis_count=1))
@rule("max_pool2d", is_exact=True, lowering=partial(_lower_max_pool, axis_count=2), specialize=_specialize_max_pool2d)
def bound_max_pool(
    call: Call,
    input: Interval,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Interval:
    """Bound max pooling. With `return_indices`, torch dispatches to another function, which has no rule."""
    return bound_monotone(call, input, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)


rule("adaptive_max_pool1d", "adaptive_max_pool2d", is_exact=True)(bound_monotone)


# Average pooling and resizing


def _specialize_adaptive_average_pool(graph: Graph, node: Node) -> Operator:
    term_count = math.prod(graph.get_source_shape(node)[-2:])
    return replace(node.operator, rounding_error=OperationError(term_count), fan_out=get_spatial_fan_out(node))


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", **_LINEAR, specialize=_specialize_adaptive_average_pool)
def bound_non_negative_map(call: Call, input: Interval, *args: Any, **kwargs: Any) -> CenterRadiusInterval:
    """Bound any linear map with non-negative coefficients: apply it to the center and to the radius."""
    center, radius = input.to_center_radius()
    return CenterRadiusInterval(call.function(center, *args, **kwargs), call.function(radius, *args, **kwargs))


def _specialize_average_pool(graph: Graph, node: Node) -> Operator:
    term_count = math.prod(to_pair(node.arguments["kernel_size"]))
    return replace(node.operator, rounding_error=OperationError(term_count), fan_out=get_spatial_fan_out(node))


@rule("avg_pool1d", **_LINEAR, specialize=_specialize_average_pool)
def bound_average_pool1d(call: Call, input: Interval, kernel_size: Any, *args: Any, **kwargs: Any) -> Interval:
    return bound_non_negative_map(call, input, kernel_size, *args, **kwargs)


def _specialize_average_pool2d(graph: Graph, node: Node) -> Operator:
    operator = _specialize_average_pool(graph, node)
    arguments = node.arguments
    if arguments["ceil_mode"] or not arguments["count_include_pad"]:  # The divisor depends on the position.
        return operator
    windows = make_windows(arguments["kernel_size"], arguments["stride"], arguments["padding"])
    return replace(operator, geometry=LocalOpGeometry(windows, has_padding_argument=True))


@rule("avg_pool2d", **_LINEAR, specialize=_specialize_average_pool2d)
def bound_average_pool2d(
    call: Call,
    input: Interval,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Interval:
    options = (kernel_size, stride or kernel_size, padding, ceil_mode, count_include_pad, divisor_override)
    result = bound_non_negative_map(call, input, *options)
    return CenterRadiusInterval(result.center, result.radius.abs())  # `divisor_override` may be negative.


def _canonicalize_interpolation(node: Node, x: Tensor) -> None:
    """Replace nearest-neighbor resizing with the source indices that the network itself selects."""
    mode = node.kwargs["mode"]
    if mode in NEAREST_MODES:
        node.function = resize_by_index
        node.kwargs = {"source_indices": find_source_indices(x, node.kwargs), "mode": mode}


def _specialize_interpolation(graph: Graph, node: Node) -> Operator:
    # The error of a source coordinate grows with the input size, and moves weight between neighbors.
    operation_count = 8 * max(graph.get_source_shape(node)[1:]) + 4 * _get_reduction_factor(graph, node)
    error = OperationError(operation_count, is_normwise=True)
    return replace(node.operator, rounding_error=error, fan_out=get_spatial_fan_out(node))


@rule(
    "interpolate",
    **_LINEAR,
    is_resize=True,
    canonicalize=_canonicalize_interpolation,
    specialize=_specialize_interpolation,
)
def bound_interpolation(call: Call, input: Interval, *, mode: str, **kwargs: Any) -> Interval:
    if mode not in _NON_NEGATIVE_MODES:
        raise UnsupportedNetwork(
            f"mode must be one of {_NON_NEGATIVE_MODES}, which have no negative coefficients; got {mode!r}"
        )
    return bound_non_negative_map(call, input, mode=mode, **kwargs)


# Reductions


def _specialize_sum(graph: Graph, node: Node) -> Operator:
    return replace(node.operator, rounding_error=OperationError(_get_reduction_factor(graph, node)))


@rule("mean", "sum", is_affine=True, fan_out=1, specialize=_specialize_sum)
@rule("amax", "amin", is_exact=True)
def bound_reduction(call: Call, input: Interval, dim: Any = None, keepdim: bool = False) -> Interval:
    lower, upper = input.ends()
    require_non_batch_dims(dim, lower.dim())
    return bound_monotone(call, Ends(lower, upper), dim, keepdim)
