"""Predictions, margins and attack scores of defenses that decide by a vote. The lowest class index wins a tie."""

import math

import torch
from torch import Tensor

from certlight.classifier import compute_margins, compute_rounding_tolerance, get_min_margin, predict_labels

# In rounding tolerances. It exceeds both what an attack treats as a tie and the rounding error of the addition.
_MIN_ALIGNED_MARGIN = 10


def predict_majority_labels(vote_counts: Tensor, logits: Tensor) -> Tensor:
    """Return the class with the highest of the (batch, classes) `vote_counts`, or -1 if a sample has a NaN logit."""
    has_nan = logits.flatten(1).isnan().any(1)
    return predict_labels(vote_counts.float()).masked_fill(has_nan, -1)


def compute_min_margin(vote_margins: Tensor, y: Tensor) -> Tensor:
    """Return the minimum over the other classes of the integer (batch, ..., classes) `vote_margins` of `y`.

    One is added against each class with which `y` wins a tie, so the result is > 0 exactly if `y` wins the vote.
    """
    class_indices = torch.arange(vote_margins.shape[-1], dtype=vote_margins.dtype, device=vote_margins.device)
    labels = y.view(-1, *[1] * (vote_margins.dim() - 1))
    wins_tie = labels < class_indices
    return (vote_margins + wins_tie).masked_fill(labels == class_indices, math.inf).amin(-1)


def align_scores_with_labels(surrogate: Tensor, labels: Tensor) -> Tensor:
    """Raise each sample's score for its label until it is the top one, keeping the gradient of `surrogate`.

    `surrogate` has shape (batch, classes). A sample whose label is -1, an abstention, is unchanged.
    """
    valid_labels = labels.clamp(min=0)
    margins = get_min_margin(compute_margins(surrogate.detach(), valid_labels), valid_labels)
    offsets = (_MIN_ALIGNED_MARGIN * compute_rounding_tolerance(surrogate) - margins[:, None]).clamp(min=0)
    aligned_scores = surrogate.scatter_add(1, valid_labels[:, None], offsets)
    return aligned_scores.where(labels[:, None] >= 0, surrogate)
