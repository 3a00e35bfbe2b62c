"""Differentiable sums over a batch that is split between ranks.

Every rank computes the same loss. The backward pass of `all_reduce_sum` then adds one equal gradient per rank, and
DDP's averaging divides by the rank count, so a step equals that of one process with the whole batch.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def get_world_size() -> int:
    """Return the number of ranks, which is 1 outside a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _all_reduce(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    # Compiled by torch 2.11, a Function whose result was computed in place gets no gradient.
    return total.clone()


class _GlobalSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _all_reduce(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _all_reduce(gradient)


def all_reduce_sum(values: Tensor) -> Tensor:
    """Return the element-wise sum of every rank's `values`."""
    return _GlobalSum.apply(values) if get_world_size() > 1 else values


def combine_rank_means(local_mean: Tensor, sample_count: int) -> Tensor:
    """Return the mean over all ranks' samples, given this rank's mean over `sample_count` samples."""
    if get_world_size() == 1:
        return local_mean
    totals = all_reduce_sum(torch.cat([local_mean.flatten(), local_mean.new_ones(1)]) * sample_count)
    return (totals[:-1] / totals[-1]).view_as(local_mean)


def all_reduce_mean(per_sample: Tensor) -> Tensor:
    """Return the mean over the first dimension of every rank's `per_sample`."""
    return combine_rank_means(per_sample.mean(0), len(per_sample))
