"""Margin bounds from products of norms, under input and weight perturbations (after Tsai et al., arXiv 2102.11935).

For dense layers k = 1..L with fan-in d_k, clean input z_k, weight radius E_k and bias radius e_k, let
a_k = |W_k|_inf + d_k E_k and s_k = E_k |z_k|_1 + e_k. Layer k maps a deviation of r in the L-infinity norm to at most
a_k r + s_k. With D = |W_L[y] - W_L[j]|_1 + 2 d_L E_L, the margin against class j decreases by at most tau + zeta:

    tau  = eps D prod_{k<L} a_k
    zeta = D sum_{k<L} s_k prod_{k<m<L} a_m + 2 s_L

If only one radius is nonzero, this is the bound for a single perturbed layer.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Graph, Node
from certlight.bounds.interval import CenterRadiusInterval
from certlight.bounds.propagation import BoundPropagator
from certlight.classifier import compute_margins
from certlight.errors import UnsupportedNetwork
from certlight.threats import broadcast_per_sample


class NormTerms(NamedTuple):
    """The clean margins and the two terms of their decrease. Each is (batch, classes), with 0 in the label's column."""

    margins: Tensor
    tau: Tensor
    zeta: Tensor

    def compute_lower_bounds(self) -> Tensor:
        """Return the (batch, classes) lower bounds on the margins."""
        return self.margins - self.tau - self.zeta


def check_norm_bound(graph: Graph) -> None:
    """Check that `graph` is a chain of dense layers, element-wise affine maps and operations with a Lipschitz constant.

    Raises:
        UnsupportedNetwork: If it is not, or its last layer is not dense.
    """
    previous_id = INPUT_ID
    for node in graph.nodes:
        if node.node_id not in graph.shapes:
            continue
        reason = None
        if graph.get_source_ids(node) != [previous_id]:
            reason = "it joins branches"
        elif node.node_id == graph.output_id and not _is_dense(node):
            reason = "the last layer must be dense"
        elif not (_is_dense(node) or _is_rescaling(node) or node.operator.lipschitz_constant is not None):
            reason = (
                "it is neither a dense layer on one row of features, nor an activation with a known Lipschitz constant"
            )
        if reason is not None:
            raise UnsupportedNetwork(f"The norm bound does not cover {node.layer_description}: {reason}.")
        previous_id = node.node_id


def _is_dense(node: Node) -> bool:
    return node.operator.is_dense and len(node.shape) == 1


def _is_rescaling(node: Node) -> bool:
    return node.operator.is_affine and node.operator.is_elementwise


def compute_norm_terms(propagator: BoundPropagator, x: Tensor, y: Tensor, eps: float | Tensor) -> NormTerms:
    """Return the terms of the bound at the input radius `eps` and the weight radii of `propagator`.

    The graph must have passed `check_norm_bound`.
    """
    graph = propagator.graph
    values = propagator.compute_activations(x)
    # Bounds on the L-infinity deviation of the current node, by its cause.
    input_deviation = x.new_ones(()) * eps
    weight_deviation = x.new_zeros(len(x))
    for node in propagator.nodes:
        (source_id,) = graph.get_source_ids(node)
        error = _bound_rounding_error(propagator, node, values[source_id], input_deviation + weight_deviation)
        if _is_dense(node):
            weight = propagator.get_constant(node, "weight")
            weight_radius, bias_radius = propagator.calls[node.node_id].weight_radius or (0.0, 0.0)
            shift = weight_radius * values[source_id].abs().sum(1) + bias_radius
            norm_increase = weight.shape[1] * weight_radius
            if node.node_id == graph.output_id:
                break
            gain = weight.abs().sum(1).amax() + norm_increase
        else:
            shift = x.new_zeros(())
            gain = _compute_gain(propagator, node, values[source_id])
        input_deviation = gain * input_deviation
        weight_deviation = gain * weight_deviation + shift + error
    other_class_mask = 1 - F.one_hot(y, len(weight)).to(x.dtype)
    gain = torch.cdist(weight, weight, 1)[y] + 2 * norm_increase
    return NormTerms(
        compute_margins(values[graph.output_id], y),
        other_class_mask * gain * input_deviation,
        other_class_mask * (gain * weight_deviation[:, None] + 2 * (shift + error)[:, None]),
    )


def _compute_gain(propagator: BoundPropagator, node: Node, clean_input: Tensor) -> Tensor:
    """Return a Lipschitz constant of `node`: the declared one, or the largest factor of an element-wise affine map."""
    if node.operator.lipschitz_constant is not None:
        return clean_input.new_full((), node.operator.lipschitz_constant)
    (source_id,) = propagator.graph.get_source_ids(node)
    ones = torch.ones_like(clean_input[:1])
    _, radius = propagator.propagate_node(node, {source_id: CenterRadiusInterval(ones, ones)}).to_center_radius()
    return radius.amax()


def _bound_rounding_error(
    propagator: BoundPropagator, node: Node, clean_input: Tensor, radius: Tensor
) -> Tensor | float:
    """Bound the (batch,) L-infinity rounding error of `node`, for inputs within `radius` of `clean_input`."""
    operation_error = propagator.get_operation_error(node)
    if operation_error is None or propagator.rounding is None:
        return 0.0
    (source_id,) = propagator.graph.get_source_ids(node)
    magnitude = (clean_input.abs() + broadcast_per_sample(radius, clean_input)).detach()
    errors = propagator.compute_rounding_error(node, {source_id: magnitude})
    assert errors is not None
    error = errors.flatten(1).amax(1)
    lipschitz_constant = node.operator.lipschitz_constant
    if lipschitz_constant is None or node.operator.rounding_error is not None:
        return error
    # With no declared model, the error may peak at any input of at most this magnitude M. There, the output differs by
    # at most 2 L M from the one that was used, and perturbing the input adds L M.
    relative_error = propagator.rounding.compute_relative_error(operation_error.input_count or 0)
    return error + 3 * lipschitz_constant * relative_error * magnitude.flatten(1).amax(1)
