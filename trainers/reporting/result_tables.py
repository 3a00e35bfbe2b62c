"""The results of an evaluation as tables: by sample, by class and by stage."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from certlight.evaluation import EvaluationResult, Verdict
from certlight.evaluation.result import compute_accuracies
from certlight.threats import Threat, format_threat_name
from certlight.trainers.evaluation.results import ACCURACY_NAMES, ResultEntry
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.reporting.result_text import format_attack_name
from certlight.trainers.reporting.tables import write_csv

SAMPLE_COLUMNS = ("threat", "index", "file", "label", "prediction", "verdict", "margin")
CLASS_COLUMNS = ("class", "samples", *ACCURACY_NAMES)
STAGE_COLUMNS = ("stage", "received", "certified", "broken", "time")
STAGE_CAPTION = "Each stage receives correctly classified samples that no earlier stage has certified or broken."


def write_samples_csv(path: Path, run_results: RunResults, file_names: Sequence[str] | None) -> None:
    """Write samples.csv. `file_names` holds the name of each sample of the split, if the data consists of files."""
    write_csv(path, SAMPLE_COLUMNS, generate_sample_rows(run_results, file_names))


def generate_sample_rows(run_results: RunResults, file_names: Sequence[str] | None) -> Iterator[list[Any]]:
    """Yield a row of `SAMPLE_COLUMNS` for each threat and sample."""
    # If only some samples were attacked, each is listed once, with the verdict of the evaluation that attacked it.
    merged_results: dict[Threat, EvaluationResult] = {}
    for threat, result in run_results.threats:
        merged_results[threat] = merged_results[threat].apply_updates([result]) if threat in merged_results else result
    for threat, result in merged_results.items():
        threat_name = format_threat_name(threat.describe())
        columns = (
            result.indices.tolist(),
            result.labels.tolist(),
            result.predictions.tolist(),
            result.verdicts,
            result.margins.tolist(),
        )
        for index, label, prediction, verdict, margin in zip(*columns, strict=True):
            file_name = file_names[index] if file_names else None
            rounded_margin = None if math.isnan(margin) else float(f"{margin:.6g}")
            yield [threat_name, index, file_name, label, prediction, str(verdict), rounded_margin]


def build_class_rows(result: EvaluationResult, classes: Sequence[str]) -> list[list[Any]]:
    """Return a row of `CLASS_COLUMNS` for each class that has samples."""
    counts = torch.bincount(result.labels * len(Verdict) + result.codes, minlength=len(classes) * len(Verdict))
    rows = []
    for name, verdict_counts in zip(classes, counts.view(len(classes), -1), strict=True):
        if verdict_counts.any():
            accuracies = compute_accuracies(verdict_counts, bool(result.attacks), bool(result.certifiers))
            rows.append([name, int(verdict_counts.sum()), *accuracies.values()])
    return rows


def format_stage_rows(entry: ResultEntry) -> list[list[str]]:
    """Return a row of `STAGE_COLUMNS` for each stage of `entry`, in the order in which they ran."""
    attack_names = [format_attack_name(attack) for attack in entry["attacks"] if attack["name"] != "imported"]
    rows = []
    for name, stage in entry.get("stages", {}).items():
        label = f"{name}: {attack_names[0]}" if name == "first attack" and attack_names else name
        counts = [f"{stage[key]:,}" for key in ("samples", "certified", "broken")]
        rows.append([label, *counts, f"{stage['seconds']:.1f} s"])
    return rows
