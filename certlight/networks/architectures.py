"""The built-in networks. Each takes the shape of one input, (channels, height, width), and the number of classes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from certlight.errors import require
from certlight.networks.bagnet import bagnet9, bagnet17, bagnet33, small_bagnet
from certlight.networks.layers import build_conv_batch_norm, build_skip_connection

Shape = Sequence[int]


def cnn(
    input_shape: Shape,
    class_count: int,
    convolutions: Sequence[Sequence[int]] = ((16, 4, 2, 1), (32, 4, 2, 1)),
    hidden: Sequence[int] = (256,),
    batch_norm: bool = True,
    ceiling: float | None = None,
) -> nn.Sequential:
    """Build convolutions followed by dense layers, with a ReLU after every hidden layer.

    Args:
        convolutions: The (channels, kernel size, stride, padding) of each convolution.
        hidden: The width of each hidden dense layer.
        ceiling: The value at which every ReLU saturates, if any. A saturated neuron has an interval of zero width, as
            an inactive one has, so interval training need not deactivate neurons.
    """
    require(ceiling is None or 0 < ceiling < math.inf, f"ceiling must be finite and above 0; got {ceiling}.")
    build_activation = nn.ReLU if ceiling is None else partial(nn.Hardtanh, 0.0, ceiling)
    layers: list[nn.Module] = []
    shape = tuple(input_shape)
    for channels, kernel_size, stride, padding in convolutions:
        require(
            len(shape) == 3, f"Convolutions need inputs of shape (channels, height, width); got {shape}. Use `mlp`."
        )
        layers.append(nn.Conv2d(shape[0], channels, kernel_size, stride, padding, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm2d(channels))
        layers.append(build_activation())
        shape = (channels, *((size + 2 * padding - kernel_size) // stride + 1 for size in shape[1:]))
        require(min(shape) > 0, f"Inputs of shape {tuple(input_shape)} are too small for this network.")
    layers.append(nn.Flatten())
    in_features = math.prod(shape)
    for width in hidden:
        layers.append(nn.Linear(in_features, width, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(width))
        layers.append(build_activation())
        in_features = width
    return nn.Sequential(*layers, nn.Linear(in_features, class_count))


def mlp(
    input_shape: Shape, class_count: int, hidden: Sequence[int] = (256, 256), batch_norm: bool = False
) -> nn.Sequential:
    """Build dense layers of the widths `hidden`, each followed by a ReLU, and then the output layer."""
    return cnn(input_shape, class_count, (), hidden, batch_norm)


def gowal_small(input_shape: Shape, class_count: int, batch_norm: bool = False) -> nn.Sequential:
    """Build the small network of Gowal et al. 2018 (arXiv 1810.12715)."""
    return cnn(input_shape, class_count, [(16, 4, 2, 0), (32, 4, 1, 0)], [100], batch_norm)


def gowal_medium(input_shape: Shape, class_count: int, batch_norm: bool = False) -> nn.Sequential:
    """Build the medium network of Gowal et al. 2018 (arXiv 1810.12715)."""
    convolutions = [(32, 3, 1, 0), (32, 4, 2, 0), (64, 3, 1, 0), (64, 4, 2, 0)]
    return cnn(input_shape, class_count, convolutions, [512, 512], batch_norm)


def gowal_large(input_shape: Shape, class_count: int, batch_norm: bool = False) -> nn.Sequential:
    """Build the large network of Gowal et al. 2018 (arXiv 1810.12715)."""
    convolutions = [(64, 3, 1, 1), (64, 3, 1, 1), (128, 3, 2, 1), (128, 3, 1, 1), (128, 3, 1, 1)]
    return cnn(input_shape, class_count, convolutions, [512], batch_norm)


def cnn7(input_shape: Shape, class_count: int) -> nn.Sequential:
    """Build `gowal_large` with BatchNorm (Shi et al. 2021, arXiv 2103.17268)."""
    return gowal_large(input_shape, class_count, batch_norm=True)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions with BatchNorm, and a skip connection that is a 1x1 convolution if the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *build_conv_batch_norm(in_channels, out_channels, 3, stride, padding=1),
            nn.ReLU(),
            *build_conv_batch_norm(out_channels, out_channels, 3, padding=1),
        )
        self.skip = build_skip_connection(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.skip(x))


def resnet(
    input_shape: Shape, class_count: int, widths: Sequence[int] = (16, 32, 64), hidden: int = 256
) -> nn.Sequential:
    """Build one residual block per width, then a dense head. Each block after the first halves the resolution."""
    in_channels = [widths[0], *widths[:-1]]
    strides = [1] + [2] * (len(widths) - 1)
    blocks = [ResidualBlock(*arguments) for arguments in zip(in_channels, widths, strides, strict=True)]
    feature_shape = (widths[-1], *(math.ceil(size / math.prod(strides)) for size in input_shape[1:]))
    head = mlp(feature_shape, class_count, [hidden], batch_norm=True)
    # The order of construction determines the initial weights for a seed.
    stem = build_conv_batch_norm(input_shape[0], widths[0], 3, padding=1)
    return nn.Sequential(*stem, nn.ReLU(), *blocks, *head)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "gowal_small": gowal_small,
    "gowal_medium": gowal_medium,
    "gowal_large": gowal_large,
    "cnn7": cnn7,
    "resnet": resnet,
    "small_bagnet": small_bagnet,
    "bagnet9": bagnet9,
    "bagnet17": bagnet17,
    "bagnet33": bagnet33,
}
