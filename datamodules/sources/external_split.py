"""A split over a user's Dataset, and the pass that finds its labels and identifies its samples."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from certlight.classifier import to_labels
from certlight.datamodules.digests import hash_files, hash_samples
from certlight.datamodules.splits import Batch
from certlight.datamodules.streaming import BatchStream, Collate, StreamedSplit
from certlight.randomness import derive_seed, make_generator, seed_generators

_CPU = torch.device("cpu")
_BATCH_SIZE = 64


class ExternalStream(BatchStream):
    """A stream whose batches pass through the batch-transfer hooks of `module`."""

    def __init__(self, module: pl.LightningDataModule, dataset: Any, worker_count: int, collate: Collate) -> None:
        super().__init__(dataset, worker_count, collate)
        self.module = module

    def read_batches(self, batches: Sequence[Tensor], device: torch.device, seed: int) -> Iterator[Batch]:
        for indices, batch in zip(batches, super().read_batches(batches, device, seed), strict=True):
            if len(indices) == 0:
                yield batch
                continue
            seed_generators(derive_seed(seed, int(indices[0])), device)
            batch = self.module.on_after_batch_transfer(self.module.on_before_batch_transfer(batch, 0), 0)
            x = batch[0].float() if batch[0].is_floating_point() else batch[0]  # NumPy's default is float64
            yield x, to_labels(batch[1], len(x))


class ExternalSplit(StreamedSplit):
    """A streamed split of a user's data set.

    Attributes:
        sampling_weights: If set, epochs are drawn with these weights, one for each sample of the data set.
        is_positional: Whether the digests identify positions in the data set, because its values are random.
        value_digests: Digests of transformed values that are the same in every job, where `digests` do not cover them.
    """

    needs_validation = True
    sampling_weights: Tensor | None = None
    is_positional = False
    value_digests: Tensor | None = None

    def compute_fingerprint(self) -> str:
        if self.value_digests is None:
            return super().compute_fingerprint()
        return hashlib.sha256(super().compute_fingerprint().encode() + self.value_digests.numpy().tobytes()).hexdigest()

    def draw_epoch_indices(self, seed: int) -> Tensor:
        if self.sampling_weights is None:
            return super().draw_epoch_indices(seed)
        weights = self.sampling_weights[self.dataset_indices]
        return torch.multinomial(weights, len(self), replacement=True, generator=make_generator(seed))


def index_external_split(
    stream: ExternalStream, indices: Tensor, origin: str, used_digests: Tensor | None = None
) -> ExternalSplit:
    """Return the split of the samples of `stream` at `indices`, with their labels and digests.

    A data set that lists its files, as torchvision's ImageFolder does, is identified by them. Any other is read once.
    If its transforms are random, its values identify nothing, and `origin`, the labels and the index stand for them.
    They also do if a run recorded them in `used_digests`, so that turning its augmentation off changes no split.
    """
    probe_positions = torch.randperm(len(indices), generator=make_generator("probe"))[:_BATCH_SIZE]
    probe_x, probe_y = next(stream.read_batches([indices[probe_positions]], _CPU, seed=0))
    probe_digests = hash_samples(probe_x)

    def is_probe_repeated(seed: int) -> bool:
        x, _ = next(stream.read_batches([indices[probe_positions]], _CPU, seed))
        return torch.equal(hash_samples(x), probe_digests)

    files = _list_dataset_files(stream.dataset, indices.tolist())
    if files is not None and torch.equal(files[1][probe_positions], probe_y):
        root = Path(os.path.commonpath([os.path.dirname(path) for path in files[0]]))
        split = ExternalSplit(stream, indices, files[1], hash_files(root, files[0])[:, None])
        split.value_digests = probe_digests if is_probe_repeated(seed=1) else None
        return split
    y, value_digests = _read_labels_and_digests(stream, indices)
    position_digests = _hash_positions(origin, indices, y)
    is_random = not is_probe_repeated(seed=1)
    is_positional = is_random or (used_digests is not None and bool(torch.isin(position_digests, used_digests).any()))
    split = ExternalSplit(stream, indices, y, (position_digests if is_positional else value_digests)[:, None])
    split.is_positional = is_positional
    if is_positional and is_probe_repeated(seed=0):
        split.value_digests = value_digests
    return split


def _read_labels_and_digests(stream: ExternalStream, indices: Tensor) -> tuple[Tensor, Tensor]:
    labels = []
    digests = []
    for x, y in stream.read_batches(indices.split(_BATCH_SIZE), _CPU, seed=0):
        labels.append(y.clone())  # a tensor from a worker holds a file descriptor
        digests.append(hash_samples(x))
    return torch.cat(labels), torch.cat(digests)


def _hash_positions(origin: str, indices: Tensor, y: Tensor) -> Tensor:
    label_hash = hashlib.sha256(y.numpy().tobytes()).hexdigest()
    return torch.tensor([derive_seed(origin, label_hash, index) for index in indices.tolist()])


def _list_dataset_files(dataset: Dataset[Any], indices: list[int]) -> tuple[list[str], Tensor] | None:
    """Return the absolute paths and the labels of the samples at `indices`, if `dataset` is a DatasetFolder."""
    from torchvision.datasets import DatasetFolder  # slow to import

    while isinstance(dataset, Subset):
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    if not isinstance(dataset, DatasetFolder) or type(dataset).__getitem__ is not DatasetFolder.__getitem__:
        return None
    samples = [dataset.samples[index] for index in indices]
    return [os.path.abspath(path) for path, _ in samples], torch.tensor([label for _, label in samples])
