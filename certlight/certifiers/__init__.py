"""Certifiers, which prove that no input in a threat changes a prediction."""

from certlight.certifiers.alpha_beta_crown import AlphaCROWN, BetaCROWN
from certlight.certifiers.base import Certifier, CertifierCost, Certify, VerificationResult
from certlight.certifiers.bound_certifier import BoundCertifier
from certlight.certifiers.crown import CROWN, CrownIBP
from certlight.certifiers.defense import DefenseCertificate, PerLocationVoteCertifier
from certlight.certifiers.functional import margin_bounds
from certlight.certifiers.ibp import IBP
from certlight.certifiers.norm_product import NormProduct
from certlight.certifiers.registry import CERTIFIER_REGISTRY, CERTIFIERS, CertifierSpec
from certlight.certifiers.traced_classifier import TracedClassifier

__all__ = [
    "CERTIFIERS",
    "CERTIFIER_REGISTRY",
    "CROWN",
    "IBP",
    "AlphaCROWN",
    "BetaCROWN",
    "BoundCertifier",
    "Certifier",
    "CertifierCost",
    "CertifierSpec",
    "Certify",
    "CrownIBP",
    "DefenseCertificate",
    "NormProduct",
    "PerLocationVoteCertifier",
    "TracedClassifier",
    "VerificationResult",
    "margin_bounds",
]
