"""Selects the reader for `data.source`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from certlight.datamodules.read_options import ReadOptions
from certlight.datamodules.settings import LAYOUT_KEYS, DataSettings
from certlight.datamodules.sources.image_directory import load_image_directory
from certlight.datamodules.sources.npz import load_npz
from certlight.datamodules.sources.torchvision_datasets import EMBEDDED, TORCHVISION, load_torchvision
from certlight.datamodules.splits import Splits
from certlight.errors import InputError, make_unknown_name_error
from certlight.utils.importing import is_import_path

# The data sets that have a name and a published order, and the title of each.
PUBLISHED_SOURCES = {
    "embedded": "the embedded subset of Fashion-MNIST",
    "mnist": "MNIST",
    "fashion_mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "fsdd": "the Free Spoken Digit Dataset",
}
_DATA_FILE_SUFFIXES = (".npz", ".npy", ".csv", ".zip", ".tar", ".gz")


def find_source_path(source: str, root: str) -> Path | None:
    """Return the file or directory that `source` names, as it is or under `root`, if there is one."""
    if source in PUBLISHED_SOURCES:
        return None
    path = Path(source).expanduser()
    return next((candidate for candidate in (path, Path(root).expanduser() / path) if candidate.exists()), None)


def is_external(source: str, root: str) -> bool:
    """Return whether `source` names a class or function, and so runs the user's code."""
    if not is_import_path(source) or source.lower().endswith(_DATA_FILE_SUFFIXES):
        return False
    return find_source_path(source, root) is None


def load_source(settings: DataSettings, options: ReadOptions) -> Splits:
    """Return the splits that `settings.source` itself defines. The source must not be external.

    Layout keys that the job inherits from a run on another source are dropped if they do not fit this one.
    """
    inherited_keys = [key for key in LAYOUT_KEYS if key in options.optional_keys and getattr(settings, key)]
    try:
        return _read_source(settings, options)
    except InputError:
        if inherited_keys and "source" not in options.optional_keys:
            defaults = {key: getattr(DataSettings(), key) for key in inherited_keys}
            with suppress(InputError):
                splits = _read_source(replace(settings, **defaults), options)
                splits.notes.append(f"The run's data.{', data.'.join(inherited_keys)} cannot apply to this source.")
                return splits
        raise


def _read_source(settings: DataSettings, options: ReadOptions) -> Splits:
    if settings.source == "embedded":
        return load_npz(EMBEDDED, settings)
    if settings.source in TORCHVISION:
        return load_torchvision(settings)
    path = find_source_path(settings.source, settings.root)
    if settings.source == "fsdd" or (settings.audio and path is not None and path.is_dir()):
        from certlight.datamodules.sources import audio  # which users of images never import

        return audio.load_spoken_digits(settings) if path is None else audio.load_audio_directory(path, settings)
    if path is None:
        message = f"There is no file or directory '{settings.source}', here or under data.root ({settings.root})."
        if settings.source.replace("-", "_").isidentifier():
            message += f" {make_unknown_name_error('data set', settings.source, PUBLISHED_SOURCES)}"
        raise InputError(message)
    return load_image_directory(path, settings, options) if path.is_dir() else load_npz(path, settings)
