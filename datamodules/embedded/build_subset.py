"""Build fashion_mnist.npz from the IDX files: `python -m certlight.datamodules.embedded.build_subset [DIRECTORY]`.

It keeps the first 10,000 images of the training split and the first 2,000 of the test split. The default directory is
where Debian's dataset-fashion-mnist installs the files.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def read_idx(path: Path, header_bytes: int) -> NDArray[np.uint8]:
    """Return the flat contents of a gzipped IDX file, without its header."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def build_subset(directory: Path, output_path: Path) -> None:
    """Write the first images and labels of the IDX files in `directory` to the .npz file `output_path`."""
    arrays = {}
    for split, prefix, count in (("train", "train", 10_000), ("test", "t10k", 2_000)):
        arrays[f"x_{split}"] = read_idx(directory / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:count]
        arrays[f"y_{split}"] = read_idx(directory / f"{prefix}-labels-idx1-ubyte.gz", 8)[:count]
    np.savez_compressed(output_path, allow_pickle=False, classes=np.array(CLASSES), **arrays)


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"
    build_subset(Path(source), Path(__file__).with_name("fashion_mnist.npz"))
