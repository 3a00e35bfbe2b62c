"""BatchNorm population statistics, for any objective."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from certlight.datamodules import DataModule
from certlight.modules import Objective
from certlight.utils.contexts import use_evaluation_mode


class PopulationStatistics(pl.Callback):
    """Replaces BatchNorm's running statistics with their mean over the training data, before each validation."""

    def __init__(self, data: DataModule) -> None:
        self.data = data

    def on_validation_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.update_statistics(trainer, module)

    @torch.no_grad()
    def update_statistics(self, trainer: pl.Trainer, objective: Objective) -> None:
        """Recompute the statistics of each BatchNorm that is trained. A frozen BatchNorm keeps its statistics."""
        network = objective.network
        with objective.use_training_modes():
            layers = [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.training]
        if not layers:
            return
        original_momenta = {layer: layer.momentum for layer in layers}
        parameter = next(network.parameters())
        batches = self.data.read_batches("train", self._get_local_indices(trainer), parameter.device)
        with use_evaluation_mode(network):
            for layer in layers:
                layer.train().reset_running_stats()
                layer.momentum = None  # a cumulative mean
            try:
                for batch_index, (x, y) in enumerate(batches):
                    objective.measure_statistics((x.to(parameter.dtype), y), batch_index)
            finally:
                for layer, momentum in original_momenta.items():
                    layer.momentum = momentum

    def _get_local_indices(self, trainer: pl.Trainer) -> tuple[Tensor, ...]:
        """Return this rank's shard of the sample indices of each full training batch."""
        split = self.data.get_split("train")
        batch_size = min(self.data.settings.batch_size, len(split))
        indices = split.draw_epoch_indices(0)[: len(split) // batch_size * batch_size].view(-1, batch_size)
        return indices.tensor_split(trainer.world_size, 1)[trainer.global_rank].unbind()
