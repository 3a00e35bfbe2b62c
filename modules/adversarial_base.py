"""The base class of objectives that train on adversarial examples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from certlight.modules.base import Objective
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import AttackSchedule, RadiusRamp, TrainingAttack
from certlight.threats import NormBall, Threat, require_norm_ball
from certlight.utils.batch_norm import BatchStatistics


class AdversarialSchedule(AttackSchedule):
    """The attack's keys, and this step's `radius` for logging."""

    radius: Any  # a float from `schedule`, and a tensor in `loss`


class AdversarialObjective(Objective):
    """Schedules and runs a `TrainingAttack`. A subclass calls `generate_examples` from its `loss`.

    Args:
        attack: The attack that generates the training examples.
        ramp: The fraction of the run over which the radius increases linearly from 0.
    """

    monitor = "attacked"
    replays = False
    threat: NormBall

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None,
        seed: int,
        attack: TrainingAttack,
        ramp: float = 0.0,
    ) -> None:
        super().__init__(network, require_norm_ball(threat, f"The objective {self.name}"), optimizer, seed)
        self.attack = attack
        self.radius_ramp = RadiusRamp(duration=ramp, is_smooth=False)

    def validate_settings(self) -> None:
        super().validate_settings()
        self.attack.validate_step_size(self.threat.eps)

    def schedule(self, progress: float) -> AdversarialSchedule:
        eps_fraction = self.radius_ramp.get_eps_fraction(progress)
        attack_schedule = self.attack.get_schedule(self.threat, eps_fraction, self.seed, progress)
        return {**attack_schedule, "radius": attack_schedule["attack_threat"].eps}

    def select_source(self, seed: int) -> nn.Module:
        """Return the network on which the examples of the step with this attack seed are generated."""
        return self.network

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def generate_examples(
        self, x: Tensor, y: Tensor | None, statistics: BatchStatistics | None, schedule: Mapping[str, Any]
    ) -> Tensor:
        """Return this step's adversarial examples, shaped like `x`. The attack stays eager in a compiled loss.

        Args:
            y: The labels to attack, or None for the source network's own predictions.
            statistics: The BatchNorm moments that `clean_pass` returned, if it ran.
            schedule: The keyword arguments of `loss`.
        """
        source = self.select_source(schedule["attack_seed"])
        source_statistics = statistics if source is self.network else None
        return self.attack.generate_examples(source, x, y, source_statistics, schedule)
