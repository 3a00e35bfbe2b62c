"""Loads the data of a job as its network expects it, and checks it against the threats."""

import dataclasses
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certlight.classifier import validate_labels
from certlight.datamodules import DataModule, DataSettings, class_labels
from certlight.datamodules.datamodule import to_float_inputs
from certlight.datamodules.read_options import ReadOptions
from certlight.datamodules.sources.resolve import is_external
from certlight.datamodules.splits import Splits, TensorSplit
from certlight.datamodules.streaming import StreamedSplit
from certlight.errors import InputError, require
from certlight.networks import ModelConfig
from certlight.networks.preprocessing import ImageResize
from certlight.threats import Threat
from certlight.trainers.config.parser import Config
from certlight.trainers.runtime.stored_run import StoredRun, apply_input_format
from certlight.trainers.runtime.training_record import TrainingRecord


def update_data_settings(config: Config, values: dict[str, Any]) -> None:
    """Set keys of `data` that the job has resolved, so that its stored config has them too."""
    config.data = dataclasses.replace(config.data, **values)
    config.config_dict["data"] |= values


def build_data_module(
    config: Config,
    run: StoredRun | None,
    resumed: ModelConfig | None,
    image_resize: ImageResize | None,
    training: bool,
    needs_training_split: bool,
) -> DataModule:
    """Return the job's data module, which is not yet set up.

    Args:
        run: The run whose weights the job starts from or evaluates, if certlight trained them.
        resumed: The network of the checkpoint from which training resumes, if it does.
    """
    settings = config.data
    optional_keys = {"audio"} if config.threat.is_audio else set()
    settings = dataclasses.replace(settings, audio=settings.audio or config.threat.is_audio)
    if run is not None:
        settings = apply_input_format(settings, run.model_config)
        optional_keys |= {key for key, value in vars(settings).items() if value != getattr(config.data, key)}
    if run is not None and not training:
        optional_keys |= {key for key, value in vars(settings).items() if run.has_data_setting(key, value)}
        if _has_run_classes(settings, run) and not is_external(settings.source, settings.root):
            settings = dataclasses.replace(settings, classes=None)  # `match_run_classes` applies them
    if resumed is not None and settings.split_version == 1 and settings.source.lower().endswith(".npz"):
        has_other_names = isinstance(settings.classes, list) and settings.classes != resumed.classes
        if has_other_names:  # in format 1, the names in the file took precedence
            settings = dataclasses.replace(settings, classes=None)
    used_digests = None
    if not training and (settings.test_fraction is None or "test_fraction" in optional_keys):
        used_digests = _get_used_digests(run)
    if not training and run is None and settings.split_version == 1:
        settings = dataclasses.replace(settings, test_fraction=settings.test_fraction or 1.0)
    model_config = resumed or (None if run is None else run.model_config)
    options = ReadOptions(
        image_resize=image_resize,
        drops_alpha=model_config is not None and model_config.drops_alpha,
        used_digests=used_digests,
        needs_training_split=needs_training_split,
        has_network_classes=not training or resumed is not None,
        optional_keys=frozenset(optional_keys),
    )
    return DataModule(settings, config.seed, options=options)


def _has_run_classes(settings: DataSettings, run: StoredRun) -> bool:
    return settings.classes == run.model_config.classes or run.has_data_setting("classes", settings.classes)


def _get_used_digests(run: StoredRun | None) -> Tensor:
    if run is None or run.record is None:
        return torch.empty(0, dtype=torch.long)
    return run.record.get_used_digests("test")


def match_run_classes(data: DataModule, names: list[str], record: TrainingRecord | None, is_required: bool) -> None:
    """Make the labels of `data` index the classes `names` of a run.

    Args:
        is_required: If False, classes with other names stay as they are, and fine-tuning gives the logits new meanings.
    """
    splits = data.splits
    label_values = None if record is None else record.label_values
    if class_labels.match_class_names(splits, names):
        return
    if not is_required or (label_values is not None and class_labels.match_label_values(splits, names, label_values)):
        return
    if class_labels.name_integer_labels(splits, names):
        return
    data_names = _get_classes(splits)
    is_run_unnamed = names == [str(index) for index in range(len(names))]
    has_own_indices = splits.has_class_order and splits.label_values is None
    is_order_known = isinstance(data.settings.classes, list) or (is_run_unnamed and has_own_indices)
    unknown_names = [name for name in data_names if name not in names] or data_names
    require(
        is_order_known and len(data_names) == len(names),
        f"The run has the {len(names)} classes {class_labels.format_class_names(names)}, but {data.settings.source} "
        f"has {len(data_names)}, of which these are out of range or unknown: "
        f"{class_labels.format_class_names(unknown_names)}. If they are the same classes, list the data's names in "
        "data.classes, in the order of the run's.",
    )


def match_class_names(data: DataModule, classes: list[str]) -> list[str]:
    """Make the labels of `data` index `classes`, which has the name of every class of the data, and return them."""
    require(
        class_labels.match_class_names(data.splits, classes),
        f"The classes of {data.settings.source} are not among {class_labels.format_class_names(classes)}.",
    )
    return classes


def match_logit_count(data: DataModule, logit_count: int) -> list[str]:
    """Return the name of each of the network's `logit_count` classes, and make the labels of `data` index them."""
    splits = data.splits
    class_count = len(_get_classes(splits))
    if class_count == logit_count and data.settings.classes is None and splits.label_values != list(range(logit_count)):
        class_labels.validate_inferred_classes(splits, data.settings.source)
    if not class_labels.match_class_count(splits, logit_count):
        raise InputError(
            f"The network has {logit_count} classes but the data has {class_count} "
            f"({class_labels.format_class_names(_get_classes(splits))}), so labels would be out of range or "
            "mismatched. If the data only lacks some, list them all in data.classes, in the order of the logits."
        )
    return _get_classes(splits)


def _get_classes(splits: Splits) -> list[str]:
    assert splits.classes is not None
    return splits.classes


def validate_splits(data: DataModule, threat: Threat, class_count: int) -> None:
    """Check the inputs and labels of each split, or arrange for them to be checked as they are read."""
    for split in data.splits.get_present_splits().values():
        if len(split) == 0:
            continue
        validate_labels(split.y, len(split), class_count)
        if isinstance(split, TensorSplit) and split.x.is_floating_point():
            threat.check_inputs(split.x)
        if isinstance(split, StreamedSplit) and split.needs_validation:
            split.validate_batch = partial(_validate_batch, threat, class_count)


def _validate_batch(threat: Threat, class_count: int, x: Tensor, y: Tensor) -> None:
    threat.check_inputs(to_float_inputs(x))
    validate_labels(y, len(x), class_count)


def validate_pixel_range(threat: Threat, source: str) -> None:
    """Reject a valid range that 8-bit pixels, which are divided by 255, cannot have."""
    lower, upper = threat.valid_range
    require(
        lower in (0, -math.inf) and upper in (1, math.inf),
        f"threat.valid_range must be [0, 1], because the 8-bit pixels of {source} are divided by 255; got "
        f"[{lower:g}, {upper:g}]. Give the radius in those units, as in 8/255, and normalize with network.mean and "
        "network.std.",
    )
