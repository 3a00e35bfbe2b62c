"""Training output: a line for each epoch, and a progress bar on a terminal or periodic progress lines without one."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from certlight.datamodules.datamodule import get_steps_per_epoch
from certlight.trainers.callbacks.history import MetricsRow
from certlight.trainers.reporting.console import console, create_progress_bar, format_percent

# Without a terminal, a progress line is printed when no line has been printed for this long.
PROGRESS_LINE_SECONDS = 30.0
# The progress bar shows the first of these that the objective logs.
_TRAINING_ACCURACIES = ("accuracy", "attacked_accuracy", "bounded_accuracy")
_VALIDATION_ACCURACIES = ("clean", "attacked", "certified")


@dataclass
class _EpochTotals:
    """The progress of the current epoch. `loss_count` is below `batch_count` in an epoch that was resumed midway."""

    loss_sum: Tensor | float = 0.0
    loss_count: int = 0
    batch_count: int = 0
    radius: Tensor | None = None
    start_time: float = field(default_factory=time.monotonic)


class TrainingProgress(pl.Callback):
    """Prints the epoch's number, mean loss and time, with the metrics that `MetricsHistory` passes to `update_metrics`.

    Losses are summed on the device, which is synchronized only when a line is printed. In an epoch that was resumed
    midway, the mean loss and the time cover the batches since the resume. Add this callback after `MetricsHistory`.
    """

    def __init__(self) -> None:
        self._bar = create_progress_bar(enabled=console.is_terminal)
        self._task = self._bar.add_task("", status="")
        self._latest_metrics: MetricsRow = {}
        self._epoch_count = 0
        self._last_printed_step: int | None = None
        self._last_print_time = time.monotonic()
        self._epoch = _EpochTotals()

    def update_metrics(self, row: MetricsRow) -> None:
        """Show the metrics of `row` on the progress bar, and keep them for the next line."""
        self._latest_metrics |= row
        fields = []
        if "train/loss" in self._latest_metrics:
            fields.append(f"loss {self._latest_metrics['train/loss']:.3f}")
        fields += self._format_radius()
        fields += self._format_accuracies("train", _TRAINING_ACCURACIES)[:1]
        fields += [f"val {text}" for text in self._format_accuracies("val", _VALIDATION_ACCURACIES)[-1:]]
        self._bar.update(self._task, status="  ".join(fields))

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        total_steps = trainer.estimated_stepping_batches
        self._epoch_count = math.ceil(total_steps / get_steps_per_epoch(trainer))
        self._last_print_time = time.monotonic()
        self._epoch = _EpochTotals()  # Lightning calls no epoch-start hook for an epoch that is resumed midway
        self._bar.reset(self._task, total=total_steps, completed=trainer.global_step, status="")
        self._bar.start()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._epoch = _EpochTotals()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._epoch.loss_sum = self._epoch.loss_sum + outputs["loss"]
        self._epoch.loss_count += 1
        self._epoch.batch_count = batch_idx + 1
        self._epoch.radius = outputs.get("radius")
        self._bar.update(self._task, completed=trainer.global_step, description=self._format_epoch(trainer))
        if self._bar.disable and time.monotonic() - self._last_print_time >= PROGRESS_LINE_SECONDS:
            self._print_line(self._format_training(trainer, shows_batch=True))

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if trainer.state.fn == "fit":
            is_mid_epoch = self._epoch.batch_count < trainer.num_training_batches
            fields = self._format_training(trainer, shows_batch=is_mid_epoch)
        else:
            fields = ["final weights"]
        self._print_line([*fields, "| validation:", *self._format_accuracies("val", _VALIDATION_ACCURACIES)])
        self._last_printed_step = trainer.global_step

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self._epoch.loss_count and self._last_printed_step != trainer.global_step:
            self._print_line(self._format_training(trainer, shows_batch=False))

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._bar.stop()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self._bar.stop()

    def _print_line(self, fields: list[str]) -> None:
        console.print("  ".join(fields), soft_wrap=True)
        self._last_print_time = time.monotonic()

    def _format_epoch(self, trainer: pl.Trainer) -> str:
        return f"epoch {trainer.current_epoch + 1:>{len(str(self._epoch_count))}}/{self._epoch_count}"

    def _format_training(self, trainer: pl.Trainer, shows_batch: bool) -> list[str]:
        fields = [self._format_epoch(trainer)]
        if shows_batch:
            fields.append(f"batch {self._epoch.batch_count}/{trainer.num_training_batches}")
        if self._epoch.loss_count:
            # Lightning has divided each loss by the number of accumulated batches.
            mean_loss = float(self._epoch.loss_sum) * trainer.accumulate_grad_batches / self._epoch.loss_count
            fields.append(f"loss {mean_loss:.3f}")
        fields += self._format_radius()
        fields.append(f"{time.monotonic() - self._epoch.start_time:.1f} s")
        return fields

    def _format_radius(self) -> list[str]:
        return [] if self._epoch.radius is None else [f"radius {float(self._epoch.radius):.4f}"]

    def _format_accuracies(self, stage: str, names: tuple[str, ...]) -> list[str]:
        return [
            f"{name.replace('_', ' ')} {format_percent(self._latest_metrics[f'{stage}/{name}'])}"
            for name in names
            if f"{stage}/{name}" in self._latest_metrics
        ]
