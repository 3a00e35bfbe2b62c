"""Imports the objects that a config names, and none that only a stored file names."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from certlight.errors import InputError


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `package.module.Name` or `directory/file.py:Name`."""
    return ".py:" in name or ("." in name and all(part.isidentifier() for part in name.split(".")))


def import_object(name: str) -> Any:
    """Import the object at the import path `name`. As with `python -m`, the working directory is searched too."""
    try:
        if ".py:" in name:
            file_name, attribute = name.rsplit(":", 1)
            return getattr(_import_file(Path(file_name).expanduser().resolve()), attribute)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        module_name, attribute = name.rsplit(".", 1)
        return getattr(importlib.import_module(module_name), attribute)
    except (ImportError, AttributeError, OSError) as error:
        raise InputError(f"Cannot import '{name}': {error}.") from error


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, which certlight's optional dependency group `extra` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'This needs {module}, which comes with: pip install "certlight[{extra}]".') from error


def _import_file(path: Path) -> Any:
    """Import a Python file once, under its own name if that is unused, so that loader workers can unpickle classes."""
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def is_library_network(name: str) -> bool:
    """Return whether `name` is a network class or model builder of torch, torchvision, timm or certlight.

    Being inside those packages is not enough: `torch.load` and `torch.hub.load` run code that their arguments choose.
    """
    packages = ("torch.nn.", "torchvision.models.", "timm.models.", "certlight.networks.")
    if ":" in name or not is_import_path(name) or not name.startswith(packages) or "._" in name:
        return False
    from torch import nn
    from torchvision import models

    imported = import_object(name)
    if isinstance(imported, type):
        return issubclass(imported, nn.Module) and imported.__module__.startswith(packages)
    return any(imported is models.get_model_builder(model_name) for model_name in models.list_models())


def check_named_by_user(name: str, trusted_names: Collection[str], source: Path | str, hint: str) -> None:
    """Reject the import path `name` in the stored file `source`, unless it is among the user's `trusted_names`."""
    if name not in trusted_names:
        raise InputError(f"{source} asks to import '{name}', which would run its code. If you trust it, {hint}.")


def to_absolute_import_path(name: str) -> str:
    """Return `file.py:Name` with an absolute file path, and any other name unchanged."""
    if ".py:" not in name:
        return name
    file_name, _, attribute = name.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(file_name))}:{attribute}"


def strip_import_directory(name: str) -> str:
    """Return `file.py:Name` without the file's directory, and any other name unchanged."""
    return os.path.basename(name) if ".py:" in name else name


def is_same_import_path(first: str, second: str) -> bool:
    """Return whether two names refer to the same code. This imports nothing.

    A file that is missing is taken to have moved to the other path, if that exists and has the same file name.
    """
    if strip_import_directory(first) != strip_import_directory(second):
        return False
    if ".py:" not in first:
        return True
    paths = [to_absolute_import_path(name).rpartition(":")[0] for name in (first, second)]
    existing_count = sum(map(os.path.exists, paths))
    return os.path.samefile(*paths) if existing_count == 2 else existing_count == 1 or paths[0] == paths[1]
