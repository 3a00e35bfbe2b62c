"""Decides which arrays of an .npz file hold the inputs and the labels of each split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from certlight.datamodules.settings import IGNORED_SPLIT, DataSettings, to_list
from certlight.datamodules.sources.directory_tree import IGNORED, format_names, select_paths
from certlight.datamodules.sources.npz_archive import ArrayHeader, read_arrays
from certlight.datamodules.sources.split_names import assign_splits, get_split_role, has_partition_word
from certlight.errors import require

_INPUT_WORDS = "images|image|imgs|inputs|features|data|x"
_LABEL_WORDS = "labels|label|targets|target|y"
_CLASS_ARRAYS = ("classes", "class_names", "label_names", "target_names")
_MIN_SPLIT_SIZE = 5
_MIN_SPLIT_FRACTION = 0.05
_SPLIT_VALUES_HINT = "data.split_values, as in {train: [inputs, labels], test: [other_inputs, other_labels]}"


@dataclass
class ArrayLayout:
    """The roles of the arrays.

    Attributes:
        pairs: The names of the input array and the label array of each split.
        classes: The name of the array of class names, if there is one.
        skipped: The names of the arrays that are not read, by reason.
    """

    pairs: dict[str, tuple[str, str]]
    classes: str | None
    skipped: dict[str, list[str]] = field(default_factory=dict)


def find_array_layout(path: Path, headers: Mapping[str, ArrayHeader], settings: DataSettings) -> ArrayLayout:
    """Assign the arrays to splits, and raise if one that could define a split or a label is left over."""
    configured = settings.get_splits_by_value()
    unknown_names = sorted(configured.keys() - {name.casefold() for name in headers})
    require(
        not unknown_names,
        f"data.split_values must name arrays of {path}, which are {format_names(headers)}; got {unknown_names}.",
    )
    ignored_names = select_paths(headers, to_list(settings.ignore), "ignore", f"array of {path}")
    ignored_names += [name for name in headers if configured.get(name.casefold()) == IGNORED_SPLIT]
    names = [name for name in headers if name not in ignored_names]
    pairs = _find_pairs(path, names, headers, configured)
    names_by_key = {name.lower(): name for name in names}
    classes = next((names_by_key[key] for key in _CLASS_ARRAYS if key in names_by_key), None)
    used_names = {classes, *(name for pair in pairs.values() for name in pair)}
    unused_names = [name for name in names if name not in used_names]
    input_shapes = [headers[inputs].shape for inputs, _ in pairs.values()]
    leftovers = [name for name in unused_names if _could_define_samples(path, name, headers[name], input_shapes)]
    require(
        not leftovers,
        f"{path}: cannot tell what the arrays {format_names(leftovers)} are for; they could define a split or labels. "
        f"Assign them in {_SPLIT_VALUES_HINT}, or list them in data.ignore.",
    )
    require(pairs, f"{path} has no arrays such as 'x_test' and 'y_test'; it has {format_names(names)}.")
    if "val" in pairs and "test" not in pairs:  # as with ImageNet
        pairs["test"] = pairs.pop("val")
    skipped = {IGNORED: ignored_names, "neither inputs nor labels": unused_names}
    return ArrayLayout(pairs, classes, {reason: names for reason, names in skipped.items() if names})


def find_format1_array_layout(path: Path, headers: Mapping[str, ArrayHeader]) -> ArrayLayout:
    """Return the arrays that a format 1 run read: x_train, x_val and x_test, their labels, and `classes`."""
    names = {name.lower(): name for name in headers}
    pairs = {}
    for split in ("train", "val", "test"):
        if split == "test" or f"x_{split}" in names:
            for key in (f"x_{split}", f"y_{split}"):
                require(key in names, f"{path} has no array '{key}'; it has {format_names(headers)}.")
            pairs[split] = (names[f"x_{split}"], names[f"y_{split}"])
    return ArrayLayout(pairs, names.get("classes"))


def _get_tag(name: str, words: str) -> str | None:
    """Return what is left of `name` without one of `words` at either end: `train` for x_train and for trainX."""
    match = re.fullmatch(rf"(?:{words})[\W_]*(.*)|(.*?)[\W_]*(?:{words})", name.lower())
    return None if match is None else match[1] or match[2] or ""


def _find_pairs(
    path: Path, names: Sequence[str], headers: Mapping[str, ArrayHeader], configured: Mapping[str, str]
) -> dict[str, tuple[str, str]]:
    label_tags = {name: _get_tag(name, _LABEL_WORDS) for name in names}

    def find_labels(inputs: str) -> list[str]:
        tag = _get_tag(inputs, _INPUT_WORDS)
        return [
            name for name in names if name != inputs and label_tags[name] == (inputs.lower() if tag is None else tag)
        ]

    pairs = {}
    for split in dict.fromkeys(configured.values()):
        # The inputs are the larger array.
        group = [name for name in names if configured.get(name.casefold()) == split]
        group.sort(key=lambda name: -np.prod(headers[name].shape, dtype=float))
        if group:
            group += find_labels(group[0]) if len(group) == 1 else []
            require(
                len(group) == 2,
                f"{path}: each split of data.split_values must name one input array and one label array; got {group}.",
            )
            pairs[split] = (group[0], group[1])
    used_names = {name for pair in pairs.values() for name in pair}
    candidates = {}
    for name in names:
        labels = find_labels(name)
        if name not in used_names and len(headers[name].shape) > 1 and len(labels) == 1 and label_tags[name] is None:
            candidates[name] = (name, labels[0])
    if not pairs and len(candidates) == 1:
        [(name, pair)] = candidates.items()
        if _get_tag(name, _INPUT_WORDS) == "":  # x and y, which are split automatically
            return {"train": pair}
    tags = {name: _get_tag(name, _INPUT_WORDS) or name.lower() for name in candidates}
    splits = assign_splits([*tags.values(), *configured], configured)
    for name, pair in candidates.items():
        if tags[name] in splits:
            pairs.setdefault(splits[tags[name]], pair)
    return {split: pairs[split] for split in ("train", "val", "test") if split in pairs}


def _could_define_samples(path: Path, name: str, header: ArrayHeader, input_shapes: list[tuple[int, ...]]) -> bool:
    """Return whether an unused array looks like inputs, labels, split assignments or the indices of a split."""
    if not header.shape or header.shape[0] < 2:
        return False
    if not input_shapes or any(header.shape[1:] == shape[1:] for shape in input_shapes):
        return True
    has_split_word = get_split_role(name) is not None or has_partition_word(name)
    is_per_sample = any(header.shape[0] == shape[0] for shape in input_shapes)
    if not is_per_sample and len(header.shape) == 1 and header.dtype.kind in "ui" and not has_split_word:
        return _holds_sample_indices(path, header, max(shape[0] for shape in input_shapes))
    if not is_per_sample:
        return has_split_word and (header.dtype.kind != "f" or len(header.shape) > 1)
    if header.dtype.hasobject or len(header.shape) > 2:
        return True
    values = np.unique(read_arrays(path, [header])[0])
    is_discrete = header.dtype.kind != "f" or bool((values == values.round()).all())
    return is_discrete and 1 < len(values) <= header.shape[0] / 2


def _holds_sample_indices(path: Path, header: ArrayHeader, sample_count: int) -> bool:
    """Return whether an integer vector lists distinct samples, and enough of them to be a split."""
    if not max(_MIN_SPLIT_SIZE, sample_count * _MIN_SPLIT_FRACTION) <= header.shape[0] < sample_count:
        return False
    values = np.unique(read_arrays(path, [header])[0])
    return len(values) == header.shape[0] and bool(values[0] >= 0 and values[-1] < sample_count)
