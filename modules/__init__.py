"""Training objectives, each a LightningModule. `certlight.modules.parts` has the parts that they are composed of."""

from certlight.modules.adversarial import AdversarialTraining
from certlight.modules.adversarial_base import AdversarialObjective
from certlight.modules.base import Objective
from certlight.modules.centered_ibp import CenteredIBPTraining
from certlight.modules.certified_base import CertifiedObjective
from certlight.modules.crown_ibp import CrownIBPTraining
from certlight.modules.defense import DefenseTraining
from certlight.modules.ensemble import EnsembleTraining
from certlight.modules.gce import GCETraining
from certlight.modules.ibp import IBPTraining
from certlight.modules.mtl_ibp import MTLIBPTraining
from certlight.modules.nonsingular import NonsingularTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.patch_ibp import PatchIBPTraining
from certlight.modules.sabr import SABRTraining
from certlight.modules.standard import StandardTraining
from certlight.modules.taps import TAPSTraining
from certlight.modules.trades import TRADESTraining
from certlight.registry import Registry

_BUILT_IN_CLASSES = (
    StandardTraining,
    GCETraining,
    DefenseTraining,
    AdversarialTraining,
    TRADESTraining,
    EnsembleTraining,
    IBPTraining,
    CenteredIBPTraining,
    NonsingularTraining,
    PatchIBPTraining,
    CrownIBPTraining,
    SABRTraining,
    MTLIBPTraining,
    TAPSTraining,
)
OBJECTIVES: dict[str, type[Objective]] = {objective.name: objective for objective in _BUILT_IN_CLASSES}
OBJECTIVE_REGISTRY: Registry[Objective] = Registry("objective", Objective, OBJECTIVES)

__all__ = [
    "OBJECTIVES",
    "OBJECTIVE_REGISTRY",
    "AdversarialObjective",
    "AdversarialTraining",
    "CenteredIBPTraining",
    "CertifiedObjective",
    "CrownIBPTraining",
    "DefenseTraining",
    "EnsembleTraining",
    "GCETraining",
    "IBPTraining",
    "MTLIBPTraining",
    "NonsingularTraining",
    "Objective",
    "OptimizerSettings",
    "PatchIBPTraining",
    "SABRTraining",
    "StandardTraining",
    "TAPSTraining",
    "TRADESTraining",
]
