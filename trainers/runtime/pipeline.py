"""The stages of `train` and `evaluate`: open the run directory, load, check, train, evaluate and write the results."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from certlight import checkpoints
from certlight.errors import require
from certlight.modules import EnsembleTraining, Objective
from certlight.networks import ModelConfig
from certlight.trainers.callbacks.history import MetricsRow
from certlight.trainers.evaluation.results import (
    summarize_results,
)
from certlight.trainers.evaluation.run_results import RunResults
from certlight.trainers.evaluation.runner import EvaluationRunner
from certlight.trainers.reporting.console import console
from certlight.trainers.reporting.job_summary import print_job_summary
from certlight.trainers.reporting.result_summary import print_results
from certlight.trainers.reporting.result_tables import write_samples_csv
from certlight.trainers.reporting.wandb_reporter import WandbReporter
from certlight.trainers.runtime import run_directory
from certlight.trainers.runtime.data_setup import update_data_settings
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.job_inputs import describe_weights, hash_job_inputs, validate_finished_job
from certlight.trainers.runtime.jobs import Job, JobRequest, load_job
from certlight.trainers.runtime.performance import tune_process
from certlight.trainers.runtime.preflight import validate_job
from certlight.trainers.runtime.recovery import recover_run_directory
from certlight.trainers.runtime.resuming import read_resumed_model_config
from certlight.trainers.runtime.run_directory import BEST, LAST, PENDING, REPORT, RESULTS, SAMPLES
from certlight.trainers.runtime.source_models import load_sources, preload_sources, supply_sources
from certlight.trainers.runtime.trainer_factory import build_trainer
from certlight.trainers.runtime.training import build_objective, fit
from certlight.utils.atomic_io import write_text


@dataclass
class _DirectoryState:
    """What an output directory holds when a job starts.

    Attributes:
        split_version: The `data.split_version` of the work in it, if there is any.
        model_config: The network of its checkpoints, if it has any.
        recovery_rows: Rows of the job summary on the files that were found damaged or missing.
    """

    is_finished: bool = False
    split_version: int | None = None
    model_config: ModelConfig | None = None
    recovery_rows: list[tuple[str, str]] = field(default_factory=list)


def run_job(request: JobRequest, directory_prefix: str) -> None:
    """Carry out `request`, or report its results again if its output directory already has them.

    Args:
        directory_prefix: The start of the name of a new output directory.
    """
    config = request.config
    tune_process()
    trainer = build_trainer(config)
    distributed = DistributedContext(trainer)
    with distributed.synchronize_exit(), ExitStack() as stack:
        state = _DirectoryState()
        if config.out is not None:
            state = distributed.run_on_rank_zero(partial(_open_directory, config.out, request, stack))
            update_data_settings(config, {"split_version": config.data.split_version or state.split_version})
        needs_training_split = request.is_training or config.evaluation.split != "test"
        job = load_job(
            request, trainer, distributed, resumed=state.model_config, needs_training_split=needs_training_split
        )
        job.summary += state.recovery_rows
        if config.out is not None and state.is_finished:
            distributed.run_on_rank_zero(partial(validate_finished_job, config.out, job))
            distributed.run_on_rank_zero(partial(print_results, config.out))
        else:
            _run_stages(job, directory_prefix, stack)


def _open_directory(directory: Path, request: JobRequest, stack: ExitStack) -> _DirectoryState:
    """Lock `directory` until `stack` closes, check that the job may continue its work, and return its state."""
    stack.callback(run_directory.lock_directory(directory).release)
    run_directory.validate_same_experiment(directory, request.config.config_dict)
    has_checkpoint = (directory / BEST).exists() or (directory / LAST).exists()
    require(request.is_training or not has_checkpoint, f"{directory} holds a training run. Choose another --out.")
    if not run_directory.list_output_files(directory):
        return _DirectoryState()
    split_version = run_directory.read_config(directory)["data"]["split_version"] or 1
    recovery_rows = [("recovery", message) for message in recover_run_directory(directory)]
    print_job_summary(recovery_rows)
    is_finished = (directory / RESULTS).exists()
    return _DirectoryState(is_finished, split_version, read_resumed_model_config(directory), recovery_rows)


def _run_stages(job: Job, directory_prefix: str, stack: ExitStack) -> None:
    """Check everything that can be checked, and only then create any file, train and evaluate."""
    config = job.config
    distributed = job.distributed
    context = job.context
    input_hashes = distributed.run_on_rank_zero(lambda: hash_job_inputs(config, context))
    objective = (
        distributed.run_on_all_ranks(lambda: build_objective(config, context)) if job.request.is_training else None
    )
    distributed.run_on_all_ranks(lambda: validate_job(config, context, objective, job.request.weights))
    context.sources = distributed.run_on_all_ranks(lambda: load_sources(config.evaluation.sources, context))
    ensemble_sources: dict[str, nn.Module] = {}
    if isinstance(objective, EnsembleTraining):
        ensemble_sources = distributed.run_on_all_ranks(partial(preload_sources, objective, context))
    runner = distributed.run_on_all_ranks(lambda: EvaluationRunner(config, distributed, context))

    stack.enter_context(distributed.defer_signals())
    directory = distributed.run_on_rank_zero(lambda: _start_output(job, directory_prefix, stack))
    reporter = WandbReporter(config.wandb, config.config_dict, directory, is_active=distributed.rank == 0)
    stack.enter_context(reporter)
    weights = job.request.weights
    history: list[MetricsRow] = []
    if isinstance(objective, EnsembleTraining):
        supply_sources(objective, config, distributed, context, directory, ensemble_sources)
    if objective is not None:
        history = _train_network(job, objective, directory, reporter)
        weights = directory / BEST

    weights_entry = distributed.run_on_rank_zero(lambda: describe_weights(weights, config, context.network))
    run_results = runner.run(directory, weights_entry["sha256"])
    distributed.run_on_rank_zero(
        lambda: _write_results(job, directory, run_results, history, weights_entry, input_hashes, reporter)
    )


def _start_output(job: Job, directory_prefix: str, stack: ExitStack) -> Path:
    """Return the job's output directory, after creating it if necessary and writing its config there."""
    directory = job.config.out
    if directory is None:
        directory = run_directory.create_run_directory(job.request.parent_directory, directory_prefix)
        _open_directory(directory, job.request, stack)
    run_directory.write_config(directory, job.config.config_dict)
    action = "Evaluating"
    if job.request.is_training:
        action = "Resuming" if (directory / LAST).exists() else "Training"
    parameter_count = sum(parameter.numel() for parameter in job.context.network.parameters())
    network_name = job.context.model_config.name
    console.print(f"\n{action} {network_name} ({parameter_count:,} parameters) in {directory}", soft_wrap=True)
    return directory


