"""Lets a run continue after it has lost best.ckpt or results.json. Nothing that remains of them is deleted."""

import json
from pathlib import Path

from certlight import checkpoints
from certlight.trainers.runtime.run_directory import (
    BEST,
    EVALUATION_FILE,
    LAST,
    REPORT,
    RESULTS,
    SAMPLES,
    create_run_directory,
)
from certlight.utils.tensor_files import DamagedFileError

_RESULT_FILES = (RESULTS, SAMPLES, REPORT, EVALUATION_FILE)


def recover_run_directory(directory: Path) -> list[str]:
    """Move damaged files, and the results that depend on them, to a subdirectory, and describe what was lost."""
    messages = []
    superseded_names: set[str] = set()
    if (directory / RESULTS).exists() and not _is_valid_json(directory / RESULTS):
        messages.append(f"{RESULTS} is damaged, so the evaluation is repeated.")
        superseded_names.update(_RESULT_FILES)
    best_state = _get_loss_of_best_checkpoint(directory)
    if best_state is not None:
        messages.append(
            f"{BEST} is {best_state}, so the weights that had done best on validation data are lost. The weights in "
            f"{LAST}, or better ones from the rest of training, replace them."
        )
        superseded_names.update((BEST, *_RESULT_FILES))
    paths = [directory / name for name in sorted(superseded_names) if (directory / name).exists()]
    if paths:
        archive_directory = create_run_directory(directory, "superseded")
        for path in paths:
            path.rename(archive_directory / path.name)
        messages.append(f"Moved {', '.join(path.name for path in paths)} to {archive_directory}.")
    return messages


def _is_valid_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def _get_loss_of_best_checkpoint(directory: Path) -> str | None:
    """Return `damaged` or `missing` if best.ckpt is, and an intact last.ckpt can replace it."""
    if not (directory / LAST).exists():
        return None
    if (directory / BEST).exists():
        try:
            checkpoints.load_checkpoint(directory / BEST)
        except DamagedFileError:
            checkpoints.load_checkpoint(directory / LAST)
            return "damaged"
        return None
    callback_states = checkpoints.load_checkpoint(directory / LAST).get("callbacks", {})
    had_best = callback_states.get("Checkpointing", {}).get("best") is not None
    return "missing" if had_best or (directory / RESULTS).exists() else None
