"""A threat outside the package: an L4 ball, which the built-in gradient attacks and certifiers then support.

python train.py evaluate runs/a --threat.kind examples/custom_threat.py:L4 --threat.eps 0.3
"""

from dataclasses import dataclass

import torch

from certlight.threats import NormBall, broadcast_per_sample


def compute_l4_norm(vectors):
    return torch.linalg.vector_norm(vectors.flatten(1), 4, dim=1)


@dataclass(frozen=True)
class L4(NormBall):
    """The perturbation may have an L4 norm of up to `eps`, within the valid range."""

    kind = "l4"  # the name in results
    norm = 4  # certifiers rely on this: every point that `contains` accepts is within `eps` in this norm

    def contains(self, x, candidate):
        rounding_error = torch.finfo(x.dtype).eps * (8 * self.eps + compute_l4_norm(x.abs().clamp(min=1)))
        return (compute_l4_norm(candidate - x) <= self.eps + rounding_error) & self.is_in_valid_range(candidate)

    def project(self, x, candidate):
        distance = broadcast_per_sample(compute_l4_norm(candidate - x), x)
        factor = torch.where(distance > self.eps, self.eps / distance, 1.0)
        return x.lerp(candidate, factor).clamp(*self.valid_range)

    def sample(self, x, uniform):
        return self.project(x, x + self.eps * (2 * uniform - 1))

    def normalize_gradient(self, gradient):
        # Hoelder's inequality is tight where the direction is the cube root of the gradient.
        direction = gradient.sign() * gradient.abs().pow(1 / 3)
        # Scale first, so that the fourth powers do not underflow.
        direction = direction / broadcast_per_sample(direction.abs().flatten(1).amax(1), direction)
        return (direction / broadcast_per_sample(compute_l4_norm(direction), direction)).nan_to_num(0.0)
