"""The record of the samples that a run was trained on, which its checkpoints and exports carry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from certlight import checkpoints
from certlight.datamodules.sources.external_split import ExternalSplit
from certlight.datamodules.splits import Split, Splits

# The record's key in a checkpoint's metadata, and its file in an export.
RECORD_KEY = "samples"
RECORD_FILE = "training_samples.pt"


@dataclass
class TrainingRecord:
    """Digests that identify samples by content.

    Attributes:
        trained: Those of the samples that the weights, or the weights that they started from, were trained on.
        held_out: Those of the validation samples that were taken from the training split.
        label_values: The integer by which the training data labeled each class, if it had no class names.
        is_positional: Whether the training samples had random transforms, so that only their positions identify them.
    """

    trained: Tensor
    held_out: Tensor
    label_values: list[int] | None = None
    is_positional: bool = False

    @classmethod
    def from_splits(cls, splits: Splits, initial_record: "TrainingRecord | None" = None) -> "TrainingRecord":
        """Return the record of training on `splits`, from weights whose record is `initial_record`."""
        trained = _flatten_digests(splits.train)
        held_out = _flatten_digests(splits.validation if "validation" in splits.applied_keys else None)
        if initial_record is not None:
            trained = torch.cat([trained, initial_record.trained]).unique()
            held_out = torch.cat([held_out, initial_record.held_out]).unique()
        is_positional = isinstance(splits.train, ExternalSplit) and splits.train.is_positional
        return cls(trained, held_out, splits.label_values, is_positional)

    def get_used_digests(self, split: str) -> Tensor:
        """Return the digests of the samples that must not be evaluated as part of `split`."""
        return torch.cat([self.trained, self.held_out]) if split == "test" else self.trained

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def _flatten_digests(split: Split | None) -> Tensor:
    return torch.empty(0, dtype=torch.long) if split is None else split.digests.unique()


def read_training_record(weights: Path) -> TrainingRecord | None:
    """Return the record of a run directory, checkpoint or export. A run with `data.split_version` 1 has none."""
    path = checkpoints.get_weights_path(weights)
    record_path = path.with_name(RECORD_FILE)
    contents = checkpoints.load_checkpoint(path)
    if "certlight" in contents:
        stored_record = contents["certlight"].get(RECORD_KEY)
    else:
        stored_record = checkpoints.load_checkpoint(record_path) if record_path.is_file() else None
    return None if stored_record is None else TrainingRecord(**stored_record)
