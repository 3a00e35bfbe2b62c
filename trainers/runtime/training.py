"""Trains a job's network, from the start or from its last.ckpt."""

from pathlib import Path

import pytorch_lightning as pl

from certlight.classifier import to_classifier
from certlight.errors import require
from certlight.evaluation import defaults
from certlight.modules import Objective
from certlight.trainers.callbacks import Bracket
from certlight.trainers.callbacks.batch_norm_statistics import PopulationStatistics
from certlight.trainers.callbacks.checkpointing import CheckpointCallback
from certlight.trainers.callbacks.history import MetricsHistory, MetricsRow
from certlight.trainers.callbacks.progress import TrainingProgress
from certlight.trainers.callbacks.weight_averaging import WeightAveraging
from certlight.trainers.config.parser import Config
from certlight.trainers.reporting.wandb_reporter import WandbReporter
from certlight.trainers.runtime import performance
from certlight.trainers.runtime.context import RunContext
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.resuming import describe_training, prepare_resume
from certlight.trainers.runtime.run_directory import LAST, METRICS
from certlight.trainers.runtime.trainer_factory import set_output_directory

# The number of certified samples that each validation attacks, as a soundness check.
_VALIDATION_AUDIT_COUNT = 32


def build_objective(config: Config, context: RunContext) -> Objective:
    """Return the config's objective in training mode, with its network checked and initialized."""
    objective_class = config.objective_class
    name = objective_class.name
    model_config = context.model_config
    require(
        objective_class.trains_defense or model_config.channels == model_config.input_shape[0],
        f"The defense {model_config.defense} changes the network's input channels, so it needs objective.name "
        f"`defense`; got {name}.",
    )
    require(
        objective_class.compiles or not config.config_dict["trainer"]["compile"],
        f"The objective {name} cannot be compiled, so trainer.compile must be false or null; got true.",
    )
    network = context.classifier if objective_class.trains_defense else context.network
    objective = objective_class(network, config.threat, config.optimizer, config.seed, **config.objective_options)
    objective.prepare(context.example, context.is_randomly_initialized)
    return objective.train()


def fit(
    config: Config,
    trainer: pl.Trainer,
    distributed: DistributedContext,
    context: RunContext,
    objective: Objective,
    run_directory: Path,
    reporter: WandbReporter,
) -> list[MetricsRow]:
    """Train until best.ckpt holds the selected weights, and return the rows of metrics.csv."""
    data = context.data
    trainer_settings = config.config_dict["trainer"]
    description = describe_training(context, objective)
    is_resuming = prepare_resume(run_directory, context, description, distributed)
    distributed.run_on_all_ranks(lambda: set_output_directory(trainer, config, run_directory))

    averaging = WeightAveraging(config.optimizer.average) if config.optimizer.average else None
    statistics = PopulationStatistics(data) if config.optimizer.population_statistics else None
    validation = _build_validation_callback(config, context, objective, run_directory)
    progress = TrainingProgress() if distributed.rank == 0 and trainer_settings["enable_progress_bar"] else None
    listeners = [reporter.log_metrics] if progress is None else [reporter.log_metrics, progress.update_metrics]
    history = MetricsHistory(run_directory / METRICS, distributed, listeners, reporter.log_history)
    checkpointing = CheckpointCallback(
        run_directory, distributed, description, f"val/{objective.monitor}", trainer_settings["checkpoint_seconds"]
    )
    # Each callback reads what those before it have computed.
    callbacks = [averaging, statistics, validation, history, progress, checkpointing]
    trainer.callbacks += [callback for callback in callbacks if callback is not None]  # type: ignore[attr-defined]

    if data.splits.validation is None:
        trainer.limit_val_batches = 0
    if objective.compiles and _should_compile(config, trainer, distributed, context):
        objective.compile_loss()
    objective.cuda_graphs = trainer_settings["cuda_graphs"] and _can_use_cuda_graphs(config, trainer, distributed)
    trainer.fit(objective, datamodule=data, ckpt_path=run_directory / LAST if is_resuming else None, weights_only=True)

    if trainer.limit_val_batches and checkpointing.validated_step != trainer.global_step:
        trainer.validate(objective, datamodule=data, verbose=False)
    if checkpointing.best_score is None or averaging is not None:
        # Lightning calls no training hook when it resumes a run that had finished training.
        if averaging is not None:
            averaging.load_average(objective)
        if statistics is not None:
            statistics.update_statistics(trainer, objective.to(distributed.device))
        checkpointing.save_best(trainer)
    history.write_file()
    return history.rows


def _build_validation_callback(
    config: Config, context: RunContext, objective: Objective, run_directory: Path
) -> pl.Callback:
    """Return the callback that validates with short attacks and the first default certifier, because it runs often."""
    # An objective other than the defense's own trains the network alone, and so is validated without the defense.
    validated_model = context.classifier if objective.trains_defense else context.network
    is_undefended = validated_model is context.network
    threat = config.threat
    certifiers = []
    if objective.monitor == "certified":
        certifiers = defaults.build_default_certifiers(to_classifier(validated_model), threat, include_search=False)[:1]
    return Bracket(
        threat,
        threat.build_validation_attacks() if is_undefended else [],
        certifiers,
        audit=_VALIDATION_AUDIT_COUNT if is_undefended else 0,
        seed=config.seed,
        network=lambda _: validated_model,
        output_directory=run_directory,
    )


def _should_compile(config: Config, trainer: pl.Trainer, distributed: DistributedContext, context: RunContext) -> bool:
    batch_limits = [
        trainer.max_steps * trainer.accumulate_grad_batches,
        (trainer.max_epochs or -1) * len(context.data.train_dataloader()),
    ]
    batch_count = min(limit for limit in batch_limits if limit > 0)
    requested = config.config_dict["trainer"]["compile"]
    return all(
        distributed.gather_results(lambda: performance.should_compile(requested, distributed.device, batch_count))
    )


def _can_use_cuda_graphs(config: Config, trainer: pl.Trainer, distributed: DistributedContext) -> bool:
    # In float16 the loss is scaled before the backward pass, which a CUDA graph has already run; and anomaly detection
    # synchronizes with the device.
    is_capturable = trainer.precision != "16-mixed" and not config.config_dict["trainer"]["detect_anomaly"]
    return is_capturable and distributed.device.type == "cuda" and trainer.world_size == 1
