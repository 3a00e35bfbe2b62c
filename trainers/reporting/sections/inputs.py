"""What every section of the report may read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from certlight.trainers.callbacks.history import MetricsRow
from certlight.trainers.config.parser import Config
from certlight.trainers.evaluation.results import Results
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.runtime.context import RunContext

TemplateValues = dict[str, Any]


@dataclass(frozen=True)
class ReportInputs:
    """A finished job.

    Attributes:
        context: Its data and its classifier, with the evaluated weights.
        results: The contents of results.json.
        run_results: The per-sample results and the adversarial examples.
        history: The rows of metrics.csv. It is empty if the job did not train.
    """

    config: Config
    context: RunContext
    results: Results
    run_results: RunResults
    history: Sequence[MetricsRow]
