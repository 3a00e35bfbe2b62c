"""Guided complement entropy (Chen et al. 2019, arXiv 1903.09799)."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from certlight.errors import InputError
from certlight.utils.validation import validate_choice, validate_positive

ComplementEntropyForm = Literal["complement", "guided", "normalised"]


@dataclass(frozen=True)
class ComplementEntropy:
    """The complement entropy loss, in one of three forms.

    With H the entropy of the softmax over the K - 1 wrong classes, `complement` is -H, `guided` is -p_y^alpha H, and
    `normalised` is the guided loss divided by log(K - 1). It is computed from log-softmaxes, so that 1 - p_y, which
    rounds to 0 on a confident sample, is never formed.
    """

    form: ComplementEntropyForm = "normalised"
    alpha: float = 1 / 3

    def __post_init__(self) -> None:
        validate_choice("form", self.form, get_args(ComplementEntropyForm), self)
        validate_positive("alpha", self.alpha, self)

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the (batch,) losses of (batch, classes) `logits` for the labels `y`."""
        class_count = logits.shape[1]
        if class_count < 3:
            raise InputError(
                f"GCE needs 3 or more classes, because a single wrong class has no entropy; got {class_count}."
            )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        positions = torch.arange(class_count - 1, device=y.device)
        wrong_classes = positions + (positions >= y[:, None])
        wrong_log_probabilities = logits.gather(1, wrong_classes).log_softmax(1)
        loss = (wrong_log_probabilities.exp() * wrong_log_probabilities).sum(1)
        if self.form != "complement":
            label_log_probabilities = logits.log_softmax(1).gather(1, y[:, None]).squeeze(1)
            loss = loss * (self.alpha * label_log_probabilities).exp()
        return loss / math.log(class_count - 1) if self.form == "normalised" else loss
