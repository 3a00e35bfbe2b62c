"""Identifies a weights file by its contents and loads it, without running anything from it."""

import errno
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from certlight.errors import InputError, require
from certlight.utils.torch_pickle import UnsupportedObjectError, read_legacy_checkpoint, read_zip_checkpoint

_HEADER_BYTES = 1 << 16
_ZIP_SIGNATURE = b"PK\x03\x04"
# The pickled magic number of torch before 1.6, which follows the opcodes for the protocol and the frame.
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000
_HINT = (
    "Save weights with torch.save(network.state_dict(), path), or load this file in your own function (network.name)."
)

_FORMATS_BY_PREFIX = {
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` downloads the weights)",
    b"\x89HDF": "an HDF5 file, such as Keras writes",
    b"\x93NUMPY": "a NumPy .npy array",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "a gzip archive",
    b"BZh": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x80": "a pickle that torch.save did not write",
}
_FORMATS_BY_RECORD = {
    "constants.pkl": "a TorchScript archive, which holds code",
    "archive_format": "a torch.export archive",
    "extern_modules": "a torch.package archive, which holds code",
    "model.weights.h5": "a Keras archive",
}


class DamagedFileError(InputError):
    """A file in a supported format is truncated or corrupt."""


def load_tensor_file(path: Path) -> Any:
    """Return the tensors and plain data in a file of `torch.save` or safetensors, on the CPU.

    Raises:
        DamagedFileError: If the file is truncated or corrupt.
        InputError: If it is missing, has another format, or holds an object that only its own code can rebuild.
    """
    require(path.is_file(), f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    if header.startswith(_ZIP_SIGNATURE):
        return _load_zip_file(path)
    if header.startswith(b"\x80") and _LEGACY_MAGIC in header[:32]:
        with _explain_errors(path, header), path.open("rb") as file:
            return read_legacy_checkpoint(file, path.stat().st_size)
    if header[8:9] == b"{" and int.from_bytes(header[:8], "little") <= _MAX_SAFETENSORS_HEADER_BYTES:
        with _explain_errors(path):
            return load_file(path)

    if not any(header):
        raise DamagedFileError(f"{path} is damaged: it {'starts with zeros' if header else 'is empty'}.")
    if any(signature.startswith(header) for signature in (_ZIP_SIGNATURE, b"\x80\x02" + _LEGACY_MAGIC)):
        raise DamagedFileError(f"{path} is damaged: it ends after {len(header)} bytes.")
    raise _make_format_error(path, _identify_format(header))


def _load_zip_file(path: Path) -> Any:
    with _explain_errors(path), zipfile.ZipFile(path) as archive:
        records = archive.namelist()
        for record in records:
            file_format = _FORMATS_BY_RECORD.get(record.rpartition("/")[2])
            if file_format is not None:
                raise _make_format_error(path, file_format)
        prefix = records[0].partition("/")[0]
        if f"{prefix}/data.pkl" not in records:
            is_npz = all(record.endswith(".npy") for record in records)
            raise _make_format_error(path, "a NumPy .npz archive" if is_npz else f"a zip archive of {records[:3]}")

        # torch's reader knows more tensor types. If it fails, the other one reads the file or finds the cause.
        with suppress(Exception), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
        with archive.open(f"{prefix}/data.pkl") as pickle_file:
            pickle_header = pickle_file.read(_HEADER_BYTES)
        with _explain_errors(path, pickle_header):
            return read_zip_checkpoint(archive, prefix)


@contextmanager
def _explain_errors(path: Path, pickle_header: bytes = b"") -> Iterator[None]:
    """Convert the errors of reading a file whose format is supported. `pickle_header` is the start of its pickle."""
    try:
        yield
    except InputError:
        raise
    except UnsupportedObjectError as error:
        # Every pickled nn.Module has these attributes.
        is_module = b"_parameters" in pickle_header and b"_modules" in pickle_header
        contents = f"a pickled whole module ({error})" if is_module else f"the object {error}"
        raise InputError(f"Cannot read {path}: it holds {contents}, and loading that could run code. {_HINT}") from None
    except MemoryError as error:
        raise InputError(f"Cannot read {path}: it does not fit in memory.") from error
    except Exception as error:  # corrupt data fails in many ways
        reason = " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InputError(f"Cannot read {path}: {reason}.") from error
        raise DamagedFileError(f"{path} is damaged or truncated ({reason}).") from error


def _identify_format(header: bytes) -> str:
    """Describe the format of a file that starts with `header` and is not a weights file."""
    for prefix, file_format in _FORMATS_BY_PREFIX.items():
        if header.startswith(prefix):
            return file_format
    if header[257:262] == b"ustar":
        return "a tar archive, or in the tar format of torch 0.1"
    # An ONNX model starts with the protobuf field of its IR version, and then a field with a higher number.
    if header[:1] == b"\x08" and header[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a", b"\x42"):
        return "an ONNX model"
    text = header[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"<") and b"html" in text:
        return "an HTML page, such as a failed download leaves"
    if text.isascii() and b"\0" not in text:
        return f"text that starts with {header[:40].decode(errors='replace')!r}"
    return f"in an unknown format that starts with {header[:8]!r}"


def _make_format_error(path: Path, file_format: str) -> InputError:
    return InputError(f"Cannot read {path}: it is {file_format}, not a state dict or a safetensors file. {_HINT}")
