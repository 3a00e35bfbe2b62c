"""The parts from which objectives are composed: the attack, the bounds, the radius ramp and a weight perturbation."""

from certlight.losses.certified_training import IntervalBounds
from certlight.modules.parts.attack import AttackSchedule, TrainingAttack
from certlight.modules.parts.bounds import CenterStatisticsBounds, SmallBoxBounds
from certlight.modules.parts.radius_ramp import RadiusRamp
from certlight.modules.parts.weight_perturbation import WeightPerturbation

__all__ = [
    "AttackSchedule",
    "CenterStatisticsBounds",
    "IntervalBounds",
    "RadiusRamp",
    "SmallBoxBounds",
    "TrainingAttack",
    "WeightPerturbation",
]
