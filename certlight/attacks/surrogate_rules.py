"""Smooth surrogates for the operators whose gradients are zero or misleading over much of their domain.

A rule maps an operator's input, a relative `width` and the operator's other arguments to a tensor shaped like the
operator's output. Only its gradient is used. A rule returns None to keep the operator's own gradient.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

SurrogateRule = Callable[..., Tensor | None]
Limit = Tensor | float | None


def compute_temperature(offsets: Tensor, width: float) -> Tensor:
    """Return `width` times a typical magnitude of `offsets`, for each sample and channel.

    That is the geometric mean of the channel's and the layer's mean absolute values. It scales with the activations, so
    a surrogate depends neither on their units nor on the rest of the batch.
    """
    magnitudes = offsets.detach().abs()
    if magnitudes.dim() == 2:
        magnitudes = magnitudes.mean(1, keepdim=True)
    elif magnitudes.dim() > 2:
        channel_means = magnitudes.mean(tuple(range(2, magnitudes.dim())), keepdim=True)
        magnitudes = channel_means.sqrt() * channel_means.mean(1, keepdim=True).sqrt()
    return (width * magnitudes).clamp(min=math.sqrt(torch.finfo(offsets.dtype).tiny))


def _compute_soft_step(offsets: Tensor, width: float) -> Tensor:
    """Return a logistic approximation of `offsets > 0`, without a gradient."""
    return (offsets.detach() / compute_temperature(offsets, width)).sigmoid_()


def _compute_soft_step_slope(offsets: Tensor, temperature: Tensor) -> Tensor:
    """Return the derivative of sigmoid(offsets / temperature), in a form that does not round to 0 on either side."""
    scaled = offsets.detach() / temperature
    return scaled.sigmoid() * (-scaled).sigmoid() / temperature


def smooth_relu(x: Tensor, width: float, *_: Any, **__: Any) -> Tensor:
    """Use the slope of softplus. This also serves smooth variants of ReLU, which are as flat for large inputs."""
    return x * _compute_soft_step(x, width)


def smooth_leaky_relu(x: Tensor, width: float, negative_slope: float = 0.01, *_: Any, **__: Any) -> Tensor:
    return x * (negative_slope + (1 - negative_slope) * _compute_soft_step(x, width))


def smooth_threshold(x: Tensor, width: float, threshold: float, *_: Any, **__: Any) -> Tensor:
    return smooth_relu(x - threshold, width)


def smooth_clamp(x: Tensor, width: float, min: Limit = None, max: Limit = None) -> Tensor | None:
    """Use the slope of the clamp convolved with a logistic density. Limits with a gradient have no rule."""
    if any(isinstance(limit, Tensor) and limit.requires_grad for limit in (min, max)):
        return None
    lower = None if _is_unbounded(min) else min
    upper = None if _is_unbounded(max) else max
    if lower is None:
        return None if upper is None else -smooth_relu(upper - x, width)
    if upper is None:
        return smooth_relu(x - lower, width)
    distance = (x.detach() - (lower + upper) / 2).abs_()
    temperature = compute_temperature(distance, width)
    half_range = (upper - lower) / 2
    inner_step = ((half_range - distance) / temperature).sigmoid_()
    outer_step = ((-half_range - distance) / temperature).sigmoid_()
    return x * (inner_step - outer_step)


def _is_unbounded(limit: Limit) -> bool:
    return limit is None or (not isinstance(limit, Tensor) and math.isinf(limit))


def smooth_upper_clamp(x: Tensor, width: float, max: Limit) -> Tensor | None:
    return smooth_clamp(x, width, max=max)


def smooth_maximum(x: Tensor, width: float, other: Any = None, *_: Any, **__: Any) -> Tensor | None:
    """Treat the element-wise maximum as a clamp. `max` without a second tensor is a reduction, which has no rule."""
    return smooth_clamp(x, width, min=other) if isinstance(other, Tensor) else None


def smooth_minimum(x: Tensor, width: float, other: Any = None, *_: Any, **__: Any) -> Tensor | None:
    return smooth_clamp(x, width, max=other) if isinstance(other, Tensor) else None


def smooth_hardtanh(
    x: Tensor, width: float, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor | None:
    return smooth_clamp(x, width, min_val, max_val)


def smooth_relu6(x: Tensor, width: float, inplace: bool = False) -> Tensor | None:
    return smooth_clamp(x, width, 0.0, 6.0)


def smooth_hardsigmoid(x: Tensor, width: float, inplace: bool = False) -> Tensor | None:
    return smooth_clamp(x / 6, width, -0.5, 0.5)


def smooth_sigmoid(x: Tensor, width: float) -> Tensor:
    """Raise the temperature where the inputs are large enough to saturate the function."""
    temperature = compute_temperature(x, width).clamp(min=1.0)
    return x * _compute_soft_step_slope(x, temperature)


def smooth_tanh(x: Tensor, width: float) -> Tensor:
    return 2 * smooth_sigmoid(2 * x, width)


def smooth_softmax(x: Tensor, width: float, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
    """Raise the temperature where the inputs are far enough apart to saturate the function."""
    if dim is None:
        return None
    gaps = (x.detach().amax(dim, keepdim=True) - x.detach()).nan_to_num(posinf=0.0)
    temperature = (width * gaps.mean(dim, keepdim=True)).clamp(min=1.0)
    return (x / temperature).softmax(dim)


def smooth_step(x: Tensor, width: float, *_: Any, **__: Any) -> Tensor:
    """Pass the gradient of `x > 0` straight through, scaled to the magnitude of `x`."""
    return x / compute_temperature(x, 2.0)


def smooth_sign(x: Tensor, width: float) -> Tensor:
    return 2 * smooth_step(x, width)


def smooth_comparison(x: Tensor, width: float, other: Tensor | float, *, direction: int) -> Tensor:
    return smooth_step(direction * (x - other), width)


def pass_straight_through(x: Tensor, width: float, *_: Any, **__: Any) -> Tensor:
    return x


def smooth_floor_division(x: Tensor, width: float, other: Tensor | float) -> Tensor:
    return x / other


def smooth_division(x: Tensor, width: float, other: Tensor | float, rounding_mode: str | None = None) -> Tensor | None:
    return None if rounding_mode is None else x / other


_ROUNDING_OPERATORS = (
    "round",
    "floor",
    "ceil",
    "trunc",
    "fix",
    "fake_quantize_per_tensor_affine",
    "fake_quantize_per_channel_affine",
)

SURROGATE_RULES: dict[str, SurrogateRule] = {
    **dict.fromkeys(("relu", "gelu", "silu", "mish", "hardswish", "softplus", "elu", "celu", "selu"), smooth_relu),
    "leaky_relu": smooth_leaky_relu,
    "threshold": smooth_threshold,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), smooth_clamp),
    "clamp_max": smooth_upper_clamp,
    **dict.fromkeys(("maximum", "max"), smooth_maximum),
    **dict.fromkeys(("minimum", "min"), smooth_minimum),
    "hardtanh": smooth_hardtanh,
    "relu6": smooth_relu6,
    "hardsigmoid": smooth_hardsigmoid,
    **dict.fromkeys(("sigmoid", "special_expit"), smooth_sigmoid),
    **dict.fromkeys(("tanh", "erf"), smooth_tanh),
    "softmax": smooth_softmax,
    **dict.fromkeys(("sign", "sgn"), smooth_sign),
    "heaviside": smooth_step,
    **dict.fromkeys(("gt", "ge", "greater", "greater_equal"), partial(smooth_comparison, direction=1)),
    **dict.fromkeys(("lt", "le", "less", "less_equal"), partial(smooth_comparison, direction=-1)),
    **dict.fromkeys(_ROUNDING_OPERATORS, pass_straight_through),
    **dict.fromkeys(("floor_divide", "floordiv"), smooth_floor_division),
    **dict.fromkeys(("div", "divide"), smooth_division),
}
"""The rule for each operator, by its name in torch without leading or trailing underscores."""
