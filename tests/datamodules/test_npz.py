"""Every array of an .npz file is accounted for, and oversized arrays are rejected before they are allocated."""

import zipfile

import numpy as np
import pytest

from certlight.datamodules import DataSettings
from certlight.datamodules.sources import npz_archive
from certlight.datamodules.sources.npz import load_npz
from certlight.errors import InputError


def make_pair(input_name, label_name, sample_count):
    inputs = np.random.default_rng(sample_count).integers(0, 256, (sample_count, 5, 5), dtype=np.uint8)
    return {input_name: inputs, label_name: np.arange(sample_count) % 2}


TRAIN = make_pair("x_train", "y_train", 12)
TEST = make_pair("x_test", "y_test", 6)
HOLDOUT = make_pair("x_holdout", "y_holdout", 4)


def load_arrays(directory, arrays, **settings):
    np.savez_compressed(directory / "data.npz", **arrays)
    return load_npz(directory / "data.npz", DataSettings(**settings))


def get_sizes(splits):
    return [0 if split is None else len(split) for split in (splits.train, splits.validation, splits.test)]


@pytest.mark.parametrize(
    ("arrays", "expected_sizes"),
    [
        (TRAIN | TEST | make_pair("X_valid", "y_valid", 4), [12, 4, 6]),
        (make_pair("train_images", "train_labels", 12) | make_pair("val_images", "val_labels", 4) | TEST, [12, 4, 6]),
        (make_pair("trainX", "trainY", 12) | make_pair("xtest", "ytest", 6), [12, 0, 6]),
        (TRAIN | HOLDOUT, [12, 0, 4]),
        (TRAIN | make_pair("x_val", "y_val", 4), [12, 0, 4]),
        (TRAIN, [12, 0, 0]),
        (make_pair("images", "labels", 12), [12, 0, 0]),
        (TRAIN | TEST | {"mean": np.zeros((5, 5)), "ids_train": np.arange(12), "version": 3}, [12, 0, 6]),
    ],
)
def test_load_npz_reads_clear_array_names(arrays, expected_sizes, tmp_path):
    assert get_sizes(load_arrays(tmp_path, arrays)) == expected_sizes


@pytest.mark.parametrize(
    ("arrays", "cause", "settings", "expected_sizes"),
    [
        (TRAIN | TEST | HOLDOUT, "x_holdout", {"split_values": {"validation": "x_holdout"}}, [12, 4, 6]),
        (TRAIN | TEST | HOLDOUT, "x_holdout", {"ignore": "*_holdout"}, [12, 0, 6]),
        (TRAIN | make_pair("arr_0", "arr_1", 4), "arr_0", {"split_values": {"test": ["arr_0", "arr_1"]}}, [12, 0, 4]),
        (TRAIN | {"x_test": TEST["x_test"]}, "x_test", {"ignore": "x_test"}, [12, 0, 0]),
        (TRAIN | {"group": np.arange(12) // 8}, "group", {"ignore": "group"}, [12, 0, 0]),
        (TRAIN | {"test_indices": np.arange(3)}, "test_indices", {"ignore": "test_indices"}, [12, 0, 0]),
    ],
)
def test_load_npz_names_the_key_that_resolves_a_leftover_array(arrays, cause, settings, expected_sizes, tmp_path):
    with pytest.raises(InputError, match=f"{cause}.*data.{next(iter(settings))}"):
        load_arrays(tmp_path, arrays)
    assert get_sizes(load_arrays(tmp_path, arrays, **settings)) == expected_sizes


def test_load_npz_reads_only_the_format_1_names_for_split_version_1(tmp_path):
    arrays = TRAIN | TEST | make_pair("x_valid", "y_valid", 4)
    assert get_sizes(load_arrays(tmp_path, arrays, split_version=1)) == [12, 0, 6]


@pytest.mark.parametrize("dtype", ["U", "S"])
def test_load_npz_indexes_string_labels(dtype, tmp_path):
    splits = load_arrays(tmp_path, TRAIN | {"y_train": np.array(["dog", "cat"] * 6, dtype)})
    assert splits.classes == ["cat", "dog"]
    assert splits.train.y.tolist() == [1, 0] * 6


@pytest.mark.parametrize(("descr", "shape"), [("|u1", (10**11, 224, 224)), ("<U0", (10**11,)), ("|u1", (-1, 4))])
def test_load_npz_rejects_a_header_that_declares_more_than_the_file_holds(descr, shape, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("x_test.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match="declares the shape"):
        load_npz(tmp_path / "data.npz", DataSettings())


def test_load_npz_rejects_a_decompression_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_archive, "MAX_EXPANDED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="would expand"):
        load_arrays(tmp_path, TEST | {"x_test": np.zeros((6, 512, 512), np.uint8)})


def test_load_npz_rejects_arrays_that_exceed_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_archive, "get_memory_limit", lambda: 100)
    with pytest.raises(InputError, match="bytes of memory"):
        load_arrays(tmp_path, TEST)
