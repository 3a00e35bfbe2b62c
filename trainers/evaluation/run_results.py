"""The results of the evaluation at the end of a job."""

from dataclasses import dataclass, field
from typing import Any

from certlight.evaluation import AdversarialExample, EvaluationResult
from certlight.threats import Threat

ThreatResult = tuple[Threat, EvaluationResult]


@dataclass
class RunResults:
    """The data from which every table and plot is computed.

    Attributes:
        threats: The result under each threat, starting with that of the config's `threat` section. If only some samples
            were attacked, a threat has two results: that of all samples without attacks, then the attacked one.
        curve: The result at each radius of the radius curve, on fewer samples.
        grid: The equivalent for a joint threat, from `RadiusGrid.summarize_grid`.
    """

    threats: list[ThreatResult]
    curve: list[ThreatResult] = field(default_factory=list)
    grid: dict[str, Any] | None = None

    @property
    def examples(self) -> list[AdversarialExample]:
        """The stored adversarial examples under the first threat."""
        results = [result for threat, result in self.threats if threat == self.threats[0][0]]
        return [example for result in results for example in result.examples]
