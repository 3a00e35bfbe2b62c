"""Reads the arrays of an .npz file, after checking from their headers that they exist and fit in memory."""

import io
import math
import os
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from certlight.errors import InputError, require

# Arrays that expand by more than this ratio may total at most `MAX_EXPANDED_BYTES`. Images compress far less.
MAX_COMPRESSION_RATIO = 200
MAX_EXPANDED_BYTES = 512 << 20
_MAX_HEADER_BYTES = 1 << 14
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ArrayHeader(NamedTuple):
    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * max(1, self.dtype.itemsize)


def read_headers(path: Path) -> dict[str, ArrayHeader]:
    """Return the header of each array in the .npz file `path`, by name."""
    require(zipfile.is_zipfile(path), f"{path} is not an .npz archive; write it with numpy.savez.")
    headers = {}
    with _open_archive(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                headers[member.filename.removesuffix(".npy")] = _read_header(archive, member)
    return headers


def read_arrays(path: Path, headers: Sequence[ArrayHeader]) -> list[NDArray[Any]]:
    """Return the arrays of `headers`, or raise before allocating any if they are too large."""
    _check_sizes(path, headers)
    arrays = []
    with _open_archive(path) as archive:
        for header in headers:
            with archive.open(header.member.filename) as file:
                arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    return arrays


def get_memory_limit() -> int:
    """Return the bytes of physical memory, or the container's limit if that is lower."""
    limits = [sys.maxsize]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for limit_file in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(limit_file).read_text()))
    return min(limits)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> ArrayHeader:
    # zipfile does not bound what one read decompresses with the other methods.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is not compressed as numpy.savez_compressed does it")
    with archive.open(member) as file:
        prefix = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    is_version_1 = np.lib.format.read_magic(prefix) == (1, 0)
    read_array_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_array_header(prefix)
    header = ArrayHeader(member, shape, dtype)
    stored_bytes = member.file_size - prefix.tell()
    if min(shape, default=0) < 0 or (header.byte_count > stored_bytes and not dtype.hasobject):
        raise ValueError(
            f"{member.filename} declares the shape {shape} of {dtype}, which takes {header.byte_count:,} bytes, but "
            f"holds {stored_bytes:,}"
        )
    return header


def _check_sizes(path: Path, headers: Sequence[ArrayHeader]) -> None:
    file_bytes = path.stat().st_size
    expanded_bytes = sum(
        header.byte_count
        for header in headers
        if header.byte_count > MAX_COMPRESSION_RATIO * min(header.member.compress_size, file_bytes)
    )
    require(
        expanded_bytes <= MAX_EXPANDED_BYTES,
        f"{path} has {file_bytes:,} bytes, but would expand to {expanded_bytes:,}, more than {MAX_COMPRESSION_RATIO} "
        "times its size. If the data is genuine, write it with numpy.savez, without compression.",
    )
    # Every type but uint8 and float32 is converted, which takes a copy of up to 4 bytes an element.
    copy_bytes = sum(4 * math.prod(header.shape) for header in headers if header.dtype not in (np.uint8, np.float32))
    required_bytes = copy_bytes + sum(header.byte_count for header in headers)
    memory_bytes = get_memory_limit()
    require(
        required_bytes <= memory_bytes,
        f"{path} needs {required_bytes:,} bytes of memory, but the limit is {memory_bytes:,}. Store the samples in a "
        "directory, which is streamed.",
    )
