"""The per-sample result of an evaluation, from which every metric, table and plot is computed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from certlight.errors import InputError, UnsoundCertificate

MAX_STORED_EXAMPLES = 8
_COLUMN_NAMES = ("indices", "labels", "predictions", "codes", "margins")


class Verdict(StrEnum):
    """What an evaluation has established about one sample."""

    MISCLASSIFIED = "misclassified"
    BROKEN = "broken"
    UNDECIDED = "undecided"
    CERTIFIED = "certified"

    @property
    def code(self) -> int:
        """The integer that represents this verdict in tensors."""
        return list(Verdict).index(self)


class AdversarialExample(NamedTuple):
    """The index, label and clean input of a sample, with an input inside its threat and the prediction for that."""

    sample: int
    label: int
    prediction: int
    clean: Tensor
    adversarial: Tensor


class StageStatistics(TypedDict):
    """The number of undecided samples that one stage received, the numbers that it decided, and its duration."""

    samples: int
    certified: int
    broken: int
    seconds: float


def add_stage_statistics(stages: dict[str, StageStatistics], name: str, statistics: StageStatistics) -> None:
    """Add `statistics` to `stages[name]`, which is created if it is missing."""
    previous = stages.get(name, StageStatistics(samples=0, certified=0, broken=0, seconds=0.0))
    stages[name] = StageStatistics(
        samples=previous["samples"] + statistics["samples"],
        certified=previous["certified"] + statistics["certified"],
        broken=previous["broken"] + statistics["broken"],
        seconds=previous["seconds"] + statistics["seconds"],
    )


def compute_accuracies(counts: Tensor, has_attacks: bool, has_certifiers: bool) -> dict[str, float | None]:
    """Return the three accuracies, given the number of samples with each verdict. One that was not measured is None."""
    misclassified_count, broken_count, undecided_count, certified_count = counts.tolist()
    sample_count = misclassified_count + broken_count + undecided_count + certified_count
    return {
        "clean": (sample_count - misclassified_count) / sample_count,
        "attacked": (undecided_count + certified_count) / sample_count if has_attacks else None,
        "certified": certified_count / sample_count if has_certifiers else None,
    }


@dataclass
class EvaluationResult:
    """One row for each sample, in ascending order of index. Tensors are (samples,) and on the CPU.

    The field names are the keys of stored results.

    Attributes:
        indices: The samples' indices in their split. They need not be consecutive.
        codes: Each sample's `Verdict.code`.
        margins: The certified lower bound on the smallest margin, or NaN if none was computed.
        attacks: The attacks that were run, with their settings.
        certifiers: The names of the certifiers that applied.
        notes: Remarks on the evaluation, such as why a certifier did not apply.
        audited: The number of certified samples that were attacked as a check.
        examples: The first few broken samples.
        masking: For each sign of gradient masking that was observed, the number of samples that show it.
        error_rate: The probability that any one certificate is false, if certificates are probabilistic.
        stages: The statistics of each stage.
        baselines: The number of samples that are robust to each weaker attack alone.
        imported: The number of `examples` from another tool, and the number of those that lay `outside` the threat.
        certifier_options: The name and the non-default options of each certifier that has such options.
    """

    indices: Tensor
    labels: Tensor
    predictions: Tensor
    codes: Tensor
    margins: Tensor
    attacks: list[dict[str, Any]] = field(default_factory=list)
    certifiers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    audited: int = 0
    examples: list[AdversarialExample] = field(default_factory=list)
    masking: dict[str, int] = field(default_factory=dict)
    error_rate: float = 0.0
    stages: dict[str, StageStatistics] = field(default_factory=dict)
    baselines: dict[str, int] = field(default_factory=dict)
    imported: dict[str, int] = field(default_factory=dict)
    certifier_options: list[dict[str, Any]] = field(default_factory=list)

    @property
    def samples(self) -> int:
        return len(self.indices)

    @property
    def verdicts(self) -> list[Verdict]:
        verdicts_by_code = list(Verdict)
        return [verdicts_by_code[code] for code in self.codes.tolist()]

    @property
    def counts(self) -> Tensor:
        """The number of samples with each verdict, in the order of `Verdict`."""
        return torch.bincount(self.codes, minlength=len(Verdict))

    @property
    def accuracies(self) -> dict[str, float | None]:
        return compute_accuracies(self.counts, bool(self.attacks), bool(self.certifiers))

    @property
    def clean(self) -> float:
        return self.accuracies["clean"] or 0.0

    @property
    def attacked(self) -> float | None:
        return self.accuracies["attacked"]

    @property
    def certified(self) -> float | None:
        return self.accuracies["certified"]

    @property
    def baseline_accuracies(self) -> dict[str, float]:
        return {name: robust_count / self.samples for name, robust_count in self.baselines.items()}

    @property
    def seconds(self) -> float:
        return sum(stage["seconds"] for stage in self.stages.values())

    @property
    def masking_notes(self) -> list[str]:
        """A note on gradient masking, if more than 1% of the samples show one sign and it could affect the result."""
        undecided_count = int(self.has_verdict(Verdict.UNDECIDED).sum())
        if self.certifiers and 100 * undecided_count <= self.samples:
            return []  # certificates already determine the robust accuracy to within one percentage point
        if not any(100 * count > self.samples for count in self.masking.values()):
            return []
        signs = "; ".join(f"{sign} on {count}" for sign, count in self.masking.items())
        return [
            f"Signs of gradient masking among {self.samples} samples: {signs}. Those samples got further attacks, but "
            "the true robust accuracy may be well below the attacked accuracy."
        ]

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={value}" for name, value in self.accuracies.items())
        return f"EvaluationResult(samples={self.samples}, {metrics})"

    def has_verdict(self, verdict: Verdict) -> Tensor:
        """Return the (samples,) mask of the samples with `verdict`."""
        return self.codes == verdict.code

    def rank_undecided_samples(self) -> Tensor:
        """Return the indices of the undecided samples, in descending order of their certified margins."""
        is_undecided = self.has_verdict(Verdict.UNDECIDED)
        order = self.margins[is_undecided].nan_to_num(-torch.inf).argsort(descending=True, stable=True)
        return self.indices[is_undecided][order]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as data that `torch.load` reads with `weights_only=True`."""
        return {**vars(self), "examples": [tuple(example) for example in self.examples]}

    @classmethod
    def from_dict(cls, contents: Any) -> "EvaluationResult":
        """Invert `to_dict`.

        Raises:
            InputError: If `contents` does not have the structure that `to_dict` returns.
        """
        try:
            result = cls(**{**contents, "examples": [AdversarialExample(*example) for example in contents["examples"]]})
            shapes = [tuple(getattr(result, name).shape) for name in _COLUMN_NAMES]
        except (TypeError, KeyError, AttributeError) as error:
            raise InputError(f"The contents are not an evaluation result: {error!r}.") from error
        if len(set(shapes)) != 1 or len(shapes[0]) != 1:
            raise InputError(f"The columns of an evaluation result must be vectors of one length; got shapes {shapes}.")
        return result

    @classmethod
    def merge(cls, results: Sequence["EvaluationResult"]) -> "EvaluationResult":
        """Concatenate the results of different samples under the same threat, attacks and certifiers."""
        order = torch.cat([result.indices for result in results]).argsort()
        columns: dict[str, Any] = {
            name: torch.cat([getattr(result, name) for result in results])[order] for name in _COLUMN_NAMES
        }
        return replace(results[0], **columns, **_combine_metadata(results))

    def apply_updates(self, updates: Sequence["EvaluationResult"]) -> "EvaluationResult":
        """Return a copy that includes later results on some of the samples. Only `undecided` verdicts change."""
        codes = self.codes.clone()
        margins = self.margins.clone()
        for update in updates:
            rows = self._find_rows(update)
            is_refuted = (codes[rows] == Verdict.CERTIFIED.code) & update.has_verdict(Verdict.BROKEN)
            if is_refuted.any() and not self.error_rate:
                raise UnsoundCertificate(
                    f"Sample {int(update.indices[is_refuted][0])} was certified, but a later attack broke it. "
                    "No certificate of this evaluation can be trusted."
                )
            # Another batch may round a tie the other way. The earlier prediction is kept.
            is_updated = (codes[rows] == Verdict.UNDECIDED.code) & ~update.has_verdict(Verdict.MISCLASSIFIED)
            codes[rows] = update.codes.where(is_updated, codes[rows])
            margins[rows] = margins[rows].fmax(update.margins.to(margins)).where(is_updated, margins[rows])
        return replace(self, codes=codes, margins=margins, **_combine_metadata([self, *updates]))

    def _find_rows(self, update: "EvaluationResult") -> Tensor:
        """Return the row of each sample of `update`, after checking that it is present with the same label."""
        rows = torch.searchsorted(self.indices, update.indices).clamp(max=self.samples - 1)
        is_missing = self.indices[rows] != update.indices
        if is_missing.any():
            raise InputError(
                f"Cannot merge results: sample {int(update.indices[is_missing][0])} is not among the {self.samples} "
                "samples of the stored result."
            )
        has_other_label = self.labels[rows] != update.labels
        if has_other_label.any():
            raise InputError(
                f"Cannot merge results: sample {int(update.indices[has_other_label][0])} has label "
                f"{int(self.labels[rows][has_other_label][0])} in the stored result and label "
                f"{int(update.labels[has_other_label][0])} in the new one."
            )
        return rows


