"""A user's own Dataset is a source."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from certlight.datamodules import DataModule, DataSettings
from certlight.datamodules.read_options import ReadOptions
from certlight.errors import InputError
from tests.helpers.cli import read_first_result, run_cli
from tests.helpers.datasets import load_splits, make_pixels, write_class_directories


class Images(Dataset):
    def __init__(self, first_label=0, noise=0.0, label_offset=0):
        self.first_label = first_label
        self.noise = noise
        self.label_offset = label_offset

    def __len__(self):
        return 100

    def __getitem__(self, index):
        pixels = make_pixels(index)[None] / 256 + self.noise * np.random.default_rng().random()
        return pixels, self.first_label + (index + self.label_offset) % 3


class SplitImages(Dataset):
    classes = ("cat", "dog")

    def __init__(self, train=True):
        self.seeds = range(40) if train else range(40, 47)

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        return Image.fromarray(make_pixels(self.seeds[index])), index % 2


class AugmentedImages(Dataset):
    """The same samples for either value of `train`, which only switches a random transform."""

    def __init__(self, train=True, first_seed=0):
        self.train = train
        self.first_seed = first_seed

    def __len__(self):
        return 40

    def __getitem__(self, index):
        scale = torch.rand(()).item() if self.train else 1.0
        return make_pixels(self.first_seed + index)[None] / 256 * scale, index % 2


def build_images(mode="train"):
    return Images(first_label=int(mode != "train"))


class Float64Module(pl.LightningDataModule):
    def test_dataloader(self):
        return DataLoader(Images(), batch_size=10)


class DirectoryModule(pl.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def train_dataloader(self):
        return DataLoader(ImageFolder(f"{self.root}/train", ToTensor()))

    def test_dataloader(self):
        return DataLoader(ImageFolder(f"{self.root}/test", ToTensor()))


def test_plain_dataset_trains_and_is_evaluated_on_other_samples(quick, tmp_path):
    source = f"{__file__}:Images"
    out = run_cli(*quick, f"--data.source={source}", "--data.workers=0", "--data.args.first_label=1", out=tmp_path)
    splits = load_splits(source, workers=0, args={"first_label": 1})
    indices = torch.cat([split.dataset_indices for split in splits.get_present_splits().values()])
    assert sorted(indices.tolist()) == list(range(100))
    assert splits.classes == ["1", "2", "3"]
    assert read_first_result(out)["samples"] == len(splits.test)


def test_dataset_with_a_train_argument_gives_its_own_splits():
    data = DataModule(DataSettings(f"{__file__}:SplitImages", workers=0))
    data.setup()
    x, y = next(data.read_batches("test", [torch.arange(len(data.get_split("test")))]))
    assert data.splits.classes == ["cat", "dog"]
    assert y.tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert torch.equal(x[0, 0], torch.from_numpy(make_pixels(40)) / 255)


@pytest.mark.parametrize("noise", [0.0, 0.001], ids=["fixed", "unseeded transform"])
def test_streamed_fingerprint_is_repeatable_and_covers_labels(noise):
    def compute_fingerprint(label_offset):
        arguments = {"noise": noise, "label_offset": label_offset}
        return load_splits(f"{__file__}:Images", workers=0, args=arguments).train.compute_fingerprint()

    assert compute_fingerprint(0) == compute_fingerprint(0)
    assert compute_fingerprint(0) != compute_fingerprint(1)


def test_torchvision_image_folder_is_split_like_its_directory(tmp_path):
    write_class_directories(tmp_path)
    splits = load_splits("torchvision.datasets.ImageFolder", workers=0, args={"root": str(tmp_path)})
    assert splits.classes == ["cat", "dog"]
    assert set(splits.test.digests[:, 0].tolist()) == set(load_splits(tmp_path).test.digests[:, 0].tolist())


def test_source_that_is_no_dataset_is_rejected():
    with pytest.raises(InputError, match=r"Dataset.*got Identity"):
        load_splits("torch.nn.Identity")


def test_float64_inputs_of_a_module_become_float32():
    data = DataModule(DataSettings(f"{__file__}:Float64Module", workers=0))
    data.setup()
    x, _ = data.draw_samples("test", 2)
    assert x.dtype == torch.float32


def test_module_takes_its_class_names_from_its_image_folders(tmp_path):
    write_class_directories(tmp_path / "train", ("10", "2"), count=4)
    write_class_directories(tmp_path / "test", ("10", "2"), count=4, first_seed=4)
    assert load_splits(f"{__file__}:DirectoryModule", workers=0, args={"root": tmp_path}).classes == ["10", "2"]


def test_image_folders_that_number_their_classes_differently_are_rejected(tmp_path):
    write_class_directories(tmp_path / "train", ("ant", "cat", "dog"), count=3)
    write_class_directories(tmp_path / "test", ("cat", "dog"), count=2, first_seed=3)
    with pytest.raises(InputError, match="test_dataloader numbers the classes cat, dog"):
        load_splits(f"{__file__}:DirectoryModule", workers=0, args={"root": tmp_path})


def test_unset_argument_that_selects_a_split_is_rejected():
    with pytest.raises(InputError, match=r"data\.args\.mode"):
        load_splits(f"{__file__}:build_images", workers=0)
    assert load_splits(f"{__file__}:build_images", workers=0, args={"mode": "test"}).classes == ["1", "2", "3"]


def test_train_argument_that_only_switches_augmentation_is_rejected():
    with pytest.raises(InputError, match="may be the same samples"):
        load_splits(f"{__file__}:AugmentedImages", workers=0)


def test_test_split_stays_when_augmentation_is_turned_off():
    source = f"{__file__}:AugmentedImages"
    splits = load_splits(source, workers=0, args={"train": True})
    used_digests = torch.cat([splits.train.digests, splits.validation.digests])
    settings = DataSettings(source, workers=0, args={"train": False})
    data = DataModule(settings, options=ReadOptions(used_digests=used_digests))
    data.setup()
    assert torch.equal(data.splits.test.dataset_indices, splits.test.dataset_indices)


def test_fingerprint_covers_the_values_behind_a_seeded_transform():
    def compute_fingerprint(first_seed):
        arguments = {"train": True, "first_seed": first_seed}
        return load_splits(f"{__file__}:AugmentedImages", workers=0, args=arguments).test.compute_fingerprint()

    assert compute_fingerprint(0) == compute_fingerprint(0)
    assert compute_fingerprint(0) != compute_fingerprint(100)
