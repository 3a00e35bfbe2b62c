"""Derives the splits that a source lacks, from the content of its samples, so that identical copies stay together."""

import torch
from torch import Tensor

from certlight.datamodules.digests import find_matches
from certlight.datamodules.sample_order import interleave_classes
from certlight.datamodules.settings import DataSettings
from certlight.datamodules.splits import Split, Splits
from certlight.errors import require
from certlight.randomness import make_generator

DEFAULT_TEST_FRACTION = 0.2
_MAX_DEFAULT_VALIDATION_COUNT = 1000
_DEFAULT_VALIDATION_DIVISOR = 20
_LOW_32_BITS = 0xFFFFFFFF


def add_test_split(splits: Splits, settings: DataSettings, used_digests: Tensor | None) -> None:
    """Give `splits` a test split if it has none. See `ReadOptions` for `used_digests`."""
    if splits.test is not None:
        return
    if splits.validation is not None:  # as in ImageNet
        splits.test = splits.validation
        splits.validation = None
        splits.origins["test"] = splits.origins.pop("validation")
        return
    samples = splits.train
    assert samples is not None
    if used_digests is None:
        test_fraction = settings.test_fraction or DEFAULT_TEST_FRACTION
        # The high bits of a digest choose the validation split, and the low bits the test split.
        is_test = (_get_group_keys(samples, samples.digests[:, 0]) & _LOW_32_BITS) < test_fraction * 2**32
        rule = f"chosen by content with data.test_fraction {test_fraction:g}"
    else:
        is_test = ~find_matches(samples.digests, used_digests)
        rule = "all samples" if is_test.all() else "all samples that the run did not use"
    splits.train = _select_mask(samples, ~is_test)
    splits.test = _select_mask(samples, is_test)
    splits.origins["test"] = f"{splits.origins['train']}, {rule}"
    splits.applied_keys.add("test_fraction")


def remove_leaked_samples(splits: Splits) -> None:
    """Remove from the training split every copy of a validation or test sample. Those two splits stay whole."""
    for name, split in splits.get_present_splits().items():
        if name == "train" or splits.train is None:
            continue
        is_copy = find_matches(splits.train.digests, split.digests)
        if is_copy.any():
            splits.train = _select_mask(splits.train, ~is_copy)
            splits.notes.append(
                f"{int(is_copy.sum()):,} training samples are identical to {name} samples and are not trained on. "
                "Set data.allow_overlap to true if equal inputs are independent observations."
            )


def add_validation_split(splits: Splits, settings: DataSettings, is_published: bool) -> None:
    """Move samples from the training split to a validation split, if `splits` has none.

    Args:
        is_published: Whether the source's samples have a fixed, published order, by which they are then chosen.
    """
    samples = splits.train
    if samples is None or splits.validation is not None:
        return
    splits.applied_keys.add("validation")
    count = settings.validation
    if count is None:
        count = min(_MAX_DEFAULT_VALIDATION_COUNT, len(samples) // _DEFAULT_VALIDATION_DIVISOR)
    if count == 0 or len(samples) == 0:
        return
    require(count < len(samples), f"data.validation must be below the {len(samples)} training samples; got {count}.")
    if is_published or settings.split_version == 1:
        keys = torch.randperm(len(samples), generator=make_generator("validation")).argsort()
    else:
        keys = samples.digests[:, 0]
    if settings.split_version != 1 and not settings.allow_overlap:
        keys = _get_group_keys(samples, keys)
    sorted_keys, order = keys.sort(stable=True)
    count = _align_to_groups(sorted_keys, count)
    if count:
        splits.validation = samples.select_samples(order[:count])
        splits.train = samples.select_samples(order[count:].sort().values)
        splits.origins["validation"] = "held out from the training split"


def interleave_split_classes(splits: Splits) -> None:
    """Order the validation and test splits so that their first samples cover the classes."""
    for name, split in splits.get_present_splits().items():
        if name != "train":
            setattr(splits, name, split.select_samples(interleave_classes(split.y)))


def _get_group_keys(samples: Split, keys: Tensor) -> Tensor:
    """Return for each sample the smallest of the `keys` of the samples that have its values."""
    group_digests, group_indices = samples.digests[:, -1].unique(return_inverse=True)
    group_keys = torch.empty_like(group_digests).scatter_reduce(0, group_indices, keys, "amin", include_self=False)
    return group_keys[group_indices]


def _align_to_groups(sorted_keys: Tensor, count: int) -> int:
    """Return the number nearest to `count` at which `sorted_keys` can be cut without separating equal keys."""
    boundaries = (sorted_keys[1:] != sorted_keys[:-1]).nonzero().flatten() + 1
    return int(boundaries[(boundaries - count).abs().argmin()]) if len(boundaries) else 0


def _select_mask(samples: Split, mask: Tensor) -> Split:
    return samples if mask.all() else samples.select_samples(mask.nonzero().flatten())
