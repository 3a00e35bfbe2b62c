"""A complete evaluation in one process."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from certlight.attacks.base import get_true_indices
from certlight.defenses import Defense
from certlight.errors import require
from certlight.evaluation.audit import DEFAULT_AUDIT_SAMPLE_COUNT
from certlight.evaluation.batching import EvaluationData, iterate_batches
from certlight.evaluation.budget import TimeBudget
from certlight.evaluation.evaluator import Evaluator
from certlight.evaluation.result import EvaluationResult, Verdict
from certlight.evaluation.specs import AttackSpecs, CertifierSpecs
from certlight.threats import Threat


def evaluate(
    network: nn.Module,
    batches: EvaluationData,
    threat: Threat,
    *,
    attacks: AttackSpecs = None,
    certifiers: CertifierSpecs = None,
    batch_size: int | None = None,
    budget: float | None = None,
    budget_per_sample: float | None = None,
    sources: Sequence[nn.Module] = (),
    examples: Mapping[int, Tensor] | None = None,
    audit: int = DEFAULT_AUDIT_SAMPLE_COUNT,
    seed: int = 0,
    output_directory: Path | str | None = None,
) -> EvaluationResult:
    """Measure the clean, attacked and certified accuracy of `network`. `Evaluator` documents the other arguments.

    Args:
        batches: A DataLoader or another iterable of `(x, y)` batches, a Dataset of `(x, y)` samples, or one `(x, y)`
            pair that holds all samples.
        attacks: Instances, or names and mappings as in a config: `["fgsm", {"name": "pgd", "steps": 100}]`.
        certifiers: In the same forms: `["ibp", {"name": "branch-and-bound", "batch_size": 256}]`.
        batch_size: The largest number of samples that are evaluated at a time. By default, the batches of an iterable
            stay as they are, and a Dataset or a pair is divided into batches of 500, or fewer for large inputs.
        budget: Seconds of alpha-CROWN and branch-and-bound for all the samples that stay undecided. By default none.
        budget_per_sample: The limit on those seconds for one sample. Either budget enables the search.
    """
    time_budget = TimeBudget(budget, budget_per_sample)
    evaluator = Evaluator(
        network,
        threat,
        attacks=attacks,
        certifiers=certifiers,
        sources=sources,
        examples=examples,
        audit=audit,
        seed=seed,
        output_directory=output_directory,
        include_search=time_budget.is_set,
    )
    batch_results = []
    undecided_samples: dict[int, tuple[Tensor, Tensor]] = {}
    sample_count = 0
    for x, y in iterate_batches(batches, batch_size):
        if isinstance(network, Defense) and evaluator.certifier_runner.certifiers:
            network.validate_radius(threat, x)
        batch_result = evaluator.evaluate_batch(x, y, torch.arange(sample_count, sample_count + len(x)))
        batch_results.append(batch_result)
        if evaluator.certifier_runner.has_search:
            for position in get_true_indices(batch_result.has_verdict(Verdict.UNDECIDED)).tolist():
                undecided_samples[sample_count + position] = (x[position, None].clone(), y[position, None].clone())
        sample_count += len(x)
    require(batch_results, "There is nothing to evaluate: `batches` yielded no samples.")
    for index in examples or ():
        require(0 <= index < sample_count, f"The keys of examples must be in [0, {sample_count - 1}]; got {index}.")
    result = EvaluationResult.merge(batch_results)

    def run_round(indices: Sequence[int], timeout: float) -> list[EvaluationResult]:
        return [evaluator.verify_sample(*undecided_samples[index], torch.tensor([index]), timeout) for index in indices]

    search_indices = result.rank_undecided_samples().tolist() if undecided_samples else []
    result = result.apply_updates(time_budget.schedule_searches(search_indices, run_round))
    if not result.certifiers:
        for note in evaluator.certifier_runner.notes:
            warnings.warn(f"{note} Certified accuracy is not measured.", stacklevel=2)
    for note in result.masking_notes:
        warnings.warn(note, stacklevel=2)
    return result
