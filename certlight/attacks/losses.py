"""The losses that gradient attacks maximize.

A loss takes the (batch, classes) scores, the criterion and the clean scores. It returns the (batch,) losses, and the
logarithm of the factor that converts their gradient into that of the published loss. That factor matters only where
several losses are summed.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.attacks.base import Criterion
from certlight.classifier import compute_margins

Loss = Callable[[Tensor, Criterion, Tensor | None], tuple[Tensor, Tensor]]


def log_odds_loss(scores: Tensor, goal: Criterion, clean_scores: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute the log-odds against the label: the log of the sum over k != y of exp(z_k - z_y).

    Cross-entropy is the softplus of this. Both have the same gradient direction, but this gradient does not underflow
    on a confident network.
    """
    logit_differences = -compute_margins(scores, goal.labels)
    log_odds = logit_differences.scatter(1, goal.labels[:, None], -torch.inf).logsumexp(1)
    losses = -log_odds if goal.targeted else log_odds
    return losses, F.logsigmoid(log_odds.detach())


def margin_loss(scores: Tensor, goal: Criterion, clean_scores: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute the top other score minus the label's, or the target's score minus the top other score."""
    return -goal.shortfall(scores), scores.new_zeros(len(scores))


def kl_divergence_loss(scores: Tensor, goal: Criterion, clean_scores: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute KL(p(x) || p(x_adv)), which needs no label (Zhang et al. 2019, arXiv 1901.08573)."""
    assert clean_scores is not None
    terms = F.kl_div(scores.log_softmax(1), clean_scores.log_softmax(1), reduction="none", log_target=True)
    return terms.sum(1), scores.new_zeros(len(scores))


def dlr_loss(scores: Tensor, goal: Criterion, clean_scores: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute the difference of logits ratio (Croce and Hein 2020, arXiv 2003.01690).

    It is invariant to the scale of the scores. The other losses also increase when all scores shrink, which leads them
    onto plateaus where the classes are nearly tied.
    """
    return -goal.shortfall(scores) / _compute_dlr_denominator(scores), scores.new_zeros(len(scores))


def _compute_dlr_denominator(scores: Tensor) -> Tensor:
    """Return the top score minus the mean of the third and fourth, or 1 if there are only two classes."""
    if scores.shape[1] < 3:
        return scores.new_ones(len(scores))
    top_scores = scores.topk(min(4, scores.shape[1])).values
    return top_scores[:, 0] - top_scores[:, 2:].mean(1) + 1e-12


def build_targeted_loss(target_classes: Tensor, use_dlr: bool) -> Loss:
    """Return the loss z_t - z_y for the (batch,) `target_classes` t, with DLR's denominator if `use_dlr`."""

    def targeted_loss(scores: Tensor, goal: Criterion, clean_scores: Tensor | None) -> tuple[Tensor, Tensor]:
        losses = -compute_margins(scores, goal.labels).gather(1, target_classes[:, None]).squeeze(1)
        # With 3 classes the denominator is the margin over the last class, so that class's ratio would be constant.
        if use_dlr and scores.shape[1] > 3:
            losses = losses / _compute_dlr_denominator(scores)
        return losses, scores.new_zeros(len(scores))

    return targeted_loss


# The keys are values of the option `loss`, in configs and in results.json.
LOSSES: dict[str, Loss] = {
    "cross_entropy": log_odds_loss,
    "margin": margin_loss,
    "ratio": dlr_loss,
    "divergence": kl_divergence_loss,
}
