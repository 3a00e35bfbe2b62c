"""Training on interval bounds (Gowal et al. 2018, arXiv 1810.12715; Shi et al. 2021, arXiv 2103.17268)."""

from typing import Any, NotRequired, TypedDict, Unpack

from torch import Tensor, nn

from certlight.bounds import BoundPropagator
from certlight.datamodules.splits import Batch
from certlight.losses.certified_training import StepContext, compute_ibp_loss, compute_interval_losses
from certlight.losses.ibp import to_generalized_cross_entropy
from certlight.modules.base import Metrics
from certlight.modules.certified_base import CertifiedObjective
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import IntervalBounds, RadiusRamp, TrainingAttack
from certlight.threats import NormBall, Threat, require_norm_ball
from certlight.utils.validation import validate_fraction, validate_non_negative, validate_positive

# The regularizers divide by interval widths, so the input box is never a single point.
_MIN_RADIUS = 1e-6


class IBPSchedule(TypedDict):
    """The schedule of `IBPTraining`. The values typed `Any` are floats from `schedule`, and tensors in `loss`.

    Attributes:
        radius_factor: The training radius, as a multiple of threat.eps.
        kappa: The weight of the clean loss.
        regularizer_weight: The weight of the warm-up regularizers.
        is_regularized: Whether that weight is above 0.
        saturation_power: The exponent of the saturated loss.
        attack_threat: As in `AttackSchedule`, if the objective has an attack.
        attack_seed: As in `AttackSchedule`, if the objective has an attack.
    """

    radius_factor: Any
    kappa: Any
    regularizer_weight: Any
    is_regularized: bool
    saturation_power: Any
    attack_threat: NotRequired[NormBall]
    attack_seed: NotRequired[int]


class IBPTraining(CertifiedObjective):
    """Minimizes kappa CE(logits) + (1 - kappa) CE(worst-case logits), plus warm-up regularizers during the ramp.

    A variant overrides `robust_losses`, or assigns its own `bounds` or `attack` after calling this constructor.

    Args:
        kappa: The weight of the clean loss after the ramp. Gowal et al. use 0.5.
        kappa_start: The weight of the clean loss before the ramp. Gowal et al. use 1.
        warmup: The fraction of the run at radius 0.
        ramp: The fraction of the run over which the radius then increases.
        eps_factor: Train at this multiple of threat.eps.
        regulariser: The weight of the warm-up regularizers, which decays to 0 as the radius increases.
        saturation: Down-weight samples that are far from certified. Each has the weight p^q, where p is its label's
            worst-case probability, and q increases from 0 to this value over the run.
        init: Apply IBP initialization to random weights. Loaded weights are kept.

    Attributes:
        bounds: Selects the input box and the propagator.
        attack: If set, it is scheduled and validated for `bounds` or `robust_losses` to use.
    """

    name = "ibp"
    threat: NormBall

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        kappa: float = 0.0,
        kappa_start: float = 0.0,
        warmup: float = 0.0,
        ramp: float = 0.3,
        eps_factor: float = 1.0,
        regulariser: float = 0.5,
        saturation: float = 0.0,
        init: bool = True,
    ) -> None:
        threat = require_norm_ball(threat, f"The objective {self.name}")
        super().__init__(network, threat, optimizer, seed, RadiusRamp(warmup, ramp), init)
        validate_fraction("objective.kappa", kappa)
        validate_fraction("objective.kappa_start", kappa_start)
        validate_positive("objective.eps_factor", eps_factor)
        validate_non_negative("objective.regulariser", regulariser)
        validate_non_negative("objective.saturation", saturation)
        self.kappa = kappa
        self.kappa_start = kappa_start
        self.eps_factor = eps_factor
        self.regularizer_weight = regulariser
        self.saturation = saturation
        self.bounds = IntervalBounds()
        self.attack: TrainingAttack | None = None

    def validate_settings(self) -> None:
        super().validate_settings()
        if self.attack is not None:
            self.attack.validate_step_size(self.threat.eps * self.eps_factor)

    def schedule(self, progress: float) -> IBPSchedule:
        eps_fraction = self.radius_ramp.get_eps_fraction(progress)
        min_radius_factor = _MIN_RADIUS / self.threat.eps if self.threat.eps else 0.0
        schedule = IBPSchedule(
            radius_factor=max(eps_fraction * self.eps_factor, min_radius_factor),
            kappa=self.kappa_start + (self.kappa - self.kappa_start) * eps_fraction,
            regularizer_weight=self.regularizer_weight * (1 - eps_fraction),
            is_regularized=self.regularizer_weight > 0 and eps_fraction < 1,
            saturation_power=float(self.saturation * progress),
        )
        if self.attack is None:
            return schedule
        return {**schedule, **self.attack.get_schedule(self.threat, schedule["radius_factor"], self.seed, progress)}

    def robust_losses(self, propagator: BoundPropagator, step: StepContext) -> tuple[Tensor, Tensor]:
        """Return the (batch,) losses and the (batch, classes) interval margins. Propagate `step.box` exactly once."""
        return compute_interval_losses(propagator, step)

    def loss(self, batch: Batch, **schedule: Unpack[IBPSchedule]) -> Metrics:  # type: ignore[override]
        x, y = batch
        has_clean_loss = self.kappa > 0 or self.kappa_start > 0
        metrics = compute_ibp_loss(
            self.network,
            x,
            y,
            self.threat,
            graph=self.get_graph(),
            radius_factor=schedule["radius_factor"],
            kappa=schedule["kappa"] if has_clean_loss else 0.0,
            regularizer_weight=schedule["regularizer_weight"] if schedule["is_regularized"] else 0.0,
            criterion=self.criterion,
            bounds=self.bounds,
            robust_losses=self._compute_saturated_losses,
            schedule=schedule,
            validate_args=False,
        )
        return {**metrics, "radius": schedule["radius_factor"] * self.threat.eps}

    def _compute_saturated_losses(self, propagator: BoundPropagator, step: StepContext) -> tuple[Tensor, Tensor]:
        losses, margins = self.robust_losses(propagator, step)
        if self.saturation:
            losses = to_generalized_cross_entropy(losses, step.schedule["saturation_power"])
        return losses, margins
