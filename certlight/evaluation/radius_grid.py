"""Accuracy over a range of radii: a curve for a ball, and a grid for a joint threat."""

from collections.abc import Iterable, Sequence
from itertools import batched, pairwise
from typing import Any

import numpy as np
from torch import nn

from certlight.errors import InputError, UnsoundCertificate
from certlight.evaluation.batching import EvaluationData, iterate_batches
from certlight.evaluation.functional import evaluate
from certlight.evaluation.result import EvaluationResult, Verdict
from certlight.threats import Joint, Threat

DEFAULT_RADIUS_FACTORS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


def propagate_falsified(results: Sequence[EvaluationResult]) -> None:
    """Mark, in place, each broken sample as broken in all later `results`, which must be for increasing radii."""
    for smaller, larger in pairwise(results):
        is_broken = smaller.has_verdict(Verdict.BROKEN)
        is_refuted = is_broken & larger.has_verdict(Verdict.CERTIFIED)
        # With an error rate, a sampled vote may abstain or be wrong by design.
        if is_refuted.any() and not larger.error_rate:
            raise UnsoundCertificate(
                f"Sample {int(larger.indices[is_refuted][0])} was broken by an attack, but certified at a larger "
                "radius. No certificate of this evaluation can be trusted."
            )
        larger.codes[is_broken & ~is_refuted] = Verdict.BROKEN.code


class RadiusGrid:
    """A joint threat with each of its two radii at 0 and at the multiples `factors`. A radius of 0 has only one point.

    Attributes:
        threats: The grid in row-major order, with a row for each weight radius.
        eps: The input radius of each column.
        weight_eps: The largest weight radius of each row.
    """

    def __init__(self, threat: Threat, factors: Iterable[float] = DEFAULT_RADIUS_FACTORS) -> None:
        if not isinstance(threat, Joint):
            raise InputError(f"A radius grid needs a Joint threat; got {threat}.")
        factors = sorted({0.0, *factors})
        input_factors = factors if threat.eps else [0.0]
        weight_factors = factors if threat.largest_weight_eps else [0.0]
        self.threats = [
            threat.scale_radius(input_factor, weight_factor)
            for weight_factor in weight_factors
            for input_factor in input_factors
        ]
        self.eps = [point.eps for point in self.threats[: len(input_factors)]]
        self.weight_eps = [point.largest_weight_eps for point in self.threats[:: len(input_factors)]]

    def summarize_grid(self, results: Sequence[EvaluationResult]) -> dict[str, Any]:
        """Return the axes, a (weight radius, input radius) table of each robust accuracy, and the area of each table.

        The area is the trapezoid integral over the grid divided by the grid's extent, which is a mean accuracy.

        Args:
            results: One for each of `threats`.
        """
        rows = list(batched(results, len(self.eps)))
        columns = list(zip(*rows, strict=True))
        for line in (*rows, *columns):
            propagate_falsified(line)
        tables: dict[str, Any] = {"attacked": None, "certified": None}
        areas: dict[str, float | None] = dict.fromkeys(tables)
        for name in areas:
            if results[-1].accuracies[name] is not None:
                tables[name] = [[result.accuracies[name] for result in row] for row in rows]
                row_means = _average_over_radii(np.array(tables[name]), self.eps)
                areas[name] = float(_average_over_radii(row_means, self.weight_eps))
        return {"samples": results[0].samples, "eps": self.eps, "weight_eps": self.weight_eps, **tables, "area": areas}


def _average_over_radii(values: Any, radii: Sequence[float]) -> Any:
    """Return the trapezoid mean of `values` along its last axis."""
    return np.trapezoid(values, radii) / radii[-1] if len(radii) > 1 else values[..., 0]


def evaluate_grid(
    network: nn.Module,
    batches: EvaluationData,
    threat: Joint,
    factors: Iterable[float] = DEFAULT_RADIUS_FACTORS,
    *,
    batch_size: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run `evaluate` at each pair of radii, and return `RadiusGrid.summarize_grid` of the results.

    `batches`, `batch_size` and `options` are as for `evaluate`. The samples are read once and held in memory, so that
    every radius gets the same ones.
    """
    grid = RadiusGrid(threat, factors)
    stored_batches = list(iterate_batches(batches, batch_size))
    return grid.summarize_grid([evaluate(network, stored_batches, point, **options) for point in grid.threats])
