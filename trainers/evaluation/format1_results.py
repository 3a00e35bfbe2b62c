"""Reconstructs the results of an evaluation by version 0.3.0, which stored its samples only in samples.csv."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from certlight.errors import InputError, require
from certlight.evaluation import EvaluationResult, Verdict
from certlight.threats import format_threat_name

_COPIED_KEYS = ("attacks", "certifiers", "audited", "masking", "error_rate", "stages", "imported")


def load_format1_results(path: Path, entries: Sequence[dict[str, Any]]) -> list[EvaluationResult]:
    """Return a result for each of one threat's `entries` in results.json, from the samples.csv at `path`.

    Each entry of that version covers the first samples of its split. Margins have the file's six significant digits.
    """
    threat_name = format_threat_name(entries[0]["threat"])
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["threat"] == threat_name]
        results = [_build_result(entry, rows[: entry["samples"]]) for entry in entries]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error!r}.") from error
    for result, entry in zip(results, entries, strict=True):
        require(
            result.indices.tolist() == list(range(entry["samples"])),
            f"{path} must list samples 0 to {entry['samples'] - 1} under {threat_name}: it has been edited, or the "
            "evaluation.pt beside it is missing.",
        )
    # The file holds the verdicts after all attacks and searches, so only the last entry has exactly its counts.
    mismatch = f"The verdicts in {path} do not match its results.json: it has been edited."
    require(results[-1].counts.tolist() == list(entries[-1]["verdicts"].values()), mismatch)
    max_certified_count = sum(entry["verdicts"]["certified"] for entry in entries)
    require(results[0].counts[Verdict.CERTIFIED.code] <= max_certified_count, mismatch)
    return results


def _build_result(entry: dict[str, Any], rows: list[dict[str, str]]) -> EvaluationResult:
    result = EvaluationResult(
        indices=torch.tensor([int(row["index"]) for row in rows]),
        labels=torch.tensor([int(row["label"]) for row in rows]),
        predictions=torch.tensor([int(row["prediction"]) for row in rows]),
        codes=torch.tensor([Verdict(row["verdict"]).code for row in rows], dtype=torch.long),
        margins=torch.tensor([float(row["margin"] or "nan") for row in rows]),
        baselines={name: round(accuracy * entry["samples"]) for name, accuracy in entry["baselines"].items()},
        **{key: entry[key] for key in _COPIED_KEYS},
    )
    # The note on masking is derived from `masking` whenever results are written.
    result.notes = [note for note in entry["notes"] if not note.startswith("Signs of gradient masking")]
    return result
