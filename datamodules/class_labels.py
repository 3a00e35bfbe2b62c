"""Gives the labels of a source their class indices: in the source's own order, a config's, or a network's."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from certlight.datamodules.settings import MAX_CLASSES
from certlight.datamodules.splits import Splits
from certlight.errors import InputError, require

# Spreadsheets and data frames write the label 3 as 3.0 or 3,0.
_INTEGER = re.compile(r"([-+]?\d{1,15})([.,]0{1,2})?")
_LISTED_NAME_COUNT = 10


def parse_integers(names: Collection[str]) -> list[int] | None:
    """Return the integer that each of `names` spells, or None if any of them spells none."""
    matches = [_INTEGER.fullmatch(name) for name in names]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def sort_class_names(names: Collection[str]) -> list[str]:
    """Return `names` in numeric order if they are all integers, and otherwise in the order of their code points."""
    values = parse_integers(names)
    return sorted(names) if values is None else [name for _, name in sorted(zip(values, names, strict=True))]


def format_class_names(names: Sequence[str]) -> str:
    """Return the first few of `names` as a comma-separated list."""
    return ", ".join(names[:_LISTED_NAME_COUNT]) + (", ..." if len(names) > _LISTED_NAME_COUNT else "")


def index_labels(splits: Splits, source: str) -> None:
    """Make one class of each integer label if the source has no class names, and otherwise check the labels' range."""
    labels = {name: split.y for name, split in splits.get_present_splits().items()}
    values = torch.cat(list(labels.values())).unique().tolist()
    if splits.classes is None:
        splits.classes = [str(value) for value in values]
        splits.label_values = values
        _convert_labels(splits, values, range(len(values)))
    elif not 0 <= values[0] <= values[-1] < len(splits.classes):
        class_count = len(splits.classes)
        require(
            values == list(range(1, class_count + 1)),
            f"{source}: the label {values[0] if values[0] < 0 else values[-1]} is out of range; its {class_count} "
            f"classes are 0 to {class_count - 1}.",
        )
        _convert_labels(splits, values, range(class_count))
    require(
        len(splits.classes) <= MAX_CLASSES,
        f"{source} has {len(splits.classes):,} classes, and the limit is {MAX_CLASSES:,}.",
    )


def validate_inferred_classes(splits: Splits, source: str) -> None:
    """Reject classes that are more likely to be mistakes, for a job in which nothing but the data defines them."""
    assert splits.classes is not None
    name_counts = Counter(name.lower() for name in splits.classes)
    similar_names = [name for name in splits.classes if name_counts[name.lower()] > 1]
    require(
        not similar_names or splits.has_class_order,
        f"{source}: the classes {similar_names[:2]} differ only in case. List both in data.classes if that is meant, "
        "or one spelling of each class to merge them.",
    )
    _reject_renamed_classes(splits, source)
    values = splits.label_values
    if values is None:
        return
    hint = "Correct the labels, or set data.classes to the number of classes or to the list of labels."
    if values[0] < 0 and values not in ([-1, 1], [-1, 0, 1]):
        raise InputError(f"{source}: the label {values[0]} is out of range, and may mark unlabeled samples. {hint}")
    if not splits.has_class_order:
        return
    if values[0] == 0 and values[-1] >= len(values):
        absent_value = next(index for index, value in enumerate(values) if index != value)
        raise InputError(
            f"{source}: labels run from 0 to {values[-1]}, yet none is {absent_value}, so some may be out of range. "
            f"{hint}"
        )
    if splits.train is not None and splits.test is not None:
        absent_indices = sorted(set(range(len(values))) - set(splits.train.y.unique().tolist()))
        if absent_indices:
            raise InputError(
                f"{source}: the label {values[absent_indices[0]]} is out of range: no training sample has it. {hint}"
            )


def _reject_renamed_classes(splits: Splits, source: str) -> None:
    """Raise if a split lacks a training class and has another, as when one of them is misspelled or a placeholder."""
    assert splits.classes is not None
    if splits.train is None or splits.has_class_order:
        return
    training_indices = set(splits.train.y.unique().tolist())
    for name, split in splits.get_present_splits().items():
        indices = set(split.y.unique().tolist())
        new_names = [splits.classes[index] for index in sorted(indices - training_indices)]
        absent_names = [splits.classes[index] for index in sorted(training_indices - indices)]
        if new_names and absent_names:
            raise InputError(
                f"{source}: the {name} split has the classes {format_class_names(new_names)}, which the training "
                f"split lacks, and lacks its classes {format_class_names(absent_names)}. Give each class one name, "
                "or list them all in data.classes if they are different classes."
            )


