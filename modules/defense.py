"""Training a network for the defense around it."""

from contextlib import nullcontext
from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn

from certlight.datamodules.splits import Batch
from certlight.defenses import Defense
from certlight.errors import InputError
from certlight.modules.base import Metrics, Objective, global_means
from certlight.modules.optimization import OptimizerSettings
from certlight.randomness import derive_seed
from certlight.threats import Threat
from certlight.utils.batch_norm import BatchStatistics
from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.distributed import get_world_size


class DefenseSchedule(TypedDict):
    """The seed of this step's ablations, masks or noise."""

    seed: int


class DefenseTraining(Objective):
    """Minimizes the loss of `network.defense`: on ablations, under masks or noise, or on a BagNet's local logits."""

    name = "defense"
    trains_defense = True
    compiles = False

    def __init__(
        self, network: nn.Module, threat: Threat, optimizer: OptimizerSettings | None = None, seed: int = 0
    ) -> None:
        if not isinstance(network, Defense):
            raise InputError(f"The objective `defense` needs network.defense to be set; got {type(network).__name__}.")
        super().__init__(network.network, threat, optimizer, seed)
        # Only methods are kept: as a submodule, the defense would store every weight twice.
        self._compute_defense_losses = network.compute_training_loss
        self._build_certifier = network.build_certifier
        self.monitor = "certified" if network.has_certificate else "clean"

    def prepare_network(self, x: Tensor) -> None:
        with torch.no_grad(), use_evaluation_mode(self.network):
            self._compute_defense_losses(x, x.new_zeros(len(x), dtype=torch.long), self.threat, 0)
            if self.monitor == "certified":
                self._build_certifier(self.threat, x)

    def schedule(self, progress: float) -> DefenseSchedule:
        return DefenseSchedule(seed=derive_seed(self.seed, "defense", repr(progress)))

    def measure_statistics(self, batch: Batch, batch_index: int) -> None:
        with BatchStatistics().record_moments():
            self._compute_defense_losses(*batch, self.threat, derive_seed(self.seed, "statistics", batch_index))

    def loss(self, batch: Batch, **schedule: Unpack[DefenseSchedule]) -> Metrics:  # type: ignore[override]
        with BatchStatistics().record_moments() if get_world_size() > 1 else nullcontext():
            return global_means(loss=self._compute_defense_losses(*batch, self.threat, schedule["seed"]))
