"""A directory of images as splits: decoded once if it is small, and streamed if it is not."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor

from certlight import __version__
from certlight.datamodules.cache import read_cache_entry, write_cache_entry
from certlight.datamodules.read_options import ReadOptions
from certlight.datamodules.settings import DataSettings
from certlight.datamodules.sources.file_splits import build_file_splits, list_files, order_files
from certlight.datamodules.sources.image_io import ImageFiles, find_common_size
from certlight.datamodules.sources.listing import IMAGES
from certlight.datamodules.splits import Split, Splits, TensorSplit
from certlight.datamodules.streaming import BatchStream, StreamedSplit
from certlight.errors import InputError

MAX_RESIDENT_BYTES = 2 << 30
_SIZE_PROBE_COUNT = 256
_IMAGES_PER_TASK = 64
# Threads pay only where decoding, which releases the interpreter lock, outweighs the Python around it.
_MIN_THREADED_PIXEL_COUNT = 64 * 64 + 1


def load_image_directory(root: Path, settings: DataSettings, options: ReadOptions) -> Splits:
    """Return the splits that the directory `root` defines."""
    listing = list_files(root, settings, IMAGES)
    channels = settings.channels or 3
    size = _get_configured_size(settings, options)
    entries = listing.entries
    if size is not None and not options.needs_training_split and not _is_resident(len(entries), channels, size):
        entries = [entry for entry in entries if entry.split != "train"] or entries
    entries, digests = order_files(root, entries, by_name=settings.split_version == 1)
    image_size = size or _find_common_size(root, [entry.name for entry in entries], digests)

    def build_split(names: list[str], y: Tensor, file_digests: Tensor) -> Split:
        files = ImageFiles(root, names, y, channels, image_size, options.image_resize, options.drops_alpha)
        if not _is_resident(len(listing.entries), channels, image_size):
            stream = BatchStream(files, settings.workers)
            return StreamedSplit(stream, torch.arange(len(names)), y, file_digests[:, None], names)
        decoding = (__version__, PIL.__version__, channels, image_size, options.image_resize, options.drops_alpha)
        return TensorSplit(_load_pixels(files, file_digests, repr(decoding)), y, names, file_digests)

    splits = build_file_splits(listing, entries, digests, settings, build_split)
    splits.applied_keys |= {"image_size", "channels"}
    if len(entries) < len(listing.entries):
        unread_count = len(listing.entries) - len(entries)
        splits.notes.append(f"The {unread_count:,} training images ({splits.origins['train']}) are not read.")
    return splits


def _get_configured_size(settings: DataSettings, options: ReadOptions) -> tuple[int, int] | None:
    size = settings.image_size if options.image_resize is None else options.image_resize.size
    if size is None:
        return None
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _is_resident(image_count: int, channels: int, size: tuple[int, int]) -> bool:
    return image_count * channels * math.prod(size) <= MAX_RESIDENT_BYTES


def _find_common_size(root: Path, names: list[str], file_digests: Tensor) -> tuple[int, int]:
    """Return the default (height, width) for the first of the images `names`, from the cache if it is there."""
    cache_key = f"size {__version__}".encode() + file_digests[:_SIZE_PROBE_COUNT].numpy().tobytes()
    entry = read_cache_entry(cache_key)
    if entry is not None:
        height, width = entry["size"].tolist()
        return height, width
    size = find_common_size([root / name for name in names[:_SIZE_PROBE_COUNT]])
    write_cache_entry(cache_key, size=size)
    return size


def _load_pixels(files: ImageFiles, file_digests: Tensor, decoding: str) -> Tensor:
    """Return the pixels of `files`, from the cache if the same bytes were decoded in the way `decoding` describes."""
    cache_key = f"pixels {decoding}".encode() + file_digests.numpy().tobytes()
    entry = read_cache_entry(cache_key)
    if entry is not None:
        return torch.from_numpy(entry["x"])
    try:
        x = _decode_images(files)
    except MemoryError as error:
        raise InputError(
            f"{len(files.names):,} images of {files.size[0]}x{files.size[1]} pixels do not fit in memory. Lower "
            "data.image_size."
        ) from error
    write_cache_entry(cache_key, x=x.numpy())
    return x


def _decode_images(files: ImageFiles) -> Tensor:
    x = torch.from_numpy(np.empty((len(files.names), files.channels, *files.size), np.uint8))  # raises MemoryError

    def decode_chunk(indices: Tensor) -> None:
        for index in indices.tolist():
            x[index] = files[index][0]

    thread_count = torch.get_num_threads() if math.prod(files.size) >= _MIN_THREADED_PIXEL_COUNT else 1
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(decode_chunk, torch.arange(len(x)).split(_IMAGES_PER_TASK)))
    return x
