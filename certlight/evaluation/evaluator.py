"""The evaluator, which gives each sample of a batch its verdict."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from certlight.attacks import Attack, AttackPlan, PlannedAttack
from certlight.attacks.step_sizes import add_full_radius_attacks
from certlight.certifiers import CertifierCost
from certlight.classifier import to_classifier, validate_labels
from certlight.errors import InputError
from certlight.evaluation.attack_plan import build_default_attacks
from certlight.evaluation.attack_runner import AttackRunner
from certlight.evaluation.audit import DEFAULT_AUDIT_SAMPLE_COUNT, SoundnessAudit
from certlight.evaluation.batch_state import BatchState
from certlight.evaluation.certifier_runner import CertifierRunner
from certlight.evaluation.defaults import build_default_certifiers
from certlight.evaluation.result import EvaluationResult, Verdict
from certlight.evaluation.specs import AttackSpecs, CertifierSpecs, resolve_attacks, resolve_certifiers
from certlight.evaluation.stages import DEFAULT_STAGES, EvaluationStage, run_audit_attack
from certlight.randomness import derive_seed
from certlight.stochastic import GRADIENT_DRAW_COUNT, VOTE_COUNT, wrap_if_stochastic
from certlight.threats import Threat
from certlight.utils.contexts import use_evaluation_mode, use_full_precision
from certlight.utils.global_generators import fork_generators
from certlight.utils.validation import validate_integer

_STOCHASTIC_NOTE = (
    f"The network is stochastic. Each prediction is the majority of {VOTE_COUNT} draws, and attacks average "
    f"{GRADIENT_DRAW_COUNT} draws at each step."
)


class Evaluator:
    """Evaluates batches of one network under one threat. Create a new one when the weights change.

    `evaluate_batch` passes a batch through `stages`. `verify_sample` then runs the search certifiers on a sample that
    is still undecided.

    Args:
        attacks: Instances, names or mappings such as `{"name": "pgd", "steps": 100}`, run in order. With an empty list,
            the result's `attacked` is None. The default is the threat's attack plan, which checks for gradient masking.
        certifiers: In the same forms. Each must apply to the network. The default is those of the threat that apply.
        sources: Other networks for the same task. Examples are transferred from them as one more masking check.
        examples: Inputs that another tool found, by sample index. They are checked like those of any attack.
        audit: The number of certified samples that are attacked too, those with the smallest clean margins first.
        output_directory: Where a counterexample to a certificate is saved. The default is the temporary directory.
        include_search: Whether the default certifiers include those that need a time budget.
        include_baselines: Whether to run the weaker attacks that some threats and defenses report for comparison.
        stages: The functions that process each batch, in order.
    """

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        *,
        attacks: AttackSpecs = None,
        certifiers: CertifierSpecs = None,
        sources: Sequence[nn.Module] = (),
        examples: Mapping[int, Tensor] | None = None,
        audit: int = DEFAULT_AUDIT_SAMPLE_COUNT,
        seed: int = 0,
        output_directory: Path | str | None = None,
        include_search: bool = False,
        include_baselines: bool = True,
        stages: Sequence[EvaluationStage] = DEFAULT_STAGES,
    ) -> None:
        validate_integer("audit", audit, minimum=0)
        self.classifier = to_classifier(network)
        self.threat = threat
        self.seed = seed
        self.stages = stages
        self.imported_examples = examples or {}
        self.plan, self._attack_notes = self._build_plan(resolve_attacks(attacks), sources)
        for planned in self.plan.attacks:
            self._attack_notes += planned.attack.describe_search_limits(planned.threat or threat)
        if not include_baselines:
            self.plan = replace(self.plan, baselines={})
        self.audit_attack = self._select_audit_attack()
        audit_count = 0 if self.audit_attack is None else audit
        self.audit = SoundnessAudit(audit_count, threat, self.classifier.error_rate, output_directory)
        self.attack_runner = AttackRunner(self.classifier, threat, self.audit)
        selected_certifiers = resolve_certifiers(certifiers)
        if selected_certifiers is None:
            selected_certifiers = build_default_certifiers(self.classifier, threat, include_search)
        self.certifier_runner = CertifierRunner(
            selected_certifiers, self.classifier, threat, self.attack_runner, skips_unsupported=certifiers is None
        )
        self._has_checked_randomness = False

    def _build_plan(self, attacks: list[Attack] | None, sources: Sequence[nn.Module]) -> tuple[AttackPlan, list[str]]:
        """Return the attack plan, and notes on the attacks that it adds to `attacks`."""
        if attacks is None:
            return build_default_attacks(self.classifier, self.threat, sources), []
        attacks, notes = add_full_radius_attacks(attacks, self.threat)
        plan = AttackPlan([PlannedAttack(attack) for attack in attacks])
        if sources:
            masking_checks = build_default_attacks(self.classifier, self.threat, sources).masking_checks
            if any(check.source is not None for check in masking_checks):
                plan.masking_checks = masking_checks
        return plan, notes

    def _select_audit_attack(self) -> PlannedAttack | None:
        """Return the first attack of the plan, or else of the default plan. None if the threat declares no attacks."""
        if self.plan.attacks:
            return self.plan.attacks[0]
        try:
            return build_default_attacks(self.classifier, self.threat).attacks[0]
        except InputError:
            return None

    def evaluate_batch(self, x: Tensor, y: Tensor, indices: Tensor) -> EvaluationResult:
        """Return the result of one batch, which must not be empty. `indices` are its samples' indices in the split."""
        with self._open_batch(x, y, indices) as batch:
            for stage in self.stages:
                stage(self, batch)
        return self._build_result(batch)

    def verify_sample(self, x: Tensor, y: Tensor, index: Tensor, timeout: float) -> EvaluationResult:
        """Return the result of a batch of one after up to `timeout` seconds of search.

        If memory runs out, the sample stays undecided.
        """
        with self._open_batch(x, y, index) as batch, suppress(torch.OutOfMemoryError, MemoryError):
            self.certifier_runner.run_certifiers(batch, CertifierCost.SEARCH, time.monotonic() + timeout)
            if not self.plan.attacks:  # Otherwise the sample has already withstood every attack.
                self.audit.select_samples(batch, batch.has_verdict(Verdict.CERTIFIED))
                run_audit_attack(self, batch)
        return self._build_result(batch)

    def describe_attacks(self) -> list[dict[str, Any]]:
        """Return each attack with its settings. The key `only` names the samples of an attack that skips others."""
        imported = [{"name": "imported"}] if self.imported_examples else []
        return imported + [planned.describe() for planned in (*self.plan.attacks, *self.plan.masking_checks)]

    @contextmanager
    def _open_batch(self, x: Tensor, y: Tensor, indices: Tensor) -> Iterator[BatchState]:
        """Validate and classify a batch, and keep torch and the classifier in the state that stages need."""
        self.threat.check_inputs(x)
        state_tensors = chain(self.classifier.parameters(), self.classifier.buffers())
        reference_tensor = next((tensor for tensor in state_tensors if tensor.is_floating_point()), x)
        x = x.detach().to(reference_tensor)
        if x.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"The network must be float32 or float64; got {x.dtype}, which rounds perturbations away. "
                "Call network.float()."
            )
        with (
            torch.no_grad(),
            use_evaluation_mode(self.classifier),
            use_full_precision(x.device),
            fork_generators(derive_seed(self.seed, "network"), x.device),
        ):
            self.certifier_runner.prepare_certifiers(x)
            if not self._has_checked_randomness:
                self.attack_runner.classifier = wrap_if_stochastic(self.classifier, x, self.seed)
                self._has_checked_randomness = True
            scores, predictions = self.attack_runner.classifier.bind_clean_inputs(x).compute_scores_and_labels(x)
            yield BatchState(x, validate_labels(y.to(x.device), *scores.shape), indices, scores, predictions)

    def _build_result(self, batch: BatchState) -> EvaluationResult:
        notes = [*self._attack_notes, *self.certifier_runner.notes, *batch.notes]
        if self.attack_runner.classifier.is_stochastic:
            notes.append(_STOCHASTIC_NOTE)
        # Copies, because a view would keep the tensor of the whole split in memory, and be saved with it.
        return EvaluationResult(
            indices=batch.indices.to("cpu", copy=True),
            labels=batch.y.to("cpu", copy=True),
            predictions=batch.predictions.to("cpu", copy=True),
            codes=batch.codes.to("cpu", copy=True),
            margins=batch.certified_margins.to("cpu", copy=True),
            attacks=self.describe_attacks(),
            certifiers=self.certifier_runner.names,
            certifier_options=self.certifier_runner.describe_options(),
            notes=list(dict.fromkeys(notes)),
            audited=int(batch.is_audited.sum()),
            examples=batch.examples,
            masking=batch.count_masking_signs(),
            error_rate=self.classifier.error_rate,
            stages=batch.stages,
            baselines=batch.baselines,
            imported=batch.imported,
        )
