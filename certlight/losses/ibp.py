"""The loss, the radius schedule and the warmup regularizer of interval training."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds import Interval
from certlight.utils.distributed import all_reduce_sum

# The regularizer penalizes ratios below this value, which Shi et al. call tau.
_RATIO_THRESHOLD = 0.5
_MIN_DIVISOR = 1e-12


def robust_cross_entropy(margins: Tensor, y: Tensor) -> Tensor:
    """Return the (batch,) loss log(1 + sum_{k != y} exp(-margin_k)), for (batch, classes) margins with 0 at y."""
    return F.cross_entropy(-margins, y, reduction="none")


def to_generalized_cross_entropy(losses: Tensor, power: Tensor) -> Tensor:
    """Convert cross-entropies -log p to (1 - p^power) / power (Zhang and Sabuncu 2018, arXiv 1805.07836).

    Each sample's gradient is scaled by p^power, which downweights samples that are far from being certified.
    """
    power = power.clamp(min=_MIN_DIVISOR)
    return -torch.expm1(-power * losses) / power


def compute_smooth_ramp(progress: float) -> float:
    """Map `progress` t in [0, 1] to [0, 1]: as (4t)^4 / 13 up to t = 1/4, and then linearly with the same slope."""
    t = min(max(progress, 0.0), 1.0)
    return (4 * t) ** 4 / 13 if t < 0.25 else (16 * t - 3) / 13


def warmup_regularizer(input_interval: Interval, relu_inputs: Sequence[Interval]) -> Tensor:
    """Return tightness plus balance (Shi et al. 2021, arXiv 2103.17268), averaged over the ReLU layers.

    With h(v) = max(0, 1 - v / 0.5), tightness is h(mean input radius / mean radius of the layer). Balance is
    h(min(a, 1/a)) + h(min(b, 1/b)). Here a is the ratio of the summed centers of the active and the inactive neurons,
    and b is the ratio of their summed squared distances from the layer's mean center. A layer with no active or no
    inactive neuron has no balance term. All sums are over the global batch.
    """
    input_radius = input_interval.to_center_radius()[1]
    if not relu_inputs:
        return input_radius.new_zeros(())
    input_radius_sum, input_count = all_reduce_sum(
        torch.stack([input_radius.sum(), input_radius.new_full((), input_radius.numel())])
    )
    sums = all_reduce_sum(torch.stack([_LayerSums.apply(*interval.to_center_radius()) for interval in relu_inputs]))
    neuron_count, radius_sum, center_sum = sums[:, :3].unbind(1)
    # Each has shape (layers, 2), for the active and the inactive neurons.
    stable_counts, stable_sums, stable_square_sums = sums[:, 3:].view(-1, 3, 2).unbind(1)
    mean = (center_sum / neuron_count)[:, None]
    radius_ratio = (input_radius_sum / input_count) / (radius_sum / neuron_count).clamp(min=_MIN_DIVISOR)
    tightness = _apply_hinge(radius_ratio)
    mean_balance = _apply_hinge(_compute_min_max_ratio(stable_sums.abs()))
    squared_distances = stable_square_sums - 2 * mean * stable_sums + mean.square() * stable_counts
    balance = mean_balance + _apply_hinge(_compute_min_max_ratio(squared_distances))
    return (tightness + balance * (stable_counts > 0).all(1)).mean()


def _apply_hinge(ratio: Tensor) -> Tensor:
    return (1 - ratio / _RATIO_THRESHOLD).relu()


def _compute_min_max_ratio(pairs: Tensor) -> Tensor:
    return pairs.amin(1) / pairs.amax(1).clamp(min=_MIN_DIVISOR)


class _LayerSums(torch.autograd.Function):
    """Computes the regularizer's statistics of one layer as sums, which can be added across ranks.

    Entries 0 to 2 are the neuron count and the sums of the radii and of the centers. Then follow three pairs, for the
    active and the inactive neurons: their counts, the sums of their centers, and the sums of their squared centers.
    Unlike autograd, the backward pass saves no mask.
    """

    @staticmethod
    def forward(ctx: Any, center: Tensor, radius: Tensor) -> Tensor:
        ctx.save_for_backward(center, radius)
        masks = _compute_stability_masks(center, radius)
        counts = [mask.sum() for mask in masks]
        sums = [mask.mul_(center).sum() for mask in masks]
        square_sums = [mask.square_().sum() for mask in masks]
        neuron_count = center.new_full((), center.numel())
        return torch.stack([neuron_count, radius.sum(), center.sum(), *counts, *sums, *square_sums])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        center, radius = ctx.saved_tensors
        active, inactive = _compute_stability_masks(center, radius)
        active.mul_((center * (2 * gradient[7])).add_(gradient[5]))
        inactive.mul_((center * (2 * gradient[8])).add_(gradient[6]))
        return active.add_(inactive).add_(gradient[2]), gradient[1].expand_as(radius)


def _compute_stability_masks(center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Return the masks of lower bound > 0 and of upper bound < 0, as floats, because boolean kernels are slow."""
    return (center - radius).gt_(0), (center + radius).lt_(0)
