"""The state of one batch, which the stages of an evaluation update."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from certlight.attacks import MaskingSign
from certlight.classifier import compute_margins, get_min_margin
from certlight.evaluation.result import AdversarialExample, StageStatistics, Verdict, add_stage_statistics


class BatchState:
    """The verdicts of a batch, and the evidence for them. Tensors are (batch,), except for inputs and scores.

    Attributes:
        indices: The samples' indices in their split.
        codes: Each sample's `Verdict.code`.
        clean_scores: The (batch, classes) scores at the clean input.
        clean_margins: The smallest margin at the clean input.
        attacked_margins: The smallest margin that any attack has reached.
        best_inputs: The inputs that gave `attacked_margins`.
        certified_margins: The greatest lower bound on the smallest margin, or NaN if none was computed.
        is_audited: The certified samples that are attacked as a check.
        masking_signs: For each sign of gradient masking, the samples that show it.
        gradient_free_break_count: The number of samples that gradient-free masking checks have broken.
        baselines: As in `EvaluationResult`, like `imported`, `notes`, `examples` and `stages`.
    """

    def __init__(self, x: Tensor, y: Tensor, indices: Tensor, scores: Tensor, predictions: Tensor) -> None:
        self.x = x
        self.y = y
        self.indices = indices
        self.clean_scores = scores
        self.predictions = predictions
        self.codes = torch.where(predictions == y, Verdict.UNDECIDED.code, Verdict.MISCLASSIFIED.code)
        self.clean_margins = get_min_margin(compute_margins(scores, y), y)
        self.attacked_margins = self.clean_margins.clone()
        self.best_inputs = x.clone()
        self.certified_margins = x.new_full((len(x),), torch.nan)
        self.is_audited = torch.zeros_like(y, dtype=torch.bool)
        self.masking_signs = {sign: torch.zeros_like(self.is_audited) for sign in MaskingSign}
        self.gradient_free_break_count = 0
        self.baselines: dict[str, int] = {}
        self.imported: dict[str, int] = {}
        self.notes: list[str] = []
        self.examples: list[AdversarialExample] = []
        self.stages: dict[str, StageStatistics] = {}

    def has_verdict(self, verdict: Verdict) -> Tensor:
        return self.codes == verdict.code

    @property
    def is_undecided(self) -> Tensor:
        return self.has_verdict(Verdict.UNDECIDED)

    def has_margin_within(self, fraction: float) -> Tensor:
        """Return the mask of undecided samples whose attacked margin is at most `fraction` of their clean margin."""
        return self.is_undecided & (self.attacked_margins <= fraction * self.clean_margins)

    def count_masking_signs(self) -> dict[str, int]:
        """Return the number of samples that show each sign of masking, omitting signs that none shows."""
        counts = {sign.value: int(mask.sum()) for sign, mask in self.masking_signs.items()}
        return {sign: count for sign, count in counts.items() if count}

    def record_bounds(self, batch_indices: Tensor, bounds: Tensor) -> None:
        """Record lower bounds on the smallest margins at `batch_indices`, and certify the samples that they verify."""
        margins = bounds.to(self.certified_margins).fmax(self.certified_margins[batch_indices])
        self.certified_margins[batch_indices] = margins
        is_verified = self.is_undecided[batch_indices] & margins.isfinite() & (margins > 0)
        self.codes[batch_indices[is_verified]] = Verdict.CERTIFIED.code

    @contextmanager
    def record_stage(
        self, name: str, start_time: float | None = None, batch_indices: Tensor | slice = slice(None)
    ) -> Iterator[None]:
        """Add to `stages[name]` the time of the enclosed work, and the samples at `batch_indices` that it decides."""
        if start_time is None:
            start_time = time.monotonic()
        was_undecided = self.is_undecided[batch_indices]
        yield
        codes = self.codes[batch_indices][was_undecided]
        statistics = StageStatistics(
            samples=len(codes),
            certified=int((codes == Verdict.CERTIFIED.code).sum()),
            broken=int((codes == Verdict.BROKEN.code).sum()),
            seconds=time.monotonic() - start_time,
        )
        add_stage_statistics(self.stages, name, statistics)

    def record_skipped_stage(self, name: str) -> None:
        """List a stage that had no undecided sample, so that every batch has its stages in the same order."""
        add_stage_statistics(self.stages, name, StageStatistics(samples=0, certified=0, broken=0, seconds=0.0))
