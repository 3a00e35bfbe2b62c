"""sweep.json: the identity of a sweep and its finished trials, from which it resumes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypedDict

from certlight.checkpoints import FORMAT, check_format
from certlight.errors import InputError, require
from certlight.trainers.config.identity import ConfigDict, diff_configs, get_experiment_settings
from certlight.trainers.config.parser import add_missing_defaults
from certlight.trainers.sweeps.settings import SweepSettings
from certlight.utils.atomic_io import write_text

STATE_FILE = "sweep.json"
_MAX_LISTED_KEYS = 5


class Trial(TypedDict):
    """One finished set of parameter `values`.

    Attributes:
        runs: The name of its run directory for each seed.
        score: The mean validation accuracy over seeds, or None if training diverged.
    """

    runs: list[str]
    score: float | None
    values: ConfigDict


@dataclass
class SweepState:
    """The contents of the sweep.json at `path`.

    Attributes:
        sweep_settings: The sweep file, without its number of trials, which may be raised.
        first_settings: The flattened config with the first value of each parameter.
    """

    path: Path
    sweep_settings: ConfigDict
    first_settings: ConfigDict
    trials: list[Trial]

    @classmethod
    def from_directory(cls, directory: Path, sweep: SweepSettings, first_config: ConfigDict) -> Self:
        """Return the state in `directory`, which must be of the same sweep, or a new state if there is none."""
        state = cls(directory / STATE_FILE, {**vars(sweep), "trials": None}, get_experiment_settings(first_config), [])
        if not state.path.exists():
            return state
        try:
            stored = json.loads(state.path.read_bytes())
        except ValueError as error:
            raise InputError(f"Cannot read {state.path}: {error}.") from error
        check_format(stored.get("format"), state.path)
        # The metric only ranks the trials, so it may change: every score is recomputed from the stored results.
        changed_keys = diff_configs(stored["sweep"] | {"metric": sweep.metric}, state.sweep_settings)
        # An earlier release stored fewer keys.
        changed_keys += diff_configs(_get_default_settings(first_config) | stored["first"], state.first_settings)
        require(
            not changed_keys,
            f"{directory} holds another sweep, which differs in {', '.join(changed_keys[:_MAX_LISTED_KEYS])}. Choose "
            "another --out.",
        )
        state.trials = stored["trials"]
        return state

    def write_file(self) -> None:
        contents = {"format": FORMAT, "sweep": self.sweep_settings, "first": self.first_settings, "trials": self.trials}
        write_text(self.path, json.dumps(contents, indent=2))


def _get_default_settings(config: ConfigDict) -> ConfigDict:
    """Return the default of each experiment setting that `config` has."""
    choices = {"objective": {"name": config["objective"]["name"]}, "threat": {"kind": config["threat"]["kind"]}}
    keys = get_experiment_settings(config).keys()
    return {key: value for key, value in get_experiment_settings(add_missing_defaults(choices)).items() if key in keys}
