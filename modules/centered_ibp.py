"""IBP training in which BatchNorm takes its moments from the interval centers, which saves the clean pass."""

from typing import Any

from torch import nn

from certlight.modules.ibp import IBPTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import CenterStatisticsBounds
from certlight.threats import Threat
from certlight.utils.validation import validate_parameter


class CenteredIBPTraining(IBPTraining):
    """Minimizes the loss of `ibp` in two passes, where BatchNorm would otherwise need three.

    The running statistics, with which the network is deployed and certified, are also those of the centers.

    Args:
        **ibp_options: The keywords of `IBPTraining`.
    """

    name = "centred_ibp"

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        **ibp_options: Any,
    ) -> None:
        super().__init__(network, threat, optimizer, seed, **ibp_options)
        self.bounds = CenterStatisticsBounds(network)
        constraint = "0 for centred_ibp, which runs no clean pass"
        validate_parameter("objective.kappa", self.kappa, self.kappa == 0, constraint)
        validate_parameter("objective.kappa_start", self.kappa_start, self.kappa_start == 0, constraint)
        reason = "for centred_ibp, which keeps moving averages"
        is_enabled = self.optimizer_settings.population_statistics
        validate_parameter("optimizer.population_statistics", is_enabled, not is_enabled, f"false {reason}")
        for layer in self.bounds.batch_norms:
            validate_parameter("momentum", layer.momentum, bool(layer.momentum), f"> 0 {reason}", layer)