def _combine_metadata(results: Sequence[EvaluationResult]) -> dict[str, Any]:
    """Return the fields that are sums or unions over `results`."""
    stages: dict[str, StageStatistics] = {}
    for result in results:
        for name, statistics in result.stages.items():
            add_stage_statistics(stages, name, statistics)
    examples = [example for result in results for example in result.examples]
    return {
        "certifiers": _unite_lists([result.certifiers for result in results]),
        "certifier_options": _unite_lists([result.certifier_options for result in results]),
        "notes": _unite_lists([result.notes for result in results]),
        "audited": sum(result.audited for result in results),
        "examples": sorted(examples, key=lambda example: example.sample)[:MAX_STORED_EXAMPLES],
        "stages": stages,
        "masking": _sum_counts(result.masking for result in results),
        "baselines": _sum_counts(result.baselines for result in results),
        "imported": _sum_counts(result.imported for result in results),
    }


def _unite_lists[T](lists: Sequence[list[T]]) -> list[T]:
    """Return the distinct items, which need not be hashable, in order of first occurrence."""
    distinct_items: list[T] = []
    for items in lists:
        for item in items:
            if item not in distinct_items:
                distinct_items.append(item)
    return distinct_items


def _sum_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    totals = Counter[str]()
    for count in counts:
        totals.update(count)  # unlike `+`, this keeps counts of 0
    return dict(totals)
