"""Batches whose contents depend on the seed and the global step alone: not on the rank count, and not on a resume."""

import math
from collections.abc import Callable, Iterator, Sequence

import pytorch_lightning as pl
import torch
from torch import Tensor

from certlight.datamodules.augmentation import augment_batch, draw_augmentation
from certlight.datamodules.preparation import complete_splits
from certlight.datamodules.read_options import ReadOptions
from certlight.datamodules.settings import DataSettings
from certlight.datamodules.sources.external import build_external, load_external
from certlight.datamodules.sources.resolve import is_external, load_source
from certlight.datamodules.splits import Batch, Split, Splits
from certlight.errors import InputError, require
from certlight.randomness import derive_seed, make_generator

CPU = torch.device("cpu")


def to_float_inputs(x: Tensor) -> Tensor:
    """Return uint8 pixels as floats in [0, 1], and any other inputs as they are."""
    return x / 255 if x.dtype == torch.uint8 else x


class LazyLoader:
    """A loader that decides what to yield only when first asked: Lightning makes its iterator before it restores."""

    def __init__(self, batch_count: int, generate_batches: Callable[[], Iterator[Batch]]) -> None:
        self.batch_count = batch_count
        self.generate_batches = generate_batches

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[Batch]:
        yield from self.generate_batches()


class DataModule(pl.LightningDataModule):
    """Yields batches (x, y), with x in [0, 1], and does its own sharding.

    Args:
        seed: Fixes the order and the augmentation. The splits do not depend on it.
        evaluation_batch_size: Samples in one validation or test batch on one device.
    """

    splits: Splits

    def __init__(
        self,
        settings: DataSettings | None = None,
        seed: int = 0,
        evaluation_batch_size: int = 500,
        options: ReadOptions | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings or DataSettings()
        self.seed = seed
        self.evaluation_batch_size = evaluation_batch_size
        self.options = options or ReadOptions()
        self.external = build_external(self.settings) if is_external(self.settings.source, self.settings.root) else None

    def prepare_data(self) -> None:
        if self.external is None:
            self.setup()  # which downloads, and fills the cache for the other ranks
        elif not hasattr(self, "splits"):
            self.external.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        if hasattr(self, "splits"):
            return
        if self.external is None:
            splits = load_source(self.settings, self.options)
        else:
            self.external.trainer = self.trainer
            splits = load_external(self.external, self.settings, self.options.used_digests)
        complete_splits(splits, self.settings, self.options)
        self.splits = splits

    def get_split(self, name: str) -> Split:
        """Return the split `name`, which is train, validation or test. It is an error if that is empty."""
        split: Split | None = getattr(self.splits, name)
        if split is None or len(split) == 0:
            origin = f" ({self.splits.origins[name]})" if name in self.splits.origins else ""
            message = f"The data '{self.settings.source}' has no {name} samples{origin}."
            raise InputError(" ".join([message, *self.splits.notes]))
        return split

    def read_batches(self, name: str, batches: Sequence[Tensor], device: torch.device = CPU) -> Iterator[Batch]:
        """Yield the samples of the split `name` at each tensor of indices, without augmentation."""
        for x, y in self.get_split(name).fetch_batches(batches, device):
            yield to_float_inputs(x), y

    def draw_samples(self, name: str, count: int) -> Batch:
        """Return a fixed random choice of up to `count` samples of the split `name`."""
        indices = torch.randperm(len(self.get_split(name)), generator=make_generator("sample"))[:count]
        return next(self.read_batches(name, [indices]))

    def train_dataloader(self) -> LazyLoader:
        """Return the training batches. The last, incomplete batch of each epoch is dropped."""
        sample_count = len(self.get_split("train"))
        batch_size = min(self.settings.batch_size, sample_count)
        return LazyLoader(sample_count // batch_size, lambda: self._generate_remaining_batches(batch_size))

    def val_dataloader(self) -> LazyLoader:
        return self._build_sharded_loader("validation")

    def test_dataloader(self) -> LazyLoader:
        return self._build_sharded_loader("test")

    def _get_topology(self) -> tuple[int, int, torch.device]:
        """Return this process's rank, the rank count and the device."""
        if self.trainer is None:
            return 0, 1, CPU
        return self.trainer.global_rank, self.trainer.world_size, self.trainer.strategy.root_device

    def _get_progress(self) -> tuple[int, int]:
        """Return the epoch, and the number of its batches that are done."""
        if self.trainer is None:
            return 0, 0
        epoch, step_count = divmod(self.trainer.global_step, get_steps_per_epoch(self.trainer))
        return epoch, step_count * self.trainer.accumulate_grad_batches

    def _generate_remaining_batches(self, batch_size: int) -> Iterator[Batch]:
        rank, rank_count, device = self._get_topology()
        epoch, completed_count = self._get_progress()
        require(
            batch_size >= rank_count,
            f"data.batch_size and the training split must be >= the {rank_count} devices; got {batch_size}.",
        )
        train = self.get_split("train")
        crop = self.settings.crop
        flip = self.settings.flip
        seed = derive_seed(self.seed, "epoch", epoch)

        def select_local_batches(per_sample: Tensor) -> Tensor:
            batches = per_sample[: len(train) // batch_size * batch_size].unflatten(0, (-1, batch_size))
            return batches[completed_count:].tensor_split(rank_count, 1)[rank]

        all_augmentations = draw_augmentation(len(train), crop, flip, derive_seed(seed, "augmentation"))
        augmentations = select_local_batches(all_augmentations).to(device)
        batches = train.fetch_batches(select_local_batches(train.draw_epoch_indices(seed)).unbind(), device, seed)
        for (x, y), augmentation in zip(batches, augmentations, strict=True):
            yield to_float_inputs(augment_batch(x, augmentation, crop) if crop or flip else x), y

    def _build_sharded_loader(self, name: str) -> LazyLoader:
        rank, rank_count, device = self._get_topology()
        batches = torch.arange(len(self.get_split(name))).split(self.evaluation_batch_size)
        local_batches = shard_batches(batches, rank, rank_count)
        return LazyLoader(len(local_batches), lambda: self.read_batches(name, local_batches, device))


def get_steps_per_epoch(trainer: pl.Trainer) -> int:
    """Return the number of optimizer steps in one epoch."""
    return max(1, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))


def shard_batches(batches: Sequence[Tensor], rank: int, rank_count: int) -> list[Tensor]:
    """Return the batches of `rank`, followed by an empty one if it has fewer than rank 0.

    Ranks get whole batches, so a sample's neighbors, and with them every rounding, are the same for any rank count.
    """
    local_batches = list(batches[rank::rank_count])
    if len(local_batches) < math.ceil(len(batches) / rank_count):
        local_batches.append(torch.empty(0, dtype=torch.long))
    return local_batches
