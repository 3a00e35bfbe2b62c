"""Runs one attack on part of a batch, and records the deployed classifier's predictions on its examples."""

from typing import NamedTuple

import torch
from torch import Tensor

from certlight.attacks import PlannedAttack
from certlight.attacks.base import LocalSearch, get_true_indices
from certlight.classifier import Classifier, compute_margins, get_min_margin
from certlight.evaluation.audit import SoundnessAudit
from certlight.evaluation.batch_state import BatchState
from certlight.evaluation.example_validation import ValidatedExamples, classify_examples, generate_validated_examples
from certlight.evaluation.result import MAX_STORED_EXAMPLES, AdversarialExample, Verdict
from certlight.threats import Threat, broadcast_per_sample


class AttackResult(NamedTuple):
    """For each attacked sample, the smallest margin of its example and whether the prediction is still the label."""

    margins: Tensor
    is_robust: Tensor


class AttackRunner:
    """Turns examples into verdicts. One instance serves a whole evaluation, and stores only its first examples.

    Args:
        classifier: The prediction rule that decides whether an example is adversarial.
    """

    def __init__(self, classifier: Classifier, threat: Threat, audit: SoundnessAudit) -> None:
        self.classifier = classifier
        self.threat = threat
        self.audit = audit
        self.stored_example_count = 0

    def run_attack(self, planned: PlannedAttack, batch: BatchState, batch_indices: Tensor, seed: int) -> AttackResult:
        """Attack the samples at `batch_indices`, and update their verdicts and attacked margins."""
        if len(batch_indices) == 0:
            return AttackResult(batch.attacked_margins[batch_indices], batch.is_undecided[batch_indices])
        source = self.classifier if planned.source is None else planned.source
        threat = self.threat if planned.threat is None else planned.threat
        attack = planned.attack
        if planned.warm_start:
            assert isinstance(attack, LocalSearch)
            attack = attack.start_from(batch.best_inputs[batch_indices])
        chunks = generate_validated_examples(
            attack, self.classifier, source, batch.x, batch.y, batch_indices, threat, seed
        )
        results = [self._record_examples(batch, examples) for examples in chunks]
        margins = torch.cat([result.margins for result in results])
        is_robust = torch.cat([result.is_robust for result in results])
        return AttackResult(margins, is_robust)

    def check_candidates(self, batch: BatchState, batch_indices: Tensor, candidates: Tensor) -> None:
        """Record the `candidates`, which come from a certifier or another tool, that lie inside the threat."""
        is_inside = self.threat.contains(batch.x[batch_indices], candidates)
        if is_inside.any():
            examples = classify_examples(self.classifier, batch.x, batch_indices[is_inside], candidates[is_inside])
            self._record_examples(batch, examples)

    def _record_examples(self, batch: BatchState, examples: ValidatedExamples) -> AttackResult:
        """Mark the samples whose example is misclassified as broken. The audit raises if one of them was certified."""
        indices = examples.batch_indices
        y = batch.y[indices]
        is_certified = batch.has_verdict(Verdict.CERTIFIED)[indices]
        is_robust = examples.predictions == y
        if self.classifier.error_rate:
            # The certificate concerns the exact vote, on which a sampled vote may abstain.
            is_robust |= is_certified & (examples.predictions < 0)
        is_refuted = ~is_robust & is_certified
        self.audit.attempt_count += int(is_certified.sum())
        for position in get_true_indices(is_refuted).tolist():
            joint_examples = examples.joint_examples
            extra_contents = {} if joint_examples is None else {"offsets": joint_examples.offsets(position)}
            self.audit.report_counterexample(_build_example(batch, examples, position), extra_contents)

        is_broken = ~is_robust & batch.is_undecided[indices]
        for position in get_true_indices(is_broken)[: MAX_STORED_EXAMPLES - self.stored_example_count].tolist():
            batch.examples.append(_build_example(batch, examples, position))
            self.stored_example_count += 1
        batch.codes[indices[is_broken | is_refuted]] = Verdict.BROKEN.code

        margins = get_min_margin(compute_margins(examples.scores, y), y).to(batch.attacked_margins)
        is_best = broadcast_per_sample(margins < batch.attacked_margins[indices], examples.inputs)
        batch.best_inputs[indices] = examples.inputs.where(is_best, batch.best_inputs[indices]).to(batch.x)
        batch.attacked_margins[indices] = batch.attacked_margins[indices].fmin(margins)
        return AttackResult(margins, is_robust)


def _build_example(batch: BatchState, examples: ValidatedExamples, position: int) -> AdversarialExample:
    index = int(examples.batch_indices[position])
    return AdversarialExample(
        sample=int(batch.indices[index]),
        label=int(batch.y[index]),
        prediction=int(examples.predictions[position]),
        clean=batch.x[index].to("cpu", copy=True),
        adversarial=examples.inputs[position].to("cpu", copy=True),
    )
