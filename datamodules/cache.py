"""A per-user cache of arrays that are expensive to derive from a data set. Any entry may be deleted at any time."""

import hashlib
import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CACHE_BYTES = 4 << 30


def get_cache_directory() -> Path:
    """Return `$CERTLIGHT_CACHE_DIR`, or else the directory `certlight` in the user's cache directory."""
    user_cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CERTLIGHT_CACHE_DIR") or os.path.join(user_cache_directory, "certlight"))


def read_cache_entry(key: bytes) -> dict[str, NDArray[Any]] | None:
    """Return the arrays stored under `key`, or None if the entry is missing or damaged."""
    path = _get_entry_path(key)
    try:
        with path.open("rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by modification time
    return arrays


def write_cache_entry(key: bytes, **arrays: Any) -> None:
    """Store `arrays` under `key`. A cache that is read-only or full is not an error."""
    path = _get_entry_path(key)
    with suppress(OSError):
        # Entries hold the user's images, so that only the user may read them.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Several ranks may write the same entry, and each needs a temporary file of its own.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete_on_close=False) as file:
            np.savez(file, **arrays)
            file.close()
            os.replace(file.name, path)
        _evict_entries(path.parent)


def _get_entry_path(key: bytes) -> Path:
    return get_cache_directory() / f"{hashlib.sha256(key).hexdigest()}.entry"


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries until the rest take at most `MAX_CACHE_BYTES`."""
    total_bytes = 0
    for path in sorted(directory.glob("*.entry"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        total_bytes += path.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink()
