"""Scores the trials of a sweep from their stored results."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from certlight.errors import require
from certlight.trainers.config.identity import get_experiment_settings
from certlight.trainers.evaluation.results import ACCURACY_NAMES
from certlight.trainers.evaluation.target_metrics import get_target_metric
from certlight.trainers.runtime.run_directory import read_config, read_results
from certlight.trainers.sweeps.state import Trial


class TrialScorer:
    """Scores the trials in `sweep_directory` by `metric`, or if that is None, by the one they were trained for."""

    def __init__(self, sweep_directory: Path, metric: str | None) -> None:
        self._sweep_directory = sweep_directory
        self._requested_metric = metric
        self._accuracies: dict[str, dict[str, Any]] = {}
        self._has_certificates = False

    @property
    def metric(self) -> str:
        return self._requested_metric or ("certified" if self._has_certificates else "attacked")

    def update_scores(self, trials: Sequence[Trial]) -> None:
        """Set the score of each trial that did not diverge to its mean over seeds."""
        scored_trials = [trial for trial in trials if trial["score"] is not None]
        for trial in scored_trials:
            for run_name in trial["runs"]:
                self._load_accuracies(run_name)
        for trial in scored_trials:
            scores = [self._accuracies[run_name][self.metric] for run_name in trial["runs"]]
            require(
                None not in scores,
                f"{self._sweep_directory / trial['runs'][0]} has no {self.metric} accuracy. Choose another metric for "
                "the sweep.",
            )
            trial["score"] = statistics.fmean(scores)

    def _load_accuracies(self, run_name: str) -> None:
        if run_name in self._accuracies:
            return
        run_directory = self._sweep_directory / run_name
        entry = read_results(run_directory)["threats"][0]
        self._accuracies[run_name] = {name: entry[name] for name in ACCURACY_NAMES}
        if get_target_metric(get_experiment_settings(read_config(run_directory)), entry) == "certified":
            self._has_certificates |= entry["certified"] > 0 or entry["attacked"] is None
