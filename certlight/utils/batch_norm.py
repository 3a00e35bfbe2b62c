"""BatchNorm with the moments of the clean batch of all ranks, which every pass of a training step shares."""

from __future__ import annotations  # torch.compile cannot evaluate the annotations of nested functions

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from certlight.utils.contexts import use_evaluation_mode
from certlight.utils.distributed import all_reduce_sum, combine_rank_means, get_world_size

Moments = tuple[Tensor, Tensor]
"""The mean and the biased variance, each of shape (channels,)."""


def reshape_per_channel(values: Tensor, dims: int) -> Tensor:
    """Reshape (channels,) `values` to broadcast over a (batch, channels, ...) tensor of `dims` dimensions."""
    return values.view(-1, *[1] * (dims - 2))


def compute_scale_and_shift(
    moments: Moments, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the (channels,) coefficients of BatchNorm as the affine map x -> scale * x + shift.

    They are scale = weight / sqrt(variance + eps) and shift = bias - scale * mean.
    """
    mean, variance = moments
    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    shift = -scale * mean if bias is None else bias - scale * mean
    return scale, shift


class _LocalMoments(torch.autograd.Function):
    """Per-channel mean and biased variance. The backward pass reads `x` once; autograd's would read it repeatedly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Moments:
        if torch.compiler.is_compiling() or x.device.type == "mps":
            reduced_dims = [0, *range(2, x.dim())]
            mean = x.mean(reduced_dims)
            variance = (x - reshape_per_channel(mean, x.dim())).square().mean(reduced_dims)
        else:
            mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        value_count = x.numel() // x.shape[1]
        slope = 2 * variance_gradient / value_count
        offset = mean_gradient / value_count - slope * mean
        return (x * reshape_per_channel(slope, x.dim())).add_(reshape_per_channel(offset, x.dim()))


def _compute_global_moments(x: Tensor) -> Moments:
    mean, variance = _LocalMoments.apply(x)
    if get_world_size() == 1:
        return mean, variance
    global_mean = combine_rank_means(mean, len(x))
    return global_mean, combine_rank_means(variance + (mean - global_mean).square(), len(x))


class BatchStatistics:
    """The moments of each BatchNorm's input in one clean pass, still attached to the autograd graph.

    Calls of `F.batch_norm` are intercepted, so subclasses and functional calls are covered and no module is replaced.
    """

    def __init__(self) -> None:
        self._running_means: list[Tensor] = []  # each identifies a layer
        self._moments: list[Moments] = []

    def record_moments(self) -> TorchFunctionMode:
        """Return the context in which to run the clean pass. It also updates the running statistics."""
        return _BatchNormMode(self.measure_moments)

    @contextmanager
    def reuse_moments(self, network: nn.Module) -> Iterator[None]:
        """Run attack and adversarial passes in this context: they use the recorded moments and update nothing."""
        look_up_moments = self.make_moment_lookup()
        layers = [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.training]

        def get_moments(
            x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, training: bool, momentum: float
        ) -> Moments | None:
            return look_up_moments(running_mean) or (_compute_global_moments(x) if training else None)

        with ExitStack() as stack:
            for layer in layers:  # otherwise `num_batches_tracked` would count these passes
                stack.enter_context(use_evaluation_mode(layer))
            stack.enter_context(_BatchNormMode(get_moments))
            yield

    def make_moment_lookup(self) -> Callable[[Tensor | None], Moments | None]:
        """Return a function, valid for one pass, from a layer's running mean to its recorded moments.

        A layer that is called repeatedly gets the moments of its recorded calls in order, and then cyclically.
        """
        requested_means: list[Tensor | None] = []

        def look_up_moments(running_mean: Tensor | None) -> Moments | None:
            layer_moments = [
                moments
                for recorded_mean, moments in zip(self._running_means, self._moments, strict=True)
                if recorded_mean is running_mean
            ]
            call_index = len([requested_mean for requested_mean in requested_means if requested_mean is running_mean])
            requested_means.append(running_mean)
            return layer_moments[call_index % len(layer_moments)] if layer_moments else None

        return look_up_moments

    def measure_moments(
        self, x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, training: bool, momentum: float
    ) -> Moments | None:
        """Record the moments of `x` over all ranks, and update the running statistics with them."""
        if not training:
            return None
        mean, variance = _compute_global_moments(x)
        if running_mean is not None and running_var is not None:
            self._running_means.append(running_mean)
            self._moments.append((mean, variance))
            value_count = x.numel() // x.shape[1]
            if get_world_size() > 1:
                value_count = all_reduce_sum(mean.new_full((), value_count))  # type: ignore[assignment]
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            unbiased_variance = variance.detach() * value_count / (value_count - 1)
            running_var.lerp_(unbiased_variance.to(running_var.dtype), momentum)
        return mean, variance


class _BatchNormMode(TorchFunctionMode):
    """Replaces `F.batch_norm` with the affine map of the moments from `get_moments`, unless that returns None."""

    def __init__(
        self, get_moments: Callable[[Tensor, Tensor | None, Tensor | None, bool, float], Moments | None]
    ) -> None:
        super().__init__()
        self.get_moments = get_moments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._apply_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _apply_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        moments = self.get_moments(x, running_mean, running_var, training, momentum)
        if moments is None:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        scale, shift = compute_scale_and_shift(moments, weight, bias, eps)
        return (x * reshape_per_channel(scale, x.dim())).add_(reshape_per_channel(shift, x.dim())).to(input.dtype)
