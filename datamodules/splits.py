"""Labeled samples that can be fetched by index, and the splits that a source provides."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from certlight.datamodules.digests import hash_samples
from certlight.randomness import make_generator

Batch = tuple[Tensor, Tensor]
LabelConverter = Callable[[Tensor], Tensor]
SPLIT_NAMES = ("train", "validation", "test")


class Split(ABC):
    """Samples whose inputs are uint8 pixels, or floating-point values in the threat's valid range.

    Attributes:
        y: The (samples,) labels.
        names: The file of each sample, if the samples come from files.
    """

    y: Tensor
    names: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    @abstractmethod
    def digests(self) -> Tensor:
        """(samples, kinds) digests of each sample's file, of its values, or of both in that order."""

    @abstractmethod
    def select_samples(self, indices: Tensor) -> "Split":
        """Return the split of the samples at `indices`, in that order."""

    @abstractmethod
    def convert_labels(self, convert: LabelConverter) -> None:
        """Replace the labels `y` by `convert(y)`."""

    @abstractmethod
    def fetch_batches(self, batches: Sequence[Tensor], device: torch.device, seed: int = 0) -> Iterator[Batch]:
        """Yield (x, y) on `device` for each tensor of indices. `seed` and the index fix a sample's randomness."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a hash that changes if the samples, their labels or their order do."""

    def matches_fingerprint(self, stored_fingerprint: str) -> bool:
        """Return whether a run stored `stored_fingerprint` for these samples."""
        return stored_fingerprint == self.compute_fingerprint()

    def draw_epoch_indices(self, seed: int) -> Tensor:
        """Return the indices of one training epoch."""
        return torch.randperm(len(self), generator=make_generator(seed))

    def _select_names(self, indices: Tensor) -> list[str] | None:
        return None if self.names is None else [self.names[index] for index in indices.tolist()]


class TensorSplit(Split):
    """A split in memory. It moves to the device once and stays there, so that a batch costs one gather.

    Args:
        file_digests: The (samples,) digests of the files `names`.
    """

    def __init__(
        self, x: Tensor, y: Tensor, names: Sequence[str] | None = None, file_digests: Tensor | None = None
    ) -> None:
        self.x = x.contiguous()
        self.y = y.long()
        self.names = names
        self._file_digests = file_digests
        self._value_digests: Tensor | None = None

    @property
    def digests(self) -> Tensor:
        if self._value_digests is None:
            self._value_digests = hash_samples(self.x)
        if self._file_digests is None:
            return self._value_digests[:, None]
        return torch.stack([self._file_digests, self._value_digests], 1)

    def select_samples(self, indices: Tensor) -> Split:
        file_digests = None if self._file_digests is None else self._file_digests[indices]
        selection = TensorSplit(self.x[indices], self.y[indices], self._select_names(indices), file_digests)
        selection._value_digests = None if self._value_digests is None else self._value_digests[indices]
        return selection

    def convert_labels(self, convert: LabelConverter) -> None:
        self.y = convert(self.y)

    def fetch_batches(self, batches: Sequence[Tensor], device: torch.device, seed: int = 0) -> Iterator[Batch]:
        if not batches:
            return
        if device.type != "cpu":
            self.x = self.x.to(device)
            self.y = self.y.to(device)
        all_indices = torch.cat(list(batches)).to(self.x.device)
        for indices in all_indices.split([len(batch) for batch in batches]):
            yield self.x.index_select(0, indices).to(device), self.y.index_select(0, indices).to(device)

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(self.x.cpu().numpy().data)
        digest.update(self.y.cpu().numpy().data)
        return digest.hexdigest()


@dataclass
class Splits:
    """The samples that a source provides, and an account of where they come from.

    Attributes:
        classes: The name of each class. A reader leaves it None if the source has only integer labels.
        label_values: The integer by which the source labels each class, if it has no names for them.
        has_class_order: Whether the source itself numbers its classes, as arrays do and directories do not.
        sample_rate: The rate of audio clips.
        origins: For each split, a description of its part of the source.
        label_origin: A description of the source's labels.
        skipped: For each reason, the files that were not read.
        notes: Sentences on samples that were removed.
        applied_keys: The source-specific keys of `data` that have an effect on this source.
    """

    train: Split | None
    validation: Split | None
    test: Split | None
    classes: list[str] | None
    label_values: list[int] | None = None
    has_class_order: bool = True
    sample_rate: int | None = None
    origins: dict[str, str] = field(default_factory=dict)
    label_origin: str = ""
    skipped: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    applied_keys: set[str] = field(default_factory=set)

    def get_present_splits(self) -> dict[str, Split]:
        """Return the splits that exist, by name."""
        return {name: getattr(self, name) for name in SPLIT_NAMES if getattr(self, name) is not None}
