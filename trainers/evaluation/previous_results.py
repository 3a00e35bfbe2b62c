"""Stores the results of a finished evaluation at full precision, and loads them for refinement and export."""

import csv
from pathlib import Path
from typing import Any

from certlight.checkpoints import load_checkpoint, save_checkpoint
from certlight.datamodules.splits import Split
from certlight.errors import InputError, require
from certlight.evaluation import EvaluationResult, Verdict
from certlight.threats import Threat
from certlight.trainers.config.identity import diff_configs, get_experiment_settings
from certlight.trainers.config.parser import Config
from certlight.trainers.evaluation.format1_results import load_format1_results
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.runtime.run_directory import EVALUATION_FILE, RESULTS, SAMPLES, read_config, read_results

# The data and network keys on which verdicts do not depend. The weights are compared by their hash instead.
_IGNORED_KEYS = ("data.batch_size", "network.weights")
_FORMAT1_CERTIFICATE_NOTE = (
    "These results keep certificates of certlight 0.3.0, which do not allow for rounding. Evaluate the run again to "
    "replace them."
)


def save_results(directory: Path, run_results: RunResults, weights_hash: str | None, data_fingerprint: str) -> None:
    """Write the result behind each entry of `threats` in results.json, in the same order."""
    contents = {
        "weights": weights_hash,
        "data": data_fingerprint,
        "results": [result.to_dict() for _, result in run_results.threats],
    }
    save_checkpoint(contents, directory / EVALUATION_FILE)


def load_previous_results(
    directory: Path, config: Config, threat: Threat, weights_hash: str | None, split: Split
) -> list[EvaluationResult]:
    """Return the results under `threat` in `directory`, which must be of the same network and data.

    If only some samples were attacked there are two results, and the last is that of the attacked samples.

    Args:
        weights_hash: The hash of the weights of the current job.
    """
    summary = read_results(directory)
    require(summary["weights"].get("sha256") == weights_hash, f"The results in {directory} are of other weights.")
    _validate_settings(directory, config)
    require(
        "data" in summary,
        f"The results in {directory} do not identify their samples. Evaluate the run again, and give that output "
        "directory as evaluation.earlier.",
    )
    require(
        has_same_data(directory, summary["data"], split),
        f"The data has changed since the results in {directory} were computed.",
    )
    entries = summary["threats"]
    positions = [position for position, entry in enumerate(entries) if entry["threat"] == threat.describe()]
    require(positions, f"{directory} has no results under {threat}.")
    if not (directory / EVALUATION_FILE).exists():
        results = load_format1_results(directory / SAMPLES, [entries[position] for position in positions])
        for result in results:
            if "inputs" not in summary and Verdict.CERTIFIED in result.verdicts:
                result.notes.append(_FORMAT1_CERTIFICATE_NOTE)
        return results
    results = _load_results(directory / EVALUATION_FILE, summary)
    return [results[position] for position in positions]


def has_same_data(directory: Path, stored_fingerprint: str, split: Split) -> bool:
    """Return whether the results in `directory`, which have `stored_fingerprint`, are of `split` and its labels."""
    if stored_fingerprint == split.compute_fingerprint():
        return True
    if not split.matches_fingerprint(stored_fingerprint) or not (directory / SAMPLES).is_file():
        return False
    # A format 1 fingerprint of streamed data does not cover the labels, but samples.csv lists them.
    labels = {str(index): str(label) for index, label in enumerate(split.y.tolist())}
    with (directory / SAMPLES).open(encoding="utf-8", errors="replace", newline="") as file:
        return all(labels.get(row.get("index", "")) == row.get("label") for row in csv.DictReader(file))


def _validate_settings(directory: Path, config: Config) -> None:
    """Check that the evaluation in `directory` had the data, the network and the split of `config`."""
    stored_settings = get_experiment_settings(read_config(directory))
    settings = get_experiment_settings(config.config_dict)
    for key in diff_configs(stored_settings, settings):
        must_match = key == "evaluation.split" or (key.startswith(("data.", "network.")) and key not in _IGNORED_KEYS)
        require(
            not must_match,
            f"{key} must be {stored_settings.get(key)}, as for the results in {directory}; got {settings.get(key)}.",
        )


def _load_results(path: Path, summary: dict[str, Any]) -> list[EvaluationResult]:
    """Return the results in `path`, after checking that they are those that `summary`, from results.json, reports."""
    hint = "Evaluate the run again, and give that output directory as evaluation.earlier."
    try:
        contents = load_checkpoint(path)
        results = [EvaluationResult.from_dict(item) for item in contents["results"]]
        stored_inputs = (contents["weights"], contents["data"])
    except (InputError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"{path} is truncated or unreadable. {hint}") from error
    mismatch = f"{path} does not match the {RESULTS} beside it: one of them has been edited or replaced. {hint}"
    require(stored_inputs == (summary["weights"].get("sha256"), summary["data"]), mismatch)
    expected_counts = [list(entry["verdicts"].values()) for entry in summary["threats"]]
    require([result.counts.tolist() for result in results] == expected_counts, mismatch)
    return results
