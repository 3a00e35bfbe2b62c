"""Small adversarial bounding regions (Müller et al. 2023, arXiv 2210.04871)."""

from typing import Any

from torch import nn

from certlight.modules.ibp import IBPTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import SmallBoxBounds
from certlight.modules.parts.attack import build_hybrid_attack
from certlight.threats import Threat


class SABRTraining(IBPTraining):
    """Minimizes the loss of `ibp` on a small box around an adversarial example.

    The loss is not a bound, and IBP certifies few samples of these networks, so set `evaluation.budget`.

    Args:
        box: The width of the small box, as a fraction of the whole one's: the paper's lambda. 1 is IBP.
        shrink: The factor on the upper bound of each unstable ReLU. The paper uses 0.8 on CIFAR-10 at 2/255.
        steps: The number of attack steps, from a random start.
        step_size: A fraction of the attack's radius, at least 1 / steps. By default 2.5 / steps, and at most 2.
        attack_factor: Attack at this multiple of the training radius.
        **ibp_options: The keywords of `IBPTraining`.
    """

    name = "sabr"
    monitor = "attacked"
    compiles = False

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        box: float = 0.4,
        shrink: float = 1.0,
        steps: int = 1,
        step_size: float | None = None,
        attack_factor: float = 1.0,
        **ibp_options: Any,
    ) -> None:
        super().__init__(network, threat, optimizer, seed, **ibp_options)
        self.attack = build_hybrid_attack(steps, step_size, attack_factor)
        self.bounds = SmallBoxBounds(network, self.attack, box, shrink)
