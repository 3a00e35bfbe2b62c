"""The interface for computing a step's gradient at perturbed weights, as AWP and SAM do."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from certlight.datamodules.splits import Batch

if TYPE_CHECKING:
    from certlight.modules.base import Objective


class WeightPerturbation(Protocol):
    """Assign one to `weight_perturbation` of any objective.

    The offsets apply during the forward and backward passes of a step. The optimizer updates the original weights.
    """

    def compute_offsets(self, objective: "Objective", batch: Batch, progress: float) -> Mapping[Tensor, Tensor]:
        """Return the offset of each parameter to perturb. Under DDP, the offsets must be equal on all ranks."""


@contextmanager
def offset_weights(offsets: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Add each offset to its parameter, and restore the exact values on exit.

    The change is in place, because traced graphs and CUDA graphs refer to the parameters' memory.
    """
    original_values = {parameter: parameter.detach().clone() for parameter in offsets}
    try:
        with torch.no_grad():
            for parameter, offset in offsets.items():
                parameter.add_(offset)
        yield
    finally:
        with torch.no_grad():
            for parameter, original_value in original_values.items():
                parameter.copy_(original_value)
