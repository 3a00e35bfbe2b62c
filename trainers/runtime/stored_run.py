"""What a job needs to know about the run that trained its weights, so that it reads data as that run did."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certlight.checkpoints import get_weights_path, load_checkpoint
from certlight.datamodules import DataModule, DataSettings
from certlight.datamodules.automatic_splits import DEFAULT_TEST_FRACTION
from certlight.datamodules.class_labels import match_class_names, name_integer_labels
from certlight.datamodules.read_options import ReadOptions
from certlight.datamodules.sources.resolve import PUBLISHED_SOURCES, find_source_path, is_external
from certlight.datamodules.splits import Splits
from certlight.errors import InputError, require
from certlight.networks import ModelConfig
from certlight.trainers.config.identity import ConfigDict
from certlight.trainers.runtime.run_directory import CONFIG, read_config
from certlight.trainers.runtime.training_record import TrainingRecord, read_training_record

# The keys that decide which samples of a source a run with `data.split_version` 1 trained on.
_FORMAT1_SPLIT_KEYS = ("test_fraction", "validation")


@dataclass
class StoredRun:
    """The run behind a checkpoint or an export.

    Attributes:
        config: Its settings, if its config.yaml is beside the weights.
        record: The samples that it trained on, if they are known.
        training_fingerprint: That of its training split, if it has no record and its checkpoint has one.
        may_share_source: Whether the job's source could hold its training samples, at paths that it did not use.
    """

    model_config: ModelConfig
    config: ConfigDict | None
    record: TrainingRecord | None
    training_fingerprint: str | None = None
    may_share_source: bool = False

    @classmethod
    def from_weights(cls, weights: Path, model_config: ModelConfig) -> "StoredRun":
        path = get_weights_path(weights)
        directory = path.parent
        config = read_config(directory) if (directory / CONFIG).is_file() else None
        record = read_training_record(weights)
        fingerprint = load_checkpoint(path).get("certlight", {}).get("data") if record is None else None
        return cls(model_config, config, record, fingerprint)

    def has_data_setting(self, key: str, value: Any) -> bool:
        """Return whether the run's config has `value` for `data.<key>`."""
        return self.config is not None and self.config.get("data", {}).get(key) == value


def apply_input_format(settings: DataSettings, model_config: ModelConfig) -> DataSettings:
    """Return `settings` with the network's image size, channels, sample rate and duration where they are unset."""
    sample_rate = model_config.sample_rate
    if sample_rate:
        require(
            settings.sample_rate in (None, sample_rate),
            f"data.sample_rate must be {sample_rate}, for which the weights were trained; got {settings.sample_rate}.",
        )
        seconds = settings.seconds or model_config.input_shape[-1] / sample_rate
        settings = dataclasses.replace(settings, sample_rate=sample_rate, seconds=seconds)
    if len(model_config.input_shape) == 3 and model_config.input_shape[0] in (1, 3):
        channels, *size = model_config.input_shape
        settings = dataclasses.replace(
            settings, channels=settings.channels or channels, image_size=settings.image_size or size
        )
    return settings


def resolve_split_settings(settings: DataSettings, run: StoredRun | None) -> dict[str, Any]:
    """Return the keys of `data` that keep the training samples of `run` out of the job's test split.

    A run with no record keeps its own split on its own source. For another source its record is rebuilt, and stored in
    `run`. If its source is gone or unknown, the job's may be that source at a new path.
    """
    if run is None or run.record is not None:
        return {"split_version": settings.split_version or 2}
    if run.config is None:
        return _resolve_unknown_source(settings, run, settings)
    run_settings = DataSettings(**run.config["data"])
    if _allows_run_split(settings, run_settings) and _is_same_source(settings, run_settings):
        return _get_format1_settings(run_settings)
    splits = _load_format1_splits(run_settings, run.model_config)
    if splits is not None:
        run.record = _build_record(splits)
    elif run_settings.source not in PUBLISHED_SOURCES and not is_external(run_settings.source, run_settings.root):
        return _resolve_unknown_source(settings, run, run_settings)
    return {"split_version": settings.split_version or 2}


def _resolve_unknown_source(settings: DataSettings, run: StoredRun, run_settings: DataSettings) -> dict[str, Any]:
    """Split the job's source as `run` would have, unless its classes show that the run was not trained on it."""
    if find_source_path(settings.source, settings.root) is None:
        return {"split_version": settings.split_version or 1}
    moved_settings = dataclasses.replace(run_settings, source=settings.source, root=settings.root)
    splits = _load_format1_splits(moved_settings, run.model_config)
    classes = run.model_config.classes
    if splits is None or not (match_class_names(splits, classes) or name_integer_labels(splits, classes)):
        run.may_share_source = settings.split_version is None
        return {"split_version": settings.split_version or 2}
    if run.training_fingerprint and splits.train and splits.train.matches_fingerprint(run.training_fingerprint):
        run.record = _build_record(splits)
    elif settings.split_version is None and "test_fraction" in splits.applied_keys:
        has_stated_split = run.config is None and settings.test_fraction is not None
        require(has_stated_split, describe_unverified_source(settings.source))
    if _allows_run_split(settings, run_settings):
        return _get_format1_settings(run_settings)
    splits_by_name = run.record is None and not settings.get_configured_layout_keys()
    return {"split_version": settings.split_version or (1 if splits_by_name else 2)}


def describe_unverified_source(source: str) -> str:
    """Return the error for a `source` with no test split, which weights without a record may have been trained on."""
    return (
        f"The weights have no record of their training samples, and {source} has no test split. If they were trained "
        "on it, give as data.source the directory that their run read, with data.split_version 1 and the run's "
        f"data.test_fraction (by default {DEFAULT_TEST_FRACTION}). If they were not, set data.split_version to 2."
    )


def _allows_run_split(settings: DataSettings, run_settings: DataSettings) -> bool:
    """Return whether the job's `settings` leave the split of a format 1 run with `run_settings` as it was."""
    has_same_keys = all(getattr(settings, key) in (None, getattr(run_settings, key)) for key in _FORMAT1_SPLIT_KEYS)
    return has_same_keys and settings.split_version != 2 and not settings.get_configured_layout_keys()


def _get_format1_settings(run_settings: DataSettings) -> dict[str, Any]:
    return {key: getattr(run_settings, key) for key in _FORMAT1_SPLIT_KEYS} | {"split_version": 1}


def _is_same_source(first: DataSettings, second: DataSettings) -> bool:
    paths = [find_source_path(settings.source, settings.root) for settings in (first, second)]
    if paths[0] is None or paths[1] is None:
        return first.source == second.source
    return paths[0].samefile(paths[1])


def _load_format1_splits(settings: DataSettings, model_config: ModelConfig) -> Splits | None:
    """Return the splits under `data.split_version` 1, if the source can be read without code or a download."""
    if settings.source != "embedded" and find_source_path(settings.source, settings.root) is None:
        return None
    settings = apply_input_format(settings, model_config)
    settings = dataclasses.replace(settings, split_version=1, classes=None, audio=bool(model_config.sample_rate))
    data = DataModule(settings, options=ReadOptions(drops_alpha=model_config.drops_alpha, has_network_classes=True))
    try:
        data.setup()
    except InputError:
        return None
    return data.splits


def _build_record(splits: Splits) -> TrainingRecord:
    return dataclasses.replace(TrainingRecord.from_splits(splits), label_values=None)
