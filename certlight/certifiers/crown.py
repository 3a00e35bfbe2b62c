"""Certificates from linear bounds."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from certlight.bounds import RoundedPropagator, compute_interval_margins
from certlight.bounds.linear.backward import BackwardPropagator, count_multiplications
from certlight.bounds.linear.crown import compute_crown_bounds
from certlight.certifiers.base import CertifierCost
from certlight.certifiers.bound_certifier import BoundCertifier
from certlight.certifiers.precision import BoundFunction, get_decision_threshold
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import get_min_margin
from certlight.errors import UnsupportedNetwork
from certlight.threats import NormBall, Threat
from certlight.utils.chunking import map_in_chunks
from certlight.utils.validation import validate_positive


def validate_linear_threat(threat: Threat) -> NormBall:
    """Return `threat` if linear bounds can be concretized over it."""
    if not isinstance(threat, NormBall):
        raise UnsupportedNetwork(f"Linear bounds need a NormBall threat, such as Linf or L2; got {threat}.")
    return threat


class LinearBoundCertifier(BoundCertifier):
    """Bounds a batch in chunks, by backward passes through the graph in which ReLUs replace other operations."""

    cost: ClassVar[CertifierCost] = CertifierCost.EXPENSIVE

    @abstractmethod
    def compute_chunk_bounds(
        self, backward: BackwardPropagator, x: Tensor, y: Tensor, threat: NormBall, decision_threshold: float
    ) -> Tensor:
        """Return (batch, classes) lower bounds on the margins. One above `decision_threshold` is not tightened."""

    def build_bound_function(self, traced: TracedClassifier, threat: Threat, verdicts_only: bool) -> BoundFunction:
        ball = validate_linear_threat(threat)
        graph = traced.relu_graph
        decision_threshold = get_decision_threshold(graph) if verdicts_only else math.inf

        def compute_bounds(x: Tensor, y: Tensor) -> Tensor:
            backward = BackwardPropagator(RoundedPropagator(graph, x), x)
            return map_in_chunks(
                lambda x, y: self.compute_chunk_bounds(backward, x, y, ball, decision_threshold),
                graph.max_activation_size,
                x,
                y,
            )

        return compute_bounds


@dataclass(frozen=True)
class CrownIBP(LinearBoundCertifier):
    """One backward pass, with intermediate bounds from IBP (Zhang et al. 2020, arXiv 1906.06316)."""

    name: ClassVar[str] = "crown-ibp"

    def compute_chunk_bounds(
        self, backward: BackwardPropagator, x: Tensor, y: Tensor, threat: NormBall, decision_threshold: float
    ) -> Tensor:
        return compute_crown_bounds(backward, x, threat).compute_margin_bounds(y, decision_threshold)


@dataclass(frozen=True)
class CROWN(LinearBoundCertifier):
    """A backward pass for each neuron that IBP leaves unstable, and for each margin. It is never below CROWN-IBP.

    See Zhang et al. 2018, arXiv 1811.00866.

    Args:
        max_multiplications: A sample keeps its IBP bounds if its number of unstable neurons and classes, times the
            multiplications of one forward pass, exceeds this. By default there is no limit. The default evaluation
            sets 2e10, so that a large network cannot stall it.
    """

    name: ClassVar[str] = "crown"
    max_multiplications: float | None = None

    def __post_init__(self) -> None:
        if self.max_multiplications is not None:
            validate_positive("max_multiplications", self.max_multiplications, self)

    @torch.no_grad()
    def compute_chunk_bounds(
        self, backward: BackwardPropagator, x: Tensor, y: Tensor, threat: NormBall, decision_threshold: float
    ) -> Tensor:
        graph = backward.graph
        crown = compute_crown_bounds(backward, x, threat)
        pass_counts = torch.full_like(y, graph.class_count)
        for lower, upper in crown.relu_input_bounds.values():
            pass_counts += ((lower < 0) & (upper > 0)).sum(1)
        is_within_limit = pass_counts <= (self.max_multiplications or math.inf) / count_multiplications(graph)
        interval_bounds = compute_interval_margins(crown.logits, y)
        if not is_within_limit.any():
            return interval_bounds
        bounds = crown.compute_margin_bounds(y, decision_threshold).where(is_within_limit[:, None], interval_bounds)
        pending_mask = is_within_limit & ~(get_min_margin(bounds, y) > decision_threshold)
        if pending_mask.any():
            crown = compute_crown_bounds(backward, x[pending_mask], threat, refine_neurons=True)
            bounds[pending_mask] = bounds[pending_mask].fmax(
                crown.compute_margin_bounds(y[pending_mask], decision_threshold)
            )
        return bounds
