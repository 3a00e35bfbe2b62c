"""Exports a run as a benchmark for other verifiers, in VNN-COMP's layout: model.onnx, properties/ and instances.csv."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from certlight.checkpoints import get_weights_path
from certlight.errors import InputError
from certlight.threats import NormBall
from certlight.trainers.evaluation.previous_results import load_previous_results
from certlight.trainers.runtime.jobs import parse_evaluation_job, start_single_device_job
from certlight.utils.atomic_io import hash_file, open_atomic, write_text
from certlight.vnnlib import format_property, to_onnx

MODEL_FILE = "model.onnx"
INSTANCES_FILE = "instances.csv"
PROPERTIES_DIRECTORY = "properties"


class BenchmarkExport:
    """Loads `run` on the CPU as `evaluate` would with the same `overrides`, and writes to `output_directory`."""

    def __init__(self, run: Path, overrides: Sequence[str], output_directory: Path) -> None:
        request = parse_evaluation_job([str(run), *overrides, "--trainer.accelerator=cpu"])
        self._job = start_single_device_job(request, "Exporting")
        self._weights_path = get_weights_path(request.weights or run)
        self._output_directory = output_directory

    def write_model(self) -> None:
        """Write the classifier, with its preprocessing, as ONNX."""
        model = to_onnx(self._job.context.classifier, self._job.context.example)
        with open_atomic(self._output_directory / MODEL_FILE) as file:
            file.write(model)

    def write_properties(self, undecided_only: bool, timeout: int) -> int:
        """Write instances.csv and one VNN-LIB file for each sample, named by its index. Return their number.

        Args:
            undecided_only: Whether to omit the samples that the run's evaluation has decided.
            timeout: The timeout of each instance, in seconds.
        """
        config = self._job.config
        context = self._job.context
        threat = config.threat
        if not (isinstance(threat, NormBall) and threat.is_box):
            raise InputError(f"VNN-LIB properties are boxes, and so need a linf threat; got {threat}.")
        split = config.evaluation.split
        if undecided_only:
            indices = self._load_undecided_indices()
        else:
            indices = context.select_indices(split, config.evaluation.attacked_count)
        index_batches = indices.split(context.data.evaluation_batch_size) if len(indices) else ()
        class_count = len(context.model_config.classes)
        for batch_indices, (x, y) in zip(index_batches, context.data.read_batches(split, index_batches), strict=True):
            # In float64, so that the box is not changed by float32 rounding.
            lower, upper = threat.get_input_bounds(x.double())
            for position, index in enumerate(batch_indices.tolist()):
                text = format_property(lower[position], upper[position], int(y[position]), class_count)
                write_text(self._output_directory / PROPERTIES_DIRECTORY / f"{index}.vnnlib", text)
        lines = [f"{MODEL_FILE},{PROPERTIES_DIRECTORY}/{index}.vnnlib,{timeout}\n" for index in indices.tolist()]
        write_text(self._output_directory / INSTANCES_FILE, "".join(lines))
        return len(indices)

    def _load_undecided_indices(self) -> Tensor:
        """Return the ascending indices of the samples that the stored evaluation left undecided."""
        config = self._job.config
        directory = Path(config.evaluation.earlier or self._job.request.parent_directory)
        split = self._job.context.data.get_split(config.evaluation.split)
        results = load_previous_results(directory, config, config.threat, hash_file(self._weights_path), split)
        return results[-1].rank_undecided_samples().sort().values
