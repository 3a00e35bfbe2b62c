"""The `export` command: weights that load without certlight, and ONNX and VNN-LIB for other verifiers."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import safetensors.torch

from certlight import checkpoints
from certlight.checkpoints import EXPORT_MANIFEST
from certlight.errors import CertlightError, InputError
from certlight.trainers.evaluation.results import get_package_versions
from certlight.trainers.reporting.console import console
from certlight.trainers.runtime.training_record import RECORD_FILE, RECORD_KEY
from certlight.utils.atomic_io import hash_file, open_atomic, write_text

_TORCH_WEIGHTS = "weights.pt"
_SAFETENSORS_WEIGHTS = "weights.safetensors"
_OUTPUT_NAMES = (
    _TORCH_WEIGHTS,
    _SAFETENSORS_WEIGHTS,
    EXPORT_MANIFEST,
    RECORD_FILE,
    "model.onnx",
    "instances.csv",
    "properties",
)
_PREPROCESSING_NOTE = (
    "Scale image files to `image_resize.scaled_size` and center-crop them to `image_resize.size`. Resize bilinearly to "
    "`resize`, then subtract `mean` and divide by `std`. Skip what is null. model.onnx takes inputs of `input_shape`, "
    "and has the remaining steps inside."
)


def export_weights(run: Path, output_directory: Path | None = None) -> Path:
    """Write the backbone's state dict in two formats, and a model.json that describes it. Return their directory."""
    checkpoint_path = checkpoints.get_weights_path(run)
    state, model_config = checkpoints.read_weights(checkpoint_path)
    if model_config is None:
        raise InputError(f"{checkpoint_path} was not written by certlight.")
    output_directory = output_directory or checkpoint_path.parent / "export"
    checkpoint_hash = hash_file(checkpoint_path)
    _check_output_directory(output_directory, checkpoint_hash)

    state = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    checkpoints.save_checkpoint(state, output_directory / _TORCH_WEIGHTS)
    with open_atomic(output_directory / _SAFETENSORS_WEIGHTS) as file:
        file.write(safetensors.torch.save(state))
    # With these, evaluating the export also excludes the samples that the run was trained on.
    training_samples = checkpoints.load_checkpoint(checkpoint_path).get("certlight", {}).get(RECORD_KEY)
    if training_samples is not None:
        checkpoints.save_checkpoint(training_samples, output_directory / RECORD_FILE)
    manifest = {
        "format": checkpoints.CHECKPOINT_FORMAT,
        "network": dataclasses.asdict(model_config),
        "preprocessing": _PREPROCESSING_NOTE,
        "sha256": {name: hash_file(output_directory / name) for name in (_TORCH_WEIGHTS, _SAFETENSORS_WEIGHTS)},
        "checkpoint": {"file": checkpoint_path.name, "sha256": checkpoint_hash},
        "versions": get_package_versions(),
    }
    write_text(output_directory / EXPORT_MANIFEST, json.dumps(manifest, indent=2) + "\n")
    return output_directory


def _check_output_directory(directory: Path, checkpoint_hash: str) -> None:
    """Reject a directory in which the export would overwrite anything but an export of the same checkpoint."""
    manifest_path = directory / EXPORT_MANIFEST
    if manifest_path.is_file() and checkpoint_hash in manifest_path.read_text("utf-8", errors="replace"):
        return
    for name in _OUTPUT_NAMES:
        if (directory / name).exists():
            raise InputError(f"{directory} already holds another {name}. Choose another --out.")


def export_run(
    run: Path,
    *,
    out: Path | None = None,
    properties: Literal["undecided", "all", "none"] | None = None,
    timeout: int = 300,
    overrides: Sequence[str] = (),
) -> None:
    """Write weights that load without certlight, and ONNX and VNN-LIB files for other verifiers.

    Args:
        run: A run directory, or one of its checkpoints.
        out: The output directory. By default the run's subdirectory export/.
        properties: Which samples get a VNN-LIB file. By default the undecided ones, if the run allows ONNX and VNN-LIB.
        timeout: The timeout of each instance, in seconds.
        overrides: --section.key VALUE overrides the run's config, as for evaluate.
    """
    output_directory = export_weights(run, out)
    console.print(
        f"Wrote {_TORCH_WEIGHTS}, {_SAFETENSORS_WEIGHTS} and {EXPORT_MANIFEST} in {output_directory}", soft_wrap=True
    )
    from certlight.trainers.commands.export_vnncomp import BenchmarkExport  # only this needs the data and the network

    try:
        benchmark = BenchmarkExport(run, overrides, output_directory)
        benchmark.write_model()
        console.print("Wrote model.onnx")
        if properties != "none":
            property_count = benchmark.write_properties(properties != "all", timeout)
            console.print(f"Wrote instances.csv and {property_count} VNN-LIB files in properties/")
    except CertlightError as error:
        if properties or overrides:
            raise
        console.print(f"Nothing more was written. {error}", soft_wrap=True)
