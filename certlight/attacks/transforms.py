"""The input transform and the gradient filter that improve the transferability of examples."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PADDED_SIZE_FACTOR = 1.1


def apply_input_diversity(x: Tensor, uniform: Tensor, probability: float) -> Tensor:
    """Apply the diverse inputs transform (Xie et al. 2019, arXiv 1803.06978), given (batch, 4) `uniform` values.

    With `probability`, an image is enlarged by up to 10%, zero-padded at a random offset to 1.1 times its size, and
    resized to its original size. Both resizings use the nearest neighbor, so that the transform is a single gather.
    """
    selection, enlargement, top_offset, left_offset = uniform[:, :, None].unbind(1)

    def compute_source_positions(size: int, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input position for each output position along one axis, and whether it is outside the padding."""
        padded_size = int(size * _PADDED_SIZE_FACTOR)
        positions = torch.arange(size, device=x.device)
        enlarged_size = size + (enlargement * (padded_size - size)).long()
        enlarged_positions = positions * padded_size // size - (offset * (padded_size - enlarged_size + 1)).long()
        sources = torch.where(selection < probability, enlarged_positions * size // enlarged_size, positions)
        return sources.clamp(0, size - 1), (sources >= 0) & (sources < size)

    rows, is_row_inside = compute_source_positions(x.shape[2], top_offset)
    columns, is_column_inside = compute_source_positions(x.shape[3], left_offset)
    pixel_indices = (rows[:, :, None] * x.shape[3] + columns[:, None]).flatten(1)
    resampled = x.flatten(2).gather(2, pixel_indices[:, None].expand(-1, x.shape[1], -1)).view(x.shape)
    return resampled * (is_row_inside[:, :, None] & is_column_inside[:, None])[:, None]


def smooth_gradient(gradient: Tensor, kernel_size: int) -> Tensor:
    """Filter each channel with a Gaussian kernel of +-3 standard deviations (Dong et al. 2019, arXiv 1904.02884)."""
    positions = torch.linspace(-3, 3, kernel_size, dtype=gradient.dtype, device=gradient.device)
    kernel = positions.square().mul(-0.5).softmax(0)
    channel_count = gradient.shape[1]
    for shape in ((kernel_size, 1), (1, kernel_size)):
        weight = kernel.view(shape).expand(channel_count, 1, -1, -1)
        gradient = F.conv2d(gradient, weight, padding=(shape[0] // 2, shape[1] // 2), groups=channel_count)
    return gradient
