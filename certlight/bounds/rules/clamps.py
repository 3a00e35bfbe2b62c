"""Clamps, and their lowering to ReLUs.

max(x, a) = x + relu(a - x) and min(x, b) = x - relu(x - b). In this form, an inactive limit adds no rounding error.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from certlight.bounds.graph import Graph, Node, NodeRef, get_leaves
from certlight.bounds.interval import Ends, Interval
from certlight.bounds.linear.lowering import NodeBuilder
from certlight.bounds.operation_errors import ARITHMETIC_ERROR
from certlight.bounds.operators import Call, Operator, rule
from certlight.bounds.rules.activations import bound_monotone
from certlight.rounding import get_max_magnitude


def _specialize_clamp(graph: Graph, node: Node) -> Operator:
    """Declare the clamp exact if the network's dtype represents its limits. Otherwise the network rounds them."""
    limits = [leaf for leaf in get_leaves((node.args, node.kwargs)) if isinstance(leaf, int | float)]
    return replace(node.operator, is_exact=torch.tensor(limits, dtype=graph.dtype).tolist() == limits)


def _apply_limit(x: Tensor, excess: Tensor, limit: float, sign: int) -> Tensor:
    return x.add(excess, alpha=sign)


def _bound_limit(call: Call, input: Interval, excess: Interval, limit: float, sign: int) -> Interval:
    """Bound input + sign * excess, which applies a lower limit (sign 1) or an upper limit (sign -1)."""
    lower, upper = input.ends()
    if sign > 0:
        return Ends(lower.clamp(min=limit), upper.clamp(min=limit))
    return Ends(lower.clamp(max=limit), upper.clamp(max=limit))


_LIMIT = Operator(
    _bound_limit,
    is_affine=True,
    is_linear=True,
    is_elementwise=True,
    rounding_error=ARITHMETIC_ERROR,
    specialize=_specialize_clamp,
)


def _lower_clamp(graph: Graph, node: Node, builder: NodeBuilder) -> None:
    """Lower a clamp whose limits are Python numbers, of which at least one is finite."""
    value, *args = node.args
    if any(isinstance(leaf, Tensor | NodeRef) for leaf in get_leaves((args, node.kwargs))):
        return
    infinities = torch.tensor([-math.inf, math.inf], dtype=torch.float64)
    min_value, max_value = node.function(infinities, *args, **node.kwargs).tolist()
    if not (math.isfinite(min_value) or math.isfinite(max_value)):
        return
    # A limit beyond this is omitted, because values that reach it get no certificate in any case.
    max_magnitude = get_max_magnitude(graph.dtype)
    if min_value < -max_magnitude and max_value > max_magnitude:
        builder.add_node(torch.clone, value)
    if min_value == 0:
        value = builder.add_node(torch.relu, value)
    elif min_value >= -max_magnitude:
        excess = builder.add_node(torch.relu, builder.add_node(torch.rsub, value, min_value))
        value = builder.add_node(_apply_limit, value, excess, min_value, 1, operator=_LIMIT)
    if max_value <= max_magnitude:
        excess = builder.add_node(torch.relu, builder.add_node(torch.sub, value, max_value))
        builder.add_node(_apply_limit, value, excess, max_value, -1, operator=_LIMIT)


_CLAMP = {
    "is_elementwise": True,
    "rounding_error": ARITHMETIC_ERROR,
    "lowering": _lower_clamp,
    "specialize": _specialize_clamp,
}
rule("relu6", "hardtanh", **_CLAMP, lipschitz_constant=1.0)(bound_monotone)
rule("clamp", "clip", "clamp_min", "clamp_max", **_CLAMP)(bound_monotone)
