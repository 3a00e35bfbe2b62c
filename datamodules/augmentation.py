"""Random crops and horizontal flips of a whole batch in one gather."""

import torch
import torch.nn.functional as F
from torch import Tensor

from certlight.randomness import make_generator


def draw_augmentation(sample_count: int, crop: int, flip: bool, seed: int) -> Tensor:
    """Draw the (sample_count, 3) augmentation parameters: row and column offset in the padded image, and flip flag."""
    generator = make_generator(seed)
    offsets = torch.randint(2 * crop + 1, (sample_count, 2), generator=generator)
    flip_flags = torch.randint(2 if flip else 1, (sample_count, 1), generator=generator)
    return torch.cat([offsets, flip_flags], 1)


def augment_batch(x: Tensor, parameters: Tensor, crop: int) -> Tensor:
    """Apply one row of the result of `draw_augmentation` to each image of (batch, channels, height, width) `x`."""
    batch_size, channel_count, height, width = x.shape
    top, left, is_flipped = parameters[:, :, None].unbind(1)
    rows = torch.arange(height, device=x.device) + top
    columns = torch.arange(width, device=x.device)
    columns = torch.where(is_flipped.bool(), columns.flip(0), columns) + left
    pixel_indices = rows[:, :, None] * (width + 2 * crop) + columns[:, None, :]
    padded = F.pad(x, [crop] * 4).flatten(2)
    return padded.gather(2, pixel_indices.view(batch_size, 1, -1).expand(-1, channel_count, -1)).view(x.shape)
