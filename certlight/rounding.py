"""The floating-point error model that every certificate assumes (Higham 2002, chapters 2 and 3).

One operation has a relative error of at most the unit roundoff u, or underflows. A sum of n products, in any order,
therefore equals the exact sum of terms that are each perturbed by a relative error of at most (1 + u)^n - 1.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Added to every operation count. It covers the operations around a sum, the conversions between the two interval
# representations, and the arithmetic of the error terms themselves.
EXTRA_OPERATIONS = 8


def get_unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def get_max_magnitude(dtype: torch.dtype) -> float:
    """Return the largest value that counts as safe from overflow. It leaves a factor of 1 / eps for sums."""
    return torch.finfo(dtype).max * torch.finfo(dtype).eps


def to_float64(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float64, on the CPU if its device has no such type."""
    if tensor.device.type == "mps":
        tensor = tensor.cpu()
    return tensor.double()


def compute_relative_error(operation_count: int, *dtypes: torch.dtype) -> float:
    """Bound the total relative error of running `operation_count` operations once in each of `dtypes`."""
    exponent = (operation_count + EXTRA_OPERATIONS) * sum(map(get_unit_roundoff, dtypes))
    # The second factor compensates for an error term that is itself rounded down.
    return math.expm1(exponent) * math.exp(exponent)


@dataclass(frozen=True)
class RoundingModel:
    """The two sources of rounding error in a certificate: the deployed network and the certifier.

    Attributes:
        network_dtype: The precision in which the network runs.
        certifier_dtype: The precision in which the bounds are computed, which is at least as high.
    """

    network_dtype: torch.dtype
    certifier_dtype: torch.dtype

    def compute_relative_error(self, operation_count: int) -> float:
        """Bound the relative error of the network plus that of the certifier."""
        return compute_relative_error(operation_count, self.network_dtype, self.certifier_dtype)

    def compute_absolute_error(self, max_magnitude: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        """Bound the underflow error of an operation, or return NaN where it may overflow.

        NaN propagates through every later operation, including saturating ones, so that no certificate results.

        Args:
            max_magnitude: The largest absolute value that the operation reads, for each sample.
            gain: An upper bound on the factor by which the operation multiplies it.
        """
        limits = torch.finfo(self.network_dtype)
        scale = 1 + max_magnitude
        # The constant leaves a factor of 1 / eps for the number of terms in a sum.
        underflow_error = scale * (limits.tiny / limits.eps)
        return underflow_error.where(scale * gain <= get_max_magnitude(self.network_dtype), math.nan)
