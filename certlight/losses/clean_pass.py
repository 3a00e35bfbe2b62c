"""The forward pass on clean inputs during robust training, and the loss on its logits."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from certlight.classifier import to_logits
from certlight.utils.batch_norm import BatchStatistics

# Maps (batch, classes) logits and (batch,) labels to (batch,) losses.
LogitLoss = Callable[[Tensor, Tensor], Tensor]


def per_sample_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Return the (batch,) cross-entropy of the (batch, classes) `logits`."""
    return F.cross_entropy(logits, y, reduction="none")


def run_clean_pass(network: nn.Module, x: Tensor) -> tuple[Tensor, BatchStatistics]:
    """Return the logits of `x`, and the BatchNorm moments of the global batch for the step's other passes to share.

    This pass also updates the running statistics of each BatchNorm that is in training mode.
    """
    statistics = BatchStatistics()
    with statistics.record_moments():
        return to_logits(network(x)), statistics


def run_optional_clean_pass(
    network: nn.Module, x: Tensor, clean_weight: float | Tensor, needs_statistics: bool
) -> tuple[Tensor | None, BatchStatistics | None]:
    """Call `run_clean_pass` if the clean loss has a weight or `needs_statistics` is true; else return (None, None)."""
    if is_active_weight(clean_weight) or needs_statistics:
        return run_clean_pass(network, x)
    return None, None


def mix_clean_loss(
    robust_losses: Tensor, clean_logits: Tensor | None, y: Tensor, clean_weight: float | Tensor, criterion: LogitLoss
) -> Tensor:
    """Return the (batch,) losses (1 - clean_weight) * robust_losses + clean_weight * criterion(clean_logits, y)."""
    if not is_active_weight(clean_weight):
        return robust_losses
    assert clean_logits is not None
    return robust_losses.lerp(criterion(clean_logits.to(robust_losses.dtype), y), clean_weight)


def is_active_weight(weight: float | Tensor) -> bool:
    """Return whether a loss term with this weight is computed. A tensor always is: reading it would synchronize."""
    return isinstance(weight, Tensor) or weight > 0
