"""Activation functions, other than clamps."""

from typing import Any

import torch
import torch.nn.functional as F

from certlight.bounds.interval import CenterRadiusInterval, Ends, Interval
from certlight.bounds.interval_relu import apply_interval_relu
from certlight.bounds.linear.relaxations import relax_relu
from certlight.bounds.operation_errors import ACTIVATION_ERROR, ARITHMETIC_ERROR
from certlight.bounds.operators import Call, rule
from certlight.bounds.rules.checks import require_constants
from certlight.errors import UnsupportedNetwork

_ELEMENTARY = {"is_elementwise": True, "rounding_error": ACTIVATION_ERROR}
_PIECEWISE_LINEAR = {"is_elementwise": True, "rounding_error": ARITHMETIC_ERROR}

_MAX_FLOAT32_EXPONENT = 88
_MINIMIZERS = {F.silu: -1.278464542761074, F.mish: -1.192431214515495, F.hardswish: -1.5}
_GELU_MINIMIZERS = {"none": -0.7517915246935645, "tanh": -0.7524614220710163}


@rule("relu", is_relu=True, is_elementwise=True, is_exact=True, lipschitz_constant=1.0, relaxation=relax_relu)
def bound_relu(call: Call, input: Interval) -> Interval:
    if call.relu_inputs is not None:
        call.relu_inputs.append(input)
    # Compiled by torch 2.11, an autograd function that computes its result in place gets no gradient.
    if isinstance(input, Ends) or torch.compiler.is_compiling():
        lower, upper = input.ends()
        return Ends(lower.relu(), upper.relu())
    return CenterRadiusInterval(*apply_interval_relu(*input.to_center_radius()))


@rule("sigmoid", "tanh", "atan", "softsign", **_ELEMENTARY, lipschitz_constant=1.0)
@rule("hardsigmoid", "logsigmoid", "softshrink", "tanhshrink", "selu", "exp", **_ELEMENTARY)
def bound_monotone(call: Call, input: Interval, *args: Any, **kwargs: Any) -> Interval:
    """Bound any function that is non-decreasing in each input element: apply it to the lower and upper bounds."""
    require_constants(*args, *kwargs.values())
    lower, upper = input.ends()
    return Ends(call.function(lower, *args, **kwargs), call.function(upper, *args, **kwargs))


@rule("elu", "celu", **_ELEMENTARY)
def bound_elu(call: Call, input: Interval, alpha: float = 1.0) -> Interval:
    if not alpha > 0:
        raise UnsupportedNetwork(f"alpha must be > 0; got {alpha}")
    return bound_monotone(call, input, alpha)


@rule("softplus", **_ELEMENTARY)
def bound_softplus(call: Call, input: Interval, beta: float = 1.0, threshold: float = 20.0) -> Interval:
    """Bound softplus, which drops by log(1 + exp(-threshold)) / beta where torch switches to the identity."""
    if not beta > 0:
        raise UnsupportedNetwork(f"beta must be > 0; got {beta}")
    lower, upper = input.ends()
    output_lower, output_upper = bound_monotone(call, Ends(lower, upper), beta, threshold).ends()
    switch_point = lower.new_full((), threshold / beta)
    contains_switch = (lower * beta <= threshold) & (upper * beta > threshold)
    left_limit = torch.logaddexp(switch_point * beta, torch.zeros_like(switch_point)) / beta
    if threshold > _MAX_FLOAT32_EXPONENT:  # Below the switch point, torch's exp may overflow.
        output_upper = output_upper.masked_fill(upper * beta > _MAX_FLOAT32_EXPONENT, torch.inf)
    output_lower = output_lower.where(~contains_switch, output_lower.minimum(switch_point))
    output_upper = output_upper.where(~contains_switch, output_upper.maximum(left_limit))
    return Ends(output_lower, output_upper)


@rule("abs", **_PIECEWISE_LINEAR, lipschitz_constant=1.0)
@rule("leaky_relu", **_PIECEWISE_LINEAR)
@rule("prelu", **_PIECEWISE_LINEAR, has_channel_constants=True)
def bound_piecewise_linear(call: Call, input: Interval, *args: Any, **kwargs: Any) -> Interval:
    """Bound a function that is linear on each side of 0, whose extrema are therefore at the bounds or at 0."""
    require_constants(*args, *kwargs.values())
    lower, upper = input.ends()
    points = (lower, upper, torch.zeros_like(lower).clamp(lower, upper))
    values = torch.stack([call.function(point, *args, **kwargs) for point in points])
    return Ends(values.amin(0), values.amax(0))


@rule("gelu", "silu", "mish", "hardswish", **_ELEMENTARY)
def bound_unimodal(call: Call, input: Interval, **kwargs: Any) -> Interval:
    """Bound a function with one minimum: it is smallest nearest to the minimizer, and largest at one of the bounds."""
    function = call.function
    minimizer = _GELU_MINIMIZERS[kwargs.get("approximate", "none")] if function is F.gelu else _MINIMIZERS[function]
    lower, upper = input.ends()
    nearest_point = lower.clamp(min=minimizer).minimum(upper)
    output_lower = function(nearest_point, **kwargs)
    output_upper = function(lower, **kwargs).maximum(function(upper, **kwargs))
    return Ends(output_lower, output_upper)


@rule("log_softmax", is_log_softmax=True)
def bound_log_softmax(call: Call, input: Interval, dim: int | None = None, dtype: Any = None, **_: Any) -> Interval:
    """Bound z - logsumexp(z) term by term. The tracer omits a final log-softmax, which changes no margin."""
    if len(call.shape) != 1 or dim not in (None, 1, -1):
        raise UnsupportedNetwork(f"it must be over the classes; got dim={dim} for samples of shape {call.shape}")
    if dtype is not None:
        raise UnsupportedNetwork(f"dtype must be None; got {dtype}")
    lower, upper = input.ends()
    return Ends(lower - upper.logsumexp(1, keepdim=True), upper - lower.logsumexp(1, keepdim=True))
