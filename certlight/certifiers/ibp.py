"""Certificates from interval bound propagation (Gowal et al. 2018, arXiv 1810.12715)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds import Graph, RoundedPropagator, compute_interval_margins
from certlight.bounds.joint.perturbed_weights import PerturbedWeights
from certlight.bounds.patch.propagation import PatchPropagator, compute_patch_margins
from certlight.bounds.sparse_ibp import SparsePropagator
from certlight.certifiers.bound_certifier import BoundCertifier
from certlight.certifiers.precision import FLOAT64_BAND, BoundFunction, get_decision_threshold
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import get_min_margin
from certlight.errors import UnsupportedNetwork
from certlight.threats import Joint, NormBall, Patch, Sparse, Threat
from certlight.utils.chunking import get_memory_limits, map_in_chunks


@dataclass(frozen=True)
class IBP(BoundCertifier):
    """Interval bound propagation, with the label folded into the last layer.

    A ball is relaxed to its enclosing box. Under `Joint`, weights are intervals too. A patch is bounded at every
    location.
    """

    name: ClassVar[str] = "ibp"

    def build_bound_function(self, traced: TracedClassifier, threat: Threat, verdicts_only: bool) -> BoundFunction:
        graph = traced.graph
        if isinstance(threat, Joint):
            return _build_box_function(
                graph, threat.input_threat, PerturbedWeights(graph, traced.classifier.network, threat)
            )
        if isinstance(threat, NormBall):
            return _build_box_function(graph, threat)
        if isinstance(threat, Patch):
            return _build_patch_function(graph, threat, verdicts_only)
        if isinstance(threat, Sparse):
            return _build_sparse_function(graph, threat, verdicts_only)
        raise UnsupportedNetwork(f"The certifier ibp needs a NormBall, Joint, Patch or Sparse threat; got {threat}.")

    def abandons_samples(self, threat: Threat) -> bool:
        return isinstance(threat, Patch)


def _build_box_function(graph: Graph, threat: NormBall, weights: PerturbedWeights | None = None) -> BoundFunction:
    weight_counts = [math.prod(graph.get_weight_shape(node)) for node in graph.nodes if node.operator.is_dense]
    has_large_weight = max(weight_counts, default=0) > get_memory_limits().cached_weight_elements

    def compute_bounds(x: Tensor, y: Tensor) -> Tensor:
        propagator = RoundedPropagator(
            graph, x, weight_radii=None if weights is None else weights.compute_weight_radii(x)
        )

        def compute_chunk_bounds(x: Tensor, y: Tensor) -> Tensor:
            return compute_interval_margins(propagator.propagate_bounds(*threat.get_input_bounds(x)), y)

        # Each chunk reads a large weight from memory again, so fewer chunks are faster.
        width = graph.max_activation_size // 2 if has_large_weight and x.is_cpu else graph.max_activation_size
        return map_in_chunks(compute_chunk_bounds, width, x, y)

    return compute_bounds


def _build_patch_function(graph: Graph, threat: Patch, verdicts_only: bool) -> BoundFunction:
    patch_propagator = PatchPropagator(graph, threat)
    stop_threshold = -FLOAT64_BAND if verdicts_only else None

    def compute_bounds(x: Tensor, y: Tensor) -> Tensor:
        bounds, worst_locations = patch_propagator.find_worst_locations(
            RoundedPropagator(graph, x), x, y, early_stop_threshold=stop_threshold
        )
        if verdicts_only or not torch.is_grad_enabled():
            return bounds
        # Only the worst location of each other class has a gradient.
        is_other_class = torch.arange(bounds.shape[1], device=y.device) != y[:, None]
        locations = _select_distinct_locations(worst_locations[is_other_class].view(len(x), -1))
        differentiable_bounds = compute_patch_margins(RoundedPropagator(graph, x), x, y, threat, locations)
        return differentiable_bounds.where(bounds.isfinite(), bounds)

    return compute_bounds


def _select_distinct_locations(locations: Tensor) -> Tensor:
    """Return as few columns as hold the distinct values of each row of the (batch, count) `locations`."""
    locations = locations.sort().values
    is_new = F.pad(locations.diff() > 0, (1, 0), value=True)
    max_distinct_count = int(is_new.sum(1).max())
    return locations.gather(1, is_new.argsort(descending=True)[:, :max_distinct_count])


def _build_sparse_function(graph: Graph, threat: Sparse, verdicts_only: bool) -> BoundFunction:
    sparse_layers = SparsePropagator(graph, threat)

    def compute_bounds(x: Tensor, y: Tensor, per_pixel: bool = True) -> Tensor:
        propagator = RoundedPropagator(graph, x)

        def compute_chunk_bounds(x: Tensor, y: Tensor) -> Tensor:
            return compute_interval_margins(sparse_layers.propagate_bounds(propagator, x, per_pixel=per_pixel), y)

        return map_in_chunks(compute_chunk_bounds, graph.max_activation_size, x, y)

    def compute_cheap_bounds_first(x: Tensor, y: Tensor) -> Tensor:
        bounds = compute_bounds(x, y, per_pixel=False)
        pending_mask = ~(get_min_margin(bounds, y) > get_decision_threshold(graph))
        if pending_mask.any():
            bounds[pending_mask] = compute_bounds(x[pending_mask], y[pending_mask])
        return bounds

    return compute_cheap_bounds_first if verdicts_only else compute_bounds
