"""The keys of a sweep file, and their validation."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from certlight.errors import make_unknown_name_error, require
from certlight.trainers.config.yaml_io import read_yaml
from certlight.trainers.evaluation.results import ACCURACY_NAMES
from certlight.utils.validation import validate_parameter

MAX_TRIALS = 10_000
_METHODS = ("grid", "optuna")
_RESERVED_KEYS = ("seed", "out", "evaluation.split")


@dataclass
class SweepSettings:
    """A sweep file. sweep.json stores these fields by name.

    Attributes:
        config: The recipe, or a list of them, that every trial starts from.
        parameters: For each config key, a list of values. With Optuna it may be {min, max}, optionally with log: true.
        method: grid or optuna.
        trials: The number of trials that Optuna runs.
        seeds: Each trial is trained with each of these, and scored by its mean.
        metric: The validation accuracy to maximize. The default is certified if a trial is trained for a certificate,
            and otherwise attacked.
    """

    config: str | list[str]
    parameters: dict[str, Any]
    method: str = "grid"
    trials: int = 20
    seeds: list[int] = field(default_factory=lambda: [0])
    metric: str | None = None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        contents = read_yaml(path)
        valid_keys = [item.name for item in fields(cls)]
        for key in contents:
            if key not in valid_keys:
                raise make_unknown_name_error(f"key in {path}:", key, valid_keys)
        require(contents.get("config"), f"{path} needs `config`: the recipe that every trial starts from.")
        require("parameters" in contents, f"{path} needs `parameters`: the values of each key to search.")
        return cls(**contents)

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise make_unknown_name_error("sweep method", self.method, _METHODS)
        if self.metric is not None and self.metric not in ACCURACY_NAMES:
            raise make_unknown_name_error("sweep metric", self.metric, ACCURACY_NAMES)
        has_seeds = isinstance(self.seeds, list) and len(self.seeds) > 0
        validate_parameter("The sweep's seeds", self.seeds, has_seeds, "a non-empty list, as in [0, 1, 2]")
        is_mapping = isinstance(self.parameters, dict)
        validate_parameter("The sweep's parameters", self.parameters, is_mapping, "a mapping of config keys to values")
        for key, space in self.parameters.items():
            self._validate_search_space(key, space)
        validate_parameter("The sweep's trials", self.trials, isinstance(self.trials, int), "an integer")
        is_valid_count = 1 <= self.trial_count <= MAX_TRIALS
        validate_parameter("The number of trials", self.trial_count, is_valid_count, f"from 1 to {MAX_TRIALS:,}")

    @property
    def trial_count(self) -> int:
        return self.trials if self.method == "optuna" else math.prod(map(len, self.parameters.values()))

    @property
    def recipes(self) -> list[str]:
        return [self.config] if isinstance(self.config, str) else self.config

    def _validate_search_space(self, key: str, space: Any) -> None:
        require(key not in _RESERVED_KEYS, f"{key} cannot be a sweep parameter, because the sweep sets it.")
        is_list = isinstance(space, list) and len(space) > 0
        is_range = isinstance(space, dict) and {"min", "max"} <= space.keys() <= {"min", "max", "log"}
        validate_parameter(
            f"The sweep parameter {key}",
            space,
            is_list or (is_range and self.method == "optuna"),
            "a list of values, or {min, max, log} with method optuna",
        )
