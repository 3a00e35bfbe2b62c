"""Orders of samples in which every prefix represents the classes."""

import math

import torch
from torch import Tensor

from certlight.randomness import make_generator

_SIGNIFICANT_DEVIATIONS = 4


def interleave_classes(y: Tensor) -> Tensor:
    """Return a permutation that starts with one sample of each class, and then keeps the classes' proportions.

    The samples of a class keep their order. The result does not depend on how the classes are numbered.
    """
    _, class_indices, class_sizes = y.unique(return_inverse=True, return_counts=True)
    by_class = class_indices.argsort(stable=True)
    class_starts = class_sizes.cumsum(0) - class_sizes
    rank_in_class = torch.empty_like(y)
    rank_in_class[by_class] = torch.arange(len(y)) - class_starts[class_indices[by_class]]
    return (rank_in_class.double() / class_sizes[class_indices]).argsort(stable=True)


def is_sorted_by_class(y: Tensor) -> bool:
    """Return whether the labels `y` are ordered, or form far fewer runs than a shuffle of them would."""
    class_sizes = y.unique(return_counts=True)[1]
    if len(class_sizes) < 2:
        return False
    differences = y.diff()
    change_count = int(differences.count_nonzero())
    has_one_run_per_class = change_count == len(class_sizes) - 1 and len(y) >= 2 * len(class_sizes)
    if has_one_run_per_class or (differences >= 0).all() or (differences <= 0).all():
        return True
    expected_count = len(y) * (1 - float((class_sizes / len(y)).square().sum()))
    return change_count < min(expected_count / 2, expected_count - _SIGNIFICANT_DEVIATIONS * math.sqrt(expected_count))


def rank_for_subsets(y: Tensor) -> Tensor:
    """Return the order in which samples enter a subset: their own, unless they are sorted by class."""
    if not is_sorted_by_class(y):
        return torch.arange(len(y))
    shuffled = torch.randperm(len(y), generator=make_generator("subset"))
    return shuffled[interleave_classes(y[shuffled])]
