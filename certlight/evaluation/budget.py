"""Divides a time budget among the samples that search certifiers work on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from certlight.evaluation.result import EvaluationResult
from certlight.utils.validation import validate_positive

DEFAULT_SECONDS_PER_SAMPLE = 60.0
# The samples with the best bounds come first, so each may take this multiple of an equal part of the remaining time.
_TIMEOUT_FACTOR = 3


@dataclass(frozen=True)
class TimeBudget:
    """Seconds of search on the samples that all other stages left undecided.

    Args:
        total: The limit for all samples together, on each device. By default there is none.
        per_sample: The limit for one sample. The default is `DEFAULT_SECONDS_PER_SAMPLE`, or none if `total` is set.
    """

    total: float | None = None
    per_sample: float | None = None

    def __post_init__(self) -> None:
        if self.total is not None:
            validate_positive("budget", self.total)
        if self.per_sample is not None:
            validate_positive("budget_per_sample", self.per_sample)

    @property
    def is_set(self) -> bool:
        return self.total is not None or self.per_sample is not None

    def compute_timeout(self, elapsed_seconds: float, remaining_count: int, device_count: int = 1) -> float:
        """Return the seconds for the next of `remaining_count` samples. `elapsed_seconds` is summed over devices."""
        if self.total is None:
            return self.per_sample or DEFAULT_SECONDS_PER_SAMPLE
        remaining_seconds = self.total - elapsed_seconds / device_count
        round_count = math.ceil(remaining_count / device_count)
        return min(remaining_seconds, _TIMEOUT_FACTOR * remaining_seconds / round_count, self.per_sample or math.inf)

    def schedule_searches(
        self,
        indices: Sequence[int],
        run_round: Callable[[Sequence[int], float], Sequence[EvaluationResult]],
        elapsed_seconds: float = 0.0,
        device_count: int = 1,
    ) -> list[EvaluationResult]:
        """Search the samples at `indices` in order until the budget is spent, and return their results.

        Args:
            run_round: Searches up to `device_count` samples in parallel, given their indices and a timeout in seconds.
            elapsed_seconds: The time that an interrupted evaluation has already spent, summed over devices.
        """
        results: list[EvaluationResult] = []
        for start in range(0, len(indices), device_count):
            timeout = self.compute_timeout(elapsed_seconds, len(indices) - start, device_count)
            if timeout <= 0:
                break
            round_results = run_round(indices[start : start + device_count], timeout)
            elapsed_seconds += device_count * max(result.seconds for result in round_results)
            results.extend(round_results)
        return results
