"""The record that describes a torch operation to every bound method, and the registry of these records.

Bound methods read only the record. They infer nothing from an operation's name or from its interval rule, so an
operation that declares no property gets the most conservative treatment, or is rejected.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.errors import InputError

if TYPE_CHECKING:
    from certlight.bounds.graph import Graph, Node
    from certlight.bounds.interval import AffineParameters, Interval, WeightRadius
    from certlight.bounds.linear.lowering import NodeBuilder
    from certlight.bounds.linear.relaxations import LinearRelaxation
    from certlight.bounds.operation_errors import OperationError
    from certlight.bounds.receptive_field import LocalOpGeometry
    from certlight.utils.batch_norm import Moments

IntervalRule = Callable[..., Any]


@dataclass
class Call:
    """The context that an interval rule receives before the operation's own arguments.

    Attributes:
        function: The torch function that the network called, in its out-of-place form.
        shape: The shape of the result for one sample.
        moments: The clean batch's mean and variance, for a BatchNorm in training.
        weight_radius: The perturbation radius of this layer's parameters.
        relu_inputs: If not None, each ReLU appends its input interval to this list.
        parameters: The parameters that the rule derived for an earlier chunk of the same batch.
    """

    function: Callable[..., Any]
    shape: tuple[int, ...]
    moments: Moments | None = None
    weight_radius: WeightRadius | None = None
    relu_inputs: list[Interval] | None = None
    parameters: AffineParameters | None = None


@dataclass(frozen=True)
class Operator:
    """The interval rule and the declared properties of an operation. Every property is off by default.

    An "input" is an argument that depends on the network's input; all other arguments are constants. A property must
    hold for every call that the interval rule accepts. A false property gives false certificates.

    Attributes:
        interval_rule: Takes a `Call` and the operation's arguments, with an `Interval` for each input, and returns an
            interval that contains every possible result. Its parameter names are the keys of `Node.arguments`. If it
            is None, the node's function is called directly.
        is_elementwise: Each output element depends only on the same element of each broadcast argument.
        is_affine: The operation is affine in its inputs, so CROWN applies its transpose, which autograd supplies.
            Without this, a relaxation or a lowering, CROWN concretizes at the operation's output interval.
        is_linear: The operation is affine and maps zeros to zeros.
        has_unit_jacobian: The operation is element-wise and affine, with derivative 1 for each distinct input.
        lipschitz_constant: A Lipschitz constant in the L-infinity norm, for the norm-product bound.
        relaxation: Maps bounds on the input to linear bounds on the output.
        lowering: Replaces a node with ReLUs and affine operations, or adds no node if it does not apply to the call.
        has_channel_constants: The constants of this element-wise operation are indexed by channel, not broadcast.
        is_pointwise: The same function maps each position of the input feature maps to that position of the output.
            This need not be declared for an element-wise operation.
        geometry: The window of the input feature map that each output position reads.
        is_resize: The operation resamples each axis of each channel with non-negative coefficients.
        is_exact: The operation only selects among its inputs and constants, so it has no rounding error.
        rounding_error: The rounding error model. The default is that of a sum over the whole input.
        fan_out: The maximum number of output elements that read one input element. The default is all of them.
        is_identity: The operation returns its first argument.
        is_reshape: The operation changes only the shape of each sample.
        is_addition: The operation is a sum or a difference.
        is_relu: The operation is max(x, 0), on which branch-and-bound splits.
        is_log_softmax: The operation is a log-softmax over the classes.
        is_batch_norm: The operation is `F.batch_norm`.
        is_weight_product: The interval rule returns a `LazyAffineInterval` of the input and a constant weight.
        is_weight_layer: The operation is a dense layer or a convolution, with the arguments `weight` and `bias`.
        is_dense: The operation is `F.linear`.
        is_conv2d: The operation is `F.conv2d`.
        supports_weight_radius: The interval rule is sound for the perturbed weights of `Call.weight_radius`.
        evaluate: Computes the result from a `Call` and tensor arguments. The default calls the node's function.
        canonicalize: Rewrites a node when it is traced, given the traced value of its first argument.
        specialize: Returns the record of one node, with the properties that depend on its arguments and shapes.
    """

    interval_rule: IntervalRule | None = None

    # Algebraic properties
    is_elementwise: bool = False
    is_affine: bool = False
    is_linear: bool = False
    has_unit_jacobian: bool = False
    lipschitz_constant: float | None = None

    # Linear bounds on a nonlinear operation
    relaxation: Callable[[Tensor, Tensor], LinearRelaxation] | None = None
    lowering: Callable[[Graph, Node, NodeBuilder], None] | None = None

    # Locality on (channels, height, width) feature maps
    has_channel_constants: bool = False
    is_pointwise: bool = False
    geometry: LocalOpGeometry | None = None
    is_resize: bool = False

    # Floating-point error
    is_exact: bool = False
    rounding_error: OperationError | None = None
    fan_out: int | None = None

    # Operations for which a bound method or an objective has dedicated code
    is_identity: bool = False
    is_reshape: bool = False
    is_addition: bool = False
    is_relu: bool = False
    is_log_softmax: bool = False
    is_batch_norm: bool = False
    is_weight_product: bool = False
    is_weight_layer: bool = False
    is_dense: bool = False
    is_conv2d: bool = False
    supports_weight_radius: bool = False

    # Hooks
    evaluate: Callable[..., Tensor] | None = None
    canonicalize: Callable[[Node, Any], None] | None = None
    specialize: Callable[[Graph, Node], Operator] | None = None

    def __post_init__(self) -> None:
        if self.is_linear and not self.is_affine:
            raise InputError("Operator.is_linear requires is_affine=True; got is_affine=False.")
        if self.lipschitz_constant is not None and not 0 <= self.lipschitz_constant < math.inf:
            raise InputError(f"Operator.lipschitz_constant must be finite and >= 0; got {self.lipschitz_constant}.")
        # The rounding model of relaxations, and branch-and-bound, cover only ReLUs.
        if self.is_relu != (self.relaxation is not None):
            raise InputError(
                "Operator.relaxation must be set if and only if is_relu is True; "
                f"got relaxation={self.relaxation} and is_relu={self.is_relu}."
            )


OPERATORS: dict[Callable[..., Any], Operator] = {}


def get_operator(function: Callable[..., Any]) -> Operator | None:
    """Return the record that is registered for `function`, or None."""
    return OPERATORS.get(function)


def rule(*names: str, **properties: Any) -> Callable[[IntervalRule], IntervalRule]:
    """Return a decorator that registers an interval rule, and returns the rule unchanged.

    Args:
        names: Names of functions in `torch`, `torch.Tensor` or `torch.nn.functional`.
        properties: Fields of `Operator`, such as `is_elementwise=True`. They apply to these names only, and not to
            other operations that are registered with the same rule.
    """
    functions = [function for name in names for function in _find_functions(name)]

    def register_rule(interval_rule: IntervalRule) -> IntervalRule:
        OPERATORS.update(dict.fromkeys(functions, Operator(interval_rule, **properties)))
        return interval_rule

    return register_rule


def _find_functions(name: str) -> list[Callable[..., Any]]:
    functions = [getattr(namespace, name) for namespace in (torch, Tensor, F) if hasattr(namespace, name)]
    if not functions:
        raise InputError(f"A rule's name must be in torch, torch.Tensor or torch.nn.functional; got {name!r}.")
    return functions
