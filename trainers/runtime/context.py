"""The data and the network of a job, loaded and checked against each other before any work starts."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from certlight.checkpoints import read_weights
from certlight.datamodules import DataModule
from certlight.datamodules.digests import find_matches
from certlight.datamodules.sample_order import rank_for_subsets
from certlight.errors import require
from certlight.evaluation.batching import get_default_batch_size
from certlight.networks import ModelConfig
from certlight.trainers.config.parser import Config
from certlight.trainers.runtime.data_setup import (
    build_data_module,
    match_run_classes,
    update_data_settings,
    validate_pixel_range,
    validate_splits,
)
from certlight.trainers.runtime.distributed import DistributedContext
from certlight.trainers.runtime.network_setup import build_network, resolve_image_resize
from certlight.trainers.runtime.stored_run import StoredRun, describe_unverified_source, resolve_split_settings

_EXAMPLE_COUNT = 8


@dataclass
class RunContext:
    """What a job trains or evaluates.

    Attributes:
        network: The module that is trained and stored.
        classifier: The module that is deployed and evaluated: that network, inside its defense if it has one.
        example: A few real inputs.
        is_randomly_initialized: Whether the weights are randomly initialized.
        stored_run: The run that trained the loaded weights, if certlight did.
        keeps_sample_order: Whether a subset is the first samples even of class-sorted data, as in format 1.
        sources: The networks of `evaluation.sources`.
    """

    data: DataModule
    network: nn.Sequential
    classifier: nn.Module
    model_config: ModelConfig
    example: Tensor
    is_randomly_initialized: bool
    stored_run: StoredRun | None = None
    keeps_sample_order: bool = False
    sources: list[nn.Module] = dataclasses.field(default_factory=list)

    def find_used_samples(self, split: str) -> Tensor:
        """Return the mask of the samples of `split` on which the loaded weights were trained or selected."""
        samples = self.data.get_split(split)
        record = None if self.stored_run is None else self.stored_run.record
        if record is None or split == "train":
            return torch.zeros(len(samples), dtype=torch.bool)
        return find_matches(samples.digests, record.get_used_digests(split))

    def select_indices(self, split: str, count: int | None) -> Tensor:
        """Return the ascending indices of the `count` samples of `split` to evaluate, or of all if `count` is None.

        A smaller `count` selects a subset of what a larger one selects. The indices need not be consecutive.
        """
        is_evaluated = ~self.find_used_samples(split) | self.data.settings.allow_overlap
        indices = is_evaluated.nonzero().flatten()
        require(
            len(indices),
            f"The weights were trained or selected on every {split} sample of {self.data.settings.source}, so none "
            "is left to evaluate. Give a data.source with other samples.",
        )
        if count is None or self.keeps_sample_order:
            return indices[:count]
        labels = self.data.get_split(split).y.cpu()[indices]
        return indices[rank_for_subsets(labels)[:count].sort().values]


def load_run_context(
    config: Config,
    trainer: pl.Trainer,
    distributed: DistributedContext,
    weights: Path | None,
    training: bool,
    *,
    resumed: ModelConfig | None = None,
    needs_training_split: bool = True,
) -> RunContext:
    """Load the job's data and network on every rank, and store the resolved `data.split_version` in `config`.

    Args:
        weights: The run directory or file whose weights the network gets, if any.
        resumed: The network of the checkpoint from which training resumes, if it does.
        needs_training_split: If False, a training split that is expensive to index is not read.
    """
    state, stored = (None, None) if weights is None else distributed.run_on_all_ranks(lambda: read_weights(weights))
    run = None
    if weights is not None and stored is not None:
        run = distributed.run_on_all_ranks(lambda: StoredRun.from_weights(weights, stored))
    update_data_settings(config, distributed.run_on_all_ranks(lambda: resolve_split_settings(config.data, run)))
    image_resize = distributed.run_on_rank_zero(lambda: resolve_image_resize(config, resumed or stored))
    data = distributed.run_on_all_ranks(
        lambda: build_data_module(config, run, resumed, image_resize, training, needs_training_split)
    )
    data.trainer = trainer
    # Rank 0 downloads first, then one rank on each node that does not share its disk.
    distributed.run_on_rank_zero(data.prepare_data)
    distributed.run_on_all_ranks(
        lambda: data.prepare_data() if distributed.is_first_on_node and distributed.rank > 0 else None
    )
    distributed.run_on_all_ranks(data.setup)

    def build_context() -> RunContext:
        if run is not None and run.may_share_source and not training:
            require("test_fraction" not in data.splits.applied_keys, describe_unverified_source(config.data.source))
        if resumed is not None:
            match_run_classes(data, resumed.classes, None, is_required=False)
        elif run is not None:
            match_run_classes(data, run.model_config.classes, run.record, is_required=not training)
        x = _read_example_inputs(config, data, training)
        network, classifier, model_config, x, is_randomly_initialized = build_network(
            config, data, x, state, stored, weights, training, resumed=resumed
        )
        validate_splits(data, config.threat, len(model_config.classes))
        context = RunContext(
            data, network, classifier, model_config, x, is_randomly_initialized, run, _keeps_sample_order(config, run)
        )
        context.select_indices(config.evaluation.split, None)
        return context

    return distributed.run_on_all_ranks(build_context)


def _read_example_inputs(config: Config, data: DataModule, training: bool) -> Tensor:
    """Return a few inputs, once the settings are known to fit them, and choose the evaluation batch size."""
    evaluated_split = data.get_split(config.evaluation.split)
    x, _ = data.draw_samples("train" if training else config.evaluation.split, _EXAMPLE_COUNT)
    stored_x, _ = next(evaluated_split.fetch_batches([torch.zeros(1, dtype=torch.long)], x.device))
    for threat in (config.threat, *config.evaluation.build_threats()):
        require(
            threat.is_audio or not data.splits.sample_rate,
            f"Audio needs threat.kind waveform, which leaves padding alone; got {threat}.",
        )
        if stored_x.dtype == torch.uint8 and config.data.split_version != 1:
            validate_pixel_range(threat, config.data.source)
        threat.check_inputs(x)
    has_augmentation = training and (config.data.crop or config.data.flip)
    require(
        x.dim() == 4 or not has_augmentation,
        f"data.crop and data.flip need images; got inputs of shape {list(x.shape[1:])}.",
    )
    data.evaluation_batch_size = config.evaluation.batch_size or get_default_batch_size(x[0].numel())
    return x


def _keeps_sample_order(config: Config, run: StoredRun | None) -> bool:
    """Return whether the job repeats the subsets of a run with `data.split_version` 1."""
    if config.data.split_version != 1:
        return False
    if run is None or run.config is None:
        return run is None
    return all(
        run.config["evaluation"][key] == getattr(config.evaluation, key) for key in ("samples", "attack_samples")
    )
