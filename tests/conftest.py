"""Settings and fixtures that all tests share."""

import atexit
import gc
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Tests run in parallel processes on small tensors, so additional threads would only contend for the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Without cached bytecode, each job that a test starts would compile the whole package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, each full pass of which would take half a second."""
    gc.freeze()
    atexit.register(gc.unfreeze)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed_global_rng():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_plot_rendering(request):
    """Build a report's figures but do not render them, which takes a quarter of a short run."""
    if request.node.get_closest_marker("renders_plots"):
        yield
    else:
        with patch("certlight.trainers.reporting.plots.to_svg_uri", return_value="data:,"):
            yield


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["CERTLIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """The path of an .npz of Fashion-MNIST subsampled to 10x10: 192 training, 50 validation and 101 test images."""
    from certlight.datamodules.sources.torchvision_datasets import EMBEDDED

    with np.load(EMBEDDED) as source:
        x = source["x_train"][:, ::3, ::3]
        y = source["y_train"]
        arrays = {"classes": source["classes"]}
    for split, indices in {"train": slice(192), "val": slice(192, 242), "test": slice(242, 343)}.items():
        arrays[f"x_{split}"] = x[indices]
        arrays[f"y_{split}"] = y[indices]
    path = tmp_path_factory.mktemp("data") / "small.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def quick(small_data):
    """The command-line arguments that train quick.yaml on `small_data`."""
    return [f"--config={Path(__file__).with_name('quick.yaml')}", f"--data.source={small_data}"]


@pytest.fixture(scope="session")
def finished_run(quick, tmp_path_factory):
    """The directory of a completed `quick` run. All tests share it and must not modify it."""
    from tests.helpers.cli import run_cli

    return run_cli(*quick, "--evaluation.curve=[0.5, 1, 2]", out=tmp_path_factory.mktemp("runs") / "finished")
