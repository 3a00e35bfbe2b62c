"""The L2 attack of Carlini and Wagner 2017 (arXiv 1608.04644)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certlight.attacks.base import EARLY_STOP_MARGIN, Attack, Best, Criterion, compute_input_gradient, get_true_indices
from certlight.classifier import Classifier
from certlight.threats import L2, broadcast_per_sample
from certlight.utils.validation import validate_integer, validate_non_negative, validate_positive

_ADAM_BETAS = (0.9, 0.999)
_ADAM_EPS = 1e-8
# Keeps the argument of atanh strictly inside (-1, 1).
_ATANH_SCALE = 0.999999
# A sample continues only while its loss falls to this fraction between progress checks.
_MAX_LOSS_RATIO = 0.9999


@dataclass(frozen=True)
class _TanhSpace:
    """The paper's change of variables, which maps every w into the finite range [low, high]."""

    low: float
    high: float

    def encode_inputs(self, x: Tensor) -> Tensor:
        """Return the variables w that decode to the clean inputs `x`."""
        normalized = (2 * x - (self.low + self.high)) / (self.high - self.low)
        return (normalized.clamp(-1, 1) * _ATANH_SCALE).atanh()

    def decode_variables(self, w: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs v for `w`, and the element-wise derivative dv/dw."""
        half_width = (self.high - self.low) / 2
        squashed = w.tanh()
        point = (squashed * half_width).add_(self.low + half_width)
        return point, squashed.square_().neg_().add_(1).mul_(half_width)


@dataclass(frozen=True)
class _ClampedSpace:
    """v = x + scale w, clamped to [low, high]. Half of the sample's own span replaces half of the range as scale."""

    low: float
    high: float

    def encode_inputs(self, x: Tensor) -> Tensor:
        """Return the variables w that decode to the clean inputs `x`."""
        return torch.zeros_like(x)

    def decode_variables(self, w: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Clamp `w` in place. Return the inputs v for it, and the element-wise derivative dv/dw."""
        minimum, maximum = x.flatten(1).aminmax(dim=1)
        scale = broadcast_per_sample((maximum - minimum).clamp(min=1) / 2, x)
        w.clamp_((self.low - x) / scale, (self.high - x) / scale)
        return x.addcmul(w, scale).clamp_(self.low, self.high), scale


@dataclass
class CarliniWagner(Attack):
    """Minimizes |v - x|^2 + c max(margin(v) + confidence, 0) with Adam, for v = tanh(w) scaled to the valid range.

    If that range is infinite, or far wider than the data, Adam updates v itself and each step is clamped to the range.

    Each sample's c is multiplied by 10 until the attack succeeds, and is then bisected. The nearest adversarial example
    is projected onto the threat; pass a large radius to get it unchanged. Without one, the result is `x`.

    Args:
        steps: The maximum number of steps for one c. A sample stops once a tenth of them has not lowered its loss.
        rounds: The number of values of c, or binary search steps.
        lr: The learning rate of Adam.
        constant: The initial c.
        confidence: The margin by which an example must meet the criterion.
        early_stop: Whether to stop at a sample's first success within the radius, which suffices for robust accuracy.
    """

    name = "cw"
    threats = L2
    steps: int = 1000
    rounds: int = 9
    lr: float = 0.01
    constant: float = 1e-3
    confidence: float = 0.0
    early_stop: bool = False

    def __post_init__(self) -> None:
        validate_integer("steps", self.steps, self)
        validate_integer("rounds", self.rounds, self)
        validate_positive("lr", self.lr, self)
        validate_positive("constant", self.constant, self)
        validate_non_negative("confidence", self.confidence, self)

    def search(self, classifier: Classifier, x: Tensor, goal: Criterion, threat: L2, seed: int) -> Tensor:
        # Its values are squared distances from `x`.
        nearest = Best(x)
        with torch.no_grad():
            is_adversarial = goal.shortfall(classifier(x)) + self.confidence < 0
        nearest.values[is_adversarial] = 0
        constants = torch.full_like(nearest.values, self.constant)
        lower_constants = torch.zeros_like(constants)
        upper_constants = torch.full_like(constants, torch.inf)
        for _ in range(self.rounds):
            has_succeeded = self._run_round(classifier, x, goal, threat, constants, nearest)
            lower_constants = lower_constants.where(has_succeeded, constants)
            upper_constants = constants.where(has_succeeded, upper_constants)
            constants = torch.where(upper_constants.isinf(), 10 * constants, (lower_constants + upper_constants) / 2)
        return threat.project(x, nearest.points)

    def _run_round(
        self, classifier: Classifier, x: Tensor, goal: Criterion, threat: L2, constants: Tensor, nearest: Best
    ) -> Tensor:
        """Minimize the loss for the (batch,) `constants`, update `nearest`, and return the (batch,) success mask."""
        stop_distance = threat.eps**2 if self.early_stop else 0.0
        has_succeeded = torch.zeros_like(constants, dtype=torch.bool)
        indices = get_true_indices(nearest.values > stop_distance)
        is_range_wide = threat.is_range_much_wider(max(1.0, float(x.max() - x.min())))
        space = _ClampedSpace(*threat.valid_range) if is_range_wide else _TanhSpace(*threat.valid_range)
        x = x[indices]
        optimizer = _PerSampleAdam(space.encode_inputs(x), self.lr)
        checked_losses = torch.full_like(constants[indices], torch.inf)
        check_interval = math.ceil(self.steps / 10)
        for step in range(self.steps):
            if len(indices) == 0:
                break
            point, derivative = space.decode_variables(optimizer.variables, x)
            point.requires_grad_()
            margins = goal[indices].shortfall(classifier(point)) + self.confidence - EARLY_STOP_MARGIN
            penalties = constants[indices] * margins.relu()
            perturbation = point.detach() - x
            distances = perturbation.square().flatten(1).sum(1)
            successes = get_true_indices(margins <= 0)
            has_succeeded[indices[successes]] = True
            nearest.offer(indices[successes], point[successes], distances[successes])
            gradient = compute_input_gradient(penalties, point).add_(perturbation, alpha=2).mul_(derivative)
            optimizer.update_variables(gradient, step + 1)
            is_active = nearest.values[indices] > stop_distance
            if step % check_interval == 0:
                losses = distances + penalties.detach()
                is_active &= losses <= _MAX_LOSS_RATIO * checked_losses
                checked_losses = losses
            active = get_true_indices(is_active)
            if len(active) < len(indices):
                indices = indices[active]
                x = x[active]
                checked_losses = checked_losses[active]
                optimizer.select_samples(active)
        return has_succeeded


class _PerSampleAdam:
    """Adam on one (batch, ...) tensor. Unlike `torch.optim.Adam`, it can drop samples between steps."""

    def __init__(self, variables: Tensor, lr: float) -> None:
        self.variables = variables
        self.lr = lr
        self.first_moment = torch.zeros_like(variables)
        self.second_moment = torch.zeros_like(variables)

    def update_variables(self, gradient: Tensor, step: int) -> None:
        """Take the step with the one-based index `step`. This overwrites `gradient`."""
        beta1, beta2 = _ADAM_BETAS
        self.first_moment.lerp_(gradient, 1 - beta1)
        self.second_moment.lerp_(gradient.square_(), 1 - beta2)
        denominator = (self.second_moment / (1 - beta2**step)).sqrt_().add_(_ADAM_EPS)
        self.variables.addcdiv_(self.first_moment, denominator, value=-self.lr / (1 - beta1**step))

    def select_samples(self, indices: Tensor) -> None:
        self.variables = self.variables[indices]
        self.first_moment = self.first_moment[indices]
        self.second_moment = self.second_moment[indices]
