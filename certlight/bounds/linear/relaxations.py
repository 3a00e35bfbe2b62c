"""Linear relaxations of element-wise operations."""

from typing import NamedTuple

import torch
from torch import Tensor

from certlight.bounds.interval import TensorPair


class LinearRelaxation(NamedTuple):
    """The bounds lower_slope * z <= f(z) <= upper_slope * z + upper_intercept, for each element of z."""

    lower_slope: Tensor
    upper_slope: Tensor
    upper_intercept: Tensor


def compute_upper_relaxation(lower: Tensor, upper: Tensor) -> TensorPair:
    """Return the slope and intercept of the tightest linear upper bound on a ReLU over [lower, upper]."""
    negative_part = lower.clamp(max=0)
    positive_part = upper.clamp(min=0)
    width = positive_part - negative_part
    min_width = torch.finfo(lower.dtype).tiny ** 0.5
    slope = (positive_part / width.clamp(min=min_width)).where(lower < 0, 1.0)
    # Where the divisor is clamped the slope is too small, so the intercept must be the upper bound.
    return slope, torch.where(width < min_width, positive_part.where(lower < 0, 0.0), -slope * negative_part)


def relax_relu(lower: Tensor, upper: Tensor) -> LinearRelaxation:
    """Return CROWN's relaxation of a ReLU whose input z is in [l, u] (Zhang et al. 2018, arXiv 1811.00866).

    For l < 0 < u, the lower bound is z if u > -l and 0 otherwise, and the upper bound is u (z - l) / (u - l).
    """
    lower_slope = (upper > -lower).to(lower.dtype)
    return LinearRelaxation(lower_slope, *compute_upper_relaxation(lower, upper))
