"""Attacks certified samples, so that an unsound certificate is detected."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certlight.attacks.base import get_true_indices
from certlight.errors import UnsoundCertificate
from certlight.evaluation.batch_state import BatchState
from certlight.evaluation.result import AdversarialExample, Verdict
from certlight.threats import Threat

DEFAULT_AUDIT_SAMPLE_COUNT = 128
# Small enough that the audit extends past the first batch.
_MAX_SAMPLES_PER_SELECTION = 32
# A sound probabilistic certificate fails the audit with less than this probability.
_FALSE_POSITIVE_RATE = 1e-6


class SoundnessAudit:
    """Selects up to `sample_count` certified samples to attack, and raises an error if an attack succeeds.

    Args:
        error_rate: The probability that a certificate or a prediction is wrong by design.
        output_directory: Where a counterexample is saved. The default is the temporary directory.
    """

    def __init__(
        self, sample_count: int, threat: Threat, error_rate: float, output_directory: Path | str | None
    ) -> None:
        self.remaining_count = sample_count
        self.threat = threat
        self.error_rate = error_rate
        self.output_directory = output_directory
        self.attempt_count = 0
        self.failure_count = 0

    def select_samples(self, batch: BatchState, candidate_mask: Tensor) -> None:
        """Mark as audited the certified samples in `candidate_mask` that have the smallest clean margins."""
        indices = get_true_indices(candidate_mask & batch.has_verdict(Verdict.CERTIFIED))
        count = min(self.remaining_count, _MAX_SAMPLES_PER_SELECTION)
        selected_indices = indices[batch.clean_margins[indices].argsort()[:count]]
        self.remaining_count -= len(selected_indices)
        batch.is_audited[selected_indices] = True

    def report_counterexample(self, example: AdversarialExample, extra_contents: dict[str, Any]) -> None:
        """Save `example` with `extra_contents` and raise `UnsoundCertificate`, unless `error_rate` explains it."""
        self.failure_count += 1
        if self.error_rate:
            from scipy.stats import binom  # slow to import

            # Either the certificate or the prediction on the example may be the wrong one.
            p_value = binom.sf(self.failure_count - 1, self.attempt_count, min(1.0, 2 * self.error_rate))
            if p_value > _FALSE_POSITIVE_RATE:
                return
        directory = self.output_directory
        if directory is not None:
            Path(directory).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory, prefix="counterexample-", suffix=".pt", delete=False) as file:
            torch.save({**example._asdict(), **extra_contents, "threat": self.threat.describe()}, file)
        raise UnsoundCertificate(
            f"The audit broke certified sample {example.sample} under {self.threat}: its label is {example.label}, "
            f"but an adversarial example is classified as {example.prediction}. No certificate of this evaluation can "
            f"be trusted. The counterexample is in {file.name}.",
            Path(file.name),
        )
