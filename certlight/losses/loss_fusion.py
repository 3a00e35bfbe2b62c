"""Loss fusion (Xu et al. 2020, arXiv 2002.12920): an upper bound on the cross-entropy from one spec per sample."""

import torch
from torch import Tensor

from certlight.bounds.linear.coefficients import LinearCoefficients
from certlight.bounds.linear.crown import CrownBounds
from certlight.classifier import compute_margins


def fused_cross_entropy(crown: CrownBounds, margins: Tensor, y: Tensor) -> Tensor:
    """Return the (batch,) log of an upper bound on sum_k exp(-m_k), given (batch, classes) interval `margins`.

    Each exponential is below its secant over the interval of m_k, and the sum of the secants is one linear function.
    """
    center_margins = compute_margins(crown.logits.to_center_radius()[0], y)
    width = (2 * (center_margins - margins)).clamp(min=1e-6)
    shift = (-margins).amax(1, keepdim=True).detach()  # This prevents overflow.
    max_terms = (-margins - shift).exp()
    slopes = max_terms * -torch.expm1(-width) / width
    coefficients = (-slopes).scatter_add(1, y[:, None], slopes.sum(1, keepdim=True))
    specs = LinearCoefficients(coefficients[:, None], (crown.graph.class_count,))
    lower_bound = crown.compute_lower_bounds(crown.graph.output_id, specs)[:, 0]
    return shift[:, 0] + ((max_terms + slopes * margins).sum(1) - lower_bound).clamp(min=1e-12).log()
