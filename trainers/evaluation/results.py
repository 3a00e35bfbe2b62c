"""Builds the contents of results.json."""

from importlib.metadata import version
from typing import Any

from certlight import __version__
from certlight.checkpoints import FORMAT
from certlight.evaluation import EvaluationResult, Verdict
from certlight.threats import Threat
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.runtime.context import RunContext
from certlight.utils.statistics import compute_clopper_pearson_bound

Results = dict[str, Any]
"""The contents of results.json."""
ResultEntry = dict[str, Any]
"""One item of its `threats`: the results under one threat."""

ACCURACY_NAMES = ("clean", "attacked", "certified")
_RECORDED_PACKAGES = ("torch", "torchvision", "pytorch-lightning", "timm")
# The probability of each tail of a two-sided 95% confidence interval.
_TAIL_PROBABILITY = 0.025


def get_package_versions() -> dict[str, str]:
    """Return the versions of certlight and of the packages on which results depend."""
    return {"certlight": __version__, **{name: version(name) for name in _RECORDED_PACKAGES}}


def summarize_results(run_results: RunResults, split: str, weights: dict[str, Any], context: RunContext) -> Results:
    """Return the contents of results.json. `weights` is its entry that identifies the evaluated weights."""
    entries = [_build_entry(threat, result, context) for threat, result in run_results.threats]
    if run_results.curve:
        points = [{"eps": threat.radius, **result.accuracies} for threat, result in run_results.curve]
        entries[0]["curve"] = {"samples": run_results.curve[0][1].samples, "points": points}
    if run_results.grid is not None:
        entries[0]["grid"] = run_results.grid
    return {
        "format": FORMAT,
        "split": split,
        "threats": entries,
        "weights": weights,
        "data": context.data.get_split(split).compute_fingerprint(),
        "versions": get_package_versions(),
    }


def _build_entry(threat: Threat, result: EvaluationResult, context: RunContext) -> ResultEntry:
    intervals = {
        name: _compute_confidence_interval(accuracy, result.samples)
        for name, accuracy in result.accuracies.items()
        if accuracy is not None
    }
    entry = {
        "threat": threat.describe(),
        "samples": result.samples,
        **result.accuracies,
        "intervals": intervals,
        "verdicts": dict(zip(map(str, Verdict), result.counts.tolist(), strict=True)),
        "attacks": result.attacks,
        "certifiers": result.certifiers,
        "certifier_options": result.certifier_options,
        "audited": result.audited,
        "masking": result.masking,
        "baselines": result.baseline_accuracies,
        "stages": {name: {**stage, "seconds": round(stage["seconds"], 3)} for name, stage in result.stages.items()},
        "error_rate": result.error_rate,
        "imported": result.imported,
        "notes": result.notes + result.masking_notes,
        **threat.describe_network(context.network),
    }
    model_config = context.model_config
    if model_config.defense is not None:
        entry["defense"] = {"name": model_config.defense, **model_config.defense_args}
    return entry


def _compute_confidence_interval(accuracy: float, sample_count: int) -> list[float]:
    """Return the two-sided 95% Clopper-Pearson interval of an accuracy on `sample_count` independent samples."""
    correct_count = round(accuracy * sample_count)
    lower = compute_clopper_pearson_bound(correct_count, sample_count, _TAIL_PROBABILITY, "lower")
    upper = compute_clopper_pearson_bound(correct_count, sample_count, _TAIL_PROBABILITY, "upper")
    return [float(lower), float(upper)]