def match_class_names(splits: Splits, target_names: Sequence[str]) -> bool:
    """Renumber the classes as in `target_names`, and return True, if that has the name of each class with samples."""
    assert splits.classes is not None
    present_indices = _find_present_classes(splits)
    names = [splits.classes[index] for index in present_indices]
    if splits.classes == list(target_names):  # also if two classes share a name, as two of ImageNet's do
        return True
    spellings: list[tuple[Sequence[object] | None, Sequence[object] | None]] = [
        (names, target_names),
        ([name.casefold() for name in names], [name.casefold() for name in target_names]),
        (parse_integers(names), parse_integers(target_names)),
    ]
    for keys, target_keys in spellings:
        target_indices = {key: index for index, key in enumerate(target_keys or ())}
        if keys is not None and len(target_indices) == len(target_names) and target_indices.keys() >= set(keys):
            _reorder_classes(splits, target_names, present_indices, [target_indices[key] for key in keys])
            return True
    return False


def match_label_values(splits: Splits, target_names: Sequence[str], target_values: Sequence[int]) -> bool:
    """Renumber the classes, and return True, if their integer labels are among the classes' `target_values`."""
    values = splits.label_values
    target_indices = {value: index for index, value in enumerate(target_values)}
    if values is None or not target_indices.keys() >= set(values):
        return False
    _reorder_classes(splits, target_names, range(len(values)), [target_indices[value] for value in values])
    splits.label_values = list(target_values)
    return True


def name_integer_labels(splits: Splits, target_names: Sequence[str]) -> bool:
    """Read integer labels as indices into `target_names`, or as ranks if there is one for each; return if they fit."""
    values = splits.label_values
    if values is None or parse_integers(target_names) is not None:
        return False
    target_values = values if len(values) == len(target_names) else range(len(target_names))
    return match_label_values(splits, target_names, target_values)


def match_class_count(splits: Splits, class_count: int) -> bool:
    """Return whether the source has `class_count` classes, if need be with integer labels read as indices."""
    assert splits.classes is not None
    if len(splits.classes) == class_count:
        return True
    return match_label_values(splits, [str(index) for index in range(class_count)], range(class_count))


def apply_configured_classes(splits: Splits, classes: int | list[str], source: str) -> None:
    """Renumber the classes as `data.classes` does, given its value `classes`."""
    assert splits.classes is not None
    if isinstance(classes, int):
        is_matched = match_class_count(splits, classes)
    else:
        is_matched = match_class_names(splits, classes) or name_integer_labels(splits, classes)
    if not is_matched:
        expected = f"{classes} classes" if isinstance(classes, int) else format_class_names(classes)
        unknown_names = [name for name in splits.classes if isinstance(classes, int) or name not in classes]
        raise InputError(
            f"data.classes gives {expected}, but {source} has {len(splits.classes)} classes, with the labels "
            f"{format_class_names(unknown_names)}. A label is out of range, or not among the classes."
        )


def _find_present_classes(splits: Splits) -> list[int]:
    return torch.cat([split.y for split in splits.get_present_splits().values()]).unique().tolist()


def _reorder_classes(
    splits: Splits, target_names: Sequence[str], indices: Sequence[int], target_indices: Sequence[int]
) -> None:
    """Move the class at each of the ascending `indices` to the corresponding one of `target_indices`."""
    _convert_labels(splits, indices, target_indices)
    splits.classes = list(target_names)
    splits.label_values = None if splits.label_values is None else parse_integers(target_names)


def _convert_labels(splits: Splits, values: Sequence[int], targets: Sequence[int]) -> None:
    if list(values) != list(targets):
        for split in splits.get_present_splits().values():
            split.convert_labels(partial(_look_up_labels, torch.tensor(values), torch.tensor(targets)))


def _look_up_labels(values: Tensor, targets: Tensor, y: Tensor) -> Tensor:
    """Return the target of each label, or -1 for a label that is not among `values`."""
    sorted_values, order = values.to(y.device).sort()
    positions = torch.searchsorted(sorted_values, y.contiguous()).clamp(max=len(values) - 1)
    return targets.to(y.device)[order[positions]].masked_fill(sorted_values[positions] != y, -1)
