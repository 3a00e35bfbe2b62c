"""The certificates that defenses provide."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from certlight.certifiers.base import Certifier, Certify, VerificationResult
from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import Classifier
from certlight.defenses import Defense, DerandomizedSmoothing
from certlight.errors import UnsupportedNetwork
from certlight.threats import Patch, Threat


@dataclass(frozen=True)
class DefenseCertificate(Certifier):
    """The certificate from the paper of the defense. Results list it under the name of the defense."""

    name: ClassVar[str] = "defense"

    def get_result_name(self, classifier: Classifier) -> str:
        return classifier.name if isinstance(classifier, Defense) else self.name

    def prepare(self, traced: TracedClassifier, threat: Threat) -> Certify:
        defense = traced.classifier
        if not isinstance(defense, Defense):
            raise UnsupportedNetwork("The certifier `defense` needs a network.defense; got an undefended network.")
        compute_margins = defense.build_certifier(threat, traced.x)

        def certify(x: Tensor, y: Tensor, deadline: float) -> Iterator[VerificationResult]:
            yield VerificationResult(compute_margins(x, y))

        return certify


@dataclass(frozen=True)
class PerLocationVoteCertifier(Certifier):
    """De-randomized smoothing, counting only the votes that each patch location can change.

    It is never weaker than the certificate of the paper.
    """

    name: ClassVar[str] = "votes-by-place"

    def prepare(self, traced: TracedClassifier, threat: Threat) -> Certify:
        defense = traced.classifier
        if not isinstance(defense, DerandomizedSmoothing):
            raise UnsupportedNetwork(
                f"The certifier {self.name} needs the defense `smoothing`; got {type(defense).__name__}."
            )
        if not isinstance(threat, Patch):
            raise UnsupportedNetwork(f"The certifier {self.name} needs a Patch threat; got {threat}.")
        defense.validate_certifiable(threat)
        defense.validate_view_independence(traced.x)

        def certify(x: Tensor, y: Tensor, deadline: float) -> Iterator[VerificationResult]:
            yield VerificationResult(defense.compute_location_margins(x, y, threat).amin(1))

        return certify
