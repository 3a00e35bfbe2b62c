"""Compares `train.py evaluate` on a directory of photos with each publisher's own pipeline.

    python -m benchmarks.published_models DIRECTORY [--models NAME ...] [--inputs-only]

DIRECTORY holds the images and a labels.csv of file names and 0-based ImageNet-1k labels. The models are downloaded.
The exit status is 1 if any input or prediction differs.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from certlight.datamodules.sources.image_io import read_image
from certlight.networks import Normalize
from certlight.networks.huggingface import HUGGING_FACE
from certlight.networks.model_config import TIMM, find_library_model

MODELS = ("timm/resnet50.a1_in1k", "hf/microsoft/resnet-50", "hf/google/vit-base-patch16-224")
ROOT = Path(__file__).parents[1]
BATCH_SIZE = 10
# Above the float32 rounding of a normalization, and far below one 8-bit level.
INPUT_TOLERANCE = 1e-5


def load_reference(name: str) -> tuple[Callable[[Image.Image], Tensor], Callable[[Tensor], Tensor]]:
    """Return the publisher's preprocessing and model, loaded as its model card shows."""
    if name.startswith(TIMM):
        import timm

        model: nn.Module = timm.create_model(name.removeprefix(TIMM), pretrained=True).eval()
        return timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=False), model

    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(name.removeprefix(HUGGING_FACE))
    model = AutoModelForImageClassification.from_pretrained(name.removeprefix(HUGGING_FACE))
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0], lambda x: model(x).logits


def preprocess_files(name: str, paths: list[Path]) -> Tensor:
    """Return the (images, 3, height, width) tensor that certlight passes to the backbone."""
    model = find_library_model(name, {})
    resize = model.get_image_resize()
    x = torch.stack([read_image(path, 3, resize.size, resize) for path in paths]) / 255
    return Normalize(*model.get_normalization())(x)


def run_evaluation(name: str, directory: Path) -> dict[str, int]:
    """Return the prediction of `train.py evaluate`, without attacks or certifiers, for each file name."""
    with tempfile.TemporaryDirectory() as output_directory:
        options = {
            "network.name": name,
            "network.pretrained": "true",
            "data.source": directory,
            "threat.eps": "1/255",
            "evaluation.attacks": "[]",
            "evaluation.certifiers": "[]",
            "evaluation.curve": "[]",
            "evaluation.batch_size": BATCH_SIZE,
            "wandb.mode": "disabled",
            "out": output_directory,
        }
        arguments = [f"--{key}={value}" for key, value in options.items()]
        subprocess.run([sys.executable, ROOT / "train.py", "evaluate", *arguments], check=True)
        with Path(output_directory, "samples.csv").open() as file:
            return {Path(row["file"]).name: int(row["prediction"]) for row in csv.DictReader(file)}


@torch.no_grad()
def compare_model(name: str, directory: Path, inputs_only: bool) -> bool:
    """Print the differences from the publisher's pipeline for the model `name`. Return whether there are none."""
    with (directory / "labels.csv").open() as file:
        labels = {file_name: int(label) for file_name, label in list(csv.reader(file))[1:]}
    paths = [directory / file_name for file_name in labels]
    transform, model = load_reference(name)
    expected_inputs = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    input_error = float((preprocess_files(name, paths) - expected_inputs).abs().max())
    print(f"{name}: the largest input difference over {len(paths)} images is {input_error:.1e}", flush=True)
    if inputs_only:
        return input_error <= INPUT_TOLERANCE

    predictions = run_evaluation(name, directory)
    actual = torch.tensor([predictions[file_name] for file_name in labels])
    expected = torch.cat([model(batch).argmax(1) for batch in expected_inputs.split(BATCH_SIZE)])
    equal_count = int((actual == expected).sum())
    accuracy = float((expected == torch.tensor(list(labels.values()))).float().mean())
    print(f"{name}: {equal_count} of {len(paths)} predictions are equal; the publisher's accuracy is {accuracy:.1%}")
    return input_error <= INPUT_TOLERANCE and equal_count == len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--inputs-only", action="store_true", help="Compare the preprocessed tensors only.")
    options = parser.parse_args()
    results = [compare_model(name, options.directory.resolve(), options.inputs_only) for name in options.models]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
