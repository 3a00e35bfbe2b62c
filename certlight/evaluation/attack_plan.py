"""The default attack plan of an evaluation, from the declarations of its threat and its defense."""

from collections.abc import Sequence

from torch import nn

from certlight.attacks.plan import AttackPlan, PlannedAttack
from certlight.classifier import Classifier
from certlight.defenses import Defense
from certlight.threats import Threat


def build_default_attacks(classifier: Classifier, threat: Threat, sources: Sequence[nn.Module] = ()) -> AttackPlan:
    """Return the adaptive attacks of a defense that declares any, and otherwise the default attacks of `threat`.

    For a defense without a certificate, the threat's oblivious attack on the undefended network is a baseline.

    Args:
        sources: Other networks from which to transfer examples.

    Raises:
        InputError: If neither the defense nor the threat declares attacks.
    """
    if not isinstance(classifier, Defense):
        return threat.build_attack_plan(sources)
    plan = classifier.build_attack_plan(threat) or threat.build_attack_plan(sources)
    oblivious_attack = None if classifier.has_certificate else threat.build_oblivious_attack()
    if oblivious_attack is not None:
        plan.baselines["oblivious"] = PlannedAttack(oblivious_attack, source=classifier.network)
    return plan
