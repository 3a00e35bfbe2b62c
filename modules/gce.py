"""Training on guided complement entropy (Chen et al. 2019, arXiv 1903.09799)."""

from dataclasses import dataclass

from torch import Tensor, nn

from certlight.losses.clean_pass import per_sample_cross_entropy
from certlight.losses.complement_entropy import ComplementEntropy, ComplementEntropyForm
from certlight.modules.optimization import OptimizerSettings
from certlight.modules.standard import StandardTraining
from certlight.threats import Threat
from certlight.utils.validation import validate_non_negative


class GCETraining(StandardTraining):
    """Increases the label's probability, while spreading the remainder evenly over the other classes.

    Args:
        form: complement is the negative entropy of the other classes; guided multiplies that by p_y^alpha; normalised
            also divides it by log(classes - 1).
        alpha: The guiding exponent.
        cross_entropy: The weight of an added cross-entropy. By default 1 for complement, which ignores the label's
            logit, and otherwise 0.
    """

    name = "gce"

    def __init__(
        self,
        network: nn.Module,
        threat: Threat,
        optimizer: OptimizerSettings | None = None,
        seed: int = 0,
        *,
        form: ComplementEntropyForm = "normalised",
        alpha: float = 1 / 3,
        cross_entropy: float | None = None,
    ) -> None:
        super().__init__(network, threat, optimizer, seed)
        if cross_entropy is None:
            cross_entropy = 1.0 if form == "complement" else 0.0
        validate_non_negative("objective.cross_entropy", cross_entropy)
        self.criterion = _GCELoss(ComplementEntropy(form, alpha), cross_entropy)


@dataclass(frozen=True)
class _GCELoss:
    """The per-sample complement entropy, plus cross-entropy with the weight `cross_entropy_weight`."""

    complement_entropy: ComplementEntropy
    cross_entropy_weight: float

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        losses = self.complement_entropy(logits, y)
        if not self.cross_entropy_weight:
            return losses
        return losses + self.cross_entropy_weight * per_sample_cross_entropy(logits, y)
