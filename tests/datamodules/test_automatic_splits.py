"""Splits that certlight derives depend on the samples' content alone."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from certlight.datamodules import DataModule, DataSettings
from certlight.datamodules.digests import hash_samples
from certlight.datamodules.sample_order import is_sorted_by_class, rank_for_subsets
from certlight.datamodules.splits import SPLIT_NAMES
from certlight.errors import InputError
from tests.helpers.datasets import get_image_set, load_splits, make_pixels, save_image, write_class_directories


def test_splits_do_not_change_when_files_and_root_are_renamed(tmp_path):
    expected = load_splits(write_class_directories(tmp_path / "first", count=100))
    moved_root = shutil.copytree(tmp_path / "first", tmp_path / "second")
    for path in list(moved_root.rglob("*.png")):
        path.rename(path.with_stem(path.stem[::-1] + "x"))
    actual = load_splits(moved_root)
    for name in SPLIT_NAMES:
        assert getattr(actual, name).compute_fingerprint() == getattr(expected, name).compute_fingerprint()


def test_test_split_keeps_its_images_when_images_are_added(tmp_path):
    before = load_splits(write_class_directories(tmp_path))
    after = load_splits(write_class_directories(tmp_path, first_seed=1000))
    assert get_image_set(before.test) <= get_image_set(after.test)
    assert not get_image_set(before.train) & get_image_set(after.test)


@pytest.mark.parametrize("options", [{}, {"compress_level": 0}], ids=["same bytes", "same pixels"])
def test_copies_of_an_image_stay_in_one_split(options, tmp_path):
    write_class_directories(tmp_path)
    for index in range(60):
        save_image(tmp_path / ("cat", "dog")[index % 2] / f"{index} (1).png", index, **options)
    splits = load_splits(tmp_path).get_present_splits().values()
    assert sum(len(get_image_set(split)) for split in splits) == 60
    assert sum(map(len, splits)) == 120


def test_array_splits_do_not_depend_on_row_order(tmp_path):
    x = np.stack([make_pixels(index // 2) for index in range(200)])
    y = np.arange(200) // 2 % 3
    np.savez(tmp_path / "first.npz", x_train=x, y_train=y)
    np.savez(tmp_path / "second.npz", x_train=x[::-1], y_train=y[::-1])
    first, second = (load_splits(tmp_path / name) for name in ("first.npz", "second.npz"))
    for name in SPLIT_NAMES:
        assert get_image_set(getattr(first, name)) == get_image_set(getattr(second, name))
    assert sum(len(get_image_set(split)) for split in first.get_present_splits().values()) == 100


@pytest.mark.parametrize(("allow_overlap", "train_count"), [(False, 35), (True, 40)])
def test_copies_of_test_images_are_removed_from_training(allow_overlap, train_count, tmp_path):
    write_class_directories(tmp_path / "train", count=40)
    write_class_directories(tmp_path / "test", count=10, first_seed=35)
    splits = load_splits(tmp_path, validation=0, allow_overlap=allow_overlap)
    assert len(splits.train) == train_count
    assert len(splits.test) == 10


def test_empty_training_split_names_the_overlap(tmp_path):
    for split in ("train", "test"):
        write_class_directories(tmp_path / split, count=10)
    data = DataModule(DataSettings(str(tmp_path)))
    data.setup()
    with pytest.raises(InputError, match=r"10 training samples are identical to test.*data\.allow_overlap"):
        data.get_split("train")


def test_8_bit_image_has_one_digest_in_every_dtype():
    x = torch.arange(256, dtype=torch.uint8).view(4, 1, 8, 8)
    expected = hash_samples(x)
    assert len(expected.unique()) == 4
    assert torch.equal(hash_samples(x / 255), expected)
    assert torch.equal(hash_samples(x.double() / 255), expected)
    assert not torch.isin(hash_samples(x / 255 + 1e-4), expected).any()


@given(st.lists(st.integers(2, 40), min_size=2, max_size=12), st.randoms(use_true_random=False))
def test_subset_of_class_sorted_labels_covers_the_classes_in_proportion(class_sizes, random):
    labels = torch.tensor(random.sample(range(len(class_sizes)), len(class_sizes)))
    y = labels.repeat_interleave(torch.tensor(class_sizes))
    order = rank_for_subsets(y)
    assert sorted(order.tolist()) == list(range(len(y)))
    assert len(y[order[: len(labels)]].unique()) == len(labels)
    count = len(y) // 2
    deviations = y[order[:count]].bincount(minlength=len(labels)) - y.bincount() * count / len(y)
    assert (deviations.abs() <= 1 + y.bincount() * len(labels) / len(y)).all()


@pytest.mark.parametrize("probabilities", [[0.5, 0.5], [0.99, 0.01], [0.1] * 10, [0.001] * 1000])
def test_shuffled_labels_are_not_taken_for_sorted(probabilities):
    for seed in range(20):
        y = np.random.default_rng(seed).choice(len(probabilities), 500, p=probabilities)
        assert not is_sorted_by_class(torch.from_numpy(y))


def test_concatenated_sorted_parts_are_taken_for_sorted():
    assert is_sorted_by_class(torch.arange(10).repeat_interleave(20).repeat(3))


def test_first_test_images_of_a_directory_cover_the_classes(tmp_path):
    splits = load_splits(write_class_directories(tmp_path, tuple("abcdef"), count=48), test_fraction=1.0)
    assert sorted(splits.test.y[:6].tolist()) == list(range(6))


@pytest.mark.parametrize(
    "setting",
    [
        {"test_fraction": 0.5},
        {"validation": 10},
        {"image_size": 20},
        {"channels": 3},
        {"seconds": 1.0},
        {"sample_rate": 8000},
        {"args": {"size": 3}},
        {"label_column": "breed"},
        {"train_directory": "train"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_setting_that_cannot_apply_to_the_source_is_rejected(setting, small_data):
    with pytest.raises(InputError, match=f"data.{next(iter(setting))}"):
        load_splits(small_data, **setting)


def test_setting_that_describes_the_arrays_is_accepted(small_data):
    assert load_splits(small_data, image_size=10, channels=1).test.x.shape[1:] == (1, 10, 10)
