"""Labels get the class indices that their owner meant."""

import numpy as np
import pytest

from certlight.errors import InputError
from tests.helpers.datasets import get_label_names, load_splits, make_pixels, save_image, write_class_directories


def write_arrays(path, labels, test_labels=None, **arrays):
    test_labels = test_labels or labels
    x = np.stack([make_pixels(seed) for seed in range(len(labels) + len(test_labels))])
    np.savez(path, x_train=x[: len(labels)], y_train=labels, x_test=x[len(labels) :], y_test=test_labels, **arrays)
    return path


def test_numbered_directories_sort_as_numbers(tmp_path):
    names = ["1", "2", "10", "20"]
    splits = load_splits(write_class_directories(tmp_path, names, count=8), test_fraction=1.0)
    assert splits.classes == names
    assert get_label_names(splits, "test") == [name.split("/")[0] for name in splits.test.names]


@pytest.mark.parametrize("labels", [[1, 2, 3], [2015, 2017, 2020], [-1, 1]])
def test_integer_labels_add_no_empty_classes(labels, tmp_path):
    array_splits = load_splits(write_arrays(tmp_path / "data.npz", labels))
    assert array_splits.classes == list(map(str, labels))
    assert array_splits.test.y.tolist() == list(range(len(labels)))
    for index in range(len(labels)):
        save_image(tmp_path / "table" / f"{index}.png", index)
    rows = "".join(f"{index}.png,{label}.0\n" for index, label in enumerate(labels))
    (tmp_path / "table" / "labels.csv").write_text("file,label\n" + rows)
    assert load_splits(tmp_path / "table").classes == array_splits.classes


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([1, 2, 3], ["a", "b", "c"], [0, 1, 2]),
        ([0, 2], ["a", "b", "c"], [0, 2]),
        ([1, 2], 5, [1, 2]),
        ([3, 7], ["7", "3"], [1, 0]),
    ],
)
def test_configured_classes_index_integer_labels(labels, classes, expected, tmp_path):
    assert load_splits(write_arrays(tmp_path / "data.npz", labels), classes=classes).test.y.tolist() == expected


def test_configured_classes_reorder_named_labels(tmp_path):
    path = write_arrays(tmp_path / "data.npz", [0, 1, 1], classes=["cat", "dog"])
    splits = load_splits(path, classes=["bird", "dog", "cat"])
    assert get_label_names(splits, "test") == ["cat", "dog", "dog"]
    assert splits.test.y.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("labels", "test_labels", "classes", "reason"),
    [
        ([0, 1, 2, 255], None, None, "none is 3"),
        ([-1, 0, 1, 2], None, None, "label -1"),
        ([0, 1], [0, 2], None, "label 2 is out of range"),
        ([0, 1, 5], None, ["a", "b", "c", "d"], "out of range"),
        ([0, 1, 2], None, 2, "gives 2 classes"),
    ],
)
def test_suspicious_labels_are_rejected(labels, test_labels, classes, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        load_splits(write_arrays(tmp_path / "data.npz", labels, test_labels), classes=classes)


def test_class_with_another_name_in_the_test_split_is_rejected(tmp_path):
    write_class_directories(tmp_path / "train", ("cat", "dog"), count=4)
    write_class_directories(tmp_path / "test", ("cat", "dogs"), count=4, first_seed=4)
    with pytest.raises(InputError, match=r"dogs.*data\.classes"):
        load_splits(tmp_path)
    assert load_splits(tmp_path, classes=["cat", "dog", "dogs"]).test.y.unique().tolist() == [0, 2]


def test_data_classes_merges_names_that_differ_in_case(tmp_path):
    write_class_directories(tmp_path / "train", ("Cat", "Dog"), count=4)
    write_class_directories(tmp_path / "test", ("cat", "dog"), count=4, first_seed=4)
    with pytest.raises(InputError, match=r"differ only in case.*data\.classes"):
        load_splits(tmp_path)
    assert load_splits(tmp_path, classes=["cat", "dog"]).test.y.unique().tolist() == [0, 1]


def test_target_names_array_names_the_classes(tmp_path):
    path = write_arrays(tmp_path / "data.npz", [0, 1], target_names=["dog", "cat"])
    assert load_splits(path).classes == ["dog", "cat"]


def test_array_of_sample_indices_is_not_passed_over(tmp_path):
    path = write_arrays(tmp_path / "data.npz", [0, 1] * 10, reserved=[3, 5, 8, 13, 19])
    with pytest.raises(InputError, match=r"reserved.*data\.ignore"):
        load_splits(path)
