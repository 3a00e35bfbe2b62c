"""The data of the examples: the subset of Fashion-MNIST that ships with certlight, so that nothing is downloaded."""

from importlib.resources import files

import numpy as np
import torch
from torch.utils.data import TensorDataset


def load_dataset(split: str, sample_count: int | None = None) -> TensorDataset:
    """Return the first `sample_count` samples of `split`, which is train or test. Images are (1, 28, 28), in [0, 1]."""
    with np.load(files("certlight.datamodules.embedded") / "fashion_mnist.npz") as arrays:
        x = torch.from_numpy(arrays[f"x_{split}"][:sample_count])
        y = torch.from_numpy(arrays[f"y_{split}"][:sample_count])
    return TensorDataset(x.unsqueeze(1) / 255, y.long())
