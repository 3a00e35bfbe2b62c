"""The files that verifiers exchange: ONNX networks, VNN-LIB properties, and counterexamples."""

import logging
import re
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from certlight.classifier import Classifier
from certlight.errors import InputError, require
from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.importing import import_extra

# `(X_3 0.5)` or `(X_3 (- 0.5))`. The groups are the input's index, the separate minus sign and the number.
_ASSIGNMENT_PATTERN = re.compile(r"\(\s*X_(\d+)\s+(?:\(\s*(-)\s*)?([^\s()]+)\s*\)")


def to_onnx(network: nn.Module, x: Tensor) -> bytes:
    """Serialize `network`, in evaluation mode, as an ONNX model from `input` to `logits`.

    The input has the shape of the batch `x`, with a dynamic batch size.
    """
    require(not isinstance(network, Classifier), f"The defense {type(network).__name__} cannot be written as ONNX.")
    import_extra("onnxscript", "onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example_input = torch.cat([x[:1], x[:1]])
    try:
        with use_evaluation_mode(network), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                (example_input,),
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                input_names=["input"],
                output_names=["logits"],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise InputError(f"Cannot write this network as ONNX: {reason}") from error
    assert program is not None
    return program.model_proto.SerializeToString()


def format_property(lower: Tensor, upper: Tensor, label: int, class_count: int) -> str:
    """Return a VNN-LIB property that is satisfiable if an input in the box scores another class as high as `label`.

    The variables X_i are the elements of the flattened input, between `lower` and `upper`.
    """
    lines = [f"; The label is {label}."]
    lines += [f"(declare-const X_{index} Real)" for index in range(lower.numel())]
    lines += [f"(declare-const Y_{index} Real)" for index in range(class_count)]
    bounds = zip(lower.flatten().tolist(), upper.flatten().tolist(), strict=True)
    for index, (lower_bound, upper_bound) in enumerate(bounds):
        lines.append(f"(assert (<= X_{index} {_format_decimal(upper_bound)}))")
        lines.append(f"(assert (>= X_{index} {_format_decimal(lower_bound)}))")
    clauses = [
        f"    (and (>= Y_{other_class} Y_{label}))" for other_class in range(class_count) if other_class != label
    ]
    return "\n".join([*lines, "(assert (or", *clauses, "))", ""])


def _format_decimal(value: float) -> str:
    """Format `value` with every significant digit and no exponent, which VNN-LIB does not allow."""
    return np.format_float_positional(value, trim="0")


def read_examples(path: Path) -> dict[int, Tensor]:
    """Return the adversarial examples in `path` by sample index.

    `path` is an .npz file with `indices` and `x`, or a directory of VNN-COMP result files. The number in the name of a
    result file is the index. A file that assigns no X, such as `unsat`, is skipped.
    """
    require(path.exists(), f"There is no file or directory {path}.")
    try:
        indexed_examples = _read_result_directory(path) if path.is_dir() else _read_npz(path)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read the examples in {path}: {error}.") from error
    require(indexed_examples, f"{path} holds no examples.")
    examples = {}
    for index, example in indexed_examples:
        require(index not in examples, f"{path} holds two examples for sample {index}; at most one is allowed.")
        require(example.isfinite().all(), f"The example for sample {index} in {path} is not finite.")
        examples[index] = example
    return examples


def _read_npz(path: Path) -> list[tuple[int, Tensor]]:
    require(zipfile.is_zipfile(path), f"{path} is neither an .npz archive nor a directory.")
    with np.load(path, allow_pickle=False) as archive:
        require(
            {"indices", "x"} <= set(archive.files),
            f"{path} needs the arrays 'indices' and 'x'; it has {archive.files}.",
        )
        indices = archive["indices"]
        x = archive["x"]
    require(indices.dtype.kind in "iu", f"{path}: 'indices' must hold integers; got {indices.dtype}.")
    require(
        indices.shape == x.shape[:1],
        f"{path}: 'indices' must have the shape {x.shape[:1]}, one for each row of 'x'; got {indices.shape}.",
    )
    require(
        x.dtype.kind == "f", f"{path}: 'x' must be floating point, in the network's own input range; got {x.dtype}."
    )
    return list(zip(indices.tolist(), torch.from_numpy(x.astype(np.float64)), strict=True))


def _read_result_directory(directory: Path) -> list[tuple[int, Tensor]]:
    indexed_examples = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or not path.is_file():
            continue
        assignments = _ASSIGNMENT_PATTERN.findall(_read_result_text(path))
        values = {int(index): float(sign + number) for index, sign, number in assignments}
        if not values:
            continue
        name_numbers = re.findall(r"\d+", path.name)
        require(
            len(name_numbers) == 1,
            f"The name of {path} must hold one number, its sample's index; it holds {len(name_numbers)}.",
        )
        require(
            max(values) == len(values) - 1,
            f"{path} does not assign every input: it assigns {len(values)} of X_0 to X_{max(values)}.",
        )
        example = torch.tensor([values[index] for index in sorted(values)], dtype=torch.float64)
        indexed_examples.append((int(name_numbers[0]), example))
    return indexed_examples


def _read_result_text(path: Path) -> str:
    message = f"{path} is not UTF-8 text. Unpack or convert it, or move it out of the directory."
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(message) from error
    # UTF-16 text without a byte order mark decodes as UTF-8 with null characters.
    require("\0" not in text, message)
    return text
