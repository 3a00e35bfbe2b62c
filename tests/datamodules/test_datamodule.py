import struct
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from certlight.datamodules import DataModule, DataSettings
from certlight.datamodules.augmentation import augment_batch, draw_augmentation
from certlight.errors import CertlightError
from tests.helpers.cli import read_first_result, run_cli, run_cli_expecting_error
from tests.helpers.datasets import get_image_set


def load_data(seed=0, **settings):
    data = DataModule(DataSettings(**settings), seed)
    data.setup()
    return data


def test_embedded_splits_are_disjoint_and_independent_of_the_seed():
    splits = load_data().splits
    train, validation, test = map(get_image_set, (splits.train, splits.validation, splits.test))
    assert (len(train), len(validation), len(test)) == (9500, 500, 2000)
    assert len(train | validation | test) == 12000
    assert splits.train.x.dtype == torch.uint8
    assert splits.test.y[:5].tolist() == [9, 2, 1, 1, 6]
    assert get_image_set(load_data(seed=1).splits.validation) == validation


def test_augmentation_is_a_padded_crop_and_a_mirror():
    x = torch.randint(256, (200, 3, 5, 7), dtype=torch.uint8)
    draws = draw_augmentation(200, 2, True, seed=0)
    for image, actual, (top, left, mirrored) in zip(x, augment_batch(x, draws, 2), draws.tolist(), strict=True):
        expected = F.pad(image, [2] * 4)[:, top : top + 5, left : left + 7]
        assert torch.equal(actual, expected.flip(2) if mirrored else expected)
    assert [column.unique().tolist() for column in draws.T] == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1]]


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        (lambda x: x[..., None], lambda y: y[:, None]),
        (lambda x: x[:, None] / 255, lambda y: np.eye(10)[y]),
        (lambda x: np.asfortranarray(x).astype(">i4"), lambda y: y.astype(float)),
    ],
)
def test_npz_layouts_and_dtypes_give_the_same_samples(inputs, labels, small_data, tmp_path):
    arrays = dict(np.load(small_data))
    changed = {key.upper(): (inputs if key[0] == "x" else labels)(arrays[key]) for key in arrays if key != "classes"}
    np.savez(tmp_path / "mine.npz", **changed)
    actual, expected = (
        load_data(source=str(path)).draw_samples("test", 101) for path in (tmp_path / "mine.npz", small_data)
    )
    torch.testing.assert_close(actual, expected)


def test_mnist_files_under_the_root_are_read(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for prefix, count in (("train", 40), ("t10k", 7)):
        pixels = struct.pack(">4I", 2051, count, 28, 28) + bytes([51]) * (count * 784)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(pixels)
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + bytes([3]) * count)
    x, y = load_data(source="mnist", root=str(tmp_path)).draw_samples("test", 99)
    assert x.shape == (7, 1, 28, 28)
    assert (x == 0.2).all()
    assert y.tolist() == [3] * 7


@pytest.mark.parametrize(
    ("source", "location"),
    [("mnist", "MNIST.raw"), ("fashion_mnist", "FashionMNIST.raw"), ("cifar10", "cifar-10"), ("cifar100", "cifar-100")],
)
def test_failed_download_says_where_to_put_the_files(source, location, tmp_path, monkeypatch):
    def raise_network_error(*_, **__):
        raise URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", raise_network_error)
    with pytest.raises(CertlightError, match=f"no network.*{location}") as error:
        load_data(source=source, root=str(tmp_path))
    assert str(tmp_path) in str(error.value)


def test_external_datamodule_trains_and_has_its_values_checked(quick, tmp_path, capsys):
    arguments = [*quick, "--data.source=tests.helpers.user_code.Data", "--data.workers=0", "--trainer.max_epochs=12"]
    entry = read_first_result(run_cli(*arguments, out=tmp_path / "good"))
    assert entry["samples"] == 31
    assert entry["certified"] > 0.5
    assert "[0, 1]" in run_cli_expecting_error(
        capsys, *arguments, "--data.args.brightness=2.5", f"--out={tmp_path / 'bad'}"
    )
