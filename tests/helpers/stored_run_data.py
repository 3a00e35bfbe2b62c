"""The data sets on which the stored runs were trained. Never change them: the runs cannot be written again."""

from pathlib import Path

import numpy as np
from PIL import Image

EMBEDDED_PATH = Path(__file__).parents[2] / "datamodules" / "embedded" / "fashion_mnist.npz"
CLASS_COUNT = 3


def write_stored_run_data(directory):
    """Write split.npz, no_validation.npz and images/, with 7x7 images of three classes, into `directory`."""
    with np.load(EMBEDDED_PATH) as archive:
        x = archive["x_train"][:, ::4, ::4]
        y = archive["y_train"]
    x = x[y < CLASS_COUNT]
    y = y[y < CLASS_COUNT]
    arrays = {"x_train": x[:160], "y_train": y[:160], "x_test": x[160:200], "y_test": y[160:200]}
    np.savez(directory / "no_validation.npz", **arrays)
    np.savez(directory / "split.npz", **arrays, x_val=x[200:220], y_val=y[200:220])
    for index in range(200):
        path = directory / "images" / f"class_{y[index]}" / f"{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index]).save(path)
