"""CROWN (Zhang et al. 2018, arXiv 1811.00866) and CROWN-IBP (Zhang et al. 2020, arXiv 1906.06316).

A linear function is propagated back to the input. At each ReLU, a positive coefficient uses the lower bound of the
relaxation, and a negative coefficient uses the upper bound.
"""

import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.graph import INPUT_ID, Node
from certlight.bounds.interval import Ends, Interval, TensorPair
from certlight.bounds.linear.backward import BackwardPropagator, is_diagonal
from certlight.bounds.linear.coefficients import (
    LinearCoefficients,
    flatten_values,
    make_neuron_coefficients,
    unflatten_values,
)
from certlight.bounds.linear.rounding import LinearRoundingErrors
from certlight.bounds.margins import compute_interval_margins
from certlight.bounds.propagation import NodeValues
from certlight.threats import NormBall

# An active neuron's upper bound is refined if it exceeds the layer's largest clean value by this factor.
_MAX_MAGNITUDE_RATIO = 4


class CrownBounds:
    """The intermediate bounds and relaxations of a batch, and linear bounds from them. See `compute_crown_bounds`.

    Attributes:
        x: The flat clean inputs.
        center: The flat center of the input box, whose flat radius is `radius`.
        l2_radius: The threat's radius if it declares the L2 norm, or None if it is bounded by its box alone.
        relu_input_bounds: By node ID, the flat lower and upper bounds on the input of each ReLU.
        boxes: By node ID, the flat center and radius of each other operation that is not affine.
        errors: The rounding errors that every bound includes, or None if the propagator ignores rounding.
        logits: The interval of the logits.
    """

    logits: Interval

    def __init__(
        self,
        backward: BackwardPropagator,
        x: Tensor,
        threat: NormBall,
        scale: float | Tensor = 1.0,
        deadline: float = math.inf,
    ) -> None:
        threat.validate_certifiable()
        self.backward = backward
        self.graph = backward.graph
        self.deadline = deadline
        self.x = flatten_values(x)
        self.l2_radius = scale * threat.eps if threat.norm == 2 else None
        self._input_interval = Ends(*threat.get_input_bounds(x, scale))
        self.center, self.radius = map(flatten_values, self._input_interval.to_center_radius())
        self.relu_input_bounds: dict[int, TensorPair] = {}
        self.boxes: dict[int, TensorPair] = {}
        self.errors: LinearRoundingErrors | None = None
        if backward.propagator.rounding is not None:
            self.errors = LinearRoundingErrors(backward.propagator, self._input_interval, self.l2_radius or 0.0)
        # For each ReLU: the lower slope, the upper slope minus the lower slope, and the upper intercept.
        self._relaxations: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        # The box of the normalized input, at which backward passes stop early. It has at most one entry.
        self._stop_boxes: dict[int, TensorPair] = {}

    def compute_intermediate_bounds(self, clean_activations: NodeValues | None) -> None:
        """Propagate intervals through the graph and relax each ReLU. Given `clean_activations`, also refine them."""
        propagator = self.backward.propagator
        values: NodeValues = {INPUT_ID: self._input_interval}
        # The number of operations that mix elements on the way to each node. An interval is exact up to 1. The box
        # around an L2 ball counts as one such operation.
        mixing_depths = {INPUT_ID: 0 if self.l2_radius is None else 1}
        for node in propagator.nodes:
            source_ids = self.graph.get_source_ids(node)
            source_id = source_ids[0]
            if node.operator.relaxation is not None:
                lower, upper = map(flatten_values, values[source_id].ends())
                if clean_activations is not None and mixing_depths[source_id] > 1:
                    lower, upper = self._refine_bounds(source_id, lower, upper, clean_activations[source_id])
                    values[source_id] = Ends(unflatten_values(lower, node.shape), unflatten_values(upper, node.shape))
                self._record_relaxation(node, lower, upper)
            values[node.node_id] = propagator.propagate_node(node, values)
            if isinstance(values[node.node_id], Interval):  # A split returns a list.
                self._record_errors(node, values[node.node_id])
                if node.operator.relaxation is None and not node.operator.is_affine:
                    self.boxes[node.node_id] = self._make_box(node.node_id, values[node.node_id])
            preserves_box = len(source_ids) == 1 and (node.operator.is_reshape or is_diagonal(self.graph, node))
            input_depth = max(mixing_depths[node_id] for node_id in source_ids)
            mixing_depths[node.node_id] = input_depth if preserves_box else input_depth + 1
            # Normalizing a box gives a box. Backward passes can stop there if no later node reads an earlier value.
            is_normalization = mixing_depths[node.node_id] == 0 and not node.operator.is_reshape
            if is_normalization and source_id in node.last_uses and len(values) == 2:
                self._stop_boxes = {node.node_id: self._make_box(node.node_id, values[node.node_id])}
            for node_id in node.last_uses:
                values.pop(node_id, None)
        self.logits = values[self.graph.output_id]

    def _record_errors(self, node: Node, interval: Interval) -> None:
        if self.errors is not None:
            self.errors.record_interval(node.node_id, interval)
            if node.operator.is_affine:
                self.errors.record_affine_node(node, self.backward.get_offset(node))

    def _make_box(self, node_id: int, interval: Interval) -> TensorPair:
        """Return the flat center and radius at which backward passes concretize the node `node_id`."""
        if self.errors is not None:
            self.errors.record_box(node_id)
        center, radius = interval.to_center_radius()
        return flatten_values(center), flatten_values(radius)

    def _record_relaxation(self, node: Node, lower: Tensor, upper: Tensor) -> None:
        assert node.operator.relaxation is not None
        self.relu_input_bounds[node.node_id] = (lower, upper)
        lower_slope, upper_slope, intercept = node.operator.relaxation(lower, upper)
        if self.errors is not None:
            intercept = self.errors.widen_intercept(node.node_id, intercept, lower, upper)
        self._relaxations[node.node_id] = (lower_slope, upper_slope - lower_slope, intercept)

    def _refine_bounds(self, node_id: int, lower: Tensor, upper: Tensor, clean: Tensor) -> TensorPair:
        """Return the flat bounds of the node `node_id`, tightened by a backward pass for each unstable neuron.

        Most neurons are stable, so the bound that could prove this comes first, and the other only if it does not.
        """
        if clean.numel() == 0:
            return lower, upper
        lower = lower.clone()
        upper = upper.clone()
        clean = flatten_values(clean)
        clean_signs = torch.where(clean > 0, 1.0, -1.0).to(lower)
        # Rounding errors grow with the upper bounds of active neurons, which intervals inflate at every layer.
        max_upper = _MAX_MAGNITUDE_RATIO * clean.abs().amax(1, keepdim=True)
        for signs in (clean_signs, -clean_signs):
            is_inflated = (signs < 0) & (upper > max_upper)
            indices = (((lower < 0) & (upper > 0)) | is_inflated).nonzero()
            if len(indices) == 0:
                continue
            for chunk in indices.split(self.backward.get_chunk_size(node_id)):
                if time.monotonic() > self.deadline:
                    break
                samples, neurons = chunk.unbind(1)
                chunk_signs = signs[samples, neurons]
                specs = make_neuron_coefficients(self.graph.shapes[node_id], samples, neurons, signs.new_ones(1))
                bounds = self.compute_lower_bounds(node_id, specs.multiply_elementwise(chunk_signs[:, None, None]))[
                    :, 0
                ]
                lower[samples, neurons] = lower[samples, neurons].fmax(bounds.where(chunk_signs > 0, -math.inf))
                upper[samples, neurons] = upper[samples, neurons].fmin(-bounds.where(chunk_signs < 0, -math.inf))
        return lower, upper

    def _apply_relaxation(self, node: Node, specs: LinearCoefficients) -> tuple[LinearCoefficients, Tensor]:
        lower_slope, slope_difference, intercept = self._relaxations[node.node_id]
        negative_part = specs.coefficients.clamp(max=0)
        coefficients = specs.coefficients * specs.gather_values(lower_slope)
        coefficients.addcmul_(negative_part, specs.gather_values(slope_difference))
        return specs.replace_coefficients(coefficients), specs.dot(intercept, negative_part)

    def compute_lower_bounds(self, node_id: int, specs: LinearCoefficients) -> Tensor:
        """Return (specs, functions) lower bounds over the threat, for linear functions of the node `node_id`.

        The intermediate bounds of its ancestors must have been computed.
        """
        boxes = self.boxes | self._stop_boxes
        linear_bound = self.backward.propagate_backward(
            node_id, specs, self._apply_relaxation, boxes, self._stop_boxes, self.errors
        )
        bounds = linear_bound.constant - linear_bound.slack + self._concretize_lower_bound(linear_bound.input_specs)
        # Plus infinity can only come from an overflow.
        return bounds.masked_fill(bounds == math.inf, -math.inf)

    def _concretize_lower_bound(self, specs: LinearCoefficients | None) -> Tensor | float:
        """Return a lower bound over the threat on linear functions of the input."""
        if specs is None:
            return 0.0
        box_bound = specs.dot(self.center) - specs.dot(self.radius, specs.coefficients.abs())
        if self.l2_radius is None:
            return box_bound
        return box_bound.maximum(
            specs.dot(self.x) - self.l2_radius * torch.linalg.vector_norm(specs.coefficients, dim=2)
        )

    def compute_linear_margins(self, y: Tensor) -> Tensor:
        """Return (batch, classes) margin bounds from one backward pass, without the interval bounds, for training."""
        identity = torch.eye(self.graph.class_count).to(self.x)
        specs = LinearCoefficients(identity[y, None] - identity, (self.graph.class_count,))
        return self.compute_lower_bounds(self.graph.output_id, specs)

    def compute_margin_bounds(self, y: Tensor, decision_threshold: float = math.inf) -> Tensor:
        """Return (batch, classes) margin bounds, each the tighter of the interval bound and the linear bound.

        A margin whose interval bound is above `decision_threshold` gets no backward pass.
        """
        class_count = self.graph.class_count
        margins = compute_interval_margins(self.logits, y)
        pending_indices = (~(margins > decision_threshold)).scatter(1, y[:, None], False).nonzero()
        if len(pending_indices) == 0:
            return margins
        for chunk in pending_indices.split(self.backward.get_chunk_size(self.graph.output_id)):
            samples, other_classes = chunk.unbind(1)
            differences = (F.one_hot(y[samples], class_count) - F.one_hot(other_classes, class_count)).to(margins)
            specs = LinearCoefficients(differences[:, None], (class_count,), samples)
            bounds = self.compute_lower_bounds(self.graph.output_id, specs)[:, 0]
            margins = margins.index_put((samples, other_classes), margins[samples, other_classes].fmax(bounds))
        return margins


def compute_crown_bounds(
    backward: BackwardPropagator,
    x: Tensor,
    threat: NormBall,
    scale: float | Tensor = 1.0,
    refine_neurons: bool = False,
    deadline: float = math.inf,
) -> CrownBounds:
    """Compute the intermediate bounds of the batch `x` under `threat`, at `scale` times its radius.

    Args:
        refine_neurons: Whether to tighten each unstable neuron with its own backward pass (CROWN), or not (CROWN-IBP).
        deadline: Neurons that are reached after `time.monotonic()` passes this keep their interval bounds.
    """
    crown = CrownBounds(backward, x, threat, scale, deadline)
    crown.compute_intermediate_bounds(backward.propagator.compute_activations(x) if refine_neurons else None)
    return crown
