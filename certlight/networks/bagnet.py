"""BagNets (Brendel and Bethge 2019, arXiv 1904.00760): the mean of local logits with small receptive fields."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from certlight.defenses.affected_region import SpatialMean
from certlight.errors import require
from certlight.networks.layers import build_conv_batch_norm, build_skip_connection

# The block count and stride of each stage, after ResNet-50.
_STAGES = ((3, 2), (4, 2), (6, 2), (3, 1))
_TOTAL_STRIDE = 8
_EXPANSION = 4


class Bottleneck(nn.Module):
    """An unpadded bottleneck block. A 3x3 kernel shrinks the feature map, so the skip connection is cropped to fit."""

    def __init__(self, in_channels: int, width: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *build_conv_batch_norm(in_channels, width, 1),
            nn.ReLU(),
            *build_conv_batch_norm(width, width, kernel_size, stride),
            nn.ReLU(),
            *build_conv_batch_norm(width, _EXPANSION * width, 1),
        )
        self.skip = build_skip_connection(in_channels, _EXPANSION * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.branch(x)
        return torch.relu(branch + self.skip(x)[:, :, : branch.shape[2], : branch.shape[3]])


def _build_bagnet(input_shape: Sequence[int], class_count: int, receptive_field: int) -> nn.Sequential:
    """Build ResNet-50's stages, with a 3x3 kernel only in the first block of those that widen the receptive field."""
    min_size = receptive_field + _TOTAL_STRIDE
    require(
        len(input_shape) == 3 and min(input_shape[1:]) >= min_size,
        f"BagNet-{receptive_field} needs images of {min_size} pixels or more; got {tuple(input_shape)}. "
        "Use small_bagnet.",
    )
    in_channels = 64
    layers = [nn.Conv2d(input_shape[0], in_channels, 1, bias=False), *build_conv_batch_norm(64, 64, 3), nn.ReLU()]
    for stage, (block_count, stride) in enumerate(_STAGES):
        width = 64 << stage
        kernel_size = 3 if (4 << stage) < receptive_field else 1
        layers.append(Bottleneck(in_channels, width, kernel_size, stride))
        in_channels = _EXPANSION * width
        layers += [Bottleneck(in_channels, width, 1, 1) for _ in range(block_count - 1)]
    return nn.Sequential(*layers, nn.Conv2d(in_channels, class_count, 1), SpatialMean())


def bagnet9(input_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Build the BagNet with a receptive field of 9 pixels."""
    return _build_bagnet(input_shape, class_count, 9)


def bagnet17(input_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Build the BagNet with a receptive field of 17 pixels."""
    return _build_bagnet(input_shape, class_count, 17)


def bagnet33(input_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Build the BagNet with a receptive field of 33 pixels."""
    return _build_bagnet(input_shape, class_count, 33)


def small_bagnet(
    input_shape: Sequence[int], class_count: int, field: int = 9, width: int = 64, depth: int = 1, stride: int = 2
) -> nn.Sequential:
    """Build a padded BagNet for images of 28 or 32 pixels, whose local logits are `stride` pixels apart.

    A 5x5 convolution is followed by as many 3x3 ones as give a receptive field of `field` pixels, and then by `depth`
    1x1 ones.
    """
    require(len(input_shape) == 3, f"A BagNet needs images; got inputs of shape {tuple(input_shape)}.")
    require(stride >= 1, f"stride must be 1 or more; got {stride}.")
    require(
        field >= 5 and (field - 5) % (2 * stride) == 0,
        f"At stride {stride}, the field must be 5 plus a multiple of {2 * stride}; got {field}.",
    )
    in_channels = width // 2
    layers = [*build_conv_batch_norm(input_shape[0], in_channels, 5, stride, padding=2), nn.ReLU()]
    kernel_sizes = [3] * ((field - 5) // (2 * stride)) + [1] * depth
    for kernel_size in kernel_sizes:
        layers += [*build_conv_batch_norm(in_channels, width, kernel_size, padding=kernel_size // 2), nn.ReLU()]
        in_channels = width
    return nn.Sequential(*layers, nn.Conv2d(in_channels, class_count, 1), SpatialMean())
