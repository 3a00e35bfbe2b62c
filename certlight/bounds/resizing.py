"""Nearest-neighbor resizing as a fixed table of source indices.

Torch computes each source index in floating point. The selected pixel therefore depends on the dtype, and the backward
kernel is not always the transpose of the forward one. Bounds use the indices that the network itself selects.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.errors import UnsupportedNetwork

NEAREST_MODES = ("nearest", "nearest-exact")
# Float32 represents every index up to this exactly.
_MAX_PIXELS = 1 << 24


def find_source_indices(x: Tensor, options: dict[str, Any]) -> Tensor:
    """Return, for each output position of `F.interpolate(x, **options)`, its index in the flattened input map."""
    pixel_count = math.prod(x.shape[2:])
    if pixel_count > _MAX_PIXELS:
        raise UnsupportedNetwork(f"its input has {pixel_count} positions, and the limit is {_MAX_PIXELS}")
    positions = torch.arange(pixel_count, dtype=x.dtype, device=x.device).view(x.shape[2:])
    positions = positions.expand_as(x).contiguous()
    indices = F.interpolate(positions, **options)
    if x.dim() == 4:
        channels_last = positions.contiguous(memory_format=torch.channels_last)
        if not F.interpolate(channels_last, **options).equal(indices):
            raise UnsupportedNetwork("the pixels that it selects at this size depend on the memory layout")
    return indices[0, 0].long()


def resize_by_index(x: Tensor, *, source_indices: Tensor, mode: str) -> Tensor:
    """Apply the result of `find_source_indices`. `mode` only mirrors the signature of `F.interpolate`."""
    return select_positions(x, source_indices)


def select_positions(x: Tensor, positions: Tensor) -> Tensor:
    """Return the (batch, channels, *positions.shape) values of `x` at the flat spatial indices `positions`."""
    return x.flatten(2).index_select(2, positions.flatten().to(x.device)).unflatten(2, positions.shape)
