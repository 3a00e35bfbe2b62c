"""PGD in the L0 ball (Croce and Hein 2019, arXiv 1909.05040)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from certlight.attacks.base import Attack, Criterion
from certlight.attacks.gradient import validate_gradient_options
from certlight.attacks.gradient_variants import PGD
from certlight.classifier import Classifier
from certlight.threats import Sparse, broadcast_per_sample

_MOMENTUM = 0.7


@dataclass(frozen=True)
class _L0Constraint:
    """The `ConstraintSet` of images that differ from the clean ones in at most `threat.pixels` pixels."""

    threat: Sparse

    @property
    def eps(self) -> float:
        """The first step size, which must be large enough for a new pixel to displace an already changed one."""
        low, high = self.threat.valid_range
        return 4 * (high - low)

    def select_samples(self, indices: Tensor) -> Self:
        return self

    def sample(self, x: Tensor, uniform: Tensor) -> Tensor:
        return self.project(x, x + self.eps * (uniform - 0.5))

    def normalize_gradient(self, gradient: Tensor) -> Tensor:
        return (gradient / broadcast_per_sample(gradient.abs().flatten(1).amax(1), gradient)).nan_to_num_(0.0)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return the Euclidean projection: change the pixels that reduce the distance to `candidate` most."""
        clamped = candidate.clamp(*self.threat.valid_range)
        gains = ((candidate - x).square() - (candidate - clamped).square()).sum(1).flatten(1)
        pixel_indices = gains.topk(min(self.threat.pixels, gains.shape[1])).indices
        pixel_mask = torch.zeros_like(gains, dtype=torch.bool).scatter(1, pixel_indices, True)
        return clamped.where(pixel_mask.view_as(x[:, :1]), x)


@dataclass
class SparsePGD(Attack):
    """Large gradient steps, each followed by a projection onto the L0 ball.

    Args:
        steps: The number of gradient steps.
        restarts: The number of runs, each from a random start.
        loss: The loss that is maximized, as for `PGD`.
        targets: The number of other classes that are each tried as a target. 0 is an untargeted attack.
        surrogate_width: The width of the surrogate gradients, as for `PGD`. 0 uses the true gradients.
    """

    name = "sparse-pgd"
    threats = Sparse
    steps: int = 40
    restarts: int = 1
    loss: str = "cross_entropy"
    targets: int = 0
    surrogate_width: float = 0.0

    def __post_init__(self) -> None:
        validate_gradient_options(self)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: Sparse, seed: int) -> Tensor:
        pgd = PGD(
            self.steps,
            restarts=self.restarts,
            loss=self.loss,
            targets=self.targets,
            momentum=_MOMENTUM,
            surrogate_width=self.surrogate_width,
        )
        return pgd.search(classifier, x, goal, _L0Constraint(threat), seed)
