"""Layers around a backbone. Preprocessing is part of the network, so that a radius is in pixels of its input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.classifier import to_logits
from certlight.networks.preprocessing import ImageResize
from certlight.utils.batch_norm import reshape_per_channel


class Normalize(nn.Module):
    """Computes (x - mean) / std, with one value per channel or one for all channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        # Some verifiers require constants to have a batch dimension.
        return (x - reshape_per_channel(self.mean, x.dim())[None]) / reshape_per_channel(self.std, x.dim())[None]


class Resize(nn.Module):
    """Resizes images bilinearly to `size` x `size` pixels."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, (self.size, self.size), mode="bilinear")


class ResizeAndCrop(nn.Module):
    """Applies an `ImageResize` to images of shape `input_shape`, (channels, height, width), with values in [0, 1].

    It multiplies by one constant matrix per axis. Unlike `F.interpolate`, that has bounds and a deterministic gradient
    for every interpolation, bicubic included.
    """

    height_matrix: Tensor
    width_matrix: Tensor
    padding: Tensor | None

    def __init__(self, resize: ImageResize, input_shape: Sequence[int]) -> None:
        super().__init__()
        channels, height, width = input_shape
        height_matrix, width_matrix = resize.compute_matrices(height, width)
        self.register_buffer("height_matrix", height_matrix, persistent=False)
        self.register_buffer("width_matrix", width_matrix, persistent=False)
        is_padding = ~(height_matrix.any(1)[:, None] & width_matrix.any(1))
        fill = torch.tensor(resize.fill).view(1, -1, 1, 1) / 255
        if channels != len(resize.fill):
            fill = fill.mean(1, keepdim=True)
        self.register_buffer("padding", fill * is_padding if is_padding.any() else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.linear(x, self.width_matrix)
        x = F.linear(x.transpose(2, 3), self.height_matrix).transpose(2, 3).contiguous()
        return x if self.padding is None else x + self.padding


class LogitSequential(nn.Sequential):
    """A sequence of layers whose output `to_logits` converts. It adds no submodule and no state-dict key."""

    def forward(self, x: Tensor) -> Tensor:
        return to_logits(super().forward(x))


def build_conv_batch_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int = 0
) -> list[nn.Module]:
    """Return a convolution without bias and the BatchNorm that follows it."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]


def build_skip_connection(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    """Return the identity, or a 1x1 convolution with BatchNorm if a residual block changes its input's shape."""
    if in_channels == out_channels and stride == 1:
        return nn.Identity()
    return nn.Sequential(*build_conv_batch_norm(in_channels, out_channels, 1, stride))


def get_weight_layers(network: nn.Module) -> list[nn.Linear | nn.Conv1d | nn.Conv2d]:
    """Return the dense and convolutional layers of `network`, in the order of their registration."""
    return [layer for layer in network.modules() if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d))]
