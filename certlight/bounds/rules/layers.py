"""Layers with weights: dense layers, convolutions and BatchNorm."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.acceleration.memory_format import select_memory_format
from certlight.bounds.graph import Graph, Node
from certlight.bounds.interval import AffineParameters, CenterRadiusInterval, Interval, LazyAffineInterval
from certlight.bounds.operation_errors import ARITHMETIC_ERROR, OperationError
from certlight.bounds.operators import Call, Operator, rule
from certlight.bounds.receptive_field import LocalOpGeometry, make_windows, to_pair
from certlight.bounds.rules.checks import require_constants
from certlight.errors import UnsupportedNetwork
from certlight.utils.batch_norm import compute_scale_and_shift, reshape_per_channel

_WEIGHT_LAYER = {"is_affine": True, "is_weight_product": True, "is_weight_layer": True}


def _specialize_matrix_product(graph: Graph, node: Node) -> Operator:
    return replace(
        node.operator,
        is_linear=node.arguments.get("bias") is None,
        rounding_error=OperationError(graph.get_source_shape(node)[-1]),
        fan_out=node.shape[-1] if node.shape else 1,
    )


@rule("linear", **_WEIGHT_LAYER, is_dense=True, supports_weight_radius=True, specialize=_specialize_matrix_product)
def bound_dense(call: Call, input: Interval, weight: Tensor, bias: Tensor | None = None) -> Interval:
    require_constants(weight, bias)
    if weight.dim() != 2:
        raise UnsupportedNetwork(f"its weight must be a matrix; got shape {tuple(weight.shape)}")
    call.parameters = call.parameters or AffineParameters(weight, bias, call.weight_radius)
    return LazyAffineInterval(input, F.linear, call.parameters)


@rule("matmul", "mm", "__matmul__", is_affine=True, is_weight_product=True, specialize=_specialize_matrix_product)
def bound_matmul(call: Call, input: Interval, other: Tensor) -> Interval:
    require_constants(other)
    return bound_dense(call, input, other.transpose(0, -1))


def _specialize_convolution(graph: Graph, node: Node, input_channel_dim: int = 1) -> Operator:
    weight_shape = graph.get_weight_shape(node)
    kernel_area = math.prod(weight_shape[2:])
    return replace(
        node.operator,
        is_linear=node.arguments["bias"] is None,
        rounding_error=OperationError(weight_shape[input_channel_dim] * kernel_area),
        fan_out=node.shape[0] * kernel_area,
    )


def _specialize_conv2d(graph: Graph, node: Node) -> Operator:
    kernel_size = graph.get_weight_shape(node)[2:]
    dilation = to_pair(node.arguments["dilation"])
    padding = node.arguments["padding"]
    if padding == "same":
        padding = [spacing * (size - 1) // 2 for size, spacing in zip(kernel_size, dilation, strict=True)]
    elif padding == "valid":
        padding = 0
    windows = make_windows(kernel_size, node.arguments["stride"], padding, dilation)
    return replace(_specialize_convolution(graph, node), geometry=LocalOpGeometry(windows, has_padding_argument=True))


def _specialize_transposed_convolution(graph: Graph, node: Node) -> Operator:
    return _specialize_convolution(graph, node, input_channel_dim=0)


@rule("conv1d", **_WEIGHT_LAYER, supports_weight_radius=True, specialize=_specialize_convolution)
@rule("conv2d", **_WEIGHT_LAYER, supports_weight_radius=True, is_conv2d=True, specialize=_specialize_conv2d)
def bound_convolution(
    call: Call,
    input: Interval,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Interval:
    options = (stride, padding, dilation, groups)
    return _make_convolution_interval(call, input, weight, bias, options, groups, can_fold_batch_norm=True)


@rule("conv_transpose1d", "conv_transpose2d", **_WEIGHT_LAYER, specialize=_specialize_transposed_convolution)
def bound_transposed_convolution(
    call: Call,
    input: Interval,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Interval:
    options = (stride, padding, output_padding, groups, dilation)
    return _make_convolution_interval(call, input, weight, bias, options, groups, can_fold_batch_norm=False)


def _make_convolution_interval(
    call: Call,
    input: Interval,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[Any, ...],
    groups: int,
    can_fold_batch_norm: bool,
) -> Interval:
    require_constants(weight, bias)
    if len(call.shape) + 1 != weight.dim():
        raise UnsupportedNetwork("it treats the batch as channels")
    function = call.function
    memory_format = select_memory_format(weight)

    # Unlike `contiguous`, `to` also restrides one-channel tensors, which satisfy both memory formats.
    def apply_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return function(x.to(memory_format=memory_format), weight.to(memory_format=memory_format), bias, *options)

    if call.parameters is None:
        call.parameters = AffineParameters(weight.to(memory_format=memory_format), bias, call.weight_radius)
    return LazyAffineInterval(input, apply_layer, call.parameters, can_fold_batch_norm, groups)


def _evaluate_batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    **_: Any,
) -> Tensor:
    scale, shift = compute_scale_and_shift(call.moments or (running_mean, running_var), weight, bias, eps)
    scale = reshape_per_channel(scale, input.dim())
    shift = reshape_per_channel(shift, input.dim())
    return torch.addcmul(shift, input, scale)


@rule(
    "batch_norm",
    is_batch_norm=True,
    is_affine=True,
    is_elementwise=True,
    has_channel_constants=True,
    rounding_error=ARITHMETIC_ERROR,
    evaluate=_evaluate_batch_norm,
)
def bound_batch_norm(
    call: Call,
    input: Interval,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Interval:
    if training:
        raise UnsupportedNetwork(
            "it uses batch statistics even in evaluation mode, so one sample's result depends on the others"
        )
    require_constants(running_mean, running_var, weight, bias)
    scale, shift = compute_scale_and_shift(call.moments or (running_mean, running_var), weight, bias, eps)
    if isinstance(input, LazyAffineInterval) and input.can_fold_batch_norm:
        call.parameters = call.parameters or input.parameters.fold_scale_and_shift(scale, shift)
        return LazyAffineInterval(input.source, input.layer, call.parameters, groups=input.groups)
    center, radius = input.to_center_radius()
    scale = reshape_per_channel(scale, center.dim())
    shift = reshape_per_channel(shift, center.dim())
    return CenterRadiusInterval(center * scale + shift, radius * scale.abs())
