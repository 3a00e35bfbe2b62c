"""Runs the attacks of a plan on one batch: selects the samples for each, and records signs of gradient masking."""

import torch
from torch import Tensor

from certlight.attacks import AttackPlan, MaskingSign, PlannedAttack, Selection
from certlight.attacks.base import Criterion, NoGradientError, get_true_indices
from certlight.attacks.losses import log_odds_loss
from certlight.attacks.surrogate import select_gradients
from certlight.evaluation.attack_runner import AttackRunner
from certlight.evaluation.batch_state import BatchState
from certlight.randomness import derive_seed
from certlight.utils.contexts import enable_gradients

# An attack shows a sign of masking if it improves on the earlier ones by this fraction of a sample's clean margin.
_MIN_IMPROVEMENT = 0.05
# Surrogate gradients often give a small improvement on networks without gradient masking.
_MIN_SURROGATE_IMPROVEMENT = 0.2
# A sample is selected if its attacked margin is at most this fraction of its clean margin.
_NEARLY_BROKEN_FRACTION = 0.1
_SUSPECT_FRACTION = 0.25
_WIDENING_FRACTIONS = (0.5, 0.75)


class AttackSequence:
    """Runs the attacks of `plan` on `batch`."""

    def __init__(self, plan: AttackPlan, runner: AttackRunner, batch: BatchState, seed: int) -> None:
        self.plan = plan
        self.runner = runner
        self.batch = batch
        self.seed = seed

    def run_attacks(self, stage_name: str, start: int, stop: int | None = None) -> None:
        """Run `plan.attacks[start:stop]`, and record them under `stage_name`."""
        attacks = self.plan.attacks[start:stop]
        if not attacks:
            return
        with self.batch.record_stage(stage_name):
            for position, planned in enumerate(attacks, start):
                mask = self._select_samples(planned.selection)
                if planned.selection is Selection.ALL:
                    mask = mask | self.batch.is_audited
                self._run_attack(planned, mask, derive_seed(self.seed, position))

    def run_masking_checks(self) -> None:
        """Look for signs of masking on the undecided samples, and attack those that show one further."""
        if not self.plan.masking_checks:
            return
        with self.batch.record_stage("masking checks"):
            self.batch.masking_signs[MaskingSign.ZERO_GRADIENT] = self._find_zero_gradients(self.batch.is_undecided)
            for position, planned in enumerate(self.plan.masking_checks):
                seed = derive_seed(self.seed, "masking check", position)
                if planned.selection is Selection.GRADIENTS_FAIL:
                    self._run_full_search(planned, seed)
                else:
                    self._run_attack(planned, self._select_samples(planned.selection), seed)

    def _select_samples(self, selection: Selection) -> Tensor:
        """Return a (batch,) mask of undecided samples. Each entry depends on that sample alone."""
        batch = self.batch
        if selection is Selection.ALL:
            return batch.is_undecided
        if selection is Selection.NEARLY_BROKEN:
            return batch.has_margin_within(_NEARLY_BROKEN_FRACTION)
        is_masked = batch.is_undecided & torch.stack(list(batch.masking_signs.values())).any(0)
        if selection is Selection.MASKED:
            return is_masked
        if selection is Selection.SUSPECT:
            return is_masked | batch.has_margin_within(_SUSPECT_FRACTION)
        has_zero_gradient = batch.is_undecided & batch.masking_signs[MaskingSign.ZERO_GRADIENT]
        has_no_surrogate_gradient = self._find_zero_gradients(has_zero_gradient, surrogate_width=1.0)
        return has_no_surrogate_gradient | (batch.is_undecided & batch.masking_signs[MaskingSign.GRADIENT_FREE])

    def _run_full_search(self, planned: PlannedAttack, seed: int) -> None:
        """Run a long gradient-free attack where gradients fail, and on more samples for as long as it breaks any."""
        batch = self.batch
        mask = self._select_samples(Selection.GRADIENTS_FAIL)
        self._run_attack(planned, mask, seed)
        if batch.gradient_free_break_count == 0:
            return
        groups = [
            self._select_samples(Selection.SUSPECT),
            *(batch.has_margin_within(fraction) for fraction in _WIDENING_FRACTIONS),
            batch.is_undecided,
        ]
        remaining_mask = batch.is_undecided & ~mask
        for group in groups:
            mask = remaining_mask & group
            remaining_mask = remaining_mask & ~group
            earlier_break_count = batch.gradient_free_break_count
            self._run_attack(planned, mask, seed)
            if mask.any() and batch.gradient_free_break_count == earlier_break_count:
                return

    def _run_attack(self, planned: PlannedAttack, mask: Tensor, seed: int) -> None:
        batch = self.batch
        indices = get_true_indices(mask)
        earlier_margins = batch.attacked_margins[indices]
        was_undecided = batch.is_undecided[indices]
        try:
            result = self.runner.run_attack(planned, batch, indices, seed)
        except NoGradientError:
            # Without a gradient-free attack to follow, continuing would overestimate the attacked accuracy.
            if not self.plan.has_gradient_free_attack:
                raise
            return
        if planned.sign is None:
            return
        improvements = (earlier_margins - result.margins.clamp(min=0)) / batch.clean_margins[indices].abs()
        if planned.sign is MaskingSign.SURROGATE:
            shows_sign = improvements > _MIN_SURROGATE_IMPROVEMENT
        else:
            shows_sign = (improvements > _MIN_IMPROVEMENT) | ~result.is_robust
        batch.masking_signs[planned.sign][indices] |= was_undecided & shows_sign
        if planned.sign is MaskingSign.GRADIENT_FREE:
            batch.gradient_free_break_count += int((~result.is_robust).sum())

    def _find_zero_gradients(self, mask: Tensor, surrogate_width: float = 0.0) -> Tensor:
        """Return the (batch,) mask of the samples in `mask` whose loss has no gradient at the clean input."""
        if not mask.any():
            return mask
        with enable_gradients():
            x = self.batch.x[mask].clone().requires_grad_()
            criterion = Criterion(self.batch.y[mask].clone())
            with select_gradients(surrogate_width) as compute_gradient:
                scores = self.runner.classifier(x)
            try:
                gradient = compute_gradient(log_odds_loss(scores, criterion, None)[0], x)
            except NoGradientError:
                return mask
        return mask.masked_scatter(mask, (gradient == 0).flatten(1).all(1))
