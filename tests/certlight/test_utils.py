"""Parameter validation, name suggestions, confidence bounds and memory limits."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from certlight.errors import InputError, find_closest_name, make_unknown_name_error
from certlight.utils import validation
from certlight.utils.chunking import MemoryLimits, get_memory_limits, map_in_chunks, use_memory_limits
from certlight.utils.statistics import compute_clopper_pearson_bound

CONFIG_KEYS = [
    "seed",
    "data.batch_size",
    "optimizer.lr",
    "threat.eps",
    "trainer.devices",
    "trainer.max_epochs",
    "trainer.min_epochs",
    "wandb.mode",
]
# Each check, with the values that it accepts and those that it rejects.
NUMERIC_CHECKS = [
    (validation.validate_finite, [-1, 0.0], []),
    (validation.validate_positive, [1e-9, 2, np.float32(1)], [0, -0.01]),
    (validation.validate_non_negative, [0, 2.0], [-0.01]),
    (validation.validate_integer, [1, np.int64(2)], [0, 1.5]),
    (partial(validation.validate_integer, minimum=0), [0], [-1]),
    (validation.validate_fraction, [0, 0.5, 1], [-0.1, 1.1]),
    (partial(validation.validate_fraction, allow_zero=False, allow_one=False), [0.5], [0, 1]),
]


@pytest.mark.parametrize(("validate", "valid_values", "invalid_values"), NUMERIC_CHECKS)
def test_numeric_check_accepts_only_valid_values(validate, valid_values, invalid_values):
    for value in valid_values:
        validate("lr", value)
    for value in [*invalid_values, math.nan, math.inf, None, "1", True]:
        with pytest.raises(InputError, match=r"^lr must be"):
            validate("lr", value)


def test_validation_error_gives_parameter_constraint_and_value():
    with pytest.raises(InputError, match=r"^MemoryLimits\.chunk_elements_cpu must be an integer >= 1; got 0\.$"):
        MemoryLimits(chunk_elements_cpu=0)
    with pytest.raises(InputError, match=r"^split must be one of 'test', 'validation'; got 'train'\.$"):
        validation.validate_choice("split", "train", ["test", "validation"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("threat.esp", "threat.eps"),
        ("optimiser.lr", "optimizer.lr"),
        ("trainer.batch_size", "data.batch_size"),
        ("lr", "optimizer.lr"),
        ("model", None),
        ("epochs", None),
        ("trainer.epochs", None),
        ("trainer.xyz", None),
    ],
)
def test_find_closest_name_suggests_only_plausible_names(name, expected):
    assert find_closest_name(name, CONFIG_KEYS) == expected


def test_unknown_name_error_lists_choices_without_implausible_suggestion():
    error = make_unknown_name_error("recipe", "zzz.yaml", ["ibp.yaml", "pgd.yaml"])
    assert str(error) == "Unknown recipe 'zzz.yaml'. The choices are ibp.yaml, pgd.yaml."


def compute_binomial_probability(success_counts, trial_count, probability):
    return sum(
        math.comb(trial_count, count) * probability**count * (1 - probability) ** (trial_count - count)
        for count in success_counts
    )


@pytest.mark.parametrize("success_count", [1, 7, 19])
def test_clopper_pearson_bound_leaves_alpha_in_binomial_tail(success_count):
    lower = float(compute_clopper_pearson_bound(success_count, 20, 0.025))
    upper = float(compute_clopper_pearson_bound(success_count, 20, 0.025, "upper"))
    assert compute_binomial_probability(range(success_count, 21), 20, lower) == pytest.approx(0.025)
    assert compute_binomial_probability(range(success_count + 1), 20, upper) == pytest.approx(0.025)


def test_clopper_pearson_bound_handles_no_successes_and_no_failures():
    assert compute_clopper_pearson_bound([0, 10], 10, 0.05).tolist() == pytest.approx([0, 0.05**0.1])
    assert compute_clopper_pearson_bound([0, 10], 10, 0.05, "upper").tolist() == pytest.approx([1 - 0.05**0.1, 1])


def test_use_memory_limits_sets_chunk_size_until_exit():
    x = torch.zeros(12, 10)
    with use_memory_limits(MemoryLimits(chunk_elements_cpu=50)):
        chunk_sizes = map_in_chunks(lambda chunk: torch.tensor([len(chunk)]), 10, x)
    assert chunk_sizes.tolist() == [5, 5, 2]
    assert get_memory_limits() == MemoryLimits()
