"""TRADES (Zhang et al. 2019, arXiv 1901.08573)."""

from typing import Unpack

from torch import nn

from certlight.attacks.base import Criterion
from certlight.attacks.losses import kl_divergence_loss
from certlight.datamodules.splits import Batch
from certlight.modules.adversarial_base import AdversarialObjective, AdversarialSchedule
from certlight.modules.base import Metrics, global_means
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import TrainingAttack
from certlight.threats import Threat
from certlight.utils.validation import validate_non_negative

# The divergence has no gradient at the clean input, so the attack starts this fraction of the radius away from it.
_START_NOISE = 0.02


class TRADESTraining(AdversarialObjective):
    """Minimizes CE(x, y) + beta KL(p(x) || p(x_adv)), where an attack finds the x_adv that maximizes the divergence.

    Args:
        beta: The weight of the divergence. Gradients flow through both of its arguments.
        steps: The number of attack steps.
        step_size: A fraction of the radius, at least 1 / steps. By default 2.5 / steps, and at most 1.25.
        ramp: The fraction of the run over which the radius increases from 0.
    """

    name = "trades"

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        beta: float = 6.0,
        steps: int = 10,
        step_size: float | None = None,
        ramp: float = 0.0,
    ) -> None:
        attack = TrainingAttack(steps, step_size, random_start=False, loss="divergence", noise=_START_NOISE)
        super().__init__(network, threat, optimizer, seed, attack, ramp)
        validate_non_negative("objective.beta", beta)
        self.beta = beta

    def loss(self, batch: Batch, **schedule: Unpack[AdversarialSchedule]) -> Metrics:  # type: ignore[override]
        x, y = batch
        clean_logits, statistics = self.clean_pass(x)
        # The attack computes its own clean logits: it runs with dropout off, and `clean_logits` have dropout on.
        x_adv = self.generate_examples(x, y, statistics, schedule)
        logits = self.adversarial_pass(x_adv, statistics)
        clean_losses = self.criterion(clean_logits, y)
        divergences, _ = kl_divergence_loss(logits.to(x.dtype), Criterion(y), clean_logits.to(x.dtype))
        metrics = global_means(
            loss=clean_losses + self.beta * divergences,
            accuracy=clean_logits.argmax(1) == y,
            attacked_accuracy=logits.argmax(1) == y,
        )
        return {**metrics, "radius": schedule["radius"]}
