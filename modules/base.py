"""The base class of objectives. A subclass supplies `loss`, and gets logging, DDP, exact resuming and compilation."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from certlight.acceleration.cuda_graphs import CUDAGraphRunner, FusedForwardBackward, map_on_streams
from certlight.acceleration.winograd import use_winograd_convolutions
from certlight.classifier import to_logits
from certlight.datamodules.splits import Batch
from certlight.defenses import Defense
from certlight.errors import InputError, TrainingDivergedError
from certlight.losses.batch_means import Metrics, global_means
from certlight.losses.clean_pass import LogitLoss, per_sample_cross_entropy, run_clean_pass
from certlight.modules.optimization import OptimizerSettings, RunFractionLR
from certlight.modules.parts.weight_perturbation import WeightPerturbation, offset_weights
from certlight.networks.layers import get_weight_layers
from certlight.optimizers import Muon, orthogonalize_matrix
from certlight.randomness import derive_seed, seed_generators
from certlight.threats import Threat
from certlight.utils.batch_norm import BatchStatistics
from certlight.utils.contexts import (
    ModuleModes,
    get_modes,
    has_custom_train,
    preserve_modes,
    set_modes,
    use_evaluation_mode,
)
from certlight.utils.inference_tensors import replace_inference_tensors

__all__ = ["Metrics", "Objective", "global_means"]


class Objective(pl.LightningModule):
    """Trains `network` against `threat`, in any `pytorch_lightning.Trainer`, on batches of (x, y).

    The keyword-only parameters of a subclass's constructor are the keys of the config section `objective`, and the
    `Args` of its docstring are their help. A constructor that forwards `**kwargs` to `super().__init__` also has the
    keys of its base class.

    Attributes:
        name: The value of `objective.name`. It is not inherited, and defaults to the class name.
        monitor: The validation accuracy by which checkpoints are selected: clean, attacked or certified.
        target_metric: The accuracy by which runs are compared: attacked or certified.
        trains_defense: Whether the constructor takes the `Defense` around the network, instead of the network.
        compiles: Whether `loss` is the same graph at every step, and so can be compiled.
        replays: Whether all of that graph runs on the device, and so can be captured as a CUDA graph.
        cuda_graphs: Set it before training on one GPU, to replay the passes and Muon's iteration as CUDA graphs.
        criterion: The per-sample loss of concrete logits.
        weight_perturbation: If set, each step's gradient is computed at the weights that it perturbs.
    """

    name: ClassVar[str]
    monitor = "clean"
    target_metric: ClassVar[str] = "attacked"
    trains_defense: ClassVar[bool] = False
    compiles: ClassVar[bool] = True
    replays: ClassVar[bool] = True
    criterion: LogitLoss = staticmethod(per_sample_cross_entropy)
    weight_perturbation: WeightPerturbation | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(
        self, network: nn.Module, threat: Threat, optimizer: OptimizerSettings | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        _warn_about_lightning_package(type(self).__name__)
        replace_inference_tensors(network)
        self.network = network
        self.threat = threat
        self.seed = seed
        self.optimizer_settings = optimizer or OptimizerSettings()
        self.cuda_graphs = False
        self._is_prepared = False
        self._compiled_loss: Callable[..., Metrics] | None = None
        self._replayed_loss: FusedForwardBackward | None = None
        self._weight_offsets = ExitStack()
        self._loss_total: Tensor | float = 0.0
        self._saved_modes: ModuleModes = []  # empty outside Lightning's validation and test loops

    # Methods for subclasses to override.

    def loss(self, batch: Batch, **schedule: Any) -> Metrics:
        """Return `loss`, and any other metrics to log, as means over the global batch (see `global_means`).

        It must not synchronize with the device or read the trainer. Whatever changes over the run is in `schedule`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch, **schedule).")

    def schedule(self, progress: float) -> Mapping[str, Any]:
        """Return the keyword arguments of `loss` once the fraction `progress` of the run is done.

        Floats arrive in `loss` as scalar tensors.
        """
        return {}

    @property
    def min_selection_progress(self) -> float:
        """The fraction of the run before which no checkpoint is selected as the best."""
        return 0.0

    def validate_settings(self) -> None:
        """Reject settings that would train a misleading model. A run that is being resumed is exempt.

        Raises:
            InputError: With the value to set instead.
        """
        if isinstance(self.network, Defense):
            self.network.validate_objective(self.name)

    def prepare_network(self, x: Tensor) -> None:
        """Reject a network that cannot be trained on the real inputs `x`, and derive from it what `loss` needs."""
        with torch.no_grad(), use_evaluation_mode(self.network):
            self.criterion(self(x.clone()), x.new_zeros(len(x), dtype=torch.long))

    def initialize_weights(self) -> None:
        """Replace random weights with the objective's own initialization. By default they are kept."""

    def can_initialize_weights(self) -> bool:
        """Return whether to call `initialize_weights` in a Trainer whose user has not called `prepare`."""
        return False

    def measure_statistics(self, batch: Batch, batch_index: int) -> None:
        """Update BatchNorm's running statistics with `batch`, as the deployed network would receive it."""
        self.clean_pass(batch[0])

    def compute_source_hashes(self) -> list[str]:
        """Return a hash of each other network that training reads. A resumed run must find them unchanged."""
        return []

    def describe_divergence(self) -> str:
        """Return the error message for a loss or weight that is not finite."""
        return (
            f"Training diverged: the loss or a weight was not finite by step {self.global_step}. "
            "Lower optimizer.lr, or set trainer.gradient_clip_val."
        )

    # Forward passes for `loss` to use.

    def forward(self, x: Tensor) -> Tensor:
        return to_logits(self.network(x))

    def clean_pass(self, x: Tensor) -> tuple[Tensor, BatchStatistics]:
        """Return the logits of `x`, and the BatchNorm moments of the global batch for the other passes to share."""
        return run_clean_pass(self.network, x)

    def adversarial_pass(self, x_adv: Tensor, statistics: BatchStatistics | None) -> Tensor:
        """Return the logits of the perturbed inputs `x_adv`, normalized with the clean moments in `statistics`."""
        with nullcontext() if statistics is None else statistics.reuse_moments(self.network):
            return self.forward(x_adv)

    # Methods for the code that runs the training.

    def prepare(self, x: Tensor, is_randomly_initialized: bool) -> None:
        """Check the network on the real inputs `x`, and initialize its weights if `is_randomly_initialized` is true.

        If this is not called before `Trainer.fit`, it runs on the first batch.
        """
        self.prepare_network(x)
        if is_randomly_initialized:
            self.initialize_weights()
        self._is_prepared = True

    def compile_loss(self) -> None:
        """Compile `loss` with `torch.compile`. Parameter names are unchanged, and evaluation stays eager."""
        self._compiled_loss = torch.compile(self.loss, dynamic=False)

    def build_optimizer(self, fused: bool = True) -> torch.optim.Optimizer:
        """Return a new optimizer, and discard the CUDA graphs of an earlier fit, whose tensors have since moved."""
        optimizer = self.optimizer_settings.build_optimizer(self.network, fused)
        if self.cuda_graphs and isinstance(optimizer, Muon):
            matrix_count = len(optimizer.param_groups[0]["params"])
            optimizer.orthogonalize = CUDAGraphRunner(map_on_streams(orthogonalize_matrix, matrix_count))
        if self.cuda_graphs and self.compiles and self.replays:
            compute_loss = self._compiled_loss or self.loss
            self._replayed_loss = FusedForwardBackward(compute_loss, self.network.parameters(), CUDAGraphRunner)
        return optimizer

    def get_schedule_tensors(self, progress: float, reference_tensor: Tensor) -> dict[str, Any]:
        """Return `schedule(progress)` with floats as tensors, so that a new value does not trigger a recompilation."""
        return {
            key: reference_tensor.new_full((), value) if isinstance(value, float) else value
            for key, value in self.schedule(progress).items()
        }

    def compute_step_metrics(self, progress: float, batch: Batch) -> Metrics:
        """Return `loss` once the fraction `progress` of the run is done, through the fastest available path."""
        schedule = self.get_schedule_tensors(progress, batch[0])
        if self._replayed_loss is not None:
            return self._replayed_loss(*batch, **schedule)
        if self._compiled_loss is not None:
            return self._compiled_loss(batch, **schedule)
        with use_winograd_convolutions(self.network):
            return self.loss(batch, **schedule)

    @property
    def total_steps(self) -> int:
        """The number of optimizer steps in the whole run, to which all schedules are scaled."""
        step_count = self.trainer.estimated_stepping_batches
        if not 0 <= step_count < math.inf:
            raise InputError(
                "Schedules are fractions of the run, but its length is unknown. Set max_steps in the Trainer, or "
                "max_epochs with a training loader that has a length."
            )
        return max(1, int(step_count))

    @contextmanager
    def use_training_modes(self) -> Iterator[None]:
        """Inside a validation loop, temporarily return each module to the mode that it had before the loop."""
        with preserve_modes(self):
            set_modes(self._saved_modes)
            yield

    def check_finite(self) -> None:
        """Raise unless every loss so far and every weight is finite. This synchronizes with the device."""
        self._require_finite(torch.as_tensor(self._loss_total), *self.network.parameters())

    # Lightning's hooks.

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        # Lightning cannot clip gradients for a fused optimizer under mixed precision.
        optimizer = self.build_optimizer(fused="mixed" not in self.trainer.precision)
        scheduler = RunFractionLR(optimizer, self.optimizer_settings, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        if self.trainer.ckpt_path is None:
            self.validate_settings()

    def on_train_start(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, RunFractionLR):
                config.scheduler.set_step(self.global_step)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if not self._is_prepared:
            self._prepare_on_first_batch(batch[0])

    def training_step(self, batch: Batch, batch_idx: int) -> Metrics:
        # Dropout masks differ between ranks, as they do between samples.
        seed_generators(derive_seed(self.seed, "step", self.global_step, batch_idx, self.global_rank), self.device)
        progress = self.global_step / self.total_steps
        if self.weight_perturbation is not None:
            offsets = self.weight_perturbation.compute_offsets(self, batch, progress)
            self._weight_offsets.enter_context(offset_weights(offsets))
        metrics = self.compute_step_metrics(progress, batch)
        if self.optimizer_settings.l1:
            l1_norm = sum(layer.weight.abs().sum() for layer in get_weight_layers(self.network))
            metrics["loss"] = metrics["loss"] + self.optimizer_settings.l1 * l1_norm
        self._loss_total = self._loss_total + metrics["loss"].detach()
        if self._should_log(batch_idx):
            self.log_dict({f"train/{name}": value for name, value in metrics.items()})
        return metrics

    def on_after_backward(self) -> None:
        self._weight_offsets.close()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.global_step % get_log_interval(self.trainer) == 0:
            self._require_finite(torch.as_tensor(self._loss_total))

    def on_train_end(self) -> None:
        self.check_finite()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Do nothing: the callbacks of `certlight.trainers.callbacks` compute the validation metrics."""

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Do nothing: the callbacks of `certlight.trainers.callbacks` compute the test metrics."""

    def on_validation_start(self) -> None:
        self.check_finite()

    def on_validation_model_eval(self) -> None:
        self._saved_modes = get_modes(self)
        self.eval()

    def on_validation_model_train(self) -> None:
        """Restore the modes through each module's `train()`. Lightning would only assign the `training` flags."""
        set_modes(self._saved_modes)
        self._saved_modes = []

    on_test_model_eval = on_validation_model_eval
    on_test_model_train = on_validation_model_train

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_finite()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the weights as training sees them, also when a checkpoint is written during validation.

        An adapter that is saved while merged into its weight would be merged a second time after loading.
        """
        if not any(has_custom_train(module) for module, _ in self._saved_modes):
            return super().state_dict(*args, **kwargs)
        with self.use_training_modes():
            return copy.deepcopy(super().state_dict(*args, **kwargs))

    def _prepare_on_first_batch(self, x: Tensor) -> None:
        self.threat.check_inputs(x)
        should_initialize = self.trainer.ckpt_path is None and self.can_initialize_weights()
        # DDP has already copied the weights of rank 0 to the others, so all ranks must draw the same new ones.
        seed = self.trainer.strategy.broadcast(int(torch.randint(2**31, ())))
        seed_generators(seed, self.device)
        self.prepare(x, should_initialize)

    def _should_log(self, batch_index: int) -> bool:
        """Return whether a logger or an epoch-end callback reads this step's metrics.

        Calling `self.log` at every step would noticeably slow the steps of a small network.
        """
        trainer = self.trainer
        step = self.global_step + 1
        is_logger_step = step % get_log_interval(trainer) == 0 or trainer.should_stop
        is_last_batch = trainer.is_last_batch or batch_index + 1 == trainer.num_training_batches
        return is_logger_step or is_last_batch or step in (1, trainer.max_steps)

    def _require_finite(self, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise TrainingDivergedError(self.describe_divergence())


def get_log_interval(trainer: pl.Trainer) -> int:
    """Return the number of optimizer steps between logged steps."""
    return max(1, trainer.log_every_n_steps)  # type: ignore[attr-defined]


def _warn_about_lightning_package(class_name: str) -> None:
    # That package's Trainer rejects the objective before it calls any hook, with a message that omits the cause.
    if "lightning.pytorch" in sys.modules:
        warnings.warn(
            f"The package `lightning` is imported, but {class_name} is a `pytorch_lightning.LightningModule`, which "
            "`lightning.Trainer` rejects with '`model` must be a `LightningModule`'. Import Trainer, callbacks and "
            "loggers from `pytorch_lightning`.",
            stacklevel=3,
        )
