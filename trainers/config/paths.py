"""Makes the paths in a config absolute, so that a stored config means the same in any working directory."""

import copy
from pathlib import Path

from certlight.datamodules.sources.resolve import find_source_path
from certlight.networks import ARCHITECTURES
from certlight.trainers.config.class_references import find_class_references
from certlight.trainers.config.identity import ConfigDict
from certlight.utils.importing import to_absolute_import_path

_PATH_KEYS = (("data", "root"), ("network", "weights"), ("evaluation", "examples"), ("evaluation", "earlier"))


def make_import_paths_absolute(config: ConfigDict) -> ConfigDict:
    """Return a copy of `config`, which may be incomplete, with an absolute path in each `file.py:Class`."""
    config = copy.deepcopy(config)
    for reference in find_class_references(config):
        reference.container[reference.item] = to_absolute_import_path(reference.name)
    return config


def make_paths_absolute(config: ConfigDict) -> ConfigDict:
    """Return a copy of the complete `config` with absolute paths. A source under `data.root` stays relative to it."""
    config = make_import_paths_absolute(config)
    data = config["data"]
    if find_source_path(data["source"], data["root"]) == Path(data["source"]).expanduser():
        data["source"] = _resolve_path(data["source"])
    for section, key in _PATH_KEYS:
        if config[section][key] is not None:
            config[section][key] = _resolve_path(config[section][key])
    for section in ("objective", "evaluation"):
        if isinstance(config[section].get("sources"), list):
            config[section]["sources"] = [_resolve_source_model(name) for name in config[section]["sources"]]
    return config


def _resolve_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _resolve_source_model(name: object) -> object:
    """Return the absolute path of a run, or `name` itself if that names a network."""
    is_path = isinstance(name, str) and name not in ARCHITECTURES and Path(name).expanduser().exists()
    return _resolve_path(str(name)) if is_path else name
