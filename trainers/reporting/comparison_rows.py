"""Loads finished runs, and groups those that differ only in their seed. No code that a run names is imported."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from certlight.errors import require
from certlight.trainers.config.identity import ConfigDict, get_experiment_settings
from certlight.trainers.evaluation.results import ResultEntry
from certlight.trainers.evaluation.target_metrics import get_target_metric
from certlight.trainers.runtime.run_directory import CONFIG, RESULTS, read_config, read_results


@dataclass
class ComparisonRow:
    """The results under one threat of runs that differ only in their seed. The lists have one item for each run."""

    settings: ConfigDict
    threat: dict[str, Any]
    split: str
    sample_count: int
    run_names: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    entries: list[ResultEntry] = field(default_factory=list)
    target_metrics: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the first run, and the number of others."""
        other_count = len(self.run_names) - 1
        return f"{self.run_names[0]} +{other_count}" if other_count else self.run_names[0]

    @property
    def target_metric(self) -> str:
        """`certified` if all these runs were trained for a certificate, and otherwise `attacked`."""
        return "attacked" if "attacked" in self.target_metrics else "certified"

    def has_same_experiment(self, other: "ComparisonRow") -> bool:
        return (
            self.settings == other.settings
            and self.threat == other.threat
            and self.split == other.split
            and self.sample_count == other.sample_count
        )

    def compute_mean(self, metric: str) -> float | None:
        """Return the mean of `metric` over seeds, or None if a run did not measure it."""
        values = [entry[metric] for entry in self.entries]
        return None if None in values else statistics.fmean(values)

    def compute_std(self, metric: str) -> float | None:
        """Return the sample standard deviation of `metric` over seeds, if at least two runs measured it."""
        values = [entry[metric] for entry in self.entries]
        return None if None in values or len(values) < 2 else statistics.stdev(values)

    def format_accuracy(self, metric: str) -> str:
        """Format the mean and standard deviation of `metric`, in percent."""
        mean = self.compute_mean(metric)
        std = self.compute_std(metric)
        if mean is None:
            return "n/a"
        return f"{100 * mean:.2f}" if std is None else f"{100 * mean:.2f} ± {100 * std:.2f}"


def load_comparison_rows(paths: Sequence[Path]) -> list[ComparisonRow]:
    """Return the rows for the runs at `paths`. A directory that is not a run stands for the finished runs in it."""
    run_directories = _find_run_directories(paths)
    common_parent = Path(os.path.commonpath([directory.parent for directory in run_directories]))
    rows: list[ComparisonRow] = []
    for directory in run_directories:
        results = read_results(directory)
        settings = get_experiment_settings(read_config(directory))
        seed = settings.pop("seed")
        for entry in results["threats"]:
            new_row = ComparisonRow(settings, entry["threat"], results["split"], entry["samples"])
            # A second run with the same seed is a repetition, which would shrink the standard deviation.
            row = next((row for row in rows if row.has_same_experiment(new_row) and seed not in row.seeds), new_row)
            if row is new_row:
                rows.append(row)
            row.run_names.append(directory.relative_to(common_parent).as_posix())
            row.seeds.append(seed)
            row.entries.append(entry)
            row.target_metrics.append(get_target_metric(settings, entry))
    return rows


def _find_run_directories(paths: Sequence[Path]) -> list[Path]:
    directories = []
    for path in paths:
        require(path.is_dir(), f"A run must be a directory; got {path}, which is not one.")
        child_runs = [] if (path / CONFIG).exists() else sorted(file.parent for file in path.glob(f"*/{RESULTS}"))
        directories += [directory.resolve() for directory in child_runs or [path]]
    return list(dict.fromkeys(directories))
