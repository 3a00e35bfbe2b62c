"""The networks and images that attack benchmarks run on."""

from collections import OrderedDict
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from certlight import load_network
from certlight.datamodules import DataModule, DataSettings


def _read_state_dict(path):
    with np.load(path) as archive:
        return {key: torch.from_numpy(array) for key, array in archive.items()}


def trades_mnist(path):
    """Build the MNIST network of github.com/yaodongyu/TRADES from an .npz of its state dict."""

    def build_stage(in_channels, out_channels):
        first_convolution = nn.Conv2d(in_channels, out_channels, 3)
        second_convolution = nn.Conv2d(out_channels, out_channels, 3)
        return [first_convolution, nn.ReLU(), second_convolution, nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    network = nn.Sequential(*build_stage(1, 32), *build_stage(32, 64), *head)
    network.load_state_dict(_read_state_dict(path))
    return network.eval()


def column_smoothing_mnist(path):
    """Build the network of the Adversarial Robustness Toolbox's de-randomized smoothing tests from an .npz."""
    layers = {"conv": nn.Conv2d(2, 32, 4, 2), "relu": nn.ReLU(), "pool": nn.MaxPool2d(2), "flatten": nn.Flatten()}
    layers |= {"hidden": nn.Linear(1152, 100), "second_relu": nn.ReLU(), "head": nn.Linear(100, 10)}
    network = nn.Sequential(OrderedDict(layers))
    network.load_state_dict(_read_state_dict(path))
    return network.eval()


class _ResNet2BBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 3, stride, 1)
        self.second = nn.Conv2d(out_channels, out_channels, 3, 1, 1)
        self.skip = nn.Conv2d(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        output = self.second(F.relu(self.first(x)))
        output += self.skip(x)
        return F.relu(output)


class _ResNet2B(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.mean = mean.float().view(1, 3, 1, 1)
        self.std = std.float().view(1, 3, 1, 1)
        self.stem = nn.Conv2d(3, 8, 3, 2, 1)
        self.blocks = nn.Sequential(_ResNet2BBlock(8, 16, 2), _ResNet2BBlock(16, 16, 1))
        self.hidden = nn.Linear(1024, 100)
        self.head = nn.Linear(100, 10)

    def forward(self, x):
        x = self.blocks(F.relu(self.stem((x - self.mean) / self.std)))
        return self.head(F.relu(self.hidden(x.reshape(x.size(0), -1))))


def resnet2b_cifar10(path):
    """Build ResNet-2B of github.com/Verified-Intelligence/alpha-beta-CROWN from an .npz."""
    state_dict = _read_state_dict(path)
    network = _ResNet2B(state_dict.pop("mean"), state_dict.pop("std"))
    network.load_state_dict(state_dict)
    return network.eval()


BUILDERS_BY_FILE_NAME = {f"{builder.__name__}.npz": builder for builder in (trades_mnist, resnet2b_cifar10)}


def add_arguments(parser, samples):
    """Add the options that select the network and the images. `samples` is the default image count."""
    parser.add_argument("network", type=Path, help="A run directory, trades_mnist.npz or resnet2b_cifar10.npz.")
    parser.add_argument("--source", default="mnist")
    parser.add_argument("--root", default="data")
    parser.add_argument("--samples", type=int, default=samples)
    parser.add_argument("--eps", type=lambda text: float(Fraction(text)), default=0.3)


def load_network_and_data(options):
    """Return the network, and the first test images with their labels."""
    network = BUILDERS_BY_FILE_NAME.get(options.network.name, load_network)(options.network)
    data = DataModule(DataSettings(options.source, options.root))
    data.setup()
    return network, *next(data.read_batches("test", [torch.arange(options.samples)]))


@torch.no_grad()
def compute_robust_mask(network, x, y, x_adv):
    """Return the (samples,) mask of those that are classified correctly both on `x` and on `x_adv`."""
    return (network(x).argmax(1) == y) & (network(x_adv).argmax(1) == y)
