"""The default certifiers of an evaluation, from the declarations of its threat and its defense."""

from certlight.certifiers import CERTIFIER_REGISTRY, CROWN, Certifier, CertifierCost, DefenseCertificate
from certlight.classifier import Classifier
from certlight.defenses import Defense
from certlight.threats import Threat

# A count instead of a timeout, so that the default evaluation gives the same result on every machine.
_DEFAULT_OPTIONS = {CROWN.name: {"max_multiplications": 2e10}}


def build_default_certifiers(classifier: Classifier, threat: Threat, include_search: bool) -> list[Certifier]:
    """Return the default certifiers, cheapest first. An evaluation skips those that do not apply to the network.

    Args:
        include_search: Whether to include the certifiers that need a time budget.
    """
    if isinstance(classifier, Defense):
        return [DefenseCertificate()]
    certifiers = [
        CERTIFIER_REGISTRY.build_instance({"name": name, **_DEFAULT_OPTIONS.get(name, {})})
        for name in threat.default_certifiers
    ]
    return [certifier for certifier in certifiers if include_search or certifier.cost is not CertifierCost.SEARCH]
