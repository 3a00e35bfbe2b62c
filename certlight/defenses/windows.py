"""Rectangular windows on an image or a feature map, represented by one mask for each axis."""

import torch
from torch import Tensor


def make_window_masks(axis_size: int, window_size: int, stride: int, device: torch.device) -> Tensor:
    """Return the (windows, axis_size) masks of sliding windows. The last window ends exactly at the border."""
    last_start = axis_size - window_size
    starts = torch.tensor([*range(0, last_start, stride), last_start], device=device)
    offsets = torch.arange(axis_size, device=device) - starts[:, None]
    return (offsets >= 0) & (offsets < window_size)


def compute_window_sums(values: Tensor, row_masks: Tensor, column_masks: Tensor) -> Tensor:
    """Sum (..., height, width) `values` over the rectangle of each pair of a 0-1 row mask and a 0-1 column mask.

    The result has shape (..., len(row_masks), len(column_masks)).
    """
    return row_masks @ (values @ column_masks.T)
