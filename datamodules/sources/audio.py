"""Directories of WAV and FLAC files, and the Free Spoken Digit Dataset, as clips of one rate and length."""

import math
import re
from collections import Counter
from pathlib import Path

from torch import Tensor

from certlight.audio.clips import MAX_SECONDS, SUFFIXES, padded, read_clip, read_header
from certlight.datamodules.settings import LAYOUT_KEYS, DataSettings
from certlight.datamodules.sources.file_splits import build_file_splits, list_files, order_files
from certlight.datamodules.sources.listing import Entry, FileKind, Listing
from certlight.datamodules.splits import Split, Splits, TensorSplit
from certlight.errors import require

_MAX_BYTES = 8 << 30
_BYTES_PER_VALUE = 4
_SPOKEN_DIGIT = re.compile(r"(?P<digit>\d)_(?P<speaker>[^_]+)_(?P<take>\d+)\.wav", re.IGNORECASE)


def load_audio_directory(root: Path, settings: DataSettings) -> Splits:
    """Return the splits that the directory `root` defines."""
    listing = list_files(root, settings, FileKind("clip", SUFFIXES))
    return _load_clips(root, listing, settings, by_name=settings.split_version == 1)


def load_spoken_digits(settings: DataSettings) -> Splits:
    """Return the Free Spoken Digit Dataset. Takes 0 to 4 are its own test split, and takes 5 to 9 validate."""
    label = settings.args.get("label", "digit")
    require(
        settings.args.keys() <= {"label"} and label in ("digit", "speaker"),
        f"The only data.args of fsdd is label, which is digit or speaker; got {settings.args}.",
    )
    root = Path(settings.root).expanduser() / "fsdd"
    if (root / "recordings").is_dir():
        root = root / "recordings"
    matches = filter(None, (_SPOKEN_DIGIT.fullmatch(path.name) for path in root.glob("*")))
    entries = [Entry(match[0], match[label], _get_take_split(int(match["take"]))) for match in matches]
    require(
        entries,
        f"There are no spoken digits in {root}. Put github.com/Jakobovski/free-spoken-digit-dataset there, or set "
        "data.root.",
    )
    origins = {"train": "takes from 10", "val": "takes 5 to 9", "test": "takes 0 to 4"}
    splits = _load_clips(root, Listing(entries, origins, f"the {label} in each file name", {}), settings, by_name=True)
    splits.applied_keys = splits.applied_keys.difference(LAYOUT_KEYS) | {"args"}
    return splits


def _get_take_split(take: int) -> str:
    if take < 5:
        return "test"
    return "val" if take < 10 else "train"


def _load_clips(root: Path, listing: Listing, settings: DataSettings, by_name: bool) -> Splits:
    entries, digests = order_files(root, listing.entries, by_name)
    sample_rate, length = _choose_clip_format(root, entries, settings)

    def build_split(names: list[str], y: Tensor, file_digests: Tensor) -> Split:
        clips = [read_clip(root / name, sample_rate, length) for name in names]
        return TensorSplit(padded(clips, length), y, names, file_digests)

    splits = build_file_splits(listing, entries, digests, settings, build_split)
    splits.sample_rate = sample_rate
    splits.applied_keys |= {"audio", "seconds"}
    return splits


def _choose_clip_format(root: Path, entries: list[Entry], settings: DataSettings) -> tuple[int, int]:
    """Return the sample rate of the clips, and their length in audio samples."""
    headers = {entry.name: read_header(root / entry.name) for entry in entries}
    rate_counts = Counter(rate for rate, _ in headers.values())
    sample_rate = settings.sample_rate or max(rate_counts, key=lambda rate: (rate_counts[rate], rate))
    longest_name = max(headers, key=lambda name: headers[name][1])
    seconds = settings.seconds or headers[longest_name][1]
    require(
        seconds <= MAX_SECONDS,
        f"{root / longest_name} lasts {seconds:.0f} s, and the limit is {MAX_SECONDS} s. Set data.seconds.",
    )
    length = math.ceil(round(seconds * sample_rate, 6))
    require(
        _BYTES_PER_VALUE * length * len(entries) <= _MAX_BYTES,
        f"{len(entries)} clips of {seconds:.3g} s at {sample_rate} Hz exceed 8 GiB. Lower data.seconds or "
        "data.sample_rate.",
    )
    return sample_rate, length
