"""Element-wise intervals. Each keeps the representation in which it was computed, and is converted on demand."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

TensorPair = tuple[Tensor, Tensor]


class Interval:
    """The set of tensors between a lower and an upper bound, or equivalently within a radius of a center."""

    def ends(self) -> TensorPair:
        """Return the lower and upper bounds."""
        raise NotImplementedError

    def to_center_radius(self) -> TensorPair:
        """Return the center and the radius."""
        raise NotImplementedError


class Ends(Interval):
    """An interval that is stored as its lower and upper bounds."""

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        self.lower = lower
        self.upper = upper

    def ends(self) -> TensorPair:
        return self.lower, self.upper

    def to_center_radius(self) -> TensorPair:
        center = self.lower.lerp(self.upper, 0.5)
        return center, self.upper - center


class CenterRadiusInterval(Interval):
    """An interval that is stored as its center and radius."""

    def __init__(self, center: Tensor, radius: Tensor) -> None:
        self.center = center
        self.radius = radius

    def to_center_radius(self) -> TensorPair:
        return self.center, self.radius

    def ends(self) -> TensorPair:
        return self.center - self.radius, self.center + self.radius


class WeightRadius(NamedTuple):
    """The perturbation radius of a layer's weights and of its biases: a scalar, or one value per output channel."""

    weight: Tensor
    bias: Tensor


class AffineParameters:
    """The weight and bias of an affine layer, their perturbation radius, and a cache of |weight|."""

    def __init__(self, weight: Tensor, bias: Tensor | None, radius: WeightRadius | None = None) -> None:
        self.weight = weight
        self.bias = bias
        self.radius = radius
        self._absolute_weight: Tensor | None = None

    def get_absolute_weight(self) -> Tensor:
        if self._absolute_weight is None:
            self._absolute_weight = self.weight.abs()
        return self._absolute_weight

    def fold_scale_and_shift(self, scale: Tensor, shift: Tensor) -> "AffineParameters":
        """Return the parameters of `scale * layer + shift`, where both have shape (output channels,)."""
        row_scales = scale.view(-1, *[1] * (self.weight.dim() - 1))
        radius = None
        if self.radius is not None:
            weight_radius = self.radius.weight * row_scales.abs()[:, 0]
            bias_radius = self.radius.bias * row_scales.abs()[:, 0]
            radius = WeightRadius(weight_radius, bias_radius)
        weight = self.weight * row_scales
        bias = shift if self.bias is None else self.bias * scale + shift
        return AffineParameters(weight, bias, radius)


class LazyAffineInterval(Interval):
    """The image of `source` under `layer(x, weight, bias)`, with center W c + b and radius |W| r.

    If the weights have radius E and the biases radius e, the output radius grows by E (|c| + r) + e.

    The interval is computed on first use. Until then, a following BatchNorm or the label can be folded into the
    weights, which saves passes over the activations and, for the label, tightens the bound.

    Args:
        layer: A function that is linear in `x`, and whose outputs are sums of products of one weight and one input.
        can_fold_batch_norm: Whether the weight's rows are the output channels, and cheaper to scale than the output.
        groups: The group count of a convolution.
    """

    def __init__(
        self,
        source: Interval,
        layer: Callable[..., Tensor],
        parameters: AffineParameters,
        can_fold_batch_norm: bool = False,
        groups: int = 1,
    ) -> None:
        self.source = source
        self.layer = layer
        self.parameters = parameters
        self.can_fold_batch_norm = can_fold_batch_norm
        self.groups = groups
        self._center_radius: TensorPair | None = None

    def to_center_radius(self) -> TensorPair:
        if self._center_radius is None:
            center, radius = self.source.to_center_radius()
            # Autocast may run the products in half precision, where center + radius would lose the radius.
            output_center = self.layer(center, self.parameters.weight, self.parameters.bias).to(center.dtype)
            output_radius = self.layer(radius, self.parameters.get_absolute_weight(), None).to(center.dtype)
            if self.parameters.radius is not None:
                output_radius = output_radius.add_(self.bound_weight_perturbation(center, radius))
            self._center_radius = (output_center, output_radius)
        return self._center_radius

    def ends(self) -> TensorPair:
        return CenterRadiusInterval(*self.to_center_radius()).ends()

    def compute_rounding_error(self) -> Tensor | None:
        """Return a bound on each output's rounding error, or None if this interval does not model rounding."""
        return None

    def bound_weight_perturbation(self, center: Tensor, radius: Tensor) -> Tensor:
        """Return E (|c| + r) + e. All weights of a row have the same radius, so this needs no third product."""
        assert self.parameters.radius is not None
        magnitude = center.abs().add_(radius)
        weight = self.parameters.weight
        if weight.dim() == 2:
            magnitude_sum = magnitude.sum(-1, keepdim=True)
        else:
            ones = weight.new_ones(self.groups, 1, *weight.shape[2:])
            magnitude_sum = self.layer(magnitude.unflatten(1, (self.groups, -1)).sum(2), ones, None)
            if self.groups != 1:
                magnitude_sum = magnitude_sum.repeat_interleave(len(weight) // self.groups, 1)
        return magnitude_sum * self.parameters.radius.weight + self.parameters.radius.bias


def compute_magnitude(interval: Interval) -> Tensor:
    """Return the largest absolute value of each element. The result has no gradient."""
    center, radius = interval.to_center_radius()
    return center.detach().abs().add_(radius.detach())
