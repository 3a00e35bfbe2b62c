"""Lower bounds on the margins, from an interval around the logits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.bounds.interval import Ends, Interval, LazyAffineInterval
from certlight.classifier import compute_margins
from certlight.utils.chunking import get_memory_limits

# Up to this many classes, one product with a table of all row differences is faster than forming each sample's own.
_MAX_TABLE_CLASSES = 16


def compute_interval_margins(logits: Interval, y: Tensor) -> Tensor:
    """Return (batch, classes) lower bounds on logit[y] - logit[k], with 0 in column y.

    If the last layer is dense, the label is folded into it: (W_y - W_k) c + b_y - b_k - |W_y - W_k| r. That is tighter
    than lower[y] - upper[k], which is used after any other operation.
    """
    if not (isinstance(logits, LazyAffineInterval) and logits.layer is F.linear):
        lower, upper = logits.ends()
        return (lower.gather(1, y[:, None]) - upper).scatter(1, y[:, None], 0.0)
    center, radius = logits.source.to_center_radius()
    weight = logits.parameters.weight
    with torch.autocast(center.device.type, enabled=False):
        center_margins = compute_margins(F.linear(center, weight, logits.parameters.bias), y)
        margins = center_margins - _compute_margin_radius(weight, radius, y)
        error = _compute_margin_error(logits, y)
        if error is not None:
            margins = margins - error
        if logits.parameters.radius is None:
            return margins
        # Both rows of a margin are perturbed.
        return (margins - 2 * logits.bound_weight_perturbation(center, radius)).scatter(1, y[:, None], 0.0)


def compute_margins_of_copies(logits: Interval, y: Tensor) -> Tensor:
    """Return (batch, copies, classes) `compute_interval_margins`, for `logits` of consecutive copies of the batch."""
    if not (isinstance(logits, LazyAffineInterval) and logits.layer is F.linear):
        copy_count = len(logits.to_center_radius()[0]) // len(y)
        return compute_interval_margins(logits, y.repeat(copy_count)).unflatten(0, (copy_count, -1)).transpose(0, 1)
    weight = logits.parameters.weight
    bias = logits.parameters.bias
    differences = weight[y, None] - weight
    # Using the representation that the input already has saves passes over it.
    if isinstance(logits.source, Ends):
        operands = logits.source.ends()
        factors = (differences.clamp(min=0), differences.clamp(max=0))
    else:
        operands = logits.source.to_center_radius()
        factors = (differences, -differences.abs())
    first, second = (operand.unflatten(0, (-1, len(y))).transpose(0, 1) for operand in operands)
    margins = torch.bmm(factors[0], first.mT).baddbmm_(factors[1], second.mT).mT
    copy_count = margins.shape[1]
    error = _compute_margin_error(logits, y.repeat(copy_count))
    if error is not None:
        margins = margins.sub_(error.unflatten(0, (copy_count, -1)).transpose(0, 1))
    return margins if bias is None else margins.add_((bias[y, None] - bias)[:, None])


def _compute_margin_error(logits: LazyAffineInterval, y: Tensor) -> Tensor | None:
    """Bound the (batch, classes) rounding error of the margins. The errors of two logits do not cancel."""
    error = logits.compute_rounding_error()
    if error is None:
        return None
    return (error.gather(1, y[:, None]) + error).scatter(1, y[:, None], 0.0)


def _compute_margin_radius(weight: Tensor, radius: Tensor, y: Tensor) -> Tensor:
    """Return the (batch, classes) values |W_y - W_k| r, without storing batch * classes * features elements."""
    class_count = len(weight)
    if class_count <= _MAX_TABLE_CLASSES:
        table = (weight[:, None] - weight).abs().flatten(0, 1)
        all_pairs = F.linear(radius, table).view(-1, class_count, class_count)
        return all_pairs.gather(1, y.view(-1, 1, 1).expand(-1, 1, class_count)).squeeze(1)
    if torch.compiler.is_compiling():  # The compiler would unroll the chunks, and could store them all.
        return torch.compiler.disable(_ChunkedMarginRadius.apply)(weight, radius, y)
    return _ChunkedMarginRadius.apply(weight, radius, y)


class _ChunkedMarginRadius(torch.autograd.Function):
    """Computes |W_y - W_k| r in chunks of samples. The backward pass recomputes the differences."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, radius: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(weight, radius, y)
        margin_radius = radius.new_empty(len(y), len(weight))
        for chunk, differences in _iterate_weight_differences(weight, y):
            margin_radius[chunk] = torch.bmm(radius[chunk, None], differences.abs_().mT).squeeze(1)
        return margin_radius

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        weight, radius, y = ctx.saved_tensors
        weight_gradient = torch.zeros_like(weight)
        radius_gradient = torch.empty_like(radius)
        for chunk, differences in _iterate_weight_differences(weight, y):
            difference_gradient = differences.sign().mul_(gradient[chunk, :, None]).mul_(radius[chunk, None])
            weight_gradient.sub_(difference_gradient.sum(0)).index_add_(0, y[chunk], difference_gradient.sum(1))
            radius_gradient[chunk] = torch.bmm(gradient[chunk, None], differences.abs_()).squeeze(1)
        return weight_gradient, radius_gradient, None


def _iterate_weight_differences(weight: Tensor, y: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of the batch, with its (samples, classes, features) differences W_y - W_k."""
    limits = get_memory_limits()
    max_elements = limits.margin_elements_cpu if weight.is_cpu else limits.margin_elements_gpu
    chunk_size = max(1, max_elements // weight.numel())
    for start in range(0, len(y), chunk_size):
        chunk = slice(start, start + chunk_size)
        yield chunk, weight[y[chunk], None] - weight
