"""Completes the splits that a source defines: its classes, the splits that it lacks, and the checks of its settings."""

from collections.abc import Collection

from certlight.datamodules.automatic_splits import (
    add_test_split,
    add_validation_split,
    interleave_split_classes,
    remove_leaked_samples,
)
from certlight.datamodules.class_labels import apply_configured_classes, index_labels, validate_inferred_classes
from certlight.datamodules.read_options import ReadOptions
from certlight.datamodules.settings import LAYOUT_KEYS, DataSettings
from certlight.datamodules.sources.resolve import PUBLISHED_SOURCES
from certlight.datamodules.splits import Splits, TensorSplit
from certlight.errors import InputError

# The keys of `data` that only some sources use, and which sources those are.
_SOURCE_SPECIFIC_KEYS = {
    "test_fraction": "a source with no test split",
    "validation": "a source with training samples and no validation split",
    "image_size": "a directory of images; network.resize resizes any images",
    "channels": "a directory of images",
    "args": "your own LightningDataModule or Dataset, and fsdd",
    "audio": "a directory",
    "seconds": "a directory of audio clips",
    "sample_rate": "audio",
    **dict.fromkeys(LAYOUT_KEYS, "a directory"),
}


def complete_splits(splits: Splits, settings: DataSettings, options: ReadOptions) -> None:
    """Index the classes of `splits`, and derive its test and validation splits where the source has none."""
    index_labels(splits, settings.source)
    is_format1 = settings.split_version == 1
    if settings.classes is not None:
        apply_configured_classes(splits, settings.classes, settings.source)
    elif not options.has_network_classes:
        validate_inferred_classes(splits, settings.source)
    is_published = settings.source in PUBLISHED_SOURCES
    add_test_split(splits, settings, options.used_digests)
    if not is_format1 and not settings.allow_overlap:
        remove_leaked_samples(splits)
    add_validation_split(splits, settings, is_published)
    if not (is_format1 or is_published) and splits.test is not None and splits.test.names is not None:
        interleave_split_classes(splits)
    if not is_format1:
        _validate_keys_apply(splits, settings, options.optional_keys)


def _validate_keys_apply(splits: Splits, settings: DataSettings, optional_keys: Collection[str]) -> None:
    """Reject a key that is set although it has no effect on this source."""
    defaults = DataSettings()
    applied_keys = {*splits.applied_keys, *optional_keys, *_find_satisfied_keys(splits, settings)}
    for key, applicability in _SOURCE_SPECIFIC_KEYS.items():
        value = getattr(settings, key)
        if key not in applied_keys and value != getattr(defaults, key):
            raise InputError(
                f"data.{key} is {value}, but has no effect on {settings.source}: it applies to {applicability}. "
                f"Remove it, or give --data.{key} {'null' if getattr(defaults, key) is None else 'its default'}."
            )


def _find_satisfied_keys(splits: Splits, settings: DataSettings) -> set[str]:
    """Return the keys that describe the samples as they are, and so need no effect."""
    split = next(iter(splits.get_present_splits().values()))
    satisfied_keys = set()
    if split.names is None or splits.sample_rate:  # arrays may hold clips, whose rate only the config knows
        satisfied_keys.add("sample_rate")
    if isinstance(split, TensorSplit) and split.x.dim() == 4:
        channels, height, width = split.x.shape[1:]
        satisfied_keys.discard("sample_rate")
        if settings.channels == channels:
            satisfied_keys.add("channels")
        if settings.image_size == [height, width] or settings.image_size == height == width:
            satisfied_keys.add("image_size")
    return satisfied_keys
