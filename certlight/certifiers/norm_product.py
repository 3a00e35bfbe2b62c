"""Certificates against joint input and weight perturbations, from products of norms."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from certlight.bounds import RoundedPropagator
from certlight.bounds.joint.norm_product import check_norm_bound, compute_norm_terms
from certlight.bounds.joint.perturbed_weights import PerturbedWeights
from certlight.certifiers.bound_certifier import BoundCertifier
from certlight.certifiers.precision import BoundFunction
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.errors import UnsupportedNetwork
from certlight.threats import Joint, Threat
from certlight.utils.chunking import map_in_chunks


@dataclass(frozen=True)
class NormProduct(BoundCertifier):
    """The clean margin minus the terms tau and zeta of `bounds.joint.norm_product`, for dense networks."""

    name: ClassVar[str] = "norm-product"

    def build_bound_function(self, traced: TracedClassifier, threat: Threat, verdicts_only: bool) -> BoundFunction:
        if not isinstance(threat, Joint):
            raise UnsupportedNetwork(f"The certifier norm-product needs a Joint threat; got {threat}.")
        graph = traced.graph
        check_norm_bound(graph)
        weights = PerturbedWeights(graph, traced.classifier.network, threat)

        def compute_bounds(x: Tensor, y: Tensor) -> Tensor:
            propagator = RoundedPropagator(graph, x, weight_radii=weights.compute_weight_radii(x))

            def compute_chunk_bounds(x: Tensor, y: Tensor) -> Tensor:
                return compute_norm_terms(propagator, x, y, threat.eps).compute_lower_bounds()

            return map_in_chunks(compute_chunk_bounds, graph.max_activation_size, x, y)

        return compute_bounds
