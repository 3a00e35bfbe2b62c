"""The base class of certifiers that propagate bounds through a traced network."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from certlight.certifiers.base import Certifier, Certify, VerificationResult
from certlight.certifiers.precision import BoundFunction, compute_bounds_with_float64_fallback
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import get_min_margin
from certlight.threats import Threat


class BoundCertifier(Certifier):
    """Bounds the margin against every class, in the dtype of its input. `margin_bounds` accepts these certifiers."""

    @abstractmethod
    def build_bound_function(self, traced: TracedClassifier, threat: Threat, verdicts_only: bool) -> BoundFunction:
        """Return the function that bounds a batch. Its bounds must include rounding error.

        Args:
            verdicts_only: Whether a bound may stay loose where no verdict depends on it.

        Raises:
            UnsupportedNetwork: If this certifier does not apply to the classifier or the threat.
        """

    def abandons_samples(self, threat: Threat) -> bool:
        """Return whether, with `verdicts_only`, a sample that cannot be certified may get a bound of -inf."""
        return False

    def prepare_bounds(self, traced: TracedClassifier, threat: Threat, verdicts_only: bool) -> BoundFunction:
        """Return the bound function for every input that `threat.contains` accepts, with the float64 fallback."""
        graph = traced.graph
        covered_threat = threat.add_rounding_slack(graph.dtype, math.prod(graph.shapes[0]))
        compute_bounds = self.build_bound_function(traced, covered_threat, verdicts_only)
        return partial(compute_bounds_with_float64_fallback, compute_bounds, graph)

    def prepare(self, traced: TracedClassifier, threat: Threat) -> Certify:
        compute_bounds = self.prepare_bounds(traced, threat, verdicts_only=True)
        overflow_note = (
            f"The bounds of {self.name} overflowed {str(traced.graph.dtype).removeprefix('torch.')} on some samples, "
            "for which it gives a margin of -inf and no certificate. Intervals widen with every layer, most of all in "
            "a deep network that was not trained on bounds."
        )

        def certify(x: Tensor, y: Tensor, deadline: float) -> Iterator[VerificationResult]:
            margins = get_min_margin(compute_bounds(x, y), y)
            has_overflow = not self.abandons_samples(threat) and bool(margins.isneginf().any())
            yield VerificationResult(margins, notes=(overflow_note,) if has_overflow else ())

        return certify