def _train_network(job: Job, objective: Objective, directory: Path, reporter: WandbReporter) -> list[MetricsRow]:
    """Train, give the job's network the weights of best.ckpt, and return the training curves."""
    history = fit(job.config, job.trainer, job.distributed, job.context, objective, directory, reporter)
    best_state = job.distributed.run_on_rank_zero(lambda: checkpoints.read_weights(directory / BEST)[0])
    job.context.network.get_submodule("backbone").load_state_dict(best_state)
    return history


def _write_results(
    job: Job,
    directory: Path,
    run_results: RunResults,
    history: list[MetricsRow],
    weights_entry: dict[str, Any],
    input_hashes: dict[str, str],
    reporter: WandbReporter,
) -> None:
    from certlight.trainers.reporting.html_report import write_report  # slow to import

    split = job.config.evaluation.split
    results = summarize_results(run_results, split, weights_entry, job.context)
    results |= {"inputs": input_hashes, "summary": job.summary}
    file_names = job.context.data.get_split(split).names
    write_samples_csv(directory / SAMPLES, run_results, file_names)
    write_report(directory / REPORT, job.config, job.context, results, run_results, history)
    reporter.log_results(results, run_results, job.context.model_config, file_names)
    # This file is written last, because it marks the run as finished.
    write_text(directory / RESULTS, json.dumps(results, indent=2) + "\n")
    shutil.rmtree(directory / PENDING, ignore_errors=True)  # a refinement with nothing to do has none
    print_results(directory)
