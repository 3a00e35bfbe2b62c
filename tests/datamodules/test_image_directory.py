"""Image directories in any file format give the same samples as clean ones."""

import numpy as np
import pytest
import torch
from PIL import Image

from certlight.datamodules import DataModule, DataSettings
from certlight.datamodules.streaming import StreamedSplit
from certlight.errors import InputError
from tests.helpers.cli import read_first_result, run_cli, run_cli_expecting_error
from tests.helpers.datasets import load_splits, write_class_directories

CLASSES = ["café", "cat", "dog"]


def make_image(number):
    """Return a grayscale image, which every color mode can hold, that differs from its own rotations."""
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (8, 12), np.uint8))


def list_samples():
    return [
        (split, CLASSES[n % 3], n)
        for split, numbers in (("train", range(12)), ("test", range(12, 18)))
        for n in numbers
    ]


def save_clean(image, stem):
    image.convert("RGB").save(f"{stem}.png")


def save_rotated(image, stem):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(f"{stem}.png", exif=exif)


def write_dataset(root, save=save_clean):
    for split, label, number in list_samples():
        directory = root / split / label
        directory.mkdir(parents=True, exist_ok=True)
        save(make_image(number), directory / f"{number:03}")
    return root


def load_data(root, **settings):
    data = DataModule(DataSettings(str(root), validation=0, **settings))
    data.setup()
    return data


def read_samples(data):
    """Return each split's sorted (label, pixels) pairs."""
    samples = {}
    for name in ("train", "test"):
        batches = data.read_batches(name, torch.arange(len(data.get_split(name))).split(5))
        samples[name] = sorted(
            (data.splits.classes[y], x.tolist()) for batch in batches for x, y in zip(*batch, strict=True)
        )
    return samples


@pytest.fixture(scope="module")
def clean_samples(tmp_path_factory):
    return read_samples(load_data(write_dataset(tmp_path_factory.mktemp("clean_samples"))))


def test_directory_gives_its_pixels(clean_samples):
    expected = (torch.from_numpy(np.array(make_image(13))) / 255).expand(3, -1, -1).tolist()
    assert ("cat", expected) in clean_samples["test"]
    assert (len(clean_samples["train"]), len(clean_samples["test"])) == (12, 6)


@pytest.mark.parametrize(
    "save",
    [
        lambda image, stem: image.save(f"{stem}.PNG"),
        lambda image, stem: image.convert("P").save(f"{stem}.gif"),
        lambda image, stem: image.convert("RGBA").save(f"{stem}.png"),
        lambda image, stem: image.convert("LA").save(f"{stem}.png"),
        lambda image, stem: image.convert("CMYK").save(f"{stem}.Tif"),
        lambda image, stem: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(f"{stem}.png"),
        save_rotated,
    ],
    ids=["gray", "palette", "RGBA", "gray and alpha", "CMYK", "16-bit", "EXIF rotation"],
)
def test_image_format_gives_the_same_pixels(save, clean_samples, tmp_path):
    assert read_samples(load_data(write_dataset(tmp_path, save))) == clean_samples


def test_images_are_resized_to_the_most_frequent_size(tmp_path):
    Image.new("RGB", (50, 70), (255, 0, 51)).save(write_dataset(tmp_path) / "test" / "dog" / "large.png")
    color = torch.tensor([1, 0, 0.2]).view(3, 1, 1).expand(3, 8, 12).tolist()
    assert ("dog", color) in read_samples(load_data(tmp_path))["test"]


def test_class_indices_agree_when_a_split_lacks_a_class(tmp_path):
    for path in (write_dataset(tmp_path) / "test" / "café").iterdir():
        path.unlink()
    data = load_data(tmp_path)
    assert data.splits.classes == CLASSES
    assert sorted(data.get_split("test").y.tolist()) == [1, 1, 2, 2]


def test_labels_that_differ_only_in_case_are_rejected(tmp_path):
    for number in range(2):
        make_image(number).save(tmp_path / f"{number}.png")
    (tmp_path / "labels.csv").write_text("file,label\n0.png,cat\n1.png,Cat\n")
    with pytest.raises(InputError, match="differ only in case"):
        load_data(tmp_path)


def test_streamed_directory_gives_the_same_batches(clean_samples, tmp_path, monkeypatch):
    options = {"batch_size": 4, "crop": 2, "flip": True, "workers": 1}
    resident = load_data(write_dataset(tmp_path), **options)
    monkeypatch.setattr("certlight.datamodules.sources.image_directory.MAX_RESIDENT_BYTES", 0)
    streamed = load_data(tmp_path, **options)
    assert isinstance(streamed.get_split("train"), StreamedSplit)
    assert read_samples(streamed) == clean_samples
    torch.testing.assert_close(list(streamed.train_dataloader()), list(resident.train_dataloader()))


@pytest.mark.parametrize("resident_bytes", [0, 1 << 30])
def test_corrupt_image_is_named_in_the_error(resident_bytes, quick, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("certlight.datamodules.sources.image_directory.MAX_RESIDENT_BYTES", resident_bytes)
    path = write_dataset(tmp_path / "data") / "train" / "dog" / "005.png"
    path.write_bytes(path.read_bytes()[:80])
    assert str(path) in run_cli_expecting_error(
        capsys, *quick, f"--data.source={tmp_path / 'data'}", f"--out={tmp_path / 'run'}"
    )


def test_run_on_a_directory_names_each_file(quick, tmp_path):
    out = run_cli(*quick, f"--data.source={write_dataset(tmp_path / 'data')}", out=tmp_path / "run")
    assert read_first_result(out)["samples"] == 6
    assert "test/cat/013.png" in (out / "samples.csv").read_text("utf-8")


def test_images_that_do_not_fit_in_memory_are_rejected(tmp_path, monkeypatch):
    def raise_memory_error(self, index):
        raise MemoryError

    monkeypatch.setattr("certlight.datamodules.sources.image_io.ImageFiles.__getitem__", raise_memory_error)
    with pytest.raises(InputError, match=r"do not fit in memory.*data\.image_size"):
        load_splits(write_class_directories(tmp_path, count=4), image_size=37)
