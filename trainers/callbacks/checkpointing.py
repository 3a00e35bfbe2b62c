"""Writes last.ckpt and best.ckpt, only at points from which a resume is exact, and stops the job on a signal."""

import math
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from certlight import checkpoints
from certlight.errors import CertlightError
from certlight.modules import Objective
from certlight.trainers.runtime.distributed import DistributedContext, JobInterruptedError
from certlight.trainers.runtime.run_directory import BEST, LAST


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces Lightning's writes, which are not atomic across file systems, and its reads, which may execute code."""

    write_error: CertlightError | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            checkpoints.save_checkpoint(checkpoint, Path(path))
        except CertlightError as error:
            self.write_error = error  # raised later, because the other ranks are waiting at Lightning's barrier

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return checkpoints.load_checkpoint(Path(path))

    def raise_write_error(self) -> None:
        """Raise the error of an earlier `save_checkpoint`, if there was one."""
        if self.write_error is not None:
            raise self.write_error


class CheckpointCallback(Checkpoint):
    """Maintains the two checkpoints of a run directory.

    Lightning calls a `Checkpoint` at the end of an epoch after `EarlyStopping`, so last.ckpt has that callback's
    current state and decision.

    Args:
        description: Stored under the key `certlight` in each checkpoint.
        monitor: The validation metric that best.ckpt maximizes. A tie goes to the later step.
        interval_seconds: How often last.ckpt is written between the epochs that validate.

    Attributes:
        best_score: The value of `monitor` for best.ckpt, or None if validation has not selected one.
        validated_step: The global step of the latest validation.
    """

    def __init__(
        self,
        directory: Path,
        distributed: DistributedContext,
        description: dict[str, Any],
        monitor: str,
        interval_seconds: float,
    ) -> None:
        self.directory = directory
        self.distributed = distributed
        self.description = description
        self.monitor = monitor
        self.interval_seconds = interval_seconds
        self.best_score: float | None = None
        self.validated_step: int | None = None
        self._has_stopped_early = False
        self._last_save_time = time.monotonic()

    @property
    def state_key(self) -> str:
        """The key of this callback's state in last.ckpt, which is part of the checkpoint format."""
        return "Checkpointing"

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"best": self.best_score, "validated_step": self.validated_step}
        if self._has_stopped_early:
            state["has_stopped_early"] = True
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The score of a missing best.ckpt would prevent lower-scoring weights from replacing it.
        has_best_checkpoint = self.distributed.run_on_rank_zero((self.directory / BEST).exists)
        self.best_score = state_dict["best"] if has_best_checkpoint else None
        self.validated_step = state_dict["validated_step"]
        self._has_stopped_early = state_dict.get("has_stopped_early", False)

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # Lightning does not store the flag, so it would continue to train a run that had stopped early.
        if self._has_stopped_early:
            trainer.should_stop = True

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["certlight"] = self.description
        fit_loop_state = checkpoint.get("loops", {}).get("fit_loop")
        if not fit_loop_state:
            return
        epoch_counts = fit_loop_state["epoch_progress"]["current"]
        if epoch_counts["processed"] > epoch_counts["completed"]:
            _mark_epoch_completed(fit_loop_state)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        batch_count = batch_idx + 1
        # Gradients are not saved, and after a resume Lightning would skip a validation that is due.
        is_accumulating = batch_count % trainer.accumulate_grad_batches != 0
        is_validation_due = batch_count % (trainer.val_check_batch or math.inf) == 0
        is_last_batch = batch_count == trainer.num_training_batches or trainer.global_step == trainer.max_steps
        if not (is_accumulating or is_validation_due or is_last_batch):
            self._save_last_if_due(trainer, is_due=False)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # Not after every epoch, because on a GPU saving can take longer than the epoch.
        is_last_epoch = trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches
        is_validation_epoch = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        self._save_last_if_due(trainer, is_due=is_last_epoch or is_validation_epoch)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.sanity_checking or self.monitor not in trainer.callback_metrics:
            return
        assert isinstance(module, Objective)
        self.validated_step = trainer.global_step
        score = float(trainer.callback_metrics[self.monitor])
        is_eligible = trainer.global_step >= module.min_selection_progress * module.total_steps
        if is_eligible and (self.best_score is None or score >= self.best_score):
            self.best_score = score
            self.save_best(trainer)

    def save_best(self, trainer: pl.Trainer) -> None:
        """Write the current weights to best.ckpt. It has no training state, as it is only evaluated and exported."""
        contents = {
            "state_dict": trainer.lightning_module.state_dict(),
            "global_step": trainer.global_step,
            "certlight": self.description,
        }
        self.distributed.run_on_rank_zero(lambda: checkpoints.save_checkpoint(contents, self.directory / BEST))

    def _save_last_if_due(self, trainer: pl.Trainer, is_due: bool) -> None:
        """Write last.ckpt if it is due on any rank or a stop signal has arrived, and raise for the signal."""
        has_interval_elapsed = time.monotonic() - self._last_save_time >= self.interval_seconds
        signal_number, is_due = self.distributed.poll_stop_signal(is_due or has_interval_elapsed)
        if signal_number or is_due:
            self._has_stopped_early = trainer.should_stop
            trainer.save_checkpoint(self.directory / LAST, weights_only=False)
            checkpoint_io = trainer.strategy.checkpoint_io
            assert isinstance(checkpoint_io, AtomicCheckpointIO)
            self.distributed.run_on_all_ranks(checkpoint_io.raise_write_error)
            self._last_save_time = time.monotonic()
        if signal_number:
            raise self.distributed.mark_shared_error(JobInterruptedError(signal_number, self.directory))


def _mark_epoch_completed(fit_loop_state: dict[str, Any]) -> None:
    """Store an epoch that has ended as completed. Under `max_steps`, Lightning would resume it for one more batch."""
    for counts in fit_loop_state["epoch_progress"].values():
        counts["completed"] = counts["processed"]
    batch_progress = fit_loop_state["epoch_loop.batch_progress"]
    batch_progress["current"] = dict.fromkeys(batch_progress["current"], 0)
    batch_progress["is_last_batch"] = False
