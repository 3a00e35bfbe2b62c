"""Source models: other networks for the same task, on which adversarial examples are generated.

A source is loaded by name, or trained first if it names a built-in architecture.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from torch import nn

from certlight.acceleration.memory_format import use_channels_last
from certlight.checkpoints import load_network, read_weights
from certlight.errors import InputError, require
from certlight.modules import EnsembleTraining, OptimizerSettings
from certlight.networks import ARCHITECTURES, ModelConfig
from certlight.networks.library_model import LibraryModel
from certlight.networks.model_config import (
    PUBLISHER_PREFIXES,
    explain_build_errors,
    find_library_model,
    runs_foreign_code,
)
from certlight.networks.timm_models import TIMM
from certlight.randomness import derive_seed
from certlight.trainers.config.parser import Config
from certlight.trainers.config.settings import NetworkSettings
from certlight.trainers.reporting.console import console
from certlight.trainers.reporting.wandb_reporter import WandbReporter
from certlight.trainers.runtime.classifier_head import find_published_indices
from certlight.trainers.runtime.context import RunContext, load_run_context
from certlight.trainers.runtime.distributed import DistributedContext, JobInterruptedError
from certlight.trainers.runtime.network_setup import count_logits, get_published_normalization
from certlight.trainers.runtime.trainer_factory import build_trainer
from certlight.trainers.runtime.training import build_objective, fit
from certlight.utils.importing import is_same_import_path

# A shell reports a process that a signal ended as this plus the signal's number.
_SIGNAL_STATUS_OFFSET = 128


def load_sources(names: Sequence[str], context: RunContext) -> list[nn.Module]:
    """Load each run, checkpoint, export or pretrained model, and check it against the inputs and classes of a job."""
    return [_load_source(name, context) for name in names]


def preload_sources(objective: EnsembleTraining, context: RunContext) -> dict[str, nn.Module]:
    """Load the sources that need no training, so that an invalid name is rejected before any source is trained."""
    return {name: _load_source(name, context) for name in objective.source_names if name not in ARCHITECTURES}


def supply_sources(
    objective: EnsembleTraining,
    config: Config,
    distributed: DistributedContext,
    context: RunContext,
    run_directory: Path,
    loaded_sources: Mapping[str, nn.Module],
) -> None:
    """Give `objective` its sources, of which `loaded_sources` are already loaded.

    Built-in networks are trained in subdirectories of the run, by all of its ranks, and resume as it does.
    """
    names = list(objective.source_names)
    for index, name in enumerate(objective.source_names):
        if name in ARCHITECTURES:
            source_directory = run_directory / "sources" / f"{index + 1}-{name}"
            names[index] = str(source_directory)
            distributed.run_on_rank_zero(partial(console.print, f"Source {name}, with standard training"))
            source_config = _create_source_config(config, name, index, objective.source_epochs)
            _train_source(source_config, distributed, source_directory, run_directory)
    sources = distributed.run_on_all_ranks(
        lambda: [loaded_sources[name] if name in loaded_sources else _load_source(name, context) for name in names]
    )
    objective.set_source_networks(sources)
    distributed.run_on_rank_zero(partial(console.print, f"Training on examples from {len(names)} sources and itself"))


def _load_source(name: str, context: RunContext) -> nn.Module:
    target = context.model_config
    is_published = name.startswith(PUBLISHER_PREFIXES) and not Path(name).exists()
    library_model = find_library_model(name, {}) if is_published else None
    if library_model is not None:
        network, model_config = _load_published_source(library_model, target)
    else:
        network, model_config = _load_stored_source(name, target)
    logit_count = count_logits(network.to(context.example.dtype), context.example, model_config)
    require(
        logit_count == len(target.classes), f"{name} has {logit_count} classes but the data has {len(target.classes)}."
    )
    return network.eval()


def _load_published_source(model: LibraryModel, target: ModelConfig) -> tuple[nn.Module, ModelConfig]:
    """Build a pretrained model for the inputs of `target`, with its publisher's preprocessing inside the network."""
    with explain_build_errors(model.name, model.args):
        published_names = model.get_class_names()
        # A run that continues a format 1 run keeps the sources that it was trained on, which had no resize.
        image_resize = None if target.drops_alpha else model.get_image_resize()
    require(
        len(published_names) == len(target.classes),
        f"{model.name} has {len(published_names)} classes but the data has {len(target.classes)}.",
    )
    require(
        find_published_indices(target.classes, published_names) in (None, list(range(len(published_names)))),
        f"{model.name} has this job's classes in another order. Set data.classes to its order, which starts with "
        f"{[names[0] for names in published_names[:3]]}.",
    )
    model_config = ModelConfig(model.name, target.input_shape, target.classes, image_resize=image_resize)
    model_config.mean, model_config.std = get_published_normalization(model, target.input_shape[0])
    network = model_config.add_preprocessing(model_config.build_backbone(pretrained=True))
    if model.name.startswith(TIMM):
        use_channels_last(network)
    return network, model_config


def _load_stored_source(name: str, target: ModelConfig) -> tuple[nn.Module, ModelConfig]:
    _, stored = read_weights(Path(name))
    has_target_class = stored is not None and is_same_import_path(stored.name, target.name)
    if stored is None or (runs_foreign_code(stored.name) and not has_target_class):
        raise InputError(f"{name} must be a run of a built-in network, of a library's, or of this job's own class.")
    require(stored.classes == target.classes, f"{name} has other classes than this job's data.")
    trusted_names = [target.name] if target.defense is None else [target.name, target.defense]
    return load_network(name, trusted_names), dataclasses.replace(stored, input_shape=target.input_shape)


def _create_source_config(config: Config, name: str, index: int, epochs: int) -> Config:
    """Return the config that trains the built-in network `name` on the job's data, with the standard objective."""
    config_dict = copy.deepcopy(config.config_dict)
    config_dict |= {
        "seed": derive_seed(config.seed, "source", index),
        "network": dataclasses.asdict(NetworkSettings(name)),
        "objective": {"name": "standard"},
        "optimizer": dataclasses.asdict(OptimizerSettings()),
    }
    config_dict["trainer"] |= {
        "max_epochs": epochs,
        "max_steps": -1,
        "max_time": None,
        "callbacks": [],
        "logger": [],
        "compile": False,
    }
    return Config(config_dict)


def _train_source(config: Config, distributed: DistributedContext, source_directory: Path, run_directory: Path) -> None:
    trainer = build_trainer(config)
    distributed.attach_trainer(trainer)
    context = load_run_context(config, trainer, distributed, None, training=True)
    objective = build_objective(config, context)
    reporter = WandbReporter(config.wandb, config.config_dict, source_directory, is_active=False)
    try:
        fit(config, trainer, distributed, context, objective, source_directory, reporter)
    except JobInterruptedError as error:
        raise distributed.mark_shared_error(
            JobInterruptedError(error.status - _SIGNAL_STATUS_OFFSET, run_directory)
        ) from None
