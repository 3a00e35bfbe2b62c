"""Converts the data that `evaluate` accepts into batches of tensors."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from certlight.errors import InputError
from certlight.utils.validation import validate_integer

EvaluationData = Iterable[Sequence[Tensor]] | Dataset[Any] | Sequence[Tensor]
"""An iterable of `(x, y)` batches such as a DataLoader, a Dataset of `(x, y)` samples, or one `(x, y)` pair."""

_MAX_BATCH_SIZE = 500
_MAX_BATCH_ELEMENTS = 1 << 22


def get_default_batch_size(input_size: int) -> int:
    """Return how many samples of `input_size` values each to evaluate at a time."""
    return max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS // max(1, input_size)))


def iterate_batches(data: EvaluationData, batch_size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the samples of `data` in order, in `(x, y)` batches that are not empty.

    Args:
        batch_size: The largest number of samples in a batch. By default, batches that `data` yields stay as they are,
            and a pair or a Dataset is divided according to `get_default_batch_size`.
    """
    if batch_size is not None:
        validate_integer("batch_size", batch_size)
    for x, y in _iterate_unsplit_batches(data, batch_size):
        if len(x):
            size = batch_size or len(x)
            yield from zip(x.split(size), y.split(size), strict=True)


def _iterate_unsplit_batches(data: Any, batch_size: int | None) -> Iterable[tuple[Tensor, Tensor]]:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return _collate_samples((data[index] for index in range(len(data))), batch_size)  # type: ignore[arg-type]
    # The first item of a pair is an array, whereas that of a list of two batches is itself a pair.
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray):
        x, y = _convert_batch(data)
        size = batch_size or get_default_batch_size(x.shape[1:].numel())
        return zip(x.split(size), y.split(size), strict=True)
    if isinstance(data, Tensor | np.ndarray | str) or not isinstance(data, Iterable):
        raise InputError(
            f"batches must be an iterable of (x, y) batches, a Dataset or one (x, y) pair; got {type(data).__name__}."
        )
    items = iter(data)
    try:
        first_item = next(items)
    except StopIteration:
        return ()
    items = chain([first_item], items)
    has_scalar_label = _convert_pair(first_item)[1].dim() == 0
    return _collate_samples(items, batch_size) if has_scalar_label else map(_convert_batch, items)


def _collate_samples(samples: Iterator[Any], batch_size: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    pairs = map(_convert_pair, samples)
    first_pair = next(pairs, None)
    if first_pair is None:
        return
    input_shape = first_pair[0].shape
    for chunk in batched(chain([first_pair], pairs), batch_size or get_default_batch_size(input_shape.numel())):
        for x, y in chunk:
            if x.shape != input_shape:
                raise InputError(f"All inputs must have the shape {tuple(input_shape)}; got {tuple(x.shape)}.")
            if y.numel() != 1:
                raise InputError(f"The label of a sample must be one class index; got shape {tuple(y.shape)}.")
        yield torch.stack([x for x, _ in chunk]), torch.stack([y.reshape(()) for _, y in chunk])


def _convert_batch(batch: Any) -> tuple[Tensor, Tensor]:
    x, y = _convert_pair(batch)
    if x.dim() == 0 or x.shape[:1] != y.shape[:1]:
        raise InputError(
            "x and y must have the same length in their first, batch dimension; got shapes "
            f"{tuple(x.shape)} and {tuple(y.shape)}."
        )
    return x, y


def _convert_pair(item: Any) -> tuple[Tensor, Tensor]:
    """Return the first two entries of a sample or a batch as tensors."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"Each item of batches must be an (x, y) pair; got {type(item).__name__}.")
    x, y = item[:2]
    if not isinstance(x, Tensor | np.ndarray):
        raise InputError(
            f"x must be a tensor or a NumPy array; got {type(x).__name__}. Convert images with a transform such as "
            "torchvision.transforms.ToTensor()."
        )
    try:
        return torch.as_tensor(x), torch.as_tensor(y)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"x must hold numbers, and y integer class indices; got y={y!r:.80} ({error}).") from error
