"""Operations that copy or rearrange values without changing them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.acceleration.memory_format import preserve_memory_format
from certlight.bounds.graph import Graph, Node
from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval, TensorPair
from certlight.bounds.operation_errors import CONVERSION_ERROR
from certlight.bounds.operators import Call, Operator, rule
from certlight.bounds.receptive_field import LocalOpGeometry, Window, get_constant_shapes
from certlight.bounds.rules.checks import require_non_batch_dims
from certlight.bounds.rules.pooling import get_spatial_fan_out
from certlight.errors import UnsupportedNetwork

# Each output element is a copy of a different input element.
_REARRANGEMENT = {"is_affine": True, "is_linear": True, "is_exact": True, "fan_out": 1}


def _rearrange_interval(rearrange: Callable[[Tensor], Tensor], input: Interval) -> Interval:
    """Apply `rearrange` to the representation that `input` already has."""
    if isinstance(input, Ends):
        return Ends(rearrange(input.lower), rearrange(input.upper))
    center, radius = input.to_center_radius()
    return CenterRadiusInterval(rearrange(center), rearrange(radius))


def _canonicalize_reshape(node: Node, x: Tensor) -> None:
    """Drop the target shape, which may contain the traced batch size. `node.shape` replaces it."""
    node.args = node.args[:1]
    node.kwargs = {}


def _evaluate_reshape(call: Call, input: Tensor) -> Tensor:
    return input.reshape(len(input), *call.shape)


@rule(
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"),
    **_REARRANGEMENT,
    is_reshape=True,
    lipschitz_constant=1.0,
    evaluate=_evaluate_reshape,
    canonicalize=_canonicalize_reshape,
)
def bound_reshape(call: Call, input: Interval, *_: Any, **__: Any) -> Interval:
    return _rearrange_interval(lambda x: preserve_memory_format(x).reshape(x.shape[0], *call.shape), input)


@rule("permute", **_REARRANGEMENT)
def bound_permute(call: Call, input: Interval, *order: Any, dims: Sequence[int] = ()) -> Interval:
    dims = dims or (order if isinstance(order[0], int) else order[0])
    require_non_batch_dims(dims[1:], len(dims))
    return _rearrange_interval(lambda x: x.permute(*dims), input)


@rule("transpose", **_REARRANGEMENT)
def bound_transpose(call: Call, input: Interval, dim0: int, dim1: int) -> Interval:
    require_non_batch_dims((dim0, dim1), len(call.shape) + 1)
    return _rearrange_interval(lambda x: x.transpose(dim0, dim1), input)


def _specialize_indexing(graph: Graph, node: Node) -> Operator:
    """Declare the geometry of an index that only crops a feature map."""
    index = node.arguments["index"]
    input_shape = graph.get_source_shape(node)
    if len(input_shape) != 3 or not isinstance(index, tuple):
        return node.operator
    if index[:-2] not in ((...,), (slice(None), slice(None))):
        return node.operator
    if not all(isinstance(item, slice) and item.step in (None, 1) for item in index[-2:]):
        return node.operator
    top = index[-2].indices(input_shape[1])[0]
    left = index[-1].indices(input_shape[2])[0]
    return replace(node.operator, geometry=LocalOpGeometry((Window(padding=-top), Window(padding=-left)), is_copy=True))


@rule("__getitem__", **_REARRANGEMENT, specialize=_specialize_indexing)
def bound_indexing(call: Call, input: Interval, index: Any) -> Interval:
    if not isinstance(input, Interval):
        raise UnsupportedNetwork("its index depends on the input")
    items = index if isinstance(index, tuple) else (index,)
    is_basic = all(item is None or item is ... or isinstance(item, (int, slice)) for item in items)
    if not (is_basic and (items[0] is ... or items[0] == slice(None))):
        raise UnsupportedNetwork("only slices that keep the whole batch are supported")
    return _rearrange_interval(lambda x: x[index], input)


@rule("chunk", "split", rounding_error=CONVERSION_ERROR)
def bound_split(call: Call, input: Interval, *args: Any, **kwargs: Any) -> list[Interval]:
    center, radius = input.to_center_radius()
    centers = call.function(center, *args, **kwargs)
    radii = call.function(radius, *args, **kwargs)
    return [CenterRadiusInterval(*chunk) for chunk in zip(centers, radii, strict=True)]


def _specialize_concatenation(graph: Graph, node: Node) -> Operator:
    # `is_pointwise` takes effect only if the height and width are unchanged, that is, along the channels.
    return replace(
        node.operator, is_pointwise=not get_constant_shapes(graph, node), fan_out=len(graph.get_source_ids(node))
    )


def _get_center_radius(operand: Interval | Tensor) -> TensorPair:
    return operand.to_center_radius() if isinstance(operand, Interval) else (operand, torch.zeros_like(operand))


@rule(
    *("cat", "concat", "concatenate", "stack"),
    is_affine=True,
    rounding_error=CONVERSION_ERROR,
    specialize=_specialize_concatenation,
)
def bound_concatenation(call: Call, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Interval:
    dim = dim if axis is None else axis
    require_non_batch_dims(dim, len(call.shape) + 1)
    operands = [_get_center_radius(tensor) for tensor in tensors]
    centers = [operand[0] for operand in operands]
    radii = [operand[1] for operand in operands]
    return CenterRadiusInterval(call.function(centers, dim), call.function(radii, dim))


def _specialize_padding(graph: Graph, node: Node) -> Operator:
    if node.arguments["mode"] != "constant":
        return replace(node.operator, fan_out=get_spatial_fan_out(node))
    geometry = None
    if len(node.arguments["pad"]) == 4:
        left, _, top, _ = node.arguments["pad"]
        windows = (Window(padding=top), Window(padding=left))
        geometry = LocalOpGeometry(windows, node.arguments["value"] or 0.0, is_copy=True)
    return replace(node.operator, fan_out=1, geometry=geometry)


@rule("pad", is_affine=True, rounding_error=CONVERSION_ERROR, specialize=_specialize_padding)
def bound_padding(
    call: Call, input: Interval, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Interval:
    center, radius = input.to_center_radius()
    return CenterRadiusInterval(F.pad(center, pad, mode, value), F.pad(radius, pad, mode))


def _evaluate_identity(call: Call, input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input


_IDENTITY = {
    **_REARRANGEMENT,
    "is_identity": True,
    "is_elementwise": True,
    "has_unit_jacobian": True,
    "lipschitz_constant": 1.0,
    "evaluate": _evaluate_identity,
}


@rule("contiguous", "clone", "detach", "float", "double", "to", "type_as", "cpu", "cuda", **_IDENTITY)
def bound_identity(call: Call, input: Interval, *_: Any, **__: Any) -> Interval:
    """Return `input`. The tracer rejects conversions to less than single precision."""
    return input


@rule("dropout", "dropout1d", "dropout2d", "alpha_dropout", "feature_alpha_dropout", **_IDENTITY)
def bound_dropout(call: Call, input: Interval, p: float, training: bool = False, train: bool = False) -> Interval:
    if p != 0 and (training or train):
        raise UnsupportedNetwork("it stays random in evaluation mode; pass `training=self.training`")
    return input
