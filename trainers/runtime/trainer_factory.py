"""Builds the Lightning Trainer that a config describes, with the user's callbacks and loggers."""

import inspect
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import callbacks as pl_callbacks
from pytorch_lightning.loggers import CSVLogger, Logger

from certlight.errors import InputError
from certlight.trainers.callbacks.checkpointing import AtomicCheckpointIO
from certlight.trainers.config.parser import Config
from certlight.utils.importing import import_object
from certlight.utils.validation import validate_integer, validate_parameter

# Keys of `trainer` that are not passed to Lightning as they are.
_CERTLIGHT_KEYS = ("compile", "cuda_graphs", "checkpoint_seconds", "logger")
_LIGHTNING_LOGGER_NAMES = (
    "pytorch_lightning",
    "lightning_fabric",
    "pytorch_lightning.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
)
_IGNORED_WARNINGS = (
    ".*does not have many workers.*",
    ".*your dataloader is not resumable.*",
    ".*LeafSpec.*",
    ".*The `srun` command is available.*",
    ".*grad strides do not match bucket view strides.*",
)
# Lightning rejects these callbacks in a Trainer that has no logger.
_LOGGING_CALLBACKS = (pl_callbacks.LearningRateMonitor, pl_callbacks.DeviceStatsMonitor)


def build_trainer(config: Config) -> pl.Trainer:
    """Return a Trainer with the user's settings and callbacks, and check the entries of `trainer.logger`.

    The loggers are added by `set_output_directory`, and certlight's callbacks by `fit`, once the run directory exists.
    """
    _silence_lightning()
    section = config.config_dict["trainer"]
    settings = {key: value for key, value in section.items() if key not in _CERTLIGHT_KEYS}
    _validate_settings(settings)
    for entry in section.get("logger", []):
        _validate_logger_entry(entry)
    callbacks = [_build_callback(entry) for entry in settings["callbacks"]]
    settings |= {
        "callbacks": callbacks,
        "plugins": [AtomicCheckpointIO()],
        "max_epochs": settings["max_epochs"] or -1,
        "logger": False,
        # Lightning rejects a callback of either type unless its flag is set, and adds a default one if there is none.
        "enable_checkpointing": any(isinstance(callback, pl_callbacks.Checkpoint) for callback in callbacks),
        "enable_progress_bar": any(isinstance(callback, pl_callbacks.ProgressBar) for callback in callbacks),
        "use_distributed_sampler": False,
        "inference_mode": False,
    }
    if settings["accelerator"] == "auto" and not torch.cuda.is_available():
        settings["accelerator"] = "cpu"  # mps has not been tested, so it must be selected explicitly
    try:
        return pl.Trainer(**settings)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError) as error:
        raise InputError(f"Invalid trainer settings: {error}") from error


def set_output_directory(trainer: pl.Trainer, config: Config, run_directory: Path) -> None:
    """Add the loggers of `trainer.logger`. They and any `ModelCheckpoint` write under `run_directory` by default."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    loggers = [_build_logger(entry, run_directory) for entry in config.config_dict["trainer"].get("logger", [])]
    if not loggers and any(isinstance(callback, _LOGGING_CALLBACKS) for callback in callbacks):
        loggers = [CSVLogger(run_directory)]
    trainer.loggers = loggers
    for callback in callbacks:
        if isinstance(callback, pl_callbacks.ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(run_directory.resolve() / "checkpoints")


def _silence_lightning() -> None:
    for name in _LIGHTNING_LOGGER_NAMES:
        logging.getLogger(name).setLevel(logging.WARNING)
    for pattern in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", f"(?i){pattern}")


def _validate_settings(settings: Mapping[str, Any]) -> None:
    precision = str(settings["precision"])
    keeps_float32_inputs = precision not in ("16-true", "bf16-true")
    constraint = "a -mixed, 32-bit or 64-bit precision, because 16-bit inputs round perturbations away"
    validate_parameter("trainer.precision", precision, keeps_float32_inputs, constraint)
    validate_integer("trainer.check_val_every_n_epoch", settings["check_val_every_n_epoch"])
    interval = settings["val_check_interval"]
    is_duration = isinstance(interval, str | dict)
    validate_parameter("trainer.val_check_interval", interval, not is_duration, "a batch count or an epoch fraction")
    max_epochs = settings["max_epochs"]
    has_limit = (max_epochs or -1) > 0 or settings["max_steps"] > 0
    validate_parameter("trainer.max_epochs", max_epochs, has_limit, "> 0 unless trainer.max_steps is > 0")
    validate_integer("trainer.accumulate_grad_batches", settings["accumulate_grad_batches"])


def _resolve_entry[T](key: str, entry: Mapping[str, Any], base_class: type[T]) -> tuple[type[T], dict[str, Any]]:
    """Return the class and the constructor arguments of one `entry` of the config list `key`."""
    arguments = entry.get("init_args", {})
    has_valid_keys = "class_path" in entry and entry.keys() <= {"class_path", "init_args"}
    is_valid = has_valid_keys and isinstance(arguments, dict)
    validate_parameter(f"Each entry of {key}", entry, is_valid, "{class_path: ..., init_args: {...}}")
    class_path = entry["class_path"]
    if str(class_path).startswith("lightning."):
        raise InputError(
            f"{key} names {class_path}, but the classes of the package `lightning` do not work in a "
            "`pytorch_lightning` Trainer. Write pytorch_lightning in place of lightning.pytorch."
        )
    cls = import_object(class_path)
    is_subclass = isinstance(cls, type) and issubclass(cls, base_class)
    constraint = f"a subclass of pytorch_lightning's {base_class.__name__}"
    validate_parameter(f"Each class_path of {key}", class_path, is_subclass, constraint)
    return cls, dict(arguments)


def _build_callback(entry: Mapping[str, Any]) -> pl.Callback:
    cls, arguments = _resolve_entry("trainer.callbacks", entry, pl.Callback)
    try:
        return cls(**arguments)
    except (TypeError, ValueError, ImportError, MisconfigurationException) as error:
        raise InputError(f"Cannot build the callback {entry['class_path']}: {error}") from error


def _validate_logger_entry(entry: Mapping[str, Any]) -> None:
    """Check `entry` without calling the constructor, which may already create files."""
    cls, arguments = _resolve_entry("trainer.logger", entry, Logger)  # type: ignore[type-abstract]
    try:
        inspect.signature(cls).bind_partial(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot build the logger {entry['class_path']}: {error}") from error


def _build_logger(entry: Mapping[str, Any], run_directory: Path) -> Logger:
    cls, arguments = _resolve_entry("trainer.logger", entry, Logger)  # type: ignore[type-abstract]
    if "save_dir" in inspect.signature(cls).parameters:
        arguments.setdefault("save_dir", str(run_directory))
    try:
        return cls(**arguments)
    except (TypeError, ValueError, ImportError, MisconfigurationException) as error:
        raise InputError(f"Cannot build the logger {entry['class_path']}: {' '.join(str(error).split())}") from error
