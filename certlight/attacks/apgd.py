"""Auto-PGD (Croce and Hein 2020, arXiv 2003.01690)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.attacks.gradient import GradientAttack
from certlight.attacks.step_rules import ConstraintSet, StepRule
from certlight.threats import broadcast_per_sample
from certlight.utils.validation import validate_parameter

# The weight of the new step against the previous one: the paper's alpha.
_STEP_WEIGHT = 0.75
# The step size is halved unless more than this fraction of the steps raised the loss: the paper's rho.
_MIN_INCREASE_FRACTION = 0.75


@dataclass
class APGD(GradientAttack):
    """PGD with a step size for each sample, which is halved whenever the loss stalls.

    `APGD()` is AutoAttack's APGD-CE, and `APGD(loss="ratio", targets=9)` is its targeted APGD on the DLR loss.
    `step_size` is the initial step size, by default twice the radius.
    """

    name = "apgd"
    steps: int = 100
    random_start: bool = True
    early_stop: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_parameter("momentum", self.momentum, self.momentum == 0, "0, as APGD has its own momentum", self)
        validate_parameter("nesterov", self.nesterov, not self.nesterov, "false, as APGD has its own momentum", self)

    def build_step_rule(self, constraint: ConstraintSet, x: Tensor, start: Tensor) -> StepRule:
        return AdaptiveStepRule(constraint, x, start, self.step_size or 2 * constraint.eps, self.steps)


def compute_checkpoints(step_count: int) -> dict[int, int]:
    """Map each step at which the step size may be halved to the number of steps since the previous such step."""
    interval = max(int(0.22 * step_count), 1)
    min_interval = max(int(0.06 * step_count), 1)
    decrement = max(int(0.03 * step_count), 1)
    checkpoints = {}
    step = interval
    while step < step_count:
        checkpoints[step] = interval
        interval = max(interval - decrement, min_interval)
        step += interval
    return checkpoints


class AdaptiveStepRule(StepRule):
    """Algorithm 1 of the paper. No operation synchronizes with the device."""

    def __init__(self, constraint: ConstraintSet, x: Tensor, start: Tensor, step_size: float, step_count: int) -> None:
        super().__init__(constraint, x, start)
        self.checkpoints = compute_checkpoints(step_count)
        self.step_sizes = x.new_full((len(x),), step_size)
        self.previous_point = start
        self.previous_losses = x.new_full((len(x),), torch.inf)
        self.increase_counts = x.new_zeros(len(x))
        self.best_point = start
        self.best_gradient = torch.zeros_like(x)
        self.best_losses = x.new_full((len(x),), -torch.inf)
        self.checkpoint_losses = self.best_losses
        self.was_halved = torch.ones(len(x), dtype=torch.bool, device=x.device)

    def update_point(self, step: int, gradient: Tensor, losses: Tensor) -> None:
        self._record_losses(gradient, losses)
        if step in self.checkpoints:
            should_restart = broadcast_per_sample(self._halve_stalled_step_sizes(self.checkpoints[step]), gradient)
            self.point = self.best_point.where(should_restart, self.point)
            gradient = self.best_gradient.where(should_restart, gradient)
        step_sizes = broadcast_per_sample(self.step_sizes, gradient)
        direction = self.constraint.normalize_gradient(gradient)
        candidate = self.constraint.project(self.x, self.point.addcmul(step_sizes, direction))
        if step > 0:
            extrapolated = 2 * self.point - self.previous_point
            candidate = self.constraint.project(self.x, extrapolated.lerp_(candidate, _STEP_WEIGHT))
        self.previous_point = self.point
        self.point = candidate

    def _record_losses(self, gradient: Tensor, losses: Tensor) -> None:
        self.increase_counts += losses > self.previous_losses
        self.previous_losses = losses
        is_best = losses > self.best_losses
        self.best_losses = losses.where(is_best, self.best_losses)
        self.best_point = self.point.where(broadcast_per_sample(is_best, gradient), self.best_point)
        self.best_gradient = gradient.where(broadcast_per_sample(is_best, gradient), self.best_gradient)

    def _halve_stalled_step_sizes(self, interval: int) -> Tensor:
        """Apply the paper's two conditions to the last `interval` steps. Return the (batch,) mask of halved samples."""
        is_oscillating = self.increase_counts <= _MIN_INCREASE_FRACTION * interval
        is_stuck = ~self.was_halved & (self.best_losses <= self.checkpoint_losses)
        self.was_halved = is_oscillating | is_stuck
        self.step_sizes = (self.step_sizes / 2).where(self.was_halved, self.step_sizes)
        self.checkpoint_losses = self.best_losses
        self.increase_counts.zero_()
        return self.was_halved
