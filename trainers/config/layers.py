"""Reads the layers of a config, such as a run's stored config and the --config files, and merges them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from certlight.errors import require
from certlight.threats import THREATS, Threat
from certlight.trainers.config.identity import ConfigDict, flatten_config
from certlight.trainers.config.paths import make_import_paths_absolute
from certlight.trainers.config.recipes import find_config
from certlight.trainers.config.yaml_io import MAX_DEPTH, read_yaml
from certlight.utils.importing import strip_import_directory

_MAX_KEYS = 10_000
_GENERATED_HEADER = b"# Written by certlight"
_SECTIONS = ("data", "network", "threat", "objective", "optimizer", "evaluation", "trainer", "wandb", "memory")
_RUN_FILE_NAMES = ("last.ckpt", "best.ckpt", "results.json", ".lock")
# For each key that selects a class, the keys of its section that configure that class. None stands for all of them.
_DEPENDENT_KEYS = {
    ("objective", "name"): None,
    ("threat", "kind"): None,
    ("network", "name"): ("args",),
    ("network", "defense"): ("defense_args",),
    ("data", "source"): ("args",),
}


@dataclass
class ConfigLayer:
    """The settings of one file, or of the command line.

    Attributes:
        source: The file's path, or a description, for error messages.
        is_trusted: Whether the user wrote it, so that the classes which it names may be imported.
        is_format1: Whether it is a run's config from before `data.split_version` existed.
    """

    source: str
    settings: ConfigDict
    is_trusted: bool
    is_format1: bool = False

    @classmethod
    def from_contents(cls, source: str, contents: Mapping[str, Any], is_trusted: bool) -> "ConfigLayer":
        """Return the layer with dotted keys moved into their sections, and with absolute `file.py:Class` names."""
        return cls(source, make_import_paths_absolute(_nest_keys(contents, source)), is_trusted)


def read_layer(name: str) -> ConfigLayer:
    """Read the file or recipe `name`. The config.yaml of a run is not trusted, since the run may be anyone's."""
    path = find_config(name)
    is_in_run = path.name == "config.yaml" and any(path.with_name(name).exists() for name in _RUN_FILE_NAMES)
    layer = ConfigLayer.from_contents(str(path), read_yaml(path), is_trusted=not is_in_run)
    is_generated = path.read_bytes().startswith(_GENERATED_HEADER)
    layer.is_format1 = is_generated and "split_version" not in layer.settings.get("data", {})
    return layer


def merge_layers(layers: Iterable[ConfigLayer], threat_classes: Mapping[str, type[Threat]] = THREATS) -> ConfigDict:
    """Return the settings of `layers`, of which later ones take precedence.

    Args:
        threat_classes: The threats that are already imported, by kind.
    """
    merged: ConfigDict = {}
    for layer in layers:
        merged = _drop_dependent_keys(merged, layer.settings)
        threat_class = threat_classes.get(str(layer.settings.get("threat", {}).get("kind")))
        has_no_eps = threat_class is not None and "eps" not in {field.name for field in fields(threat_class)}
        if has_no_eps and "kind" not in merged.get("threat", {}):
            # An `eps` without a kind is the radius of the default threat.
            merged["threat"] = {key: value for key, value in merged.get("threat", {}).items() if key != "eps"}
        merged = merge_recursively(merged, layer.settings)
    return merged


def merge_recursively(base: ConfigDict, update: ConfigDict) -> ConfigDict:
    """Return `base` updated with `update`, at every level of nesting. Neither argument is modified."""
    merged = dict(base)
    for key, value in update.items():
        are_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_recursively(base[key], value) if are_mappings else value
    return merged


def unflatten_key(key: str, value: Any) -> ConfigDict:
    """Return `{"threat": {"eps": 0.1}}` for the key `threat.eps` and the value 0.1."""
    require(key.count(".") < MAX_DEPTH, f"The key {key[:60]}... is nested more than {MAX_DEPTH} levels deep.")
    outer_key, separator, inner_key = key.partition(".")
    return {outer_key: unflatten_key(inner_key, value) if separator else value}


def _drop_dependent_keys(base: ConfigDict, update: ConfigDict) -> ConfigDict:
    """Return `base` without the settings of each class that `update` replaces. A class's file may have moved."""
    base = dict(base)
    for (section, selector), dependent_keys in _DEPENDENT_KEYS.items():
        old_section = base.get(section, {})
        old_name = old_section.get(selector)
        new_name = update.get(section, {}).get(selector, old_name)
        if old_name is None or strip_import_directory(str(old_name)) == strip_import_directory(str(new_name)):
            continue
        dropped_keys = old_section if dependent_keys is None else dependent_keys
        base[section] = {key: value for key, value in old_section.items() if key not in dropped_keys}
    return base


def _nest_keys(contents: Mapping[str, Any], source: str) -> ConfigDict:
    """Return `contents` with keys such as `threat.eps` moved into their sections, and without empty sections."""
    entries: list[tuple[str, Any]] = []
    for key, value in contents.items():
        if key not in _SECTIONS:
            entries.append((str(key), value))
            continue
        hint = " To turn it off, write `wandb: {mode: disabled}`." if key == "wandb" else ""
        require(
            isinstance(value, dict | None),
            f"In {source}: the section '{key}' must hold `key: value` lines; got a {type(value).__name__}.{hint}",
        )
        entries += [(f"{key}.{name}", inner_value) for name, inner_value in (value or {}).items()]
    require(len(entries) <= _MAX_KEYS, f"{source} has over {_MAX_KEYS:,} keys, so it is not a config.")

    nested: ConfigDict = {}
    flat_keys: set[str] = set()
    for key, value in entries:
        addition = unflatten_key(key, value)
        repeated_keys = flat_keys.intersection(flatten_config(addition))
        require(not repeated_keys, f"In {source}: {min(repeated_keys, default='')} is given twice.")
        flat_keys.update(flatten_config(addition))
        nested = merge_recursively(nested, addition)
    return nested
