"""Turns the listing of a directory into splits, for images and audio clips alike."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from certlight.datamodules.automatic_splits import DEFAULT_TEST_FRACTION
from certlight.datamodules.class_labels import parse_integers, sort_class_names
from certlight.datamodules.digests import hash_files
from certlight.datamodules.settings import LAYOUT_KEYS, DataSettings
from certlight.datamodules.sources.directory_layouts import list_directory
from certlight.datamodules.sources.format1_layouts import list_format1_directory
from certlight.datamodules.sources.listing import UNSPLIT, Entry, FileKind, Listing
from certlight.datamodules.splits import Split, Splits
from certlight.randomness import derive_seed

# Builds a split from the names, labels and digests of its files.
SplitBuilder = Callable[[list[str], Tensor, Tensor], Split]
_SPLIT_NAMES = {UNSPLIT: "train", "train": "train", "val": "validation", "test": "test"}


def list_files(root: Path, settings: DataSettings, kind: FileKind) -> Listing:
    """Return the listing of `root` under the rules of `settings.split_version`."""
    return list_format1_directory(root, kind) if settings.split_version == 1 else list_directory(root, settings, kind)


def order_files(root: Path, entries: Sequence[Entry], by_name: bool) -> tuple[list[Entry], Tensor]:
    """Return `entries` in a fixed shuffle, with the digests of their files.

    Args:
        by_name: Whether the shuffle depends on the files' names, as in format 1, and not on their content.
    """
    digests = hash_files(root, [entry.name for entry in entries])
    keys = [_hash_name(entry.name) for entry in entries] if by_name else digests.tolist()
    # Two stable sorts, because a tuple for each file would keep the garbage collector busy.
    order = sorted(range(len(entries)), key=lambda index: entries[index].name)
    order.sort(key=keys.__getitem__)
    return [entries[index] for index in order], digests[order]


def build_file_splits(
    listing: Listing, entries: list[Entry], digests: Tensor, settings: DataSettings, build_split: SplitBuilder
) -> Splits:
    """Return the splits of `entries`, which are some or all of the files of `listing` and have the given `digests`."""
    classes, label_values, class_indices = _index_classes(listing)
    splits = Splits(None, None, None, classes, label_values, has_class_order=bool(listing.class_order))
    splits.origins = {_SPLIT_NAMES[split]: origin for split, origin in listing.origins.items()}
    splits.label_origin = listing.label_origin
    splits.skipped = listing.skipped
    splits.applied_keys = set(LAYOUT_KEYS)
    split_names = [_SPLIT_NAMES[entry.split] for entry in entries]
    if settings.split_version == 1 and set(split_names) == {"train"}:
        test_fraction = settings.test_fraction or DEFAULT_TEST_FRACTION
        split_names = ["test" if _hash_name(entry.name) < test_fraction else "train" for entry in entries]
        splits.origins["test"] = f"{splits.origins['train']}, chosen by name with data.test_fraction {test_fraction:g}"
        splits.applied_keys.add("test_fraction")
    for split_name in dict.fromkeys(split_names):
        indices = [index for index, name in enumerate(split_names) if name == split_name]
        y = torch.tensor([class_indices[entries[index].label] for index in indices])
        setattr(splits, split_name, build_split([entries[index].name for index in indices], y, digests[indices]))
    return splits


def _hash_name(name: str) -> float:
    """Return a number in [0, 1) that depends on the file's path within the root."""
    return derive_seed(os.path.splitext(name)[0].lower()) / 2**63


def _index_classes(listing: Listing) -> tuple[list[str], list[int] | None, dict[str, int]]:
    """Return the class names, their integer values if they are integers, and the class index of each label."""
    entries = listing.entries
    labels = listing.class_order or sort_class_names({entry.label for entry in entries})
    values = parse_integers(labels)
    if values is not None and all(entry.from_table for entry in entries):  # 3 and 3.0 are one class
        value_indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
        class_indices = {label: value_indices[value] for label, value in zip(labels, values, strict=True)}
        return [str(value) for value in value_indices], list(value_indices), class_indices
    is_numbered = values is not None and len(set(values)) == len(values)
    return labels, values if is_numbered else None, {label: index for index, label in enumerate(labels)}
