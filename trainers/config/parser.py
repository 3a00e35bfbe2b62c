"""Parses config files and a command line into one complete, validated config."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jsonargparse import ArgumentError

from certlight.datamodules import DataSettings
from certlight.errors import InputError
from certlight.modules import OBJECTIVE_REGISTRY, OBJECTIVES, Objective, OptimizerSettings
from certlight.threats import THREAT_REGISTRY, THREATS
from certlight.trainers.config.arguments import ConfigArguments
from certlight.trainers.config.class_references import get_setting
from certlight.trainers.config.help import format_help
from certlight.trainers.config.identity import ConfigDict, flatten_config
from certlight.trainers.config.keys import format_error, validate_required_keys
from certlight.trainers.config.layers import ConfigLayer, merge_layers, merge_recursively, read_layer
from certlight.trainers.config.paths import make_import_paths_absolute, make_paths_absolute
from certlight.trainers.config.schema import (
    DEFAULT_OBJECTIVE,
    TARGET_METRIC_KEY,
    ConfigSection,
    build_config_parser,
    get_objective_keys,
    list_sections,
    to_config_dict,
    validate_keys,
)
from certlight.trainers.config.settings import (
    DEFAULT_THREAT,
    EvaluationSettings,
    NetworkSettings,
    WandbSettings,
    build_threat,
)
from certlight.trainers.config.trust import validate_imports
from certlight.trainers.config.yaml_io import format_yaml
from certlight.utils.chunking import MemoryLimits
from certlight.utils.validation import validate_parameter


@dataclass
class Config:
    """The sections of a config as objects, beside the nested `config_dict` from which they were built."""

    config_dict: ConfigDict

    def __post_init__(self) -> None:
        self.seed: int = self.config_dict["seed"]
        self.out = None if self.config_dict["out"] is None else Path(self.config_dict["out"]).expanduser()
        self.data = DataSettings(**self.config_dict["data"])
        self.network = NetworkSettings(**self.config_dict["network"])
        self.threat = build_threat(self.config_dict["threat"])
        self.optimizer = OptimizerSettings(**self.config_dict["optimizer"])
        self.evaluation = EvaluationSettings(**self.config_dict["evaluation"])
        self.wandb = WandbSettings(**self.config_dict["wandb"])
        self.memory = MemoryLimits(**self.config_dict["memory"])
        for attack in self.evaluation.build_attacks() or ():
            for threat in (self.threat, *self.evaluation.build_threats()):
                attack.check_threat(threat)

    @property
    def objective_class(self) -> type[Objective]:
        """The class of the objective. Read it only to train: an evaluation's objective is not checked for trust."""
        return OBJECTIVE_REGISTRY.resolve_class(self.config_dict["objective"]["name"])

    @property
    def objective_options(self) -> ConfigDict:
        """The keyword arguments of `objective_class`."""
        section = self.config_dict["objective"]
        return {key: value for key, value in section.items() if key not in ("name", TARGET_METRIC_KEY)}


