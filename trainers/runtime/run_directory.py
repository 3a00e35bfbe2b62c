"""A run's directory: creating it, locking it against other jobs, and keeping two experiments from sharing it."""

import itertools
import json
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from certlight.checkpoints import check_format
from certlight.errors import CertlightError, InputError, require
from certlight.trainers.config.identity import ConfigDict, diff_configs, get_experiment_settings
from certlight.trainers.config.parser import add_missing_defaults
from certlight.trainers.config.yaml_io import format_yaml, read_yaml
from certlight.utils.atomic_io import write_text

CONFIG = "config.yaml"
LAST = "last.ckpt"
BEST = "best.ckpt"
METRICS = "metrics.csv"
RESULTS = "results.json"
SAMPLES = "samples.csv"
REPORT = "report.html"
EVALUATION_FILE = "evaluation.pt"
PENDING = "evaluation-in-progress"
_LOCK = ".lock"
_CONFIG_HEADER = "# Written by certlight: every setting of this run.\n"
_LISTED_CHANGE_COUNT = 5


def create_run_directory(parent: Path, prefix: str) -> Path:
    """Create the first free `parent/prefix-N`. Two jobs that start together get different directories."""
    for number in itertools.count(1):
        directory = parent / f"{prefix}-{number}"
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            require(parent.is_dir(), f"{parent} is not a directory.")
        except OSError as error:
            raise InputError(
                f"Cannot create a directory in {parent}: {error.strerror}. Give another with --out."
            ) from error
        else:
            return directory
    raise AssertionError


def lock_directory(directory: Path) -> FileLock:
    """Lock `directory` until the lock is released or the process ends, however it ends."""
    lock = FileLock(directory / _LOCK, timeout=0)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise CertlightError(f"Another job is writing to {directory}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from error
    return lock


def list_output_files(directory: Path) -> list[str]:
    """Return the names of the files of a run, other than its config, that `directory` holds."""
    return [
        name
        for name in (LAST, BEST, RESULTS, PENDING, METRICS, SAMPLES, REPORT, EVALUATION_FILE)
        if (directory / name).exists()
    ]


def validate_same_experiment(directory: Path, config: ConfigDict) -> None:
    """Reject a directory that holds another experiment than `config`, or a user's files that a run would replace."""
    output_names = list_output_files(directory)
    config_path = directory / CONFIG
    if not config_path.exists():
        if output_names:
            raise InputError(
                f"{directory} has a {output_names[0]} but no {CONFIG}, so it is not a run. Choose another --out."
            )
        return
    if not output_names and config_path.read_text("utf-8", errors="replace").startswith(_CONFIG_HEADER):
        return  # an attempt that failed before it saved anything
    stored = get_experiment_settings(read_config(directory))
    requested = get_experiment_settings(config)
    changed_keys = diff_configs(stored, requested)[:_LISTED_CHANGE_COUNT]
    changes = "; ".join(f"{key} was {stored.get(key)} and is now {requested.get(key)}" for key in changed_keys)
    require(not changed_keys, f"{directory} holds another experiment: {changes}. Choose another --out.")


def write_config(directory: Path, config: ConfigDict) -> None:
    """Write `config` to the run's config.yaml, without `out`, so that the file can start another run."""
    write_text(directory / CONFIG, _CONFIG_HEADER + format_yaml({**config, "out": None}))


def read_config(directory: Path) -> ConfigDict:
    """Return the run's config, with the default of each key that was added after the run."""
    return add_missing_defaults(read_yaml(directory / CONFIG))


def read_results(directory: Path) -> dict[str, Any]:
    """Return the contents of the results.json of a finished training or evaluation."""
    path = directory / RESULTS
    require(path.is_file(), f"{directory} has no {RESULTS}: it is not a finished run.")
    try:
        results: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    check_format(results.get("format"), path)
    require("threats" in results, f"{directory} holds the results of an audio task, which has no robust accuracy.")
    return results
