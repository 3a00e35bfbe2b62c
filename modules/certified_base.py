"""The base class of objectives that train on bounds."""

import torch
from pytorch_lightning.utilities import rank_zero_warn
from torch import Tensor, nn

from certlight.bounds import Graph
from certlight.bounds.graph import INPUT_ID
from certlight.bounds.training_graph import trace_for_training
from certlight.datamodules.splits import Batch
from certlight.errors import InputError
from certlight.modules.base import Metrics, Objective
from certlight.modules.initialization import has_default_initialization, has_updated_parameters
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.parts import RadiusRamp
from certlight.networks import ibp_init
from certlight.networks.layers import get_weight_layers
from certlight.threats import Threat

# Above this loss, the squared gradients that optimizers keep approach float32's maximum of 3e38.
_MAX_LOSS = 1e15
# Weights with a larger norm have diverged themselves, and so explain such a loss.
_MAX_WEIGHT_NORM = 1e6


class CertifiedObjective(Objective):
    """Traces the network, applies IBP initialization, and diagnoses bounds that overflow.

    In your own Trainer, IBP initialization replaces only weights that still have PyTorch's default initialization.
    Others are kept, with a warning. Pass `init=False` for pretrained weights, or call `prepare` to decide yourself.

    Args:
        radius_ramp: The schedule of the training radius.
        init: Whether random weights are replaced with IBP initialization.
    """

    monitor = "certified"
    target_metric = "certified"
    graph: Graph | None = None

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None,
        seed: int,
        radius_ramp: RadiusRamp,
        init: bool,
    ) -> None:
        super().__init__(network, threat, optimizer, seed)
        self.radius_ramp = radius_ramp
        self.uses_ibp_init = init
        self._has_updated_parameters = has_updated_parameters(network)
        self._traced_graph: Graph | None = None
        self._has_overflowed: Tensor | bool = False

    @property
    def min_selection_progress(self) -> float:
        """Clean and attacked accuracy would favor a checkpoint from before the end of the ramp."""
        return 0.0 if self.monitor == "certified" else self.radius_ramp.end

    def prepare_graph(self, graph: Graph) -> Graph:
        """Return the graph to train on, given the traced one. Reject it here, or derive from it what `loss` needs."""
        return graph

    def get_graph(self) -> Graph:
        """Return the graph to train on."""
        if self.graph is None:
            raise InputError("The network has not been traced. Outside a Trainer, call `prepare` before `loss`.")
        return self.graph

    def prepare_network(self, x: Tensor) -> None:
        self._traced_graph = trace_for_training(self.network, x)
        self.graph = self.prepare_graph(self._traced_graph)

    def initialize_weights(self) -> None:
        assert self._traced_graph is not None
        if self.uses_ibp_init:
            ibp_init(self._traced_graph)

    def can_initialize_weights(self) -> bool:
        if not self.uses_ibp_init:
            return False
        if not self._has_updated_parameters and has_default_initialization(self.network):
            return True
        rank_zero_warn(
            f"{type(self).__name__} skips IBP initialization, because the weights are not PyTorch's default random "
            "ones and may be pretrained. Pass init=False to keep them without this warning, or call "
            "objective.prepare(x, is_randomly_initialized=True) before Trainer.fit to replace them."
        )
        return False

    def describe_divergence(self) -> str:
        if not self._has_overflowed:
            return super().describe_divergence()
        return (
            f"The interval bounds overflowed by step {self.global_step}, while the weights were still in range. "
            f"Intervals widen at every layer, and this network has {len(get_weight_layers(self.network))} dense or "
            "convolutional layers. Use a shallower network, such as network.name cnn7, or objective.name adversarial."
        )

    def setup(self, stage: str) -> None:
        # Weights may be loaded after the constructor has run.
        if stage == "fit" and not self._is_prepared:
            self._has_updated_parameters |= has_updated_parameters(self.network)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.graph = None  # moving to the device has replaced the buffers that an earlier graph holds

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.graph is None or batch[0].shape[1:] != self.graph.shapes[INPUT_ID]:
            self.prepare_network(batch[0])

    def training_step(self, batch: Batch, batch_idx: int) -> Metrics:
        metrics = super().training_step(batch, batch_idx)
        # Recorded at once, without synchronizing: the optimizer step after an overflow makes every weight NaN.
        is_loss_in_range = metrics["loss"].detach().abs() < _MAX_LOSS
        are_weights_in_range = torch.nn.utils.get_total_norm(self.network.parameters()) < _MAX_WEIGHT_NORM
        self._has_overflowed = (are_weights_in_range & ~is_loss_in_range) | self._has_overflowed
        return metrics