def parse_config(
    arguments: Sequence[str], command: str = "train", stored: tuple[Path, ConfigDict] | None = None
) -> Config:
    """Return the config that `arguments` describe. For `--help` and `--print_config`, print and exit instead.

    Args:
        command: `train`, or `evaluate`, which does not import an external objective.
        stored: The path and the settings of a run's config, which `arguments` override.

    Raises:
        InputError: For an invalid setting, and for a class that only a run's config names, which is not imported.
    """
    command_line = ConfigArguments.from_words(arguments)
    layers = [] if stored is None else [ConfigLayer.from_contents(str(stored[0]), stored[1], is_trusted=False)]
    layers += [read_layer(name) for name in command_line.config_names]
    imports_objective = command == "train"

    # The objective and the threat define keys, so they are imported before the parser can be built.
    draft_layers = [*layers, command_line.preparse_overrides()]
    draft = merge_layers(draft_layers)
    validate_imports(draft, draft_layers, imports_objective)
    objective_name = _get_name(draft, "objective.name", DEFAULT_OBJECTIVE)
    threat_kind = _get_name(draft, "threat.kind", DEFAULT_THREAT)
    has_objective_keys = imports_objective or not OBJECTIVE_REGISTRY.requires_import(objective_name)
    sections = list_sections(objective_name if has_objective_keys else None, threat_kind)
    if command_line.prints_help:
        print(format_help(command, sections, draft))
        raise SystemExit(0)

    config_dict, layers = _parse_layers(layers, command_line, sections, threat_kind)
    # Parsing converts values, such as a string that holds a list, and so may reveal further names.
    validate_imports(config_dict, layers, imports_objective)
    if has_objective_keys:
        objective_keys = get_objective_keys(objective_name)
        validate_required_keys(f"objective {objective_name}", objective_keys, config_dict["objective"])
    elif stored is not None and get_setting(layers[0].settings, "objective.name") == objective_name:
        # Without the class, only the run knows its defaults, which a --config with another objective has dropped.
        config_dict["objective"] = layers[0].settings["objective"] | config_dict["objective"]
    config_dict = make_paths_absolute(config_dict)
    if command == "train" and _repeats_format1_run(config_dict, layers):
        config_dict["data"]["split_version"] = 1
    config = Config(config_dict)
    if command_line.prints_config:
        print(format_yaml(config.config_dict), end="")
        raise SystemExit(0)
    return config


def _repeats_format1_run(config: ConfigDict, layers: Sequence[ConfigLayer]) -> bool:
    """Return whether `config` takes its source from a format 1 run's config, and does not choose how to split it."""
    format1_sources = [get_setting(layer.settings, "data.source") for layer in layers if layer.is_format1]
    return config["data"]["split_version"] is None and config["data"]["source"] in format1_sources


def _get_name(config: ConfigDict, key: str, default: str) -> str:
    """Return the name under `key`. Another type is not converted, because the trust check has seen only strings."""
    name = get_setting(config, key, default)
    validate_parameter(key, name, isinstance(name, str), "a string")
    return name


def _parse_layers(
    file_layers: list[ConfigLayer], command_line: ConfigArguments, sections: list[ConfigSection], threat_kind: str
) -> tuple[ConfigDict, list[ConfigLayer]]:
    """Return the complete config with values of the right types, and its layers, including the command line's."""
    parser = build_config_parser(sections)
    valid_keys = list(parser.get_defaults().keys())
    threat_classes = THREATS | {threat_kind: THREAT_REGISTRY.resolve_class(threat_kind)}
    try:
        layers = [*file_layers, command_line.parse_overrides(parser, valid_keys)]
        merged = merge_layers(layers, threat_classes)
        validate_keys(flatten_config(merged), valid_keys, " or ".join(layer.source for layer in file_layers))
        return to_config_dict(parser.parse_object(merged)), layers
    except ArgumentError as error:
        raise InputError(format_error(error)) from error


def add_missing_defaults(stored: ConfigDict) -> ConfigDict:
    """Return a run's config with the defaults of the keys that its release did not have. This imports nothing."""
    objective_name = str(get_setting(stored, "objective.name"))
    threat_kind = str(get_setting(stored, "threat.kind"))
    is_built_in_threat = threat_kind in THREATS
    defaults = _get_defaults(
        objective_name if objective_name in OBJECTIVES else None, threat_kind if is_built_in_threat else DEFAULT_THREAT
    )
    defaults = copy.deepcopy(defaults)
    if not is_built_in_threat:
        defaults["threat"] = {}
    return merge_recursively(defaults, make_import_paths_absolute(stored))


@cache
def _get_defaults(objective_name: str | None, threat_kind: str) -> ConfigDict:
    return to_config_dict(build_config_parser(list_sections(objective_name, threat_kind)).get_defaults())
