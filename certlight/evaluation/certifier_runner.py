"""Prepares the certifiers of an evaluation, runs them on batches, and records their results."""

import math
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from certlight.attacks.base import get_true_indices
from certlight.certifiers import Certifier, CertifierCost, Certify, TracedClassifier
from certlight.classifier import Classifier
from certlight.errors import CertlightError, UnsupportedNetwork
from certlight.evaluation.attack_runner import AttackRunner
from certlight.evaluation.batch_state import BatchState
from certlight.threats import Threat
from certlight.utils.inference_tensors import get_tensor_version


class PreparedCertifier(NamedTuple):
    """A certifier that applies, with its name in results and the function that `Certifier.prepare` returned."""

    name: str
    certifier: Certifier
    certify: Certify


class CertifierRunner:
    """Turns lower bounds into verdicts. All its certifiers share one trace of the network.

    Args:
        attack_runner: Checks the counterexamples that certifiers return.
        skips_unsupported: Whether a certifier that does not apply gives a note instead of an error.

    Attributes:
        notes: Why certifiers were skipped.
    """

    def __init__(
        self,
        certifiers: Sequence[Certifier],
        classifier: Classifier,
        threat: Threat,
        attack_runner: AttackRunner,
        skips_unsupported: bool,
    ) -> None:
        self.certifiers = certifiers
        self.classifier = classifier
        self.threat = threat
        self.attack_runner = attack_runner
        self.skips_unsupported = skips_unsupported
        self.notes: list[str] = []
        self._preparation_key: tuple[Any, ...] | None = None
        self._prepared: list[PreparedCertifier] = []

    @property
    def has_search(self) -> bool:
        return any(certifier.cost is CertifierCost.SEARCH for certifier in self.certifiers)

    @property
    def names(self) -> list[str]:
        """The names of the certifiers that apply."""
        return [prepared.name for prepared in self._prepared]

    def describe_options(self) -> list[dict[str, Any]]:
        """Return the name and the non-default options of each certifier that applies and has such options."""
        return [
            {"name": prepared.name, **prepared.certifier.get_options()}
            for prepared in self._prepared
            if prepared.certifier.get_options()
        ]

    def prepare_certifiers(self, x: Tensor) -> None:
        """Prepare the certifiers on the real batch `x`, unless they are prepared for its shape and the current weights.

        A graph and the quantities derived from it, such as patch locations, are valid for one input shape only.
        """
        state_tensors = chain(self.classifier.parameters(), self.classifier.buffers())
        versions = [(id(tensor), get_tensor_version(tensor)) for tensor in state_tensors]
        key = (x.shape[1:], x.dtype, x.device, versions)
        if key == self._preparation_key:
            return
        self._preparation_key = None
        traced = TracedClassifier(self.classifier, x)
        self._prepared = []
        for certifier in self.certifiers:
            try:
                certify = certifier.prepare(traced, self.threat)
            except UnsupportedNetwork as error:
                if not self.skips_unsupported:
                    raise
                if str(error) not in self.notes:
                    self.notes.append(str(error))
            else:
                self._prepared.append(PreparedCertifier(certifier.get_result_name(self.classifier), certifier, certify))
        self._preparation_key = key

    def run_certifiers(self, batch: BatchState, cost: CertifierCost, deadline: float = math.inf) -> None:
        """Run each certifier of this `cost` on the samples that are still undecided."""
        for prepared in self._prepared:
            if prepared.certifier.cost is not cost:
                continue
            if batch.is_undecided.any():
                self._run_certifier(prepared, batch, deadline)
            elif cost is not CertifierCost.SEARCH:
                batch.record_skipped_stage(prepared.name)

    def _run_certifier(self, prepared: PreparedCertifier, batch: BatchState, deadline: float) -> None:
        start_time = time.monotonic()
        pending_indices = get_true_indices(batch.is_undecided)
        for result in prepared.certify(batch.x[pending_indices], batch.y[pending_indices], deadline):
            indices = result.select_indices(pending_indices)
            with batch.record_stage(result.stage or prepared.name, start_time, indices):
                batch.record_bounds(indices, result.margins)
                if result.counterexamples is not None:
                    self._check_counterexamples(batch, indices, result.counterexamples)
            batch.notes.extend(result.notes)
            if not batch.is_undecided.any():
                return
            start_time = time.monotonic()

    def _check_counterexamples(self, batch: BatchState, indices: Tensor, counterexamples: Tensor) -> None:
        expected_shape = (len(indices), *batch.x.shape[1:])
        if counterexamples.shape != expected_shape:
            raise CertlightError(
                f"VerificationResult.counterexamples must have shape {expected_shape}; "
                f"got {tuple(counterexamples.shape)}."
            )
        self.attack_runner.check_candidates(batch, indices, counterexamples.to(batch.x))
