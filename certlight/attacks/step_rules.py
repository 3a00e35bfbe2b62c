"""The update rules by which the gradient loop computes its next point from a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from certlight.threats import broadcast_per_sample


class ConstraintSet(Protocol):
    """The set that the gradient loop searches: a `NormBall`, or an object with the same methods."""

    @property
    def eps(self) -> float: ...

    def select_samples(self, indices: Tensor) -> "ConstraintSet": ...

    def sample(self, x: Tensor, uniform: Tensor) -> Tensor: ...

    def normalize_gradient(self, gradient: Tensor) -> Tensor: ...

    def project(self, x: Tensor, candidate: Tensor) -> Tensor: ...


class StepRule(ABC):
    """The state of one run. Every tensor attribute has one entry for each active sample.

    Attributes:
        x: The clean inputs.
        point: The current iterates, inside `constraint`.
    """

    def __init__(self, constraint: ConstraintSet, x: Tensor, start: Tensor) -> None:
        self.constraint = constraint
        self.x = x
        self.point = start

    def get_gradient_point(self, step: int) -> Tensor:
        """Return the inputs at which the gradient of this step is taken."""
        return self.point

    @abstractmethod
    def update_point(self, step: int, gradient: Tensor, losses: Tensor) -> None:
        """Move `point`, given the gradient and the (batch,) losses at `get_gradient_point(step)`."""

    def select_samples(self, indices: Tensor) -> None:
        """Keep only the active samples at `indices`."""
        self.constraint = self.constraint.select_samples(indices)
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                setattr(self, name, value.index_select(0, indices))


class MomentumStepRule(StepRule):
    """Steps of a scheduled size along the steepest direction of the accumulated gradient.

    Args:
        get_step_size: Maps the index of a step to its size.
        momentum: The decay factor of the accumulated gradient.
        nesterov: Whether the gradient is taken ahead of `point`.
    """

    def __init__(
        self,
        constraint: ConstraintSet,
        x: Tensor,
        start: Tensor,
        get_step_size: Callable[[int], float],
        momentum: float,
        nesterov: bool,
    ) -> None:
        super().__init__(constraint, x, start)
        self.get_step_size = get_step_size
        self.momentum = momentum
        self.nesterov = nesterov
        self.velocity = torch.zeros_like(x)

    def get_gradient_point(self, step: int) -> Tensor:
        if not self.nesterov:
            return self.point
        return self.point.add(self.velocity, alpha=self.get_step_size(step) * self.momentum)

    def update_point(self, step: int, gradient: Tensor, losses: Tensor) -> None:
        if self.momentum:
            self.velocity.mul_(self.momentum).add_(self._normalize_gradient(gradient))
            gradient = self.velocity
        candidate = self.point.add(self.constraint.normalize_gradient(gradient), alpha=self.get_step_size(step))
        self.point = self.constraint.project(self.x, candidate)

    def _normalize_gradient(self, gradient: Tensor) -> Tensor:
        """Scale each gradient to a mean absolute value of 1, or for a look-ahead to that of a unit step.

        The two differ under L2, where values of about 1 would make the look-ahead sqrt(input size) steps long.
        """
        normalized = (gradient / _compute_mean_magnitude(gradient)).nan_to_num_(0.0)
        if self.nesterov:
            normalized *= _compute_mean_magnitude(self.constraint.normalize_gradient(torch.ones_like(gradient)))
        return normalized


def _compute_mean_magnitude(values: Tensor) -> Tensor:
    return broadcast_per_sample(values.abs().flatten(1).mean(1), values)
