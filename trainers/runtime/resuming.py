"""Decides whether a run directory holds a checkpoint from which training can resume."""

import dataclasses
from pathlib import Path
from typing import Any

from certlight import checkpoints
from certlight.errors import require
from certlight.modules import Objective
from certlight.networks import ModelConfig
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.run_directory import BEST, LAST, RESULTS
from certlight.trainers.runtime.training_record import RECORD_KEY, TrainingRecord


def describe_training(context: RunContext, objective: Objective) -> dict[str, Any]:
    """Return the metadata that each checkpoint stores under the key `certlight`."""
    splits = context.data.splits
    description = {
        "format": checkpoints.CHECKPOINT_FORMAT,
        "network": dataclasses.asdict(context.model_config),
        "data": context.data.get_split("train").compute_fingerprint(),
        "validation": None if splits.validation is None else splits.validation.compute_fingerprint(),
        "sources": objective.compute_source_hashes(),
    }
    if context.data.settings.split_version != 1:
        initial_record = None if context.stored_run is None else context.stored_run.record
        description[RECORD_KEY] = TrainingRecord.from_splits(splits, initial_record).to_dict()
    return description


def get_run_checkpoint(directory: Path) -> Path | None:
    """Return the checkpoint that describes the training in `directory`: best.ckpt once it has finished."""
    path = directory / (BEST if (directory / RESULTS).exists() else LAST)
    return path if path.exists() else None


def read_resumed_model_config(directory: Path) -> ModelConfig | None:
    """Return the network of the run in `directory`, if that has saved a checkpoint."""
    path = get_run_checkpoint(directory)
    return None if path is None else checkpoints.read_weights(path)[1]


def validate_training_data(path: Path, context: RunContext) -> None:
    """Check that the checkpoint at `path` was trained and validated on the job's samples, labels and classes."""
    _validate_stored_data(checkpoints.load_checkpoint(path)["certlight"], path, context)


def _validate_stored_data(stored: dict[str, Any], path: Path, context: RunContext) -> None:
    validation = context.data.splits.validation
    is_unchanged = {
        "training data": context.data.get_split("train").matches_fingerprint(stored["data"]),
        "validation data": stored.get("validation") is None
        or (validation is not None and validation.matches_fingerprint(stored["validation"])),
        "list of classes": stored["network"]["classes"] == context.model_config.classes,
    }
    for description, is_same in is_unchanged.items():
        require(is_same, f"The {description} is not what {path} was trained on. Restore it, or choose another --out.")


def prepare_resume(
    directory: Path, context: RunContext, description: dict[str, Any], distributed: DistributedContext
) -> bool:
    """Return whether `directory` has a last.ckpt, after checking on every rank that it matches the job."""
    path = directory / LAST
    has_checkpoint = distributed.run_on_rank_zero(path.exists)
    if has_checkpoint:
        distributed.run_on_all_ranks(lambda: _validate_resumable(path, context, description))
    return has_checkpoint


def _validate_resumable(path: Path, context: RunContext, description: dict[str, Any]) -> None:
    stored = checkpoints.load_checkpoint(path).get("certlight", {})
    checkpoints.check_checkpoint_format(stored.get("format"), path)
    _validate_stored_data(stored, path, context)
    require(
        stored["sources"] == description["sources"],
        f"objective.sources are not the weights that {path} was trained on. Restore them, or choose another --out.",
    )
