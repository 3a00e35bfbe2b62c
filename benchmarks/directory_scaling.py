"""Times the listing, hashing, decoding and splitting of image directories, for a first and a second job.

python -m benchmarks.directory_scaling [IMAGE_COUNT ...]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from certlight.datamodules import DataModule, DataSettings
from certlight.trainers.runtime.performance import tune_process

CLASS_COUNT = 100
IMAGE_SIZE = 32
# At this size the pixels exceed the resident limit, so that nothing is decoded before training.
STREAMED_SIZE = 512


def write_images(root: Path, image_count: int) -> None:
    """Write random images in class directories, and a table that gives the same labels."""
    rng = np.random.default_rng(image_count)
    for label in range(CLASS_COUNT):
        (root / f"class_{label}").mkdir(parents=True)
    rows = ["file,label"]
    for index in range(image_count):
        label = f"class_{index % CLASS_COUNT}"
        pixels = rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        Image.fromarray(pixels).save(root / label / f"{index}.png", compress_level=0)
        rows.append(f"{label}/{index}.png,{label}")
    (root / "labels.csv").write_text("\n".join(rows))


def time_setup(settings: DataSettings) -> float:
    start_time = time.perf_counter()
    DataModule(settings).setup()
    return time.perf_counter() - start_time


def main() -> None:
    tune_process()  # as every job does
    print("| Images | Labels | Pixels | First job (s) | Second job (s) |\n|---|---|---|---|---|")
    for image_count in map(int, sys.argv[1:] or (10_000, 100_000)):
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory, "images")
            write_images(root, image_count)
            cases = {
                "directories | streamed": DataSettings(str(root), label_table="none", image_size=STREAMED_SIZE),
                "table | streamed": DataSettings(str(root), image_size=STREAMED_SIZE),
                "directories | decoded": DataSettings(str(root), label_table="none"),
            }
            for index, (name, settings) in enumerate(cases.items()):
                os.environ["CERTLIGHT_CACHE_DIR"] = str(Path(directory, f"cache-{index}"))
                print(f"| {image_count:,} | {name} | {time_setup(settings):.2f} | {time_setup(settings):.2f} |")


if __name__ == "__main__":
    main()
