"""Rejects settings that would give misleading results, before a job starts its work."""

import warnings
from pathlib import Path

from certlight.defenses import Defense
from certlight.errors import InputError
from certlight.modules import Objective
from certlight.trainers.config.identity import diff_configs, get_experiment_settings
from certlight.trainers.config.parser import Config
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.run_directory import CONFIG, LAST, PENDING, read_config

# The config keys that decide whether a defense can certify a radius.
_RADIUS_KEYS = ("threat.", "network.defense", "evaluation.threats")


def validate_job(config: Config, context: RunContext, objective: Objective | None, weights: Path | None) -> None:
    """Reject misleading settings. Those of a stored run give a warning instead, so that it can be resumed or evaluated.

    Args:
        objective: None for an evaluation.
        weights: The run directory or file from which the job loads its weights, if any.
    """
    try:
        _validate_settings(config, context, objective)
    except InputError as error:
        is_stored = _is_resuming(config) or (objective is None and _has_stored_radius_settings(config, weights))
        if not is_stored:
            raise
        warnings.warn(f"Continuing with a stored setting that a new run may not use. {error}", stacklevel=2)


def _validate_settings(config: Config, context: RunContext, objective: Objective | None) -> None:
    if objective is not None:
        objective.validate_settings()
    defense = context.classifier
    if not isinstance(defense, Defense):
        return
    if objective is not None:
        defense.validate_objective(objective.name)
    if objective is not None and objective.trains_defense:  # it selects checkpoints by certified accuracy
        defense.validate_radius(config.threat, context.example)
    if config.evaluation.certifiers != []:
        for threat in (config.threat, *config.evaluation.build_threats()):
            defense.validate_radius(threat, context.example)


def _is_resuming(config: Config) -> bool:
    return config.out is not None and any((config.out / name).exists() for name in (LAST, PENDING))


def _has_stored_radius_settings(config: Config, weights: Path | None) -> bool:
    """Return whether `weights` belongs to a run with the same threats and defense as `config`."""
    if weights is None:
        return False
    run_directory = weights if weights.is_dir() else weights.parent
    if not (run_directory / CONFIG).is_file():
        return False
    changed_keys = diff_configs(
        get_experiment_settings(read_config(run_directory)), get_experiment_settings(config.config_dict)
    )
    return not any(key.startswith(_RADIUS_KEYS) for key in changed_keys)
