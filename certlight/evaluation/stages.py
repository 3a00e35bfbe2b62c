"""The stages through which an `Evaluator` passes each batch, cheapest first."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from certlight.attacks.base import NoGradientError, get_true_indices
from certlight.certifiers import CertifierCost
from certlight.classifier import resembles_binary_probabilities
from certlight.errors import InputError
from certlight.evaluation.attack_sequence import AttackSequence
from certlight.evaluation.batch_state import BatchState
from certlight.randomness import derive_seed

if TYPE_CHECKING:
    from certlight.evaluation.evaluator import Evaluator

EvaluationStage = Callable[["Evaluator", BatchState], None]
"""Updates the state of a batch. It runs without gradients, with the classifier in evaluation mode."""


_PROBABILITY_NOTE = (
    "The network's one output lies in [0, 1] for a whole batch. It is read as a logit, which predicts class 1 if it is "
    "> 0. If it is a probability, every figure is wrong: remove the final sigmoid."
)


def check_binary_outputs(evaluator: "Evaluator", batch: BatchState) -> None:
    """Warn about a binary probability, which read as a logit would be certified as class 1 at any radius."""
    if resembles_binary_probabilities(batch.clean_scores):
        warnings.warn(_PROBABILITY_NOTE, stacklevel=2)
        batch.notes.append(_PROBABILITY_NOTE)


def run_cheap_certifiers(evaluator: "Evaluator", batch: BatchState) -> None:
    _run_certifiers_and_select_audit(evaluator, batch, CertifierCost.CHEAP)


def check_imported_examples(evaluator: "Evaluator", batch: BatchState) -> None:
    """Classify the examples from another tool, and count those that lie outside the threat."""
    sample_indices = batch.indices.tolist()
    positions = [position for position, index in enumerate(sample_indices) if index in evaluator.imported_examples]
    if not positions:
        return
    with batch.record_stage("imported examples"):
        x = batch.x[positions]
        input_shape = x.shape[1:]
        examples = [evaluator.imported_examples[sample_indices[position]] for position in positions]
        for example in examples:
            if example.shape not in (input_shape, (input_shape.numel(),)):
                raise InputError(
                    f"An imported example must have shape {tuple(input_shape)} or ({input_shape.numel()},); "
                    f"got {tuple(example.shape)}."
                )
        x_adv = torch.stack([example.reshape(input_shape) for example in examples]).to(x)
        is_inside = evaluator.threat.contains(x, x_adv)
        # Another tool may round differently, or use a larger radius.
        x_adv = evaluator.threat.project_imported_examples(x, x_adv)
        evaluator.attack_runner.check_candidates(batch, batch.y.new_tensor(positions), x_adv)
    batch.imported = {"examples": len(positions), "outside": int((~is_inside).sum())}


def run_baseline_attacks(evaluator: "Evaluator", batch: BatchState) -> None:
    """Count the samples that are robust to each baseline attack alone. A sample that one breaks counts as broken."""
    indices = get_true_indices(batch.predictions == batch.y)
    for name, planned in evaluator.plan.baselines.items():
        with batch.record_stage(f"{name} attack"):
            result = evaluator.attack_runner.run_attack(planned, batch, indices, derive_seed(evaluator.seed, name))
        batch.baselines[name] = int(result.is_robust.sum())


def run_first_attack(evaluator: "Evaluator", batch: BatchState) -> None:
    _build_attack_sequence(evaluator, batch).run_attacks("first attack", start=0, stop=1)


def run_expensive_certifiers(evaluator: "Evaluator", batch: BatchState) -> None:
    _run_certifiers_and_select_audit(evaluator, batch, CertifierCost.EXPENSIVE)


def run_other_attacks(evaluator: "Evaluator", batch: BatchState) -> None:
    _build_attack_sequence(evaluator, batch).run_attacks("other attacks", start=1)


def run_audit_attack(evaluator: "Evaluator", batch: BatchState) -> None:
    """Attack the audited samples if the plan has no attacks, which would otherwise include them."""
    if evaluator.plan.attacks or evaluator.audit_attack is None:
        return
    indices = get_true_indices(batch.is_audited)
    with suppress(NoGradientError):
        evaluator.attack_runner.run_attack(evaluator.audit_attack, batch, indices, derive_seed(evaluator.seed, 0))


def run_masking_checks(evaluator: "Evaluator", batch: BatchState) -> None:
    _build_attack_sequence(evaluator, batch).run_masking_checks()


DEFAULT_STAGES: tuple[EvaluationStage, ...] = (
    check_binary_outputs,
    run_cheap_certifiers,
    check_imported_examples,
    run_baseline_attacks,
    run_first_attack,
    run_expensive_certifiers,
    run_other_attacks,
    run_audit_attack,
    run_masking_checks,
)


def _run_certifiers_and_select_audit(evaluator: "Evaluator", batch: BatchState, cost: CertifierCost) -> None:
    was_undecided = batch.is_undecided
    evaluator.certifier_runner.run_certifiers(batch, cost)
    evaluator.audit.select_samples(batch, was_undecided)


def _build_attack_sequence(evaluator: "Evaluator", batch: BatchState) -> AttackSequence:
    return AttackSequence(evaluator.plan, evaluator.attack_runner, batch, evaluator.seed)
