"""The start of a job: from its arguments to its ranks, its data and its network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytorch_lightning as pl

from certlight.errors import require
from certlight.networks import ModelConfig
from certlight.trainers.config.identity import get_inherited_settings
from certlight.trainers.config.parser import Config, parse_config
from certlight.trainers.config.yaml_io import read_yaml
from certlight.trainers.reporting.job_summary import JobSummary, print_job_summary, summarize_job
from certlight.trainers.runtime.context import RunContext, load_run_context
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.network_setup import loads_own_weights
from certlight.trainers.runtime.performance import tune_process
from certlight.trainers.runtime.run_directory import CONFIG
from certlight.trainers.runtime.trainer_factory import build_trainer
from certlight.utils.chunking import set_memory_limits

_DEFAULT_PARENT_DIRECTORY = Path("runs")


@dataclass
class JobRequest:
    """What a command's arguments ask for.

    Attributes:
        weights: The run directory or file whose weights the network gets, if any.
        parent_directory: The directory in which an output directory is created if `config.out` is None.
    """

    config: Config
    weights: Path | None
    parent_directory: Path = _DEFAULT_PARENT_DIRECTORY
    is_training: bool = False


def parse_training_job(arguments: Sequence[str]) -> JobRequest:
    """Return the request that the arguments of `train` describe."""
    config = parse_config(arguments)
    require(
        config.evaluation.refine is None,
        f"evaluation.refine is for `evaluate RUN`, once a run has finished; got {config.evaluation.refine}.",
    )
    return JobRequest(config, _get_configured_weights(config), is_training=True)


def parse_evaluation_job(arguments: Sequence[str]) -> JobRequest:
    """Return the request that the arguments of `evaluate` describe. The first may be a run or a checkpoint."""
    if arguments and not arguments[0].startswith("-"):
        return _parse_run_evaluation(Path(arguments[0]).expanduser(), arguments[1:])
    config = parse_config(arguments, "evaluate")
    require(
        config.network.weights or loads_own_weights(config),
        "There is nothing to evaluate: give a run directory, --network.weights or --network.pretrained true.",
    )
    require(
        config.evaluation.refine is None or config.evaluation.earlier,
        "evaluation.refine needs a run, or evaluation.earlier.",
    )
    return JobRequest(config, _get_configured_weights(config))


def _parse_run_evaluation(target: Path, overrides: Sequence[str]) -> JobRequest:
    require(target.exists(), f"There is no run directory or checkpoint {target}.")
    run_directory = target if target.is_dir() else target.parent
    config_path = run_directory / CONFIG
    require(
        config_path.is_file(),
        f"{run_directory} has no {CONFIG}. To evaluate weights alone, give them as --network.weights.",
    )
    config = parse_config(overrides, "evaluate", stored=(config_path, get_inherited_settings(read_yaml(config_path))))
    require(
        config.out is None or config.out.resolve() != run_directory.resolve(),
        f"--out must not be the run itself, whose results are kept; got {config.out}.",
    )
    if config.evaluation.refine is not None and config.evaluation.earlier is None:
        config.evaluation.earlier = str(run_directory.resolve())
        config.config_dict["evaluation"]["earlier"] = config.evaluation.earlier
    # The stored `network.weights` are those from which the run started.
    has_weights_override = any(argument.partition("=")[0] == "--network.weights" for argument in overrides)
    weights = _get_configured_weights(config) if has_weights_override else None
    return JobRequest(config, weights or target, run_directory)


def _get_configured_weights(config: Config) -> Path | None:
    return Path(config.network.weights) if config.network.weights else None


@dataclass
class Job:
    """A job whose ranks have started, and whose data and network are loaded.

    Attributes:
        summary: The account of what it read, which has been printed.
    """

    request: JobRequest
    trainer: pl.Trainer
    distributed: DistributedContext
    context: RunContext
    summary: JobSummary

    @property
    def config(self) -> Config:
        return self.request.config


def load_job(
    request: JobRequest,
    trainer: pl.Trainer,
    distributed: DistributedContext,
    *,
    resumed: ModelConfig | None = None,
    needs_training_split: bool = True,
) -> Job:
    """Load the data and the network on the ranks of `distributed`, and print the summary. See `load_run_context`."""
    set_memory_limits(request.config.memory)
    context = load_run_context(
        request.config,
        trainer,
        distributed,
        request.weights,
        request.is_training,
        resumed=resumed,
        needs_training_split=needs_training_split,
    )
    summary = summarize_job(request.config, context, distributed)
    distributed.run_on_rank_zero(lambda: print_job_summary(summary))
    return Job(request, trainer, distributed, context, summary)


def start_single_device_job(request: JobRequest, task_name: str) -> Job:
    """Return the job of a command that runs on one device. `task_name` names it in the error if there are more."""
    tune_process()
    trainer = build_trainer(request.config)
    require(
        trainer.world_size == 1,
        f"{task_name} runs on one device, so trainer.devices and trainer.num_nodes must be 1; got "
        f"{trainer.world_size} ranks.",
    )
    return load_job(request, trainer, DistributedContext(trainer))
