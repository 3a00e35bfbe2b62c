"""The rows of metrics.csv. They are stored in the checkpoint, so a resumed run has no missing or repeated rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from certlight.datamodules.datamodule import get_steps_per_epoch
from certlight.modules.base import get_log_interval
from certlight.trainers.reporting.tables import write_csv
from certlight.trainers.runtime.distributed import DistributedContext

MetricsRow = dict[str, float]


class MetricsHistory(pl.Callback):
    """Records one row for each logged step and each validation.

    Args:
        path: The CSV file, which is written with every checkpoint.
        listeners: Called with each new row.
        on_resume: Called with the rows that a checkpoint restores.
    """

    def __init__(
        self,
        path: Path,
        distributed: DistributedContext,
        listeners: Sequence[Callable[[MetricsRow], None]],
        on_resume: Callable[[list[MetricsRow]], None],
    ) -> None:
        self.path = path
        self.distributed = distributed
        self.listeners = listeners
        self.on_resume = on_resume
        self.rows: list[MetricsRow] = []
        self._step_at_batch_start = 0
        self._lr_at_batch_start = 0.0

    @property
    def state_key(self) -> str:
        """The key of this callback's state in last.ckpt, which is part of the checkpoint format."""
        return "History"

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        self.on_resume(self.rows)

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int) -> None:
        self._step_at_batch_start = trainer.global_step
        # By the end of the batch, the scheduler has set the next step's learning rate.
        self._lr_at_batch_start = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        has_stepped = step > self._step_at_batch_start
        if has_stepped and (step == 1 or step % get_log_interval(trainer) == 0):
            metrics = {f"train/{name}": float(value) for name, value in outputs.items()}
            metrics["train/loss"] *= trainer.accumulate_grad_batches  # Lightning has divided it
            metrics["train/lr"] = self._lr_at_batch_start
            self._add_row(trainer, metrics)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        self._add_row(trainer, metrics)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        self.write_file()

    def write_file(self) -> None:
        """Write all rows to `path`. Every rank must call this."""
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        formatted_rows = ([_format_value(row.get(key)) for key in columns] for row in self.rows)
        self.distributed.run_on_rank_zero(lambda: write_csv(self.path, columns, formatted_rows))

    def _add_row(self, trainer: pl.Trainer, metrics: MetricsRow) -> None:
        row = {"step": trainer.global_step, "epoch": get_epoch_index(trainer), **metrics}
        self.rows.append(row)
        for listener in self.listeners:
            listener(row)


def get_epoch_index(trainer: pl.Trainer) -> int:
    """Return the zero-based epoch of the latest step. `trainer.current_epoch` is one higher once training has ended."""
    return max(0, trainer.global_step - 1) // get_steps_per_epoch(trainer)


def _format_value(value: float | None) -> str | float | None:
    return f"{value:.7g}" if isinstance(value, float) else value
