"""The built-in certifiers by name."""

from collections.abc import Mapping
from typing import Any

from certlight.certifiers.alpha_beta_crown import AlphaCROWN, BetaCROWN
from certlight.certifiers.base import Certifier
from certlight.certifiers.crown import CROWN, CrownIBP
from certlight.certifiers.defense import DefenseCertificate, PerLocationVoteCertifier
from certlight.certifiers.ibp import IBP
from certlight.certifiers.norm_product import NormProduct
from certlight.registry import Registry

CERTIFIERS: dict[str, type[Certifier]] = {
    cls.name: cls
    for cls in (IBP, CrownIBP, CROWN, AlphaCROWN, BetaCROWN, NormProduct, DefenseCertificate, PerLocationVoteCertifier)
}
CERTIFIER_REGISTRY: Registry[Certifier] = Registry("certifier", Certifier, CERTIFIERS)

CertifierSpec = Certifier | str | Mapping[str, Any]
"""A certifier, its name, or a mapping of its name and options, such as `{"name": "alpha-crown", "steps": 50}`."""
