"""A second job on a directory reads only the images that changed."""

import os
import sys
import time

import pytest
import torch

from certlight.datamodules import cache
from tests.helpers.datasets import get_image_set, load_splits, make_pixels, save_image, write_class_directories


@pytest.fixture(scope="module")
def opened_paths():
    paths = []
    is_recording = True
    sys.addaudithook(lambda event, arguments: is_recording and event == "open" and paths.append(str(arguments[0])))
    yield paths
    is_recording = False


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CERTLIGHT_CACHE_DIR", str(tmp_path / "cache"))
    # Files are cached only once they are older than a tick of the file system's clock.
    get_time = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: get_time() + 10**10)
    return write_class_directories(tmp_path / "data", count=20)


@pytest.mark.parametrize("max_resident_bytes", [0, 1 << 30], ids=["streamed", "resident"])
def test_second_job_opens_no_image(max_resident_bytes, root, opened_paths, monkeypatch):
    monkeypatch.setattr("certlight.datamodules.sources.image_directory.MAX_RESIDENT_BYTES", max_resident_bytes)
    expected = load_splits(root)
    assert sum(path.endswith(".png") for path in opened_paths) >= 20
    opened_paths.clear()
    actual = load_splits(root)
    assert not [path for path in opened_paths if path.endswith(".png")]
    assert actual.train.compute_fingerprint() == expected.train.compute_fingerprint()


def test_image_that_changes_but_keeps_its_size_and_time_is_read_again(root):
    path = root / "cat" / "0.png"
    save_image(path, 0, compress_level=0)
    load_splits(root, channels=1, test_fraction=1.0)
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        save_image(path, 999, compress_level=0)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert make_pixels(999).tobytes() in get_image_set(load_splits(root, channels=1, test_fraction=1.0).test)


def test_damaged_or_unwritable_cache_gives_the_same_splits(root, tmp_path, monkeypatch):
    expected = load_splits(root).train.x
    for path in (tmp_path / "cache").iterdir():
        os.truncate(path, path.stat().st_size // 2)
    assert torch.equal(load_splits(root).train.x, expected)
    monkeypatch.setenv("CERTLIGHT_CACHE_DIR", str(root / "cat" / "0.png" / "cache"))
    assert torch.equal(load_splits(root).train.x, expected)


def test_cache_stays_below_its_limit(root, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 5000)
    for key in range(10):
        cache.write_cache_entry(bytes([key]), x=torch.zeros(250).numpy())
    assert 1000 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 5000
