"""Rejects a config that would import code which only a stored run names."""

import json
import shlex
from collections.abc import Sequence

from certlight.datamodules import DataSettings
from certlight.datamodules.sources.resolve import is_external
from certlight.networks.model_config import runs_foreign_code
from certlight.trainers.config.class_references import ClassReference, find_class_references, get_setting
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.config.layers import ConfigLayer
from certlight.utils.importing import check_named_by_user, is_import_path, to_absolute_import_path


def validate_imports(config: ConfigDict, layers: Sequence[ConfigLayer], imports_objective: bool) -> None:
    """Raise `InputError` if running `config` would import a class that no trusted layer names.

    Args:
        config: The merged `layers`, which need not be complete or valid.
        imports_objective: False for an evaluation, which never needs the objective's code.
    """
    trusted_names = {
        reference.name for layer in layers if layer.is_trusted for reference in find_class_references(layer.settings)
    }
    untrusted_references = [
        reference
        for reference in find_class_references(config)
        if (imports_objective or reference.key != "objective.name")
        and to_absolute_import_path(reference.name) not in trusted_names
        and _requires_import(reference, config)
    ]
    if not untrusted_references:
        return
    keys = dict.fromkeys(reference.key for reference in untrusted_references)
    arguments = " ".join(_format_argument(config, key) for key in keys)
    source = next((layer.source for layer in layers if not layer.is_trusted), "The config")
    check_named_by_user(untrusted_references[0].name, (), source, f"add {arguments}")


def _requires_import(reference: ClassReference, config: ConfigDict) -> bool:
    if reference.key == "network.name":
        return runs_foreign_code(reference.name)
    if reference.key == "data.source":
        return is_external(reference.name, str(get_setting(config, "data.root", DataSettings.root)))
    if reference.key in ("trainer.callbacks", "trainer.logger"):
        return True  # these have no built-in names
    return is_import_path(reference.name)


def _format_argument(config: ConfigDict, key: str) -> str:
    value = get_setting(config, key)
    return f"--{key} {shlex.quote(value if isinstance(value, str) else json.dumps(value, default=str))}"
