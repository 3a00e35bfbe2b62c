"""64-bit digests that identify a sample by its content, whatever its name or position."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from certlight.datamodules.cache import read_cache_entry, write_cache_entry
from certlight.errors import InputError

_DIGEST_BYTES = 8
_CHUNK_ELEMENTS = 1 << 22
_READ_BYTES = 1 << 20
_FILES_PER_TASK = 256
_READER_THREADS = 8
_NANOSECONDS_PER_SECOND = 10**9
# A file that changed within one tick of its file system's clock can change again and keep its timestamps.
_FINE_CLOCK_TICK_NANOSECONDS = 20_000_000
_COARSE_CLOCK_TICK_NANOSECONDS = 2 * _NANOSECONDS_PER_SECOND


def hash_samples(x: Tensor) -> Tensor:
    """Return the (samples,) digests of the values of `x`. An 8-bit image has the same digest as uint8 and as float."""
    digests = []
    for chunk in x.detach().flatten(1).split(max(1, _CHUNK_ELEMENTS // max(1, x[:1].numel()))):
        rows = _to_canonical_rows(chunk.cpu())
        digests += [hashlib.sha256(row).digest()[:_DIGEST_BYTES] for row in rows]
    return _to_tensor(digests)


def _to_canonical_rows(x: Tensor) -> list[bytes]:
    if not x.is_floating_point():
        return [row.tobytes() for row in x.numpy()]
    x = x.float()
    levels = (x * 255).round().clamp(0, 255)
    is_8_bit = ((x - levels / 255).abs().amax(1) < 1e-7).tolist()
    rows = zip(levels.to(torch.uint8).numpy(), x.numpy(), is_8_bit, strict=True)
    return [(pixels if is_pixels else values).tobytes() for pixels, values, is_pixels in rows]


def hash_files(root: Path, names: Sequence[str]) -> Tensor:
    """Return the (files,) digests of the bytes of the files `names` under `root`.

    A file is read only if the cache has no digest for its path, size, modification time and status change time.
    """
    cache_key = b"file digests " + os.fsencode(root.resolve())
    entry = read_cache_entry(cache_key)
    cached_digests = {} if entry is None else dict(entry["pairs"].tolist())
    start_time = time.time_ns()
    paths = [os.path.join(root, name) for name in names]
    try:
        file_keys = [_get_file_key(name, os.stat(path), start_time) for name, path in zip(names, paths, strict=True)]
        missing_indices = [index for index, key in enumerate(file_keys) if key not in cached_digests]
        new_digests = _read_file_digests([paths[index] for index in missing_indices])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    digests = torch.tensor([cached_digests.get(key, 0) for key in file_keys], dtype=torch.long)
    if missing_indices:
        digests[missing_indices] = new_digests
        # Earlier digests stay, because a job may hash only one split of the directory.
        cached_digests.update(zip(file_keys, digests.tolist(), strict=True))
        cached_digests.pop(None, None)
        write_cache_entry(cache_key, pairs=np.array(list(cached_digests.items()), np.int64).reshape(-1, 2))
    return digests


def _get_file_key(name: str, status: os.stat_result, current_time: int) -> int | None:
    """Return a number that changes whenever the file does, or None if it changed too recently to be sure of that."""
    has_fine_clock = status.st_ctime_ns % _NANOSECONDS_PER_SECOND != 0
    clock_tick = _FINE_CLOCK_TICK_NANOSECONDS if has_fine_clock else _COARSE_CLOCK_TICK_NANOSECONDS
    if abs(current_time - status.st_ctime_ns) < clock_tick:
        return None
    description = os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return int.from_bytes(hashlib.sha256(description).digest()[:_DIGEST_BYTES], signed=True)


def _read_file_digests(paths: Sequence[str]) -> Tensor:
    def hash_chunk(start: int) -> list[bytes]:
        return [_hash_file(path) for path in paths[start : start + _FILES_PER_TASK]]

    # Threads hide the latency of a network file system.
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        chunks = pool.map(hash_chunk, range(0, len(paths), _FILES_PER_TASK))
        return _to_tensor([digest for chunk in chunks for digest in chunk])


def _hash_file(path: str) -> bytes:
    # `hashlib.file_digest` allocates a buffer for each file, which costs more than hashing a small image.
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for block in iter(lambda: file.read(_READ_BYTES), b""):
            digest.update(block)
    return digest.digest()[:_DIGEST_BYTES]


def _to_tensor(digests: Sequence[bytes]) -> Tensor:
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").astype(np.int64))


def find_matches(digests: Tensor, other_digests: Tensor) -> Tensor:
    """Return the (samples,) mask of the rows of `digests`, of shape (samples, kinds), that occur in `other_digests`."""
    return torch.isin(digests, other_digests.flatten()).any(1)
