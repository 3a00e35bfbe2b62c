"""The attack that runs inside a training step."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypedDict

from torch import Tensor, nn

from certlight.acceleration.input_gradients import use_input_gradient_mode
from certlight.attacks import IFGSM, GradientAttack
from certlight.attacks.base import Criterion
from certlight.attacks.step_sizes import covers_distance
from certlight.classifier import Classifier
from certlight.errors import InputError
from certlight.randomness import derive_seed
from certlight.threats import NormBall
from certlight.utils.batch_norm import BatchStatistics
from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.validation import validate_integer, validate_positive

# With the default step size, the steps add up to this multiple of the radius (Madry et al. 2018).
_DEFAULT_PATH_LENGTH = 2.5


class AttackSchedule(TypedDict):
    """The schedule keys that a `TrainingAttack` reads: the threat at this step's radius, and this step's seed."""

    attack_threat: NormBall
    attack_seed: int


@dataclass(frozen=True)
class TrainingAttack:
    """Projected gradient ascent with a constant step size. Its random start depends only on the seed and the step.

    Args:
        steps: The number of steps.
        step_size: A fraction of the attack's radius. By default 2.5 / steps, and at most `max_default_step_size`.
        random_start: Start at a uniformly random point of the threat's set.
        loss: The loss to ascend, as `GradientAttack` names it.
        noise: Start at this fraction of the radius from the clean input, in a random direction.
        radius_factor: Attack at this multiple of the training radius.
        max_default_step_size: See `step_size`.
    """

    steps: int = 10
    step_size: float | None = None
    _: KW_ONLY
    random_start: bool = True
    loss: str = "cross_entropy"
    noise: float = 0.0
    radius_factor: float = 1.0
    max_default_step_size: float = 1.25

    def __post_init__(self) -> None:
        validate_integer("objective.steps", self.steps)
        if self.step_size is not None:
            validate_positive("objective.step_size", self.step_size)
        validate_positive("objective.attack_factor", self.radius_factor)

    @property
    def relative_step_size(self) -> float:
        """`step_size`, or its default."""
        return self.step_size or min(self.max_default_step_size, _DEFAULT_PATH_LENGTH / self.steps)

    def validate_step_size(self, training_eps: float) -> None:
        """Check that the steps can reach the attack's radius when the objective trains at radius `training_eps`."""
        eps = training_eps * self.radius_factor
        step_size = self.relative_step_size
        if eps == 0 or covers_distance(self.steps, step_size, 1.0):
            return
        hint = f"Set objective.step_size to 1/{self.steps} or more, or to null for the default."
        if covers_distance(self.steps, step_size, eps):
            hint = f"For a step of {step_size:.4g} in input units, set objective.step_size to {step_size / eps:.8g}."
        raise InputError(
            "objective.step_size is a fraction of the radius, and objective.steps * objective.step_size must be >= 1; "
            f"got {self.steps} * {step_size:.4g}, so the training attack covers only {self.steps * step_size:.1%} of "
            f"the radius. {hint}"
        )

    def get_schedule(self, threat: NormBall, eps_fraction: float, seed: int, progress: float) -> AttackSchedule:
        """Return the attack's schedule keys for a step that trains at `eps_fraction` times the radius of `threat`."""
        return AttackSchedule(
            attack_threat=threat.scale_radius(eps_fraction * self.radius_factor),
            attack_seed=derive_seed(seed, "attack", repr(progress)),
        )

    def build_attack(self, eps: float) -> GradientAttack:
        """Return the gradient attack for the radius `eps`. Override it to train with another attack."""
        return IFGSM(self.steps, self.relative_step_size * eps, self.random_start, loss=self.loss, noise=self.noise)

    def generate_examples(
        self,
        network: nn.Module,
        x: Tensor,
        y: Tensor | None,
        statistics: BatchStatistics | None,
        schedule: Mapping[str, Any],
    ) -> Tensor:
        """Return adversarial examples shaped like `x`. Dropout is off, and no weight receives a gradient.

        Args:
            y: The labels to attack, or None for the network's own predictions.
            statistics: The clean batch's BatchNorm moments, or None for the running statistics.
            schedule: Contains the keys of `AttackSchedule`.
        """
        threat = schedule["attack_threat"]
        if threat.eps == 0:
            return x
        attack = self.build_attack(threat.eps)
        shared_statistics = nullcontext() if statistics is None else statistics.reuse_moments(network)
        with (
            use_evaluation_mode(network),
            use_input_gradient_mode(Classifier(network)) as classifier,
            shared_statistics,
        ):
            criterion = Criterion(classifier.predict(x).clamp(min=0) if y is None else y)
            return attack.search(classifier, x, criterion, threat, schedule["attack_seed"]).detach()


def build_hybrid_attack(steps: int, step_size: float | None, attack_factor: float) -> TrainingAttack:
    """Return the attack of SABR, MTL-IBP and TAPS, whose single default step can cross the whole box."""
    return TrainingAttack(steps, step_size, radius_factor=attack_factor, max_default_step_size=2.0)
