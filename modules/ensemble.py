"""Ensemble adversarial training (Tramer et al. 2018, arXiv 1705.07204)."""

import hashlib
from collections.abc import Sequence

import torch
from torch import nn

from certlight.errors import require
from certlight.modules.adversarial import AdversarialTraining
from certlight.modules.optimization import OptimizerSettings
from certlight.threats import Threat
from certlight.utils.validation import validate_integer

_DEFAULT_SOURCES = ("mlp", "cnn", "gowal_small")


class EnsembleTraining(AdversarialTraining):
    """Generates each batch's examples on one network, drawn from frozen source networks and the one in training.

    It resists examples that are transferred from other networks, and gives no robustness to a white-box attack.

    Args:
        sources: Run directories, checkpoints, exports or pretrained timm/<model>s; or names of built-in networks, which
            first get standard training on the same data.
        source_epochs: The number of epochs of that standard training.
        steps: The number of attack steps. The attack starts at the clean input and attacks the source's prediction.
        clean_weight: The weight of the clean loss. The adversarial loss has the weight 1 - clean_weight.
        ramp: The fraction of the run over which the radius increases from 0.
    """

    name = "ensemble"
    monitor = "clean"  # a white-box attack does not measure robustness to transfer

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        sources: list[str] | None = None,
        source_epochs: int = 4,
        steps: int = 1,
        clean_weight: float = 0.5,
        ramp: float = 0.0,
    ) -> None:
        validate_integer("objective.source_epochs", source_epochs)
        validate_integer("objective.steps", steps)
        super().__init__(
            network,
            threat,
            optimizer,
            seed,
            steps=steps,
            step_size=1 / steps,
            random_start=False,
            predicted_labels=True,
            clean_weight=clean_weight,
            ramp=ramp,
        )
        self.source_names = sources or list(_DEFAULT_SOURCES)
        self.source_epochs = source_epochs
        self.source_networks: list[nn.Module] = []  # not a ModuleList, so `train`, DDP and checkpoints skip them

    def set_source_networks(self, networks: Sequence[nn.Module]) -> None:
        """Freeze `networks` and use them as the sources. In your own Trainer, call this before `fit`."""
        self.source_networks = [network.eval().requires_grad_(False) for network in networks]

    def compute_source_hashes(self) -> list[str]:
        return [_hash_weights(network) for network in self.source_networks]

    def select_source(self, seed: int) -> nn.Module:
        networks = [self.network, *self.source_networks]
        return networks[seed % len(networks)]

    def on_train_start(self) -> None:
        super().on_train_start()
        require(self.source_networks, "Ensemble training has no source networks. Pass them to `set_source_networks`.")
        for network in self.source_networks:
            network.to(next(self.network.parameters()))


def _hash_weights(network: nn.Module) -> str:
    weight_bytes = [tensor.cpu().flatten().view(torch.uint8) for tensor in network.state_dict().values()]
    return hashlib.sha256(torch.cat(weight_bytes).numpy().data).hexdigest()
