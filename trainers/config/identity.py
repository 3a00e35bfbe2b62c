"""Separates the settings that define an experiment from runtime settings, which only say where and how it runs."""

from collections.abc import Mapping
from typing import Any

from certlight.utils.importing import is_same_import_path

ConfigDict = dict[str, Any]

_RUNTIME_SECTIONS = ("memory", "wandb")
_RUNTIME_KEYS = {
    "out",
    "data.root",
    "data.split_version",
    "data.workers",
    "trainer.accelerator",
    "trainer.benchmark",
    "trainer.checkpoint_seconds",
    "trainer.compile",
    "trainer.cuda_graphs",
    "trainer.detect_anomaly",
    "trainer.deterministic",
    "trainer.devices",
    "trainer.enable_autolog_hparams",
    "trainer.enable_model_summary",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.logger",
    "trainer.num_nodes",
    "trainer.num_sanity_val_steps",
    "trainer.profiler",
    "trainer.strategy",
    "trainer.suggest_integrations",
}


def flatten_config(nested: Mapping[str, Any], prefix: str = "") -> ConfigDict:
    """Return `{"threat.eps": 0.1}` for `{"threat": {"eps": 0.1}}`.

    An empty section is dropped. An empty mapping inside a section is kept as a value.
    """
    flat: ConfigDict = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and (value or not prefix):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_runtime_setting(key: str) -> bool:
    """Return whether the dotted `key` may change when a run is resumed."""
    return key in _RUNTIME_KEYS or key.partition(".")[0] in _RUNTIME_SECTIONS


def get_experiment_settings(config: Mapping[str, Any]) -> ConfigDict:
    """Return the flattened `config` without its runtime settings."""
    return {key: value for key, value in flatten_config(config).items() if not is_runtime_setting(key)}


def diff_configs(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values differ in two flattened configs. Two paths of one `file.py:Class` are equal."""
    return [key for key in {**first, **second} if not _is_same_value(first.get(key), second.get(key))]


def _is_same_value(first: Any, second: Any) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return is_same_import_path(first, second)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same_value, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and not diff_configs(first, second)
    return bool(first == second)


def get_inherited_settings(stored: ConfigDict) -> ConfigDict:
    """Return what an evaluation inherits from its run: the experiment without callbacks, and `data.root`."""

    def is_inherited(key: str) -> bool:
        return key == "data.root" or not (is_runtime_setting(key) or key == "trainer.callbacks")

    inherited: ConfigDict = {}
    for section, contents in stored.items():
        if not is_inherited(str(section)):
            continue
        if isinstance(contents, dict):
            inherited[section] = {key: value for key, value in contents.items() if is_inherited(f"{section}.{key}")}
        else:
            inherited[section] = contents
    return inherited
