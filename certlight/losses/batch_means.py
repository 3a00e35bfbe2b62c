"""Reduces per-sample losses and metrics to means over the global batch."""

import torch
from torch import Tensor

from certlight.utils.distributed import all_reduce_mean

# Scalar tensors by name. The one under "loss" is minimized, and all are logged.
Metrics = dict[str, Tensor]


def global_means(**per_sample: Tensor) -> Metrics:
    """Return the mean of each (batch,) tensor over the samples of all ranks. Only `loss` keeps its gradient."""
    dtype = torch.promote_types(per_sample["loss"].dtype, torch.float32)
    means = all_reduce_mean(torch.stack([values.to(dtype) for values in per_sample.values()], 1))
    return {
        name: mean if name == "loss" else mean.detach() for name, mean in zip(per_sample, means.unbind(), strict=True)
    }
