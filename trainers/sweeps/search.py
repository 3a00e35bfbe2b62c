"""The search methods, which propose the parameter values of a sweep's next trial."""

import itertools
from collections.abc import Sequence
from typing import Any

from certlight.errors import InputError
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.sweeps.settings import SweepSettings
from certlight.trainers.sweeps.state import Trial
from certlight.utils.importing import import_extra

_RANDOM_TRIAL_COUNT = 5


def propose_values(sweep: SweepSettings, finished_trials: Sequence[Trial]) -> ConfigDict:
    """Return the values of the next trial. They depend on `finished_trials` alone, so resuming does not change them."""
    if sweep.method == "optuna":
        return _propose_with_optuna(sweep.parameters, finished_trials)
    grid = itertools.product(*sweep.parameters.values())
    values = next(itertools.islice(grid, len(finished_trials), None))
    return dict(zip(sweep.parameters, values, strict=True))


def _propose_with_optuna(spaces: dict[str, Any], finished_trials: Sequence[Trial]) -> ConfigDict:
    optuna = import_extra("optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _build_distribution(optuna, key, space) for key, space in spaces.items()}
    choices = {key: space for key, space in spaces.items() if isinstance(space, list)}
    sampler = optuna.samplers.TPESampler(seed=len(finished_trials), n_startup_trials=_RANDOM_TRIAL_COUNT)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in finished_trials:
        params = {key: choices[key].index(value) if key in choices else value for key, value in trial["values"].items()}
        score = trial["score"] or 0.0
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    proposal = study.ask(distributions).params
    return {key: choices[key][value] if key in choices else value for key, value in proposal.items()}


def _build_distribution(optuna: Any, key: str, space: Any) -> Any:
    if isinstance(space, list):
        # The choices are indices, because a value may itself be a list.
        return optuna.distributions.CategoricalDistribution(range(len(space)))
    is_integer = isinstance(space["min"], int) and isinstance(space["max"], int)
    distribution_class = optuna.distributions.IntDistribution if is_integer else optuna.distributions.FloatDistribution
    try:
        return distribution_class(space["min"], space["max"], log=space.get("log", False))
    except (TypeError, ValueError) as error:
        raise InputError(f"The sweep parameter {key} has the invalid range {space}: {error}") from error
