"""Chooses the robust accuracy by which runs are ranked: the one that they were trained for."""

from certlight.defenses import DEFENSES
from certlight.modules import OBJECTIVES
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.evaluation.results import ResultEntry

# Weights whose training is unknown count as trained for a certificate at this ratio of certified to attacked accuracy.
_MIN_CERTIFIED_RATIO = 0.5


def get_target_metric(settings: ConfigDict, entry: ResultEntry) -> str:
    """Return `certified` or `attacked` for one run, without importing any class that the run names.

    Args:
        settings: Its flattened config.
        entry: The item of its results.json for the threat under which it is ranked.
    """
    if entry["certified"] is None:
        return "attacked"
    if _has_certified_defense(entry):
        return "certified"
    metric = _get_objective_metric(settings)
    if metric is not None:
        return metric
    is_mostly_certified = entry["certified"] >= _MIN_CERTIFIED_RATIO * (entry["attacked"] or 0.0)
    return "certified" if is_mostly_certified else "attacked"


def _has_certified_defense(entry: ResultEntry) -> bool:
    """Return whether the certified accuracy of `entry` is that of a defense, as it is for any outside defense."""
    if "defense" not in entry:
        return False
    defense_class = DEFENSES.get(entry["defense"]["name"])
    return defense_class is None or defense_class.has_certificate


def _get_objective_metric(settings: ConfigDict) -> str | None:
    """Return the target metric of the run's objective, or None if the training of the weights is unknown."""
    # The config of an outside objective stores its metric, because its code may be absent.
    stored_metric: str | None = settings.get("objective.target_metric")
    if stored_metric is not None:
        return stored_metric
    objective_name = settings.get("objective.name")
    is_imported = objective_name == "standard" and settings.get("network.weights") is not None
    if is_imported or objective_name not in OBJECTIVES:
        return None
    return OBJECTIVES[objective_name].target_metric
