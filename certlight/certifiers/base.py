"""The interface of a certifier."""

import dataclasses
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from certlight.certifiers.traced_classifier import TracedClassifier
from certlight.classifier import Classifier, to_classifier, to_labels
from certlight.errors import CertlightError
from certlight.threats import Threat
from certlight.utils.contexts import use_evaluation_mode, use_full_precision


class CertifierCost(Enum):
    """When an evaluation runs a certifier.

    Attributes:
        CHEAP: Before any attack.
        EXPENSIVE: After the first attack, on the samples that it did not break.
        SEARCH: After all attacks, on one sample at a time, with a deadline from the time budget.
    """

    CHEAP = auto()
    EXPENSIVE = auto()
    SEARCH = auto()


class VerificationResult(NamedTuple):
    """The outcome of one stage of a certifier on some samples of a batch.

    Attributes:
        margins: (samples,) lower bounds on each sample's smallest margin. A finite value > 0 is a certificate.
        indices: (samples,) the samples' indices in the batch. The default is the whole batch.
        counterexamples: (samples, ...) inputs that may be misclassified. The evaluator checks them.
        stage: The name under which the evaluator records this work. The default is the name of the certifier.
        notes: Sentences for the notes of the evaluation's result.
    """

    margins: Tensor
    indices: Tensor | None = None
    counterexamples: Tensor | None = None
    stage: str | None = None
    notes: tuple[str, ...] = ()

    def select_indices(self, batch_indices: Tensor) -> Tensor:
        """Return the entries of the (batch,) `batch_indices` that this result covers, and validate its shape."""
        selected = batch_indices if self.indices is None else batch_indices[self.indices]
        if self.margins.shape != selected.shape:
            raise CertlightError(
                f"VerificationResult.margins must have shape {tuple(selected.shape)}; got {tuple(self.margins.shape)}."
            )
        return selected


Certify = Callable[[Tensor, Tensor, float], Iterable[VerificationResult]]
"""Maps a batch `x`, its labels `y` and a deadline on `time.monotonic()`, which may be infinite, to results."""


class Certifier(ABC):
    """Proves that no input in the threat changes a prediction.

    A subclass implements `prepare`. If it is a dataclass, its fields are its options in configs.

    Attributes:
        name: Its name in configs and results. The default is the name of the class.
        cost: When an evaluation runs it.
    """

    name: ClassVar[str]
    cost: ClassVar[CertifierCost] = CertifierCost.CHEAP

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @abstractmethod
    def prepare(self, traced: TracedClassifier, threat: Threat) -> Certify:
        """Do the work that all batches share, and return the function that certifies a batch.

        Raises:
            UnsupportedNetwork: If this certifier does not apply to the classifier or the threat.
        """

    def get_result_name(self, classifier: Classifier) -> str:
        """Return the name under which results list this certifier."""
        return self.name

    def get_options(self) -> dict[str, Any]:
        """Return the dataclass fields that differ from their defaults."""
        if not dataclasses.is_dataclass(self):
            return {}
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.init and getattr(self, field.name) != field.default
        }

    def __call__(self, network: nn.Module, x: Tensor, y: Tensor, threat: Threat, timeout: float = math.inf) -> Tensor:
        """Return (batch,) lower bounds on each sample's smallest margin. A finite value > 0 is a certificate.

        Args:
            timeout: The seconds that a search may take for the whole batch.
        """
        threat.check_inputs(x)
        y = to_labels(y, len(x))
        classifier = to_classifier(network)
        with torch.no_grad(), use_evaluation_mode(classifier), use_full_precision(x.device):
            certify = self.prepare(TracedClassifier(classifier, x), threat)
            margins = x.new_full((len(x),), -math.inf)
            for result in certify(x, y, time.monotonic() + timeout):
                indices = result.select_indices(torch.arange(len(x), device=x.device))
                margins[indices] = margins[indices].fmax(result.margins.to(margins))
        return margins
