"""Loads an .npz file of inputs and labels, such as x_train, y_train, x_test and y_test, and optionally `classes`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from certlight.datamodules.class_labels import sort_class_names
from certlight.datamodules.settings import MAX_CLASSES, NPZ_LAYOUT_KEYS, SPLIT_IDS, DataSettings
from certlight.datamodules.sources.npz_archive import ArrayHeader, read_arrays, read_headers
from certlight.datamodules.sources.npz_layouts import ArrayLayout, find_array_layout, find_format1_array_layout
from certlight.datamodules.splits import Splits, TensorSplit
from certlight.errors import InputError, require

_CHANNEL_COUNTS = (1, 2, 3, 4)


def load_npz(path: Path, settings: DataSettings) -> Splits:
    """Load the splits of the .npz file `path`. A file with only training arrays has no test split."""
    try:
        return _load_splits(path, settings)
    except MemoryError as error:
        raise InputError(
            f"{path} does not fit in memory. Store the samples in a directory, which is streamed."
        ) from error


def _load_splits(path: Path, settings: DataSettings) -> Splits:
    headers = read_headers(path)
    is_format1 = settings.split_version == 1
    layout = find_format1_array_layout(path, headers) if is_format1 else find_array_layout(path, headers, settings)
    _check_shapes(path, layout, headers)
    array_names = [name for pair in layout.pairs.values() for name in pair]
    if layout.classes is not None:
        array_names.append(layout.classes)
    arrays = dict(zip(array_names, read_arrays(path, [headers[name] for name in array_names]), strict=True))
    x = {split: _convert_inputs(arrays[name], f"{path}: {name}") for split, (name, _) in layout.pairs.items()}
    shapes = {tuple(inputs.shape[1:]) for inputs in x.values()}
    require(len(shapes) == 1, f"{path}: the splits have inputs of different shapes, {sorted(shapes)}.")
    class_names = None
    if layout.classes is not None:
        class_array = arrays[layout.classes]
        # Format 1 stored byte strings as b'cat'.
        class_names = [str(name) for name in class_array.tolist()] if is_format1 else _decode_strings(class_array)
    label_arrays = {split: arrays[name] for split, (_, name) in layout.pairs.items()}
    has_string_labels = all(labels.dtype.kind in "US" for labels in label_arrays.values())
    has_class_order = class_names is not None or not has_string_labels
    if has_string_labels:
        y, class_names = _index_string_labels(path, label_arrays, class_names)
    else:
        y = {split: _convert_labels(arrays[name], f"{path}: {name}") for split, (_, name) in layout.pairs.items()}
    splits = Splits(None, None, None, class_names, has_class_order=has_class_order, applied_keys=set(NPZ_LAYOUT_KEYS))
    for split_name, split in SPLIT_IDS.items():
        if split in layout.pairs:
            setattr(splits, split_name, TensorSplit(x[split], y[split]))
            splits.origins[split_name] = "arrays {} and {}".format(*layout.pairs[split])
    splits.skipped = layout.skipped
    return splits


def _check_shapes(path: Path, layout: ArrayLayout, headers: Mapping[str, ArrayHeader]) -> None:
    for input_name, label_name in layout.pairs.values():
        input_shape = headers[input_name].shape
        label_shape = headers[label_name].shape
        require(
            len(input_shape) in (2, 3, 4) and 0 not in input_shape,
            f"{path}: {input_name} must hold images or rows of features; its shape is {input_shape}.",
        )
        require(
            len(label_shape) in (1, 2) and label_shape[0] == input_shape[0],
            f"{path}: {label_name} must hold one label for each of {input_shape[0]} inputs; got shape {label_shape}.",
        )
    if layout.classes is not None:
        shape = headers[layout.classes].shape
        require(
            len(shape) == 1 and shape[0] <= MAX_CLASSES,
            f"{path}: {layout.classes} must list at most {MAX_CLASSES:,} names; its shape is {shape}. Correct it, or "
            "list it in data.ignore.",
        )


def _convert_inputs(x: NDArray[Any], description: str) -> Tensor:
    """Return `x` with the shape (samples, channels, height, width) or (samples, features), as uint8 or float32."""
    require(x.dtype.kind in "buif", f"{description} must hold numbers; its type is {x.dtype}.")
    if x.dtype.kind in "ui":
        min_value = x.min().item()
        max_value = x.max().item()
        require(
            min_value >= 0 and 1 < max_value <= 255,
            f"{description} spans [{min_value}, {max_value}]. Integers must be pixels from 0 to 255; "
            "store anything else as floats in [0, 1].",
        )
    inputs = torch.from_numpy(x.astype(np.uint8 if x.dtype.kind in "ui" else np.float32, copy=False))
    if x.ndim < 4:
        return inputs[:, None] if x.ndim == 3 else inputs
    is_channels_first = x.shape[1] in _CHANNEL_COUNTS
    is_channels_last = x.shape[3] in _CHANNEL_COUNTS
    require(
        not (is_channels_first and is_channels_last),
        f"{description} has shape {x.shape}, in which the channels could be first or last.",
    )
    return inputs.permute(0, 3, 1, 2) if is_channels_last else inputs


def _convert_labels(y: NDArray[Any], description: str) -> Tensor:
    """Return the int64 labels, with the shape (samples,), of a vector, a column or one-hot rows."""
    require(y.dtype.kind in "buif", f"{description} must hold class indices; its type is {y.dtype}.")
    if y.ndim == 2 and y.shape[1] != 1:
        is_one_hot = (np.count_nonzero(y, axis=1) == 1).all() and (y.max(axis=1) == 1).all()
        require(
            is_one_hot, f"{description} must hold one label for each input, or one-hot rows; its shape is {y.shape}."
        )
        y = y.argmax(axis=1)
    labels = torch.from_numpy(y.reshape(-1).astype(np.float64))
    non_integers = labels[labels.frac() != 0]
    require(len(non_integers) == 0, f"{description} must hold whole numbers; got {non_integers[:3].tolist()}.")
    return labels.long()


def _index_string_labels(
    path: Path, label_arrays: Mapping[str, NDArray[Any]], class_names: list[str] | None
) -> tuple[dict[str, Tensor], list[str]]:
    """Return each split's class indices, and the class names: `class_names`, or else the sorted labels."""
    labels = {}
    for split, array in label_arrays.items():
        require(
            array.size == len(array),
            f"{path}: the {split} labels must be one string for each input; got {array.shape}.",
        )
        labels[split] = _decode_strings(array)
    distinct_labels = {label for split_labels in labels.values() for label in split_labels}
    class_names = class_names or sort_class_names(distinct_labels)
    indices = {name: index for index, name in enumerate(class_names)}
    unknown_labels = sorted(distinct_labels - indices.keys())
    require(
        not unknown_labels, f"{path}: the labels {unknown_labels[:5]} are not among the classes {class_names[:10]}."
    )
    return {split: torch.tensor([indices[label] for label in labels[split]]) for split in labels}, class_names


def _decode_strings(array: NDArray[Any]) -> list[str]:
    items = array.reshape(-1).tolist()
    return [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items]
