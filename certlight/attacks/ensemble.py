"""An ensemble of networks as a single classifier to attack (Dong et al. 2018, arXiv 1710.06081)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certlight.classifier import Classifier, to_classifier
from certlight.errors import InputError, make_unknown_name_error, require
from certlight.utils.validation import validate_parameter, validate_positive

FUSIONS = ("logits", "predictions", "loss")


class Ensemble(Classifier):
    """A weighted combination of networks, each with its own preprocessing.

    Args:
        fusion: With `logits` the scores are sum w_k z_k, and with `predictions` log sum w_k softmax(z_k). `loss` has
            the scores of `logits`, but gradient attacks maximize sum w_k loss(z_k).
        weights: One for each member, normalized to sum to 1. By default they are equal.
    """

    def __init__(
        self, members: Sequence[nn.Module], fusion: str = "logits", weights: Sequence[float] | None = None
    ) -> None:
        members = list(map(to_classifier, members))
        super().__init__(nn.ModuleList(members))
        require(members, "Ensemble.members must contain at least one network; got none.")
        if fusion not in FUSIONS:
            raise make_unknown_name_error("fusion", fusion, FUSIONS)
        weights = [1.0] * len(members) if weights is None else [float(weight) for weight in weights]
        validate_parameter("weights", weights, len(weights) == len(members), f"of length {len(members)}", self)
        for index, weight in enumerate(weights):
            validate_positive(f"weights[{index}]", weight, self)
        self.fusion = fusion
        self.weighted_members = [
            (weight / sum(weights), member) for weight, member in zip(weights, members, strict=True)
        ]

    def forward(self, x: Tensor) -> Tensor:
        outputs = [(weight, member(x)) for weight, member in self.weighted_members]
        shapes = [tuple(logits.shape) for _, logits in outputs]
        if len(set(shapes)) > 1:
            raise InputError(f"An ensemble's members must have the same classes; got logits of shapes {shapes}.")
        if self.fusion == "predictions":
            return torch.stack([logits.log_softmax(1) + math.log(weight) for weight, logits in outputs]).logsumexp(0)
        return torch.stack([weight * logits for weight, logits in outputs]).sum(0)

    def get_loss_terms(self) -> list[tuple[float, nn.Module]]:
        return self.weighted_members if self.fusion == "loss" else super().get_loss_terms()
