"""Small data sets on disk, and the loading of their splits."""

from pathlib import Path

import numpy as np
from PIL import Image

from certlight.datamodules import DataModule, DataSettings


def make_pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (10, 10), np.uint8)


def save_image(path, seed, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_pixels(seed)).save(path, **options)


def write_class_directories(root, classes=("cat", "dog"), count=60, first_seed=0):
    """Write `count` different images, dealt in turn to the directories `classes`."""
    for index in range(count):
        save_image(root / classes[index % len(classes)] / f"{first_seed + index}.png", first_seed + index)
    return root


def load_splits(source, **settings):
    data = DataModule(DataSettings(str(source), **settings))
    data.setup()
    return data.splits


def get_image_set(split):
    return {image.numpy().tobytes() for image in split.x}


def get_label_names(splits, name):
    return [splits.classes[label] for label in getattr(splits, name).y.tolist()]
