"""Expressive losses: MTL-IBP, CC-IBP and Exp-IBP (De Palma et al. 2024, arXiv 2305.13991)."""

from typing import Any, Literal, get_args

from torch import Tensor, nn

from certlight.bounds import BoundPropagator
from certlight.classifier import compute_margins
from certlight.losses.certified_training import StepContext, compute_interval_losses
from certlight.losses.ibp import robust_cross_entropy
from certlight.modules.ibp import IBPTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts.attack import TrainingAttack, build_hybrid_attack
from certlight.threats import Threat
from certlight.utils.validation import validate_choice, validate_fraction

MixName = Literal["mtl", "cc", "exp"]

# A fractional power has no finite derivative at 0.
_MIN_LOSS = 1e-7


class MTLIBPTraining(IBPTraining):
    """Minimizes a combination of the loss on an adversarial example, A, and the loss of `ibp`, B.

    The loss is not a bound, and IBP certifies few samples of these networks, so set `evaluation.budget`.

    Args:
        alpha: The weight of IBP.
        mix: mtl is (1 - alpha) A + alpha B; exp is A^(1 - alpha) B^alpha; cc combines the margins instead.
        steps: The number of attack steps, from a random start.
        step_size: A fraction of the attack's radius, at least 1 / steps. By default 2.5 / steps, and at most 2.
        attack_factor: Attack at this multiple of the training radius.
        **ibp_options: The keywords of `IBPTraining`.
    """

    name = "mtl_ibp"
    monitor = "attacked"
    compiles = False
    attack: TrainingAttack

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        alpha: float = 0.1,
        mix: MixName = "mtl",
        steps: int = 1,
        step_size: float | None = None,
        attack_factor: float = 1.0,
        **ibp_options: Any,
    ) -> None:
        super().__init__(network, threat, optimizer, seed, **ibp_options)
        validate_fraction("objective.alpha", alpha)
        validate_choice("objective.mix", mix, get_args(MixName))
        self.attack = build_hybrid_attack(steps, step_size, attack_factor)
        self.alpha = alpha
        self.mix = mix

    def robust_losses(self, propagator: BoundPropagator, step: StepContext) -> tuple[Tensor, Tensor]:
        interval_losses, margins = compute_interval_losses(propagator, step)
        x_adv = self.attack.generate_examples(self.network, step.x, step.y, step.statistics, step.schedule)
        adversarial_margins = compute_margins(self.adversarial_pass(x_adv, step.statistics).to(margins), step.y)
        if self.mix == "cc":
            return robust_cross_entropy(adversarial_margins.lerp(margins, self.alpha), step.y), margins
        adversarial_losses = robust_cross_entropy(adversarial_margins, step.y)
        if self.mix == "mtl":
            return adversarial_losses.lerp(interval_losses, self.alpha), margins
        adversarial_factors = adversarial_losses.clamp(min=_MIN_LOSS) ** (1 - self.alpha)
        interval_factors = interval_losses.clamp(min=_MIN_LOSS) ** self.alpha
        return adversarial_factors * interval_factors, margins
