"""ReLU in the center-radius representation, the most frequent element-wise step of interval propagation."""

from typing import Any

import torch
from torch import Tensor

from certlight.bounds.interval import TensorPair


class _IntervalReLU(torch.autograd.Function):
    """Computes c' = (u + l) / 2 and r' = (u - l) / 2, where l = relu(c - r) and u = relu(c + r).

    The backward pass needs only c' and r', which the next layer saves in any case: u > 0 where c' > 0, and l > 0 where
    c' > r'. Autograd would also save l and u, which doubles the memory.
    """

    @staticmethod
    def forward(ctx: Any, center: Tensor, radius: Tensor) -> TensorPair:
        lower = (center - radius).relu_()
        radius = (center + radius).relu_().sub_(lower).mul_(0.5)
        center = lower.add_(radius)
        ctx.save_for_backward(center, radius)
        return center, radius

    @staticmethod
    def backward(ctx: Any, center_gradient: Tensor, radius_gradient: Tensor) -> TensorPair:
        center, radius = ctx.saved_tensors
        relu_backward = torch.ops.aten.threshold_backward  # This kernel is much faster than a mask.
        upper_gradient = relu_backward(center_gradient + radius_gradient, center, 0).mul_(0.5)
        lower_gradient = relu_backward(center_gradient - radius_gradient, center - radius, 0)
        return upper_gradient.add(lower_gradient, alpha=0.5), upper_gradient.sub_(lower_gradient, alpha=0.5)


def apply_interval_relu(center: Tensor, radius: Tensor) -> TensorPair:
    """Return the center and radius of relu(x), for x within `radius` of `center`."""
    return _IntervalReLU.apply(center, radius)
